import numpy as np
import pytest
from numpy.testing import assert_allclose

from trees.oracles import compute_reference_log_partition, enumerate_marginals
from udgraft.trees.inside_outside import compute_arc_marginals, compute_scaled_marginals
from udgraft.trees.simd import LANES


def round_to_float32(scores):
    """Return `scores` after a round trip through float32 probabilities."""
    with np.errstate(divide="ignore"):
        return np.log(np.exp(scores.clip(max=80)).astype(np.float32), dtype=float)


def run_inside_outside(arcs):
    """Return marginals and log-partitions for log-scores `arcs` (at most LANES, n, n + 1)."""
    sentence_count, length = arcs.shape[:2]
    weights = np.ones((1, length, length + 1, LANES), np.float32)
    weights[0, ..., :sentence_count] = np.exp(arcs).transpose(1, 2, 0)
    marginals, log_partitions = compute_arc_marginals(weights, np.full((1, LANES), length))
    return marginals[0, ..., :sentence_count].transpose(2, 0, 1), log_partitions[0, :sentence_count]


def assert_equals_enumeration(arcs, marginals, log_partition):
    expected_marginals, expected_log_partition = enumerate_marginals(arcs)
    assert_allclose(marginals, expected_marginals, atol=1e-4)
    assert_allclose(log_partition, expected_log_partition, atol=1e-4)
    assert not marginals[np.isneginf(arcs)].any()


@pytest.mark.parametrize("length", range(1, 7))
@pytest.mark.parametrize("deviation", [1, 10, 30, 100])
@pytest.mark.parametrize("forbidden_fraction", [0, 0.5])
def test_marginals_equal_enumeration(length, deviation, forbidden_fraction):
    generator = np.random.default_rng(length)
    arcs = round_to_float32(generator.normal(scale=deviation, size=(LANES, length, length + 1)))
    arcs[generator.random(arcs.shape) < forbidden_fraction] = -np.inf
    for sentence in zip(arcs, *run_inside_outside(arcs), strict=True):
        assert_equals_enumeration(*sentence)


@pytest.mark.parametrize("min_score", [-3, -100])
def test_lanes_of_unequal_length_equal_enumeration(min_score):
    generator = np.random.default_rng(1)
    weights = np.exp(generator.uniform(min_score, 0, (4, 6, 7, LANES))).astype(np.float32)
    weights[generator.random(weights.shape) < 0.3] = 0
    lengths = generator.integers(1, 7, (4, LANES))
    marginals, log_partitions = compute_arc_marginals(weights.copy(), lengths)
    for (group, lane), length in np.ndenumerate(lengths):
        sentence = group, slice(length), slice(length + 1), lane
        with np.errstate(divide="ignore"):
            arcs = np.log(weights[sentence].astype(float))
        assert_equals_enumeration(arcs, marginals[sentence], log_partitions[group, lane])
        marginals[sentence] = 0
    assert not marginals.any()


@pytest.mark.parametrize(("mean", "deviation"), [(-80, 0), (-70, 2), (60, 5), (0, 9), (-40, 30)])
def test_long_sentences_neither_underflow_nor_overflow(mean, deviation):
    generator = np.random.default_rng(1)
    arcs = round_to_float32(generator.normal(mean, deviation, (200, 201)))
    [marginals], [log_partition] = run_inside_outside(arcs[None])
    expected = compute_reference_log_partition(arcs)
    assert log_partition == pytest.approx(expected, abs=1e-3)
    assert_allclose(marginals.sum(axis=1), 1, atol=1e-4)
    # The marginals are the gradient of the log-partition.
    direction, step = generator.normal(size=arcs.shape), 1e-5
    slope = (compute_reference_log_partition(arcs + step * direction) - expected) / step
    assert (marginals * direction).sum() == pytest.approx(slope, abs=5e-3)


def test_typical_long_sentences_are_accurate_in_float32():
    deviations = np.linspace(0, 2, LANES)
    scores = np.random.default_rng(1).normal(-30, deviations, (1, 200, 201, LANES))
    *_, is_accurate = compute_scaled_marginals(
        np.exp(scores).astype(np.float32), np.full((1, LANES), 200)
    )
    assert is_accurate.all()


def test_padded_sentences_are_accurate_in_float32():
    weights = np.exp(np.random.default_rng(1).normal(0, 3, (1, 250, 251, LANES)))
    *_, is_accurate = compute_scaled_marginals(weights.astype(np.float32), np.full((1, LANES), 90))
    assert is_accurate.all()


def test_float64_is_accurate_where_float32_is_not():
    scores = np.random.default_rng(1).uniform(-80, 0, (1, 60, 61, LANES))
    weights, lengths = np.exp(scores), np.full((1, LANES), 60)
    assert not compute_scaled_marginals(weights.astype(np.float32), lengths)[2].all()
    _, log_totals, is_accurate = compute_scaled_marginals(weights, lengths)
    assert is_accurate.all()
    assert_allclose(
        log_totals[0], [compute_reference_log_partition(s) for s in scores[0].transpose(2, 0, 1)]
    )


def test_sentence_without_a_tree_does_not_affect_other_lanes():
    arcs = np.zeros((3, 4, 5))
    arcs[1] = np.where(np.eye(5)[[3, 4, 0, 3]], 0, -np.inf)  # Only crossing arcs.
    marginals, log_partitions = run_inside_outside(arcs)
    assert_allclose(log_partitions, [np.log(30), -np.inf, np.log(30)], atol=1e-5)
    assert not marginals[1].any()


def test_invalid_weight_shape_is_rejected():
    with pytest.raises(ValueError, match="have shapes"):
        compute_arc_marginals(np.ones((1, 3, 3, LANES), np.float32), np.full((1, LANES), 3))
