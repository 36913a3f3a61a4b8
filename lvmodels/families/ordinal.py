"""Ordered categories."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.families.base import Derivatives
from lvmodels.families.calculus import (
    add_scale,
    aligned,
    as_derivatives,
    doubled,
    smallest,
    wanted,
)
from lvmodels.families.categorical import Categorical, category_shares
from lvmodels.families.links import Interval, Link, link_named

# Between closer cuts, a difference of two probabilities leaves too few digits in float32.
_NARROW = 0.1


@dataclass(frozen=True)
class Ordinal(Categorical):
    """``P(y > k) = F((location - cut_k) / scale)``, so two categories are a binary response.

    Predictors: the location, each cut and, if ``scaled``, the log scale. The active ones are the
    location, the cut below, the cut above and the log scale. cloglog is as in gllamm and R's
    ``clmm``. loglog is the proportional-hazards model, which ``clm`` and ``polr`` call cloglog.
    """

    name: ClassVar[str] = "ordinal"
    link: str
    categories: int
    scaled: bool = False

    def __post_init__(self) -> None:
        link_named(self.link)

    @property
    def n_predictors(self) -> int:
        return self.categories + self.scaled

    @property
    def error(self) -> Link:
        """The distribution of the latent response's error: ``P(y <= k)`` is its cdf at the cut."""
        return link_named(self.link).mirrored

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
        if self.link == "probit" and y.dtype == np.float32 and smallest(cuts.gap) < _NARROW:
            location, lower, upper = doubled(location, lower, upper)
            cuts = cuts._replace(lower=lower, upper=upper)
        table = self.error.interval(location, cuts, order, any(variables))
        if self.scaled:
            add_scale(table, [location, lower, upper], shrink, order, 3 in variables)
        return as_derivatives(table, y.dtype)

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        cumulative = np.cumsum(category_shares(y, weight, self.categories))[:-1]
        cuts = self.error.quantile(cumulative)
        return np.concatenate([[0.0], cuts, [0.0] * self.scaled])

    def outcomes(self, trials: Floats | None = None) -> int:
        return self.categories

    def error_variance(self, eta: Sequence[Floats] | None = None) -> Floats | float | None:
        variance = self.error.variance
        return variance * np.exp(2 * eta[-1]) if self.scaled and eta is not None else variance
