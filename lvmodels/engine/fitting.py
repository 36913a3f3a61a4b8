"""Maximum likelihood, from starting values to the record of a fit."""

from typing import Any

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.accuracy import MODEST_WORK, is_cheap, promised
from lvmodels.engine.ascent import Ascent, Progress
from lvmodels.engine.boundary import find_boundary
from lvmodels.engine.choice import Integrators
from lvmodels.engine.fit import Fit, Integration
from lvmodels.engine.integrator import Integrator
from lvmodels.engine.newton import Goal, Stop, newton_step
from lvmodels.engine.objective import Objective, Point
from lvmodels.engine.parameters.canonical import canonical_matrix
from lvmodels.engine.parameters.charts import optimiser_chart
from lvmodels.engine.prepare import Prepared, prepare
from lvmodels.engine.problem import Problem
from lvmodels.engine.starts import complete_start, random_start, start_values

MOST_STEPS = 200

_REASONS = {
    Stop.CONVERGED: "",
    Stop.OUT_OF_STEPS: "it reached the limit on iterations",
    Stop.STALLED: "no step raised the likelihood, though the score is not zero",
    Stop.AT_EDGE: "it ran into values at which the likelihood cannot be computed",
}


def maximise(
    problem: Problem,
    *,
    start: Floats | None = None,
    method: str = "auto",
    points: int | None = None,
    starts: int | None = None,
    rng: Any = None,
    maxiter: int | None = None,
    by_cluster: bool = False,
    progress: Progress | None = None,
) -> Fit:
    """The maximum under a rule; ``start`` holds NaN where the automatic start should serve."""
    prepared = prepare(problem)
    integrators = Integrators(prepared.problem, remember=True)
    rule = named = integrators.first() if method == "auto" else integrators.named(method, points)
    if method not in ("auto", "laplace") and named.work > MODEST_WORK:
        rule = min(
            named, integrators.first(), key=lambda each: each.work * (1 if each is named else 5)
        )
    problem = prepared.problem
    first = start_values(problem) if start is None else complete_start(problem, start)
    most_starts = starts or 1
    if starts is None:
        starts, most_starts = _default_starts(problem, rule) if start is None else (1, 1)
    generator = np.random.default_rng(0 if rng is None else rng)

    best, reached = None, list[float]()
    for number in range(most_starts):
        if number >= starts and sum(each > max(reached) - 0.01 for each in reached) > 1:
            break
        values = random_start(problem, first, generator) if number else first
        objective = Objective(prepared, optimiser_chart(prepared.original, values), values)
        steps = MOST_STEPS if maxiter is None else maxiter
        ascent = Ascent(objective, integrators, rule, steps, progress)
        if ascent.point.score is None:
            continue
        if starts > 1:
            ascent.approach(Goal(1e-4))
        reached.append(ascent.point.loglike * prepared.weight_scale)
        # A later start must be clearly better, so that rounding does not pick among equals.
        if best is None or ascent.point.loglike > best.point.loglike + 1e-3:
            best = ascent
    if best is None:
        raise ValueError(
            "The likelihood is zero or undefined at the starting values. Check start_params and "
            "the constraints: cuts must increase, SDs and dispersions be positive, and "
            "correlations form a positive definite matrix."
        )
    if method == "auto":
        best.finish_accurately()
    else:
        best.finish_named(named, noisy=method == "qmc")
        best.check_named()

    rule, errors = best.integrator, best.errors
    integration = Integration(
        method,
        rule.description,
        points,
        rule.dimensions,
        errors.loglike * prepared.weight_scale,
        errors.shift,
        errors.se,
        errors.excess(promised(best.point.loglike, rule.dimensions)) <= 1,
    )
    point = best.point
    if best.stop is Stop.CONVERGED:
        point = _last_step(best.objective, point, best.climber.negligible)
    scores = best.objective.at(rule, point.x, 1, True).cluster_scores if by_cluster else None
    return record(
        best.objective,
        point,
        scores,
        integration,
        _REASONS[best.stop],
        best.climber.steps,
        tuple(reached) if starts > 1 else (),
    )


def record(
    objective: Objective,
    point: Point,
    cluster_scores: Floats | None,
    integration: Integration,
    failure: str,
    iterations: int,
    start_loglikes: tuple[float, ...] = (),
) -> Fit:
    """The fit at a point, with signs and classes in their fixed order and edges labelled."""
    assert point.score is not None and point.information is not None
    prepared: Prepared = objective.prepared
    structure, scale = prepared.problem.structure, prepared.weight_scale
    values = objective.values(point.x)
    order = canonical_matrix(prepared.original, values)
    jacobian = order @ objective.jacobian(point.x)
    values, boundary = find_boundary(
        structure, order @ values, jacobian, point.information, point.score
    )
    return Fit(
        values,
        point.loglike * scale,
        point.information * scale,
        jacobian,
        point.score * scale,
        None if cluster_scores is None else cluster_scores[prepared.cluster],
        boundary,
        not failure,
        failure,
        iterations,
        integration,
        start_loglikes,
    )


def _last_step(objective: Objective, point: Point, negligible: float) -> Point:
    """The point after a last step, which is too short to need another pass over the data."""
    assert point.score is not None and point.information is not None
    step = newton_step(point.score, point.information, 0.02, negligible)
    x = point.x + step.change
    if not np.isfinite(objective.values(x)).all():
        return point
    score = point.score - point.information @ step.change
    return Point(x, point.loglike + step.gain, point.cluster_loglike, score, point.information)


def _default_starts(problem: Problem, rule: Integrator) -> tuple[int, int]:
    """How many starts to try, and how many at most until the best has been reached twice."""
    if any(mixture.classes > 1 for mixture in problem.structure.mixtures):
        return 20, 60
    if problem.structure.exploratory is not None and is_cheap(rule):
        return 3, 6
    return 1, 1
