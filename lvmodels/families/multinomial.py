"""Unordered categories."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.families.base import Derivatives
from lvmodels.families.calculus import (
    aligned,
    as_derivatives,
    wanted,
)
from lvmodels.families.categorical import Categorical, category_shares, log_softmax


@dataclass(frozen=True)
class Multinomial(Categorical):
    """Predictors: the log-odds of each category after the first, against the first."""

    name: ClassVar[str] = "multinomial"
    categories: int

    @property
    def n_predictors(self) -> int:
        return self.categories - 1

    @np.errstate(all="ignore")
    def derivatives(
        self,
        y: Floats,
        trials: Floats | None,
        eta: Sequence[Floats],
        order: int,
        wrt: Sequence[int] | None = None,
    ) -> Derivatives:
        y, eta = aligned(y, trials, eta)
        return as_derivatives(log_softmax(y - 1, eta, True, order, wanted(wrt, len(eta))), y.dtype)

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        shares = category_shares(y, weight, self.categories)
        return np.log(shares[1:] / shares[0])

    def outcomes(self, trials: Floats | None = None) -> int:
        return self.categories
