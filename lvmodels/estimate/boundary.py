"""Estimates at the edge of their range."""

from dataclasses import replace

import numpy as np
from scipy.special import xlogy

from lvmodels.arrays import Bools, Floats, product
from lvmodels.core.canonical import canonical_matrix
from lvmodels.core.linear_algebra import firm_inverse_root
from lvmodels.core.structure import Kind, Structure
from lvmodels.estimate.objective import Objective, Point
from lvmodels.estimate.vanishing import at_limits, with_scales

# An estimate is at its edge when it is this close in the optimiser's coordinates, and in SEs. An
# SD must also be this close when it moves alone, unless it is zero but for the last.
_NEAR, _NEAR_IN_SE, _NEAR_ALONE, _ZERO = 0.01, 0.05, 0.02, 1e-6
# Singular, as far as the climb gets: one correlation's gap, an eigenvalue, and a part in its axis.
_PERFECT, _SINGULAR, _INVOLVED = 1e-7, 1e-6, 1e-3
# The barrier keeps errors' correlations this near to singular; a log rate with this SE is lost.
_BEHIND_BARRIER, _FLAT_RATE = 1e-4, 10
# No climb that converged leaves more log-likelihood than this.
_MOST_LEFT = 1e-3
# Where the likelihood is exact, an SD is set to zero only if that costs less than this.
_NO_LOSS = 1e-6
# The same for a guess under any rule: it can be near zero in SEs, yet matter given its intercept.
_NO_LOSS_BY_GUESS = 1e-3
# A log dispersion is on its way to an edge if its SE exceeds the first, and its next step the
# second.
_ADRIFT_ERROR, _ADRIFT_STEP = 10, 0.2
# Shares that are rounding: of the largest curvature, of a constraint, and of a singular value.
_FLAT, _KEPT, _DEPENDENT = 1e-15, 1e-12, 1e-10
_LEAST = 1e-300  # keeps a divisor from zero


def _find_boundary(
    structure: Structure, values: Floats, jacobian: Floats, point: Point
) -> tuple[Floats, tuple[int, ...]]:
    """The values with such SDs and dispersions set to zero, and the parameters at an edge."""
    information, score = point.information, point.score
    assert information is not None and score is not None
    free = np.isnan(structure.restrictions.fixed)
    is_sd, is_corr, is_dispersion = (
        structure.of_kind(kind) & free for kind in (Kind.SD, Kind.CORR, Kind.DISPERSION)
    )
    is_sd |= structure.of_kind(Kind.PROBABILITY) & free  # it too is level at zero
    if not (is_sd | is_corr | is_dispersion).any() and structure.residual is None:
        return values, ()
    axes, curvature = _principal_axes(information)
    along = product(jacobian, axes)
    se = np.sqrt(np.square(along) @ (1 / curvature))
    gap = np.where(is_corr, 1 - np.abs(values), values)
    near = (gap <= _NEAR * np.linalg.norm(jacobian, axis=1)) & (gap <= _NEAR_IN_SE * se)
    if (small := near & is_sd & (gap > _ZERO * np.linalg.norm(jacobian, axis=1))).any():
        # An SD is set to zero alone. With a covariate far from zero, a slope's SD may be small
        # only in that the intercept's could make up for it.
        steps = -gap[small] * _steps_alone(jacobian, small)
        losses = (information @ steps * steps).sum(axis=0) / 2 - score @ steps
        most = _NO_LOSS if point.rule and point.rule.exact else np.inf
        allowed = np.where(structure.of_kind(Kind.PROBABILITY)[small], _NO_LOSS_BY_GUESS, most)
        near[small] = (np.linalg.norm(steps, axis=0) <= _NEAR_ALONE) & (losses <= allowed)
    at_edge = (is_sd | is_corr | is_dispersion) & near | is_corr & (gap < _PERFECT)
    # On the log scale the edge is infinitely far: each step takes off a share, for no gain.
    onward = along @ (score @ axes / curvature)
    at_edge |= (
        is_dispersion & (se > _ADRIFT_ERROR * values) & (np.abs(onward) > _ADRIFT_STEP * values)
    )

    correlations = structure.correlation_matrix(values)
    # A correlation that is fixed at 1 makes one variable a copy, which is no estimate at an edge.
    for target, _, parameter in structure.correlations:
        if not free[parameter] and abs(values[parameter]) == 1:
            correlations[target] = correlations[:, target] = np.arange(len(correlations)) == target
    if len(structure.correlations) > 1 and not at_edge[is_corr].any():
        # Correlations can be singular together though none is 1; name the last variable's.
        spectrum, combinations = np.linalg.eigh(correlations)
        for null in combinations.T[spectrum < _SINGULAR]:
            last = np.flatnonzero(np.abs(null) > _INVOLVED)[-1]
            for link in structure.correlations:
                at_edge[link.parameter] |= last in link[:2] and free[link.parameter]

    is_decay = structure.of_kind(Kind.DECAY) & free
    if is_decay.any():  # its log rate runs off as a dispersion's logarithm does
        at_edge |= is_decay & (values < 1) & (se >= -_FLAT_RATE * xlogy(values, values))
    elif structure.residual:
        least, shares = structure.residual.shares_of_least_margin(values)
        own = structure.residual.parameters
        at_edge[own] = free[own] & (shares > _INVOLVED) & (least < _BEHIND_BARRIER)

    # A dispersion may also be on its way to infinity, as a gamma's shape can.
    vanishing = (is_dispersion | is_decay) & (onward < 0)
    snapped = np.where(at_edge & (is_sd | vanishing), 0.0, values)
    matrix = structure.restrictions.matrix
    if at_edge.any() and np.allclose(matrix @ snapped, matrix @ values, _KEPT, _KEPT):
        values = snapped
    return values, tuple(np.flatnonzero(at_edge).tolist())


