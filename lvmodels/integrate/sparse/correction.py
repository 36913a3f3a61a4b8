"""What expectation propagation leaves out, unit by unit.

The likelihood is that of the sites, times the approximation's mean of the product of all the rows'
ratios of density to site (Opper, Paquet and Winther 2013). Propagation takes the ratios to be
independent. Here the predictors of a unit's rows follow a factor model, with a factor for each of
its effects. Given the factors the ratios are independent, and the factors are integrated by
quadrature. With a single grouping that is exact. Pairs of units add a term of the first order.

The loadings come from the predictors' covariance with a sum ``w``. For a grouping that contains
others, ``w`` is the unit's own ``u``. That would miss what rows share through the other groupings,
so elsewhere ``w = u + sum(precision * z * eta)``, whose covariance with a predictor is just ``z``.
The rows' own noise is then taken out of it, as in principal axis factoring.
"""

from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from lvmodels.arrays import Floats, Ints
from lvmodels.integrate.sparse.approximation import Approximation, Sensitivity, Slots
from lvmodels.integrate.sparse.rows import Rows
from lvmodels.integrate.sparse.sites import Ratio, mean_ratio, points_for
from lvmodels.normal_rules import Rule, graded, quasi_random
from lvmodels.parallel import map_blocks

# Nodes times rows in a batch of units.
_ELEMENTS = 48_000
# Fewer points miss the square of the skewness, which is the leading term.
_LEAST_POINTS = 4
# Product rules serve up to this many dimensions, with at most about this many nodes.
_MOST_DIMENSIONS, _MOST_NODES = 3, 1500
# Quasi-random nodes for each point that one dimension would get.
_NODES_PER_POINT = 32
# Added to a unit's slopes, so that an SD of zero still has a direction; and a relative ridge.
_LEAST_SLOPE, _RIDGE = 1e-4, 1e-6
# Each round of factoring leaves at most about half of the error in the loadings. They end when
# the noise changes by less than this share of itself, or less under a finer rule.
_MOST_ROUNDS, _SETTLED = 4, 0.04


class Plan(NamedTuple):
    """How a grouping's units are integrated."""

    rounds: int
    outer: Rule
    inner: int  # points for what the factors leave of a predictor


class _Factoring(NamedTuple):
    """One round's."""

    kept: Floats  # the share of each row's ``z`` that is not its own noise
    whiten: Floats  # (factors, factors, memberships): makes ``w`` standard normal
    loadings: Floats  # (factors, memberships)
    noise: Floats  # the variance that they leave


class Correction(NamedTuple):
    """With its derivatives; those by the rows' variances are not among the slots'."""

    plan: Plan
    by_row: Floats  # each unit's is in one of its rows
    sensitivity: Sensitivity
    by_variance: Floats
    hessian: Floats  # along the changes that were asked for
    #: The corrections' sizes, times the share of the predictors' variance that they treat as noise.
    unexplained: float
    #: For each row, its part of what `between_units` would count within a unit.
    own_variance: Floats


