"""Rendering of an error analysis as text, JSON and HTML."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from string import ascii_uppercase
from typing import NamedTuple

from udgraft.evaluation.error_analysis import ErrorAnalysis, ErrorCategory, Example, WordReference
from udgraft.evaluation.scores import FULL_LAS, Score, check_ud_relations
from udgraft.evaluation.segments import Node, diff_analyses
from udgraft.io.files import write_json, write_text
from udgraft.io.logging import escape_control_characters
from udgraft.report.tables import CellValue, Table, build_table, make_number_cell, print_blocks

# These limits bound the size of the HTML page.
MAX_PAGE_ROWS = 100  # in each table
MAX_PAGE_DIAGRAM_WORDS = 4000
MAX_DIAGRAM_WORDS = 80

CONTEXT_WORD_COUNT = 12
MAX_TABLE_FORMS, MAX_JSON_FORMS = 3, 10
MAX_TEXT_LENGTH = 40  # of a form or a label

_METRIC_NAMES = {m: m for m in ("Words", "UPOS", "UAS", "LAS")} | {FULL_LAS: "LAS with subtypes"}


class Ratio(NamedTuple):
    heading: str
    numerator: str
    denominators: tuple[str, ...]  # The mean of these counts is the denominator.
    is_secondary: bool = False  # omitted from tables of several systems

    def compute_percentage(self, counts: Counter[str]) -> float | None:
        total = sum(counts[name] for name in self.denominators) / len(self.denominators)
        return 100 * counts[self.numerator] / total if total else None


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    key_heading: str
    note: str
    ratios: dict[str, Ratio] = field(default_factory=dict)  # If empty, rows are ranked by errors.
    json_counts: tuple[str, ...] = ()  # in addition to `errors`

    @property
    def has_pairs(self) -> bool:
        return "first" in self.json_counts


_F1_RATIOS = {
    "precision": Ratio("Precision", "correct", ("system",), is_secondary=True),
    "recall": Ratio("Recall", "correct", ("gold",), is_secondary=True),
    "f1": Ratio("F1", "correct", ("gold", "system")),
}
_F1_COUNTS, _PAIR_COUNTS = ("gold", "system", "correct"), ("first", "second")
_HEAD_RATIO = {"head_accuracy": Ratio("Head", "head", ("gold",))}
_PAIR_NOTE = (
    "In the → column, gold has the first label and the system the second; ← is the reverse."
)

SECTIONS = (
    Section("tags", "F1 by tag", "UPOS", "", _F1_RATIOS, _F1_COUNTS),
    Section(
        "relations", "F1 by relation", "Relation",
        "A word is correct if its relation and its head are.", _F1_RATIOS, _F1_COUNTS,
    ),
    Section(
        "gold_relations", "Relation and head accuracy", "Gold relation",
        "The percentages of gold words with the correct relation, and with the correct head.",
        {"relation_accuracy": Ratio("Relation", "relation", ("gold",)), **_HEAD_RATIO},
        ("gold", "relation", "head"),
    ),
    Section(
        "arc_lengths", "Accuracy by arc length", "Length",
        "Head is the percentage of gold arcs of this length that the system predicts.",
        {
            **_HEAD_RATIO,
            "labelled_accuracy": Ratio("With relation", "both", ("gold",), is_secondary=True),
            "precision": Ratio("Precision", "correct", ("system",), is_secondary=True),
        },
        ("gold", "head", "both", "system", "correct"),
    ),
    Section("tag_confusions", "Confused tags", "Tags", _PAIR_NOTE, {}, _PAIR_COUNTS),
    Section("relation_confusions", "Confused relations", "Relations", _PAIR_NOTE, {}, _PAIR_COUNTS),
    Section(
        "head_links", "From the true head to the chosen one", "Link",
        "For each incorrect head: the gold relations on the upward path between the two heads.",
    ),
    Section("faults", "Unmatched and unattached words", "Fault", "They count as incorrect."),
)  # fmt: skip


class SectionTable(NamedTuple):
    table: Table
    categories: list[ErrorCategory]  # one for each row


class Excerpt(NamedTuple):
    """The text of an example: its location, the word in context, and its two analyses."""

    location: str
    left_context: str
    word: str
    right_context: str
    gold: str
    parsed: str


class ErrorReport:
    def __init__(self, analysis: ErrorAnalysis, gold_name: str, names: Sequence[str], top: int):
        self.gold_name, self._analysis, self._names, self._top = gold_name, analysis, names, top
        self._scores: list[dict[str, Score]] = [
            {_METRIC_NAMES[m]: score for m, score in each.compute_scores(_METRIC_NAMES).items()}
            for each in analysis.accumulators
        ]
        relations = set[str]().union(*(each.relations for each in analysis.accumulators))
        self._non_ud_relations = check_ud_relations(relations, _METRIC_NAMES[FULL_LAS])

    def write_text(self, path: Path) -> None:
        with write_text(path) as file:
            print_blocks(self._iterate_text_blocks(), file)

    def write_json(self, path: Path) -> None:
        """Write every row of every section to `path`, regardless of `top`."""
        analysis = self._analysis
        systems = [
            {"file": name, **{m: s.get_percentages() for m, s in scores.items()}, "no_tree": count}
            for name, scores, count in zip(
                self._names, self._scores, analysis.invalid_tree_counts, strict=True
            )
        ]
        document = {"gold": self.gold_name, "subtypes": analysis.subtypes, "systems": systems}
        if self._non_ud_relations:
            document["non_ud_relations"] = self._non_ud_relations
        for section in SECTIONS:
            document[section.name] = [
                {"label": label, **_serialize_category(section, category)}
                for label, category in analysis.list_categories(section.name)
            ]
        write_json(path, document)

    def write_html(self, path: Path) -> None:
        from udgraft.report.html import write_html

        sections = list(self._build_section_tables(MAX_PAGE_ROWS))
        write_html(
            path,
            "errors.html",
            report=self,
            score_table=self._build_score_table(),
            sections=sections,
            diagram_keys=_select_diagrams(sections),
        )

    def build_excerpt(self, example: Example) -> Excerpt:
        sentence, word = example.reference.sentence, example.reference.word
        forms, index = sentence.forms, int(word.id) - 1
        start, end = max(index - CONTEXT_WORD_COUNT, 0), index + 1 + CONTEXT_WORD_COUNT
        sent_id = sentence.get_comment("sent_id")
        location = f"sentence {_truncate_text(sent_id)}" if sent_id else f"line {sentence.line}"
        system = _format_system_letter(example.system_index) if self._names[1:] else "system"
        return Excerpt(
            f"{location}, word {word.id}" + ("" if example.gold else f" of {system}"),
            "… " * bool(start) + " ".join(map(_truncate_text, forms[start:index])),
            _truncate_text(word.form),
            " ".join(map(_truncate_text, forms[index + 1 : end])) + " …" * (end < len(forms)),
            f"gold: {_describe_word(example.gold)}",
            f"{system}: {_describe_word(example.parsed)}",
        )

    def diff_example(self, example: Example) -> list[list[Node]]:
        return diff_analyses([each.sentences for each in example.segments], self._analysis.subtypes)

    def _iterate_text_blocks(self) -> Iterator[Table | str]:
        yield self._build_score_table()
        for table, categories in self._build_section_tables(None):
            yield table
            for row, category in zip(table.rows, categories, strict=True):
                if category.examples:
                    yield f"\n{row.cells[0].text}"
                for excerpt in map(self.build_excerpt, category.examples):
                    text = f"{excerpt.left_context} [{excerpt.word}] {excerpt.right_context}"
                    yield f"  {text.strip()}"
                    yield f"    {excerpt.location}; {excerpt.gold}; {excerpt.parsed}"

    def _build_score_table(self) -> Table:
        has_several_systems = len(self._names) > 1
        rows: list[list[CellValue]] = [
            [
                f"{_format_system_letter(index)}: " * has_several_systems
                + escape_control_characters(name),
                *(score.f1 for score in self._scores[index].values()),
                self._analysis.invalid_tree_counts[index],
            ]
            for index, name in enumerate(self._names)
        ]
        note = "F1 in percent. The last column counts sentences whose heads form no tree. Below, "
        note += (
            f"relations are compared {'with' if self._analysis.subtypes else 'without'} subtypes"
        )
        note += (
            ", and words and error counts are pooled over the systems" * has_several_systems + "."
        )
        if self._non_ud_relations:
            note += " The files have relations that are not UD relations: report LAS with subtypes."
        headings = ["System", *_METRIC_NAMES.values(), "No tree"]
        return build_table("scores", "Scores", note, headings, rows)

    def _build_section_tables(self, max_rows: int | None) -> Iterator[SectionTable]:
        """Yield the non-empty sections, with at most `max_rows` rows, or `top` for rankings."""
        for section in SECTIONS:
            if not (items := self._analysis.list_categories(section.name)):
                continue
            total, note = len(items), section.note
            is_ranking = not section.ratios and section.name != "faults"
            if len(items := items[: self._top if is_ranking else None][:max_rows]) < total:
                note = f"{note} These are the first {len(items):,} of {total:,}.".strip()
            rows: list[list[CellValue]] = []
            for label, category in items:
                values = dict(_iterate_columns(section, category))
                key = (" / " if section.has_pairs else ", ").join(map(_truncate_text, label))
                forms = category.form_counts.most_common(MAX_TABLE_FORMS)
                forms_text = " · ".join(f"{_truncate_text(form)} ({n:,})" for form, n in forms)
                rows.append([key, *values.values(), forms_text])
            headings = [section.key_heading, *values, "Words most often wrong"]
            table = build_table(section.name, section.title, note, headings, rows)
            yield SectionTable(table, [category for _, category in items])


def _iterate_columns(section: Section, category: ErrorCategory) -> Iterator[tuple[str, CellValue]]:
    """Yield the heading and the value of each numeric column in the row of `category`."""
    systems = {_format_system_letter(i): counts for i, counts in enumerate(category.counts)}
    if not section.ratios:
        yield "Errors", category.sum_counts("errors")
        if section.has_pairs:
            yield from (("→", category.sum_counts("first")), ("←", category.sum_counts("second")))
        if len(systems) > 1:
            yield from ((letter, counts["errors"]) for letter, counts in systems.items())
        return
    yield "Gold", category.counts[0]["gold"]
    for ratio in section.ratios.values():
        for letter, counts in systems.items():
            cell = make_number_cell(ratio.compute_percentage(counts))
            if len(systems) == 1:
                yield ratio.heading, cell
            elif not ratio.is_secondary:
                yield f"{ratio.heading} {letter}", cell


def _format_system_letter(system_index: int) -> str:
    cycle, index = divmod(system_index, len(ascii_uppercase))
    return ascii_uppercase[index] + (str(cycle + 1) if cycle else "")


def _truncate_text(text: str) -> str:
    is_short = len(text) <= MAX_TEXT_LENGTH
    return escape_control_characters(text if is_short else text[: MAX_TEXT_LENGTH - 1] + "…")


def _describe_word(reference: WordReference | None) -> str:
    if not reference:
        return "no such word"
    labels = f"{_truncate_text(reference.word.upos)}, {_truncate_text(reference.word.deprel)}"
    if reference.head_form is not None:
        return f"{labels} of {_truncate_text(reference.head_form)} ({reference.word.head})"
    return f"{labels}, no head" if reference.head else labels


def _select_diagrams(sections: Sequence[SectionTable]) -> set[tuple[str, int, int]]:
    """Return the (table, row, example) keys to draw, round-robin over rows, within the limits."""
    rows = [
        [(example.word_count, table.name, row, i) for i, example in enumerate(category.examples)]
        for table, categories in sections
        for row, category in enumerate(categories)
    ]
    keys, remaining_words = set(), MAX_PAGE_DIAGRAM_WORDS
    for candidates in zip_longest(*rows):
        for word_count, name, row, index in sorted(filter(None, candidates)):
            if word_count <= min(remaining_words, MAX_DIAGRAM_WORDS):
                keys.add((name, row, index))
                remaining_words -= word_count
    return keys


def _serialize_category(section: Section, category: ErrorCategory) -> dict[str, object]:
    return {
        "systems": [
            {name: counts[name] for name in (*section.json_counts, "errors")}
            | {name: ratio.compute_percentage(counts) for name, ratio in section.ratios.items()}
            for counts in category.counts
        ],
        "words": dict(category.form_counts.most_common(MAX_JSON_FORMS)),
        "examples": list(map(_serialize_example, category.examples)),
    }


def _serialize_example(example: Example) -> dict[str, object]:
    sentence = example.reference.sentence
    return {
        "system": example.system_index,
        "sent_id": sentence.get_comment("sent_id"),
        "text": sentence.get_comment("text") or " ".join(sentence.forms),
        "gold": example.gold and _serialize_word(example.gold),
        "parsed": example.parsed and _serialize_word(example.parsed),
    }


def _serialize_word(reference: WordReference) -> dict[str, object]:
    word = reference.word
    columns = {name: getattr(word, name) for name in ("form", "upos", "head", "deprel")}
    return {"line": reference.sentence.get_line_number(word), "id": int(word.id), **columns}
