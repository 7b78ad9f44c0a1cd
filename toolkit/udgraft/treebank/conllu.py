"""Streaming CoNLL-U reader and writer. A valid file round-trips byte for byte."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from udgraft.errors import InputError
from udgraft.io.files import read_lines, strip_compression_suffix, write_text
from udgraft.io.logging import format_line_numbers, log_warning
from udgraft.treebank.sentence import BLANK, Row, Sentence

COLUMNS = ("ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC")
MAX_SENTENCE_LINES = 100_000

_RANGE_ID = re.compile(r"([1-9][0-9]{0,8})-([1-9][0-9]{0,8})")
_EMPTY_NODE_ID = re.compile(r"(0|[1-9][0-9]{0,8})\.[1-9][0-9]{0,8}")
_INTEGER = re.compile(r"0|[1-9][0-9]{0,8}")
_NEGATIVE_HEAD = re.compile(r"^((?!#)(?:[^\t]*\t){6})-1\t")
# A dictionary lookup is several times faster than matching and converting the digits.
_ID_BY_TEXT: dict[str, int | None] = {BLANK: None} | {str(i): i for i in range(1000)}
_TEXT_BY_ID = {word_id: text for text, word_id in _ID_BY_TEXT.items()}
_DIGITS = frozenset("0123456789")
_COMMON_COMMENTS = ("# sent_id", "# text")

_COLUMN_HEADER = re.compile(r'"?#\s*global\.columns\s*=|(?="?ID"?\t)', re.IGNORECASE)
_COLUMN_ALIASES = {"UPOSTAG": "UPOS", "CPOSTAG": "UPOS", "XPOSTAG": "XPOS", "POSTAG": "XPOS"}
_FIRST_LINE = re.compile(
    r'"?(#\s*(global\.columns|sent_id)\s*=|ID"?\t"?FORM"?\t|[0-9][-.0-9]*"?(\t[^\t]+){9}\t*$)',
    re.IGNORECASE,
)
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")+)"')
_SPREADSHEET_PADDING = "\t" * 4


class Dialect:
    """Converts CoNLL-U Plus, header rows and spreadsheet exports in one file to CoNLL-U.

    `report` is called with a message and a line number when such a dialect is detected.
    """

    def __init__(self, path: Path | None, report: Callable[[str, int], object]):
        self._path, self._report = path, report
        self._columns: tuple[str, ...] = COLUMNS
        self._is_spreadsheet = False

    def read_header(self, line: str, line_number: int) -> bool:
        """Read the columns from `line` if it declares them, and return whether to skip it."""
        if not (match := _COLUMN_HEADER.match(line)):
            return False
        names = line[match.end() :].replace('"', "").upper().split()
        self._columns = columns = tuple(_COLUMN_ALIASES.get(name, name) for name in names)
        if columns == COLUMNS and line.startswith("#"):
            return False
        if len(set(columns)) < len(columns) or not {"ID", "FORM"} <= set(columns):
            message = f"the column header {' '.join(names)!r} needs ID, FORM and distinct names"
            raise InputError(message, self._path, line_number)
        if ignored := [name for name in columns if name not in COLUMNS]:
            self._report(
                f"columns that CoNLL-U lacks are ignored: {' '.join(ignored)}", line_number
            )
        return True

    def convert_block(self, block: list[str], terminator: str, first_line: int) -> list[str]:
        """Return a sentence's lines as CoNLL-U. `terminator` is the blank line after `block`."""
        if not self._is_spreadsheet and _is_spreadsheet_block(block, terminator):
            self._is_spreadsheet = True
            self._report("spreadsheet quoting and tab padding are removed", first_line)
        if self._is_spreadsheet:
            block = ["\t".join(map(unquote_cell, line.rstrip("\t").split("\t"))) for line in block]
        if self._columns == COLUMNS:
            return block
        return [self._reorder_columns(*numbered) for numbered in enumerate(block, first_line)]

    def _reorder_columns(self, line_number: int, line: str) -> str:
        if line.startswith("#"):
            return line
        cells = line.split("\t")
        if len(cells) != len(self._columns):
            message = f"{len(cells)} tab-separated columns, but the header has {len(self._columns)}"
            raise InputError(message, self._path, line_number)
        cell_by_column = dict(zip(self._columns, cells, strict=True))
        return "\t".join(cell_by_column.get(column, BLANK) for column in COLUMNS)


def _is_spreadsheet_block(block: list[str], terminator: str) -> bool:
    """Return whether a sentence has tab padding or quoting that only a spreadsheet writes.

    A quoted FORM is no evidence, since UD treebanks contain forms such as `"Prince"`.
    """
    if terminator.startswith(_SPREADSHEET_PADDING) or block[0].endswith(_SPREADSHEET_PADDING):
        return True
    for line in block:
        if line[0] != "#":
            return line[0] == '"' or (line is block[0] and '\t""""\t' in "".join(block))
    return False


def unquote_cell(cell: str) -> str:
    """Return `cell` without CSV quoting."""
    match = _QUOTED_CELL.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell


def has_conllu_suffix(path: Path) -> bool:
    """Return whether `path` has the suffix of CoNLL-U, CoNLL-U Plus or CoNLL-X."""
    name = strip_compression_suffix(path).lower()
    return name.endswith((".conllu", ".conllup", ".conllx", ".conll"))


def is_conllu_line(line: str) -> bool:
    """Return whether `line` is a column header, a `sent_id` comment or a ten-column row."""
    return bool(_FIRST_LINE.match(line.removeprefix("\ufeff").rstrip("\r\n")))


