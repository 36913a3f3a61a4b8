"""Covariances of marginal residuals between pairs of observations.

Observations with nearly the same latent design form a *cell*: an item, say, or the early visits
of a random slope. To first order, an observation's score is its information times the latent part
of its predictor, so products of scores within a unit estimate the covariances of those parts.
With scores ``s`` and information ``w``, summed over the pairs that share a unit and lie in two
given cells::

    covariance = sum(s[i] * s[j]) / sum(w[i] * w[j]),    precision = sum(w[i] * w[j])
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.core.problem import Level, Problem
from lvmodels.estimate.starts.marginal import MarginalFit
from lvmodels.families.declarations import Role, Support
from lvmodels.families.links import Logit

# A typical latent variance. A unit's residuals count for less once their own error is below it.
_TYPICAL_VARIANCE = 0.3
# The largest correlation of latent responses that the first-order estimate is trusted to show.
_MOST_CORRELATION = 0.8
# A count's residual is cut off at this many, plus this multiple of its usual size.
_WILD_COUNT, _WILD_RESIDUAL = 3, 20
# Links that bend less than this are straight; the correction for bending would be 0 / 0.
_STRAIGHT = 1e-6
# A difference of sums that is under this share of them is rounding: there are no such pairs.
_ROUNDING = 1e-9
# Stands for zero as a divisor, in cells without information.
_TINY = 1e-300


class LevelPairs(NamedTuple):
    """Pairs that share a unit at this level but at none within it."""

    level: int
    covariance: Floats  # (cells, cells)
    precision: Floats  # of each entry; 0 where there are no pairs


class Pairs(NamedTuple):
    design: Floats  # (cells, all sections' columns), in units of a large change in the predictor
    error_variance: Floats  # (cells,): `Family.attenuation`, in those units
    by_level: list[LevelPairs]


class _Residuals(NamedTuple):
    """For one predictor of a marginal fit, whose parts have equally many cells."""

    cell: Ints  # by observation, as are the next two
    score: Floats
    information: Floats
    design: Floats  # by cell, as are the rest
    bend: Floats  # the inverse link's second derivative over its first
    error_variance: Floats


def residual_pairs(
    problem: Problem, fits: list[MarginalFit], unit_weights: list[Floats], n_columns: int
) -> Pairs | None:
    """None if no section has a latent variable."""
    found: list[tuple[MarginalFit, list[_Residuals]]] = []
    designs, bends, errors, cells = [], [], [], 0
    for fit in fits:
        if fit.latent.any():
            found.append((fit, []))
            auxiliary = fit.family.places(Role.AUXILIARY)
            auxiliary = [
                place for place in auxiliary if fit.latent[fit.active[place].columns].any()
            ]
            for number in [*range(fit.family.n_locations), *auxiliary]:
                part = _residuals(fit, number)
                found[-1][1].append(part._replace(cell=part.cell + cells))
                designs.append(np.zeros((len(part.design), n_columns)))
                columns = np.repeat(fit.columns, len(part.design) // len(fit.columns), axis=0)
                np.put_along_axis(designs[-1], columns, part.design, axis=1)
                bends.append(part.bend)
                errors.append(part.error_variance)
                cells += len(part.design)
    if not found:
        return None
    bend, error = np.concatenate(bends), np.concatenate(errors)
    bending, limit = np.outer(bend, bend), _MOST_CORRELATION * np.sqrt(np.outer(error, error))
    by_level = []
    sum_pairs = _products if problem.nested else _crossed_products
    for level, products, precision in sum_pairs(problem, found, unit_weights, cells):
        linear = np.divide(products, precision, out=np.zeros((cells, cells)), where=precision > 0)
        # Exact for a log link, and right to second order for others.
        curved = np.log1p(np.maximum(bending * linear, -0.7)) / bending
        covariance = np.where(np.abs(bending) > _STRAIGHT, curved, linear).clip(-limit, limit)
        by_level.append(LevelPairs(level, covariance, precision))
    return Pairs(np.concatenate(designs), error, by_level[::-1])


def _residuals(fit: MarginalFit, number: int) -> _Residuals:
    family, own, second = fit.family, fit.active[number], fit.derivatives.second
    ones = np.ones(len(fit.weight))
    score = fit.derivatives.first[number] * ones
    # The observed information grows with the residual.
    if family.multiplicative and family.unwrapped is family:
        second = {(0, 0): -(family.mean(fit.eta) ** 2) / family.variance(fit.eta)}
    auxiliary = family.places(Role.AUXILIARY)
    # Each shows in its own residuals: through the other's, a slight effect would need a vast SD.
    second = {key: second[key] for key in second if number in key and not {*key} & {*auxiliary}}
    if number in auxiliary:
        second = {(number, number): -np.average(score**2, weights=fit.weight) * ones}
    information = -second[number, number] * ones
    latent = own.design[:, :, fit.latent[own.columns]]
    row_cell = np.zeros(latent.shape[:2], dtype=int)
    for part in np.flatnonzero((latent != latent[:, :1]).any((1, 2))):
        row_cell[part] = _cells(latent[part])
    members = row_cell[:, None] == np.arange(row_cell.max() + 1)[:, None]
    row_cell = (row_cell + members.shape[1] * np.arange(len(members))[:, None]).ravel()
    cell = row_cell if fit.row is None else row_cell[fit.row]

    def by_cell(by_observation: Floats) -> Floats:
        return np.bincount(cell, fit.weight * by_observation, members.shape[0] * members.shape[1])

    total = np.maximum(by_cell(information), _TINY)
    design = np.zeros((*members.shape[:2], len(fit.latent)))
    for other, predictor in enumerate(fit.active):
        key = min(number, other), max(number, other)
        if key in second and fit.latent[predictor.columns].any():
            weights = members * fit.by_row(second[key])[:, None]
            design[:, :, predictor.columns] -= weights @ predictor.design
    design = design.reshape(len(total), -1) * fit.latent / total[:, None]

    if number in auxiliary:  # log-odds
        straight = np.zeros(len(total))
        return _Residuals(cell, score, information, design, straight, straight + Logit.attenuation)
    if family.multiplicative and family.dispersion is None:
        # With no dispersion to absorb it, one wild count would rule.
        root = np.sqrt(np.abs(information) + _TINY)
        usual = by_cell(np.abs(score) / root) / np.maximum(by_cell(ones), _TINY)
        score = np.fmin(score, _WILD_COUNT + _WILD_RESIDUAL * usual[cell] * root)
    bend = np.full(len(total), float(family.multiplicative))
    if family.support is Support.SUCCESSES:
        typical = by_cell(information * fit.eta[0]) / total
        eta = [typical + np.array([[-0.1], [0.1]]), *np.zeros((family.n_predictors - 1, 1))]
        low, high = np.log(family.mean_slopes(eta)[0])
        bend = np.nan_to_num((high - low) / 0.2)
    # No latent part varies more than the residuals do, so where they are small they are the unit.
    spread = np.sqrt(by_cell(score**2 / np.maximum(np.abs(information), _TINY)) / total)
    unit = np.where(spread > 0, spread if family.unwrapped.normal else np.minimum(spread, 1), 1)
    return _Residuals(
        cell,
        score * unit[cell],
        information * unit[cell] ** 2,
        design / unit[:, None],
        bend * unit,
        family.attenuation / unit**2,
    )


def _cells(design: Floats) -> Ints:
    """Distinct rows if there are few; else each row's most extreme direction, with its sign."""
    varying = design[:, (design != design[0]).any(0)]
    centred = varying - varying.mean(0)
    centred /= np.sqrt(np.einsum("ij,ij->j", centred, centred))
    count = centred.shape[1]
    keys = centred @ np.sqrt(np.arange(2, count + 2) + np.pi)
    if len(np.unique(keys[:500])) > 2 * count + 4 or len(np.unique(keys)) > 2 * count + 4:
        spectrum, axes = np.linalg.eigh(centred.T @ centred)
        white = centred @ (axes / np.sqrt(np.maximum(spectrum, 1e-12)) @ axes.T)
        keys = np.hstack([white, -white]).argmax(1)
        return (np.cumsum(np.bincount(keys) > 0) - 1)[keys]
    return np.unique(keys, return_inverse=True)[1]


