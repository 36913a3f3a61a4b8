"""Quadrature over the common factors alone, with each response's own effect in its density.

A unique factor is such an effect already. Where each response has a correlated effect, their
covariance is split into a diagonal part, which becomes one, and the rest. That saves no dimension,
but leaves an integrand so smooth that few nodes serve, however large the variances.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, cast

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.differentiation import Jet
from lvmodels.core.problem import (
    Predictor,
    Problem,
    Section,
    coefficient_matrices,
    predictor_slopes,
)
from lvmodels.families import Family, Support
from lvmodels.integrate.integrator import Evaluation, Integrator
from lvmodels.integrate.posterior import (
    Integrand,
    Moments,
    Posterior,
    Target,
    by_target,
    distinct,
    make_integrands,
)
from lvmodels.integrate.quadrature.posterior import (
    QuadraturePosterior,
    integrate_means,
    integrate_moments,
)
from lvmodels.integrate.quadrature.selection import QuadratureRules
from lvmodels.integrate.unique.density import Smoothed

# The table covers this many prior SDs of the common part, and is extrapolated beyond.
_REACH = 7.0
# The share of the most that could be split off; the rest must stay positive definite.
_SPLIT_SHARE = 0.9
# Nothing is split off below this share or SD, where the Cholesky factor's derivatives blow up.
_LEAST_SPLIT = 1e-3
# In `Integrator.work`: a table's cost for each outcome, against typical rules and the overhead of
# one more level in the tree.
_TABLE_WORK, _OWN_POINTS, _COMMON_POINTS, _OVERHEAD_SAVED = 2_000, 5, 7, 30_000
# Predictors that differ by less are the same but for rounding.
_ROUNDING = 1e-9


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
        entries = [1 + effect.dimension for effect in self.effects]
        self._factor = np.array([sources[e.section][e.column, entries] for e in self.effects], int)
        self._in_factor = np.array([self.live[e.section][e.column, entries] for e in self.effects])
        for number, (own, column, dimension) in enumerate(self.effects):
            live = self.live[own] = np.pad(self.live[own], ((0, 1), (0, 0)))
            source = sources[own] = np.pad(sources[own], ((0, 1), (0, 0)))
            live[-1, 0], live[column, 1 + dimension] = True, self.correlated
            source[-1, 0] = self.size + number if self.correlated else source[column, 1 + dimension]
        self._source = np.concatenate(
            [s[m] for s, m in zip(sources, self.live, strict=True)]
        ).astype(int)
        #: Each old coefficient's place among the new. The likelihood does not depend on how much is
        #: split off, so that is held fixed.
        self.kept = np.argsort(self._source)[: self.size]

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
        kept = self.kept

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
        if min(share, sd.min()) < _LEAST_SPLIT:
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


class ReducedQuadrature(Integrator):
    """A rule for a `Reduction`'s problem, serving the original. It is made on first use."""

    def __init__(self, reduction: Reduction, make_rule: Callable[[], Integrator]) -> None:
        self.problem, self.reduction, self._make_rule = reduction.original, reduction, make_rule

    @cached_property
    def rule(self) -> Integrator:
        return self._make_rule()

    def _with(self, rule: Integrator) -> "ReducedQuadrature":
        return ReducedQuadrature(self.reduction, lambda: rule)

    def posterior(self, values: Floats) -> Posterior:
        return ReducedPosterior(self.problem, values, self.reduction)

    def evaluate(self, coefficients: Floats, order: int, by_cluster: bool = False) -> Evaluation:
        new, back = self.reduction.apply(coefficients)
        return back(self.rule.evaluate(new, order, by_cluster))

    def finer(self) -> "ReducedQuadrature | None":
        finer = self.rule.finer()
        return None if finer is None else self._with(finer)

    def suited(self, coefficients: Floats, tolerance: float) -> "ReducedQuadrature":
        new = self.reduction.apply(coefficients)[0]
        return self._with(self.rule.suited(new, tolerance))

    def likely_error(self, changes: Floats) -> float:
        return self.rule.likely_error(changes)

    def reweighted(self, weights: Floats) -> "ReducedQuadrature":
        return self._with(self.rule.reweighted(weights))

    def rough(self) -> "ReducedQuadrature":
        return self._with(self.rule.rough())

    @property
    def description(self) -> str:
        return f"{self.rule.description}; each response's own effect apart"

    @property
    def dimensions(self) -> int:
        return self.rule.dimensions

    @property
    def work(self) -> float:
        return self.rule.work + self.reduction.work


