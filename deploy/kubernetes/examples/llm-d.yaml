# vLLM with NIXL behind llm-d's endpoint picker and Envoy. It suits the feed's --pairing hold and --pairing label.
# Set the three empty images, whose entry points are those programs, and give --set-file router.files.envoy=deploy/llm-d/envoy.yaml.
engine:
  command: [vllm, serve, $(MODEL), --revision=$(REVISION)]
prefill:
  labels: {llm-d.ai/role: prefill}
  args: [--port=8000, --kv-transfer-config, '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}']
decode:
  labels: {llm-d.ai/role: decode}
  args: [--port=8200, --kv-transfer-config, '{"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}']
  sidecars:
    pd-sidecar:
      image: ""
      args: [--port=8000, --model-server-port=8200, --kv-connector=nixlv2, --secure-serving=false]
      readinessProbe:
        httpGet: {path: /health, port: 8000}
        periodSeconds: 2
router:
  containers:
    epp:
      image: ""
      args:
        - --pool-namespace=$(POD_NAMESPACE)
        - --endpoint-selector=app.kubernetes.io/instance=$(STACK),kvregistry_serving=true
        - --endpoint-target-ports=8000
        - --config-file=/etc/router/epp.yaml
        - --allow-experimental-plugins
        - --secure-serving=false
        - --metrics-endpoint-auth=false
        - --enable-pprof=false
        - --tracing=false
      readinessProbe:
        tcpSocket: {port: 9002}
        periodSeconds: 2
    envoy:
      image: ""
      args: [-c, /etc/router/envoy.yaml, --disable-hot-restart]
      readinessProbe:
        tcpSocket: {port: 8080}
        periodSeconds: 2
  files:
    envoy: ""
    epp: |
      apiVersion: llm-d.ai/v1
      kind: EndpointPickerConfig
      plugins:
        - type: prefill-filter
        - type: decode-filter
        - type: queue-scorer
        - type: max-score-picker
        - type: always-disagg-pd-decider
        - type: disagg-profile-handler
          parameters:
            deciders: {prefill: always-disagg-pd-decider}
        # This gives each request one pool that has both sides. The topology filter would pair a decoder with any prefill
        # from the moment that its pool's last one is deleted, until the feed has heard of that.
        - type: disaggregatedset-rollout-screener
          parameters:
            scope: {labelSelector: kvregistry_serving=true}
            revisionGating: {mode: max-role, revisionLabelKey: kvregistry_pool, roleLabelKey: llm-d.ai/role, requiredRoles: [prefill, decode]}
      schedulingProfiles:
        - name: prefill
          plugins: [{pluginRef: prefill-filter}, {pluginRef: queue-scorer}, {pluginRef: max-score-picker}]
        - name: decode
          plugins: [{pluginRef: decode-filter}, {pluginRef: queue-scorer}, {pluginRef: max-score-picker}]
