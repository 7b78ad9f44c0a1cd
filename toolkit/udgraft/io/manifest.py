"""`fetched.json`: the sources of the downloaded files in a data directory, best corpus first."""

import re
from bisect import bisect_left
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from udgraft.errors import InputError
from udgraft.io.files import compute_checksum, path_exists
from udgraft.io.versioning import read_versioned_json

MANIFEST_FORMAT = 1
MANIFEST_NAME = "fetched.json"


class DownloadSource(BaseModel):
    url: str = ""
    bytes: int = 0
    sha256: str = ""
    corpus: str = ""  # This field and the next two apply only to text.
    lines: int = 0
    is_prefix: bool = False  # True if `--max-mb` allowed only the start of the corpus.


class ManifestEntry(BaseModel):
    """One component of a data directory, such as `ud` or `raw/br`."""

    settings: dict[str, Any]
    sources: list[DownloadSource] = []  # In order of preference.
    left_out: list[str] = []  # URLs that failed; the next fetch retries them.
    sha256: dict[str, str] = {}  # Keyed by the path relative to the data directory.


class Manifest(BaseModel):
    format: int
    parts: dict[str, ManifestEntry]


def read_manifest(data_directory: Path) -> dict[str, ManifestEntry]:
    """Return the manifest entries of `data_directory` by component; empty without a manifest."""
    path = data_directory / MANIFEST_NAME
    if not path_exists(path):
        return {}
    manifest = read_versioned_json(path, Manifest, "data manifest", MANIFEST_FORMAT)
    for name in (Path(name) for entry in manifest.parts.values() for name in entry.sha256):
        if name.is_absolute() or ".." in name.parts:
            raise InputError(f"lists {name}, which is outside the data directory", path)
    return manifest.parts


class SourceRanks(NamedTuple):
    """The preference rank of each range of lines in a text file; a lower rank is sampled first."""

    boundaries: tuple[int, ...] = ()  # The last line number of each range except the final one.
    ranks: tuple[int, ...] = (0,)

    def get_rank(self, line_number: int) -> int:
        return self.ranks[bisect_left(self.boundaries, line_number)]


def read_source_ranks(path: Path) -> SourceRanks:
    """Return the ranks of the corpora in `path`, a file in `raw/` or `parallel/`.

    Fetched corpora are ranked from 1, in the manifest's order. Rank 0 goes to a file that `fetch`
    did not write, and to a modified raw file, whose recorded line counts no longer apply.
    """
    directory = path.absolute().parent
    if directory.name not in ("raw", "parallel"):
        return SourceRanks()
    name = f"{directory.name}/{path.name}"
    for entry in read_manifest(directory.parent).values():
        if name not in entry.sha256 or not entry.sources:
            continue
        corpora = list(dict.fromkeys(source.corpus for source in entry.sources))
        if directory.name == "parallel":
            prefixes = [f"{format_corpus_name(corpus)}-" for corpus in corpora]
            if matches := [prefix for prefix in prefixes if path.name.startswith(prefix)]:
                return SourceRanks((), (prefixes.index(max(matches, key=len)) + 1,))
        elif compute_checksum(path) == entry.sha256[name]:
            boundaries = accumulate(source.lines for source in entry.sources[:-1])
            ranks = (corpora.index(source.corpus) + 1 for source in entry.sources)
            return SourceRanks(tuple(boundaries), tuple(ranks))
    return SourceRanks()


def format_corpus_name(name: str) -> str:
    """Return `name` as it appears in file names: lower case, with hyphens for punctuation."""
    return re.sub(r"\W+", "-", name.lower())


def describe_download(url: str, path: Path) -> DownloadSource:
    """Return the manifest record of the file `path`, downloaded from `url`."""
    checksum = compute_checksum(path)
    return DownloadSource(url=url, bytes=path.stat().st_size, sha256=checksum)
