#!/usr/bin/env bash
# Install udgraft on Debian 12 with Python 3.14. udgraft.def runs this with the image's flavour.
set -euo pipefail

flavour=$1
source_directory=/opt/udgraft/source
venv=/opt/udgraft/venv
export DEBIAN_FRONTEND=noninteractive PIP_NO_CACHE_DIR=1 UDGRAFT_CACHE=$source_directory/cache
if [[ -f /mnt/settings.env ]]; then
    # shellcheck source=/dev/null
    source /mnt/settings.env # Written by build-image.sh.
fi
# shellcheck source=containers/pins.env
source "$source_directory/containers/pins.env"

install_packages() { apt-get install -qq --no-install-recommends "$@" >/dev/null; }

build_tools=(cmake g++ libopenmpi-dev make)
apt-get update -qq
install_packages ca-certificates ibverbs-providers openmpi-bin "${build_tools[@]}"
# Debian disables UCX, so MPI would use TCP on InfiniBand. Open MPI selects UCX only if it finds a
# supported device.
sed -i '/^pml *= *^ucx/d' /etc/openmpi/openmpi-mca-params.conf

# torch's wheel provides the CUDA libraries and NCCL. The toolkit only compiles Horovod's kernels.
if [[ $flavour != cpu ]]; then
    cuda=${CUDA_VERSION/./-} architecture=$(uname -m)
    repository=https://developer.download.nvidia.com/compute/cuda/repos/debian12/${architecture/aarch64/sbsa}
    build_tools+=(curl "cuda-minimal-build-$cuda" "cuda-libraries-dev-$cuda")
    install_packages curl
    curl --fail --silent --show-error --location --output "$source_directory/keyring.deb" \
        "$repository/cuda-keyring_1.1-1_all.deb"
    dpkg --install "$source_directory/keyring.deb"
    apt-get update -qq
    install_packages "cuda-cudart-$cuda" "${build_tools[@]}"
    export CUDA_HOME=/usr/local/cuda-$CUDA_VERSION
    echo "$CUDA_ARCHITECTURES" >/opt/udgraft/cuda-architectures.txt # For self_test.py.
fi

"$source_directory/containers/install.sh" "$venv" "$flavour" \
    "${source_directory}[import,pipelines,tensorboard,typology]"

apt-get purge -qq --autoremove "${build_tools[@]}" >/dev/null
apt-get clean
{
    "$venv/bin/python" -m pip list --format=freeze
    dpkg-query --show
} >/opt/udgraft/packages.txt
cp "$source_directory/containers/self_test.py" /opt/udgraft/
rm -rf "$source_directory" /var/lib/apt/lists/*
chmod -R a+rX /opt/udgraft
