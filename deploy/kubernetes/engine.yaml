# Stock SGLang prefill engines under the agent. For decode, copy this file and change every "prefill" to "decode".
# A StatefulSet keeps each pod's name, so a new pod supersedes the one that it replaces.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: prefill
spec:
  serviceName: prefill
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: prefill}
  template:
    metadata:
      labels: {app.kubernetes.io/name: prefill}
    spec:
      # Or the registry's Service would fill the KVREGISTRY_ variables, from which flags are read.
      enableServiceLinks: false
      # From SIGTERM, the agent's --drain-timeout of 30 minutes, and one more for the engine's own shutdown. An idle pod stops in seconds.
      terminationGracePeriodSeconds: 1860
      containers:
        - name: engine
          # Your SGLang image, with the kvregistry binary on its PATH.
          image: sglang-with-kvregistry
          imagePullPolicy: IfNotPresent
          command:
            - kvregistry
            - agent
            - --name=$(POD_NAME)
            - --node=$(NODE_NAME)
            - --health-listen=:7602
            - --label=node=$(NODE_NAME)
            - --
            - python3
            - -m
            - sglang.launch_server
            - --model-path=$(MODEL)
            - --host=0.0.0.0
            - --port=30000
            - --enable-metrics
            - --disaggregation-mode=prefill
            - --disaggregation-bootstrap-port=8998
          env:
            - {name: MODEL, value: Qwen/Qwen3-8B}
            - {name: KVREGISTRY_SERVER, value: "http://kvregistry:7600"}
            # A file follows the Secret, so a new token restarts no engine.
            - {name: KVREGISTRY_TOKEN_FILE, value: /etc/kvregistry/token}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            # SGLang gives this address to peers. Routers get the one on the route to the registry.
            - name: SGLANG_HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - {name: http, containerPort: 30000}
            - {name: agent, containerPort: 7602}
          # The first paces a rollout, and the second restarts an engine that has hung. Neither depends on the registry.
          readinessProbe:
            httpGet: {path: /readyz, port: agent}
          livenessProbe:
            httpGet: {path: /healthz, port: agent}
            timeoutSeconds: 10
          resources:
            limits: {nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: token, mountPath: /etc/kvregistry, readOnly: true}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
        - name: token
          secret: {secretName: kvregistry-worker}
