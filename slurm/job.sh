# shellcheck shell=bash
# Shared by the job scripts: start the ranks, stop them before the time limit, and requeue the job.
set -euo pipefail

stop_request_time=
trap 'stop_request_time=${stop_request_time:-$SECONDS}' USR1 TERM

# shellcheck source=slurm/options.sh
source "$(dirname "${BASH_SOURCE[0]}")/options.sh"

STOPPED_EXIT_CODE=75     # udgraft saved a checkpoint and stopped.
TERMINATED_EXIT_CODE=143 # srun's exit code when SIGTERM killed the ranks.

# The SLURM_JOB_ID of an array's last element is the array's ID, which selects all its elements.
job_id=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
: "${job_id:=$SLURM_JOB_ID}"
extra_bind_paths=() # Paths to mount in the image that are not on the command line.

# Run squeue on this job. The user's SQUEUE_ variables are unset, since they filter the output.
query_job() (
    unset "${!SQUEUE_@}"
    squeue --noheader --jobs="$job_id" "$@"
)

start_job() {
    select_runtime
    check_data_directory
    if [[ ${SBATCH_PARTITION:-} &&
        ,$SBATCH_PARTITION,${UDGRAFT_CPU_PARTITION:-}, != *,$SLURM_JOB_PARTITION,* ]]; then
        log_message "Note: this job is in partition $SLURM_JOB_PARTITION, not $SBATCH_PARTITION." \
            "sbatch reads slurm/site.sh only after \`source slurm/site.sh\`."
    fi
    use_gpu=no mpi_plugin=pmix cpu_count=${SLURM_CPUS_PER_TASK:-1}
    [[ ! ${SLURM_JOB_GPUS:-} ]] || use_gpu=yes
    [[ ! $venv || ! -e $venv/bin/hydra_pmi_proxy ]] || mpi_plugin=pmi2
    use_gpu=${UDGRAFT_GPU:-$use_gpu} mpi_plugin=${UDGRAFT_MPI:-$mpi_plugin}
    [[ $use_gpu =~ ^(yes|no)$ ]] || exit_with_error "UDGRAFT_GPU must be yes or no, not $use_gpu"

    stop_file_directory=$(mktemp -d)
    trap 'rm -rf "$stop_file_directory"' EXIT
    export UDGRAFT_STOP_FILE=$stop_file_directory/stop
    export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 OMP_NUM_THREADS=${OMP_NUM_THREADS:-$cpu_count}
    log_message "$(date '+%F %T'): job $job_id, attempt $((${SLURM_RESTART_COUNT:-0} + 1))," \
        "on $SLURM_JOB_NODELIST, with $image$venv and --mpi=$mpi_plugin."
}

# check_allocation ENCODER OUTPUT_DIRECTORY: run `udgraft doctor` on all ranks.
check_allocation() {
    local options=("--encoder=$1" "--out=$2")
    [[ $UDGRAFT_DOCTOR != no ]] || return 0
    [[ $use_gpu == no ]] || options+=(--gpu)
    run_on_ranks doctor "${options[@]}"
}

# run_on_ranks ARGUMENT...: run udgraft on every task. Return on success; otherwise requeue or exit.
run_on_ranks() {
    local exit_code=0 srun_pid
    [[ ! $stop_request_time ]] || requeue_job
    build_command_prefix "$use_gpu" "$@" "${extra_bind_paths[@]}"
    # The first rank to exit with 75 must not kill the others; --wait is the timeout for those.
    srun --mpi="$mpi_plugin" --cpus-per-task="$cpu_count" --export=ALL --kill-on-bad-exit=0 \
        --wait=120 bash "$root/slurm/rank.sh" "${command_prefix[@]}" udgraft "$@" &
    srun_pid=$!
    while kill -0 "$srun_pid" 2>/dev/null; do
        [[ ! $stop_request_time ]] || stop_ranks
        sleep 1 &
        wait $! || true # A signal interrupts `wait`, but not a foreground `sleep`.
    done
    wait "$srun_pid" || exit_code=$?
    ((exit_code)) || return 0
    if [[ $stop_request_time ]] ||
        ((exit_code == STOPPED_EXIT_CODE || exit_code == TERMINATED_EXIT_CODE)); then
        requeue_job
    fi
    log_message "udgraft $1 failed with exit code $exit_code; the cause is above. If it is an" \
        "error in MPI's start-up, set UDGRAFT_MPI (now $mpi_plugin) from \`srun --mpi=list\`."
    exit "$exit_code"
}

# Create the stop file, which the ranks on this node poll. A signal would kill a rootless image.
stop_ranks() {
    [[ -e $UDGRAFT_STOP_FILE ]] || log_message "Requesting the ranks to stop."
    touch "$UDGRAFT_STOP_FILE"
    ((SECONDS - stop_request_time >= UDGRAFT_STOP_SECONDS)) || return 0
    log_message "Killing the ranks after UDGRAFT_STOP_SECONDS=$UDGRAFT_STOP_SECONDS."
    # Signal each step, because SIGKILL to the job itself would cancel it.
    query_job --steps --format=%i | grep -E '\.[0-9]+$' |
        xargs --no-run-if-empty scancel --quiet --signal=KILL || true
}

requeue_job() {
    local state hint="Run the same command to resume."
    # scancel also sends SIGTERM, and `scontrol requeue` would restart a cancelled job.
    state=$(query_job --format='%T %r') || true
    if [[ $state != RUNNING* && $state != *TimeLimit ]]; then
        log_message "Stopped. SLURM is cancelling or requeueing job $job_id. $hint"
    elif ((${SLURM_RESTART_COUNT:-0} >= UDGRAFT_MAX_RESTARTS)); then
        log_message "Stopped after reaching UDGRAFT_MAX_RESTARTS=$UDGRAFT_MAX_RESTARTS. $hint"
    else
        log_message "Stopped. Requeueing job $job_id."
        scontrol requeue "$job_id" || log_message "\`scontrol requeue $job_id\` failed. $hint"
    fi
    exit "$STOPPED_EXIT_CODE"
}

run_training_job() {
    parse_options "ud recipe data out synthetic teacher set" "$@"
    start_job
    if [[ $synthetic ]]; then
        [[ -d $synthetic ]] || exit_with_error "--synthetic: $synthetic is not a directory"
        read_recipe "${teacher:-$runs_directory/teacher/model}"
        recipe_options+=("--synthetic=$synthetic")
        : "${out:=$runs_directory/student}"
    else
        [[ ! $teacher ]] || exit_with_error "--teacher=$teacher requires --synthetic"
        read_recipe ""
        : "${out:=$runs_directory/teacher}"
    fi
    check_allocation "$encoder" "$out"
    run_on_ranks train "${recipe_options[@]}" "--data=$data" --test "--out=$out"
}
