"""Rotating a matrix of loadings, and how the result moves with the unrotated one.

The search for a criterion's minimum is gradient projection (Jennrich 2001, 2002) with
Barzilai-Borwein step lengths. It moves the factors' axes, which are the unit columns of the inverse
transpose of the rotation matrix.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.differentiation import COMPLEX_STEP
from lvmodels.spec.rotation import RotationMethod

# A ratio of singular values that is zero but for the error with which the minimum is found.
_SINGULAR = 1e-9
_STARTS = 32  # most criteria have local minima
# Gradients, relative to the size of the criterion: enough to rank the starts, and to finish.
_ROUGH, _TIGHT = 1e-3, 1e-11
_MOST_STEPS = 1000
# An oblique criterion that has no minimum draws axes together until they coincide.
_LEAST_VOLUME = 1e-7
# Relative to the size of the criterion: its rounding error, and a step too short to beat that.
_ROUNDING, _SHORTEST_STEP = 1e-14, 1e-12


def rotate_loadings(loadings: Floats, method: RotationMethod) -> "Rotation":
    """Rotate the (items, factors) loadings of uncorrelated factors.

    Factors come in order of explained variance, with columns that sum to a positive number. A
    target sets the order instead, and the sign of each factor for which it is not all zero.
    """
    weighted = loadings * _row_weights(loadings, method)
    promax = method.name == "promax"
    simple = replace(method, name="varimax", oblique=False) if promax else method
    matrix, converged = _best_matrix(weighted, simple)
    rotation = Rotation(simple, loadings, matrix, converged)
    if promax:
        rotation = _Promax.after(rotation, method)
    return rotation.rearranged(_arrangement(rotation))


@dataclass(frozen=True, eq=False)
class Rotation:
    """``loadings = unrotated @ matrix``; the new factors are ``inverse(matrix)`` times the old."""

    method: RotationMethod
    unrotated: Floats
    matrix: Floats
    converged: bool

    @property
    def loadings(self) -> Floats:
        return self.unrotated @ self.matrix

    @property
    def corr(self) -> Floats:
        if not self.method.oblique:
            return np.eye(len(self.matrix))
        inverse = np.linalg.inv(self.matrix)
        return inverse @ inverse.T

    @property
    def determined(self) -> bool:
        """Whether no neighbouring rotation meets the criterion equally well."""
        singular = np.linalg.svd(self._system, compute_uv=False)
        return bool(singular[-1] > _SINGULAR * singular[0])

    def rearranged(self, arrangement: Floats) -> "Rotation":
        return replace(self, matrix=self.matrix @ arrangement)

    def derivative(self, changes: Floats) -> Floats:
        """The change in `matrix` for each of a stack of changes in `unrotated`.

        The matrix moves by ``matrix @ turn``, where the turn keeps the criterion stationary.
        """
        weights = _row_weights(self.unrotated, self.method)
        changes = changes * weights
        if self.method.normalize:
            unit = self.unrotated * weights
            changes = changes - unit * (unit * changes).sum(axis=2, keepdims=True)
        no_turn = np.zeros((1, *self.matrix.shape))
        upset = self._conditions(changes @ self.matrix, no_turn)
        turns = -upset @ np.linalg.pinv(self._system, rcond=_SINGULAR)
        return self.matrix @ turns.reshape(-1, *self.matrix.shape)

    @cached_property
    def _weighted(self) -> Floats:
        return self.loadings * _row_weights(self.unrotated, self.method)

    @cached_property
    def _unit_turns(self) -> Floats:
        return np.eye(self.matrix.size).reshape(-1, *self.matrix.shape)

    @cached_property
    def _moments(self) -> tuple[Floats, Floats]:
        """``loadings.T @ gradient``, and its derivative: a column for each entry."""
        turned = self._weighted @ self._unit_turns
        stepped = _criterion(self.method, self._weighted + 1j * COMPLEX_STEP * turned)[1]
        gradient = stepped[0].real
        derivative = gradient @ self._unit_turns.swapaxes(1, 2) + stepped.imag / COMPLEX_STEP
        return self._weighted.T @ gradient, derivative.reshape(self.matrix.size, -1).T

    @cached_property
    def _system(self) -> Floats:
        return self._conditions(self._weighted @ self._unit_turns, self._unit_turns)

    def _conditions(self, changes: Floats, turns: Floats) -> Floats:
        """How changes in the weighted loadings, and turns, upset the conditions for a solution.

        Orthogonal: the moments are symmetric and the matrix is orthogonal. Oblique: the moments
        times the inverse correlations are diagonal, and the factors have unit variance.
        """
        moments, derivative = self._moments
        moved = (changes.reshape(-1, len(derivative)) @ derivative).reshape(-1, *moments.shape)
        if self.method.oblique:
            precision = self.matrix.T @ self.matrix
            stretch = precision @ turns
            stationary = moved @ precision + moments @ (stretch + stretch.swapaxes(1, 2))
            upset = np.where(np.eye(len(moments), dtype=bool), turns @ self.corr, stationary)
        else:
            upset = moved - moved.swapaxes(1, 2) + turns + turns.swapaxes(1, 2)
        return upset.reshape(-1, moments.size)


@dataclass(frozen=True, eq=False)
class _Promax(Rotation):
    """Hendrickson and White's (1964) regression of powered varimax loadings on the plain ones."""

    varimax: Rotation

    @classmethod
    def after(cls, varimax: Rotation, method: RotationMethod) -> "Rotation":
        if np.linalg.cond(varimax.loadings) > _SINGULAR**-0.5:
            # A factor with no loadings leaves the regression without a solution.
            return replace(varimax, converged=False)
        matrix = varimax.matrix @ _promax_matrix(varimax.loadings, method.power)
        return cls(method, varimax.unrotated, matrix, varimax.converged, varimax)

    @property
    def determined(self) -> bool:
        return self.varimax.determined

    def rearranged(self, arrangement: Floats) -> "Rotation":
        varimax = self.varimax.rearranged(arrangement)
        return replace(self, matrix=self.matrix @ arrangement, varimax=varimax)

    def derivative(self, changes: Floats) -> Floats:
        first = self.varimax.matrix + 1j * COMPLEX_STEP * self.varimax.derivative(changes)
        loadings = (self.unrotated + 1j * COMPLEX_STEP * changes) @ first
        return (first @ _promax_matrix(loadings, self.method.power)).imag / COMPLEX_STEP


