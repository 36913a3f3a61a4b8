"""Standard errors in units of the linear predictors, and what holding a parameter does to them.

A step of 1 in the optimiser's coordinates moves the predictors by about 1. With ``J`` the Jacobian
of the parameters by those coordinates, the *unit* of parameter k is therefore ``|J_k|``, and its
standard error in units is ``|J_k R| / |J_k|``, where ``R R'`` is the inverse of the information.
That figure does not depend on the units of the data, their centring or the anchor. Holding k
conditions on it: each row of ``R`` loses its projection on ``J_k R``.
"""

from collections.abc import Iterable

import numpy as np
from scipy.linalg import lapack, null_space

from lvmodels.arrays import Bools, Floats

#: A standard error of so many units spans predictors from all but impossible to all but certain.
WIDE = 3.0
# Less curvature than this is rounding error.
_NO_CURVATURE = 1e-6
# More than this is scaled down to it, so that it does not drown the digits of other directions.
_MOST_CURVATURE = 1e8
# A smaller standard error is what rounding leaves to a parameter that is held.
_NO_ERROR = 1e-6
# Gradients that differ by a smaller share are the same, as those of tied parameters are.
_SAME_GRADIENT = 1e-10
# Candidates this close are equal, so that rounding does not choose among them.
_TIE = 1e-6


class StandardErrors:
    """The uncertainty that remains as parameters are held fixed, one after another."""

    def __init__(self, information: Floats, jacobian: Floats) -> None:
        scale = np.sqrt(np.maximum(np.abs(information.diagonal()) / _MOST_CURVATURE, 1))
        self._scale, self._information = scale, information / np.outer(scale, scale)
        self.units = np.linalg.norm(jacobian, axis=1)
        self.gradients = unit_rows(jacobian)
        curvatures, axes = np.linalg.eigh(self._information)
        self._root = axes / scale[:, None] / np.sqrt(np.maximum(np.abs(curvatures), _NO_CURVATURE))
        self._flat_root = self._root[:, curvatures < _NO_CURVATURE]
        self._own_root = self.gradients @ self._root

    def of(self, gradients: Floats) -> Floats:
        """The standard errors of functions with these gradients."""
        return np.linalg.norm(gradients @ self._root, axis=1)

    def in_units(self) -> Floats:
        """Each parameter's standard error, as a multiple of its unit."""
        return np.linalg.norm(self._own_root, axis=1)

    def hold(self, parameters: Iterable[int]) -> Bools:
        """Condition on these parameters. Returns those that lose over half their variance by it."""
        before = self.in_units()
        for parameter in parameters:
            held = self._own_root[parameter]
            self._root = _project_out(self._root, held)
            self._own_root = _project_out(self._own_root, held)
        return (self.in_units() < before / np.sqrt(2)) & (before > _NO_ERROR)

    def without_curvature(self) -> Bools:
        """The parameters that owe over half their variance to directions that do not curve down."""
        flat = np.linalg.norm(self.gradients @ self._flat_root, axis=1)
        return flat > self.in_units() / np.sqrt(2)

    def flat_directions(self, moving: Bools, count: int = 0) -> Floats:
        """Directions that move only these parameters: the ``count`` flattest, or all flat ones."""
        within = null_basis(self.gradients[~moving] / self._scale, _SAME_GRADIENT)
        if within.shape[1] < count:
            within = np.eye(len(within))
        curvatures, axes = np.linalg.eigh(within.T @ self._information @ within)
        chosen = np.argsort(np.abs(curvatures))[:count] if count else curvatures < _NO_CURVATURE
        return np.linalg.qr(within @ axes[:, chosen] / self._scale[:, None])[0]


def choose_pivots(
    movements: Floats, weights: Floats, chosen: Iterable[int] = (), least: float = _TIE
) -> list[int]:
    """A parameter for each column of ``movements``, such that fixing them stops all movement.

    They start with those ``chosen``. Movements under ``least`` of the largest do not count.
    """
    pivots, least = list(chosen), least * np.abs(movements).max(initial=0)
    for pivot in pivots:
        movements = _project_out(movements, movements[pivot])
    for _ in range(movements.shape[1] - len(pivots)):
        sizes = np.linalg.norm(movements, axis=1)
        sizes *= weights * (sizes > least)
        if not sizes.max() > 0:
            break
        pivots.append(first_largest(sizes))
        movements = _project_out(movements, movements[pivots[-1]])
    return pivots


def first_largest(sizes: Floats) -> int:
    return int(np.argmax(sizes >= (1 - _TIE) * sizes.max()))


def eigenvalues_exceed(information: Floats, least: float) -> bool:
    """Whether they all do, for the price of one Cholesky factorisation."""
    return not lapack.dpotrf(information - least * np.eye(len(information)))[1]


def null_basis(rows: Floats, tolerance: float) -> Floats:
    """An orthonormal basis of the directions that move none of these rows, which may be none."""
    return null_space(np.vstack([rows, np.zeros(rows.shape[1])]), rcond=tolerance)


def unit_rows(rows: Floats) -> Floats:
    """Each row at length 1, unless it is zero."""
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(lengths > 0, lengths, 1)


def _project_out(rows: Floats, held: Floats) -> Floats:
    (axis,) = unit_rows(held[None])
    return rows - np.outer(rows @ axis, axis)
