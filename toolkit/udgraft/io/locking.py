"""A lease-based lock, which also works on file systems where flock is missing or node-local."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import AcquireReturnProxy, LeaseCompromise, SoftFileLease, Timeout

from udgraft.errors import InputError
from udgraft.io.logging import logger

LEASE_SECONDS = 30.0


@contextmanager
def hold_lease(lock_path: Path, conflict_error: InputError) -> Iterator[None]:
    """Acquire and periodically renew the lease on `lock_path`.

    A lease that is not renewed for `LEASE_SECONDS` expires and is acquired. Raise `conflict_error`
    if another process keeps renewing it.
    """
    lock = SoftFileLease(lock_path, lease_duration=LEASE_SECONDS, on_compromise=_exit_on_lost_lock)
    try:
        lease = lock.acquire(timeout=0)
    except Timeout:
        logger.info("Waiting up to %.0f s for the lock %s to expire.", LEASE_SECONDS, lock_path)
        try:
            lease = _wait_for_lease(lock, lock_path)
        except Timeout:
            raise conflict_error from None
    with lease:
        yield


def is_lease_active(lock_path: Path) -> bool:
    """Return whether `lock_path` exists and was renewed within the last `LEASE_SECONDS`."""
    try:
        return time.time() - lock_path.stat().st_mtime < LEASE_SECONDS
    except FileNotFoundError:
        return False


def _wait_for_lease(lock: SoftFileLease, lock_path: Path) -> AcquireReturnProxy[SoftFileLease]:
    """Acquire `lock` once its lease has expired, or raise `Timeout`.

    A process that is killed between creating and writing the file leaves it empty, and filelock
    never expires an empty file.
    """
    with suppress(Timeout):
        return lock.acquire(timeout=1.2 * LEASE_SECONDS)
    with suppress(FileNotFoundError):
        if not is_lease_active(lock_path) and lock_path.stat().st_size == 0:
            lock_path.unlink()
    return lock.acquire(timeout=0)


def _exit_on_lost_lock(compromise: LeaseCompromise) -> None:
    """Terminate the process if another one acquired its lease while it was suspended."""
    if compromise.reason == "owner-changed":
        message = f"Error: {compromise.lock_file}: the lease expired and another job acquired it"
        print(message, file=sys.stderr, flush=True)
        os._exit(1)
