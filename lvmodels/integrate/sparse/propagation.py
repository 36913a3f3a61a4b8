"""The integrators of crossed groups whose responses are not all normal."""

from abc import abstractmethod
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.problem import Problem
from lvmodels.integrate.integrator import MODEST_WORK, Evaluation, Integrator
from lvmodels.integrate.posterior import Moments, Posterior
from lvmodels.integrate.sparse.approximation import (
    Approximation,
    Gradient,
    Sensitivity,
    Sites,
    Slots,
)
from lvmodels.integrate.sparse.correction import Correction, Plan, UnitIntegrals, between_units
from lvmodels.integrate.sparse.pattern import Pattern
from lvmodels.integrate.sparse.posterior import Shape, SitePosterior
from lvmodels.integrate.sparse.rows import RowPredictors, Rows
from lvmodels.integrate.sparse.sites import Update, at_mode, drift_of, propagate, sweep
from lvmodels.integrate.sparse.system import System

# A last change in the predictors that leaves the score smooth enough to difference.
_AT_MODE = 1e-9
# The sites' mean mismatch: for first steps, for a large log-concave fit and for others, and where
# nothing may depend on the start. The corrections take up most of it.
_ROUGH_MISMATCH, _DEAR_MISMATCH, _FIT_MISMATCH, _NO_MISMATCH = 1e-4, 3e-6, 1e-7, 1e-13
# Sites follow a small change of the coefficients to about 90% in these damped sweeps.
_FOLLOWING = (0.6, 1.0, 0.6, 1.0)
# In a large fit, a grouping whose corrections' sizes come to less than this for each row is a rule
# behind, and so left out of the first. That is a third of the error allowed for a binary response.
_MINOR = 2e-6
# Each rule has this many times the points of the one before along each axis, up to the next.
_FINER, _FINEST = 1.5, 3.5
# What the corrections leave out, as a share of `Correction.unexplained`.
_LEFT_OUT = 0.25
# And as a share of `between_units`, which takes the curvature to be the sites'.
_LEFT_BETWEEN = 0.5
# Densities for each row: in a sweep over the sites, and in a grouping's first correction.
_SWEEP_WORK, _CORRECTION_WORK = 30, 50


class _Terms(NamedTuple):
    """What a rule adds to the approximation's log prior and log-determinant."""

    normal: Approximation
    by_row: Floats
    sensitivity: Sensitivity
    remainder: float = 0.0
    drift: Floats | float = 0.0
    hessian: Floats | None = None  # its own part, among the coefficients that are `Rows.linear`


class _Anchor(NamedTuple):
    """Sites, with the predictors at which they were found."""

    sites: Sites
    predictors: RowPredictors
    drift: Floats

    def sites_at(self, predictors: RowPredictors) -> Sites:
        moved = (self.drift * (predictors.fixed - self.predictors.fixed)[1:]).sum(axis=0)
        return self.sites._replace(natural=self.sites.natural - self.sites.precision * moved)


class _Held(NamedTuple):
    anchor: _Anchor
    found: Update
    plans: dict[int, Plan]  # by level
    following: bool


@dataclass
class _Memory:
    """What the last evaluation found, for the next to start from."""

    effects: Floats | None = None
    anchor: _Anchor | None = None
    found: Update | None = None
    plans: dict[float, dict[int, Plan]] = field(default_factory=dict)  # for it, by fineness
    minor: set[int] = field(default_factory=set)  # levels


