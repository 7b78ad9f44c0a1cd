#!/usr/bin/env bash
# Train a parser on UD 2.13 with 16 GPUs, then score it on every test set. See docs/cluster.md.
#
#   sbatch slurm/train_v213.sh [--recipe NAME|FILE] [--set KEY=VALUE]... [--data DIR] [--out RUN]
#                              [--synthetic DIR [--teacher MODEL]]
#
#SBATCH --job-name=udgraft-train-v213
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=4
#SBATCH --mem=64G
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%j.out

# sbatch runs a copy of this file, so query the original's path. SQUEUE_ variables would filter the
# output. It has a line for each array element, which SLURM 22.05 follows with the arguments.
IFS= read -r script_path < <(unset "${!SQUEUE_@}" &&
    squeue --noheader --format=%o --jobs="${SLURM_JOB_ID:?Submit this file with sbatch}")
# shellcheck source=slurm/job.sh
source "$(dirname "${script_path%%.sh *}")/job.sh" || exit

run_training_job --ud 2.13 "$@"
