"""A rank's table of distinct word pairs, and its sentences as SIMD batches that index the table.

A cell is a pair of positions in a sentence, including the root: (0, 1), (0, 2), (1, 2), and so on.
A group is LANES sentences that the inside-outside kernel processes together, the longest first.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from udgraft.distributed.process_group import ProcessGroup
from udgraft.em.corpus import NO_HEAD, NO_SENTENCE, EmCorpus
from udgraft.em.model import ROOT, encode_pair, find_keys
from udgraft.kernels import compile_kernel
from udgraft.trees.simd import LANES, prefetch_row

_WORDS_PER_CHUNK = 2**12  # The pairs of this many words can be sorted within the CPU cache.
_WORD_PREFETCH_DISTANCE, _CELL_PREFETCH_DISTANCE = 4, 64
_ARCS_PER_BATCH = 2**18  # Amortizes the call overhead, and still fits in the CPU cache.
_PAIR_LOOKUP_COST = 30  # The cost of looking up and counting a pair, in steps of the cubic chart.


class TeacherArcProbabilities(Protocol):
    """A sequence, such as a list, of each sentence's (n, n + 1) arc probabilities."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> NDArray[np.floating]: ...


@dataclass(frozen=True)
class Batch:
    """Groups whose longest sentence has n words. An empty lane has length 0."""

    lengths: NDArray[np.int64]  # (groups, LANES)
    heads: NDArray[np.int16]  # (groups, n, LANES)
    pair_rows: NDArray[np.uint32]  # (groups * n * (n + 1) / 2, LANES): each cell's table row
    teacher_probabilities: NDArray[np.float32] | None  # (groups, n, n + 1, LANES)


@dataclass(frozen=True)
class PairTable:
    """Pair keys in two sorted ranges: all pairs that occur on several ranks, then local pairs."""

    keys: NDArray[np.int64]  # (pairs,)
    shared_count: int
    training_batches: list[Batch]
    held_out_batches: list[Batch]


def build_pair_table(
    corpus: EmCorpus, process_group: ProcessGroup, guides: TeacherArcProbabilities | None
) -> PairTable:
    """Return the pair table and the batches of this rank's shard of `corpus`."""
    if guides is not None and len(guides) != len(corpus.lengths):
        raise ValueError(f"guides has {len(guides)} items for {len(corpus.lengths)} sentences")
    training = _select_local_groups(corpus, corpus.training_indices, process_group)
    held_out = _select_local_groups(corpus, corpus.held_out_indices, process_group)
    keys, pair_rows = _index_pairs(corpus, np.concatenate([training, held_out]))
    keys, shared_count = _move_shared_keys_first(keys, pair_rows, process_group)
    training_cell_count = _count_cells(corpus.lengths[training[:, 0]]).sum()
    return PairTable(
        keys,
        shared_count,
        list(_build_batches(corpus, training, pair_rows[:training_cell_count], guides)),
        list(_build_batches(corpus, held_out, pair_rows[training_cell_count:], guides)),
    )


def _select_local_groups(
    corpus: EmCorpus, sentence_indices: NDArray[np.int64], process_group: ProcessGroup
) -> NDArray[np.int64]:
    """Return this rank's part of `sentence_indices` as (groups, LANES), by decreasing length.

    Groups are formed before sharding, so that no sum depends on the number of ranks.
    """
    by_length = sentence_indices[np.argsort(-corpus.lengths[sentence_indices], kind="stable")]
    padded = np.pad(by_length, (0, -len(by_length) % LANES), constant_values=NO_SENTENCE)
    groups = padded.reshape(-1, LANES)
    lengths = corpus.lengths[groups[:, 0]]
    return groups[process_group.get_shard_indices(lengths**2 * (lengths + _PAIR_LOOKUP_COST))]


def _count_cells(length: NDArray[np.int64]) -> NDArray[np.int64]:
    return length * (length + 1) // 2


