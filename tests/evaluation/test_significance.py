"""Tests of the bootstrap against SciPy, udapi, exact enumeration and a true null hypothesis."""

import runpy
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from udgraft.errors import InputError
from udgraft.evaluation.significance import (
    apply_holm_correction,
    bootstrap,
    choose_sample_count,
    compute_resampled_sums,
)


@pytest.fixture(scope="module")
def benchmark_script():
    return runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "significance.py")


def simulate_counts(seed, sentence_count, accuracies):
    rng = np.random.default_rng(seed)
    gold = rng.integers(3, 40, (sentence_count, 1)).repeat(len(accuracies), axis=1)
    return np.stack([rng.binomial(gold, accuracies), gold, gold + rng.poisson(1, gold.shape)], -1)


def compute_f1(counts):
    correct, gold, system = np.moveaxis(counts, -1, 0)
    return 200 * correct / (gold + system)


def test_sample_weights_are_multinomial():
    weights = compute_resampled_sums(
        np.eye(3, dtype=np.float32), 100_000, np.random.SeedSequence(0)
    )
    outcomes = [outcome for outcome in product(range(4), repeat=3) if sum(outcome) == 3]
    observed = [(outcome == weights.T).all(axis=1).sum() for outcome in outcomes]
    expected = 100_000 * stats.multinomial.pmf(outcomes, 3, [1 / 3] * 3)
    assert stats.chisquare(observed, expected).pvalue > 0.01


def test_pooled_interval_matches_scipy():
    treebanks = [simulate_counts(0, 150, [0.9, 0.91]), simulate_counts(1, 61, [0.4, 0.45])]

    def compute_difference(*samples, axis):
        sums = sum(
            counts[indices].sum(-3) for counts, indices in zip(treebanks, samples, strict=True)
        )
        return compute_f1(sums)[..., 1] - compute_f1(sums)[..., 0]

    all_indices = [np.arange(len(counts)) for counts in treebanks]
    expected = stats.bootstrap(all_indices, compute_difference, method="percentile", random_state=0)
    actual = bootstrap([treebanks[0], simulate_counts(2, 9, [0, 1]), treebanks[1]]).compare(
        0, 1, [0, 2]
    )
    assert actual.difference == pytest.approx(compute_difference(*all_indices, axis=-1))
    assert actual.interval == pytest.approx(tuple(expected.confidence_interval), abs=0.1)
    assert actual.p_value == pytest.approx(
        2 * (expected.bootstrap_distribution <= 0).mean(), abs=0.02
    )


def test_intervals_match_udapi(real_data, benchmark_script, tmp_path):
    pytest.importorskip("udapi")
    gold, systems = benchmark_script["list_thai_files"](real_data)
    expected = benchmark_script["compute_udapi_intervals"](gold, systems[:2], 2000, tmp_path)
    actual = benchmark_script["compute_udgraft_intervals"](gold, systems[:2], 10_000)
    assert np.abs(actual - expected).max() < 0.15


def test_false_positive_rate_is_near_significance_level():
    p_values = [
        bootstrap([simulate_counts(seed, 200, [0.8, 0.8])], 1000, seed).compare(0, 1).p_value
        for seed in range(1000)
    ]
    assert 0.03 < np.mean(np.less(p_values, 0.05)) < 0.07


def test_results_depend_on_seed_but_not_on_other_systems():
    counts = simulate_counts(0, 80, [0.7, 0.5, 0.72])
    comparison = bootstrap([counts], 500).compare(0, 2)
    assert comparison == bootstrap([counts[:, [0, 2]]], 500).compare(0, 1)
    assert comparison != bootstrap([counts], 500, seed=1).compare(0, 2)
    assert comparison.p_value == bootstrap([counts], 500).compare(2, 0).p_value


def test_p_value_has_lower_and_upper_bounds():
    resampled = bootstrap(
        [simulate_counts(0, 100, [0.1, 0.9]), simulate_counts(0, 1, [0.1, 0.9])], 999
    )
    assert resampled.compare(0, 1).p_value == 2 / 1000
    assert resampled.compare(0, 0).p_value == 1
    assert resampled.compare(0, 1, [1]).p_value == 1


def test_p_value_is_at_least_that_of_sign_test():
    counts = np.full((500, 2, 3), 10)
    counts[:4, 0, 0] = 9
    assert bootstrap([counts]).compare(0, 1).p_value == stats.binomtest(4, 4).pvalue


def test_large_sums_are_exact():
    comparison = bootstrap([np.tile([2**24 + 1, 2**25, 2**25], (3, 1, 1))], 10).compare(0, 0)
    assert comparison.a_interval == (100 * (2**24 + 1) / 2**25,) * 2


def test_sample_count_above_memory_limit_is_rejected():
    with pytest.raises(InputError, match="number of samples"):
        bootstrap([simulate_counts(0, 5, [0.5, 0.5])], 10**10)


def test_holm_correction_matches_known_values():
    assert apply_holm_correction([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx(
        [0.04, 0.09, 0.09, 0.025, 0.9]
    )
    assert apply_holm_correction([0.6, 0.7]) == [1, 1]
    assert apply_holm_correction([]) == []
    assert max(apply_holm_correction([2 / (choose_sample_count(750) + 1)] * 750)) < 0.05
