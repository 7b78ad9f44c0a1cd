"""Delimited text, and the interpretation of any table's header and columns."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from udgraft.data.metalanguages import FUNCTION_WORDS, identify_metalanguage
from udgraft.data.word_lists import compute_headword_fraction, get_allowed_tags
from udgraft.errors import InputError
from udgraft.importing import fields
from udgraft.importing.contents import Contents, ImportOptions
from udgraft.importing.fields import GLOSS, IGNORED, PART_OF_SPEECH, TEXT, TRANSLATION, WORD, Field
from udgraft.io.files import MAX_LINE_CHARACTERS
from udgraft.text.boundaries import has_sentence_terminator
from udgraft.treebank.sentence import has_letters

DELIMITERS = "\t;,|"
SAMPLE_ROWS, SAMPLE_CHARACTERS, MAX_TITLE_ROWS = 2000, 100_000, 20
MAX_COLUMNS, MAX_HEADING_CHARACTERS = 256, 40
MIN_HEADWORD_FRACTION = 0.3
MIN_SENTENCE_WORDS = 3

_EXCEL_DELIMITER_LINE = re.compile(r"sep=(.)\n")
_SIDE_HEADING = re.compile(r"(source|src|target|tgt|original)([ _](text|sentence))?", re.I)
_IDENTIFIER = re.compile(r"(?=\D*\d)[!-~]+")


class Table(NamedTuple):
    name: str  # such as "sheet 'Words'", or empty if a file has one table
    rows: list[list[str]]


class _Layout(NamedTuple):
    """The meaning of a table's columns, by index."""

    first_row: int
    columns: dict[int, Field]  # those with values
    text: int
    translations: list[int]
    part_of_speech: int | None
    is_named: bool  # whether the header or `--field` identifies the text


def split_delimited_text(text: str, path: Path, delimiters: str = DELIMITERS) -> list[list[str]]:
    """Return the rows of `text`, split by the most regular of `delimiters` and unquoted."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    if declaration := _EXCEL_DELIMITER_LINE.match(text):
        text, delimiters = text[declaration.end() - 1 :], declaration[1]
    delimiter = max(delimiters, key=lambda x: _score_delimiter(text[:SAMPLE_CHARACTERS], x))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    if delimiter == "\t":
        # Spreadsheets quote cells, but in other tab-separated files a quotation mark is text.
        lines = [line.split("\t") for line in text.split("\n")]
        with suppress(csv.Error):
            rows = [*reader] if '"' in text else lines
            has_multiline_cells = any("\n" in cell for row in rows for cell in row)
            is_more_regular = _count_irregular_rows(rows) < _count_irregular_rows(lines)
            if is_more_regular or not has_multiline_cells:
                return rows
        return lines
    rows, line_numbers = list[list[str]](), [1]
    try:
        for row in reader:
            rows.append(row)
            line_numbers.append(reader.line_num + 1)
    except csv.Error as error:
        message = f"invalid quoting ({error}); double each quotation mark inside a quoted cell"
        raise InputError(message, path, line_numbers[-1]) from error
    width = _get_modal_width(rows)
    if width == 1:  # A single column needs no quotes around its commas.
        return [[delimiter.join(row)] for row in csv.reader(io.StringIO(text), delimiter=delimiter)]
    for row, line_number in zip(rows, line_numbers, strict=False):
        if any(row[width:]):
            message = f"{len(row)} cells, but other rows have {width}"
            raise InputError(
                f"{message}; quote cells that contain {delimiter!r}", path, line_number
            )
    return rows


def add_tables(contents: Contents, tables: Sequence[Table], options: ImportOptions) -> None:
    """Add the rows of `tables` to `contents`. Of several tables, only the bilingual ones are used.

    Raise `InputError` if the meaning of the columns is unclear in all of them.
    """
    tables = [table for table in tables if any(map(any, table.rows))]
    layouts: dict[int, _Layout] = {}
    errors: dict[int, InputError] = {}
    for index, table in enumerate(tables):
        try:
            layouts[index] = _find_layout(table, options, contents.path)
        except InputError as error:
            errors[index] = error
    clear = {i: layout for i, layout in layouts.items() if layout.is_named or layout.translations}
    if errors and not clear:
        raise errors[min(errors)]
    for index, table in enumerate(tables):
        if layout := (clear or layouts).get(index):
            _add_rows(contents, table, layout)
        else:
            reason = errors[index].cause if index in errors else "it has no translations"
            contents.notes.append(f"{table.name} is not used: {reason}")


def _score_delimiter(sample: str, delimiter: str) -> tuple[int, int]:
    """Return the number of regular rows, and minus the number of uses as punctuation."""
    rows = [*csv.reader(io.StringIO(sample), delimiter=delimiter)]
    width = _get_modal_width(rows)
    regular_count = sum(len(row) == width > 1 for row in rows)
    return regular_count, -sum(cell.startswith(" ") for row in rows for cell in row[1:])


def _get_modal_width(rows: Iterable[Sequence[str]]) -> int:
    """Return the most frequent length of the non-empty `rows`; in a tie, the first above 1."""
    counts = Counter(len(row) for row in rows if any(row))
    return max(counts, key=lambda width: (counts[width], width > 1), default=0)


def _count_irregular_rows(rows: Sequence[Sequence[str]]) -> int:
    width = _get_modal_width(rows)
    return sum(len(row) != width for row in rows if any(row))


def _get_cell(row: Sequence[str], index: int | None) -> str:
    return row[index].strip() if index is not None and index < len(row) else ""


def _find_header(rows: Sequence[list[str]], options: ImportOptions) -> tuple[int, list[str]]:
    """Return the index of the first row after any titles and header, and the header's cells."""
    filled_rows = [[*filter(None, map(str.strip, row))] for row in rows[:SAMPLE_ROWS]]
    min_width = 2 if 5 * sum(len(row) > 1 for row in filled_rows) > len(filled_rows) else 1
    indices = [i for i, row in enumerate(filled_rows) if len(row) >= min_width][:MAX_TITLE_ROWS]
    scores = {
        index: sum(_score_heading(cell, options) for cell in filled_rows[index][:MAX_COLUMNS])
        for index in indices
    }
    # In a word list, a data row can have a word that is also a heading.
    for index, score in scores.items():
        if score >= (2 if index == indices[0] else 3):
            return index + 1, rows[index]
    if indices and scores[indices[0]]:
        return indices[0] + 1, rows[indices[0]]
    return min(indices, default=0), []


