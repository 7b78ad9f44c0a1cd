import csv
import random
from pathlib import Path

import numpy as np
import pytest

from udgraft.evaluation.regression import INTERCEPT, MISSING_LEVEL, Term, regress
from udgraft.report.regression import regression_table
from udgraft.report.tables import format_csv, format_latex

# Table 5 of Sriwirote et al.: a coefficient and a p-value for UAS, then for LAS. 0 is "<0.001".
TABLE_5 = {
    INTERCEPT: (84.7953, 0, 76.0953, 0),
    Term("category", "open-source"): (2.0221, 0, 1.7424, 0.035),
    Term("architecture", "arc-standard"): (1.0420, 0.011, 0.0563, 0.937),
    Term("architecture", "arc-eager"): (1.0622, 0.010, 0.4103, 0.566),
    Term("encoder", "PhayaThaiBERT"): (1.2665, 0, 1.6927, 0.001),
    Term("augmented", "yes"): (0.4487, 0.174, 0.7599, 0.195),
    Term("upos", "gold"): (2.2607, 0, 4.5311, 0),
    Term("upos", "auto"): (0.4217, 0.259, 0.8011, 0.227),
}
TEST_WORDS = {"PUD": 2167, "TUD": 7683}


@pytest.mark.parametrize(("metric", "column", "r_squared"), [("UAS", 0, 0.54), ("LAS", 2, 0.507)])
def test_regression_reproduces_table_5_of_the_thai_paper(metric, column, r_squared):
    lines = Path(__file__).with_name("thai_table_4.tsv").read_text().splitlines()
    rows = list(csv.DictReader(lines[1:], delimiter="\t"))
    factors = [{term.factor: row[term.factor] for term in TABLE_5 if term.factor} for row in rows]
    references = {"architecture": "graph", "upos": "none"}
    rounded = np.array([float(row[metric]) for row in rows])
    # A score is a ratio of integers, so its rounding can be inverted.
    word_counts = np.array([TEST_WORDS[row["treebank"]] for row in rows])
    unrounded = 100 * np.round(rounded * word_counts / 100) / word_counts
    for scores, tolerance in ((rounded, 0.002), (unrounded, 0.00005)):
        fit = regress(factors, scores, references)
        assert (fit.system_count, round(fit.r_squared, 3)) == (92, r_squared)
        coefficients = {term: estimate.coefficient for term, estimate in fit.estimates.items()}
        expected = {term: row[column] for term, row in TABLE_5.items()}
        assert coefficients == pytest.approx(expected, abs=tolerance)
    p_values = {term: round(estimate.p_value, 3) for term, estimate in fit.estimates.items()}
    assert p_values == {term: row[column + 1] for term, row in TABLE_5.items()}


@pytest.mark.parametrize("seed", range(5))
def test_unbalanced_grids_match_statsmodels(seed):
    from pandas import DataFrame
    from statsmodels.formula.api import ols

    rng = random.Random(seed)
    factors = [{name: rng.choice("abc") for name in "xyz"} for _ in range(30)]
    scores = [rng.gauss(80 + (system["x"] == "b"), 1) for system in factors]
    data = {name: [system[name] for system in factors] for name in "xyz"} | {"score": scores}
    expected = ols("score ~ x + y + z", DataFrame(data)).fit()
    fit = regress(factors, scores, dict.fromkeys("xyz", "a"))
    assert (fit.r_squared, fit.degrees_of_freedom) == pytest.approx((expected.rsquared, 23))
    for term, estimate in fit.estimates.items():
        name = f"{term.factor}[T.{term.level}]" if term.factor else "Intercept"
        assert estimate == pytest.approx(
            (expected.params[name], expected.bse[name], expected.pvalues[name])
        )


def test_constant_aliased_and_missing_factors_are_reported():
    internal = [{"data": "th", "parser": name, "toolkit": "own"} for name in ("graph", "eager") * 2]
    factors = [*internal, {"data": "th", "toolkit": "stanza"}]
    scores = [80, 82, 81, 84, 90]
    fit = regress(factors, scores)
    assert fit.constant == ["data"]
    assert fit.aliased == {Term("toolkit", "stanza"): [Term("parser", MISSING_LEVEL)]}
    assert [e.coefficient for e in fit.estimates.values()] == pytest.approx([80.5, 2.5, 9.5])

    table = regression_table([(f, {"UAS": s}) for f, s in zip(factors, scores, strict=True)])
    assert [[cell.text for cell in row.cells[:3]] for row in table.rows] == [
        ["(Intercept)", "", "80.50"],
        ["parser", "eager", "+2.50"],
        ["parser", MISSING_LEVEL, "+9.50"],
        ["toolkit", "stanza", "aliased"],
        ["R²", "", "0.960"],
    ]
    assert "constant: data" in table.note
    assert "toolkit = stanza is aliased with parser" in table.note
    assert "parser,eager,2.5," in format_csv(table)
    assert r"\textless{}0.001" in format_latex(table)


@pytest.mark.parametrize("scores", [[70], [70, 75], [70, 75, 70, 75], [70, 70, 70], [0, 0, 0]])
def test_exact_fit_has_no_p_values(scores):
    fit = regress([{"x": "ab"[i % 2]} for i in range(len(scores))], scores)
    assert {estimate[1:] for estimate in fit.estimates.values()} == {(None, None)}
    assert fit.r_squared == (pytest.approx(1) if 75 in scores else None)


def test_each_metric_is_fitted_to_systems_that_have_it():
    rows = [({"x": x}, {"UPOS": 90 + i}) for i, x in enumerate("abab")]
    rows[0][1]["LAS"], rows[1][1]["LAS"] = 70, float("nan")
    note = regression_table(rows).note
    assert "UPOS: Least squares over 4 systems" in note
    assert "LAS: Least squares over 1 system," in note
    assert regression_table([]).rows == []
    with pytest.raises(ValueError, match="no system has 'c'"):
        regress([{"x": "a"}], [1], {"x": "c"})
