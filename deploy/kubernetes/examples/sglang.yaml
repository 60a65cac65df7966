# SGLang behind SMG. The image also needs `pip install smg`. On IPv6, change both --host flags to "::".
engine:
  command: [python3, -m, sglang.launch_server, --model-path=$(MODEL), --revision=$(REVISION), --host=0.0.0.0, --port=30000, --enable-metrics]
prefill:
  args: [--disaggregation-mode=prefill, --disaggregation-bootstrap-port=8998]
  annotations: {sglang.ai/bootstrap-port: "8998"}
decode:
  args: [--disaggregation-mode=decode]
router:
  containers:
    smg:
      command:
        # Not the command smg, which may be that of sglang-router.
        - python3
        - -m
        - smg.cli
        - launch
        - --host=0.0.0.0
        - --port=8080
        - --pd-disaggregation
        - --service-discovery
        - --service-discovery-namespace=$(POD_NAMESPACE)
        - --service-discovery-port=30000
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
