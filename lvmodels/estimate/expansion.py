"""The default fit under a rule that is the first terms of an expansion, as for crossed groups.

Such a rule has no Hessian of its own, so the climb is by BFGS and the score is differenced at the
end. Its error has two parts: that of its nodes, which finer rules show, and the terms left out.
"""

from dataclasses import replace

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.estimate.accuracy import UNKNOWN_ERRORS, Errors, compare, promised
from lvmodels.estimate.ascent import NEGLIGIBLE, Ascent
from lvmodels.estimate.fit import Status
from lvmodels.estimate.newton import FRESH_RADIUS, Goal
from lvmodels.estimate.objective import Point
from lvmodels.integrate.integrator import MODEST_WORK, Integrator
from lvmodels.integrate.refine import refine

# Steps on the approximate Hessian, which is poor for an SD near zero, and how near they come.
_FIRST_STEPS, _FIRST_GOAL = 8, Goal(0.5)
# Where passes are dear, a last step of this length is taken unseen.
_DEAR_GOAL, _CHEAP_GOAL = Goal(NEGLIGIBLE, 0.004, 0.05), Goal(1e-6)
# The nodes may use up this share of the error that is allowed.
_NODES_SHARE = 0.2
# The nodes are checked again, up to this many times, after a climb of this length.
_MOST_CHECKS, _NEAR_THE_CHECK = 5, 0.3
# The terms left out are taken to change by their own size over this distance, in units of the
# predictors. A standard error counts as at most the next, since they do not grow along a ridge.
_SPAN, _WIDEST_SE = 0.5, 0.35


def finish_expansion(ascent: Ascent) -> Errors:
    """Reach the maximum, and return the likely errors there."""
    ascent.climb(ascent.rule.for_steps(), _FIRST_GOAL, _FIRST_STEPS, patience=0)
    errors = UNKNOWN_ERRORS
    for _ in range(_MOST_CHECKS):
        checked_at, errors = ascent.point.x, _choose_nodes(ascent)
        goal = _CHEAP_GOAL if ascent.rule.work < MODEST_WORK else _DEAR_GOAL
        ascent.climber.radius = max(ascent.climber.radius, FRESH_RADIUS)
        ascent.climb(ascent.rule, goal, order=1)
        x = ascent.point.x
        if np.linalg.norm(x - checked_at) > _NEAR_THE_CHECK and ascent.steps_left:
            errors = _choose_nodes(ascent)
            ascent.climb(ascent.rule, goal, order=1)
        if (point := differenced(ascent, ascent.rule, ascent.point.x)).information is None:
            return UNKNOWN_ERRORS
        ascent.adopt(ascent.rule, point)
        step = ascent.climber.step()
        if step.escape is None and _DEAR_GOAL.is_met(point.x, step):
            ascent.status = Status.CONVERGED
            break
        ascent.status = Status.STALLED if ascent.steps_left else Status.OUT_OF_STEPS
        if not ascent.steps_left:
            break
    return _with_remainder(ascent, errors)


def differenced(ascent: Ascent, rule: Integrator, x: Floats) -> Point:
    """The criterion, with the information from differences of the score."""
    held = rule.held_at(ascent.objective.coefficients(rule, x))
    return ascent.criterion.add_terms(ascent.objective.exact_at(held, x))


def _choose_nodes(ascent: Ascent) -> Errors:
    """Go on under the first rule that agrees with the next; return their difference."""
    x, information = ascent.point.x, ascent.point.information

    def measure(rule: Integrator) -> Point | None:
        point = ascent.criterion.at(rule, x, 1)
        return None if point.score is None else replace(point, information=information)

    def excess(coarse: Point, fine: Point, rule: Integrator) -> float:
        limits = promised(fine.loglike, rule.dimensions)
        return compare(ascent.objective, coarse, fine).excess(limits) / _NODES_SHARE

    last = refine(ascent.rule, measure, excess)
    if last is None or last.coarser is None:
        return UNKNOWN_ERRORS
    assert last.coarser.rule is not None
    ascent.adopt(last.coarser.rule, last.coarser)
    return compare(ascent.objective, last.coarser, last.result)


def _with_remainder(ascent: Ascent, errors: Errors) -> Errors:
    found, information = ascent.point.evaluation, ascent.point.information
    assert found is not None and information is not None
    left_out = found.remainder / ascent.objective.prepared.weight_scale
    least = np.linalg.eigvalsh(information).min(initial=np.inf)
    per_se = float(max(least, _WIDEST_SE**-2) ** -0.5 / _SPAN)
    return Errors(
        errors.loglike + left_out,
        errors.shift + left_out * per_se,
        errors.se + left_out * per_se**2,
    )
