#!/usr/bin/env bash
# Score a model on the test sets. Log the table, and write all metrics to the --out file.
#
#   sbatch slurm/evaluate.sh --model MODEL [--langs br,tl,yo] [--ud 2.3] [--data DIR] [--out FILE]
#
#SBATCH --job-name=udgraft-evaluate
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=4
#SBATCH --mem=32G
#SBATCH --time=02:00:00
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

parse_options "model langs ud data out" "$@"
[[ $model ]] || exit_with_error "--model is required, as in --model $runs_directory/teacher/model"
start_job
check_model_directory "$model" --model
: "${out:=udgraft-scores-$SLURM_JOB_ID.json}"
run_on_ranks test "$model" "--data=$data" ${langs:+"--langs=$langs"} "--output=$out"
log_message "Scores: $out"
