"""The integrators of crossed groups whose responses are not all normal."""

from abc import abstractmethod
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.problem import Problem
from lvmodels.integrate.integrator import Evaluation, Integrator
from lvmodels.integrate.posterior import Moments, Posterior
from lvmodels.integrate.sparse.approximation import Approximation, Sensitivity, Sites, Slots
from lvmodels.integrate.sparse.correction import Plan, UnitIntegrals
from lvmodels.integrate.sparse.pattern import Pattern
from lvmodels.integrate.sparse.posterior import SitePosterior
from lvmodels.integrate.sparse.rows import RowPredictors, Rows
from lvmodels.integrate.sparse.sites import (
    Ratio,
    at_mode,
    drift_of,
    points_for,
    propagate,
    row_ratios,
)
from lvmodels.integrate.sparse.system import System

# A last change in the predictors that leaves the score smooth enough to difference.
_AT_MODE = 1e-9
# The sites' mean mismatch: for first steps, for a fit, and where nothing may depend on the start.
_ROUGH_MISMATCH, _FIT_MISMATCH, _NO_MISMATCH = 1e-4, 1e-7, 1e-13
# Each rule has this many times the points of the one before along each axis, up to the next.
_FINER, _FINEST = 1.5, 3.5
# What the corrections leave out, as a share of `Correction.unexplained`.
_LEFT_OUT = 0.25
# Densities for each row: in a sweep over the sites, and in a grouping's first correction.
_SWEEP_WORK, _CORRECTION_WORK = 30, 50


class _Terms(NamedTuple):
    """What a rule adds to the approximation's log prior and log-determinant."""

    normal: Approximation
    by_row: Floats
    sensitivity: Sensitivity
    remainder: float = 0.0
    drift: Floats | float = 0.0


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
    system: System
    points: int
    plans: list[Plan]


@dataclass
class _Memory:
    """What the last evaluation found, for the next to start from."""

    effects: Floats | None = None
    anchor: _Anchor | None = None