def reduced_quadrature(problem: Problem, remember: bool) -> ReducedQuadrature | None:
    """The first rule for a prepared problem, if it has a reduction."""
    if not (reduced := reduction_of(problem)):
        return None
    rules = QuadratureRules(reduced.problem, remember, reduced.live)
    return ReducedQuadrature(reduced, rules.automatic)


def reduction_of(problem: Problem) -> Reduction | None:
    """None unless one saves work."""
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
    observations = sum(len(problem.sections[effect.section].y) for effect in found)
    saved = observations * _OWN_POINTS * _COMMON_POINTS ** min(common, 3)
    return reduced if reduced.work < saved + _OVERHEAD_SAVED else None


def _own_effect(problem: Problem, number: int, live: Bools) -> _Effect | None:
    """A section's last dimension, if it adds the same effect to its one count in each unit."""
    section = problem.sections[number]
    family = section.family
    if len(section.predictors) > 1 or section.weight is not None or not live[:, 1:].any():
        return None
    dimension = int(np.flatnonzero(live[:, 1:].any(axis=0))[-1])
    columns = np.flatnonzero(live[:, 1 + dimension])
    if (
        family.support in (Support.SUCCESSES, Support.COUNTS)
        and family.log_concave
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


@dataclass(frozen=True, eq=False)
class ReducedPosterior(QuadraturePosterior):
    """Leaves the own effects in the densities, where what is asked for does not need them."""

    reduction: Reduction

    def moments(self, unwanted: Bools | None = None) -> list[Moments]:
        reduced = self.reduction
        if unwanted is None or not all(unwanted[effect.dimension] for effect in reduced.effects):
            return super().moments(unwanted)
        coefficients = reduced.apply(self.coefficients)[0]
        return integrate_moments(reduced.problem, reduced.live, coefficients, self.moment_tolerance)

    def expectations(self, targets: list[Target]) -> list[Floats]:
        reduced, coefficients, common = self.reduction, self.coefficients, None
        if not reduced.correlated and any(target.canonical_mean for target in targets):
            integrands = list(make_integrands(self.problem, self.values, targets))
            common = without_own_effects(reduced, coefficients, integrands)
        if not common:
            return super().expectations(targets)
        coefficients = reduced.apply(coefficients)[0]
        means = integrate_means(
            reduced.problem, reduced.live, coefficients, common, self.expectation_tolerance
        )
        return by_target(targets, means)


def without_own_effects(
    reduced: Reduction, coefficients: Floats, integrands: list[Integrand]
) -> list[Integrand] | None:
    """The integrands on the common factors alone; None unless each is an observed count's mean.

    Under a canonical link the slope of a log-density is ``y - trials * mean``. With the own effect
    integrated out, that slope is its own posterior average. So the mean given the common factors
    and the response can be read off the likelihood's tables.
    """
    original = reduced.original
    matrices = coefficient_matrices(original.live(), coefficients)
    numbers = {1 + effect.dimension: effect.section for effect in reduced.effects}
    found = []
    for integrand in integrands:
        if not numbers.keys() & set(integrand.entries):
            found.append(integrand)
            continue
        number = numbers.get(integrand.entries[-1])
        if number is None or not integrand.target.canonical_mean or len(integrand.entries) < 3:
            return None
        section, tabulated = original.sections[number], reduced.problem.sections[number]
        places = np.full(original.levels[-1].size, -1)
        places[section.unit] = np.arange(len(section.y))
        place = places[integrand.unit]
        if (place < 0).any() or section.family != integrand.target.section.family:
            return None
        kind, example = distinct(place * integrand.slopes.shape[2] + integrand.kind)
        place, slopes = place[example], integrand.slopes[:, :, integrand.kind[example]]
        rows = place if section.row is None else section.row[place]
        observed = predictor_slopes(section, matrices[number][:, integrand.entries], rows)
        no_trials = section.trials is not None and not section.trials[place].all()
        if no_trials or not np.allclose(slopes, observed, rtol=_ROUNDING, atol=_ROUNDING):
            return None
        mean = partial(_mean, cast(Smoothed, tabulated.family))
        found.append(
            replace(
                integrand,
                target=integrand.target._replace(function=mean),
                kind=kind,
                entries=integrand.entries[:-1],
                slopes=slopes[:, :-1],
                y=tabulated.y[place],
                trials=None,
            )
        )
    return found


def _mean(density: Smoothed, eta: Sequence[Floats], codes: Floats, _: Floats | None) -> Floats:
    outcome = codes.astype(np.intp)
    mean = density.y[outcome] - density.derivatives(codes, None, eta, 1, [0]).first[0]
    if density.inner.support is Support.SUCCESSES:
        mean = np.minimum(mean / (1 if density.trials is None else density.trials[outcome]), 1)
    return np.maximum(mean, 0)[None]
