"""Prior densities of printed parameters, in a form that Newton's method can climb.

SciPy gives only ``logpdf``. Its derivatives come from a quartic through five points that lie
between the same two kinks. Past the ends of the support it goes on as a parabola, so that any start
will do; `estimate.posterior_mode` sees to it that no estimate rests on that part.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from lvmodels.arrays import Floats, Ints
from lvmodels.core.differentiation import Jet

if TYPE_CHECKING:
    from lvmodels.core.origins import Recentred

# The points, their share of the distance over which the density changes (which leaves the
# curvature seven digits), and how many of their steps the middle one keeps from a kink or an end.
_STENCIL, _STEP, _INSET = np.arange(-2.0, 3), 3e-3, 2.5
_TO_POWERS = np.linalg.inv(np.vander(_STENCIL, increasing=True))
# An end is examined at these shares of the interquartile range. Between them, the log of a density
# that has a finite, positive limit changes by less than the next.
_PROBES, _LEVEL = np.array([1e-6, 1e-9]), 1e-3
# A smaller slope, or jump in the slope, is rounding, for each interquartile range.
_NO_SLOPE = 1e-4
# Where the density vanishes at an end, the parabola starts this near, or at this quantile.
_MARGIN, _TAIL = 3e-3, 1e-3
# Many of SciPy's log-densities are logs of densities, which underflow a little below this.
_LEAST_LOG = -600.0
# What `preference` takes off for each interquartile range outside the support.
_OUTSIDE = 100.0


class Corner(NamedTuple):
    """A point where a mode can lie though the slope is not zero.

    It adds ``min(least * t, most * t)`` to a smooth function of ``t = x - at``. At a kink those
    slopes are finite; at an end of the support, one is zero and the other infinite.
    """

    at: float
    least: float
    most: float
    mirrored: bool = False  # an SD of zero, through which the optimiser passes to its mirror image


class Prior:
    """A distribution of `scipy.stats`, within a parameter's range.

    Attributes
    ----------
    ends : (2,)
        Of the part of the range that has a density.
    poles : list of float
        The points in that part where the density, or its slope beside a peak, is infinite.
    margins : (2,)
        How far inside each end the parabola starts; zero unless the log-density is infinite there.
    """

    @np.errstate(all="ignore")
    def __init__(
        self, family: str, arguments: tuple[float, ...], allowed: tuple[float, float], is_sd: bool
    ) -> None:
        self.family, self.arguments = family, arguments
        support = np.array(self._family.support(*arguments), dtype=float)
        quantiles = self._family.ppf([_TAIL, 1 - _TAIL, 0.25, 0.5, 0.75], *arguments)
        self.median, self.spread = quantiles[3], max(quantiles[4] - quantiles[2], 1e-200)
        self.ends, self.margins = support.clip(*allowed), np.zeros(2)
        self.poles: list[float] = []
        self.corners: list[Corner] = []
        self._singular, self._bounds = np.array([-np.inf, np.inf]), self.ends.copy()
        for side in 0, 1:
            self._examine_end(side, support[side], allowed[side], quantiles[side])
        self._bounds = np.insert(self._bounds, 1, self._kinks())
        if is_sd and self.ends[0] == self.margins[0] == 0 and not self.poles:
            slope = self.smooth(np.zeros(1))[1, 0]
            if slope * self.spread < -_NO_SLOPE:
                self.corners.append(Corner(0.0, slope, -slope, mirrored=True))

    @property
    def _family(self) -> Any:
        from scipy import stats

        return getattr(stats, self.family)

    @np.errstate(all="ignore")
    def logpdf(self, x: Floats | float) -> Floats:
        return np.asarray(self._family.logpdf(x, *self.arguments))

    def share_beyond(self, low: float, high: float) -> float:
        """The larger of the probabilities below ``low`` and above ``high``."""
        below, within = self._family.cdf([low, high], *self.arguments)
        return float(max(below, 1 - within))

    @np.errstate(all="ignore")
    def smooth(self, x: Floats, closeness: float = 1.0) -> Floats:
        """(3, len(x)): the log-density and two derivatives, with `margins` times ``closeness``."""
        bounds, (low, high) = self._bounds, closeness * self.margins
        inside = x.clip(bounds[0] + low, bounds[-1] - high)
        piece = bounds[1:-1].searchsorted(inside, "right")
        left, right = bounds[piece], bounds[piece + 1]
        room = np.minimum(self.spread + np.abs(inside - self.median), right - left)
        step = _STEP * np.minimum(room, np.abs(self._singular[:, None] - inside).min(axis=0))
        middle = inside.clip(left + _INSET * step, right - _INSET * step)
        logs = self.logpdf(middle + _STENCIL[:, None] * step)
        powers, place = _TO_POWERS @ (logs - logs[2]), (inside - middle) / step
        value, slope, bend = (
            polynomial.polyval(place, polynomial.polyder(powers, order), False) / step**order
            for order in range(3)
        )
        beyond = x - inside
        bend = np.where(beyond == 0, bend, np.minimum(bend, 0))
        value += logs[2] + beyond * (slope + beyond * bend / 2)
        return np.array([value, slope + beyond * bend, bend])

    def _examine_end(self, side: int, end: float, limit: float, tail: float) -> None:
        inward = 1 - 2 * side
        if np.isinf(self.ends[side]):
            far = self.median - inward * self.spread * 2.0 ** np.arange(60)
            if not np.isfinite(logs := self.logpdf(far)).all() and logs[0] > _LEAST_LOG:
                self._bounds[side] = far[np.argmin(logs > _LEAST_LOG) - 1]
        if np.isinf(end):
            return
        near, nearer = self.logpdf(end + inward * self.spread * _PROBES)
        if abs(nearer - near) < _LEVEL:
            if inward * (end - limit) > 0:
                # Rounding may put the end itself outside.
                places = end + inward * np.spacing(abs(end) + self.spread) * np.arange(8)
                at = places[np.isfinite(self.logpdf(places)).argmax()]
                self.ends[side] = at
                least, most = sorted([0.0, inward * np.inf])
                self.corners.append(Corner(at, least, most))
            return
        self._singular[side] = end
        if end != self.ends[side]:
            return
        if nearer > near or nearer == np.inf:
            self.poles.append(end)
        elif abs(tail - end) > _MARGIN and self.logpdf(end + inward * _MARGIN) > _LEAST_LOG:
            self.margins[side] = _MARGIN
        else:
            self.margins[side] = abs(tail - end)

    def _kinks(self) -> Floats:
        """SciPy's densities have them only at ``loc`` plus ``scale`` times 0, 1 or a shape."""
        *shapes, loc, scale = self.arguments
        places, steps = np.unique(loc + scale * np.array([0, 1, *shapes])), self.spread * _PROBES
        places = places[(places > self.ends[0] + steps[0]) & (places < self.ends[1] - steps[0])]
        left, at, right = self.logpdf(
            places[:, None] + np.multiply.outer([-1, 0, 1], steps)[:, None]
        )
        jump, finer = ((2 * at - left - right) / steps).T
        # The jump is the same at any step if it is a kink's. At a cusp it grows.
        is_sharp = jump * self.spread > _NO_SLOPE
        is_kink = is_sharp & np.isclose(finer, jump, rtol=0.1, atol=0)
        self.poles += places[is_sharp & ~is_kink & (finer > jump) | np.isposinf(at[:, 0])].tolist()
        halves = zip(places[is_kink], jump[is_kink] / 2, strict=True)
        self.corners += [Corner(place, -half, half) for place, half in halves]
        return places[is_kink]


