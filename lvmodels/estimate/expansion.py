"""The default fit under a rule that is the first terms of an expansion, as for crossed groups.

Such a rule has no Hessian of its own, so the climb is by BFGS and the score is differenced at the
end. Its error has two parts: that of its nodes, which finer rules show, and the terms left out.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.structure import Kind
from lvmodels.estimate.accuracy import UNKNOWN_ERRORS, Errors, compare, promised
from lvmodels.estimate.ascent import NEGLIGIBLE, Ascent
from lvmodels.estimate.fit import Status
from lvmodels.estimate.newton import FRESH_RADIUS, Goal
from lvmodels.estimate.objective import DIFFERENCE_STEP, Point
from lvmodels.integrate.integrator import CHEAP_WORK, MODEST_WORK, Integrator
from lvmodels.integrate.refine import refine

# Steps on the approximate Hessian, which is poor for an SD near zero, and how near they come.
_FIRST_STEPS, _FIRST_GOAL = 8, Goal(0.5, 0.1)
# A last step is taken unseen up to this length and gain, if it changes no SD by more than this
# share and no predictor by more than the last. Standard errors then change by about 1% at most.
_SHORT_STEP, _SMALL_GAIN, _SMALL_SHARE, _SMALL_CHANGE = 0.015, 0.5, 0.01, 0.03
# Where passes are cheap it is this much shorter, or else the climb ends with this gain left.
_CHEAP_SCALE, _CHEAP_GAIN = 0.2, 1e-6
# No rule resolves a response that is this steep in the latent variables.
_STEEPEST = 25.0
# The nodes may use up a share of the error that is allowed: the first of these, or in a large fit
# up to the second, while that leaves the whole under the third.
_LEAST_SHARE, _MOST_SHARE, _WHOLE_SHARE = 0.2, 0.5, 0.8
# The nodes are checked again, up to this many times, after a climb of this length.
_MOST_CHECKS, _NEAR_THE_CHECK = 5, 0.3
# The terms left out are taken to change by their own size over this distance, in units of the
# predictors. A standard error counts as at most the next, since they do not grow along a ridge.
# Both are set by benchmarks/crossed_accuracy.py.
_SPAN, _WIDEST_SE = 0.45, 0.35
# Beyond this share of the error that is allowed, the sites follow the differences. Of the error in
# the estimates and standard errors, that leaves the next share.
_WORTH_FOLLOWING, _LEFT_BY_FOLLOWING = 0.2, 0.5
# Newton's steps on the differenced information.
_LAST_STEPS = 12
# The score is not quite the value's slope, so a climb can circle. It ends after so many steps
# without a new height.
_IDLE_STEPS = 4
# BFGS is slow to forget an information that is far too large, so it starts anew this often.
_FRESH_STEPS = 20


def finish_expansion(ascent: Ascent) -> Errors:
    """Reach the maximum, and return the likely errors there."""
    first, objective = ascent.rule, ascent.objective
    scale, gain = (_CHEAP_SCALE, _CHEAP_GAIN) if first.work < MODEST_WORK else (1, NEGLIGIBLE)
    is_sd = objective.prepared.problem.structure.of_kind(Kind.SD)

    def runs_away(x: Floats) -> bool:
        return objective.steepness(x) > _STEEPEST

    def harmless(x: Floats, step: Floats) -> bool:
        before, after = objective.values(x)[is_sd], objective.values(x + step)[is_sd]
        steady = np.allclose(after, before, scale * _SMALL_SHARE)
        return steady and objective.largest_change(x, step) < _SMALL_CHANGE

    goal = Goal(gain, scale * _SHORT_STEP, _SMALL_GAIN, harmless)
    ascent.climb(first.for_steps(), _FIRST_GOAL, _FIRST_STEPS, patience=0, strayed=runs_away)
    _go_on(ascent, (first.finer() if first.work < CHEAP_WORK else None) or first)
    for turn in range(_MOST_CHECKS):
        start, ascent.climber.radius = ascent.point.x, max(ascent.climber.radius, FRESH_RADIUS)
        _climb(ascent, goal, runs_away)
        if runs_away(ascent.point.x):
            ascent.status = Status.DIVERGED
            return UNKNOWN_ERRORS
        if turn and np.linalg.norm(ascent.point.x - start) < _NEAR_THE_CHECK:
            break
        rule, (errors, finest) = ascent.rule, _choose_nodes(ascent, first)
        shortfall = _Shortfall.between(ascent.point, finest)
        if ascent.rule is rule:
            break
    left_out = _last_steps(ascent, goal._replace(gain=NEGLIGIBLE), shortfall)
    return Errors(*np.add(errors, left_out).tolist())


def _climb(ascent: Ascent, goal: Goal, runs_away: Callable[[Floats], bool]) -> None:
    """By BFGS, until it arrives, circles or runs away."""
    heights: list[float] = []

    def is_lost(x: Floats) -> bool:
        heights.append(ascent.point.value)
        return runs_away(x) or np.argmax(heights).item() < len(heights) - _IDLE_STEPS

    while True:
        ascent.climb(ascent.rule, goal, _FRESH_STEPS, order=1, strayed=is_lost)
        x = ascent.point.x
        if ascent.status is not Status.OUT_OF_STEPS or not ascent.steps_left or is_lost(x):
            return
        if (information := differenced(ascent, ascent.rule, x).information) is not None:
            ascent.adopt(ascent.rule, replace(ascent.point, information=information))


class _Shortfall(NamedTuple):
    """What the finest rule that was tried adds to the one in use, as a linear function."""

    x: Floats
    loglike: float
    score: Floats

    @classmethod
    def between(cls, used: Point, finest: Point) -> "_Shortfall":
        assert used.score is not None and finest.score is not None
        return cls(used.x, finest.loglike - used.loglike, finest.score - used.score)

    def added_to(self, point: Point) -> Point:
        if point.score is None:
            return point
        loglike = point.loglike + self.loglike + float(self.score @ (point.x - self.x))
        return replace(point, loglike=loglike, score=point.score + self.score)


def _last_steps(ascent: Ascent, goal: Goal, shortfall: _Shortfall) -> Errors:
    """Newton's, on the differenced information. Returns the errors from the terms left out."""
    limits = promised(ascent.point.loglike, ascent.rule.dimensions)._replace(loglike=np.inf)
    # A mixture, such as guessing, has a ridge along which the held score is worse than it seems.
    is_concave = all(section.family.log_concave for section in ascent.rule.problem.sections)
    following = not is_concave or _left_out(ascent).excess(limits) > _WORTH_FOLLOWING

    def evaluate(x: Floats) -> Point:
        return shortfall.added_to(differenced(ascent, ascent.rule, x, following))

    if (point := evaluate(ascent.point.x)).information is None:
        return UNKNOWN_ERRORS
    ascent.adopt(ascent.rule, point)
    ascent.climber.radius, steps = FRESH_RADIUS, min(_LAST_STEPS, ascent.steps_left)
    status = ascent.climber.climb(evaluate, goal, steps, noisy=True, patience=2)
    stalled = status is Status.OUT_OF_STEPS and ascent.steps_left
    ascent.status = Status.STALLED if stalled else status
    left_out, share = _left_out(ascent), _LEFT_BY_FOLLOWING if following else 1
    unseen = min(ascent.climber.step().length, _SHORT_STEP)  # the information is from before it
    return Errors(left_out.loglike, share * left_out.shift, share * left_out.se + unseen)


