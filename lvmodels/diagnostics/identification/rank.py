"""The rank of the map from parameters to the distribution of the data, at generic points.

A direction leaves the distribution unchanged exactly when the score of every possible cluster is
orthogonal to it. So the rank is that of the scores of many clusters drawn from the model. Unlike
the observed information, this needs no maximum, and its only error is that of the integration,
which two rules measure: a singular value is real if it stands well above that error.
"""

from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.core.charts import k_params, optimiser_chart
from lvmodels.core.prepare import prepare
from lvmodels.core.problem import Problem
from lvmodels.core.simulation import Simulator, with_responses
from lvmodels.core.weights import unit_weights, weight_scale
from lvmodels.diagnostics.identification.generic import (
    generic_values,
    moderated,
    probe_design,
    with_plain_responses,
)
from lvmodels.diagnostics.identification.uncertainty import WIDE, eigenvalues_exceed, unit_rows
from lvmodels.estimate.fit import Fit
from lvmodels.estimate.objective import Objective
from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.integrator import Integrator
from lvmodels.integrate.refine import refine

# Singular values, as shares of the largest, that count as zero with and without integration error.
_ZERO, _EXACT_ZERO = 1e-6, 1e-10
# A figure is real if it is this many times its error.
_ABOVE_ERROR = 3
# A cluster with under this share of the usual information on a parameter says next to nothing,
# unless the sample adds up to so many ordinary clusters' worth.
_LEAST_SHARE, _LEAST_CLUSTERS = 2e-3, 3.0
# No rule is refined beyond this much work, so that the check stays cheap beside a fit.
_MOST_WORK = 3e7
# The most curvature that convergence and integration error lend to a flat direction: as a share of
# the usual curvature, and per unit of what is left of the score.
_SPURIOUS_SHARE, _PER_SCORE = 0.02, 3.0
# On the boundary the curvature is a score, whose noise is this times the root of the clusters.
_BOUNDARY_NOISE = 0.1
# A rule that misjudges standard errors by more than this can hide a flat direction altogether.
_POOR_RULE = 0.15
# A parameter's part in a null direction is rounding below the first, and real above the second.
_DOUBTFUL_PART = 1e-8, 0.03
# Smaller steps serve where a long one makes cuts cross.
_JITTERS = (1.0, 0.5, 0.2, 0.05, 0.0)


class Rank(NamedTuple):
    deficiency: int
    moving: Bools  # parameters that change while the distribution does not
    directions: Floats  # (parameters, deficiency): how they change, as shares of their gradients
    information: Floats  # on each parameter, as a share of the median over directions
    values: Floats  # the generic point

    def uninformed(self, problem: Problem) -> Bools:
        """The identified parameters on which the design has next to no expected information.

        Classes at a generic point may overlap far more than fitted ones, so mixtures have none.
        """
        least = min(_LEAST_SHARE, _LEAST_CLUSTERS / _clusters(problem))
        return ~self.moving & (self.information < least) & (not problem.structure.mixtures)


def may_lack_rank(problem: Problem, fit: Fit, information: Floats) -> bool:
    """False if every direction has more curvature than error could lend to a flat one."""
    clusters = _clusters(problem)
    usual = min(clusters, np.median(information.diagonal()))
    least = max(WIDE**-2, _SPURIOUS_SHARE * usual)
    least += _PER_SCORE * np.linalg.norm(fit.score) / weight_scale(problem)
    if fit.boundary:
        least += _BOUNDARY_NOISE * np.sqrt(clusters)
    return fit.integration.se_change > _POOR_RULE or not eigenvalues_exceed(information, least)


def _clusters(problem: Problem) -> float:
    return float(unit_weights(problem, 0).sum()) / weight_scale(problem)


