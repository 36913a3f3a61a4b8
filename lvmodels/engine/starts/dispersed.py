"""Random starts, for likelihoods with several maxima."""

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.engine.linear_algebra import inverse_root
from lvmodels.engine.parameters.classes import class_parameters
from lvmodels.engine.parameters.roles import Roles
from lvmodels.engine.problem import Problem
from lvmodels.engine.starts.feasible import nearest_feasible
from lvmodels.engine.starts.guess import class_directions
from lvmodels.engine.structure import Kind, Mixture

_LEAST_SPREAD = 0.3
_ROWS = 2000


def random_start(problem: Problem, values: Floats, rng: np.random.Generator) -> Floats:
    """Feasible values that are scattered about these, most of all in classes and loadings."""
    roles, structure = Roles(problem), problem.structure
    values = values.copy()
    for mixture in structure.mixtures:
        _scatter_classes(roles, mixture, values, rng)
    if not structure.mixtures:
        for variable in np.unique(roles.loading_of[roles.loading_of >= 0]):
            own = roles.loading_of == variable
            typical = np.sqrt(np.mean((values * roles.sizes)[own] ** 2))
            values[own] += 0.7 * typical / roles.sizes[own] * rng.standard_normal(own.sum())
        sds = structure.of_kind(Kind.SD)
        values[sds] *= np.exp(0.5 * rng.standard_normal(sds.sum()))
    return nearest_feasible(roles, values)


def class_gram(roles: Roles, own: Ints, values: Floats) -> Floats:
    """Mean products of what each of a class's parameters adds to the predictors it reaches."""
    structure = roles.structure
    variable_of = {p: number for number, v in enumerate(structure.variables) for p in v.locations}
    reach = np.vstack([structure.reach, np.zeros(len(structure.variables), dtype=bool)])
    gram, sections = np.zeros((len(own), len(own))), np.zeros(len(own))
    for section in roles.problem.sections:
        terms = section.terms
        mixing = np.zeros((section.n_columns, len(own)))
        loadings = np.append(values, 1)[terms.parameter] * (terms.covariate < 0)
        for number, parameter in enumerate(own):
            if parameter in variable_of:
                follows = loadings * reach[terms.variable, variable_of[parameter]]
            else:
                follows = terms.parameter == parameter
            mixing[:, number] = np.bincount(terms.column, terms.weight * follows, len(mixing))
        units = section.family.predictor_units(section.y[: 10 * _ROWS])
        for predictor, unit in zip(section.predictors, units, strict=True):
            rows = predictor.design[:: 1 + len(predictor.design) // _ROWS]
            effects = rows @ mixing[predictor.columns] / unit
            gram += effects.T @ effects / len(rows)
            sections += effects.any(0)
    sections = np.sqrt(np.maximum(sections, 1))
    return gram / np.outer(sections, sections)


def _scatter_classes(
    roles: Roles, mixture: Mixture, values: Floats, rng: np.random.Generator
) -> None:
    own = class_parameters(roles, mixture)
    if not own.size:
        return
    gram, directions = class_gram(roles, own[0], values), class_directions(roles, own[0])
    centre = values[own].mean(0)
    deviations = (values[own] - centre) / np.sqrt(len(own))
    spread = np.sqrt(np.sum(deviations @ gram * deviations) / len(centre))
    noise = directions @ inverse_root(directions.T @ gram @ directions) * max(spread, _LEAST_SPREAD)
    # Partly along the directions in which the classes already differ, partly in any.
    along = rng.standard_normal((len(own), len(own))) @ deviations
    along = along @ directions / directions.sum(0) @ directions.T
    anywhere = rng.standard_normal((len(own), noise.shape[1])) @ noise.T
    angle = rng.uniform(0.2, np.pi / 2)
    values[own] = centre + 1.2 * (np.cos(angle) * along + np.sin(angle) * anywhere)