def _products(
    problem: Problem,
    found: list[tuple[MarginalFit, list[_Residuals]]],
    unit_weights: list[Floats],
    cells: int,
) -> list[tuple[int, Floats, Floats]]:
    """From the innermost level out: its pairs' summed products of scores, and of information."""
    by_level = []
    inner = np.zeros((2, cells, 0))
    for depth in reversed(range(len(problem.levels))):
        here = [(fit, parts) for fit, parts in found if fit.section.level == depth]
        sums = np.zeros((2, cells, problem.levels[depth].size))
        for fit, parts in here:
            _add_observations(sums, fit, parts)
        if inner.size:
            below = problem.levels[depth + 1]
            places = (np.arange(cells)[:, None] * sums.shape[2] + below.parent).ravel()
            weighted = inner if below.weight is None else inner * below.weight
            for total, part in zip(sums, weighted, strict=True):
                total += np.bincount(places, part.ravel(), total.size).reshape(total.shape)
        damping = 1 / (1 + _TYPICAL_VARIANCE * sums[1])
        products = _gram(sums, damping, unit_weights[depth])
        rounding = _ROUNDING * products[1]
        if inner.size:
            products -= _gram(inner, damping[:, below.parent], unit_weights[depth + 1])
        for fit, parts in here:
            _remove_own_products(products, fit, parts, damping)
        products[:, products[1] <= rounding] = 0
        for fit, parts in here:
            _add_overdispersion(products, fit, parts[0])
        by_level.append((depth, products[0], products[1]))
        inner = sums
    return by_level


