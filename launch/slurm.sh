#!/usr/bin/env bash
#SBATCH --job-name=distfuse
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Starts a command with one rank for each GPU. Submit it from the activated Python environment:
#
#   sbatch launch/slurm.sh distfuse run train.py
#   sbatch --nodes=2 launch/slurm.sh distfuse finetune MODEL DATA --mesh dp=2,fsdp=8 --batch-size 16
#
# A job that is preempted is queued again, and a fine-tune then resumes from its last checkpoint.
set -euo pipefail

if [[ $# -lt 1 || -z ${SLURM_JOB_ID:-} ]]; then
    echo "usage: sbatch [OPTIONS] launch/slurm.sh COMMAND [ARGS]" >&2
    exit 2
fi
cores=${SLURM_CPUS_PER_TASK:-1}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$cores}
# Every rank sees all of its node's GPUs, as NCCL needs, and takes the one of its local rank.
exec srun --kill-on-bad-exit=1 --cpus-per-task="$cores" "$@"
