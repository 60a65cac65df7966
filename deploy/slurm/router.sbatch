#!/bin/bash
# A stock router and its feed. The file JOB_NAME.url, in the job's directory, has the URL for clients. docs/slurm.md is the manual.
#
#   sbatch router.sbatch sglang-router
#   scancel --signal URG JOB    # lets requests finish, and ends the job
#
#SBATCH --job-name=router
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=4G
# Slurm signals every process of a step, and routers ignore SIGURG.
#SBATCH --signal=URG@120
set -euo pipefail

if [[ ! ${1:-} =~ ^(sglang-router|smg|vllm-router)$ ]]; then
  echo "usage: sbatch [--job-name NAME] router.sbatch sglang-router|smg|vllm-router [ROUTER_FLAG...]" >&2
  exit 2
fi
: "${KVREGISTRY_SERVER_FILE:-${KVREGISTRY_SERVER:?export the URL of the registry before sbatch}}"

answers() { curl --silent --fail --noproxy '*' --max-time 5 --output /dev/null "$1"; }

publish() { echo "$url" >"$file.$SLURM_JOB_ID" && mv "$file.$SLURM_JOB_ID" "$file"; }

published() { cat "$file" 2>/dev/null; }

running() { kill -0 "$router" 2>/dev/null && kill -0 "$feed" 2>/dev/null && [[ ! $asked ]]; }

task() {
  local kind=$1 command router feed asked='' code handover=${HANDOVER_SECONDS:-15} since successor
  # Jobs that share a node need ports of their own.
  local port=${ROUTER_PORT:-$((24000 + SLURM_JOB_ID % 2000))} metrics=$((26000 + SLURM_JOB_ID % 2000))
  local url=http://$SLURMD_NODENAME:$port file=$SLURM_JOB_NAME${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}.url
  shift
  case $kind in
    sglang-router) command=(python3 -m sglang_router.launch_router --pd-disaggregation) ;;
    smg) command=(smg launch --pd-disaggregation) ;;
    vllm-router) command=(vllm-router --enable-igw) ;;
  esac
  trap 'asked=yes' URG TERM
  "${command[@]}" --host 0.0.0.0 --port "$port" --prometheus-port "$metrics" "$@" &
  router=$!
  kvregistry feed "$kind" "http://127.0.0.1:$port" &
  feed=$!

  # A router that can serve keeps its clients until this one has had engines for a while.
  since=$SECONDS
  while running; do
    answers "http://127.0.0.1:$port/readiness" || since=$SECONDS
    if answers "http://127.0.0.1:$port/liveness" && { ((SECONDS - since > handover)) || [[ ! -e $file ]] || ! answers "$(published)/readiness"; }; then
      publish || return
      break
    fi
    sleep 1
  done
  while running; do
    if successor=$(published) && [[ $successor != "$url" ]]; then
      echo "$successor has taken over"
      sleep "$handover"
      asked=yes
    fi
    sleep 1
  done

  if [[ $(published) == "$url" ]]; then rm "$file"; fi
  kill -TERM "$router" 2>/dev/null
  while kill -0 "$router" 2>/dev/null; do wait "$router"; done # A trap interrupts the wait.
  wait "$router"
  code=$?
  kill -TERM "$feed" 2>/dev/null
  wait "$feed" || return
  if [[ $asked && $code == 143 ]]; then return 0; fi
  return "$code"
}

export -f answers publish published running task
srun --export ALL bash -c 'task "$@"' task "$@"
