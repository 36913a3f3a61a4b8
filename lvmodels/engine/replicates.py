"""Refits to resampled, simulated or reduced data. Each is one job, made of arrays alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.engine.fit import Fit
from lvmodels.engine.fitting import maximise
from lvmodels.engine.parameters.canonical import aligning_matrix
from lvmodels.engine.parameters.classes import is_membership, unit_frequencies
from lvmodels.engine.prepare.clusters import keep_clusters
from lvmodels.engine.problem import Level, Problem
from lvmodels.engine.simulation import Simulator, with_responses

# Data leave a parameter loose if its standard error is this many times the original.
_LOOSE = 100
#: Two maxima of the log-likelihood that differ by less than this are the same.
SAME_LOGLIKE = 1e-3


class Replicate(NamedTuple):
    values: Floats
    loose: Bools  # the parameters that its data do not determine


@dataclass(frozen=True, eq=False)
class Refitter:
    """Maximises other data as a fit was maximised."""

    fit: Fit
    start: Floats  # NaN where the automatic start should serve
    starts: int = 1

    def maximum(self, problem: Problem, rng: Any = None, cold: bool = False) -> Fit | str:
        """The fit, or why there is none."""
        rule = self.fit.integration
        try:
            fit = maximise(
                problem,
                start=None if cold else self.start,
                method=rule.method,
                points=rule.points,
                starts=None if cold else self.starts,
                rng=rng,
            )
        except ValueError as error:
            return str(error)
        if not fit.converged:
            return fit.message
        if rule.method == "auto" and rule.accurate and not fit.integration.accurate:
            return "the integration did not reach its usual accuracy"
        return fit

    def replicate(self, problem: Problem, rng: Any = None) -> Replicate | str:
        """The estimates with the original's signs and order of classes, or why there are none."""
        fit = self.maximum(problem, rng)
        if isinstance(fit, str):
            return fit
        errors = _rough_errors(self.fit.jacobian, self.fit.information)
        matrix = aligning_matrix(problem, fit.values, self.fit.values, errors)
        loose = (
            _rough_errors(matrix @ np.nan_to_num(fit.jacobian), fit.information) > _LOOSE * errors
        )
        loose &= ~matrix[:, list(fit.boundary)].any(axis=1)
        return Replicate(matrix @ fit.values, loose)


def _rough_errors(jacobian: Floats, information: Floats) -> Floats:
    """Standard errors that are huge along flat directions, and 1 where there is none to give."""
    curvatures, axes = np.linalg.eigh(information)
    with np.errstate(all="ignore"):
        errors = np.sqrt(np.square(jacobian @ axes) @ (1 / np.maximum(np.abs(curvatures), 1e-12)))
    return np.where(np.isfinite(errors) & (errors > 0), errors, 1.0)


# ---- The data of a replicate


def resampled(problem: Problem, groups: Ints | None, rng: np.random.Generator) -> Problem:
    """As many clusters as the data stand for, drawn with replacement; or as many ``groups``."""
    frequency = unit_frequencies(problem.levels[0])
    if groups is not None:
        count = groups.max() + 1
        drawn = np.bincount(rng.integers(count, size=count), minlength=count)
        return _recounted(problem, frequency * drawn[groups])
    total = frequency.sum()
    return _recounted(problem, rng.multinomial(round(total), frequency / total).astype(float))


def without_one(problem: Problem, cluster: int) -> Problem:
    """The problem less one of the clusters that this one stands for."""
    frequency = unit_frequencies(problem.levels[0]).copy()
    frequency[cluster] -= 1
    return _recounted(problem, frequency)


def simulated(simulator: Simulator, rng: np.random.Generator) -> Problem:
    return with_responses(simulator.problem, simulator.draw(rng).responses)


def _recounted(problem: Problem, frequency: Floats) -> Problem:
    kept, sampling = frequency > 0, problem.levels[0].sampling
    part = keep_clusters(problem, kept, frequency[kept])
    top = Level(
        int(kept.sum()), None, frequency[kept], None if sampling is None else sampling[kept]
    )
    sections = tuple(section for section in part.sections if len(section.y))
    return replace(part, levels=(top, *part.levels[1:]), sections=sections)


# ---- Jobs


def bootstrap_replicate(
    refitter: Refitter, draw: Callable[[np.random.Generator], Problem], seed: Any
) -> Replicate | str:
    rng = np.random.default_rng(seed)
    return refitter.replicate(draw(rng), rng)


def deletion_replicate(refitter: Refitter, problem: Problem, cluster: int) -> Replicate | str:
    return refitter.replicate(without_one(problem, cluster))


@dataclass(frozen=True, eq=False)
class NullExperiment:
    """The likelihood-ratio statistic of data drawn from the smaller of two models."""

    simulator: Simulator
    smaller: Refitter
    larger: Refitter
    problem: Problem  # the larger model's
    # For each of its sections, where its responses lie among all of the simulator's.
    places: list[Ints]

    def __call__(self, seed: Any) -> float | str:
        rng = np.random.default_rng(seed)
        drawn = simulated(self.simulator, rng)
        y = np.concatenate([section.y for section in drawn.sections])
        pairs = zip(self.problem.sections, self.places, strict=True)
        problem = with_responses(
            self.problem, [s.y if is_membership(s) else y[p] for s, p in pairs]
        )
        smaller = self.smaller.maximum(drawn, rng)
        if isinstance(smaller, str):
            return smaller
        tried = [self.larger.maximum(problem, rng)]
        # The larger model's estimates may be far from anything that these data support.
        if isinstance(tried[0], str) or tried[0].loglike < smaller.loglike - SAME_LOGLIKE:
            tried.append(self.larger.maximum(problem, rng, cold=True))
        reached = [fit.loglike for fit in tried if not isinstance(fit, str)]
        return 2 * (max(reached) - smaller.loglike) if reached else str(tried[0])
