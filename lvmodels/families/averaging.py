"""A link's curve, a softmax or any smooth function, averaged over normal predictors.

The rule is the trapezoid's. For a curve that is analytic within ``d`` of the real line, its error
against a standard normal is about ``exp(d**2 / 2 - 2 pi d / step)``, so the step shrinks as one
over the SD. Gauss-Hermite nodes would have to grow with its square.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.families.links import CdfLink, Logit, Probit
from lvmodels.normal_rules import quasi_random

_ELEMENTS = 60_000  # of rows times nodes at a time, which stay in the cache
# Rows whose SDs lie in one band share a rule. Below the least SD a rule gets no shorter, and
# beyond the most the curve is a step to the eye.
_BANDS_PER_OCTAVE, _LEAST_SD, _MOST_SD = 4, 0.125, 1000.0
_ZERO_SD, _NO_SPREAD = 1e-10, -1000  # an SD that is only rounding, and its band
_CENTRE = np.zeros(1), np.ones(1)
# The distance d: the logistic has poles at pi, and exp(-exp(z)) blows up at pi / 2.
_LOGISTIC_STRIP, _GUMBEL_STRIP = np.pi, 1.4
# Minus the log of a rule's error, and the z beyond which less than that is left.
_CURVE_ACCURACY, _CURVE_REACH = 21, 6.5
_PRODUCT_ACCURACY, _PRODUCT_REACH = 16, 5.6
_MOST_SHIFT = 30  # of a rare event's z: the normal density underflows soon after
_STEEPNESS = 4  # an unknown function is taken to bend up to so many times faster than the logistic
_MOST_PRODUCT_DIMENSIONS, _MOST_PRODUCT_NODES = 3, 250_000
# Quasi-random nodes, and how many there are where utilities differ with more than this SD
_DRAWS, _MANY_DRAWS, _STEEP_SD = 4096, 65_536, 3.0
# While slopes sum to less, odds at the nodes can be formed apart from the rows' without underflow.
_MOST_SHARED_SPREAD = 40
# Interpolation at this step has a relative error of 1e-10, and of 1e-7 in its slope.
_KNOT_STEP, _KNOT_MARGINS = 2.0**-7, (-1, 4)
_CUBIC = np.linalg.inv(np.vander(np.arange(-1.0, 3)))


def smoothed_curve(link: CdfLink, mean: Floats, sd: Floats, slopes: bool) -> Floats:
    """``E F(mean + sd z)`` for flat arrays, then if ``slopes`` its derivatives by mean and SD."""
    logistic = isinstance(link, Logit)
    if isinstance(link, Probit):
        shrink = 1 / np.sqrt(1 + sd**2)
        parts = [link.inverse(mean * shrink)]
        if slopes:
            by_mean = link.slope(mean * shrink) * shrink
            parts += [by_mean, -by_mean * mean * sd * shrink**2]
        return np.array(parts)

    if logistic and len(mean) and not np.ptp(sd):
        low, high = np.floor(np.array([mean.min(), mean.max()]) / _KNOT_STEP) + _KNOT_MARGINS
        if 4 * (high - low) < len(mean):
            return _interpolated(_KNOT_STEP * np.arange(low, high), mean, sd[0], slopes)

    found = np.empty((3 if slopes else 1, len(mean)))
    bands, strip = _band(sd), _LOGISTIC_STRIP if logistic else _GUMBEL_STRIP
    for band in np.unique(bands):
        rows, top = np.flatnonzero(bands == band), _band_top(band)
        # A rare event comes from the tail of z, so the nodes follow it there.
        peak = min(top, np.abs(mean[rows]).max() / top, _MOST_SHIFT) if top else 0
        reach = _CURVE_REACH + np.ceil(peak)
        z, weight = trapezoid(_step(strip, top, _CURVE_ACCURACY), reach) if top else _CENTRE
        height = max(1, _ELEMENTS // len(z))
        for start in range(0, len(rows), height):
            own = rows[start : start + height]
            eta = mean[own] + np.outer(z, sd[own])
            found[0, own] = weight @ curve_at(link, eta)
            if slopes:
                density = _logistic_density(eta) if logistic else link.slope(eta)
                found[1:, own] = np.array([weight, weight * z]) @ density
    return found


def _interpolated(knots: Floats, mean: Floats, sd: float, slopes: bool) -> Floats:
    """For many rows with one SD: the cubic through the four nearest of the logit's ``knots``."""
    table = smoothed_curve(Logit(), knots, np.full(len(knots), sd), slopes)
    cubics = _CUBIC @ np.lib.stride_tricks.sliding_window_view(table, 4, axis=1).swapaxes(1, 2)
    within, place = np.modf((mean - knots[1]) / _KNOT_STEP)
    place = place.astype(np.intp)
    found = np.zeros((len(table), len(mean)))
    for own, cubic in zip(found, cubics, strict=True):
        for coefficients in cubic:
            own *= within
            own += coefficients.take(place)
    np.minimum(found[0], 1, out=found[0])
    return found


