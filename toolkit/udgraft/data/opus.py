"""Selecting and downloading a language's OPUS corpora into `raw/` and `parallel/`."""

import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import Literal
from urllib.parse import urlencode, urljoin

from pydantic import BaseModel

from udgraft.data.archives import read_gzip_lines, read_moses_pairs, stream_moses_pairs
from udgraft.data.directory import UP_TO_DATE, DataDirectory
from udgraft.data.request import FetchRequest
from udgraft.errors import InputError
from udgraft.io.files import strip_compression_suffix, write_text
from udgraft.io.http import (
    MEGABYTE,
    HttpStatusError,
    InvalidDownloadError,
    RemoteFile,
    SizeLimitError,
    download_file,
    get_json,
)
from udgraft.io.logging import format_count, log_warning, logger
from udgraft.io.manifest import DownloadSource, ManifestEntry, describe_download, format_corpus_name
from udgraft.treebank.languages import Language, resolve_language

# Human-written or human-translated text, in order of preference. Web crawls, mined pairs and
# software localisations are excluded: they contain fragments and text in other languages.
DEFAULT_CORPORA = (
    "Tatoeba",
    "OfisPublik",
    "GlobalVoices",
    "News-Commentary",
    "SETIMES",
    "WMT-News",
    "tico-19",
    "TED2020",
    "pmindia",
    "ALT",
    "Books",
    "Europarl",
    "wikimedia",
    "Wikipedia",
    "bible-uedin",
    "QED",
    "OpenSubtitles",
)
# Regional codes under which OPUS lists a language's only text in some corpora.
REGIONAL_CODES = {"pt": ("pt_br",), "zh": ("zh_cn", "zh_tw")}
MAX_LISTED_CORPORA = 8
MIN_RECOMMENDED_LINES = 3_000
# A corpus is truncated to the remaining `--max-mb` only if at least this fraction remains.
MIN_PREFIX_FRACTION = 0.05


class NoCorpusError(InputError):
    """OPUS lists no usable corpus for a language."""


class Listing(BaseModel):
    """One downloadable file in a response of the OPUS API."""

    corpus: str
    source: str
    target: str | None
    url: str | None
    size: int | Literal[""] | None  # In KiB.

    @property
    def byte_count(self) -> int:
        return (self.size or 0) * 1024

    @property
    def display_name(self) -> str:
        return f"{self.corpus} {self.source}" + (f"-{self.target}" if self.target else "")


class _ListingsResponse(BaseModel):
    corpora: list[Listing]


def fetch_raw_text(request: FetchRequest, directory: DataDirectory, language: Language) -> str:
    """Concatenate the corpora of `language` into `raw/<code>.txt`, and return a status summary."""
    component = f"raw/{language.code}"
    # Check every alias: two raw files for one language would be ambiguous.
    for path in sorted((directory.path / "raw").glob("[!.]*")):
        label, _, suffix = strip_compression_suffix(path).lower().rpartition(".")
        if suffix == "txt" and language.has_alias(label) and directory.is_user_owned(path):
            return f"kept user-provided {path.name}"
    entry = ManifestEntry(settings={"corpora": request.corpora, "megabytes": request.max_megabytes})
    if directory.is_up_to_date(component, entry.settings):
        return UP_TO_DATE

    queries = ({"source": code, "preprocessing": "mono"} for code in _list_opus_codes(language))
    # The `.tok.gz` variant of each file is not tokenised by UD's rules.
    listings = _query_listings(request.opus_url, queries, ".txt.gz")
    description = f"raw text for {language.name} ({language.code})"
    listings = _select_corpora(listings, request.corpora, description)
    download_directory = directory.create_download_directory(component)
    with directory.create_staging_directory(component) as staging_directory:
        corpus_path, combined_path = staging_directory / "next.txt", staging_directory / "all.txt"

        def fetch_corpus(listing: Listing, remote: RemoteFile) -> DownloadSource:
            archive = download_file(remote, download_directory, allow_prefix=True)
            source = describe_download(remote.url, archive)
            source.is_prefix = archive.suffix == ".part"
            lines = read_gzip_lines(archive, remote.url, is_prefix=source.is_prefix)
            source.lines = _write_columns(zip(lines), [corpus_path], remote.url)
            with corpus_path.open("rb") as corpus, combined_path.open("ab") as combined:
                shutil.copyfileobj(corpus, combined)
            return source

        summary = _fetch_corpora(listings, fetch_corpus, entry, request.max_megabytes, description)
        directory.install_component(component, entry, {f"{component}.txt": combined_path})
    return summary