class SiteIntegrator(Integrator):
    """A rule that puts a Gaussian site in the place of each row's density."""

    approximate_hessian = True

    def __init__(self, problem: Problem, remember: bool) -> None:
        self.problem, self._remember, self._memory = problem, remember, _Memory()
        self._rows = Rows(problem)
        self._slots = Slots(Pattern(problem, self._rows.units))

    @abstractmethod
    def _terms(self, coefficients: Floats, order: int) -> _Terms: ...

    def _gradient(self, terms: _Terms) -> Gradient:
        gradient = terms.normal.gradient(terms.sensitivity)
        gradient.fixed[1:] += terms.drift * gradient.fixed[0]
        return gradient

    @np.errstate(all="ignore")
    def evaluate(self, coefficients: Floats, order: int, by_cluster: bool = False) -> Evaluation:
        problem, rows, size = self.problem, self._rows, len(coefficients)
        count = problem.clusters.size if problem.has_clusters else 1
        kept = slice(count if problem.has_clusters else 0)
        try:
            terms = self._terms(coefficients, order or by_cluster)
            gradient = self._gradient(terms) if order or by_cluster else None
        except np.linalg.LinAlgError:
            return Evaluation(-np.inf, np.full(count, -np.inf)[kept])
        normal, cluster, weight = terms.normal, np.zeros(rows.size, dtype=int), np.ones(count)
        if problem.has_clusters:
            cluster = problem.ancestors(rows.units, len(problem.levels) - 1, 0)
            weight = weight if problem.clusters.weight is None else problem.clusters.weight
        owner = np.zeros(len(normal.effects), dtype=int)
        owner[self._slots.effect] = cluster
        logdet = np.bincount(owner, normal.system.log_pivots, count)
        by_row = rows.constant + normal.log_prior + terms.by_row
        each: Floats = np.bincount(cluster, by_row, count) - logdet / 2
        scores = np.zeros((count, size))
        if gradient is not None:
            by_slope = self._slots.by_dimension(gradient.slopes)
            for number, place, entry, span, design in rows.columns():
                slope = by_slope[entry - 1] if entry else gradient.fixed[place]
                scores[:, number] += np.bincount(cluster[span], design * slope[span], count)
        score, hessian, analytic = weight @ scores, None, None
        if order > 1:
            hessian = np.diag(self._bending(coefficients, score))
            hessian -= self._average_information(normal, size) * weight.mean()
            if terms.hessian is not None and np.ptp(weight) == 0:
                analytic = rows.linear
                hessian[np.ix_(analytic, analytic)] += terms.hessian * weight.mean()
        return Evaluation(
            float(weight @ each),
            each[kept],
            score if order else None,
            hessian,
            scores if by_cluster and problem.has_clusters else None,
            terms.remainder * weight.mean(),
            analytic,
        )

    def _bending(self, coefficients: Floats, score: Floats) -> Floats:
        """What the average information misses as an SD goes to zero: its score over the SD."""
        entries, squares = np.zeros(len(score), dtype=int), np.zeros(len(score))
        for number, _, entry, _, design in self._rows.columns():
            entries[number], squares[number] = entry, design @ design if entry else 0
        outward = np.bincount(entries, score * coefficients)
        scale = np.bincount(entries, squares * coefficients**2)
        return squares * np.where(scale > 0, np.minimum(outward, 0) / scale, 0)[entries]

    def _average_information(self, normal: Approximation, size: int) -> Floats:
        """That of the linear model which the sites make (Gilmour, Thompson and Cullis 1995)."""
        rows, system, selectors = self._rows, normal.system, self._slots.pattern.selectors
        changes = np.zeros((rows.n_predictors, size, rows.size))
        own_effects = self._slots.pattern.by_row(normal.effects)
        for number, place, entry, span, design in rows.columns():
            change = np.zeros(rows.size)
            change[span] = design
            if entry:
                back = system.matrix @ (selectors[entry - 1].T @ (change * normal.residual))
                change = (change * own_effects[entry - 1] + back) / np.sqrt(2)
            changes[place, number] += change
        # Cuts and dispersions act partly as the first predictor does, and partly alone.
        information, along = np.zeros((size, size)), changes[0]
        table = (
            rows.derivatives(normal.mean, normal.predictors.fixed, 2) if len(changes) > 1 else {}
        )
        # Their shares of it have no bound where its curvature changes sign.
        others, alike = range(1, len(changes)), np.zeros((len(changes), rows.size))
        for place in others if rows.log_concave else ():
            alike[place] = np.where(table[0, 0] < 0, table.get((0, place), 0) / table[0, 0], 0)
        across = np.zeros_like(along)
        for one in others:
            along += alike[one] * changes[one]
            if not rows.log_concave:
                across -= table.get((0, one), 0) * changes[one]
            for other in others:
                alone = alike[one] * table.get((0, other), 0)
                alone -= table.get((*sorted([one, other]),), 0)
                information += (changes[one] * alone) @ changes[other].T
        information += along @ across.T
        weighted = along * normal.sites.precision + across
        taken_up = system.matrix.T @ weighted.T
        return information + weighted @ along.T - taken_up.T @ system.solve(taken_up)

    def posterior(self, values: Floats) -> Posterior:
        return PropagatedPosterior(self.problem, values)

    @property
    def dimensions(self) -> int:
        return self._slots.pattern.size

    @property
    def work(self) -> float:
        return _SWEEP_WORK * self._rows.size + self._slots.pattern.n_rest**3 / 300


