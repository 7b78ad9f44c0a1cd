"""Tree decoders (Eisner, Chu-Liu/Edmonds) and head probabilities for matrices of arc scores."""

from collections.abc import Sequence
from itertools import pairwise, starmap
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from udgraft.kernels import compile_kernel
from udgraft.runs.defaults import Decoder

_MAX_SCORE = 1e30
_BLOCK_SIZE = 16  # Eisner's span ends are processed in blocks, so that chart rows stay cached.
_UNSET = -1


class ArcCells(NamedTuple):
    """The arc of each entry in `ArcScores.values`. Words are indexed across the sentences."""

    dependents: NDArray[np.int64]
    heads: NDArray[np.int64]  # -1 for the root
    offsets: NDArray[np.int64]  # the head's position minus the dependent's; 0 for the root

    @classmethod
    def from_lengths(cls, lengths: Sequence[int]) -> Self:
        counts = np.array(lengths, np.int64)
        row_lengths = np.repeat(1 + counts, counts)
        root_cells = row_lengths.cumsum() - row_lengths
        first_words = np.repeat(counts.cumsum() - counts, counts)
        dependents = np.repeat(np.arange(len(row_lengths)), row_lengths)
        heads = np.arange(len(dependents)) + np.repeat(first_words - root_cells - 1, row_lengths)
        offsets = heads - dependents
        heads[root_cells], offsets[root_cells] = -1, 0
        return cls(dependents, heads, offsets)

    @property
    def is_rightward(self) -> NDArray[np.bool_]:
        """Whether each head precedes its dependent, as the root does."""
        return self.heads < self.dependents


class ArcScores(NamedTuple):
    """The (n, n + 1) matrices of log-scores of several sentences, flattened and concatenated."""

    values: NDArray[np.floating]
    word_offsets: NDArray[np.int64]  # (1 + sentences,) the number of words before each sentence

    @classmethod
    def from_matrices(cls, matrices: Sequence[NDArray[np.floating]]) -> Self:
        return cls(np.concatenate(matrices, axis=None), np.cumsum([0, *map(len, matrices)]))

    @property
    def spans(self) -> list[slice]:
        """The rows of each sentence in an array that has a row for each word."""
        return [*starmap(slice, pairwise(self.word_offsets.tolist()))]

    @property
    def row_offsets(self) -> NDArray[np.int64]:
        """The (words,) index in `values` of each word's first score."""
        lengths = np.diff(self.word_offsets)
        row_lengths = np.repeat(1 + lengths, lengths)
        return row_lengths.cumsum() - row_lengths

    def split_matrices(self) -> list[NDArray[Any]]:
        """Return a view of each sentence's matrix."""
        starts = self.row_offsets[self.word_offsets[:-1]].tolist()
        return [
            self.values[start : start + length * (1 + length)].reshape(length, -1)
            for start, length in zip(starts, np.diff(self.word_offsets).tolist(), strict=True)
        ]


def decode(arcs: NDArray[np.floating], decoder: Decoder) -> NDArray[np.int64]:
    """Return the heads (n,) of the highest-scoring single-root tree, as CoNLL-U word IDs.

    `arcs` (n, n + 1) holds log-scores, [dependent, head], with the root in column 0; self-loops
    are ignored. The result is always a tree, with as few arcs of score -inf or NaN as possible.
    The `decoder` "eisner" considers only projective trees.
    """
    length = len(arcs)
    if arcs.shape != (length, length + 1):
        raise ValueError(f"arcs has shape {arcs.shape}, not (n, n + 1)")
    if not length:
        return np.empty(0, np.int64)
    return decode_batch(ArcScores.from_matrices([arcs]), decoder)


def decode_batch(arcs: ArcScores, decoder: Decoder) -> NDArray[np.int64]:
    """Return the concatenated results of `decode` for the sentences of `arcs`."""
    is_projective = {"mst": False, "eisner": True}[decoder]
    return _decode_trees(arcs.values.astype(np.float64), arcs.word_offsets, is_projective)


