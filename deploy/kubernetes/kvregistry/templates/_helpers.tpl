{{- define "kvregistry.namespaces" -}}
{{ .Values.namespaces | default (list .Release.Namespace) | toJson }}
{{- end }}

{{- define "kvregistry.host" -}}
{{ .Release.Name }}.{{ .Release.Namespace }}.svc
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "kvregistry.labels" -}}
{{ dict "app.kubernetes.io/name" "kvregistry" "app.kubernetes.io/instance" (first .).Release.Name "app.kubernetes.io/component" (last .) | toJson }}
{{- end }}

{{/* Takes the root and the pod's own values. */}}
{{- define "kvregistry.pod" -}}
{{- $user := dict "runAsNonRoot" true "runAsUser" 65532 "runAsGroup" 65532 "fsGroup" 65532 "fsGroupChangePolicy" "OnRootMismatch" }}
{{- $_ := set $user "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- /* A Service named kvregistry would fill the variables from which flags are read. */}}
{{- $pod := dict "enableServiceLinks" false "imagePullSecrets" (first .).Values.imagePullSecrets "securityContext" $user }}
{{- mergeOverwrite $pod (last .) | toYaml }}
{{- end }}

{{- define "kvregistry.container" -}}
image: {{ required "set image to the one that you built from the Dockerfile" .Values.image | quote }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
