"""Protection of user-written and user-modified files against replacement by a command's output.

The SHA-256 of each output is stored in a hidden record: `.NAME.udgraft` beside a file, `.udgraft`
inside a directory. A record contains no absolute path, needs no extended attribute or home
directory, and belongs to one output, so concurrent jobs need no lock.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from udgraft.errors import InputError
from udgraft.io.files import (
    OUTPUT_RECORD_SUFFIX,
    STANDARD_STREAM,
    check_output_is_not_input,
    check_writable,
    compute_checksum,
    is_output_record,
    is_special_file,
    list_files,
    path_exists,
    pre_replace_hooks,
    write_atomically,
)
from udgraft.io.logging import log_warning


@contextmanager
def guard_output(
    path: Path | None, *, overwrite: bool = False, inputs: Iterable[Path] = ()
) -> Iterator[None]:
    """Protect the output file or directory `path` while the block computes and writes it.

    Raise `InputError` on entry if `path` is one of `inputs` or is not writable, or if `overwrite`
    is false and `path` has contents that udgraft did not write. The block must write through
    `write_atomically`, which repeats the last check before the rename and updates the record.
    None, standard output, devices and pipes are not protected. With several ranks, only the rank
    that writes enters the context.
    """
    if path is None or path == STANDARD_STREAM:
        yield
        return
    check_output_is_not_input(path, inputs)
    check_writable(path)
    if is_special_file(path) and not path.is_dir():
        yield
        return
    record_path = _get_record_path(path.resolve(), path.is_dir())
    if not overwrite and (user_file := _find_user_file(path, _read_record(record_path))):
        reason = "was not written by udgraft"
        if record_path.exists():
            reason = "was modified after udgraft wrote the output"
        raise InputError(f"{reason}; pass --overwrite to replace it, or change the path", user_file)
    hook = partial(_check_and_record_write, path.resolve(), overwrite)
    pre_replace_hooks.append(hook)
    try:
        yield
    finally:
        pre_replace_hooks.remove(hook)


def _check_and_record_write(
    output: Path, overwrite: bool, temporary_path: Path, destination: Path
) -> None:
    """Add the checksums of `temporary_path` to the record of `output`, if `destination` is in it.

    If `destination` was modified during the command, rename `temporary_path` to a new name and
    raise `InputError`, so that neither version is lost.
    """
    if not destination.is_relative_to(output) or is_output_record(destination):
        return
    record_path = _get_record_path(output, destination != output or temporary_path.is_dir())
    checksums = _read_record(record_path)
    if not overwrite and (user_file := _find_user_file(destination, checksums)):
        saved_path = destination.with_name(f"new-{os.getpid()}-{destination.name}")
        temporary_path.rename(saved_path)
        message = f"was modified while the command ran; the new output is in {saved_path}"
        raise InputError(message, user_file)
    if destination == output and temporary_path.is_dir():
        record_path, checksums = _get_record_path(temporary_path, True), set()
    elif destination == output:
        # The record precedes the rename, so it must also match the old file after a crash.
        checksums &= {*map(compute_checksum, _list_non_empty_files(destination))}
    checksums |= {*map(compute_checksum, _list_non_empty_files(temporary_path))}
    try:
        with write_atomically(record_path) as temporary_record:
            temporary_record.write_text("".join(f"{value}\n" for value in sorted(checksums)))
    except OSError as error:
        message = f"cannot store its checksum ({error.strerror}); replacing it needs --overwrite"
        log_warning(message, output)


def _get_record_path(output: Path, is_directory: bool) -> Path:
    if is_directory:
        return output / OUTPUT_RECORD_SUFFIX
    return output.with_name(f".{output.name}{OUTPUT_RECORD_SUFFIX}")


def _read_record(record_path: Path) -> set[str]:
    """Return the checksums in `record_path`, or an empty set if it is missing or unreadable."""
    try:
        return set(record_path.read_text("ascii", errors="replace").split())
    except OSError:
        return set()


def _find_user_file(path: Path, checksums: set[str]) -> Path | None:
    """Return the first non-empty file at or under `path` whose checksum is not in `checksums`."""
    files = _list_non_empty_files(path)
    return next((file for file in files if compute_checksum(file) not in checksums), None)


def _list_non_empty_files(path: Path) -> list[Path]:
    files = list_files(path) if path.is_dir() else [path] if path_exists(path) else []
    return [file for file in files if file.stat().st_size]