def fetch_parallel_text(request: FetchRequest, directory: DataDirectory, language: Language) -> str:
    """Write a file pair to `parallel/` for each corpus and pivot, and return a status summary."""
    component = f"parallel/{language.code}"
    pivots = {
        pivot.code: pivot
        for pivot in map(resolve_language, request.pivots)
        if not language.has_alias(pivot.code)
    }
    if not pivots:
        raise NoCorpusError(
            f"no parallel text for {language.name}: add another language to --pivots"
        )
    settings = {"corpora": request.corpora, "megabytes": request.max_megabytes, "pivots": [*pivots]}
    entry = ManifestEntry(settings=settings)
    if directory.is_up_to_date(component, entry.settings):
        return UP_TO_DATE
    directory.check_replaceable(component, [])

    opus_codes = _list_opus_codes(language)
    pivot_by_opus_code = {code: p.code for p in pivots.values() for code in _list_opus_codes(p)}
    queries = (
        {"source": min(pair), "target": max(pair), "preprocessing": "moses"}
        for pair in product(opus_codes, pivot_by_opus_code)
    )
    description = f"parallel text for {language.name} ({language.code}) with {' or '.join(pivots)}"
    listings = _query_listings(request.opus_url, queries, "")
    listings = _select_corpora(listings, request.corpora, description)
    download_directory = directory.create_download_directory(component)
    with directory.create_staging_directory(component) as staging_directory:

        def fetch_corpus(listing: Listing, remote: RemoteFile) -> DownloadSource:
            codes = listing.source, listing.target or ""
            codes = codes if codes[0] in opus_codes else codes[::-1]
            if codes[0] not in opus_codes or codes[1] not in pivot_by_opus_code:
                message = f"the pair {'-'.join(codes)} was not requested"
                raise InvalidDownloadError(message, remote.url)
            # Each language pair of a corpus has different lines, so the name includes the pair.
            stem = format_corpus_name("-".join((listing.corpus, *codes)))
            names = [f"{stem}.{code}.txt" for code in (language.code, pivot_by_opus_code[codes[1]])]
            directory.check_replaceable("", (f"parallel/{name}" for name in names))
            try:
                archive = download_file(remote, download_directory)
                source = describe_download(remote.url, archive)
                pairs = read_moses_pairs(archive, codes, remote.url)
            except SizeLimitError:
                source = DownloadSource(url=remote.url, is_prefix=True)
                pairs = stream_moses_pairs(remote.url, codes, int(remote.max_bytes))
            paths = [staging_directory / name for name in names]
            source.lines = _write_columns(pairs, paths, remote.url)
            return source

        summary = _fetch_corpora(listings, fetch_corpus, entry, request.max_megabytes, description)
        staged_paths = {f"parallel/{p.name}": p for p in sorted(staging_directory.iterdir())}
        directory.install_component(component, entry, staged_paths)
    return summary


def _list_opus_codes(language: Language) -> list[str]:
    return [*language.equivalent_codes, *REGIONAL_CODES.get(language.code, ())]


def _query_listings(api_url: str, queries: Iterable[dict[str, str]], suffix: str) -> list[Listing]:
    """Return the distinct listings of `queries` whose URL is not empty and ends in `suffix`."""
    listings_by_url = {}
    for query in queries:
        url = f"{api_url}?{urlencode(query | {'version': 'latest'})}"
        for listing in get_json(url, _ListingsResponse).corpora:
            if listing.url and listing.url.endswith(suffix):
                listing.url = urljoin(api_url, listing.url)
                listings_by_url[listing.url] = listing
    return list(listings_by_url.values())


