"""Zeros with a regression of their own: inflation and hurdles."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import expit, log_expit, logit

from lvmodels.arrays import Bools, Floats
from lvmodels.families import special
from lvmodels.families.base import LEAST_VARIANCE, Family
from lvmodels.families.calculus import (
    Derivatives,
    aligned,
    as_derivatives,
    compose,
    smallest,
    wanted,
)
from lvmodels.families.counts import CountFamily
from lvmodels.families.declarations import LinearPredictor, Role, Support
from lvmodels.families.links import Logit
from lvmodels.families.readouts import Readout, inverse_link
from lvmodels.families.truncated import Truncated
from lvmodels.families.wrapper import Wrapper, table_of

# Near 0 or 1, the likelihood is too flat in the log-odds of inflation to steer by.
_LEAST_START, _MOST_START, _START_STEPS = 0.03, 0.9, 4
# With odds above exp(this) that a zero is structural, it is so to the last digit.
_SURE_SINGLE, _SURE_DOUBLE = 25.0, 50.0
# Below this log-density a product of three of its derivatives may overflow.
_OVERFLOWING = -1e10


@dataclass(frozen=True)
class ExtraZeros(Wrapper):
    """The response is 0 with the log-odds of the last predictor, and otherwise from `rest`."""

    rough_start = True

    @property
    @abstractmethod
    def rest(self) -> Family: ...

    def check(self, y: Floats | None, given: Sequence[Floats], subject: str, fitting: bool) -> None:
        if fitting and y is not None and not y.any():
            raise ValueError(f"{subject} has only zeros. It needs other values too; leave it out.")

    def mean(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return expit(-eta[-1]) * self.rest.mean(eta[:-1], trials)

    def mean_slopes(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        *eta, log_odds = np.broadcast_arrays(*eta)
        by_odds = -expit(log_odds) * self.rest.mean(eta, trials)
        return expit(-log_odds) * np.stack([*self.rest.mean_slopes(eta, trials), by_odds])

    def variance(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        between = expit(eta[-1]) * self.rest.mean(eta[:-1], trials) ** 2
        return expit(-eta[-1]) * (self.rest.variance(eta[:-1], trials) + between)

    def effective_variance(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return expit(-eta[-1]) * self.rest.effective_variance(eta[:-1], trials)

    def cdf(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        return expit(eta[-1]) * (y >= 0) + expit(-eta[-1]) * self.rest.cdf(y, trials, eta[:-1])

    def below(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        return super().below(y, trials, eta) * (y > 0)

    def draw(
        self, eta: Sequence[Floats], trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        *eta, log_odds = np.broadcast_arrays(*eta)
        y = self.rest.draw(eta, trials, rng)
        return y * (rng.random(y.shape) >= expit(log_odds))

    def typical_responses(
        self, y: Floats, trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        return self.rest.typical_responses(y, trials, rng) * rng.integers(2, size=len(y))

    def saturated(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        """The share of zeros is held, as a dispersion is, but for a zero."""
        best = self.rest.saturated(np.where(y > 0, y, 1), trials, eta[:-1]) + log_expit(-eta[-1])
        return np.where(y > 0, best, 0)

    def residuals(
        self, kind: str, eta: Sequence[Floats], y: Floats, trials: Floats | None
    ) -> Floats:
        """A response above zero has the deviance residual of the rest."""
        if kind != "deviance":
            return super().residuals(kind, eta, y, trials)
        sign = np.where(y > 0, np.sign(y - self.rest.mean(eta[:-1], trials)), -1)
        return (sign * np.sqrt(self.deviance(y, trials, eta)))[None]

    def _zero_contrasts(self, y: Floats) -> list[tuple[Floats, Bools]]:
        odds = np.eye(self.n_predictors)[-1]
        return [(odds, y == 0), (-odds, y > 0)]

    def _mean_readout(self, scores: Floats | None) -> Readout:
        return _Thinned(self.rest.readout("mean"), super()._mean_readout(scores))


@dataclass(frozen=True)
class Inflated(ExtraZeros):
    """A structural zero, or else a response from ``inner``, which may be 0 too."""

    argument, adjective = "inflation", "zero-inflated"
    adds = (LinearPredictor("inflate", Role.AUXILIARY, "inflation"),)

    @classmethod
    def takes(cls, family: Family) -> bool:
        return family.support in (Support.COUNTS, Support.SUCCESSES)

    @property
    def rest(self) -> Family:
        return self.inner

    @property
    def limit(self) -> Family:
        return self.inner

    @property
    def optional(self) -> int:
        return self.n_predictors - 1

    def describe(self, sources: Mapping[str, Any]) -> str:
        return "inflate is the log-odds of a structural zero"

    @np.errstate(all="ignore")
    def derivatives(
        self,
        y: Floats,
        trials: Floats | None,
        eta: Sequence[Floats],
        order: int,
        wrt: Sequence[int] | None = None,
    ) -> Derivatives:
        # With l the inner log-density and g the log-odds, it is l - softplus(g), and for a zero
        # also softplus(g - l). There l is the whole of log P(0), which has no constant.
        y, eta = aligned(y, trials, eta)
        log_odds, last, zero = eta[-1], len(eta) - 1, (y == 0).astype(y.dtype)
        inner = table_of(self.inner, y, trials, eta, order, wrt)
        log_total, *shares = special.logistic(log_odds, order)
        sure = _SURE_SINGLE if y.dtype == np.float32 else _SURE_DOUBLE
        least = np.where(zero, log_odds - sure, -np.inf)
        value = np.maximum(inner[()], least)
        odds = log_odds - value
        np.exp(np.minimum(odds, sure, out=odds), out=odds)
        odds *= zero
        total = odds + 1
        value += np.log(total)
        value -= log_total
        if not order:
            return Derivatives(value)

        # The posterior probabilities that the response is structural, and that it is not.
        structural = np.divide(odds, total, out=odds)
        ordinary = np.divide(inner[()] >= least, total, out=total)
        if smallest(inner[()]) < _OVERFLOWING:
            inner = {key: np.where(ordinary > 0, term, 0) for key, term in inner.items()}
        series = [value, ordinary]
        if order > 1:
            series.append(structural * ordinary)
        if order > 2:
            series.append(series[2] * (structural - ordinary))
        variables = wanted(wrt, len(eta))
        table = compose(series, inner | {(last,): np.array(-1, y.dtype)}, variables)
        if last in variables:
            p, q = shares
            table[last,] = np.subtract(structural, p, out=structural)
            if order > 1:
                table[last, last] -= p * q
            if order > 2:
                table[last, last, last] -= p * q * (q - p)
        return as_derivatives(table, y.dtype)

    def effective_variance(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        """Not knowing which zeros are structural loses a share of the inner information."""
        log_zero, slope = self.inner._log_density(np.zeros(1), trials, eta[:-1], 1)[:2]
        slope = slope / np.maximum(self.inner.mean_slopes(eta[:-1], trials)[0], LEAST_VARIANCE)
        lost = np.exp(log_zero) * expit(eta[-1] - log_zero) * slope**2
        lost *= self.inner.effective_variance(eta[:-1], trials)
        return super().effective_variance(eta, trials) / np.maximum(1 - lost, LEAST_VARIANCE)

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        """A few steps of EM, from the guess that half of the zeros are structural."""
        weight = np.ones(len(y)) if weight is None else weight
        structural = 0.5 * (y == 0)
        for _ in range(_START_STEPS):
            share = np.clip(np.average(structural, weights=weight), _LEAST_START, _MOST_START)
            eta = self.inner.start(y, trials, weight * (1 - structural))
            log_zero = self.inner.log_density(np.zeros(1), trials, list(eta))
            structural = expit(logit(share) - log_zero) * (y == 0)
        return np.append(eta, logit(share))

    def monotone_contrasts(self, y: Floats, trials: Floats | None) -> list[tuple[Floats, Bools]]:
        inner = self.inner.monotone_contrasts(y, trials)
        return [(np.append(own, 0), bound) for own, bound in inner] + self._zero_contrasts(y)


@dataclass(frozen=True)
class Hurdle(ExtraZeros):
    """A zero, or else a positive response: a truncated count, or an amount as it is."""

    argument, adjective = "hurdle", "hurdle"
    adds = (LinearPredictor("hurdle", Role.AUXILIARY, "hurdle"),)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "log_concave", self.rest.log_concave)
        if self.inner.continuous:
            object.__setattr__(self, "support", Support.NOT_NEGATIVE)

    @classmethod
    def takes(cls, family: Family) -> bool:
        return family.support is Support.POSITIVE or Truncated.takes(family)

    @cached_property
    def rest(self) -> Family:
        return Truncated(self.inner) if isinstance(self.inner, CountFamily) else self.inner

    def check(self, y: Floats | None, given: Sequence[Floats], subject: str, fitting: bool) -> None:
        if not fitting or y is None:
            return
        if y.all():
            other = (
                "" if self.inner.continuous else " If no zero could be seen, use truncated=True."
            )
            raise ValueError(
                f"{subject} has no zeros, so hurdle= has nothing to model. Leave it out.{other}"
            )
        super().check(y, given, subject, fitting)
        self.rest.check(y[y > 0], given, subject, fitting)

    def describe(self, sources: Mapping[str, Any]) -> str:
        return "hurdle is the log-odds of a zero"

    def information(self, y: Floats) -> Floats | float:
        return self.rest.information(y + (y == 0))

    def constant(self, y: Floats, trials: Floats | None) -> Floats | float:
        return self.rest.constant(y + (y == 0), trials) * (y > 0)

    @np.errstate(all="ignore")
    def derivatives(
        self,
        y: Floats,
        trials: Floats | None,
        eta: Sequence[Floats],
        order: int,
        wrt: Sequence[int] | None = None,
    ) -> Derivatives:
        y, eta = aligned(y, trials, eta)
        zero, last = y == 0, len(eta) - 1
        # A zero has no part in the rest, whose predictors may then be anything.
        positive = (~zero).astype(y.dtype)
        table = table_of(self.rest, y + zero, trials, [eta[0] * positive, *eta[1:]], order, wrt)
        for term in table.values():
            term *= positive
        own_order = order if last in wanted(wrt, len(eta)) else 0
        value, *series = Logit().binomial(eta[-1], 1 - positive, None, own_order)
        table[()] += value
        table |= {(last,) * n: term for n, term in enumerate(series, 1)}
        return as_derivatives(table, y.dtype)

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        positive = y > 0
        own = None if weight is None else weight[positive]
        rest = (
            self.rest.start(y[positive], None, own)
            if positive.any()
            else [0.0] * (self.n_predictors - 1)
        )
        half = 0.5 / len(y)
        return np.append(
            rest, logit((np.average(~positive, weights=weight) + half) / (1 + 2 * half))
        )

    def monotone_contrasts(self, y: Floats, trials: Floats | None) -> list[tuple[Floats, Bools]]:
        rest = self.rest.monotone_contrasts(y, trials)
        return [(np.append(own, 0), bound & (y > 0)) for own, bound in rest] + self._zero_contrasts(
            y
        )


@dataclass(frozen=True)
class _Thinned(Readout):
    """A mean times the probability of no structural zero, whose log-odds is the last predictor."""

    rest: Readout
    general: Readout  # the same by quadrature, for when the two factors are not independent

    def at(self, eta: Sequence[Floats]) -> Floats:
        return self.general.at(eta)

    def averaged(self, eta: Floats, derivatives: bool) -> tuple[Floats, Floats | None]:
        if (eta[:-1, 1:].any(axis=(0, 2)) & eta[-1, 1:].any(axis=1)).any():
            return self.general.averaged(eta, derivatives)
        mean, by_rest = self.rest.averaged(eta[:-1], derivatives)
        share, by_odds = inverse_link(Logit()).averaged(-eta[-1:], derivatives)
        if by_rest is None or by_odds is None:
            return mean * share, None
        return mean * share, np.concatenate([by_rest * share, -by_odds * mean], axis=1)

    def limits(self, mean: Floats, reach: Floats) -> Floats:
        return self.general.limits(mean, reach)
