# Targets for the images and the cluster tests. The Makefile includes this file.

export FLAVOURS ?= gpu cpu
export IMAGES ?= build/images
export CLUSTER_VENV ?= .venv-cluster
CLUSTER_VENV_TARGET := $(subst $(SPACE),\ ,$(CLUSTER_VENV))

.PHONY: images base-image cluster-packages cluster-setup test-cluster test-images

images: ## build the GPU and CPU images with Apptainer; FLAVOURS=cuda13 for Blackwell or Arm
	@for flavour in $$FLAVOURS; do containers/build-image.sh $$flavour "$$IMAGES" || exit; done

base-image: ## MIRROR=url: build a base for images without Docker Hub, as root, with micromamba
	@containers/build-image.sh base "$$IMAGES"

cluster-packages: ## install Debian's SLURM, Open MPI and Lmod for test-cluster, as root
	apt-get update -qq
	DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
		cmake debootstrap fakeroot g++ iproute2 libopenmpi-dev lmod munge openmpi-bin \
		shellcheck slurm-client slurmctld slurmd >/dev/null

test-cluster: cluster-setup ## test MPI, Horovod and, as root, the jobs on a private SLURM
	@tests/cluster/run.sh "$$CLUSTER_VENV" "$$VENV" --ignore tests/cluster/test_image.py tests/cluster

test-images: cluster-setup ## build the CPU image and train in it on 16 ranks, as root (slow)
	@tests/cluster/with-image.sh tests/cluster/run.sh "$$CLUSTER_VENV" "$$VENV" \
		--durations 0 tests/cluster/test_image.py

# Without Open MPI Horovod cannot be built, so the tests use VENV and skip what requires it.
cluster-setup:
	@if mpicxx --showme:version >/dev/null 2>&1 && command -v cmake >/dev/null; \
	then $(MAKE) --silent "$$CLUSTER_VENV/.installed"; else $(MAKE) --silent "$$VENV/.dev"; fi

$(CLUSTER_VENV_TARGET)/.installed: $(PINS) containers/constraints.txt containers/pins.env
	@echo "Setting up $$CLUSTER_VENV, with Horovod." >&2
	@TORCH_FROM=pypi \
		containers/install.sh "$$CLUSTER_VENV" cpu --editable . hypothesis pytest udtools
	@touch "$$CLUSTER_VENV/.installed"
