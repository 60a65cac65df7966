# vLLM with NIXL behind vllm-router. The image also needs `pip install nixl vllm-router`.
engine:
  command: [vllm, serve, $(MODEL), --revision=$(REVISION), --port=8000]
prefill:
  args: [--kv-transfer-config, '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}']
decode:
  args: [--kv-transfer-config, '{"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}']
router:
  containers:
    vllm-router:
      command:
        - vllm-router
        - --host=0.0.0.0
        - --port=8080
        - --vllm-pd-disaggregation
        - --service-discovery
        - --service-discovery-namespace=$(POD_NAMESPACE)
        - --service-discovery-port=8000
        - --prefill-selector
        - app.kubernetes.io/instance=$(STACK)
        - app.kubernetes.io/component=prefill
        - kvregistry_serving=true
        - --decode-selector
        - app.kubernetes.io/instance=$(STACK)
        - app.kubernetes.io/component=decode
        - kvregistry_serving=true
      readinessProbe:
        tcpSocket: {port: 8080}
        periodSeconds: 2
