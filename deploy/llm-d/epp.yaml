# llm-d's endpoint picker, on the file that `kvregistry feed llm-d` keeps. It suits --pairing hold and --pairing label.
apiVersion: llm-d.ai/v1
kind: EndpointPickerConfig
plugins:
  - type: file-discovery
    parameters: {path: /etc/llm-d/endpoints.yaml, watchFile: true}
  - type: prefill-filter
  - type: decode-filter
  - type: queue-scorer
  - type: max-score-picker
  - type: always-disagg-pd-decider
  - type: disagg-profile-handler
    parameters:
      deciders: {prefill: always-disagg-pd-decider}
  # These two take a pool for a host, and so keep a request's prefill in its decoder's pool.
  - type: topology-extractor
    parameters: {hostname: kvregistry_pool}
  - type: topology-affinity-filter
    parameters: {minAffinity: host}
  # This lets a request name its pool in x-llm-d-disagg-revision. The other modes count Kubernetes Pods, see none, and answer 503.
  - type: disaggregatedset-rollout-screener
    parameters:
      scope: {labelSelector: kvregistry_pool}
      revisionGating: {mode: disabled, revisionLabelKey: kvregistry_pool}
schedulingProfiles:
  # The topology filter lets every prefill through when none matches. Keep it before any filter that could remove a pool's last one.
  - name: prefill
    plugins: [{pluginRef: prefill-filter}, {pluginRef: topology-affinity-filter}, {pluginRef: queue-scorer}, {pluginRef: max-score-picker}]
  - name: decode
    plugins: [{pluginRef: decode-filter}, {pluginRef: queue-scorer}, {pluginRef: max-score-picker}]
dataLayer:
  discovery:
    endpoints: {pluginRef: file-discovery}
