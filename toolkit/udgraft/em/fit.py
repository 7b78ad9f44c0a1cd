"""EM for the bigram model (Mao et al. 2025, section 3.2 and appendix A).

Arrays by pair have shape (pairs, 2), and arrays by head (symbols, 2); the last axis is direction.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32

import numpy as np
from numba import njit
from numpy.typing import NDArray

from udgraft.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from udgraft.em.corpus import EmCorpus, read_corpus, read_file_shards
from udgraft.em.model import (
    LEFTWARD,
    RIGHTWARD,
    Backoff,
    BigramModel,
    IterationMetrics,
    compute_arc_probabilities,
    compute_backoff,
    decode_pair,
)
from udgraft.em.pair_table import Batch, TeacherArcProbabilities, build_pair_table
from udgraft.errors import InputError
from udgraft.io.logging import log_warning, logger, track_progress
from udgraft.kernels import compile_kernel
from udgraft.runs.recipe import EmSettings
from udgraft.treebank.sentence import Sentence
from udgraft.trees.inside_outside import allocate_aligned_array, compute_arc_marginals
from udgraft.trees.simd import LANES, prefetch_row

# Counts and log-likelihoods are fixed-point integers, so their sums do not depend on the order.
_COUNT_UNIT, _LIKELIHOOD_SCALE = 2.0**-32, 2**20
_PREFETCH_DISTANCE = 16  # In cells. The pair table is larger than the CPU cache.

SparseCounts = tuple[NDArray[np.int64], NDArray[np.float32]]  # sorted keys, and counts (pairs, 2)


def fit(
    sentences: Iterable[Sentence],
    settings: EmSettings,
    *,
    seed: int,
    process_group: ProcessGroup = SINGLE_PROCESS,
    guides: TeacherArcProbabilities | None = None,
) -> BigramModel:
    """Return the model fitted to `sentences`, which must be the same on every rank.

    `guides[i]` holds a teacher's arc probabilities (n, n + 1) for sentence i. They multiply the
    model's in the E-step, and therefore also in the likelihoods of `BigramModel.history`.
    """
    corpus = read_corpus(sentences, settings, seed)
    checksum = crc32(corpus.word_ids.data), crc32(corpus.lengths.data)
    if len(set(process_group.all_gather(checksum))) > 1:
        raise InputError("the ranks read different sentences; check that all nodes share the input")
    return _fit_corpus(corpus, settings, seed, process_group, guides)


def fit_files(
    paths: Sequence[Path],
    settings: EmSettings,
    *,
    seed: int,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> BigramModel:
    """Return the model fitted to the CoNLL-U files `paths`, of which each rank reads a shard."""
    corpus = read_corpus(read_file_shards(paths, process_group), settings, seed, process_group)
    return _fit_corpus(corpus, settings, seed, process_group, None)


def _fit_corpus(
    corpus: EmCorpus,
    settings: EmSettings,
    seed: int,
    process_group: ProcessGroup,
    guides: TeacherArcProbabilities | None,
) -> BigramModel:
    logger.info(
        f"EM on {len(corpus.training_indices):,} sentences ({len(corpus.held_out_indices):,} "
        f"held out) and {len(corpus.vocabulary):,} distinct words"
    )
    shard = EmShard(corpus, process_group, guides)
    if settings.start == "trees":
        shard.initialize_from_heads()
    else:
        shard.initialize_randomly(seed)
    history = _run_iterations(shard, settings)
    totals, (shared_counts, local_counts) = shard.totals * _COUNT_UNIT, shard.get_nonzero_counts()
    del shard  # Free its memory before the counts are gathered.
    keys, counts = local_counts
    if process_group.size > 1:
        tables = [shared_counts, *process_group.all_gather(local_counts)]
        keys, counts = map(np.concatenate, zip(*tables, strict=True))
        del tables, shared_counts, local_counts
        order = np.argsort(keys, kind="stable")  # Timsort, which merges the sorted runs.
        keys, counts = keys[order], counts.take(order, axis=0)
    return BigramModel(
        corpus.vocabulary, corpus.frequencies, keys, counts, totals, settings.smoothing, history
    )


def _run_iterations(shard: EmShard, settings: EmSettings) -> list[IterationMetrics]:
    history = []
    with track_progress("EM", settings.iterations + 1) as advance_progress:
        for iteration in range(settings.iterations + 1):
            shard.run_m_step(settings.smoothing)
            held_out = shard.compute_likelihood(shard.table.held_out_batches)
            if iteration < settings.iterations:
                training = shard.run_e_step()
            else:  # The current counts are the final model, so they must not be replaced.
                training = shard.compute_likelihood(shard.table.training_batches)
            if training.per_word is None:
                raise InputError(
                    "no training sentence has a tree with nonzero probability; "
                    f"increase em.smoothing ({settings.smoothing:g})"
                )
            skipped_counts = training.skipped_count, held_out.skipped_count
            history.append(
                IterationMetrics(iteration, training.per_word, held_out.per_word, *skipped_counts)
            )
            advance_progress(1)
    if training.skipped_count or held_out.skipped_count:
        log_warning(
            f"{training.skipped_count:,} training and {held_out.skipped_count:,} held-out "
            "sentences have no possible tree, and are excluded from the counts and likelihoods"
        )
    return history


@dataclass(frozen=True)
class LogLikelihood:
    per_word: float | None  # None if every sentence was skipped
    skipped_count: int  # sentences without a possible tree


class EmShard:
    """One rank's EM state. All ranks must call the same methods in the same order."""

    def __init__(
        self,
        corpus: EmCorpus,
        process_group: ProcessGroup,
        guides: TeacherArcProbabilities | None = None,
    ):
        self.process_group, self.frequencies = process_group, corpus.frequencies
        self.table = build_pair_table(corpus, process_group, guides)
        self.counts = np.zeros((len(self.table.keys), 2), np.int64)
        self.probabilities = np.zeros((len(self.table.keys), 2), np.float32)
        self.totals = np.zeros((len(self.frequencies), 2), np.int64)

    def initialize_from_heads(self) -> None:
        """Set `counts` from the annotated heads of the training sentences."""
        for batch in self.table.training_batches:
            columns = np.arange(batch.heads.shape[1] + 1)[:, None]
            arcs = batch.heads[:, :, None] == columns
            _scatter_marginals(arcs.astype(np.float32, order="C"), batch.pair_rows, self.counts)
        self._reduce_counts()

    def initialize_randomly(self, seed: int) -> None:
        """Set `counts` by an E-step on random weights, derived from word IDs so all ranks agree."""
        generator = np.random.default_rng(seed)
        left_noise, right_noise = generator.random((2, *self.totals.shape), np.float32)
        left, right = decode_pair(self.table.keys)
        self.probabilities[:] = 1 - (left_noise[left] + right_noise[right]) % 1
        self.run_e_step()

    def run_e_step(self) -> LogLikelihood:
        """Set `counts` to their expectation under `probabilities`, and return the likelihood."""
        self.counts.fill(0)
        likelihood = self.compute_likelihood(self.table.training_batches, self.counts)
        self._reduce_counts()
        return likelihood

    def run_m_step(self, smoothing: float) -> None:
        """Estimate `probabilities` from `counts`."""
        backoff = compute_backoff(self.frequencies, self.totals * _COUNT_UNIT, smoothing)
        _estimate_probabilities(self.table.keys, self.counts, backoff, self.probabilities)

    def compute_likelihood(
        self, batches: list[Batch], counts: NDArray[np.int64] | None = None
    ) -> LogLikelihood:
        """Return the likelihood of all ranks' `batches`, and add local marginals to `counts`."""
        sums = np.zeros(3, np.int64)
        for batch in batches:
            weights = self.compute_arc_weights(batch)
            marginals, log_partitions = compute_arc_marginals(weights, batch.lengths)
            if counts is not None:
                _scatter_marginals(marginals, batch.pair_rows, counts)
            has_tree = log_partitions > -np.inf
            scaled = np.rint(log_partitions[has_tree] * _LIKELIHOOD_SCALE).astype(np.int64)
            sums += scaled.sum(), batch.lengths[has_tree].sum(), np.count_nonzero(~has_tree)
        self.process_group.all_reduce(sums)
        total, word_count, skipped_count = sums.tolist()
        per_word = total / _LIKELIHOOD_SCALE / word_count if word_count else None
        return LogLikelihood(per_word, skipped_count)

    def compute_arc_weights(self, batch: Batch) -> NDArray[np.float32]:
        """Return the arc probabilities (groups, n, n + 1, LANES), multiplied by the teacher's."""
        group_count, length, _ = batch.heads.shape
        weights = allocate_aligned_array((group_count, length, length + 1, LANES), np.float32)
        _gather_probabilities(self.probabilities, batch.pair_rows, weights)
        if batch.teacher_probabilities is not None:
            weights *= batch.teacher_probabilities
        return weights

    def get_nonzero_counts(self) -> tuple[SparseCounts, SparseCounts]:
        """Return the nonzero counts of the shared pairs, and those of this rank's local pairs."""

        def compact_range(rows: slice) -> SparseCounts:
            keys, counts = self.table.keys[rows], self.counts[rows]
            nonzero_keys, nonzero_counts = np.empty_like(keys), np.empty(counts.shape, np.float32)
            row_count = _copy_nonzero_rows(keys, counts, nonzero_keys, nonzero_counts)
            return nonzero_keys[:row_count], nonzero_counts[:row_count]

        shared_count = self.table.shared_count
        return compact_range(slice(shared_count)), compact_range(slice(shared_count, None))

    def _reduce_counts(self) -> None:
        self.totals.fill(0)
        _sum_counts_by_head(self.table.keys, self.counts, self.totals)
        self.process_group.all_reduce(self.totals)
        self.process_group.all_reduce(self.counts[: self.table.shared_count])


