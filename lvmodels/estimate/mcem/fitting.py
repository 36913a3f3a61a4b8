"""Monte Carlo EM, from starting values to the record of a fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.core.canonical import canonical_matrix
from lvmodels.core.charts import optimiser_chart
from lvmodels.core.prepare import prepare
from lvmodels.core.problem import Level, Problem, multiply_weights
from lvmodels.estimate.fit import Fit, FitOptions, Status
from lvmodels.estimate.fitting import record
from lvmodels.estimate.mcem.chain import Chain
from lvmodels.estimate.mcem.conclusion import Conclusion, Figure
from lvmodels.estimate.mcem.expectation import Sampler
from lvmodels.estimate.mcem.schedule import PROMISE, Pace, Schedule
from lvmodels.estimate.mcem.surface import Surface
from lvmodels.estimate.objective import Objective
from lvmodels.estimate.starts.values import complete_start, random_start, start_values

Progress = Callable[[float, int], None]

# Exploratory factors have local maxima, above all in small samples, where more starts are cheap.
_EXPLORATORY_STARTS = 3
_SMALL_LOAD = 10_000
_SAME_MAXIMUM = 0.1


@dataclass(frozen=True, eq=False)
class Run:
    """What Monte Carlo EM adds to a `Fit`."""

    values: Floats  # (iterations, parameters), in the estimate's rotation and signs
    loglikes: Floats  # each E-step's estimate, from before its M-step
    draws: Ints
    window: int  # the last iterations, whose average is the estimate
    starts: int
    covariance: Floats  # of the Monte Carlo error, in the optimiser's coordinates
    effective_share: float
    information_rule: str


class _Attempt(NamedTuple):
    chain: Chain
    conclusion: Conclusion
    loglike: Figure  # taken while the draws are still centred for this chain
    failure: str


def maximise_by_mcem(
    problem: Problem,
    schedule: Schedule,
    rng: np.random.Generator,
    *,
    start: Floats | None = None,
    starts: int | None = None,
    by_cluster: bool = False,
    progress: Progress | None = None,
) -> tuple[Fit, Run]:
    """``progress(loglike, draws)`` is called after each iteration."""
    rooted = root_at_latent_level(problem)
    prepared = prepare(rooted.problem)
    problem, scale = prepared.problem, prepared.weight_scale
    first = start_values(problem) if start is None else complete_start(problem, start)
    sampler = Sampler(problem, rng)
    if starts is None:
        loadings = problem.structure.exploratory
        is_risky = loadings is not None and loadings.shape[1] > 1 and sampler.load < _SMALL_LOAD
        is_automatic = start is None and schedule.iterations is None
        starts = _EXPLORATORY_STARTS if is_risky and is_automatic else 1

    def attempt(values: Floats) -> _Attempt:
        return _run(Chain(Surface(prepared, sampler, values)), schedule, by_cluster, progress)

    best = attempt(first)
    for _ in range(starts - 1):
        other = attempt(random_start(problem, first, rng))
        old, new = best.loglike, other.loglike
        if new.value > old.value + _SAME_MAXIMUM + np.hypot(old.error, new.error):
            best = other

    chain, conclusion, _, failure = best
    point, objective, count = conclusion.point, chain.surface.objective, len(chain.iterates)
    scores = conclusion.reading.cluster_scores
    status = Status.UNSETTLED if failure else Status.CONVERGED
    options = FitOptions(starts=starts)
    fit = record(objective, point, scores, conclusion.integration, options, status, failure, count)
    if fit.cluster_scores is not None:
        fit = replace(fit, cluster_scores=rooted.original_scores(fit.cluster_scores))
    points, loglikes, draws = map(np.array, zip(*(it[:3] for it in chain.iterates), strict=True))
    return fit, Run(
        _aligned(objective, points, point.x),
        loglikes * scale,
        draws,
        len(conclusion.window),
        starts,
        conclusion.monte_carlo_covariance,
        conclusion.reading.effective_share,
        conclusion.information.rule,
    )


def _run(chain: Chain, schedule: Schedule, by_cluster: bool, progress: Progress | None) -> _Attempt:
    pace, scale = Pace(chain, schedule), chain.surface.objective.prepared.weight_scale
    while True:
        chain.iterate(pace.draws, pace.is_calm)
        if progress:
            progress(chain.last.loglike * scale, pace.draws)
        pace.update()
        if pace.is_over or (pace.is_precise and schedule.iterations is None):
            conclusion = Conclusion(chain, pace.window, by_cluster)
            if pace.is_over or pace.accepts(conclusion):
                break
    after = f"after {len(chain.iterates)} iterations of up to {chain.iterates[-1].draws:,} draws"
    failure = "" if schedule.iterations or pace.is_precise else f"{after} it had not settled"
    if conclusion.shortfall > PROMISE:
        failure = f"{after} the log-likelihood seems {conclusion.shortfall:.2g} below its maximum"
    return _Attempt(chain, conclusion, conclusion.loglike, failure)


def _aligned(objective: Objective, points: Floats, estimate: Floats) -> Floats:
    """The values at these points, each turned towards the estimate and given its signs."""
    problem, final = objective.prepared.original, objective.values(estimate)
    values = np.array([objective.values(x) for x in points])
    if (orientation := optimiser_chart(problem, final).orientation) is not None:
        for row in values:
            orientation.apply(row)
    return values @ canonical_matrix(problem, final).T


class Rooted(NamedTuple):
    """A problem without the levels above its latent variables, which only carry weights."""

    problem: Problem
    cluster: Ints  # the original cluster of each of its own
    weight: Floats  # and its weight within that

    def original_scores(self, scores: Floats) -> Floats:
        totals = np.zeros((self.cluster.max() + 1, scores.shape[1]))
        np.add.at(totals, self.cluster, scores * self.weight[:, None])
        return totals


def root_at_latent_level(problem: Problem) -> Rooted:
    level, structure = _latent_level(problem), problem.structure
    units = np.arange(problem.levels[level].size)
    frequency = sampling = None
    weight = np.ones(len(units))
    for number, outer in enumerate(problem.levels[: level + 1]):
        own = problem.ancestors(units, level, number)
        if outer.frequency is not None:
            frequency = multiply_weights(frequency, outer.frequency[own])
        if outer.sampling is not None:
            sampling = multiply_weights(sampling, outer.sampling[own])
        if number and outer.weight is not None:
            weight *= outer.weight[own]
    variables = tuple(v._replace(level=max(v.level - level, 0)) for v in structure.variables)
    inner = [
        replace(own, parents={k: own.parent}) for k, own in enumerate(problem.levels[level + 1 :])
    ]
    rooted = Problem(
        replace(structure, variables=variables),
        (Level(len(units), {}, frequency, sampling), *inner),
        tuple(replace(section, level=section.level - level) for section in problem.sections),
    )
    return Rooted(rooted, problem.ancestors(units, level, 0), weight)


def _latent_level(problem: Problem) -> int:
    structure = problem.structure
    if structure.mixtures:
        raise ValueError(
            "fit_mcem() draws normal latent variables, and this model has discrete ones (classes "
            "or mass points). Use fit(), which sums over them exactly."
        )
    used = np.concatenate(problem.live())[:, 1:].any(axis=0)
    levels = np.unique(structure.dimension_levels[used])
    if not len(levels):
        raise ValueError(
            "fit_mcem() draws latent variables, and this model has none that vary. Use fit()."
        )
    if len(levels) > 1:
        names = (next(v.name for v in structure.variables if v.level == level) for level in levels)
        raise ValueError(
            f"fit_mcem() takes one level of latent variables, and this model has {len(levels)} "
            f"(those of {', '.join(names)}). Use fit(), which takes any number of nested levels."
        )
    return int(levels[0])
