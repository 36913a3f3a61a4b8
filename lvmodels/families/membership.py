"""The prior probability of a latent class."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.families.base import Derivatives
from lvmodels.families.calculus import (
    Table,
    add_to,
    aligned,
    as_derivatives,
    wanted,
)
from lvmodels.families.categorical import Categorical, log_softmax
from lvmodels.families.multinomial import Multinomial


@dataclass(frozen=True)
class Membership(Categorical):
    """Predictors: the log-odds of the unit's own class, then those of each class after the first.

    Probabilities, moments and draws are those of the class's number.
    """

    name: ClassVar[str] = "membership"
    classes: int

    @property
    def n_predictors(self) -> int:
        return self.classes

    @np.errstate(all="ignore")
    def derivatives(
        self,
        y: Floats,
        trials: Floats | None,
        eta: Sequence[Floats],
        order: int,
        wrt: Sequence[int] | None = None,
    ) -> Derivatives:
        y, (own, *others) = aligned(y, trials, eta)
        table: Table = {(): own.copy(order="K")}
        if order:
            table[0,] = np.ones((1,) * own.ndim, dtype=y.dtype)
        if others:
            _, others = aligned(np.zeros(()), None, others)
            variables = [number - 1 for number in wanted(wrt, self.classes) if number]
            total = log_softmax(None, others, True, order, variables)
            add_to(table, {tuple(n + 1 for n in key): term for key, term in total.items()})
        return as_derivatives(table, y.dtype)

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        return np.zeros(self.classes)

    def outcomes(self, trials: Floats | None = None) -> int:
        return self.classes

    def _each_outcome(self, eta: Sequence[Floats], trials: Floats | None, order: int) -> Floats:
        logs = Multinomial(self.classes)._each_outcome(eta[1:], None, order)
        return np.insert(logs, 1, 0.0, axis=0) if order else logs
