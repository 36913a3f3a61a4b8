"""The automatic start."""

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.parameters.roles import Roles
from lvmodels.engine.problem import Problem
from lvmodels.engine.starts.feasible import nearest_feasible
from lvmodels.engine.starts.guess import first_guess
from lvmodels.engine.starts.marginal import MarginalFit
from lvmodels.engine.starts.matching import Matcher
from lvmodels.engine.starts.pairs import residual_pairs
from lvmodels.engine.starts.stacks import stack_sections
from lvmodels.engine.starts.subsample import subsample
from lvmodels.engine.structure import Kind
from lvmodels.engine.weights import unit_weights


@np.errstate(all="ignore")
def start_values(problem: Problem) -> Floats:
    """Values near the maximum that satisfy the constraints."""
    problem = subsample(problem)
    weights = [unit_weights(problem, level) for level in range(len(problem.levels))]
    if (sampling := problem.levels[0].sampling) is not None:
        weights = [weight / sampling.mean() for weight in weights]
    roles = Roles(problem)
    terms, n_columns = roles.terms, sum(section.n_columns for section in problem.sections)
    # The last entry serves the constant.
    indicators = np.array([v.indicator >= 0 for v in problem.structure.variables] + [True])
    in_mean, latent = np.zeros((2, n_columns), dtype=bool)
    in_mean[terms.column[indicators[terms.variable] | (terms.covariate >= 0)]] = True
    latent[terms.column[(terms.variable >= 0) & (terms.covariate < 0)]] = True
    fits = [
        MarginalFit(stack, weights[stack.parts[0].level])
        for stack in stack_sections(problem, in_mean, latent)
    ]
    pairs = residual_pairs(problem, fits, weights, n_columns)
    matcher = Matcher(roles, nearest_feasible(roles, first_guess(roles, pairs), insist=True))
    if pairs is not None:
        matcher.match_covariances(pairs)
    matcher.match_means(fits)
    return nearest_feasible(roles, matcher.chart.values(matcher.theta))


def complete_start(problem: Problem, values: Floats) -> Floats:
    """These values with the automatic start for each NaN, and free SDs moved off zero."""
    structure = problem.structure
    fixed = structure.restrictions.fixed
    overruled = (np.abs(values - fixed) > 0).any()
    values = np.where(np.isnan(fixed), values, fixed)
    missing = np.isnan(values)
    stuck = structure.of_kind(Kind.SD) & (values == 0) & np.isnan(fixed)
    if missing.any() or stuck.any():
        automatic = start_values(problem)
        values = np.select([missing, stuck], [automatic, automatic / 4], values)
    elif not overruled:
        return values
    # Values from a model with fewer constraints may have to give way, as in a profile.
    return nearest_feasible(Roles(problem), values, None if overruled else ~(missing | stuck))
