# shellcheck shell=bash disable=SC2034
# Shared by submit.sh and experiment.sh: parse their options, and submit a stage graph as job arrays.

# shellcheck source=slurm/options.sh
source "$(dirname "${BASH_SOURCE[0]}")/options.sh"

job_ids=()       # Every job submitted so far.
array_job_ids=() # For each line of the plan, its job IDs, separated by spaces.
declare -A job_ids_by_type # For each stage type, such as "teacher", the IDs of its jobs.
queued_job_count=0
is_dry_run='' flags=() # `flags` has the options without a value, which go to udgraft.

# parse_submission_options ARGUMENT...: store the arguments after -- in `sbatch_options`, and pass
# the others to parse_options.
parse_submission_options() {
    local script_options=() name
    if [[ ${1:-} =~ ^(-h|--help)$ ]]; then
        sed -n '2,/^[^#]/s/^# \?//p' "$0"
        exit
    fi
    while (($#)) && [[ $1 != -- ]]; do
        case $1 in
        --dry-run) is_dry_run=yes flags+=("$1") ;;
        --trust-code) flags+=("$1") ;;
        *) script_options+=("$1") ;;
        esac
        shift
    done
    sbatch_options=("${@:2}")
    parse_options "langs teacher ud recipe data out set" "${script_options[@]}"
    for name in UDGRAFT_ARRAY_THROTTLE UDGRAFT_MAX_QUEUED_JOBS; do
        [[ ${!name:-1} =~ ^[1-9][0-9]*$ ]] ||
            exit_with_error "$name must be a positive integer, not ${!name}"
    done
    [[ $is_dry_run ]] || command -v sbatch >/dev/null || exit_with_error "sbatch is not on PATH;" \
        "without SLURM, use \`make parser\` or \`make experiment\`"
    select_runtime
    check_data_directory
    [[ ! $teacher ]] || check_model_directory "$teacher" --teacher
}

# Print the number of elements that an array may have on this cluster; 0 if arrays are disabled.
get_max_array_size() {
    { scontrol show config | grep -oP '(^MaxArraySize *= |max_array_tasks=)\K[0-9]+' || echo 1001; } |
        sort -n | sed -n 1p
}

