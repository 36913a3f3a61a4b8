"""Scores on the shared grid for a problem that has cross-loadings, where those are zero.

The posterior is then that of the simple structure. A column's score on any factor is the posterior
mean of that factor times the score of the column's constant.
"""

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.coefficients import FactorCoefficientMap
from lvmodels.core.parameterisation import printed_parameterisation
from lvmodels.core.problem import Problem
from lvmodels.integrate.grid.integrator import shared_grid


def scores_at_simple_structure(
    problem: Problem, values: Floats, refined: bool
) -> tuple[Floats, Floats] | None:
    """Each cluster's log-likelihood, and its score by each parameter that is not fixed.

    None if the grid does not serve, or has no need of this.
    """
    structure = problem.structure
    live, printed = problem.all_live(on_factors=True), printed_parameterisation(structure)
    at = FactorCoefficientMap(problem, printed).at(values[printed.coordinates], 1)
    matrix, correlations = np.zeros(live.shape), at.value[live.sum() :]
    matrix[live] = at.value[: live.sum()]
    simple = np.column_stack([live.any(axis=1), matrix[:, 1:] != 0])
    if np.array_equal(simple[:, 1:], live[:, 1:]):
        return None
    edges = np.cumsum([section.n_columns for section in problem.sections])
    if (grid := shared_grid(problem, live=np.split(simple, edges[:-1]))) is None:
        return None
    for _ in range(1 + refined):  # with steep items, the first grid's scores are off by a tenth
        grid = grid.finer_grid() or grid
    coefficients = np.append(matrix[simple], correlations)
    found = grid.evaluate(coefficients, 1, by_cluster=True)
    if found.cluster_scores is None or not np.isfinite(found.cluster_scores).all():
        return None

    # Each coefficient takes the score of its column's constant, times 1 or a factor.
    column, place = np.nonzero(live)
    constant = (np.cumsum(simple) - 1).reshape(simple.shape)[column, 0]
    jacobian = at.jacobian
    scores = found.cluster_scores[:, simple.sum() :] @ jacobian[live.sum() :]
    for number in range(live.shape[1]):
        each = grid.scores_times(number - 1, coefficients) if number else found.cluster_scores
        own = np.flatnonzero(place == number)
        scores += each[:, constant[own]] @ jacobian[own]
    return found.cluster_loglike, scores
