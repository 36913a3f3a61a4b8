"""Trying several starts where the likelihood has many maxima."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.charts import k_params
from lvmodels.core.clusters import sample_clusters
from lvmodels.core.prepare import Prepared
from lvmodels.core.problem import Problem
from lvmodels.estimate.ascent import Ascent, Progress
from lvmodels.estimate.fit import SAME_MAXIMUM
from lvmodels.estimate.newton import Goal
from lvmodels.estimate.objective import objective_about
from lvmodels.estimate.starts.values import random_start
from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.integrator import MODEST_WORK, Integrator, is_cheap
from lvmodels.parallel import map_jobs

_GOAL = Goal(1e-4)
# A sample that screens the starts has at least this many of each.
_CLUSTERS, _CLUSTERS_PER_PARAMETER, _OBSERVATIONS = 1000, 30, 10_000
# A climb is given up if it trails by this many times what its recent steps gained.
_PATIENCE, _RECENT_STEPS = 20, 4


class Attempt(NamedTuple):
    start: Floats  # values
    x: Floats  # where it ended, in the coordinates about that start
    end: Floats  # the same as values
    loglike: float
    steps: int


def default_starts(problem: Problem, rule: Integrator) -> list[int]:
    """Batches of starts. Later ones run only until the best maximum has been reached twice."""
    if any(mixture.classes > 1 for mixture in problem.structure.mixtures):
        return [20, 10, 10, 10, 10]
    if problem.structure.exploratory is None:
        return [1]
    # Other maxima turn up mostly in small samples.
    is_small = problem.clusters.size <= 5 * k_params(problem.structure)
    if is_small and not rule.exact and rule.work <= MODEST_WORK:
        return [10]
    return [3, 3] if is_cheap(rule) else [1]


def try_starts(
    prepared: Prepared,
    rule: tuple[str, int | None],
    first: Floats,
    batches: list[int],
    rng: np.random.Generator,
    most_steps: int,
    progress: Progress | None,
) -> tuple[Attempt | None, tuple[float, ...]]:
    """The best attempt, and the log-likelihood that each reached.

    On large data the starts first climb on a sample. Those that end together there go on as one.
    """
    whole = _Climbs(prepared, rule, most_steps)
    sample = whole.on_sample()
    best, reached = None, list[float]()

    def note(attempt: Attempt | None) -> None:
        nonlocal best
        if attempt is None:
            return
        reached.append(attempt.loglike * prepared.weight_scale)
        # A later start must be clearly better, so that rounding does not pick among equals.
        if best is None or attempt.loglike > best.loglike + SAME_MAXIMUM / 10:
            best = attempt
        if progress:
            progress(max(reached), f"best of {len(reached)} starts")

    # What became, on all the data, of each maximum of the sample.
    followed: dict[float, Attempt | None] = {}
    for number, count in enumerate(batches):
        starts = [first] * (not number)
        starts += [random_start(prepared.problem, first, rng) for _ in range(count - len(starts))]
        if sample is None:
            map_jobs(whole.attempt, starts, done=note)
        else:
            screened = filter(None, map_jobs(sample.attempt, starts))
            for attempt in sorted(screened, key=lambda each: -each.loglike):
                key = next((k for k in followed if abs(k - attempt.loglike) < SAME_MAXIMUM), None)
                if key is None:
                    key = attempt.loglike
                    followed[key] = whole.follow(attempt, best.loglike if best else -np.inf)
                note(followed[key])
        if sum(each > max(reached) - SAME_MAXIMUM * prepared.weight_scale for each in reached) > 1:
            break
    return best, tuple(reached)


class _Climbs:
    """Climbs of one problem from any start."""

    def __init__(self, prepared: Prepared, rule: tuple[str, int | None], most_steps: int) -> None:
        self._prepared, self._named, self._most_steps = prepared, rule, most_steps
        self._integrators = Integrators(prepared.problem, remember=True)
        self._first = self._integrators.starting(*rule)[0]

    def on_sample(self) -> "_Climbs | None":
        """The same on a sample of the clusters; None if that saves little."""
        problem = self._prepared.problem
        clusters = problem.clusters.size
        size = max(
            _CLUSTERS,
            _CLUSTERS_PER_PARAMETER * k_params(problem.structure),
            _OBSERVATIONS * clusters // problem.n_observations,
        )
        if is_cheap(self._first) or 2 * size > clusters:
            return None
        sample = self._prepared._replace(problem=sample_clusters(problem, size), weight_scale=1.0)
        return _Climbs(sample, self._named, self._most_steps)

    def follow(self, attempt: Attempt, rival: float) -> Attempt | None:
        """Go on from where a sample's climb ended, or from its start if these data forbid that."""
        return self.attempt(attempt.end, rival) or self.attempt(attempt.start, rival)

    def attempt(self, start: Floats, rival: float = -np.inf) -> Attempt | None:
        """It stops short once its gains are too slow to bring it up to ``rival``."""
        prepared, integrators = self._prepared, self._integrators
        # Other rules remember their last modes, and a start must not depend on those before it.
        rule = self._first if self._first.exact else integrators.starting(*self._named)[0]
        objective = objective_about(prepared, start)
        ascent = Ascent(objective, integrators, rule, self._most_steps)
        if ascent.point.score is None:
            return None
        if rule.exact:
            ascent.climb(rule, _GOAL, strayed=_lagging(ascent, rival))
        else:
            ascent.approach(_GOAL)
        point = ascent.point
        # A coarse rule flatters the starts that ended where it is poor.
        if self._named[0] == "auto" and (finer := integrators.finer(ascent.rule)):
            point = ascent.at(integrators.finer(finer) or finer, point.x, 0)
        end = objective.values(point.x)
        return Attempt(start, point.x, end, point.loglike, ascent.climber.steps)


def _lagging(ascent: Ascent, rival: float) -> Callable[[Floats], bool]:
    history = [ascent.point.loglike]

    def lags(_: Floats) -> bool:
        history.append(ascent.point.loglike)
        if len(history) <= _RECENT_STEPS:
            return False
        return rival - history[-1] > _PATIENCE * (history[-1] - history[-1 - _RECENT_STEPS])

    return lags
