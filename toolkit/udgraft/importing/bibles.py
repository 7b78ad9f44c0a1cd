"""Bibles in USFM, read by usfmtc, or in eBible's layout of one verse a line; paired by verse."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from udgraft.errors import InputError
from udgraft.importing.contents import Contents
from udgraft.importing.sources import translate_parse_errors
from udgraft.io.formats import USFM
from udgraft.io.logging import format_count
from udgraft.text.parallel import VERSE_RANGE_MARKER

EBIBLE_LINE_COUNT = 41_899
CANONICAL_BOOK_COUNT = 66

Chapter = tuple[str, int]  # a book's code and a chapter number

_VERSE_NUMBER = re.compile(r"\D?(\d{1,3})[a-z]?(?:\W{1,3}(\d{1,3}))?")
_VERSE_MARKER = re.compile(r"\\v(?![a-z])")
_OTHER_SPACE = re.compile(r"[^\S\n ]")  # usfmtc ends a marker only at an ASCII space.
_HEADING_CATEGORIES = ("header", "introduction", "otherpara", "sectionpara", "title")
_OMITTED_TAGS = ("book", "note", "figure", "sidebar")
_OMITTED_STYLES = ("d", "qd", "rem", "rq", "fm", "va", "vp", "ca", "cp")


class Passage(NamedTuple):
    """A verse, or a range of verses that is translated as a whole."""

    first: int
    last: int
    text: str
    path: Path


Bible = dict[Chapter, list[Passage]]


def read_usfm(text: str, path: Path) -> Bible:
    """Return the verses of the books in `text`, without headings, notes and markup."""
    bible: Bible = defaultdict(list)
    with translate_parse_errors(path, USFM):
        from usfmtc import USX

        for book in filter(str.strip, re.split(r"(?m)^(?=\\id\s)", text)):
            root = USX.fromUsfm(io.StringIO(_OTHER_SPACE.sub(" ", book))).xml
            if (code := root.find("book")) is None:
                raise InputError("is not a USFM book: it must start with \\id and a code", path)
            chapter, parts = 0, list[str]()
            verses: list[tuple[int, str, list[str]]] = []
            for tag, value in _iterate_events(root, False):
                if tag == "text":
                    parts.append(value)
                elif tag == "verse":
                    verses.append((chapter, value, parts := []))
                else:
                    chapter, parts = int(value), []
            if (marker_count := len(_VERSE_MARKER.findall(book))) > len(verses):
                message = f"only {len(verses):,} of its {marker_count:,} \\v markers can be read"
                raise InputError(f"{message}; each needs a space and a verse number", path)
            for chapter, number, parts in verses:
                if not (match := _VERSE_NUMBER.match(number)):
                    raise InputError(f"chapter {chapter} has the verse number {number!r}", path)
                passage = Passage(int(match[1]), int(match[2] or match[1]), "".join(parts), path)
                bible[code.get("code").upper(), chapter].append(passage)
    return bible


def read_ebible(lines: Sequence[str], path: Path) -> Bible:
    """Return the canonical books of an eBible file, whose lines follow the original numbering."""
    if len(lines) != EBIBLE_LINE_COUNT:
        message = f"has no verse references: it is not USFM, and has {len(lines):,} lines"
        raise InputError(f"{message} instead of eBible's {EBIBLE_LINE_COUNT:,}", path)
    bible: Bible = defaultdict(list)
    with translate_parse_errors(path, "eBible file"):
        counts = _load_verse_counts("org")
    references = ((key, n) for key, count in counts.items() for n in range(1, count + 1))
    for (chapter, number), line in zip(references, lines, strict=False):
        if line.strip() == VERSE_RANGE_MARKER and bible[chapter]:
            bible[chapter][-1] = bible[chapter][-1]._replace(last=number)
        elif line.strip() not in ("", VERSE_RANGE_MARKER):
            bible[chapter].append(Passage(number, number, line, path))
    return bible


def merge_books(books: Sequence[Bible]) -> Bible:
    """Return the union of `books`. Raise `InputError` if two of them differ in one verse."""
    bible: Bible = defaultdict(list)
    for book in books:
        for (code, chapter), passages in book.items():
            known = {passage.first: passage for passage in bible[code, chapter]}
            for passage in passages:
                if (other := known.get(passage.first)) is None:
                    bible[code, chapter].append(passage)
                elif other.text.split() != passage.text.split():
                    message = f"has {code} {chapter}:{passage.first}, and so has {other.path}"
                    hint = "pass a Bible in another language with --translation"
                    raise InputError(f"{message}; {hint}, or import it separately", passage.path)
    return bible


def add_verses(contents: Contents, bible: Bible, translations: dict[str, Bible]) -> None:
    """Add the passages of `bible`, each joined with those that a translation's range spans."""
    renumbered_count = 0
    for chapter, passages in bible.items():
        sides = {key: other.get(chapter, []) for key, other in translations.items()}
        matching = {k: x for k, x in sides.items() if not _is_renumbered(chapter, passages, x)}
        renumbered_count += len(matching) < len(sides)
        for group in _group_overlapping({"": passages} | matching):
            numbers = {key: _get_verse_numbers(side) for key, side in group.items()}
            texts = {key: " ".join(x.text for x in side) for key, side in group.items()}
            if text := texts.pop("", None):
                complete = {key: line for key, line in texts.items() if numbers[key] == numbers[""]}
                contents.add_text(text, complete)
    if filled := [(key, passages) for key, passages in bible.items() if passages]:
        ((book, number), first), ((last_book, last_number), last) = filled[0], filled[-1]
        contents.notes.append(
            f"{book} {number}:{first[0].first} to {last_book} {last_number}:{last[-1].last}"
        )
    if renumbered_count:
        count = format_count(renumbered_count, "chapter")
        contents.notes.append(
            f"{count} left unpaired, since the Bibles number the verses differently"
        )
    if not translations:
        contents.notes.append("to pair it with another Bible, add --translation PATH")


