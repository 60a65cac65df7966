rule_files: [alerts.yaml]

scrape_configs:
  # List each replica, and not their load balancer. The alerts expect this job name.
  - job_name: kvregistry
    # For a registry with TLS, which is any that serves other machines, in this job and the next:
    # scheme: https
    # tls_config: {ca_file: /etc/prometheus/kvregistry-ca.crt}
    static_configs:
      - targets: [127.0.0.1:7600]

  # Findings by namespace and model, so that an alert can reach the team that owns the fault.
  - job_name: kvregistry-findings
    metrics_path: /v1/metrics
    # The label "namespace" is the registry's, also where Kubernetes gives the target one.
    honor_labels: true
    # For a registry with tokens, a router token for all namespaces:
    # authorization: {credentials_file: /etc/prometheus/kvregistry.token}
    static_configs:
      - targets: [127.0.0.1:7600]

  # The engines' own metrics, discovered through the registry. SGLang serves them only with --enable-metrics.
  - job_name: engines
    http_sd_configs:
      - url: http://127.0.0.1:7600/v1/namespaces/default/targets
        refresh_interval: 15s
        # For a registry with TLS, an https:// URL and:
        # tls_config: {ca_file: /etc/prometheus/kvregistry-ca.crt}
        # For a registry with tokens, a router token:
        # authorization: {credentials_file: /etc/prometheus/kvregistry.token}
    relabel_configs:
      # Not "engine", which is vLLM's own label for a DP rank.
      - {source_labels: [__meta_kvregistry_engine], target_label: engine_name}
      - action: labelmap
        regex: __meta_kvregistry_(role|model)