class CrossedLaplace(SiteIntegrator):
    """Laplace's approximation at the joint mode, with the observed curvature."""

    description = "Laplace approximation"

    def _terms(self, coefficients: Floats, order: int) -> _Terms:
        rows, predictors, start = self._rows, self._rows.at(coefficients), self._memory.effects
        start = np.zeros(self.dimensions) if start is None else start
        normal = at_mode(rows, self._slots, predictors, start, _AT_MODE)
        self._memory.effects = normal.effects if self._remember else None
        table = rows.derivatives(normal.mean, predictors.fixed, 3 if order else 0)
        by_fixed = np.zeros_like(predictors.fixed)
        for place, own in enumerate(by_fixed if order else ()):
            own += table.get((0, 0, place), 0) * normal.variance / 2
            own += table.get((place,), 0) if place else 0
        return _Terms(normal, table[()], Sensitivity(by_fixed))

    def _gradient(self, terms: _Terms) -> Gradient:
        normal = terms.normal
        gradient = normal.gradient(terms.sensitivity)
        if len(gradient.fixed) > 1:  # the other predictors move the mode too
            table = self._rows.derivatives(normal.mean, normal.predictors.fixed, 2)
            shift = normal.system.matrix @ gradient.moved
            for place, own in enumerate(gradient.fixed[1:], 1):
                own += table.get((0, place), 0) * shift
        return gradient


