"""Self-contained HTML and SVG files: autoescaped Jinja templates, and their arc diagram layout."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined

from udgraft.evaluation.segments import Difference, Node, diff_sentences
from udgraft.io.files import write_text
from udgraft.io.logging import escape_control_characters
from udgraft.report.trees import MAX_WORDS, TreeView
from udgraft.treebank.annotation import (
    DOUBTFUL,
    DOUBTFUL_THRESHOLD,
    TEACHER_HEAD,
    ConfidenceStatistics,
    get_confidence,
)
from udgraft.treebank.sentence import Row, Sentence

if TYPE_CHECKING:
    from udgraft.projection.votes import Translation

MAX_PROJECTION_SENTENCES = 1000

# In pixels, for the templates' 15 px forms and 11 px labels.
CHARACTER_WIDTH = 8.6
LABEL_CHARACTER_WIDTH = 6.4
WORD_GAP = 16
LEVEL_HEIGHT = 22
TEXT_HEIGHT = 42
TOKEN_HEIGHT = 20

_WIDE_SCRIPTS = ("TAMIL", "MALAYALAM", "TELUGU", "KANNADA", "SINHALA", "MYANMAR", "ETHIOPIC")


def write_html(path: Path, template: str, **context: object) -> None:
    with write_text(path) as file:
        file.writelines(_create_environment().get_template(template).generate(context))


def render_sentence(sentence: Sentence) -> str | None:
    """Return an HTML fragment with the tree of `sentence`, or None if it is empty or too long."""
    if not 0 < len(sentence) <= MAX_WORDS:
        return None
    view = TreeView(sentence.get_comment("text") or "", "", [], diff_sentences(sentence))
    drawing = _create_environment().get_template("show.svg").render(views=[view], names=[])
    # Without these classes, a notebook would typeset the text between two dollar signs.
    return f'<div class="mathjax_ignore tex2jax_ignore" style="overflow-x: auto">{drawing}</div>'


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("udgraft.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "thousands": "{:,.0f}".format,
        "percent": "{:.0%}".format,
        "escape_controls": escape_control_characters,
    }
    environment.globals |= {
        "version": version("udgraft"),
        "lay_out_sentence": lay_out_sentence,
        "lay_out_analyses": lay_out_analyses,
        "diff_sentences": diff_sentences,
        "get_confidence": get_confidence,
        "doubtful_threshold": DOUBTFUL_THRESHOLD,
        "is_doubtful": lambda word: word.get_misc(DOUBTFUL),
        "is_reattached": lambda word: word.get_misc(TEACHER_HEAD),
    }
    return environment


def write_projection_page(
    path: Path,
    projected: Sequence[tuple[Sentence, Sequence[Translation]]],
    statistics: ConfidenceStatistics,
) -> None:
    """Write the page of `projected` trees, each with its source trees and word alignments."""
    write_html(
        path,
        "projection.html",
        projected=projected[:MAX_PROJECTION_SENTENCES],
        statistics=statistics,
        list_nonzero=lambda matrix: [
            (i, j, float(matrix[i, j])) for i, j in zip(*matrix.nonzero(), strict=True)
        ],
    )


@dataclass(frozen=True)
class Arc:
    word: Row
    x: float  # the centre of the dependent's column
    width: float  # of that column
    head_x: float | None  # None for the root word and for an invalid head
    top: float
    label: str
    has_invalid_head: bool  # HEAD is missing, out of range or the word's own ID
    differences: set[Difference]


@dataclass(frozen=True)
class Span:
    """The horizontal extent of a multiword token or an empty node."""

    row: Row
    left: float
    right: float


@dataclass(frozen=True)
class Diagram:
    width: float
    height: float
    baseline: float  # the y coordinate at which arcs end
    arcs: list[Arc]  # one for each word
    multiword_tokens: list[Span]
    empty_nodes: list[Span]


def lay_out_sentence(sentence: Sentence) -> Diagram:
    """Return the diagram of `sentence`, from left to right regardless of its script."""
    analyses = diff_sentences(sentence)
    return _build_diagram(analyses[0], _compute_column_edges(analyses))


def lay_out_analyses(analyses: Sequence[Sequence[Node]]) -> list[Diagram]:
    """Return a diagram for each of `analyses`, with shared columns, in the script's direction."""
    edges = _compute_column_edges(analyses)
    classes = [unicodedata.bidirectional(c) for node in analyses[0] for c in node.row.form]
    if classes.count("R") + classes.count("AL") > classes.count("L"):
        edges = [edges[-1] - edge for edge in edges]
    return [_build_diagram(nodes, edges) for nodes in analyses]


