"""TRANSITION: the former names of `Family.readout` and `Family.residuals`."""

from collections.abc import Sequence
from dataclasses import dataclass

from lvmodels.arrays import Floats
from lvmodels.families.base import Family
from lvmodels.families.readouts import Linear as Linear
from lvmodels.families.readouts import Readout as Readout

readout = Family.readout


@dataclass(frozen=True)
class Residual:
    family: Family
    kind: str

    def __call__(self, eta: Sequence[Floats], y: Floats, trials: Floats | None) -> Floats:
        return self.family.residuals(self.kind, eta, y, trials)
