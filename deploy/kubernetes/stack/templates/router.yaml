{{- $name := printf "%s-router" .Release.Name }}
{{- $router := .Values.router }}
{{- $labels := include "stack.labels" (list . "router") }}
{{- $metadata := dict "name" $name "namespace" .Release.Namespace "labels" (fromJson $labels) | toJson }}
{{- range $key, $text := $router.files }}
{{- $_ := required (printf "router.files.%s is empty: give it with --set-file" $key) $text }}
{{- end }}
{{- if $router.containers }}
apiVersion: apps/v1
kind: Deployment
metadata: {{ $metadata }}
spec:
  replicas: {{ $router.replicas }}
  selector: {matchLabels: {{ $labels }}}
  template:
    metadata:
      labels: {{ $labels }}
      annotations: {checksum/files: {{ toJson $router.files | sha256sum | quote }}}
    spec:
      {{- mergeOverwrite (include "stack.pod" . | fromYaml) $router.pod | toYaml | nindent 6 }}
      serviceAccountName: {{ $name }}
      containers:
        {{- range $key, $container := $router.containers }}
        {{- $mounts := append (default list $container.volumeMounts) (dict "name" "files" "mountPath" "/etc/router") }}
        - {{ include "stack.container" (list $ $key (merge (dict "volumeMounts" $mounts) $container)) }}
        {{- end }}
      volumes:
        - {name: home, emptyDir: {}}
        - {name: files, configMap: {name: {{ $name }}}}
---
apiVersion: v1
kind: ConfigMap
metadata: {{ $metadata }}
{{- with $router.files }}
data:
  {{- range $key, $text := . }}
  {{ $key }}.yaml: {{ toJson $text }}
  {{- end }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata: {{ $metadata }}
spec:
  selector: {{ $labels }}
  ports:
    - {name: http, port: {{ $router.port }}}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{ $metadata }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{ $metadata }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{ $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
{{- end }}
