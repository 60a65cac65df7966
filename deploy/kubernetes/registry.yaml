# Three stateless replicas on an etcd of yours. Set the image and the etcd endpoints.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvregistry
spec:
  replicas: 3
  selector:
    matchLabels: {app.kubernetes.io/name: kvregistry}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvregistry}
    spec:
      # Or the Service below would fill the KVREGISTRY_ variables, from which flags are read.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: kvregistry}
      containers:
        - name: kvregistry
          image: kvregistry
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --listen=:7600
            - --etcd-endpoints=etcd-0.etcd:2379,etcd-1.etcd:2379,etcd-2.etcd:2379
            - --tokens=/etc/kvregistry/tokens.yaml
            - --plain-http
          ports:
            - {name: http, containerPort: 7600}
          # Neither probe fails when etcd goes away: a replica then answers from its memory, which a restart would lose.
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # The pod leaves the Service before it stops listening.
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # The whole Secret, as a subPath would not follow its changes.
            - {name: tokens, mountPath: /etc/kvregistry, readOnly: true}
      volumes:
        - name: tokens
          secret: {secretName: kvregistry-tokens}
---
apiVersion: v1
kind: Service
metadata:
  name: kvregistry
spec:
  selector: {app.kubernetes.io/name: kvregistry}
  ports:
    - {name: http, port: 7600, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvregistry
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: kvregistry}
