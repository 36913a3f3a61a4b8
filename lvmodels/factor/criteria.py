"""The criteria of rotation, and the search for their minimum.

This is gradient projection (Jennrich 2001, 2002) with Barzilai-Borwein step lengths. It moves the
factors' axes, which are the unit columns of the inverse transpose of the rotation matrix.
"""

from functools import cache

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.spec.rotation import RotationMethod

_STARTS = 32  # most criteria have local minima
# Gradients, relative to the size of the criterion: enough to rank the starts, and to finish.
_ROUGH, _TIGHT = 1e-3, 1e-11
_MOST_STEPS = 1000
# An oblique criterion that has no minimum draws axes together until they coincide.
_LEAST_VOLUME = 1e-7
# Relative to the size of the criterion: its rounding error, and a step too short to beat that.
_ROUNDING, _SHORTEST_STEP = 1e-14, 1e-12


def criterion(method: RotationMethod, loadings: Floats) -> tuple[Floats, Floats]:
    """The value and gradient at each of a stack of (items, factors) matrices.

    Every formula is analytic, so that a complex step differentiates the gradient exactly.
    """
    items, factors = loadings.shape[-2:]
    if method.target is not None:
        miss = (loadings - np.nan_to_num(method.target)) * ~np.isnan(method.target)
        return (miss * miss).sum(axis=(-2, -1)) / 2, miss
    squares = loadings * loadings
    if method.name == "none":
        # Any distinct weights on the columns' sums of squares are best met by principal axes.
        weights = np.arange(factors) / factors
        return (squares @ weights).sum(axis=-1) / 2, loadings * weights
    if method.name == "geomin":
        squares += method.epsilon
        means = np.exp(np.log(squares) @ np.full((factors, 1), 1 / factors))
        return means.sum(axis=(-2, -1)), 2 / factors * loadings / squares * means
    if method.name == "oblimin":
        penalty, centring = squares @ (1 - np.eye(factors)), method.gamma
    else:
        penalty, centring = -squares, {"quartimax": 0, "equamax": factors / 2}.get(method.name, 1)
    penalty -= np.full((1, items), centring / items) @ penalty
    return (squares * penalty).sum(axis=(-2, -1)) / 4, loadings * penalty


def best_matrix(loadings: Floats, method: RotationMethod) -> tuple[Floats, bool]:
    """The rotation matrix with the lowest criterion, and whether the search converged."""
    # Starting from principal axes makes the search the same however the loadings were turned.
    principal = np.linalg.eigh(loadings.T @ loadings)[1][:, ::-1]
    principal = principal * np.where((loadings @ principal).sum(axis=0) < 0, -1, 1)
    if method.name == "none" or (len(principal) == 1 and method.target is None):
        return principal, True
    starts = principal @ _starts(len(principal))
    if method.target is not None:
        left, _, right = np.linalg.svd(loadings.T @ np.nan_to_num(method.target))
        starts[0] = left @ right
    axes, values, settled = _descend(loadings, method, starts, _ROUGH)
    best = np.lexsort((values, ~settled))[:1]
    axes, _, settled = _descend(loadings, method, axes[best], _TIGHT)
    return np.linalg.inv(axes[0]).T, bool(settled[0])


@cache
def _starts(factors: int) -> Floats:
    left, _, right = np.linalg.svd(
        np.random.default_rng(0).normal(size=(_STARTS, factors, factors))
    )
    return left @ right


def _descend(
    loadings: Floats, method: RotationMethod, axes: Floats, tolerance: float
) -> tuple[Floats, Floats, Floats]:
    """From each start: the axes reached, their criterion, and whether they are stationary."""
    size = max(float((loadings * loadings).sum()), np.finfo(float).tiny)
    value, slope = _evaluate(loadings, method, axes)
    length, ceiling = np.full(len(axes), 1 / size), value
    for _ in range(_MOST_STEPS):
        steepness = _inner(slope, slope)
        settled = steepness <= (tolerance * size) ** 2
        if (settled | (length * size < _SHORTEST_STEP)).all():
            break
        length = np.minimum(length, 0.5 / np.sqrt(steepness + np.finfo(float).tiny))
        trial = _step(axes, length[:, None, None] * slope, method.oblique)
        new_value, new_slope = _evaluate(loadings, method, trial)
        # Long steps may rise for a while, but not above a running average of earlier values.
        taken = (new_value <= ceiling + _ROUNDING * size) & ~settled
        if method.oblique:
            taken &= np.abs(np.linalg.det(trial)) > _LEAST_VOLUME
        change = new_slope - slope
        bend = _inner(trial - axes, change)
        secant = np.divide(bend, _inner(change, change), out=4 * length, where=bend > 0)
        length = np.where(taken, secant, length / 4)
        axes = np.where(taken[:, None, None], trial, axes)
        slope = np.where(taken[:, None, None], new_slope, slope)
        value = np.where(taken, new_value, value)
        ceiling = 0.8 * ceiling + 0.2 * value
    return axes, value, settled


def _evaluate(loadings: Floats, method: RotationMethod, axes: Floats) -> tuple[Floats, Floats]:
    """The criterion, and its gradient along the directions in which the axes may move."""
    matrix = np.linalg.inv(axes).swapaxes(1, 2) if method.oblique else axes
    rotated = loadings @ matrix
    value, gradient = criterion(method, rotated)
    moments = gradient.swapaxes(1, 2) @ rotated
    if method.oblique:
        slope = -matrix @ moments
        return value, slope - axes * (axes * slope).sum(axis=1, keepdims=True)
    return value, axes @ (moments.swapaxes(1, 2) - moments)


def _step(axes: Floats, move: Floats, oblique: bool) -> Floats:
    if oblique:
        moved = axes - move
        return moved / np.sqrt((moved * moved).sum(axis=1, keepdims=True))
    # Cayley's transform of a skew matrix is orthogonal.
    skew = move @ axes.swapaxes(1, 2) / 2
    return np.linalg.solve(np.eye(axes.shape[1]) + skew, axes - move / 2)


def _inner(first: Floats, second: Floats) -> Floats:
    return np.einsum("sij,sij->s", first, second)
