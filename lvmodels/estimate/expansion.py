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
# No rule resolves a response that is this steep in the latent variables.
_STEEPEST = 25.0
# The nodes may use up this share of the error that is allowed.
_NODES_SHARE = 0.2
# The nodes are checked again, up to this many times, after a climb of this length.
_MOST_CHECKS, _NEAR_THE_CHECK = 5, 0.3
# The terms left out are taken to change by their own size over this distance, in units of the
# predictors. A standard error counts as at most the next, since they do not grow along a ridge.
# Both are set by benchmarks/crossed_accuracy.py.
_SPAN, _WIDEST_SE = 0.45, 0.35
# From this likely shift on, the value is differenced too: by this share of a standard error, but no
# further than the next in the predictors. That is far above the noise of a change of nodes.
_WORTH_DIFFERENCING, _SHARE_OF_SE, _LONGEST_DIFFERENCE = 0.03, 0.2, 0.1
# With less information than this, a direction is left alone.
_FLAT = 0.1


def finish_expansion(ascent: Ascent) -> Errors:
    """Reach the maximum, and return the likely errors there."""

    def runs_away(x: Floats) -> bool:
        return ascent.objective.steepness(x) > _STEEPEST

    ascent.climb(ascent.rule.for_steps(), _FIRST_GOAL, _FIRST_STEPS, patience=0, strayed=runs_away)
    first, errors = ascent.rule, UNKNOWN_ERRORS
    for _ in range(_MOST_CHECKS):
        checked_at, errors = ascent.point.x, _choose_nodes(ascent, first)
        goal = _CHEAP_GOAL if ascent.rule.work < MODEST_WORK else _DEAR_GOAL
        ascent.climber.radius = max(ascent.climber.radius, FRESH_RADIUS)
        ascent.climb(ascent.rule, goal, order=1, strayed=runs_away)
        if runs_away(ascent.point.x):
            ascent.status = Status.DIVERGED
            return UNKNOWN_ERRORS
        x = ascent.point.x
        if np.linalg.norm(x - checked_at) > _NEAR_THE_CHECK and ascent.steps_left:
            errors = _choose_nodes(ascent, first)
            ascent.climb(ascent.rule, goal, order=1, strayed=runs_away)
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
    errors = _with_remainder(ascent, errors)
    if ascent.status is Status.CONVERGED and errors.shift > _WORTH_DIFFERENCING:
        _step_by_value(ascent)
    return errors


def differenced(ascent: Ascent, rule: Integrator, x: Floats) -> Point:
    """The criterion, with the information from differences of the score."""
    held = rule.held_at(ascent.objective.coefficients(rule, x))
    return ascent.criterion.add_terms(ascent.objective.exact_at(held, x))


def _step_by_value(ascent: Ascent) -> None:
    """The score holds what the rule adapts, so it lacks a part of the slope of the value."""
    point, rule = ascent.point, ascent.rule.finer() or ascent.rule
    assert point.score is not None and point.information is not None
    curvatures, axes = np.linalg.eigh(point.information)
    lengths = _SHARE_OF_SE / np.sqrt(curvatures.clip((_SHARE_OF_SE / _LONGEST_DIFFERENCE) ** 2))
    moves = (axes * lengths).T
    up, down = (
        np.array([ascent.criterion.at(rule, point.x + move, 0).value for move in sign * moves])
        for sign in (1, -1)
    )
    if not np.isfinite(up + down).all():
        return
    # Along a ridge, or towards an SD of zero, the slope says nothing of a step.
    slopes = (up - down) / (2 * lengths) * (curvatures > _FLAT)
    step = axes @ (slopes / curvatures.clip(_FLAT))
    if (moved := differenced(ascent, rule, point.x + step)).information is not None:
        ascent.adopt(rule, replace(moved, score=0 * point.score))


def _choose_nodes(ascent: Ascent, first: Integrator) -> Errors:
    """Go on under one of the first two rules that agree; return their difference."""
    x, information = ascent.point.x, ascent.point.information

    def measure(rule: Integrator) -> Point | None:
        point = ascent.criterion.at(rule, x, 1)
        return None if point.score is None else replace(point, information=information)

    def excess(coarse: Point, fine: Point, rule: Integrator) -> float:
        limits = promised(fine.loglike, rule.dimensions)
        return compare(ascent.objective, coarse, fine).excess(limits) / _NODES_SHARE

    last = refine(first, measure, excess)
    if last is None or last.coarser is None:
        return UNKNOWN_ERRORS
    # Second derivatives need more nodes than first ones, so the finer rule serves if it is cheap.
    kept = last.result if last.rule.work < MODEST_WORK else last.coarser
    assert kept.rule is not None
    ascent.adopt(kept.rule, kept)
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
