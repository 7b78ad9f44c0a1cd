#!/usr/bin/env bash
# Build Horovod for the torch of PYTHON and the Open MPI on PATH, and print the wheel's path.
#
#   build-horovod.sh PYTHON cpu|gpu|cuda13 CACHE
#
# The wheel is cached in CACHE, keyed by every version that it depends on. JOBS is the number of
# parallel compiler processes.
set -euo pipefail

python=$1 flavour=$2 cache=$3
script_directory=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
# shellcheck source=containers/pins.env
source "$script_directory/pins.env"

if ! mpi_version=$(mpicxx --showme:version 2>&1 | grep -oP 'Open MPI \K[0-9.]+'); then
    echo "Error: Horovod requires Open MPI's mpicxx. Install libopenmpi-dev, or load your site's module." >&2
    exit 1
fi
torch_version=$("$python" -c 'from importlib.metadata import version; print(version("torch"))')
abi=$("$python" -c 'import sysconfig; print(sysconfig.get_config_var("SOABI"))')
wheel_directory=$cache/horovod-$HOROVOD_VERSION-$flavour-torch-$torch_version-openmpi-$mpi_version-$abi
[[ $flavour == cpu ]] || wheel_directory+=-cuda-$CUDA_VERSION-sm-${CUDA_ARCHITECTURES//,/-}

configure_cuda() {
    # Link to the NCCL that torch installs, since one process can load only one.
    local nccl
    nccl=$("$python" -c 'import nvidia.nccl; print(*nvidia.nccl.__path__)')
    ln -sf libnccl.so.2 "$nccl/lib/libnccl.so"
    export HOROVOD_NCCL_INCLUDE=$nccl/include HOROVOD_NCCL_LIB=$nccl/lib HOROVOD_NCCL_LINK=SHARED
    export HOROVOD_GPU_OPERATIONS=NCCL HOROVOD_BUILD_CUDA_CC_LIST=$CUDA_ARCHITECTURES
    export HOROVOD_CUDA_HOME=${CUDA_HOME:?must be the path of the CUDA toolkit}
    # The headers of CUDA 13 require C++17.
    sed -i 's/CMAKE_CUDA_STANDARD 11/CMAKE_CUDA_STANDARD 17/' horovod/common/ops/cuda/CMakeLists.txt
}

build_wheel() {
    build_directory=$(mktemp -d)
    trap 'rm -rf "$build_directory"' EXIT
    cd "$build_directory"
    "$python" -m pip download --quiet --no-deps --no-binary horovod --no-build-isolation \
        "horovod==$HOROVOD_VERSION"
    sha256sum --quiet --check <<<"$HOROVOD_SHA256  horovod-$HOROVOD_VERSION.tar.gz"
    tar --no-same-owner --strip-components=1 -xzf "horovod-$HOROVOD_VERSION.tar.gz"

    # Horovod's last release requests C++14, which torch's headers no longer accept.
    sed -i 's/CMAKE_CXX_STANDARD 14/CMAKE_CXX_STANDARD 20/' CMakeLists.txt horovod/torch/CMakeLists.txt
    sed -i "s/'RelWithDebInfo'/'Release'/" setup.py
    # A GPU node may have only the driver's versioned library.
    sed -i 's/dlopen("libcuda.so"/dlopen("libcuda.so.1"/' horovod/torch/cuda_util.cc
    export CXXFLAGS='-include stdexcept -include string' # Newer compilers do not include these transitively.
    export HOROVOD_BUILD_ARCH_FLAGS=-O3                  # Replaces the build host's AVX flags.
    export HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_MPI=1 HOROVOD_WITHOUT_GLOO=1 HOROVOD_WITHOUT_NVTX=1
    export HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1 MAKEFLAGS=-j${JOBS:-$(nproc)}
    if [[ $flavour != cpu ]]; then
        configure_cuda
    else # Horovod would otherwise use any CUDA compiler on the host.
        sed -i 's/torch.version.cuda is not None/False/' cmake/Modules/FindPytorch.cmake
    fi
    "$python" -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir wheel .

    mkdir -p "$wheel_directory"
    cp wheel/*.whl "$wheel_directory/temporary.$$"
    mv "$wheel_directory/temporary.$$" "$wheel_directory/$(basename wheel/*.whl)"
}

shopt -s nullglob
wheels=("$wheel_directory"/*.whl)
if ((${#wheels[@]} == 0)); then
    echo "Building Horovod for torch $torch_version and Open MPI $mpi_version. This takes a few minutes." >&2
    (build_wheel) >&2
fi
printf '%s\n' "$wheel_directory"/*.whl
