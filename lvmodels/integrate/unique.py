"""Integrating each response's own normal effect inside its density, to save its dimension.

For each outcome, ``log E f(y | eta + sd z)`` is a smooth function of ``eta``. It is integrated on
a coarse grid, interpolated to a fine one, and read off by Taylor's formula from the nearest entry.

A unique factor is such an effect already. Where each response has a correlated effect, their
covariance is split into a diagonal part, which becomes one, and the rest. That saves no dimension,
but leaves an integrand so smooth that few nodes serve, however large the variances.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import ClassVar, NamedTuple, cast

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.differentiation import Jet
from lvmodels.core.problem import Predictor, Problem, Section, coefficient_matrices
from lvmodels.families.base import Density, Derivatives, Family
from lvmodels.integrate.integrator import Evaluation, Integrator
from lvmodels.integrate.quadrature.rules import graded

_COARSE_SPACING = 0.35
_MOST_COARSE = 2_000
_FINE_STEPS = 16
_STENCIL = 8
_INNER_POINTS = (11, 15, 21, 31, 45, 67, 101, 151, 227)
_INNER_TOLERANCE = 2e-6
_SECOND = [2, 4, 5]  # the rows of second derivatives


class Table(NamedTuple):
    """For each outcome, a stretch of ``length`` equally spaced entries."""

    low: Floats  # (outcomes,)
    spacing: Floats  # (outcomes,)
    length: int
    # By dtype, (9, outcomes * length): the log-density, then by eta, eta2, sd, eta sd and sd2, and
    # last the slopes along eta of those three second derivatives.
    entries: dict[np.dtype, Floats]


@dataclass(eq=False)
class Smoothed(Density):
    """Predictors are the location and the effect's SD; ``y`` numbers the outcomes.

    `tabulate` must be called for the coefficients in use before `derivatives`.
    """

    name: ClassVar[str] = "smoothed"
    inner: Density
    y: Floats  # (outcomes,)
    trials: Floats | None
    table: Table | None = None

    def constant(self, y: Floats, trials: Floats | None) -> Floats | float:
        constant = self.inner.constant(self.y, self.trials)
        return np.broadcast_to(constant, self.y.shape)[y.astype(int)]

    def tabulate(self, low: Floats, high: Floats, sd: Floats) -> None:
        """Cover each outcome's range of locations, at its SD."""
        wanted = (high - low) / (_COARSE_SPACING * np.maximum(1, np.abs(sd) / 2))
        steps = int(np.clip(np.ceil(wanted.max()), 1, _MOST_COARSE))
        spacing = np.maximum(high - low, _COARSE_SPACING) / steps
        eta = low[:, None] + spacing[:, None] * (
            np.arange(steps + _STENCIL - 1) + 1 - _STENCIL // 2
        )
        coarse = self._integrate(eta, sd[:, None])
        windows = np.lib.stride_tricks.sliding_window_view(coarse, _STENCIL, axis=-1)
        weights, slopes = _interpolation()
        bends = windows[_SECOND] / spacing[:, None, None]
        fine = np.concatenate(
            [windows.reshape(-1, _STENCIL) @ weights, bends.reshape(-1, _STENCIL) @ slopes]
        ).reshape(len(coarse) + len(_SECOND), -1)
        self.table = Table(low, spacing / _FINE_STEPS, steps * _FINE_STEPS, {fine.dtype: fine})

    def derivatives(
        self,
        y: Floats,
        trials: Floats | None,
        eta: Sequence[Floats],
        order: int,
        wrt: Sequence[int] | None = None,
    ) -> Derivatives:
        assert self.table is not None
        low, spacing, length, entries = self.table
        dtype, outcome = eta[0].dtype, y.astype(np.intp)
        if dtype not in entries:
            entries[dtype] = entries[np.dtype(float)].astype(dtype)
        spacing = spacing.astype(dtype)[outcome]
        offset = eta[0] - low.astype(dtype)[outcome]
        nearest = offset * (1 / spacing)
        np.clip(np.rint(nearest, out=nearest), 0, length - 1, out=nearest)
        index = nearest.astype(np.intp)
        index += outcome * length
        nearest *= spacing
        offset -= nearest

        def read(row: int) -> Floats:
            return _take_in_place_order(entries[dtype][row], index)

        def moved(nearest_entry: Floats, slope_row: int) -> Floats:
            # Without this, the Hessian has an error that hides a ridge under every rule.
            change = read(slope_row)
            change *= offset
            return np.add(nearest_entry, change, out=change)

        value, slope, curvature = read(0), read(1), read(2)
        half_change = np.multiply(curvature, offset, out=nearest)
        half_change *= 0.5
        slope += half_change
        value += slope * offset
        found = Derivatives(value)
        if order:
            slope += half_change
            found.first[0] = slope
            if order > 1:
                found.second[0, 0] = moved(curvature, 6)
            if wrt is None or 1 in wrt:
                mixed = read(4)
                if order > 1:
                    found.second.update({(0, 1): moved(mixed, 7), (1, 1): moved(read(5), 8)})
                offset *= mixed
                found.first[1] = np.add(offset, read(3), out=offset)
        return found

    def _integrate(self, eta: Floats, sd: Floats) -> Floats:
        """(6, outcomes, locations): the table's rows, by adaptive quadrature."""
        y, trials = self.y[:, None], None if self.trials is None else self.trials[:, None]
        mode, scale = _modes(self.inner, y, trials, eta, sd)

        def rows(points: int, some: slice, order: int) -> Floats:
            rule = graded(1, points)
            standard = rule.z[0, :, None, None]
            z = mode[:, some] + scale[:, some] * standard
            found = self.inner.derivatives(y, trials, [eta[:, some] + sd * z], order)
            joint = found.value - 0.5 * (z * z - standard**2) + rule.log_weight[:, None, None]
            peak = joint.max(axis=0)
            weight = np.exp(np.maximum(joint - peak, -300))
            total = weight.sum(axis=0)
            value = np.log(total * scale[:, some]) + peak
            if not order:
                return value
            weight /= total
            first, second = found.first[0], found.second[0, 0] * weight
            scores = np.stack([first, first * z])
            mean = np.einsum("aqce,qce->ace", scores, weight)
            scores -= mean[:, None]
            bend = np.einsum("aqce,bqce->abce", scores * weight, scores)
            bend[0, 0] += second.sum(axis=0)
            for place in (0, 1), (1, 1):
                second *= z
                bend[place] += second.sum(axis=0)
            return np.stack([value, mean[0], bend[0, 0], mean[1], bend[0, 1], bend[1, 1]])

        sample = slice(2, None, 5)
        coarse = rows(_INNER_POINTS[0], sample, 0)
        for points, more in zip(_INNER_POINTS, _INNER_POINTS[1:], strict=False):  # noqa: B007
            coarse, last = rows(more, sample, 0), coarse
            if not (np.abs(coarse - last) > _INNER_TOLERANCE * (1 + np.abs(coarse))).any():
                break
        return rows(points, slice(None), 2)


