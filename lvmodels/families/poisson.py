"""Poisson counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.families.base import Derivatives
from lvmodels.families.calculus import (
    LARGE,
    aligned,
    as_derivatives,
    doubled,
    in_one_variable,
    largest,
)
from lvmodels.families.log_link import LogLink, average_count, count_constant, log_count


@dataclass(frozen=True)
class Poisson(LogLink):
    """Predictor: the log mean."""

    name: ClassVar[str] = "poisson"

    @property
    def n_predictors(self) -> int:
        return 1

    def constant(self, y: Floats, trials: Floats | None) -> Floats | float:
        return count_constant(y)

    @np.errstate(all="ignore")
    def derivatives(
        self,
        y: Floats,
        trials: Floats | None,
        eta: Sequence[Floats],
        order: int,
        wrt: Sequence[int] | None = None,
    ) -> Derivatives:
        y, (log_mean,) = aligned(y, trials, eta)
        dtype = y.dtype
        if largest(y) > LARGE:
            y, log_mean = doubled(y, log_mean)
        value = log_mean - log_count(y)
        curvature = np.exp(value)
        curvature *= -np.maximum(y, 1)
        slope = y + curvature
        value *= y
        value += slope
        series = [value, slope, curvature][: order + 1]
        if order > 2:
            series.append(curvature.copy(order="K"))
        return as_derivatives(in_one_variable(series), dtype)

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        return np.log([average_count(y, weight)])

    def variance(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return self.mean(eta)

    def draw(
        self, eta: Sequence[Floats], trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        return np.asarray(rng.poisson(self.mean(eta)), dtype=float)
