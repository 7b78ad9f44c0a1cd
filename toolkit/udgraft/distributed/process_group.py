"""The MPI ranks of a job and their collective operations. A single process is a group of size 1."""

import heapq
import logging
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain
from logging.handlers import BufferingHandler
from typing import Any

import numpy as np
from numpy.typing import NDArray

from udgraft.distributed import launch
from udgraft.errors import InputError, format_user_error
from udgraft.io.logging import logger

Costs = Sequence[float] | NDArray[Any]

MAX_MESSAGE_BYTES = 2**30  # MPI counts are 32-bit.
FAILURE_BARRIER_TIMEOUT_SECONDS = 3


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    core_count: int = field(default_factory=launch.count_usable_cores)
    communicator: Any = None

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_reduce(self, array: NDArray[Any]) -> None:
        """Sum the contiguous `array` over all ranks, in place."""
        if self.size == 1:
            return
        from mpi4py import MPI

        elements = array.reshape(-1, copy=False)
        chunk_size = MAX_MESSAGE_BYTES // array.itemsize
        for start in range(0, elements.size, chunk_size):
            self.communicator.Allreduce(MPI.IN_PLACE, elements[start : start + chunk_size])

    def all_gather[T](self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order, on all ranks."""
        return [value] if self.size == 1 else self.communicator.allgather(value)

    def exchange_with_peers[T](self, value: T) -> Iterator[T]:
        """Yield each other rank's `value`, one at a time. All ranks must exhaust the iterator."""
        for offset in range(1, self.size):
            destination, source = (self.rank + offset) % self.size, (self.rank - offset) % self.size
            yield self.communicator.sendrecv(value, dest=destination, source=source)

    def broadcast[T](self, value: T) -> T:
        """Return rank 0's `value` on all ranks."""
        return value if self.size == 1 else self.communicator.bcast(value)

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0; on all ranks, return its result or raise its `InputError`."""
        result: Any = self.broadcast(_capture_input_error(function) if self.is_rank_zero else None)
        if isinstance(result, InputError):
            raise result
        return result

    def run_and_gather[T](self, function: Callable[[], T]) -> list[T]:
        """Call `function` on all ranks; return all results, or raise the first rank's `InputError`.

        Rank 0 logs the other ranks' warnings, up to the rank that raised the error.
        """
        with ExitStack() as stack:
            records = [] if self.is_rank_zero else stack.enter_context(_buffer_warnings())
            local_result = _capture_input_error(function)
        local_warnings = [record.getMessage() for record in records]
        results = []
        for result, warnings in self.all_gather((local_result, local_warnings)):
            for message in warnings:
                logger.warning("%s", message)
            if isinstance(result, InputError):
                raise result
            results.append(result)
        return results

    def get_shard_indices(self, costs: Costs) -> NDArray[np.intp]:
        """Return the sorted indices of this rank's items, in a partition that balances `costs`."""
        return np.flatnonzero(self._partition_by_cost(costs) == self.rank)

    def map_batches[T, R](
        self,
        function: Callable[[list[T]], Iterable[R]],
        batches: Iterable[list[T]],
        cost: Callable[[T], float],
    ) -> Iterator[R]:
        """Scatter each of rank 0's `batches`, apply `function`, and yield the results in order.

        All ranks must exhaust the iterator. Only rank 0 reads `batches` and receives results.
        """
        if self.size == 1:
            yield from chain.from_iterable(map(function, batches))
            return
        batch_iterator, batch = iter(batches), []

        def read_batch() -> bool:
            nonlocal batch
            batch = next(batch_iterator, [])
            return bool(batch)

        while self.run_on_rank_zero(read_batch):
            item_ranks = self._partition_by_cost([cost(item) for item in batch]).tolist()
            shards: list[list[T]] = [[] for _ in range(self.size)]
            for rank, item in zip(item_ranks, batch, strict=True):
                shards[rank].append(item)
            results = self.communicator.gather([*function(self.communicator.scatter(shards))])
            if self.is_rank_zero:
                results_by_rank = [iter(result) for result in results]
                yield from (next(results_by_rank[rank]) for rank in item_ranks)

    def _partition_by_cost(self, costs: Costs) -> NDArray[np.intp]:
        """Return a rank for each item, by greedy longest-processing-time scheduling of `costs`."""
        item_ranks = np.zeros(len(costs), np.intp)
        if self.size == 1:
            return item_ranks
        item_costs = np.asarray(costs, dtype=np.float64)
        order = np.argsort(-item_costs, kind="stable")
        loads = [(0.0, rank) for rank in range(self.size)]
        for index, cost in zip(order.tolist(), item_costs[order].tolist(), strict=True):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + cost, rank))
            item_ranks[index] = rank
        return item_ranks