@compile_kernel()
def _gather_probabilities(
    probabilities: NDArray[np.float32], pair_rows: NDArray[np.uint32], arcs: NDArray[np.float32]
) -> None:
    """Fill `arcs` (groups, n, n + 1, LANES) with the `pair_rows` of `probabilities`."""
    cell = 0
    for group in range(len(arcs)):
        for right in range(1, arcs.shape[2]):
            for left in range(right):
                rightward, leftward = _get_pair_arcs(arcs[group], left, right)
                prefetch_cell = min(cell + _PREFETCH_DISTANCE, len(pair_rows) - 1)
                for lane in range(LANES):
                    prefetch_row(probabilities, pair_rows[prefetch_cell, lane])
                    row = pair_rows[cell, lane]
                    rightward[lane] = probabilities[row, RIGHTWARD]
                    leftward[lane] = probabilities[row, LEFTWARD]
                cell += 1


@compile_kernel()
def _scatter_marginals(
    marginals: NDArray[np.float32], pair_rows: NDArray[np.uint32], counts: NDArray[np.int64]
) -> None:
    """Add `marginals` (groups, n, n + 1, LANES) to the `pair_rows` of `counts`."""
    cell, scale = 0, np.float32(1 / _COUNT_UNIT)
    for group in range(len(marginals)):
        for right in range(1, marginals.shape[2]):
            for left in range(right):
                rightward, leftward = _get_pair_arcs(marginals[group], left, right)
                prefetch_cell = min(cell + _PREFETCH_DISTANCE, len(pair_rows) - 1)
                for lane in range(LANES):
                    prefetch_row(counts, pair_rows[prefetch_cell, lane])
                    row = pair_rows[cell, lane]
                    counts[row, RIGHTWARD] += np.int64(rightward[lane] * scale)
                    counts[row, LEFTWARD] += np.int64(leftward[lane] * scale)
                cell += 1


