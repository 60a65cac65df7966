#!/bin/bash
# One stock SGLang or vLLM engine across the job's nodes, with an agent on each. docs/slurm.md is the manual.
#
#   sbatch --job-name prefill --array 0-2 engine.sbatch sglang prefill Qwen/Qwen3-8B --tp-size 8
#   scancel --signal URG JOB    # drains the engine, and ends the job
#
#SBATCH --job-name=engine
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-gpu=4
# Slurm signals every process of a step, and engines ignore SIGURG. The time is for the drain timeout, and as long again for the shutdown.
#SBATCH --signal=URG@120
set -euo pipefail

kind=sglang
if [[ ${1:-} =~ ^(sglang|vllm)$ ]]; then kind=$1 && shift; fi
if (($# < 2)) || [[ ! $1 =~ ^(prefill|decode)$ ]]; then
  echo "usage: sbatch [--job-name NAME] engine.sbatch sglang|vllm prefill|decode MODEL [ENGINE_FLAG...]" >&2
  exit 2
fi
role=$1
: "${KVREGISTRY_SERVER_FILE:-${KVREGISTRY_SERVER:?export the URL of the registry before sbatch}}"

# task runs on each node. It turns the first SIGURG into a SIGTERM for the agent alone, since a second would end the drain.
task() {
  local kind=$1 role=$2 model=$3 engine agent asked='' code
  shift 3
  if [[ $kind == sglang ]]; then
    engine=(python3 -m sglang.launch_server --model-path "$model" --host 0.0.0.0 --port "$PORT" --enable-metrics
      --disaggregation-mode "$role" --disaggregation-bootstrap-port "$BOOTSTRAP_PORT"
      --nnodes "$SLURM_JOB_NUM_NODES" --node-rank "$SLURM_NODEID" --dist-init-addr "$HEAD_NODE:$HEAD_PORT")
  else
    local -A sides=([prefill]=kv_producer [decode]=kv_consumer)
    engine=(vllm serve "$model" --port "$PORT"
      --kv-transfer-config "{\"kv_connector\": \"${KV_CONNECTOR:-NixlConnector}\", \"kv_role\": \"${sides[$role]}\"}")
    if ((SLURM_JOB_NUM_NODES > 1)); then
      engine+=(--nnodes "$SLURM_JOB_NUM_NODES" --node-rank "$SLURM_NODEID" --master-addr "$HEAD_NODE" --master-port "$HEAD_PORT")
    fi
    if ((SLURM_NODEID > 0)); then engine+=(--headless); fi
  fi

  kvregistry agent --node "$SLURMD_NODENAME" --label "job=$SLURM_JOB_ID" --label "slot=$SLOT" -- "${engine[@]}" "$@" &
  agent=$!
  trap 'trap "" URG; asked=yes; kill -TERM "$agent"' URG
  trap 'asked=yes' TERM # The agent gets Slurm's own.
  while kill -0 "$agent" 2>/dev/null; do wait "$agent"; done # A trap interrupts the wait.
  wait "$agent"
  code=$?
  case $asked:$code in
    yes:143) return 0 ;; # As a failure, it would cut the other nodes' shutdown short, or hide the code of one that crashed.
    :0) echo "the engine has exited unasked, as vLLM does after a crash" >&2 && return 1 ;;
    *) return "$code" ;;
  esac
}

# can_serve fails unless this engine is ready, has a ready partner, and no feed has trouble with it. A feed that
# holds it for being in another pool is no trouble: that feed switches when the predecessors drain.
can_serve() {
  local own
  own=$(kvregistry ls --label "job=$SLURM_JOB_ID" --state ready -o name | sed -n 1p)
  [[ $own && $(kvregistry ls --pairs-with "$own" -o name) ]] && kvregistry feeds -o json | python3 -c '
import json, sys
engines = [e for feed in json.load(sys.stdin)["feeds"] for e in feed["report"].get("engines", [])]
sys.exit(any(e["name"] == sys.argv[1] and e["status"] in ("failed", "stuck", "waiting") for e in engines))' "$own"
}

# take_over drains the earlier jobs of this name, role and array index, once routers have had time to add this engine.
take_over() {
  local since=$SECONDS engines engine
  until ((SECONDS - since > ${HANDOVER_SECONDS:-15})) && engines=$(kvregistry ls --label "slot=$SLOT" --role "$role" -o name); do
    sleep 2
    can_serve 2>/dev/null || since=$SECONDS
  done
  for engine in $engines; do
    if [[ $engine =~ -(([0-9]+)(_[0-9]+)?)(-dp[0-9]+)?$ ]] && ((BASH_REMATCH[2] < job)); then
      echo "taking over from $engine"
      scancel --signal URG --user "$(id -u)" --name "$SLURM_JOB_NAME" "${BASH_REMATCH[1]}" || true # It may just have ended.
    fi
  done
}

job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID} index=${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
export KVREGISTRY_NAME=${SLURM_JOB_NAME//[^[:alnum:]._-]/-}-$job$index SLOT=$SLURM_JOB_NAME$index HEAD_NODE=$SLURMD_NODENAME
# Not from the job's id, which a requeued job keeps: a boot that has ended never returns.
KVREGISTRY_BOOT_ID=$(cat /proc/sys/kernel/random/uuid)
# Under the agent's default of 30 minutes, the job would have to give up that much of its time limit.
export KVREGISTRY_BOOT_ID KVREGISTRY_DRAIN_TIMEOUT=${KVREGISTRY_DRAIN_TIMEOUT:-60s}

# Jobs that share a node differ in their first GPU.
gpus=${SLURM_JOB_GPUS:-0}
offset=$((100 * ${gpus%%[,-]*}))
export PORT=$((${PORT:-30000} + offset)) BOOTSTRAP_PORT=$((${BOOTSTRAP_PORT:-8998} + offset)) HEAD_PORT=$((20000 + offset))
if [[ $kind == vllm ]]; then
  export VLLM_NIXL_SIDE_CHANNEL_PORT=$((${VLLM_NIXL_SIDE_CHANNEL_PORT:-5600} + offset)) VLLM_MOONCAKE_BOOTSTRAP_PORT=$BOOTSTRAP_PORT
fi

# Jobs without a name of their own have nothing to do with each other.
if [[ $SLURM_JOB_NAME != engine ]]; then
  take_over &
  trap 'jobs -pr | xargs -r kill' EXIT
fi
export -f task
srun --export ALL --kill-on-bad-exit bash -c 'task "$@"' task "$kind" "$@"
