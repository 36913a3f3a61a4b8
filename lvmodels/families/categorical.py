"""What the families of several categories share, and the log-probability of an unordered one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.families.base import Family
from lvmodels.families.calculus import (
    Table,
    exp_limit,
    keys,
    largest,
)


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


def log_softmax(
    chosen: Floats | None,
    eta: Sequence[Floats],
    baseline: bool,
    order: int,
    variables: Sequence[int],
) -> Table:
    """The table of ``eta[chosen] - log(sum(exp(eta)))``. The first predictor has the full shape.

    A ``baseline`` category has a predictor of zero, and is the one that -1 or None chooses.
    """
    shift: Floats | float = 0.0
    if not baseline or max(map(largest, eta)) > exp_limit(eta[0]):
        shift = reduce(np.maximum, eta, np.array(0 if baseline else -np.inf, dtype=eta[0].dtype))
        eta = [predictor - shift for predictor in eta]
    odds = [np.exp(predictor) for predictor in eta]
    total = odds[0] + (np.exp(-shift).astype(eta[0].dtype) if baseline else 0)
    for term in odds[1:]:
        total += term
    value = np.log(total)
    np.negative(value, out=value)
    if baseline and np.ndim(shift):
        value -= shift if chosen is None else shift * (chosen < 0)
    picked = [] if chosen is None else [(chosen == n).astype(value.dtype) for n in range(len(eta))]
    for indicator, predictor in zip(picked, eta, strict=False):
        value += indicator * predictor
    table: Table = {(): value}
    if order == 0:
        return table
    np.divide(1, total, out=total)
    p = {n: odds[n] * total for n in variables}
    for key in keys(variables, order):
        match key:
            case (i,):
                table[key] = picked[i] - p[i] if picked else -p[i]
            case (i, j):
                table[key] = p[i] * (p[j] - 1 if i == j else p[j])
            case (i, j, k) if i < j < k:
                table[key] = table[i, j] * (-2 * p[k])
            case (i, j, k):
                # The middle of three sorted numbers is the one that is repeated.
                table[key] = table[i, k] * (1 - 2 * p[j])
    return table
