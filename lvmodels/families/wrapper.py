"""Families that alter another: what they declare, and what they take from it."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from lvmodels.arrays import Floats
from lvmodels.families.base import Family
from lvmodels.families.calculus import Table, as_table
from lvmodels.families.declarations import LinearPredictor


@dataclass(frozen=True)
class Wrapper(Family):
    """The family ``inner``, altered by an argument of ``from_formula``.

    It has the name, the link and the support of ``inner``. Its predictors are those of ``inner``
    and then ``own``. A subclass declares the three class variables, and is passed to `register`.
    """

    argument: ClassVar[str]  # its keyword
    adjective: ClassVar[str]  # printed before the family's name
    adds: ClassVar[tuple[LinearPredictor, ...]] = ()  # the predictors that it can have

    inner: Family
    own: tuple[LinearPredictor, ...] = ()

    def __post_init__(self) -> None:
        for name in ("name", "support", "links", "link", "dispersion_note"):
            object.__setattr__(self, name, getattr(self.inner, name))

    def __str__(self) -> str:
        return f"{self.adjective} {self.inner}"

    @classmethod
    def read(cls, value: Any) -> dict[str, Any]:
        """From the argument's value, the *source* of each predictor that it asks for, by name.

        That is a formula for an auxiliary predictor, and a number or a column for a given one.
        """
        return {predictor.name: value for predictor in cls.adds}

    @classmethod
    @abstractmethod
    def takes(cls, family: Family) -> bool:
        """Whether it can wrap this family."""

    @classmethod
    def around(cls, inner: Family, sources: Mapping[str, Any]) -> Self:
        return cls(inner, tuple(one for one in cls.adds if one.name in sources))

    @property
    def unwrapped(self) -> Family:
        return self.inner

    @property
    def predictors(self) -> tuple[LinearPredictor, ...]:
        return self.inner.predictors + self.own

    @property
    def simpler(self) -> set[Family]:
        return super().simpler | {replace(self, inner=one) for one in self.inner.simpler}

    def describe(self, sources: Mapping[str, Any]) -> str:
        """What the summary says of it."""
        return ""

    def with_scale(self) -> Self:
        return replace(self, inner=self.inner.with_scale())

    def predictor_units(self, y: Floats) -> tuple[float, ...]:
        return self.inner.predictor_units(y) + (1.0,) * len(self.own)

    def information(self, y: Floats) -> Floats | float:
        return self.inner.information(y)

    def constant(self, y: Floats, trials: Floats | None) -> Floats | float:
        return self.inner.constant(y, trials)

    def outcomes(self, trials: Floats | None = None) -> int | None:
        return self.inner.outcomes(trials)

    def of_inner(self, eta: Sequence[Floats]) -> Sequence[Floats]:
        """The predictors of ``inner``."""
        return eta[: self.inner.n_predictors]


def table_of(
    family: Family,
    y: Floats,
    trials: Floats | None,
    eta: Sequence[Floats],
    order: int,
    wrt: Sequence[int] | None,
) -> Table:
    """A wrapped family's `derivatives`, from the arguments of its wrapper's."""
    count = family.n_predictors
    own = None if wrt is None else [place for place in wrt if place < count]
    return as_table(family.derivatives(y, trials, eta[:count], order, own))