class SiteIntegrator(Integrator):
    """A rule that puts a Gaussian site in the place of each row's density."""

    approximate_hessian = True

    def __init__(self, problem: Problem, remember: bool) -> None:
        self.problem, self._remember, self._memory = problem, remember, _Memory()
        self._rows = Rows(problem)
        self._slots = Slots(Pattern(problem, self._rows.units))

    @abstractmethod
    def _terms(self, coefficients: Floats, order: int) -> _Terms: ...

    def _gradient(self, terms: _Terms) -> RowPredictors:
        gradient = terms.normal.gradient(terms.sensitivity)[0]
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
            for number, place, entry, span, design in rows.columns():
                slope = gradient.slopes[entry - 1] if entry else gradient.fixed[place]
                scores[:, number] += np.bincount(cluster[span], design * slope[span], count)
        score, hessian = weight @ scores, None
        if order > 1:
            hessian = np.diag(self._bending(coefficients, score))
            hessian -= self._average_information(normal, size) * weight.mean()
        return Evaluation(
            float(weight @ each),
            each[kept],
            score if order else None,
            hessian,
            scores if by_cluster and problem.has_clusters else None,
            terms.remainder * weight.mean(),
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
        alike = {
            place: np.where(table[0, 0] < 0, table.get((0, place), 0) / table[0, 0], 0)
            for place in range(1, len(changes))
        }
        for one, share in alike.items():
            along += share * changes[one]
            for other in alike:
                alone = share * table.get((0, other), 0) - table.get((*sorted([one, other]),), 0)
                information += (changes[one] * alone) @ changes[other].T
        weighted = along * normal.sites.precision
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

    def _gradient(self, terms: _Terms) -> RowPredictors:
        normal = terms.normal
        gradient, shift = normal.gradient(terms.sensitivity)
        if len(gradient.fixed) > 1:  # the other predictors move the mode too
            table = self._rows.derivatives(normal.mean, normal.predictors.fixed, 2)
            for place, own in enumerate(gradient.fixed[1:], 1):
                own += table.get((0, place), 0) * shift
        return gradient


class Propagation(SiteIntegrator):
    """Expectation propagation, with a correction for each unit of each grouping.

    The score holds the sites. That is exact without the corrections, and with them the
    log-likelihood depends on the sites only through the terms that are left out.
    """

    is_expansion = True

    def __init__(self, problem: Problem, remember: bool) -> None:
        super().__init__(problem, remember)
        groupings = [UnitIntegrals(self._slots, level) for level in self._slots.pattern.members]
        self._groupings = [grouping for grouping in groupings if grouping.matters]
        self._fineness, self._mismatch = 1.0, _FIT_MISMATCH if remember else _NO_MISMATCH
        self._held: _Held | None = None

    def _settled(self, coefficients: Floats) -> tuple[Approximation, Ratio, Floats]:
        """The approximation, its rows' ratios, and its sites' drift."""
        rows, memory = self._rows, self._memory
        predictors = rows.at(coefficients)
        if self._held:
            anchor, system, points, _ = self._held
            same = np.array_equal(predictors.slopes, anchor.predictors.slopes)
            held = anchor.sites_at(predictors)
            normal = Approximation(self._slots, predictors, held, system if same else None)
            return normal, row_ratios(rows, normal, points), anchor.drift
        start = memory.anchor.sites_at(predictors) if memory.anchor else None
        normal, ratio, sites = propagate(
            rows, self._slots, predictors, start, self._fineness, self._mismatch
        )
        drift = drift_of(rows, normal, points_for(rows, normal.variance, self._fineness))
        memory.anchor = _Anchor(sites, predictors, drift) if self._remember else None
        return normal, ratio, drift

    def _plans(self, normal: Approximation) -> list[Plan]:
        return [grouping.plan(self._rows, normal, self._fineness) for grouping in self._groupings]

    def _terms(self, coefficients: Floats, order: int) -> _Terms:
        normal, ratio, drift = self._settled(coefficients)
        by_row, by_fixed, by_variance = ratio.log[0], ratio.by_fixed[:, 0], ratio.by_variance[0]
        if self._mismatch == _ROUGH_MISMATCH:
            return _Terms(normal, by_row, Sensitivity(_drifting(by_fixed, drift)), 0.0, drift)
        by_slope = 2 * by_variance * normal.with_predictor
        by_covariance, unexplained = by_variance * normal.slopes * normal.slopes[:, None], 0.0
        plans = self._held.plans if self._held else self._plans(normal)
        for grouping, plan in zip(self._groupings, plans, strict=True):
            own = grouping.correction(self._rows, normal, plan)
            by_row, by_fixed = by_row + own.by_row, by_fixed + own.sensitivity.fixed
            by_slope += own.sensitivity.slopes
            by_covariance += own.sensitivity.covariance
            unexplained += own.unexplained
        sensitivity = Sensitivity(_drifting(by_fixed, drift), by_slope, by_covariance)
        return _Terms(normal, by_row, sensitivity, _LEFT_OUT * unexplained, drift)

    @np.errstate(all="ignore")
    def held_at(self, coefficients: Floats) -> Integrator:
        try:
            (normal, _, drift), held = self._settled(coefficients), copy(self)
            points = points_for(self._rows, normal.variance, self._fineness)
            anchor = _Anchor(normal.sites, normal.predictors, drift)
            held._held = _Held(anchor, normal.system, points, self._plans(normal))
        except np.linalg.LinAlgError:
            return self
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
    def corrected_sites(self, coefficients: Floats) -> tuple[Approximation, Floats]:
        """The approximation, and what the corrections add to its sites' natural parameters.

        The corrected mean is the derivative of the corrected likelihood by a tilt of the prior.
        """
        terms = self._terms(coefficients, 1)
        return terms.normal, terms.sensitivity.fixed[0]

    @property
    def description(self) -> str:
        return "expectation propagation" + ", corrected by unit" * bool(self._groupings)

    @property
    def work(self) -> float:
        corrections = _CORRECTION_WORK * len(self._groupings) * self._fineness**2
        return super().work + corrections * self._rows.size


def _drifting(by_fixed: Floats, drift: Floats) -> Floats:
    """`Ratio.by_fixed`, with the sum that the sites read held in place of the first predictor."""
    return np.vstack([by_fixed[0], by_fixed[1:-1] - drift * by_fixed[-1]])


class PropagatedPosterior(SitePosterior):
    """A normal distribution with the corrected mean and propagation's covariance."""

    def sites(self) -> tuple[Floats, Floats, Floats]:
        rule = Propagation(self.problem, remember=True)
        rule = rule.finer() or rule
        normal, tilt = rule.corrected_sites(coefficients_at(self.problem, self.values))
        return _about_offsets(normal, tilt)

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
