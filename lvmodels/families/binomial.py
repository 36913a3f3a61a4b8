"""Binary responses and counts of successes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import bdtr, beta, betainc, betaln, xlogy

from lvmodels.arrays import Floats
from lvmodels.families.base import LEAST_VARIANCE, Family
from lvmodels.families.calculus import (
    LARGE,
    Derivatives,
    add_scale,
    aligned,
    as_derivatives,
    doubled,
    in_one_variable,
    largest,
    wanted,
)
from lvmodels.families.declarations import (
    LOCATION,
    LOG_SCALE,
    LinearPredictor,
    Support,
)
from lvmodels.families.links import CDF_LINKS, CdfLink, Logit, Probit
from lvmodels.families.readouts import Cumulative, Readout


class Thresholded(Family):
    """A latent response, the location plus an error, of which only its interval is seen.

    If ``scaled``, the last predictor is the log of the error's scale.
    """

    links = tuple(CDF_LINKS)
    log_concave = True

    scaled: bool

    @property
    def link_function(self) -> CdfLink:
        return CDF_LINKS[self.link]

    @property
    def normal_error(self) -> bool:
        return isinstance(self.link_function, Probit)

    def error_variance(self, eta: Sequence[Floats] | None = None) -> Floats | float | None:
        variance = self.link_function.variance
        return variance * np.exp(2 * eta[-1]) if self.scaled and eta is not None else variance

    def error_mean(self) -> float:
        error = self.link_function.mirrored
        return float(error.mean / np.sqrt(error.variance))

    def _probability_readout(self) -> Readout:
        return self._cumulative(np.eye(self.outcomes() or 0))

    def _mean_readout(self, scores: Floats | None) -> Readout:
        codes = np.arange(self.outcomes() or 0, dtype=float)
        return self._cumulative((codes if scores is None else scores)[None])

    def _cumulative(self, scores: Floats) -> Readout:
        return Cumulative(self.link_function, scores, self.n_cuts, self.scaled)


@dataclass(frozen=True)
class Binomial(Thresholded):
    """Success has probability ``F(location / scale)``; log scale is a predictor if ``scaled``.

    Without ``trials``, ``y`` is 0 or 1.
    """

    name, aliases = "binomial", ("bernoulli",)
    support = Support.SUCCESSES

    link: str = "logit"
    scaled: bool = False

    @property
    def predictors(self) -> tuple[LinearPredictor, ...]:
        return (LOCATION, LOG_SCALE) if self.scaled else (LOCATION,)

    def with_scale(self) -> Self:
        return replace(self, scaled=True)

    @property
    def canonical(self) -> bool:
        return isinstance(self.link_function, Logit) and not self.scaled

    def constant(self, y: Floats, trials: Floats | None) -> Floats | float:
        if trials is None:
            return 0.0
        y, trials = doubled(y, trials)
        return log_choices(y, trials) + _centre(y, trials)

    @np.errstate(all="ignore")
    def derivatives(
        self,
        y: Floats,
        trials: Floats | None,
        eta: Sequence[Floats],
        order: int,
        wrt: Sequence[int] | None = None,
    ) -> Derivatives:
        y, (z, *log_scale) = aligned(y, trials, eta)
        dtype = y.dtype
        many = trials is not None and largest(trials) > LARGE
        if many:
            y, z, *log_scale = doubled(y, z, *log_scale)
        if trials is not None:
            trials = trials.astype(y.dtype, copy=False) if many or not np.all(trials == 1) else None
        if self.scaled:
            shrink = np.exp(-log_scale[0])
            z = z * shrink
        table = in_one_variable(self.link_function.binomial(z, y, trials, order))
        if self.scaled:
            add_scale(table, [z], shrink, order, 1 in wanted(wrt, 2))
        if trials is not None and many:
            table[()] -= _centre(y, trials)
        return as_derivatives(table, dtype)

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        total = (
            1.0 if trials is None else np.average(np.broadcast_to(trials, y.shape), weights=weight)
        )
        half = 0.5 / len(y)
        share = (np.average(y, weights=weight) + half) / (total + 2 * half)
        return self.predictors_for(np.array([1 - share, share]))

    def predictors_for(self, probabilities: Floats) -> Floats:
        location = self.link_function(probabilities[1])
        return np.array([location, np.zeros_like(location)][: self.n_predictors])

    def mean(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return _count(trials) * self.link_function.inverse(self._standardised(eta))

    def mean_slopes(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        z = self._standardised(eta)
        slope = _count(trials) * self.link_function.slope(z)
        return np.stack([slope * np.exp(-eta[1]), -slope * z] if self.scaled else [slope])

    def variance(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return self.mean(eta, trials) * self.link_function.survival(self._standardised(eta))

    def draw(
        self, eta: Sequence[Floats], trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        count = np.asarray(_count(trials)).astype(np.int64)
        return np.asarray(rng.binomial(count, self.mean(eta)), dtype=float)

    def saturated(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        count = np.asarray(_count(trials), dtype=float)
        return log_choices(y, count) + _best_kernel(y, count)

    def outcomes(self, trials: Floats | None = None) -> int:
        return int(np.max(_count(trials))) + 1

    def typical_responses(
        self, y: Floats, trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        return self.draw([np.zeros(len(y))] * self.n_predictors, trials, rng)

    def cdf(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        count = np.asarray(_count(trials)).astype(np.int64)
        return np.where(y < 0, 0, bdtr(np.clip(y, 0, count), count, self.mean(eta)))

    def residuals(
        self, kind: str, eta: Sequence[Floats], y: Floats, trials: Floats | None
    ) -> Floats:
        link, z = self.link_function, self._standardised(eta)
        return binomial_residuals(kind, y, _count(trials), link.inverse(z), link.survival(z))[None]

    def _standardised(self, eta: Sequence[Floats]) -> Floats:
        return eta[0] * np.exp(-eta[1]) if self.scaled else eta[0]


def binomial_residuals(
    kind: str, y: Floats, trials: Floats | float, p: Floats, q: Floats
) -> Floats:
    """``p`` and ``q`` are the probabilities of success and of failure, each with all its digits."""
    p, q = np.maximum(p, LEAST_VARIANCE), np.maximum(q, LEAST_VARIANCE)
    share = y / np.maximum(trials, 1)
    difference = share * q - (1 - share) * p
    if kind == "pearson":
        return difference * np.sqrt(trials / (p * q))
    if kind == "deviance":
        half = xlogy(share, share / p) + xlogy(1 - share, (1 - share) / q)
        return np.sign(difference) * np.sqrt(2 * trials * np.maximum(half, 0))
    # By symmetry the rarer outcome may be counted, which keeps the digits.
    rare = np.where(p < q, share, 1 - share)
    change = betainc(2 / 3, 2 / 3, rare) - betainc(2 / 3, 2 / 3, np.minimum(p, q))
    change *= np.where(p < q, 1, -1) * beta(2 / 3, 2 / 3)
    return np.sqrt(trials) * change / (p * q) ** (1 / 6)


def _count(trials: Floats | None) -> Floats | float:
    return 1.0 if trials is None else trials


def log_choices(y: Floats, trials: Floats) -> Floats:
    return -np.log1p(trials) - betaln(y + 1, trials - y + 1)


def _best_kernel(y: Floats, trials: Floats) -> Floats:
    total = np.maximum(trials, 1)
    return xlogy(y, y / total) + xlogy(trials - y, (trials - y) / total)


def _centre(y: Floats, trials: Floats) -> Floats | float:
    """What moves to the constant where there are many trials, so that the rest stays small."""
    return _best_kernel(y, trials) * (trials > LARGE) if largest(trials) > LARGE else 0.0
