"""The likelihood, the information and the errors at the end of a run."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.canonical import canonical_matrix
from lvmodels.core.structure import Kind
from lvmodels.estimate.accuracy import Errors, compare, loglike_error
from lvmodels.estimate.fit import Integration
from lvmodels.estimate.fitting import maximise
from lvmodels.estimate.mcem.chain import Chain, Estimate
from lvmodels.estimate.mcem.expectation import MOST_DRAWS
from lvmodels.estimate.mcem.surface import Curvature, Reading
from lvmodels.estimate.objective import Point
from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.integrator import Integrator, is_cheap

# What the last E-step, or quadrature in its place, aims for; and what is still acceptable.
_AIM = Errors(loglike=0.05, shift=np.inf, se=0.05)
_LIMIT = Errors(loglike=0.5, shift=np.inf, se=0.2)
# Work is in evaluations of a density. A long run may spend as much again here.
_LEAST_WORK, _MOST_WORK = 2e6, 4e7
_FEWEST_DRAWS = 64
# With less information than this, the predictors are uncertain by more than 2.
_FLAT = 0.25
_WEAK = 2.0  # what a flat direction can seem to have, a little off its ridge
_WEAK_FRACTION, _DOUBTFUL_FRACTION = 0.01, 0.1
_FEWEST_DEGREES_OF_FREEDOM = 100


class Figure(NamedTuple):
    """The log-likelihood or the information, with its error and the rule that gave it."""

    value: Floats
    error: float  # of the information: the largest relative one in a standard error
    rule: str


class Conclusion:
    """The estimate from the last ``window`` iterates, examined by one larger E-step."""

    def __init__(self, chain: Chain, window: int, by_cluster: bool) -> None:
        self._surface, self._objective = chain.surface, chain.surface.objective
        self._by_cluster, self.window = by_cluster, chain.iterates[-window:]
        self._load = self._surface.sampler.load
        self._most_work = max(_MOST_WORK, self._load * sum(it.draws for it in chain.iterates))
        least = max(_LEAST_WORK / self._load, _FEWEST_DRAWS)
        self._draws = _rounded(max(2 * self.window[-1].draws, least))
        points = np.array([iterate.x for iterate in self.window])
        self._estimate = Estimate(self._objective, points, chain.curvature)
        self.reading = self._read()
        while self._estimate.release(self.reading):
            self.reading = self._read()
        if (draws := self._draws_for(min(self._se_error() / _AIM.se, 2))) > self._draws:
            self._draws = draws
            self.reading = self._read()

    @cached_property
    def curvature(self) -> Curvature:
        """The last E-step's, with the best information that there is at the estimate."""
        spread, observed = self._sampled.spread, self._local_information.value
        if observed is spread.observed:
            return self._sampled
        return Curvature(spread._replace(observed=observed, observed_error=0 * observed))

    @property
    def shortfall(self) -> float:
        """How far the estimate seems to lie below the maximum of the log-likelihood."""
        return max(0.0, self.curvature.gain(self.reading.score) - self.curvature.noise)

    @cached_property
    def monte_carlo_covariance(self) -> Floats:
        """The covariance of the estimate over runs with other draws.

        What the noise of the score implies for an average of Newton's steps misses the extra noise
        of cheap E-steps, and the iterates' own scatter misses their correlation. Over repeated
        runs each proves about half of the truth, so they are added.
        """
        weight, count = self._surface.sampler.weight, len(self.window)
        variances = [iterate.score_variance for iterate in self.window]
        # Each cluster gives one degree of freedom, so a few clusters need a few more E-steps.
        clusters = np.square(weight).sum() ** 2 / (weight**4).sum()
        for _ in range(min(int(_FEWEST_DEGREES_OF_FREEDOM / clusters), 10)):
            reading = self._surface.read(self.reading.x, self.window[-1].draws, survey=True)
            if reading.curvature is not None:
                variances += [reading.curvature.spread.score_variance] * count
        inverse = self.curvature.covariance
        implied = inverse @ np.mean(variances, axis=0) @ inverse
        scatter = self._estimate.scatter if count > 1 else implied
        return (implied + scatter) / count

    @cached_property
    def loglike(self) -> Figure:
        """By quadrature where that is cheap, since it has no Monte Carlo error."""
        x, error = self.reading.x, self.reading.loglike_error
        if found := self._by_quadrature(0):
            rule, point, errors = found
            return Figure(np.array(point.loglike), errors.loglike, rule.description)
        draws = self._draws_for(error / _AIM.loglike)
        reading = self.reading
        if draws > self._draws:
            reading = self._surface.read(x, draws)
        return Figure(np.array(reading.loglike), reading.loglike_error, _sampling(draws))

    @property
    def is_saddle(self) -> bool:
        """Whether the likelihood curves upward in some direction."""
        return bool(np.linalg.eigvalsh(self._local_information.value).min(initial=0) < -_FLAT)

    @cached_property
    def information(self) -> Figure:
        """That at the estimate, or at the exact maximum nearby if it shows a ridge there.

        Off the crest of a curved ridge, however slightly, the information is not singular, and
        parameters that are not identified would seem to have standard errors.
        """
        local, objective = self._local_information, self._objective
        least = np.linalg.eigvalsh(local.value).min(initial=np.inf)
        is_weak = least < _WEAK or self._least_fraction < _WEAK_FRACTION
        if not (is_weak and is_cheap(self._first_rule)):
            return local
        problem, values = objective.prepared.original, objective.values(self.reading.x)
        exact = maximise(problem, start=values)
        jacobian = canonical_matrix(problem, values) @ objective.jacobian(self.reading.x)
        change = np.linalg.lstsq(exact.jacobian, jacobian, rcond=None)[0]
        there = change.T @ exact.information @ change / objective.prepared.weight_scale
        if least > 0 and np.linalg.eigvalsh(there)[0] > 0.1 * least:
            return local
        return Figure(there, exact.integration.se_change, exact.integration.rule)

    @cached_property
    def _local_information(self) -> Figure:
        """By Monte Carlo, unless that is in doubt and quadrature is affordable."""
        error, first = self._se_error(), self._first_rule
        # With much information missing the error is often larger than two halves show.
        in_doubt = self._least_fraction < _DOUBTFUL_FRACTION and (first.exact or is_cheap(first))
        if (error > _AIM.se or in_doubt) and (found := self._by_quadrature(2)):
            rule, point, errors = found
            assert point.information is not None
            return Figure(self._estimate.apart(point.information), errors.se, rule.description)
        return Figure(self._sampled.spread.observed, error, _sampling(self._draws))

    @property
    def point(self) -> Point:
        x, score = self.reading.x, self.reading.score
        return Point(x, float(self.loglike.value), np.zeros(0), score, self.information.value)

    @property
    def integration(self) -> Integration:
        jacobian = self._objective.jacobian(self.reading.x)
        sampling, monte_carlo = (
            np.einsum("pk,pk->p", jacobian @ covariance, jacobian)
            for covariance in (self.curvature.covariance, self.monte_carlo_covariance)
        )
        shift = np.sqrt((monte_carlo[sampling > 0] / sampling[sampling > 0]).max(initial=0))
        errors = Errors(float(self.loglike.error), float(shift), self.information.error)
        return Integration(
            "auto",
            self.loglike.rule,
            None,
            self._surface.sampler.dimensions,
            errors.loglike * self._objective.prepared.weight_scale,
            errors.shift,
            errors.se,
            errors.excess(_LIMIT) <= 1,
        )

    def _read(self) -> Reading:
        reading = self._surface.read(self._estimate.x, self._draws, True, self._by_cluster)
        if reading.curvature is None:
            return reading
        spread, apart = reading.curvature.spread, self._estimate.apart
        spread = spread._replace(
            observed=apart(spread.observed), observed_error=apart(spread.observed_error)
        )
        return replace(reading, curvature=Curvature(spread))

    def _draws_for(self, excess: float) -> int:
        """The draws that would make an error this many times smaller, as far as they are cheap."""
        wanted = min(self._draws * excess**2, self._most_work / self._load)
        return _rounded(max(wanted, self._draws))

    def _se_error(self) -> float:
        """The largest relative error in a standard error, leaving out SDs close to zero."""
        objective, x, spread = self._objective, self.reading.x, self._sampled.spread
        sizes, axes = np.linalg.eigh(spread.observed)
        jacobian = objective.jacobian(x)
        influence = (jacobian @ axes / np.maximum(np.abs(sizes), 1e-100)) @ axes.T
        variance = np.einsum("pk,pk->p", influence, jacobian)
        change = np.einsum("pk,pk->p", influence @ spread.observed_error, influence)
        near_zero = objective.values(x) ** 2 < 4 * variance
        firm = (variance > 0) & ~(near_zero & objective.chart.structure.of_kind(Kind.SD))
        return float(np.abs(change[firm] / variance[firm]).max(initial=0)) / 2

    def _by_quadrature(self, order: int) -> tuple[Integrator, Point, Errors] | None:
        """The first automatic rule that is accurate enough, or None if that costs too much."""
        objective, most_work = self._objective, self._most_work * (1 if order else 3)
        rule: Integrator | None = self._first_rule
        coarse = None
        while rule is not None and (rule.exact or rule.work <= most_work):
            fine = objective.at(rule, self.reading.x, order)
            errors = Errors(0.0 if rule.exact else np.inf, 0.0, 0.0)
            if coarse is not None and order:
                errors = compare(objective, coarse, fine)._replace(loglike=0.0)
            elif coarse is not None:
                errors = errors._replace(loglike=loglike_error(objective, coarse, fine))
            # A dear rule need not be as exact: its error is mostly far below the last change.
            slack = 3 if rule.work > _MOST_WORK / 4 and not order else 1
            if np.isfinite(fine.loglike) and errors.excess(_AIM) <= slack:
                return rule, fine, errors
            coarse, rule = fine, self._integrators.finer(rule)
        return None

    @property
    def _sampled(self) -> Curvature:
        assert self.reading.curvature is not None
        return self.reading.curvature

    @property
    def _least_fraction(self) -> float:
        return float(self._sampled.fractions.min(initial=1))

    @cached_property
    def _first_rule(self) -> Integrator:
        return self._integrators.first()

    @cached_property
    def _integrators(self) -> Integrators:
        return Integrators(self._objective.prepared.problem, remember=True)


def _rounded(draws: float) -> int:
    """The nearest power of two, at which Sobol' points are most even."""
    return min(1 << round(np.log2(draws)), MOST_DRAWS)


def _sampling(draws: int) -> str:
    return f"importance sampling, {draws:,} draws"
