"""What the checks find, and which parameters to fix."""

from enum import StrEnum
from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space

from lvmodels.arrays import Bools, Floats
from lvmodels.core.structure import Kind, Structure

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


# Users would rather fix a scale or a latent mean than an intercept.
_PREFERENCE = {Kind.SD: 30, Kind.PATH: 10, Kind.CORR: 10, Kind.LOADING: 5, Kind.MEMBER: 3}


def preferences(structure: Structure) -> Floats:
    """How gladly each parameter is fixed; zero if it is fixed already."""
    weights = np.array([_PREFERENCE.get(one.kind, 1.0) for one in structure.parameters])
    weights[rotating(structure)] = 1e-3
    return weights * np.isnan(structure.restrictions.fixed)


def rotating(structure: Structure) -> Bools:
    """The parameters that rotation mixes, and that therefore take no constraints."""
    mixed = np.zeros(len(structure.parameters), dtype=bool)
    if structure.exploratory is not None and (factors := structure.exploratory.shape[1]) > 1:
        mixed[structure.exploratory] = True
        for link in structure.paths + structure.regressions:
            mixed[link.parameter] |= link.target < factors
    return mixed


def choose_pivots(movements: Floats, weights: Floats) -> tuple[int, ...]:
    """A parameter for each column of ``movements``, such that fixing them stops all movement."""
    pivots = []
    for _ in range(movements.shape[1]):
        sizes = np.linalg.norm(movements, axis=1) * weights
        if not sizes.max() > 0:
            break
        pivots.append(first_largest(sizes))
        movements = holding(movements, movements[pivots[-1]])
    return tuple(pivots)


def first_largest(sizes: Floats) -> int:
    """The first among equals, so that rounding does not choose."""
    return int(np.argmax(sizes >= (1 - 1e-6) * sizes.max()))


def leaving(movements: Floats, tolerance: float) -> Floats:
    """An orthonormal basis of the directions that move none of these rows, which may be none."""
    return null_space(np.vstack([movements, np.zeros(movements.shape[1])]), rcond=tolerance)


def holding(movements: Floats, held: Floats) -> Floats:
    """What is left of each row's movement when the one with the row ``held`` stays put."""
    if not (length := np.linalg.norm(held)):
        return movements
    return movements - np.outer(movements @ held / length, held / length)