def _promax_matrix(loadings: Floats, power: float) -> Floats:
    """Analytic in the loadings, which may be complex and stacked."""
    size = np.abs(loadings.real) ** (power - 1)
    powered = loadings.real * size
    if np.iscomplexobj(loadings):
        powered = powered + 1j * power * size * loadings.imag
    across = loadings.swapaxes(-2, -1)
    regression = np.linalg.solve(across @ loadings, across @ powered)
    return regression * np.sqrt((np.linalg.inv(regression) ** 2).sum(axis=-1))[..., None, :]


def _row_weights(loadings: Floats, method: RotationMethod) -> Floats:
    """Kaiser's weights, which give each item's loadings unit length, or ones."""
    if not method.normalize:
        return np.ones((len(loadings), 1))
    lengths = np.linalg.norm(loadings, axis=1, keepdims=True)
    return np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)


def _arrangement(rotation: Rotation) -> Floats:
    """The signed permutation that puts the factors in their fixed order."""
    loadings, target = rotation.loadings, rotation.method.target
    flipped = loadings.sum(axis=0) < 0
    if target is not None:
        return np.diag(np.where(flipped & ~np.nan_to_num(target).any(axis=0), -1.0, 1.0))
    order = np.argsort(-explained_variance(loadings, rotation.corr), kind="stable")
    return np.diag(np.where(flipped, -1.0, 1.0))[:, order]


def explained_variance(loadings: Floats, corr: Floats) -> Floats:
    """Each factor's share of the sum of the communalities."""
    return (loadings * (loadings @ corr)).sum(axis=0)


def _criterion(method: RotationMethod, loadings: Floats) -> tuple[Floats, Floats]:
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


def _best_matrix(loadings: Floats, method: RotationMethod) -> tuple[Floats, bool]:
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
    value, gradient = _criterion(method, rotated)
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
