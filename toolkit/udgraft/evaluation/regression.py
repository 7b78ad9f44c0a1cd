"""Ordinary least squares regression of scores on categorical factors, with main effects only."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr

MISSING_LEVEL = "(not stated)"

_TOLERANCE = 1e-9


class Term(NamedTuple):
    factor: str
    level: str


INTERCEPT = Term("", "")


class Estimate(NamedTuple):
    coefficient: float
    standard_error: float | None  # None if the residuals are zero
    p_value: float | None  # two-sided; None if the residuals are zero


@dataclass(frozen=True)
class Regression:
    references: dict[str, str]  # the reference level of each factor
    constant: list[str]  # factors with one level, which have no terms
    estimates: dict[Term, Estimate]
    aliased: dict[Term, list[Term]]  # dropped terms, with the earlier terms that determine them
    system_count: int
    r_squared: float | None  # None if all scores are equal

    @property
    def degrees_of_freedom(self) -> int:
        return self.system_count - len(self.estimates)


def regress(
    factors: Sequence[Mapping[str, str]],
    scores: Sequence[float],
    references: Mapping[str, str] | None = None,
) -> Regression:
    """Regress `scores` on `factors`. A factor not in `references` uses its first level."""
    observed = np.asarray(scores, np.float64)
    if not len(factors) == len(observed) > 0:
        lengths = f"{len(factors)} and {len(observed)}"
        raise ValueError(f"factors and scores must have the same non-zero length, not {lengths}")
    if not np.isfinite(observed).all():
        raise ValueError(f"scores must be finite, not {observed[~np.isfinite(observed)][0]}")
    names = dict.fromkeys(name for system in factors for name in system)
    levels = {name: [system.get(name, MISSING_LEVEL) for system in factors] for name in names}
    for name, level in (references or {}).items():
        if level not in levels.get(name, ()):
            raise ValueError(f"references: no system has {level!r} as its level of {name!r}")
    references = {name: values[0] for name, values in levels.items()} | dict(references or {})
    columns = {INTERCEPT: np.ones(len(observed))} | {
        Term(name, level): np.array([value == level for value in values], np.float64)
        for name, values in levels.items()
        for level in dict.fromkeys(values)
        if level != references[name]
    }
    aliased = _find_aliased_terms(columns)
    terms = [term for term in columns if term not in aliased]
    design = np.column_stack([columns[term] for term in terms])
    estimates, r_squared = _fit_least_squares(design, observed)
    constant = [name for name, values in levels.items() if len(set(values)) == 1]
    return Regression(
        {name: level for name, level in references.items() if name not in constant},
        constant,
        dict(zip(terms, estimates, strict=True)),
        aliased,
        len(observed),
        r_squared,
    )


def _find_aliased_terms(columns: Mapping[Term, NDArray[np.float64]]) -> dict[Term, list[Term]]:
    basis, aliased = [INTERCEPT], {}
    for term, column in list(columns.items())[1:]:
        matrix = np.column_stack([columns[other] for other in basis])
        weights = np.linalg.lstsq(matrix, column)[0]
        if np.abs(matrix @ weights - column).max() > _TOLERANCE:
            basis.append(term)
        else:
            aliased[term] = [basis[i] for i in np.flatnonzero(np.abs(weights) > _TOLERANCE) if i]
    return aliased


def _fit_least_squares(
    design: NDArray[np.float64], observed: NDArray[np.float64]
) -> tuple[list[Estimate], float | None]:
    """Return the estimates and R² for a full-rank `design` matrix with shape (systems, terms)."""
    inverse = np.linalg.pinv(design)
    coefficients = inverse @ observed
    residuals = observed - design @ coefficients
    tolerance = _TOLERANCE * np.abs(observed).max()
    residual_squares = float(residuals @ residuals)
    total_squares = float(observed.var()) * len(observed)
    r_squared = 1 - residual_squares / total_squares if np.ptp(observed) > tolerance else None
    degrees_of_freedom = design.shape[0] - design.shape[1]
    if not degrees_of_freedom or np.abs(residuals).max() <= tolerance:
        return [Estimate(float(value), None, None) for value in coefficients], r_squared
    errors = np.sqrt(residual_squares / degrees_of_freedom * (inverse**2).sum(axis=1))
    p_values = 2 * stdtr(degrees_of_freedom, -np.abs(coefficients / errors))
    rows = np.column_stack([coefficients, errors, p_values]).tolist()
    return [Estimate(*row) for row in rows], r_squared