def _modes(
    density: Density, y: Floats, trials: Floats | None, eta: Floats, sd: Floats
) -> tuple[Floats, Floats]:
    """The effect's posterior mode and scale, by Newton's method within a shrinking bracket."""
    z = np.zeros(eta.shape)
    low, high = np.full(eta.shape, -np.inf), np.full(eta.shape, np.inf)
    for _ in range(200):
        found = density.derivatives(y, trials, [eta + sd * z], 2)
        slope, precision = sd * found.first[0] - z, 1 - sd * sd * found.second[0, 0]
        step = slope / precision
        if not (step * slope > 0.01).any():
            break
        low, high = np.where(slope > 0, z, low), np.where(slope > 0, high, z)
        z = z + np.clip(step, -2 - np.abs(z), 2 + np.abs(z))
        outside = np.isfinite(high - low) & (np.abs(2 * z - low - high) > 0.95 * (high - low))
        z = np.where(outside & (step * slope > 0.01), (low + high) / 2, z)
    return z + step, 1 / np.sqrt(precision)


@cache
def _interpolation() -> tuple[Floats, Floats]:
    """(stencil, fine steps): Lagrange's weights and their slopes, within the middle interval."""
    known = np.arange(_STENCIL) + 1.0 - _STENCIL // 2
    wanted = np.arange(_FINE_STEPS) / _FINE_STEPS
    polynomials, powers = np.linalg.inv(np.vander(known)).T, np.vander(wanted, _STENCIL).T
    return polynomials @ powers, polynomials[:, :-1] * np.arange(_STENCIL - 1, 0, -1) @ powers[1:]


def _take_in_place_order(entries: Floats, index: Ints) -> Floats:
    """``entries[index]``, laid out in memory as ``index`` is."""
    out = np.empty_like(index, dtype=entries.dtype)
    np.take(entries, index.ravel("K"), out=out.ravel("K"), mode="clip")
    return out


# The table covers this many prior SDs of the common part, and is extrapolated beyond.
_REACH = 7.0
# The share of the most that could be split off; the rest must stay positive definite.
_SPLIT_SHARE = 0.9
_TABLE_WORK = 2_000  # for each outcome


class _Effect(NamedTuple):
    section: int
    column: int  # the section's constant column
    dimension: int  # the last that the section uses


