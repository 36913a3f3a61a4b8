"""A rotated matrix of loadings, and how it moves with the unrotated one."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.differentiation import COMPLEX_STEP
from lvmodels.factor.criteria import best_matrix, criterion
from lvmodels.spec.rotation import RotationMethod

# A ratio of singular values that is zero but for the error with which the minimum is found.
_SINGULAR = 1e-9


def rotate_loadings(loadings: Floats, method: RotationMethod) -> "Rotation":
    """Rotate the (items, factors) loadings of uncorrelated factors.

    Factors come in order of explained variance, with columns that sum to a positive number. A
    target sets the order instead, and the sign of each factor for which it is not all zero.
    """
    weighted = loadings * _row_weights(loadings, method)
    promax = method.name == "promax"
    simple = replace(method, name="varimax", oblique=False) if promax else method
    matrix, converged = best_matrix(weighted, simple)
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
        stepped = criterion(self.method, self._weighted + 1j * COMPLEX_STEP * turned)[1]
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