# submit_job DEPENDENCIES NAME SBATCH_ARGUMENT...: submit a job, and append its ID to `job_ids`.
submit_job() {
    local output dependency_options=()
    # Without --kill-on-invalid-dep, a job whose dependency failed would stay pending indefinitely.
    [[ ! $1 ]] || dependency_options=("--dependency=afterok:${1// /:}" --kill-on-invalid-dep=yes)
    if ! output=$(sbatch --parsable "--job-name=udgraft-$2" "--comment=$run_tag" \
        "${dependency_options[@]}" "${@:3}" </dev/null); then
        ((${#job_ids[@]} == 0)) || scancel "${job_ids[@]}"
        exit_with_error "sbatch rejected the $2 job, so the earlier jobs were cancelled; check" \
            "the partitions and UDGRAFT_MAX_QUEUED_JOBS in slurm/site.sh"
    fi
    job_ids+=("${output%%;*}")
}

# Set `run_tag`, which identifies the jobs of `run_directory`, and exit if any of them is queued.
check_run_is_not_queued() {
    local queued_ids
    run_tag=udgraft-$(realpath -m -- "$run_directory" | sha256sum | cut -c-16)
    queued_ids=$(unset "${!SQUEUE_@}" &&
        squeue --me --noheader --states=PENDING,RUNNING,SUSPENDED --format='%F %k' |
        sed -n "s/ $run_tag\$//p" | sort -nu | paste -sd ' ')
    [[ ! $queued_ids ]] || exit_with_error "$run_directory has jobs in the queue;" \
        "wait for them, or run \`scancel $queued_ids\`"
}

# reserve_queue_slots COUNT: set `slot_count` to at most COUNT, or exit if none is left.
reserve_queue_slots() {
    slot_count=$((${UDGRAFT_MAX_QUEUED_JOBS:-queued_job_count + $1} - queued_job_count))
    if ((slot_count == 0)); then
        log_message "Reached UDGRAFT_MAX_QUEUED_JOBS=$UDGRAFT_MAX_QUEUED_JOBS. When these jobs" \
            "have finished, run the same command to submit the remaining stages."
        exit 0
    fi
    ((slot_count < $1)) || slot_count=$1
    queued_job_count=$((queued_job_count + slot_count))
}

# build_resource_options train|node|single: set `resource_options`. In sbatch, the last option wins.
build_resource_options() {
    local defaults=() required=()
    [[ $1 == train ]] || defaults=(--time=04:00:00) required=(--nodes=1)
    [[ ! ${SBATCH_TIMELIMIT:-} ]] || defaults+=("--time=$SBATCH_TIMELIMIT")
    if [[ $1 == single ]]; then
        defaults+=(--gres=none) required+=(--ntasks-per-node=1)
        [[ ! ${UDGRAFT_CPU_PARTITION:-} ]] ||
            required+=("--partition=$UDGRAFT_CPU_PARTITION" --gres=none)
    fi
    resource_options=("${defaults[@]}" "${sbatch_options[@]}" "${required[@]}")
}

# submit_stages RESOURCE_CLASS DEPENDENCIES STAGE...: submit independent stages as one job array,
# or as several if there are more than `max_array_size`. Append their IDs to `array_job_ids`.
submit_stages() {
    local dependencies=$2 first_index=${#job_ids[@]} array_options stage
    build_resource_options "$1"
    shift 2
    while (($#)); do
        reserve_queue_slots $((max_array_size == 0 ? 1 : $# < max_array_size ? $# : max_array_size))
        array_options=("--array=0-$((slot_count - 1))${UDGRAFT_ARRAY_THROTTLE:+%$UDGRAFT_ARRAY_THROTTLE}")
        ((max_array_size)) || array_options=(--output=%x-%j.out)
        submit_job "$dependencies" "${1%%-*}" "${resource_options[@]}" "${array_options[@]}" \
            "$root/slurm/stage.sh" "$run_directory" "$data" "${teacher:-$data}" "${@:1:slot_count}"
        for stage in "${@:1:slot_count}"; do job_ids_by_type[${stage%%-*}]+=" ${job_ids[-1]}"; done
        printf '%s\t%s\n' "${job_ids[-1]}" "${*:1:slot_count}"
        # The throttle applies to each array, so the parts of a split array run in sequence.
        [[ ! ${UDGRAFT_ARRAY_THROTTLE:-} ]] || dependencies=${job_ids[-1]}
        shift "$slot_count"
    done
    array_job_ids+=("${job_ids[*]:first_index}")
}

# submit_stage_graph RUN UDGRAFT_ARGUMENT...: store a plan in RUN, then submit its unfinished
# stages and its report. udgraft prints RESOURCE_CLASS|INDICES_OF_DEPENDENCIES|STAGES for each array.
submit_stage_graph() {
    local arguments plan resource_class indices names index stages dependencies
    run_directory=$1
    arguments=("${@:2}" "--data=$data" "--out=$run_directory" ${langs:+"--langs=$langs"}
        ${teacher:+"--teacher=$teacher"} "${overrides[@]/#/--set=}" "${flags[@]}" --job-arrays)
    if [[ $is_dry_run ]]; then
        build_command_prefix no "${arguments[@]}"
        exec "${command_prefix[@]}" udgraft "${arguments[@]}"
    fi
    check_run_is_not_queued
    mkdir -p -- "$run_directory"
    # The stages access these paths through the plan, so stage.sh must mount them in the image.
    UDGRAFT_PLAN_PATHS=$(list_bind_directories "${arguments[@]}")
    export UDGRAFT_PLAN_PATHS
    build_command_prefix no "${arguments[@]}"
    plan=$("${command_prefix[@]}" udgraft "${arguments[@]}") || exit 1
    max_array_size=$(get_max_array_size)

    while IFS='|' read -r resource_class indices names; do
        [[ $resource_class ]] || continue
        read -ra stages <<<"$names"
        dependencies=()
        for index in $indices; do dependencies+=("${array_job_ids[index]}"); done
        submit_stages "$resource_class" "${dependencies[*]}" "${stages[@]}"
    done <<<"$plan"
    submit_stages single "${job_ids[*]}" report
}
