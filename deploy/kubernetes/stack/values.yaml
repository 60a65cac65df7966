# A file of ../examples gives the engine's command and the router. Every container has the variables STACK (the release's
# name), POD_NAMESPACE, POD_NAME and POD_IP, for use as $(STACK). An engine also has MODEL and REVISION.

# The name of the kvregistry chart's release, whose `namespaces` must have this release's.
registry: kvregistry
# It has the engine and the kvregistry wheel. It is also that of each container that has no key `image`.
image: ""
model: Qwen/Qwen3-8B
revision: main

engine:
  command: []
  # More flags for the engine, and for its agent.
  args: []
  agentArgs: []
  env: []
  # With more than one, each engine is a group of a LeaderWorkerSet.
  nodes: 1
  # Such as a cache of models. Without one, each new pod downloads its model.
  volumes: []
  volumeMounts: []
  # More of the container's spec and of the pod's.
  container:
    resources:
      limits: {nvidia.com/gpu: 1}
  pod:
    # The agent's --drain-timeout of 30 minutes, and one more for the engine's shutdown. An idle pod stops in seconds.
    terminationGracePeriodSeconds: 1860

prefill:
  replicas: 2
  args: []
  labels: {}
  annotations: {}
  # Containers by name, which stop after the engine.
  sidecars: {}
decode:
  replicas: 2
  args: []
  labels: {}
  annotations: {}
  sidecars: {}

router:
  replicas: 1
  port: 8080
  # By name.
  containers: {}
  # Each is mounted as /etc/router/KEY.yaml.
  files: {}
  pod: {}