def differenced(ascent: Ascent, rule: Integrator, x: Floats, following: bool = False) -> Point:
    """The criterion, with the information from differences of the score.

    The score holds what the rule adapts, so it lacks a part of the slope of the value. If that is
    ``following``, differences of the value take its place.
    """
    objective = ascent.objective
    held = (rule.smooth_at if following else rule.held_at)(objective.coefficients(rule, x))
    point = objective.at(held, x, 2)
    if point.score is None or point.information is None:
        return point
    assert point.evaluation is not None and point.chain is not None
    analytic = point.evaluation.analytic
    wanted = np.ones(len(x), dtype=bool) if analytic is None else point.chain[~analytic].any(axis=0)
    score, information = point.score.copy(), point.information.copy()
    for k in np.flatnonzero(wanted):
        for length in DIFFERENCE_STEP, -DIFFERENCE_STEP:  # one may be outside the parameter space
            moved = objective.at(held, x + length * np.eye(len(x))[k], 1)
            if moved.score is not None:
                information[k] = (point.score - moved.score) / length
                if following:
                    rise = (moved.loglike - point.loglike) / length
                    score[k] = rise + information[k, k] * length / 2
                break
    information[np.ix_(~wanted, wanted)] = information[np.ix_(wanted, ~wanted)].T
    point = replace(point, score=score, information=(information + information.T) / 2)
    return ascent.criterion.add_terms(point)


def _go_on(ascent: Ascent, rule: Integrator) -> None:
    """Take the next step under another rule, and keep the information."""
    old = ascent.point
    for x in (ascent.onward, old.x) if ascent.status is Status.CONVERGED else (old.x,):
        if (point := ascent.criterion.at(rule, x, 1)).score is not None:
            ascent.adopt(rule, replace(point, information=old.information))
            break


def _choose_nodes(ascent: Ascent, first: Integrator) -> tuple[Errors, Point]:
    """Go on under one of two rules that agree. Returns their difference and the finer's point."""
    here, share = ascent.point, _LEAST_SHARE
    limits = promised(here.loglike, first.dimensions)
    if first.work > MODEST_WORK:
        share = min(max(share, _WHOLE_SHARE - _left_out(ascent).excess(limits)), _MOST_SHARE)

    def measure(rule: Integrator) -> Point | None:
        known = here.rule is not None and here.rule.work == rule.work
        point = here if known else ascent.criterion.at(rule, here.x, 1)
        return None if point.score is None else replace(point, information=here.information)

    def excess(coarse: Point, fine: Point, rule: Integrator) -> float:
        return compare(ascent.objective, coarse, fine).excess(limits) / share

    last = refine(first, measure, excess)
    if last is None or last.coarser is None:
        return UNKNOWN_ERRORS, here
    # Second derivatives need more nodes than first ones, so the finer rule serves if it is cheap.
    cheap = first.work < CHEAP_WORK and last.rule.work < MODEST_WORK
    kept = last.result if cheap or not last.settled else last.coarser
    assert kept.rule is not None
    if kept.rule.work > ascent.rule.work:
        ascent.adopt(kept.rule, kept)
    finest = last.result if last.rule.work > ascent.rule.work else ascent.point
    return compare(ascent.objective, last.coarser, last.result), finest


def _left_out(ascent: Ascent) -> Errors:
    """The likely errors from the terms that are left out, while the score holds the sites."""
    found, information = ascent.point.evaluation, ascent.point.information
    assert found is not None and information is not None
    left_out = found.remainder / ascent.objective.prepared.weight_scale
    least = np.linalg.eigvalsh(information).min(initial=np.inf)
    per_se = float(max(least, _WIDEST_SE**-2) ** -0.5 / _SPAN)
    return Errors(left_out, left_out * per_se, left_out * per_se**2)
