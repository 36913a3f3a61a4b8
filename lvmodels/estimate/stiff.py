"""The end of a fit whose residual SD is a tiny share of the response's.

The Hessian is then a difference of terms of size ``1 / sigma**2``, and mixes curvatures of that
size with ordinary ones. The score loses only half as many digits. So the coordinates are turned to
keep the two kinds of direction apart, and the score is differenced along each.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.roles import dispersion_units
from lvmodels.core.structure import Kind
from lvmodels.estimate.ascent import NEGLIGIBLE_IF_SMOOTH, Ascent
from lvmodels.estimate.criterion import Criterion, Term
from lvmodels.estimate.fit import USUAL_STEPS
from lvmodels.estimate.newton import Goal
from lvmodels.estimate.objective import Objective
from lvmodels.integrate.integrator import Integrator

# Under this share, the Hessian's relative error passes 1e-6 for each row of a unit.
_TINY_SHARE = 1e-5
# Under this one the residuals are rounding, and there is no maximum to find.
_EXACT_SHARE = 1e-13
# A log SD has the information 2 for each residual, and next to none on its way to an edge.
_LEAST_INFORMATION = 0.5
# In standard errors: far above the score's rounding, and well within the quadratic range.
_DIFFERENCE = 0.02
# The first round finds the curvatures that set the second's differences.
_ROUNDS, _MOST_STEPS = 2, 30


@dataclass(frozen=True, eq=False)
class _ByDifferences(Term):
    """A term's derivatives by the variances may cancel too, as REML's do; its value holds."""

    term: Term
    steps: Floats

    def at(
        self, objective: Objective, rule: Integrator | None, theta: Floats
    ) -> tuple[float, Floats, Floats]:
        value, gradient, hessian = self.term.at(objective, rule, theta)
        parameterisation = objective.parameterisation
        variances = parameterisation.structure.of_kind(
            Kind.SD, Kind.CORR, Kind.DISPERSION, Kind.SCALE
        )
        own = np.flatnonzero(np.isin(parameterisation.coordinates, np.flatnonzero(variances)))
        moves, steps = np.diag(self.steps)[own], self.steps[own]

        def sides(move: Floats) -> list[float]:
            try:
                return [self.term.value(objective, rule, theta + sign * move) for sign in (1, -1)]
            except np.linalg.LinAlgError:  # beyond the precision of the rule
                return [np.nan, np.nan]

        up, down = np.reshape([sides(move) for move in moves], (-1, 2)).T
        bends = np.diag(up + down - 2 * value)
        for i, j in combinations(range(len(own)), 2):
            both = sum(sides(moves[i] + moves[j])) - 2 * value
            bends[i, j] = bends[j, i] = (both - bends[i, i] - bends[j, j]) / 2
        if np.isfinite(bends).all():
            gradient[own] = (up - down) / (2 * steps)
            hessian[np.ix_(own, own)] = bends / np.outer(steps, steps)
        return value, gradient, hessian


def sharpened(ascent: Ascent) -> Ascent:
    """The same ascent unless it is stiff; then one at the maximum, with accurate information."""
    # A Hessian that is all rounding can spend the usual steps; a lower limit is the user's.
    may_step = ascent.steps_left or ascent.climber.steps >= USUAL_STEPS
    if not (ascent.rule.exact and may_step and _is_stiff(ascent)):
        return ascent
    terms = ascent.criterion.terms
    for _ in range(_ROUNDS):
        information, steps = ascent.point.information, ascent.climber.steps
        assert information is not None
        axes = np.linalg.eigh(information)[1]
        curvatures = np.abs((information @ axes * axes).sum(axis=0))
        lengths = _DIFFERENCE / np.sqrt(1 + curvatures)
        objective = ascent.objective.turned(axes, lengths)
        moves = np.linalg.norm(objective.basis * lengths, axis=1)
        criterion = Criterion(objective, tuple(_ByDifferences(term, moves) for term in terms))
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
    tiny = (values < _TINY_SHARE * units) & (units > 0) & (values > 0)
    if not tiny.any() or (values[tiny] < _EXACT_SHARE * units[tiny]).any():
        return False
    slopes = objective.jacobian(point.x)[tiny] / values[tiny, None]
    curvatures = (slopes @ point.information * slopes).sum(axis=1)
    return bool((np.abs(curvatures) >= _LEAST_INFORMATION * (slopes**2).sum(axis=1) ** 2).any())
