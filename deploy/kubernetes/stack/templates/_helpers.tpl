{{/* Takes the root and a component. */}}
{{- define "stack.labels" -}}
{{ dict "app.kubernetes.io/instance" (first .).Release.Name "app.kubernetes.io/component" (last .) | toJson }}
{{- end }}

{{/* What restricted Pod Security asks of a pod. A Service named kvregistry would fill the variables from which flags are read. */}}
{{- define "stack.pod" -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "stack.defaults" -}}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
env:
  # The image need not know the user.
  - {name: HOME, value: /home/app}
  - {name: USER, value: app}
  - {name: STACK, value: {{ quote .Release.Name }}}
  - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
volumeMounts:
  - {name: home, mountPath: /home/app}
{{- end }}

{{/* Takes the root, a name and a container, and adds the defaults. */}}
{{- define "stack.container" -}}
{{- $root := index . 0 }}
{{- $name := index . 1 }}
{{- $own := index . 2 }}
{{- $defaults := include "stack.defaults" $root | fromYaml }}
{{- $lists := dict "env" (concat $defaults.env (default list $own.env)) "volumeMounts" (concat $defaults.volumeMounts (default list $own.volumeMounts)) }}
{{- $image := hasKey $own "image" | ternary $own.image $root.Values.image | required (printf "set the image of the container %s" $name) }}
{{- mergeOverwrite $defaults $own $lists (dict "name" $name "image" $image) | toJson }}
{{- end }}
