#!/usr/bin/env bash
# run.sh HOROVOD_VENV PLAIN_VENV PYTEST_ARGUMENT...: run tests, on Horovod and SLURM if available.
set -euo pipefail

venv=$1
[[ -e $venv/.installed ]] || venv=$2
command=("$venv/bin/pytest" -q -rs "${@:3}")
if [[ $EUID == 0 && $venv == "$1" ]] && command -v slurmctld slurmd >/dev/null; then
    exec "$(dirname "$0")/with-slurm.sh" "${command[@]}"
fi
exec "${command[@]}"
