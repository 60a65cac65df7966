{{/* Each takes the root and a role. */}}
{{- define "stack.engineContainer" -}}
{{- $values := (first .).Values }}
{{- $engine := $values.engine }}
command:
  - kvregistry
  - agent
  - --pod=$(POD_NAMESPACE)/$(POD_NAME)
  - --pod-uid=$(POD_UID)
  - --node=$(NODE_NAME)
  - --health-listen=:7602
  {{- /* A replacement pod has the same name, and so supersedes its predecessor. */}}
  {{- if gt (int $engine.nodes) 1 }}
  - --name={{ (first .).Release.Name }}-{{ last . }}-$(GROUP_INDEX)
  - --rendezvous=$(LWS_LEADER_ADDRESS):7601
  - --node-rank=$(LWS_WORKER_INDEX)
  {{- else }}
  - --name=$(POD_NAME)
  {{- end }}
  {{- range concat $engine.agentArgs (list "--") $engine.command (get $values (last .)).args $engine.args }}
  - {{ quote . }}
  {{- end }}
envFrom:
  - configMapRef: {name: {{ $values.registry }}-client}
env:
  - {name: MODEL, value: {{ quote $values.model }}}
  - {name: REVISION, value: {{ quote $values.revision }}}
  - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
  - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  {{- if gt (int $engine.nodes) 1 }}
  - {name: GROUP_INDEX, valueFrom: {fieldRef: {fieldPath: "metadata.labels['leaderworkerset.sigs.k8s.io/group-index']"}}}
  {{- end }}
  {{- range $engine.env }}
  - {{ toJson . }}
  {{- end }}
ports:
  - {name: agent, containerPort: 7602}
# The first paces a rollout, and the second restarts an engine that has hung. Neither depends on the registry.
readinessProbe:
  httpGet: {path: /readyz, port: agent}
  periodSeconds: 2
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: agent}
  periodSeconds: 5
  timeoutSeconds: 5
  # A hung engine may ignore SIGTERM, and would then have the pod's whole grace period.
  terminationGracePeriodSeconds: 15
volumeMounts:
  - {name: kvregistry, mountPath: /etc/kvregistry, readOnly: true}
  - {name: shm, mountPath: /dev/shm}
  {{- range $engine.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "stack.enginePod" -}}
{{- $root := first . }}
{{- $values := $root.Values }}
{{- $side := get $values (last .) }}
metadata:
  labels: {{ merge (include "stack.labels" . | fromJson) $side.labels | toJson }}
  annotations: {{ toJson $side.annotations }}
spec:
  {{- mergeOverwrite (include "stack.pod" . | fromYaml) $values.engine.pod | toYaml | nindent 2 }}
  serviceAccountName: {{ $values.registry }}-engine
  {{- with $side.sidecars }}
  initContainers:
    {{- range $name, $container := . }}
    - {{ include "stack.container" (list $root $name (merge (dict "restartPolicy" "Always") $container)) }}
    {{- end }}
  {{- end }}
  containers:
    - {{ include "stack.container" (list $root "engine" (mergeOverwrite (include "stack.engineContainer" . | fromYaml) $values.engine.container)) }}
  volumes:
    - {name: home, emptyDir: {}}
    - {name: shm, emptyDir: {medium: Memory}}
    - name: kvregistry
      projected:
        sources:
          - serviceAccountToken: {audience: kvregistry, path: token}
          - configMap: {name: {{ $values.registry }}-ca}
    {{- range $values.engine.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
