"""Normal responses."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from lvmodels.arrays import Floats
from lvmodels.families import special
from lvmodels.families.base import GeneralizedLinear
from lvmodels.families.calculus import (
    Derivatives,
    Table,
    aligned,
    as_derivatives,
    keys,
    wanted,
)
from lvmodels.families.declarations import (
    LOCATION,
    Support,
    dispersion,
)


@dataclass(frozen=True)
class Gaussian(GeneralizedLinear):
    """Predictors: the mean and log sigma."""

    name, aliases = "gaussian", ("normal",)
    support, links = Support.REAL, ("identity",)
    predictors = (LOCATION, dispersion("sigma", scale_weight=1.0))
    dispersion_note = "residual SD sigma"
    normal = log_concave = True

    def information(self, y: Floats) -> Floats | float:
        return np.inf

    def constant(self, y: Floats, trials: Floats | None) -> Floats | float:
        return -special.LOG_ROOT_TWO_PI

    def predictor_units(self, y: Floats) -> tuple[float, ...]:
        return (float(np.std(y)) or 1.0, 1.0)

    @np.errstate(all="ignore")
    def derivatives(
        self,
        y: Floats,
        trials: Floats | None,
        eta: Sequence[Floats],
        order: int,
        wrt: Sequence[int] | None = None,
    ) -> Derivatives:
        y, (mean, log_sigma) = aligned(y, trials, eta)
        shrink = np.exp(-log_sigma)
        residual = y - mean
        residual *= shrink
        square = residual * residual
        table: Table = {(): -0.5 * square}
        table[()] -= log_sigma
        if order:
            residual *= shrink
            # A derivative by log sigma multiplies each of these by -2.
            by_mean = [square, residual, -shrink * shrink]
            for key in keys(wanted(wrt, 2), order):
                if key == (1,):
                    table[key] = square - 1
                elif key == (0,):
                    table[key] = residual
                elif key != (0, 0, 0):
                    table[key] = by_mean[key.count(0)] * (-2) ** (key.count(1) - (0 not in key))
        return as_derivatives(table, y.dtype)

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        mean = np.average(y, weights=weight)
        variance = np.average((y - mean) ** 2, weights=weight)
        return np.array([mean, 0.5 * np.log(variance or 1.0)])

    def typical_responses(
        self, y: Floats, trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        return rng.normal(y.mean(), self.predictor_units(y)[0], len(y))

    def variance(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return np.exp(2 * eta[1]) + np.zeros_like(eta[0], dtype=float)

    def draw(
        self, eta: Sequence[Floats], trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        return rng.normal(eta[0], np.exp(eta[1]))

    def cdf(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        return ndtr((y - eta[0]) * np.exp(-eta[1]))

    def error_variance(self, eta: Sequence[Floats] | None = None) -> Floats | float | None:
        return 1.0 if eta is None else np.exp(2 * eta[1])

    def _anscombe(self, y: Floats, mean: Floats, variance: Floats, eta: Sequence[Floats]) -> Floats:
        return (y - mean) / np.sqrt(variance)
