"""`InputError`, and the one-line formatting of errors that are not bugs."""

from pathlib import Path

# Substrings of the RuntimeError that torch raises when a CPU or GPU allocation fails.
_OUT_OF_MEMORY_MESSAGES = ("can't allocate memory", "Cannot allocate memory", "out of memory")


class InputError(Exception):
    """An invalid input file or setting. The CLI prints it as one line, without a traceback."""

    def __init__(self, cause: str, path: Path | str | None = None, line: int | None = None):
        super().__init__(cause, path, line)
        self.cause, self.path, self.line = cause, path, line

    def __str__(self) -> str:
        return format_location(self.cause, self.path, self.line)


def format_user_error(error: BaseException) -> str | None:
    """Return a one-line message for an input, OS or memory `error`, or None for any other type."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, OSError):
        return format_location(error.strerror or str(error), error.filename)
    if isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError)
        and any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)
    ):
        return "out of memory; use fewer ranks, or in training a lower machine.pass_subwords"
    return None


def format_location(message: str, path: Path | str | None, line: int | None = None) -> str:
    """Return `message` prefixed with `path` and the `line` number, where they are not None."""
    if path is None:
        return message
    name = "<stdin>" if str(path) == "-" else path
    return f"{name}, line {line}: {message}" if line else f"{name}: {message}"
