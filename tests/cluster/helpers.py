"""Helpers for the cluster tests: skip conditions, subprocesses and SLURM jobs."""

import os
import re
import subprocess
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest

from support import NO_DROPOUT, build_set_options

CHECKOUT = Path(__file__).parents[2]
TWO_RANKS = ("--nodes=2", "--ntasks-per-node=1")
FP32_OPTIONS = build_set_options(machine__precision="fp32")
DETERMINISTIC_OPTIONS = [*FP32_OPTIONS, *build_set_options(**NO_DROPOUT)]
# Sums in another order differ in their last bits, and Adam magnifies that in tiny gradients.
ROUNDING_TOLERANCE = 1e-3
TERMINAL_STATES = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"}


def require_condition(condition, reason):
    """Skip the test unless `condition` holds. In CI, which has all dependencies, fail it."""
    if condition:
        return
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def require_horovod():
    require_condition(
        find_spec("horovod"), "needs Horovod: `make cluster-packages`, `make test-cluster`"
    )


def run_command(command, timeout=600, **options):
    command = [*map(str, command)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def get_output(*command, **options):
    result = run_command(command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{text}\n")
    path.chmod(0o755)
    return path


@dataclass(frozen=True)
class Job:
    id: str
    directory: Path

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S*)", get_output("scontrol", "show", "job", self.id))[1]

    @property
    def log(self):
        return "".join(
            path.read_text() for path in self.directory.glob(f"udgraft-*-{self.id}[._]*")
        )

    def wait_until(self, condition, timeout_seconds=600):
        deadline = time.monotonic() + timeout_seconds
        while True:
            has_ended = self["JobState"] in TERMINAL_STATES
            if condition():
                return
            can_wait = not has_ended and time.monotonic() < deadline
            assert can_wait, self.log + get_output("scontrol", "show", "job", self.id)
            time.sleep(0.2)

    def wait_for_exit(self, timeout_seconds=600):
        """Wait for the job to end, and return its final state."""
        self.wait_until(lambda: self["JobState"] in TERMINAL_STATES, timeout_seconds)
        return self["JobState"]

    def wait_for_requeue(self, restarts):
        self.wait_until(lambda: (self["JobState"], self["Restarts"]) == ("PENDING", str(restarts)))

    def release_hold(self):
        """Shorten the two-minute requeue delay. A node rejects a restart within the same second."""
        get_output("scontrol", "update", f"JobId={self.id}", "StartTime=now+2")


def submit_job(*arguments, directory):
    return Job(get_output("sbatch", "--parsable", *arguments, cwd=directory), directory)
