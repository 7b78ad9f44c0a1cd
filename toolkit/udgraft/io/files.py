"""Validated line-by-line reading, atomic writing, and checksums."""

import errno
import gzip
import hashlib
import io
import json
import lzma
import os
import re
import shutil
import sys
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from itertools import chain, count
from pathlib import Path
from typing import IO, Any, TextIO

from udgraft.errors import InputError
from udgraft.io.formats import OFFICE_FORMAT_BY_SUFFIX, describe_unread_format
from udgraft.io.logging import log_warning

STANDARD_STREAM = Path("-")
MAX_LINE_CHARACTERS = 1_000_000
# NFC's canonical reordering takes quadratic time in the number of marks on one character.
MAX_COMBINING_MARKS = 1_000
TEMPORARY_PREFIX = ".draft-"
OUTPUT_RECORD_SUFFIX = ".udgraft"

# `write_atomically` calls each hook with (temporary_path, path) just before the rename.
pre_replace_hooks: list[Callable[[Path, Path], None]] = []

_OPENERS_BY_SUFFIX: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open}
_BLOCK_CHARACTERS = 2**13
_DESCRIPTOR_PATH = re.compile(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+")


def strip_compression_suffix(path: Path) -> str:
    """Return the name of `path` without a final `.gz` or `.xz`."""
    return path.stem if path.suffix.lower() in _OPENERS_BY_SUFFIX else path.name


def path_exists(path: Path) -> bool:
    """Return whether `path` exists. Unlike `Path.exists`, raise `OSError` on an I/O failure."""
    with suppress(FileNotFoundError, NotADirectoryError):
        path.stat()
        return True
    return False


def is_special_file(path: Path) -> bool:
    """Return whether `path` is `-`, a file descriptor, a device, a pipe or a directory."""
    if path == STANDARD_STREAM or _DESCRIPTOR_PATH.fullmatch(str(path)):
        return True
    return path_exists(path) and not path.is_file()


def is_output_record(path: Path) -> bool:
    """Return whether `path` is a hidden checksum file written by `guard_output`."""
    return path.name.startswith(".") and path.name.endswith(OUTPUT_RECORD_SUFFIX)


def open_binary(path: Path, mode: str) -> IO[bytes]:
    return _OPENERS_BY_SUFFIX.get(path.suffix.lower(), open)(path, mode)


def read_lines(path: Path, first_byte: int = 0, first_line: int = 1) -> Iterator[str]:
    """Yield the lines of a UTF-8 file (plain, .gz, .xz, or `-`) with their endings and any BOM.

    Reading starts at offset `first_byte`, which error messages report as line `first_line`.
    """
    return chain.from_iterable(_read_line_blocks(path, first_byte, first_line))


def _read_line_blocks(path: Path, first_byte: int, line_number: int) -> Iterator[Iterable[str]]:
    if format_name := OFFICE_FORMAT_BY_SUFFIX.get(path.suffix.lower()):
        raise InputError(describe_unread_format(format_name), path)
    try:
        source = sys.stdin.buffer if path == STANDARD_STREAM else open_binary(path, "rb")
        if first_byte:
            source.seek(first_byte)
        # A strict decoder fails for a whole buffer, so it cannot report the line number.
        with io.TextIOWrapper(source, "utf-8", errors="surrogateescape", newline="") as text:
            while block := text.read(_BLOCK_CHARACTERS):
                block += text.readline(MAX_LINE_CHARACTERS + 1)
                lines = io.StringIO(block, newline="").readlines()
                if max(map(len, lines)) > MAX_COMBINING_MARKS or _find_undecoded_byte(block):
                    yield map(partial(_validate_line, path), lines, count(line_number))
                else:
                    yield lines
                line_number += len(lines)
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"cannot be decompressed: {error}", path, line_number) from error
    except OSError as error:
        raise InputError(error.strerror or str(error), path) from error