def _iterate_events(element: Any, is_omitted: bool) -> Iterator[tuple[str, str]]:
    """Yield ("chapter" or "verse", number) and ("text", text) from a USX tree, in order."""
    from usfmtc.usfmparser import Grammar

    style = element.get("style", "")
    if element.tag in ("chapter", "verse") and element.get("number"):
        yield element.tag, element.get("number")
    is_heading = Grammar.marker_categories.get(style) in _HEADING_CATEGORIES
    is_omitted |= is_heading or element.tag in _OMITTED_TAGS or style in _OMITTED_STYLES
    if element.tag in ("para", "cell", "optbreak"):
        yield "text", " "
    if element.text and not is_omitted:
        yield "text", element.text
    for child in element:
        yield from _iterate_events(child, is_omitted)
        # A verse ends a heading that no paragraph follows, and a note that is not closed.
        is_omitted &= child.tag != "verse"
        if child.tail and not is_omitted:
            yield "text", child.tail


def _group_overlapping(sides: dict[str, list[Passage]]) -> Iterator[dict[str, list[Passage]]]:
    """Yield the passages of `sides` in the smallest groups that divide no range of verses."""
    group: dict[str, list[Passage]] = defaultdict(list)
    last = 0
    keyed = [(key, passage) for key, passages in sides.items() for passage in passages]
    for key, passage in sorted(keyed, key=lambda item: item[1].first):
        if passage.first > last:
            yield group
            group = defaultdict(list)
        group[key].append(passage)
        last = max(last, passage.last)
    yield group


def _get_verse_numbers(passages: Sequence[Passage]) -> set[int]:
    return {n for x in passages if x.text.strip() for n in range(x.first, x.last + 1)}


def _is_renumbered(chapter: Chapter, passages: list[Passage], others: list[Passage]) -> bool:
    """Return whether one side has the chapter's English verse count, and one the original."""
    counts = {max((passage.last for passage in side), default=0) for side in (passages, others)}
    if len(counts) == 1 or 0 in counts:
        return False
    return counts == {_load_verse_counts(name).get(chapter) for name in ("eng", "org")}


@cache
def _load_verse_counts(versification: str) -> dict[Chapter, int]:
    """Return the number of verses in each chapter of the canonical books, in order."""
    from usfmtc.reference import allbooks
    from usfmtc.versification import cached_versification

    offsets = cached_versification(versification).vnums
    return {
        (book, chapter): end - start
        for book in allbooks[:CANONICAL_BOOK_COUNT]
        for chapter, (start, end) in enumerate(pairwise(offsets[book]), 1)
    }
