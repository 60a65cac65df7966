# Every replica reports the whole fleet, so the rules take the max of fleet figures and the sum of requests.
groups:
  - name: kvregistry
    rules:
      - alert: KvregistryDown
        expr: absent(up{job="kvregistry"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica answers. Engines serve on, but restarts go unannounced.

      - alert: KvregistryReplicaDown
        expr: up{job="kvregistry"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Read its log."

      - alert: KvregistryStale
        expr: kvregistry_stale_seconds > 60
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach etcd, and answers from memory. Run kvregistry status."

      - alert: KvregistryUnsettled
        expr: kvregistry_settled == 0 and kvregistry_stale_seconds == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} stays unsettled, so clients keep engines that may be dead. kvregistry status says why."

      - alert: KvregistryStoreFull
        expr: sum by (job) (increase(kvregistry_requests_total{code="store_full"}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: etcd's quota is full, so no engine can register. Compact and defragment it, then disarm its alarm.

      - alert: KvregistryRefusingRequests
        expr: |
          sum by (job) (rate(kvregistry_requests_total{code=~"unavailable|rate_limited", operation!="targets"}[5m]))
            / sum by (job) (rate(kvregistry_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests get 503 or 429. The clients' errors name the limit or the fault.

      - alert: KvregistryEtcdSlow
        expr: histogram_quantile(0.99, sum by (job, le) (rate(kvregistry_etcd_request_duration_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 1% of calls to etcd take over 0.5 s. Check its disk and network before leases lapse.

      - alert: KvregistryWatchersBehind
        expr: |
          histogram_quantile(0.99, sum by (job, le) (rate(kvregistry_watch_lag_seconds_bucket[5m]))) > 1
            or sum by (job) (increase(kvregistry_watchers_cut_off_total[10m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Some watchers hear of restarts late, or were cut off. The log has the addresses of those cut off.

  - name: kvregistry-fleet
    rules:
      # These two have the labels namespace and model, for routing. They lack them for a finding
      # about the registry itself, and where /v1/metrics is not scraped.
      - alert: KvregistryServingStopped
        expr: |
          max by (namespace, model, code) (kvregistry_namespace_findings{severity="critical"})
            or (max by (job, code) (kvregistry_findings{severity="critical"}) > 0
              unless on (code) kvregistry_namespace_findings{severity="critical"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The registry finds {{ $labels.code }}{{ with $labels.namespace }} in {{ . }}{{ end }}. Run kvregistry doctor -A."

      - alert: KvregistryServingEndangered
        expr: |
          max by (namespace, model, code) (kvregistry_namespace_findings{severity="warning"})
            or (max by (job, code) (kvregistry_findings{severity="warning"}) > 0
              unless on (code) kvregistry_namespace_findings{severity="warning"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The registry has found {{ $labels.code }}{{ with $labels.namespace }} in {{ . }}{{ end }} for 10 minutes. Run kvregistry doctor -A."

      - alert: KvregistryLeasesExpiring
        expr: max by (job) (increase(kvregistry_lease_expiries_total[10m])) > 0
        labels: {severity: info}
        annotations:
          summary: A process died, hung or lost its network without releasing its lease.

      - alert: KvregistryRegistrationsConflict
        expr: sum by (job, code) (rate(kvregistry_conflicts_total{code=~"rank_conflict|spec_conflict"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Registrations keep failing with {{ $labels.code }}. The log names the engine and the cause."

  - name: kvregistry-feeds
    rules:
      - alert: KvregistryFeedDown
        expr: up{job="kvregistry-feeds"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The feed {{ $labels.instance }} does not answer. Its router hears of no restart or drain."

      - alert: KvregistryFeedEmpty
        expr: kvregistry_feed_workers_fed == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The feed {{ $labels.instance }} has no worker for its router."

      - alert: KvregistryFeedWithoutRegistry
        expr: kvregistry_feed_registry_settled == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The feed {{ $labels.instance }} has no settled registry. Check its servers and its token."

      - alert: KvregistryFeedKeepsLapsedWorkers
        expr: kvregistry_feed_workers_kept > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The feed {{ $labels.instance }} keeps workers whose leases have lapsed. Check that their agents run, reach the registry and have a token."

      - alert: KvregistryFeedHoldsWorkers
        expr: kvregistry_feed_workers_held > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The feed {{ $labels.instance }} has held ready workers back for 30 minutes. Unless it is a rollout, its log says why."

      - alert: KvregistryFeedCallsFailing
        expr: sum by (job, instance) (rate(kvregistry_feed_router_calls_failed_total[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The router of the feed {{ $labels.instance }} refuses its calls, or does not answer."

      - alert: KvregistryFeedHasProblems
        expr: kvregistry_feed_problems > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The feed {{ $labels.instance }} has had a warning in its log for 15 minutes."
