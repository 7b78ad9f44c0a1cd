"""Queries of an experiment's scores and significance tests, for single or pooled test sets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from udgraft.evaluation.scores import METRICS, Score
from udgraft.evaluation.significance import (
    DEFAULT_SAMPLE_COUNT,
    BootstrapSamples,
    Comparison,
    bootstrap,
)
from udgraft.experiment.results import CurvePoint, Results, RunResult, System, TestSet
from udgraft.runs.recipe import TEACHER

ATTACHMENT_METRICS = ("UAS", "LAS")
REST_METRICS = ("UPOS", "UFeats", "Lemmas", "LAS")
OTHER_SAMPLE_COUNT = 2000  # The group Other gets only significance marks, which need p ≥ 0.01.


@dataclass(frozen=True)
class TestSetGroup:
    """The test sets that one score pools: a single one, a language's, or a group's."""

    name: str
    test_sets: tuple[str, ...]
    __test__ = False  # Prevents collection by pytest.

    @classmethod
    def from_test_set(cls, test_set: TestSet) -> TestSetGroup:
        return cls(test_set.name, (test_set.name,))


class MeanScore(NamedTuple):
    mean: float
    standard_deviation: float | None  # None for a single seed


def filter_by_language(systems: Iterable[System], language_code: str) -> list[System]:
    """Return `systems` without those that augment only a language other than `language_code`."""
    return [system for system in systems if system.alone in (None, language_code)]


class ScoreIndex:
    def __init__(self, results: Results):
        self.results = results
        self.runs: dict[System, list[RunResult]] = {}  # one for each seed
        for run in results.runs:
            self.runs.setdefault(run.system, []).append(run)
        self.systems = list(self.runs)
        self.seed_count = max(map(len, self.runs.values()))
        self.arms: dict[str, list[System]] = {}
        for system in self.systems:
            self.arms.setdefault(system.arm, []).append(system)
        self.reference = results.reference
        self.teacher = self.arms.get(TEACHER, [None])[0]
        self.test_sets = {
            group: [test_set for test_set in results.test_sets if test_set.group == group]
            for group in ("Few", "Zero", "Other")
        }
        self.target_test_sets = self.test_sets["Few"] + self.test_sets["Zero"]
        self.aggregates = [
            TestSetGroup(name, tuple(test_set.name for test_set in test_sets))
            for name, test_sets in self.test_sets.items()
            if test_sets
        ]
        self._totals = {  # For each seed, arrays of shape (METRICS, 3) by test set.
            system: [{name: counts.sum(0) for name, counts in run.counts.items()} for run in runs]
            for system, runs in self.runs.items()
        }

    def get_label(self, system: System) -> str:
        """Return the arm's name, with the settings that distinguish `system` within the arm."""
        has_several_amounts = len({other.amount for other in self.arms[system.arm]}) > 1
        amount = f" {system.amount:,}" if has_several_amounts and system.amount else ""
        return system.arm + amount + (f" ({system.alone} alone)" if system.alone else "")

    @cached_property
    def primary_systems(self) -> list[System]:
        """Return each arm's system for all languages at the recipe's amount, or at its largest."""
        default_amount, selected = self.results.recipe.augment.sentences, []
        for systems in self.arms.values():
            candidates = [system for system in systems if not system.alone] or systems
            amounts = {system.amount or 0 for system in candidates}
            amount = default_amount if default_amount in amounts else max(amounts)
            selected += [system for system in candidates if (system.amount or 0) == amount]
        return selected if self.reference in selected else [self.reference, *selected]

    @cached_property
    def sweeps(self) -> dict[str, list[System]]:
        """Return the systems of each arm that has more than one."""
        return {
            arm: sorted(systems, key=lambda system: (system.alone or "", system.amount or 0))
            for arm, systems in self.arms.items()
            if len(systems) > 1
        }

    def is_scored(self, system: System, *test_sets: str) -> bool:
        return all(name in totals for totals in self._totals[system] for name in test_sets)

    def get_seed_scores(self, system: System, group: TestSetGroup, measure: str) -> list[float]:
        """Return each seed's F1 for `measure`, a metric or "Rest", with `group` pooled by words."""
        indices = [METRICS.index(m) for m in (REST_METRICS if measure == "Rest" else [measure])]
        scores = []
        for totals in self._totals[system] if self.is_scored(system, *group.test_sets) else ():
            pooled = np.sum([totals[name] for name in group.test_sets], axis=0)[indices]
            # The counts of a metric that the system does not predict are all zero.
            if predicted := [Score(*counts).f1 for counts in pooled.tolist() if any(counts)]:
                scores.append(fmean(predicted))
        return scores

    def get_score(self, system: System, group: TestSetGroup, measure: str) -> MeanScore | None:
        if not (scores := self.get_seed_scores(system, group, measure)):
            return None
        return MeanScore(fmean(scores), stdev(scores) if len(scores) > 1 else None)

    def get_mean(self, system: System, group: TestSetGroup, measure: str) -> float | None:
        score = self.get_score(system, group, measure)
        return score.mean if score else None

    def get_fold_scores(self, system: System, test_set: TestSet) -> list[float]:
        """Return the LAS on each fold of `test_set`, with the counts summed over seeds."""
        if not self.is_scored(system, test_set.name):
            return []
        counts = self._sum_over_seeds(system, test_set.name, ["LAS"])[:, 0]
        folds = np.split(counts, np.cumsum(test_set.fold_sizes)[:-1])
        return [Score(*fold.sum(0).tolist()).f1 for fold in folds]

    def get_mean_curve(self, system: System, test_set: str) -> list[CurvePoint]:
        """Return the mean test curve over seeds, interpolated at the first seed's updates."""
        curves = [np.array(c) for run in self.runs[system] if (c := run.curves.get(test_set))]
        if not curves:
            return []
        updates = curves[0][:, 0]
        uas, las = (
            np.mean([np.interp(updates, c[:, 0], c[:, i]) for c in curves], axis=0).tolist()
            for i in (1, 2)
        )
        return list(map(CurvePoint, updates.astype(int).tolist(), uas, las, strict=True))

    def compare_systems(
        self, a: System, b: System, group: TestSetGroup, metric: str
    ) -> Comparison | None:
        """Return the bootstrap test of `b` against `a` on UAS or LAS, if both have that score."""
        if a == b or not all(self.get_score(system, group, metric) for system in (a, b)):
            return None
        first, second = (
            len(ATTACHMENT_METRICS) * self.systems.index(system) + ATTACHMENT_METRICS.index(metric)
            for system in (a, b)
        )
        samples, indices = zip(*(self._samples[name] for name in group.test_sets), strict=True)
        return samples[0].compare(first, second, indices)

    @cached_property
    def _samples(self) -> dict[str, tuple[BootstrapSamples, int]]:
        """Return each test set's bootstrap and its index there. No group spans both bootstraps."""
        scored = {name for run in self.results.runs for name in run.counts}
        by_name: dict[str, tuple[BootstrapSamples, int]] = {}
        for test_sets, sample_count in (
            (self.target_test_sets, DEFAULT_SAMPLE_COUNT),
            (self.test_sets["Other"], OTHER_SAMPLE_COUNT),
        ):
            names = [test_set.name for test_set in test_sets if test_set.name in scored]
            samples = bootstrap([self._stack_system_counts(name) for name in names], sample_count)
            by_name |= {name: (samples, index) for index, name in enumerate(names)}
        return by_name

    def _stack_system_counts(self, test_set: str) -> NDArray[np.integer]:
        """Return shape (sentences, systems × `ATTACHMENT_METRICS`, 3), with zeros if unscored."""
        counts = {
            system: self._sum_over_seeds(system, test_set, ATTACHMENT_METRICS)
            for system in self.systems
            if self.is_scored(system, test_set)
        }
        zeros = np.zeros_like(next(iter(counts.values())))
        return np.concatenate([counts.get(s, zeros) for s in self.systems], axis=1, dtype=np.int32)

    def _sum_over_seeds(
        self, system: System, test_set: str, metrics: Sequence[str]
    ) -> NDArray[np.integer]:
        indices = [METRICS.index(metric) for metric in metrics]
        return np.sum([run.counts[test_set][:, indices] for run in self.runs[system]], axis=0)
