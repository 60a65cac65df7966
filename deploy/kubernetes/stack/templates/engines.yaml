{{- if not .Values.engine.command }}
{{- fail "engine.command is empty: give --values a file of deploy/kubernetes/examples" }}
{{- end }}
{{- /* Only a real install can look anything up. Without the account, Kubernetes makes no pod either. */}}
{{- if and (lookup "v1" "ServiceAccount" .Release.Namespace "default") (not (lookup "v1" "ServiceAccount" .Release.Namespace (printf "%s-engine" .Values.registry))) }}
{{- fail (printf "the registry admits no engines in %s: add it to `namespaces` of the release %s" .Release.Namespace .Values.registry) }}
{{- end }}
{{- range $role := list "prefill" "decode" }}
{{- $name := printf "%s-%s" $.Release.Name $role }}
{{- $labels := include "stack.labels" (list $ $role) }}
---
{{- if gt (int $.Values.engine.nodes) 1 }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: {{ $name }}, namespace: {{ quote $.Release.Namespace }}, labels: {{ $labels }}}
spec:
  replicas: {{ (get $.Values $role).replicas }}
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: {{ $.Values.engine.nodes }}
    # Node 0 gives no node the boot id twice.
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      {{- include "stack.enginePod" (list $ $role) | nindent 6 }}
{{- else }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: {{ $name }}, namespace: {{ quote $.Release.Namespace }}, labels: {{ $labels }}}
spec:
  replicas: {{ (get $.Values $role).replicas }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  # A rollout takes the next old pod only when the feed has had time to try and to label the new one.
  minReadySeconds: 15
  selector: {matchLabels: {{ $labels }}}
  template:
    {{- include "stack.enginePod" (list $ $role) | nindent 4 }}
{{- end }}
{{- end }}
