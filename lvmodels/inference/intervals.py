"""Wald intervals that stay inside a quantity's range."""

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.inference.wald import critical_value, estimate_table

__all__ = ["critical_value", "estimate_table", "wald_intervals"]


def wald_intervals(
    estimates: Floats,
    errors: Floats,
    alpha: float = 0.05,
    *,
    positive: Bools | bool = False,
    correlation: Bools | bool = False,
    proportion: Bools | bool = False,
) -> Floats:
    """(estimates, 2) limits, formed on the log, Fisher's z or the logit scale where marked."""
    value = np.asarray(estimates, dtype=float)[:, None]
    reach = np.outer(errors, [-1, 1]) * critical_value(alpha)
    with np.errstate(all="ignore"):
        scales = [
            (positive, value * np.exp(reach / value)),
            (correlation, np.tanh(np.arctanh(value) + reach / (1 - value**2))),
            (proportion, 1 / (1 + (1 / value - 1) * np.exp(-reach / (value * (1 - value))))),
        ]
    limits = value + reach
    for marked, transformed in scales:
        limits = np.where(np.reshape(marked, (-1, 1)), transformed, limits)
    return limits
