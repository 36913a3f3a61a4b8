"""The log-likelihood and its derivatives at given values of the printed parameters."""

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.parameterisation import printed_parameterisation
from lvmodels.core.prepare import prepare
from lvmodels.core.problem import Problem
from lvmodels.estimate.accuracy import loglike_error, promised
from lvmodels.estimate.objective import Objective, Point
from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.integrator import Evaluation, Integrator, is_cheap
from lvmodels.integrate.refine import refine

# Small enough that a change of rule between two nearby points does not show in a difference.
_CHEAP_TOLERANCE = 1e-7


class Likelihood:
    """A result depends only on its arguments, never on earlier calls."""

    def __init__(
        self,
        problem: Problem,
        method: str = "auto",
        points: int | None = None,
        refined: bool = True,
    ) -> None:
        """Unless it is ``refined``, the automatic rule is the first, whatever its error."""
        self._prepared = prepare(problem)
        self._parameterisation = printed_parameterisation(problem.structure)
        integrators = Integrators(self._prepared.problem, remember=False)
        self._rule = integrators.first() if method == "auto" else integrators.named(method, points)
        self._refines = refined and method == "auto" and not self._rule.exact

    def at(self, values: Floats, order: int, by_cluster: bool = False) -> Evaluation:
        """Derivatives are by each parameter that is not fixed, and NaN where they do not exist.

        Figures by cluster need ``by_cluster``; the scores also need ``order`` of 1 or more.
        """
        prepared, size = self._prepared, self._parameterisation.size
        objective, x = (
            Objective(prepared, self._parameterisation, values, scaled=False),
            np.zeros(size),
        )
        rule = self._accurate_rule(objective, x) if self._refines else self._rule
        if order == 2:
            smooth = rule.smooth_at(objective.coefficients(rule, x))
            point = objective.exact_at(smooth, x, by_cluster)
        else:
            point = objective.at(rule, x, order, by_cluster and (order > 0 or rule.exact))

        def known(array: Floats | None, *shape: int) -> Floats:
            return np.full(shape, np.nan) if array is None else array

        scale, clusters = prepared.weight_scale, prepared.problem.levels[0].size
        return Evaluation(
            point.loglike * scale,
            point.cluster_loglike[prepared.cluster] if len(point.cluster_loglike) else np.zeros(0),
            known(point.score, size) * scale if order else None,
            known(point.information, size, size) * -scale if order == 2 else None,
            known(point.cluster_scores, clusters, size)[prepared.cluster]
            if order and by_cluster
            else None,
        )

    def _accurate_rule(self, objective: Objective, x: Floats) -> Integrator:
        def measure(rule: Integrator) -> Point | None:
            point = objective.at(rule, x, 0)
            return point if np.isfinite(point.loglike) else None

        def excess(coarse: Point, fine: Point, rule: Integrator) -> float:
            limit = promised(fine.loglike, rule.dimensions).loglike
            limit = _CHEAP_TOLERANCE if is_cheap(rule) else limit
            return loglike_error(objective, coarse, fine) / limit

        found = refine(self._rule, measure, excess)
        return self._rule if found is None else found.rule