class UnitIntegrals:
    """A grouping's *memberships*, which pair a unit with a row, in the order of the units.

    A *part* of a unit is a row, or a unit of a grouping within this one, which has its own
    correction. The correction of a unit is its integral less those of its parts.
    """

    def __init__(self, slots: Slots, level: int) -> None:
        pattern, problem = slots.pattern, slots.pattern.problem
        levels = pattern.dimension_levels[slots.dimension]
        own = slots.of_level(level)
        member, row = np.nonzero(slots.share[own[0]])
        unit, part = np.array([each.unit for each in pattern.members[level]])[member, row], row
        within = [k for k in pattern.members if k != level and level in problem.containing(k)]
        if within:
            largest_parts = min(within, key=lambda k: problem.levels[k].size)
            part = pattern.members[largest_parts][0].unit[row]
        order = np.lexsort((part, unit))
        self._row = row[order]
        self._own = own[:, member[order]] * pattern.n_rows + self._row  # among (slots, rows)
        new_unit, new_part = (np.diff(key[order], prepend=-1) != 0 for key in (unit, part))
        self._unit, self._part = np.cumsum(new_unit) - 1, np.cumsum(new_unit | new_part) - 1
        self._starts = np.flatnonzero(new_unit)
        self._innermost = not within
        self._numbers = unit[order][self._starts]
        self._n_units = problem.levels[level].size
        self._outer = np.flatnonzero(np.isin(levels, list(problem.containing(level) - {level})))
        self._joined = self._outer if self._innermost else np.append(self._outer, own[:, 0])
        #: Whether any unit has several parts.
        self.matters = bool((new_part & ~new_unit).any())

    def _combination(self, normal: Approximation) -> Floats:
        """(factors, joined slots, memberships): their part in ``w``.

        The effects of the groupings above join a unit's own, as far as they act alike.
        """
        count, size = self._own.shape
        combination = np.zeros((count, len(self._joined), size))
        if not self._innermost:
            combination[:, -count:] = np.eye(count)[:, :, None]
        if len(self._outer):
            own = normal.slopes.take(self._own) + _LEAST_SLOPE
            gram = self._sums(own[:, None] * own).T
            gram += _RIDGE * np.einsum("uaa->u", gram)[:, None, None] * np.eye(count)
            cross = self._sums(normal.slopes[self._outer[:, None], self._row][:, None] * own).T
            alike = np.linalg.solve(gram, cross)
            combination[:, : len(self._outer)] = alike[self._unit].transpose(1, 2, 0)
        return combination

    def _planned(
        self, rows: Rows, factorings: Iterator[_Factoring], fineness: float
    ) -> tuple[Plan, list[_Factoring]]:
        rounds, count = [next(factorings)], len(self._own)
        for last in factorings:
            rounds.append(last)
            change = np.abs(last.noise - rounds[-2].noise).sum()
            if change <= _SETTLED / fineness**2 * np.abs(last.noise).sum():
                break
        last = rounds[-1]
        points = points_for(rows, np.square(last.loadings).sum(axis=0), fineness, self._row)
        points = max(points, round(_LEAST_POINTS * fineness))
        if count > _MOST_DIMENSIONS:
            outer = quasi_random(count, 2 ** int(np.log2(_NODES_PER_POINT * points)))
        else:
            outer = graded(count, min(points, round((fineness * _MOST_NODES) ** (1 / count))))
        return Plan(len(rounds), outer, points_for(rows, last.noise, fineness, self._row)), rounds

    def _sums(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self._starts, axis=-1)

    def _own_slopes(self, normal: Approximation) -> Floats:
        return normal.slopes.take(self._own) * self._innermost

    def _factorings(self, normal: Approximation, combination: Floats) -> Iterator[_Factoring]:
        row, joined, first = self._row, self._joined, combination[:, :, self._starts]
        covariance = normal.covariance[np.ix_(joined, joined, row[self._starts])]
        spread = np.einsum("aju,jku,bku->abu", first, covariance, first)
        spread += np.eye(len(spread))[:, :, None] * self._innermost
        shared = np.einsum("akn,kn->an", combination, normal.with_predictor[np.ix_(joined, row)])
        z, precision = self._own_slopes(normal), normal.sites.precision[row]
        variance, noise = normal.variance[row], np.zeros(len(row))
        for _ in range(_MOST_ROUNDS if self._innermost else 1):
            kept = 1 - precision * noise
            whiten = _inverse_root(spread + self._sums(z[:, None] * (z * (precision * kept))))
            whiten = whiten.take(self._unit, axis=2)
            loadings = np.einsum("abn,bn->an", whiten, shared + z * kept)
            noise = variance - np.square(loadings).sum(axis=0)
            yield _Factoring(kept, whiten, loadings, noise)

    def _batches(self, plan: Plan) -> list[slice]:
        new_batch = np.diff(self._starts * len(plan.outer.log_weight) // _ELEMENTS, prepend=-1) > 0
        return [slice(*ends) for ends in pairwise([*self._starts[new_batch], len(self._row)])]

    def _ratio(
        self, rows: Rows, normal: Approximation, plan: Plan, last: _Factoring, own: slice
    ) -> Ratio:
        centres = plan.outer.z.T @ last.loadings[:, own]
        return mean_ratio(rows, normal, self._row[own], centres, last.noise[own], plan.inner)

    def correction(
        self, rows: Rows, normal: Approximation, plan: Plan | float, changes: Floats
    ) -> Correction:
        """By a plan, or one of this fineness. ``changes`` of the means are (changes, rows)."""
        combination = self._combination(normal)
        factorings = self._factorings(normal, combination)
        if isinstance(plan, Plan):
            rounds = list(islice(factorings, plan.rounds))
        else:
            plan, rounds = self._planned(rows, factorings, plan)
        last, (z, log_weight) = rounds[-1], plan.outer
        gain, by_noise = np.zeros((2, len(self._row)))
        by_fixed = np.empty((rows.n_predictors + (rows.n_predictors > 1), len(gain)))
        by_loading = np.empty_like(last.loadings)

        def integrate(own: slice) -> Floats:
            ratio = self._ratio(rows, normal, plan, last, own)
            whole, weights = _integrals(ratio.log, log_weight, self._unit[own])
            parts, part_weights = _integrals(ratio.log, log_weight, self._part[own])
            along, hessian = changes[:, self._row[own]], np.zeros((len(changes),) * 2)
            if len(changes):
                hessian += _curvature(ratio, weights, self._unit[own], along)
                hessian -= _curvature(ratio, part_weights, self._part[own], along)
            gain[own] = whole - parts
            weights -= part_weights
            by_fixed[:, own] = np.einsum("pqn,qn->pn", ratio.by_fixed, weights)
            by_loading[:, own] = z @ (ratio.by_fixed[0] * weights)
            by_noise[own] = np.einsum("qn,qn->n", ratio.by_variance, weights)
            return hessian

        hessian = np.sum(list(map_blocks(integrate, self._batches(plan))), axis=0)
        by_variance, by_slope, by_covariance = self._through_rounds(
            normal, combination, rounds, by_loading, by_noise
        )
        shared = np.square(self._sums(by_fixed[0] * last.loadings)).sum(axis=0)
        shared += self._sums(np.square(by_fixed[0]) * last.noise)
        by_fixed = np.array([np.bincount(self._row, own, rows.size) for own in by_fixed])
        gains, left, total = map(self._sums, (gain, last.noise, normal.variance[self._row]))
        unexplained = np.abs(gains) @ np.abs(left / np.maximum(total, np.finfo(float).tiny))
        by_row, own_variance = (
            np.bincount(self._row[self._starts], own, rows.size) for own in (gains, shared)
        )
        sensitivity = Sensitivity(by_fixed, by_slope, by_covariance)
        return Correction(
            plan, by_row, sensitivity, by_variance, hessian, float(unexplained), own_variance
        )

    def third_moments(self, rows: Rows, normal: Approximation, fineness: float) -> Floats:
        """(dimensions, the same, the same, units): the central ones of each unit's effects.

        A unit that holds others is taken to have none.
        """
        found = np.zeros((*(len(self._own),) * 3, self._n_units))
        if not self._innermost:
            return found
        factorings = self._factorings(normal, self._combination(normal))
        plan, (*_, last) = self._planned(rows, factorings, fineness)
        for own in self._batches(plan):
            log, unit = self._ratio(rows, normal, plan, last, own).log, self._unit[own]
            first = np.flatnonzero(np.diff(unit, prepend=-1))
            weights = _integrals(log, plan.outer.log_weight, unit)[1][:, first]
            u = np.einsum("abn,aq->bqn", last.whiten[:, :, own.start + first], plan.outer.z)
            u -= (u * weights).sum(axis=1, keepdims=True)
            third = np.einsum("aqn,bqn,cqn->abcn", u * weights, u, u)
            found[..., self._numbers[unit[first]]] = third
        return found

    def _through_rounds(
        self,
        normal: Approximation,
        combination: Floats,
        rounds: list[_Factoring],
        by_loading: Floats,
        by_noise: Floats,
    ) -> tuple[Floats, Floats, Floats | None]:
        """From derivatives by the last round, those by the variances, slopes and covariances."""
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

        by_row: Floats = np.bincount(row, by_variance, size)
        by_slope = np.zeros_like(normal.slopes)
        by_slope.put(self._own, by_z * self._innermost)
        if not len(joined):
            return by_row, by_slope, None
        # Only a grouping without multiple membership joins others, so that no row is repeated.
        pull, first = np.zeros_like(by_slope), combination[:, :, self._starts]
        pull[np.ix_(joined, row)] = np.einsum("akn,an->kn", combination, by_shared)
        half = pull[:, None] * normal.slopes
        half[np.ix_(joined, joined, row[self._starts])] += np.einsum(
            "aju,abu,bku->jku", first, by_spread, first
        )
        by_slope += np.einsum("jkn,kn->jn", normal.covariance, pull)
        return by_row, by_slope, (half + half.swapaxes(0, 1)) / 2


def between_units(normal: Approximation, corrections: list[Correction]) -> Floats:
    """What pairs of units add, as their corrections pull on the same effects: a part for each row.

    Where responses are rare they all pull one way, and this grows with the rows.
    """
    pull = sum((own.sensitivity.fixed[0] for own in corrections), np.zeros_like(normal.mean))
    both = pull * (normal.system.matrix @ normal.system.effects(pull))
    return (both - sum(own.own_variance for own in corrections)) / 2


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


def _curvature(ratio: Ratio, weights: Floats, group: Ints, along: Floats) -> Floats:
    """The Hessian of `_integrals` along (changes, columns) of the means, by Louis' formula."""
    slope = ratio.by_fixed[0]
    bend = np.einsum("qn,qn->n", weights, 2 * ratio.by_variance - slope**2)
    spread = (slope - np.einsum("qn,qn->n", weights, slope)) * np.sqrt(weights)
    group, (nodes, columns) = group - group[0], slope.shape
    if group[-1] + 1 == columns:
        return (along * (bend + np.square(spread).sum(axis=0))) @ along.T
    places, edges = group[:, None] * nodes + np.arange(nodes), nodes * np.arange(columns + 1)
    sums = sparse.csc_array((spread.T.ravel(), places.ravel(), edges)) @ along.T
    return (along * bend) @ along.T + sums.T @ sums
