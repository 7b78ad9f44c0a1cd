"""The selection of sentences for `udgraft treebank show`, and their rendering as text."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.cells import cell_len

from udgraft.errors import InputError
from udgraft.evaluation.segments import (
    Difference,
    Node,
    align_segments,
    diff_analyses,
    normalize_nfd,
)
from udgraft.io.logging import escape_control_characters
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.files import get_comment_key
from udgraft.treebank.sentence import BLANK, Sentence, get_surface_tokens
from udgraft.treebank.structure import validate_tree

MAX_WORDS = 2000
DIFFERENCE_MARK = "*"

_ROOT, _NO_HEAD, _CYCLE = "●", "?", "↻"
_COLUMNS: tuple[Difference, ...] = ("word", "head", "relation", "tag")


@dataclass(frozen=True)
class TreeView:
    """One sentence to draw, or several if the sentence boundaries of two files differ."""

    heading: str
    text: str
    errors: list[str]
    analyses: list[list[Node]]  # one for each file
    translations: Sequence[str] = ()

    @property
    def has_differences(self) -> bool:
        return any(node.differences for nodes in self.analyses for node in nodes)


def read_tree_views(
    files: Sequence[Path],
    numbers: Sequence[range] = (),
    ids: Sequence[str] = (),
    subtypes: bool = True,
) -> Iterator[TreeView]:
    """Yield the sentences that match `numbers` or `ids`, or all sentences if both are empty.

    `numbers` are 1-based indices into the first file. `ids` are `sent_id` values of either file.
    """
    requested_ids = {normalize_nfd(sent_id): sent_id for sent_id in ids}
    missing_ids = dict(requested_ids)
    max_number = max((span[-1] for span in numbers), default=0)
    count = 0
    for analyses in _read_analyses(files):
        current_numbers = range(count + 1, count + 1 + len(analyses[0]))
        count = current_numbers[-1]
        current_ids = [normalize_nfd(i) for analysis in analyses for i in _get_sent_ids(analysis)]
        matches_number = any(number in span for span in numbers for number in current_numbers)
        if matches_number or requested_ids.keys() & current_ids or not (numbers or ids):
            yield _build_view(analyses, current_numbers, subtypes)
        for sent_id in current_ids:
            missing_ids.pop(sent_id, None)
        if numbers and not ids and count >= max_number:  # IDs may repeat, so they need a full scan.
            return
    if not count:
        raise InputError("the file has no sentences", files[0])
    if missing_ids:
        sent_id = next(iter(missing_ids.values()))
        raise InputError(f"no sentence has the sent_id {sent_id!r}", files[0])
    if out_of_range := [span.start for span in numbers if span.start > count]:
        raise InputError(f"there is no sentence {out_of_range[0]}: the last is {count}", files[0])


def _read_analyses(files: Sequence[Path]) -> Iterator[list[list[Sentence]]]:
    """Yield the sentences of each of `files` that cover the same text."""
    streams = [read_conllu(file, lenient=True) for file in files]
    if len(files) == 1:
        return ([[sentence]] for sentence in streams[0])
    return ([a.sentences, b.sentences] for a, b in align_segments(*streams, trees=False))


def _build_view(analyses: list[list[Sentence]], numbers: range, subtypes: bool) -> TreeView:
    errors = []
    for analysis in analyses:
        if (size := sum(len(sentence.rows) for sentence in analysis)) > MAX_WORDS:
            message = f"cannot draw {size:,} words in one diagram; the limit is {MAX_WORDS:,}"
            raise analysis[0].create_error(message)
        for sentence in analysis:
            try:
                validate_tree(sentence, partial=True)  # The diagram shows missing heads.
            except InputError as error:
                errors.append(str(error))
    heading = f"Sentences {numbers[0]}-{numbers[-1]}" if numbers[1:] else f"Sentence {numbers[0]}"
    if sent_ids := _get_sent_ids(analyses[0]):
        heading += f" ({', '.join(sent_ids)})"
    text = " ".join(
        sentence.get_comment("text") or " ".join(t.form for t in get_surface_tokens(sentence))
        for sentence in analyses[0]
    )
    translations = [
        comment.partition("=")[2].strip()
        for sentence in analyses[0]
        for comment in sentence.comments
        if get_comment_key(comment).startswith("text_")
    ]
    return TreeView(heading, text, errors, diff_analyses(analyses, subtypes), translations)


def _get_sent_ids(sentences: Iterable[Sentence]) -> list[str]:
    return [sent_id for sentence in sentences if (sent_id := sentence.get_comment("sent_id"))]


def format_tree_lines(
    analyses: Sequence[Sequence[Node]], highlight: Callable[[str], str] = str
) -> Iterator[str]:
    """Yield one line for each position: the arcs, ID, head, relation and tag of each analysis.

    The form is last on its line, so that its width and direction cannot misalign the arcs.
    """
    line_count = 1 + max(nodes[-1].position for nodes in analyses)
    arcs = [_format_arcs(nodes, line_count) for nodes in analyses]
    columns = [_format_columns(nodes, line_count, highlight) for nodes in analyses]
    rows = {node.position: node.row for nodes in reversed(analyses) for node in nodes}
    for position, row in sorted(rows.items()):
        texts = (f"{a[position]} {c[position]}" for a, c in zip(arcs, columns, strict=True))
        form = row.form if row.is_word else f"[{row.form}]" if row.span else f"({row.form})"
        yield f"{' ┊ '.join(texts)} {escape_control_characters(form)}"


def _format_columns(
    nodes: Sequence[Node], line_count: int, highlight: Callable[[str], str]
) -> list[str]:
    cells = {node: _format_cells(node) for node in nodes}
    widths = [max(map(cell_len, column)) for column in zip(*cells.values(), strict=True)]
    lines = [" " * (sum(widths) + 2 * len(widths) - 1)] * line_count
    for node, row in cells.items():
        lines[node.position] = " ".join(
            (highlight(cell + DIFFERENCE_MARK) if column in node.differences else cell + " ")
            + " " * (width - cell_len(cell))
            for cell, width, column in zip(row, widths, _COLUMNS, strict=True)
        )
    return lines


def _format_cells(node: Node) -> list[str]:
    row, tag = node.row, escape_control_characters(node.row.upos)
    if not row.is_word:
        return [row.id, "", "", "" if row.span else tag]
    head = BLANK if row.head is None else str(row.head)
    return [row.id, head, escape_control_characters(row.deprel), tag]


def _format_arcs(nodes: Sequence[Node], line_count: int) -> list[str]:
    """Return box-drawing lines in which one vertical line joins each head to its dependents."""
    words = [node for node in nodes if node.row.is_word]
    order, cycle_starts = _sort_topologically(words)
    heads = {word: word.head for word in words if word.head and word not in cycle_starts}
    extents: dict[Node, tuple[int, int]] = {}  # the first and last position of each vertical line
    for word, head in heads.items():
        first, last = extents.get(head, (head.position, head.position))
        extents[head] = min(first, word.position), max(last, word.position)

    # Column indices increase leftwards from the arrowheads.
    max_columns, columns = [0] * line_count, {}
    for head in filter(extents.__contains__, order):
        first, last = extents[head]
        columns[head] = 2 + max(max_columns[first : last + 1])
        max_columns[first : last + 1] = [columns[head]] * (last + 1 - first)
    root_column = max(max_columns) + 2
    grid = [[" "] * (root_column + 1) for _ in range(line_count)]
    for head, column in columns.items():
        for position in range(extents[head][0], extents[head][1] + 1):
            grid[position][column] = "│"

    def select_junction(word: Node, head: Node, shapes: str) -> str:
        return shapes[(word.position > extents[head][0]) + (word.position == extents[head][1])]

    for word in words:
        if word in heads:
            start, shape = columns[heads[word]], select_junction(word, heads[word], "╭├╰")
        elif word.row.head == 0:
            start, shape = root_column, _ROOT
        else:
            start, shape = columns.get(word, 0) + 2, _CYCLE if word.head else _NO_HEAD
        grid[word.position][: start + 1] = "►" + "─" * (start - 1) + shape
        if word in columns:
            grid[word.position][columns[word]] = select_junction(word, word, "┬┼┴")
    return ["".join(reversed(line)) for line in grid]


def _sort_topologically(words: Sequence[Node]) -> tuple[list[Node], set[Node]]:
    """Return `words` with dependents before heads, and the word at which each cycle was broken."""
    in_degrees = Counter(word.head for word in words)
    order = [word for word in words if not in_degrees[word]]
    for word in order:
        in_degrees[word.head] -= 1
        if word.head and not in_degrees[word.head]:
            order.append(word.head)
    cycle_starts = set()
    for start in words:
        member = start.head
        while member and in_degrees[member] and in_degrees[start]:
            cycle_starts.add(start)
            in_degrees[member] = 0
            order.append(member)
            member = member.head
    return order, cycle_starts
