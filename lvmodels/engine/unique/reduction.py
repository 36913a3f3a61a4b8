"""The integrator for problems in which responses have normal effects of their own.

A unique factor is such an effect already. Where each response has a correlated effect, their
covariance is split into a diagonal part, which becomes one, and the rest. That saves no dimension,
but leaves an integrand so smooth that few nodes serve, however large the variances.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.engine.integrator import Evaluation, Integrator
from lvmodels.engine.parameters.jets import Jet
from lvmodels.engine.problem import Predictor, Problem, Section, coefficient_matrices
from lvmodels.engine.unique.table import Smoothed
from lvmodels.families.base import Family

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
