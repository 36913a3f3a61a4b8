"""A discrete level's classes, and one fixed choice among signs and orders of classes."""

from collections.abc import Callable, Iterator
from itertools import combinations

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import connected_components
from scipy.special import softmax

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.problem import (
    Problem,
    Section,
    coefficient_matrices,
    is_membership,
    predictor_slopes,
)
from lvmodels.core.restrictions import Restrictions
from lvmodels.core.roles import Roles
from lvmodels.core.structure import Kind, Mixture, arrow_table
from lvmodels.core.weights import unit_weights

# Log priors that differ by less than this are the same but for the error in `Prior.smooth`.
_SAME_PRIOR = 1e-6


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


def canonical_matrix(problem: Problem, values: Floats) -> Floats:
    """``A`` such that ``A @ values`` is the same model in its fixed form.

    Where the constraints and the priors allow, each latent variable's loadings (or else its paths
    to others) have a positive sum, and classes go from largest to smallest.
    """
    roles, priors = Roles(problem), problem.structure.priors

    def keeps_prior(changed: Floats) -> bool:
        return not priors or priors.preference(changed) > priors.preference(values) - _SAME_PRIOR

    matrix = np.diag(_signs(roles, values, keeps_prior))
    for mixture in problem.structure.mixtures:
        shares = class_shares(problem, values, mixture)
        for pair in map(list, combinations(range(mixture.classes), 2)):
            if shares[pair[0]] < shares[pair[1]]:
                swap = _swap(roles, mixture, pair)
                is_allowed = _preserves(problem.structure.restrictions, swap)
                if is_allowed and keeps_prior(swap @ (matrix @ values)):
                    moved = (swap != np.eye(len(swap))).any(axis=1)
                    matrix[moved], shares[pair] = swap[moved] @ matrix, shares[pair[::-1]]
    return matrix


def favoured(problem: Problem, values: Floats) -> Floats:
    """The same model with signs and classes as its priors prefer; ``values`` itself if it is so."""
    structure, roles = problem.structure, Roles(problem)
    if structure.priors is None:
        return values
    moves = [np.diag(1.0 - 2 * negated) for _, negated in _reflections(roles)]
    for mixture in structure.mixtures:
        swaps = (_swap(roles, mixture, [*pair]) for pair in combinations(range(mixture.classes), 2))
        moves += [swap for swap in swaps if _preserves(structure.restrictions, swap)]
    while moves:
        candidates = [values, *(move @ values for move in moves)]
        stay, *others = map(structure.priors.preference, candidates)
        if not max(others) > stay + _SAME_PRIOR:
            break
        values = candidates[1 + int(np.argmax(others))]
    return values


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


def _signs(roles: Roles, values: Floats, allows: Callable[[Floats], bool] | None = None) -> Floats:
    signs = np.ones(len(values))
    for deciding, negated in _reflections(roles):
        turned = np.where(negated, -signs, signs)
        if (signs * values) @ deciding < 0 and (allows is None or allows(turned * values)):
            signs = turned
    return signs


def _reflections(roles: Roles) -> Iterator[tuple[Bools, Bools]]:
    """Each change of sign that the constraints allow: what decides it, and what it negates."""
    structure, restrictions = roles.structure, roles.structure.restrictions
    if not (roles.loading_of >= 0).any() and not structure.paths:
        return
    # The parameters whose sum decides a variable's sign: its loadings, or else its paths.
    deciding = roles.loading_of == np.arange(len(structure.variables))[:, None]
    loaded = deciding.any(1)
    _, source, parameter = arrow_table(structure.paths)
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
    if structure.groups:  # so may the copies of a variable whose parameters are shared
        count = len(structure.groups.plain.variables)
        groups = [list(order[order % count == k]) for k in order[order < count]] + groups
    for group in groups:
        if roles.only_loaded[group].all() and (negated := roles.negation(group)) is not None:
            yield deciding[group].any(0), negated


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
