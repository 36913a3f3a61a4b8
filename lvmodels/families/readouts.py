"""What is predicted of an observation, at given predictors or averaged over normal ones."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.families.averaging import (
    curve_at,
    smoothed_curve,
    smoothed_function,
    smoothed_softmax,
)
from lvmodels.families.declarations import Range
from lvmodels.families.links import CdfLink, Identity, Link, Log, Logit

# Probabilities of lying above successive cuts may rise by this much through rounding alone.
_CROSSING = 1e-8


class Readout(ABC):
    """One or more *outputs*, each a function of an observation's predictors."""

    #: The outputs are linear in the predictors, so that their means need no integral.
    linear = False

    @property
    def outputs(self) -> int:
        return 1

    @abstractmethod
    def at(self, eta: Sequence[Floats]) -> Floats:
        """(outputs, ...), for predictors that broadcast to the shape of the first."""

    @abstractmethod
    def averaged(self, eta: Floats, derivatives: bool) -> tuple[Floats, Floats | None]:
        """The (outputs, rows) means over standard normal dimensions.

        ``eta`` is (predictors, 1 + dimensions, rows): each predictor's mean, then its slopes.
        The derivatives by these are (outputs, predictors, 1 + dimensions, rows).
        """

    def observed(self, y: Floats, trials: Floats | None) -> Floats:
        """(outputs, observations): the responses on the scale of their predicted means."""
        with np.errstate(invalid="ignore"):
            return (y if trials is None else y / trials)[None]

    def limits(self, mean: Floats, reach: Floats) -> Floats:
        """(means, 2): ``mean + reach``, formed on a scale that keeps it in the outputs' range.

        A mean that has rounded to the end of that range gives no finite limits.
        """
        return _limits(Logit(), mean, reach)


@np.errstate(all="ignore")
def _limits(link: Link, mean: Floats, reach: Floats) -> Floats:
    linear = link(mean)[:, None]
    return link.inverse(linear + reach / link.slope(linear))


def limits_within(low: float, high: float, mean: Floats, reach: Floats) -> Floats:
    """`Readout.limits` for a mean between these ends, which may be infinite."""
    if np.isinf(high):
        if np.isinf(low):
            return _limits(Identity(), mean, reach)
        return low + _limits(Log(), mean - low, reach)
    if np.isinf(low):
        return high - _limits(Log(), high - mean, -reach)
    return low + (high - low) * _limits(Logit(), (mean - low) / (high - low), reach / (high - low))


def inverse_link(link: Link) -> Readout:
    """The mean of a generalized linear model."""
    if isinstance(link, CdfLink):
        return Cumulative(link, np.array([[0.0, 1.0]]))
    return {Range.REAL: Linear(1), Range.POSITIVE: Exponential()}[link.range]


@dataclass(frozen=True, eq=False)
class Numerical(Readout):
    """Any smooth function of the predictors, averaged by quadrature."""

    function: Callable[[Sequence[Floats]], Floats]  # (outputs, ...)
    gradient: Callable[[Sequence[Floats]], Floats]  # (predictors, outputs, ...)
    count: int = 1
    link: Link = Logit()  # the scale of its intervals
    scores: Floats | None = None  # of ordered categories, if it is their mean
    ends: tuple[float, float] | None = None  # its range, if that is not the link's

    @property
    def outputs(self) -> int:
        return self.count

    def at(self, eta: Sequence[Floats]) -> Floats:
        return self.function(eta)

    def averaged(self, eta: Floats, derivatives: bool) -> tuple[Floats, Floats | None]:
        return smoothed_function(self.function, self.gradient if derivatives else None, eta)

    def observed(self, y: Floats, trials: Floats | None) -> Floats:
        if self.scores is None:
            return super().observed(y, trials)
        return self.scores[y.astype(int)][None]

    def limits(self, mean: Floats, reach: Floats) -> Floats:
        ends = self.ends if self.scores is None else (self.scores.min(), self.scores.max())
        if ends is None:
            return _limits(self.link, mean, reach)
        return limits_within(ends[0], ends[1], mean, reach)


@dataclass(frozen=True)
class Linear(Readout):
    """The first predictors themselves."""

    count: int
    linear = True

    @property
    def outputs(self) -> int:
        return self.count

    def at(self, eta: Sequence[Floats]) -> Floats:
        return np.array(np.broadcast_arrays(*eta[: self.count]))

    def averaged(self, eta: Floats, derivatives: bool) -> tuple[Floats, Floats | None]:
        if not derivatives:
            return eta[: self.count, 0], None
        slopes = np.zeros((self.count, *eta.shape))
        slopes[np.arange(self.count), np.arange(self.count), 0] = 1
        return eta[: self.count, 0], slopes

    def limits(self, mean: Floats, reach: Floats) -> Floats:
        return _limits(Identity(), mean, reach)


