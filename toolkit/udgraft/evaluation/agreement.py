"""Inter-annotator agreement: Cohen's kappa (1960) on labels, and the percentage of equal arcs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from udgraft.evaluation.scores import UNALIGNED, Score, WordAlignment
from udgraft.evaluation.segments import NO_HEAD, Segment, align_segments, normalize_nfd
from udgraft.treebank.sentence import BLANK, Sentence, strip_subtype

LABEL_COLUMNS = ("UPOS", "XPOS", "DEPREL")

ConfusionCounts = Counter[tuple[str, str]]


@dataclass(frozen=True)
class Measure:
    """One agreement measure. The field names are keys of `treebank agree --json`."""

    words: int  # the number of words that both annotators have annotated
    percent: float | None
    kappa: float | None = None


class Agreement:
    """Counts over the aligned words for which both annotators have filled in a column."""

    def __init__(self) -> None:
        self.words = Score()  # Its F1 is the agreement on tokenisation.
        self.labels: dict[str, ConfusionCounts] = {column: Counter() for column in LABEL_COLUMNS}
        self._arc_matches: defaultdict[str, Counter[bool]] = defaultdict(Counter)

    def add_alignment(self, alignment: WordAlignment, subtypes: bool) -> None:
        first, second = alignment.gold, alignment.system
        normalize_relation = str if subtypes else strip_subtype
        aligned_count = 0
        for first_id, other, other_head, _ in alignment.iterate_system_words():
            if first_id == UNALIGNED:
                continue
            aligned_count += 1
            word, head = first.words[first_id - 1], first.heads[first_id - 1]
            relations = normalize_relation(word.deprel), normalize_relation(other.deprel)
            xpos_tags = normalize_nfd(word.xpos), normalize_nfd(other.xpos)
            pairs = (word.upos, other.upos), xpos_tags, relations
            for column, pair in zip(LABEL_COLUMNS, pairs, strict=True):
                if BLANK not in pair:
                    self.labels[column][pair] += 1
            if NO_HEAD not in (head, other_head):
                same_head = alignment.gold_ids[other_head] == head
                self._arc_matches["UAS"][same_head] += 1
                if BLANK not in relations:
                    self._arc_matches["LAS"][same_head and relations[0] == relations[1]] += 1
        self.words += Score(aligned_count, len(first.words), len(second.words))

    def compute_measures(self) -> dict[str, Measure]:
        measures = {"Words": Measure(self.words.correct, self.words.f1)}
        for column, pairs in self.labels.items():
            kappa = compute_cohens_kappa(pairs)
            measures[column] = _build_measure(_count_equal_pairs(pairs), pairs.total(), kappa)
        for metric in ("UAS", "LAS"):
            matches = self._arc_matches[metric]
            measures[metric] = _build_measure(matches[True], matches.total())
        return measures

    def list_disagreements(self, column: str) -> list[tuple[str, str, int]]:
        """Return (first label, second label, count) tuples for `column`, by descending count."""
        return [(a, b, count) for (a, b), count in self.labels[column].most_common() if a != b]


def compute_agreement(
    segments: Iterable[tuple[Segment, Segment]], subtypes: bool = True
) -> Agreement:
    agreement = Agreement()
    for first, second in segments:
        agreement.add_alignment(WordAlignment(first, second), subtypes)
    return agreement


def compute_cohens_kappa(pairs: ConfusionCounts) -> float | None:
    """Return Cohen's kappa, or None if `pairs` is empty or the chance agreement is 1."""
    first_counts: Counter[str] = Counter()
    second_counts: Counter[str] = Counter()
    for (first, second), count in pairs.items():
        first_counts[first] += count
        second_counts[second] += count
    total = pairs.total()
    expected = sum(count * second_counts[label] for label, count in first_counts.items())
    if expected == total**2:
        return None
    return (total * _count_equal_pairs(pairs) - expected) / (total**2 - expected)


def index_by_sent_id(sentences: Iterable[Sentence]) -> dict[str, Sentence]:
    """Return `sentences` by `sent_id`. Raise `InputError` for a missing or duplicate ID."""
    index: dict[str, Sentence] = {}
    for sentence in sentences:
        if not (sent_id := sentence.get_comment("sent_id")):
            raise sentence.create_error("no sent_id comment, which --by-id requires")
        if (first := index.setdefault(normalize_nfd(sent_id), sentence)) is not sentence:
            raise sentence.create_error(f"sent_id {sent_id!r} is already used at line {first.line}")
    return index


def align_shared_sentences(
    first: Mapping[str, Sentence], second: Mapping[str, Sentence]
) -> Iterator[tuple[Segment, Segment]]:
    """Yield a pair of segments for each `sent_id` that is in both `first` and `second`."""
    for sent_id in filter(second.__contains__, first):
        yield from align_segments([first[sent_id]], [second[sent_id]], trees=False)


def _count_equal_pairs(pairs: ConfusionCounts) -> int:
    return sum(count for (first, second), count in pairs.items() if first == second)


def _build_measure(equal_count: int, word_count: int, kappa: float | None = None) -> Measure:
    return Measure(word_count, 100 * equal_count / word_count if word_count else None, kappa)
