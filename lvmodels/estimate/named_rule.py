"""Maximising under a rule that the user named, and measuring its error."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.estimate.accuracy import Errors, compare, promised
from lvmodels.estimate.ascent import ROUGH, Ascent, for_stepping
from lvmodels.estimate.fit import Status
from lvmodels.estimate.newton import Goal
from lvmodels.estimate.objective import Objective, Point
from lvmodels.integrate.integrator import MODEST_WORK, Integrator, is_cheap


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
            ascent.stop = Status.CONVERGED
            break
        if ascent.stop is Status.OUT_OF_STEPS:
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
