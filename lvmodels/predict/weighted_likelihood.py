"""Warm's weighted likelihood scores, and the information by which they are weighted."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats
from lvmodels.core.clusters import hash_columns
from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.groups import split
from lvmodels.core.problem import Problem, Section, coefficient_matrices, predictor_slopes
from lvmodels.core.weights import lifted
from lvmodels.families import Family
from lvmodels.integrate.posterior import Moments

# With more outcomes than this, information comes from a response's mean and variance.
_MOST_OUTCOMES = 100
# In SDs of the factor: where the highest of several peaks is sought; the step of central
# differences; and a move that no longer matters.
_GRID, _STEP, _SETTLED = np.linspace(-6, 6, 25), 1e-4, 1e-5
_MOST_MOVES = 60
# At a peak, the criterion is lower by the second at this distance on either side.
_ASIDE, _LEAST_FALL = 0.05, 1e-9


def fisher_information(
    family: Family, eta: Sequence[Floats], slopes: Floats, trials: Floats | None, weights: Floats
) -> Floats:
    """Of a response, about a variable by which its predictors have these slopes.

    ``eta`` and ``slopes`` are (predictors, points, nodes). The nodes are those of a unique factor,
    and have these weights. With one, the form with a mean and a variance is the information in a
    linear score, which is a lower bound; otherwise it is exact.
    """
    if (own := family.information_along(eta, slopes, trials)) is not None:
        return own @ weights
    if (family.outcomes(trials) or np.inf) <= _MOST_OUTCOMES:
        changes = (slopes[:, None] * family.probability_slopes(eta, trials)).sum(axis=0) @ weights
        return _ratio(changes**2, family.probabilities(eta, trials) @ weights).sum(axis=0)
    change = (slopes * family.mean_slopes(eta, trials)).sum(axis=0) @ weights
    means = family.mean(eta, trials)
    spread = family.effective_variance(eta, trials) + (means - (means @ weights)[:, None]) ** 2
    return _ratio(change**2, spread @ weights)


def _ratio(top: Floats, bottom: Floats) -> Floats:
    return np.divide(top, bottom, out=np.zeros_like(top), where=bottom > 0)


@np.errstate(all="ignore")
def weighted_likelihood(problem: Problem, values: Floats) -> Moments:
    """For each unit, the dimension's value that maximises the likelihood times the root of the
    information, and the inverse of that information. NaN if its answers set no limit to it."""
    structure = problem.structure
    if structure.groups:
        level = structure.variables[0].level
        size = problem.levels[level].size
        whole = Moments(np.full((size, 1), np.nan), np.full((size, 1, 1), np.nan))
        for own in split(problem):
            found = weighted_likelihood(own.problem, values[own.parameters])
            whole.mean[own.units[level]], whole.cov[own.units[level]] = found
        return whole
    if len(structure.variables) != 1 or structure.mixtures or structure.joint_errors:
        raise ValueError(
            "method='wle' needs one normal factor, with no other latent variable and independent "
            f"errors. This model has {len(structure.variables)} latent variables and mediators. "
            "Use method='mean', or fit each scale alone."
        )
    level = structure.variables[0].level
    size = problem.levels[level].size
    matrices = coefficient_matrices(problem.live(), coefficients_at(problem, values))
    pairs = zip(problem.sections, matrices, strict=True)
    parts = [_Answers(problem, section, matrix, level) for section, matrix in pairs]

    def totals(u: Floats) -> Floats:
        return sum((part.totals(u) for part in parts), np.zeros((2, size)))

    def criterion(u: Floats) -> Floats:
        return _weighted(*totals(u))

    loglikes, informations = np.stack([totals(np.array([point])) for point in _GRID], axis=1)
    heights = _weighted(loglikes, informations)
    u = _peak(criterion, heights)
    # Extra zeros keep the likelihood off zero, and the weight may then rise without end.
    inner = np.pad((heights[1:-1] > heights[:-2]) & (heights[1:-1] > heights[2:]), [(1, 1), (0, 0)])
    if (lost := np.isnan(u) & inner.any(axis=0)).any():
        u[lost] = _peak(criterion, np.where(inner & lost, heights, -np.inf))[lost]
    u[np.ptp(loglikes, axis=0) < _LEAST_FALL] = np.nan  # as for zeros under a hurdle
    variance = np.where(np.isnan(u), np.nan, 1 / totals(np.nan_to_num(u))[1])
    return Moments(u[:, None], variance[:, None, None])


def _weighted(loglike: Floats, information: Floats) -> Floats:
    found = loglike + np.log(information) / 2
    return np.where(np.isfinite(found), found, -np.inf)


def _peak(criterion: Callable[[Floats], Floats], heights: Floats) -> Floats:
    """Each unit's climb from the highest point of the grid; NaN if that leads to no peak."""
    u, height = _GRID[heights.argmax(axis=0)], heights.max(axis=0)
    reach = np.where(np.isfinite(height), _GRID[1] - _GRID[0], 0)
    for _ in range(_MOST_MOVES):
        below, above = criterion(u - _STEP), criterion(u + _STEP)
        slope, bend = (above - below) / (2 * _STEP), (2 * height - above - below) / _STEP**2
        move = np.nan_to_num(slope / np.maximum(bend, np.abs(slope) / reach), posinf=0, neginf=0)
        if np.abs(move).max() < _SETTLED:
            break
        reached = criterion(u + move)
        better = reached >= height
        u, height = u + move * better, np.maximum(reached, height)
        reach = np.abs(move) * np.where(better, 2, 0.25)
    falls = height - np.array([criterion(u - _ASIDE), criterion(u + _ASIDE)])
    return np.where((np.isfinite(falls) & (falls > _LEAST_FALL)).all(axis=0), u, np.nan)


class _Answers:
    """One section's part in each unit's likelihood."""

    def __init__(self, problem: Problem, section: Section, matrix: Floats, level: int) -> None:
        self._section, self._size = section, problem.levels[level].size
        self._units, weight = lifted(problem, section, level)
        self._weight = 1.0 if weight is None else weight
        rows = np.arange(len(section.y)) if section.row is None else section.row
        # Observations that differ in nothing but their unit are worked out once for each value.
        trials = np.zeros(len(rows)) if section.trials is None else section.trials
        self._kinds = hash_columns(rows.astype(np.uint64), section.y, trials)
        self._lines = predictor_slopes(section, matrix)[..., None]
        self._rows = rows

    def totals(self, u: Floats) -> Floats:
        """(2, units): the log-likelihood and the information, at one value or one for each unit."""
        section, own = self._section, np.broadcast_to(u, self._size)[self._units]
        kind = pd.factorize(hash_columns(self._kinds, own))[0]
        one = np.zeros(kind.max(initial=-1) + 1, dtype=int)
        one[kind] = np.arange(len(kind))
        constants, slopes = self._lines[:, :, self._rows[one]].swapaxes(0, 1)
        eta = list(constants + slopes * own[one, None])
        trials = None if section.trials is None else section.trials[one, None]
        loglike = section.family.log_density(section.y[one, None], trials, eta)[:, 0]
        information = fisher_information(section.family, eta, slopes, trials, np.ones(1))
        return np.array(
            [
                np.bincount(self._units, self._weight * figures[kind], self._size)
                for figures in (loglike, information)
            ]
        )
