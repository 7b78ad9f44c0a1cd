import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from udgraft.distributed import launch

GIB = 2**30

# Runs as the parent and as each rank.
PROGRAM = """
import os, sys, time, click
from udgraft.cli.main import main
from udgraft.distributed.launch import run_on_ranks
from udgraft.distributed.process_group import join_process_group

@main.result_callback()
def run_ranks(_):
    if sys.argv[1] == "parent":
        run_on_ranks(2, "program", ["rank"])
    with join_process_group() as process_group:
        pids = process_group.all_gather(os.getpid())
        process_group.run_on_rank_zero(lambda: print(*pids, flush=True))
        time.sleep(600)

main.get_command = lambda *_: click.Command("program")
main(["program"])
"""


@pytest.fixture
def write_cgroup_files(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(launch, "CGROUP_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(launch, "get_available_cores", lambda: set(range(16)))
    monkeypatch.setattr(launch, "find_mpiexec", lambda: "mpiexec")
    monkeypatch.setattr(os, "sysconf", lambda _: 2**20)  # 1 TiB of physical memory.
    monkeypatch.delenv("SLURM_MEM_PER_NODE", raising=False)

    def write_files(contents):
        for name, text in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write_files


V2 = {"self": "0::/job/step", "job/step/memory.max": "max", "job/step/cpu.max": "max 100000"}
V1 = {
    "self": "5:cpuset:/\n4:memory:/job/step\n1:cpu,cpuacct:/job\n0::/",
    "memory/job/step/memory.limit_in_bytes": 2**63 - 4096,
    "cpu/job/cpu.cfs_quota_us": -1,
    "cpu/job/cpu.cfs_period_us": 100000,
}


@pytest.mark.parametrize(
    ("contents", "expected_count"),
    [
        ({}, 8),
        (V2, 8),
        (V2 | {"job/memory.max": 8 * GIB}, 2),
        (V2 | {"job/step/memory.high": GIB}, 1),
        (V2 | {"cpu.max": "250000 100000"}, 3),
        (V1, 8),
        (V1 | {"memory/job/memory.limit_in_bytes": 8 * GIB}, 2),
        (V1 | {"cpu/job/cpu.cfs_quota_us": 400000}, 4),
    ],
)
def test_rank_count_respects_cgroup_limits(write_cgroup_files, contents, expected_count):
    write_cgroup_files(contents)
    assert launch.choose_local_rank_count() == expected_count


@pytest.mark.usefixtures("write_cgroup_files")
def test_rank_count_respects_slurm_memory_without_cgroups(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "8192")
    assert launch.choose_local_rank_count() == 2


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_PROCID": "1"}, True),
        ({"PMI_SIZE": "2", "PMI_RANK": "0"}, True),
        ({"PMI_SIZE": "2", "PMI_RANK": "1"}, False),
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}, False),
        ({"PMI_SIZE": "2", "PMI_RANK": "0", launch.PARENT_PIPE_VARIABLE: "pipe"}, False),
    ],
)
def test_only_one_process_is_primary(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert launch.is_primary_process() == expected


def is_running(pid):
    try:
        return "zombie" not in Path("/proc", pid, "status").read_text()
    except OSError:
        return False


@pytest.mark.skipif(not launch.find_mpiexec(), reason="the `laptop` extra is not installed")
@pytest.mark.parametrize(
    ("send_signal", "signum", "message_count"),
    [(os.kill, signal.SIGKILL, 0), (os.killpg, signal.SIGINT, 1)],
    ids=["kill -9", "Ctrl-C"],
)
def test_local_ranks_exit_with_their_parent(tmp_path, send_signal, signum, message_count):
    (tmp_path / "program.py").write_text(PROGRAM)
    with subprocess.Popen(
        [sys.executable, "-m", "program", "parent"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        rank_pids = parent.stdout.readline().split()
        assert len(rank_pids) == 2
        send_signal(parent.pid, signum)
        output, _ = parent.communicate(timeout=60)
    deadline = time.monotonic() + 30
    while any(map(is_running, rank_pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert output.lower().count("interrupted") == message_count
    assert "Traceback" not in output
    assert not [*tmp_path.glob("udgraft-*")]
