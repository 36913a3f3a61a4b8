"""Normal responses that are seen only between limits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import ndtr

from lvmodels.arrays import Bools, Floats
from lvmodels.families import special
from lvmodels.families.base import Family
from lvmodels.families.calculus import (
    NEEDS_DOUBLE,
    Derivatives,
    add_scale,
    aligned,
    as_derivatives,
    in_one_variable,
    wanted,
)
from lvmodels.families.declarations import NO_LIMIT, LinearPredictor, Role
from lvmodels.families.readouts import Readout, limits_within
from lvmodels.families.wrapper import Wrapper
from lvmodels.text import label_text

_LOWER, _UPPER = (LinearPredictor(name, Role.GIVEN, "censored") for name in ("lower", "upper"))
_FAR = 30.0  # in SDs: a limit further off adds nothing, and its tail still has digits


@np.errstate(over="ignore")
def _same_in_single_precision(y: Floats, limit: Floats) -> Bools:
    """Whether one is the other rounded: a column in single precision holds 0.1 as a little more."""
    y, limit = np.broadcast_arrays(y, limit)
    same = np.asarray((y.astype(np.float32) == limit) & (y != limit))
    # A limit such as 1e9 is held exactly as it is written, so its neighbours are other numbers.
    same[same] = limit[same].astype(np.float32).astype(str).astype(float) != limit[same]
    return same | (y == limit.astype(np.float32))


@dataclass(frozen=True)
class Censored(Wrapper):
    """A normal response, moved to a limit that it passes. The limits are given predictors."""

    argument, adjective, adds = "censored", "censored", (_LOWER, _UPPER)
    log_concave = True

    ends: tuple[float, float] = (-np.inf, np.inf)  # the limits that all rows share

    @classmethod
    def read(cls, value: Any) -> dict[str, Any]:
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise ValueError(
                f"censored={value!r} must be a pair (lower, upper) of numbers, columns or None, "
                "as in censored=(0, None)."
            )
        limits = {
            predictor.name: limit
            for predictor, limit, endless in zip(cls.adds, value, (-np.inf, np.inf), strict=True)
            if not (limit is None or (isinstance(limit, float) and limit == endless))
        }
        if not limits:
            raise ValueError(f"censored={value!r} has no limit. Give one, or leave it out.")
        return limits

    @classmethod
    def takes(cls, family: Family) -> bool:
        return family.normal

    @classmethod
    def around(cls, inner: Family, sources: Mapping[str, Any]) -> Self:
        numbers = {name: one for name, one in sources.items() if not isinstance(one, str)}
        ends = numbers.get(_LOWER.name, -np.inf), numbers.get(_UPPER.name, np.inf)
        return replace(super().around(inner, sources), ends=ends)

    def check(self, y: Floats | None, given: Sequence[Floats], subject: str, fitting: bool) -> None:
        lower, upper = np.broadcast_arrays(*self._limits(given))
        if (crossed := np.flatnonzero(lower >= upper)).size:
            raise ValueError(
                f"{subject} has the lower limit {lower[crossed[0]]:g} and the upper limit "
                f"{upper[crossed[0]]:g}. Give censored=(lower, upper), with the lower below."
            )
        if fitting and y is not None and ((y <= lower) | (y >= upper)).all():
            raise ValueError(
                f"{subject} is at or past a limit of censored= in every row. Check that the pair "
                "is (lower, upper). If only the side is known, use family='binomial' with "
                "link='probit'."
            )

    def recorded(self, y: Floats, given: Sequence[Floats]) -> Floats:
        limits = self._limits(given)
        for limit in limits:
            y = np.where(_same_in_single_precision(y, limit), limit, y)
        return np.clip(y, *limits)

    def censoring(self, y: Floats, given: Sequence[Floats]) -> Floats | float:
        lower, upper = self._limits(given)
        return np.subtract(y >= upper, y <= lower, dtype=y.dtype)

    @property
    def has_atoms(self) -> bool:
        return True

    def describe(self, sources: Mapping[str, Any]) -> str:
        return ", ".join(f"{side} limit {label_text(limit)}" for side, limit in sources.items())

    def predictor_units(self, y: Floats) -> tuple[float, ...]:
        units = self.inner.predictor_units(y)
        return units + units[:1] * len(self.own)

    def _limits(self, eta: Sequence[Floats]) -> tuple[Any, Any]:
        """The lower and the upper, from a list that ends with the given predictors."""
        given = dict(zip(self.own, eta[-len(self.own) :], strict=True))
        return given.get(_LOWER, -NO_LIMIT), given.get(_UPPER, NO_LIMIT)

    def information(self, y: Floats) -> Floats | float:
        return NEEDS_DOUBLE  # a response may be far from zero, or next to its limit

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
        side, log_sigma = self.censoring(y, eta), eta[1]
        shrink = np.exp(-log_sigma)
        z = eta[0] - y
        z *= shrink
        value = z * z
        value *= -0.5
        value -= log_sigma
        series = [value, -z, np.full_like(z, -1), np.zeros_like(z)][: order + 1]
        # A censored response has the probability Phi(side * z), which has no constant.
        censored = np.broadcast_to(np.not_equal(side, 0), z.shape)
        sign = np.broadcast_to(side, z.shape)[censored]
        tail = special.log_normal_cdf(z[censored] * sign, order)
        tail[0] += special.LOG_ROOT_TWO_PI
        for n, (term, own) in enumerate(zip(series, tail, strict=True)):
            term[censored] = own * sign if n % 2 else own
        table = in_one_variable(series)
        add_scale(table, [z], shrink, order, 1 in wanted(wrt, 2))
        if (1,) in table:
            table[1,] -= side == 0
        return as_derivatives(table, y.dtype)

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        return np.append(self.inner.start(y, trials, weight), np.zeros(len(self.own)))

    def typical_responses(
        self, y: Floats, trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        return self.inner.typical_responses(y, trials, rng)

    def _standardised(self, eta: Sequence[Floats]) -> tuple[Floats, Floats, Floats]:
        """The limits in SDs from the location, and the probability between them."""
        low, high = ((limit - eta[0]) * np.exp(-eta[1]) for limit in self._limits(eta))
        return low, high, np.where(low > 0, ndtr(-low) - ndtr(-high), ndtr(high) - ndtr(low))

    def _moments(self, eta: Sequence[Floats]) -> tuple[Floats, Floats]:
        """They are summed about the nearest possible response, which keeps the tails' digits."""
        (lower, upper), (low, high, inside) = self._limits(eta), self._standardised(eta)
        centre, sigma = np.clip(eta[0], lower, upper), np.exp(eta[1])
        gap, first, last = eta[0] - centre, *map(special.normal_density, (low, high))
        below, above = (lower - centre) * ndtr(low), (upper - centre) * ndtr(-high)
        shift = below + above + gap * inside + sigma * (first - last)
        square = (lower - centre) * below + (upper - centre) * above + gap**2 * inside
        square += 2 * gap * sigma * (first - last) + sigma**2 * (inside + low * first - high * last)
        return np.clip(centre + shift, lower, upper), np.maximum(square - shift**2, 0)

    def mean(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return self._moments(eta)[0]

    def variance(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return self._moments(eta)[1]

    def effective_variance(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        low, high, inside = self._standardised(eta)
        # The information about the location, in units of sigma, gains a term at each limit.
        information = inside + sum(
            special.normal_density(z) * (z + special.normal_density(z) / ndtr(z))
            for z in (np.clip(low, -_FAR, _FAR), np.clip(-high, -_FAR, _FAR))
        )
        return inside**2 * np.exp(2 * eta[1]) / np.maximum(information, np.finfo(float).tiny)

    def mean_slopes(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        low, high, inside = self._standardised(eta)
        by_sigma = np.exp(eta[1]) * (special.normal_density(low) - special.normal_density(high))
        return np.stack([inside, by_sigma, *[0 * inside] * len(self.own)])

    def cdf(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        lower, upper = self._limits(eta)
        return np.where(y >= upper, 1, self.inner.cdf(y, trials, eta) * (y >= lower))

    def below(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        lower, upper = self._limits(eta)
        return np.where(y > upper, 1, self.inner.cdf(y, trials, eta) * (y > lower))

    def draw(
        self, eta: Sequence[Floats], trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        return self.recorded(self.inner.draw(np.broadcast_arrays(*eta), trials, rng), eta)

    def saturated(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        return self.inner.saturated(y, trials, self.of_inner(eta)) * (self.censoring(y, eta) == 0)

    def residuals(
        self, kind: str, eta: Sequence[Floats], y: Floats, trials: Floats | None
    ) -> Floats:
        """A deviance residual has the sign of the latent response's."""
        if kind != "deviance":
            return super().residuals(kind, eta, y, trials)
        side = self.censoring(y, eta)
        sign = np.where(side == 0, np.sign(y - eta[0]), side)
        return (sign * np.sqrt(self.deviance(y, trials, eta)))[None]

    def error_variance(self, eta: Sequence[Floats] | None = None) -> Floats | float | None:
        return self.inner.error_variance(eta)

    @property
    def normal_error(self) -> bool:
        return True

    def _mean_readout(self, scores: Floats | None) -> Readout:
        return _CensoredMean(self)


@dataclass(frozen=True)
class _CensoredMean(Readout):
    """Normal latent variables only add their variance to the error's."""

    family: Censored

    def at(self, eta: Sequence[Floats]) -> Floats:
        return self.family.mean(eta)[None]

    def averaged(self, eta: Floats, derivatives: bool) -> tuple[Floats, Floats | None]:
        error = np.exp(2 * eta[1, 0])
        total = error + np.square(eta[0, 1:]).sum(axis=0)
        wider = [eta[0, 0], np.log(total) / 2, *eta[2:, 0]]
        if not derivatives:
            return self.at(wider), None
        by_mean, by_log_sd, *_ = self.family.mean_slopes(wider)
        slopes = np.zeros((1, *eta.shape))
        slopes[0, 0, 0], slopes[0, 0, 1:] = by_mean, by_log_sd * eta[0, 1:] / total
        slopes[0, 1, 0] = by_log_sd * error / total
        return self.at(wider), slopes

    def limits(self, mean: Floats, reach: Floats) -> Floats:
        return limits_within(*self.family.ends, mean, reach)
