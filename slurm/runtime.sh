# shellcheck shell=bash
# Select the runtime, an Apptainer image or a Python environment, and build its command prefix.

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
# shellcheck source=slurm/site.sh
source "$root/slurm/site.sh"

log_message() { echo "$*" >&2; }

exit_with_error() {
    log_message "Error: $*"
    exit 1
}

# Set `image` or `venv` from the site settings. A deployed copy defaults to its udgraft.sif.
find_configured_runtime() {
    image=${UDGRAFT_IMAGE:-} venv=
    [[ $image ]] || venv=${UDGRAFT_VENV:-}
    [[ $image$venv || ! -f $root/udgraft.sif ]] || image=$root/udgraft.sif
}

# Exit unless `venv` or `image` is usable. Resolve its path, and set `apptainer` for an image.
check_runtime() {
    if [[ $venv ]]; then
        [[ -x $venv/bin/udgraft ]] || exit_with_error "UDGRAFT_VENV: $venv has no bin/udgraft"
        venv=$(realpath "$venv")
        return
    fi
    [[ -e $image ]] ||
        exit_with_error "UDGRAFT_IMAGE: $image does not exist; \`make images\` builds one"
    image=$(realpath "$image") # All ranks then run one version, even if `current` is switched.
    apptainer=$(command -v "${UDGRAFT_APPTAINER:-apptainer}" || command -v singularity) ||
        exit_with_error "${UDGRAFT_APPTAINER:-apptainer} is not on PATH;" \
            "load its module, or set UDGRAFT_APPTAINER"
}

# list_bind_directories ARGUMENT...: print the directories to mount for the arguments that are paths.
list_bind_directories() {
    local path
    for path in "$PWD" "${@##*=}"; do
        [[ -e $path || $path == */* ]] || continue
        until [[ -d $path ]]; do path=$(dirname -- "$path"); done
        realpath -- "$path"
        [[ $path != /* ]] || realpath --no-symlinks -- "$path"
    done | grep -vE '^/(opt|usr|var)?$|^/(bin|dev|etc|lib|lib64|proc|sbin|sys)(/|$)|^/usr/(bin|lib)' |
        LC_ALL=C sort -u
}

# build_command_prefix USE_GPU ARGUMENT...: set the array `command_prefix`, which runs a program in
# the runtime. USE_GPU is yes or no. --cleanenv is omitted, since MPI needs the launcher's variables.
build_command_prefix() {
    local directory
    if [[ $venv ]]; then
        command_prefix=(env -u PYTHONPATH -u PYTHONHOME "PATH=$venv/bin:$PATH")
        return
    fi
    command_prefix=("$apptainer" exec)
    [[ $1 == no ]] || command_prefix+=(--nv)
    while IFS= read -r directory; do
        [[ $directory != *[,:]* ]] ||
            exit_with_error "Apptainer cannot bind $directory: the path contains a comma or a colon"
        command_prefix+=(--bind "$directory")
    done < <(list_bind_directories "${@:2}" "${TMPDIR:-/tmp}")
    [[ ! ${UDGRAFT_BIND:-} ]] || command_prefix+=(--bind "$UDGRAFT_BIND")
    command_prefix+=("$image")
}
