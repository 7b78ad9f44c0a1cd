"""Treebank statistics: sizes, label counts, missing annotation and tree shapes."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields

from udgraft.treebank.sentence import BLANK, Sentence, get_surface_tokens
from udgraft.treebank.structure import count_non_projective_arcs, has_crossing_arcs, is_tree

LENGTH_BINS = ("1", "2", "3", "4", "5", "6-10", "11-20", "21+")

_BIN_UPPER_BOUNDS = (1, 2, 3, 4, 5, 10, 20)
_ANNOTATION_COLUMNS = ("lemma", "upos", "xpos", "feats", "head", "deprel")


def get_length_bin(arc_length: int) -> str:
    return LENGTH_BINS[bisect_left(_BIN_UPPER_BOUNDS, arc_length)]


@dataclass(frozen=True)
class Statistics:
    """The JSON fields of `treebank stats`. A value is None if its denominator is zero."""

    sentences: int
    words: int
    tokens: int
    multiword_tokens: int
    empty_nodes: int
    shortest_sentence: int | None  # In words.
    mean_sentence_length: float | None
    longest_sentence: int | None
    trees: int  # Sentences with a complete, valid tree. Arc statistics count only these.
    non_projective_trees: int
    non_projective_trees_percent: float | None
    non_projective_arcs: int  # Here and below, the root arc is excluded.
    non_projective_arcs_percent: float | None
    mean_arc_length: float | None
    head_first_percent: float | None
    missing: dict[str, int]  # Words with `_`, by column.
    upos: dict[str, int]
    relations: dict[str, int]
    arc_lengths: dict[str, int]  # By `LENGTH_BANDS`.
    head_first_percent_by_relation: dict[str, float]


@dataclass
class TreebankCounts:
    """The counts from which `Statistics` are computed. `+` pools two instances."""

    totals: Counter[str] = field(default_factory=Counter)
    sentence_lengths: Counter[int] = field(default_factory=Counter)
    missing: Counter[str] = field(default_factory=Counter)
    tags: Counter[str] = field(default_factory=Counter)
    relations: Counter[str] = field(default_factory=Counter)
    # By relation and signed offset, which is the dependent's ID minus the head's.
    arcs: Counter[tuple[str, int]] = field(default_factory=Counter)

    @classmethod
    def from_sentences(cls, sentences: Iterable[Sentence]) -> TreebankCounts:
        counts = cls()
        for sentence in sentences:
            counts._add_sentence(sentence)
        return counts

    def __add__(self, other: TreebankCounts) -> TreebankCounts:
        names = [counter.name for counter in fields(self)]
        return TreebankCounts(*(getattr(self, name) + getattr(other, name) for name in names))

    def _add_sentence(self, sentence: Sentence) -> None:
        words, totals = sentence.words, self.totals
        self.sentence_lengths[len(words)] += 1
        totals["words"] += len(words)
        totals["tokens"] += len(get_surface_tokens(sentence))
        totals["multiword tokens"] += sum("-" in row.id for row in sentence.rows)
        totals["empty nodes"] += sum("." in row.id for row in sentence.rows)
        self.tags.update(word.upos for word in words if word.upos != BLANK)
        self.relations.update(word.deprel for word in words if word.deprel != BLANK)
        for column in _ANNOTATION_COLUMNS:
            self.missing[column] += sum(getattr(word, column) in (BLANK, None) for word in words)
        if is_tree(sentence):
            totals["trees"] += 1
            self.arcs.update((word.deprel, int(word.id) - word.head) for word in words if word.head)
            if has_crossing_arcs(heads := [word.head or 0 for word in words]):
                totals["non-projective trees"] += 1
                totals["non-projective arcs"] += count_non_projective_arcs(heads)

    def compute_statistics(self) -> Statistics:
        totals, lengths, arcs = self.totals, self.sentence_lengths, self.arcs.total()
        bins = dict.fromkeys(LENGTH_BINS, 0)
        relation_counts: Counter[str] = Counter()
        head_first_counts: Counter[str] = Counter()
        for (relation, offset), count in self.arcs.items():
            bins[get_length_bin(abs(offset))] += count
            relation_counts[relation] += count
            head_first_counts[relation] += count * (offset > 0)
        arc_length = sum(abs(offset) * count for (_, offset), count in self.arcs.items())
        crossing_trees, crossing_arcs = (
            totals[f"non-projective {unit}"] for unit in ("trees", "arcs")
        )
        return Statistics(
            sentences=lengths.total(),
            words=totals["words"],
            tokens=totals["tokens"],
            multiword_tokens=totals["multiword tokens"],
            empty_nodes=totals["empty nodes"],
            shortest_sentence=min(lengths, default=None),
            mean_sentence_length=_compute_mean(totals["words"], lengths.total()),
            longest_sentence=max(lengths, default=None),
            trees=totals["trees"],
            non_projective_trees=crossing_trees,
            non_projective_trees_percent=_compute_mean(100 * crossing_trees, totals["trees"]),
            non_projective_arcs=crossing_arcs,
            non_projective_arcs_percent=_compute_mean(100 * crossing_arcs, arcs),
            mean_arc_length=_compute_mean(arc_length, arcs),
            head_first_percent=_compute_mean(100 * head_first_counts.total(), arcs),
            missing={column.upper(): self.missing[column] for column in _ANNOTATION_COLUMNS},
            upos=dict(self.tags.most_common()),
            relations=dict(self.relations.most_common()),
            arc_lengths=bins,
            head_first_percent_by_relation={
                relation: 100 * head_first_counts[relation] / count
                for relation, count in relation_counts.most_common()
                if relation != BLANK
            },
        )


def _compute_mean(total: int, count: int) -> float | None:
    return total / count if count else None
