"""Maximising under a rule that the user named, and measuring its error."""

from lvmodels.engine.accuracy import Errors, compare, promised
from lvmodels.engine.integrator import MODEST_WORK, Integrator, is_cheap
from lvmodels.engine.maximising.ascent import ROUGH, Ascent, for_stepping
from lvmodels.engine.maximising.newton import Goal, Stop
from lvmodels.engine.maximising.probing import probed_at


def finish_named(ascent: Ascent, rule: Integrator, noisy: bool) -> Errors:
    """Reach the maximum under this very rule. The climb may have started on a cheaper one."""
    if ascent.rule is not rule:
        ascent.approach(Goal(0.002))
        ascent.rule = rule
        ascent.restart(for_stepping(rule), ascent.point.x)
    ascent.climber.negligible = 1e-7
    if for_stepping(rule) is not rule:
        ascent.approach(Goal(1e-4, 0.01))
        ascent.restart(rule, ascent.onward)
    goal = Goal(1e-6 if noisy else 1e-9, 0 if is_cheap(rule) else 0.0005, 1e-6)
    if rule.approximate_hessian:
        _finish_by_scores(ascent, goal)
    else:
        ascent.climb(rule, goal, noisy=noisy)
    return Errors(0.0, 0.0, 0.0) if rule.exact else _measure(ascent)


def _finish_by_scores(ascent: Ascent, goal: Goal) -> None:
    """Step by BFGS, and take the true Hessian only at the end."""
    ascent.climb(ascent.rule, ROUGH, 10, noisy=False)
    for _ in range(3):
        ascent.climb(ascent.rule, goal, order=1, noisy=False)
        probed = probed_at(ascent.objective, ascent.rule, ascent.point.x)
        ascent.climber.point = ascent.penalised(probed)
        step = ascent.climber.step()
        if step.full_gain < 1e-6 and step.escape is None:
            ascent.stop = Stop.CONVERGED
            break
        if ascent.stop is Stop.OUT_OF_STEPS:
            break


def _measure(ascent: Ascent) -> Errors:
    """The difference from automatic rules, refined as far as it takes to tell."""
    objective, x = ascent.objective, ascent.point.x
    rule, reference = ascent.enter(ascent.integrators.first(), x)
    most_work = 20 * max(MODEST_WORK, rule.work, ascent.rule.work)
    while (finer := ascent.integrators.finer(rule)) and finer.work < most_work:
        coarse, reference, rule = reference, ascent.at(finer, x), finer
        limits = promised(reference.loglike, rule.dimensions)
        named = compare(objective, ascent.point, reference).excess(limits)
        if compare(objective, coarse, reference).excess(limits) <= max(1, named / 3):
            break
    errors = compare(objective, ascent.point, reference)
    # The reference is far more accurate, so here the plain difference is the error.
    return errors._replace(loglike=abs(ascent.point.loglike - reference.loglike))
