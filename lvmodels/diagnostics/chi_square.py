"""P-values and the RMSEA of a chi-square test of fit."""

import numpy as np
from scipy.special import chdtrc, chndtr, chndtrinc

from lvmodels.inference.intervals import critical_value


def upper_tail(statistic: float, df: float) -> float:
    return float(chdtrc(float(df), statistic)) if df > 0 else np.nan


def rmsea(noncentrality: float, df: int, size: float) -> float:
    if df <= 0 or size <= 0:
        return np.nan
    return float(np.sqrt(max(noncentrality, 0) / (df * size)))


def rmsea_interval(statistic: float, df: int, size: float, alpha: float) -> tuple[float, float]:
    critical_value(alpha)
    low, high = (
        chndtrinc(statistic, df, tail) if chndtr(statistic, df, 0) > tail else 0
        for tail in (1 - alpha / 2, alpha / 2)
    )
    return rmsea(low, df, size), rmsea(high, df, size)


def rmsea_note(estimate: float, low: float, high: float) -> str:
    return f"RMSEA {estimate:.3f} (90% interval {low:.3f} to {high:.3f})."
