"""The verdict on a model, and on a fit.

A fit whose information is clearly positive definite costs one Cholesky factorisation. The rank,
separation and the looseness of each parameter are looked into only if it is not.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from lvmodels.arrays import Bools, Floats
from lvmodels.core.problem import Problem
from lvmodels.core.roles import Roles
from lvmodels.core.structure import Kind, arrow_table
from lvmodels.core.weights import unit_weights, weight_scale
from lvmodels.diagnostics.identification.looseness import LOOSE, Looseness, undefined_parameters
from lvmodels.diagnostics.identification.rank import FAINT, Rank, generic_rank
from lvmodels.diagnostics.identification.records import (
    Cause,
    Diagnosis,
    Trouble,
    choose_pivots,
    leaving,
    preferences,
    rotating,
)
from lvmodels.diagnostics.identification.separation import (
    SEPARABLE,
    diverging_directions,
    linear_parameters,
)
from lvmodels.estimate.fit import Fit

# The most curvature that convergence and integration error lend to a flat direction: as a share of
# the usual curvature, and per unit of what is left of the score.
_LENT, _PER_SCORE = 0.02, 3.0
# The most that a fit leaves on a separated observation.
_PER_OBSERVATION = 3e-3
# Among more observations than this, a fit may stop when a rare dummy has only begun to diverge.
_MANY = 50_000
# Faint information adds up: this many ordinary clusters' worth is no longer cause for alarm.
_LEAST_INFORMATION = 3.0
# A rule that misjudges standard errors by more than this can hide a flat direction altogether.
_POOR_RULE = 0.15


class Examination(NamedTuple):
    diagnosis: Diagnosis
    flat: Floats  # (free, directions): orthonormal; the covariance must hold them fixed
    undetermined: Bools  # parameters that get no standard error


def diagnose_model(problem: Problem) -> Diagnosis:
    """What no responses at this design could determine."""
    rank, structure = generic_rank(problem), problem.structure
    if not rank.deficiency:
        return Diagnosis(0, (), rank.values)
    moving = _moving(problem, rank)
    values, weights = rank.values.copy(), preferences(structure)
    values[structure.of_kind(Kind.SD, Kind.LOADING, Kind.PATH)] = 1
    values[arrow_table(structure.regressions + structure.correlations)[2]] = 0
    kinds = {structure.parameters[number].kind for number in np.flatnonzero(moving)}
    # Variances that only add up need a term dropped, where a scale needs setting.
    if kinds <= {Kind.SD, Kind.CORR, Kind.DISPERSION}:
        values[structure.of_kind(Kind.SD)] = 0
        weights[structure.of_kind(Kind.CORR)] *= 1e3
    pivots = choose_pivots(rank.directions, weights)
    return Diagnosis(rank.deficiency, (_trouble(Cause.STRUCTURE, moving, pivots),), values)


def examine(problem: Problem, fit: Fit) -> Examination:
    """What these responses fail to determine."""
    information = fit.information / weight_scale(problem)
    undetermined = undefined_parameters(problem, fit)
    may_lack_rank = may_separate = False
    if len(information) and np.isfinite(information).all():
        may_lack_rank = _may_lack_rank(problem, fit, information)
        may_separate = _may_separate(problem, fit, information)
    if not (may_lack_rank or may_separate):
        return Examination(Diagnosis(0, (), fit.values), information[:, :0], undetermined)

    undetermined[list(fit.boundary)] = True
    looseness = Looseness(problem, fit, information, undetermined)
    weights = preferences(problem.structure) * np.where(undetermined, 0.01, 1)
    troubles, null = [], information[:, :0]
    rank = generic_rank(problem) if may_lack_rank else None
    if rank and rank.deficiency:
        moving = _moving(problem, rank)
        null = looseness.flattest(moving, rank.deficiency)
        pivots = choose_pivots(looseness.shares @ null, weights * moving)
        troubles.append(_trouble(Cause.STRUCTURE, moving, pivots))
        looseness.hold(pivots)
    if may_separate and (separation := _separation(problem, fit, looseness, weights)):
        troubles.append(separation)
    if edges := looseness.edges():
        troubles.append(edges)
    for trouble in troubles:
        undetermined[list(trouble.parameters)] = True
    swamped = looseness.swamped()
    faint = np.zeros(len(fit.values), dtype=bool)
    if rank and not problem.structure.mixtures:
        faint = ~rank.moving & (
            rank.information < min(FAINT, _LEAST_INFORMATION / _clusters(problem))
        )
    at_maximum = fit.converged or bool(np.linalg.norm(fit.score) < 0.1 * weight_scale(problem))
    while found := looseness.next_trouble(at_maximum, faint):
        troubles.append(found)
        undetermined[list(found.parameters)] |= swamped[list(found.parameters)]
    flat = np.hstack([null, looseness.flattest(undetermined)])
    axes, sizes, _ = np.linalg.svd(flat, full_matrices=False)
    diagnosis = Diagnosis(null.shape[1], tuple(troubles), fit.values)
    return Examination(diagnosis, axes[:, sizes > 0.1], undetermined)


def _separation(
    problem: Problem, fit: Fit, looseness: Looseness, weights: Floats
) -> Trouble | None:
    directions = diverging_directions(problem, fit.values)
    if not directions.size:
        return None
    effects = np.linalg.qr(directions * Roles(problem).sizes[:, None])[0]
    moving, pivots = np.linalg.norm(effects, axis=1) > 1e-7, choose_pivots(effects, weights)
    looseness.hold(pivots)
    stranded = looseness.stranded()
    moving[list(stranded.parameters)] = True
    return _trouble(Cause.SEPARATION, moving, pivots + stranded.pivots)


def _clusters(problem: Problem) -> float:
    return float(unit_weights(problem, 0).sum()) / weight_scale(problem)


def _may_lack_rank(problem: Problem, fit: Fit, information: Floats) -> bool:
    clusters = _clusters(problem)
    leftover = np.linalg.norm(fit.score) / weight_scale(problem)
    usual = min(clusters, np.median(information.diagonal()))
    least = max(LOOSE**-2, _LENT * usual) + _PER_SCORE * leftover
    if fit.boundary:  # where the curvature is a score, whose noise grows with the sample
        least += 0.1 * np.sqrt(clusters)
    return fit.integration.se_change > _POOR_RULE or not _exceeds(information, least)


def _may_separate(problem: Problem, fit: Fit, information: Floats) -> bool:
    if not any(section.family.name in SEPARABLE for section in problem.sections):
        return False
    weights = unit_weights(problem, 0)
    observations = problem.n_observations * weights.mean()
    least = max(LOOSE**-2, _PER_OBSERVATION * observations / weight_scale(problem))
    linear = linear_parameters(problem.structure)
    if not fit.converged:
        return True
    if observations > _MANY * weights.mean() and linear.any():
        triangle, failed = lapack.dpotrf(information)
        if failed:
            return True
        errors = np.linalg.norm(lapack.dtrtrs(triangle, fit.jacobian.T, trans=1)[0], axis=0)
        if (errors[linear] > 1).any():
            return True
        if not _exceeds(information, least) and _predictors_are_firm(problem, errors):
            return False
    if _exceeds(information, least):
        return False
    others = np.nan_to_num(fit.jacobian[~linear])
    lengths = np.linalg.norm(others, axis=1)
    within = leaving(others[lengths > 0] / lengths[lengths > 0, None], 1e-6)
    return bool(within.size) and not _exceeds(within.T @ information @ within, least)


def _predictors_are_firm(problem: Problem, errors: Floats) -> bool:
    """Whether no observation's predictor can have a standard error of 1, as separated ones do."""
    if problem.structure.regressions or problem.structure.mixtures:
        return False
    for section in problem.sections:
        terms = section.terms
        sizes = np.abs(terms.weight) * section.column_peaks()[terms.column]
        if (sizes * errors[terms.parameter])[terms.variable < 0].sum() >= 1:
            return False
    return True


