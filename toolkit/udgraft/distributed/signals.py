"""Graceful shutdown on a scheduler's signal or Ctrl-C, and a timeout for stalled ranks."""

import faulthandler
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from threading import Event

from udgraft.io.logging import logger

# EX_TEMPFAIL: a checkpoint was saved, and the same command resumes from it.
STOPPED_EXIT_CODE = 75


class _StopEvent(Event):
    """An event that is also set while the file UDGRAFT_STOP_FILE exists.

    Jobs use the file because SLURM signals every process of a task, which kills the file system
    of a rootless Apptainer.
    """

    def is_set(self) -> bool:
        return super().is_set() or Path(os.environ.get("UDGRAFT_STOP_FILE", "")).is_file()


_stop_event = _StopEvent()


def _set_stop_event(*_: object) -> None:
    _stop_event.set()


@contextmanager
def handle_stop_signals(*, ctrl_c: bool = True) -> Iterator[Event]:
    """Yield an event that SIGUSR1 and SIGTERM set, instead of terminating the process.

    If `ctrl_c` is true, the first SIGINT sets it too. Nested blocks share the event.
    """
    stop_signals = (signal.SIGUSR1, signal.SIGTERM)
    previous_handlers = {signum: signal.signal(signum, _set_stop_event) for signum in stop_signals}
    try:
        with _defer_keyboard_interrupt() if ctrl_c else nullcontext():
            yield _stop_event
    finally:
        for signum, handler in previous_handlers.items():
            signal.signal(signum, signal.SIG_DFL if handler is None else handler)
        if _set_stop_event not in previous_handlers.values():
            _stop_event.clear()


@contextmanager
def _defer_keyboard_interrupt() -> Iterator[None]:
    """Delay the first SIGINT's `KeyboardInterrupt` until the block exits; a second is immediate."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:  # A background process.
        yield
        return

    def handle_interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _stop_event.set()
        # The signal may interrupt a write to sys.stderr, which is not reentrant.
        if logger.isEnabledFor(logging.INFO):
            with suppress(OSError):
                os.write(2, b"Saving after this step. Ctrl-C again stops at once.\n")

    signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield
    except SystemExit:
        if signal.getsignal(signal.SIGINT) is handle_interrupt:
            raise
    finally:
        last_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    if last_handler is not handle_interrupt:
        raise KeyboardInterrupt


@contextmanager
def exit_on_stall() -> Iterator[None]:
    """Print a traceback and exit, even from C code, if the block exceeds UDGRAFT_STALL_SECONDS."""
    if not (timeout_seconds := float(os.environ.get("UDGRAFT_STALL_SECONDS") or 0)):
        yield
        return
    faulthandler.dump_traceback_later(timeout_seconds, exit=True, file=sys.__stderr__ or sys.stderr)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
