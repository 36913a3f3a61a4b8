"""Measuring a rule's error against a finer rule, and the limits that a default fit keeps."""

from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats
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
    signed, axes = np.linalg.eigh(best)
    firm = np.abs(signed) > _FLAT
    if not firm.any():
        return Errors(loglike, 0.0, 0.0)
    whiten = axes[:, firm] / np.sqrt(np.abs(signed[firm]))
    jacobian = objective.jacobian(fine.x)
    spread = jacobian @ whiten
    se = np.linalg.norm(spread, axis=1)
    # An SD or a guess of zero has no standard error to get right, nor has a flat parameter.
    is_flat = np.linalg.norm(jacobian @ axes[:, ~firm], axis=1) > _FLAT_SHARE * np.linalg.norm(
        jacobian, axis=1
    )
    is_sd = objective.prepared.problem.structure.of_kind(Kind.SD, Kind.PROBABILITY)
    judged = (se > 0) & ~is_flat & ~(is_sd & (objective.values(fine.x) < _ZERO_IN_SE * se))
    spread = spread[judged] / se[judged, None]
    shift = np.abs(spread @ ((fine.score - coarse.score) @ whiten)).max(initial=0)
    # To first order, a variance changes by this quadratic form and a standard error by half.
    change = whiten.T @ (best - coarse.information) @ whiten
    se_change = np.abs(np.einsum("pk,pk->p", spread @ change, spread)).max(initial=0) / 2
    return Errors(loglike, float(shift), float(se_change))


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
