"""Whether an approximate Hessian can stand, at the cost of a few scores instead of one each."""

import numpy as np
from scipy import linalg

from lvmodels.engine.integrator import Integrator
from lvmodels.engine.objective import Objective, Point

_PROBES = 4
_STEP = 1e-5
# No standard error is off by more than about half of this share.
_TOLERANCE = 1e-3


def hessian_holds(objective: Objective, integrator: Integrator, point: Point) -> bool:
    """Whether the information at ``point`` predicts how the score changes.

    In coordinates where that information is the identity, the miss along a standard normal
    direction is about the Frobenius norm of the error, so it shows an error in any direction.
    """
    if point.score is None or point.information is None or len(point.x) <= _PROBES:
        return False
    root, failed = linalg.lapack.dpotrf(point.information)
    if failed:
        return False
    for probe in np.random.default_rng(0).standard_normal((_PROBES, len(point.x))):
        direction = linalg.solve_triangular(root, probe)
        step = _STEP / np.linalg.norm(direction)
        moved = objective.at(integrator, point.x + step * direction, 1).score
        if moved is None:
            return False
        fall = linalg.solve_triangular(root, (point.score - moved) / step, trans="T")
        if np.linalg.norm(fall - probe) > _TOLERANCE:
            return False
    return True
