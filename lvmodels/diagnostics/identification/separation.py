"""Separation: coefficients that make some responses certain as they grow, at no cost to others.

Each observation bounds the change in its predictors from one side or both. The coefficients
diverge if some change keeps all these bounds and clears one, which linear programming decides from
the data alone, however far the fit has gone.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import linprog

from lvmodels.arrays import Bools, Floats
from lvmodels.core.coefficients import latent_map
from lvmodels.core.linear_algebra import inverse_root
from lvmodels.core.problem import Problem, Section, is_membership
from lvmodels.core.roles import Roles
from lvmodels.core.structure import Kind, Structure, arrow_table
from lvmodels.core.weights import unit_weights, weight_scale
from lvmodels.diagnostics.identification.uncertainty import (
    WIDE,
    eigenvalues_exceed,
    null_basis,
    unit_rows,
)
from lvmodels.estimate.fit import Fit

# Bounds are whitened and of length 1, so these are in units of a typical change in a predictor.
_SLACK, _CLEARED = 1e-7, 1e-5
# The linear programme takes on this many of the bounds at a time.
_ADDED_BOUNDS = 200
# The most information that a converged fit leaves on a separated observation.
_LEFT_INFORMATION = 3e-3
# Among more observations than this, a fit may stop when a rare dummy has only begun to diverge.
_MANY_OBSERVATIONS = 50_000
# A direction that moves a parameter by under this share of its unit leaves it alone.
_NO_MOVEMENT = 1e-6


class _Bounds(NamedTuple):
    """``rows @ change[coordinates] >= 0``."""

    coordinates: Bools
    rows: Floats


def bounded_parameters(problem: Problem) -> Bools:
    """Those that act on a probability or a rate, and so have less effect the further they go."""
    bounded = np.zeros(len(problem.structure.parameters) + 1, dtype=bool)
    sections = [section for section in problem.sections if _is_separable(section)]
    for section in sections:
        bounded[section.terms.parameter] = True
    return bounded[:-1] | problem.structure.of_kind(Kind.LOCATION) & bool(sections)


def _is_separable(section: Section) -> bool:
    return not (section.family.continuous or is_membership(section))


def _linear_parameters(structure: Structure) -> Bools:
    """Those that can only shift predictors, whatever the latent variables."""
    linear = structure.of_kind(Kind.FIXED, Kind.CUT)
    linear[arrow_table(structure.regressions)[2]] = True
    return linear


def may_separate(problem: Problem, fit: Fit, information: Floats) -> bool:
    """False if the linear parameters have more information than separation would leave them."""
    if not any(map(_is_separable, problem.sections)):
        return False
    if not fit.converged:
        return True
    weight = unit_weights(problem, 0).mean() / weight_scale(problem)
    least = max(WIDE**-2, _LEFT_INFORMATION * problem.n_observations * weight)
    linear, ample = _linear_parameters(problem.structure), eigenvalues_exceed(information, least)
    if problem.n_observations > _MANY_OBSERVATIONS and linear.any():
        triangle, failed = lapack.dpotrf(information)
        if failed:
            return True
        errors = np.linalg.norm(lapack.dtrtrs(triangle, fit.jacobian.T, trans=1)[0], axis=0)
        if (errors[linear] > 1).any():
            return True
        ample = ample or _predictors_are_precise(problem, errors)
    if ample:
        return False
    within = null_basis(unit_rows(np.nan_to_num(fit.jacobian[~linear])), _NO_MOVEMENT)
    return bool(within.size) and not eigenvalues_exceed(within.T @ information @ within, least)


def _predictors_are_precise(problem: Problem, errors: Floats) -> bool:
    """Whether no observation's predictor can have a standard error of 1, as separated ones do."""
    if problem.structure.regressions or problem.structure.mixtures:
        return False
    for section in problem.sections:
        terms = section.terms
        sizes = np.abs(terms.weight) * section.column_peaks()[terms.column]
        if (sizes * errors[terms.parameter])[terms.variable < 0].sum() >= 1:
            return False
    return True


