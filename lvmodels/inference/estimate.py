"""The plain records that results are made of."""

from dataclasses import dataclass, field

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.structure import Kind
from lvmodels.design.design import Design
from lvmodels.display.tables import Table


@dataclass(frozen=True, eq=False)
class Findings:
    """What the check of identification makes of a fit.

    The covariance holds the ``flat`` directions fixed. A parameter that moves along one of them,
    or is among ``undetermined``, gets a NaN standard error.
    """

    flat: Floats  # (free, directions), orthonormal, in the optimiser's coordinates
    undetermined: tuple[int, ...] = ()
    warnings: tuple[str, ...] = ()  # each is an IdentificationWarning and a note in the summary
    notes: tuple[str, ...] = ()  # for the summary alone


@dataclass(frozen=True, eq=False)
class Listing:
    """Every printed parameter, fixed ones included. Saved results need no design to show these."""

    names: list[str]
    kinds: list[str]
    reasons: list[str]  # why it is fixed or tied
    estimated: Ints  # those that are not fixed, which make up `params`
    terms: dict[str, list[int]]  # each term's fixed effects

    @classmethod
    def of(cls, design: Design) -> "Listing":
        structure = design.problem.structure
        extra = len(structure.names) - len(design.reasons)  # correlations of rotated factors
        return cls(
            structure.names,
            [parameter.kind.value for parameter in structure.parameters],
            [*design.reasons, *[""] * extra],
            np.flatnonzero(np.isnan(structure.restrictions.fixed)),
            design.terms,
        )

    @property
    def param_names(self) -> list[str]:
        return [self.names[number] for number in self.estimated]

    def of_kind(self, *kinds: Kind) -> Bools:
        return np.array([kind in kinds for kind in self.kinds], dtype=bool)


@dataclass
class Overview:
    """The parts of a summary other than the tables of parameters."""

    title: str
    facts: dict[str, str] = field(default_factory=dict)  # the header's rows
    tables: list[Table] = field(default_factory=list)  # shown after the parameters
    notes: list[str] = field(default_factory=list)
