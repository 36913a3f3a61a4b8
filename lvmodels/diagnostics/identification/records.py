"""What the checks find."""

from enum import StrEnum
from typing import NamedTuple

from lvmodels.arrays import Floats

IDENTIFIED = "identified"
EMPIRICAL = "empirically underidentified"
UNDERIDENTIFIED = "underidentified"


class Cause(StrEnum):
    STRUCTURE = "structure"  # no data at this design could tell these parameters apart
    SEPARATION = "separation"
    NO_LIMIT = "no limit"  # the likelihood levels off as an SD or a loading grows
    RIDGE = "ridge"  # it is flat in another way, for these data
    EDGE = "edge"  # a probability or a rate of zero in a class: no fault


class Trouble(NamedTuple):
    cause: Cause
    parameters: tuple[int, ...]  # all that it leaves loose
    pivots: tuple[int, ...]  # fixing these removes it


class Diagnosis(NamedTuple):
    deficiency: int
    troubles: tuple[Trouble, ...]
    values: Floats  # at which to fix the pivots

    @property
    def faults(self) -> list[Trouble]:
        return [trouble for trouble in self.troubles if trouble.cause is not Cause.EDGE]

    @property
    def status(self) -> str:
        return UNDERIDENTIFIED if self.deficiency else EMPIRICAL if self.faults else IDENTIFIED
