from dataclasses import replace

import pytest

from report.simulation import (
    BASELINE,
    GRAFT,
    NAMES_WITH_MARKUP,
    SELF,
    TAGALOG,
    TEACHER,
    UNSUP,
    YORUBA,
    simulate_results,
)
from udgraft.evaluation.scores import METRICS
from udgraft.experiment.results import (
    System,
)
from udgraft.report.experiment.output import print_summary
from udgraft.report.experiment.scores import ScoreIndex
from udgraft.report.experiment.verdicts import build_verdicts, describe_method
from udgraft.treebank.languages import resolve_language


def get_first_verdict(results):
    verdict = build_verdicts(ScoreIndex(results))[0]
    return verdict.effect, " ".join([verdict.headline, *verdict.details])


def simulate_wins(gains, win_count):
    """Return equal systems, except that the last is better in `win_count` sentences."""
    results = simulate_results(gains)
    for run in results.runs:
        run.counts["Breton-KEB"][..., 0] = 1
    results.runs[-1].counts["Breton-KEB"][:win_count, :, 0] += 1
    return results


def test_verdict_reports_pooled_gain_and_significant_losses():
    results = simulate_results(test_sets=TAGALOG)
    baseline, graft = (
        sum(counts[:, METRICS.index("LAS")].sum(0) for counts in results.runs[i].counts.values())
        for i in (1, 4)
    )
    effect, text = get_first_verdict(results)
    assert effect == "helped"
    assert f"graft helped: +{100 * (graft[0] - baseline[0]) / graft[1]:.1f} LAS" in text
    assert "p < 0.001" in text
    assert "Hurt: unsup (−" in text


@pytest.mark.parametrize(
    ("gains", "effect", "phrase"),
    [
        ({BASELINE: 0, SELF: 0}, "unclear", "Nothing clearly helped"),
        ({BASELINE: 0, UNSUP: -15}, "hurt", "a significant loss"),
        ({TEACHER: 15, BASELINE: 0, GRAFT: 15}, "unclear", "does not clearly beat the teacher"),
        ({TEACHER: 30, BASELINE: 0, GRAFT: 15}, "unclear", "is worse than the teacher"),
        ({TEACHER: 0, GRAFT: 15}, "helped", "LAS over teacher"),
        ({TEACHER: 15, BASELINE: 0}, "unclear", "No system was compared"),
    ],
)
def test_verdict_classifies_effect(gains, effect, phrase):
    actual, text = get_first_verdict(simulate_results(gains))
    assert actual == effect
    assert phrase in text


@pytest.mark.parametrize("graft_gain", [-15, 0, 15, 33])
def test_verdict_says_when_the_teacher_beats_every_student(graft_gain):
    text = get_first_verdict(simulate_results({TEACHER: 25, BASELINE: 0, GRAFT: graft_gain}))[1]
    assert ("The teacher beats every student" in text) == (graft_gain < 25)


@pytest.mark.parametrize(("metric", "expected"), [("UAS", "helped"), ("LAS", "unclear")])
def test_verdict_uses_the_recipes_metric(metric, expected):
    results, las = simulate_results({BASELINE: 0, GRAFT: 15}, metric=metric), METRICS.index("LAS")
    baseline, graft = (run.counts["Breton-KEB"] for run in results.runs)
    graft[:, las] = baseline[:, las]
    effect, text = get_first_verdict(results)
    assert effect == expected
    assert text.index(metric) < text.index("went from")


def test_holm_correction_depends_on_system_count():
    # The sign test gives p = 2 / 2**7, and the Holm correction for ten systems gives 0.156.
    assert get_first_verdict(simulate_wins({BASELINE: 0, GRAFT: 0}, 7))[0] == "helped"
    gains = {BASELINE: 0} | {System(f"arm{index}"): 0 for index in range(10)}
    effect, text = get_first_verdict(simulate_wins(gains, 7))
    assert effect == "unclear"
    assert "p = 0.156" in text


def test_single_language_system_is_excluded_for_other_languages():
    gains = {BASELINE: 0, System("graft", "graft", 100, "br"): 20}
    assert "No system was compared" in get_first_verdict(simulate_results(gains, [YORUBA]))[1]
    assert "graft (br alone) helped" in get_first_verdict(simulate_results(gains))[1]


def test_verdict_reports_missing_test_set():
    results = replace(simulate_results(), languages={resolve_language("kw"): "zero-shot"})
    assert "No test set" in get_first_verdict(results)[1]


def test_seeds_with_opposite_signs_give_unclear_effect():
    results = simulate_results({BASELINE: 0, System("graft"): 20}, seeds=(1, 2))
    runs = {(run.system.arm, run.seed): run for run in results.runs}
    assert get_first_verdict(results)[0] == "helped"
    for name, counts in runs["baseline", 2].counts.items():
        runs["graft", 2].counts[name] = counts.copy()
        runs["graft", 2].counts[name][:3, :, 0] = 0
    effect, text = get_first_verdict(results)
    assert effect == "unclear"
    assert "by seed +" in text


def test_method_note_mentions_single_seed():
    assert "one seed only" in describe_method(ScoreIndex(simulate_results()))
    assert "one seed only" not in describe_method(ScoreIndex(simulate_results(seeds=(1, 2))))


def test_summary_starts_with_sample_notice_and_lists_every_system(capsys):
    names = [*NAMES_WITH_MARKUP, "[bold]a", ":smile:", *(f"arm-{index}" for index in range(14))]
    results = simulate_results({BASELINE: 0} | {System(name): 9 for name in names})
    print_summary(replace(results, is_on_sample=True))
    output = capsys.readouterr().out
    assert output.startswith("These figures mean nothing")
    assert "Breton: " in output
    assert max(map(len, output.splitlines())) <= 100
    assert all(name in output.partition("\nLAS\n")[2] for name in names)
