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
from lvmodels.diagnostics.identification.generic import (
    generic_values,
    moderated,
    probe_design,
    with_plain_responses,
)
from lvmodels.estimate.objective import Objective
from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.integrator import Integrator

# Singular values, as shares of the largest, that count as zero with and without integration error.
_ZERO, _EXACT_ZERO = 1e-6, 1e-10
_ABOVE_ERROR = 3
#: A cluster with under this share of the usual information on a parameter says next to nothing.
FAINT = 2e-3
_MOST_WORK = 3e7
# Smaller steps serve where a long one makes cuts cross.
_JITTERS = (1.0, 0.5, 0.2, 0.05, 0.0)


class Rank(NamedTuple):
    deficiency: int
    moving: Bools  # parameters that change while the distribution does not
    directions: Floats  # (parameters, deficiency): how they change, as shares of their gradients
    information: Floats  # on each parameter, as a share of the median over directions
    values: Floats  # the generic point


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
    if not first.deficiency and first.information.min() > FAINT:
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
    from lvmodels.integrate.unique import Reduced

    prepared = prepare(problem)
    objective = Objective(prepared, optimiser_chart(problem, values), values)
    integrators, origin = Integrators(prepared.problem, True), np.zeros(objective.chart.size)
    rule: Integrator | None = integrators.first()
    if isinstance(rule, Reduced):  # its tables have an error that no finer rule shows
        rule = integrators.general()
    coarse, spectrum = None, None
    while rule is not None:
        scores = objective.at(rule, origin, 1, by_cluster=True).cluster_scores
        if scores is not None and np.isfinite(scores).all():
            if rule.exact or coarse is not None:
                zero = _EXACT_ZERO if rule.exact else _ZERO
                spectrum = _Spectrum(scores, scores if coarse is None else coarse, zero)
                if spectrum.settled or rule.work > _MOST_WORK:
                    break
            coarse = scores
        elif not rule.on_factors:
            break
        rule = integrators.finer(rule)
    if spectrum is None and coarse is not None:
        spectrum = _Spectrum(coarse, coarse, _ZERO)
    return None if spectrum is None else spectrum.rank(objective.jacobian(origin), values)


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
        lengths = np.linalg.norm(jacobian, axis=1, keepdims=True)
        shares = jacobian / np.where(lengths > 0, lengths, 1) @ self.axes
        null = shares[:, ~self.real]
        # An error in the scores tilts the null directions towards the weakest real ones.
        error = np.maximum(self.errors, self.sizes)[~self.real].max(initial=0)
        spread = np.linalg.norm(shares[:, self.real] / self.sizes[self.real], axis=1)
        moving = np.linalg.norm(null, axis=1) > np.clip(_ABOVE_ERROR * error * spread, 1e-8, 0.03)
        information = np.maximum(spread * np.median(self.sizes), 1e-100) ** -2
        information[moving] = 0
        return Rank(null.shape[1], moving, null * moving[:, None], information, values)