@dataclass(eq=False)
class Reduction:
    """A problem rewritten with `Smoothed` densities, and the map to its coefficients."""

    original: Problem
    effects: list[_Effect]
    correlated: bool
    _tabulated: bytes = b""  # the coefficients that the tables are for

    def __post_init__(self) -> None:
        self.live, sections = self.original.live(), list(self.original.sections)
        self.size = sum(map(np.count_nonzero, self.live))
        # Where each new coefficient comes from, among the old ones and then the split-off SDs.
        sources = coefficient_matrices(self.live, np.arange(self.size))
        slots = [1 + effect.dimension for effect in self.effects]
        self._factor = np.array([sources[e.section][e.column, slots] for e in self.effects], int)
        self._in_factor = np.array([self.live[e.section][e.column, slots] for e in self.effects])
        for number, (own, column, dimension) in enumerate(self.effects):
            live = self.live[own] = np.pad(self.live[own], ((0, 1), (0, 0)))
            source = sources[own] = np.pad(sources[own], ((0, 1), (0, 0)))
            live[-1, 0], live[column, 1 + dimension] = True, self.correlated
            source[-1, 0] = self.size + number if self.correlated else source[column, 1 + dimension]
        self._source = np.concatenate(
            [s[m] for s, m in zip(sources, self.live, strict=True)]
        ).astype(int)

        self._densities: list[tuple[Smoothed, Ints]] = []
        for family in dict.fromkeys(sections[effect.section].family for effect in self.effects):
            members = [e.section for e in self.effects if sections[e.section].family == family]
            outcomes, codes = zip(*(_outcomes(sections[number]) for number in members), strict=True)
            y, trials = np.concatenate(outcomes, axis=1)
            density = Smoothed(family, y, None if (trials == 1).all() else trials)
            counts = [own.shape[1] for own in outcomes]
            self._densities.append((density, np.repeat(members, counts)))
            for number, code, first in zip(members, codes, np.cumsum([0, *counts]), strict=False):
                section = sections[number]
                sd = Predictor(section.n_columns, np.ones((len(section.predictors[0].design), 1)))
                # Only quadrature sees this problem, and it asks no more of a family.
                sections[number] = replace(
                    section,
                    family=cast(Family, density),
                    predictors=(*section.predictors, sd),
                    y=code + first,
                    trials=None,
                )
        self.problem = replace(self.original, sections=tuple(sections))

    @cached_property
    def work(self) -> float:
        return _TABLE_WORK * sum(len(density.y) for density, _ in self._densities)

    def apply(self, coefficients: Floats) -> tuple[Floats, Callable[[Evaluation], Evaluation]]:
        """The new coefficients, now tabulated for, and the chain rule back to the old."""
        factor = self._split(coefficients) if self.correlated else None
        extended, places = coefficients, self._factor[self._in_factor]
        if factor:
            extended = np.concatenate([coefficients, factor[1]])
            extended[places] = factor[0].value
        new = extended[self._source]
        if self._tabulated != new.tobytes():
            self._tabulate(new)
            self._tabulated = new.tobytes()
        # The likelihood does not depend on how much is split off, so that is held fixed.
        kept = np.argsort(self._source)[: self.size]

        def back(found: Evaluation) -> Evaluation:
            score = None if found.score is None else found.score[kept]
            hessian = None if found.hessian is None else found.hessian[np.ix_(kept, kept)]
            by_cluster = None if found.cluster_scores is None else found.cluster_scores[:, kept]
            if factor:
                slope = factor[0].slope
                if hessian is not None and score is not None:
                    hessian[places] = slope @ hessian[places]
                    hessian[:, places] = hessian[:, places] @ slope.T
                    hessian[np.ix_(places, places)] += factor[0].curvature(score[places])
                for first in score, by_cluster:
                    if first is not None:
                        first[..., places] = first[..., places] @ slope.T
            return replace(found, score=score, hessian=hessian, cluster_scores=by_cluster)

        return new, back

    def _split(self, coefficients: Floats) -> tuple[Jet, Floats]:
        """The Cholesky entries of the rest of the covariance, and the SDs split off."""
        entries = np.nonzero(self._in_factor)
        slope = np.zeros((len(entries[0]), *self._in_factor.shape))
        slope[np.arange(len(slope)), *entries] = 1
        factor = Jet(coefficients[self._factor] * self._in_factor, slope)
        sd = np.linalg.norm(factor.value, axis=1)
        standard = factor * (1 / np.maximum(sd, 1e-100)[:, None])
        correlations = standard @ standard.transpose()
        share = _SPLIT_SHARE * np.linalg.eigvalsh(correlations.value)[0]
        if share < 1e-3 or sd.min() < 1e-3:
            return factor[entries], 0 * sd
        rest = (correlations + -share * np.eye(len(sd))).cholesky() * sd[:, None]
        return rest[entries], np.sqrt(share) * sd

    def _tabulate(self, coefficients: Floats) -> None:
        matrices = coefficient_matrices(self.live, coefficients)
        ranges = np.zeros((3, len(matrices)))
        for number, _, _ in self.effects:
            location, matrix = self.problem.sections[number].predictors[0], matrices[number]
            slopes = location.design @ matrix[:-1]
            centre = slopes[:, 0] + (0 if location.offset is None else location.offset)
            reach = _REACH * np.linalg.norm(slopes[:, 1:], axis=1)
            ranges[:, number] = (centre - reach).min(), (centre + reach).max(), matrix[-1, 0]
        with np.errstate(all="ignore"):
            for density, sections in self._densities:
                density.tabulate(*ranges[:, sections])


