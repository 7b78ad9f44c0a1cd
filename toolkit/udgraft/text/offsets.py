"""Segmentation of raw text into sentences that record their offsets and surrounding whitespace.

Offsets count the code points of the text in NFC, with no initial BOM and one for each line end.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise, zip_longest
from pathlib import Path
from typing import NamedTuple

import regex

from udgraft.text.layout import Layout, LayoutLine
from udgraft.text.tokenization import ZERO_WIDTH_SPACE, Span, find_chunks, find_token_spans
from udgraft.treebank.sentence import BLANK, Row, Sentence, get_surface_tokens

# The comment that keeps a parsed text line-aligned with its translation.
BLANK_LINES_BEFORE_KEY = "blank_lines_before"
# A longer paragraph is segmented incrementally.
WINDOW_CHARACTERS = 50_000

# Returns the sentences of a normalized text in a layout, each with its token spans. Unlike in
# `normalize_line`, a zero-width space in that text is not replaced with a space.
SplitFunction = Callable[[str, Layout], list[tuple[Sentence, Sequence[Span]]]]

_ESCAPED = regex.compile(r"(?V1)[\s\x1c-\x1f[\p{Cf}&&[\0-\uffff]]]")
_ESCAPES = {" ": r"\s", "\t": r"\t", "\n": r"\n"}


class _LocatedSentence(NamedTuple):
    sentence: Sentence
    preceding_whitespace: str
    line_number: int


def segment_with_offsets(
    lines: Iterable[LayoutLine], layout: Layout, split_text: SplitFunction, path: Path | None
) -> Iterator[Sentence]:
    """Yield the sentences of `lines`, which are in NFC and end in LF.

    `layout` determines `sent_id` and `newpar`. Each sentence is buffered until the next one
    starts, because it records the whitespace between them.
    """
    tracker = _OffsetTracker(split_text)
    is_line_based = layout in ("text", "tokens")
    previous: Sentence | None = None
    for number, (sentence, whitespace, line_number) in enumerate(tracker.read_sentences(lines), 1):
        break_count = whitespace.count("\n")
        sentence.path, sentence.line = path, line_number
        sentence_id = str(line_number if is_line_based else number)
        if is_line_based and previous and previous.line == line_number:
            sentence_id += f"-{number}"
        sentence.comments.insert(0, f"# sent_id = {sentence_id}")
        if previous is None or break_count > (layout != "paragraphs"):
            sentence.comments.insert(0, "# newpar")
        if is_line_based and (blank_count := break_count - (previous is not None)) > 0:
            sentence.comments.append(f"# {BLANK_LINES_BEFORE_KEY} = {blank_count}")
        if previous:
            _set_space_after(get_surface_tokens(previous)[-1], whitespace)
            yield previous
        elif whitespace:
            _append_misc(sentence.rows[0], f"SpacesBefore={_escape_whitespace(whitespace)}")
        previous = sentence
    if previous:
        # SpaceAfter=No at the end of a file would precede a new paragraph after concatenation.
        _set_space_after(get_surface_tokens(previous)[-1], "".join(tracker.whitespace) or " ")
        yield previous


class _OffsetTracker:
    def __init__(self, split_text: SplitFunction):
        self.whitespace: list[str] = []  # Since the last sentence.
        self._split_text = split_text
        self._offset, self._line_number = 0, 1  # Of the first unconsumed character.

    def read_sentences(self, lines: Iterable[LayoutLine]) -> Iterator[_LocatedSentence]:
        buffer: list[str] = []
        character_count = 0
        for line, layout in lines:
            buffer.append(line)
            character_count += len(line)
            if layout != "prose" or not find_chunks(line):
                yield from self._locate_sentences("".join(buffer), layout, is_complete=True)
                buffer, character_count = [], 0
            elif character_count > WINDOW_CHARACTERS:
                text, start = "".join(buffer), self._offset
                yield from self._locate_sentences(text, layout, is_complete=False)
                buffer, character_count = [text[self._offset - start :]], 0
        yield from self._locate_sentences("".join(buffer), "prose", is_complete=True)

    def _locate_sentences(
        self, raw: str, layout: Layout, is_complete: bool
    ) -> Iterator[_LocatedSentence]:
        """Yield the sentences of `raw`. Unless `is_complete`, the last one is not consumed."""
        text, to_raw_spans = _normalize_whitespace(raw)
        sentences = self._split_text(text, layout) if text else []
        consumed = 0
        for sentence, tokens in sentences if is_complete else sentences[:-1]:
            spans = to_raw_spans(tokens)
            rows = get_surface_tokens(sentence)
            for row, (start, end) in zip(rows, spans, strict=True):
                _append_misc(row, f"TokenRange={self._offset + start}:{self._offset + end}")
                if raw[start:end] != row.form:
                    _append_misc(row, f"SpacesInToken={_escape_whitespace(raw[start:end])}")
            for row, ((_, end), (start, _)) in zip(rows, pairwise(spans), strict=False):
                if start > end and (gap := raw[end:start]) != " ":
                    _set_space_after(row, gap)
            start, end = spans[0][0], spans[-1][1]
            line_number = self._line_number + raw.count("\n", consumed, start)
            whitespace = "".join([*self.whitespace, raw[consumed:start]])
            yield _LocatedSentence(sentence, whitespace, line_number)
            self.whitespace, consumed = [], end
            self._line_number = line_number + raw.count("\n", start, end)
        if is_complete:
            self.whitespace.append(raw[consumed:])
            self._line_number, consumed = self._line_number + raw.count("\n", consumed), len(raw)
        self._offset += consumed


def _normalize_whitespace(raw: str) -> tuple[str, Callable[[Sequence[Span]], Sequence[Span]]]:
    """Return `raw` with single separators, and a function that maps its spans back to `raw`."""
    chunks = find_chunks(raw)
    if raw.startswith(text := " ".join(chunks)):
        return text, lambda spans: spans
    raw_spans = find_token_spans(chunks, raw)
    starts = [0, *accumulate(len(chunk) + 1 for chunk in chunks)]
    if ZERO_WIDTH_SPACE in raw:
        gaps = (raw[end:start] for (_, end), (start, _) in pairwise(raw_spans))
        separators = (ZERO_WIDTH_SPACE if gap.split() == [gap] else " " for gap in gaps)
        text = "".join(chain.from_iterable(zip_longest(chunks, separators, fillvalue="")))

    def to_raw_offset(offset: int) -> int:
        index = bisect_right(starts, offset) - 1
        return raw_spans[index][0] + offset - starts[index]

    return text, lambda spans: [(to_raw_offset(start), to_raw_offset(end)) for start, end in spans]


def _set_space_after(row: Row, whitespace: str) -> None:
    if whitespace != " ":
        entry = f"SpacesAfter={_escape_whitespace(whitespace)}" if whitespace else "SpaceAfter=No"
        row.misc = f"{entry}|{row.misc}"


def _append_misc(row: Row, entry: str) -> None:
    row.misc = entry if row.misc == BLANK else f"{row.misc}|{entry}"


def _escape_whitespace(text: str) -> str:
    """Return `text` with UDPipe's MISC escapes, and `\\uXXXX` for other invisible characters."""
    text = text.replace("\\", r"\\").replace("|", r"\p")
    return _ESCAPED.sub(lambda m: _ESCAPES.get(m[0]) or f"\\u{ord(m[0]):04X}", text)
