"""What expectation propagation leaves out, unit by unit.

The likelihood is that of the sites, times the approximation's mean of the product of all the rows'
ratios of density to site (Opper, Paquet and Winther 2013). Propagation takes the ratios to be
independent. Here the predictors of a unit's rows follow a factor model, with a factor for each of
its effects. Given the factors the ratios are independent, and the factors are integrated by
quadrature. With a single grouping that is exact.

The loadings come from the predictors' covariance with a sum ``w``. For a grouping that contains
others, ``w`` is the unit's own ``u``. That would miss what rows share through the other groupings,
so elsewhere ``w = u + sum(precision * z * eta)``, whose covariance with a predictor is just ``z``.
The rows' own noise is then taken out of it, as in principal axis factoring.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.integrate.sparse.approximation import Approximation, Sensitivity, Slots
from lvmodels.integrate.sparse.rows import Rows
from lvmodels.integrate.sparse.sites import mean_ratio, points_for
from lvmodels.normal_rules import Rule, graded, quasi_random

# Nodes times rows in a batch of units.
_ELEMENTS = 100_000
# Fewer points miss the square of the skewness, which is the leading term.
_LEAST_POINTS = 4
# Product rules serve up to this many dimensions, with at most about this many nodes.
_MOST_DIMENSIONS, _MOST_NODES = 3, 1500
# Quasi-random nodes for each point that one dimension would get.
_NODES_PER_POINT = 32
# Added to a unit's slopes, so that an SD of zero still has a direction; and a relative ridge.
_LEAST_SLOPE, _RIDGE = 1e-4, 1e-6
# Each round of factoring leaves at most about half of the error in the loadings.
_ROUNDS = 4


class Plan(NamedTuple):
    """How a grouping's units are integrated."""

    combination: Floats  # (factors, joined slots, memberships): their part in ``w``
    outer: Rule
    inner: int  # points for what the factors leave of a predictor


class _Factoring(NamedTuple):
    """One round's."""

    kept: Floats  # the share of each row's ``z`` that is not its own noise
    whiten: Floats  # (factors, factors, memberships): makes ``w`` standard normal
    loadings: Floats  # (factors, memberships)
    noise: Floats  # the variance that they leave


class Correction(NamedTuple):
    by_row: Floats  # each unit's is in one of its rows
    sensitivity: Sensitivity
    #: The corrections' sizes, times the share of the predictors' variance that they treat as noise.
    unexplained: float


