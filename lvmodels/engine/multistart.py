"""Trying several starts where the likelihood has many maxima."""

from functools import partial
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.accuracy import is_cheap
from lvmodels.engine.ascent import Ascent, Progress
from lvmodels.engine.choice import Integrators
from lvmodels.engine.integrator import Integrator
from lvmodels.engine.newton import Goal
from lvmodels.engine.objective import Objective
from lvmodels.engine.parallel import map_jobs
from lvmodels.engine.parameters.charts import optimiser_chart
from lvmodels.engine.prepare import Prepared
from lvmodels.engine.problem import Problem
from lvmodels.engine.starts import random_start
from lvmodels.engine.threads import threads

# Maxima closer than this are the same one.
_SAME = 0.01


class Attempt(NamedTuple):
    start: Floats  # values
    x: Floats  # where it ended, in the coordinates about that start
    loglike: float
    steps: int


def default_starts(problem: Problem, rule: Integrator) -> list[int]:
    """Batches of starts. Later ones run only until the best maximum has been reached twice."""
    if any(mixture.classes > 1 for mixture in problem.structure.mixtures):
        return [20, 10, 10, 10, 10]
    if problem.structure.exploratory is not None and is_cheap(rule):
        return [3, 3]
    return [1]


def try_starts(
    prepared: Prepared,
    rule: tuple[str, int | None],
    first: Floats,
    batches: list[int],
    rng: np.random.Generator,
    most_steps: int,
    progress: Progress | None,
) -> tuple[Attempt | None, tuple[float, ...]]:
    """The best attempt, and the log-likelihood that each reached."""
    best, reached = None, list[float]()
    for number, count in enumerate(batches):
        starts = [first] * (not number)
        starts += [random_start(prepared.problem, first, rng) for _ in range(count - len(starts))]
        for attempt in map_jobs(partial(_attempt, prepared, rule, most_steps), starts):
            if attempt is None:
                continue
            reached.append(attempt.loglike * prepared.weight_scale)
            # A later start must be clearly better, so that rounding does not pick among equals.
            if best is None or attempt.loglike > best.loglike + _SAME / 10:
                best = attempt
            if progress:
                progress(max(reached), f"best of {len(reached)} starts")
        if sum(each > max(reached) - _SAME * prepared.weight_scale for each in reached) > 1:
            break
    return best, tuple(reached)


def _attempt(
    prepared: Prepared, rule: tuple[str, int | None], most_steps: int, start: Floats
) -> Attempt | None:
    with threads():
        integrators = Integrators(prepared.problem, remember=True)
        objective = Objective(prepared, optimiser_chart(prepared.original, start), start)
        ascent = Ascent(objective, integrators, integrators.starting(*rule)[0], most_steps)
        if ascent.point.score is None:
            return None
        ascent.approach(Goal(1e-4))
        point = ascent.point
        # A coarse rule flatters the starts that ended where it is poor.
        if rule[0] == "auto" and (finer := integrators.finer(ascent.rule)):
            point = ascent.at(integrators.finer(finer) or finer, point.x, 0)
        return Attempt(start, point.x, point.loglike, ascent.climber.steps)
