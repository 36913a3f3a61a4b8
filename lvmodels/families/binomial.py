"""Binary responses and counts of successes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.special import betaln, xlogy

from lvmodels.arrays import Floats
from lvmodels.families.base import Derivatives, Family
from lvmodels.families.calculus import (
    LARGE,
    add_scale,
    aligned,
    as_derivatives,
    doubled,
    in_one_variable,
    largest,
    wanted,
)
from lvmodels.families.links import link_named


@dataclass(frozen=True)
class Binomial(Family):
    """Success has probability ``F(location / scale)``; log scale is a predictor if ``scaled``.

    Without ``trials``, ``y`` is 0 or 1.
    """

    name: ClassVar[str] = "binomial"
    link: str = "logit"
    scaled: bool = False

    def __post_init__(self) -> None:
        link_named(self.link)

    @property
    def n_predictors(self) -> int:
        return 1 + self.scaled

    def constant(self, y: Floats, trials: Floats | None) -> Floats | float:
        if trials is None:
            return 0.0
        y, trials = doubled(y, trials)
        return _log_choices(y, trials) + _centre(y, trials)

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
        table = in_one_variable(link_named(self.link).binomial(z, y, trials, order))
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
        return np.array([link_named(self.link).quantile(share), 0.0][: self.n_predictors])

    def mean(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return _count(trials) * link_named(self.link).cdf(self._standardised(eta))

    def mean_slopes(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        z = self._standardised(eta)
        slope = _count(trials) * link_named(self.link).density(z)
        return np.stack([slope * np.exp(-eta[1]), -slope * z] if self.scaled else [slope])

    def variance(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return self.mean(eta, trials) * link_named(self.link).survival(self._standardised(eta))

    def draw(
        self, eta: Sequence[Floats], trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        count = np.asarray(_count(trials)).astype(np.int64)
        return np.asarray(rng.binomial(count, self.mean(eta)), dtype=float)

    def saturated(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        count = np.asarray(_count(trials), dtype=float)
        return _log_choices(y, count) + _best_kernel(y, count)

    def outcomes(self, trials: Floats | None = None) -> int:
        return int(np.max(_count(trials))) + 1

    def error_variance(self, eta: Sequence[Floats] | None = None) -> Floats | float | None:
        variance = link_named(self.link).variance
        return variance * np.exp(2 * eta[1]) if self.scaled and eta is not None else variance

    def _standardised(self, eta: Sequence[Floats]) -> Floats:
        return eta[0] * np.exp(-eta[1]) if self.scaled else eta[0]


def _count(trials: Floats | None) -> Floats | float:
    return 1.0 if trials is None else trials


def _log_choices(y: Floats, trials: Floats) -> Floats:
    return -np.log1p(trials) - betaln(y + 1, trials - y + 1)


def _best_kernel(y: Floats, trials: Floats) -> Floats:
    total = np.maximum(trials, 1)
    return xlogy(y, y / total) + xlogy(trials - y, (trials - y) / total)


def _centre(y: Floats, trials: Floats) -> Floats | float:
    """What moves to the constant where there are many trials, so that the rest stays small."""
    return _best_kernel(y, trials) * (trials > LARGE) if largest(trials) > LARGE else 0.0
