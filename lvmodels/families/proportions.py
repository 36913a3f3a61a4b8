"""Proportions with a beta distribution, seen directly or through a number of trials."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import betainc, expit, logit, polygamma

from lvmodels.arrays import Floats
from lvmodels.families import special
from lvmodels.families.base import Family, GeneralizedLinear
from lvmodels.families.binomial import Binomial
from lvmodels.families.calculus import (
    LARGE,
    Derivatives,
    Table,
    aligned,
    as_derivatives,
    by_count,
    collapsed,
    doubled,
    exp_limit,
    keys,
    largest,
    smallest,
    wanted,
)
from lvmodels.families.declarations import LOCATION, Support, dispersion
from lvmodels.families.readouts import Readout

_BINOMIAL = Binomial()
# From here up a beta-binomial is binomial to the last digit, and a shape is still finite.
_MOST_LOG_SHAPE = 600.0
# Far above this the beta-binomial's likelihood is too flat in log phi to steer by; it is per trial.
_MOST_START = 10.0
_MANY = 2_000  # fewer elements would not repay the making of a table
_ELEMENTS = 100_000  # of outcomes times rows at a time


@dataclass(frozen=True)
class BetaFamily(GeneralizedLinear):
    """Predictors: the logit of the mean, and log phi.

    The beta's shapes are ``mean * phi`` and ``(1 - mean) * phi``.
    """

    links = ("logit",)
    predictors = (LOCATION, dispersion("phi", scale_weight=1.0))
    dispersion_note, rough_start = "precision phi", True

    def variance(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return self.link_function.slope(eta[0]) * expit(-eta[1])

    def draw(
        self, eta: Sequence[Floats], trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        # Small shapes give draws that round to the ends, which are outside the beta's range.
        return np.clip(rng.beta(*_shapes(eta)), np.finfo(float).tiny, np.nextafter(1, 0))

    def saturated(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        """The density has one peak, though not where the mean is ``y``."""
        return Family.saturated(self, y, trials, eta)

    def residuals(
        self, kind: str, eta: Sequence[Floats], y: Floats, trials: Floats | None
    ) -> Floats:
        """A deviance residual changes its sign at the density's peak."""
        if kind != "deviance":
            return super().residuals(kind, eta, y, trials)
        slope = self._log_density(y, trials, eta, 1)[1]
        return (np.sign(slope) * np.sqrt(self.deviance(y, trials, eta)))[None]


