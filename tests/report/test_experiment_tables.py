import csv
import io
import re
import shutil
import subprocess
import tomllib
from statistics import mean, stdev

import pytest
from hypothesis import given
from hypothesis import strategies as st

from report.simulation import (
    BASELINE,
    BRETON,
    GAINS,
    GRAFT,
    NAMES_WITH_MARKUP,
    TAGALOG,
    TAMIL,
    YORUBA,
    make_other_test_sets,
    make_sweep_gains,
    make_test_set,
    simulate_results,
)
from udgraft.evaluation.scores import METRICS
from udgraft.experiment.results import (
    CurvePoint,
    System,
)
from udgraft.report.experiment import published, tables
from udgraft.report.experiment.scores import ScoreIndex
from udgraft.report.tables import build_table, format_csv, format_latex

ZERO = [BRETON, *TAGALOG, YORUBA]


def build_main_tables(scores, papers=()):
    systems = scores.primary_systems
    return [tables.build_score_table(scores, m, systems, papers) for m in tables.MAIN_MEASURES]


def parse_rows(table, *keys):
    rows = csv.DictReader(io.StringIO(format_csv(table)))
    return {" ".join(row[key] for key in keys or ["Test set"]): row for row in rows}


def compute_expected_scores(results, system, test_sets, metrics):
    """Return each seed's mean accuracy over `metrics`, pooled over `test_sets`."""
    values = []
    for run in (run for run in results.runs if run.system == system):
        sentences = [row for test_set in test_sets for row in run.counts[test_set.name].tolist()]
        words = sum(row[METRICS.index("LAS")][1] for row in sentences)
        correct = [sum(row[METRICS.index(metric)][0] for row in sentences) for metric in metrics]
        values.append(100 * mean(correct) / words)
    return values


def test_scores_are_pooled_by_words_and_averaged_over_seeds():
    others = make_other_test_sets(3)
    results = simulate_results(test_sets=[*ZERO, TAMIL, *others], seeds=(1, 2, 3))
    groups = {"Zero": ZERO, "Few": [TAMIL], "Other": others, "Yoruba-YTB": [YORUBA]}
    measures = (["UAS"], ["LAS"], ["UPOS", "UFeats", "Lemmas", "LAS"])
    for table, metrics in zip(build_main_tables(ScoreIndex(results)), measures, strict=True):
        rows = parse_rows(table)
        for name, test_sets in groups.items():
            for system in GAINS:
                values = compute_expected_scores(results, system, test_sets, metrics)
                assert float(rows[name][system.arm]) == pytest.approx(mean(values), abs=1e-4)
                deviation = float(rows[name][f"{system.arm} (sd)"])
                assert deviation == pytest.approx(stdev(values), abs=1e-4)


def test_marks_show_direction_of_significant_differences():
    results = simulate_results(sentence_count=300)
    results.runs[2].counts.update(results.runs[1].counts)
    for metric in ("UAS", "LAS"):
        table = tables.build_score_table(ScoreIndex(results), metric, list(GAINS))
        _, _, *cells = table.rows[0].cells
        assert [cell.mark for cell in cells] == ["", "", "▼", "▲"]
        assert [cell.is_best for cell in cells] == [False, False, False, True]


def test_unpredicted_metric_is_blank_and_excluded_from_rest():
    results = simulate_results(input="text")
    results.runs[-1].counts[BRETON.name][:, METRICS.index("Lemmas")] = 0
    scores = ScoreIndex(results)
    (expected,) = compute_expected_scores(results, GRAFT, [BRETON], ["UPOS", "UFeats", "LAS"])
    rest = parse_rows(build_main_tables(scores)[2])
    assert float(rest["Zero"]["graft"]) == pytest.approx(expected, abs=1e-4)
    pipeline = parse_rows(tables.build_pipeline_table(scores), "Measure")
    assert " ".join(pipeline) == "Tokens Words Sentences UPOS UFeats Lemmas UAS LAS"
    assert pipeline["Lemmas"]["graft"] == ""
    assert pipeline["Lemmas"]["self"] != ""


def test_aggregate_is_blank_if_a_test_set_is_unscored():
    results = simulate_results(test_sets=[BRETON, YORUBA])
    del results.runs[-1].counts[YORUBA.name]
    rows = parse_rows(build_main_tables(ScoreIndex(results))[1])
    assert rows["Breton-KEB"]["graft (mark)"] == "▲"
    assert rows["Yoruba-YTB"]["graft"] == rows["Zero"]["graft"] == ""