def _score_heading(cell: str, options: ImportOptions) -> int:
    """Return 2 if `cell` names the imported language, 1 if it is another heading, and else 0."""
    if cell.casefold() in options.roles:
        return 2
    if _SIDE_HEADING.fullmatch(cell):
        return 1
    if len(cell) > MAX_HEADING_CHARACTERS or has_sentence_terminator(cell):
        return 0
    _, role, language = fields.interpret_field(cell, options)
    if language == options.language:
        return 2 if role or language.has_alias(cell) or "(" in cell else 0
    is_language = bool(language and (role or language.has_alias(cell)))
    is_role = bool(role) and (" " not in cell or role == TRANSLATION)
    is_common_code = bool(language and language.code in FUNCTION_WORDS)
    return (is_language or is_role) and (len(cell) > 3 or is_common_code)


def _find_layout(table: Table, options: ImportOptions, path: Path) -> _Layout:
    first_row, header = _find_header(table.rows, options)
    sample = [*islice(filter(any, islice(table.rows, first_row, None)), SAMPLE_ROWS)]
    width = min(max(map(len, [header, *sample])), MAX_COLUMNS)
    values = [[cell for row in sample if (cell := _get_cell(row, i))] for i in range(width)]
    numbers = [str(index + 1) for index in range(width)]
    names = [_get_cell(header, index) or numbers[index] for index in range(width)]
    fields.check_requested_fields([*names, *numbers], options, path)
    columns: dict[int, Field] = {}
    for index, (name, number) in enumerate(zip(names, numbers, strict=True)):
        display_name = f"column {name if name == number else repr(name)}"
        column = fields.interpret_field(name, options, display_name)
        requested_role = options.roles.get(number) or options.roles.get(name.casefold())
        # The headings `id` and `no` are language codes too.
        is_named = column.language == options.language or (column.language and len(name) > 3)
        if requested_role or is_named or _is_prose(values[index]):
            role = requested_role or column.role or _detect_role(values[index])
            columns[index] = column._replace(role=role)

    def select(*roles: str | None) -> list[int]:
        return [index for index, column in columns.items() if column.role in roles]

    generic = [index for index in select(TEXT, WORD) if not columns[index].language]
    if len(generic) == len(columns) == 2 and not options.roles:  # `Source text`, `Target text`
        columns = {index: column._replace(role=None) for index, column in columns.items()}
    candidates = select(TEXT, WORD, TRANSLATION, GLOSS, None)
    if TEXT in options.roles.values():
        texts = select(TEXT)
    else:
        texts = [i for i in candidates if columns[i].language == options.language]
        texts = texts or [i for i in select(TEXT, WORD) if not columns[i].language]
    translations = select(TRANSLATION)
    if TRANSLATION not in options.roles.values():
        translations += [i for i in select(TEXT, WORD, None) if columns[i].language]
        translations += select(GLOSS) if not translations or select(WORD) else []
    translations = [i for i in translations if columns[i].language != options.language]
    translations = [i for i in translations if i not in texts[:1]]
    has_named_text = bool(texts)
    if not (texts and (translations or header)):
        unnamed = [index for index in select(None) if index not in texts + translations]
        unnamed = _select_text_columns(unnamed, values, 2 - bool(texts) - bool(translations))
        texts, translations = _assign_columns(texts, translations, unnamed, values, options)
    elif not translations:
        unnamed = _select_text_columns([i for i in select(None) if i not in texts], values, 1)
        translations = [i for i in unnamed if identify_metalanguage(values[i])][:1]
        translations = translations or (unnamed if options.translation_language else [])[:1]
    if not texts:
        cause = f"cannot tell which column is in {options.language.name}"
        raise fields.make_field_error(cause, names, path)
    tags = next(iter(select(PART_OF_SPEECH)), None)
    columns = {index: column for index, column in columns.items() if column.role != IGNORED}
    return _Layout(first_row, columns, texts[0], translations, tags, has_named_text)


