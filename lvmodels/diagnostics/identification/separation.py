"""Separation: coefficients that make some responses certain as they grow, at no cost to others.

Each observation bounds the change in its predictors from one side or both. The coefficients
diverge if some change keeps all these bounds and clears one, which linear programming decides from
the data alone, however far the fit has gone.
"""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.optimize import linprog
from scipy.sparse.csgraph import connected_components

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

Sparse: TypeAlias = sparse.csr_array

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
# Among more parameters than the first, those whose standard error moves no predictor by the second
# are left out of the search.
_MANY_PARAMETERS, _PRECISE = 100, 2.0
# A column with under this share of entries other than zero is sparse.
_SPARSE = 0.05


def bounded_parameters(problem: Problem) -> Bools:
    """Those that act on a probability or a rate, and so have less effect the further they go."""
    bounded = np.zeros(len(problem.structure.parameters) + 1, dtype=bool)
    sections = [section for section in problem.sections if _is_separable(section)]
    for section in sections:
        bounded[section.terms.parameter] = True
    return bounded[:-1] | problem.structure.of_kind(Kind.LOCATION) & bool(sections)


def _is_separable(section: Section) -> bool:
    return section.family.has_atoms and not is_membership(section)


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


def diverging_directions(problem: Problem, values: Floats, errors: Floats, held: Bools) -> Floats:
    """(parameters, directions): the changes that affect only perfectly predicted responses.

    ``errors`` are the standard errors at a maximum, or infinite. The ``held`` stay as they are.
    """
    structure, terms = problem.structure, problem.terms
    basis = structure.restrictions.basis
    linear = _linear_parameters(structure)
    linear &= (Roles(problem).owner < 0) & ~held
    if linear.sum() > _MANY_PARAMETERS:
        peaks = np.concatenate([section.column_peaks() for section in problem.sections])
        precise = (terms.variable < 0) & (terms.parameter >= 0)
        precise &= errors[terms.parameter] < _PRECISE / (peaks[terms.column] + 1e-300)
        direct = np.isin(np.arange(len(linear)), terms.parameter[precise])
        linear &= ~direct | np.isin(np.arange(len(linear)), terms.parameter[~precise])
    basis = sparse.csc_array(basis[:, ~basis[~linear].any(0)])
    if not basis.shape[1]:
        return basis.toarray()
    sections = [section for section in problem.sections if not is_membership(section)]
    pairs = [(section, _mixing(section, structure, values) @ basis) for section in sections]
    once = np.zeros(problem.levels[-1].size, dtype=bool)
    if structure.truncated:
        once = np.sum([np.bincount(one.unit, one.y, len(once)) for one in sections], axis=0) == 1
    bounds = [own for pair in pairs for own in _bounds(*pair, once[pair[0].unit])]
    rows = sparse.vstack([*bounds, *_bounds_if_seen_once(pairs, once)], format="csc")
    # Coordinates that share no bound, as those of different items, are searched apart.
    count, group = connected_components(abs(rows).T @ abs(rows), directed=False)
    groups = [np.flatnonzero(group == number) for number in range(count)]
    found = [basis[:, own] @ _unbounded(sparse.csr_array(rows[:, own])) for own in groups]
    return np.hstack([np.zeros((len(values), 0)), *found])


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


def _bounds(section: Section, mixing: Floats, may_fall: Bools) -> Iterator[Sparse]:
    """Rows for which ``rows @ change >= 0``."""
    effects = []
    for predictor in section.predictors:
        own = mixing[predictor.columns]
        used = own.any(axis=1)
        effects.append(sparse.csr_array(predictor.design[:, used]) @ sparse.csr_array(own[used]))
    side = section.family.censoring(section.y, section.given)
    for weights, bound in section.family.monotone_contrasts(section.y, section.trials):
        bound = bound & (weights[0] * side >= 0) & ~(may_fall & (weights[0] > 0))
        if section.row is not None:
            bound = np.bincount(section.row[bound], minlength=effects[0].shape[0]) > 0
        rows = np.flatnonzero(bound)
        yield sum(weights[k] * effects[k][rows] for k in np.flatnonzero(weights))


def _bounds_if_seen_once(pairs: list[tuple[Section, Floats]], once: Bools) -> list[Sparse]:
    """A truncated row's only event may become ever rarer, but not beside its other items'."""
    if not once.any():
        return []
    parts, events = [], Sparse((len(once), pairs[0][1].shape[1]))
    for section, mixing in pairs:
        own, location = np.flatnonzero(once[section.unit]), section.predictors[0]
        design = location.design[own if section.row is None else section.row[own]]
        units, effects = section.unit[own], Sparse(design) @ Sparse(mixing[location.columns])
        by_unit = Sparse((section.y[own], (units, np.arange(len(own)))), (len(once), len(own)))
        events += by_unit @ effects
        parts.append((units, effects))
    return [events[units] - effects for units, effects in parts]


def _unbounded(rows: Sparse) -> Floats:
    """A basis for the changes that affect only the bounds which some change can clear."""
    rows = rows[np.flatnonzero(abs(rows).sum(axis=1))]
    if not rows.shape[0]:
        return np.zeros((rows.shape[1], 0))
    whitening = _whitening(rows)
    rows = rows @ whitening
    lengths = np.sqrt((rows * rows).sum(axis=1))
    rows = sparse.csr_array(rows * (1 / np.where(lengths > 0, lengths, 1))[:, None])
    binding = np.ones(rows.shape[0], dtype=bool)
    while binding.any() and (cleared := _cleared(rows[np.flatnonzero(binding)])).any():
        binding[binding] = ~cleared
    if binding.all():
        return np.zeros((rows.shape[1], 0))
    held = rows[np.flatnonzero(binding)]
    squares, axes = np.linalg.eigh((held.T @ held).toarray())
    free = axes[:, squares <= _NO_MOVEMENT**2 * squares[-1]]
    # What changes no bound at all is not identified, but does not diverge.
    _, sizes, axes = np.linalg.svd(rows[np.flatnonzero(~binding)] @ free, full_matrices=False)
    return whitening @ free @ axes[sizes > _CLEARED].T


def _whitening(rows: Sparse) -> Sparse:
    """Full columns become orthonormal. Those of dummies are only scaled, and so stay sparse."""
    gram = (rows.T @ rows).toarray()
    full = np.flatnonzero((rows != 0).sum(axis=0) > _SPARSE * rows.shape[0])
    whitening = np.diag(np.where(gram.diagonal() > 0, gram.diagonal(), 1) ** -0.5)
    whitening[np.ix_(full, full)] = inverse_root(gram[np.ix_(full, full)])
    return sparse.csr_array(whitening)


def _cleared(rows: Sparse) -> Bools:
    """The bounds that the most separating change clears. Only those that it broke are imposed."""
    count, gain = rows.shape[0], rows.sum(axis=0)
    imposed = np.zeros(count, dtype=bool)
    imposed[:: 1 + count // (_ADDED_BOUNDS + rows.shape[1])] = True
    while True:
        zeros = np.zeros(np.count_nonzero(imposed))
        change = linprog(-gain, -rows[np.flatnonzero(imposed)], zeros, bounds=(-1, 1)).x
        if change is None:
            return np.zeros(count, dtype=bool)
        margins = rows @ change
        broken = np.flatnonzero((margins < -_SLACK) & ~imposed)
        if not len(broken):
            return margins > _CLEARED
        imposed[broken[np.argsort(margins[broken])[: _ADDED_BOUNDS + rows.shape[1]]]] = True
