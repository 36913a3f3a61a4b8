"""Maximising under a rule that the user named, and measuring its error."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.estimate.accuracy import NO_ERRORS, Errors, compare, promised
from lvmodels.estimate.ascent import NEGLIGIBLE_IF_SMOOTH, ROUGH, Ascent, first_point
from lvmodels.estimate.expansion import differenced
from lvmodels.estimate.fit import Status
from lvmodels.estimate.newton import Goal
from lvmodels.estimate.objective import DIFFERENCE_STEP, Objective, Point
from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.integrator import MODEST_WORK, Integrator, is_cheap
from lvmodels.integrate.refine import costing_at_most, refine

# How near to come under a cheaper rule, whose own maximum is no nearer, and under a rough form.
_BY_OTHER_RULE, _BY_ROUGH_RULE = Goal(0.002), Goal(1e-4, 0.01)
# What may be left to gain: about 0.001 standard errors, or far less where the value is smooth. A
# dear rule does not evaluate a last step that is shorter than the third.
_LAST_GAIN, _LAST_SMOOTH_GAIN, _SHORT_STEP = 1e-6, 1e-9, 0.0005
# The reference may cost this many times the fit's rule. It serves with this share of its error.
_REFERENCE_COST, _REFERENCE_SHARE = 20, 1 / 3
# With no more parameters, probing saves no passes.
_FEW_PARAMETERS = 15
# Beyond this ratio of eigenvalues, probes along weak directions drown the strong ones in rounding.
_MOST_CONDITION = 1e6
# Of variances; standard errors are off by about half of it.
_PROBE_TOLERANCE = 1e-3


def finish_named(ascent: Ascent, rule: Integrator, integrators: Integrators, noisy: bool) -> Errors:
    """Reach the maximum under this very rule. The climb may have started on a cheaper one."""
    if ascent.rule is not rule:
        ascent.approach(_BY_OTHER_RULE)
        ascent.change_rule(rule, ascent.point.x)
    ascent.climber.negligible = NEGLIGIBLE_IF_SMOOTH
    if rule.for_steps() is not rule:
        ascent.approach(_BY_ROUGH_RULE)
        ascent.restart(rule, ascent.onward)
    gain = _LAST_GAIN if noisy else _LAST_SMOOTH_GAIN
    goal = Goal(gain, 0 if is_cheap(rule) else _SHORT_STEP, _LAST_GAIN)
    if rule.approximate_hessian:
        _finish_by_scores(ascent, goal)
    else:
        ascent.climb(rule, goal, noisy=noisy)
    return NO_ERRORS if rule.exact else _measure(ascent, integrators.first())


def _finish_by_scores(ascent: Ascent, goal: Goal) -> None:
    """Step by BFGS, and take the true Hessian only at the end."""
    ascent.climb(ascent.rule, ROUGH, 10, noisy=False)
    for _ in range(3):
        ascent.climb(ascent.rule, goal, order=1, noisy=False)
        probed = probed_at(ascent.objective, ascent.rule, ascent.point.x)
        ascent.adopt(ascent.rule, ascent.criterion.add_terms(probed))
        step = ascent.climber.step()
        if step.full_gain < _LAST_GAIN and step.escape is None:
            ascent.status = Status.CONVERGED
            break
        if ascent.status is Status.OUT_OF_STEPS:
            break


def _measure(ascent: Ascent, automatic: Integrator) -> Errors:
    """The difference from automatic rules, refined as far as it takes to tell."""
    criterion, objective, named = ascent.criterion, ascent.objective, ascent.point
    if automatic.is_expansion:
        return compare(
            objective, named, differenced(ascent, automatic.finer() or automatic, named.x)
        )
    automatic, first = first_point(criterion, automatic, named.x)

    def measure(rule: Integrator) -> Point:
        return first if rule is automatic else criterion.at(rule, named.x)

    def excess(coarse: Point, fine: Point, rule: Integrator) -> float:
        limits = promised(fine.loglike, rule.dimensions)
        allowed = max(1, _REFERENCE_SHARE * compare(objective, named, fine).excess(limits))
        return compare(objective, coarse, fine).excess(limits) / allowed

    most_work = _REFERENCE_COST * max(MODEST_WORK, automatic.work, ascent.rule.work)
    reference = refine(automatic, measure, excess, finer=costing_at_most(most_work))
    assert reference is not None
    errors = compare(objective, named, reference.result)
    # The reference is far more accurate, so here the plain difference is the error.
    return errors._replace(loglike=abs(named.loglike - reference.result.loglike))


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
        step = DIFFERENCE_STEP / np.linalg.norm(whiten @ probe)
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
        while len(basis) < size and (len(diagonal) < 2 or np.linalg.norm(probe) > _PROBE_TOLERANCE):
            if np.linalg.norm(probe) < 1e-12:
                probe = rng.standard_normal(size)
            probe -= basis @ probe @ basis
            probe /= np.linalg.norm(probe)
            image = times(probe)
            basis, images = np.vstack([basis, probe]), np.vstack([images, image])
            diagonal.append(float(probe @ image))
            probe = image - basis @ image @ basis
        plain += diagonal
        if len(diagonal) > 2 or np.ptp(plain) > _PROBE_TOLERANCE:
            plain = []
    rest = np.eye(size) - basis.T @ basis
    known = basis.T @ images
    matrix = known + rest @ known.T + (np.mean(plain) if plain else 0) * rest
    return (matrix + matrix.T) / 2
