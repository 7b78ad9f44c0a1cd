#!/usr/bin/env bash
# Generate synthetic treebanks: the ranks parse the raw text, fit EM over MPI, and decode the trees.
#
#   sbatch slurm/augment.sh --langs br,tl,yo [--teacher MODEL] [--ud 2.3] [--recipe NAME|FILE]
#                           [--set KEY=VALUE]... [--data DIR] [--out DIR]
#
#SBATCH --job-name=udgraft-augment
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=4
#SBATCH --mem=64G
#SBATCH --time=04:00:00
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

parse_options "langs teacher ud recipe data out set" "$@"
check_languages
start_job
: "${teacher:=$runs_directory/teacher/model}" "${out:=$runs_directory/synthetic}"
check_model_directory "$teacher" --teacher
read_recipe ""
check_allocation "$encoder" "$out"
run_on_ranks augment "${recipe_options[@]}" "--langs=$langs" "--teacher=$teacher" "--data=$data" \
    "--out=$out"
