"""Ordered categories."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.families.base import LEAST_VARIANCE
from lvmodels.families.binomial import Thresholded
from lvmodels.families.calculus import (
    Derivatives,
    add_scale,
    aligned,
    as_derivatives,
    doubled,
    smallest,
    wanted,
)
from lvmodels.families.categorical import Categorical, category_shares
from lvmodels.families.declarations import (
    LOCATION,
    LOG_SCALE,
    LinearPredictor,
    Support,
    cut_predictors,
)
from lvmodels.families.links import CdfLink, Interval

# Between closer cuts, a difference of two probabilities leaves too few digits in float32.
_NARROW = 0.1


@dataclass(frozen=True)
class Ordinal(Thresholded, Categorical):
    """``P(y > k) = F((location - cut_k) / scale)``, so two categories are a binary response.

    Predictors: the location, each cut and, if ``scaled``, the log scale. The active ones are the
    location, the cut below, the cut above and the log scale. cloglog is as in gllamm and R's
    ``clmm``. loglog is the proportional-hazards model, which ``clm`` and ``polr`` call cloglog.
    """

    name, support = "ordinal", Support.ORDERED
    cumulative, cuts_note = True, "P(y <= k) = F(cut - predictor)"

    link: str = "logit"
    categories: int = 2
    scaled: bool = False

    @property
    def predictors(self) -> tuple[LinearPredictor, ...]:
        return (LOCATION, *cut_predictors(self.categories), *[LOG_SCALE] * self.scaled)

    def with_scale(self) -> Self:
        return replace(self, scaled=True)

    def with_categories(self, count: int) -> Self:
        return replace(self, categories=count)

    @property
    def error(self) -> CdfLink:
        """The distribution of the latent response's error: ``P(y <= k)`` is its cdf at the cut."""
        return self.link_function.mirrored

    def active(self, y: Ints) -> Ints:
        below = np.where(y > 0, y, -1)
        above = np.where(y < self.categories - 1, y + 1, -1)
        places = [np.zeros_like(y), below, above, np.full_like(y, self.categories)]
        return np.stack(places[: 3 + self.scaled])

    @np.errstate(all="ignore")
    def derivatives(
        self,
        y: Floats,
        trials: Floats | None,
        eta: Sequence[Floats],
        order: int,
        wrt: Sequence[int] | None = None,
    ) -> Derivatives:
        y, (location, lower, upper, *log_scale) = aligned(y, trials, eta)
        variables = wanted(wrt, 3 + self.scaled)
        if self.scaled:
            shrink = np.exp(-log_scale[0])
            location, lower, upper = location * shrink, lower * shrink, upper * shrink
        cuts = Interval(lower, upper, y > 0, y < self.categories - 1)
        if self.normal_error and y.dtype == np.float32 and smallest(cuts.gap) < _NARROW:
            location, lower, upper = doubled(location, lower, upper)
            cuts = cuts._replace(lower=lower, upper=upper)
        table = self.error.interval(location, cuts, order, any(variables))
        if self.scaled:
            add_scale(table, [location, lower, upper], shrink, order, 3 in variables)
        return as_derivatives(table, y.dtype)

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        return self.predictors_for(category_shares(y, weight, self.categories))

    def predictors_for(self, probabilities: Floats) -> Floats:
        cuts = self.error(np.cumsum(probabilities[:-1], axis=0))
        zero = np.zeros_like(cuts[:1])
        return np.concatenate([zero, cuts, *[zero] * self.scaled])

    def outcomes(self, trials: Floats | None = None) -> int:
        return self.categories

    def residuals(
        self, kind: str, eta: Sequence[Floats], y: Floats, trials: Floats | None
    ) -> Floats:
        if kind != "pearson":
            return super().residuals(kind, eta, y, trials)
        p = self._tail_probabilities(eta)
        codes = np.arange(self.categories).reshape(-1, *[1] * eta[0].ndim)
        mean = (codes * p).sum(axis=0)
        return ((y - mean) / np.sqrt(((codes - mean) ** 2 * p).sum(axis=0) + LEAST_VARIANCE))[None]

    def _tail_probabilities(self, eta: Sequence[Floats]) -> Floats:
        """Each from the nearer tail, since a residual divides by what is left there."""
        shrink = np.exp(-eta[-1]) if self.scaled else 1.0
        margins = np.array([(eta[0] - cut) * shrink for cut in eta[self.cuts]])
        link, one = self.link_function, np.ones_like(margins[:1])
        above = np.concatenate([one, link.inverse(margins), 0 * one])
        below = np.concatenate([0 * one, link.survival(margins), one])
        return np.where(above[:-1] < below[1:], above[:-1] - above[1:], below[1:] - below[:-1])
