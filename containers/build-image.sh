#!/usr/bin/env bash
# Build DIRECTORY/udgraft-FLAVOUR.sif and its checksum without root, or DIRECTORY/base.sif as root.
#
#   build-image.sh cpu|gpu|cuda13|base DIRECTORY
#
# docs/admin.md lists the environment variables that this script reads.
set -euo pipefail

exit_with_error() {
    echo "Error: $*" >&2
    exit 1
}

# check_apptainer_version MINIMUM FEATURE
check_apptainer_version() {
    local version
    version=$("$apptainer" --version | sed -n 's/^apptainer version //p')
    [[ ! $version ]] || printf '%s\n' "$1" "$version" | sort --version-sort --check=quiet ||
        exit_with_error "$2 requires Apptainer $1 or later, but $apptainer is version $version"
}

[[ $# == 2 && $1 =~ ^(cpu|gpu|cuda13|base)$ ]] ||
    exit_with_error "usage: $0 cpu|gpu|cuda13|base DIRECTORY"
flavour=$1 output_directory=$(realpath --canonicalize-missing "$2")
image_name=udgraft-$flavour.sif
checkout=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
apptainer=${UDGRAFT_APPTAINER:-apptainer}
command -v "$apptainer" >/dev/null || exit_with_error "$apptainer is not on PATH; see docs/admin.md"
[[ $flavour != gpu || $(uname -m) == x86_64 ]] ||
    exit_with_error "FLAVOURS=gpu requires x86_64, not $(uname -m); use FLAVOURS=cuda13"

options=()
[[ $flavour != base ]] || SQUASHFS_ARGS="-all-root ${SQUASHFS_ARGS:-}"
if [[ ${SQUASHFS_ARGS:-} ]]; then
    check_apptainer_version 1.4.0 "--mksquashfs-args (SQUASHFS_ARGS or \`make base-image\`)"
    options+=(--mksquashfs-args "$SQUASHFS_ARGS")
fi
check_apptainer_version 1.2.0 --build-arg
mkdir -p "$output_directory"
if [[ $flavour == base ]]; then
    exec "$apptainer" build --force "${options[@]}" \
        --build-arg "MIRROR=${MIRROR:-http://deb.debian.org/debian}" \
        "$output_directory/base.sif" "$checkout/containers/base.def"
fi

version=${VERSION:-$(sed -n 's/^version = "\(.*\)"/\1/p' "$checkout/pyproject.toml")}
if [[ ! ${VERSION:-} ]]; then
    revision=$(git -C "$checkout" describe --always --dirty --exclude='*' 2>/dev/null) ||
        revision=$(date -u +%Y%m%d%H%M)
    version+=-$revision
fi
options+=(--build-arg "FLAVOUR=$flavour" --build-arg "VERSION=$version")
if [[ -f ${BASE:-} ]]; then
    options+=(--build-arg BOOTSTRAP=localimage --build-arg "BASE=$(realpath "$BASE")")
elif [[ ${BASE:-} == *.sif ]]; then
    exit_with_error "BASE=$BASE does not exist; \`make base-image\` builds one"
elif [[ ${BASE:-} ]]; then
    options+=(--build-arg "BASE=${BASE#docker://}")
fi

temporary_image=$output_directory/.$image_name.$$
settings_directory=$(mktemp -d)
trap 'rm -rf "$settings_directory" "$temporary_image"' EXIT

# The build does not inherit the environment. A bind mount passes variables without storing them.
forward_variable() { printf 'export %s=%q\n' "$1" "$2" >>"$settings_directory/settings.env"; }
for name in JOBS TORCH_FROM PIP_{INDEX_URL,EXTRA_INDEX_URL,DEFAULT_TIMEOUT} {http,https,no}_proxy \
    UDGRAFT_{TORCH_VERSION,CUDA_VERSION,CUDA_ARCHITECTURES,HOROVOD_VERSION,HOROVOD_SHA256}; do
    [[ ! ${!name:-} ]] || forward_variable "$name" "${!name}"
done
if [[ ${PIP_CERT:-} ]]; then
    cp "$PIP_CERT" "$settings_directory/certificates.pem"
    forward_variable PIP_CERT /mnt/certificates.pem
fi
if [[ -d ${PIP_FIND_LINKS:-} ]]; then
    options+=(--bind "$PIP_FIND_LINKS:/media:ro")
    forward_variable PIP_FIND_LINKS /media
fi
cache=${UDGRAFT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/udgraft}/images
mkdir -p "$cache"
forward_variable UDGRAFT_CACHE /srv
options+=(--bind "$settings_directory:/mnt:ro" --bind "$(realpath "$cache"):/srv")

cd "$checkout"
"$apptainer" build "${options[@]}" "$temporary_image" containers/udgraft.def
mv "$temporary_image" "$output_directory/$image_name"
cd "$output_directory"
sha256sum "$image_name" >"$image_name.sha256"
echo "$output_directory/$image_name"
