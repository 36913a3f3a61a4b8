"""Responses at occasions that a subject has missed, given its correlated errors at the others.

With ``r`` the correlations of the new error with the standardised errors ``e`` that were seen, its
mean is ``sigma r' inv(R) e``, and ``1 - r' inv(R) r`` of its variance is left. The errors are
linear in the dimensions, so the forecast is too.
"""

from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints, members_of
from lvmodels.core.problem import Problem, Section
from lvmodels.core.subjects import error_roots, joined, normal_predictors
from lvmodels.integrate.choice import posterior_of


class Forecast(NamedTuple):
    rows: Ints  # a section's observations whose subject has responses, but none at their occasion
    mean: Floats
    variance: Floats  # of that mean, through the latent variables
    left: Floats  # the share of the error's variance


def forecasts(
    problem: Problem, values: Floats, sections: list[Section], units: Ints
) -> list[Forecast]:
    """``units`` gives each of the sections' units its own in the problem, or -1."""
    residual, size = problem.structure.residual, problem.levels[-1].size
    if residual is None or not problem.sections:
        return [Forecast(np.arange(0), *np.zeros((3, 0))) for _ in sections]
    wanted = Problem(problem.structure, problem.levels, tuple(sections))
    unit, occasion = units[joined(wanted, "unit")], joined(wanted, "occasion")
    seen_unit, seen = joined(problem, "unit"), joined(problem, "occasion")
    new = np.isin(unit, seen_unit) & ~np.isin(unit + 1j * occasion, seen_unit + 1j * seen)
    if np.isnan(occasion[new]).any():
        raise ValueError(
            "latent='posterior' forecasts a subject's error from its others, so each row needs an "
            "occasion of residual= that the model knows. Add that column, or use latent='marginal'."
        )
    rows = np.flatnonzero(new)
    found = np.zeros((3, len(rows)))
    if len(rows):
        (slopes, sigma), (errors, scale) = (normal_predictors(p, values) for p in (wanted, problem))
        errors[:, 0] -= joined(problem, "y")
        errors /= -scale[:, None]
        unit, occasion, slopes, sigma = unit[rows], occasion[rows], slopes[rows], sigma[rows]
        for batch, root in error_roots(problem, values):
            own, place = members_of(unit, batch.subjects[batch.real], size)
            known = batch.rows[batch.real][place]
            occasions = np.column_stack([seen[known], occasion[own]])
            r = residual.matrices(occasions, residual.coefficients(values))[:, -1:, :-1]
            precision = np.linalg.inv(root @ root.swapaxes(1, 2))
            weights = r @ precision[np.nonzero(batch.real)[0][place]]
            slopes[own] += sigma[own, None] * (weights @ errors[known])[:, 0]
            found[2, own] = 1 - (weights * r).sum(axis=(1, 2))
        found[0], slopes = slopes[:, 0], slopes[:, 1:]
        if slopes.size:
            mean, cov = posterior_of(problem, values).moments()[-1]
            found[0] += (slopes * mean[unit]).sum(axis=1)
            found[1] = np.einsum("td,tde,te->t", slopes, cov[unit], slopes)
    starts = np.cumsum([0, *(len(section.y) for section in sections)])
    parts = map(slice, rows.searchsorted(starts[:-1]), rows.searchsorted(starts[1:]))
    return [
        Forecast(rows[own] - start, *found[:, own])
        for own, start in zip(parts, starts[:-1], strict=True)
    ]
