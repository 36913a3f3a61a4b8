"""Poisson and overdispersed counts."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from scipy.special import betaincc, expit, gammaincc, gammaln, hyp2f1

from lvmodels.arrays import Floats
from lvmodels.families import special
from lvmodels.families.base import GeneralizedLinear
from lvmodels.families.calculus import (
    LARGE,
    Derivatives,
    Table,
    aligned,
    as_derivatives,
    by_count,
    collapsed,
    compose,
    doubled,
    in_one_variable,
    keys,
    largest,
    smallest,
    wanted,
)
from lvmodels.families.declarations import (
    LOCATION,
    Support,
    dispersion,
)

# From here down the distribution is Poisson to the last digit, and 1 / alpha is still finite.
_LEAST_LOG_ALPHA = -600.0
# From this count on, rounding in ``y * log_mean`` can show in a posterior as narrow as Poisson's.
_VAST = 1e7
_FIRST_COUNTS = 512  # so many cost little more than a few
# Below exp(this), log(1 + x) is x to the last digit, in single and in double precision.
_TINY_SINGLE, _TINY_DOUBLE = -17.0, -37.0


@dataclass(frozen=True)
class CountFamily(GeneralizedLinear):
    """Log-densities are centred at the log mean ``log_count(y)``, so that they stay small."""

    support, links = Support.COUNTS, ("log",)

    def information(self, y: Floats) -> Floats | float:
        return 1 + y / 4

    def constant(self, y: Floats, trials: Floats | None) -> Floats | float:
        (y,) = doubled(y)
        return y * log_count(y) - y - gammaln(y + 1)

    def typical_responses(
        self, y: Floats, trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        return rng.negative_binomial(3, 0.5, len(y)).astype(float)

    @abstractmethod
    def excess(self, eta: Sequence[Floats]) -> Floats | float:
        """The variance is ``mean + excess * mean**2``."""

    @abstractmethod
    def log_hazard(self, eta: Sequence[Floats], order: int, variables: Sequence[int]) -> Table:
        """The table of ``log(-log P(0))``, which keeps the digits of a small ``P(y > 0)``."""

    def variance(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        mean = self.mean(eta)
        return mean * (1 + self.excess(eta) * mean)


@dataclass(frozen=True)
class Poisson(CountFamily):
    """Predictor: the log mean."""

    name = "poisson"
    predictors = (LOCATION,)
    canonical = log_concave = True

    @np.errstate(all="ignore")
    def derivatives(
        self,
        y: Floats,
        trials: Floats | None,
        eta: Sequence[Floats],
        order: int,
        wrt: Sequence[int] | None = None,
    ) -> Derivatives:
        y, (log_mean,) = aligned(y, trials, eta)
        dtype = y.dtype
        if peaked := largest(y) > LARGE:
            y, log_mean = doubled(y, log_mean)
        value = log_mean - log_count(y)
        curvature = np.exp(value)
        curvature *= -np.maximum(y, 1)
        # Near the peak the value is what is left of its two terms, which must keep their digits.
        slope = np.where(y >= 1, -y * np.expm1(value), y + curvature) if peaked else y + curvature
        value *= y
        value += slope
        series = [value, slope, curvature][: order + 1]
        if order > 2:
            series.append(curvature.copy(order="K"))
        return as_derivatives(in_one_variable(series), dtype)

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        return np.log([average_count(y, weight)])

    def excess(self, eta: Sequence[Floats]) -> Floats | float:
        return 0.0

    def log_hazard(self, eta: Sequence[Floats], order: int, variables: Sequence[int]) -> Table:
        return {(): eta[0], (0,): np.array(1, eta[0].dtype)}

    def variance(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return self.mean(eta)

    def averaged_variance(self, eta: Sequence[Floats], sd: Floats) -> Floats:
        return np.exp(eta[0] + sd**2 / 2)

    def draw(
        self, eta: Sequence[Floats], trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        return np.asarray(rng.poisson(self.mean(eta)), dtype=float)

    def cdf(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        return np.where(y < 0, 0, gammaincc(np.floor(np.maximum(y, 0)) + 1, self.mean(eta)))

    def _anscombe(self, y: Floats, mean: Floats, variance: Floats, eta: Sequence[Floats]) -> Floats:
        return 1.5 * (y ** (2 / 3) - mean ** (2 / 3)) / variance ** (1 / 6)


@dataclass(frozen=True)
class NegativeBinomial(CountFamily):
    """Predictors: the log mean and log alpha. The variance is ``mean + alpha * mean**2``."""

    name, aliases = "negbin", ("negativebinomial",)
    predictors = (LOCATION, dispersion("alpha", scale_weight=1.0))
    dispersion_note = "variance mean + alpha * mean^2"
    limit, log_concave = Poisson(), True

    @np.errstate(all="ignore")
    def derivatives(
        self,
        y: Floats,
        trials: Floats | None,
        eta: Sequence[Floats],
        order: int,
        wrt: Sequence[int] | None = None,
    ) -> Derivatives:
        y, (log_mean, log_alpha) = aligned(y, trials, eta)
        dtype = y.dtype
        log_alpha = collapsed(log_alpha)
        near_poisson = smallest(log_alpha) < -np.log(LARGE)
        if near_poisson or largest(y) > LARGE:
            y, log_mean, log_alpha = doubled(y, log_mean, log_alpha)
            log_alpha = np.maximum(log_alpha, _LEAST_LOG_ALPHA)
        alpha_order = order if 1 in wanted(wrt, 2) else 0
        gammas = by_count(partial(_remembered_gamma_terms, order=alpha_order), y, log_alpha)
        size = np.exp(-log_alpha)
        log_total, *shares = special.logistic(log_mean + log_alpha, order, near_poisson)
        table: Table = {(): y * log_mean}
        table[()] -= (y + size) * log_total
        table[()] += gammas[0]
        if largest(y) > _VAST:
            table[()] = _near_peak(table[()], y, log_mean, log_alpha, gammas[0])
        if order:
            p, q = shares
            expected = size * p
            table[0,] = slope = y * q
            slope -= expected
        if order > 1:
            table[0, 0] = curvature = p * q
            curvature *= -(y + size)
        if order > 2:
            table[0, 0, 0] = curvature * (q - p)
        if alpha_order:
            log_total *= size
            excess = np.subtract(log_total, expected, out=log_total)
            table[1,] = excess - y * p
            table[1,] += gammas[1]
        if alpha_order > 1:
            table[0, 1] = cross = -p * slope
            table[1, 1] = expected - excess
            table[1, 1] += curvature
            table[1, 1] += gammas[2]
        if alpha_order > 2:
            table[0, 0, 1] = cross * q - p * curvature
            table[0, 1, 1] = cross * (q - p)
            table[1, 1, 1] = excess + expected * (3 * q - 2) + table[0, 0, 0] + gammas[3]
        return as_derivatives(table, dtype)

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        mean = average_count(y, weight)
        variance = np.average((y - mean) ** 2, weights=weight)
        # Far below this the likelihood is too flat in log alpha to steer by.
        least = 0.1 / max(mean, 1.0)
        return np.log([mean, max((variance - mean) / mean**2, least)])

    def excess(self, eta: Sequence[Floats]) -> Floats | float:
        return np.exp(eta[1])

    def log_hazard(self, eta: Sequence[Floats], order: int, variables: Sequence[int]) -> Table:
        # It is the log mean plus log(softplus(z)) - z, where z = log(alpha * mean).
        z = eta[0] + eta[1]
        np.maximum(z, _TINY_SINGLE if z.dtype == np.float32 else _TINY_DOUBLE, out=z)
        log_total, *shares = special.logistic(z, order, relative=True)
        table: Table = {(): np.log(log_total)}
        table[()] -= z
        table[()] += eta[0]
        if order:
            p, q = shares
            table[0,] = slope = p / log_total
            if 1 in variables:
                table[1,] = slope - 1
        if order > 1:
            higher = [slope * (q - slope)]
            if order > 2:
                higher.append(higher[0] * (q - 2 * slope) - slope * p * q)
            table |= {key: higher[len(key) - 2] for key in keys((0, 1), order) if len(key) > 1}
        return table

    def averaged_variance(self, eta: Sequence[Floats], sd: Floats) -> Floats:
        return np.exp(eta[0] + sd**2 / 2) + np.exp(2 * (eta[0] + sd**2) + eta[1])

    def draw(
        self, eta: Sequence[Floats], trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        mean = self.mean(eta)
        alpha = np.exp(np.maximum(eta[1], _LEAST_LOG_ALPHA))
        frailty = alpha * rng.standard_gamma(1 / alpha, size=np.shape(mean))
        return np.asarray(rng.poisson(mean * frailty), dtype=float)

    def cdf(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        log_alpha = np.maximum(eta[1], _LEAST_LOG_ALPHA)
        count = np.floor(np.maximum(y, 0))
        return np.where(
            y < 0, 0, betaincc(count + 1, np.exp(-log_alpha), expit(eta[0] + log_alpha))
        )

    def _anscombe(self, y: Floats, mean: Floats, variance: Floats, eta: Sequence[Floats]) -> Floats:
        def transform(count: Floats) -> Floats:
            return 1.5 * count ** (2 / 3) * hyp2f1(2 / 3, 1 / 3, 5 / 3, -np.exp(eta[1]) * count)

        return (transform(y) - transform(mean)) / variance ** (1 / 6)


def average_count(y: Floats, weight: Floats | None) -> float:
    """The mean, or half an event among all the observations if there is none."""
    return float(np.average(y, weights=weight)) or 0.5 / len(y)


def log_count(y: Floats) -> Floats:
    return np.log(np.maximum(y, 1))


def _near_peak(
    value: Floats, y: Floats, log_mean: Floats, log_alpha: Floats, gammas: Floats
) -> Floats:
    """The negative binomial's ``value``, taken near its peak as a change from there."""
    peak, weight = log_count(y), y + np.exp(-log_alpha)
    log_total, share, _ = special.logistic(peak + log_alpha, 1, relative=True)
    gap = log_mean - peak
    change = y * gap - weight * np.log1p(share * np.expm1(gap))
    return np.where(np.abs(gap) < 1, y * peak - weight * log_total + gammas + change, value)