def compute_head_probabilities(arcs: ArcScores, heads: NDArray[np.integer]) -> NDArray[np.float64]:
    """Return the softmax probability (words,) of each of `heads` in its row of `arcs`."""
    scores, starts = arcs.values.astype(np.float64), arcs.row_offsets
    first_words = np.repeat(arcs.word_offsets[:-1], np.diff(arcs.word_offsets))
    scores[starts + 1 + np.arange(len(heads)) - first_words] = -np.inf  # The self-loops.
    # An unsmoothed model can score every head of a word as -inf.
    maxima = np.nan_to_num(np.maximum.reduceat(scores, starts), neginf=0)
    weights = np.exp(scores - np.repeat(maxima, np.diff(starts, append=len(scores))))
    return weights[starts + heads] / np.maximum(np.add.reduceat(weights, starts), 1)


@compile_kernel()
def _decode_trees(
    values: NDArray[np.float64], word_offsets: NDArray[np.int64], is_projective: bool
) -> NDArray[np.int64]:
    """Return the heads for the fields of an `ArcScores`. `values` is overwritten."""
    heads, cell = np.empty(word_offsets[-1], np.int64), 0
    for index in range(len(word_offsets) - 1):
        start, length = word_offsets[index], word_offsets[index + 1] - word_offsets[index]
        cells = values[cell : cell + length * (length + 1)]
        cell += len(cells)
        _make_finite(cells, length)
        scores = cells.reshape(length, length + 1)
        tree = decode_projective_tree(scores) if is_projective else decode_spanning_tree(scores)
        for word in range(length):
            heads[start + word] = tree[word]
    return heads


@compile_kernel()
def _make_finite(cells: NDArray[np.float64], length: int) -> None:
    """Replace the self-loops and the non-finite values in a flattened (n, n + 1) matrix."""
    for word in range(length):
        cells[word * (length + 2) + 1] = 0
    max_magnitude, is_finite = 0.0, True
    for index in range(len(cells)):
        if abs(cells[index]) < np.inf:
            cells[index] = min(max(cells[index], -_MAX_SCORE), _MAX_SCORE)
            max_magnitude = max(max_magnitude, abs(cells[index]))
        else:
            is_finite = False
    # This exceeds the sum of all other arcs; a larger penalty would lose their precision.
    penalty = 2 * length * (max_magnitude + 1)
    for index in range(0 if is_finite else len(cells)):
        if not abs(cells[index]) < np.inf:
            cells[index] = penalty if cells[index] > 0 else -penalty


