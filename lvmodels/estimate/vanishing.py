"""Shares, such as that of structural zeros, and overdispersion that are estimated as zero.

A share's log-odds then run to minus infinity, in every row or in some. Near there the
log-likelihood is ``limit + A s - B s**2 / 2`` in a factor ``s`` on the odds, which is 1 at the
estimates. The same holds for a factor on alpha, or on 1 / phi.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import null_space
from scipy.special import logit

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.problem import Problem, Section, coefficient_matrices, predictor_slopes
from lvmodels.core.structure import Kind

# Log-odds below the first, even so many SDs up, are small enough for that expansion. Below the
# third a row's share may be on its way to zero, and above minus that to one.
_SMALL, _SDS, _EXTREME = -3.0, 3, -7.0
# The log-odds that are reported for a share of zero, which changes no printed digit.
_NONE = -30.0
# The limit may lie this far below the fit, which is less than a climb can tell.
_NO_LOSS = 1e-5
# Log-odds with a larger standard error may have another maximum, with this part of the zeros.
_DOUBTFUL_ERROR, _NEARLY_ALL = 0.7, 0.95
_DECIMALS = 9  # a smaller part of a direction is rounding


class Share(NamedTuple):
    """The log-odds of one response's share, or of several that constraints tie."""

    basis: Floats  # (parameters, directions): how its coefficients can move on their own
    design: Floats  # (rows, directions)
    centre: Floats  # (rows,)
    spread: Floats  # (rows,): the SD of its latent part
    variables: Ints  # the latent variables in it
    zeros: Bools  # (observations,): the responses that it could account for


def shares(problem: Problem, values: Floats) -> Iterator[Share]:
    sections = [one for one in problem.sections if one.family.optional is not None]
    if not sections:
        return
    structure = problem.structure
    matrices = coefficient_matrices(problem.live(), coefficients_at(problem, values))
    basis = structure.restrictions.basis
    basis = basis[:, ~basis[[not one.predictor for one in structure.parameters]].any(axis=0)]
    groups: list[tuple[Any, list[Any]]] = []  # the directions used, and each section's part
    for section, matrix in zip(problem.sections, matrices, strict=True):
        if (place := section.family.optional) is None:
            continue
        predictor, terms = section.predictors[place], section.terms
        own = (terms.column >= predictor.start) & (terms.column < predictor.columns.stop)
        fixed = own & (terms.variable < 0)
        mixing = np.zeros((section.n_columns, basis.shape[1]))
        np.add.at(mixing, terms.column[fixed], (terms.weight * basis[terms.parameter].T).T[fixed])
        eta, used = predictor_slopes(section, matrix)[place], mixing.any(axis=0)
        design = predictor.design @ mixing[predictor.columns]
        spread = np.linalg.norm(eta[1:], axis=0)
        parts = [(design, eta[0], spread, terms.variable[own & ~fixed], section.y == 0)]
        for other, more in [group for group in groups if (group[0] & used).any()]:
            used, parts = used | other, parts + more
        groups = [group for group in groups if not (group[0] & used).any()] + [(used, parts)]
    for used, parts in groups:
        design, *rest = map(np.concatenate, zip(*parts, strict=True))
        yield Share(basis[:, used], design[:, used], *rest)


def at_limits(
    problem: Problem, values: Floats, jacobian: Floats, score: Floats, information: Floats
) -> tuple[Floats, list[int], float]:
    """The values with each share removed that is best at zero, its parameters, and the gain."""
    structure, gone, gain = problem.structure, np.zeros(len(values), dtype=bool), 0.0
    absent, present = set[int](), set[int]()
    for share in list(shares(problem, values)):
        open_ = ~share.basis[structure.has_prior].any(axis=0)  # a prior keeps the others
        share = share._replace(basis=share.basis[:, open_], design=share.design[:, open_])
        change, further = _to_limit(share, jacobian, score, information)
        (absent if further > -_NO_LOSS else present).update(share.variables.tolist())
        if further > -_NO_LOSS:
            own = np.count_nonzero(share.basis, axis=1) > 0
            values = np.where(own, np.round(values + change, _DECIMALS) + 0.0, values)
            gone, gain = gone | own, gain + further
    held = np.flatnonzero(structure.restrictions.matrix.any(axis=0) | structure.has_prior)
    for sd in (structure.variables[number].sd for number in absent - present):
        if sd >= 0 and sd not in held:
            values[sd], gone[sd] = 0, True
    return values, np.flatnonzero(gone).tolist(), gain


def _to_limit(
    share: Share, jacobian: Floats, score: Floats, information: Floats
) -> tuple[Floats | float, float]:
    """The change of the values that removes a small share, and what that gains."""
    if (share.centre + _SDS * share.spread).max() > _SMALL:
        return 0.0, -np.inf
    wanted = np.column_stack([np.ones(len(share.centre)), _NONE - share.centre])
    rise, change = np.linalg.lstsq(share.design, wanted, rcond=None)[0].T
    if not np.allclose(share.design @ rise, 1):  # it has no constant
        return 0.0, -np.inf
    change += rise * min(_NONE - (share.centre + share.design @ change).max(), 0)
    step = np.linalg.lstsq(np.nan_to_num(jacobian), share.basis @ rise, rcond=None)[0]
    # By log s, the score is A - B and the information 2 B - A.
    return share.basis @ change, float(-1.5 * step @ score - step @ information @ step / 2)