def _remembered_gamma_terms(y: Floats, log_alpha: Floats, order: int) -> list[Floats]:
    """In the dtype of ``y``. All the blocks of a pass ask for the first counts at one alpha."""
    if log_alpha.size == 1 and np.array_equal(y, np.arange(len(y))) and len(y) <= _FIRST_COUNTS:
        series = [term[: len(y)] for term in _first_gamma_terms(log_alpha.item(), order)]
    else:
        series = _gamma_terms(y.astype(float), log_alpha.astype(float), order)
    return [term.astype(y.dtype) for term in series]


@lru_cache(maxsize=8)
def _first_gamma_terms(log_alpha: float, order: int) -> list[Floats]:
    return _gamma_terms(np.arange(float(_FIRST_COUNTS)), np.array([log_alpha]), order)


def _gamma_terms(y: Floats, log_alpha: Floats, order: int) -> list[Floats]:
    """The series, by log alpha, of the part of the log-density that is free of the mean."""
    # With r = 1 / alpha, lgamma(y + r) - lgamma(r) - y log r is, by Stirling's formula,
    # (y + r - 1/2) log(1 + y / r) - y plus a difference of two of that formula's errors.
    size = np.exp(-log_alpha)
    log_total, p, q = special.logistic(np.log(y) + log_alpha, 1, relative=True)
    bend = p * q
    log_sum = in_one_variable([log_total - log_alpha, -q, bend, bend * (q - p)])
    errors = compose(special.stirling_error(log_sum[()], order), log_sum, (0,))
    weight = y + size - 0.5
    series = [
        weight * log_total - y * log_count(y),
        weight * p - size * log_total,
        weight * bend + size * (log_total - 2 * p),
        weight * log_sum[0, 0, 0] - size * (log_total - 3 * p * p),
    ]
    return [
        series[n] + errors[(0,) * n] - (-1) ** n * error
        for n, error in enumerate(special.stirling_error(-log_alpha, order))
    ]