@compile_kernel()
def decode_projective_tree(scores: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return the heads (n,) for finite `scores` (n, n + 1), by Eisner's (1996) O(n³) algorithm.

    `incomplete[head, dependent]` and `complete[head, end]` score the two types of span.
    `transposed` is the transpose of `complete`, so that every search reads two contiguous rows.
    """
    length = len(scores)
    incomplete = np.empty((length, length))
    complete = np.empty((length, length))
    transposed = np.empty((length, length))
    for word in range(length):
        complete[word, word] = transposed[word, word] = 0
    for block in range(1, length, _BLOCK_SIZE):
        stop = min(block + _BLOCK_SIZE, length)
        for i in range(stop - 2, -1, -1):
            for j in range(max(block, i + 1), stop):
                inner, rightward, leftward = complete[j, i + 1], -np.inf, -np.inf
                # Unsigned indices need no wraparound, and three maxima hide each other's latency.
                for k in range(np.uint32(i + 1), np.uint32(j)):
                    inner = max(inner, complete[i, k] + complete[j, k + 1])
                    rightward = max(rightward, incomplete[i, k] + transposed[j, k])
                    leftward = max(leftward, incomplete[j, k] + transposed[i, k])
                incomplete[i, j] = inner + scores[j, i + 1]
                incomplete[j, i] = inner + scores[i, j + 1]
                complete[i, j] = transposed[j, i] = max(rightward, incomplete[i, j])
                complete[j, i] = transposed[i, j] = max(leftward, incomplete[j, i])

    root, best_score = 0, -np.inf
    for word in range(length):
        score = scores[word, 0] + transposed[0, word] + transposed[length - 1, word]
        if score > best_score:
            root, best_score = word, score

    # The best tree uses only n split points, so recomputing them is cheaper than backpointers.
    heads = np.empty(length, np.int64)
    heads[root] = 0
    stack = [(root, 0), (root, length - 1)]
    while stack:
        head, end = stack.pop()
        if head == end:
            continue
        dependent = head + 1 if head < end else end
        while incomplete[head, dependent] + transposed[end, dependent] < complete[head, end]:
            dependent += 1
        heads[dependent] = head + 1
        i, j = (head, dependent) if head < end else (dependent, head)
        split, best_score = i, -np.inf
        for candidate in range(i, j):
            score = complete[i, candidate] + complete[j, candidate + 1]
            if score > best_score:
                split, best_score = candidate, score
        stack.append((dependent, end))
        stack.append((i, split))
        stack.append((j, split + 1))
    return heads


@compile_kernel()
def decode_spanning_tree(scores: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return the heads (n,) for finite `scores` (n, n + 1), which are overwritten.

    This is Chu-Liu/Edmonds in Tarjan's (1977) O(n²) form. Nodes 0 to n - 1 are words, and later
    nodes are contracted cycles. The root is selected only once a single node contains every word,
    which is equivalent to an infinite penalty on root arcs and yields exactly one.
    """
    length = len(scores)
    # A contracted cycle reuses one member's row of `scores`; `targets` has each arc's dependent.
    row_by_node = np.empty(2 * length, np.int64)
    targets = np.empty((length, length + 1), np.int32)
    node_by_word = np.empty(length, np.int64)
    cycle_by_node = np.empty(2 * length, np.int64)
    best_heads = np.empty(2 * length, np.int64)
    best_targets = np.empty(2 * length, np.int64)
    for word in range(length):
        row_by_node[word] = node_by_word[word] = word
        targets[word] = word
    cycle_by_node[:] = best_heads[:] = _UNSET

    # Follow each node's best incoming arc. Reaching a visited node closes a cycle.
    node, node_count = 0, length
    while True:
        row = row_by_node[node]
        head, best_score = 0, -np.inf
        for word in range(length):
            if node_by_word[word] != node and scores[row, word + 1] > best_score:
                head, best_score = word + 1, scores[row, word + 1]
        best_heads[node], best_targets[node] = head, targets[row, head]
        if head == 0:
            break
        for column in range(length + 1):
            scores[row, column] -= best_score  # The reduced score of each alternative arc.
        node = node_by_word[head - 1]
        if best_heads[node] == _UNSET:
            continue

        while cycle_by_node[node] == _UNSET:
            cycle_by_node[node] = node_count
            for column in range(length + 1):
                if scores[row_by_node[node], column] > scores[row, column]:
                    scores[row, column] = scores[row_by_node[node], column]
                    targets[row, column] = targets[row_by_node[node], column]
            node = node_by_word[best_heads[node] - 1]
        for word in range(length):
            if cycle_by_node[node_by_word[word]] == node_count:
                node_by_word[word] = node_count
        node, row_by_node[node_count] = node_count, row
        node_count += 1

    # Expand cycles from the outermost. An incoming arc replaces those of the nodes that it enters.
    heads = np.empty(length, np.int64)
    for node in range(node_count - 1, -1, -1):
        if best_heads[node] != _UNSET:
            inner_node = best_targets[node]
            heads[inner_node] = best_heads[node]
            while inner_node != node:
                best_heads[inner_node] = _UNSET
                inner_node = cycle_by_node[inner_node]
    return heads
