"""The default fit: climbing and refining the rule in turn, until a finer one changes nothing."""

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.estimate.accuracy import Errors, compare, promised, worst_clusters
from lvmodels.estimate.ascent import NEGLIGIBLE, Ascent, for_stepping
from lvmodels.estimate.fit import Status
from lvmodels.estimate.newton import Goal
from lvmodels.estimate.objective import Point
from lvmodels.integrate.integrator import MODEST_WORK, Integrator, is_cheap

_NEAR, _TIGHT = Goal(1e-4), Goal(1e-10)
_STEPS_BETWEEN_CHECKS = 12
# This near the limits one more rule for all will do, which costs less than two for some.
_NEAR_EXCESS = 4
# A grid this far from the limits does not resolve the posteriors; adaptive nodes will.
_HOPELESS_EXCESS = 100
# A response this steep is a step function of the latent variables. If it is still growing by this
# factor over two rules, it is followed only while that is cheap, and then only to the steepest.
_STEP_FUNCTION, _GROWTH, _STEEPEST = 12.0, 1.2, 60.0


def finish_accurately(ascent: Ascent) -> Errors:
    """Reach the maximum under an accurate rule; return how it differs from the rule before."""
    if not is_cheap(ascent.rule):
        _skip_ahead(ascent)
    errors = Errors(0.0, 0.0, 0.0)
    # A finer rule may lead far on, or show that a coarser one was misled, so check again there.
    for _ in range(4):
        if not ascent.rule.exact:
            errors = _refine(ascent)
        if ascent.stop is Status.DIVERGED:
            break
        checked_at = ascent.point.x
        ascent.climb(ascent.rule, _TIGHT if is_cheap(ascent.rule) else _last_step(ascent))
        settled = (
            np.linalg.norm(ascent.point.x - checked_at) < 0.1 and ascent.stop is Status.CONVERGED
        )
        if settled or ascent.rule.exact or not ascent.steps_left:
            break
    return errors


def _skip_ahead(ascent: Ascent) -> None:
    """Come near on the first rule, then go straight to the one that a sample suggests."""
    ascent.approach()
    if ascent.rule.exact:
        return
    objective, x = ascent.objective, ascent.onward if ascent.stop is Status.CONVERGED else None
    if x is not None and np.isfinite(coefficients := objective.coefficients(ascent.rule, x)).all():
        limit = promised(ascent.point.loglike, ascent.rule.dimensions).loglike
        ascent.rule = ascent.rule.suited(
            coefficients, 0.9 * limit * objective.prepared.weight_scale
        )
        ascent.restart(for_stepping(ascent.rule), x)


def _refine(ascent: Ascent) -> Errors:
    """End on the finer of two rules that agree, or on the finest that is affordable."""
    errors, last_excess, steepness = Errors(np.inf, np.inf, np.inf), np.inf, []
    while True:
        rule = ascent.rule
        goal = _NEAR if is_cheap(rule) else _last_step(ascent)
        ascent.approach(goal, _STEPS_BETWEEN_CHECKS, patience=3 if rule.on_factors else 0)
        if rule.on_factors and ascent.stop in (Status.STALLED, Status.AT_EDGE):
            finer: Integrator | None = ascent.integrators.general()
        else:
            finer = ascent.integrators.finer(rule)
        if finer and finer.work > MODEST_WORK / 2 and not finer.rough().approximate_hessian:
            finer = finer.rough()  # its rounding is a small part of the error that is allowed
        # Approximate Hessians are compared with their like.
        judge = finer.rough() if finer and for_stepping(rule).approximate_hessian else finer
        coarse = ascent.point
        if not finer or not judge or (fine := ascent.at(judge, coarse.x)).score is None:
            ascent.restart(rule, coarse.x)
            return errors
        errors = compare(ascent.objective, coarse, fine)
        excess = _excess(errors, fine, finer)
        if excess <= 1 and ascent.stop is Status.OUT_OF_STEPS and ascent.steps_left:
            continue
        ascent.rule, ascent.climber.point = finer, fine
        if excess <= 1 or not ascent.steps_left:
            if judge is not finer:
                ascent.restart(finer, ascent.onward if ascent.steps_left else fine.x)
            return errors
        steepness.append(ascent.objective.steepness(fine.x))
        if _is_diverging(steepness, finer.work):
            ascent.stop = Status.DIVERGED
            return errors
        if rule.on_factors:
            if is_cheap(rule) and excess > _HOPELESS_EXCESS:
                ascent.rule = ascent.integrators.general()
                ascent.restart(for_stepping(ascent.rule), fine.x)
        elif _NEAR_EXCESS < excess < last_excess / 2 and not is_cheap(finer):
            some = worst_clusters(ascent.objective, coarse, fine, excess)
            partly_finer = None if some is None else rule.finer(some)
            if partly_finer and partly_finer.work < 0.9 * finer.work:
                ascent.rule = partly_finer
                ascent.restart(for_stepping(partly_finer), ascent.onward)
        last_excess = excess


def _excess(errors: Errors, point: Point, rule: Integrator) -> float:
    """Where it costs little, keep the strict limits in any dimension, and with a margin."""
    limits = promised(point.loglike, 0 if rule.work < MODEST_WORK else rule.dimensions)
    return errors.excess(limits) * (4 if rule.work < MODEST_WORK / 4 else 1)


def _is_diverging(steepness: list[float], work: float) -> bool:
    limit = _STEP_FUNCTION if work > MODEST_WORK else _STEEPEST
    return len(steepness) > 2 and steepness[-1] > max(limit, _GROWTH * steepness[-3])


def _last_step(ascent: Ascent) -> Goal:
    """From where one more step, not evaluated, changes no standard error by 0.5%."""
    clusters = ascent.objective.prepared.original.clusters.size

    def harmless(x: Floats, step: Floats) -> bool:
        # A short step can still be a long one for the few rows of a rare dummy.
        return ascent.objective.largest_change(x, step) < 0.02

    return Goal(NEGLIGIBLE, 0.004, min(0.5, 1e-5 * clusters), harmless)
