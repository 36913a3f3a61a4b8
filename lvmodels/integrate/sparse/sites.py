"""Finding the sites: at the joint mode, or by expectation propagation (Minka 2001)."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.integrate.sparse.approximation import Approximation, Sites, Slots
from lvmodels.integrate.sparse.rows import RowPredictors, Rows
from lvmodels.normal_rules import graded
from lvmodels.parallel import map_blocks

_MOST_STEPS, _MOST_HALVINGS = 100, 40
# A fall in the log posterior by this share of it is rounding.
_ROUNDING = 1e-12
# Propagation starts once Newton's steps change no predictor by more than this.
_NEAR_MODE = 0.5
# Sites that miss a row's moments by more than this are a worse start than the mode.
_FAR_MISMATCH = 2.0
# No update changes a predictor's variance by more than this factor.
_MOST_CHANGE = 4.0
# Where a density is not log-concave, a site may take away this share of its predictor's precision.
# If the sites then leave no posterior or do not settle in so many sweeps, none may be negative.
_WIDENING, _MOST_WIDENING_SWEEPS = 0.25, 30
#: A variance of zero is raised to this, so that derivatives by it are still differences.
LEAST_SPREAD = 1e-10
# Stands for the log-density at a node that is impossible.
_IMPOSSIBLE = -1e30
# Entries in the largest array of a batch: few enough for the cache, and enough for threads.
_ELEMENTS = 120_000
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
    powers, sd = z ** np.arange(3)[:, None], np.sqrt(np.maximum(variance, LEAST_SPREAD))
    log, by_variance = np.empty((2, *centres.shape))
    several = rows.n_predictors > 1
    by_fixed = np.zeros((rows.n_predictors + several, *centres.shape))
    width = max(16, _ELEMENTS // (z.size * len(centres)))

    def sums(count: int, mass: Floats) -> Floats:
        return (powers[:count] @ mass.reshape(z.size, -1)).reshape(count, *mass.shape[1:])

    def fill(start: int) -> None:
        part = slice(start, start + width)
        own, centre, spread = which[part], centres[:, part], sd[part]
        residual, precision = normal.residual[own], normal.sites.precision[own]
        away = z.T[:, None] * spread
        table = rows.derivatives(normal.mean[own] + centre + away, normal.predictors.fixed, 1, own)
        mass = table.pop(())
        if not np.isfinite(mass.sum() + table[0,].sum()):
            possible = np.isfinite(mass + table[0,])
            mass = np.where(possible, mass, _IMPOSSIBLE)
            table = {key: np.where(possible, slope, 0) for key, slope in table.items()}
        # The log site is a quadratic about each centre.
        site_slope = residual - precision * centre
        mass -= site_slope * away
        mass += precision / 2 * away**2 + log_weight[:, None, None]
        peak = mass.max(axis=0)
        mass -= peak
        total, first, second = sums(3, np.exp(mass, out=mass))
        log[:, part] = peak + np.log(total) - (residual + site_slope) * centre / 2
        for (place,), slope in table.items():
            if place:
                by_fixed[place, :, part] = (mass * slope).sum(axis=0) / total
        level, trend = sums(2, np.multiply(mass, table[0,], out=mass))
        if several:
            by_fixed[-1, :, part] = level / total
        bend = precision * spread
        by_fixed[0, :, part] = (level + bend * first) / total - site_slope
        by_variance[:, part] = (trend - site_slope * first + bend * second) / (2 * spread * total)

    list(map_blocks(fill, range(0, len(which), width)))
    return Ratio(log, by_fixed, by_variance)


def drift_of(rows: Rows, normal: Approximation, points: int) -> Floats:
    """(further predictors, rows): the change in the first that a change in each is most like.

    A site is a function of that sum, so that it moves with the cuts as its density does.
    """
    drift = np.zeros((rows.n_predictors - 1, rows.size))
    if len(drift) and rows.log_concave:  # or else the slope that it is measured by may vanish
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


class Update(NamedTuple):
    """What updating all the sites at once would change.

    A row's ``mismatch`` is about twice the divergence of its predictor's approximation from what
    that would be with the row's own density.
    """

    normal: Approximation
    points: int
    widening: float
    ratio: Ratio
    change: Sites
    mismatch: Floats

    def updated(self, damping: float) -> Sites:
        (precision, natural), change = self.normal.sites, self.change
        return Sites(precision + damping * change.precision, natural + damping * change.natural)


def sweep(rows: Rows, normal: Approximation, points: int, widening: float) -> Update:
    centres, variance = np.zeros((1, rows.size)), np.maximum(normal.variance, LEAST_SPREAD)
    ratio = mean_ratio(rows, normal, np.arange(rows.size), centres, variance, points)
    slope = ratio.by_fixed[0, 0]
    growth = 1 + variance * (2 * ratio.by_variance[0] - slope**2)
    change = (1 / growth.clip(1 / _MOST_CHANGE, _MOST_CHANGE) - 1) / variance
    change = np.maximum(change, -normal.sites.precision - widening / variance)
    shift = change * (normal.mean + variance * slope) + slope
    mismatch = variance * slope**2 + (variance * change) ** 2 / 2
    return Update(normal, points, widening, ratio, Sites(change, shift), mismatch)


def propagate(
    rows: Rows,
    slots: Slots,
    predictors: RowPredictors,
    start: Approximation | Sites | None,
    fineness: float,
    tolerance: float,
) -> tuple[Update, Sites]:
    """Update until the mean mismatch is under ``tolerance``; and the sites of one more update.

    A ``start`` that fails gives way to the mode.
    """

    def settled(normal: Approximation, widening: float, farthest: float) -> tuple[Update, Sites]:
        damping, last, points = 1.0, np.inf, 0
        for _ in range(_MOST_WIDENING_SWEEPS if widening else _MOST_STEPS):
            points = max(points, points_for(rows, normal.variance, fineness))
            found = sweep(rows, normal, points, widening)
            if not found.mismatch.max() < farthest:
                break
            mismatch = found.mismatch.mean()
            damping = damping / 2 if mismatch > last / 2 and damping > 0.3 else damping
            if mismatch < tolerance:
                return found, found.updated(damping)
            normal, last = Approximation(slots, predictors, found.updated(damping)), mismatch
        raise np.linalg.LinAlgError("The sites do not settle.")

    widening = 0.0 if rows.log_concave else _WIDENING
    with suppress(np.linalg.LinAlgError):
        if isinstance(start, Sites):
            start = Approximation(slots, predictors, start)
        if start is not None:
            return settled(start, widening, _FAR_MISMATCH)
    mode = at_mode(rows, slots, predictors, np.zeros(slots.pattern.size), _NEAR_MODE)
    with suppress(np.linalg.LinAlgError):
        if widening:
            return settled(mode, widening, np.inf)
    return settled(mode, 0.0, np.inf)