def smoothed_softmax(
    mean: Floats, slopes: Floats, derivatives: bool
) -> tuple[Floats, Floats | None]:
    """``E softmax(mean + slopes u)`` for (outcomes, rows) and (outcomes, dimensions, rows).

    The derivatives are (outcomes, outcomes, 1 + dimensions, rows): by each mean, then its slopes.
    """
    count = len(mean)
    slopes = slopes - slopes.mean(axis=0)
    # The differences between utilities span one direction fewer than there are outcomes.
    spread, axes = _directions(slopes, count - 1)
    z, weight = _product_rule(tuple(_band(np.ptp(spread, axis=1).max(axis=0)).tolist()))
    moments = np.vstack([weight, weight * z]).T

    if len(spread) == 1 and np.abs(spread).sum() < _MOST_SHARED_SPREAD:
        value, products = _shared_sums(mean, _odds(spread[0] @ z, 0), moments, derivatives)
    else:
        value, products = _row_sums(mean, spread, z, moments, derivatives)
    if products is None:
        return value.T, None
    # Probabilities sum to 1, so the sum of the products over one outcome is the other's moment.
    jacobian = -products
    jacobian[:, np.arange(count), np.arange(count)] += products.sum(axis=2)
    return value.T, _by_dimensions(jacobian, axes)


