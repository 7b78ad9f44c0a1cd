"""Simulated experiment results, with a specified accuracy gain for each system."""

import numpy as np

from udgraft.evaluation.scores import METRICS
from udgraft.experiment import results
from udgraft.experiment.results import CurvePoint, RunResult, StageRecord, SubwordCoverage, System
from udgraft.runs.recipe import Recipe
from udgraft.treebank.languages import resolve_language

TEACHER, BASELINE = System("teacher"), System("baseline")
SELF, UNSUP, GRAFT = (System(method, method, 1000) for method in ("self", "unsup", "graft"))
GAINS = {TEACHER: 0, BASELINE: 0, SELF: 0, UNSUP: -8, GRAFT: 8}
SOURCE_CODES = ["ga", "cy", "fr", "en", "id", "de", "tr", "ar", "zh", "wo"]
NAMES_WITH_MARKUP = ["<script>", "=1+1", "%_&", "$x$", "_hidden"]


def make_test_set(name, code, group="Zero", training_sentence_count=0, **fields):
    return results.TestSet(name, resolve_language(code), group, training_sentence_count, **fields)


BRETON, YORUBA = make_test_set("Breton-KEB", "br"), make_test_set("Yoruba-YTB", "yo")
TAGALOG = [make_test_set("Tagalog-TRG", "tl"), make_test_set("Tagalog-Ugnayan", "tl")]
TAMIL = make_test_set("Tamil-TTB", "ta", "Few", 400)


def make_other_test_sets(count):
    sizes = np.geomspace(20, 150_000, count).astype(int) * (np.arange(count) % 5 > 1)
    return [make_test_set(f"Language{i}-UD", "en", "Other", int(n)) for i, n in enumerate(sizes)]


def simulate_results(gains=GAINS, test_sets=(BRETON,), seeds=(1,), sentence_count=60, **experiment):
    """Return results in which a system's LAS is 55, plus its gain on the target languages."""
    rng = np.random.default_rng(0)
    lengths = {
        test_set.name: rng.integers(3, 30, (sum(test_set.fold_sizes) or sentence_count, 1))
        for test_set in test_sets
    }
    runs = []
    for system, gain in gains.items():
        for seed in seeds:
            run = RunResult(system, seed, 2000 if system == TEACHER else 800, {})
            for test_set in test_sets:
                word_counts, is_target = lengths[test_set.name], test_set.group != "Other"
                accuracies = 55 + gain * is_target + 10 * (np.array(METRICS) != "LAS")
                correct = rng.binomial(word_counts, accuracies / 100)
                counts = np.stack(np.broadcast_arrays(correct, word_counts, word_counts), axis=-1)
                run.counts[test_set.name] = counts.astype(np.int32)
                if is_target:
                    run.curves[test_set.name] = _simulate_curve(run.updates, gain, rng)
            runs.append(run)
    names = [f"{test_set.name} test" for test_set in test_sets[:12]]
    fractions = np.maximum(rng.uniform(0, 0.7, (len(names), len(names))), np.eye(len(names)))
    return results.Results(
        recipe=Recipe(name="simulated", experiment=experiment),
        is_on_sample=False,
        languages={t.language: f"{t.group.lower()}-shot" for t in test_sets if t.group != "Other"},
        source_languages=list(map(resolve_language, SOURCE_CODES)),
        reference=BASELINE if BASELINE in gains else next(iter(gains)),
        test_sets=list(test_sets),
        runs=runs,
        synthetic=[],
        coverage=SubwordCoverage(names, fractions.tolist()),
        stages=[StageRecord("teacher", 312.5, 2)],
        checksums={"raw/br.txt": "0123456789abcdef" * 4},
        versions={"torch": "2.6"},
    )


def make_sweep_gains():
    """Return gains for 20 systems: three methods at four amounts, two also for Breton alone."""
    gains = {TEACHER: 0, BASELINE: -1}
    for method, slope in (("self", 0.3), ("unsup", -1.5), ("graft", 2)):
        for step, amount in enumerate((100, 300, 500, 1000), 1):
            gains[System(method, method, amount)] = slope * step
            if method != "self" and amount != 500:
                gains[System(method, method, amount, "br")] = slope * step
    return gains


def _simulate_curve(updates, gain, rng):
    times = np.linspace(0, 1, 11)
    las = 55 + (gain - 4 * times) * (1 - np.exp(-6 * times)) + rng.normal(0, 0.3, len(times))
    points = zip(times, las.tolist(), strict=True)
    return [CurvePoint(int(time * updates), score + 10, score) for time, score in points]
