#!/usr/bin/env bash
# Submit the unfinished stages of `udgraft experiment` as job arrays with dependencies.
#
#   slurm/experiment.sh [--recipe NAME|FILE] [--ud 2.3] [--langs br,tl,yo] [--teacher MODEL]
#                       [--set KEY=VALUE]... [--data DIR] [--out RUN] [--trust-code] [--dry-run]
#                       [-- SBATCH_OPTION...]
#
# Options after -- are passed to every sbatch call. `bin/udgraft status RUN` shows the progress.
set -euo pipefail

# shellcheck source=slurm/submission.sh
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/submission.sh"

[[ ${1:--} == -* ]] || set -- --recipe "$@" # As in `udgraft experiment RECIPE`.
parse_submission_options "$@"
submit_stage_graph "${out:-$runs_directory-experiment}" experiment "$recipe"