def test_curve_table_uses_mean_curve_over_seeds():
    results = simulate_results({BASELINE: 0}, seeds=(1, 2))
    for run, values in zip(results.runs, [(50, 70, 60), (50, 60, 62)], strict=True):
        run.curves[BRETON.name] = [CurvePoint(10 * i, uas, 0) for i, uas in enumerate(values)]
    rows = parse_rows(tables.build_curve_table(ScoreIndex(results), "UAS"), "Measure")
    actual = {measure: float(row["baseline"]) for measure, row in rows.items()}
    assert actual == {"last UAS": 61, "best UAS": 65, "UAS gap": -4}


def test_fold_score_uses_only_sentences_of_the_fold():
    results = simulate_results(
        test_sets=[make_test_set("Tagalog-Ugnayan", "tl", "Few", fold_sizes=(3, 5, 4))]
    )
    correct, words, _ = results.runs[-1].counts["Tagalog-Ugnayan"][3:8, METRICS.index("LAS")].T
    rows = parse_rows(tables.build_fold_table(ScoreIndex(results)), "Fold")
    assert float(rows["2"]["graft"]) == pytest.approx(100 * sum(correct) / sum(words), abs=1e-4)


def test_main_table_has_one_column_per_arm_and_amount_table_has_all_conditions():
    scores = ScoreIndex(simulate_results(make_sweep_gains()))
    main, sweep = build_main_tables(scores)[0], tables.build_amount_tables(scores)[0]
    headings = ["teacher", "baseline", "self 1,000", "unsup 1,000", "graft 1,000"]
    assert [column.heading for column in main.columns[1:]] == headings
    assert len({column.heading for column in sweep.columns[1:]}) == 19
    assert "graft 300 (br alone)" in parse_rows(sweep)["Breton-KEB"]


@given(st.text() | st.sampled_from([*NAMES_WITH_MARKUP, "\t=1+1", "+1", "-1", "@SUM(A1)"]))
def test_csv_escapes_spreadsheet_formulas(text):
    rows = list(
        csv.reader(io.StringIO(format_csv(build_table("", "", "", [text, "n"], [[text, -1]]))))
    )
    assert [row[1] for row in rows] == ["n", "-1"]
    assert not any(row[0].lstrip().startswith(("=", "+", "-", "@")) for row in rows)


@pytest.mark.skipif(not all(map(shutil.which, ["pdflatex", "pdftotext"])), reason="needs LaTeX")
def test_latex_compiles_without_overflow_and_escapes_names(tmp_path):
    names = [*NAMES_WITH_MARKUP, r"\input{x}", "[1cm]", "*a", "a--b", "#|"]
    gains = make_sweep_gains() | {System(name): 0 for name in NAMES_WITH_MARKUP}
    others = [make_test_set(name, "en", "Other") for name in names] + make_other_test_sets(40)
    scores = ScoreIndex(simulate_results(gains, [*ZERO, *others], (1, 2), 20))
    paper = tomllib.loads(published.PUBLISHED_PATH.read_text("utf-8"))["mao-2.13"]
    matching = {test_set.name for test_set in ZERO}
    papers = [
        published.PublishedTable(**paper["tables"][0], pools=paper["pools"], matching=matching)
    ]
    latex_tables = [
        *build_main_tables(scores, papers),
        tables.build_other_treebank_table(scores, "UAS"),
    ]
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage[margin=2.5cm]{geometry}"
        r"\usepackage{amssymb,booktabs,longtable}\begin{document}"
        + "\n".join(format_latex(table) + r"\clearpage" for table in latex_tables)
        + r"\end{document}",
        "utf-8",
    )
    command = [
        "pdflatex",
        "-halt-on-error",
        "-no-shell-escape",
        "-interaction=nonstopmode",
        "paper",
    ]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
    assert "Overfull \\hbox" not in process.stdout
    pdf_text = subprocess.check_output(["pdftotext", "paper.pdf", "-"], cwd=tmp_path, text=True)
    for name in names:  # LaTeX's default font draws an underscore as a rule.
        assert re.search(re.escape(name).replace("_", "[_ ]?"), pdf_text), name