def _select_corpora(listings: list[Listing], corpora: list[str], description: str) -> list[Listing]:
    """Return the `listings` of `corpora`, or of `DEFAULT_CORPORA` if it is empty, in that order."""
    if not listings:
        raise NoCorpusError(f"OPUS has no {description}")
    selected_listings = [
        listing
        for name in dict.fromkeys(name.lower() for name in corpora or DEFAULT_CORPORA)
        for listing in listings
        if listing.corpus.lower() == name
    ]
    if not selected_listings:
        hint = f"select with --corpora from {_format_listings(listings)}"
        raise NoCorpusError(f"the selected OPUS corpora have no {description}; {hint}")
    for name in corpora:
        if not any(listing.corpus.lower() == name.lower() for listing in selected_listings):
            log_warning(f"OPUS has no corpus {name} with {description}")
    return selected_listings


def _fetch_corpora(
    listings: list[Listing],
    fetch_corpus: Callable[[Listing, RemoteFile], DownloadSource],
    entry: ManifestEntry,
    max_megabytes: float,
    description: str,
) -> str:
    """Fetch `listings` in order up to `max_megabytes`, add them to `entry`, and return a summary.

    The first corpus that exceeds the limit is truncated. An invalid one is skipped with a warning.
    """
    max_bytes = remaining_bytes = int(min(sys.maxsize, max_megabytes * MEGABYTE))
    sources, failed_urls, skipped_listings = [], [], []
    for listing in listings:
        is_near_limit = remaining_bytes < MIN_PREFIX_FRACTION * max_bytes
        if remaining_bytes <= 0 or (is_near_limit and listing.byte_count > remaining_bytes):
            skipped_listings.append(listing)
            continue
        remote = RemoteFile(listing.url or "", listing.display_name, max_bytes=remaining_bytes)
        try:
            source = fetch_corpus(listing, remote)
        except (InvalidDownloadError, HttpStatusError) as error:
            if error.is_transient:
                raise
            log_warning(f"skipping {listing.display_name}: {error}")
            failed_urls.append(remote.url)
            continue
        source.corpus = listing.corpus
        sources.append(source)
        remaining_bytes = 0 if source.is_prefix else remaining_bytes - source.bytes
    if not sources:
        message = f"no corpus of {description} is usable with --max-mb {max_megabytes:g}"
        raise InvalidDownloadError(f"{message}: {_format_listings(listings)}")
    entry.sources, entry.left_out = sources, failed_urls
    if skipped_listings:
        names = _format_listings(skipped_listings)
        logger.info("Skipping %s beyond --max-mb %g: %s", description, max_megabytes, names)
    line_count = sum(source.lines for source in sources)
    if line_count < MIN_RECOMMENDED_LINES:
        hint = "add your own, or select more with --corpora or --max-mb"
        log_warning(f"only {format_count(line_count, 'line')} of {description}; {hint}")
    labels = (f"{source.corpus}{' (truncated)' * source.is_prefix}" for source in sources)
    return f"{format_count(line_count, 'line')} from {', '.join(dict.fromkeys(labels))}"


def _write_columns(rows: Iterable[Sequence[str]], paths: list[Path], url: str) -> int:
    """Write column i of `rows` to `paths[i]`, except rows with an empty cell; return the count."""
    row_count = 0
    with ExitStack() as stack:
        files = [stack.enter_context(write_text(path)) for path in paths]
        for row in filter(all, rows):
            row_count += 1
            for file, line in zip(files, row, strict=True):
                file.write(f"{line}\n")
        if not row_count:
            raise InvalidDownloadError("contains no non-empty line", url)
    return row_count


def _format_listings(listings: list[Listing]) -> str:
    """Return the names and sizes of the `MAX_LISTED_CORPORA` largest `listings`."""
    largest = sorted(listings, key=lambda listing: -listing.byte_count)[:MAX_LISTED_CORPORA]
    names = ", ".join(f"{item.corpus} ({item.byte_count / MEGABYTE:,.1f} MB)" for item in largest)
    omitted_count = len(listings) - len(largest)
    return f"{names} and {omitted_count} more" if omitted_count else names
