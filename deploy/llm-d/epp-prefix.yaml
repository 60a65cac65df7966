# llm-d's endpoint picker for engines without P/D. It sends a request to the engine whose KV events show the longest prefix of it.
apiVersion: llm-d.ai/v1
kind: EndpointPickerConfig
plugins:
  - type: file-discovery
    parameters: {path: /etc/llm-d/endpoints.yaml, watchFile: true}
  # The URL is that of a vLLM server of the model, which the picker asks for each prompt's tokens.
  - type: token-producer
    parameters:
      modelName: Qwen/Qwen3-8B
      vllm: {url: "http://127.0.0.1:8000"}
  - type: endpoint-notification-source
  - type: metrics-data-source
  - type: core-metrics-extractor
  - type: precise-prefix-cache-producer
    parameters:
      tokenProcessorConfig: {blockSizeTokens: 16}
      kvEventsConfig: {engineType: vllm}
  - type: prefix-cache-scorer
    parameters: {prefixMatchInfoProducerName: precise-prefix-cache-producer}
  - type: queue-scorer
  - type: max-score-picker
  - type: single-profile-handler
schedulingProfiles:
  - name: default
    plugins: [{pluginRef: prefix-cache-scorer, weight: 3}, {pluginRef: queue-scorer}, {pluginRef: max-score-picker}]
dataLayer:
  discovery:
    endpoints: {pluginRef: file-discovery}
  sources:
    - pluginRef: metrics-data-source
      extractors: [{pluginRef: core-metrics-extractor}]
    - pluginRef: endpoint-notification-source
      extractors: [{pluginRef: precise-prefix-cache-producer}]