def _principal_axes(information: Floats) -> tuple[Floats, Floats]:
    """Directions that the information does not couple, and the size of the curvature along each."""
    if information.diagonal().min() > 1 and (root := firm_inverse_root(information)) is not None:
        return root, np.ones(len(root))
    scale = np.sqrt(np.maximum(np.abs(information.diagonal()), 1))
    signed, axes = np.linalg.eigh(information / np.outer(scale, scale))
    return axes / scale[:, None], np.maximum(np.abs(signed), _FLAT * np.abs(signed).max() + _LEAST)


def _steps_alone(jacobian: Floats, chosen: Bools) -> Floats:
    """(coordinates, chosen): the step that changes each by 1, and no other parameter."""
    lengths = np.linalg.norm(jacobian, axis=1) + _LEAST
    rows = np.nan_to_num(jacobian / lengths[:, None])
    return np.asarray(np.linalg.lstsq(rows, np.diag(1 / lengths)[:, chosen], rcond=_DEPENDENT)[0])


def settle(objective: Objective, point: Point) -> tuple[Point, Floats, Floats, tuple[int, ...]]:
    """The point to report, its values and Jacobian in the fixed order, and those at an edge."""
    assert point.score is not None and point.information is not None
    values = objective.values(point.x)
    order = canonical_matrix(objective.prepared.original, values)
    jacobian = product(order, objective.jacobian(point.x))
    structure = objective.prepared.problem.structure
    values, gone, gain = at_limits(
        objective.prepared.problem, order @ values, jacobian, point.score, point.information
    )
    snapped, edges = _find_boundary(structure, values, jacobian, point)
    values, more = with_scales(objective.prepared.problem, values, snapped, edges)
    boundary, point = tuple(sorted({*more, *gone})), replace(point, loglike=point.loglike + gain)
    assert point.score is not None and point.information is not None
    # The likelihood nears its limit as exp(power * log dispersion), so this much is left to gain.
    vanished = jacobian[structure.of_kind(Kind.DISPERSION) & (values == 0)]
    for direction in np.unique(vanished, axis=0) if len(vanished) else ():
        if (curvature := direction @ point.information @ direction) > 0:
            gain = (direction @ point.score) ** 2 / curvature
            point = replace(point, loglike=point.loglike + min(gain, _MOST_LEFT))
    return point, values, jacobian, boundary
