"""What the engine asks of a response distribution."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from lvmodels.arrays import Floats, Ints

#: Families by name: those whose responses are not whole numbers, and those with a log link.
CONTINUOUS = ("gaussian", "gamma")
LOG_LINK = ("poisson", "negbin", "gamma")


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


class Density(ABC):
    """What quadrature needs of a distribution: its log-density by linear predictors."""

    name: ClassVar[str]

    def active(self, y: Ints) -> Ints | None:
        """The predictors that each observation's density uses, if it does not use them all.

        Shaped (active, observations), with -1 for a place that an observation leaves empty.
        `derivatives` then receives and numbers only these, and 0 in an empty place.
        """
        return None

    def constant(self, y: Floats, trials: Floats | None) -> Floats | float:
        """The part of the log-density that `derivatives` leaves out as free of predictors."""
        return 0.0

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


@dataclass(frozen=True)
class Family(Density):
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

    @property
    @abstractmethod
    def n_predictors(self) -> int: ...

    def predictor_units(self, y: Floats) -> tuple[float, ...]:
        """A large change in each predictor: 1, unless it is measured in the response's units."""
        return (1.0,) * self.n_predictors

    # The members below take every predictor, not only the active ones, as arrays or numbers that
    # broadcast against each other and against ``y`` and ``trials``. They work in float64.

    @abstractmethod
    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        """A finite value for each predictor, near the best for a model with only constants."""

    @abstractmethod
    def mean(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        """The expectation of ``y`` as it is coded: successes, or a category's number."""

    @abstractmethod
    def mean_slopes(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        """(predictors, ...): the derivative of `mean` by each predictor."""

    @abstractmethod
    def variance(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        """The variance of ``y`` as it is coded."""

    @abstractmethod
    def draw(
        self, eta: Sequence[Floats], trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        """A random ``y`` for each element."""

    @abstractmethod
    def saturated(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        """The largest `log_density` that any mean could give, with the dispersion as in ``eta``."""

    def outcomes(self, trials: Floats | None = None) -> int | None:
        """How many values ``y`` can take (with the most trials), or None if there is no limit."""
        return None

    def error_variance(self, eta: Sequence[Floats] | None = None) -> Floats | float | None:
        """The variance of the error in the latent response, or None if there is no such response.

        Without ``eta``, the scale is 1.
        """
        return None

    def log_density(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        """The log-density with all its constants."""
        return self._log_density(y, trials, eta, 0)[0]

    def deviance(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        """The squared deviance residual, scaled by the dispersion."""
        return np.maximum(
            2 * (self.saturated(y, trials, eta) - self.log_density(y, trials, eta)), 0
        )

    def probabilities(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        """(outcomes, ...): the probability of each category, or of each number of successes."""
        return np.exp(self._each_outcome(eta, trials, 0)[0])

    def probability_slopes(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        """(predictors, outcomes, ...): the derivatives of `probabilities`."""
        logs = self._each_outcome(eta, trials, 1)
        probabilities = np.exp(logs[0])
        return probabilities * np.where(probabilities > 0, logs[1:], 0)

    def _each_outcome(self, eta: Sequence[Floats], trials: Floats | None, order: int) -> Floats:
        count = self.outcomes(trials)
        if count is None:
            raise ValueError(
                f"A {self.name} response has no finite list of outcomes to give probabilities for. "
                "Ask for its mean instead."
            )
        axes = max(np.ndim(array) for array in (*eta, trials) if array is not None)
        y = np.arange(count, dtype=float).reshape((count,) + (1,) * axes)
        if trials is None:
            return self._log_density(y, None, eta, order)
        logs = self._log_density(np.minimum(y, trials), trials, eta, order)
        logs[0] = np.where(y > trials, -np.inf, logs[0])
        return logs

    def _log_density(
        self, y: Floats, trials: Floats | None, eta: Sequence[Floats], order: int
    ) -> Floats:
        """The log-density, followed if ``order`` is 1 by its derivative by each predictor."""
        shape = np.broadcast_shapes(*(np.shape(a) for a in (y, trials, *eta) if a is not None))
        y, *eta = (np.atleast_1d(np.asarray(array, dtype=float)) for array in (y, *eta))
        if trials is not None:
            trials = np.atleast_1d(np.asarray(trials, dtype=float))
        active = self.active(y.astype(int).ravel())
        numbers: Sequence[int | Ints] = range(len(eta))
        if active is not None:
            numbers = [place.reshape(y.shape) for place in active]
            eta = [_select(place, eta) for place in numbers]
        found = self.derivatives(y, trials, eta, order)
        logs = np.zeros((1 + order * self.n_predictors, *found.value.shape))
        logs[0] = found.value + self.constant(y, trials)
        for place, slope in found.first.items():
            for number in np.unique(numbers[place]):
                if number >= 0:
                    logs[1 + number] += np.where(numbers[place] == number, slope, 0)
        return logs.reshape((len(logs), *shape))


def _select(numbers: int | Ints, eta: Sequence[Floats]) -> Floats:
    used = [number for number in np.unique(numbers) if number >= 0] or [0]
    return np.select([np.equal(numbers, number) for number in used], [eta[n] for n in used], 0.0)
