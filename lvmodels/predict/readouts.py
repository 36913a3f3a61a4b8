"""What is predicted of an observation, at given predictors or averaged over normal ones."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import beta, betainc, hyp2f1, xlogy

from lvmodels.arrays import Floats
from lvmodels.families import Binomial, Ordinal
from lvmodels.families.base import Family
from lvmodels.families.links import link_named
from lvmodels.predict.smoothing import curve_at, smoothed_curve, smoothed_softmax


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


_TINY = 1e-150


@dataclass(frozen=True)
class Residual:
    """``kind`` is "pearson", "deviance" or "anscombe". Each is scaled by the dispersion.

    An unordered category is taken as a binary response of its own. An ordinal response is its
    category's number; its deviance residual is left without a sign, and it has no Anscombe's.
    """

    family: Family
    kind: str

    def __call__(self, eta: Sequence[Floats], y: Floats, trials: Floats | None) -> Floats:
        """(outputs, ...)."""
        family, shares = self.family, readout(self.family, "mean")
        if isinstance(shares, Softmax):
            p = shares.at(eta)
            chosen = np.arange(len(p)).reshape(-1, *[1] * (p.ndim - 1)) == y
            return self._binomial(1.0 * chosen, 1.0, p, 1 - p)
        if isinstance(family, Binomial):
            link = link_named(family.link)
            z = eta[0] * np.exp(-eta[1]) if len(eta) > 1 else eta[0]
            count = 1.0 if trials is None else trials
            return self._binomial(y, count, link.cdf(z), link.survival(z))[None]
        if isinstance(family, Ordinal):
            if self.kind == "deviance":
                return np.sqrt(family.deviance(y, None, eta))[None]
            p = _ordinal_probabilities(family, eta)
            codes = np.arange(family.categories).reshape(-1, *[1] * eta[0].ndim)
            mean = (codes * p).sum(axis=0)
            return ((y - mean) / np.sqrt(((codes - mean) ** 2 * p).sum(axis=0) + _TINY))[None]
        mean = family.mean(eta)
        if self.kind == "deviance":
            return (np.sign(y - mean) * np.sqrt(family.deviance(y, None, eta)))[None]
        variance = np.maximum(family.variance(eta), _TINY)
        if self.kind == "pearson" or family.name == "gaussian":
            return ((y - mean) / np.sqrt(variance))[None]
        if family.name == "gamma":
            return (3 * (np.cbrt(y / mean) - 1) * np.exp(eta[1] / 2))[None]
        alpha = np.exp(eta[1]) if family.name == "negbin" else None
        change = _count_transform(y, alpha) - _count_transform(mean, alpha)
        return (change / variance ** (1 / 6))[None]

    def _binomial(self, y: Floats, trials: Floats | float, p: Floats, q: Floats) -> Floats:
        p, q, share = np.maximum(p, _TINY), np.maximum(q, _TINY), y / np.maximum(trials, 1)
        difference = share * q - (1 - share) * p
        if self.kind == "pearson":
            return difference * np.sqrt(trials / (p * q))
        if self.kind == "deviance":
            half = xlogy(share, share / p) + xlogy(1 - share, (1 - share) / q)
            return np.sign(difference) * np.sqrt(2 * trials * np.maximum(half, 0))
        # By symmetry the rarer outcome may be counted, which keeps the digits.
        rare = np.where(p < q, share, 1 - share)
        change = betainc(2 / 3, 2 / 3, rare) - betainc(2 / 3, 2 / 3, np.minimum(p, q))
        change *= np.where(p < q, 1, -1) * beta(2 / 3, 2 / 3)
        return np.sqrt(trials) * change / (p * q) ** (1 / 6)


def _ordinal_probabilities(family: Ordinal, eta: Sequence[Floats]) -> Floats:
    """Each from the nearer tail, since a residual divides by what is left there."""
    shrink = np.exp(-eta[-1]) if family.scaled else 1.0
    margins = np.array([(eta[0] - cut) * shrink for cut in eta[1 : family.categories]])
    link, one = link_named(family.link), np.ones_like(margins[:1])
    above = np.concatenate([one, link.cdf(margins), 0 * one])
    below = np.concatenate([0 * one, link.survival(margins), one])
    return np.where(above[:-1] < below[1:], above[:-1] - above[1:], below[1:] - below[:-1])


def _count_transform(count: Floats, alpha: Floats | None) -> Floats:
    """The integral of ``variance ** (-1 / 3)`` up to this mean."""
    poisson = 1.5 * count ** (2 / 3)
    return poisson if alpha is None else poisson * hyp2f1(2 / 3, 1 / 3, 5 / 3, -alpha * count)