def _validate_line(path: Path, line: str, line_number: int) -> str:
    """Return `line`, or raise `InputError` if it exceeds a limit or was not UTF-8."""
    if len(line) > MAX_LINE_CHARACTERS:
        message = f"the line is longer than {MAX_LINE_CHARACTERS:,} characters"
        raise InputError(message, path, line_number)
    if byte := _find_undecoded_byte(line):
        message = f"byte 0x{byte:02X} is not valid UTF-8 here; save the file as UTF-8"
        raise InputError(message, path, line_number)
    if len(line) > MAX_COMBINING_MARKS:
        check_combining_marks(line, path, line_number)
    return line


def _find_undecoded_byte(text: str) -> int | None:
    """Return the first byte that `surrogateescape` has preserved in `text`, if any."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return ord(text[error.start]) - 0xDC00
    return None


def normalize_lines(lines: Iterable[str], path: Path | None) -> Iterator[str]:
    """Yield `lines` in NFC, without a BOM, and with an LF ending on all but possibly the last.

    Raise `InputError`, naming `path`, for a NUL character or too many combining marks.
    """
    previous = None
    for line_number, line in enumerate(lines, 1):
        if previous is not None:
            yield previous if previous.endswith("\n") else f"{previous}\n"
        if "\0" in line:
            message = "a NUL character, which suggests UTF-16; save the file as UTF-8"
            raise InputError(message, path, line_number)
        check_combining_marks(line, path, line_number)  # API input bypasses `read_lines`.
        if "\ufffd" in line:
            message = "U+FFFD is kept, but the UD validator rejects it as an encoding error"
            log_warning(message, path, line_number)
        line = line.removeprefix("\ufeff") if line_number == 1 else line
        previous = unicodedata.normalize("NFC", line).replace("\r\n", "\n").replace("\r", "\n")
    if previous is not None:
        yield previous


def check_combining_marks(line: str, path: Path | None, line_number: int) -> None:
    """Raise `InputError` if `line` has more than `MAX_COMBINING_MARKS` consecutive marks."""
    # Every mark is a multi-byte character, so the byte count rules out most lines.
    extra_byte_count = len(line.encode(errors="replace")) - len(line)
    if extra_byte_count > MAX_COMBINING_MARKS and _compile_mark_pattern().search(line):
        message = f"a letter has over {MAX_COMBINING_MARKS:,} combining marks"
        raise InputError(message, path, line_number)


@cache
def _compile_mark_pattern() -> Any:
    import regex

    return regex.compile(rf"(?<!\p{{M}})\p{{M}}{{{MAX_COMBINING_MARKS + 1}}}")


def read_text(path: Path) -> str:
    """Return the contents of `path` as one string, without a BOM."""
    return "".join(read_lines(path)).removeprefix("\ufeff")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"corrupt JSON: {error.msg}", path, error.lineno) from error
    except (RecursionError, ValueError) as error:
        raise InputError("corrupt JSON: nesting or integer size limit exceeded", path) from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` on success."""
    path = path.resolve()  # Replace the target of a symbolic link, not the link.
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{os.getpid()}-{path.name}")
    try:
        yield temporary_path
        for entry in temporary_path.rglob("*") if temporary_path.is_dir() else [temporary_path]:
            _flush_to_disk(entry)
        for hook in tuple(pre_replace_hooks):
            hook(temporary_path, path)
        _replace_path(temporary_path, path)
    except Exception as error:
        # write() errors carry no filename; safetensors and tokenizers report errno only as text.
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if os.strerror(code) in str(error):
                raise OSError(code, os.strerror(code), str(path)) from error
        if isinstance(error, OSError) and str(error.filename) == str(temporary_path):
            error.filename = str(path)
        raise
    finally:
        remove_path(temporary_path)


