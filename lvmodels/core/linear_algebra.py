"""Solves and roots for matrices that may be singular, or whose columns are in any units."""

import numpy as np
from scipy.linalg import lapack

from lvmodels.arrays import Floats

# An eigenvalue of a matrix of cosines below this is rounding.
_NULL = 1e-12
# A Cholesky factor whose pivots keep this share of the diagonal leaves an inverse ten digits.
_FIRM = 1e-6


def solve_scaled(matrix: Floats, right: Floats) -> Floats:
    """Solve positive semidefinite systems, leaving alone what they do not determine."""
    diagonal = np.arange(right.shape[-1])
    length = np.sqrt(np.abs(matrix.diagonal(0, -2, -1)))
    inverse = 1 / np.where(length > 0, length, np.inf)
    cosines = matrix * inverse[..., None] * inverse[..., None, :]
    cosines[..., diagonal, diagonal] = 1 + _NULL
    if right.size == len(diagonal) > 0:  # one system, which Cholesky's method solves much sooner
        _, solution, failed = lapack.dposv(
            cosines.reshape(right.size, -1), (inverse * right).ravel()
        )
        if not failed:
            return inverse * solution
    return inverse * np.linalg.solve(cosines, (inverse * right)[..., None])[..., 0]


def inverse_root(gram: Floats) -> Floats:
    """A root of the inverse; directions that the matrix does not see are left at their own size."""
    length = np.sqrt(gram.diagonal())
    length[length == 0] = 1
    spectrum, axes = np.linalg.eigh(gram / np.outer(length, length))
    return axes / np.sqrt(np.where(spectrum > _NULL, spectrum, 1)) @ axes.T / length[:, None]


def firm_inverse_root(matrix: Floats) -> Floats | None:
    """``R`` with ``R R'`` the inverse, far sooner than by eigenvectors; None if near singular."""
    triangle, failed = lapack.dpotrf(matrix)
    if failed or not len(matrix) or (triangle.diagonal() ** 2 < _FIRM * matrix.diagonal()).any():
        return None
    return np.asarray(lapack.dtrtri(triangle)[0])


def qr_triangle(matrix: Floats) -> Floats:
    """The upper triangle that has the same cross-products as the columns."""
    return np.asarray(np.linalg.qr(matrix, mode="r"))
