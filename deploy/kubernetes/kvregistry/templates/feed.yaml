{{- $name := printf "%s-feed" .Release.Name }}
{{- $feed := .Values.feed }}
{{- $labels := include "kvregistry.labels" (list . "feed") }}
{{- $namespaces := include "kvregistry.namespaces" . | fromJsonArray }}
{{- range keys $feed.argsIn }}
{{- if not (has . $namespaces) }}
{{- fail (printf "feed.argsIn names %s, which is not in namespaces" .) }}
{{- end }}
{{- end }}
{{- if $feed.enabled }}
{{- range $namespaces }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ $name }}, namespace: {{ quote . }}, labels: {{ $labels }}}
spec:
  # Two feeds could each choose a pool. The labels stay while there is none.
  replicas: 1
  strategy: {type: Recreate}
  selector: {matchLabels: {{ $labels }}}
  template:
    metadata: {labels: {{ $labels }}}
    spec:
      {{- include "kvregistry.pod" (list $ $feed.pod) | nindent 6 }}
      serviceAccountName: {{ $name }}
      containers:
        - name: feed
          {{- include "kvregistry.container" $ | nindent 10 }}
          args:
            - feed
            - kubernetes
            - --metrics-listen=:7603
            {{- if $feed.followCordons }}
            - --follow-cordons
            {{- end }}
            {{- range concat $feed.args (get $feed.argsIn . | default list) }}
            - {{ quote . }}
            {{- end }}
          envFrom:
            - configMapRef: {name: {{ $.Release.Name }}-client}
          env: {{ toJson $feed.env }}
          ports:
            - {name: metrics, containerPort: 7603}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          resources: {{ toJson $feed.resources }}
          volumeMounts:
            - {name: kvregistry, mountPath: /etc/kvregistry, readOnly: true}
      volumes:
        - name: kvregistry
          projected:
            sources:
              - serviceAccountToken: {audience: kvregistry, path: token}
              - configMap: {name: {{ $.Release.Name }}-ca}
{{- end }}
{{- end }}