def _compute_column_edges(analyses: Sequence[Sequence[Node]]) -> list[float]:
    """Return x coordinates such that a node's column lies between `position` and the next index."""
    widths = [0.0] * (1 + max(nodes[-1].position for nodes in analyses))
    for nodes in analyses:
        for node in nodes:
            if node.row.span:  # A multiword token is drawn under its words.
                continue
            labels = _format_label(node), f"{node.row.id} {node.row.upos} "
            label_length = max(map(_measure_text, labels))
            label_width = LABEL_CHARACTER_WIDTH * (label_length + bool(node.differences))
            form_length = _measure_text(node.row.form) + (0 if node.row.is_word else 2)
            width = WORD_GAP + max(CHARACTER_WIDTH * form_length, label_width)
            widths[node.position] = max(widths[node.position], width)
    return list(accumulate(widths, initial=0.0))


def _build_diagram(nodes: Sequence[Node], edges: list[float]) -> Diagram:
    def build_span(row: Row, first: Node, last: Node) -> Span:
        return Span(row, *sorted((edges[first.position], edges[last.position + 1])))

    def get_center(node: Node) -> float:
        return (edges[node.position] + edges[node.position + 1]) / 2

    words: list[Node] = []
    token_ranges, empty_nodes = [], []
    for node in nodes:
        if node.row.is_word:
            words.append(node)
        elif word_ids := node.row.span:
            token_ranges.append((node.row, len(words), len(words) + len(word_ids) - 1))
        else:
            empty_nodes.append(build_span(node.row, node, node))
    tokens = [build_span(row, words[first], words[last]) for row, first, last in token_ranges]

    levels = _assign_levels(words, len(edges))
    baseline = LEVEL_HEIGHT * (max(levels.values()) + 0.5)
    arcs = [
        Arc(
            word.row,
            x=get_center(word),
            width=abs(edges[word.position + 1] - edges[word.position]),
            head_x=get_center(word.head) if word.head and word.head is not word else None,
            top=baseline - LEVEL_HEIGHT * levels[word],
            label=_format_label(word),
            has_invalid_head=_has_invalid_head(word),
            differences=word.differences,
        )
        for word in words
    ]
    height = baseline + TEXT_HEIGHT + (TOKEN_HEIGHT if tokens else 0)
    return Diagram(max(edges), height, baseline, arcs, tokens, empty_nodes)


def _has_invalid_head(word: Node) -> bool:
    return word.head is word or (word.head is None and word.row.head != 0)


def _format_label(node: Node) -> str:
    if not node.row.is_word or not _has_invalid_head(node):
        return node.row.deprel
    head = "?" if node.row.head is None else "itself" if node.head else f"{node.row.head}?"
    return f"{node.row.deprel} ← {head}"


def _assign_levels(words: list[Node], position_count: int) -> dict[Node, int]:
    """Return each arc's level: one above the shorter arcs that it overlaps; roots are highest."""
    levels = dict.fromkeys(filter(_has_invalid_head, words), 1)
    max_levels = [0] * position_count  # Entry n is for the gap after position n.
    for word in levels:
        max_levels[max(word.position - 1, 0)] = max_levels[word.position] = 1
    spans = {w: sorted((w.position, w.head.position)) for w in words if w.head and w not in levels}
    for word, (left, right) in sorted(spans.items(), key=lambda item: item[1][1] - item[1][0]):
        levels[word] = 1 + max(max_levels[left:right])
        max_levels[left:right] = [levels[word]] * (right - left)
    return dict.fromkeys(words, 1 + max(max_levels)) | levels


def _measure_text(text: str) -> float:
    """Return an upper estimate of the width of `text`, in Latin characters."""
    text = unicodedata.normalize("NFC", escape_control_characters(text))
    return sum(map(_measure_character, text))


def _measure_character(character: str) -> float:
    if unicodedata.category(character) in ("Mn", "Cf"):
        return 0
    if unicodedata.east_asian_width(character) in "WF":
        return 2
    return 1.6 if unicodedata.name(character, "").startswith(_WIDE_SCRIPTS) else 1
