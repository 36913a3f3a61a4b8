"""Finding the sites: at the joint mode, or by expectation propagation (Minka 2001)."""

from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.integrate.sparse.approximation import Approximation, Sites, Slots
from lvmodels.integrate.sparse.rows import RowPredictors, Rows
from lvmodels.normal_rules import graded

_MOST_STEPS, _MOST_HALVINGS = 100, 40
# A fall in the log posterior by this share of it is rounding.
_ROUNDING = 1e-12
# Propagation starts once Newton's steps change no predictor by more than this.
_NEAR_MODE = 0.5
# Sites that miss a row's moments by more than this are a worse start than the mode.
_FAR_MISMATCH = 2.0
# No update changes a predictor's variance by more than this factor.
_MOST_CHANGE = 4.0
#: A variance of zero is raised to this, so that derivatives by it are still differences.
LEAST_SPREAD = 1e-10
# Stands for the log-density at a node that is impossible.
_IMPOSSIBLE = -1e30
# Entries in the largest array of a batch: few enough for the cache.
_ELEMENTS = 24_000
# Points along a predictor of no spread, and more for each unit of its SD; and the most.
_LEAST_POINTS, _POINTS_PER_SD, _MOST_POINTS = 2.0, 4.5, 101


class Ratio(NamedTuple):
    """The log of the mean of density over site, the site being 1 at the approximation's mean."""

    log: Floats  # (centres, rows)
    # (predictors, centres, rows). If there are several, a last is the density's own slope.
    by_fixed: Floats
    by_variance: Floats  # (centres, rows)


def points_for(
    rows: Rows, variance: Floats, fineness: float, which: Ints | slice = slice(None)
) -> int:
    """How many nodes serve along predictors with these variances. The widest count the most."""
    sd = np.mean(np.square(variance * ~rows.normal[which])) ** 0.25
    if not np.isfinite(sd):
        raise np.linalg.LinAlgError("The predictors' variance is not finite.")
    return int(min(np.ceil(fineness * (_LEAST_POINTS + _POINTS_PER_SD * sd)), _MOST_POINTS))


