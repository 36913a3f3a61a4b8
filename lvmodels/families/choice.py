"""One choice from a set of alternatives."""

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
from lvmodels.families.categorical import Categorical, log_softmax


@dataclass(frozen=True)
class Choice(Categorical):
    """Conditional logit. Predictors: the utility of each alternative.

    A smaller set is padded with alternatives whose utility is very low but finite, such as -1e4.
    """

    name: ClassVar[str] = "choice"
    alternatives: int

    @property
    def n_predictors(self) -> int:
        return self.alternatives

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
        return as_derivatives(log_softmax(y, eta, False, order, wanted(wrt, len(eta))), y.dtype)

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        return np.zeros(self.alternatives)

    def outcomes(self, trials: Floats | None = None) -> int:
        return self.alternatives
