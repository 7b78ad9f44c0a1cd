#!/usr/bin/env bash
# Build the CPU image with `make images`, then run a command with its path in UDGRAFT_TEST_IMAGE.
#
# Root builds the base from apt's mirror. The image is built by an unprivileged user, as on a cluster.
# TEST_IMAGES is a directory that caches the base image and Horovod's wheel.
set -euo pipefail

if [[ $EUID != 0 ]] || ! type "${UDGRAFT_APPTAINER:-apptainer}" micromamba >/dev/null; then
    echo "Error: with-image.sh requires root, and apptainer (conda-forge has it) and micromamba on PATH." >&2
    exit 1
fi
directory=${TEST_IMAGES:-}
if [[ ! $directory ]]; then
    directory=$(mktemp -d /var/tmp/udgraft-images.XXXXXX)
    trap 'rm -rf "$directory"' EXIT
fi
home=$directory/builder
install -d -m 755 "$directory"
install -d -o nobody "$home" "$home/tmp"
export SQUASHFS_ARGS="-processors ${JOBS:-$(nproc)} -comp zstd -Xcompression-level 1"

if [[ ! -f $directory/base.sif ]]; then
    # shellcheck disable=SC2016 # apt expands it.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Codename: bookworm')
    make base-image "IMAGES=$directory" "MIRROR=${mirror%%$'\n'*}"
    echo "The base took $SECONDS s." >&2
fi
SECONDS=0
setpriv --reuid=nobody --regid=nogroup --clear-groups \
    env -u XDG_CACHE_HOME -u UDGRAFT_CACHE "HOME=$home" "APPTAINER_TMPDIR=$home/tmp" \
    make images FLAVOURS=cpu "IMAGES=$home" "BASE=$directory/base.sif"
echo "The image took $SECONDS s." >&2

UDGRAFT_TEST_IMAGE=$home/udgraft-cpu.sif "$@"
