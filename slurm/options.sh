# shellcheck shell=bash disable=SC2034
# Option parsing, defaults and input checks, shared by the job scripts and the submission scripts.

# shellcheck source=slurm/runtime.sh
source "$(dirname "${BASH_SOURCE[0]}")/runtime.sh"

# parse_options NAMES ARGUMENT...: store each --NAME in the variable NAME, and --set in `overrides`.
parse_options() {
    local names=$1 name value
    shift
    ud=2.13 recipe='' data='' out='' langs='' teacher='' synthetic='' model='' overrides=()
    while (($#)); do
        name=${1%%=*}
        [[ $name == --* && " $names " == *" ${name#--} "* ]] ||
            exit_with_error "unknown option $1; expected one of --${names// /, --}"
        if [[ $1 == *=* ]]; then value=${1#*=}; else shift && value=${1:-}; fi
        [[ $value ]] || exit_with_error "$name requires a value"
        if [[ $name == --set ]]; then overrides+=("$value"); else printf -v "${name#--}" %s "$value"; fi
        shift
    done
    case $ud in
    2.13) : "${data:=${UDGRAFT_DATA:-data}}" ;;
    2.3) : "${data:=${UDGRAFT_DATA_V23:-${UDGRAFT_DATA:-data}-2.3}}" ;;
    *) exit_with_error "--ud must be 2.13 or 2.3, not $ud;" \
        "for another release, pass --data and --recipe" ;;
    esac
    : "${recipe:=udify-v$ud}"
    runs_directory=${UDGRAFT_RUNS:-out}/$(basename -- "$recipe" .toml)
}

# Print the checkout's image flavours that support this node's GPU, in order of preference.
list_supported_flavours() {
    local capability
    capability=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null) || true
    case ${capability%%$'\n'*} in
    [1-9][0-9].*) echo cuda13 ;;
    [1-6].* | 7.[0-4]) echo gpu ;;
    *) echo gpu cuda13 ;;
    esac
}

# Set `image` or `venv`: the configured runtime, else an image in the checkout, else its .venv.
select_runtime() {
    local flavour flavours
    find_configured_runtime
    flavours=$(list_supported_flavours)
    for flavour in $flavours; do
        [[ $image$venv || ! -f $root/build/images/udgraft-$flavour.sif ]] ||
            image=$root/build/images/udgraft-$flavour.sif
    done
    [[ $image$venv || ! -e $root/.venv/.installed ]] || venv=$root/.venv
    [[ $image$venv ]] || exit_with_error "found no image that supports this node, and no environment." \
        "Run \`make images FLAVOURS=${flavours%% *}\` or \`make setup\` in $root," \
        "or set UDGRAFT_IMAGE in slurm/site.sh"
    check_runtime
}

check_data_directory() {
    [[ -d $data/ud ]] || exit_with_error "the data directory $(realpath -m -- "$data") has no ud/." \
        "On a node with network access, run" \
        "\`bin/udgraft fetch --only ud --only encoder --ud $ud --data $(printf %q "$data")\`," \
        "or set UDGRAFT_DATA in slurm/site.sh"
}

check_languages() { [[ $langs ]] || exit_with_error "--langs is required, as in --langs br,tl,yo"; }

# check_model_directory DIRECTORY OPTION
check_model_directory() {
    [[ -d $1 ]] || exit_with_error "$2: the model directory $1 does not exist;" \
        "train a model first, or pass another directory"
}

# read_recipe TEACHER: set `encoder` and `recipe_options`. TEACHER is empty unless training a student.
read_recipe() {
    local output
    build_command_prefix no "$root/slurm" "$recipe" "$data" "${overrides[@]}"
    output=$("${command_prefix[@]}" python "$root/slurm/read_recipe.py" \
        "$recipe" "$data" "$1" "${overrides[@]}") || exit 1
    mapfile -t recipe_options <<<"$output"
    encoder=${recipe_options[0]}
    recipe_options=("--recipe=$recipe" "${recipe_options[@]:1}")
}