def smoothed_function(
    function: Callable[[Sequence[Floats]], Floats],
    gradient: Callable[[Sequence[Floats]], Floats] | None,
    eta: Floats,
) -> tuple[Floats, Floats | None]:
    """``E function(mean + slopes u)``, with shapes as for `Readout.averaged`.

    ``gradient`` gives (predictors, outputs, ...). The derivative of the average by a predictor's
    mean is ``E gradient``, and by its slopes ``E gradient u``.
    """
    spread, axes = _directions(eta[:, 1:], int(eta[:, 1:].any(axis=(1, 2)).sum()))
    sds = np.abs(spread).max(axis=(0, 1), initial=0)
    # A mean that grows like an exponential takes its mass from that many SDs further out.
    further = min(float(np.ceil(sds.max(initial=0))), _MOST_SHIFT)
    z, weight = _product_rule(tuple(_band(_STEEPNESS * sds).tolist()), further)
    moments = np.vstack([weight, weight * z]).T
    values, jacobians, height = [], [], max(1, _ELEMENTS // len(weight))
    for start in range(0, eta.shape[2] or 1, height):
        own = slice(start, start + height)
        shifts = (spread[own] if len(spread) > 1 else spread) @ z
        nodes = list(eta[:, 0, own, None] + shifts.swapaxes(0, 1))
        values.append(function(nodes) @ weight)
        if gradient is not None:
            jacobians.append((gradient(nodes) @ moments).transpose(2, 1, 0, 3))
    value = np.concatenate(values, axis=1)
    return value, _by_dimensions(np.concatenate(jacobians), axes) if jacobians else None


def _directions(slopes: Floats, rank: int) -> tuple[Floats, Floats]:
    """(predictors, dimensions, rows) slopes on the at most ``rank`` directions that they span.

    Gives (rows, predictors, directions) and the (rows, directions, dimensions) axes. Rows that are
    all alike become one.
    """
    slopes = slopes.transpose(2, 0, 1)
    if (slopes == slopes[:1]).all():
        slopes = slopes[:1]
    axes = np.eye(slopes.shape[2])[None]
    if slopes.shape[2] > rank or (len(slopes) == 1 and slopes.size):
        axes = np.linalg.svd(slopes, full_matrices=False)[2][:, :rank]
    return slopes @ axes.swapaxes(1, 2), axes


def _by_dimensions(jacobian: Floats, axes: Floats) -> Floats:
    """From (rows, outputs, predictors, 1 + directions) to the shape of `Readout.averaged`."""
    by_slopes = jacobian[..., 1:] @ axes[:, None]
    return np.concatenate([jacobian[..., :1], by_slopes], axis=3).transpose(1, 2, 3, 0)


def _row_sums(
    mean: Floats, spread: Floats, z: Floats, moments: Floats, pairs: bool
) -> tuple[Floats, Floats | None]:
    """The (rows, outcomes) mean probabilities, and ``moments`` of the product of each pair."""
    count, rows = mean.shape
    value = np.empty((rows, count))
    products = np.empty((rows, count, count, moments.shape[1])) if pairs else None
    height = max(1, 4 * _ELEMENTS // (len(moments) * count))
    for start in range(0, rows, height):
        own = slice(start, start + height)
        p = _odds(mean[:, own].T[:, :, None] + (spread[own] if len(spread) > 1 else spread) @ z, 1)
        p /= p.sum(axis=1, keepdims=True)
        value[own] = p @ moments[:, 0]
        if products is not None:
            for moment, tilted in enumerate(moments.T):
                products[own, :, :, moment] = (p * tilted) @ p.swapaxes(1, 2)
    return value, products


def _shared_sums(
    mean: Floats, shared: Floats, moments: Floats, pairs: bool
) -> tuple[Floats, Floats | None]:
    """`_row_sums` where all rows have the same (outcomes, nodes) odds: matrix products alone."""
    odds, count = _odds(mean.T, 1), len(mean)
    value = np.zeros(odds.shape)
    products = np.zeros((len(odds), count * count * moments.shape[1])) if pairs else None
    width = max(1, min(_ELEMENTS // 64, 16 * _ELEMENTS // (count * count * moments.shape[1])))
    for first in range(0, len(moments), width):
        nodes, own_moments = shared[:, first : first + width].T, moments[first : first + width]
        weighted = nodes * own_moments[:, :1]
        if pairs:
            paired = np.einsum("ni,nj,ns->nijs", nodes, nodes, own_moments).reshape(len(nodes), -1)
        height = _ELEMENTS // len(nodes)
        for start in range(0, len(odds), height):
            own = slice(start, start + height)
            inverse = odds[own] @ nodes.T
            value[own] += np.reciprocal(inverse, out=inverse) @ weighted
            if products is not None:
                products[own] += np.square(inverse, out=inverse) @ paired
    if products is not None:
        products = products.reshape(len(odds), count, count, -1)
        products *= (odds[:, :, None] * odds[:, None])[..., None]
    return value * odds, products


def _band(sd: Floats) -> Floats:
    """SDs in classes, each of which has one rule."""
    octaves = np.log2(np.clip(sd, _LEAST_SD, _MOST_SD))
    return np.where(sd > _ZERO_SD, np.ceil(_BANDS_PER_OCTAVE * octaves), _NO_SPREAD)


def _band_top(band: float) -> float:
    return 0.0 if band == _NO_SPREAD else float(2 ** (band / _BANDS_PER_OCTAVE))


def _step(strip: float, sd: float, accuracy: float) -> float:
    """The step whose error is about ``exp(-accuracy)``."""
    distance = min(strip / sd, np.sqrt(2 * accuracy))
    return float(2 * np.pi * distance / (accuracy + distance**2 / 2))


def trapezoid(step: float, reach: float) -> tuple[Floats, Floats]:
    half = int(reach / step + 0.5)
    z = step * np.arange(-half, half + 1)
    weight = np.exp(-0.5 * z * z)
    return z, weight / weight.sum()


@lru_cache(maxsize=16)
def _product_rule(bands: tuple[float, ...], further: float = 0) -> tuple[Floats, Floats]:
    """(directions, nodes) and their weights."""
    reach, tops = _PRODUCT_REACH + further, np.array([_band_top(band) for band in bands])
    if (count := int(np.count_nonzero(tops))) > _MOST_PRODUCT_DIMENSIONS:
        nodes, log_weight = quasi_random(count, _MANY_DRAWS if tops.max() > _STEEP_SD else _DRAWS)
        weight = np.exp(log_weight)
    else:
        steps = np.array([_step(_LOGISTIC_STRIP, top, _PRODUCT_ACCURACY) for top in tops[tops > 0]])
        while np.prod(2 * reach / steps) > _MOST_PRODUCT_NODES:
            steps[steps.argmin()] *= 1.05
        nodes, weight = np.empty((0, 1)), np.ones(1)
        for step in steps:
            line, own = trapezoid(step, reach)
            nodes = np.vstack([nodes.repeat(len(line), axis=1), np.tile(line, len(weight))])
            weight = np.outer(weight, own).ravel()
        # The corners of the product carry no mass.
        kept = np.square(nodes).sum(axis=0) < (reach + 0.6) ** 2
        nodes, weight = nodes[:, kept], weight[kept]
    z = np.zeros((len(tops), len(weight)))
    z[tops > 0] = nodes
    return z, weight / weight.sum()


def _odds(eta: Floats, axis: int) -> Floats:
    return np.exp(eta - eta.max(axis=axis, keepdims=True))


def curve_at(link: CdfLink, eta: Floats) -> Floats:
    """The link's cdf. This logit is faster than ``expit``, and its overflow rightly gives zero."""
    if not isinstance(link, Logit):
        return link.inverse(eta)
    odds = np.negative(eta)
    with np.errstate(over="ignore"):
        np.exp(odds, out=odds)
    odds += 1
    return np.reciprocal(odds, out=odds)


def _logistic_density(eta: Floats) -> Floats:
    odds = np.exp(-np.abs(eta))
    return odds / np.square(1 + odds)
