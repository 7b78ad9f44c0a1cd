"""A word order model: the probability that one tag heads another, by direction and distance.

Fitted to a teacher's parses of a whole text, it corrects the sentences in which the teacher
applies the word order of a source language.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import NDArray

from udgraft.treebank.labels import TAG_ORDER
from udgraft.trees.decode import ArcCells, ArcScores, decode_batch

ITERATION_COUNT = 3
DISTANCE_BIN_EDGES = (2, 3, 5, 8)  # The bins are 1, 2, 3-4, 5-7, and 8 or more.
PRIOR_ARCS, PRIOR_PAIRS = 0.1, 3.0  # Pseudo-counts for each pair type.

_IDS_BY_TAG = {tag: tag_id for tag_id, tag in enumerate(TAG_ORDER)}
_OTHER_TAG, _ROOT_TAG = len(TAG_ORDER), len(TAG_ORDER) + 1
# A pair type is (dependent tag, head tag, direction, distance bin).
_PAIR_TYPE_SHAPE = (_ROOT_TAG, _ROOT_TAG + 1, 2, len(DISTANCE_BIN_EDGES) + 1)
# A pair type's index is the sum of one term for each axis.
_PAIR_TYPES = np.arange(np.prod(_PAIR_TYPE_SHAPE)).reshape(_PAIR_TYPE_SHAPE)
_OFFSETS = np.arange(-DISTANCE_BIN_EDGES[-1], 1 + DISTANCE_BIN_EDGES[-1])
_BIN_BY_OFFSET = np.digitize(abs(_OFFSETS), DISTANCE_BIN_EDGES)
_TYPE_BY_OFFSET = _PAIR_TYPES[0, 0, (_OFFSETS > 0).astype(int), _BIN_BY_OFFSET]


@dataclass(frozen=True)
class WordOrderModel:
    log_probabilities: NDArray[np.float64]  # (pair types,): that a pair of this type is an arc

    @classmethod
    def fit(
        cls,
        tags: Sequence[Sequence[str]],
        teacher_scores: Sequence[NDArray[np.floating]],
        weight: float,
    ) -> Self:
        """Return a model fitted by hard EM, decoding `teacher_scores` plus `weight` times its own.

        `teacher_scores` holds each sentence's arc log-probabilities (n, n + 1).
        """
        cells = ArcCells.from_lengths([*map(len, tags)])
        types, arcs = (
            _get_pair_types([*chain(*tags)], cells),
            ArcScores.from_matrices(teacher_scores),
        )
        pair_counts = _count_pair_types(types[cells.heads != cells.dependents])
        log_probabilities = np.zeros(len(pair_counts))
        for _ in range(ITERATION_COUNT):
            scores = arcs._replace(values=arcs.values + weight * log_probabilities[types])
            arc_counts = _count_pair_types(types[arcs.row_offsets + decode_batch(scores, "eisner")])
            log_probabilities = np.log((arc_counts + PRIOR_ARCS) / (pair_counts + PRIOR_PAIRS))
        return cls(log_probabilities)

    def score_arcs(self, tags: Sequence[str]) -> NDArray[np.float64]:
        """Return arc log-scores (n, n + 1) for `tags`, with the root in column 0."""
        return self.score_cells(tags, ArcCells.from_lengths([len(tags)])).reshape(len(tags), -1)

    def score_cells(self, tags: Sequence[str], cells: ArcCells) -> NDArray[np.float64]:
        """Return the log-score of each of `cells`, whose words have `tags`."""
        return self.log_probabilities[_get_pair_types(tags, cells)]


def _get_pair_types(tags: Sequence[str], cells: ArcCells) -> NDArray[np.intp]:
    """Return the pair type index of each of `cells`. The root has distance 0."""
    tag_ids = np.array([*(_IDS_BY_TAG.get(tag, _OTHER_TAG) for tag in tags), _ROOT_TAG])
    offset_types = _TYPE_BY_OFFSET.take(cells.offsets + DISTANCE_BIN_EDGES[-1], mode="clip")
    dependent_types = _PAIR_TYPES[tag_ids[:-1], 0, 0, 0].take(cells.dependents)
    return dependent_types + _PAIR_TYPES[0, tag_ids, 0, 0].take(cells.heads) + offset_types


def _count_pair_types(pair_types: NDArray[np.intp]) -> NDArray[np.intp]:
    return np.bincount(pair_types, minlength=_PAIR_TYPES.size)