@njit(inline="always")
def _get_pair_arcs(
    arcs: NDArray[np.float32], left: int, right: int
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    # No arc points to the root, so the leftward arc of a root pair maps to an unused self-loop.
    return arcs[right - 1, left], arcs[(left or right) - 1, right]


@compile_kernel()
def _sum_counts_by_head(
    keys: NDArray[np.int64], counts: NDArray[np.int64], totals: NDArray[np.int64]
) -> None:
    for row in range(len(keys)):
        left, right = decode_pair(keys[row])
        totals[left, RIGHTWARD] += counts[row, RIGHTWARD]
        totals[right, LEFTWARD] += counts[row, LEFTWARD]


@compile_kernel()
def _estimate_probabilities(
    keys: NDArray[np.int64],
    counts: NDArray[np.int64],
    backoff: Backoff,
    probabilities: NDArray[np.float32],
) -> None:
    for row in range(len(keys)):
        rightward, leftward = counts[row, RIGHTWARD], counts[row, LEFTWARD]
        probabilities[row, RIGHTWARD], probabilities[row, LEFTWARD] = compute_arc_probabilities(
            keys[row], rightward * _COUNT_UNIT, leftward * _COUNT_UNIT, backoff
        )


@compile_kernel()
def _copy_nonzero_rows(
    keys: NDArray[np.int64],
    counts: NDArray[np.int64],
    output_keys: NDArray[np.int64],
    output_counts: NDArray[np.float32],
) -> int:
    """Copy the rows with nonzero `counts` to the output arrays, and return their number."""
    row_count = 0
    for row in range(len(keys)):
        rightward, leftward = counts[row, RIGHTWARD], counts[row, LEFTWARD]
        output_keys[row_count] = keys[row]
        output_counts[row_count, RIGHTWARD] = rightward * _COUNT_UNIT
        output_counts[row_count, LEFTWARD] = leftward * _COUNT_UNIT
        row_count += rightward + leftward != 0
    return row_count
