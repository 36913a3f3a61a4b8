"""What a test statistic is divided by under a sandwich, so that its mean is its degrees of freedom.

A statistic is then a sum of chi-squares, weighted by the *design effects* of what it tests: the
eigenvalues of their sandwich covariance over their model-based one (Rao and Scott 1984).
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import orth

from lvmodels.arrays import Floats, Ints
from lvmodels.core.weights import weight_scale
from lvmodels.diagnostics.identification.uncertainty import unit_rows
from lvmodels.diagnostics.identification.verdict import identified_rank
from lvmodels.inference.covariance import inverse_information
from lvmodels.inference.estimate import Estimate
from lvmodels.inference.groups import by_group, parts_of

# Restrictions with a smaller singular value, as a share of the largest, repeat others.
_REDUNDANT = 1e-8


class Sandwich:
    """A fit's sample design, with the sampling weights scaled to a mean of 1."""

    def __init__(self, estimate: Estimate) -> None:
        problem, self._request = estimate.model_design.problem, estimate.request
        self.weight_scale, self.top = weight_scale(problem), problem.clusters
        if self.top.sampling is not None:
            self.top = replace(self.top, sampling=self.top.sampling / self.weight_scale)
        #: The sum of the design effects of the model's parameters.
        self.model_effects = summed_effects(estimate) / self.weight_scale
        self.description = self._request.units

    def deviations(self, scores: Any) -> tuple[Any, Any]:
        return self._request.deviations(scores, self.top)

    def placed(self, scores: Floats, clusters: Ints) -> Floats:
        """The scores of some top-level clusters, such as a group's, with zeros for the others."""
        every = np.zeros((self.top.size, scores.shape[1]))
        every[clusters] = scores
        return every

    def meat(self, scores: Floats) -> Floats:
        return self._request.meat(scores, self.top)

    def total_variance(self, scores: Any) -> float:
        """The trace of `meat`. The scores may be sparse."""
        totals, means = self.deviations(scores)
        return float((totals * totals).sum() - (means * means).sum())


def views_with_clusters(estimate: Estimate) -> list[tuple[Estimate, Ints]]:
    """Each group's view and its top-level clusters. A model without groups is its own view."""
    clusters = [part.units[0] for part in parts_of(estimate)]
    every = np.arange(estimate.design.problem.clusters.size)
    return list(zip(by_group(estimate).values(), clusters, strict=True)) or [(estimate, every)]


def sandwich_of(estimate: Estimate, what: str) -> Sandwich | None:
    """That by which a fit's tests are scaled, if any. Sampling weights need one."""
    if estimate.request.scales_tests:
        return Sandwich(estimate)
    estimate.refuse_sampling_weights(what, "a fit with a sandwich")
    return None


def summed_effects(estimate: Estimate) -> float:
    """The sum of the design effects of a model's parameters."""
    return float((_sandwich(estimate) * estimate.ml.information).sum())


def _sandwich(estimate: Estimate) -> Floats:
    """The covariance of the maximum-likelihood fit."""
    own = estimate.unrestricted_sandwich
    return estimate.covariance if own is None else own


def effect_by_difference(larger: float, smaller: float, df: float, rank: float) -> float:
    """The mean design effect of what a model of this ``rank`` adds, from the two models' sums.

    This is Satorra and Bentler's (2001) estimate. It can fail to be positive, and the mean over all
    of the larger model's parameters then serves.
    """
    if df <= 0:
        return larger / rank
    return (larger - smaller) / df if larger > smaller else larger / rank


def effect_of_restriction(larger: Estimate, smaller: Estimate, df: int) -> float:
    """The mean design effect of the ``df`` quantities that the smaller model holds fixed."""
    tested = _tested_directions(larger, smaller)
    if tested is not None and tested.shape[1] == df:
        bread = inverse_information(larger.ml.information, larger.findings.flat)
        plain, robust = (tested.T @ cov @ tested for cov in (bread, _sandwich(larger)))
        if np.linalg.matrix_rank(plain) == df:
            return float(np.trace(np.linalg.solve(plain, robust))) / df
    if larger.request.units != smaller.request.units:
        raise ValueError(
            f"This model's standard errors are {larger.request.description}, and restricted's are "
            f"{smaller.request.description}. Fit both with the same cov_type and cov_kwds."
        )
    sums = summed_effects(larger), summed_effects(smaller)
    return effect_by_difference(*sums, df, identified_rank(larger))


def _tested_directions(larger: Estimate, smaller: Estimate) -> Floats | None:
    """In the larger model's coordinates; None unless the smaller only drops or constrains."""
    large, small = (one.model_design.problem.structure for one in (larger, smaller))
    jacobian, place = larger.ml.jacobian, {name: k for k, name in enumerate(large.names)}
    if not {*small.names} <= {*place} or not np.isfinite(jacobian).all():
        return None
    shared = [place[name] for name in small.names]
    dropped = np.delete(np.eye(len(place)), shared, axis=0)
    constrained = small.restrictions.matrix @ np.eye(len(place))[shared]
    # On the free parameters, what both models impose cancels exactly.
    imposed = np.vstack([dropped, constrained]) @ large.restrictions.basis
    imposed = imposed[np.abs(imposed).max(axis=1, initial=0) > _REDUNDANT]
    if not len(imposed):
        return None
    return orth(unit_rows(imposed @ jacobian[large.restrictions.free]).T, _REDUNDANT)
