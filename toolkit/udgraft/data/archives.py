"""Extraction of untrusted archives. The CRC is verified whenever a member is read to its end."""

import gzip
import io
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import zip_longest
from pathlib import Path, PurePosixPath
from typing import IO

from udgraft.io.files import MAX_LINE_CHARACTERS
from udgraft.io.http import InvalidDownloadError, RangeReader

MAX_RANGE_REQUEST_BYTES = 1 << 20

_ARCHIVE_ERRORS = (EOFError, gzip.BadGzipFile, tarfile.TarError, zipfile.BadZipFile, zlib.error)


def extract_tgz(archive: Path, directory: Path, url: str) -> None:
    """Extract the regular files of `archive` into `directory`, without their modes or owners.

    Raise `InvalidDownloadError`, naming `url`, for a link, a device or a path outside `directory`.
    """
    with (
        _translate_archive_errors(url, archive),
        gzip.open(archive) as stream,
        tarfile.open(fileobj=stream, mode="r|") as tar,
    ):
        for member in tar:
            name, error_prefix = PurePosixPath(member.name), f"unsafe archive: {member.name!r}"
            if name.is_absolute() or ".." in name.parts:
                raise InvalidDownloadError(f"{error_prefix} is outside the archive's root", url)
            if member.isdir():
                continue
            if not member.isfile() or (contents := tar.extractfile(member)) is None:
                raise InvalidDownloadError(f"{error_prefix} is a link or a device", url)
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            with (directory / name).open("wb") as file:
                shutil.copyfileobj(contents, file)
        while stream.read1():
            pass  # tarfile stops reading before the gzip CRC.


def read_gzip_lines(archive: Path, url: str, *, is_prefix: bool) -> Iterator[str]:
    """Yield the complete lines of a gzip file, which may be truncated only if `is_prefix`."""
    with (
        _translate_archive_errors(url, archive),
        suppress(*[EOFError] * is_prefix),
        gzip.open(archive) as stream,
    ):
        yield from _decode_lines(stream)


def read_moses_pairs(archive: Path, codes: tuple[str, str], url: str) -> Iterator[tuple[str, str]]:
    """Yield the line pairs of the members `<corpus>.<pair>.<code>` of a zip, for two `codes`."""
    with _translate_archive_errors(url, archive):
        yield from _read_member_pairs((archive, archive), codes, url)


def stream_moses_pairs(
    url: str, codes: tuple[str, str], max_bytes: int
) -> Iterator[tuple[str, str]]:
    """Yield the first line pairs of a remote zip, until about `max_bytes` have been downloaded."""
    readers = [RangeReader(url) for _ in codes]  # Each member needs its own read-ahead buffer.
    buffer_size = min(MAX_RANGE_REQUEST_BYTES, max(max_bytes // 16, 4096))
    files = [io.BufferedReader(reader, buffer_size) for reader in readers]
    with _translate_archive_errors(url):
        for pair in _read_member_pairs(files, codes, url):
            yield pair
            if sum(reader.downloaded_bytes for reader in readers) + 2 * buffer_size > max_bytes:
                return


def _read_member_pairs(
    files: Iterable[Path | IO[bytes]], codes: tuple[str, str], url: str
) -> Iterator[tuple[str, str]]:
    """Yield line pairs from the member that ends in `codes[i]` of the zip file `files[i]`."""
    with ExitStack() as stack:
        sides = []
        for file, code in zip(files, codes, strict=True):
            archive = stack.enter_context(zipfile.ZipFile(file))
            names = [name for name in archive.namelist() if name.endswith(f".{code}")]
            if len(names) != 1:
                raise InvalidDownloadError(f"contains {len(names)} *.{code} files, expected 1", url)
            sides.append(_decode_lines(stack.enter_context(archive.open(names[0]))))
        for line, translation in zip_longest(*sides):
            if line is None or translation is None:
                raise InvalidDownloadError(f"the {' and '.join(codes)} files differ in length", url)
            yield line, translation


def _decode_lines(stream: Iterable[bytes]) -> Iterator[str]:
    """Yield each LF-terminated line of `stream`, with other line separators replaced by spaces."""
    for line in stream:
        text = " ".join(line.decode("utf-8-sig", errors="replace").splitlines()).strip()
        yield text if len(text) < MAX_LINE_CHARACTERS else ""


@contextmanager
def _translate_archive_errors(url: str, archive: Path | None = None) -> Iterator[None]:
    """Re-raise format errors as `InvalidDownloadError`, and delete `archive` to force a retry."""
    try:
        yield
    except (*_ARCHIVE_ERRORS, InvalidDownloadError) as error:
        if archive:
            archive.unlink()
        if isinstance(error, InvalidDownloadError):
            raise
        raise InvalidDownloadError(f"corrupt archive: {error}", url) from error
