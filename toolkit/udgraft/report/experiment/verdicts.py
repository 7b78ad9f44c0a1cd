"""The verdict for each target language: the best system, its gain and its significance."""

from dataclasses import dataclass, field
from math import ceil
from typing import Literal, NamedTuple

import numpy as np

from udgraft.evaluation.significance import (
    DEFAULT_SAMPLE_COUNT,
    SIGNIFICANCE_LEVEL,
    Comparison,
    apply_holm_correction,
)
from udgraft.experiment.results import System
from udgraft.io.logging import format_count
from udgraft.report.experiment.scores import (
    ATTACHMENT_METRICS,
    ScoreIndex,
    TestSetGroup,
    filter_by_language,
)
from udgraft.report.tables import CellValue, Table, build_table, format_number, make_number_cell
from udgraft.treebank.languages import Language

MAX_LISTED_ARMS = 6

Effect = Literal["helped", "hurt", "unclear"]


class SystemComparison(NamedTuple):
    system: System
    comparison: Comparison
    adjusted_p_value: float
    seed_differences: list[float]

    @property
    def effect(self) -> Effect:
        seeds_disagree = min(self.seed_differences) < 0 < max(self.seed_differences)
        if self.adjusted_p_value > SIGNIFICANCE_LEVEL or seeds_disagree:
            return "unclear"
        return "helped" if self.comparison.difference > 0 else "hurt"

    @property
    def difference_text(self) -> str:
        return format_number(self.comparison.difference)


@dataclass
class Verdict:
    language: Language
    effect: Effect
    headline: str
    details: list[str] = field(default_factory=list)
    best_system: System | None = None


def build_verdicts(scores: ScoreIndex) -> list[Verdict]:
    return [_build_verdict(scores, language) for language in scores.results.languages]


def describe_method(scores: ScoreIndex) -> str:
    """Return the note on the significance tests, or an empty string if there were none."""
    if not any(_compare_systems(scores, language, "LAS") for language in scores.results.languages):
        return ""
    method = (
        f"Intervals (95%) and p-values come from {DEFAULT_SAMPLE_COUNT:,} paired bootstrap samples "
        "of the test sentences. A verdict's p-values are corrected for the number of systems "
        "(Holm); its interval is not, so the best system's gain may be slightly overestimated."
    )
    if scores.seed_count == 1:
        return f"{method} There is one seed only, so the variance of training is not measured."
    return (
        f"{method} The counts of {scores.seed_count} seeds are summed, so p does not cover the "
        "variance of training. A verdict also requires the same sign for all seeds, and the tables "
        "give their standard deviation."
    )


def build_comparison_table(scores: ScoreIndex) -> Table:
    rows: list[list[CellValue]] = []
    for language in scores.results.languages:
        for metric in ATTACHMENT_METRICS:
            for system, comparison, adjusted, _ in _compare_systems(scores, language, metric):
                differences = comparison.difference, *comparison.interval
                cells = [make_number_cell(value, "+z.1f") for value in differences]
                cells += [make_number_cell(p, ".4f") for p in (comparison.p_value, adjusted)]
                rows.append([language.name, metric, scores.get_label(system), *cells])
    headings = ["Language", "Metric", "System", "Difference", "From", "To", "p", "Corrected p"]
    title = f"Every system against {scores.get_label(scores.reference)}"
    note = "With 95% intervals, on each language's test sets pooled."
    return build_table("comparisons", title, note, headings, rows, is_collapsed=True)


def _pool_test_sets(scores: ScoreIndex, language: Language) -> TestSetGroup:
    names = (t.name for t in scores.target_test_sets if t.language.code == language.code)
    return TestSetGroup(language.name, tuple(names))


def _compare_systems(
    scores: ScoreIndex, language: Language, metric: str, baseline: System | None = None
) -> list[SystemComparison]:
    """Compare each candidate system with `baseline` (default: the reference); the best is first."""
    group, baseline = _pool_test_sets(scores, language), baseline or scores.reference
    comparisons = {
        system: comparison
        for system in filter_by_language(scores.systems, language.code)
        if group.test_sets and system not in (scores.reference, scores.teacher)
        if (comparison := scores.compare_systems(baseline, system, group, metric))
    }
    p_values = apply_holm_correction([comparison.p_value for comparison in comparisons.values()])
    results = []
    for (system, comparison), p_value in zip(comparisons.items(), p_values, strict=True):
        after, before = (scores.get_seed_scores(s, group, metric) for s in (system, baseline))
        differences = np.subtract(after, before).tolist()
        results.append(SystemComparison(system, comparison, p_value, differences))
    return sorted(results, key=lambda result: -result.comparison.difference)


