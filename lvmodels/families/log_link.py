"""What the families with a log link share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln

from lvmodels.arrays import Floats
from lvmodels.families.base import Family
from lvmodels.families.calculus import (
    doubled,
)

# Its exponential is zero.
_LOG_OF_ZERO = -1e4


@dataclass(frozen=True)
class LogLink(Family):
    """The first predictor is the log mean, and any other is a log dispersion."""

    def mean(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return np.exp(np.broadcast_arrays(*eta)[0])

    def mean_slopes(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        mean = self.mean(eta)
        return np.stack([mean, np.zeros_like(mean)][: self.n_predictors])

    def saturated(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        log_y = np.log(y, out=np.full(np.shape(y), _LOG_OF_ZERO), where=y > 0)
        return self.log_density(y, trials, [log_y, *eta[1:]])


def average_count(y: Floats, weight: Floats | None) -> float:
    """The mean, or half an event among all the observations if there is none."""
    return float(np.average(y, weights=weight)) or 0.5 / len(y)


def log_count(y: Floats) -> Floats:
    """The log mean at which counts' log-densities are centred, so that they stay small."""
    return np.log(np.maximum(y, 1))


def count_constant(y: Floats) -> Floats:
    """``y log_count(y) - y - log(y!)``."""
    (y,) = doubled(y)
    return y * log_count(y) - y - gammaln(y + 1)
