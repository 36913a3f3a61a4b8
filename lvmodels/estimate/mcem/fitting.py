"""A run of Monte Carlo EM, from starting values to the record of a fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.core.canonical import canonical_matrix
from lvmodels.core.parameterisation import optimiser_parameterisation
from lvmodels.core.prepare import prepare
from lvmodels.core.problem import Level, Problem, multiply_weights
from lvmodels.core.recentring import recentre
from lvmodels.estimate.accuracy import Errors
from lvmodels.estimate.criterion import Criterion, Term
from lvmodels.estimate.fit import Fit, FitOptions, Status
from lvmodels.estimate.fitting import record
from lvmodels.estimate.mcem.chain import Chain
from lvmodels.estimate.mcem.conclusion import Conclusion
from lvmodels.estimate.multistart import Ranking, Search
from lvmodels.estimate.objective import Objective, objective_about
from lvmodels.estimate.origins import printed_fit
from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.integrator import MODEST_WORK
from lvmodels.integrate.sampling import MOST_DRAWS, Sampler

# What the manual promises of a run.
_LIMITS = Errors(loglike=0.5, shift=np.inf, se=0.2)
# In log-likelihood: the check that ends a run, and the Monte Carlo error to aim for.
_LEAST_SHORTFALL, _LOSS_EACH, _MOST_LOSS = 0.02, 0.001, 0.1
# Exploratory factors have local maxima in small samples. If quadrature is too dear to look for
# them, there are this many runs.
_EXPLORATORY_STARTS, _SMALL_LOAD = 3, 10_000
_MOST_ITERATIONS, _FIRST_DRAWS, _MOST_AT_ONE_SIZE = 300, 32, 10
_WINDOW = 4  # the fewest iterates to average
_WINDOW_SHARE = 0.15  # of a fixed schedule: 30 of 200, as in Minozzo and Ferrari (2012)
_LONG_SCHEDULE = 50  # a fixed one with time to spare
_MOST_REJECTIONS = 3  # of a stop that seems near the top, but is noisy or at a saddle
_MOST_WORK = 3e8  # of an E-step whose draws were not given, in evaluations of a density


class Schedule(NamedTuple):
    """What the user fixed; None leaves the choice to the run."""

    iterations: int | None = None
    draws: int | None = None
    average_last: int | None = None
    maxiter: int | None = None

    @property
    def most_iterations(self) -> int:
        return self.iterations or self.maxiter or _MOST_ITERATIONS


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


def maximise_by_mcem(
    problem: Problem,
    schedule: Schedule,
    rng: np.random.Generator,
    *,
    start: Floats | None = None,
    starts: int | None = None,
    terms: tuple[Term, ...] = (),
    by_cluster: bool = False,
    progress: Callable[[float, int], None] | None = None,
) -> tuple[Fit, Run]:
    """``progress(loglike, draws)`` is called after each iteration."""
    rooted = _root_at_latent_level(problem)
    recentred = recentre(rooted.problem)
    prepared, start = prepare(recentred.problem), None if start is None else recentred.inner(start)
    problem, scale = prepared.problem, prepared.weight_scale
    # A given number of draws follows Minozzo and Ferrari, who draw the unique factors too.
    sampler = Sampler(problem, rng, draw_all=schedule.draws is not None)
    rule = Integrators(problem, remember=True).first()
    search = Search(prepared, FitOptions(starts=starts, terms=terms), rule, start, starts and rng)
    if starts is None and (rule.exact or rule.work <= MODEST_WORK):
        # Among several maxima, the noise of a run would choose. So it starts at the highest.
        if (best := search.before_fit()) and np.ptp(search.reached) > _MOST_LOSS * scale:
            search.first = best.end
    elif starts is None and start is None and schedule.iterations is None:
        loadings = problem.structure.exploratory
        if loadings is not None and loadings.shape[1] > 1 and sampler.load < _SMALL_LOAD:
            starts = _EXPLORATORY_STARTS
    starts = starts or 1

    options = FitOptions(starts=starts, maxiter=schedule.maxiter, terms=terms)
    ranking = Ranking[tuple[Conclusion, str]](_MOST_LOSS)
    for values in islice(search.starts(), starts):
        chain = Chain(Criterion(objective_about(prepared, values), terms), sampler)
        conclusion, failure = _run(chain, schedule, options, by_cluster, progress)
        height, error = conclusion.height  # while the draws are still centred for this chain
        ranking.add((conclusion, failure), height.value, error)
    assert ranking.best is not None
    conclusion, failure = ranking.best

    objective, iterates, last = conclusion.objective, conclusion.iterates, conclusion.last
    (height, error), information = conclusion.height, conclusion.information
    point = replace(
        height,
        score=last.score,
        information=information.matrix,
        cluster_scores=last.point.cluster_scores,
    )
    errors = Errors(float(error), conclusion.monte_carlo_shift, information.error)
    status = Status.UNSETTLED if failure else Status.CONVERGED
    fit = record(objective, options, point, errors, _LIMITS, status, failure, len(iterates))
    fit = replace(fit, integration=replace(fit.integration, dimensions=sampler.dimensions))
    if fit.cluster_scores is not None:
        fit = replace(fit, cluster_scores=rooted.original_scores(fit.cluster_scores))
    points, loglikes, draws = map(np.array, zip(*(it[:3] for it in iterates), strict=True))
    return printed_fit(recentred, fit), Run(
        recentred.printed(_aligned(objective, points, point.x)),
        loglikes * scale,
        draws,
        len(conclusion.window),
        starts,
        conclusion.monte_carlo_covariance,
        last.effective_share,
        information.rule,
    )


def _run(
    chain: Chain,
    schedule: Schedule,
    options: FitOptions,
    by_cluster: bool,
    progress: Callable[[float, int], None] | None,
) -> tuple[Conclusion, str]:
    """Iterate to the end; the words say how the run failed, if it did."""
    pace = _Pace(chain, schedule)
    while True:
        chain.iterate(pace.draws, pace.is_calm)
        if progress:
            progress(chain.last.point.loglike * chain.objective.prepared.weight_scale, pace.draws)
        pace.update()
        if pace.is_over or (pace.is_precise and schedule.iterations is None):
            conclusion = Conclusion(chain, pace.window, options, by_cluster)
            if pace.is_over or pace.accepts(conclusion):
                break
    after = f"after {len(chain.iterates)} iterations of up to {chain.iterates[-1].draws:,} draws"
    failure = "" if schedule.iterations or pace.is_precise else f"{after} it had not settled"
    if conclusion.shortfall > _LIMITS.loglike:
        failure = f"{after} the log-likelihood seems {conclusion.shortfall:.2g} below its maximum"
    return conclusion, failure


class _Pace:
    """Chooses the draws and the end.

    The draws grow whenever a step is swamped by its Monte Carlo error, as in Levine and Casella
    (2001), until the error of an average of such steps is small enough to stop.
    """

    def __init__(self, chain: Chain, schedule: Schedule) -> None:
        self._chain, self._schedule = chain, schedule
        self._aim = min(_LOSS_EACH * max(len(chain.x), 1), _MOST_LOSS)
        affordable = int(max(_MOST_WORK / chain.sampler.load, 4 * _FIRST_DRAWS))
        self._most_draws = schedule.draws or min(1 << affordable.bit_length() - 1, MOST_DRAWS)
        self.draws = schedule.draws or _FIRST_DRAWS
        # Few dimensions make the E-steps without information cheap, and those gain most by draws.
        self._least_draws = _FIRST_DRAWS * (2 if chain.sampler.reduction else 1)
        self._least_window = schedule.average_last or _WINDOW
        self._at_this_size = self._settled = self._rejected = 0

    @property
    def is_precise(self) -> bool:
        noise = self._chain.information.noise
        return self._settled >= max(self._least_window, noise / (2 * self._aim))

    @property
    def is_over(self) -> bool:
        """Whether the run has had its iterations, or cannot settle with the most draws it gets."""
        schedule = self._schedule
        is_free = not (schedule.iterations or schedule.draws or schedule.maxiter or self._settled)
        is_stuck = self.draws == self._most_draws and self._at_this_size >= 2 * _MOST_AT_ONE_SIZE
        return len(self._chain.iterates) == schedule.most_iterations or (is_free and is_stuck)

    @property
    def is_calm(self) -> bool:
        """Near the top, a fixed schedule is calm if it has time to spare or too few draws."""
        if not (self._schedule.iterations and self._chain.iterates):
            return False
        noise = self._chain.information.noise
        is_long = self._schedule.iterations >= _LONG_SCHEDULE
        return (is_long or noise > _LIMITS.loglike) and self._chain.gain < 5 * noise + 1

    @property
    def window(self) -> int:
        done, (iterations, _, average_last, _) = len(self._chain.iterates), self._schedule
        automatic = round(_WINDOW_SHARE * done) if iterations else self._settled
        return min(average_last or max(automatic, 1), done)

    def update(self) -> None:
        self._at_this_size += 1
        noise = self._chain.information.noise
        is_swamped = self._chain.gain < (6 if self._settled else 3) * (noise + self._aim / 3)
        excess = noise / (self._aim * self._least_window)
        if self.draws < self._most_draws and not self._settled:
            if is_swamped and (excess > 1 or self.draws < self._least_draws):
                return self._grow(4 if excess > 6 else 2)
            # Skewed weights can leave more error than the halves show.
            patience = 3 if self._chain.gain < 10 * noise else _MOST_AT_ONE_SIZE
            if not is_swamped and self._at_this_size > patience:
                return self._grow(2)
        self._settled = self._settled + 1 if is_swamped else 0
        return None

    def accepts(self, conclusion: Conclusion) -> bool:
        """Whether the last, larger E-step bears out the stop. If not, the run goes on."""
        allowed = max(2 * self._aim, _LEAST_SHORTFALL) * 2**self._rejected
        noise = conclusion.local.noise
        is_near = conclusion.shortfall < min(allowed + noise, _LIMITS.loglike)
        is_firm = noise < 2 * allowed and not conclusion.is_saddle
        if is_near and (is_firm or self._rejected >= _MOST_REJECTIONS):
            return True
        self._rejected += 1
        self._grow(2)
        return False

    def _grow(self, factor: int) -> None:
        self.draws = min(factor * self.draws, self._most_draws)
        self._at_this_size = self._settled = 0


def _aligned(objective: Objective, points: Floats, estimate: Floats) -> Floats:
    """The values at these points, each turned towards the estimate and given its signs."""
    problem, final = objective.prepared.original, objective.values(estimate)
    values = np.array([objective.values(x) for x in points])
    if (orientation := optimiser_parameterisation(problem, final).orientation) is not None:
        for row in values:
            orientation.apply(row)
    return values @ canonical_matrix(problem, final).T


class _Rooted(NamedTuple):
    """A problem without the levels above its latent variables, which only carry weights."""

    problem: Problem
    cluster: Ints  # the original cluster of each of its own
    weight: Floats  # and its weight within that

    def original_scores(self, scores: Floats) -> Floats:
        totals = np.zeros((self.cluster.max() + 1, scores.shape[1]))
        np.add.at(totals, self.cluster, scores * self.weight[:, None])
        return totals


def _root_at_latent_level(problem: Problem) -> _Rooted:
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
    return _Rooted(rooted, problem.ancestors(units, level, 0), weight)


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