class Exponential(Readout):
    """The mean under a log link."""

    def at(self, eta: Sequence[Floats]) -> Floats:
        return np.exp(eta[0])[None]

    def averaged(self, eta: Floats, derivatives: bool) -> tuple[Floats, Floats | None]:
        value = np.exp(eta[0, 0] + np.square(eta[0, 1:]).sum(axis=0) / 2)
        if not derivatives:
            return value[None], None
        slopes = np.zeros((1, *eta.shape))
        slopes[0, 0, 0], slopes[0, 0, 1:] = value, value * eta[0, 1:]
        return value[None], slopes

    def limits(self, mean: Floats, reach: Floats) -> Floats:
        return _limits(Log(), mean, reach)


@dataclass(frozen=True, eq=False)
class Cumulative(Readout):
    """Means of ``scores``, (outputs, categories), for one binary trial or an ordinal response.

    ``P(y > k) = F((location - cut_k) / scale)``. Only the location may vary with the dimensions.
    """

    link: CdfLink
    scores: Floats
    cuts: int = 0  # how many predictors follow the location as cuts; with none, the cut is 0
    scaled: bool = False  # the last predictor is the log scale

    @property
    def outputs(self) -> int:
        return len(self.scores)

    def at(self, eta: Sequence[Floats]) -> Floats:
        return self._combine(curve_at(self.link, self._margins(eta)))

    def averaged(self, eta: Floats, derivatives: bool) -> tuple[Floats, Floats | None]:
        shrink = np.exp(-eta[-1, 0]) if self.scaled else 1.0
        margins, norm = self._margins(list(eta[:, 0])), np.sqrt(np.square(eta[0, 1:]).sum(axis=0))
        sd = np.broadcast_to(norm * shrink, margins.shape)
        found = smoothed_curve(self.link, margins.ravel(), sd.ravel(), derivatives)
        above, *rest = found.reshape(-1, *margins.shape)
        if not derivatives:
            return self._combine(above), None
        steps, (by_margin, by_sd) = np.diff(self.scores), rest
        slopes = np.zeros((self.outputs, *eta.shape))
        slopes[:, 0, 0] = steps @ by_margin * shrink
        slopes[:, 0, 1:] = (steps @ by_sd * shrink)[:, None] * eta[0, 1:] / np.where(norm, norm, 1)
        if self.cuts:
            slopes[:, 1 : 1 + len(margins), 0] = -steps[:, :, None] * by_margin * shrink
        if self.scaled:
            slopes[:, -1, 0] = -steps @ (by_margin * margins + by_sd * sd)
        return self._combine(above), slopes

    def observed(self, y: Floats, trials: Floats | None) -> Floats:
        return self.scores[:, y.astype(int)] if self.cuts else super().observed(y, trials)

    def limits(self, mean: Floats, reach: Floats) -> Floats:
        if self.cuts or self.outputs > 1:
            return limits_within(self.scores.min(), self.scores.max(), mean, reach)
        return _limits(self.link, mean, reach)

    def _margins(self, eta: Sequence[Floats]) -> Floats:
        """(cuts, ...): how far the location lies above each cut, in units of the scale."""
        margins = eta[0][None]
        if self.cuts:
            margins = np.array([eta[0] - cut for cut in eta[1 : 1 + self.cuts]])
        return margins * np.exp(-eta[-1]) if self.scaled else margins

    def _combine(self, above: Floats) -> Floats:
        if self.scores.tolist() == [[0, 1]]:
            return np.minimum(above, 1)
        # Covariates of the cuts can make them cross outside the data, which leaves no distribution.
        crossed = (np.diff(above, axis=0) > _CROSSING).any(axis=0)
        value = np.tensordot(np.diff(self.scores), above, 1)
        value += self.scores[:, 0].reshape(-1, *[1] * (above.ndim - 1))
        np.clip(value, self.scores.min(), self.scores.max(), out=value)
        value[:, crossed] = np.nan
        return value


@dataclass(frozen=True)
class Softmax(Readout):
    """The probability of each category. A ``baseline`` category has no predictor."""

    count: int
    baseline: bool

    @property
    def outputs(self) -> int:
        return self.count

    def at(self, eta: Sequence[Floats]) -> Floats:
        odds = np.array(np.broadcast_arrays(*[0.0] * self.baseline, *eta))
        odds -= odds.max(axis=0)
        np.exp(odds, out=odds)
        return odds / odds.sum(axis=0)

    def averaged(self, eta: Floats, derivatives: bool) -> tuple[Floats, Floats | None]:
        if self.baseline:
            eta = np.concatenate([np.zeros_like(eta[:1]), eta])
        value, slopes = smoothed_softmax(eta[:, 0], eta[:, 1:], derivatives)
        return value, None if slopes is None else slopes[:, int(self.baseline) :]

    def observed(self, y: Floats, trials: Floats | None) -> Floats:
        return 1.0 * (np.arange(self.count)[:, None] == y)
