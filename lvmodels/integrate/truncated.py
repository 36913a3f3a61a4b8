"""The likelihood of rows given that they are not all zeros, by any rule for untruncated rows.

With ``l0`` the log-likelihood of a row of zeros that has the same design, a row's is
``l - log(1 - exp(l0))``. The odds ``r = 1 / (exp(-l0) - 1)`` are the rows that were missed for each
that was seen, and with ``s`` and ``H`` for scores and Hessians

    score = s + r s0,    Hessian = H + r H0 + r (1 + r) s0 s0'.

So the derivatives are those of the data completed by ``r`` rows of zeros, and an outer product.
"""

from dataclasses import dataclass, replace

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.coefficients import CoefficientMap
from lvmodels.core.problem import Problem
from lvmodels.core.truncation import ZeroRows
from lvmodels.core.weights import unit_weights
from lvmodels.integrate.integrator import Evaluation, Integrator

# A smaller chance of being seen has too few digits left, as 1 less that of only zeros.
_LEAST_CHANCE = 1e-9
_LEAST_ODDS = 1e-30  # since no weight may be zero


@dataclass(frozen=True, eq=False)
class TruncatedRows(Integrator):
    """``rule`` is for ``rows.problem``. If the seen rows are not in it, their ``l`` is left out.

    It keeps double precision, since the odds magnify any error in ``l0``.
    """

    problem: Problem
    rows: ZeroRows
    rule: Integrator

    def __post_init__(self) -> None:
        for name in ("exact", "has_fallback", "approximate_hessian"):
            object.__setattr__(self, name, getattr(self.rule, name))

    @np.errstate(all="ignore")
    def evaluate(self, coefficients: Floats, order: int, by_cluster: bool = False) -> Evaluation:
        zero, seen, weights = self.rows.zero, self.rows.seen, unit_weights(self.problem, 0)
        plain = self.rule.evaluate(coefficients, 0)
        both = plain.cluster_loglike
        chance = -np.expm1(both[zero])
        loglike = (0 if seen is None else both[seen]) - np.log(chance)
        if not (chance.min() > _LEAST_CHANCE and np.isfinite(loglike).all()):
            return Evaluation(-np.inf, loglike)
        value = Evaluation(float(weights @ loglike), loglike, remainder=plain.remainder)
        if not (order or by_cluster):
            return value

        odds = np.maximum(np.exp(both[zero]) / chance, _LEAST_ODDS)
        completed = np.bincount(zero, weights * odds, len(both))
        if seen is not None:
            completed[seen] = weights
        found = self.rule.reweighted(completed).evaluate(
            coefficients, order, by_cluster or order == 2
        )
        hessian, scores = found.hessian, None
        if (each := found.cluster_scores) is not None:
            if hessian is not None:
                outer = np.bincount(zero, weights * odds / chance, len(both))
                hessian = hessian + (each.T * outer) @ each
            if by_cluster:
                scores = (0 if seen is None else each[seen]) + odds[:, None] * each[zero]
        return replace(value, score=found.score, hessian=hessian, cluster_scores=scores)

    def finer(self) -> "TruncatedRows | None":
        return self._by(self.rule.finer())

    def fallback(self, excess: float = np.inf) -> "TruncatedRows | None":
        return self._by(self.rule.fallback(excess))

    def likely_error(self, changes: Floats) -> float:
        return self.rule.likely_error(changes)

    @property
    def coefficient_map(self) -> type[CoefficientMap]:
        return self.rule.coefficient_map

    @property
    def description(self) -> str:
        return self.rule.description

    @property
    def dimensions(self) -> int:
        return self.rule.dimensions

    @property
    def work(self) -> float:
        return self.rule.work

    def _by(self, rule: Integrator | None) -> "TruncatedRows | None":
        return None if rule is None else replace(self, rule=rule)
