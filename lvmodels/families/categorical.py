"""What the families whose response is one of several categories share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.families.base import Family


@dataclass(frozen=True)
class Categorical(Family):
    """Moments and draws of the category's number, from `probabilities`."""

    def mean(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        probabilities = self.probabilities(eta)
        return np.tensordot(np.arange(len(probabilities)), probabilities, 1)

    def mean_slopes(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        slopes = self.probability_slopes(eta)
        return np.tensordot(np.arange(slopes.shape[1]), slopes, (0, 1))

    def variance(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        probabilities = self.probabilities(eta)
        deviations = np.subtract.outer(np.arange(len(probabilities)), self.mean(eta))
        return np.sum(probabilities * deviations**2, axis=0)

    def draw(
        self, eta: Sequence[Floats], trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        cumulative = np.cumsum(self.probabilities(eta), axis=0)
        uniform = rng.random(cumulative.shape[1:]) * cumulative[-1]
        return np.sum(cumulative[:-1] <= uniform, axis=0, dtype=float)

    def saturated(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        return np.zeros(np.shape(y))


def category_shares(y: Floats, weight: Floats | None, categories: int) -> Floats:
    """Observed proportions, with half an observation added to each so that none is zero."""
    counts = np.bincount(y.astype(int), weight, minlength=categories)
    counts = counts + 0.5 * counts.sum() / len(y)
    return counts / counts.sum()
