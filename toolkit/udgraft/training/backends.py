"""All-reduce backends: Horovod where it is installed, and torch.distributed elsewhere.

Horovod's optimizer wrapper is not used, because it lets ranks diverge when layers are unfrozen.
"""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, distributed

from udgraft.distributed.process_group import ProcessGroup
from udgraft.errors import InputError
from udgraft.io.logging import logger
from udgraft.parser.device import get_gpu_sharing_flags
from udgraft.runs.recipe import Backend

MIN_COLLECTIVE_TIMEOUT = timedelta(minutes=30)

# Starts an in-place sum over all ranks, and returns a function that waits for it.
Allreduce = Callable[[Tensor], Callable[[], object]]


@contextmanager
def open_allreduce_backend(
    process_group: ProcessGroup, device: torch.device, backend: Backend
) -> Iterator[Allreduce | None]:
    """Yield an all-reduce over `process_group`, or None if it has a single rank."""
    if backend == "horovod" and not find_spec("horovod"):
        raise InputError("machine.backend is horovod, but Horovod is not installed")
    if process_group.size == 1:
        yield None
    elif any(get_gpu_sharing_flags(process_group, device)):  # NCCL rejects this, also in Horovod.
        logger.warning("Ranks share a GPU, which is slower than one rank for each GPU.")
        yield from _open_torch_distributed(process_group, "gloo")
    elif backend != "torch" and find_spec("horovod"):
        yield from _open_horovod(process_group, device)
    else:
        library = "nccl" if device.type == "cuda" else "gloo"
        yield from _open_torch_distributed(process_group, library)


def get_collective_timeout() -> timedelta:
    """Return torch.distributed's timeout, which exceeds UDGRAFT_STALL_SECONDS."""
    stall_timeout = timedelta(seconds=float(os.environ.get("UDGRAFT_STALL_SECONDS") or 0))
    return max(2 * stall_timeout, MIN_COLLECTIVE_TIMEOUT)


def _open_horovod(process_group: ProcessGroup, device: torch.device) -> Iterator[Allreduce]:
    import horovod.torch as horovod

    horovod.init()
    if horovod.size() != process_group.size:
        raise InputError(
            f"Horovod sees {horovod.size()} ranks and mpi4py {process_group.size}: "
            "they use different MPI libraries. Uninstall the mpich wheel."
        )
    logger.info("Summing gradients with Horovod over %d ranks (%s).", horovod.size(), device.type)
    start_sum = partial(horovod.allreduce_async_, op=horovod.Sum)
    yield lambda tensor: partial(horovod.synchronize, start_sum(tensor))
    horovod.shutdown()


def _open_torch_distributed(process_group: ProcessGroup, library: str) -> Iterator[Allreduce]:
    hosts, size = process_group.all_gather(socket.gethostname()), process_group.size
    address = "127.0.0.1" if len(set(hosts)) == 1 else hosts[0]
    # Rank 0 binds an ephemeral port and broadcasts it, so concurrent jobs never conflict.
    server = None
    if process_group.is_rank_zero:
        server = distributed.TCPStore(address, 0, size, True, wait_for_workers=False)
    port = process_group.broadcast(server.port if server else 0)
    distributed.init_process_group(
        library,
        store=server or distributed.TCPStore(address, port, size),
        rank=process_group.rank,
        world_size=size,
        timeout=get_collective_timeout(),
    )
    logger.info("Summing gradients with torch.distributed (%s) over %d ranks.", library, size)
    yield lambda tensor: distributed.all_reduce(tensor, async_op=True).wait
    distributed.destroy_process_group()