def _exceeds(information: Floats, least: float) -> bool:
    """Whether every eigenvalue does."""
    return not lapack.dpotrf(information - least * np.eye(len(information)))[1]


def _moving(problem: Problem, rank: Rank) -> Bools:
    mixed = rotating(problem.structure)
    return rank.moving | mixed & (rank.moving & mixed).any()


def _trouble(cause: Cause, moving: Bools, pivots: tuple[int, ...]) -> Trouble:
    return Trouble(cause, tuple(np.flatnonzero(moving).tolist()), pivots)


def printed_eigenvalues(information: Floats, jacobian: Floats, flat: Floats) -> Floats:
    """In descending order, with a zero for each ``flat`` direction.

    ``jacobian`` has a row for each coordinate of the printed scale. There may be more than the
    information has, as with rotated loadings, or fewer, if some are left out.
    """
    if not np.isfinite(information).all():
        return np.full(len(information), np.nan)
    firm = np.linalg.qr(flat, mode="complete")[0][:, flat.shape[1] :]
    curvatures, axes = np.linalg.eigh(firm.T @ information @ firm)
    # A root of the covariance keeps the digits that parameters in very different units need.
    root = jacobian @ firm @ axes / np.sqrt(np.maximum(np.abs(curvatures), 1e-300))
    moved, sizes, _ = np.linalg.svd(jacobian @ flat, full_matrices=False)
    moved = moved[:, sizes > 1e-6 * np.linalg.norm(moved.T @ jacobian, axis=1)]
    spreads = np.linalg.svd(root - moved @ (moved.T @ root), compute_uv=False)
    with np.errstate(divide="ignore"):
        eigenvalues = spreads[: len(jacobian) - moved.shape[1]][::-1] ** -2.0
    return np.append(eigenvalues, np.zeros(moved.shape[1]))
