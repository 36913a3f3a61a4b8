"""The nodes that every factor and every cluster shares."""

from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats


class Rule(NamedTuple):
    """Equally spaced nodes on a standardised factor, one of them at zero."""

    spacing: float
    reach: float  # about where the last node's interval ends

    @property
    def size(self) -> int:
        return 2 * int(self.reach / self.spacing) + 1

    @property
    def nodes(self) -> Floats:
        return self.spacing * (np.arange(self.size) - self.size // 2)

    def finer(self, dimensions: int) -> "Rule":
        # The error is about exp(-constant / spacing**2), so a small step is a large gain.
        spacing = self.spacing / (1.4 if dimensions == 1 else 1.25)
        return Rule(spacing, self.size * self.spacing / 2 + 0.55)
