"""A discrete level's classes: their probabilities and their own parameters."""

import numpy as np
from scipy.special import softmax

from lvmodels.arrays import Floats, Ints
from lvmodels.engine.parameters.coefficients import coefficients_at
from lvmodels.engine.parameters.roles import Roles
from lvmodels.engine.problem import (
    Problem,
    Section,
    coefficient_matrices,
    is_membership,
    predictor_slopes,
)
from lvmodels.engine.structure import Kind, Mixture
from lvmodels.engine.weights import unit_weights


def class_probabilities(
    membership: Section, matrix: Floats, rows: Ints | slice = slice(None)
) -> Floats:
    """(classes, design rows): the prior probabilities, given the section's ``C``."""
    log_odds = predictor_slopes(membership, matrix[:, :1], rows)[:, 0]
    log_odds[0] = 0
    return softmax(log_odds, axis=0)


def class_shares(problem: Problem, values: Floats, mixture: Mixture) -> Floats:
    """The probability of each class, averaged over the level's units."""
    if mixture.member.size == mixture.classes - 1:
        return softmax(np.append(0, values[mixture.member] @ mixture.reference))
    matrices = coefficient_matrices(problem.live(), coefficients_at(problem, values))
    weights, shares = unit_weights(problem, mixture.level), np.zeros(mixture.classes)
    for section, matrix in zip(problem.sections, matrices, strict=True):
        if is_membership(section) and section.level == mixture.level:
            rows = class_probabilities(section, matrix).T
            shares += weights[section.unit] @ (rows if section.row is None else rows[section.row])
    return shares / shares.sum()


def class_parameters(roles: Roles, mixture: Mixture) -> Ints:
    """(classes, parameters): what each class has its own value of, apart from its log-odds."""
    structure = roles.structure
    own: list[list[int]] = [[] for _ in range(mixture.classes)]
    other = ~structure.of_kind(Kind.MEMBER)
    for number, variable in enumerate(structure.variables):
        if variable.level == mixture.level and variable.indicator >= 0:
            own[variable.indicator].extend(np.flatnonzero((roles.owner == number) & other))
        elif variable.level == mixture.level:
            for parameters, location in zip(own, variable.locations, strict=True):
                parameters.append(location)
    return np.sort(np.array(own, dtype=int), axis=1)
