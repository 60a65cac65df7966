# For promtool test rules. Each case lists every alert that fires, so it also shows that the others do not.
rule_files: [alerts.yaml]

tests:
  - name: a healthy registry, with a brief start of an engine and one restart
    interval: 1m
    input_series:
      - {series: 'up{job="kvregistry", instance="a"}', values: 1x60}
      - {series: 'kvregistry_settled{job="kvregistry", instance="a"}', values: 1x57 0x2}
      - {series: 'kvregistry_stale_seconds{job="kvregistry", instance="a"}', values: 0x60}
      - {series: 'kvregistry_findings{job="kvregistry", code="missing_ranks", severity="warning"}', values: 0x55 1x4}
      - {series: 'kvregistry_findings{job="kvregistry", code="unchecked_pairs", severity="info"}', values: 1x60}
      - {series: 'kvregistry_conflicts_total{job="kvregistry", code="superseded"}', values: 0+1x60}
      - {series: 'kvregistry_requests_total{job="kvregistry", operation="renew", code="ok"}', values: 0+100x60}
      - {series: 'kvregistry_requests_total{job="kvregistry", operation="targets", code="unavailable"}', values: 0+50x60}
    promql_expr_test:
      - {expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 1h, exp_samples: []}

  - name: the last replica dies
    interval: 1m
    input_series:
      - {series: 'up{job="kvregistry", instance="a"}', values: 0x30}
      - {series: 'up{job="kvregistry", instance="b"}', values: 1x20 0x9}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KvregistryReplicaDown"}', value: 1}
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="KvregistryReplicaDown"}', value: 1}
          - {labels: '{alertname="KvregistryDown"}', value: 1}

  - name: etcd is away from one replica, and slow and full for another
    interval: 1m
    input_series:
      - {series: 'up{job="kvregistry", instance="a"}', values: 1x20}
      - {series: 'kvregistry_stale_seconds{job="kvregistry", instance="a"}', values: 0+60x20}
      - {series: 'kvregistry_settled{job="kvregistry", instance="a"}', values: 0x20}
      - {series: 'kvregistry_stale_seconds{job="kvregistry", instance="b"}', values: 0x20}
      - {series: 'kvregistry_settled{job="kvregistry", instance="b"}', values: 0x20}
      - {series: 'kvregistry_requests_total{job="kvregistry", operation="register", code="store_full"}', values: 0+1x20}
      - {series: 'kvregistry_requests_total{job="kvregistry", operation="renew", code="unavailable"}', values: 0+1x20}
      - {series: 'kvregistry_etcd_request_duration_seconds_bucket{job="kvregistry", le="1.64"}', values: 0+1x20}
      - {series: 'kvregistry_etcd_request_duration_seconds_bucket{job="kvregistry", le="+Inf"}', values: 0+1x20}
      - {series: 'kvregistry_watchers_cut_off_total{job="kvregistry"}', values: 0+1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KvregistryStale"}', value: 1}
          - {labels: '{alertname="KvregistryUnsettled"}', value: 1}
          - {labels: '{alertname="KvregistryStoreFull"}', value: 1}
          - {labels: '{alertname="KvregistryRefusingRequests"}', value: 1}
          - {labels: '{alertname="KvregistryEtcdSlow"}', value: 1}
          - {labels: '{alertname="KvregistryWatchersBehind"}', value: 1}

  - name: a sick fleet alerts once, however many replicas see it
    interval: 1m
    input_series:
      - {series: 'up{job="kvregistry", instance="a"}', values: 1x60}
      - {series: 'kvregistry_findings{job="kvregistry", instance="a", code="model_cannot_serve", severity="critical"}', values: 1x60}
      - {series: 'kvregistry_findings{job="kvregistry", instance="b", code="model_cannot_serve", severity="critical"}', values: 1x60}
      - {series: 'kvregistry_findings{job="kvregistry", instance="a", code="crash_loop", severity="warning"}', values: 1x60}
      - {series: 'kvregistry_findings{job="kvregistry", instance="b", code="crash_loop", severity="warning"}', values: 1x60}
      - {series: 'kvregistry_lease_expiries_total{job="kvregistry", instance="a"}', values: 0x55 1x4}
      - {series: 'kvregistry_conflicts_total{job="kvregistry", code="rank_conflict"}', values: 0+1x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="KvregistryServingStopped"}', value: 1}
          - {labels: '{alertname="KvregistryServingEndangered"}', value: 1}
          - {labels: '{alertname="KvregistryLeasesExpiring"}', value: 1}
          - {labels: '{alertname="KvregistryRegistrationsConflict"}', value: 1}

  - name: a finding alerts once, with the namespace and the model that have it
    interval: 1m
    input_series:
      - {series: 'up{job="kvregistry", instance="a"}', values: 1x20}
      - {series: 'kvregistry_findings{job="kvregistry", instance="a", code="model_cannot_serve", severity="critical"}', values: 1x20}
      - {series: 'kvregistry_findings{job="kvregistry", instance="a", code="replica_lost", severity="warning"}', values: 1x20}
      - {series: 'kvregistry_namespace_findings{instance="a", namespace="team", model="m", code="model_cannot_serve", severity="critical"}', values: 1x20}
      - {series: 'kvregistry_namespace_findings{instance="b", namespace="team", model="m", code="model_cannot_serve", severity="critical"}', values: 1x20}
    alert_rule_test:
      - alertname: KvregistryServingStopped
        eval_time: 20m
        exp_alerts:
          - exp_labels: {namespace: team, model: m, code: model_cannot_serve, severity: critical}
            exp_annotations: {summary: The registry finds model_cannot_serve in team. Run kvregistry doctor -A.}
      - alertname: KvregistryServingEndangered
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: kvregistry, code: replica_lost, severity: warning}
            exp_annotations: {summary: The registry has found replica_lost for 10 minutes. Run kvregistry doctor -A.}

  - name: a healthy feed, through a rollout, a restart of its router and a brief lapse
    interval: 1m
    input_series:
      - {series: 'up{job="kvregistry", instance="a"}', values: 1x60}
      - {series: 'up{job="kvregistry-feeds", instance="f"}', values: 1x60}
      - {series: 'kvregistry_feed_workers_fed{job="kvregistry-feeds", instance="f"}', values: 8x60}
      - {series: 'kvregistry_feed_workers_held{job="kvregistry-feeds", instance="f"}', values: 0x40 2x19}
      - {series: 'kvregistry_feed_workers_kept{job="kvregistry-feeds", instance="f"}', values: 0x58 1x1}
      - {series: 'kvregistry_feed_registry_settled{job="kvregistry-feeds", instance="f"}', values: 1x57 0x2}
      - {series: 'kvregistry_feed_problems{job="kvregistry-feeds", instance="f"}', values: 0x57 1x2}
      - {series: 'kvregistry_feed_router_calls_failed_total{job="kvregistry-feeds", instance="f", method="GET"}', values: 0x57 5x2}
    promql_expr_test:
      - {expr: *firing, eval_time: 1h, exp_samples: []}

  - name: a sick feed, and one that is gone
    interval: 1m
    input_series:
      - {series: 'up{job="kvregistry", instance="a"}', values: 1x60}
      - {series: 'up{job="kvregistry-feeds", instance="gone"}', values: 0x60}
      - {series: 'kvregistry_feed_workers_fed{job="kvregistry-feeds", instance="f"}', values: 0x60}
      - {series: 'kvregistry_feed_workers_held{job="kvregistry-feeds", instance="f"}', values: 2x60}
      - {series: 'kvregistry_feed_workers_kept{job="kvregistry-feeds", instance="f"}', values: 1x60}
      - {series: 'kvregistry_feed_registry_settled{job="kvregistry-feeds", instance="f"}', values: 0x60}
      - {series: 'kvregistry_feed_problems{job="kvregistry-feeds", instance="f"}', values: 1x60}
      - {series: 'kvregistry_feed_router_calls_failed_total{job="kvregistry-feeds", instance="f", method="GET"}', values: 0+60x60}
      - {series: 'kvregistry_feed_router_calls_failed_total{job="kvregistry-feeds", instance="f", method="POST"}', values: 0+1x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="KvregistryFeedDown"}', value: 1}
          - {labels: '{alertname="KvregistryFeedEmpty"}', value: 1}
          - {labels: '{alertname="KvregistryFeedWithoutRegistry"}', value: 1}
          - {labels: '{alertname="KvregistryFeedKeepsLapsedWorkers"}', value: 1}
          - {labels: '{alertname="KvregistryFeedHoldsWorkers"}', value: 1}
          - {labels: '{alertname="KvregistryFeedCallsFailing"}', value: 1}
          - {labels: '{alertname="KvregistryFeedHasProblems"}', value: 1}
