# Give this after sglang.yaml: each engine then spans two pods of eight GPUs. The cluster needs the LeaderWorkerSet controller.
engine:
  nodes: 2
  args:
    - --tp-size=16
    - --nnodes=$(LWS_GROUP_SIZE)
    - --node-rank=$(LWS_WORKER_INDEX)
    - --dist-init-addr=$(LWS_LEADER_ADDRESS):20000
  container:
    resources:
      limits: {nvidia.com/gpu: 8}
prefill:
  replicas: 1
decode:
  replicas: 1
