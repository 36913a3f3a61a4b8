"""Whether the likelihood of a mixed model may peak at more than one size of its random effects.

Small effects leave the slopes to the differences between units, and large ones to the differences
within them. If these disagree, each can have a maximum. So can large and small units.

Take a linear model of working residuals ``r``, whose random effects have ``t`` times the residual
variance. With ``d`` and ``v`` the eigenvalues and vectors of each unit's ``Z'WZ``, and
``a = [X r]' W Z v``, generalised least squares needs only::

    [X r]' inverse(V) [X r] = [X r]' W [X r] - sum(a a' * t / (1 + t d))
    log det V = sum(log(1 + t d))

This gives the profile likelihood of ``t``, exactly so for a Gaussian random intercept.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.linear_algebra import inverse_root
from lvmodels.core.problem import Problem
from lvmodels.estimate.starts.marginal import Changes, MarginalFit
from lvmodels.families import Role

# The values of t: a factor of 2 apart, where a peak is wider than a factor of 10.
_RATIOS = 2.0 ** np.arange(-12, 25)
# The profile stays cheap beside a fit: further columns, mostly dummies, keep their pooled slopes.
_MOST_COLUMNS = 30
# Larger effects cost each unit about 1 in deviance, which the slopes within units must repay. An
# approximate profile is doubted from this share of that, beyond what chance gives each slope.
_REPAID, _CHANCE = 0.2, 2.0
# Keeps the products positive definite where columns are dependent or the fit is perfect.
_RIDGE = 1e-11


class Peak(NamedTuple):
    effect: float  # the effects' root mean square, in the units of `Pairs.design`
    changes: Changes  # what such effects do to the marginal fit


class VarianceProfile(NamedTuple):
    level: int
    peaks: list[Peak]
    in_doubt: bool


def variance_profiles(problem: Problem, fits: list[MarginalFit]) -> list[VarianceProfile]:
    """One for each response and each level at which it has random coefficients."""
    terms, variables = problem.terms, problem.structure.variables
    levels = np.array([variable.level for variable in variables] + [-1])[terms.variable]
    is_coefficient = (terms.variable >= 0) & (terms.parameter < 0) & (terms.covariate < 0)
    profiles = []
    for fit in fits if problem.nested else ():  # a crossed grouping's effects would be in r
        location, section = fit.active[0], fit.section
        own = fit.columns[0, location.columns]
        for level in np.unique(levels[is_coefficient]).tolist():
            random = np.isin(own, terms.column[is_coefficient & (levels == level)])
            if random.any() and len(section.y) > len(fit.columns) * problem.levels[level].size:
                is_exact = fit.family.normal and len(variables) == 1
                peaks, in_doubt = _profile(fit, problem.units(section, level), random, is_exact)
                profiles.append(VarianceProfile(level, peaks, in_doubt))
    return profiles


def _working_residuals(fit: MarginalFit) -> tuple[Floats, Floats]:
    """Residuals on the scale of the predictor, and their weights."""
    y, ones = fit.section.y, np.ones(len(fit.weight))
    if fit.family.multiplicative:  # large effects would leave a few wild residuals to rule
        # Zeros that have a regression of their own say little of the location.
        weight = (y > 0) / np.mean(y > 0) if fit.family.places(Role.AUXILIARY) else ones
        return np.log(y + 0.5 * (y.min() <= 0)) - fit.eta[0], weight
    information = np.abs(fit.derivatives.second[0, 0]) * ones + 1e-300
    return fit.derivatives.first[0] / information, information / information.mean()


def _profile(
    fit: MarginalFit, unit: Ints, random: Bools, is_exact: bool
) -> tuple[list[Peak], bool]:
    residual, weight = _working_residuals(fit)
    weight, count = weight * fit.weight / fit.weight.mean(), len(residual)
    design = fit.active[0].design.reshape(-1, len(random))
    fixed = np.flatnonzero(fit.in_mean[fit.active[0].columns])
    fixed = fixed[np.argsort(-np.count_nonzero(design[:1000, fixed], axis=0), kind="stable")]
    x = design[:, fixed[:_MOST_COLUMNS]]
    if fit.family.n_cuts:  # they stand for the intercept
        x = np.column_stack([x, np.ones(len(x))])
    rows = slice(None) if fit.row is None else fit.row
    x, z = (own @ inverse_root(own[rows].T @ own[rows] / count) for own in (x, design[:, random]))
    z = z[rows]
    spread = np.sqrt(weight @ residual**2 / count)
    both = np.column_stack([x[rows], residual / spread])

    every, edges = np.hstack([z, both]), np.arange(count + 1)
    products = np.stack([sparse.csc_array((weight * own, unit, edges)) @ every for own in z.T], 1)
    sizes, axes = np.linalg.eigh(products[:, :, : z.shape[1]])
    along = (axes.swapaxes(1, 2) @ products[:, :, z.shape[1] :]).reshape(sizes.size, -1)
    inflation, along = np.outer(_RATIOS, sizes.clip(0)), along.T.copy()
    inflation += 1
    outer = (along[:, None] * along).reshape(-1, sizes.size).T
    total = (both.T * weight) @ both + _RIDGE * count * np.eye(both.shape[1])
    grams = total - (_RATIOS[:, None] / inflation @ outer).reshape(-1, *total.shape)
    try:
        pivots = np.linalg.cholesky(grams).diagonal(0, 1, 2) ** 2
    except np.linalg.LinAlgError:
        return [], False

    squares, used = pivots[:, -1], pivots[0, :-1] > 100 * _RIDGE * count
    full = np.log(inflation, out=inflation).sum(1) + count * np.log(squares)
    restricted = full + np.log(pivots[:, :-1][:, used] / squares[:, None]).sum(1)
    lows = [_lows(deviance) for deviance in (full, restricted)]
    in_doubt = max(map(len, lows)) > 1

    def slopes(place: int) -> Floats:
        """Of ``[X r]``: minus the generalised least-squares slopes, and 1."""
        solution = np.linalg.solve(grams[place], np.eye(len(total))[-1])
        return solution / solution[-1]

    def peak(place: int) -> Peak:
        sigma = np.sqrt(squares[place] / count)
        change = (x @ slopes(place)[:-1] * -spread).reshape(len(fit.columns), -1)
        effect = _RATIOS[place] ** 0.5 * sigma
        if fit.family.normal:
            return Peak(effect, {fit: {0: change, 1: np.log(sigma)}})
        return Peak(effect * spread, {fit: {0: change}})

    places = max(lows, key=len).tolist()
    if not (in_doubt or is_exact):
        # Hausman's statistic: how much worse the slopes at the peak fit within the units.
        pooled = slopes(lows[0][0])
        misfit = count * np.log(pooled @ grams[-1] @ pooled / squares[-1])
        in_doubt = misfit > _REPAID * len(sizes) + _CHANCE * used.sum()
        # The effects that the slopes within units would leave between them.
        within = slopes(-1)
        ratio = within @ total @ within / squares[-1] - 1
        places.append(np.abs(np.log(_RATIOS / max(ratio, _RATIOS[0]))).argmin())
    return [peak(place) for place in places[::-1] if in_doubt], bool(in_doubt)


def _lows(curve: Floats) -> Ints:
    falls = np.append(curve, np.inf) < np.append(np.inf, curve)
    return np.flatnonzero(falls[:-1] & ~falls[1:])
