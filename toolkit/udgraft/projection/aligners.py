"""The statistical aligners, and the combination and ranking of alignments.

They estimate alignments from the parallel text alone, for languages that no encoder covers. The
built-in one trains an HMM for each direction by agreement (Liang, Taskar and Klein 2006).
"""

import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from udgraft.data.word_lists import TranslationWeights
from udgraft.errors import InputError
from udgraft.io.files import read_lines
from udgraft.kernels import compile_kernel
from udgraft.projection.alignment import (
    AlignmentMatrix,
    SentencePair,
    compute_coverage,
    parse_alignment,
)
from udgraft.runs.recipe import StatisticalAligner

# With fewer pairs than this, a statistical aligner mostly fits the diagonal.
MIN_TRAINING_PAIRS = 500
# Fewer suffice if this fraction of their words have a listed translation on the other side.
MIN_PRIOR_COVERAGE = 0.1
# The threshold for binarizing an alignment.
MIN_HARD_LINK_SCORE = 0.3

EFLOMAL_PROGRAM = "eflomal-align"
EFLOMAL_RUN_COUNT = 3

Floats = NDArray[np.float64]

# The settings of the HMM aligner.
MAX_JUMP = 7  # Longer jumps use the two outermost weights.
NULL_PROBABILITY = 0.2  # The prior probability that a word is unaligned.
MODEL1_ITERATIONS = 4
HMM_ITERATIONS = 8
# Three models are averaged: on full words, and on prefixes, which inflected forms have in common.
STEM_LENGTHS = (None, 5, 3)
SMOOTHING = 1e-4
SAME_SPELLING_PSEUDO_COUNT = 1.0  # For names, numbers and punctuation.
PRIOR_PSEUDO_COUNT = 0.5  # For each word of a word list, divided among its translations.
MIN_PROBABILITY = 0.1
MAX_HMM_WORDS = 250  # Time is cubic in sentence length.


def align_statistically(
    pairs: Sequence[SentencePair],
    aligner: StatisticalAligner,
    priors: Mapping[str, Mapping[str, float]] = {},
) -> Iterable[AlignmentMatrix]:
    """Return the alignments of `pairs`. Only the HMM aligner uses `priors`."""
    return align_with_hmm(pairs, priors) if aligner == "hmm" else align_with_eflomal(pairs)


def has_enough_evidence(pairs: Sequence[SentencePair], priors: TranslationWeights) -> bool:
    """Return whether `pairs` are many enough to align, or `priors` translate enough of them."""
    if len(pairs) >= MIN_TRAINING_PAIRS:
        return True
    translations = {w.casefold(): {*map(str.casefold, x)} for w, x in priors.items()}
    matches = [
        not translations.get(word.casefold(), set()).isdisjoint(map(str.casefold, source))
        for target, source in pairs
        if len(source) <= MAX_HMM_WORDS
        for word in target
    ]
    return sum(matches) > MIN_PRIOR_COVERAGE * len(matches)


def align_with_eflomal(pairs: Sequence[SentencePair]) -> list[AlignmentMatrix]:
    """Return alignments from several runs of eflomal (Östling and Tiedemann 2016).

    eflomal samples links and has no probabilities, so a link's score is the geometric mean, over
    both directions, of the fraction of runs that contain it.
    """
    scripts_directory = sysconfig.get_path("scripts")
    program = shutil.which(EFLOMAL_PROGRAM) or shutil.which(EFLOMAL_PROGRAM, path=scripts_directory)
    if program is None:
        message = f"{EFLOMAL_PROGRAM} is not on PATH; run `pip install eflomal`, or use aligner hmm"
        raise InputError(message)
    fractions = [np.zeros((2, *pair.shape), np.float32) for pair in pairs]
    with tempfile.TemporaryDirectory() as directory:
        target, source, *outputs = (Path(directory, name) for name in "tsfr")
        for path, side in zip((target, source), zip(*pairs, strict=True), strict=True):
            # A word may contain spaces, and must remain one token.
            lines = (" ".join("_".join(word.split()) for word in words) + "\n" for words in side)
            path.write_text("".join(lines), encoding="utf-8")
        file_options = ["-s", source, "-t", target, "-f", outputs[0], "-r", outputs[1]]
        command = [program, "--overwrite", "--n-samplers=1", *map(str, file_options)]
        for _ in range(EFLOMAL_RUN_COUNT):
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if result.returncode:
                last_line = (result.stderr.strip() or "no message").splitlines()[-1]
                raise InputError(f"{EFLOMAL_PROGRAM} failed: {last_line}")
            for direction, output in enumerate(outputs):
                for fraction, pair, line in zip(fractions, pairs, read_lines(output), strict=True):
                    fraction[direction] += parse_alignment(line, pair.shape) / EFLOMAL_RUN_COUNT
    return [np.sqrt(fraction.prod(axis=0)) for fraction in fractions]


