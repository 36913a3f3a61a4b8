"""Links, and the error distributions behind binary and ordinal responses."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

from lvmodels.arrays import Bools, Floats
from lvmodels.families import special
from lvmodels.families.calculus import (
    Table,
    add_to,
    compose,
    exp_limit,
    in_one_variable,
    keys,
    largest,
    smallest,
)
from lvmodels.families.declarations import Range


class Interval(NamedTuple):
    """The cuts beside each observed category. Those that do not exist are zero."""

    lower: Floats
    upper: Floats
    has_lower: Bools
    has_upper: Bools

    @property
    def gap(self) -> Floats:
        return np.where(self.has_lower & self.has_upper, self.upper - self.lower, np.inf)

    def log_gap_factor(self, order: int) -> Table:
        """The table of ``log(1 - exp(lower - upper))``; the cuts are variables 1 and 2."""
        series = special.log_one_minus_exp(self.gap, order)
        return {key: (-1) ** key.count(1) * series[len(key)] for key in [(), *keys((1, 2), order)]}


class Link(ABC):
    """A function that takes a mean to its predictor."""

    range: Range  # of the mean
    #: The exponential of an effect is a ratio of odds, rates or hazards.
    gives_ratios = False
    attenuation = math.inf  # as in `Family.attenuation`

    @abstractmethod
    def __call__(self, mean: Floats) -> Floats: ...

    @abstractmethod
    def inverse(self, z: Floats) -> Floats: ...

    @abstractmethod
    def slope(self, z: Floats) -> Floats:
        """The derivative of `inverse`."""


class Identity(Link):
    range = Range.REAL

    def __call__(self, mean: Floats) -> Floats:
        return mean

    def inverse(self, z: Floats) -> Floats:
        return z + 0.0

    def slope(self, z: Floats) -> Floats:
        return np.ones(np.shape(z))


class Log(Link):
    range, gives_ratios = Range.POSITIVE, True

    def __call__(self, mean: Floats) -> Floats:
        return np.log(mean)

    def inverse(self, z: Floats) -> Floats:
        return np.exp(z)

    slope = inverse


class CdfLink(Link):
    """Its inverse is a distribution function F, and its slope that distribution's density.

    Locations have the full shape and are left unchanged.
    """

    range = Range.PROPORTION
    mean, variance = 0.0, 1.0  # of F

    @property
    def mirrored(self) -> "CdfLink":
        """The distribution of minus the error, ``1 - F(-z)``: the same, if it is symmetric."""
        return self

    def survival(self, z: Floats) -> Floats:
        return self.inverse(-z)

    @abstractmethod
    def binomial(self, z: Floats, y: Floats, trials: Floats | None, order: int) -> list[Floats]:
        """The series of ``y log F(z) + (trials - y) log(1 - F(z))``."""

    @abstractmethod
    def interval(self, location: Floats, cuts: Interval, order: int, by_cuts: bool) -> Table:
        """The table of ``log(F(upper - location) - F(lower - location))``.

        Its variables are the location and, at least if ``by_cuts``, the lower and the upper cut.
        """


class Logit(CdfLink):
    variance, gives_ratios = math.pi**2 / 3, True
    attenuation = (15 * math.pi / 16) ** 2 / 3  # the variance of the nearest normal curve

    def inverse(self, z: Floats) -> Floats:
        return expit(z)

    def slope(self, z: Floats) -> Floats:
        return expit(z) * expit(-z)

    def __call__(self, mean: Floats) -> Floats:
        return logit(mean)

    def binomial(self, z: Floats, y: Floats, trials: Floats | None, order: int) -> list[Floats]:
        # Counting the rarer outcome keeps the digits of probabilities near 1.
        if trials is None:
            sign, count = 1 - 2 * y, None
        else:
            sign, count = np.copysign(1, trials - 2 * y), np.minimum(y, trials - y)
        z = z * sign
        value, *shares = special.logistic(z, order)
        value *= -1 if trials is None else -trials
        if count is not None:
            z *= count
            value += z
        if order == 0:
            return [value]
        slope, other = shares
        skew = np.subtract(other, slope, out=z) if order > 2 else z
        slope *= -1 if trials is None else -trials
        series = [value, slope]
        if order > 1:
            other *= slope
            series.append(other)
        if order > 2:
            skew *= other
            skew *= sign
            series.append(skew)
        if count is not None:
            slope += count
        slope *= sign
        return series

    def interval(self, location: Floats, cuts: Interval, order: int, by_cuts: bool) -> Table:
        # The probability is F(upper - location) (1 - F(lower - location)) (1 - exp(lower - upper)).
        log_total, *shares = self._beyond_cuts(location, cuts, order)
        gap = cuts.log_gap_factor(order if by_cuts else 0)
        table: Table = {(): np.subtract(gap.pop(()), log_total, out=log_total)}
        if order == 0:
            return table
        below, not_below, above, not_above = shares
        table[0,] = below - above
        # Successive derivatives of log(1 + exp(z)) at each cut.
        lower, upper = [below], [above]
        if order > 1:
            lower.append(below * not_below)
            upper.append(above * not_above)
            table[0, 0] = -lower[1]
            table[0, 0] -= upper[1]
        if order > 2:
            for side, other in ((lower, not_below), (upper, not_above)):
                other -= side[0]
                other *= side[1]
                side.append(other)
            table[0, 0, 0] = lower[2] - upper[2]
        for key, term in gap.items():
            if 1 not in key:
                table[key] = term + upper[len(key) - 1] if len(key) % 2 else term - upper[1]
            else:
                table[key] = term if 2 in key else term - lower[len(key) - 1]
        if by_cuts and order > 2:
            table[0, 0, 1], table[0, 1, 1] = -lower[2], lower[2]
            table[0, 0, 2], table[0, 2, 2] = upper[2], -upper[2]
        if by_cuts and order > 1:
            table[0, 1], table[0, 2] = lower[1], upper[1]
        return table

    @staticmethod
    def _beyond_cuts(location: Floats, cuts: Interval, order: int) -> list[Floats]:
        """Minus the log of the two F factors; the mass below the lower cut and its complement;
        and the same above the upper cut."""
        reach = max(largest(location), -smallest(location))
        reach += max(largest(np.abs(cuts.lower)), largest(np.abs(cuts.upper)))
        if reach > exp_limit(location):
            low = special.logistic(np.where(cuts.has_lower, cuts.lower, -np.inf) - location, order)
            high = special.logistic(location - np.where(cuts.has_upper, cuts.upper, np.inf), order)
            return [low[0] + high[0], *low[1:], *high[1:]]
        above = np.exp(location)
        below = (np.exp(cuts.lower) * cuts.has_lower) / above
        above *= np.exp(-cuts.upper) * cuts.has_upper
        not_below, not_above = below + 1, above + 1
        log_total = np.log(not_below * not_above)
        if order == 0:
            return [log_total]
        below *= np.divide(1, not_below, out=not_below)
        above *= np.divide(1, not_above, out=not_above)
        return [log_total, below, not_below, above, not_above]


class Probit(CdfLink):
    attenuation = 1.0
    _NO_CUT = 1e9  # infinite for every purpose, but zero times it is zero

    def inverse(self, z: Floats) -> Floats:
        return ndtr(z)

    def slope(self, z: Floats) -> Floats:
        return special.normal_density(z)

    def __call__(self, mean: Floats) -> Floats:
        return ndtri(mean)

    def binomial(self, z: Floats, y: Floats, trials: Floats | None, order: int) -> list[Floats]:
        if trials is None:
            sign = 2 * y - 1
            series = special.log_normal_cdf(z * sign, order)
        else:
            # One call of Phi, in the lower tail, gives both outcomes' probabilities in full.
            sign = np.copysign(1, z)
            z = z * sign
            likelier = sign * (y - trials / 2)
            likelier += trials / 2
            rarer = trials - likelier
            negative = -z
            tail, density = ndtr(negative), special.normal_density(z) if order else None
            series = special.log_normal_cdf(z, order, 1 - tail, density)
            for n, term in enumerate(special.log_normal_cdf(negative, order, tail, density)):
                series[n] *= likelier
                term *= rarer
                (np.subtract if n % 2 else np.add)(series[n], term, out=series[n])
        for term in series[1::2]:
            term *= sign
        return series

    def interval(self, location: Floats, cuts: Interval, order: int, by_cuts: bool) -> Table:
        lower = np.where(cuts.has_lower, cuts.lower, -self._NO_CUT) - location
        upper = np.where(cuts.has_upper, cuts.upper, self._NO_CUT) - location
        # Reflect each interval into the lower tail, where Phi keeps its digits.
        sign = np.copysign(1, -(lower + upper))
        mass = ndtr(sign * upper)
        mass -= ndtr(sign * lower)
        mass *= sign
        table: Table = {(): np.log(mass)}
        if order:
            for cut, z, slope in ((1, lower, -mass), (2, upper, mass)):
                np.divide(special.normal_density(z), slope, out=slope)
                for n, term in enumerate(special.normal_slopes(z, slope, order), 1):
                    table[(cut,) * n] = term
        if order > 1:
            table[1, 2] = -table[1,] * table[2,]
        if order > 2:
            table[1, 1, 2] = table[1, 2] * (-2 * table[1,] - lower)
            table[1, 2, 2] = table[1, 2] * (-2 * table[2,] - upper)
        start = special.normal_tail_start(location)
        if smallest(upper) < start:
            self._mend_tail(table, upper < start, upper, lower, 1, order)
        if largest(lower) > -start:
            self._mend_tail(table, lower > -start, lower, upper, -1, order)
        # Raising the location lowers both cuts.
        for key in sorted(keys((0, 1, 2), order), key=lambda key: key.count(0)):
            if key[0] == 0:
                table[key] = -table[tuple(sorted((*key[1:], 1)))]
                table[key] -= table[tuple(sorted((*key[1:], 2)))]
        return table

    @staticmethod
    def _mend_tail(
        table: Table, where: Bools, near: Floats, far: Floats, sign: int, order: int
    ) -> None:
        """Recompute, from logarithms, the intervals that lie far out in one tail."""
        logs = []
        for z, cut in zip((near, far), (2, 1)[::sign], strict=True):
            series = special.log_normal_tail(sign * z[where])[: order + 1]
            logs.append(in_one_variable([sign**n * term for n, term in enumerate(series)], cut))
        gap = {key: -term for key, term in logs[1].items()}
        add_to(gap, logs[0])
        exact = compose(special.log_one_minus_exp(gap[()], order), gap, (1, 2))
        add_to(exact, logs[0])
        for key, term in exact.items():
            table[key][where] = term


class CLogLog(CdfLink):
    """F(z) = 1 - exp(-exp(z))."""

    mean, gives_ratios = -np.euler_gamma, True
    variance = attenuation = math.pi**2 / 6
    _SERIES_BELOW = -9.0  # log F cancels from here down, and three terms of its series are exact

    @property
    def mirrored(self) -> CdfLink:
        return CDF_LINKS["loglog"]

    @np.errstate(over="ignore")
    def inverse(self, z: Floats) -> Floats:
        return -np.expm1(-np.exp(z))

    @np.errstate(over="ignore")
    def survival(self, z: Floats) -> Floats:
        return np.exp(-np.exp(z))

    @np.errstate(over="ignore")
    def slope(self, z: Floats) -> Floats:
        return np.exp(z - np.exp(z))

    def __call__(self, mean: Floats) -> Floats:
        return np.log(-np.log1p(-mean))

    def binomial(self, z: Floats, y: Floats, trials: Floats | None, order: int) -> list[Floats]:
        failures = (1 if trials is None else trials) - y
        hazard = np.exp(z)
        series = self.log_cdf(z, hazard, order)
        if largest(z) > exp_limit(z):
            hazard = np.where(failures > 0, hazard, 0)
        hazard *= failures
        for term in series:
            term *= y
            term -= hazard
        return series

    def interval(self, location: Floats, cuts: Interval, order: int, by_cuts: bool) -> Table:
        # Survive to the lower cut, then fail under the hazard between the cuts, which is exp(z).
        variables = (0, 1, 2) if by_cuts else (0,)
        inner = cuts.log_gap_factor(order if by_cuts else 0)
        z = (cuts.upper + inner[()]) - location
        inner[0,] = np.array(-1, dtype=z.dtype)
        if by_cuts and order:
            inner[2,] += 1
        series = self.log_cdf(z, np.exp(z), order)
        for term in series:
            term *= cuts.has_upper
        table = compose(series, inner, variables)
        hazard = np.exp(np.where(cuts.has_lower, cuts.lower, -np.inf) - location)
        for key, term in table.items():
            if 2 not in key:
                (np.add if key.count(0) % 2 else np.subtract)(term, hazard, out=term)
        return table

    def log_cdf(self, z: Floats, hazard: Floats, order: int) -> list[Floats]:
        """The series of log F, given ``hazard = exp(z)``."""
        certain = hazard > exp_limit(z) if largest(hazard) > exp_limit(z) else None
        if certain is not None:
            hazard = np.minimum(hazard, exp_limit(z))
        odds = np.expm1(hazard)
        series = [np.log(odds / (odds + 1))]
        if order:
            slope = np.divide(hazard, odds, out=odds)
            series.append(slope)
        if order > 1:
            fall = 1 - hazard
            fall -= slope
            series.append(slope * fall)
        if order > 2:
            fall -= slope
            fall *= series[2]
            fall -= slope * hazard
            series.append(fall)
        if certain is not None:
            for term in series:
                term *= ~certain
        if smallest(z) < self._SERIES_BELOW:
            far = z < self._SERIES_BELOW
            small = hazard[far]
            leading: list[Floats | int] = [z[far], 1, 0, 0]
            for n, term in enumerate(series):
                term[far] = leading[n] - small / 2 + 2**n / 24 * small * small
        return series


class LogLog(CdfLink):
    """F(z) = exp(-exp(-z))."""

    mean = np.euler_gamma
    variance = attenuation = CLogLog.variance

    @property
    def mirrored(self) -> CdfLink:
        return CDF_LINKS["cloglog"]

    def inverse(self, z: Floats) -> Floats:
        return self.mirrored.survival(-z)

    def survival(self, z: Floats) -> Floats:
        return self.mirrored.inverse(-z)

    def slope(self, z: Floats) -> Floats:
        return self.mirrored.slope(-z)

    def __call__(self, mean: Floats) -> Floats:
        return -np.log(-np.log(mean))

    def binomial(self, z: Floats, y: Floats, trials: Floats | None, order: int) -> list[Floats]:
        series = self.mirrored.binomial(-z, (1 if trials is None else trials) - y, trials, order)
        for term in series[1::2]:
            term *= -1
        return series

    def interval(self, location: Floats, cuts: Interval, order: int, by_cuts: bool) -> Table:
        turned = Interval(-cuts.upper, -cuts.lower, cuts.has_upper, cuts.has_lower)
        table = {}
        for key, term in self.mirrored.interval(-location, turned, order, by_cuts).items():
            if len(key) % 2:
                term *= -1
            table[tuple(sorted((0, 2, 1)[variable] for variable in key))] = term
        return table


CDF_LINKS: dict[str, CdfLink] = {
    "logit": Logit(),
    "probit": Probit(),
    "cloglog": CLogLog(),
    "loglog": LogLog(),
}
_LINKS: dict[str, Link] = {"identity": Identity(), "log": Log(), **CDF_LINKS}


def link_named(name: str) -> Link:
    return _LINKS[name]
