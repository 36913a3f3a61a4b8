"""One fixed choice among the signs of latent variables and the orders of classes."""

from itertools import combinations

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import connected_components

from lvmodels.arrays import Floats
from lvmodels.engine.parameters.classes import class_parameters, class_shares
from lvmodels.engine.parameters.roles import Roles, allows_negation
from lvmodels.engine.problem import Problem
from lvmodels.engine.restrictions import Restrictions
from lvmodels.engine.structure import Mixture, link_table


def canonical_matrix(problem: Problem, values: Floats) -> Floats:
    """``A`` such that ``A @ values`` is the same model in its fixed form.

    Where the constraints allow, each latent variable's loadings (or else its paths to others) have
    a positive sum, and classes go from largest to smallest.
    """
    roles = Roles(problem)
    matrix = np.diag(_signs(roles, values))
    for mixture in problem.structure.mixtures:
        shares = class_shares(problem, values, mixture)
        for pair in map(list, combinations(range(mixture.classes), 2)):
            if shares[pair[0]] < shares[pair[1]]:
                swap = _swap(roles, mixture, pair)
                if _preserves(problem.structure.restrictions, swap):
                    matrix, shares[pair] = swap @ matrix, shares[pair[::-1]]
    return matrix


def aligning_matrix(problem: Problem, values: Floats, target: Floats, errors: Floats) -> Floats:
    """``A`` such that ``A @ values`` is the same model with the signs and classes of ``target``.

    ``errors`` are the positive distances within which the target's values are known.
    """
    roles, structure = Roles(problem), problem.structure
    # Compressed, so that one value that ran off cannot outvote the rest.
    agreement = np.arcsinh(values / errors) * np.arcsinh(target / errors)
    matrix = np.diag(_signs(roles, agreement))
    for mixture in structure.mixtures:
        own = class_parameters(roles, mixture)
        gaps = ((matrix @ values)[own] - target[own][:, None]) / errors[own][:, None]
        cost, swaps = np.log1p(gaps**2).sum(axis=2), {}
        for first, second in combinations(range(mixture.classes), 2):
            swaps[first, second] = _swap(roles, mixture, [first, second])
            if not _preserves(structure.restrictions, swaps[first, second]):
                cost[first, second] = cost[second, first] = np.inf
        held = list(range(mixture.classes))
        for place, wanted in zip(*linear_sum_assignment(cost), strict=True):
            if (other := held.index(wanted)) != place:
                matrix = swaps[place, other] @ matrix
                held[place], held[other] = held[other], held[place]
    return matrix


def _signs(roles: Roles, values: Floats) -> Floats:
    structure, restrictions = roles.structure, roles.structure.restrictions
    signs = np.ones(len(values))
    if not (roles.loading_of >= 0).any() and not structure.paths:
        return signs
    # The parameters whose sum decides a variable's sign: its loadings, or else its paths.
    deciding = roles.loading_of == np.arange(len(structure.variables))[:, None]
    loaded = deciding.any(1)
    _, source, parameter = link_table(structure.paths)
    deciding[source, parameter] = ~loaded[source]
    order = np.argsort(np.where(loaded, 0, structure.reach.sum(0)), kind="stable")
    groups = [[variable] for variable in order]
    # Constraints that join variables may still let them turn together.
    touched = (
        roles.signed @ (restrictions.matrix[restrictions.fixed[restrictions.pivots] != 0] != 0).T
    )
    if (touched.sum(0) > 1).any():
        count, labels = connected_components(touched @ touched.T)
        groups = [list(np.flatnonzero(labels == label)) for label in range(count)] + groups
    for group in groups:
        if roles.only_loaded[group].all() and (signs * values) @ deciding[group].any(0) < 0:
            negated = roles.signed[group].sum(0) == 1
            if allows_negation(restrictions, negated):
                signs[negated] *= -1
    return signs


def _swap(roles: Roles, mixture: Mixture, pair: list[int]) -> Floats:
    """The matrix that exchanges two classes, the earlier given first."""
    swap = np.eye(len(roles.structure.parameters))
    own = class_parameters(roles, mixture)
    swap[own[pair]] = swap[own[pair[::-1]]]
    log_odds = np.concatenate([np.zeros((1, *swap[mixture.member[0]].shape)), swap[mixture.member]])
    log_odds[pair] = log_odds[pair[::-1]]
    swap[mixture.member] = log_odds[1:] - log_odds[0]
    return swap


def _preserves(restrictions: Restrictions, change: Floats) -> bool:
    changed = restrictions.matrix @ change
    return np.allclose(changed @ restrictions.basis, 0) and np.allclose(
        changed @ restrictions.origin, restrictions.constants
    )
