"""Measuring a rule's error against a finer rule, and the limits that a default fit keeps."""

from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, for_products
from lvmodels.core.linear_algebra import firm_inverse_root
from lvmodels.core.structure import Kind
from lvmodels.estimate.objective import Objective, Point

# Along a direction with less information, the predictors are uncertain by more than 3. No rule
# settles such standard errors, and the identification check reports them.
_FLAT = 0.1
# A parameter is flat if this share of it lies along such directions, and an SD is zero if it is
# under this many standard errors.
_FLAT_SHARE, _ZERO_IN_SE = 0.9, 0.05


class Errors(NamedTuple):
    loglike: float
    shift: float  # of an estimate, in standard errors
    se: float  # relative

    def excess(self, limits: "Errors") -> float:
        """The largest error as a multiple of its limit."""
        return max(error / limit for error, limit in zip(self, limits, strict=True))


NO_ERRORS, UNKNOWN_ERRORS = Errors(0.0, 0.0, 0.0), Errors(np.inf, np.inf, np.inf)


def promised(loglike: float, dimensions: int) -> Errors:
    """The limits that the manual states for a default fit."""
    if dimensions > 3:
        return Errors(max(0.1, 1e-5 * abs(loglike)), 0.10, 0.05)
    return Errors(max(0.01, 1e-6 * abs(loglike)), 0.02, 0.01)


def compare(objective: Objective, coarse: Point, fine: Point) -> Errors:
    """What changes between two rules at one point. Standard errors need both informations."""
    if coarse.score is None or fine.score is None or coarse.information is None:
        return UNKNOWN_ERRORS
    loglike = loglike_error(objective, coarse, fine)
    best = coarse.information if fine.information is None else fine.information
    cov, flat = _firm_inverse(best)
    if flat.shape[1] == len(best):
        return Errors(loglike, 0.0, 0.0)
    jacobian = objective.jacobian(fine.x)
    influence = for_products(jacobian) @ cov
    se = np.sqrt(np.abs(np.einsum("pk,pk->p", influence, jacobian)))
    # An SD or a guess of zero has no standard error to get right, nor has a flat parameter.
    lengths = np.linalg.norm(jacobian, axis=1)
    is_flat = np.linalg.norm(jacobian @ flat, axis=1) > _FLAT_SHARE * lengths
    is_sd = objective.prepared.problem.structure.of_kind(Kind.SD, Kind.PROBABILITY)
    judged = (se > 0) & ~is_flat & ~(is_sd & (objective.values(fine.x) < _ZERO_IN_SE * se))
    influence = influence[judged] / se[judged, None]
    shift = np.abs(influence @ (fine.score - coarse.score)).max(initial=0)
    # To first order, a variance changes by this quadratic form and a standard error by half.
    change = np.einsum("pk,pk->p", influence @ (best - coarse.information), influence)
    return Errors(loglike, float(shift), float(np.abs(change).max(initial=0)) / 2)


def _firm_inverse(information: Floats) -> tuple[Floats, Floats]:
    """The inverse across the directions that are not flat, and the axes of those that are."""
    root = firm_inverse_root(information)
    if root is not None and np.vdot(root, root) * _FLAT < 1:  # the trace bounds each variance
        return root @ root.T, root[:, :0]
    signed, axes = np.linalg.eigh(information)
    firm = np.abs(signed) > _FLAT
    root = axes[:, firm] / np.sqrt(np.abs(signed[firm]))
    return root @ root.T, axes[:, ~firm]


def loglike_error(objective: Objective, coarse: Point, fine: Point) -> float:
    if not np.isfinite(coarse.loglike + fine.loglike) or fine.rule is None:
        return np.inf
    likely = fine.rule.likely_error(_cluster_changes(objective, coarse, fine))
    if fine.evaluation and not fine.rule.is_expansion:  # what neither rule reaches
        likely = max(likely, fine.evaluation.remainder / objective.prepared.weight_scale)
    return max(abs(fine.loglike - coarse.loglike), likely)


def _cluster_changes(objective: Objective, coarse: Point, fine: Point) -> Floats:
    if len(coarse.cluster_loglike) != len(fine.cluster_loglike):
        return np.zeros(0)  # a closed form may pool its clusters
    weight = objective.prepared.problem.levels[0].weight
    with np.errstate(invalid="ignore"):
        change = (fine.cluster_loglike - coarse.cluster_loglike) / objective.prepared.weight_scale
    return change if weight is None or not len(change) else change * weight
