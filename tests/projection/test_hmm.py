import shutil
from itertools import product

import numpy as np
import pytest

from support import BIN_DIRECTORY
from udgraft.projection import aligners
from udgraft.projection.aligners import MAX_JUMP, NULL_PROBABILITY, compute_posteriors
from udgraft.projection.alignment import SentencePair


def get_jump_index(jump):
    return MAX_JUMP + int(np.clip(jump, -MAX_JUMP, MAX_JUMP))


def enumerate_alignments(emissions, null_emissions, jumps):
    """Return posteriors and expected jump counts, from a sum over every alignment."""
    word_count, position_count = emissions.shape
    marginals, jump_counts, total = np.zeros_like(emissions), np.zeros_like(jumps), 0
    for alignment in product([None, *range(position_count)], repeat=word_count):
        probability, last_position, path = 1.0, -1, []
        for word, position in enumerate(alignment):
            if position is None:
                probability *= NULL_PROBABILITY * null_emissions[word]
                continue
            buckets = [get_jump_index(other - last_position) for other in range(position_count)]
            weights = np.array([jumps[b] / buckets.count(b) for b in buckets])
            probability *= (
                (1 - NULL_PROBABILITY)
                * weights[position]
                / weights.sum()
                * emissions[word, position]
            )
            path.append((word, position, buckets[position]))
            last_position = position
        total += probability
        for word, position, jump in path:
            marginals[word, position] += probability
            jump_counts[jump] += probability
    return marginals / total, jump_counts / total


@pytest.mark.parametrize("shape", [(1, 1), (4, 3), (3, 5), (2, 19)])
def test_posteriors_equal_enumeration(shape):
    random = np.random.default_rng(shape)
    inputs = random.random(shape), random.random(shape[0]), random.random(2 * MAX_JUMP + 1)
    jump_counts = np.zeros(2 * MAX_JUMP + 1)
    marginals = compute_posteriors(*inputs, jump_counts)
    expected_marginals, expected_jumps = enumerate_alignments(*inputs)
    np.testing.assert_allclose(marginals, expected_marginals, rtol=1e-9)
    np.testing.assert_allclose(jump_counts, expected_jumps, rtol=1e-9)


def generate_pairs(pair_count):
    """Return pairs and gold alignments. The target swaps adjacent words and adds a particle."""
    random = np.random.default_rng(1)
    spellings = ["".join(random.choice([*"abcdefgh"], 7)) for _ in range(160)]
    pairs, gold_alignments = [], []
    for _ in range(pair_count):
        words = random.choice(80, 2 * random.integers(2, 6), replace=False)
        order = np.arange(len(words)) ^ 1
        target = ["ni", *(spellings[80 + word].upper() for word in words[order])]
        pairs.append(SentencePair(target, [spellings[word] for word in words]))
        gold_alignments.append(np.vstack([np.zeros(len(words)), np.eye(len(words))[order]]) > 0)
    return pairs, gold_alignments


has_eflomal = (
    shutil.which(aligners.EFLOMAL_PROGRAM) or (BIN_DIRECTORY / aligners.EFLOMAL_PROGRAM).exists()
)
needs_eflomal = pytest.mark.skipif(not has_eflomal, reason="needs eflomal")


@pytest.mark.parametrize(
    "align",
    [aligners.align_with_hmm, pytest.param(aligners.align_with_eflomal, marks=needs_eflomal)],
)
def test_aligner_recovers_a_synthetic_alignment(align):
    pairs, gold_alignments = generate_pairs(400)
    predicted = np.concatenate([alignment.ravel() for alignment in align(pairs)])
    gold = np.concatenate([alignment.ravel() for alignment in gold_alignments])
    assert 0 <= predicted.min() <= predicted.max() <= 1.0001
    assert 2 * (gold & (predicted > 0.5)).sum() / (gold.sum() + (predicted > 0.5).sum()) > 0.95


def test_overlong_pair_is_unaligned_and_does_not_affect_other_pairs():
    pairs, _ = generate_pairs(30)
    long_pair = SentencePair(["a"] * (aligners.MAX_HMM_WORDS + 1), ["b"])
    alignments = [*aligners.align_with_hmm([*pairs[:5], long_pair, *pairs[5:]])]
    assert not alignments.pop(5).any()
    assert all(map(np.array_equal, alignments, aligners.align_with_hmm(pairs), strict=True))
