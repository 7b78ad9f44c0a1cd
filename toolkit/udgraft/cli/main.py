"""The `udgraft` entry point: command loading, process-wide configuration and error handling."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import click

from udgraft.errors import format_user_error
from udgraft.io.logging import logger

INTERRUPTED_EXIT_CODE = 128 + signal.SIGINT

# `--help` imports all of these modules, so they must import slow dependencies inside functions.
_MODULE_BY_COMMAND = {
    "analyse": "text",
    "augment": "augment",
    "compare": "evaluation",
    "distill": "distill",
    "doctor": "doctor",
    "em": "em",
    "errors": "evaluation",
    "eval": "evaluation",
    "experiment": "experiment",
    "export": "export",
    "fetch": "fetch",
    "import": "importing",
    "parse": "parse",
    "pipeline": "text",
    "project": "project",
    "refine": "refine",
    "report": "runs",
    "stage": "runs",
    "status": "runs",
    "test": "training",
    "train": "training",
    "treebank": "treebank",
}


class _RootGroup(click.Group):
    """A group that imports a command's module on demand, and reports errors in one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULE_BY_COMMAND)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULE_BY_COMMAND:
            return None
        module = import_module(f"udgraft.cli.{_MODULE_BY_COMMAND[cmd_name]}")
        commands = (value for value in vars(module).values() if isinstance(value, click.Command))
        return next(command for command in commands if command.name == cmd_name)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _configure_standard_streams()
        with _handle_cli_errors():  # `--help` is printed during parsing.
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _handle_cli_errors():
            return super().invoke(ctx)


@contextmanager
def _handle_cli_errors() -> Iterator[None]:
    """Convert Ctrl-C, input errors and OS errors to a one-line message and an exit status."""
    try:
        yield
    except BrokenPipeError:
        raise  # Click exits silently on EPIPE.
    except KeyboardInterrupt:
        from udgraft.distributed.launch import is_primary_process

        if is_primary_process():
            click.echo("\nInterrupted.", err=True)
        raise SystemExit(INTERRUPTED_EXIT_CODE) from None
    except Exception as error:
        _flush_or_discard_stdout()
        if message := format_user_error(error):
            raise click.ClickException(message) from error
        if isinstance(error, EOFError):  # Click would treat it as Ctrl-D and print only "Aborted".
            raise click.ClickException(f"a stored file is truncated: {error}") from error
        raise


def _flush_or_discard_stdout() -> None:
    """Flush stdout, or redirect it to the null device so that the flush at exit cannot fail."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _configure_standard_streams() -> None:
    """Replace closed standard streams, and escape characters that stdout cannot encode."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")


@click.group(cls=_RootGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="udgraft")
def main() -> None:
    """Dependency parsers for languages that have no treebank.

    \b
    udgraft augment --langs br,tl,yo --student
    """
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.setLevel(logging.INFO)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # torch and a corpus allocate many long-lived objects. With the default thresholds, cyclic
    # garbage collection during allocation and at exit takes a third of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Block the import of Triton. torch would use it for one GPU matrix product, which requires a
    # C compiler, and at exit it would report the frozen objects as leaks.
    sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
    # Open MPI connects ranks to a pseudo-terminal, to which numba would write an ANSI reset code.
    os.environ.setdefault("NUMBA_DISABLE_ERROR_MESSAGE_HIGHLIGHTING", "1")