class UnitIntegrals:
    """A grouping's *memberships*, which pair a unit with a row, in the order of the units.

    A *part* of a unit is a row, or a unit of a grouping within this one, which has its own
    correction. The correction of a unit is its integral less those of its parts.
    """

    def __init__(self, slots: Slots, level: int) -> None:
        pattern, problem = slots.pattern, slots.pattern.problem
        levels = pattern.dimension_levels[slots.dimension]
        # (dimensions, members): a dimension's slots lie side by side
        own = np.flatnonzero(levels == level).reshape(-1, len(pattern.members[level]))
        member, row = np.nonzero(slots.share[own[0]])
        unit, part = slots.effect[own[0, member], row], row
        within = [k for k in pattern.members if k != level and level in problem.containing(k)]
        if within:
            largest_parts = min(within, key=lambda k: problem.levels[k].size)
            part = pattern.members[largest_parts][0].unit[row]
        order = np.lexsort((part, unit))
        self._row, self._own = row[order], own[:, member[order]]
        new_unit, new_part = (np.diff(key[order], prepend=-1) != 0 for key in (unit, part))
        self._unit, self._part = np.cumsum(new_unit) - 1, np.cumsum(new_unit | new_part) - 1
        self._starts = np.flatnonzero(new_unit)
        self._innermost = not within
        self._outer = np.flatnonzero(np.isin(levels, list(problem.containing(level) - {level})))
        self._joined = self._outer if self._innermost else np.append(self._outer, own[:, 0])
        #: Whether any unit has several parts.
        self.matters = bool((new_part & ~new_unit).any())

    def plan(self, rows: Rows, normal: Approximation, fineness: float) -> Plan:
        """The effects of the groupings above join a unit's own, as far as they act alike."""
        count, size = self._own.shape
        combination = np.zeros((count, len(self._joined), size))
        if not self._innermost:
            combination[:, -count:] = np.eye(count)[:, :, None]
        if len(self._outer):
            own = normal.slopes[self._own, self._row] + _LEAST_SLOPE
            gram = self._sums(own[:, None] * own).T
            gram += _RIDGE * np.einsum("uaa->u", gram)[:, None, None] * np.eye(count)
            cross = self._sums(normal.slopes[self._outer[:, None], self._row][:, None] * own).T
            alike = np.linalg.solve(gram, cross)
            combination[:, : len(self._outer)] = alike[self._unit].transpose(1, 2, 0)
        last = next(self._factorings(normal, combination))
        points = points_for(rows, np.square(last.loadings).sum(axis=0), fineness, self._row)
        points = max(points, round(_LEAST_POINTS * fineness))
        if count > _MOST_DIMENSIONS:
            outer = quasi_random(count, 2 ** int(np.log2(_NODES_PER_POINT * points)))
        else:
            outer = graded(count, min(points, round((fineness * _MOST_NODES) ** (1 / count))))
        return Plan(combination, outer, points_for(rows, last.noise, fineness, self._row))

    def _sums(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self._starts, axis=-1)

    def _own_slopes(self, normal: Approximation) -> Floats:
        return normal.slopes[self._own, self._row] * self._innermost

    def _factorings(self, normal: Approximation, combination: Floats) -> Iterator[_Factoring]:
        row, joined, first = self._row, self._joined, combination[:, :, self._starts]
        covariance = normal.covariance[np.ix_(joined, joined, row[self._starts])]
        spread = np.einsum("aju,jku,bku->abu", first, covariance, first)
        spread += np.eye(len(spread))[:, :, None] * self._innermost
        shared = np.einsum("akn,kn->an", combination, normal.with_predictor[np.ix_(joined, row)])
        z, precision = self._own_slopes(normal), normal.sites.precision[row]
        variance, noise = normal.variance[row], np.zeros(len(row))
        for _ in range(_ROUNDS if self._innermost else 1):
            kept = 1 - precision * noise
            whiten = _inverse_root(spread + self._sums(z[:, None] * (z * (precision * kept))))
            whiten = whiten.take(self._unit, axis=2)
            loadings = np.einsum("abn,bn->an", whiten, shared + z * kept)
            noise = variance - np.square(loadings).sum(axis=0)
            yield _Factoring(kept, whiten, loadings, noise)

    def correction(self, rows: Rows, normal: Approximation, plan: Plan) -> Correction:
        rounds = list(self._factorings(normal, plan.combination))
        _, _, loadings, rest = rounds[-1]
        z, log_weight = plan.outer
        gain, by_rest = np.zeros((2, len(rest)))
        by_fixed = np.empty((rows.n_predictors + (rows.n_predictors > 1), len(rest)))
        by_loading = np.empty_like(loadings)
        new_batch = np.diff(self._starts * len(log_weight) // _ELEMENTS, prepend=-1) > 0
        for start, stop in pairwise([*self._starts[new_batch], len(rest)]):
            own = slice(start, stop)
            centres = z.T @ loadings[:, own]
            ratio = mean_ratio(rows, normal, self._row[own], centres, rest[own], plan.inner)
            whole, weights = _integrals(ratio.log, log_weight, self._unit[own])
            parts, part_weights = _integrals(ratio.log, log_weight, self._part[own])
            gain[own] = whole - parts
            weights -= part_weights
            by_fixed[:, own] = np.einsum("pqn,qn->pn", ratio.by_fixed, weights)
            by_loading[:, own] = z @ (ratio.by_fixed[0] * weights)
            by_rest[own] = np.einsum("qn,qn->n", ratio.by_variance, weights)

        by_slope, by_covariance = self._through_rounds(normal, plan, rounds, by_loading, by_rest)
        by_fixed = np.array([np.bincount(self._row, own, rows.size) for own in by_fixed])
        gains, left, total = self._sums(np.array([gain, rest, normal.variance[self._row]]))
        unexplained = np.abs(gains) @ np.abs(left / np.maximum(total, np.finfo(float).tiny))
        by_row = np.bincount(self._row[self._starts], gains, rows.size)
        return Correction(
            by_row, Sensitivity(by_fixed, by_slope, by_covariance), float(unexplained)
        )

    def _through_rounds(
        self,
        normal: Approximation,
        plan: Plan,
        rounds: list[_Factoring],
        by_loading: Floats,
        by_noise: Floats,
    ) -> tuple[Floats, Floats]:
        """From derivatives by the last round, those by the slots' slopes and covariances."""
        row, joined, size = self._row, self._joined, len(normal.mean)
        z, precision = self._own_slopes(normal), normal.sites.precision[row]
        by_variance, by_z, by_shared = np.zeros(len(row)), np.zeros_like(z), np.zeros_like(z)
        by_spread = np.zeros((len(z), len(z), len(self._starts)))
        for kept, whiten, loadings, _ in reversed(rounds):
            by_variance += by_noise
            by_sum = np.einsum("abn,an->bn", whiten, by_loading - 2 * loadings * by_noise)
            half = self._sums(by_sum[:, None] * np.einsum("abn,an->bn", whiten, loadings))
            by_total = (half + half.swapaxes(0, 1)) / -4
            through = precision * np.einsum("abn,bn->an", by_total.take(self._unit, axis=2), z)
            by_shared, by_spread = by_shared + by_sum, by_spread + by_total
            by_z += kept * (by_sum + 2 * through)
            by_loading, by_noise = 0 * z, -precision * (z * (by_sum + through)).sum(axis=0)

        # Only a grouping without multiple membership joins others, so that no row is repeated.
        by_row, pull = np.bincount(row, by_variance, size), np.zeros_like(normal.slopes)
        pull[np.ix_(joined, row)] = np.einsum("akn,an->kn", plan.combination, by_shared)
        half = (pull + by_row * normal.slopes)[:, None] * normal.slopes
        first = plan.combination[:, :, self._starts]
        half[np.ix_(joined, joined, row[self._starts])] += np.einsum(
            "aju,abu,bku->jku", first, by_spread, first
        )
        by_slope = np.einsum("jkn,kn->jn", normal.covariance, pull + 2 * by_row * normal.slopes)
        by_slope[self._own, row] += by_z * self._innermost
        return by_slope, (half + half.swapaxes(0, 1)) / 2


def _inverse_root(matrices: Floats) -> Floats:
    """The inverse of the Cholesky factor of each of (size, size, units) matrices."""
    if len(matrices) == 1:
        return 1 / np.sqrt(matrices)
    return np.linalg.inv(np.linalg.cholesky(matrices.T)).transpose(1, 2, 0)


def _integrals(log: Floats, log_weight: Floats, group: Ints) -> tuple[Floats, Floats]:
    """Each group's log integral, in its first column, and its (nodes, columns) posterior."""
    starts = np.flatnonzero(np.diff(group, prepend=-1))
    several = len(starts) < len(group)
    joint = (np.add.reduceat(log, starts, axis=1) if several else log) + log_weight[:, None]
    peak = joint.max(axis=0)
    mass = np.exp(joint - peak)
    total = mass.sum(axis=0)
    mass /= total
    found = np.zeros(len(group))
    found[starts] = peak + np.log(total)
    return found, mass.take(group - group[0], axis=1) if several else mass