def _index_pairs(
    corpus: EmCorpus, groups: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
    """Return the sorted distinct pair keys in `groups`, and each cell's row (cells, LANES).

    Cells past the end of a sentence get row 0.
    """
    cell_counts = _count_cells(corpus.lengths[groups[:, 0]])
    pair_rows = np.zeros((cell_counts.sum(), LANES), np.uint32)
    group, lane = np.nonzero(groups != NO_SENTENCE)
    first_cells = (np.cumsum(cell_counts) - cell_counts)[group] * LANES + lane
    starts, lengths = corpus.starts[groups[group, lane]], corpus.lengths[groups[group, lane]]
    # Concatenate the sentences, each preceded by ROOT.
    sentence_indices = np.repeat(np.arange(len(lengths)), lengths + 1)
    root_positions = np.cumsum(lengths + 1) - lengths - 1
    offsets = starts - root_positions - 1
    word_ids = corpus.word_ids[np.arange(len(sentence_indices)) + offsets[sentence_indices]]
    word_ids[root_positions] = ROOT
    sentences = np.column_stack([root_positions, lengths, first_cells])

    # Keys sort by their larger word ID, so each chunk of IDs yields the next range of the table.
    order = np.argsort(word_ids)[len(root_positions) :]
    sorted_ids = word_ids[order]
    chunk_starts = np.unique(np.searchsorted(sorted_ids, sorted_ids[::_WORDS_PER_CHUNK]))
    key_chunks, row_count = [], 0
    for positions in np.split(order, chunk_starts[1:]):
        keys, cells = _list_pairs(word_ids, positions, sentences[sentence_indices[positions]])
        distinct_keys, chunk_rows = np.unique(keys, return_inverse=True)
        _scatter_rows(pair_rows.reshape(-1), cells, row_count + chunk_rows)
        key_chunks.append(distinct_keys)
        row_count += len(distinct_keys)
    return np.concatenate(key_chunks), pair_rows


@compile_kernel()
def _list_pairs(
    word_ids: NDArray[np.int32], positions: NDArray[np.intp], sentences: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the keys and flat cell indices of the pairs whose larger word ID is at `positions`.

    A pair of equal IDs belongs to the later position. Each row of `sentences` (positions, 3) holds
    the root position, the length and the first flat cell index of that position's sentence.
    """
    capacity = sentences[:, 1].sum() + 1
    keys, cells = np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    pair_count = 0
    for index, position in enumerate(positions):
        prefetch_row(word_ids, positions[min(index + _WORD_PREFETCH_DISTANCE, len(positions) - 1)])
        root, length, first_cell = sentences[index, 0], sentences[index, 1], sentences[index, 2]
        for other in range(root, root + length + 1):
            left, right = min(position, other), max(position, other)
            keys[pair_count] = encode_pair(word_ids[left], word_ids[right])
            cell = (right - root) * (right - root - 1) // 2 + left - root
            cells[pair_count] = first_cell + LANES * cell
            pair_count += word_ids[other] < word_ids[position] + (other < position)  # Branchless.
    return keys[:pair_count], cells[:pair_count]


@compile_kernel()
def _scatter_rows(
    pair_rows: NDArray[np.uint32], cells: NDArray[np.int64], values: NDArray[np.intp]
) -> None:
    for index, cell in enumerate(cells):
        prefetch_row(pair_rows, cells[min(index + _CELL_PREFETCH_DISTANCE, len(cells) - 1)])
        pair_rows[cell] = values[index]


def _move_shared_keys_first(
    keys: NDArray[np.int64], pair_rows: NDArray[np.uint32], process_group: ProcessGroup
) -> tuple[NDArray[np.int64], int]:
    """Return `keys` reordered to start with all keys that several ranks have, and their number.

    The counts of that prefix can then be all-reduced in place. `pair_rows` is updated to match.
    """
    if process_group.size == 1:
        return keys, 0
    is_shared = np.zeros(len(keys), bool)
    for peer_keys in process_group.exchange_with_peers(keys):
        is_shared[find_keys(keys, peer_keys)[1]] = True
    shared_keys = np.concatenate(process_group.all_gather(keys[is_shared]))
    shared_keys.sort()  # Several times faster than `np.unique`, which hashes.
    shared_keys = shared_keys[np.diff(shared_keys, prepend=-1) > 0]
    new_rows = np.cumsum(~is_shared, dtype=np.uint32) + len(shared_keys) - 1
    new_rows[is_shared] = np.searchsorted(shared_keys, keys[is_shared])
    _remap_rows(pair_rows.reshape(-1), new_rows)
    return np.concatenate([shared_keys, keys[~is_shared]]), len(shared_keys)


@compile_kernel()
def _remap_rows(pair_rows: NDArray[np.uint32], new_rows: NDArray[np.uint32]) -> None:
    for cell in range(len(pair_rows)):
        pair_rows[cell] = new_rows[pair_rows[cell]]


def _build_batches(
    corpus: EmCorpus,
    groups: NDArray[np.int64],
    pair_rows: NDArray[np.uint32],
    guides: TeacherArcProbabilities | None,
) -> Iterator[Batch]:
    max_lengths = corpus.lengths[groups[:, 0]]
    for length in np.unique(max_lengths)[::-1]:
        bucket, positions = groups[max_lengths == length], np.arange(length)[:, None]
        batch_size = max(1, _ARCS_PER_BATCH // (LANES * length * (length + 1)))
        for indices in np.split(bucket, range(batch_size, len(bucket), batch_size)):
            lengths = np.where(indices == NO_SENTENCE, 0, corpus.lengths[indices])
            heads = corpus.heads.take(corpus.starts[indices][:, None] + positions, mode="clip")
            heads[positions >= lengths[:, None]] = NO_HEAD
            batch_rows, pair_rows = np.split(pair_rows, [len(indices) * _count_cells(length)])
            probabilities = None if guides is None else _collate_guides(guides, indices, lengths)
            yield Batch(lengths, heads, batch_rows, probabilities)


def _collate_guides(
    guides: TeacherArcProbabilities, indices: NDArray[np.int64], lengths: NDArray[np.int64]
) -> NDArray[np.float32]:
    max_length = lengths.max()
    probabilities = np.zeros((len(indices), max_length, max_length + 1, LANES), np.float32)
    for group, lane in zip(*np.nonzero(lengths), strict=True):
        index, length = int(indices[group, lane]), lengths[group, lane]
        matrix = guides[index]
        if matrix.shape != (length, length + 1) or not 0 <= matrix.min() <= matrix.max() < np.inf:
            raise ValueError(
                f"guides[{index}] must be a finite, non-negative ({length}, {length + 1}) matrix"
            )
        probabilities[group, :length, : length + 1, lane] = matrix
    return probabilities
