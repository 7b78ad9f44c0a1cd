"""Selection of the torch device, and the process-wide settings that commands apply for it."""

import ctypes
import os
import platform
import re

import torch

from udgraft.distributed.process_group import ProcessGroup
from udgraft.errors import InputError
from udgraft.parser.model import ParserModel
from udgraft.parser.precision import select_precision
from udgraft.runs.recipe import Precision

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_MIN_CUDA_13_CAPABILITY = (7, 5)


def resolve_device(requested: str | torch.device | None = None) -> torch.device:
    """Return `requested`, or by default the current GPU or else the CPU, and change no setting.

    Raise `InputError` if the device does not exist or this torch build cannot run on it.
    """
    try:
        device = torch.device(requested or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"device={requested!r} is not one of cpu, cuda, cuda:N")
    if device.type == "cpu":
        return device
    if not torch.cuda.is_available():
        hint = "check the driver, and in Apptainer pass --nv"
        reason = hint if torch.version.cuda else "this torch is built for the CPU"
        raise InputError(f"a GPU was requested, but none is visible: {reason}")
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= (gpu_count := torch.cuda.device_count()):
        raise InputError(f"device={requested!r} does not exist: the GPU count is {gpu_count}")
    capability = torch.cuda.get_device_capability(index)
    if not has_kernels_for(capability, torch.cuda.get_arch_list()):
        build = "torch 2.14.1+cu126, or the image from `make images FLAVOURS=gpu`"
        if capability >= _MIN_CUDA_13_CAPABILITY:
            build = "PyPI's CUDA 13 torch, or the image from `make images FLAVOURS=cuda13`"
        name = torch.cuda.get_device_name(index)
        raise InputError(f"torch {torch.__version__} has no kernels for the {name}; use {build}")
    return torch.device("cuda", index)


def choose_device(process_group: ProcessGroup, requires_gpu: bool = False) -> torch.device:
    """Return this rank's device, and set the thread count, allocator and CUDA state for it.

    The settings are process-wide, so only commands call this. The API uses `resolve_device`.
    """
    _disable_malloc_trimming()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(process_group.core_count)
    if not torch.cuda.is_available():
        is_gpu_allocated = torch.version.cuda and "SLURM_STEP_GPUS" in os.environ
        return resolve_device("cuda" if requires_gpu or is_gpu_allocated else "cpu")
    # A scheduler exposes either all of the node's GPUs to a rank, or only the rank's own.
    device = torch.device("cuda", process_group.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(resolve_device(device))
    # cuDNN compiles its attention kernel for each input shape, and batch shapes rarely repeat.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def get_gpu_sharing_flags(process_group: ProcessGroup, device: torch.device) -> list[bool]:
    """Return, for each rank, whether another rank uses the same GPU."""
    uuid = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    uuids = process_group.all_gather(uuid)
    return [uuid is not None and uuids.count(uuid) > 1 for uuid in uuids]


def has_kernels_for(capability: tuple[int, int], architectures: list[str]) -> bool:
    """Return whether a torch build for `architectures` runs on a GPU of compute `capability`.

    `sm_70` runs on later GPUs of the same major version, and `compute_70` on all later GPUs.
    """
    matches = [m for name in architectures if (m := re.match(r"(sm|compute)_(\d+)(\d)", name))]
    return not matches or any(
        (int(major), int(minor)) <= capability
        and (prefix == "compute" or int(major) == capability[0])
        for prefix, major, minor in (match.groups() for match in matches)
    )


def move_to_device(
    model: ParserModel, device: torch.device, precision: Precision = "auto"
) -> ParserModel:
    """Move `model` to `device`, and set the autocast `precision` of its encoder."""
    model.encoder.precision = select_precision(device, precision)
    return model.to(device)


def _disable_malloc_trimming() -> None:
    """Make glibc reuse freed tensor memory, which avoids page faults in every batch."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
