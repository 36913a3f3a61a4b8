"""Maximum likelihood, from starting values to the record of a fit."""

from typing import Any

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.accuracy import promised
from lvmodels.engine.choice import Integrators
from lvmodels.engine.fit import NO_MAXIMUM, OUT_OF_STEPS, Fit, Integration
from lvmodels.engine.maximising.ascent import Ascent, Progress
from lvmodels.engine.maximising.boundary import find_boundary
from lvmodels.engine.maximising.centring import objective_about
from lvmodels.engine.maximising.multistart import default_starts, try_starts
from lvmodels.engine.maximising.named_rule import finish_named
from lvmodels.engine.maximising.newton import Stop, newton_step
from lvmodels.engine.maximising.refinement import finish_accurately
from lvmodels.engine.objective import Objective, Point
from lvmodels.engine.parameters.canonical import canonical_matrix
from lvmodels.engine.prepare import Prepared, prepare
from lvmodels.engine.problem import Problem
from lvmodels.engine.starts import complete_start, start_values
from lvmodels.engine.structure import Kind

MOST_STEPS = 200

_REASONS = {
    Stop.OUT_OF_STEPS: OUT_OF_STEPS,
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
    rule, wanted = integrators.starting(method, points)
    problem, steps = prepared.problem, MOST_STEPS if maxiter is None else maxiter
    values = start_values(problem) if start is None else complete_start(problem, start)
    batches = [starts or 1] if starts or start is not None else default_starts(problem, rule)
    best, reached = None, tuple[float, ...]()
    if sum(batches) > 1:
        generator = np.random.default_rng(0 if rng is None else rng)
        search = values, batches, generator, steps, progress
        best, reached = try_starts(prepared, (method, points), *search)
    values, x = (best.start, best.x) if best else (values, None)
    objective = objective_about(prepared, values)
    ascent = Ascent(objective, integrators, rule, steps, progress, x)
    ascent.climber.steps = best.steps if best else 0
    if ascent.point.score is None:
        raise ValueError(
            "The likelihood is zero or undefined at the starting values. Check start_params and "
            "the constraints: cuts must increase, SDs and dispersions be positive, and "
            "correlations form a positive definite matrix."
        )
    if method == "auto":
        errors = finish_accurately(ascent)
    else:
        errors = finish_named(ascent, wanted, noisy=method == "qmc")

    rule, point = ascent.rule, ascent.point
    integration = Integration(
        method,
        rule.description,
        points,
        rule.dimensions,
        errors.loglike * prepared.weight_scale,
        errors.shift,
        errors.se,
        errors.excess(promised(point.loglike, rule.dimensions)) <= 1,
    )
    if ascent.stop is Stop.CONVERGED:
        point = _last_step(objective, point, ascent.climber.negligible)
    scores = objective.at(rule, point.x, 1, True).cluster_scores if by_cluster else None
    failure = _REASONS.get(ascent.stop) or _divergence(ascent)
    return record(objective, point, scores, integration, failure, ascent.climber.steps, reached)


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


def _divergence(ascent: Ascent) -> str:
    """Which parameter runs away, if that is why the climb stopped."""
    if ascent.stop is not Stop.DIVERGING:
        return ""
    objective, x = ascent.objective, ascent.point.x
    structure = objective.prepared.problem.structure
    unit = np.linalg.norm(objective.jacobian(0 * x), axis=1)
    growth = (np.abs(objective.values(x)) - np.abs(objective.values(0 * x))) / np.maximum(
        unit, 1e-300
    )
    name = structure.names[
        np.argmax(growth * structure.of_kind(Kind.LOADING, Kind.SD) * (unit > 0))
    ]
    if structure.exploratory is not None:
        name = (
            f"the loadings of {name.partition(',')[2][:-1]}"  # which factor is up to the rotation
        )
    return f"{name} kept growing with each finer rule, so {NO_MAXIMUM}"
