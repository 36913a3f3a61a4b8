"""What the engine asks of a response distribution."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from lvmodels.arrays import Floats, Ints


@dataclass
class Derivatives:
    """A log-density and its derivatives by predictor.

    Keys are sorted predictor numbers, and a missing key is zero. ``value`` has the full broadcast
    shape; a derivative may have any shape that broadcasts to it. No array shares memory with an
    input or with another, so the caller may overwrite them.
    """

    value: Floats
    first: dict[int, Floats] = field(default_factory=dict)
    second: dict[tuple[int, int], Floats] = field(default_factory=dict)
    third: dict[tuple[int, int, int], Floats] = field(default_factory=dict)


@dataclass(frozen=True)
class Family(ABC):
    """The distribution of one observation given its linear predictors.

    Cuts, log-scale and log-dispersion are predictors like the mean's. Equal families compare and
    hash equal. The order of predictors, and the coding of ``y``:

    ===========  ========================================  ===========================
    family       predictors                                y
    ===========  ========================================  ===========================
    gaussian     mean, log sigma                           the value
    binomial     location[, log scale]                     successes
    poisson      log mean                                  the count
    negbin       log mean, log alpha                       the count
    gamma        log mean, log shape                       the value
    ordinal      location, each cut[, log scale]           the category, from 0
    multinomial  one per category after the first          the category, from 0
    choice       one per alternative                       the chosen one, from 0
    membership   the own class's log-odds, then those      0
                 of each class after the first
    ===========  ========================================  ===========================
    """

    name: ClassVar[str]

    @property
    @abstractmethod
    def n_predictors(self) -> int: ...

    def active(self, y: Ints) -> Ints | None:
        """The predictors that each observation's density uses, if it does not use them all.

        Shaped (active, observations), with -1 for a place that an observation leaves empty.
        `derivatives` then receives and numbers only these, and 0 in an empty place.
        """
        return None

    def constant(self, y: Floats, trials: Floats | None) -> Floats | float:
        """The part of the log-density that `derivatives` leaves out as free of predictors."""
        return 0.0

    def predictor_units(self, y: Floats) -> tuple[float, ...]:
        """A large change in each predictor: 1, unless it is measured in the response's units."""
        return (1.0,) * self.n_predictors

    @abstractmethod
    def derivatives(
        self,
        y: Floats,
        trials: Floats | None,
        eta: Sequence[Floats],
        order: int,
        wrt: Sequence[int] | None = None,
    ) -> Derivatives:
        """The log-density less `constant`, with derivatives up to ``order`` (at most 3).

        All inputs broadcast against each other and are left unchanged; results keep their dtype
        (float32 or float64) and memory order. ``trials=None`` is one trial. Derivatives by
        predictors outside ``wrt`` may be left out. Results are finite wherever the density is
        positive; impossible predictors, such as crossed cuts, give a value of -inf or NaN.
        """