def generic_rank(problem: Problem) -> Rank:
    """The same every time. A weakness must show again at another point, with more clusters."""
    count, fixed = k_params(problem.structure), problem.structure.restrictions.fixed
    if not count:
        return Rank(0, np.isnan(fixed), np.zeros((len(fixed), 0)), np.ones(len(fixed)), fixed)
    rng = np.random.default_rng(0)

    def attempt(clusters: int) -> Rank:
        probe = moderated(probe_design(problem, clusters, rng))
        return _rank_somewhere(with_plain_responses(probe, rng), rng)

    first = attempt(60 + 2 * count)
    if not first.deficiency and first.information.min() > _LEAST_SHARE:
        return first
    second = attempt(400 + 4 * count)
    best = second if second.deficiency <= first.deficiency else first
    if first.deficiency == second.deficiency:
        # A parameter that happens to be near zero at one point hardly moves with a scale there.
        best = best._replace(moving=first.moving | second.moving)
    return best._replace(information=np.maximum(first.information, second.information))


def _rank_somewhere(probe: Problem, rng: np.random.Generator) -> Rank:
    for jitter in _JITTERS:
        values = generic_values(probe, rng, jitter)
        try:
            responses = Simulator(probe, values).draw(rng).responses
        except ValueError:
            continue
        if found := _rank_at(with_responses(probe, responses), values):
            return found
    raise ValueError(
        "No values were found at which the likelihood is defined. Check that the constraints let "
        "cuts increase, SDs and dispersions be positive, and correlations be positive definite."
    )


def _rank_at(problem: Problem, values: Floats) -> Rank | None:
    prepared = prepare(problem)
    objective = Objective(prepared, optimiser_chart(problem, values), values)
    origin = np.zeros(objective.chart.size)

    def measure(rule: Integrator) -> Floats | None:
        scores = objective.at(rule, origin, 1, by_cluster=True).cluster_scores
        return scores if scores is not None and np.isfinite(scores).all() else None

    found = refine(
        Integrators(prepared.problem, True).first(convergent=True),
        measure,
        lambda coarse, fine, _: 0.0 if _Spectrum(fine, coarse, _ZERO).settled else np.inf,
        onward=lambda last: last if last.rule.work <= _MOST_WORK else None,
    )
    if found is None:
        return None
    coarser = found.result if found.coarser is None else found.coarser
    spectrum = _Spectrum(found.result, coarser, _EXACT_ZERO if found.rule.exact else _ZERO)
    return spectrum.rank(objective.jacobian(origin), values)


class _Spectrum:
    """The singular values of the scores, and the error of each."""

    def __init__(self, scores: Floats, coarser: Floats, zero: float) -> None:
        lengths = np.linalg.norm(scores, axis=1, keepdims=True)
        lengths += np.median(lengths) + 1e-300
        size = scores.shape[1]
        padded = np.vstack([scores / lengths, np.zeros((size, size))])
        _, self.sizes, axes = np.linalg.svd(np.linalg.qr(padded, mode="r"))
        self.axes = axes.T
        self.errors = np.linalg.norm((scores - coarser) / lengths @ self.axes, axis=0)
        zero *= max(self.sizes[0], 1)
        self.real = self.sizes > np.maximum(zero, _ABOVE_ERROR * self.errors)
        self.settled = bool((self.real | (self.sizes <= 10 * zero)).all())

    def rank(self, jacobian: Floats, values: Floats) -> Rank:
        shares = unit_rows(jacobian) @ self.axes
        null = shares[:, ~self.real]
        # An error in the scores tilts the null directions towards the weakest real ones.
        error = np.maximum(self.errors, self.sizes)[~self.real].max(initial=0)
        spread = np.linalg.norm(shares[:, self.real] / self.sizes[self.real], axis=1)
        moving = np.linalg.norm(null, axis=1) > np.clip(
            _ABOVE_ERROR * error * spread, *_DOUBTFUL_PART
        )
        information = np.maximum(spread * np.median(self.sizes), 1e-100) ** -2
        information[moving] = 0
        return Rank(null.shape[1], moving, null * moving[:, None], information, values)
