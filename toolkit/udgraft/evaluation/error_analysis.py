"""Error counts by tag, relation, arc length and confusion pair, with example sentences."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from udgraft.evaluation.scores import UNALIGNED, ScoreAccumulator, WordAlignment
from udgraft.evaluation.segments import NO_HEAD, Segment, align_segments
from udgraft.treebank.sentence import BLANK, Row, Sentence, normalize_form, strip_subtype
from udgraft.treebank.statistics import LENGTH_BINS, get_length_bin
from udgraft.treebank.structure import Ancestry, is_tree

MAX_PATH_LENGTH = 4

_ARC_LENGTH_BINS = ("root", *LENGTH_BINS)

Label = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class WordReference:
    segment: Segment
    word_id: int  # within `segment`

    @property
    def word(self) -> Row:
        return self.segment.words[self.word_id - 1]

    @property
    def head(self) -> int:
        return self.segment.heads[self.word_id - 1]

    @property
    def head_form(self) -> str | None:
        """Return the form of the head, or None for the root word and for a missing head."""
        return None if self.head in (0, NO_HEAD) else self.segment.words[self.head - 1].form

    @property
    def sentence(self) -> Sentence:
        sentences = self.segment.sentences
        ends = list(accumulate(len(sentence.words) for sentence in sentences))
        return sentences[bisect_left(ends, self.word_id)]

    @property
    def arc_length_bin(self) -> str:
        return get_length_bin(abs(self.word_id - self.head)) if self.head else _ARC_LENGTH_BINS[0]


@dataclass(frozen=True, slots=True)
class Example:
    """A gold word and the aligned system word. One of them is None for an unaligned word."""

    system_index: int
    segments: tuple[Segment, Segment]  # gold, system
    gold: WordReference | None
    parsed: WordReference | None

    @property
    def reference(self) -> WordReference:
        reference = self.gold or self.parsed
        assert reference
        return reference

    @property
    def word_count(self) -> int:
        return max(len(segment.words) for segment in self.segments)


@dataclass
class ErrorCategory:
    """The counts of one label, with one example from each of the shortest sentences."""

    counts: list[Counter[str]]  # one for each system
    form_counts: Counter[str] = field(default_factory=Counter)  # of errors, over all systems
    examples: list[Example] = field(default_factory=list)

    def sum_counts(self, name: str) -> int:
        return sum(counts[name] for counts in self.counts)

    def add_error(self, example: Example, max_examples: int) -> None:
        self.counts[example.system_index]["errors"] += 1
        self.form_counts[normalize_form(example.reference.word.form)] += 1
        examples, sentence = self.examples, example.segments[0].sentences[0]
        is_shorter = examples and example.word_count < examples[-1].word_count
        if (len(examples) < max_examples or is_shorter) and all(
            other.segments[0].sentences[0] is not sentence for other in examples
        ):
            insort(examples, example, key=lambda other: other.word_count)
            del examples[max_examples:]


class ErrorAnalysis:
    """Error categories of several systems against the same gold trees, grouped in sections.

    The systems' tokens may differ, and their heads need not form trees. Each category counts
    `errors` and, depending on its section:

    - tags, relations: `gold`, `system` and `correct`; a correct relation needs the correct head;
    - gold_relations: `gold`, and how many have the correct `relation` or `head`;
    - arc_lengths: `gold`, how many have the correct `head` or `both`, `system` and `correct`;
    - tag_confusions, relation_confusions: errors whose gold label is the `first` or the `second`;
    - head_links, faults: no other count.
    """

    def __init__(
        self,
        gold: Sequence[Sentence],
        systems: Sequence[Iterable[Sentence]],
        *,
        subtypes: bool = True,
        max_examples: int = 2,
    ):
        self.subtypes, self._max_examples = subtypes, max_examples
        self.accumulators = [ScoreAccumulator() for _ in systems]
        self.invalid_tree_counts = [0] * len(systems)
        self._categories: defaultdict[str, defaultdict[Label, ErrorCategory]] = defaultdict(
            lambda: defaultdict(lambda: ErrorCategory([Counter() for _ in systems]))
        )
        for system_index, sentences in enumerate(systems):
            for segments in align_segments(gold, sentences, lenient=True):
                self._add_alignment(system_index, WordAlignment(*segments))

    def list_categories(self, section: str) -> list[tuple[Label, ErrorCategory]]:
        """Return the categories of `section` by descending frequency, or by arc length."""
        rows = self._categories[section].items()
        if section == "arc_lengths":
            return sorted(rows, key=lambda row: _ARC_LENGTH_BINS.index(row[0][0]))
        return sorted(
            rows, key=lambda row: (-row[1].sum_counts("gold"), -row[1].sum_counts("errors"), row[0])
        )

    def _add_alignment(self, system_index: int, alignment: WordAlignment) -> None:
        gold, system = segments = alignment.gold, alignment.system
        self.accumulators[system_index].add_alignment(alignment)
        self.invalid_tree_counts[system_index] += sum(not is_tree(s) for s in system.sentences)
        system_words = [
            (gold_id, WordReference(system, system_id))
            for system_id, gold_id in enumerate(alignment.gold_ids[1:-1], 1)
        ]
        by_gold_id, ancestry = dict(system_words), Ancestry(gold.heads)
        for gold_id in range(1, len(gold.words) + 1):
            pair = WordReference(gold, gold_id), by_gold_id.get(gold_id)
            self._add_word(Example(system_index, segments, *pair), alignment, ancestry)
        for gold_id, word in system_words:
            if gold_id == UNALIGNED:
                self._add_word(Example(system_index, segments, None, word), alignment, ancestry)

    def _add_word(self, example: Example, alignment: WordAlignment, ancestry: Ancestry) -> None:
        def add_counts(section: str, label: str, is_correct: bool, /, **flags: bool) -> None:
            self._add_counts(section, (label,), example, is_correct, **flags)

        gold, parsed = example.gold, example.parsed
        same_tag = same_relation = same_head = False
        if gold and parsed:
            tags = gold.word.upos, parsed.word.upos
            relations = self._get_relation(gold), self._get_relation(parsed)
            same_tag = self._compare_labels("tag_confusions", *tags, example)
            same_relation = self._compare_labels("relation_confusions", *relations, example)
            predicted_head = alignment.gold_ids[parsed.head]
            if not (same_head := predicted_head == gold.head):
                path = self._find_head_path(gold, parsed, predicted_head, ancestry)
                self._add_counts("head_links", path, example, False)
        elif gold:
            add_counts("faults", "gold word that the system lacks", False)
        else:
            add_counts("faults", "system word that gold lacks", False)
        same_arc = same_head and same_relation
        if gold:
            relation, length = self._get_relation(gold), gold.arc_length_bin
            add_counts("tags", gold.word.upos, same_tag, gold=True, correct=same_tag)
            add_counts("relations", relation, same_arc, gold=True, correct=same_arc)
            flags = {"gold": True, "head": same_head}
            add_counts("gold_relations", relation, same_arc, relation=same_relation, **flags)
            add_counts("arc_lengths", length, same_head, both=same_arc, **flags)
        if parsed:
            # An error that was counted under the gold label is not counted twice under it.
            add_counts("tags", parsed.word.upos, same_tag, system=True)
            add_counts("relations", self._get_relation(parsed), same_relation, system=True)
            if parsed.head == NO_HEAD:
                add_counts("faults", "word without a head", False)
            else:
                add_counts(
                    "arc_lengths", parsed.arc_length_bin, True, system=True, correct=same_head
                )

    def _add_counts(
        self, section: str, label: Label, example: Example, is_correct: bool, **flags: bool
    ) -> None:
        category = self._categories[section][label]
        counts = category.counts[example.system_index]
        for name, flag in flags.items():
            counts[name] += flag
        if not is_correct:
            category.add_error(example, self._max_examples)

    def _compare_labels(self, section: str, gold: str, predicted: str, example: Example) -> bool:
        """Return whether the labels are equal. Otherwise count a confusion, unless one is `_`."""
        if gold != predicted and BLANK not in (gold, predicted):
            pair, is_first = (min(gold, predicted), max(gold, predicted)), gold < predicted
            self._add_counts(section, pair, example, False, first=is_first, second=not is_first)
        return gold == predicted

    def _get_relation(self, reference: WordReference) -> str:
        return reference.word.deprel if self.subtypes else strip_subtype(reference.word.deprel)

    def _find_head_path(
        self, gold: WordReference, parsed: WordReference, predicted_head: int, ancestry: Ancestry
    ) -> Label:
        """Return the gold relations on the upward path between the gold and the predicted head."""
        if predicted_head == UNALIGNED:
            return ("(no head)" if parsed.head == NO_HEAD else "(a head that gold lacks)",)
        if not gold.head or not predicted_head:
            return ("(one is the root)",)
        for descendant, ancestor in ((gold.head, predicted_head), (predicted_head, gold.head)):
            if ancestry.is_ancestor(ancestor, descendant):
                path, node = list[str](), WordReference(gold.segment, descendant)
                while node.word_id != ancestor:
                    if len(path) == MAX_PATH_LENGTH:
                        return (f"(over {MAX_PATH_LENGTH} relations)",)
                    path.append(self._get_relation(node))
                    node = WordReference(gold.segment, node.head)
                return tuple(path)
        return ("(different branches)",)
