"""The automatic start."""

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.parameters.classes import is_membership, unit_weights
from lvmodels.engine.parameters.roles import Roles
from lvmodels.engine.problem import Problem
from lvmodels.engine.starts.feasible import nearest_feasible
from lvmodels.engine.starts.guess import first_guess
from lvmodels.engine.starts.marginal import MarginalFit
from lvmodels.engine.starts.matching import Matcher
from lvmodels.engine.starts.pairs import residual_pairs
from lvmodels.engine.starts.subsample import subsample
from lvmodels.engine.structure import Kind


@np.errstate(all="ignore")
def start_values(problem: Problem) -> Floats:
    """Values near the maximum that satisfy the constraints."""
    problem = subsample(problem)
    weights = [unit_weights(problem, level) for level in range(len(problem.levels))]
    if (sampling := problem.levels[0].sampling) is not None:
        weights = [weight / sampling.mean() for weight in weights]
    variables = problem.structure.variables
    # Variables that the classes' own coefficients multiply; the last entry serves the constant.
    in_mean = np.array([variable.indicator >= 0 for variable in variables] + [True])
    fits, start = [], 0
    for section in problem.sections:
        if not is_membership(section):
            terms = section.terms
            means = in_mean[terms.variable] | (terms.covariate >= 0)
            latent = (terms.variable >= 0) & (terms.covariate < 0)
            columns = terms.column[means], terms.column[latent]
            fits.append(MarginalFit(section, start, *columns, weights[section.level]))
        start += section.n_columns

    roles = Roles(problem)
    pairs = residual_pairs(problem, fits, weights, start)
    matcher = Matcher(roles, nearest_feasible(roles, first_guess(roles, pairs)))
    if pairs is not None:
        matcher.match_covariances(pairs)
    matcher.match_means(fits)
    return matcher.chart.values(matcher.theta)


def complete_start(problem: Problem, values: Floats) -> Floats:
    """These values with the automatic start for each NaN, and free SDs moved off zero."""
    structure = problem.structure
    fixed = structure.restrictions.fixed
    values = np.where(np.isnan(fixed), values, fixed)
    missing = np.isnan(values)
    stuck = structure.of_kind(Kind.SD) & (values == 0) & np.isnan(fixed)
    if not (missing.any() or stuck.any()):
        return values
    automatic = start_values(problem)
    values = np.select([missing, stuck], [automatic, automatic / 4], values)
    return nearest_feasible(Roles(problem), values, held=~(missing | stuck))
