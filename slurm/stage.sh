#!/usr/bin/env bash
# Run one stage of RUN/plan.json, or write the report. slurm/submission.sh submits this as job arrays.
#
#   sbatch --array=0-N slurm/stage.sh RUN DATA TEACHER STAGE...
#
#SBATCH --job-name=udgraft-stage
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=4
#SBATCH --mem=64G
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%A_%a.out

# sbatch runs a copy of this file, so query the original's path. SQUEUE_ variables would filter the
# output. It has a line for each array element, which SLURM 22.05 follows with the arguments.
IFS= read -r script_path < <(unset "${!SQUEUE_@}" &&
    squeue --noheader --format=%o --jobs="${SLURM_JOB_ID:?Submit this file with sbatch}")
# shellcheck source=slurm/job.sh
source "$(dirname "${script_path%%.sh *}")/job.sh" || exit

run_directory=$1 data=$2 ud=2.13 stages=("${@:4}")
mapfile -t extra_bind_paths <<<"${UDGRAFT_PLAN_PATHS:-}"
extra_bind_paths+=("$data" "$3")
stage=${stages[${SLURM_ARRAY_TASK_ID:-0}]}
[[ ${SLURM_JOB_GPUS:-} ]] || UDGRAFT_GPU=no
start_job
log_message "Stage $stage."
if [[ $stage == report ]]; then
    run_on_ranks report "$run_directory"
else
    # slurm/submit.sh exports its recipe's encoder, for `udgraft doctor`.
    if [[ ${UDGRAFT_DOCTOR_ENCODER:-} && ${SLURM_JOB_GPUS:-} ]]; then
        check_allocation "$UDGRAFT_DOCTOR_ENCODER" "$run_directory"
    fi
    run_on_ranks stage "$run_directory" "$stage"
fi