def _build_verdict(scores: ScoreIndex, language: Language) -> Verdict:
    group, reference = _pool_test_sets(scores, language), scores.get_label(scores.reference)
    if not group.test_sets:
        return Verdict(language, "unclear", "No test set of this language was scored.")
    metric = scores.results.recipe.experiment.metric
    if not (results := _compare_systems(scores, language, metric)):
        score = scores.get_mean(scores.reference, group, metric)
        details = [] if score is None else [f"{metric} is {score:.1f}."]
        return Verdict(language, "unclear", f"No system was compared with {reference}.", details)

    best = next((result for result in results if result.effect == "helped"), results[0])
    name, gain = scores.get_label(best.system), f"{best.difference_text} {metric}"
    headline = {
        "helped": f"{name} helped: {gain} over {reference}.",
        "unclear": f"Nothing clearly helped. At best, {name} is {gain} from {reference}.",
        "hurt": f"Nothing helped. At best, {name} is {gain} from {reference}, a significant loss.",
    }[best.effect]
    verdict = Verdict(language, best.effect, headline, best_system=best.system)
    verdict.details += [
        f"{each} went from {result.comparison.a:.1f} to {result.comparison.b:.1f}: "
        f"{result.difference_text} ({_format_significance(result)})."
        for each in dict.fromkeys([metric, *ATTACHMENT_METRICS])
        for result in _compare_systems(scores, language, each)
        if result.system == best.system
    ]
    if best.effect == "helped" and scores.teacher not in (None, scores.reference):
        _compare_with_teacher(scores, verdict, metric)
    verdict.headline += _describe_teacher_lead(scores, language, metric)
    others = [r for r in results if (r.system.arm, r.effect) != (best.system.arm, best.effect)]
    verdict.details += _list_arms_by_effect(scores, others)
    return verdict


def _format_significance(result: SystemComparison) -> str:
    low, high = map(format_number, result.comparison.interval)
    text = f"interval {low} to {high}, p "
    # If every sample has the same sign, the bootstrap gives only an upper bound.
    if result.adjusted_p_value < 0.001 or result.comparison.p_value <= 2 / DEFAULT_SAMPLE_COUNT:
        text += f"< {ceil(1000 * result.adjusted_p_value) / 1000}"
    else:
        text += f"= {result.adjusted_p_value:.3f}"
    if len(result.seed_differences) > 1:
        text += f"; by seed {', '.join(map(format_number, result.seed_differences))}"
    return text


def _compare_with_teacher(scores: ScoreIndex, verdict: Verdict, metric: str) -> None:
    """Downgrade `verdict` to "unclear" unless its best system also outperforms the teacher."""
    for result in _compare_systems(scores, verdict.language, metric, scores.teacher):
        if result.system == verdict.best_system:
            gain, significance = result.difference_text, _format_significance(result)
            verdict.details.append(f"Against the teacher it is {gain} {metric} ({significance}).")
            if result.effect != "helped":
                verdict.effect = "unclear"
                relation = "is worse than" if result.effect == "hurt" else "does not clearly beat"
                verdict.headline += f" But it {relation} the teacher."


def _describe_teacher_lead(scores: ScoreIndex, language: Language, metric: str) -> str:
    """Return a sentence if the teacher's score is above every other system's, and else ""."""
    group = _pool_test_sets(scores, language)
    means = {
        system: mean
        for system in filter_by_language(scores.systems, language.code)
        if (mean := scores.get_mean(system, group, metric)) is not None
    }
    teacher_score = means.pop(scores.teacher, None) if scores.teacher else None
    if teacher_score is None or not means or teacher_score <= max(means.values()):
        return ""
    return (
        f" The teacher beats every student: {teacher_score:.1f} {metric}, against at most "
        f"{max(means.values()):.1f}."
    )


def _list_arms_by_effect(scores: ScoreIndex, results: list[SystemComparison]) -> list[str]:
    """Return a line for each effect, with each arm's system of the largest absolute difference."""
    prefixes = {"helped": "Also helped", "hurt": "Hurt", "unclear": "No clear difference"}
    lines = []
    for effect, prefix in prefixes.items():
        by_arm: dict[str, str] = {}
        for result in sorted(results, key=lambda result: -abs(result.comparison.difference)):
            if result.effect == effect:
                text = f"{scores.get_label(result.system)} ({result.difference_text})"
                by_arm.setdefault(result.system.arm, text)
        items = list(by_arm.values())
        if len(items) > MAX_LISTED_ARMS:
            items[MAX_LISTED_ARMS:] = [f"and {format_count(len(items) - MAX_LISTED_ARMS, 'other')}"]
        if items:
            lines.append(f"{prefix}: {', '.join(items)}.")
    return lines