def mean_ratio(
    rows: Rows, normal: Approximation, which: Ints, centres: Floats, variance: Floats, points: int
) -> Ratio:
    """For predictors that are normal about (centres, rows) ``centres``, counted from the mean."""
    z, log_weight = graded(1, max(points, 3))
    z, sd = z[0], np.sqrt(np.maximum(variance, LEAST_SPREAD))
    log, by_variance = np.empty((2, *centres.shape))
    several = rows.n_predictors > 1
    by_fixed = np.zeros((rows.n_predictors + several, *centres.shape))
    width = max(16, _ELEMENTS // (len(z) * len(centres)))
    for start in range(0, len(which), width):
        part = slice(start, start + width)
        own = which[part]
        away = centres[:, part] + z[:, None, None] * sd[part]
        table = rows.derivatives(normal.mean[own] + away, normal.predictors.fixed, 1, own)
        mass = table.pop(())
        if not np.isfinite(mass.sum() + table[0,].sum()):
            possible = np.isfinite(mass + table[0,])
            mass = np.where(possible, mass, _IMPOSSIBLE)
            table = {key: np.where(possible, slope, 0) for key, slope in table.items()}
        residual = normal.residual[own]
        site_slope = residual - normal.sites.precision[own] * away
        if several:
            table[-1,] = table[0,]
        table[0,] = table[0,] - site_slope
        site_slope += residual
        site_slope *= away
        site_slope /= 2  # the log site, by the trapezoid rule
        mass -= site_slope
        mass += log_weight[:, None, None]
        peak = mass.max(axis=0)
        mass -= peak
        total = np.exp(mass, out=mass).sum(axis=0)
        log[:, part] = peak + np.log(total)
        for (place,), slope in table.items():
            weighted = mass * slope
            by_fixed[place, :, part] = weighted.sum(axis=0) / total
            if not place:
                by_variance[:, part] = np.tensordot(z, weighted, 1) / (2 * sd[part] * total)
    return Ratio(log, by_fixed, by_variance)


def row_ratios(rows: Rows, normal: Approximation, points: int) -> Ratio:
    """`mean_ratio` under each predictor's whole posterior."""
    centres = np.zeros((1, rows.size))
    return mean_ratio(rows, normal, np.arange(rows.size), centres, normal.variance, points)


def drift_of(rows: Rows, normal: Approximation, points: int) -> Floats:
    """(further predictors, rows): the change in the first that a change in each is most like.

    A site is a function of that sum, so that it moves with the cuts as its density does.
    """
    drift = np.zeros((rows.n_predictors - 1, rows.size))
    if len(drift):
        z, log_weight = graded(1, max(points, 3))
        eta = normal.mean + z.T * np.sqrt(np.maximum(normal.variance, LEAST_SPREAD))
        table = rows.derivatives(eta, normal.predictors.fixed, 1)
        trends = {key: z[0] * np.exp(log_weight) @ (own + 0 * eta) for key, own in table.items()}
        for place, own in enumerate(drift, 1):
            share = trends.get((place,), 0) / trends[0,]
            own += np.where((trends[0,] < 0) & np.isfinite(share), share, 0)
    return drift


def at_mode(
    rows: Rows, slots: Slots, predictors: RowPredictors, effects: Floats, tolerance: float
) -> Approximation:
    """Laplace's sites, by Newton's method until a step changes no predictor by ``tolerance``."""
    matrix, fixed = slots.pattern.matrix(predictors.slopes), predictors.fixed

    def height(effects: Floats) -> float:
        density = rows.derivatives(fixed[0] + matrix @ effects, fixed, 0)[()]
        return float(np.nan_to_num(density.sum() - effects @ effects / 2, nan=-np.inf))

    effects = max(effects, 0 * effects, key=height)
    reached = height(effects)
    for _ in range(_MOST_STEPS):
        eta = fixed[0] + matrix @ effects
        table = rows.derivatives(eta, fixed, 2)
        precision = np.zeros(rows.size) - table[0, 0]
        try:
            normal = Approximation(slots, predictors, Sites(precision, table[0,] + precision * eta))
        except np.linalg.LinAlgError:  # a density that is not log-concave, far from the mode
            precision = np.abs(precision)
            normal = Approximation(slots, predictors, Sites(precision, table[0,] + precision * eta))
        change = (normal.mean - eta) * np.where(rows.normal, np.sqrt(np.abs(precision)), 1)
        if np.abs(change).max() < tolerance:
            return normal
        step = normal.effects - effects
        for _ in range(_MOST_HALVINGS):
            if (trial := height(effects + step)) >= reached - _ROUNDING * abs(reached):
                break
            step /= 2
        effects, reached = effects + step, trial
    raise np.linalg.LinAlgError("The effects have no mode.")


def propagate(
    rows: Rows,
    slots: Slots,
    predictors: RowPredictors,
    sites: Sites | None,
    fineness: float,
    tolerance: float,
) -> tuple[Approximation, Ratio, Sites]:
    """Update all the sites at once, until the mean mismatch of moments is under ``tolerance``.

    The mismatch is about twice the divergence of a predictor's approximation from what it would be
    with the row's own density. Also returns the sites of one more update.
    """
    if sites is None:
        normal = at_mode(rows, slots, predictors, np.zeros(slots.pattern.size), _NEAR_MODE)
    else:
        normal = Approximation(slots, predictors, sites)
    damping, last, points = 1.0, np.inf, 0
    for _ in range(_MOST_STEPS):
        points = max(points, points_for(rows, normal.variance, fineness))
        ratio = row_ratios(rows, normal, points)
        (precision, natural), variance = normal.sites, np.maximum(normal.variance, LEAST_SPREAD)
        slope = ratio.by_fixed[0, 0]
        growth = 1 + variance * (2 * ratio.by_variance[0] - slope**2)
        change = (1 / growth.clip(1 / _MOST_CHANGE, _MOST_CHANGE) - 1) / variance
        change = np.maximum(change, -precision)  # a negative precision may leave no posterior
        each = variance * slope**2 + (variance * change) ** 2 / 2
        if sites is not None and not each.max() < _FAR_MISMATCH:
            return propagate(rows, slots, predictors, None, fineness, tolerance)
        mismatch = each.mean()
        damping = damping / 2 if mismatch > last / 2 and damping > 0.3 else damping
        shift = change * (normal.mean + variance * slope) + slope
        updated = Sites(precision + damping * change, natural + damping * shift)
        if mismatch < tolerance:
            return normal, ratio, updated
        normal, last = Approximation(slots, predictors, updated), mismatch
    raise np.linalg.LinAlgError("The sites do not settle.")
