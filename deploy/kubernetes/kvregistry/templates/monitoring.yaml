{{- $name := .Release.Name }}
{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.enabled }}
{{- $metadata := dict "name" $name "namespace" .Release.Namespace "labels" $monitoring.labels | toJson }}
{{- $tls := dict "serverName" (include "kvregistry.host" .) "ca" (dict "configMap" (dict "name" (printf "%s-ca" $name) "key" "ca.crt")) | toJson }}
# The alerts expect these names of jobs.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{ $metadata }}
spec:
  selector: {matchLabels: {{ include "kvregistry.labels" (list . "registry") }}}
  endpoints:
    - port: https
      scheme: https
      tlsConfig: {{ $tls }}
      relabelings: [{targetLabel: job, replacement: kvregistry}]
    {{- with $monitoring.tokenSecret }}
    - port: https
      scheme: https
      tlsConfig: {{ $tls }}
      path: /v1/metrics
      authorization: {credentials: {name: {{ quote . }}, key: token}}
      honorLabels: true
      # Or a finding about the registry itself would get the release's namespace.
      relabelings: [{targetLabel: job, replacement: kvregistry-findings}, {action: labeldrop, regex: namespace}]
    {{- end }}
{{- if .Values.feed.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ $metadata }}
spec:
  namespaceSelector: {matchNames: {{ include "kvregistry.namespaces" . }}}
  selector: {matchLabels: {{ include "kvregistry.labels" (list . "feed") }}}
  podMetricsEndpoints:
    - port: metrics
      relabelings: [{targetLabel: job, replacement: kvregistry-feeds}]
{{- end }}
{{- with $monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ $metadata }}
spec:
  groups: {{ (fromYaml .).groups | required "monitoring.rules has no groups: give --set-file monitoring.rules=deploy/prometheus/alerts.yaml" | toJson }}
{{- end }}
{{- with $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ $name }}-dashboard, namespace: {{ quote $.Release.Namespace }}, labels: {grafana_dashboard: "1"}}
data:
  kvregistry.json: {{ toJson . }}
{{- end }}
{{- end }}
