"""Selection of a reader for each imported file, and pairing of the files that translate another."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from udgraft.data.word_lists import compute_headword_fraction
from udgraft.errors import InputError
from udgraft.importing import bibles, tables, xml_formats
from udgraft.importing.contents import UNKNOWN_LANGUAGE, Contents, ImportOptions
from udgraft.importing.elan import read_elan
from udgraft.importing.fields import find_language, get_language_key
from udgraft.importing.office import read_spreadsheet, read_word_document
from udgraft.importing.sources import decode_text, read_bytes
from udgraft.importing.toolbox import read_toolbox
from udgraft.io import formats
from udgraft.io.files import strip_compression_suffix
from udgraft.io.logging import format_count
from udgraft.text.layout import assign_line_layouts, reject_table
from udgraft.text.parallel import blank_range_marker, merge_verse_ranges, zip_parallel_lines
from udgraft.text.reading import detect_conllu

PLAIN_TEXT = "plain text"
MIN_DELIMITED_FRACTION = 0.8

_BOOK_SUFFIXES = (".usfm", ".sfm")
_UNSUPPORTED_SUFFIXES = (".doc", ".odt", ".rtf", ".pdf", ".pages", ".numbers", ".zip", ".fwbackup")
_UNSUPPORTED_START = re.compile(r"\s*(<\?xml|<!doctype|<html|\{\\rtf|\{\s*\"|\[\s*\{)", re.I)
_WORD_LIST_LINE = re.compile(r"(\S{1,40}(?: \S{1,40})?) +[-–—=:] +(.+)")
_PATH_READERS = {
    formats.SPREADSHEET: read_spreadsheet,
    formats.DOCX: read_word_document,
    formats.ELAN: read_elan,
}
_XML_READERS = {
    formats.TMX: xml_formats.read_tmx,
    formats.FLEX: xml_formats.read_flextext,
    formats.LIFT: xml_formats.read_lift,
}


@dataclass
class _Source:
    path: Path
    encoding: str

    @property
    def file_name(self) -> Path:
        return Path(strip_compression_suffix(self.path))

    @cached_property
    def data(self) -> bytes:
        return read_bytes(self.path)

    @cached_property
    def text(self) -> str:
        return decode_text(self.data, self.encoding, self.path)

    @cached_property
    def lines(self) -> list[str]:
        return self.text.removesuffix("\n").split("\n")

    @cached_property
    def format_name(self) -> str:
        suffix = self.file_name.suffix.lower()
        if name := formats.FORMAT_BY_SUFFIX.get(suffix):
            return name
        if suffix not in _UNSUPPORTED_SUFFIXES:
            if name := formats.detect_markup_format(self.text):
                return name
            if not _UNSUPPORTED_START.match(self.text):
                return PLAIN_TEXT
        hint = "save it as DOCX, XLSX or plain text, or see `udgraft import --help`"
        raise InputError(f"is in a format that cannot be imported; {hint}", self.path)

    def get_name_and_label(self) -> tuple[str, str]:
        """Return `mark` and `mt` for `mark.mt.txt` or `mark.mt`, and for eBible's `mlt-x.txt`."""
        name, _, label = self.file_name.stem.rpartition(".")
        if self.file_name.suffix.lower() not in (".txt", *_BOOK_SUFFIXES):
            name, label = self.file_name.stem, self.file_name.suffix[1:]
        if not name and self.format_name == PLAIN_TEXT and self.is_ebible:
            return "bible", label.partition("-")[0]
        return (name, label) if name else (label, "")

    @property
    def is_ebible(self) -> bool:
        return len(self.lines) == bibles.EBIBLE_LINE_COUNT


def read_files(
    paths: Sequence[Path], translation_paths: Sequence[Path], options: ImportOptions
) -> list[Contents]:
    """Return the contents of `paths`, where a directory stands for its USFM books.

    `translation_paths` are Bibles or line-aligned texts, and so are those of `paths` whose names
    differ from another's only in the language.
    """
    sources, requested = (
        [_Source(path, options.encoding) for path in dict.fromkeys(_expand_directories(group))]
        for group in (paths, translation_paths)
    )
    translations = _find_translations(sources, options)
    for source in requested:
        language = find_language(source.get_name_and_label()[1], options)
        language = options.translation_language or language
        translations.append(
            (language.code if language else f"{UNKNOWN_LANGUAGE}--translation", source)
        )
    translation_paths = [source.path for _, source in translations]
    sources = [source for source in sources if source.path not in translation_paths]
    books = [source for source in sources if source.format_name == formats.USFM]
    if any(source.format_name == formats.USFM for _, source in translations):
        books = books or [source for source in sources if source.format_name == PLAIN_TEXT]
    others = [source for source in sources if source not in books]
    if requested and not books and [source.format_name for source in others] != [PLAIN_TEXT]:
        raise InputError("--translation needs USFM books or one plain text file to translate")
    results = []
    for source in others:
        name = source.get_name_and_label()[0]
        sides = {
            key: side
            for key, side in translations
            if (not books if side in requested else side.get_name_and_label()[0] == name)
        }
        translations = [item for item in translations if item[1] not in sides.values()]
        results.append(_read_aligned(source, sides, options) if sides else _read(source, options))
    if books:
        results.append(_read_bible(books, translations))
    for contents in results:
        contents.resolve_languages(options)
        if not (contents.texts or contents.entries):
            raise InputError(f"has no text in {options.language.name}", contents.path)
    return results


