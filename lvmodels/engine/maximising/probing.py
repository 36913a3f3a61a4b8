"""Correcting an approximate Hessian with fewer differences of the score than one per parameter."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.integrator import Integrator
from lvmodels.engine.objective import Objective, Point

_STEP = 1e-5
_FEW_PARAMETERS = 15
# Beyond this ratio of eigenvalues, probes along weak directions drown the strong ones in rounding.
_MOST_CONDITION = 1e6
# Of variances; standard errors are off by about half of it.
_TOLERANCE = 1e-3


def probed_at(objective: Objective, integrator: Integrator, x: Floats) -> Point:
    """`Objective.exact_at`, to within 0.1% of a standard error."""
    if len(x) <= _FEW_PARAMETERS:
        return objective.exact_at(integrator, x)
    point = objective.at(integrator, x, 2)
    if point.score is None or point.information is None:
        return point
    spectrum, axes = np.linalg.eigh(point.information)
    if spectrum[0] * _MOST_CONDITION <= spectrum[-1]:
        return objective.exact_at(integrator, x)
    score, whiten, root = point.score, axes / np.sqrt(spectrum), axes * np.sqrt(spectrum)

    def times(probe: Floats) -> Floats:
        step = _STEP / np.linalg.norm(whiten @ probe)
        moved = objective.at(integrator, x + step * whiten @ probe, 1).score
        return probe * np.nan if moved is None else (score - moved) @ whiten / step

    relative = nearly_scalar_matrix(times, len(x))
    if not np.isfinite(relative).all():
        return objective.exact_at(integrator, x)
    return replace(point, information=root @ relative @ root.T)


def nearly_scalar_matrix(times: Callable[[Floats], Floats], size: int) -> Floats:
    """A symmetric matrix from its products: few, if most of its eigenvalues are nearly equal.

    Lanczos' method takes the products along the directions that stand out. It is started afresh
    until two random starts in a row find none, and what is left is a multiple of the identity.
    """
    rng = np.random.default_rng(0)
    basis, images = np.zeros((2, 0, size))
    plain: list[float] = []  # the diagonal entries since a direction last stood out
    while len(basis) < size and len(plain) < 4:
        probe, diagonal = rng.standard_normal(size), list[float]()
        # A random probe holds little of any one direction; the next, its residual, holds much.
        while len(basis) < size and (len(diagonal) < 2 or np.linalg.norm(probe) > _TOLERANCE):
            if np.linalg.norm(probe) < 1e-12:
                probe = rng.standard_normal(size)
            probe -= basis @ probe @ basis
            probe /= np.linalg.norm(probe)
            image = times(probe)
            basis, images = np.vstack([basis, probe]), np.vstack([images, image])
            diagonal.append(float(probe @ image))
            probe = image - basis @ image @ basis
        plain += diagonal
        if len(diagonal) > 2 or np.ptp(plain) > _TOLERANCE:
            plain = []
    rest = np.eye(size) - basis.T @ basis
    known = basis.T @ images
    matrix = known + rest @ known.T + (np.mean(plain) if plain else 0) * rest
    return (matrix + matrix.T) / 2
