"""The E-step for truncated rows, whose chance of being seen comes by quadrature.

One row of zeros may serve all the others, so its Monte Carlo error would not average out.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lvmodels.arrays import Floats
from lvmodels.core.coefficients import CoefficientMap
from lvmodels.core.problem import Problem
from lvmodels.core.truncation import zero_rows
from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.integrator import Evaluation, Integrator
from lvmodels.integrate.refine import costing_at_most, refine
from lvmodels.integrate.sampling import Expectation, ImportanceSampling, Sampler
from lvmodels.integrate.truncated import TruncatedRows

# In log-likelihood: well within what a run resolves. No rule is refined beyond the work of a
# large E-step.
_TOLERANCE, _MOST_WORK = 0.005, 4e7


class TruncationTerm:
    """Minus the log of the rows' chances of being seen. The rule is chosen with each Hessian."""

    def __init__(self, problem: Problem) -> None:
        rows = zero_rows(replace(problem, structure=replace(problem.structure, groups=None)))
        rules = Integrators(rows.problem, remember=True)
        first = rules.first()
        first = first if first.coefficient_map is CoefficientMap else rules.general()
        self._first = TruncatedRows(problem, rows, first)
        self._rule: Integrator = self._first

    def evaluate(self, coefficients: Floats, order: int, by_cluster: bool) -> Evaluation:
        if order == 2:
            found = refine(
                self._first,
                lambda rule: rule.evaluate(coefficients, 0).loglike,
                lambda coarse, fine, _: abs(fine - coarse) / _TOLERANCE,
                finer=costing_at_most(_MOST_WORK),
            )
            assert found is not None
            self._rule = found.rule
        return self._rule.evaluate(coefficients, max(order, 1), by_cluster)


def e_steps(sampler: Sampler) -> Callable[[int], ImportanceSampling]:
    """The rule for each number of draws, whether or not the rows are truncated."""
    if not sampler.problem.structure.truncated:
        return partial(ImportanceSampling, sampler)
    return partial(TruncatedSampling, sampler, term=TruncationTerm(sampler.problem))


class TruncatedSampling(ImportanceSampling):
    def __init__(self, sampler: Sampler, draws: int, term: TruncationTerm) -> None:
        super().__init__(sampler, draws)
        self._term = term

    def evaluate(self, coefficients: Floats, order: int, by_cluster: bool = False) -> Expectation:
        found = super().evaluate(coefficients, order, by_cluster)
        added = self._term.evaluate(coefficients, order, by_cluster)
        if added.score is None:
            return replace(found, loglike=added.loglike)
        sums = {
            name: getattr(found, name) + getattr(added, name)
            for name in ("loglike", "score", "hessian", "cluster_scores")
            if getattr(found, name) is not None
        }
        if found.spread is not None and (hessian := added.hessian) is not None:
            complete, observed = found.spread.complete - hessian, found.spread.observed - hessian
            sums["spread"] = found.spread._replace(complete=complete, observed=observed)
        return replace(found, **sums)
