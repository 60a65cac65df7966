{{- $name := .Release.Name }}
{{- $rules := list (dict "name" (printf "%s/%s-admin" .Release.Namespace $name) "role" "admin" "namespaces" (list "*")) }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
# For operators, through `kubectl create token`.
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}-admin, namespace: {{ quote .Release.Namespace }}}
automountServiceAccountToken: false
{{- range include "kvregistry.namespaces" . | fromJsonArray }}
{{- $rules = append $rules (dict "name" (printf "%s/%s-engine" . $name) "role" "worker") }}
{{- if $.Values.feed.enabled }}
{{- $rules = append $rules (dict "name" (printf "%s/%s-feed" . $name) "role" "router") }}
{{- end }}
---
# The account, its rule and its settings come from one name, so no pod gets a token for another namespace than the one it registers in.
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}-engine, namespace: {{ quote . }}}
automountServiceAccountToken: false
---
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ $name }}-client, namespace: {{ quote . }}}
data:
  KVREGISTRY_SERVER: https://{{ include "kvregistry.host" $ }}:7600
  KVREGISTRY_NAMESPACE: {{ quote . }}
  KVREGISTRY_TOKEN_FILE: /etc/kvregistry/token
  KVREGISTRY_CA_CERT: /etc/kvregistry/ca.crt
{{- end }}
{{- range $rule := .Values.serviceAccounts }}
{{- range $rules }}
{{- if eq .name $rule.name }}
{{- fail (printf "serviceAccounts names %s, which already has a rule: use another account" .name) }}
{{- end }}
{{- end }}
{{- $rules = append $rules $rule }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ $name }}-service-accounts, namespace: {{ quote .Release.Namespace }}}
data:
  service-accounts.yaml: |
    {{- dict "service_accounts" $rules | toYaml | nindent 4 }}
