"""Conversion of a corpus with another tagset to CoNLL-U with UPOS tags and features."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Literal

from udgraft.errors import InputError, format_location
from udgraft.io.files import normalize_lines, read_lines
from udgraft.io.logging import logger
from udgraft.treebank.conllu import (
    MAX_SENTENCE_LINES,
    has_conllu_suffix,
    is_conllu_line,
    parse_conllu,
    unquote_cell,
)
from udgraft.treebank.labels import UPOS_TAGS, parse_features, parse_upos
from udgraft.treebank.sentence import BLANK, Row, Sentence, normalize_form

TaggedFormat = Literal["auto", "conllu", "angles", "slashes", "columns"]

_NumberedLines = Iterable[tuple[int, str]]
_ParsedLine = tuple[list[str], list[tuple[str, str]]]  # Comments, and (form, tag) pairs.

_ANGLES_START = re.compile(r"(?:([^\s<]\S*)\s+)?(?=<[^\s<>]+\s)")
_ANGLES_SEPARATOR = re.compile(r"(?<=>)\s*(?=<[^\s<>]+\s)")
_ANGLES_TOKEN = re.compile(r"<([^\s<>]+)\s+([^\s<>][^<>]*|[<>]+)>")

_ANY_WORD = ""
_TAG_SEPARATOR = "_"
_UPOS_HEADING = re.compile(r"pos|tag|universal|\bud\b|target|^to$|^new$", re.IGNORECASE)
_COMMENT_HEADING = re.compile(r"note|comment|descr|example|gloss|meaning", re.IGNORECASE)
_INVALID_WORD = re.compile(r"\w=\w|[^\s\d][,;]")


def read_tagged_text(
    path: Path, input_format: TaggedFormat = "auto"
) -> tuple[TaggedFormat, Iterator[Sentence]]:
    """Return the format of `path` and its sentences. Tagged text has its tags in XPOS."""
    lines = read_lines(path)
    if input_format == "auto":
        input_format, lines = _detect_format(path, lines)
    if input_format == "conllu":
        return input_format, parse_conllu(lines, path)
    stripped = (line.removeprefix("\ufeff").strip() for line in normalize_lines(lines, path))
    content = (numbered for numbered in enumerate(stripped, 1) if not _is_comment(numbered[1]))
    if input_format == "columns":
        return input_format, _parse_columns(content, path)
    parse_line = _parse_angles_line if input_format == "angles" else _parse_slashes_line
    return input_format, _parse_sentence_lines(content, path, parse_line)


def _detect_format(path: Path, lines: Iterator[str]) -> tuple[TaggedFormat, Iterator[str]]:
    """Return the format of the first content line, and an iterator over all `lines`."""
    consumed_lines = []
    for line in lines:
        consumed_lines.append(line)
        text = line.removeprefix("\ufeff").strip()
        if not text or (_is_comment(text) and "global.columns" not in text):
            continue
        input_format: TaggedFormat = "slashes"
        if is_conllu_line(text) or (has_conllu_suffix(path) and text.count("\t") != 1):
            input_format = "conllu"
        elif _ANGLES_START.match(text):
            input_format = "angles"
        elif "\t" in text or ("/" not in text and len(text.split()) == 2):
            input_format = "columns"
        return input_format, chain(consumed_lines, lines)
    raise InputError("has no tagged words", path)


def _is_comment(text: str) -> bool:
    return text.startswith("# ")


def _parse_sentence_lines(
    lines: _NumberedLines, path: Path, parse_line: Callable[[str], _ParsedLine]
) -> Iterator[Sentence]:
    for line_number, text in lines:
        if text:
            try:
                comments, pairs = parse_line(text)
            except ValueError as error:
                raise InputError(str(error), path, line_number) from None
            rows = [_create_row(word_id, *pair) for word_id, pair in enumerate(pairs, 1)]
            yield Sentence(rows, comments, path, line_number)


def _parse_angles_line(text: str) -> _ParsedLine:
    """Parse `<TAG word>` tokens. An optional leading label becomes a `source_id` comment."""
    start = _ANGLES_START.match(text)
    pairs = []
    for token in _ANGLES_SEPARATOR.split(text[start.end() if start else 0 :]):
        if not (match := _ANGLES_TOKEN.fullmatch(token)):
            raise ValueError(f"{token[:40]!r} is not of the form <TAG word>")
        pairs.append((match[2], match[1]))
    return [f"# source_id = {start[1]}"] if start and start[1] else [], pairs


def _parse_slashes_line(text: str) -> _ParsedLine:
    pairs = []
    for token in text.split():
        form, _, tag = token.rpartition("/")
        if not form or not tag:
            raise ValueError(f"{token[:40]!r} is not of the form word/TAG")
        pairs.append((form, tag))
    return [], pairs


def _parse_columns(lines: _NumberedLines, path: Path) -> Iterator[Sentence]:
    sentence = Sentence([], [], path)
    for line_number, text in chain(lines, [(0, "")]):
        if text:
            cells = text.split("\t" if "\t" in text else None)
            if len(cells) != 2 or len(cells[1].split()) != 1:
                message = f"expected a word, a tab and a tag, not {text[:40]!r}"
                raise InputError(message, path, line_number)
            if len(sentence.rows) == MAX_SENTENCE_LINES:
                message = f"no blank line ends this sentence within {MAX_SENTENCE_LINES:,} lines"
                raise InputError(message, path, sentence.line)
            sentence.line = sentence.line or line_number
            sentence.rows.append(_create_row(len(sentence.rows) + 1, cells[0], cells[1].strip()))
        elif sentence.rows:
            yield sentence
            sentence = Sentence([], [], path)


def _create_row(word_id: int, form: str, tag: str) -> Row:
    return Row(str(word_id), " ".join(form.split()), xpos=tag)


@dataclass(frozen=True, slots=True)
class Tags:
    upos: str
    feats: str = BLANK


class TagMap:
    """A table whose rows have a tag, its UPOS, and optionally features and applicable words."""

    def __init__(self, path: Path):
        self._entries: dict[tuple[str, str], Tags] = {}  # By tag and normalized form.
        line_numbers: dict[tuple[str, str], int] = {}
        for line_number, cells in _skip_headings([*_read_table(path)], path):
            try:
                tag, tags, words = _parse_mapping_row(cells)
            except ValueError as error:
                raise InputError(str(error), path, line_number) from None
            for key in ((tag, normalize_form(word)) for word in words or [_ANY_WORD]):
                if self._entries.setdefault(key, tags) != tags:
                    message = f"{tag} has a conflicting mapping at line {line_numbers[key]}"
                    raise InputError(message, path, line_number)
                line_numbers.setdefault(key, line_number)
        if not self._entries:
            raise InputError("maps no tags; write a tag, a tab and a UPOS on each line", path)
        self._tags = {tag for tag, _ in self._entries}
        self._tags_by_lower_case: dict[str, list[str]] = {}
        for tag in self._tags:
            self._tags_by_lower_case.setdefault(tag.lower(), []).append(tag)

    def convert_tag(self, tag: str, form: str) -> list[Tags] | None:
        """Return the tags of the host word and of each clitic, or None if any is unmapped."""
        if entry := self._find_entry(tag, form):
            return None if entry.upos == BLANK else [entry]
        host_tag, *suffix_tags = tag.split(_TAG_SEPARATOR)
        if not host_tag or not (host := self._find_entry(host_tag, form)):
            return None
        words = [host]
        for suffix_tag in suffix_tags:
            if not (suffix := self._find_entry(_TAG_SEPARATOR + suffix_tag, form)):
                return None
            if suffix.upos == BLANK:
                words[-1] = Tags(words[-1].upos, merge_features(words[-1].feats, suffix.feats))
            else:
                words.append(suffix)
        return words

    def _find_entry(self, tag: str, form: str) -> Tags | None:
        case_variants = self._tags_by_lower_case.get(tag.lower(), [])
        if tag not in self._tags and len(case_variants) == 1:
            tag = case_variants[0]
        return self._entries.get((tag, normalize_form(form))) or self._entries.get((tag, _ANY_WORD))


def merge_features(feats: str, overrides: str) -> str:
    """Return the sorted union of two FEATS values, preferring `overrides` for a shared name."""
    features = {item.partition("=")[0]: item for item in f"{feats}|{overrides}".split("|")}
    features.pop(BLANK, None)
    return "|".join(sorted(features.values(), key=str.lower)) or BLANK


def _parse_mapping_row(cells: list[str]) -> tuple[str, Tags, list[str]]:
    if not 2 <= len(cells) <= 4 or not cells[0]:
        raise ValueError(f"expected the columns tag, UPOS, features and words, not {cells!r}")
    tag, upos, feats, words = [*cells, "", ""][:4]
    if invalid := next(filter(_INVALID_WORD.search, words.split()), None):
        hint = "separate words by spaces, and features by |"
        raise ValueError(f"{invalid!r} is in the words column; {hint}")
    only_adds_features = tag.startswith(_TAG_SEPARATOR) and upos in ("", BLANK)
    tags = Tags(BLANK if only_adds_features else parse_upos(upos), parse_features(feats.split()))
    return tag, tags, [] if words == BLANK else words.split()


def _skip_headings(rows: list[tuple[int, list[str]]], path: Path) -> list[tuple[int, list[str]]]:
    """Return `rows` without title rows, the header row, and columns headed as comments.

    A row of two one-word cells is skipped only above or as a header, since it may have a typo.
    """
    start = 0
    for index, (_, cells) in enumerate(rows):
        if _has_upos(cells):
            break
        if (len(cells) > 1 and _UPOS_HEADING.search(cells[1])) or (
            index == start and _is_title(cells)
        ):
            start = index + 1
    for line_number, cells in rows[:start]:
        logger.info("%s", format_location(f"heading skipped: {' '.join(cells)}", path, line_number))
    header = rows[start - 1][1] if start else []
    ignored = {i for i, name in enumerate(header[2:], 2) if _COMMENT_HEADING.search(name)}
    return [
        (line_number, [cell for index, cell in enumerate(cells) if index not in ignored])
        for line_number, cells in rows[start:]
    ]


def _has_upos(cells: list[str]) -> bool:
    return len(cells) > 1 and cells[1].upper() in {*UPOS_TAGS, "", BLANK}


def _is_title(cells: list[str]) -> bool:
    """Return whether `cells` are one cell, or several words of which none is a feature."""
    text = " ".join(cells)
    return len(cells) == 1 or (len(text.split()) > 2 and "=" not in text and cells[1].islower())


def _read_table(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and cells of each row that is not blank or a comment."""
    lines = [unicodedata.normalize("NFC", line.strip("\ufeff\r\n")) for line in read_lines(path)]
    # One delimiter applies to the whole file, since a tag may contain a comma (`$,` in STTS).
    rows = [line for line in lines if line.strip() and not line.startswith("#")]
    delimiter = next((d for d in ",;" if 2 * sum(d in row for row in rows) > len(rows)), None)
    is_tab_separated = 2 * sum("\t" in row for row in rows) >= len(rows)
    for line_number, line in enumerate(lines, 1):
        try:
            cells = [cell.strip() for cell in _split_cells(line, delimiter)]
        except csv.Error as error:
            raise InputError(str(error), path, line_number) from None
        while cells and not cells[-1]:
            cells.pop()
        if is_tab_separated and "\t" not in line and cells and not _has_upos(cells):
            cells = [line.strip()]  # A title is one cell.
        # The Penn Treebank has the tag `#`.
        is_hash_tag = cells[:1] == ["#"] and len(cells) > 1 and cells[1] in UPOS_TAGS
        if cells and (is_hash_tag or not cells[0].startswith("#")):
            yield line_number, cells


