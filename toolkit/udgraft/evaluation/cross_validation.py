"""Folds for cross-validation on a few gold sentences, and the scores of their predictions."""

import random
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from udgraft.evaluation.counts import sentence_counts
from udgraft.evaluation.scores import METRICS
from udgraft.evaluation.significance import bootstrap
from udgraft.treebank.sampling import get_unspaced_text
from udgraft.treebank.sentence import Sentence

FOLD_COUNT = 4
MIN_SENTENCE_COUNT = 2 * FOLD_COUNT
# Once the folds have this many words, another would cost much and narrow the interval little.
SUFFICIENT_WORD_COUNT = 1000
REPORTED_METRICS = ("UPOS", "UAS", "LAS")
BOOTSTRAP_SAMPLE_COUNT = 2000


class MetricEstimate(BaseModel):
    """Percentages on the same held-out sentences, before and after training on the others."""

    before: float
    after: float
    interval: tuple[float, float]  # 95%, of `after`


def plan_folds(sentences: Sequence[Sentence], seed: int) -> list[list[int]]:
    """Return disjoint lists of indices to hold out, or [] if there are too few `sentences`.

    A fold has about 1 / `FOLD_COUNT` of them, and every copy of a repeated text.
    """
    indices_by_text = defaultdict(list)
    for index, sentence in enumerate(sentences):
        indices_by_text[get_unspaced_text(sentence).casefold()].append(index)
    groups = [*indices_by_text.values()]
    if len(groups) < MIN_SENTENCE_COUNT:
        return []
    random.Random(seed).shuffle(groups)
    folds, word_count = [], 0
    for start in range(FOLD_COUNT):
        if word_count < SUFFICIENT_WORD_COUNT:
            folds.append([index for group in groups[start::FOLD_COUNT] for index in group])
            word_count += sum(len(sentences[index].words) for index in folds[-1])
    return folds


def estimate_metrics(
    gold: Sequence[Sentence], before: Sequence[Sentence], after: Sequence[Sentence]
) -> dict[str, MetricEstimate]:
    """Return each of the `REPORTED_METRICS` of two parses of the `gold` sentences."""
    # (sentences, metrics, systems, 3)
    counts = np.stack([sentence_counts(gold, system) for system in (before, after)], axis=2)
    estimates = {}
    for name in REPORTED_METRICS:
        samples = bootstrap([counts[:, METRICS.index(name)]], BOOTSTRAP_SAMPLE_COUNT)
        result = samples.compare(0, 1)
        estimates[name] = MetricEstimate(
            before=result.a, after=result.b, interval=result.b_interval
        )
    return estimates
