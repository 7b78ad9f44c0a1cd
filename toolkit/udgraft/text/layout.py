"""Detection of the layout of raw text, that is, of the meaning of each line break."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Literal, NamedTuple

from udgraft.errors import InputError
from udgraft.io.formats import (
    FORMAT_BY_SUFFIX,
    IMPORT_HINT,
    TABLE,
    describe_unread_format,
    detect_markup_format,
)
from udgraft.io.logging import log_warning
from udgraft.text.boundaries import has_sentence_terminator
from udgraft.text.segmenters import Segmenter
from udgraft.text.tokenization import normalize_line

Layout = Literal["auto", "text", "tokens", "paragraphs", "prose"]
# A line and its layout. A "prose" line continues on the next line.
LayoutLine = tuple[str, Layout]

LAYOUT_DESCRIPTIONS = {
    "text": "one sentence a line",
    "tokens": "one sentence a line, with spaces between tokens",
    "paragraphs": "one paragraph a line",
    "prose": "running text, with blank lines between paragraphs",
}

BLOCK_LINES = 300
BLOCK_CHARACTERS = 100_000
MIN_LAYOUT_CHANGE_LINES = 20
# Files with one sentence a line also contain some lines with two.
MAX_MULTI_SENTENCE_FRACTION = 1 / 3
MIN_PARAGRAPH_SENTENCES = 3
WRAP_WIDTHS = range(30, 201)
MAX_WORD_CHARACTERS = 25
MAX_EXAMINED_CHARACTERS = 5_000
CONTEXT_LINES = 30
TABLE_SAMPLE_LINES = 50

# Line break classes in wrapped text: "w" is inside a sentence at the margin, and "b" is next to a
# blank line. The others are evidence of one sentence a line: "s" ends an unterminated line far
# from the margin, "t" a terminated line, and "m" any other line near the margin.
_UNWRAPPED_EVIDENCE = {"s": 2.0, "t": 0.5, "m": 0.25}
_MIN_UNWRAPPED_EVIDENCE = 6
_ADJACENT_TO_WRAPPED = re.compile(r"(?<=w)m{1,8}(?!m)|(?<!m)m{1,8}(?=w)")
_SEGMENTER = Segmenter()
_NUMBERED_LINE = re.compile(r"\d+[.)]?\t[^\t]+")


class _Block(NamedTuple):
    lines: list[str]
    texts: list[str]  # The normalized lines.
    layout: Layout
    wrap_width: int  # 0 unless `layout` is "prose".
    has_long_paragraphs: bool


def assign_line_layouts(
    lines: Iterable[str], layout: Layout, path: Path | None, option: str = "--format "
) -> tuple[Layout, Iterator[LayoutLine]]:
    """Return the layout at the start of `lines`, and each line with its own layout.

    Layouts are detected only if `layout` is "auto". `option` names the setting in messages.
    """
    if layout != "auto":
        return layout, ((line, layout) for line in lines)
    blocks = _read_blocks(reject_table(lines, path, option))
    first = next(blocks)
    return first.layout, _detect_line_layouts(first, blocks, path, option)


def reject_table(lines: Iterable[str], path: Path | None, option: str = "") -> Iterator[str]:
    """Return `lines`, or raise `InputError` if they start with markup or a delimited table.

    Sentences that are prefixed by a line number and a tab are not a table.
    """
    remaining = iter(lines)
    head = [*islice(remaining, TABLE_SAMPLE_LINES)]
    hint = f", or set {option}text" if option else ""
    if format_name := detect_markup_format("".join(head)):
        raise InputError(describe_unread_format(format_name) + hint, path)
    is_named_table = path is not None and FORMAT_BY_SUFFIX.get(path.suffix.lower()) == TABLE
    rows = {
        line_number: row
        for line_number, line in enumerate(head, 1)
        if (row := line[:MAX_EXAMINED_CHARACTERS].strip("\ufeff \t\r\n")) and row[0] != "#"
    }
    for delimiter in "\t,;|":
        counts = {number: _count_columns(row, delimiter) for number, row in rows.items()}
        for column_count, row_count in Counter(counts.values()).most_common(1):
            min_row_count = max(2 if column_count > 2 or is_named_table else 3, 0.8 * len(rows))
            if column_count > 1 and row_count >= min_row_count:
                raise InputError(
                    f"expected raw text, but found a table with {column_count} columns delimited "
                    f"by {delimiter!r}; {IMPORT_HINT}{hint}",
                    path,
                    next(number for number, count in counts.items() if count == column_count),
                )
    return chain(head, remaining)


def _count_columns(row: str, delimiter: str) -> int:
    """Return the number of fields in `row`, or 1 if `delimiter` is used as punctuation."""
    if delimiter == "\t":
        return 1 if _NUMBERED_LINE.fullmatch(row) else row.count("\t") + 1
    fields = next(csv.reader([" ".join(row.splitlines())], delimiter=delimiter), [])
    is_punctuation = any(
        field.startswith(" ") or (previous[-1:].isdigit() and re.match(r"\d+ ", field))
        for previous, field in pairwise(fields)
    )
    return 1 if is_punctuation or fields[1:] == [""] else len(fields)  # Greek questions end in ;


def _read_blocks(lines: Iterator[str]) -> Iterator[_Block]:
    """Yield classified blocks of `lines`. The last block may be empty."""
    block: list[str] = []
    character_count = 0
    for line in lines:
        block.append(line)
        character_count += len(line)
        if len(block) == BLOCK_LINES or character_count > BLOCK_CHARACTERS:
            yield _classify_block(block)
            block, character_count = [], 0
    yield _classify_block(block)


def _classify_block(lines: list[str]) -> _Block:
    texts = [normalize_line(line[:MAX_EXAMINED_CHARACTERS]) for line in lines]
    if wrap_width := _detect_wrap_width(texts):
        return _Block(lines, texts, "prose", wrap_width, False)
    counts = [_count_inner_boundaries(text) for text in texts if text]
    is_common = sum(map(bool, counts)) > MAX_MULTI_SENTENCE_FRACTION * len(counts)
    # Headings and dialogue can outnumber the paragraphs that contain most of the sentences.
    layout: Layout = "paragraphs" if is_common or sum(counts) > len(counts) else "text"
    has_long_paragraphs = sum(counts) > (MIN_PARAGRAPH_SENTENCES - 1) * len(counts)
    return _Block(lines, texts, layout, 0, has_long_paragraphs)


def _detect_line_layouts(
    first: _Block, blocks: Iterator[_Block], path: Path | None, option: str
) -> Iterator[LayoutLine]:
    """Yield each line with its layout, and log a warning at the first change of layout."""
    empty = _classify_block([])
    previous, line_number, wrap_width = empty, 1, 0
    has_warned = is_continuation = False
    for block, following in pairwise(chain([first], blocks, [empty])):
        is_large = len(block.lines) >= MIN_LAYOUT_CHANGE_LINES
        if is_large and not has_warned and block.layout not in (first.layout, "text"):
            has_warned = True
            if first.layout != "prose":
                message = f"starts as {option}{first.layout}, but here resembles {option}"
                log_warning(f"{message}{block.layout}; set one explicitly", path, line_number)
        # Wrapped text can begin or end inside a block that is classified otherwise.
        widths = [
            neighbour.wrap_width
            for neighbour in (block, previous, following)
            if neighbour is first or len(neighbour.lines) >= MIN_LAYOUT_CHANGE_LINES
        ]
        wrap_width = next(filter(None, widths), wrap_width if first.layout == "prose" else 0)
        is_wrapped = [False] * len(block.lines)
        if wrap_width:
            context = previous.texts[-CONTEXT_LINES:]
            texts = [*context, *block.texts, *following.texts[:CONTEXT_LINES]]
            is_wrapped = _find_wrapped_lines(texts, wrap_width)[len(context) :]
        is_split = first.layout != "text" or (is_large and block.has_long_paragraphs)
        for line, continues in zip(block.lines, is_wrapped, strict=False):
            unwrapped: Layout = "paragraphs" if is_split or is_continuation else "text"
            yield line, "prose" if continues else unwrapped
            is_continuation = continues
        previous, line_number = block, line_number + len(block.lines)


def _find_wrapped_lines(texts: list[str], wrap_width: int) -> list[bool]:
    """Return whether each line continues on the next: false in runs of one sentence a line."""

    def classify_break(line: str, following: str) -> str:
        if not (line and following):
            return "b"
        if has_sentence_terminator(line):
            return "t"
        filled_width = len(line) + _get_first_word_length(following)
        if filled_width < 0.6 * wrap_width or len(line) > 1.25 * wrap_width:
            return "s"
        is_filled = filled_width >= 0.85 * wrap_width
        return "w" if is_filled and _is_running_text(line, following) else "m"

    classes = "".join(classify_break(*pair) for pair in pairwise([*texts, ""]))
    classes = _ADJACENT_TO_WRAPPED.sub(lambda match: "w" * len(match[0]), classes)
    is_wrapped = [True] * len(texts)
    for run in re.finditer("[stm]+", classes):
        if sum(map(_UNWRAPPED_EVIDENCE.__getitem__, run[0])) >= _MIN_UNWRAPPED_EVIDENCE:
            is_wrapped[run.start() : run.end()] = [False] * len(run[0])
    return is_wrapped


def _detect_wrap_width(texts: list[str]) -> int:
    """Return the margin if most line breaks are inside a sentence at the margin, and 0 if not."""
    breaks = [(line, following) for line, following in pairwise(texts) if line and following]
    if not breaks:
        return 0
    lengths = sorted(len(text) for text in texts if text)
    width = lengths[len(lengths) * 19 // 20]  # The 95th percentile ignores outliers such as URLs.
    # Unpunctuated lines, such as captions, could not be separated again after joining.
    if width not in WRAP_WIDTHS or not any(
        has_sentence_terminator(text) or _count_inner_boundaries(text) for text in texts
    ):
        return 0
    # Sentences can have similar lengths by chance, but then none starts inside a line.
    running_lengths = sorted(len(pair[0]) for pair in breaks if _is_running_text(*pair))
    margin = width * (0.85 if running_lengths else 1)
    wrapped_count = sum(
        (
            len(line) + _get_first_word_length(following) >= margin
            and not has_sentence_terminator(line)
        )
        or (len(line) >= width / 2 and _is_mid_sentence_break(line, following))
        for line, following in breaks
    )
    if wrapped_count <= len(breaks) * (0.4 if running_lengths else 0.7):
        return 0
    # Long lines in another layout must not raise the margin of the wrapped ones.
    return running_lengths[len(running_lengths) * 4 // 5] if len(running_lengths) >= 10 else width


def _count_inner_boundaries(text: str) -> int:
    return len(_SEGMENTER.find_sentence_starts(text, _SEGMENTER.find_tokens(text)))


def _is_mid_sentence_break(line: str, following: str) -> bool:
    return line != line.lower() and not has_sentence_terminator(line) and following[:1].islower()


def _is_running_text(line: str, following: str) -> bool:
    return _is_mid_sentence_break(line, following) or _count_inner_boundaries(line) > 0


def _get_first_word_length(line: str) -> int:
    """Return the length of the first word, or 2 for a script that can be wrapped anywhere."""
    length = len(line.partition(" ")[0])
    return length if length <= MAX_WORD_CHARACTERS and " " in line else 2