def _is_prose(cells: Sequence[str]) -> bool:
    """Return whether most `cells` are words, and not numbers, dates or identifiers."""
    word_count = sum(has_letters(cell) and not _IDENTIFIER.fullmatch(cell) for cell in cells)
    return 2 * word_count > len(cells)


def _detect_role(cells: Sequence[str]) -> str | None:
    tag_count = sum(cell.count(" ") < 2 and bool(get_allowed_tags(cell)) for cell in cells)
    return PART_OF_SPEECH if 2 * tag_count > len(cells) else None


def _select_text_columns(indices: list[int], values: list[list[str]], count: int) -> list[int]:
    """Return `indices`, if there are over `count` of them without sparse or repetitive columns."""
    if len(indices) > count:
        distinct_counts = {index: len({*values[index]}) for index in indices}
        indices = [i for i in indices if 2 * distinct_counts[i] > max(distinct_counts.values())]
    sentences = [
        index
        for index in indices
        if sum(cell.count(" ") + 1 for cell in values[index])
        >= MIN_SENTENCE_WORDS * len(values[index])
    ]
    return sentences if len(sentences) == count == 2 else indices


def _assign_columns(
    texts: list[int],
    translations: list[int],
    unnamed: list[int],
    values: list[list[str]],
    options: ImportOptions,
) -> tuple[list[int], list[int]]:
    """Return `texts` and `translations`, completed from the `unnamed` columns where it is clear."""
    if texts:
        return texts, unnamed if len(unnamed) == 1 else []
    if len(unnamed) == 1:
        return unnamed, translations
    if len(unnamed) != 2 or translations:
        return [], []
    codes = [identify_metalanguage(values[index]) for index in unnamed]
    requested = options.translation_language
    is_translation = [
        code == requested.code if requested else code not in (None, options.language.code)
        for code in codes
    ]
    if sum(is_translation) == 1:
        text, translation = unnamed[::-1] if is_translation[0] else unnamed
        return [text], [translation]
    return [], []


def _add_rows(contents: Contents, table: Table, layout: _Layout) -> None:
    rows, columns = table.rows[layout.first_row :], layout.columns
    indices = [layout.text, *layout.translations]
    pairs = ([_get_cell(row, index) for index in indices] for row in rows)
    is_word_list = compute_headword_fraction(pairs) >= MIN_HEADWORD_FRACTION
    is_word_list |= layout.part_of_speech is not None and not layout.translations
    keys: dict[str, int] = {}
    for index in layout.translations:
        keys.setdefault(columns[index].translation_key, index)
    # Concatenated exports repeat their header.
    header = table.rows[layout.first_row - 1] if layout.is_named and layout.first_row else None
    for row in rows:
        if row == header:
            continue
        text = _get_cell(row, layout.text)
        translations = {key: _get_cell(row, index) for key, index in keys.items()}
        if is_word_list:
            contents.add_word_list_row(text, translations, _get_cell(row, layout.part_of_speech))
        else:
            contents.add_text(text, translations)
    used = {layout.text: TEXT} | dict.fromkeys(keys.values(), TRANSLATION)
    if is_word_list and layout.part_of_speech is not None:
        used[layout.part_of_speech] = PART_OF_SPEECH
    roles = (f"{column.name} is {used.get(i, 'not used')}" for i, column in columns.items())
    contents.notes.append(", ".join(chain(filter(None, [table.name]), roles)))
