"""Reading of an imported file's bytes, within size limits and with one-line errors."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from udgraft.errors import InputError
from udgraft.io.files import open_binary

MAX_UNPACKED_MEGABYTES = 512
INSTALL_COMMAND = 'pip install ".[import]"'

_MEDIA_MEMBER = re.compile(r"(.*/)?(media|embeddings|Pictures)/.*")
_LINE_BREAK = re.compile(r"\r\n?")


def read_bytes(path: Path) -> bytes:
    """Return the contents of `path`, decompressed if its suffix is `.gz` or `.xz`."""
    with translate_parse_errors(path, "compressed file"), open_binary(path, "rb") as file:
        contents = file.read((MAX_UNPACKED_MEGABYTES << 20) + 1)
    _check_size(len(contents), MAX_UNPACKED_MEGABYTES, path)
    return contents


def decode_text(contents: bytes, encoding: str, path: Path) -> str:
    """Return `contents` as text, without a BOM and with LF line endings."""
    hint = "pass --encoding, as in utf-16 for Excel's Unicode text, or cp1252"
    try:
        text = _LINE_BREAK.sub("\n", contents.decode(encoding)).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        message = f"byte 0x{contents[error.start]:02X} is not valid {encoding}; {hint}"
        raise InputError(message, path, contents.count(b"\n", 0, error.start) + 1) from error
    if (index := text.find("\0")) >= 0:
        message = f"a NUL character, so it is not text in {encoding}; {hint}"
        raise InputError(message, path, text.count("\n", 0, index) + 1)
    return text


def check_archive(path: Path, max_megabytes: int = MAX_UNPACKED_MEGABYTES) -> None:
    """Raise `InputError` if `path` is a zip archive that unpacks past `max_megabytes`.

    Images are not counted, since no reader unpacks them.
    """
    if not zipfile.is_zipfile(path):
        return
    with translate_parse_errors(path, "archive"), zipfile.ZipFile(path) as archive:
        members = [
            member
            for member in archive.infolist()
            if member.filename.endswith(".xml") or not _MEDIA_MEMBER.fullmatch(member.filename)
        ]
        _check_size(sum(member.file_size for member in members), max_megabytes, path)
        for member in members:  # A member that exceeds its declared size fails its CRC here.
            with archive.open(member) as file:
                while file.read(1 << 20):
                    pass


@contextmanager
def translate_parse_errors(path: Path, format_name: str) -> Iterator[None]:
    """Re-raise a library's errors, whose types are undocumented, as `InputError`."""
    try:
        yield
    except InputError, MemoryError, FileNotFoundError, PermissionError:
        raise
    except ModuleNotFoundError as error:
        hint = f"run {INSTALL_COMMAND} in the udgraft directory"
        raise InputError(f"reading it needs {error.name}; {hint}", path) from error
    except Exception as error:
        details = " ".join(str(error.__context__ or error).split())
        raise InputError(f"is not a valid {format_name}: {details}", path) from error


def _check_size(byte_count: int, max_megabytes: int, path: Path) -> None:
    if byte_count > max_megabytes << 20:
        raise InputError(f"unpacks to over {max_megabytes} MB; split it into several files", path)
