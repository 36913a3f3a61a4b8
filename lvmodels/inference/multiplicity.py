"""P-values and intervals that hold for a family of comparisons together."""

from collections.abc import Callable

import numpy as np
from scipy.special import gammaincinv, ndtr, ndtri, stdtrit

from lvmodels.arrays import Floats
from lvmodels.inference.reference import AS_NORMAL
from lvmodels.inference.wald import Wald, critical_value

# Trapezoid rules in normal scores, and the ranges at which a tail is tabulated: good to about 1e-8.
_SCORES, _RANGES = np.linspace(-12, 8, 161), np.linspace(0, 16, 801)
_WEIGHTS = np.exp(-(_SCORES**2) / 2) / np.exp(-(_SCORES**2) / 2).sum()
_HALVINGS = 30


def adjusted(tests: Wald, adjust: str, alpha: float, means: int = 2) -> tuple[Floats, Floats]:
    """The p-values and (tests, 2) limits of one family. Tukey's is of all pairs of ``means``.

    Holm's method has no intervals of its own, so it takes Bonferroni's.
    """
    pvalues, reach = tests.pvalues, critical_value(alpha, tests.df)
    count = np.count_nonzero(~np.isnan(pvalues))
    if adjust == "tukey" and means > 2:
        pvalues, reach = _tukey(tests, means, alpha)
    elif adjust != "none" and count > 1:
        order, factors = np.argsort(pvalues), count - np.arange(len(pvalues)) * (adjust == "holm")
        pvalues[order] = np.minimum(np.maximum.accumulate(pvalues[order] * factors), 1)
        reach = critical_value(alpha / count, tests.df)
    return pvalues, tests.estimates[:, None] + np.outer(tests.errors * reach, [-1, 1])


def _tukey(tests: Wald, means: int, alpha: float) -> tuple[Floats, Floats]:
    """``P(range / s > sqrt(2) |t|)``, for the range of so many normals and ``s**2 = chi2 / df``.

    SciPy's studentized range takes a hundredth of a second for each value.
    """
    df = np.broadcast_to(np.minimum(tests.df, AS_NORMAL), tests.estimates.shape)
    df, place = np.unique(df, return_inverse=True)
    scales = np.sqrt(4 * gammaincinv(df[:, None] / 2, ndtr(_SCORES)) / df[:, None])
    tail = _range_tail(means)
    # The critical value lies between the unadjusted one and Bonferroni's.
    low, high = -ndtri(alpha / 2) + 0 * df, -stdtrit(df, alpha / means**2)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        short = tail(middle[:, None] * scales) @ _WEIGHTS > alpha
        low, high = np.where(short, middle, low), np.where(short, high, middle)
    pvalues = tail(np.abs(tests.statistics)[:, None] * scales[place]) @ _WEIGHTS
    bonferroni = np.minimum(tests.pvalues * means * (means - 1) / 2, 1)
    return np.clip(pvalues, tests.pvalues, bonferroni), high[place]


def _range_tail(means: int) -> Callable[[Floats], Floats]:
    """``P(range > w)``: the least is at some ``z``, and not all the others lie below ``z + w``."""
    from scipy.interpolate import CubicSpline

    above = ndtr(-_SCORES)
    with np.errstate(divide="ignore"):
        some = -np.expm1((means - 1) * np.log1p(-ndtr(-_SCORES - _RANGES[:, None]) / above))
    spline = CubicSpline(_RANGES, np.log(some @ (means * _WEIGHTS * above ** (means - 1))))
    return lambda w: np.exp(spline(np.minimum(w, _RANGES[-1]))) * (w < _RANGES[-1])
