"""A density with a normal effect integrated out, read from a table.

For each outcome, ``log E f(y | eta + sd z)`` is a smooth function of ``eta``. It is integrated on
a coarse grid, interpolated to a fine one, and read off by Taylor's formula from the nearest entry.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar, NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.families.base import Density, Derivatives, Family
from lvmodels.integrate.refine import following, refine
from lvmodels.normal_rules import graded

# Integrals are taken this far apart in eta (further if the SD is large), at most so many for each
# outcome. Polynomials through so many of them then fill in so many steps between each two.
_COARSE_SPACING, _MOST_COARSE = 0.35, 2_000
_STENCIL, _FINE_STEPS = 8, 16
_INNER_POINTS = (11, 15, 21, 31, 45, 67, 101, 151, 227)
# The relative error of a log-density: no finer outer rule reveals it, so it must be negligible.
_INNER_TOLERANCE = 2e-6
# A mode serves once Newton's decrement is below this, a step of a tenth of an SD.
_MODE_DECREMENT = 0.01
# In binary responses: the own effect limits what a count can say, however large it is.
_INFORMATION = 5.0
_SECOND = [2, 4, 5]  # the rows of second derivatives


class DensityTable(NamedTuple):
    """For each outcome, a stretch of ``length`` equally spaced entries."""

    low: Floats  # (outcomes,)
    spacing: Floats  # (outcomes,)
    length: int
    # By dtype, (9, outcomes * length): the log-density, then by eta, eta2, sd, eta sd and sd2, and
    # last the slopes along eta of those three second derivatives.
    entries: dict[np.dtype, Floats]


@dataclass(eq=False)
class Smoothed(Density):
    """Predictors are the location and the effect's SD; ``y`` numbers the outcomes.

    `tabulate` must be called for the coefficients in use before `derivatives`.
    """

    name: ClassVar[str] = "smoothed"
    log_concave = True  # as the inner density is, by Prekopa's theorem
    inner: Family
    y: Floats  # (outcomes,)
    trials: Floats | None
    table: DensityTable | None = None

    def information(self, y: Floats) -> Floats | float:
        return _INFORMATION

    def constant(self, y: Floats, trials: Floats | None) -> Floats | float:
        constant = self.inner.constant(self.y, self.trials)
        return np.broadcast_to(constant, self.y.shape)[y.astype(int)]

    def tabulate(self, low: Floats, high: Floats, sd: Floats) -> None:
        """Cover each outcome's range of locations, at its SD."""
        wanted = (high - low) / (_COARSE_SPACING * np.maximum(1, np.abs(sd) / 2))
        steps = int(np.clip(np.ceil(wanted.max()), 1, _MOST_COARSE))
        spacing = np.maximum(high - low, _COARSE_SPACING) / steps
        eta = low[:, None] + spacing[:, None] * (
            np.arange(steps + _STENCIL - 1) + 1 - _STENCIL // 2
        )
        coarse = self._integrate(eta, sd[:, None])
        windows = np.lib.stride_tricks.sliding_window_view(coarse, _STENCIL, axis=-1)
        weights, slopes = _interpolation()
        bends = windows[_SECOND] / spacing[:, None, None]
        fine = np.concatenate(
            [windows.reshape(-1, _STENCIL) @ weights, bends.reshape(-1, _STENCIL) @ slopes]
        ).reshape(len(coarse) + len(_SECOND), -1)
        self.table = DensityTable(
            low, spacing / _FINE_STEPS, steps * _FINE_STEPS, {fine.dtype: fine}
        )

    def derivatives(
        self,
        y: Floats,
        trials: Floats | None,
        eta: Sequence[Floats],
        order: int,
        wrt: Sequence[int] | None = None,
    ) -> Derivatives:
        assert self.table is not None
        low, spacing, length, entries = self.table
        dtype, outcome = eta[0].dtype, y.astype(np.intp)
        if dtype not in entries:
            entries[dtype] = entries[np.dtype(float)].astype(dtype)
        spacing = spacing.astype(dtype)[outcome]
        offset = eta[0] - low.astype(dtype)[outcome]
        nearest = offset * (1 / spacing)
        np.clip(np.rint(nearest, out=nearest), 0, length - 1, out=nearest)
        index = nearest.astype(np.intp)
        index += outcome * length
        nearest *= spacing
        offset -= nearest

        def read(row: int) -> Floats:
            return _take_in_place_order(entries[dtype][row], index)

        def moved(nearest_entry: Floats, slope_row: int) -> Floats:
            # Without this, the Hessian has an error that hides a ridge under every rule.
            change = read(slope_row)
            change *= offset
            return np.add(nearest_entry, change, out=change)

        value, slope, curvature = read(0), read(1), read(2)
        half_change = np.multiply(curvature, offset, out=nearest)
        half_change *= 0.5
        slope += half_change
        value += slope * offset
        second: dict[tuple[int, int], Floats] = {}
        found = Derivatives(value, second=second)
        if order:
            slope += half_change
            found.first[0] = slope
            if order > 1:
                second[0, 0] = moved(curvature, 6)
            if wrt is None or 1 in wrt:
                mixed = read(4)
                if order > 1:
                    second.update({(0, 1): moved(mixed, 7), (1, 1): moved(read(5), 8)})
                offset *= mixed
                found.first[1] = np.add(offset, read(3), out=offset)
        return found

    def _integrate(self, eta: Floats, sd: Floats) -> Floats:
        """(6, outcomes, locations): the table's rows, by adaptive quadrature."""
        y, trials = self.y[:, None], None if self.trials is None else self.trials[:, None]
        mode, scale = _modes(self.inner, y, trials, eta, sd)

        def rows(points: int, some: slice, order: int) -> Floats:
            rule = graded(1, points)
            standard = rule.z[0, :, None, None]
            z = mode[:, some] + scale[:, some] * standard
            found = self.inner.derivatives(y, trials, [eta[:, some] + sd * z], order)
            joint = found.value - 0.5 * (z * z - standard**2) + rule.log_weight[:, None, None]
            peak = joint.max(axis=0)
            weight = np.exp(np.maximum(joint - peak, -300))
            total = weight.sum(axis=0)
            value = np.log(total * scale[:, some]) + peak
            if not order:
                return value
            weight /= total
            first, second = found.first[0], found.second[0, 0] * weight
            scores = np.stack([first, first * z])
            mean = np.einsum("aqce,qce->ace", scores, weight)
            scores -= mean[:, None]
            bend = np.einsum("aqce,bqce->abce", scores * weight, scores)
            bend[0, 0] += second.sum(axis=0)
            for place in (0, 1), (1, 1):
                second *= z
                bend[place] += second.sum(axis=0)
            return np.stack([value, mean[0], bend[0, 0], mean[1], bend[0, 1], bend[1, 1]])

        def excess(coarse: Floats, fine: Floats, _: int) -> float:
            change = np.abs(fine - coarse) / (1 + np.abs(fine))
            return float(np.fmax.reduce(change, axis=None, initial=0)) / _INNER_TOLERANCE

        finer, sample = following(_INNER_POINTS), slice(2, None, 5)
        last = refine(_INNER_POINTS[0], lambda points: rows(points, sample, 0), excess, finer=finer)
        assert last is not None
        # The coarser of the two that agree is accurate enough.
        return rows(_INNER_POINTS[_INNER_POINTS.index(last.rule) - 1], slice(None), 2)