@dataclass(frozen=True)
class Beta(BetaFamily):
    """The variance is ``mean * (1 - mean) / (1 + phi)``."""

    name, support = "beta", Support.UNIT_INTERVAL

    def information(self, y: Floats) -> Floats | float:
        return 10.0

    def constant(self, y: Floats, trials: Floats | None) -> Floats | float:
        return -np.log(y) - np.log1p(-y) - special.LOG_ROOT_TWO_PI

    @np.errstate(all="ignore")
    def derivatives(
        self,
        y: Floats,
        trials: Floats | None,
        eta: Sequence[Floats],
        order: int,
        wrt: Sequence[int] | None = None,
    ) -> Derivatives:
        # Logarithms come first, since single precision would round a response to 0 or 1.
        log_y, log_rest = np.log(y), np.log1p(-y)
        y, (location, log_phi) = aligned(y, trials, eta)
        dtype, log_phi = y.dtype, collapsed(log_phi)
        if largest(log_phi) > np.log(LARGE):
            location, log_phi = doubled(location, log_phi)
        mean = _Mean(location)
        # By Stirling's formula the density is exp(-phi * divergence) sqrt(phi p q), but for that
        # formula's errors. No term is then much larger than their sum.
        first, second = (special.tabulated_stirling_error(log_phi + x, order) for x in mean.logs)
        table = mean.through_shapes(first, second, wanted(wrt, 2))
        own_errors = special.tabulated_stirling_error(log_phi, order)
        phi, skew = np.exp(log_phi), mean.q - mean.p
        above = log_y.astype(location.dtype) - mean.logs[0]
        below = log_rest.astype(location.dtype) - mean.logs[1]
        gap, weight = above - below, phi * mean.bend
        kernel = [phi * (mean.p * above + mean.q * below), weight * gap]
        root = {(): 0.5 * (log_phi + mean.logs[0] + mean.logs[1]), (0,): 0.5 * skew, (1,): 0.5}
        if order > 1:
            kernel.append(kernel[1] * skew - weight)
            root[0, 0] = -mean.bend
        if order > 2:
            kernel.append(kernel[1] * (1 - 6 * mean.bend) - 2 * weight * skew)
            root[0, 0, 0] = -mean.bend * skew
        for key, term in table.items():
            # The kernel is proportional to phi, so a derivative by log phi leaves it as it is.
            np.subtract(kernel[key.count(0)], term, out=term)
            if key in root:
                term += root[key]
            if 0 not in key:
                term += own_errors[len(key)]
        return as_derivatives(table, dtype)

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        mean = np.average(y, weights=weight)
        share = np.average((y - mean) ** 2, weights=weight) / (mean * (1 - mean))
        return np.array([logit(mean), -logit(share) if 0 < share < 1 else 0.0])

    def effective_variance(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return np.exp(-2 * eta[1]) / polygamma(1, _shapes(eta)).sum(axis=0)

    def typical_responses(
        self, y: Floats, trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        return rng.beta(4, 4, len(y))

    def cdf(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        return betainc(*_shapes(eta), np.clip(y, 0, 1))


@dataclass(frozen=True)
class BetaBinomial(BetaFamily):
    """Successes in trials that share a beta probability, and so correlate by ``1 / (1 + phi)``."""

    name, support = "betabinomial", Support.SUCCESSES
    limit = _BINOMIAL

    def constant(self, y: Floats, trials: Floats | None) -> Floats | float:
        return _BINOMIAL.constant(y, trials)

    @np.errstate(all="ignore")
    def derivatives(
        self,
        y: Floats,
        trials: Floats | None,
        eta: Sequence[Floats],
        order: int,
        wrt: Sequence[int] | None = None,
    ) -> Derivatives:
        y, (location, log_phi) = aligned(y, trials, eta)
        dtype, log_phi = y.dtype, collapsed(log_phi)
        count = np.ones(1, dtype) if trials is None else collapsed(trials)
        if largest(count) > LARGE or largest(np.abs(log_phi)) > np.log(LARGE):
            y, location, log_phi = doubled(y, location, log_phi)
        count, mean = count.astype(y.dtype, copy=False), _Mean(location)
        # The binomial's probability, with rising factorials in place of its three powers.
        table = mean.through_shapes(
            _rising_excess(log_phi + mean.logs[0], y, order),
            _rising_excess(log_phi + mean.logs[1], count - y, order),
            wanted(wrt, 2),
        )
        total = by_count(lambda n, at: _rising_excess(at, n, order), count, log_phi)
        binomial = _BINOMIAL.derivatives(y, trials, [location], order)
        series = [binomial.value, *binomial.first.values(), *binomial.second.values()]
        series += binomial.third.values()
        for key, term in table.items():
            if 1 not in key:
                term += series[len(key)]
            if 0 not in key:
                term -= total[len(key)]
        return as_derivatives(table, dtype)

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        (location,) = _BINOMIAL.start(y, trials, weight)
        count = np.ones(len(y)) if trials is None else np.broadcast_to(trials, y.shape)
        squares = (y - count * expit(location)) ** 2 / self.link_function.slope(location)
        excess, pairs = np.average([squares - count, count * (count - 1)], 1, weight)
        least = 1 / (1 + _MOST_START * max(count.mean(), 1))
        correlation = np.clip(excess / pairs, least, 0.9) if pairs else 0.5
        return np.array([location, -logit(correlation)])

    def mean(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return super().mean(eta) * (1 if trials is None else trials)

    def mean_slopes(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return super().mean_slopes(eta) * (1 if trials is None else trials)

    def variance(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        pairs = 0 if trials is None else trials * (trials - 1)
        return _BINOMIAL.variance(eta, trials) + pairs * super().variance(eta)

    def draw(
        self, eta: Sequence[Floats], trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        return _BINOMIAL.draw([logit(super().draw(eta, None, rng))], trials, rng)

    def outcomes(self, trials: Floats | None = None) -> int:
        return _BINOMIAL.outcomes(trials)

    def typical_responses(
        self, y: Floats, trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        return self.draw([np.zeros(len(y)), np.ones(len(y))], trials, rng)

    def cdf(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        """Summed in blocks of outcomes, over the rows that reach them: trials may be many."""
        y, count, *eta = np.broadcast_arrays(y, 1.0 if trials is None else trials, *eta)
        total, first = np.array(y >= count, dtype=float), 0
        while (own := (y >= first) & (y < count)).any():
            stop = min(first + 1 + _ELEMENTS // int(own.sum()), int(y[own].max()) + 1)
            outcomes = np.arange(first, stop)[:, None]
            logs = self.log_density(np.minimum(outcomes, y[own]), count[own], [x[own] for x in eta])
            total[own] += np.sum(np.exp(logs), axis=0, where=outcomes <= y[own])
            first = stop
        return np.minimum(total, 1)

    def _probability_readout(self) -> Readout:
        return _BINOMIAL.readout("prob")


class _Mean:
    """The mean ``p`` and ``q = 1 - p`` at a logit, with their ``logs`` and their product."""

    def __init__(self, location: Floats) -> None:
        log_total, self.p, self.q = special.logistic(location, 1)
        self.logs = location - log_total, -log_total
        self.bend = self.p * self.q

    def through_shapes(
        self, first: list[Floats], second: list[Floats], variables: Sequence[int]
    ) -> Table:
        """The table of f(log(p phi)) + g(log(q phi)), from the series of f and of g."""
        p, q, table = self.p, self.q, {}
        for key in [(), *keys(variables, len(first) - 1)]:
            f, g = first[len(key)], second[len(key)]
            match key.count(0):
                case 0:
                    table[key] = f + g
                case 1:
                    table[key] = q * f - p * g
                case 2:
                    lower = first[len(key) - 1] + second[len(key) - 1]
                    table[key] = q * q * f + p * p * g - self.bend * lower
                case 3:
                    lower = 3 * (q * first[2] - p * second[2]) + (q - p) * (first[1] + second[1])
                    table[key] = q * q * q * f - p * p * p * g - self.bend * lower
        return table


def _shapes(eta: Sequence[Floats]) -> tuple[Floats, Floats]:
    phi, least = np.exp(np.minimum(eta[1], _MOST_LOG_SHAPE)), np.finfo(float).tiny
    return np.maximum(phi * expit(eta[0]), least), np.maximum(phi * expit(-eta[0]), least)


def _rising_excess(log_x: Floats, count: Floats, order: int) -> list[Floats]:
    """The series, by log x, of ``log(x (x + 1) ... (x + count - 1) / x**count)``.

    By Stirling's formula it is ``(x + count - 1/2) log(1 + count / x) - count``, plus a
    difference of two of that formula's errors.
    """
    is_full = log_x.shape == np.broadcast_shapes(log_x.shape, count.shape)
    if is_full and log_x.size >= _MANY and largest(count) <= special.MOST_TABULATED_COUNT:
        return special.tabulated_rising_excess(log_x, count, order)
    x = np.exp(np.minimum(log_x, _MOST_LOG_SHAPE))
    if smallest(log_x) < -exp_limit(log_x) / 2:  # the ratio may overflow
        growth, p, q = special.logistic(np.log(count) - log_x, 1, relative=True)
    else:
        ratio = count / x
        growth, q = np.log1p(ratio), 1 / (1 + ratio)
        p = ratio * q
    far = special.tabulated_stirling_error(log_x + growth, order)
    near = special.tabulated_stirling_error(log_x, order)
    scaled = x * growth
    excess = scaled - count
    series = [excess + (count - 0.5) * growth + far[0]]
    if order:
        series.append(excess + 0.5 * p + q * far[1])
    if order > 1:
        bend, slope = p * q, far[1] - 0.5
        series.append(scaled - count * q + bend * slope + q * q * far[2])
    if order > 2:
        curved = (p - q) * slope + 3 * q * far[2] - count
        series.append(scaled - count * q + bend * curved + q * q * q * far[3])
    for term, error in zip(series, near, strict=True):
        term -= error
    return series
