"""Special functions with their first derivatives, accurate in the tails.

A *series* is a list: a function's value, then its successive derivatives.
"""

import math
from functools import cache

import numpy as np
from scipy.special import digamma, expit, gammaln, ndtr, ndtri

from lvmodels.arrays import Floats, Ints
from lvmodels.families.calculus import exp_limit, largest, smallest

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)

# Stirling's series in 1/x, 1/x^3, ...; from `_STIRLING_FROM` on it is exact to rounding.
_STIRLING = np.array([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156])
_STIRLING_FROM = 12
# Beyond this log x the formula's error is zero or straight, to rounding. Between the knots, Taylor
# series of these degrees leave less than rounding in it, and 1e-4 or 1e-7 in a derivative.
_TABLE_REACH, _KNOTS_PER_UNIT, _SINGLE_DEGREE, _DOUBLE_DEGREE = 40, 256, 2, 5
# The same for rising factorials, whose table has knots for each count, and so fewer.
_RISING_KNOTS, _RISING_DEGREES, MOST_TABULATED_COUNT = 64, (3, 5), 64


def logistic(z: Floats, order: int, relative: bool = False) -> list[Floats]:
    """``log(1 + exp(z))``, then unless ``order`` is 0 ``expit(z)`` and ``expit(-z)``.

    A logarithm near zero keeps its relative precision only if ``relative``, which is slower.
    """
    if largest(z) > exp_limit(z):
        return [np.logaddexp(0, z), expit(z), expit(-z)][: 3 if order else 1]
    odds = np.exp(z)
    total = odds + 1
    log_total = np.log1p(odds) if relative else np.log(total)
    if order == 0:
        return [log_total]
    odds /= total
    return [log_total, odds, np.divide(1, total, out=total)]


def log_one_minus_exp(gap: Floats, order: int) -> list[Floats]:
    """The series of ``log(1 - exp(-gap))``. An infinite gap gives zeros; a negative one, NaN."""
    mass = -np.expm1(-gap)
    series = [np.log(mass)]
    if order:
        slope = np.exp(-gap) / mass
        curvature = -slope / mass
        series += [slope, curvature, -curvature * (1 + 2 * slope)][:order]
    return series


def normal_density(z: Floats) -> Floats:
    exponent = z * z
    exponent *= -0.5
    exponent -= LOG_ROOT_TWO_PI
    return np.exp(exponent)


def normal_quantile_within(lower: Floats, upper: Floats, rng: np.random.Generator) -> Floats:
    """At a random probability between the two. Rounding near 1 limits it to 8.2, in both tails."""
    least = np.finfo(float).epsneg
    return ndtri(np.clip(lower + (upper - lower) * rng.random(upper.shape), least, 1 - least))


def normal_tail_start(z: Floats) -> float:
    """Below this, the usual formulas for the derivatives of log Phi lose their digits."""
    return -5.0 if z.dtype == np.float32 else -12.0


def normal_slopes(z: Floats, slope: Floats, order: int) -> list[Floats]:
    """Derivatives of the log of a normal probability by one of its limits, from the first."""
    slopes = [slope]
    if order > 1:
        fall = -z
        fall -= slope
        slopes.append(slope * fall)
        if order > 2:
            fall -= slope
            fall *= slopes[1]
            fall -= slope
            slopes.append(fall)
    return slopes


def log_normal_cdf(
    z: Floats, order: int, cdf: Floats | None = None, density: Floats | None = None
) -> list[Floats]:
    """The series of log Phi. The caller may already have Phi and its density."""
    cdf = ndtr(z) if cdf is None else cdf
    series = [np.log(cdf)]
    if order:
        series += normal_slopes(z, (normal_density(z) if density is None else density) / cdf, order)
    if smallest(z) < normal_tail_start(z):
        far = z < normal_tail_start(z)
        for term, exact in zip(series, log_normal_tail(z[far]), strict=False):
            term[far] = exact
    return series


def log_normal_tail(z: Floats) -> list[Floats]:
    """The series of log Phi for z below -5, from the continued fraction of Mills' ratio."""
    x = -z.astype(np.float64)
    first = second = third = np.zeros_like(x)
    for numerator in range(16, 0, -1):
        first, second, third = numerator / (x + first), first, second
    slope = x + first
    value = -0.5 * x * x - LOG_ROOT_TWO_PI - np.log(slope)
    return [value, slope, -slope * first, slope * first * first * second * (third - second)]


def stirling_error(log_x: Floats, order: int) -> list[Floats]:
    """The series, by log x, of ``lgamma(x) - (x - 1/2) log x + x - log sqrt(2 pi)``."""
    big = log_x >= math.log(_STIRLING_FROM)
    series = [np.empty(log_x.shape) for _ in range(order + 1)]
    for part, function in ((big, _stirling_series), (~big, _stirling_by_recurrence)):
        if part.any():
            for term, values in zip(series, function(log_x[part], order), strict=False):
                term[part] = values
    return series


def tabulated_stirling_error(log_x: Floats, order: int) -> list[Floats]:
    """`stirling_error` in the dtype of ``log_x``, and many times faster."""
    degree = max(order, _SINGLE_DEGREE if log_x.dtype == np.float32 else _DOUBLE_DEGREE)
    return _from_knots(_stirling_table(log_x.dtype)[: degree + 1], _KNOTS_PER_UNIT, log_x, order)


