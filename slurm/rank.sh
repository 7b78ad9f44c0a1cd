#!/usr/bin/env bash
# Started by srun for each rank: create node-local cache directories, then exec the arguments.
set -euo pipefail

scratch=${UDGRAFT_SCRATCH:-${TMPDIR:-/tmp}}/udgraft-$UID
cache=$scratch/${SLURM_LOCALID:-0}
# numba loads executable code from its cache, so this user must own the directory.
if ! (umask 077 && mkdir -p "$cache") || [[ ! -O $scratch || -L $scratch ]]; then
    echo "Error: $HOSTNAME: $scratch is not a directory that you own; set UDGRAFT_SCRATCH" >&2
    exit 1
fi
export NUMBA_CACHE_DIR=$cache/numba MPLCONFIGDIR=$cache/matplotlib CUDA_CACHE_PATH=$cache/cuda
# The session directory that SLURM provides to Open MPI may not be mounted in the image.
export OMPI_MCA_orte_top_session_dir=$scratch/mpi-$SLURM_JOB_ID.$SLURM_STEP_ID-$SLURM_NODEID
# Singularity reads only its own variable, and Apptainer warns if the two differ.
bind_paths=${APPTAINER_BIND:-${SINGULARITY_BIND:-}}
export {APPTAINER,SINGULARITY}_BIND="${bind_paths:+$bind_paths,}$scratch"
if [[ ${UDGRAFT_GPU:-} == no ]]; then # Hide any GPUs that the job was allocated.
    export CUDA_VISIBLE_DEVICES=
    unset SLURM_STEP_GPUS
fi
exec "$@"
