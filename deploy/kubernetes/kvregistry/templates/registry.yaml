{{- $name := .Release.Name }}
{{- $labels := include "kvregistry.labels" (list . "registry") }}
{{- $etcd := .Values.etcd }}
apiVersion: apps/v1
kind: {{ if $etcd.endpoints }}Deployment{{ else }}StatefulSet{{ end }}
metadata: {name: {{ $name }}, namespace: {{ quote .Release.Namespace }}, labels: {{ $labels }}}
spec:
  selector: {matchLabels: {{ $labels }}}
  {{- if $etcd.endpoints }}
  replicas: {{ $etcd.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  {{- else }}
  replicas: 1
  serviceName: {{ $name }}
  # In the default order, a pod that a wrong value keeps from starting is never replaced.
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ quote .Values.storage.size }}}}
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
  template:
    metadata: {labels: {{ $labels }}}
    spec:
      {{- $spread := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" }}
      {{- $_ := set $spread "labelSelector" (dict "matchLabels" (fromJson $labels)) }}
      {{- include "kvregistry.pod" (list . (mergeOverwrite (dict "topologySpreadConstraints" (list $spread)) .Values.registry.pod)) | nindent 6 }}
      serviceAccountName: {{ $name }}
      containers:
        - name: registry
          {{- include "kvregistry.container" . | nindent 10 }}
          args:
            - serve
            - --listen=:7600
            - --data-dir=/var/lib/kvregistry/data
            - --tls-cert=/etc/kvregistry/tls.crt
            - --tls-key=/etc/kvregistry/tls.key
            - --service-accounts=/etc/kvregistry/service-accounts.yaml
            {{- if .Values.tokensSecret }}
            - --tokens=/etc/kvregistry/tokens.yaml
            {{- end }}
            {{- with $etcd.endpoints }}
            - {{ printf "--etcd-endpoints=%s" (join "," .) | quote }}
            {{- end }}
            {{- if $etcd.caSecret }}
            - --etcd-ca=/etc/kvregistry/etcd-ca.crt
            {{- end }}
            {{- if $etcd.clientSecret }}
            - --etcd-cert=/etc/kvregistry/etcd.crt
            - --etcd-key=/etc/kvregistry/etcd.key
            {{- end }}
            {{- if $etcd.loginSecret }}
            - --etcd-password-file=/etc/kvregistry/etcd-password
            {{- end }}
            {{- range .Values.registry.args }}
            - {{ quote . }}
            {{- end }}
          {{- with $etcd.loginSecret }}
          env:
            - name: KVREGISTRY_ETCD_USER
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: username}}
          {{- end }}
          ports:
            - {name: https, containerPort: 7600}
          # No probe fails when etcd goes away: a replica then answers from its memory, which a restart would lose.
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
            failureThreshold: 6
          {{- if $etcd.endpoints }}
          lifecycle:
            # The pod leaves the Service before it stops listening.
            preStop:
              sleep: {seconds: 5}
          {{- end }}
          resources: {{ toJson .Values.registry.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/kvregistry, readOnly: true}
            - {name: data, mountPath: /var/lib/kvregistry}
      volumes:
        {{- if $etcd.endpoints }}
        - name: data
          emptyDir: {}
        {{- end }}
        # The registry reads these files again when the kubelet replaces them.
        - name: config
          projected:
            sources:
              - configMap: {name: {{ $name }}-service-accounts}
              - secret:
                  name: {{ .Values.tls.secret | default (printf "%s-tls" $name) | quote }}
                  items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
              {{- with .Values.tokensSecret }}
              - secret: {name: {{ quote . }}, items: [{key: tokens.yaml, path: tokens.yaml}]}
              {{- end }}
              {{- with $etcd.caSecret }}
              - secret: {name: {{ quote . }}, items: [{key: ca.crt, path: etcd-ca.crt}]}
              {{- end }}
              {{- with $etcd.clientSecret }}
              - secret: {name: {{ quote . }}, items: [{key: tls.crt, path: etcd.crt}, {key: tls.key, path: etcd.key}]}
              {{- end }}
              {{- with $etcd.loginSecret }}
              - secret: {name: {{ quote . }}, items: [{key: password, path: etcd-password}]}
              {{- end }}
---
apiVersion: v1
kind: Service
metadata: {name: {{ $name }}, namespace: {{ quote .Release.Namespace }}, labels: {{ $labels }}}
spec:
  selector: {{ $labels }}
  ports:
    - {name: https, port: 7600, targetPort: https}
---
# The one pod of an embedded etcd may be evicted too: engines serve on, and a node's drain must not hang.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: {matchLabels: {{ $labels }}}
