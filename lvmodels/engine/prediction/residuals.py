"""Residuals at given predictors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import beta, betainc, hyp2f1, xlogy

from lvmodels.arrays import Floats
from lvmodels.engine.prediction.readouts import Softmax, readout
from lvmodels.families import Binomial, Ordinal
from lvmodels.families.base import Family
from lvmodels.families.links import link_named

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
