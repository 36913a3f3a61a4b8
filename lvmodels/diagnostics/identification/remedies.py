"""Constraints that restore a model's rank, and refits that put a constraint to the likelihood."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.core.problem import Problem, constrained
from lvmodels.core.roles import Roles, rotating
from lvmodels.core.structure import Kind, Structure, arrow_table
from lvmodels.diagnostics.identification.rank import Rank, generic_rank
from lvmodels.diagnostics.identification.uncertainty import choose_pivots
from lvmodels.estimate.fit import SAME_MAXIMUM, Fit
from lvmodels.estimate.fitting import refit

# Weights in the choice of pivots. Users would rather fix a scale or a latent mean than an
# intercept, and least of all a parameter that takes no constraints.
_PREFERENCE = {Kind.SD: 30, Kind.PATH: 10, Kind.CORR: 10, Kind.LOADING: 5, Kind.MEMBER: 3}
_LAST_RESORT = 1e-3
# A parameter with under this share of the largest movement is not moved, but for error.
_NO_MOVEMENT = 1e-3
# Each costs about as much as the fit.
_MOST_REFITS = 3


def preferences(structure: Structure) -> Floats:
    """How gladly each parameter is fixed; zero if it is fixed already."""
    weights = np.array([_PREFERENCE.get(one.kind, 1.0) for one in structure.parameters])
    weights[rotating(structure)] = _LAST_RESORT
    weights[_single_indicators(structure)] /= _LAST_RESORT
    return weights * np.isnan(structure.restrictions.fixed)


def _loaded_responses(structure: Structure) -> list[set[int]]:
    """For each variable, the responses that have a loading on it."""
    responses: list[set[int]] = [set() for _ in structure.variables]
    for parameter, fixed in zip(structure.parameters, structure.restrictions.fixed, strict=True):
        if parameter.kind is Kind.LOADING and fixed != 0:
            responses[parameter.variables[0]].update(parameter.responses)
    return responses


def _single_indicators(structure: Structure) -> Bools:
    """The dispersions of responses that are a variable's only measure."""
    alone = [own for own in _loaded_responses(structure) if len(own) == 1]
    is_alone = [bool(one.item) and set(one.responses) in alone for one in structure.parameters]
    return structure.of_kind(Kind.DISPERSION) & is_alone


def customary_constraints(
    problem: Problem, rank: Rank, values: Floats
) -> Iterator[dict[int, float]]:
    """Sets of constraints that restore the rank, the most natural first.

    They drop a term, a correlation or a path, or set a scale to 1. A single indicator's dispersion
    has no customary value, and keeps that in ``values``.
    """
    structure, tried = problem.structure, []
    if structure.mixtures:
        return
    for order in _orders(problem, values):
        pivots, constraints = list[int](), dict[int, float]()
        for candidates, value in order:
            weights = candidates & np.isnan(structure.restrictions.fixed) & ~rotating(structure)
            pivots = choose_pivots(rank.directions, 1.0 * weights, pivots, _NO_MOVEMENT)
            wanted = np.broadcast_to(value, values.shape)
            constraints = {pivot: wanted[pivot] for pivot in pivots} | constraints
        if len(constraints) == rank.deficiency and constraints not in tried:
            tried.append(constraints)
            try:
                if not generic_rank(constrained(problem, constraints)).deficiency:
                    yield constraints
            except ValueError:  # they contradict the user's
                continue


def _orders(problem: Problem, values: Floats) -> list[list[tuple[Bools, Floats | float]]]:
    """Ways to choose constraints: kinds of parameter in order, each with the value that it gets."""
    structure, roles = problem.structure, Roles(problem)
    responses = _loaded_responses(structure)
    terms, overlapping, regressions = np.zeros((3, len(values)), dtype=bool)
    correlated = structure.correlated.sum(axis=1) > 1
    for variable, is_term in zip(
        structure.variables, ~roles.only_loaded & ~correlated, strict=True
    ):
        terms[variable.sd] = is_term
    for first, second, parameter in structure.correlations:
        overlapping[parameter] = bool(responses[first] & responses[second])
    regressions[arrow_table(structure.regressions)[2]] = True
    sds, correlations, paths, loadings = map(
        structure.of_kind, (Kind.SD, Kind.CORR, Kind.PATH, Kind.LOADING)
    )
    single = (_single_indicators(structure), values)
    # Zero is no remedy for a parameter that only grows and shrinks with a scale. The rank tells.
    scales = [(sds, 1.0), (regressions, 0.0), (paths, 1.0), (loadings, 1.0), (correlations, 0.0)]
    return [
        [single, (terms, 0.0), (overlapping, 0.0), (correlations, 0.0), (paths, 0.0), *scales],
        [single, (overlapping, 0.0), (regressions, 0.0), (paths, 0.0), *scales],
        [single, (overlapping, 0.0), (correlations, 0.0), *scales],
        [single, (overlapping, 0.0), *scales],
        [single, (loadings, 1.0), *scales],
    ]


def customary_fit(
    problem: Problem, fit: Fit, rank: Rank
) -> tuple[dict[int, float], Problem, Fit] | None:
    """The first `customary_constraints` that keep the likelihood, with their problem and fit."""
    for constraints in islice(customary_constraints(problem, rank, fit.values), _MOST_REFITS):
        restricted = constrained(problem, constraints)
        found = _refit(fit, restricted, None)
        slack = SAME_MAXIMUM + fit.integration.llf_error
        if found and found.converged and found.criterion > fit.criterion - slack:
            return constraints, restricted, found
    return None


def falls_by(loss: float, problem: Problem, fit: Fit, constraints: dict[int, float]) -> bool:
    """Whether the maximum under these constraints is found, and is lower by more than this."""
    start = fit.values.copy()
    start[list(constraints)] = list(constraints.values())
    found = _refit(fit, constrained(problem, constraints), start)
    return bool(found and found.converged and found.criterion < fit.criterion - loss)


def _refit(fit: Fit, problem: Problem, start: Floats | None) -> Fit | None:
    try:
        return refit(fit, problem, start=start)
    except ValueError:  # the likelihood is not defined there
        return None
