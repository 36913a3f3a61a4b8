"""The end of a fit whose residual SD is a tiny share of the response's.

The Hessian is then a difference of terms of size ``1 / sigma**2``, and mixes curvatures of that
size with ordinary ones. The score loses only half as many digits. So the coordinates are turned to
keep the two kinds of direction apart, and the score is differenced along each.
"""

import numpy as np

from lvmodels.core.roles import dispersion_units
from lvmodels.estimate.ascent import NEGLIGIBLE_IF_SMOOTH, Ascent
from lvmodels.estimate.criterion import Criterion
from lvmodels.estimate.newton import Goal

# Under this share, the Hessian's relative error passes 1e-6 for each row of a unit.
_TINY_SHARE = 1e-5
# A log SD has the information 2 for each residual, and next to none on its way to an edge.
_LEAST_INFORMATION = 0.5
# In standard errors: far above the score's rounding, and well within the quadratic range.
_DIFFERENCE = 0.02
# The first round finds the curvatures that set the second's differences.
_ROUNDS, _MOST_STEPS = 2, 30


def sharpened(ascent: Ascent) -> Ascent:
    """The same ascent unless it is stiff; then one at the maximum, with accurate information."""
    if not (ascent.rule.exact and ascent.steps_left and _is_stiff(ascent)):
        return ascent
    for _ in range(_ROUNDS):
        information, steps = ascent.point.information, ascent.climber.steps
        assert information is not None
        axes = np.linalg.eigh(information)[1]
        curvatures = np.abs((information @ axes * axes).sum(axis=0))
        objective = ascent.objective.turned(axes, _DIFFERENCE / np.sqrt(1 + curvatures))
        criterion = Criterion(objective, ascent.criterion.terms)
        x = ascent.point.x @ axes
        turned = Ascent(criterion, ascent.rule, steps + _MOST_STEPS, None, x, steps)
        if turned.point.information is None:
            break
        ascent = turned
        ascent.climb(ascent.rule, Goal(NEGLIGIBLE_IF_SMOOTH))
    return ascent


def _is_stiff(ascent: Ascent) -> bool:
    objective, point = ascent.objective, ascent.point
    units = dispersion_units(objective.prepared.problem)
    if not units.any() or point.information is None:
        return False
    values = objective.values(point.x)
    tiny = (values < _TINY_SHARE * units) & (units > 0)
    if not tiny.any():
        return False
    slopes = objective.jacobian(point.x)[tiny] / values[tiny, None]
    curvatures = (slopes @ point.information * slopes).sum(axis=1)
    return bool((np.abs(curvatures) >= _LEAST_INFORMATION * (slopes**2).sum(axis=1) ** 2).any())