def _replace_path(temporary_path: Path, path: Path) -> None:
    if not temporary_path.is_dir():
        with suppress(OSError):  # `path` may not exist, or the file system may not support modes.
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
        return
    # rename() cannot replace a non-empty directory, so keep a backup until the rename succeeds.
    backup_path = temporary_path.with_name(f"{temporary_path.name}-old")
    try:
        if path_exists(path):
            path.rename(backup_path)
        temporary_path.rename(path)
    finally:
        if path_exists(backup_path) and not path_exists(path):
            backup_path.rename(path)
        remove_path(backup_path)


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _NonClosingWrapper(io.TextIOWrapper):
    def close(self) -> None:
        """Leave the underlying buffer open; `detach` would raise on a broken pipe."""


@contextmanager
def write_text(path: Path) -> Iterator[TextIO]:
    """Yield a UTF-8, LF stream that atomically replaces `path`, compressed by its suffix.

    `-` is standard output. Devices, pipes and file descriptors are written directly.
    """
    if path == STANDARD_STREAM:
        stream = _NonClosingWrapper(sys.stdout.buffer, "utf-8", newline="\n")
        try:
            yield stream
        finally:
            stream.flush()
        return
    if path.is_dir():
        raise InputError("is a directory; specify an output file", path)
    is_direct = is_special_file(path)
    mode = "ab" if is_direct else "wb"  # `-o /dev/stdout >> file` must not truncate the file.
    with (
        nullcontext(path) if is_direct else write_atomically(path) as destination,
        io.TextIOWrapper(open_binary(destination, mode), "utf-8", newline="\n") as text,
    ):
        yield text


def write_json(path: Path, value: object) -> None:
    with write_text(path) as text:
        text.write(json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def link_or_copy_file(source: Path | str, target: Path | str) -> None:
    """Hard-link a weight file if possible, and copy any other file, which a user might edit."""
    if Path(source).suffix == ".safetensors":
        with suppress(OSError):
            Path(target).hardlink_to(Path(source).resolve())
            return
    shutil.copy2(source, target)


def remove_path(path: Path) -> None:
    """Delete the file or directory tree at `path`, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    elif os.path.lexists(path):  # On a read-only mount, unlink() fails even for a missing path.
        path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path, name: str = "") -> None:
    """Delete the unfinished atomic writes of `name`, or all, from `directory`.

    The caller must hold the lock that covers them.
    """
    for temporary_path in directory.glob(f"{TEMPORARY_PREFIX}*{name}"):
        remove_path(temporary_path)


def check_output_is_not_input(output: Path, inputs: Iterable[Path]) -> None:
    """Raise `InputError` if `output` is one of `inputs`, or a directory that contains one."""
    for path in (Path("/dev/stdin") if path == STANDARD_STREAM else path for path in inputs):
        if output.is_file() and path.is_file() and output.samefile(path):
            raise InputError("is also an input; write to another file", output)
        if output.is_dir() and path.resolve().is_relative_to(output.resolve()):
            raise InputError(f"contains the input {path}; write to another directory", output)


def check_writable(output: Path, hint: str = "") -> None:
    """Raise `InputError`, with `hint` appended, if `output` cannot be created or replaced."""
    if output == STANDARD_STREAM:
        return
    required_paths = [output] if output.exists() else []
    if not is_special_file(output):  # The temporary file is created in the parent directory.
        parent = next(parent for parent in output.resolve().parents if parent.exists())
        if not parent.is_dir():
            raise InputError(f"cannot be written: {parent} is not a directory{hint}", output)
        required_paths.append(parent)
    if not all(os.access(path, os.W_OK) for path in required_paths):
        raise InputError(f"cannot be written: no write permission{hint}", output)


def list_files(directory: Path) -> list[Path]:
    """Return the regular files under `directory`, recursively and sorted, except output records."""
    paths = directory.rglob("*")
    return sorted(path for path in paths if path.is_file() and not is_output_record(path))


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of a file, or of the relative paths and contents of a directory."""
    if path.is_dir():
        files = list_files(path)
        return compute_fingerprint({str(f.relative_to(path)): compute_checksum(f) for f in files})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_fingerprint(value: object) -> str:
    """Return the SHA-256 of `value` serialised as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