class Propagation(SiteIntegrator):
    """Expectation propagation, with a correction for each unit of each grouping.

    The score holds the sites and leaves out `between_units`. That is exact without the corrections,
    and with them the log-likelihood depends on the sites only through the terms that are left out.
    """

    is_expansion = True

    def __init__(self, problem: Problem, remember: bool) -> None:
        super().__init__(problem, remember)
        self._levels = {k: UnitIntegrals(self._slots, k) for k in self._slots.pattern.members}
        self._groupings = [level for level, grouping in self._levels.items() if grouping.matters]
        self._fineness, self._mismatch = 1.0, _NO_MISMATCH
        if remember:
            is_dear = self.work > MODEST_WORK and self._rows.log_concave
            self._mismatch = _DEAR_MISMATCH if is_dear else _FIT_MISMATCH
        self._held: _Held | None = None

    def _settled(self, predictors: RowPredictors) -> tuple[Update, Floats]:
        """The last sweep over the sites, and their drift."""
        rows, memory = self._rows, self._memory
        if self._held:
            return self._followed(self._held, predictors), self._held.anchor.drift
        start: Approximation | Sites | None
        if known := self._remembered(predictors):
            start = known.normal
        else:  # forgetting frees its dense blocks
            memory.found, start = None, memory.anchor and memory.anchor.sites_at(predictors)
        found, sites = propagate(
            rows, self._slots, predictors, start, self._fineness, self._mismatch
        )
        drift = drift_of(rows, found.normal, found.points)
        if self._remember:
            memory.anchor = _Anchor(sites, predictors, drift)
            if not known or known.normal is not found.normal:
                memory.found, memory.plans = found, {}
        return found, drift

    def _remembered(self, predictors: RowPredictors) -> Update | None:
        found = self._memory.found
        if found is None or not all(map(np.array_equal, found.normal.predictors, predictors)):
            return None
        return found if found.mismatch.mean() < self._mismatch else None

    def _followed(self, held: _Held, predictors: RowPredictors) -> Update:
        """Sites that move by the change in their updates, so that they are smooth."""
        first, (fixed, slopes) = held.found, held.anchor.predictors
        same = np.array_equal(predictors.slopes, slopes)
        if same and np.array_equal(predictors.fixed, fixed):
            return first

        def swept(sites: Sites, system: System | None = None) -> Update:
            normal = Approximation(self._slots, predictors, sites, system)
            return sweep(self._rows, normal, first.points, first.widening)

        found = swept(held.anchor.sites_at(predictors), first.normal.system if same else None)
        if not held.following:  # the means matter most, and need no new factorisation
            precision, natural = found.normal.sites
            natural = natural + found.ratio.by_fixed[0, 0] - first.ratio.by_fixed[0, 0]
            return swept(Sites(precision, natural), found.normal.system)
        for damping in _FOLLOWING:
            change = Sites(*np.subtract(found.change, first.change))
            found = swept(found._replace(change=change).updated(damping))
        return found

    def _corrections(self, normal: Approximation, changes: Floats) -> list[Correction]:
        rows, memory = self._rows, self._memory
        minor = memory.minor if self._mismatch == _DEAR_MISMATCH else set()
        wanted = {k: self._fineness / (_FINER if k in minor else 1) for k in self._groupings}
        wanted = {level: fineness for level, fineness in wanted.items() if fineness >= 1}
        plans: Mapping[int, Plan | float] = self._held.plans if self._held else wanted
        found = {k: self._levels[k].correction(rows, normal, plans[k], changes) for k in plans}
        if not self._held:
            memory.plans[self._fineness] = {level: own.plan for level, own in found.items()}
            minor |= {k for k, own in found.items() if np.abs(own.by_row).mean() < _MINOR}
        return list(found.values())

    def _terms(self, coefficients: Floats, order: int) -> _Terms:
        rows = self._rows
        found, drift = self._settled(rows.at(coefficients))
        normal, ratio = found.normal, found.ratio
        by_row, by_fixed, by_variance = ratio.log[0], ratio.by_fixed[:, 0], ratio.by_variance[0]
        if self._mismatch == _ROUGH_MISMATCH:
            return _Terms(normal, by_row, Sensitivity(_drifting(by_fixed, drift)), 0.0, drift)
        analytic = order > 1 and not (self._held and self._held.following)
        changes = normal.mean_changes(rows.linear_design()) if analytic else drift[:0]
        hessian = (changes * (2 * by_variance - by_fixed[0] ** 2)) @ changes.T
        corrections = self._corrections(normal, changes)
        for own in corrections:
            by_row, by_fixed = by_row + own.by_row, by_fixed + own.sensitivity.fixed
            by_variance, hessian = by_variance + own.by_variance, hessian + own.hessian
        by_slope = 2 * by_variance * normal.with_predictor
        by_covariance = by_variance * normal.slopes * normal.slopes[:, None]
        for own in corrections:
            by_slope += own.sensitivity.slopes
            if own.sensitivity.covariance is not None:
                by_covariance += own.sensitivity.covariance
        sensitivity = Sensitivity(_drifting(by_fixed, drift), by_slope, by_covariance)
        between = between_units(normal, corrections)
        by_row = by_row + between
        remainder = _LEFT_OUT * sum(own.unexplained for own in corrections)
        remainder += _LEFT_BETWEEN * abs(float(between.sum()))
        return _Terms(normal, by_row, sensitivity, remainder, drift, hessian if analytic else None)

    def held_at(self, coefficients: Floats) -> Integrator:
        return self._holding(coefficients, following=False)

    def smooth_at(self, coefficients: Floats) -> Integrator:
        return self._holding(coefficients, following=True)

    @np.errstate(all="ignore")
    def _holding(self, coefficients: Floats, following: bool) -> Integrator:
        held = copy(self)
        held._memory, held._remember = copy(self._memory), True
        if following:  # the value's slope shows what is left of the mismatch
            held._mismatch = min(self._mismatch, _FIT_MISMATCH)
        try:
            found, drift = held._settled(self._rows.at(coefficients))
            if self._fineness not in held._memory.plans:
                held._terms(coefficients, 0)
        except np.linalg.LinAlgError:
            return self
        anchor = _Anchor(found.normal.sites, found.normal.predictors, drift)
        plans = held._memory.plans[self._fineness]
        held._held = _Held(anchor, found, plans, following)
        return held

    def finer(self) -> "Propagation | None":
        finer = copy(self)
        finer._fineness *= _FINER
        return finer if finer._fineness <= _FINEST else None

    def for_steps(self) -> Integrator:
        rough = copy(self)
        rough._groupings, rough._mismatch = [], _ROUGH_MISMATCH
        return rough

    def for_estimates(self) -> Integrator:
        return self

    @np.errstate(all="ignore")
    def corrected(self, coefficients: Floats) -> tuple[Approximation, Floats, dict[int, Shape]]:
        """The approximation, what the corrections add to its natural parameters, and its shapes.

        Means are derivatives of the likelihood by a tilt of the prior, and second moments by its
        scale, which is that of a unit's slopes.
        """
        terms, slots = self._terms(coefficients, 1), self._slots
        normal, gradient, shapes = terms.normal, self._gradient(terms), {}
        for level, grouping in self._levels.items():
            own, places = slots.of_level(level), slots.pattern.places(level)
            unit = np.array([each.unit for each in slots.pattern.members[level]])
            mean = (normal.effects + gradient.moved)[places]
            cov = np.eye(len(own))[:, :, None] - mean[:, None] * mean
            for a, b in np.ndindex(cov.shape[:2]):
                products = normal.slopes[own[a]] * gradient.slopes[own[b]]
                cov[a, b] += np.bincount(unit.ravel(), products.ravel(), places.shape[1])
            third = grouping.third_moments(self._rows, normal, self._fineness)
            shapes[level] = Shape.matching(normal.system.unit_covariance(level), cov, third)
        return normal, terms.sensitivity.fixed[0], shapes

    @property
    def description(self) -> str:
        return "expectation propagation" + ", corrected by unit" * bool(self._groupings)

    @property
    def work(self) -> float:
        corrections = _CORRECTION_WORK * len(self._groupings) * self._fineness**2
        return super().work + (corrections + self._fineness) * self._rows.size


