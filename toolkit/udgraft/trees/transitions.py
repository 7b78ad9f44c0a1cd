"""The arc-standard and arc-eager transition systems (Nivre 2008), vectorized over sentences.

Word indices start at 1, and 0 means no word. The root is not on the stack: the only word left
without a head becomes the root. Legal transitions always yield a single-root projective tree.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

TransitionSystem = Literal["arc-standard", "arc-eager"]
IntegerArray = NDArray[np.int64]

SHIFT, LEFT, RIGHT, REDUCE = TRANSITIONS = range(4)


class DecisionBatch(NamedTuple):
    """The non-terminal configurations of a batch, each of which needs a transition."""

    sentence_indices: IntegerArray  # (decisions,)
    word_indices: IntegerArray  # (decisions, 3): the two ends of a possible arc, and the next word
    is_legal: NDArray[np.bool_]  # (decisions, TRANSITIONS)


class Configurations:
    """The stack, buffer and arcs of each sentence in a batch."""

    def __init__(self, system: TransitionSystem, lengths: Sequence[int]):
        self._is_eager, self._lengths = system == "arc-eager", np.array(lengths)
        self.heads = np.zeros((len(lengths), 1 + max(lengths)), np.int64)  # 0 until assigned
        # Two sentinel zeros make the top two stack entries always readable.
        self._stack = np.zeros((len(lengths), 2 + max(lengths)), np.int64)
        self._stack_size = np.zeros(len(lengths), np.int64)
        self._headless_count = np.zeros(len(lengths), np.int64)  # among the words on the stack
        self._buffer_start = np.ones(len(lengths), np.int64)

    def get_decisions(self) -> DecisionBatch:
        """Return the features and legal transitions of the configurations that are not terminal."""
        rows = np.flatnonzero((self._buffer_start <= self._lengths) | (self._headless_count > 1))
        size, start, length = self._stack_size[rows], self._buffer_start[rows], self._lengths[rows]
        below_top, top = self._stack[rows, size], self._stack[rows, size + 1]
        first, second = (np.where(word <= length, word, 0) for word in (start, start + 1))
        if not self._is_eager:
            words, is_legal = (below_top, top, first), (first > 0, size > 1, size > 1, size < 0)
        else:
            # Consuming the last word must leave exactly one word without a head.
            is_last, has_head = second == 0, self.heads[rows, top] > 0
            words = top, first, second
            is_legal = (
                ~is_last | (size == 0),
                (size > 0) & ~has_head,
                (size > 0) & (~is_last | (self._headless_count[rows] == 1)),
                has_head,
            )
        return DecisionBatch(rows, np.stack(words, axis=1), np.stack(is_legal, axis=1))

    def apply_transitions(self, decisions: DecisionBatch, transitions: IntegerArray) -> None:
        rows, (left, right, _) = decisions.sentence_indices, decisions.word_indices.T
        is_left, is_right = transitions == LEFT, transitions == RIGHT
        self.heads[rows[is_left], left[is_left]] = right[is_left]
        self.heads[rows[is_right], right[is_right]] = left[is_right]
        if self._is_eager:
            is_push = (transitions == SHIFT) | is_right
            self._headless_count[rows] += (transitions == SHIFT).astype(int) - is_left
        else:
            is_push = transitions == SHIFT
            self._headless_count[rows] += np.where(is_push, 1, -1)
            self._stack[rows[is_left], self._stack_size[rows[is_left]]] = right[is_left]
        self._stack_size[rows] += np.where(is_push, 1, -1)
        push_rows = rows[is_push]
        self._stack[push_rows, self._stack_size[push_rows] + 1] = self._buffer_start[push_rows]
        self._buffer_start[push_rows] += 1


def run_transition_system(
    system: TransitionSystem,
    lengths: Sequence[int],
    choose_transitions: Callable[[DecisionBatch], IntegerArray],
) -> list[IntegerArray]:
    """Return each sentence's heads. `choose_transitions` must return legal transitions."""
    state = Configurations(system, lengths)
    while len((decisions := state.get_decisions()).sentence_indices):
        state.apply_transitions(decisions, choose_transitions(decisions))
    return [heads[1 : 1 + length] for heads, length in zip(state.heads, lengths, strict=True)]


class Oracle:
    """A static oracle for projective `trees`, which records its decisions and transitions."""

    def __init__(self, system: TransitionSystem, trees: Sequence[IntegerArray]):
        self.decisions: list[DecisionBatch] = []
        self.transitions: list[IntegerArray] = []
        self._is_eager = system == "arc-eager"
        self._gold_heads = np.full((len(trees), 1 + max(map(len, trees))), -1)
        # The number of each word's left and right dependents that are not yet attached.
        self._pending_counts = np.zeros((2, *self._gold_heads.shape), np.int64)
        for row, heads in enumerate(trees):
            self._gold_heads[row, 1 : 1 + len(heads)] = np.where(heads > 0, heads, -1)
            follows_head = np.arange(1, 1 + len(heads)) > heads
            np.add.at(self._pending_counts[:, row], (follows_head.astype(int), heads), 1)

    def __call__(self, decisions: DecisionBatch) -> IntegerArray:
        rows, (left, right, _) = decisions.sentence_indices, decisions.word_indices.T
        head = self._gold_heads[rows, right]
        is_left, is_right = self._gold_heads[rows, left] == right, head == left
        if self._is_eager:
            is_reduce = ((head > 0) & (head < left)) | (self._pending_counts[0, rows, right] > 0)
            transitions = np.select([is_left, is_right, is_reduce], [LEFT, RIGHT, REDUCE], SHIFT)
        else:
            is_right &= self._pending_counts[1, rows, right] == 0
            transitions = np.select([is_left, is_right], [LEFT, RIGHT], SHIFT)
        self._pending_counts[0, rows, right] -= transitions == LEFT
        self._pending_counts[1, rows, left] -= transitions == RIGHT
        self.decisions.append(decisions)
        self.transitions.append(transitions)
        return transitions


def projectivize_tree(heads: IntegerArray) -> IntegerArray:
    """Return projective heads, by repeatedly lifting the shortest non-projective arc in `heads`.

    These are the lifts of Nivre and Nilsson (2005), without their label encoding.
    """
    parent, nodes = np.append(0, heads), np.arange(1 + len(heads))
    while True:
        left, right = np.minimum(nodes, parent)[:, None], np.maximum(nodes, parent)[:, None]
        dominates = nodes[:, None] == nodes  # [ancestor, descendant]
        ancestors = parent
        while ancestors.any():
            dominates[ancestors, nodes] = True
            ancestors = parent[ancestors]
        dominates[0] = True
        is_non_projective = ((left < nodes) & (nodes < right) & ~dominates[parent]).any(axis=1)
        if not is_non_projective.any():
            return parent[1:]
        word = np.where(is_non_projective, abs(nodes - parent), len(nodes)).argmin()
        parent[word] = parent[parent[word]]
