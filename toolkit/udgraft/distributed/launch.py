"""Launcher variables, resource limits, and starting ranks on the local machine."""

import math
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread

from udgraft.errors import InputError

# Each launcher's variables for the world size and the rank. mpirun's take precedence, because it
# may run inside a SLURM step.
LAUNCHER_VARIABLES = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
}
PARENT_PIPE_VARIABLE = "UDGRAFT_PARENT_PIPE"
BYTES_PER_RANK = 3 * 2**30
MAX_LOCAL_RANKS = 8
CGROUP_ROOT, CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

# Open MPI otherwise rejects more ranks than SLURM tasks or physical cores, binds each rank to one
# core, and probes the network. The PRTE_ names are those of Open MPI 5. MPICH ignores all of them.
_LOCAL_OPEN_MPI_SETTINGS = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_plm_rsh_agent": "sh",  # Never run, but mpiexec aborts if its default, ssh, is absent.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


def get_launched_rank_count() -> int:
    """Return the number of ranks that mpiexec or srun started, or 1 without a launcher."""
    return next((int(os.environ[name]) for name in LAUNCHER_VARIABLES if name in os.environ), 1)


def is_primary_process() -> bool:
    """Return whether this process is rank 0 and was not started by `run_on_ranks`."""
    ranks = (os.getenv(rank) for size, rank in LAUNCHER_VARIABLES.items() if size in os.environ)
    return next(ranks, None) in (None, "0") and PARENT_PIPE_VARIABLE not in os.environ


def get_available_cores() -> set[int]:
    """Return the IDs of the cores in this process's CPU affinity mask."""
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def count_usable_cores() -> int:
    """Return the number of cores that both the affinity mask and any cgroup CPU quota allow."""
    quotas = [
        *_read_cgroup_limits("", "cpu.max"),
        *_read_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    return min(
        [len(get_available_cores()), *(math.ceil(quota / period) for quota, period in quotas)]
    )


def get_memory_limit() -> int:
    """Return the lowest of the machine's, the cgroup's and the SLURM job's memory, in bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for location in (("", "memory.max"), ("", "memory.high"), ("memory", "memory.limit_in_bytes")):
        limits += [limit for (limit,) in _read_cgroup_limits(*location)]
    if megabytes := int(os.getenv("SLURM_MEM_PER_NODE") or 0):
        limits.append(megabytes * 2**20)
    return min(limits)


def _read_cgroup_limits(controller: str, *file_names: str) -> Iterator[list[int]]:
    """Yield the integers in `file_names` for this process's cgroup and each limited ancestor.

    `controller` names a cgroup v1 hierarchy; the empty string selects cgroup v2.
    """
    memberships = CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in memberships):
        if controller not in controllers.split(","):
            continue
        path = Path(group.lstrip("/"))
        for ancestor in (path, *path.parents):
            directory = CGROUP_ROOT / controller / ancestor
            with suppress(OSError):  # A container mounts only part of the hierarchy.
                fields = " ".join((directory / name).read_text() for name in file_names).split()
                if fields and all(map(str.isdigit, fields)):  # "max" and "-1" mean unlimited.
                    yield [*map(int, fields)]


def find_mpiexec() -> str | None:
    """Return the mpiexec of this environment's MPI wheel, or else the one on PATH."""
    bin_directory = str(Path(sys.executable).parent)
    return shutil.which("mpiexec", path=bin_directory) or shutil.which("mpiexec")


def choose_local_rank_count() -> int:
    """Return one rank per usable core, limited by memory and by `MAX_LOCAL_RANKS`."""
    if not find_mpiexec():
        return 1
    return max(1, min(count_usable_cores(), get_memory_limit() // BYTES_PER_RANK, MAX_LOCAL_RANKS))


def build_local_mpi_environment() -> dict[str, str]:
    """Return an environment in which mpiexec starts all ranks here, even inside a SLURM job."""
    return _LOCAL_OPEN_MPI_SETTINGS | {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SLURM_", "PMI_", "PMIX_")) or name.startswith("PMIX_MCA_")
    }


def run_on_ranks(rank_count: int, module: str, arguments: Sequence[str]) -> None:
    """Run `python -m module` on `rank_count` local ranks, which exit if this process dies.

    Raise `SystemExit` if they fail, since they have already printed the error.
    """
    mpiexec = find_mpiexec()
    if not mpiexec:
        raise InputError(
            f"--ranks {rank_count} requires mpiexec; install the `laptop` extra, or pass --ranks 1"
        )
    command = [mpiexec, "-n", str(rank_count), sys.executable, "-m", module, *arguments]
    with TemporaryDirectory(prefix="udgraft-") as directory:
        os.mkfifo(pipe_path := Path(directory, "parent"))
        environment = build_local_mpi_environment() | {PARENT_PIPE_VARIABLE: str(pipe_path)}
        # The kernel closes this, the only write end, however this process exits.
        with pipe_path.open("r+b", buffering=0):
            result = subprocess.run(command, stdin=subprocess.DEVNULL, env=environment, check=False)
    if result.returncode:
        raise SystemExit(1)


def start_parent_monitor() -> None:
    """If `run_on_ranks` started this rank, start a thread that ends it when the parent exits."""

    def exit_after_parent(pipe_path: Path) -> None:
        with suppress(OSError):
            descriptor = os.open(pipe_path, os.O_RDONLY | os.O_NONBLOCK)
            os.set_blocking(descriptor, True)
            os.read(descriptor, 1)  # Returns when the pipe has no writer.
            pipe_path.unlink()
            pipe_path.parent.rmdir()
        os._exit(1)

    if path := os.getenv(PARENT_PIPE_VARIABLE):
        Thread(target=exit_after_parent, args=[Path(path)], daemon=True).start()