def _crossed_products(
    problem: Problem,
    found: list[tuple[MarginalFit, list[_Residuals]]],
    unit_weights: list[Floats],
    cells: int,
) -> list[tuple[int, Floats, Floats]]:
    """`_products` with each grouping in turn as the only one. Few pairs share another as well."""
    last, by_level = len(problem.levels) - 1, []
    rows = np.arange(problem.levels[last].size)
    for level in reversed(range(last)):
        size, units = problem.levels[level].size, problem.members(rows, level)[0].unit
        chain = [Level(size, {depth - 1: np.arange(size)}) for depth in range(last)]
        alone = replace(problem, levels=(*chain, Level(len(rows), {last - 1: units})))
        weights = [unit_weights[level]] * last + unit_weights[last:]
        innermost, own, *_ = _products(alone, found, weights, cells)
        by_level.append((level, *own[1:]))
    return [innermost, *by_level]


def _add_observations(sums: Floats, fit: MarginalFit, parts: list[_Residuals]) -> None:
    section = fit.section
    for part in parts:
        first, count = part.cell.min(), np.ptp(part.cell) + 1
        places = (part.cell - first) * sums.shape[2] + section.unit
        for total, each in zip(sums, (part.score, part.information), strict=True):
            each = each if section.weight is None else each * section.weight
            by_unit = np.bincount(places, each, count * sums.shape[2])
            total[first : first + count] += by_unit.reshape(count, -1)


def _remove_own_products(
    products: Floats, fit: MarginalFit, parts: list[_Residuals], damping: Floats
) -> None:
    """An observation is no pair with itself."""
    damped = [np.array([p.score, p.information]) * damping[p.cell, fit.section.unit] for p in parts]
    first, stop = parts[0].cell.min(), parts[-1].cell.max() + 1
    count = stop - first
    for one, one_damped in zip(parts, damped, strict=True):
        for other, other_damped in zip(parts, damped, strict=True):
            places = (one.cell - first) * count + (other.cell - first)
            for total, each in zip(products, one_damped * other_damped * fit.weight, strict=True):
                own = np.bincount(places, each, count**2).reshape(count, count)
                total[first:stop, first:stop] -= own


def _add_overdispersion(products: Floats, fit: MarginalFit, part: _Residuals) -> None:
    """Where a cell has no pairs of its own, the spread of its counts shows its latent variance."""
    trials = fit.section.trials
    if fit.family.dispersion is None and (fit.family.multiplicative or trials is not None):
        weight = fit.weight / (1 + _TYPICAL_VARIANCE * part.information) ** 2
        share = 1 if trials is None else 1 - 1 / np.maximum(trials, 1)
        excess = np.bincount(part.cell, weight * (part.score**2 - part.information))
        precision = np.bincount(part.cell, weight * part.information**2 * share)
        alone = np.flatnonzero((precision > 0) & (products[1].diagonal()[: len(excess)] == 0))
        products[:, alone, alone] = excess[alone], precision[alone]


def _gram(sums: Floats, damping: Floats, weights: Floats) -> Floats:
    scale = damping * np.sqrt(weights)
    return np.array([half @ half.T for half in (each * scale for each in sums)])
