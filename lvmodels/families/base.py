"""What the package asks of a response distribution."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.families.averaging import trapezoid
from lvmodels.families.calculus import Derivatives, collapsed
from lvmodels.families.declarations import LinearPredictor, Range, Role, Support
from lvmodels.families.links import Link, link_named
from lvmodels.families.marking import Marking
from lvmodels.families.readouts import Linear, Numerical, Readout, inverse_link
from lvmodels.families.special import normal_quantile_within

# A variance that underflows is raised to this, so that a residual stays finite.
LEAST_VARIANCE = 1e-150
# Stands for the infinite predictor of a mean at the end of its range: exp(-this) is zero.
_FAR = 1e4
# The trapezoid rule on exp(k z) against a normal is exact to rounding at this step and reach, if
# the reach grows by k. Variance functions rise no faster than the cube of the mean.
_STEP, _REACH, _STEEPEST_POWER = 0.5, 8.0, 3
# The best location lies within this of zero, or gains only rounding; the halvings leave 1e-10.
_FARTHEST_PEAK, _HALVINGS = 40.0, 40


class Density(ABC):
    """What quadrature needs of a distribution: its log-density by linear predictors."""

    name: ClassVar[str]
    #: The log-density is concave in the locations, so that a cluster's posterior has one mode.
    log_concave: ClassVar[bool] = False
    #: ``y`` is normal, with the predictors as its mean and log SD, so that integrals are exact.
    normal: ClassVar[bool] = False

    def information(self, y: Floats) -> Floats | float:
        """Roughly how many binary responses a trial is worth, to choose the first rule to try."""
        return 1.0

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

    Cuts, a log scale and a log dispersion are predictors like the mean's. Equal families compare
    and hash equal. A family declares ``name``, ``links``, ``support`` and ``predictors``, and
    defines the abstract methods; the other members have general defaults. See `GeneralizedLinear`
    for the usual case, which leaves only `derivatives`, `variance` and `draw` to define.
    """

    support: ClassVar[Support]
    links: ClassVar[tuple[str, ...]]  # the first is the default
    aliases: ClassVar[tuple[str, ...]] = ()  # in lower case; statsmodels' class name among them
    #: What the summary says of the dispersion.
    dispersion_note: ClassVar[str] = ""
    #: What the summary says of the cuts.
    cuts_note: ClassVar[str] = ""
    #: The cuts divide one latent response, so that they must increase.
    cumulative: ClassVar[bool] = False
    #: How the rows of a set record its answer, if the support is of alternatives.
    marking: ClassVar[Marking] = Marking()
    #: A fit without latent variables misleads about its parameters, so that starts are rough.
    rough_start: ClassVar[bool] = False

    link: str = field(default="", kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "link", self.link or self.links[0])
        if self.link not in self.links:
            raise ValueError(
                f"link={self.link!r} is not available. Use one of {', '.join(self.links)}."
            )

    def __str__(self) -> str:
        return self.name

    @property
    def unwrapped(self) -> "Family":
        """The family without any inflation, censoring or other `Wrapper`."""
        return self

    # ---- The predictors

    @property
    @abstractmethod
    def predictors(self) -> tuple[LinearPredictor, ...]:
        """In the order of ``eta``. The locations come first, and then any cuts."""

    def with_categories(self, count: int) -> Self:
        """The family for so many categories, or for sets of so many alternatives."""
        return self

    def with_scale(self) -> Self:
        """The family with a predictor for the covariates of ``scale``, if it can have one."""
        return self

    @cached_property
    def n_predictors(self) -> int:
        return len(self.predictors)

    @cached_property
    def n_locations(self) -> int:
        return len(self.places(Role.LOCATION))

    @cached_property
    def n_cuts(self) -> int:
        return len(self.places(Role.CUT))

    @property
    def cuts(self) -> slice:
        """Where the cuts are among the predictors."""
        return slice(self.n_locations, self.n_locations + self.n_cuts)

    @cached_property
    def dispersion(self) -> int | None:
        """Which predictor is the log of a dispersion."""
        return next(iter(self.places(Role.DISPERSION)), None)

    @cached_property
    def scale(self) -> int | None:
        """Which predictor is the log scale of a latent response that has no dispersion."""
        return next(iter(self.places(Role.SCALE)), None)

    @property
    def optional(self) -> int | None:
        """Which predictor is the log-odds of a share that the family can do without."""
        return None

    def places(self, role: Role) -> list[int]:
        return [place for place, one in enumerate(self.predictors) if one.role is role]

    def predictor_units(self, y: Floats) -> tuple[float, ...]:
        """A large change in each predictor: 1, unless it is measured in the response's units."""
        return (1.0,) * self.n_predictors

    # ---- The response and the link

    @property
    def continuous(self) -> bool:
        return self.support in (
            Support.REAL,
            Support.POSITIVE,
            Support.NOT_NEGATIVE,
            Support.UNIT_INTERVAL,
        )

    @property
    def has_atoms(self) -> bool:
        """Whether some values have a probability, and not only a density."""
        return not self.continuous or self.support is Support.NOT_NEGATIVE

    @property
    def categorical(self) -> bool:
        """Whether the outcomes are finitely many, so that each has its `probabilities`."""
        return not self.continuous and self.support is not Support.COUNTS

    @property
    def link_function(self) -> Link:
        return link_named(self.link)

    @property
    def multiplicative(self) -> bool:
        """Whether the location is a log mean, which effects and an exposure multiply."""
        return self.link_function.range is Range.POSITIVE

    @property
    def canonical(self) -> bool:
        """Whether there is one predictor, by which the log-density has the slope ``y - mean``."""
        return False

    @property
    def limit(self) -> "Family | None":
        """The simpler family that this one becomes at the end of a parameter's range."""
        return None

    @property
    def simpler(self) -> set["Family"]:
        """All that it becomes at the ends of one range or several."""
        return {self.limit, *self.limit.simpler} if self.limit else set()

    @property
    def attenuation(self) -> float:
        """Averaging over a normal of variance v flattens effects by about sqrt(1 + v / this)."""
        return self.link_function.attenuation

    def check(self, y: Floats | None, given: Sequence[Floats], subject: str, fitting: bool) -> None:
        """Refuse what the support allows but the family cannot take, or if ``fitting`` learn from.

        ``given`` holds the given predictors, and ``subject`` names the response in a message.
        """

    def recorded(self, y: Floats, given: Sequence[Floats]) -> Floats:
        """The responses as the family sees them."""
        return y

    def censoring(self, y: Floats, given: Sequence[Floats]) -> Floats | float:
        """1 where the response is known only to be at least ``y``, and -1 at most ``y``."""
        return 0.0

    def monotone_contrasts(self, y: Floats, trials: Floats | None) -> list[tuple[Floats, Bools]]:
        """Weights on the predictors, each with the observations that it binds.

        A bound observation's density vanishes as that sum of predictors falls without limit. Data
        are separated if some change of the coefficients lowers none of these sums.
        """
        unit, every = np.eye(self.n_predictors), np.ones(len(y), dtype=bool)
        held = [(sign * unit[k], every) for k in self.places(Role.AUXILIARY) for sign in (1, -1)]
        if self.continuous:
            return [(unit[0], every), (-unit[0], every), *held]
        below_most = y < (1 if trials is None else trials) if self.categorical else every
        return [(unit[0], y > 0), (-unit[0], below_most), *held]

    def typical_responses(
        self, y: Floats, trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        """Random responses in the units of ``y``, without its structure or its extremes."""
        eta = [np.full(len(y), start) for start in self.start(y, trials, None)]
        return self.draw(eta, trials, rng)

    # ---- The distribution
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

    def saturated(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        """The largest `log_density` that any mean could give, with the dispersion as in ``eta``.

        The default bisects, for a density with one peak in a logit or a logarithm.
        """
        best, others = np.zeros(1), [collapsed(np.asarray(one)) for one in eta[1:]]
        for step in _FARTHEST_PEAK / 2.0 ** np.arange(1, _HALVINGS):
            best = best + step * np.sign(self._log_density(y, trials, [best, *others], 1)[1])
        return self.log_density(y, trials, [best, *eta[1:]])

    def draw_answers(
        self, eta: Sequence[Floats], trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        """`draw`, or (sets, alternatives) marks where an answer says more than ``y``."""
        return self.draw(eta, trials, rng)

    def information_along(
        self, eta: Sequence[Floats], slopes: Floats, trials: Floats | None
    ) -> Floats | None:
        """About a variable with these slopes, if `probabilities` and `mean` would miss some."""
        return None

    def outcomes(self, trials: Floats | None = None) -> int | None:
        """How many values ``y`` can take (with the most trials), or None if there is no limit."""
        return None

    def error_variance(self, eta: Sequence[Floats] | None = None) -> Floats | float | None:
        """The variance of the error in the latent response, or None if there is no such response.

        Without ``eta``, the scale is 1.
        """
        return None

    def error_mean(self) -> float:
        """The mean of the latent response's error, in its standard deviations."""
        return 0.0

    @property
    def normal_error(self) -> bool:
        """Whether there is a latent response, and its error is normal."""
        return self.normal

    def effective_variance(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        """The inverse of the information about `mean`: `variance`, if the score is linear in y."""
        return self.variance(eta, trials)

    def averaged_variance(self, eta: Sequence[Floats], sd: Floats) -> Floats:
        """The mean of `variance` when the location is normal about ``eta[0]`` with this SD."""
        z, weight = trapezoid(_STEP, _REACH + _STEEPEST_POWER * float(np.max(sd, initial=0)))
        location, *others = (array[..., None] for array in np.broadcast_arrays(*eta))
        return self.variance([location + np.multiply.outer(sd, z), *others]) @ weight

    def cdf(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        """The probability of a response of at most ``y``, as it is coded.

        The default sums `probabilities`, so a family that is not `categorical` gives its own.
        """
        y, *eta = np.broadcast_arrays(y, *eta)
        probabilities = self.probabilities(eta, trials)
        return np.sum(probabilities * np.less_equal.outer(np.arange(len(probabilities)), y), 0)

    def below(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        """The probability of a response of less than ``y``."""
        return self.cdf(y if self.continuous else y - 1, trials, eta)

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

    def predictors_for(self, probabilities: Floats) -> Floats | None:
        """The inverse of `probabilities` for one trial, if the family can give any at all."""
        return None

    def probability_slopes(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        """(predictors, outcomes, ...): the derivatives of `probabilities`."""
        logs = self._each_outcome(eta, trials, 1)
        probabilities = np.exp(logs[0])
        return probabilities * np.where(probabilities > 0, logs[1:], 0)

    # ---- Predictions and residuals

    def readout(self, which: str, scores: Floats | None = None) -> Readout:
        """What is predicted of one trial: the "linear" locations, the "mean" or each "prob".

        ``scores`` are the values of ordered categories, for their mean.
        """
        if which == "linear":
            return Linear(self.n_locations)
        return self._probability_readout() if which == "prob" else self._mean_readout(scores)

    def _mean_readout(self, scores: Floats | None) -> Readout:
        return Numerical(
            lambda eta: self.mean(eta)[None],
            lambda eta: self.mean_slopes(eta)[:, None],
            link=self.link_function,
        )

    def _probability_readout(self) -> Readout:
        return Numerical(self.probabilities, self.probability_slopes, self.outcomes() or 0)

    def residuals(
        self, kind: str, eta: Sequence[Floats], y: Floats, trials: Floats | None
    ) -> Floats:
        """(outputs of the mean's readout, ...), scaled by the dispersion.

        ``kind`` is "pearson", "deviance" or "anscombe".
        """
        mean = self.mean(eta, trials)
        if kind == "deviance":
            return (np.sign(y - mean) * np.sqrt(self.deviance(y, trials, eta)))[None]
        variance = np.maximum(self.variance(eta, trials), LEAST_VARIANCE)
        if kind == "pearson":
            return ((y - mean) / np.sqrt(variance))[None]
        return self._anscombe(y, mean, variance, eta)[None]

    def quantile_residuals(
        self, eta: Sequence[Floats], y: Floats, trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        """Shaped as `residuals`: the normal quantile of a random point in the step of `cdf`."""
        lower, upper = self.below(y, trials, eta), self.cdf(y, trials, eta)
        return normal_quantile_within(lower, upper, rng)[None]

    def _anscombe(self, y: Floats, mean: Floats, variance: Floats, eta: Sequence[Floats]) -> Floats:
        """``(A(y) - A(mean)) / variance**(1/6)``, where A integrates ``variance**(-1/3)``."""
        article = "An" if str(self)[0] in "aeiou" else "A"
        raise ValueError(f"{article} {self} response has no Anscombe residual. Use kind='pearson'.")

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


@dataclass(frozen=True)
class GeneralizedLinear(Family):
    """A family of one trial whose other predictors, if any, leave the mean alone."""

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        location = self.link_function(np.average(y, weights=weight))
        return np.append(location, np.zeros(self.n_predictors - 1))

    def mean(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return self.link_function.inverse(np.broadcast_arrays(*eta)[0])

    def mean_slopes(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        slope = self.link_function.slope(np.broadcast_arrays(*eta)[0])
        return np.stack([slope, *[np.zeros_like(slope)] * (self.n_predictors - 1)])

    def saturated(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        with np.errstate(divide="ignore"):
            location = np.nan_to_num(self.link_function(y), posinf=_FAR, neginf=-_FAR)
        return self.log_density(y, trials, [location, *eta[1:]])

    def _mean_readout(self, scores: Floats | None) -> Readout:
        return inverse_link(self.link_function)


def _select(numbers: int | Ints, eta: Sequence[Floats]) -> Floats:
    used = [number for number in np.unique(numbers) if number >= 0] or [0]
    return np.select([np.equal(numbers, number) for number in used], [eta[n] for n in used], 0.0)
