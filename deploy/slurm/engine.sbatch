#!/bin/bash
# One stock SGLang engine across the job's nodes, with an agent on each. The job's name is the engine's.
#
#   export KVREGISTRY_SERVER=http://registry.example:7600 KVREGISTRY_TOKEN_FILE=~/kvregistry-token
#   sbatch --job-name prefill-0 engine.sbatch prefill Qwen/Qwen3-8B --tp-size 16
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
# Time for the drain timeout below, and as long again for the engine's own shutdown.
#SBATCH --signal=TERM@120
set -euo pipefail

: "${KVREGISTRY_SERVER:?export the URL of the registry before sbatch}"
if (($# < 2)); then
  echo "usage: sbatch --job-name NAME engine.sbatch prefill|decode MODEL [SGLANG_FLAG...]" >&2
  exit 2
fi

# Under the agent's default of 30 minutes, the job would have to give up that much of its time limit.
export KVREGISTRY_DRAIN_TIMEOUT=${KVREGISTRY_DRAIN_TIMEOUT:-60s}

node() {
  local role=$1 model=$2 port=${PORT:-30000} bootstrap=${BOOTSTRAP_PORT:-8998}
  shift 2
  exec kvregistry agent --name "$SLURM_JOB_NAME" --endpoint "http://$HEAD_NODE:$port" --label "job=$SLURM_JOB_ID" \
    --node "${SLURMD_NODENAME:-}" -- \
    python3 -m sglang.launch_server --model-path "$model" --host 0.0.0.0 --port "$port" --enable-metrics \
    --disaggregation-mode "$role" --disaggregation-bootstrap-port "$bootstrap" \
    --nnodes "$SLURM_JOB_NUM_NODES" --node-rank "$SLURM_NODEID" --dist-init-addr "$HEAD_NODE:20000" "$@"
}

HEAD_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# Not from the job's id, which a requeued job keeps: a boot that has ended never returns.
KVREGISTRY_BOOT_ID=$(cat /proc/sys/kernel/random/uuid)
export HEAD_NODE KVREGISTRY_BOOT_ID
export -f node

exec srun --kill-on-bad-exit bash -c 'node "$@"' node "$@"