def tabulated_rising_excess(log_x: Floats, count: Floats, order: int) -> list[Floats]:
    """The series, by log x, of ``log(x (x + 1) ... (x + count - 1) / x**count)``.

    ``log_x`` has the full shape, and no count is above `MOST_TABULATED_COUNT`.
    """
    table = _rising_table(log_x.dtype, 1 << int(max(largest(count), 1) - 1).bit_length())
    first = count.astype(np.intp) * (2 * _TABLE_REACH * _RISING_KNOTS + 1)
    return _from_knots(table, _RISING_KNOTS, log_x, order, first)


def _from_knots(
    table: Floats, per_unit: int, log_x: Floats, order: int, first: Ints | None = None
) -> list[Floats]:
    """A series from the (powers, knots) Taylor coefficients whose knots begin at ``first``."""
    steps, last = log_x * per_unit, _TABLE_REACH * per_unit
    knot = np.clip(steps, -last, last)
    steps -= np.rint(knot, out=knot)
    place = knot.astype(np.intp)
    place += last if first is None else first + last
    # `take` gives C order, so the axes go to it in the order in which they lie in memory.
    axes = np.argsort(place.strides)[::-1]
    place, back, degree = place.transpose(axes), np.argsort(axes), len(table) - 1
    terms = [row.take(place, mode="clip").transpose(back) for row in table]
    # Horner's rule, repeated, moves the series from the knot to log x.
    for lowest in range(min(order + 1, degree)):
        for n in range(degree - 1, lowest - 1, -1):
            terms[n] += np.multiply(steps, terms[n + 1], out=knot)
    for n in range(1, order + 1):
        terms[n] *= math.factorial(n) * per_unit**n
    return terms[: order + 1]


@cache
def _rising_table(dtype: np.dtype, most: int) -> Floats:
    """For each count in turn, the sum of ``softplus(log k - log x)`` over the k below it."""
    last = _TABLE_REACH * _RISING_KNOTS
    z = np.log(np.arange(1, most))[:, None] - np.arange(-last, last + 1) / _RISING_KNOTS
    rows, p, slope = [np.logaddexp(0, z)], expit(z), np.polynomial.Polynomial([0, 1])
    for n in range(1, 1 + _RISING_DEGREES[dtype != np.float32]):
        rows.append(slope(p) / (math.factorial(n) * (-_RISING_KNOTS) ** n))
        slope = slope.deriv() * [0, 1, -1]  # as the slope of p is p (1 - p)
    table = np.pad(np.cumsum(rows, axis=1), [(0, 0), (2, 0), (0, 0)]).astype(dtype)
    table[2:, :, 0] = table[:, :, -1] = 0
    return table.reshape(len(table), -1)


@cache
def _stirling_table(dtype: np.dtype) -> Floats:
    """(powers, knots): Taylor coefficients, for distances that are counted in knots."""
    last = _TABLE_REACH * _KNOTS_PER_UNIT
    series = stirling_error(np.arange(-last, last + 1) / _KNOTS_PER_UNIT, 3)
    rows = [term / _KNOTS_PER_UNIT**n for n, term in enumerate(series)]
    while len(rows) <= _DOUBLE_DEGREE:
        rows.append(np.gradient(rows[-1]))
    table = np.array([row / math.factorial(n) for n, row in enumerate(rows)], dtype=dtype)
    table[2:, 0] = table[:, -1] = 0
    return table


def _stirling_series(log_x: Floats, order: int) -> list[Floats]:
    inverse = np.exp(-log_x)
    square = inverse * inverse
    powers = -1.0 - 2 * np.arange(len(_STIRLING))
    return [inverse * np.polyval((_STIRLING * powers**n)[::-1], square) for n in range(order + 1)]


def _stirling_by_recurrence(log_x: Floats, order: int) -> list[Floats]:
    x = np.exp(log_x)
    series = [gammaln(1 + x) - (x + 0.5) * log_x + x - LOG_ROOT_TWO_PI]
    if order:
        excess = x * (digamma(1 + x) - log_x)
        series.append(excess - 0.5)
    if order > 1:
        # Polygammas at 1 + x, stepped down from where the series holds: SciPy's are far slower.
        far = x + _STIRLING_FROM
        _, slope, curvature, third = _stirling_series(np.log(far), 3)
        trigamma = (far + 0.5 + curvature - slope) / far**2
        tetragamma = (third - 3 * curvature + 2 * slope - far - 1) / far**3
        for step in range(1, _STIRLING_FROM):
            inverse = 1 / (x + step)
            square = inverse * inverse
            trigamma += square
            tetragamma -= 2 * square * inverse
        bend = x * x * trigamma
        series += [excess + bend - x, excess + 3 * bend + x * x * x * tetragamma - 2 * x]
    return series


def normalised(logs: Floats) -> tuple[Floats, Floats]:
    """Each column's exponentials over their sum, in place, and the logarithm of that sum."""
    best = logs.max(axis=0)
    total = np.exp(logs - best, out=logs).sum(axis=0)
    logs /= total
    return logs, best + np.log(total)
