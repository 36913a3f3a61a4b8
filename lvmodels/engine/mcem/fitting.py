"""Monte Carlo EM, from starting values to the record of a fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.engine.fit import Fit
from lvmodels.engine.fitting import record
from lvmodels.engine.mcem.chain import Chain
from lvmodels.engine.mcem.conclusion import Conclusion
from lvmodels.engine.mcem.schedule import PROMISE, Pace, Schedule
from lvmodels.engine.mcem.scope import root_at_latent_level
from lvmodels.engine.mcem.surface import Surface
from lvmodels.engine.objective import Objective
from lvmodels.engine.parameters.canonical import canonical_matrix
from lvmodels.engine.parameters.charts import optimiser_chart
from lvmodels.engine.prepare import prepare
from lvmodels.engine.problem import Problem
from lvmodels.engine.starts import complete_start, start_values


@dataclass(frozen=True, eq=False)
class Run:
    """What Monte Carlo EM adds to a `Fit`."""

    values: Floats  # (iterations, parameters), in the estimate's rotation and signs
    loglikes: Floats  # each E-step's estimate, from before its M-step
    draws: Ints
    window: int  # the last iterations, whose average is the estimate
    covariance: Floats  # of the Monte Carlo error, in the optimiser's coordinates
    effective_share: float
    information_rule: str


def maximise_by_mcem(
    problem: Problem,
    schedule: Schedule,
    rng: np.random.Generator,
    *,
    start: Floats | None = None,
    by_cluster: bool = False,
    progress: Callable[[float, int], None] | None = None,
) -> tuple[Fit, Run]:
    """``progress(loglike, draws)`` is called after each iteration."""
    rooted = root_at_latent_level(problem)
    prepared = prepare(rooted.problem)
    first = (
        start_values(prepared.problem) if start is None else complete_start(prepared.problem, start)
    )
    chain = Chain(Surface(prepared, first, rng))
    pace, scale = Pace(chain, schedule), prepared.weight_scale
    while True:
        chain.iterate(pace.draws)
        if progress:
            progress(chain.last.loglike * scale, pace.draws)
        pace.update()
        is_last = len(chain.iterates) == schedule.most_iterations
        if is_last or (pace.is_precise and schedule.iterations is None):
            window = pace.window
            conclusion = Conclusion(chain, window, by_cluster)
            if is_last or pace.accepts(conclusion):
                break

    failure = ""
    if conclusion.shortfall > PROMISE or (schedule.iterations is None and not pace.is_precise):
        failure = (
            f"after {len(chain.iterates)} iterations of up to {chain.iterates[-1].draws:,} draws "
            f"the log-likelihood seems {conclusion.shortfall:.2g} below its maximum, and "
            + ("more iterations or draws are needed" if schedule.iterations else "is not settled")
        )
    point, objective = conclusion.point, chain.surface.objective
    scores, iterations = conclusion.reading.cluster_scores, len(chain.iterates)
    fit = record(objective, point, scores, conclusion.integration, failure, iterations)
    if fit.cluster_scores is not None:
        fit = replace(fit, cluster_scores=rooted.original_scores(fit.cluster_scores))
    points, loglikes, draws = map(np.array, zip(*(it[:3] for it in chain.iterates), strict=True))
    return fit, Run(
        _aligned(objective, points, point.x),
        loglikes * scale,
        draws,
        window,
        conclusion.monte_carlo_covariance,
        conclusion.reading.effective_share,
        conclusion.information.rule,
    )


def _aligned(objective: Objective, points: Floats, estimate: Floats) -> Floats:
    """The values at these points, each turned towards the estimate and given its signs."""
    problem, final = objective.prepared.original, objective.values(estimate)
    values = np.array([objective.values(x) for x in points])
    if (orientation := optimiser_chart(problem, final).orientation) is not None:
        for row in values:
            orientation.apply(row)
    return values @ canonical_matrix(problem, final).T
