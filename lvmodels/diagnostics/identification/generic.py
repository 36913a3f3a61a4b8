"""Parameter values that are in no way special.

The user's responses play no part beyond their units. All effects are moderate, so that every
response is informative and the integrals are easy.
"""

from dataclasses import replace

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.diagnostics.identification.separation import bounded_parameters
from lvmodels.engine.linear_algebra import solve_scaled
from lvmodels.engine.objective import Objective
from lvmodels.engine.parameters.charts import optimiser_chart, printed_chart
from lvmodels.engine.parameters.classes import class_parameters
from lvmodels.engine.parameters.coefficients import CoefficientMap
from lvmodels.engine.parameters.roles import Roles, column_sizes
from lvmodels.engine.prepare import Prepared, prepare
from lvmodels.engine.problem import Problem, Section
from lvmodels.engine.resampling.simulation import with_responses
from lvmodels.engine.starts import random_start, start_values
from lvmodels.engine.starts.dispersed import class_gram
from lvmodels.engine.starts.feasible import nearest_feasible
from lvmodels.engine.structure import Kind, link_table

_CLASS_SPREAD = 1.0


def moderated(problem: Problem) -> Problem:
    """The problem with extreme fixed log-odds drawn in, keeping their order.

    A probability that is fixed at almost 0 hides other parameters from arithmetic, not from theory.
    """
    structure, restrictions = problem.structure, problem.structure.restrictions
    roles, values = Roles(problem), np.nan_to_num(restrictions.fixed)
    log_odds = bounded_parameters(problem) & structure.of_kind(Kind.FIXED, Kind.LOCATION)
    log_odds |= structure.of_kind(Kind.MEMBER)
    shrunk = np.where(log_odds, np.arcsinh(2 * values * roles.sizes) / (2 * roles.sizes), values)
    constants = restrictions.constants + (shrunk - values)[restrictions.pivots]
    restrictions = replace(restrictions, constants=constants)
    return replace(problem, structure=replace(structure, restrictions=restrictions))


def with_plain_responses(problem: Problem, rng: np.random.Generator) -> Problem:
    """Responses without structure or extremes."""
    return with_responses(problem, [_plain_responses(one, rng) for one in problem.sections])


def _plain_responses(section: Section, rng: np.random.Generator) -> Floats:
    y, family = section.y, section.family
    match family.name:
        case "gaussian":
            return rng.normal(y.mean(), family.predictor_units(y)[0], len(y))
        case "gamma":
            return rng.gamma(4, y.mean() / 4, len(y))
        case "poisson" | "negbin":
            return rng.negative_binomial(3, 0.5, len(y)).astype(float)
        case "binomial":
            return family.draw([np.zeros(len(y))] * family.n_predictors, section.trials, rng)
        case "ordinal" | "multinomial":
            return rng.permutation(len(y)) % float(family.outcomes() or 1)
    return y


def generic_values(problem: Problem, rng: np.random.Generator, jitter: float) -> Floats:
    """Values that satisfy the constraints, for a problem with plain responses.

    ``jitter`` is how far, in root mean square, a last random step moves the predictors.
    """
    roles, values = Roles(problem), start_values(problem)
    plain = values.copy()
    if problem.structure.mixtures:
        values = random_start(problem, values, rng)
    for mixture in problem.structure.mixtures:
        values[mixture.member] = 0
        own = class_parameters(roles, mixture)
        deviations = values[own] - values[own].mean(0)
        spread = np.sqrt(np.sum(deviations @ class_gram(roles, own[0], values) * deviations))
        wanted = _CLASS_SPREAD * np.sqrt(own.size)
        values[own] += deviations * (wanted / spread - 1 if spread else 0)
    _set_latent_part(roles, values, rng)
    values = nearest_feasible(roles, values)
    prepared = prepare(problem, merge_clusters=False)
    objective = Objective(prepared, optimiser_chart(problem, values), values)
    step = rng.choice([-1, 1], objective.chart.size) * rng.uniform(1, 2, objective.chart.size)
    moved = objective.values(jitter * step / np.linalg.norm(step))
    if np.isfinite(moved).all():
        sds = problem.structure.of_kind(Kind.SD)
        values = nearest_feasible(roles, np.where(sds, np.maximum(moved, 0.8 * values), moved))
    return _recentred(prepared, values, plain) if problem.structure.regressions else values


def _recentred(prepared: Prepared, values: Floats, plain: Floats) -> Floats:
    """Let the fixed effects undo what uncentred structural covariates add to the predictors."""
    problem, structure = prepared.problem, prepared.problem.structure
    live, chart = problem.live(), printed_chart(structure)
    mapping, basis = CoefficientMap(problem, chart), structure.restrictions.basis
    basis = basis[:, ~basis[~structure.of_kind(Kind.FIXED, Kind.CUT)].any(0)]
    found = mapping.at(values[chart.coordinates], 1)
    excess = found.value - mapping.at(plain[chart.coordinates], 0).value
    changes = np.column_stack([found.jacobian @ basis[chart.coordinates], excess])
    products, start = np.zeros((changes.shape[1],) * 2), 0
    for mask, gram in zip(live, prepared.grams, strict=True):
        column, slot = np.nonzero(mask)
        means = changes[start + np.flatnonzero(slot == 0)]
        products += means.T @ gram[np.ix_(column[slot == 0], column[slot == 0])] @ means
        start += len(column)
    return values - basis @ solve_scaled(products[:-1, :-1], products[:-1, -1])


def _set_latent_part(roles: Roles, values: Floats, rng: np.random.Generator) -> None:
    """Let each latent variable move each predictor that it reaches by about 1."""
    structure = roles.structure
    units = _natural_units(roles)
    for variable, unit in zip(structure.variables, units, strict=True):
        if variable.sd >= 0:
            values[variable.sd] = unit * rng.uniform(0.8, 1.2)
        elif count := len(variable.locations):
            steps = rng.permutation(count) - (count - 1) / 2 + rng.uniform(-0.2, 0.2, count)
            values[list(variable.locations)] = unit * steps * 2 / np.sqrt(count)
    loadings = np.flatnonzero(roles.loading_of >= 0)
    values[loadings] = rng.uniform(0.4, 1.2, len(loadings))
    values[loadings] /= roles.sizes[loadings] * units[roles.loading_of[loadings]]
    if structure.exploratory is not None:
        values[structure.exploratory] *= rng.choice([-0.8, 0.8], structure.exploratory.shape)
    target, source, paths = link_table(structure.paths)
    values[paths] = rng.uniform(0.4, 0.8, len(paths)) * units[target] / units[source]
    correlations = link_table(structure.correlations)[2]
    values[correlations] = rng.uniform(0.25, 0.45, len(correlations))


def _natural_units(roles: Roles) -> Floats:
    """For each variable, a moderate SD, given what the constraints fix."""
    structure, terms = roles.structure, roles.terms
    fixed = structure.restrictions.fixed
    columns = np.concatenate([column_sizes(section) for section in roles.problem.sections])
    known = np.nan_to_num(np.append(fixed, 1)[terms.parameter]) * (terms.covariate < 0)
    effects = np.zeros(len(structure.variables) + 1)
    np.maximum.at(effects, terms.variable, np.abs(known * terms.weight * columns[terms.column]))
    units = 1 / np.where(effects > 0, effects, 1)[:-1]
    for target, source, parameter in structure.paths:
        if not effects[source] and abs(fixed[parameter]) > 0:
            units[source] = units[target] / abs(fixed[parameter])
    given = np.append(fixed, np.nan)[[variable.sd for variable in structure.variables]]
    return np.where(given > 0, given, units)
