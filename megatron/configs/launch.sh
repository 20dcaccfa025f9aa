#!/usr/bin/env bash
# Starts the run of @NAME@.yaml, or resumes it. Start it from the folder that holds that file.
#
#     ./@NAME@.sh [FLAGS]
#     sbatch [OPTIONS] @NAME@.sh [FLAGS]
#     NNODES=2 NODE_RANK=0 MASTER_ADDR=HOST ./@NAME@.sh [FLAGS]
#
# The first form uses this machine, with a rank on each GPU, up to @RANKS@, or else one on the CPU.
# NPROC_PER_NODE sets another number. The last form is for several nodes without Slurm: run it on
# each of them, with its own NODE_RANK. FLAGS win over the config file.
#
# Ten minutes before a Slurm job's time limit, the ranks save and the job requeues itself.
#
#SBATCH --job-name=@NAME@
#SBATCH --nodes=@NODES@
#SBATCH --ntasks-per-node=@RANKS@
#SBATCH --gpus-per-node=@RANKS@
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

[[ -n ${PYTHON:-} ]] || PYTHON=@PYTHON@
job=(-m megatron @COMMAND@ --config @NAME@.yaml "$@")

# Slurm starts the ranks if sbatch was given this file, or if a job that has no terminal has several
# tasks. A job of one task gets a rank on each of its GPUs, as any other machine does.
is_submitted() { [[ $0 == */slurm_script ]]; }
has_tasks() { [[ ${SLURM_NTASKS:-1} -gt 1 || ${SLURM_JOB_NUM_NODES:-1} -gt 1 ]]; }
if is_submitted || { has_tasks && [[ ! -t 0 && -z ${NPROC_PER_NODE:-}${NNODES:-} ]]; }; then
    # The ranks meet on the first node. Its name need not be a host's, so ask Slurm for its address.
    if [[ -z ${MASTER_ADDR:-} && ${SLURM_JOB_NUM_NODES:-1} -gt 1 ]]; then
        first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
        MASTER_ADDR=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
        export MASTER_ADDR
    fi
    export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
    if ! is_submitted && [[ ${SLURM_STEP_NUM_TASKS:-1} -gt 1 ]]; then
        exec "$PYTHON" "${job[@]}" # srun has started this script, once for each rank.
    fi
    # A blocked signal waits until the ranks listen for it. Older versions of env cannot block one.
    hold=(env --block-signal=USR1)
    "${hold[@]}" true 2>/dev/null || hold=(env)
    exec srun --kill-on-bad-exit=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
        "${hold[@]}" "$PYTHON" "${job[@]}" --adlr-autoresume
fi

count='import torch; print(min(torch.cuda.device_count() or 1, @RANKS@))'
ranks=${NPROC_PER_NODE:-$("$PYTHON" -c "$count")}
if [[ -n ${NNODES:-} ]]; then
    nodes=(--nnodes "$NNODES" --node-rank "${NODE_RANK:?set it to the number of this node, from 0}")
    nodes+=(--master-addr "${MASTER_ADDR:?set it to the address of node 0}")
    nodes+=(--master-port "${MASTER_PORT:-6000}")
elif [[ $ranks == 1 ]]; then
    exec "$PYTHON" "${job[@]}"
else
    nodes=(--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1)
fi
# Left alone, torchrun kills its ranks 30 s after a signal, saved or not, and dies of SIGUSR1.
export PET_SHUTDOWN_TIMEOUT=${SHUTDOWN_SECONDS:-600}
torch=$("$PYTHON" -c 'import importlib.util as u; print(u.find_spec("torch").origin)')
grep -qse --shutdown-timeout "${torch%/*}/distributed/run.py" ||
    echo "note: after a signal, this torchrun gives the ranks only 30 s to save." >&2
export PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1
ulimit -Sn "$(ulimit -Hn)" 2>/dev/null || true # torchrun keeps a few sockets for every rank.
exec "$PYTHON" -m torch.distributed.run --nproc-per-node "$ranks" \
    --max-restarts "${MAX_RESTARTS:-3}" "${nodes[@]}" "${job[@]}"
