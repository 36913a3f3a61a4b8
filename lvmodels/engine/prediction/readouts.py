"""What is predicted of an observation, at given predictors or averaged over normal ones."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.prediction.smoothing import curve_at, smoothed_curve, smoothed_softmax
from lvmodels.families import Binomial, Ordinal
from lvmodels.families.base import Family


class Readout(ABC):
    """One or more *outputs*, each a function of an observation's predictors."""

    @property
    @abstractmethod
    def outputs(self) -> int: ...

    @abstractmethod
    def at(self, eta: Sequence[Floats]) -> Floats:
        """(outputs, ...), for predictors that broadcast to the shape of the first."""

    @abstractmethod
    def averaged(self, eta: Floats, derivatives: bool) -> tuple[Floats, Floats | None]:
        """The (outputs, rows) means over standard normal dimensions.

        ``eta`` is (predictors, 1 + dimensions, rows): each predictor's mean, then its slopes.
        The derivatives by these are (outputs, predictors, 1 + dimensions, rows).
        """


def readout(family: Family, which: str, scores: Floats | None = None) -> Readout:
    """``scores`` are the values of ordered categories, for their mean."""
    if family.name in ("multinomial", "choice"):
        baseline = family.name == "multinomial"
        count = family.n_predictors
        return Linear(count) if which == "linear" else Softmax(count + baseline, baseline)
    if which == "linear" or family.name == "gaussian":
        return Linear(1)
    if isinstance(family, Binomial | Ordinal):
        count = family.outcomes() or 0
        if which == "prob":
            return Cumulative(family, np.eye(count))
        return Cumulative(
            family, (np.arange(count, dtype=float) if scores is None else scores)[None]
        )
    return Exponential()


@dataclass(frozen=True)
class Linear(Readout):
    """The first predictors themselves."""

    count: int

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


class Exponential(Readout):
    """The mean under a log link."""

    outputs = 1

    def at(self, eta: Sequence[Floats]) -> Floats:
        return np.exp(eta[0])[None]

    def averaged(self, eta: Floats, derivatives: bool) -> tuple[Floats, Floats | None]:
        value = np.exp(eta[0, 0] + np.square(eta[0, 1:]).sum(axis=0) / 2)
        if not derivatives:
            return value[None], None
        slopes = np.zeros((1, *eta.shape))
        slopes[0, 0, 0], slopes[0, 0, 1:] = value, value * eta[0, 1:]
        return value[None], slopes


@dataclass(frozen=True, eq=False)
class Cumulative(Readout):
    """Means of ``scores``, (outputs, categories), for one binary trial or an ordinal response."""

    family: Binomial | Ordinal
    scores: Floats

    @property
    def outputs(self) -> int:
        return len(self.scores)

    def at(self, eta: Sequence[Floats]) -> Floats:
        return self._combine(curve_at(self.family.link, self._margins(eta)))

    def averaged(self, eta: Floats, derivatives: bool) -> tuple[Floats, Floats | None]:
        shrink = np.exp(-eta[-1, 0]) if self.family.scaled else 1.0
        margins, norm = self._margins(list(eta[:, 0])), np.sqrt(np.square(eta[0, 1:]).sum(axis=0))
        sd = np.broadcast_to(norm * shrink, margins.shape)
        found = smoothed_curve(self.family.link, margins.ravel(), sd.ravel(), derivatives)
        above, *rest = found.reshape(-1, *margins.shape)
        if not derivatives:
            return self._combine(above), None
        steps, (by_margin, by_sd) = np.diff(self.scores), rest
        slopes = np.zeros((self.outputs, *eta.shape))
        slopes[:, 0, 0] = steps @ by_margin * shrink
        slopes[:, 0, 1:] = (steps @ by_sd * shrink)[:, None] * eta[0, 1:] / np.where(norm, norm, 1)
        if isinstance(self.family, Ordinal):
            slopes[:, 1 : 1 + len(margins), 0] = -steps[:, :, None] * by_margin * shrink
        if self.family.scaled:
            slopes[:, -1, 0] = -steps @ (by_margin * margins + by_sd * sd)
        return self._combine(above), slopes

    def _margins(self, eta: Sequence[Floats]) -> Floats:
        """(cuts, ...): how far the location lies above each cut, in units of the scale."""
        margins = eta[0][None]
        if isinstance(self.family, Ordinal):
            margins = np.array([eta[0] - cut for cut in eta[1 : self.family.categories]])
        return margins * np.exp(-eta[-1]) if self.family.scaled else margins

    def _combine(self, above: Floats) -> Floats:
        if self.scores.tolist() == [[0, 1]]:
            return np.minimum(above, 1)
        # Covariates of the cuts can make them cross outside the data, which leaves no distribution.
        crossed = (np.diff(above, axis=0) > 1e-8).any(axis=0)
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