def _drifting(by_fixed: Floats, drift: Floats) -> Floats:
    """`Ratio.by_fixed`, with the sum that the sites read held in place of the first predictor."""
    return np.vstack([by_fixed[0], by_fixed[1:-1] - drift * by_fixed[-1]])


class PropagatedPosterior(SitePosterior):
    """Propagation's, with each unit's corrected mean, covariance and skewness."""

    @cached_property
    def _corrected(self) -> tuple[tuple[Floats, Floats, Floats], dict[int, Shape]]:
        rule = Propagation(self.problem, remember=True)
        rule = rule.finer() or rule
        rule = (rule.finer() if rule.work < MODEST_WORK else None) or rule
        normal, tilt, shapes = rule.corrected(coefficients_at(self.problem, self.values))
        return _about_offsets(normal, tilt), shapes

    def sites(self) -> tuple[Floats, Floats, Floats]:
        return self._corrected[0]

    def shapes(self) -> dict[int, Shape]:
        return self._corrected[1]

    def modes(self) -> list[Moments]:
        return _ModalPosterior(self.problem, self.values).moments()


class _ModalPosterior(SitePosterior):
    def sites(self) -> tuple[Floats, Floats, Floats]:
        rows = Rows(self.problem)
        slots = Slots(Pattern(self.problem, rows.units))
        predictors = rows.at(coefficients_at(self.problem, self.values))
        with np.errstate(all="ignore"):
            normal = at_mode(rows, slots, predictors, np.zeros(slots.pattern.size), _AT_MODE)
        return _about_offsets(normal, 0.0)


def _about_offsets(normal: Approximation, tilt: Floats | float) -> tuple[Floats, Floats, Floats]:
    (precision, natural), (fixed, slopes) = normal.sites, normal.predictors
    return slopes, precision, natural + tilt - precision * fixed[0]
