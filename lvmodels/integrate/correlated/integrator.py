"""The exact likelihood of Gaussian responses with a covariance matrix for each subject."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.coefficients import CoefficientMap, ResidualCoefficientMap
from lvmodels.core.problem import Predictor, Problem, Terms
from lvmodels.core.subjects import correlate, joined, normal_predictors
from lvmodels.integrate.correlated.information import CorrelatedInformation
from lvmodels.integrate.correlated.layout import Layout
from lvmodels.integrate.correlated.solution import Solution
from lvmodels.integrate.integrator import Evaluation
from lvmodels.integrate.linear import FixedInformation, LinearMixed
from lvmodels.integrate.posterior import Posterior


class CorrelatedErrors(LinearMixed):
    """``cluster_loglike`` is empty unless ``by_cluster`` is set."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self.problem)

    @property
    def coefficient_map(self) -> type[CoefficientMap]:
        return ResidualCoefficientMap

    @cached_property
    def work(self) -> float:
        layout = self._layout
        rows = sum(block.batch.rows.size for block in layout.for_totals.blocks)
        return float(rows * layout.size * (1 + layout.outer))

    @np.errstate(all="ignore")
    def evaluate(self, coefficients: Floats, order: int, by_cluster: bool = False) -> Evaluation:
        layout = self._layout
        forest = layout.by_cluster if by_cluster else layout.for_totals
        residual = layout.mean.matrix(coefficients, (layout.columns, 1 + layout.outer))[:, :1]
        residual[-1] = 1
        weight = forest.levels[0].weight
        try:
            solution = Solution(layout, forest, coefficients, residual)
        except np.linalg.LinAlgError:
            return Evaluation(-np.inf, np.full(len(weight) * by_cluster, -np.inf))
        loglikes = solution.cluster_loglikes()
        found = Evaluation(float(loglikes @ weight), loglikes if by_cluster else np.empty(0))
        if not order:
            return found
        scores, hessian = solution.derivatives(layout.mean, order == 2)
        place = np.argsort(np.append(layout.mean.numbers, layout.covariance))
        return replace(
            found,
            score=(weight @ scores)[place],
            hessian=hessian[np.ix_(place, place)] if order == 2 else None,
            cluster_scores=scores[:, place] if by_cluster else None,
        )

    def fixed_information(self, coefficients: Floats, effects: Floats) -> FixedInformation:
        return CorrelatedInformation(self._layout, coefficients, effects)

    def posterior(self, values: Floats) -> Posterior:
        found = super().posterior(values)
        if self.problem.structure.residual:
            found = replace(found, problem=_independent(self.problem, values))
        return found


def _independent(problem: Problem, values: Floats) -> Problem:
    """A problem with standard normal errors, and the same posterior at these values.

    It has one section, with a column for each latent variable.
    """
    count, parts = len(problem.structure.variables), []
    for section in problem.sections:
        terms = section.terms
        loadings, own = (
            np.zeros((section.n_columns, count)),
            (terms.variable >= 0) & (terms.covariate < 0),
        )
        sizes = terms.weight * np.append(values, 1)[terms.parameter]
        np.add.at(loadings, (terms.column[own], terms.variable[own]), sizes[own])
        design = section.predictors[0].design @ loadings[section.predictors[0].columns]
        parts.append(design if section.row is None else design[section.row])
    means, sigma = normal_predictors(problem, values)
    rows = np.column_stack([np.vstack(parts), joined(problem, "y") - means[:, 0]]) / sigma[:, None]
    whitened, each = correlate(problem, values, rows, -1), np.arange(count)
    section = replace(
        problem.sections[0],
        predictors=(Predictor(0, whitened[:, :-1]), Predictor(count, whitened[:, :0])),
        terms=Terms(each, np.full(count, -1), each, np.full(count, -1), np.ones(count)),
        y=whitened[:, -1],
        unit=joined(problem, "unit"),
        row=None,
        occasion=None,
    )
    return Problem(replace(problem.structure, residual=None), problem.levels, (section,))
