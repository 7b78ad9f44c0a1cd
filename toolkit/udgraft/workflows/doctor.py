"""Checks of the devices, network, encoder and directories of a node or an allocation."""

import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
import torch

from udgraft.distributed.process_group import ProcessGroup
from udgraft.distributed.signals import exit_on_stall
from udgraft.errors import InputError
from udgraft.parser.device import choose_device, get_gpu_sharing_flags
from udgraft.parser.encoder import Encoder
from udgraft.parser.metadata import compute_encoder_checksum
from udgraft.training.backends import open_allreduce_backend
from udgraft.trees.decode import decode

ALLREDUCE_FLOAT_COUNT = 2**22
ALLREDUCE_REPEAT_COUNT = 3


@dataclass(frozen=True)
class CheckResult:
    name: str
    passed: bool
    message: str
    hosts: list[str]  # the hosts whose ranks had this result


def run_checks(
    process_group: ProcessGroup, encoder: str, requires_gpu: bool, directories: list[Path]
) -> Iterator[CheckResult]:
    """Run each check on every rank, and yield one result for each distinct outcome."""

    def run_check(name: str, function: Callable[[], str]) -> list[CheckResult]:
        try:
            local_outcome = True, function()
        except InputError as error:
            local_outcome = False, str(error)
        hosts_by_outcome: dict[tuple[bool, str], set[str]] = {}
        for host, outcome in process_group.all_gather((_get_host_name(), local_outcome)):
            hosts_by_outcome.setdefault(outcome, set()).add(host)
        return [CheckResult(name, *key, sorted(hosts)) for key, hosts in hosts_by_outcome.items()]

    rank_summary = f"{process_group.size} in all, each with {process_group.core_count} core(s)"
    yield from run_check("ranks", lambda: rank_summary)
    device_results = run_check("device", lambda: _check_device(process_group, requires_gpu))
    if all(result.passed for result in device_results):
        device_results = _check_gpu_sharing(process_group) or device_results
    yield from device_results
    if all(result.passed for result in device_results):
        yield from run_check("allreduce", lambda: _check_allreduce(process_group))
    yield from run_check("encoder", lambda: _check_encoder(encoder))
    yield from run_check("kernels", _check_kernels)
    yield from run_check("directories", lambda: _check_directories(directories))


def _get_host_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def _check_device(process_group: ProcessGroup, requires_gpu: bool) -> str:
    device = choose_device(process_group, requires_gpu)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return f"{name}, torch {torch.__version__}"


def _check_gpu_sharing(process_group: ProcessGroup) -> list[CheckResult]:
    is_shared = get_gpu_sharing_flags(process_group, choose_device(process_group))
    hosts = sorted({*compress(process_group.all_gather(_get_host_name()), is_shared)})
    message = "ranks share a GPU; request as many GPUs per node as tasks"
    return [CheckResult("device", False, message, hosts)] if hosts else []


@exit_on_stall()
def _check_allreduce(process_group: ProcessGroup) -> str:
    try:
        return _time_allreduce(process_group)
    except RuntimeError as error:
        hint = "set NCCL_SOCKET_IFNAME to the network interface; NCCL_DEBUG=INFO shows details"
        # Other ranks may be blocked in the allreduce, so this error must abort the job.
        raise OSError(f"the allreduce failed ({error}); {hint}") from error


def _time_allreduce(process_group: ProcessGroup) -> str:
    device, rank_count = choose_device(process_group), process_group.size
    with open_allreduce_backend(process_group, device, "auto") as allreduce:
        if allreduce is None:
            return "not needed on one rank; run this under srun or mpiexec to time it"
        durations, sums = [], set()
        for _ in range(1 + ALLREDUCE_REPEAT_COUNT):
            values = torch.ones(ALLREDUCE_FLOAT_COUNT, device=device)
            start_time = time.perf_counter()
            wait = allreduce(values)
            wait()
            sums |= {values.min().item(), values.max().item()}
            durations.append(time.perf_counter() - start_time)
    if sums != {rank_count}:
        raise InputError(f"ones from {rank_count} ranks sum to {max(sums)}; check MPI and NCCL")
    max_seconds = max(process_group.all_gather(min(durations[1:])))
    return f"{4 * ALLREDUCE_FLOAT_COUNT // 2**20} MiB in {1000 * max_seconds:.0f} ms"


def _check_encoder(name: str) -> str:
    if not Path(name).is_dir() and compute_encoder_checksum(name) is None:
        hint = "run `udgraft fetch --only encoder` with network access, and pass its directory"
        raise InputError(f"is neither a directory nor in the Hugging Face cache; {hint}", name)
    return f"{name} opens offline, with {Encoder.load(name, offline=True).layer_count} layers"


def _check_kernels() -> str:
    if decode(np.array([[0.0, 0, 1], [1, 0, 0]]), "mst").tolist() != [2, 0]:
        raise InputError("the compiled decoder returns a wrong tree; clear NUMBA_CACHE_DIR")
    return "numba compiles and runs"


def _check_directories(directories: list[Path]) -> str:
    caches = [os.environ[name] for name in ("NUMBA_CACHE_DIR", "TMPDIR") if name in os.environ]
    for directory in [*directories, *map(Path, [*caches, tempfile.gettempdir()])]:
        ancestor = next(p for p in [directory, *directory.absolute().parents] if p.exists())
        try:
            tempfile.TemporaryFile(dir=ancestor).close()
        except OSError as error:
            hint = "choose another directory, or in a container mount it with --bind"
            raise InputError(f"cannot be written ({error.strerror}); {hint}", directory) from error
    return "the cache and output directories are writable"