@dataclass(eq=False)
class Reduced(Integrator):
    """A rule for a `Reduction`'s problem, serving the original."""

    reduction: Reduction
    rule: Integrator

    def __post_init__(self) -> None:
        self.problem = self.reduction.original

    def evaluate(self, coefficients: Floats, order: int, by_cluster: bool = False) -> Evaluation:
        new, back = self.reduction.apply(coefficients)
        return back(self.rule.evaluate(new, order, by_cluster))

    def finer(self, clusters: Bools | None = None) -> "Reduced | None":
        finer = self.rule.finer(clusters)
        return None if finer is None else Reduced(self.reduction, finer)

    def suited(self, coefficients: Floats, tolerance: float) -> "Reduced":
        new = self.reduction.apply(coefficients)[0]
        return Reduced(self.reduction, self.rule.suited(new, tolerance))

    def likely_error(self, changes: Floats) -> float:
        return self.rule.likely_error(changes)

    def rough(self) -> "Reduced":
        return Reduced(self.reduction, self.rule.rough())

    @property
    def description(self) -> str:
        return f"{self.rule.description}; each response's own effect apart"

    @property
    def dimensions(self) -> int:
        return self.rule.dimensions

    @property
    def work(self) -> float:
        return self.rule.work + self.reduction.work


def reduction(problem: Problem) -> Reduction | None:
    """The reduction of a prepared problem, if it has one that saves work."""
    live = problem.live()
    uses = np.array([mask[:, 1:].any(axis=0) for mask in live])
    if problem.structure.mixtures or uses.any(axis=0).sum() < 2:
        return None
    effects = [_own_effect(problem, number, mask) for number, mask in enumerate(live)]
    found = sorted((effect for effect in effects if effect), key=lambda effect: effect.dimension)
    correlated = len(found) > 2 and _is_cholesky_factor(found, live)
    if not correlated:
        found = [effect for effect in found if uses[:, effect.dimension].sum() == 1]
    common = uses.any(axis=0).sum() - (0 if correlated else len(found))
    if not found or not common:
        return None
    reduced = Reduction(problem, found, correlated)
    saved = sum(len(problem.sections[e.section].y) for e in found) * 5 * 7 ** min(common, 3)
    return reduced if reduced.work < saved + 30_000 else None


def _own_effect(problem: Problem, number: int, live: Bools) -> _Effect | None:
    """A section's last dimension, if it adds the same effect to its one count in each unit."""
    section = problem.sections[number]
    if len(section.predictors) > 1 or section.weight is not None or not live[:, 1:].any():
        return None
    dimension = int(np.flatnonzero(live[:, 1:].any(axis=0))[-1])
    columns = np.flatnonzero(live[:, 1 + dimension])
    if (
        section.family.name in ("binomial", "poisson")
        and problem.structure.dimension_levels[dimension] == section.level
        and len(columns) == 1
        and (section.predictors[0].design[:, columns[0]] == 1).all()
        and np.bincount(section.unit).max() == 1
    ):
        return _Effect(number, int(columns[0]), dimension)
    return None


def _is_cholesky_factor(effects: list[_Effect], live: list[Bools]) -> bool:
    """Whether these effects alone use their dimensions, in the pattern of correlated blocks."""
    dimensions = np.array([effect.dimension for effect in effects])
    pattern = np.array([live[e.section][e.column, 1 + dimensions] for e in effects])
    entries = sum(np.count_nonzero(mask[:, 1 + dimensions]) for mask in live)
    joined = pattern | pattern.T
    return len(np.unique(dimensions)) == len(effects) < pattern.sum() == entries and np.array_equal(
        joined @ joined, joined
    )


def _outcomes(section: Section) -> tuple[Floats, Ints]:
    """(2, outcomes): the distinct counts and trials; and each observation's number among them."""
    pairs = section.y + 1j * (1 if section.trials is None else section.trials)
    distinct, code = np.unique(pairs, return_inverse=True)
    return np.stack([distinct.real, distinct.imag]), code
