"""Positive, skewed responses."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import gammainc

from lvmodels.arrays import Floats
from lvmodels.families import special
from lvmodels.families.base import GeneralizedLinear
from lvmodels.families.calculus import (
    LARGE,
    NEEDS_DOUBLE,
    Derivatives,
    Table,
    aligned,
    as_derivatives,
    collapsed,
    doubled,
    exp_limit,
    keys,
    largest,
    smallest,
    wanted,
)
from lvmodels.families.declarations import (
    LOCATION,
    Support,
    dispersion,
)

# Equal responses leave this much of ``log(mean) - mean(log)`` through rounding.
_NO_SPREAD = 1e-14
_SINGLE_LOG = 80.0  # responses with a larger logarithm underflow or overflow in single precision


@dataclass(frozen=True)
class Gamma(GeneralizedLinear):
    """Predictors: the log mean and the log shape. The variance is ``mean**2 / shape``."""

    name = "gamma"
    support, links = Support.POSITIVE, ("log",)
    # Its scale is its coefficient of variation, shape ** -0.5.
    predictors = (LOCATION, dispersion("shape", scale_weight=-2.0))
    dispersion_note = "variance mean^2 / shape"
    log_concave = True

    def information(self, y: Floats) -> Floats | float:
        return np.where(np.abs(np.log(y)) < _SINGLE_LOG, 10.0, NEEDS_DOUBLE)

    def constant(self, y: Floats, trials: Floats | None) -> Floats | float:
        return -np.log(y) - special.LOG_ROOT_TWO_PI

    @np.errstate(all="ignore")
    def derivatives(
        self,
        y: Floats,
        trials: Floats | None,
        eta: Sequence[Floats],
        order: int,
        wrt: Sequence[int] | None = None,
    ) -> Derivatives:
        y, (log_mean, log_shape) = aligned(y, trials, eta)
        dtype = y.dtype
        log_shape = collapsed(log_shape)
        peaked = largest(log_shape) > np.log(LARGE)
        if peaked or largest(np.log(y)) - smallest(log_mean) > exp_limit(y):
            y, log_mean, log_shape = doubled(y, log_mean, log_shape)
        shape = np.exp(log_shape)
        kernel = np.log(y) - log_mean
        # In single precision the shape's rounding must cancel, or it adds up over the rows. In
        # double, the product may be finite when a factor is not.
        curvature = shape * np.exp(kernel) if y.dtype == np.float32 else np.exp(kernel + log_shape)
        slope = shape * np.expm1(kernel) if peaked else curvature - shape
        kernel *= shape
        kernel -= slope
        variables = wanted(wrt, 2)
        errors = special.stirling_error(log_shape.astype(float), order if 1 in variables else 0)
        by_shape = [0.5 * log_shape, 0.5, 0.0, 0.0]
        table: Table = {}
        # The kernel is proportional to the shape, so a derivative by log shape leaves it as it is.
        for key in [(), *keys(variables, order)]:
            match key.count(0):
                case 0:
                    table[key] = kernel + (by_shape[len(key)] - errors[len(key)]).astype(y.dtype)
                case 1:
                    table[key] = slope if len(key) == 1 else slope.copy(order="K")
                case 2:
                    table[key] = -curvature
                case 3:
                    table[key] = curvature
        return as_derivatives(table, dtype)

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        log_mean = np.log(np.average(y, weights=weight))
        spread = log_mean - np.average(np.log(y), weights=weight)
        # Thom's approximation to the estimate of the shape.
        shape = (1 + np.sqrt(1 + 4 * spread / 3)) / (4 * spread) if spread > _NO_SPREAD else 1.0
        return np.array([log_mean, np.log(shape)])

    def variance(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return np.exp(2 * eta[0] - eta[1])

    def averaged_variance(self, eta: Sequence[Floats], sd: Floats) -> Floats:
        return np.exp(2 * (eta[0] + sd**2) - eta[1])

    def draw(
        self, eta: Sequence[Floats], trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        # Small shapes give draws that underflow, and zero is outside the family's range.
        draws = rng.gamma(np.exp(eta[1]), np.exp(eta[0] - eta[1]))
        return np.maximum(draws, np.finfo(float).tiny)

    def typical_responses(
        self, y: Floats, trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        return rng.gamma(4, y.mean() / 4, len(y))

    def cdf(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        return gammainc(np.exp(eta[1]), np.maximum(y, 0) * np.exp(eta[1] - eta[0]))

    def _anscombe(self, y: Floats, mean: Floats, variance: Floats, eta: Sequence[Floats]) -> Floats:
        return 3 * (np.cbrt(y / mean) - 1) * np.exp(eta[1] / 2)
