{{- $name := .Release.Name }}
{{- $ca := .Values.tls.ca }}
{{- if ne (empty .Values.tls.secret) (empty $ca) }}
{{- fail "tls.secret and tls.ca go together: give the CA with --set-file tls.ca=ca.crt" }}
{{- end }}
{{- if and $ca (or (contains "PRIVATE KEY" $ca) (not (contains "BEGIN CERTIFICATE" $ca))) }}
{{- fail "tls.ca must be the text of a PEM certificate, with no key: give it with --set-file tls.ca=ca.crt" }}
{{- end }}
{{- if not $ca }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace (printf "%s-tls" $name)).data }}
{{- if not $data }}
{{- $authority := genCA (printf "%s CA" $name) 3650 }}
{{- /* Loopback is for kubectl port-forward. */}}
{{- $cert := genSignedCert $name (list "127.0.0.1" "::1") (list (include "kvregistry.host" .) $name "localhost") 3650 $authority }}
{{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $cert.Cert) "tls.key" (b64enc $cert.Key) }}
{{- end }}
{{- $ca = get $data "ca.crt" | b64dec }}
apiVersion: v1
kind: Secret
metadata: {name: {{ $name }}-tls, namespace: {{ quote .Release.Namespace }}}
type: kubernetes.io/tls
data: {{ toJson $data }}
{{- end }}
{{- range append (include "kvregistry.namespaces" . | fromJsonArray) .Release.Namespace | uniq }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ $name }}-ca, namespace: {{ quote . }}}
data:
  ca.crt: {{ quote $ca }}
{{- end }}
