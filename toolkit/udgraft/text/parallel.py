"""File names and line-by-line reading of parallel text."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from udgraft.errors import InputError
from udgraft.io.files import strip_compression_suffix
from udgraft.treebank.languages import Language, resolve_language

# In eBible's files, the line of a verse whose text is on the preceding line.
VERSE_RANGE_MARKER = "<range>"

_END_OF_FILE: Any = object()


def zip_parallel_lines[T](
    paths: Sequence[Path], sides: Sequence[Iterable[T]]
) -> Iterator[list[T | None]]:
    """Yield the items of `sides` row by row, with None for a blank item.

    Raise `InputError` at the end unless the sides are equally long without their trailing blank
    items, which could otherwise hide a missing line.
    """
    lengths = [0] * len(sides)
    for row_number, row in enumerate(zip_longest(*sides, fillvalue=_END_OF_FILE), 1):
        for index, item in enumerate(row):
            if item and item is not _END_OF_FILE:
                lengths[index] = row_number
        if not any(item is _END_OF_FILE for item in row):
            yield [item or None for item in row]
    if max(lengths) != min(lengths):
        raise InputError(
            f"has {max(lengths):,} lines or sentences, but {paths[lengths.index(min(lengths))]} "
            f"has {min(lengths):,}, excluding trailing blank lines; add the missing translations, "
            "or delete the lines that have none",
            paths[lengths.index(max(lengths))],
        )


def merge_verse_ranges(rows: Iterable[Sequence[str | None]]) -> Iterator[list[str]]:
    """Yield `rows`, with each that has a `VERSE_RANGE_MARKER` appended to the one it continues.

    A blank row takes its place, so that line numbers are preserved.
    """
    group: list[Sequence[str | None]] = []
    for row in chain(rows, [()]):
        if VERSE_RANGE_MARKER not in row:
            if len(group) == 1 and VERSE_RANGE_MARKER not in group[0]:
                yield [line or "" for line in group[0]]
            elif group:
                sides = [*zip(*group, strict=True)]
                texts = ((x for x in side if x != VERSE_RANGE_MARKER) for side in sides)
                # A side that lacks one of the verses does not translate the range.
                yield [
                    " ".join(map(str, t)) if all(s) else ""
                    for s, t in zip(sides, texts, strict=True)
                ]
                yield from ([""] * len(sides) for _ in group[1:])
            group = []
        group.append(row)


def blank_range_marker(line: str) -> str:
    """Return `line`, or only its line ending if it is a `VERSE_RANGE_MARKER`."""
    return line.replace(VERSE_RANGE_MARKER, "") if line.strip() == VERSE_RANGE_MARKER else line


def validate_line_endings(lines: Iterable[str], path: Path) -> Iterator[str]:
    """Yield `lines`, and raise `InputError` if they mix bare CR with LF line endings.

    Editors treat a bare CR as a line ending and corpus tools do not, so line numbers would differ.
    """
    first_cr_line_number = 0
    has_line_feeds = False
    for line_number, line in enumerate(lines, 1):
        first_cr_line_number = first_cr_line_number or line_number * line.endswith("\r")
        has_line_feeds = has_line_feeds or line.endswith("\n")
        if first_cr_line_number and has_line_feeds:
            message = "a bare carriage return makes line numbers ambiguous; replace it with a space"
            raise InputError(message, path, first_cr_line_number)
        yield line


def group_parallel_files(directory: Path) -> dict[str, dict[Path, Language]]:
    """Return the language of each file in `directory`, by corpus name."""
    sides_by_name: dict[str, dict[Path, Language]] = {}
    for path in sorted(directory.glob("*")):
        if side := parse_parallel_filename(path):
            sides_by_name.setdefault("_".join(side[0].split()), {})[path] = side[1]
    return sides_by_name


def find_language_files(directory: Path, language: Language, suffix: str = ".txt") -> list[Path]:
    """Return the files of `language` in `directory` that are named `<corpus>.<lang><suffix>`."""
    sides = {path: parse_parallel_filename(path, suffix) for path in sorted(directory.glob("*"))}
    return [path for path, side in sides.items() if side and language.has_alias(side[1].label)]


def parse_parallel_filename(path: Path, suffix: str = ".txt") -> tuple[str, Language] | None:
    """Return the corpus name and language of a `path` named `<corpus>.<lang>.txt`, else None."""
    filename = strip_compression_suffix(path).lower()
    corpus, _, label = filename.removesuffix(suffix).rpartition(".")
    if not (corpus and filename.endswith(suffix)) or corpus.startswith("."):
        return None
    try:
        return corpus, resolve_language(label)
    except InputError:
        return None
