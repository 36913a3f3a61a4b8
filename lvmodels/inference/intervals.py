"""Wald intervals that stay inside a quantity's range."""

import numpy as np
import pandas as pd
from scipy.special import ndtri

from lvmodels.arrays import Bools, Floats


def critical_value(alpha: float) -> float:
    """The normal quantile of a two-sided interval."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha={alpha!r} must lie between 0 and 1; 0.05 gives 95% intervals.")
    return float(-ndtri(alpha / 2))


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


def estimate_table(
    names: list[str] | pd.Index, estimates: Floats, errors: Floats, limits: Floats
) -> pd.DataFrame:
    """The layout that every table of derived quantities shares."""
    return pd.DataFrame(
        np.column_stack([estimates, errors, limits]),
        index=names,
        columns=["estimate", "std err", "ci_lower", "ci_upper"],
    )
