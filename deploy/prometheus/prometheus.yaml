rule_files: [alerts.yaml]

scrape_configs:
  # List each replica, and not their load balancer. The alerts expect this job name.
  - job_name: kvregistry
    static_configs:
      - targets: [127.0.0.1:7600]

  # The engines' own metrics, discovered through the registry.
  - job_name: engines
    http_sd_configs:
      - url: http://127.0.0.1:7600/v1/namespaces/default/targets
        refresh_interval: 15s
        # For a registry with tokens, a router token:
        # authorization: {credentials_file: /etc/prometheus/kvregistry.token}
    relabel_configs:
      - action: labelmap
        regex: __meta_kvregistry_(engine|role|model)