def read_conllu(path: Path, *, lenient: bool = False) -> Iterator[Sentence]:
    """Yield the sentences in `path`. Log recoverable format errors and raise for the others.

    With `lenient`, HEAD -1, which some parsers write for an unattached word, is read as `_`.
    """
    return parse_conllu(read_lines(path), path, lenient=lenient)


def parse_conllu(
    lines: Iterable[str], path: Path | None = None, first_line: int = 1, *, lenient: bool = False
) -> Iterator[Sentence]:
    """Yield the sentences in `lines`, as `read_conllu` does for a file."""
    dialect = Dialect(path, lambda message, line_number: log_warning(message, path, line_number))

    def parse_block(terminator: str, end_line: int) -> Sentence:
        start_line = end_line - len(block)
        converted = dialect.convert_block(block, terminator, start_line)
        if lenient:
            converted = [*map(_remove_negative_head, converted)]
        return parse_sentence(converted, path, start_line)

    block: list[str] = []
    extra_blank_lines: list[int] = []
    has_carriage_returns = False
    line_number = 0
    for line_number, raw_line in enumerate(lines, first_line):
        line = raw_line.rstrip("\r\n")
        if not line or line[0] not in _DIGITS:  # Word lines, the majority, skip these checks.
            if not has_carriage_returns and "\r" in raw_line:
                log_warning("CRLF line endings are read as LF", path, line_number)
                has_carriage_returns = True
            # Concatenated files have byte-order marks and headers between sentences too.
            if not block and line.startswith("\ufeff"):
                log_warning("the byte-order mark is dropped", path, line_number)
                line = line[1:]
            if not line or line.isspace():
                if block:
                    yield parse_block(line, line_number)
                    block = []
                else:
                    extra_blank_lines.append(line_number)
                continue
            if not line.startswith(_COMMON_COMMENTS) and dialect.read_header(line, line_number):
                continue
        block.append(line)
        if len(block) > MAX_SENTENCE_LINES:
            message = f"no blank line ends this sentence within {MAX_SENTENCE_LINES:,} lines"
            raise InputError(message, path, line_number - MAX_SENTENCE_LINES)
    if extra_blank_lines:
        log_warning(
            f"extra blank lines are skipped: {format_line_numbers(extra_blank_lines)}", path
        )
    if block:
        sentence = parse_block("", line_number + 1)
        message = "no blank line ends the last sentence: the file may be truncated"
        log_warning(message, path, line_number)
        yield sentence


def _remove_negative_head(line: str) -> str:
    return _NEGATIVE_HEAD.sub(r"\1_\t", line) if "\t-1\t" in line else line


def parse_sentence(lines: list[str], path: Path | None, first_line: int) -> Sentence:
    """Return the sentence in `lines`, which are not blank and have no line endings."""
    sentence = Sentence([], [], path, first_line)
    word_count = last_range_end = 0
    for line_number, line in enumerate(lines, first_line):
        if line[0] == "#":
            if sentence.rows:
                message = "a comment among the words; is a blank line missing above it?"
                raise InputError(message, path, line_number)
            sentence.comments.append(line)
            continue
        try:
            row = parse_row(line)
            if row.id == _TEXT_BY_ID.get(word_count + 1) or row.id == str(word_count + 1):
                word_count += 1
            elif _RANGE_ID.fullmatch(row.id) and (span := row.span) is not None:
                if span.start != word_count + 1 or span.start <= last_range_end or not span:
                    raise ValueError(f"the ID range {row.id} is invalid after word {word_count}")
                last_range_end = span[-1]
            elif not (node := _EMPTY_NODE_ID.fullmatch(row.id)) or int(node[1]) != word_count:
                raise ValueError(f"ID is {row.id!r}, expected {word_count + 1}")
        except ValueError as error:
            raise InputError(str(error), path, line_number) from None
        sentence.rows.append(row)
    if not word_count:
        raise InputError("a sentence without words", path, first_line)
    if last_range_end > word_count:
        row = next(row for row in reversed(sentence.rows) if row.span)
        raise sentence.create_error(f"the ID range {row.id} exceeds the last word", row)
    return sentence


def parse_row(line: str) -> Row:
    """Return the ten columns of `line`, or raise `ValueError`."""
    cells = line.split("\t")
    try:
        row_id, form, lemma, upos, xpos, feats, head_text, deprel, deps, misc = cells
    except ValueError:
        message = f"{len(cells)} tab-separated columns, not {len(COLUMNS)}"
        raise ValueError(message if cells[1:] else f"{message}; expected CoNLL-U") from None
    if not all(cells):
        raise ValueError(f"{COLUMNS[cells.index('')]} is empty; write _ for no value")
    try:
        head = _ID_BY_TEXT[head_text]
    except KeyError:
        if not _INTEGER.fullmatch(head_text):
            raise ValueError(f"HEAD is {head_text!r}, not a word ID") from None
        head = int(head_text)
    return Row(row_id, form, lemma, upos, xpos, feats, head, deprel, deps, misc)


def format_sentence(sentence: Sentence) -> str:
    """Return the CoNLL-U text of `sentence`, including the final blank line."""
    rows = [
        "\t".join((
            row.id, row.form, row.lemma, row.upos, row.xpos, row.feats,
            _TEXT_BY_ID.get(row.head) or str(row.head), row.deprel, row.deps, row.misc,
        ))
        for row in sentence.rows
    ]  # fmt: skip
    return "\n".join([*sentence.comments, *rows, "\n"])


def write_conllu(path: Path, sentences: Iterable[Sentence]) -> int:
    """Write `sentences` to `path` atomically, and return their count."""
    sentence_count = 0
    with write_text(path) as stream:
        for sentence in sentences:
            stream.write(format_sentence(sentence))
            sentence_count += 1
    return sentence_count