def _modes(
    density: Density, y: Floats, trials: Floats | None, eta: Floats, sd: Floats
) -> tuple[Floats, Floats]:
    """The effect's posterior mode and scale, by Newton's method within a shrinking bracket."""
    z = np.zeros(eta.shape)
    low, high = np.full(eta.shape, -np.inf), np.full(eta.shape, np.inf)
    for _ in range(200):
        found = density.derivatives(y, trials, [eta + sd * z], 2)
        slope, precision = sd * found.first[0] - z, 1 - sd * sd * found.second[0, 0]
        step = slope / precision
        if not (step * slope > _MODE_DECREMENT).any():
            break
        low, high = np.where(slope > 0, z, low), np.where(slope > 0, high, z)
        z = z + np.clip(step, -2 - np.abs(z), 2 + np.abs(z))
        outside = np.isfinite(high - low) & (np.abs(2 * z - low - high) > 0.95 * (high - low))
        z = np.where(outside & (step * slope > _MODE_DECREMENT), (low + high) / 2, z)
    return z + step, 1 / np.sqrt(precision)


@cache
def _interpolation() -> tuple[Floats, Floats]:
    """(stencil, fine steps): Lagrange's weights and their slopes, within the middle interval."""
    known = np.arange(_STENCIL) + 1.0 - _STENCIL // 2
    wanted = np.arange(_FINE_STEPS) / _FINE_STEPS
    polynomials, powers = np.linalg.inv(np.vander(known)).T, np.vander(wanted, _STENCIL).T
    return polynomials @ powers, polynomials[:, :-1] * np.arange(_STENCIL - 1, 0, -1) @ powers[1:]


def _take_in_place_order(entries: Floats, index: Ints) -> Floats:
    """``entries[index]``, laid out in memory as ``index`` is."""
    out = np.empty_like(index, dtype=entries.dtype)
    np.take(entries, index.ravel("K"), out=out.ravel("K"), mode="clip")
    return out
