"""Parameter values that are in no way special, and responses drawn at them.

The user's responses play no part beyond their units. All effects are moderate, so that every
response is informative and the integrals are easy.
"""

from dataclasses import replace

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.objective import Objective
from lvmodels.engine.parameters.charts import optimiser_chart
from lvmodels.engine.parameters.classes import class_parameters, is_membership
from lvmodels.engine.parameters.coefficients import coefficients_at
from lvmodels.engine.parameters.roles import Roles, column_sizes
from lvmodels.engine.parameters.slots import link_table
from lvmodels.engine.prepare import prepare
from lvmodels.engine.problem import Problem, Section, coefficient_matrices
from lvmodels.engine.starts import random_start, start_values
from lvmodels.engine.starts.feasible import nearest_feasible

_CLASS_SPREAD = 3.0


def with_plain_responses(problem: Problem, rng: np.random.Generator) -> Problem:
    """Responses without structure or extremes."""
    sections = tuple(replace(s, y=_plain_responses(s, rng)) for s in problem.sections)
    return replace(problem, sections=sections)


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
    if problem.structure.mixtures:
        values = random_start(problem, values, rng)
    for mixture in problem.structure.mixtures:
        own = class_parameters(roles, mixture)
        values[own] += (_CLASS_SPREAD - 1) * (values[own] - values[own].mean(0))
    _set_normal_part(roles, values, rng)
    values = nearest_feasible(roles, values)
    objective = Objective(prepare(problem, False), optimiser_chart(problem, values), values)
    step = rng.standard_normal(objective.chart.size)
    moved = objective.values(jitter * step / np.linalg.norm(step))
    return moved if np.isfinite(moved).all() else values


def _set_normal_part(roles: Roles, values: Floats, rng: np.random.Generator) -> None:
    """Let each normal variable move each predictor that it reaches by about 1."""
    structure = roles.structure
    normal = np.array([variable.sd >= 0 for variable in structure.variables] + [False])
    sds = np.array([variable.sd for variable in structure.variables], dtype=int)[normal[:-1]]
    units = _natural_units(roles)
    values[sds] = units[normal[:-1]] * rng.uniform(0.7, 1.1, len(sds))
    loadings = np.flatnonzero(normal[roles.loading_of])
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


def with_drawn_responses(problem: Problem, values: Floats, rng: np.random.Generator) -> Problem:
    """Responses from the model at these values, but with every class equally likely."""
    structure = problem.structure
    owners = structure.dimension_levels
    draws = [
        rng.standard_normal((level.size, np.count_nonzero(owners == number)))
        for number, level in enumerate(problem.levels)
    ]
    for mixture in structure.mixtures:
        own = draws[mixture.level]
        chosen = rng.integers(mixture.classes, size=len(own))
        own[:, -mixture.classes :] = np.eye(mixture.classes)[chosen]
    sections = []
    matrices = coefficient_matrices(problem.live(), coefficients_at(problem, values))
    for section, matrix in zip(problem.sections, matrices, strict=True):
        if not is_membership(section):
            coefficients = np.tile(matrix[:, 0], (len(section.y), 1))
            for level in range(section.level + 1):
                units = problem.ancestors(section.unit, section.level, level)
                coefficients += draws[level][units] @ matrix[:, 1:][:, owners == level].T
            rows = slice(None) if section.row is None else section.row
            eta = [
                (p.design[rows] * coefficients[:, p.columns]).sum(1)
                + (0 if p.offset is None else p.offset[rows])
                for p in section.predictors
            ]
            section = replace(section, y=section.family.draw(eta, section.trials, rng))
        sections.append(section)
    return replace(problem, sections=tuple(sections))