@dataclass(frozen=True, eq=False)
class Priors:
    """Independent priors. Each distribution is evaluated once for all its parameters."""

    shared: tuple[tuple[Prior, Ints], ...]
    origins: tuple["Recentred", ...] = ()  # these lead in turn from the values to the printed ones

    @cached_property
    def numbers(self) -> Ints:
        return np.concatenate([numbers for _, numbers in self.shared])

    @cached_property
    def by_parameter(self) -> dict[int, Prior]:
        return {number: prior for prior, numbers in self.shared for number in numbers.tolist()}

    def behind(self, recentred: "Recentred") -> "Priors":
        """The same priors for the inner values of a problem."""
        moved = recentred.changes[self.numbers].any() or self.origins
        return replace(self, origins=(recentred, *self.origins)) if moved else self

    def log_density(self, values: Floats) -> float:
        printed = self._printed(values)
        return float(sum(prior.logpdf(printed[numbers]).sum() for prior, numbers in self.shared))

    def preference(self, values: Floats) -> float:
        """`log_density`, but finite outside the support, and the lower the further outside."""
        printed, total = self._printed(values), 0.0
        for prior, numbers in self.shared:
            inside = printed[numbers].clip(*prior.ends)
            outside = np.abs(printed[numbers] - inside).sum() / prior.spread
            total += prior.smooth(inside)[0].sum() - _OUTSIDE * outside
        return total

    def excludes(self, number: int, value: float) -> bool:
        """Whether this parameter has a prior, with no finite log-density at this value."""
        prior = self.by_parameter.get(number)
        return prior is not None and not np.isfinite(prior.logpdf(value))

    def informative(self, values: Floats) -> list[int]:
        """The parameters whose priors are not flat at these printed values."""
        found = []
        for prior, numbers in self.shared:
            _, slope, bend = np.abs(prior.smooth(values[numbers]))
            found += numbers[(slope + bend * prior.spread) * prior.spread > _NO_SLOPE].tolist()
        return found

    def printed(self, values: Jet) -> Jet:
        for recentred in self.origins:
            values = recentred.printed_jet(values)
        return values

    def _printed(self, values: Floats) -> Floats:
        for recentred in self.origins:
            values = recentred.printed(values)
        return values
