import signal
import subprocess
import sys

import pytest

from udgraft.errors import InputError
from udgraft.io.locking import hold_lease

LEASE_HOLDER_SCRIPT = """
import errno, fcntl, socket, sys, time
from pathlib import Path

def raise_enolck(*_):
    raise OSError(errno.ENOLCK, "No locks available")

fcntl.flock, socket.gethostname = raise_enolck, lambda: "another-node"
from udgraft.io import locking

locking.LEASE_SECONDS = 1.0
with locking.hold_lease(Path(sys.argv[1]), ValueError()):
    print(flush=True)
    time.sleep(60)
"""


@pytest.fixture
def lease_holder(tmp_path, short_lease):
    """Yield a process that holds the lease, with a mocked hostname and without flock."""
    command = [sys.executable, "-c", LEASE_HOLDER_SCRIPT, tmp_path / "lock"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        assert "another-node" in (tmp_path / "lock").read_text()
        yield process
        process.kill()


def test_renewed_lease_cannot_be_acquired(lease_holder, tmp_path):
    with (
        pytest.raises(InputError, match="locked"),
        hold_lease(tmp_path / "lock", InputError("locked")),
    ):
        pass


def test_lease_of_a_killed_process_expires(lease_holder, tmp_path):
    lease_holder.kill()
    with hold_lease(tmp_path / "lock", InputError("locked")):
        assert "another-node" not in (tmp_path / "lock").read_text()
    assert not [*tmp_path.iterdir()]


def test_empty_lock_file_of_a_process_killed_while_creating_it_expires(tmp_path, short_lease):
    (tmp_path / "lock").touch()
    with hold_lease(tmp_path / "lock", InputError("locked")):
        assert (tmp_path / "lock").read_text()


def test_suspended_process_exits_after_losing_its_lease(lease_holder, tmp_path):
    lease_holder.send_signal(signal.SIGSTOP)
    with hold_lease(tmp_path / "lock", InputError("locked")):
        lease_holder.send_signal(signal.SIGCONT)
        assert lease_holder.wait(20) == 1
    assert b"another job acquired it" in lease_holder.stderr.read()