def with_large_shares(
    problem: Problem, values: Floats, jacobian: Floats, information: Floats
) -> Floats | None:
    """A start at which doubtful shares account for nearly all zeros; NaN for what is left open.

    A dispersion or a latent variable can account for zeros too, which makes a maximum for each.
    """
    structure, start = problem.structure, np.full(len(values), np.nan)
    for share in shares(problem, values):
        if not (share.basis.size and share.zeros.any()):
            continue
        average = share.design.mean(axis=0) @ np.linalg.pinv(share.basis) @ np.nan_to_num(jacobian)
        variance = average @ np.linalg.lstsq(information, average, rcond=None)[0]
        if not 0 < variance < _DOUBTFUL_ERROR**2 or share.centre.mean() < _SMALL:
            wanted = logit(_NEARLY_ALL * share.zeros.mean()) - share.centre
            change = share.basis @ np.linalg.lstsq(share.design, wanted, rcond=None)[0]
            start = np.where(share.basis.any(axis=1), values + change, start)
    if np.isnan(start).all():
        return None
    inflated = {k for one in structure.parameters if one.predictor for k in one.responses}
    own = [bool(inflated & {*one.responses}) for one in structure.parameters]
    return np.where(structure.of_kind(Kind.DISPERSION) & own, 1.0, start)


def faded(problem: Problem, values: Floats) -> Bools:
    """The parameters of shares and overdispersions that are all but gone from some rows.

    The likelihood is level there whatever the data, so a climb that starts there stays.
    """
    found = np.zeros(len(values), dtype=bool)
    for share in shares(problem, values):
        found |= share.basis.any(axis=1) & (share.centre.min() < _EXTREME)
    if owners := overdispersion(problem):
        matrices = coefficient_matrices(problem.live(), coefficients_at(problem, values))
        for number, own in owners.items():
            logs = _log_dispersions(problem.sections[number], matrices[number])
            found[own] |= np.abs(logs).max() > -_EXTREME
    return found & np.isnan(problem.structure.restrictions.fixed)


def _log_dispersions(section: Section, matrix: Floats) -> Floats:
    return predictor_slopes(section, matrix)[section.family.dispersion or 0][0]


def overdispersion(problem: Problem) -> dict[int, Ints]:
    """By section whose family can do without its dispersion: the parameters in that predictor."""
    found = {}
    for number, section in enumerate(problem.sections):
        family, terms = section.family, section.terms
        if family.unwrapped.limit and family.dispersion is not None:
            predictor = section.predictors[family.dispersion]
            own = (terms.column >= predictor.start) & (terms.column < predictor.columns.stop)
            found[number] = terms.parameter[own & (terms.parameter >= 0)]
    return found


def with_scales(
    problem: Problem, values: Floats, snapped: Floats, boundary: Sequence[int]
) -> tuple[Floats, list[int]]:
    """The ``snapped`` values and their boundary, where ``scale`` multiplies an overdispersion.

    If that is gone from every row, the coefficients of ``scale`` say nothing and are set to zero.
    If they keep it in some rows, it is at no edge.
    """
    structure, owners = problem.structure, overdispersion(problem) if boundary else {}
    is_scale = structure.of_kind(Kind.SCALE)
    if not any(is_scale[own].any() for own in owners.values()):
        return snapped, list(boundary)
    matrices = coefficient_matrices(problem.live(), coefficients_at(problem, values))
    at_edge = np.isin(np.arange(len(values)), boundary)
    gone, needed = np.zeros_like(at_edge), np.zeros_like(at_edge)
    for number, own in owners.items():
        logs = _log_dispersions(problem.sections[number], matrices[number])
        is_gone = at_edge[own].any() and max(logs.min(), -logs.max()) > -_EXTREME
        (gone if is_gone else needed)[own] = True
    free = np.count_nonzero(structure.restrictions.matrix, axis=0) == 0
    free &= ~structure.has_prior
    idle, lifted = is_scale & free & gone & ~needed, needed & (snapped == 0) & (values != 0)
    values = np.select([idle, lifted], [0.0, values], snapped)
    return values, np.flatnonzero(at_edge & ~lifted | idle).tolist()


def idle_sds(problem: Problem, values: Floats) -> set[int]:
    """The SDs of the latent variables in shares of zero, on which the data say nothing."""
    gone = [share for share in shares(problem, values) if share.centre.max() < _NONE + 1]
    return {problem.structure.variables[k].sd for share in gone for k in set(share.variables)}


def steepening(problem: Problem, values: Floats) -> Iterator[Floats]:
    """For each share that runs from nearly 0 to nearly 1, the change that doubles its log-odds.

    If a few zeros lie beyond every other response, that loses nothing: the share tends to a step.
    """
    for share in shares(problem, values):
        if share.basis.size and share.centre.min() < _EXTREME and share.centre.max() > -_SMALL:
            yield share.basis @ np.linalg.lstsq(share.design, share.centre, rcond=None)[0]


def vanishing(problem: Problem, values: Floats) -> Bools:
    """The coefficients that can lower the share of rows where it is all but zero, and no other.

    A share that is all but one elsewhere is separated instead.
    """
    found = np.zeros(len(values), dtype=bool)
    for share in shares(problem, values):
        if share.basis.size and share.centre.min() < _EXTREME < -share.centre.max():
            others = share.design[share.centre >= _EXTREME]
            found |= np.round(share.basis @ null_space(others.T @ others), _DECIMALS).any(axis=1)
    return found
