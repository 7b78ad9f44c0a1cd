#!/usr/bin/env bash
# Submit the unfinished stages of `udgraft augment --student` as job arrays with dependencies,
# followed by jobs that score the teacher and the student on the test sets.
#
#   slurm/submit.sh --langs br,tl,yo [--teacher MODEL] [--ud 2.3] [--recipe NAME|FILE]
#                   [--set KEY=VALUE]... [--data DIR] [--out DIR] [--dry-run] [-- SBATCH_OPTION...]
#
# With --teacher, no teacher is trained. Options after -- are passed to every sbatch call.
set -euo pipefail

# shellcheck source=slurm/submission.sh
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/submission.sh"

parse_submission_options "$@"
check_languages
read_recipe ""
export UDGRAFT_DOCTOR_ENCODER=$encoder
: "${out:=$runs_directory}"
submit_stage_graph "$out/synthetic" augment "--recipe=$recipe" --student "--models=$out"

build_resource_options node
for name in teacher student; do
    training_job_ids=${job_ids_by_type[$name]:-} scores=$out/$name/scores.json
    [[ $name != teacher || ! $teacher ]] || continue
    [[ $training_job_ids || ! -e $scores ]] || continue
    reserve_queue_slots 1
    submit_job "${training_job_ids# }" scores "${resource_options[@]}" "$root/slurm/evaluate.sh" \
        "--ud=$ud" "--data=$data" "--model=$out/$name/model" "--out=$scores"
    printf '%s\t%s\n' "${job_ids[-1]}" "scores-$name"
done