def diverging_directions(problem: Problem, values: Floats) -> Floats:
    """(parameters, directions): the changes that affect only perfectly predicted responses."""
    structure = problem.structure
    basis = structure.restrictions.basis
    linear = _linear_parameters(structure)
    linear &= Roles(problem).owner < 0
    basis = basis[:, ~basis[~linear].any(0)]
    groups: list[_Bounds] = []
    for section in problem.sections:
        if is_membership(section):
            continue
        bounds = _bounds(section, _mixing(section, structure, values) @ basis)
        if bounds.coordinates.any():
            joined = [one for one in groups if (one.coordinates & bounds.coordinates).any()]
            groups = [one for one in groups if not (one.coordinates & bounds.coordinates).any()]
            groups.append(_join([*joined, bounds]))
    found = [np.zeros((len(basis), 0))]
    found += [basis[:, group.coordinates] @ _unbounded(group.rows) for group in groups]
    return np.hstack(found)


def _mixing(section: Section, structure: Structure, values: Floats) -> Floats:
    """(columns, parameters): what each linear one adds to each column's coefficient."""
    terms = section.terms
    own = (terms.variable < 0) & (terms.parameter >= 0)
    mixing = np.zeros((section.n_columns, len(values)))
    np.add.at(mixing, (terms.column[own], terms.parameter[own]), terms.weight[own])
    loadings = terms.weight * np.append(values, 1)[terms.parameter]
    regressions = arrow_table(structure.regressions)[2]
    for parameter in regressions:
        alone = values.copy()
        alone[regressions] = regressions == parameter
        effects = latent_map(structure, alone).covariates[terms.variable, terms.covariate]
        np.add.at(mixing[:, parameter], terms.column, loadings * effects * (terms.covariate >= 0))
    return mixing


def _bounds(section: Section, mixing: Floats) -> _Bounds:
    coordinates, rows = np.count_nonzero(mixing, axis=0) > 0, []
    effects = [p.design @ mixing[p.columns][:, coordinates] for p in section.predictors]
    for weights, bound in section.family.monotone_contrasts(section.y, section.trials):
        if section.row is not None:
            bound = np.bincount(section.row[bound], minlength=len(effects[0])) > 0
        rows.append(sum(weights[k] * effects[k][bound] for k in np.flatnonzero(weights)))
    return _Bounds(coordinates, np.vstack(rows))


def _join(parts: list[_Bounds]) -> _Bounds:
    coordinates = np.any([part.coordinates for part in parts], axis=0)
    places = np.eye(len(coordinates), dtype=bool)
    rows = [part.rows @ places[part.coordinates][:, coordinates] for part in parts]
    return _Bounds(coordinates, np.vstack(rows))


def _unbounded(rows: Floats) -> Floats:
    """A basis for the changes that affect only the bounds which some change can clear."""
    rows = rows[rows.any(axis=1)]
    whitening = inverse_root(rows.T @ rows)
    rows = unit_rows(rows @ whitening)
    binding = np.ones(len(rows), dtype=bool)
    while binding.any() and (cleared := _cleared(rows[binding])).any():
        binding[binding] = ~cleared
    if binding.all():
        return whitening[:, :0]
    free = null_basis(np.asarray(np.linalg.qr(rows * binding[:, None], mode="r")), _SLACK)
    # What changes no bound at all is not identified, but does not diverge.
    _, sizes, axes = np.linalg.svd(rows[~binding] @ free, full_matrices=False)
    return whitening @ free @ axes[sizes > _CLEARED].T


def _cleared(rows: Floats) -> Bools:
    """The bounds that the most separating change clears. Only those that it broke are imposed."""
    imposed = np.zeros(len(rows), dtype=bool)
    imposed[:: 1 + len(rows) // _ADDED_BOUNDS] = True
    gain = rows.sum(axis=0)
    while True:
        zeros = np.zeros(np.count_nonzero(imposed))
        change = linprog(-gain, -rows[imposed], zeros, bounds=(-1, 1)).x
        if change is None:
            return np.zeros(len(rows), dtype=bool)
        margins = rows @ change
        broken = np.flatnonzero((margins < -_SLACK) & ~imposed)
        if not len(broken):
            return margins > _CLEARED
        imposed[broken[np.argsort(margins[broken])[: _ADDED_BOUNDS + rows.shape[1]]]] = True