def combine_alignments(alignments: Sequence[AlignmentMatrix]) -> AlignmentMatrix:
    """Return the mean of one pair's `alignments`, each weighted by its squared coverage.

    An encoder's scores are low in a language that it was not trained on, and then count little.
    """
    weights = [compute_coverage(alignment) ** 2 + 1e-9 for alignment in alignments]
    terms = (
        weight / sum(weights) * matrix for weight, matrix in zip(weights, alignments, strict=True)
    )
    return sum(terms, start=np.zeros(1, np.float32)).astype(np.float32, copy=False)


def rank_by_coverage(coverages: Sequence[float], lengths: Sequence[int]) -> NDArray[np.intp]:
    """Return sentence indices, best first, by coverage quantile among sentences of similar length.

    Short sentences have the highest `coverages`, and would otherwise always rank first.
    """
    costs, length_bins = -np.array(coverages), np.round(2 * np.log2(lengths))
    quantiles = np.empty(len(costs))
    for length_bin in np.unique(length_bins):
        indices = np.flatnonzero(length_bins == length_bin)
        sorted_indices = indices[np.argsort(costs[indices], kind="stable")]
        quantiles[sorted_indices] = (np.arange(len(indices)) + 0.5) / len(indices)
    return np.lexsort((costs, quantiles))


def align_with_hmm(
    pairs: Sequence[SentencePair], priors: Mapping[str, Mapping[str, float]] = {}
) -> Iterator[AlignmentMatrix]:
    """Train on `pairs` and yield their alignments, which are zero above `MAX_HMM_WORDS` words."""
    training_pairs = [pair for pair in pairs if max(pair.shape) <= MAX_HMM_WORDS]
    cells = np.zeros(0, np.float32)
    if training_pairs:
        cells = np.mean(
            [_fit_hmm(training_pairs, length, priors) for length in STEM_LENGTHS], axis=0
        )
        cells[cells < MIN_PROBABILITY] = 0
    for pair in pairs:
        if max(pair.shape) <= MAX_HMM_WORDS:
            alignment, cells = np.split(cells, [len(pair.target) * len(pair.source)])
            yield alignment.reshape(pair.shape)
        else:
            yield np.zeros(pair.shape, np.float32)


def _fit_hmm(
    pairs: Sequence[SentencePair], stem_length: int | None, priors: TranslationWeights
) -> NDArray[np.float32]:
    """Run EM, and return the flattened and concatenated alignment matrices of `pairs`."""
    stem_ids: dict[str, int] = {}

    def encode_words(words: Iterable[str]) -> NDArray[np.int64]:
        stems = (word.casefold()[:stem_length] for word in words)
        return np.fromiter((stem_ids.setdefault(stem, len(stem_ids)) for stem in stems), np.int64)

    sides = [*zip(*((encode_words(t), encode_words(s)) for t, s in pairs), strict=True)]
    keys = [(t[:, None] * len(stem_ids) + s).ravel() for t, s in zip(*sides, strict=True)]
    unique_keys, inverse = np.unique(np.concatenate(keys), return_inverse=True)
    entries, stems = inverse.astype(np.int32), np.divmod(unique_keys, len(stem_ids))

    lexicon = np.empty((len(unique_keys), 4), np.float32)
    vocabulary_sizes = []
    for side in (0, 1):
        frequencies = np.bincount(np.fromiter(chain(*sides[side]), np.int64))
        lexicon[:, side] = lexicon[:, 2 + side] = frequencies[stems[side]] / frequencies.sum()
        vocabulary_sizes.append(np.count_nonzero(frequencies))

    pseudo_counts = SAME_SPELLING_PSEUDO_COUNT * (stems[0] == stems[1])
    for word, weights in priors.items():
        for translation, weight in weights.items():
            ids = [stem_ids.get(x.casefold()[:stem_length], -1) for x in (word, translation)]
            key = ids[0] * len(stem_ids) + ids[1]
            index = np.searchsorted(unique_keys[:-1], key)
            if min(ids) >= 0 and unique_keys[index] == key:
                pseudo_counts[index] += PRIOR_PSEUDO_COUNT * weight

    shapes = np.array([pair.shape for pair in pairs])
    jumps = np.tile(1 / (1 + np.abs(np.arange(-MAX_JUMP, MAX_JUMP + 1) - 1)), (2, 1))
    for iteration in range(HMM_ITERATIONS):
        uses_jumps, jump_counts = iteration >= MODEL1_ITERATIONS, np.ones_like(jumps)
        agreement = _compute_agreement(entries, shapes, lexicon, jumps, jump_counts, uses_jumps)
        jumps = jump_counts if uses_jumps else jumps
        counts = np.bincount(entries, agreement) + pseudo_counts
        for side, conditioning_stems in enumerate(stems[::-1]):
            totals = np.bincount(conditioning_stems, counts) + SMOOTHING * vocabulary_sizes[side]
            lexicon[:, side] = (counts + SMOOTHING) / totals[conditioning_stems]
    return np.sqrt(agreement)