def _expand_directories(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.is_dir():
            yield path
        elif books := [x for x in sorted(path.iterdir()) if x.suffix.lower() in _BOOK_SUFFIXES]:
            yield from books
        else:
            raise InputError("is a directory without USFM books; name the files in it", path)


def _find_translations(sources: list[_Source], options: ImportOptions) -> list[tuple[str, _Source]]:
    """Return the `sources` that are named like one in `--lang`, each with its translation key."""
    names = {
        source.path: source.get_name_and_label()
        for source in sources
        if source.format_name in (PLAIN_TEXT, formats.USFM)
    }
    translated = {name for name, label in names.values() if options.language.has_alias(label)}
    translations = []
    for source in (source for source in sources if source.path in names):
        name, label = names[source.path]
        if not label or options.language.has_alias(label):
            continue
        if name in translated:
            translations.append((get_language_key(label), source))
        elif len(label) == 2 and (language := find_language(label, options)):
            message = f"its name says that it is in {language.name}, not {options.language.name}"
            raise InputError(f"{message}; pass it with --translation, or rename it", source.path)
    return translations


def _read(source: _Source, options: ImportOptions) -> Contents:
    path, name = source.path, source.format_name
    if name in _PATH_READERS:
        return _PATH_READERS[name](path, options)
    if name in _XML_READERS:
        return _XML_READERS[name](source.data, path, options)
    if name == formats.TOOLBOX:
        return read_toolbox(source.text, path, options)
    if name == formats.TABLE:
        rows = tables.split_delimited_text(source.text, path)
    elif not (rows := _split_undeclared_table(source)):
        return _read_plain_text(source)
    contents = Contents(path, formats.TABLE)
    tables.add_tables(contents, [tables.Table("", rows)], options)
    return contents


def _split_undeclared_table(source: _Source) -> list[list[str]]:
    """Return the rows of a text file if it is delimited or has lines like `word - gloss`."""
    if detect_conllu(iter(source.lines))[0]:
        raise InputError("is CoNLL-U, which udgraft reads without an import", source.path)
    sample = [line for line in source.lines[: tables.SAMPLE_ROWS] if line.strip()]
    min_count = max(MIN_DELIMITED_FRACTION * len(sample), 1)
    if sum("\t" in line.strip() for line in sample) >= min_count:
        return tables.split_delimited_text(source.text, source.path, "\t")
    if sum(bool(_WORD_LIST_LINE.fullmatch(line)) for line in sample) >= max(min_count, 2):
        matches = ((_WORD_LIST_LINE.fullmatch(line), line) for line in source.lines)
        return [[*match.groups()] if match else [line] for match, line in matches]
    with suppress(InputError):
        reject_table(sample, source.path)
        return []
    return tables.split_delimited_text(source.text, source.path)


def _read_plain_text(source: _Source) -> Contents:
    """Return each line of `source` as a text, except that wrapped lines are joined."""
    contents = Contents(source.path, PLAIN_TEXT, name=source.get_name_and_label()[0])
    lines = map(blank_range_marker, source.lines)
    paragraph: list[str] = []
    for line, layout in assign_line_layouts(lines, "auto", source.path, "text.layout=")[1]:
        paragraph.append(line)
        is_long = len(paragraph) >= tables.SAMPLE_ROWS
        if layout != "prose" or not line.strip() or is_long:
            contents.add_text(" ".join(paragraph))
            paragraph.clear()
    contents.add_text(" ".join(paragraph))
    return contents


def _read_aligned(source: _Source, sides: dict[str, _Source], options: ImportOptions) -> Contents:
    """Return the lines of `source`, each with the same line of the other `sides`."""
    sources = [source, *sides.values()]
    for side in sources:
        if side.format_name != PLAIN_TEXT:
            raise InputError("must be plain text or USFM to be paired with another file", side.path)
    names = ", ".join(side.path.name for side in sides.values())
    contents = Contents(source.path, f"text aligned with {names}")
    contents.name = source.get_name_and_label()[0]
    columns = [[line.strip() for line in side.lines] for side in sources]
    lines: Iterable[Sequence[str | None]] = zip(*columns, strict=False)
    if not all(side.is_ebible for side in sources):  # Its untranslated books are blank lines.
        lines = zip_parallel_lines([side.path for side in sources], columns)
    rows = [*merge_verse_ranges(lines)]
    is_word_list = compute_headword_fraction(rows) >= tables.MIN_HEADWORD_FRACTION
    add_row = contents.add_word_list_row if is_word_list else contents.add_text
    for text, *translations in (row for row in rows if row[0]):
        add_row(text, dict(zip(sides, translations, strict=True)))
    return contents


def _read_bible(books: list[_Source], translations: list[tuple[str, _Source]]) -> Contents:
    def read_book(source: _Source) -> bibles.Bible:
        if source.format_name == formats.USFM:
            return bibles.read_usfm(source.text, source.path)
        return bibles.read_ebible(source.lines, source.path)

    books_by_key = defaultdict(list)
    for key, source in translations:
        books_by_key[key].append(read_book(source))
    contents = Contents(books[0].path, f"Bible in {format_count(len(books), 'file')}")
    contents.name = books[0].get_name_and_label()[0] if len(books) == 1 else "bible"
    others = {key: bibles.merge_books(group) for key, group in books_by_key.items()}
    bibles.add_verses(contents, bibles.merge_books([*map(read_book, books)]), others)
    return contents
