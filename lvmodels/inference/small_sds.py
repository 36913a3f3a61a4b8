"""Intervals for SDs that the likelihood cannot tell from zero.

On the log scale an interval never reaches zero, and its upper end runs off as the SD shrinks. So
such an SD gets the limits of its profile. The *root* is that of twice the loss in log-likelihood.
"""

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.structure import Kind
from lvmodels.core.weights import weight_scale
from lvmodels.estimate.vanishing import idle_sds
from lvmodels.inference.estimate import Estimate, cached
from lvmodels.inference.profile import ProfilePoint, Profiler
from lvmodels.inference.wald import critical_value
from lvmodels.parallel import threads

# The profile is found where 95% intervals need it, to within the second; others interpolate.
_ROOT, _ROOT_TOLERANCE = critical_value(0.05), 0.02
# An approximate root at zero beyond this is past any usual level.
_CLEAR = 4.0
# The refits that each SD may take, up to so many observations in all their problems. A dimension
# of numerical integration makes an observation this many times dearer.
_REFITS, _PER_DIMENSION = ((50_000, 8), (2_000_000, 2)), 10
# The most that one step changes the distance from the estimate, as a factor.
_LARGEST_FACTOR = 8
# In several dimensions, an SD this many units further out would need rules of very many points.
_STEEPEST = 7.0


def with_small_sds(estimate: Estimate, limits: Floats, alpha: float) -> Floats:
    """The (params, 2) limits, with those of such SDs replaced."""
    root, places = critical_value(alpha), estimate.parameters.estimated
    for number, (at_zero, sds, roots) in sd_profiles(estimate).items():
        if at_zero < root:
            own = limits[places.searchsorted(number)]
            own[0] = 0
            if len(sds) > 1:
                slope = 2 * (sds[-1] - np.interp(roots[-1] / 2, roots, sds)) / roots[-1]
                own[1] = np.interp(root, roots, sds) + slope * max(root - roots[-1], 0)
    return limits


@cached
def sd_profiles(
    estimate: Estimate, budget: tuple[tuple[int, int], ...] = _REFITS
) -> dict[int, tuple[float, Floats, Floats]]:
    """For each SD in doubt: the root at zero, some SDs from the estimate up, and their roots."""
    if estimate.saved_sd_profiles is not None:
        return estimate.saved_sd_profiles
    if estimate.rotation:
        return sd_profiles(estimate.unrotated, budget)
    fit, shown = estimate.maximum, estimate.parameters
    idle = idle_sds(estimate.model_design.problem, fit.values) if fit.boundary else ()
    guesses = {
        number: root
        for number in shown.estimated[shown.params_of_kind(Kind.SD)].tolist()
        if number not in idle
        and fit.converged
        and (root := _approximate_root(estimate, number)) < _CLEAR
    }
    if not guesses:
        return {}
    cost = estimate.design.problem.n_observations * len(guesses)
    cost *= max(1, _PER_DIMENSION * fit.integration.dimensions)
    refits = next((count for most, count in budget if cost <= most and not estimate.mcem), 0)
    with threads():
        return {n: _profile(estimate, n, guess, refits) for n, guess in guesses.items()}


def _approximate_root(estimate: Estimate, number: int) -> float:
    """At zero, as in a balanced one-way layout with as many units and the same standard error."""
    problem = estimate.design.problem
    if number in estimate.fit.boundary:
        return np.inf if estimate.values[number] else 0.0  # a prior's edge may be anywhere
    if problem.structure.priors and problem.structure.priors.excludes(number, 0.0):
        return np.inf
    level = next(one.level for one in problem.structure.variables if one.sd == number)
    df: float = max(problem.levels[level].size - 1, 1)
    if problem.levels[level].weight is not None or estimate.request.by_cluster:
        df = max(df, estimate.nobs)
    error = estimate.bse[estimate.parameters.names[number]]
    reliability = estimate.values[number] / error / np.sqrt(2 * df)
    if not reliability < 1:
        return np.inf
    return float(np.sqrt(df * (reliability / (1 - reliability) + np.log1p(-reliability))))


def _profile(
    estimate: Estimate, number: int, at_zero: float, refits: int
) -> tuple[float, Floats, Floats]:
    profiler, sd = Profiler.of(estimate, number), estimate.values[number]
    scale = np.sqrt(weight_scale(profiler.problem))
    # Under a sandwich the likelihood does not measure the evidence, except where nothing else can.
    if estimate.request.by_cluster and at_zero:
        refits = 0
    if refits and at_zero and not (zero := profiler.at(0.0, [])).failure:
        at_zero = profiler.root(zero)
    if at_zero >= _ROOT:
        return at_zero, np.array([sd]), np.zeros(1)

    guess = _approximate_limit(estimate, profiler)
    points: list[ProfilePoint] = []
    found, value = {sd: 0.0}, min(guess, sd + profiler.unit)
    located, is_dear = False, estimate.fit.integration.dimensions > 1
    farthest = sd + _STEEPEST * profiler.unit if is_dear else np.inf
    for _ in range(refits):
        if value > farthest or (point := profiler.at(value, points)).failure:
            break
        points.append(point)
        found[value] = root = profiler.root(point) / scale
        if located:
            break
        sds, roots = np.transpose(sorted(found.items()))
        if located := abs(root - _ROOT) < _ROOT_TOLERANCE:
            value += value - sd  # for higher levels, since with few units the profile bends here
        elif roots.max() > _ROOT:
            value = np.interp(_ROOT, roots, sds)
        else:  # roots flatten far out, so aim beyond
            value = sd + (value - sd) * min((_ROOT / max(root, 1e-3)) ** 1.3, _LARGEST_FACTOR)
    if not max(found.values()):
        found = {sd: 0.0, guess: _ROOT}
    sds, roots = np.transpose(sorted(found.items()))
    return at_zero, sds, np.maximum.accumulate(roots)


def _approximate_limit(estimate: Estimate, profiler: Profiler) -> float:
    """Wald's limit for the variance; at zero, where that has none, for the SD."""
    fit, sd = estimate.maximum, profiler.top.value
    if np.isfinite(profiler.error):
        return float(np.sqrt(sd**2 + _ROOT * 2 * sd * profiler.error))
    slope = fit.jacobian[profiler.number] / profiler.unit
    curvature = slope @ fit.information @ slope / weight_scale(profiler.problem)
    return sd + profiler.unit * float(_ROOT / np.sqrt(curvature) if curvature > 0 else 1)
