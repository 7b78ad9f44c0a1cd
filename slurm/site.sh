# shellcheck shell=bash
# Site settings. Fill in those that apply to your cluster. A variable that is already set in the
# environment takes precedence over this file.

setting() { [ -z "$2" ] || printenv "$1" >/dev/null || export "$1=$2"; }

# sbatch reads these before a job script runs. slurm/submit.sh and slurm/experiment.sh export them;
# before a plain `sbatch`, run `source slurm/site.sh`.
setting SBATCH_PARTITION ""
setting SBATCH_ACCOUNT ""
setting SBATCH_QOS ""
setting SBATCH_GRES ""      # Default: gpu:4. To select a GPU type, gpu:v100:4.
setting SBATCH_TIMELIMIT "" # Default: 24 hours for training. A job that needs more requeues itself.

# How slurm/submit.sh and slurm/experiment.sh submit stages.
setting UDGRAFT_CPU_PARTITION ""   # For stages without a GPU. Default: SBATCH_PARTITION.
setting UDGRAFT_ARRAY_THROTTLE ""  # Maximum number of elements of an array that run at once.
setting UDGRAFT_MAX_QUEUED_JOBS "" # Maximum number of jobs that one submission queues.

# The runtime. Default: a GPU image from `make images`, or else the .venv from `make setup`.
setting UDGRAFT_IMAGE ""
setting UDGRAFT_VENV ""      # A Python environment, instead of an image.
setting UDGRAFT_APPTAINER "" # Default: apptainer, or singularity. `module load` may go here too.
setting UDGRAFT_BIND ""      # Additional directories to mount in the image, comma-separated.
setting UDGRAFT_MPI ""       # One of `srun --mpi=list`. Default: pmix, or pmi2 for the mpich wheel.
setting UDGRAFT_GPU ""       # yes or no. Default: yes, if the job was allocated GPUs.

# Directories. Relative paths are resolved against the directory of submission.
setting UDGRAFT_DATA ""     # The data directory with UD 2.13. Default: data.
setting UDGRAFT_DATA_V23 "" # The data directory with UD 2.3. Default: UDGRAFT_DATA plus "-2.3".
setting UDGRAFT_RUNS ""     # For runs, on a file system that all nodes share. Default: out.
setting UDGRAFT_SCRATCH ""  # For caches, on a node-local disk. Default: $TMPDIR, or /tmp.

# Checks, timeouts and limits.
setting UDGRAFT_DOCTOR yes        # Run `udgraft doctor` on the allocation first.
setting UDGRAFT_STOP_SECONDS 200  # Ranks are killed this long after a stop request.
setting UDGRAFT_MAX_RESTARTS 50   # Maximum number of times that a job requeues itself.
setting UDGRAFT_STALL_SECONDS 900 # Timeout for one training step, after which the job fails.

unset -f setting