def _split_cells(line: str, delimiter: str | None) -> list[str]:
    """Split `line` at tabs if it has any, or else at `delimiter`, or else at spaces."""
    if "\t" in line:
        return [unquote_cell(cell.strip()) for cell in line.split("\t")]
    if delimiter:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return line.split(maxsplit=3)


@dataclass
class Retagger:
    """Applies `mapping` to files and counts the results.

    `split_token`, if set, splits a token with a compound tag into its host word and clitics.
    """

    mapping: TagMap
    from_upos: bool = False
    with_features: bool = True
    split_token: Callable[[str], list[str]] | None = None
    sentence_count: int = 0
    mapped_count: int = 0
    unsplit_count: int = 0
    unmapped_counts: Counter[str] = field(default_factory=Counter)
    first_locations: dict[str, str] = field(default_factory=dict)

    def convert_files(
        self, paths: Iterable[Path], input_format: TaggedFormat = "auto"
    ) -> Iterator[Sentence]:
        """Yield the converted sentences, then raise `InputError` if no tag was mapped."""
        for path in paths:
            file_format, sentences = read_tagged_text(path, input_format)
            if file_format == "conllu" and self.split_token:
                raise InputError("--split applies to tagged text, not to CoNLL-U", path)
            for sentence in sentences:
                self.sentence_count += 1
                if file_format == "conllu":
                    yield self._retag_sentence(sentence)
                else:
                    yield self._build_sentence(sentence, file_format)
        if not self.mapped_count:
            tags = ", ".join(tag for tag, _ in self.unmapped_counts.most_common(5))
            message = f"the mapping has none of the tags ({tags})" if tags else "no word has a tag"
            raise InputError(f"{message}; check --map, --format and --from")

    def _retag_sentence(self, sentence: Sentence) -> Sentence:
        """Set UPOS and FEATS in place, and store the source tag in XPOS if that is `_`."""
        first_line = (sentence.line or 1) + len(sentence.comments)
        for line_number, row in enumerate(sentence.rows, first_line):
            tag = row.upos if self.from_upos or row.xpos == BLANK else row.xpos
            if tag != BLANK and not row.span:
                tags = self._look_up_tag(tag, row.form, sentence.path, line_number)
                row.xpos = tag if row.xpos == BLANK else row.xpos
                self._set_tags(row, tags[0])
        return sentence

    def _build_sentence(self, tagged: Sentence, input_format: TaggedFormat) -> Sentence:
        rows = []
        word_count = 0
        for index, token in enumerate(tagged.rows):
            line_number = tagged.line and tagged.line + index * (input_format == "columns")
            tags = self._look_up_tag(token.xpos, token.form, tagged.path, line_number)
            forms = [token.form]
            if self.split_token and len(tags) > 1:
                if len(split_forms := self.split_token(token.form)) == len(tags):
                    forms = split_forms
                    tags = self.mapping.convert_tag(token.xpos, forms[0]) or tags
                    rows.append(Row(f"{word_count + 1}-{word_count + len(forms)}", token.form))
                else:
                    self.unsplit_count += 1
            for form, word_tags in zip(forms, tags, strict=False):
                word_count += 1
                rows.append(Row(str(word_count), form, xpos=token.xpos))
                self._set_tags(rows[-1], word_tags)
        comments = [f"# sent_id = {self.sentence_count}", f"# text = {' '.join(tagged.forms)}"]
        return Sentence(rows, comments + tagged.comments, tagged.path, tagged.line)

    def _look_up_tag(
        self, tag: str, form: str, path: Path | None, line_number: int | None
    ) -> list[Tags]:
        if tags := self.mapping.convert_tag(tag, form):
            self.mapped_count += 1
            return tags
        self.unmapped_counts[tag] += 1
        self.first_locations.setdefault(tag, format_location(form, path, line_number))
        return [Tags(BLANK)]

    def _set_tags(self, row: Row, tags: Tags) -> None:
        row.upos = tags.upos
        if self.with_features and tags.feats != BLANK:
            row.feats = merge_features(row.feats, tags.feats)
