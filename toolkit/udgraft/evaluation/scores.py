"""The metrics of the CoNLL 2018 shared task (Zeman et al., 2018)."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from udgraft.evaluation.segments import (
    Segment,
    align_segments,
    align_words,
    have_same_tokenization,
    normalize_nfd,
)
from udgraft.io.logging import log_warning
from udgraft.treebank.labels import (
    FUNCTION_RELATIONS,
    RELATIONS,
    find_non_ud_relations,
)
from udgraft.treebank.sentence import BLANK, Row, Sentence, strip_subtype

FULL_LAS = "FullLAS"  # LAS on whole relation labels; not an official metric
# The unit that the denominators of each metric count.
UNIT_BY_METRIC = {
    **{unit: unit for unit in ("Tokens", "Sentences", "Words")},
    **dict.fromkeys(("UPOS", "XPOS", "UFeats", "AllTags", "Lemmas", "UAS", "LAS"), "Words"),
    **dict.fromkeys(("CLAS", "MLAS", "BLEX"), "Content"),
    FULL_LAS: "Words",
}
METRICS = tuple(metric for metric in UNIT_BY_METRIC if metric != FULL_LAS)
# The metrics that one word decides. MLAS also depends on the word's dependents.
WORD_METRICS = (
    "Words", "UPOS", "XPOS", "UFeats", "AllTags", "Lemmas", "UAS", "LAS", "CLAS", "BLEX", FULL_LAS,
)  # fmt: skip
UNALIGNED = -1

_CONTENT_RELATIONS = RELATIONS - FUNCTION_RELATIONS - {"punct"}
# The features that were universal in 2018. Adding later ones would change published scores.
UNIVERSAL_FEATURES = frozenset({
    "Abbr", "Animacy", "Aspect", "Case", "Definite", "Degree", "Evident", "Foreign", "Gender",
    "Mood", "NumType", "Number", "Person", "Polarity", "Polite", "Poss", "PronType", "Reflex",
    "Tense", "VerbForm", "Voice",
})  # fmt: skip
_MAX_LISTED_RELATIONS = 6

_strip_subtype = lru_cache(maxsize=1024)(strip_subtype)

SystemWord = tuple[int, Row, int, str]  # gold ID, row, head, relation without subtype


@dataclass(frozen=True, slots=True)
class Score:
    """The counts of one metric, with ratios in percent. Adding scores pools their counts."""

    correct: int = 0
    gold: int = 0
    system: int = 0
    aligned: int | None = None  # None for Tokens, Sentences and Words

    @property
    def precision(self) -> float:
        return _compute_percentage(self.correct, self.system)

    @property
    def recall(self) -> float:
        return _compute_percentage(self.correct, self.gold)

    @property
    def f1(self) -> float:
        return _compute_percentage(2 * self.correct, self.gold + self.system)

    @property
    def aligned_accuracy(self) -> float | None:
        """Return the accuracy on aligned words, which excludes tokenisation errors."""
        return None if self.aligned is None else _compute_percentage(self.correct, self.aligned)

    def get_percentages(self) -> dict[str, float]:
        """Return precision, recall, F1 and any aligned accuracy, under their JSON keys."""
        percentages = {"precision": self.precision, "recall": self.recall, "f1": self.f1}
        if self.aligned_accuracy is not None:
            percentages["aligned_accuracy"] = self.aligned_accuracy
        return percentages

    def __add__(self, other: Score) -> Score:
        aligned = [score.aligned for score in (self, other) if score.aligned is not None]
        return Score(
            self.correct + other.correct,
            self.gold + other.gold,
            self.system + other.system,
            sum(aligned) if aligned else None,
        )


def score(
    gold: Iterable[Sentence],
    system: Iterable[Sentence],
    *,
    lenient: bool = False,
    subtypes: bool = False,
) -> dict[str, Score]:
    """Return a `Score` for each of `METRICS`, reading `gold` and `system` as streams.

    Their token and sentence boundaries may differ. Raise `InputError` unless they are trees over
    the same text. With `lenient`, the heads of `system` need not form trees, and a missing head is
    incorrect. With `subtypes`, `nmod:poss` differs from `nmod`.
    """
    accumulator = ScoreAccumulator(subtypes)
    for segments in align_segments(gold, system, lenient=lenient):
        accumulator.add_alignment(WordAlignment(*segments))
    return accumulator.compute_scores()


class WordAlignment:
    """The word alignment of a gold segment and a system segment."""

    def __init__(self, gold: Segment, system: Segment):
        self.gold, self.system = gold, system
        self.gold_relations = [_strip_subtype(word.deprel) for word in gold.words]
        self.system_relations = [_strip_subtype(word.deprel) for word in system.words]
        self.is_identity = have_same_tokenization(gold, system)
        if self.is_identity:
            self.gold_ids = list(range(len(gold.words) + 1))  # indexed by system ID
        else:
            self.gold_ids = [0] + [UNALIGNED] * len(system.words)
            for gold_id, system_id in align_words(gold, system):
                self.gold_ids[system_id] = gold_id
        self.gold_ids.append(UNALIGNED)  # so that gold_ids[NO_HEAD] is UNALIGNED
        self.aligned_content_count = 0
        self._mlas_candidates: set[int] = set()  # gold IDs with correct LAS, UPOS and UFeats

    def iterate_system_words(self) -> Iterable[SystemWord]:
        gold_ids, system = self.gold_ids[1:-1], self.system
        return zip(gold_ids, system.words, system.heads, self.system_relations, strict=True)

    def count_correct_words(
        self, system_words: Iterable[SystemWord], subtypes: bool
    ) -> tuple[int, ...]:
        """Return the number of correct `system_words` for each of `WORD_METRICS`."""
        # This is the scorer's hot loop, so it makes one pass and counts in local variables.
        gold, gold_relations, gold_ids = self.gold, self.gold_relations, self.gold_ids
        mlas_candidates = self._mlas_candidates
        words = upos = xpos = ufeats = all_tags = lemmas = uas = las = clas = blex = full_las = 0
        content_count = 0
        for gold_id, word, head, relation in system_words:
            if gold_id == UNALIGNED:
                continue
            gold_word, gold_relation = gold.words[gold_id - 1], gold_relations[gold_id - 1]
            same_upos = word.upos == gold_word.upos
            same_xpos = word.xpos == gold_word.xpos or _are_equal_in_nfd(word.xpos, gold_word.xpos)
            same_feats = word.feats == gold_word.feats or (
                _filter_features(word.feats) == _filter_features(gold_word.feats)
            )
            same_lemma = gold_word.lemma in (word.lemma, BLANK) or (
                _are_equal_in_nfd(word.lemma, gold_word.lemma)
            )
            is_content = gold_relation in _CONTENT_RELATIONS
            words += 1
            upos += same_upos
            xpos += same_xpos
            ufeats += same_feats
            all_tags += same_upos and same_xpos and same_feats
            lemmas += same_lemma
            content_count += is_content
            if gold_ids[head] != gold.heads[gold_id - 1]:
                continue
            uas += 1
            if word.deprel == gold_word.deprel:
                full_las += 1
            elif subtypes or relation != gold_relation:
                continue
            las += 1
            if is_content:
                clas += 1
                blex += same_lemma
            if same_upos and same_feats:
                mlas_candidates.add(gold_id)
        self.aligned_content_count += content_count
        return words, upos, xpos, ufeats, all_tags, lemmas, uas, las, clas, blex, full_las

    def find_mlas_correct_ids(self) -> list[int]:
        """Return the gold IDs that are correct by MLAS. Call `count_correct_words` first."""
        candidates, gold_ids = self._mlas_candidates, self.gold_ids
        # A missing, extra or incorrect function word also makes its head incorrect.
        excluded = {
            self.gold.heads[index]
            for index, relation in enumerate(self.gold_relations)
            if relation in FUNCTION_RELATIONS and index + 1 not in candidates
        } | {
            gold_ids[self.system.heads[index]]
            for index, relation in enumerate(self.system_relations)
            if relation in FUNCTION_RELATIONS and gold_ids[index + 1] not in candidates
        }
        return [
            i for i in candidates - excluded if self.gold_relations[i - 1] in _CONTENT_RELATIONS
        ]


class ScoreAccumulator:
    """Running counts over the segments of a file, and the set of relations in them."""

    def __init__(self, subtypes: bool = False):
        self.relations: set[str] = set()  # without subtypes
        self._subtypes = subtypes
        self._correct: Counter[str] = Counter()  # by metric; the others are by unit
        self._gold: Counter[str] = Counter()
        self._system: Counter[str] = Counter()
        self._aligned_content_count = 0

    def add_alignment(self, alignment: WordAlignment) -> None:
        gold, system, correct = alignment.gold, alignment.system, self._correct
        self._add_units(gold, alignment.gold_relations, self._gold)
        self._add_units(system, alignment.system_relations, self._system)
        if alignment.is_identity:
            correct["Tokens"] += len(gold.tokens)
        else:
            token_ends = gold.compute_token_ends(), system.compute_token_ends()
            correct["Tokens"] += len(find_shared_spans(*token_ends))
        correct["Sentences"] += len(find_shared_spans(gold.sentence_ends, system.sentence_ends))
        counts = alignment.count_correct_words(alignment.iterate_system_words(), self._subtypes)
        for metric, count in zip(WORD_METRICS, counts, strict=True):
            correct[metric] += count
        correct["MLAS"] += len(alignment.find_mlas_correct_ids())
        self._aligned_content_count += alignment.aligned_content_count

    def compute_scores(self, metrics: Iterable[str] = METRICS) -> dict[str, Score]:
        aligned = {"Words": self._correct["Words"], "Content": self._aligned_content_count}
        scores = {}
        for metric in metrics:
            unit = UNIT_BY_METRIC[metric]
            counts = self._correct[metric], self._gold[unit], self._system[unit]
            scores[metric] = Score(*counts, None if metric == unit else aligned[unit])
        return scores

    def _add_units(self, segment: Segment, relations: list[str], totals: Counter[str]) -> None:
        totals["Tokens"] += len(segment.tokens)
        totals["Sentences"] += len(segment.sentences)
        totals["Words"] += len(segment.words)
        totals["Content"] += count_content_words(relations)
        self.relations.update(relations)


def check_ud_relations(relations: Iterable[str], metric_name: str = FULL_LAS) -> list[str]:
    """Return the `relations` that UD does not define, and log a warning if there are any."""
    if unknown := find_non_ud_relations(relations):
        names = ", ".join(map(repr, unknown[:_MAX_LISTED_RELATIONS]))
        log_warning(
            f"DEPREL has relations that are not UD relations: {names}"
            f"{', ...' * (len(unknown) > _MAX_LISTED_RELATIONS)}. The official LAS ignores the "
            f"text after a colon, and CLAS, MLAS and BLEX skip these words; {metric_name} "
            "compares full relations"
        )
    return unknown


def count_content_words(relations: Iterable[str]) -> int:
    return sum(map(_CONTENT_RELATIONS.__contains__, relations))


def find_shared_spans(gold_ends: list[int], system_ends: list[int]) -> list[int]:
    """Return the end offsets of the spans that two partitions of the same text have in common."""
    if gold_ends == system_ends:
        return gold_ends
    spans = set(pairwise([0, *gold_ends])).intersection(pairwise([0, *system_ends]))
    return [end for _, end in spans]


def _compute_percentage(numerator: int, denominator: int) -> float:
    return 100 * (numerator / denominator) if denominator else 0.0


def _are_equal_in_nfd(first: str, second: str) -> bool:
    return normalize_nfd(first) == normalize_nfd(second)


@lru_cache(maxsize=16_384)
def _filter_features(feats: str) -> tuple[str, ...]:
    features = sorted(normalize_nfd(feats).split("|"))
    return tuple(feature for feature in features if feature.partition("=")[0] in UNIVERSAL_FEATURES)
