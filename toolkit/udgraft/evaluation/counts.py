"""The scorer's counts for each gold sentence, which are the input of the bootstrap."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from udgraft.evaluation.scores import (
    METRICS,
    UNALIGNED,
    UNIT_BY_METRIC,
    WORD_METRICS,
    SystemWord,
    WordAlignment,
    count_content_words,
    find_shared_spans,
)
from udgraft.evaluation.segments import Segment, align_segments, compute_word_spans
from udgraft.treebank.sentence import Sentence

_UNITS = ("Tokens", "Sentences", "Words", "Content")
_COLUMNS = (
    *WORD_METRICS, "MLAS", "Tokens", "Sentences",
    *(f"{side} {unit}" for side in ("gold", "system") for unit in _UNITS),
)  # fmt: skip
_COLUMN_INDICES = {
    metric: [_COLUMNS.index(column) for column in (metric, f"gold {unit}", f"system {unit}")]
    for metric, unit in UNIT_BY_METRIC.items()
}


def sentence_counts(
    gold: Iterable[Sentence],
    system: Iterable[Sentence],
    *,
    lenient: bool = False,
    subtypes: bool = False,
) -> NDArray[np.int32]:
    """Return the correct, gold and system counts, with shape (gold sentences, `METRICS`, 3).

    They sum to the counts of `score`. An aligned word counts in the sentence of its gold word. An
    unaligned word, a token or a sentence counts in the gold sentence in which it starts.
    """
    return count_by_sentence(align_segments(gold, system, lenient=lenient), METRICS, subtypes)[0]


def count_by_sentence(
    segments: Iterable[tuple[Segment, Segment]], metrics: Sequence[str], subtypes: bool = False
) -> tuple[NDArray[np.int32], set[str]]:
    """Return counts with shape (gold sentences, `metrics`, 3), and the relations in `segments`."""
    counts, relations = array("i"), set[str]()
    for gold, system in segments:
        alignment = WordAlignment(gold, system)
        relations.update(alignment.gold_relations, alignment.system_relations)
        for row in _compute_rows(alignment, subtypes):
            counts.extend(row)
    matrix = np.array(counts, np.int32).reshape(-1, len(_COLUMNS))
    return matrix[:, [_COLUMN_INDICES[metric] for metric in metrics]], relations


def _compute_rows(alignment: WordAlignment, subtypes: bool) -> Iterator[tuple[int, ...]]:
    """Yield the values of `_COLUMNS` for each gold sentence of `alignment`."""
    gold, system = alignment.gold, alignment.system
    ends = gold.sentence_ends
    word_ends = list(accumulate(len(sentence.words) for sentence in gold.sentences))
    gold_token_ends, system_token_ends = gold.compute_token_ends(), system.compute_token_ends()
    system_words = _group_system_words(alignment, word_ends)
    correct_counts = [alignment.count_correct_words(words, subtypes) for words in system_words]
    gold_relations = [alignment.gold_relations[a:b] for a, b in pairwise([0, *word_ends])]
    columns = (
        _count_in_bins(alignment.find_mlas_correct_ids(), word_ends),
        _count_in_bins(find_shared_spans(gold_token_ends, system_token_ends), ends),
        _count_in_bins(find_shared_spans(ends, system.sentence_ends), ends),
        _count_in_bins(gold_token_ends, ends),
        [1] * len(ends),
        map(len, gold_relations),
        map(count_content_words, gold_relations),
        _count_span_starts(system_token_ends, ends),
        _count_span_starts(system.sentence_ends, ends),
        map(len, system_words),
        [count_content_words([word[-1] for word in words]) for words in system_words],
    )
    for correct, *other_counts in zip(correct_counts, *columns, strict=True):
        yield (*correct, *other_counts)


def _group_system_words(alignment: WordAlignment, word_ends: list[int]) -> list[list[SystemWord]]:
    words = alignment.iterate_system_words()
    if len(word_ends) == 1:
        return [list(words)]
    by_sentence: list[list[SystemWord]] = [[] for _ in word_ends]
    for word, span in zip(words, compute_word_spans(alignment.system), strict=True):
        if (gold_id := word[0]) == UNALIGNED:
            by_sentence[bisect_right(alignment.gold.sentence_ends, span.start)].append(word)
        else:
            by_sentence[bisect_left(word_ends, gold_id)].append(word)
    return by_sentence


def _count_in_bins(positions: list[int], bin_ends: list[int]) -> list[int]:
    """Return a histogram of the 1-based `positions` over bins with the inclusive `bin_ends`."""
    if len(bin_ends) == 1:
        return [len(positions)]
    counts = [0] * len(bin_ends)
    for position in positions:
        counts[bisect_left(bin_ends, position)] += 1
    return counts


def _count_span_starts(span_ends: list[int], bin_ends: list[int]) -> list[int]:
    return _count_in_bins([1, *(end + 1 for end in span_ends[:-1])], bin_ends)
