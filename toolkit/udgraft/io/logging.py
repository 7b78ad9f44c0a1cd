"""The package logger, progress reporting and message formatting. Only the CLI adds handlers."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from udgraft.errors import format_location

logger = logging.getLogger("udgraft")

PROGRESS_INTERVAL_SECONDS = 20
MAX_LISTED_LINES = 5

# Control characters, line separators, bidirectional overrides, and characters that XML forbids.
# Zero-width joiners are orthographic, and are not escaped.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def log_warning(message: str, path: object = None, line: int | None = None) -> None:
    logger.warning(
        "warning: %s", format_location(message, None if path is None else str(path), line)
    )


def format_line_numbers(line_numbers: Sequence[int]) -> str:
    """Return the first `MAX_LISTED_LINES` of `line_numbers`, as in `line 3, 8 and more`."""
    suffix = " and more" if len(line_numbers) > MAX_LISTED_LINES else ""
    return f"line {', '.join(map(str, line_numbers[:MAX_LISTED_LINES]))}{suffix}"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralised unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


@contextmanager
def track_progress(
    description: str, total: int | None, completed: int = 0
) -> Iterator[Callable[[int], None]]:
    """Yield a callback that adds its argument to `completed` and reports progress towards `total`.

    A terminal gets a progress bar; otherwise a line is logged every `PROGRESS_INTERVAL_SECONDS`.
    """
    if sys.stderr.isatty() and logger.isEnabledFor(logging.INFO):
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task_id = bar.add_task(escape(description), total=total, completed=completed)
            yield lambda amount: bar.advance(task_id, amount)
        return

    start_time = last_log_time = time.monotonic()
    initial_count = completed

    def advance_progress(amount: int) -> None:
        nonlocal completed, last_log_time
        completed += amount
        now, new_count = time.monotonic(), completed - initial_count
        if now - last_log_time < PROGRESS_INTERVAL_SECONDS or new_count <= 1:
            return
        last_log_time = now
        if total and new_count > total / 100:  # Below 1%, start-up time distorts the estimate.
            estimate = format_duration((now - start_time) * (total - completed) / new_count)
            logger.info("%s: %d%%, about %s left", description, 100 * completed // total, estimate)
        else:
            count = f"{completed:,} of {total:,}" if total else f"{completed:,}"
            logger.info("%s: %s", description, count)

    yield advance_progress


def escape_control_characters(text: object) -> str:
    """Return `str(text)` with each unprintable character as a Python escape sequence."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))
