#!/usr/bin/env bash
# Create a Python environment with torch, Horovod and udgraft, linked to this system's Open MPI.
#
#   install.sh VENV cpu|gpu|cuda13 PIP_ARGUMENT...     as in: install.sh ~/venv gpu --editable .
#
# The images and `make test-cluster` both use this script. PYTHON replaces python3.14, and
# UDGRAFT_CACHE is the directory that caches Horovod's wheel. With TORCH_FROM=pypi, `cpu` installs
# PyPI's much larger torch and needs no other package index.
set -euo pipefail

[[ ${2:-} =~ ^(cpu|gpu|cuda13)$ ]] || { echo "Usage: $0 VENV cpu|gpu|cuda13 PIP_ARGUMENT..." >&2 && exit 2; }
venv=$(realpath --canonicalize-missing "$1") flavour=$2
shift 2
script_directory=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
# shellcheck source=containers/pins.env
source "$script_directory/pins.env"
cache=$(realpath --canonicalize-missing "${UDGRAFT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/udgraft}")

install_packages() {
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
        --constraint <(sed "s/^torch==.*/torch==$TORCH_VERSION/" "$script_directory/../constraints.txt") \
        --constraint "$script_directory/constraints.txt" "$@"
}

python=${PYTHON:-python3.14}
if [[ -e $venv/bin/python && $("$venv/bin/python" -V) != "$("$python" -V)" ]]; then
    echo "Error: $venv was not created with $("$python" -V). Delete it, and run this again." >&2
    exit 1
fi
"$python" -m venv "$venv"

# PyPI has only torch's default CUDA build. A wheel in PIP_FIND_LINKS replaces PyTorch's index.
torch_build=cu${CUDA_VERSION/./}
[[ $flavour != cpu ]] || torch_build=cpu
torch=("torch==$TORCH_VERSION+$torch_build")
if [[ $flavour != gpu && ${TORCH_FROM:-} == pypi ]]; then
    torch=(torch)
elif ! install_packages --dry-run --no-deps --no-index "${torch[@]}" 2>/dev/null; then
    torch+=(--extra-index-url "https://download.pytorch.org/whl/$torch_build")
fi
install_packages --upgrade "${torch[@]}" cffi cloudpickle numpy packaging psutil pyyaml setuptools wheel

horovod_wheel=$("$script_directory/build-horovod.sh" "$venv/bin/python" "$flavour" "$cache")
# A wheel built for another torch or MPI has the same version, so pip would not replace it.
install_packages --force-reinstall --no-deps "$horovod_wheel"
install_packages "$@"
