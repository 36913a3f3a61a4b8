"""Trying several starts where the likelihood has many maxima."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.clusters import sample_clusters
from lvmodels.core.parameterisation import k_params
from lvmodels.core.prepare import Prepared
from lvmodels.core.problem import Problem
from lvmodels.estimate.ascent import Ascent, Progress
from lvmodels.estimate.criterion import Criterion
from lvmodels.estimate.fit import SAME_MAXIMUM, FitOptions
from lvmodels.estimate.newton import Goal
from lvmodels.estimate.objective import objective_about
from lvmodels.estimate.starts.values import random_start
from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.integrator import MODEST_WORK, Integrator, is_cheap
from lvmodels.parallel import map_jobs

Outcome = TypeVar("Outcome")

# Near enough to tell maxima apart.
_GOAL = Goal(SAME_MAXIMUM / 100)
# A sample that screens the starts has at least this many of each.
_CLUSTERS, _CLUSTERS_PER_PARAMETER, _OBSERVATIONS = 1000, 30, 10_000
# A climb is given up if it trails by this many times what its recent steps gained.
_PATIENCE, _RECENT_STEPS = 20, 4


class Attempt(NamedTuple):
    start: Floats  # values
    x: Floats  # where it ended, in the coordinates about that start
    end: Floats  # the same as values
    value: float  # of the criterion
    steps: int


class Ranking(Generic[Outcome]):
    """Keeps the best outcome of several starts.

    A later one must be better by ``margin`` and by the errors, so that noise picks no winner.
    """

    def __init__(self, margin: float) -> None:
        self.best: Outcome | None = None
        self.value, self._error, self._margin = -np.inf, 0.0, margin

    def add(self, outcome: Outcome, value: float, error: float = 0.0) -> None:
        if self.best is None or value > self.value + self._margin + np.hypot(error, self._error):
            self.best, self.value, self._error = outcome, value, error


def starts_from(problem: Problem, first: Floats, rng: np.random.Generator) -> Iterator[Floats]:
    """The first values, and then random ones without end."""
    yield first
    while True:
        yield random_start(problem, first, rng)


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
    whole: "Climbs", starts: Iterator[Floats], batches: list[int], progress: Progress | None
) -> tuple[Attempt | None, tuple[float, ...]]:
    """The best attempt, and the value of the criterion that each reached.

    On large data the starts first climb on a sample. Those that end together there go on as one.
    """
    sample, scale = whole.on_sample(), whole.prepared.weight_scale
    ranking, reached = Ranking[Attempt](SAME_MAXIMUM / 10), list[float]()

    def note(attempt: Attempt | None) -> None:
        if attempt is None:
            return
        reached.append(attempt.value * scale)
        ranking.add(attempt, attempt.value)
        if progress:
            progress(max(reached), f"best of {len(reached)} starts")

    # What became, on all the data, of each maximum of the sample.
    followed: dict[float, Attempt | None] = {}
    for count in batches:
        batch = list(islice(starts, count))
        if sample is None:
            map_jobs(whole.attempt, batch, done=note)
        else:
            screened = filter(None, map_jobs(sample.attempt, batch))
            for attempt in sorted(screened, key=lambda each: -each.value):
                key = next((k for k in followed if abs(k - attempt.value) < SAME_MAXIMUM), None)
                if key is None:
                    key = attempt.value
                    followed[key] = whole.follow(attempt, ranking.value)
                note(followed[key])
        if sum(each > max(reached) - SAME_MAXIMUM * scale for each in reached) > 1:
            break
    return ranking.best, tuple(reached)


class Climbs:
    """Climbs of one problem from any start."""

    def __init__(self, prepared: Prepared, options: FitOptions) -> None:
        self.prepared, self._options = prepared, options
        self._integrators = Integrators(prepared.problem, remember=True)
        self._first = self._fresh_rule()

    def on_sample(self) -> "Climbs | None":
        """The same on a sample of the clusters; None if that saves little."""
        problem = self.prepared.problem
        clusters = problem.clusters.size
        size = max(
            _CLUSTERS,
            _CLUSTERS_PER_PARAMETER * k_params(problem.structure),
            _OBSERVATIONS * clusters // problem.n_observations,
        )
        if is_cheap(self._first) or 2 * size > clusters:
            return None
        sample = self.prepared._replace(problem=sample_clusters(problem, size), weight_scale=1.0)
        return Climbs(sample, self._options)

    def follow(self, attempt: Attempt, rival: float) -> Attempt | None:
        """Go on from where a sample's climb ended, or from its start if these data forbid that."""
        return self.attempt(attempt.end, rival) or self.attempt(attempt.start, rival)

    def attempt(self, start: Floats, rival: float = -np.inf) -> Attempt | None:
        """It stops short once its gains are too slow to bring it up to ``rival``."""
        # Other rules remember their last modes, and a start must not depend on those before it.
        rule = self._first if self._first.exact else self._fresh_rule()
        criterion = Criterion(objective_about(self.prepared, start), self._options.terms)
        ascent = Ascent(criterion, rule, self._options.most_steps)
        if ascent.point.score is None:
            return None
        if rule.exact:
            ascent.climb(rule, _GOAL, strayed=_lagging(ascent, rival))
        else:
            ascent.approach(_GOAL)
        point = ascent.point
        # A coarse rule flatters the starts that ended where it is poor.
        if self._options.integration == "auto" and (finer := ascent.rule.finer()):
            point = criterion.at(finer.finer() or finer, point.x, 0)
        end = criterion.objective.values(point.x)
        return Attempt(start, point.x, end, point.value, ascent.climber.steps)

    def _fresh_rule(self) -> Integrator:
        return self._integrators.starting(self._options.integration, self._options.points)[0]


def _lagging(ascent: Ascent, rival: float) -> Callable[[Floats], bool]:
    history = [ascent.point.value]

    def lags(_: Floats) -> bool:
        history.append(ascent.point.value)
        if len(history) <= _RECENT_STEPS:
            return False
        return rival - history[-1] > _PATIENCE * (history[-1] - history[-1 - _RECENT_STEPS])

    return lags
