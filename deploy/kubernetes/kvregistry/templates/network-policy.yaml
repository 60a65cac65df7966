{{- if .Values.networkPolicy.enabled }}
{{- $namespaces := include "kvregistry.namespaces" . | fromJsonArray }}
{{- $prometheus := ternary (list .Values.monitoring.namespace) list .Values.monitoring.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: {{ .Release.Name }}, namespace: {{ quote .Release.Namespace }}}
spec:
  podSelector: {matchLabels: {{ include "kvregistry.labels" (list . "registry") }}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7600}]
      from:
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ concat (list .Release.Namespace) $namespaces $prometheus | uniq | toJson }}}
        {{- range .Values.networkPolicy.from }}
        - {{ toJson . }}
        {{- end }}
{{- if .Values.feed.enabled }}
{{- range $namespaces }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: {{ $.Release.Name }}-feed, namespace: {{ quote . }}}
spec:
  podSelector: {matchLabels: {{ include "kvregistry.labels" (list $ "feed") }}}
  policyTypes: [Ingress]
  {{- range $prometheus }}
  ingress:
    - ports: [{port: 7603}]
      from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}}}]
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
