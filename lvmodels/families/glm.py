"""What follows when the mean is the inverse link of the first predictor."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.families.base import Family
from lvmodels.families.readouts import Readout, inverse_link

# Stands for the infinite predictor of a mean at the end of its range: exp(-this) is zero.
_FAR = 1e4


@dataclass(frozen=True)
class GeneralizedLinear(Family):
    """A family of one trial whose other predictors, if any, leave the mean alone."""

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        location = self.link_function(np.average(y, weights=weight))
        return np.append(location, np.zeros(self.n_predictors - 1))

    def mean(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return self.link_function.inverse(np.broadcast_arrays(*eta)[0])

    def mean_slopes(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        slope = self.link_function.slope(np.broadcast_arrays(*eta)[0])
        return np.stack([slope, *[np.zeros_like(slope)] * (self.n_predictors - 1)])

    def saturated(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        with np.errstate(divide="ignore"):
            location = np.nan_to_num(self.link_function(y), posinf=_FAR, neginf=-_FAR)
        return self.log_density(y, trials, [location, *eta[1:]])

    def _mean_readout(self, scores: Floats | None) -> Readout:
        return inverse_link(self.link_function)