@compile_kernel(fastmath=True)
def compute_posteriors(
    emissions: Floats, null_emissions: Floats, jumps: Floats, jump_counts: Floats
) -> Floats:
    """Return the (words, positions) posterior that each word is aligned to each opposite position.

    `emissions` (words, positions) and `null_emissions` (words,) are each word's probabilities
    given that link, or none. A state is the last aligned position plus 1, or 0 before any link.
    Expected jumps are added to `jump_counts`, which like `jumps` is (2 * MAX_JUMP + 1,).
    """
    word_count, position_count = emissions.shape
    transitions = _build_transitions(jumps, position_count)
    forward = np.zeros((word_count + 1, position_count + 1))
    posteriors, scales = np.zeros((word_count, position_count)), np.empty(word_count)
    forward[0, 0] = 1
    for word in range(word_count):
        for state in range(position_count + 1):
            for position in range(position_count):
                posteriors[word, position] += forward[word, state] * transitions[state, position]
        posteriors[word] *= emissions[word]
        forward[word + 1] = forward[word] * NULL_PROBABILITY * null_emissions[word]
        forward[word + 1, 1:] += posteriors[word]
        scales[word] = forward[word + 1].sum()
        forward[word + 1] /= scales[word]

    backward, counts = np.ones(position_count + 1), np.zeros((position_count + 1, position_count))
    for word in range(word_count - 1, -1, -1):
        backward /= scales[word]
        posteriors[word] *= backward[1:]
        suffix_scores = emissions[word] * backward[1:]
        for state in range(position_count + 1):
            total = backward[state] * NULL_PROBABILITY * null_emissions[word]
            for position in range(position_count):
                total += transitions[state, position] * suffix_scores[position]
                counts[state, position] += forward[word, state] * suffix_scores[position]
            backward[state] = total
    for state in range(position_count + 1):
        for position in range(position_count):
            jump_index = _get_jump_index(state, position)
            jump_counts[jump_index] += counts[state, position] * transitions[state, position]
    return posteriors


@compile_kernel(inline="always")
def _get_jump_index(state: int, position: int) -> int:
    return MAX_JUMP + min(max(position + 1 - state, -MAX_JUMP), MAX_JUMP)


@compile_kernel(fastmath=True)
def _build_transitions(jumps: Floats, position_count: int) -> Floats:
    """Return the (positions + 1, positions) probability of each next link from each state."""
    transitions = np.empty((position_count + 1, position_count))
    for state in range(position_count + 1):
        for position in range(position_count):
            transitions[state, position] = jumps[_get_jump_index(state, position)]
        left_tail, right_tail = state - MAX_JUMP, position_count - (state + MAX_JUMP - 1)
        if left_tail > 0:
            transitions[state, :left_tail] /= left_tail
        if right_tail > 0:
            transitions[state, position_count - right_tail :] /= right_tail
        transitions[state] *= (1 - NULL_PROBABILITY) / transitions[state].sum()
    return transitions


@compile_kernel(fastmath=True)
def _compute_model1_posteriors(emissions: Floats, null_emissions: Floats) -> Floats:
    """Return the result of `compute_posteriors` for uniform jumps, which is IBM model 1."""
    null_scores = null_emissions * emissions.shape[1] * NULL_PROBABILITY / (1 - NULL_PROBABILITY)
    return emissions / (emissions.sum(axis=1) + null_scores).reshape(-1, 1)


@compile_kernel(fastmath=True)
def _compute_agreement(
    entries: NDArray[np.int32],
    shapes: NDArray[np.int64],
    lexicon: NDArray[np.float32],
    jumps: Floats,
    jump_counts: Floats,
    uses_jumps: bool,
) -> NDArray[np.float32]:
    """Return the product of both directions' posteriors, for every cell of every pair's matrix.

    `entries` (cells,) indexes the rows of `lexicon` (entries, 4), whose columns are
    P(target | source), P(source | target), P(target) and P(source). `shapes` is (pairs, 2), and
    `jumps` and `jump_counts` have a row for each direction.
    """
    agreement = np.empty(len(entries), np.float32)
    start = 0
    for target_count, source_count in shapes:
        cells = entries[start : start + target_count * source_count].reshape(-1, source_count)
        direct, inverse = np.empty(cells.shape), np.empty((source_count, target_count))
        target_null, source_null = np.empty(target_count), np.empty(source_count)
        for target in range(target_count):
            for source in range(source_count):
                row = cells[target, source]
                direct[target, source], inverse[source, target] = lexicon[row, 0], lexicon[row, 1]
                target_null[target], source_null[source] = lexicon[row, 2], lexicon[row, 3]
        if uses_jumps:
            direct = compute_posteriors(direct, target_null, jumps[0], jump_counts[0])
            inverse = compute_posteriors(inverse, source_null, jumps[1], jump_counts[1])
        else:
            direct = _compute_model1_posteriors(direct, target_null)
            inverse = _compute_model1_posteriors(inverse, source_null)
        agreement[start : start + cells.size] = (direct * inverse.T).ravel()
        start += cells.size
    return agreement