SINGLE_PROCESS = ProcessGroup()


def _capture_input_error[T](function: Callable[[], T]) -> T | InputError:
    try:
        return function()
    except InputError as error:
        return error


@contextmanager
def _buffer_warnings() -> Iterator[list[logging.LogRecord]]:
    buffering_handler, handlers, level = (
        BufferingHandler(sys.maxsize),
        logger.handlers,
        logger.level,
    )
    logger.handlers = [buffering_handler]
    logger.setLevel(logging.WARNING)
    try:
        yield buffering_handler.buffer
    finally:
        logger.handlers = handlers
        logger.setLevel(level)


@contextmanager
def join_process_group() -> Iterator[ProcessGroup]:
    """Yield the group that mpiexec or srun started, if any. An error on one rank ends all ranks."""
    launch.start_parent_monitor()
    size = launch.get_launched_rank_count()
    if size == 1:
        yield SINGLE_PROCESS
        return
    from mpi4py.util.pkl5 import Intracomm

    communicator = Intracomm(_initialize_mpi(size))
    rank, host, cores = communicator.rank, socket.gethostname(), launch.get_available_cores()
    hosts, affinities = zip(*communicator.allgather((host, cores)), strict=True)
    local_ranks = [peer for peer in range(size) if hosts[peer] == host]
    ranks_on_same_cores = sum(bool(affinities[peer] & cores) for peer in local_ranks)
    core_count = max(1, launch.count_usable_cores() // ranks_on_same_cores)
    if rank:
        logger.setLevel(logging.ERROR)
    failure_communicator = communicator.Dup()
    try:
        yield ProcessGroup(rank, size, local_ranks.index(rank), core_count, communicator)
    except BaseException as error:
        is_interrupt = isinstance(error, KeyboardInterrupt)
        has_parent = launch.PARENT_PIPE_VARIABLE in os.environ  # The parent reports Ctrl-C.
        # Ctrl-C reaches all ranks at once. Staggered timeouts make only one of them report it.
        timeout = FAILURE_BARRIER_TIMEOUT_SECONDS + (0.25 * rank if is_interrupt else 0)
        if not _wait_for_barrier(failure_communicator, timeout):
            if not is_interrupt:
                details = format_user_error(error) or traceback.format_exc().rstrip()
                print(f"Error on rank {rank} ({host}): {details}", file=sys.stderr, flush=True)
            elif not has_parent:
                print("Interrupted.", file=sys.stderr, flush=True)
            communicator.Abort(1)
        failure_communicator.Barrier()
        if (rank and not isinstance(error, SystemExit)) or (is_interrupt and has_parent):
            time.sleep(1)  # Launchers kill all ranks at the first exit, so let rank 0 report first.
            raise SystemExit(1) from error
        raise


def _initialize_mpi(expected_size: int) -> Any:
    """Return `MPI.COMM_WORLD`, or raise `InputError` if its size is not `expected_size`."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        message = "no MPI library was found; load your site's MPI, or install the `laptop` extra"
        raise InputError(message) from error
    if MPI.COMM_WORLD.size != expected_size:
        hint = (
            "set UDGRAFT_MPI to a compatible plugin from `srun --mpi=list`"
            if "SLURM_STEP_ID" in os.environ
            else "use that library's mpiexec"
        )
        library = " ".join(MPI.Get_library_version().splitlines()[0].split(",")[0].split())
        raise InputError(
            f"{expected_size} ranks were started, but MPI's world size is {MPI.COMM_WORLD.size}. "
            f"The launcher does not match the MPI library ({library}): {hint}"
        )
    return MPI.COMM_WORLD


def _wait_for_barrier(communicator: Any, timeout_seconds: float) -> bool:
    """Return whether all ranks of `communicator` reach a barrier within `timeout_seconds`."""
    barrier = communicator.Ibarrier()
    deadline = time.monotonic() + timeout_seconds
    while not barrier.Test():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
