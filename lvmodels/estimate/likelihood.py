"""The log-likelihood and its derivatives at given values of the printed parameters."""

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.charts import printed_chart
from lvmodels.core.prepare import prepare
from lvmodels.core.problem import Problem
from lvmodels.estimate.accuracy import loglike_error, promised, worst_clusters
from lvmodels.estimate.objective import Objective
from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.integrator import Evaluation, Integrator, is_cheap

# Small enough that a change of rule between two nearby points does not show in a difference.
_CHEAP_TOLERANCE = 1e-7


class Likelihood:
    """A result depends only on its arguments, never on earlier calls."""

    def __init__(self, problem: Problem, method: str = "auto", points: int | None = None) -> None:
        self._prepared = prepare(problem)
        self._chart = printed_chart(problem.structure)
        self._integrators = Integrators(self._prepared.problem, remember=False)
        self._automatic = method == "auto"
        self._rule = (
            self._integrators.first()
            if self._automatic
            else self._integrators.named(method, points)
        )

    def at(self, values: Floats, order: int, by_cluster: bool = False) -> Evaluation:
        """Derivatives are by each parameter that is not fixed, and NaN where they do not exist.

        Figures by cluster need ``by_cluster``; the scores also need ``order`` of 1 or more.
        """
        prepared, size = self._prepared, self._chart.size
        objective, x = Objective(prepared, self._chart, values, scaled=False), np.zeros(size)
        rule = self._accurate_rule(objective, x) if self._automatic else self._rule
        if order == 2:
            point = objective.exact_at(rule, x, by_cluster)
        else:
            point = objective.at(rule, x, order, by_cluster and (order > 0 or rule.exact))

        def known(array: Floats | None, *shape: int) -> Floats:
            return np.full(shape, np.nan) if array is None else array

        scale, clusters = prepared.weight_scale, prepared.problem.clusters.size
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
        rule = self._rule
        if rule.exact:
            return rule
        coarse = objective.at(rule, x, 0)
        if rule.on_factors and not np.isfinite(coarse.loglike):
            rule = self._integrators.general()  # no grid resolves correlations near 1
            coarse = objective.at(rule, x, 0)
        while np.isfinite(coarse.loglike) and (finer := self._integrators.finer(rule)):
            fine = objective.at(finer, x, 0)
            cheap = is_cheap(finer)
            limit = _CHEAP_TOLERANCE if cheap else promised(fine.loglike, finer.dimensions).loglike
            excess = loglike_error(objective, coarse, fine) / limit
            if excess <= 1:
                return finer
            some = None if cheap else worst_clusters(objective, coarse, fine, excess)
            if partly_finer := None if some is None else rule.finer(some):
                rule, coarse = partly_finer, objective.at(partly_finer, x, 0)
            else:
                rule, coarse = finer, fine
        return rule
