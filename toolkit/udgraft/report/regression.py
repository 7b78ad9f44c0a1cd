"""The table of a regression of scores on factors."""

import math
from collections.abc import Iterator, Mapping, Sequence

from udgraft.evaluation.regression import INTERCEPT, Regression, Term, regress
from udgraft.io.logging import format_count
from udgraft.report.tables import Cell, Column, Row, Table, make_number_cell

_MIN_PRINTED_P_VALUE = 0.001


def regression_table(rows: Sequence[tuple[Mapping[str, str], Mapping[str, float]]]) -> Table:
    """Return a table of coefficients, from `rows` of each system's factors and scores by metric.

    A factor's first level is its reference. Each metric is fitted to the systems that have it.
    """
    fits = {}
    for metric in dict.fromkeys(metric for _, scores in rows for metric in scores):
        if scored := [row for row in rows if math.isfinite(row[1].get(metric, math.nan))]:
            fits[metric] = regress([row[0] for row in scored], [row[1][metric] for row in scored])
    terms = dict.fromkeys(term for fit in fits.values() for term in [*fit.estimates, *fit.aliased])
    factors = list(dict.fromkeys(["", *(name for system, _ in rows for name in system)]))
    columns = [Column("Factor"), Column("Level")]
    columns += [Column(metric + suffix) for metric in fits for suffix in ("", " s.e.", " p")]
    body = []
    for term in sorted(terms, key=lambda term: factors.index(term.factor)):
        cells = [cell for fit in fits.values() for cell in _build_term_cells(fit, term)]
        body.append(Row([Cell(term.factor or "(Intercept)"), Cell(term.level), *cells]))
    if fits:
        cells = [Cell("R²"), Cell()]
        for fit in fits.values():
            cells += [make_number_cell(fit.r_squared, "z.3f"), Cell(), Cell()]
        body.append(Row(cells, has_top_rule=True))
    title = "Regression of the scores on the factors"
    return Table("regression", title, _format_note(fits), columns, body, key_column_count=2)


def _build_term_cells(fit: Regression, term: Term) -> list[Cell]:
    if term not in fit.estimates:
        return [Cell("aliased" if term in fit.aliased else ""), Cell(), Cell()]
    coefficient, standard_error, p_value = fit.estimates[term]
    p_value_cell = make_number_cell(p_value, ".3f")
    if p_value is not None and p_value < _MIN_PRINTED_P_VALUE:
        p_value_cell = Cell(f"<{_MIN_PRINTED_P_VALUE}", p_value)
    coefficient_cell = make_number_cell(coefficient, "z.2f" if term == INTERCEPT else "+z.2f")
    return [coefficient_cell, make_number_cell(standard_error, ".2f"), p_value_cell]


def _format_note(fits: Mapping[str, Regression]) -> str:
    """Join the descriptions of `fits`. One that applies to only some metrics names them."""
    metrics_by_text: dict[str, list[str]] = {}
    for metric, fit in fits.items():
        for text in _describe_fit(fit):
            metrics_by_text.setdefault(text, []).append(metric)
    return " ".join(
        text if len(metrics) == len(fits) else f"{', '.join(metrics)}: {text}"
        for text, metrics in metrics_by_text.items()
    )


def _describe_fit(fit: Regression) -> Iterator[str]:
    format_term = "{0[0]} = {0[1]}".format
    yield f"Least squares over {format_count(fit.system_count, 'system')}, without interactions."
    if references := ", ".join(map(format_term, fit.references.items())):
        yield f"A coefficient is the change in points from the reference: {references}."
    if fit.constant:
        yield f"Omitted because they are constant: {', '.join(fit.constant)}."
    for term, others in fit.aliased.items():
        names = " and ".join(map(format_term, others))
        yield f"{format_term(term)} is aliased with {names}, whose coefficients include its effect."
    if fit.estimates[INTERCEPT].p_value is None:
        yield "The fit is exact, so there are no standard errors or p-values."
    else:
        yield "The p-values assume independent systems, and are not adjusted for multiple tests."
