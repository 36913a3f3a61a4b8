"""Refits to resampled, simulated or reduced data. Each is one job, made of arrays.

The two cuts beside it then meet at the maximum. Left in the model they would cross, since no
observation keeps them apart, and the likelihood would rise without limit.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.canonical import aligning_matrix
from lvmodels.core.clusters import keep_clusters
from lvmodels.core.problem import Level, Problem, Section, Terms, is_membership
from lvmodels.core.simulation import Simulator, with_responses
from lvmodels.core.structure import Kind
from lvmodels.core.weights import unit_frequencies
from lvmodels.estimate.fit import Fit
from lvmodels.estimate.fitting import maximise
from lvmodels.families.ordinal import Ordinal


def without_empty_categories(problem: Problem) -> tuple[Problem, Ints]:
    """The problem less the cut above each such category, and whose value each parameter takes."""
    origin = np.arange(len(problem.structure.parameters))
    responses: dict[bytes, list[int]] = {}  # sections, by the parameters of their first cut
    for number, section in enumerate(problem.sections):
        if isinstance(section.family, Ordinal):
            responses.setdefault(_cut_parameters(section, 0).tobytes(), []).append(number)
    sections, equations = list(problem.sections), problem.structure.restrictions.matrix
    for numbers in responses.values():
        seen = np.unique(np.concatenate([sections[number].y for number in numbers])).astype(int)
        for category in np.setdiff1d(np.arange(seen[0], seen[-1]), seen)[::-1]:
            below, above = (_cut_parameters(sections[numbers[0]], category + k) for k in (-1, 0))
            # A cut that is tied to another item's is kept in place by that item.
            if not equations[:, above].any() and len(above) == len(below):
                merged = np.arange(len(origin))
                merged[above] = below
                origin = merged[origin]
                for number in numbers:
                    sections[number] = _without_category(sections[number], category)
    return replace(problem, sections=tuple(sections)), origin


def _in_cut(section: Section, cut: int) -> Bools:
    columns = section.predictors[1 + cut].columns
    return (section.terms.column >= columns.start) & (section.terms.column < columns.stop)


def _cut_parameters(section: Section, cut: int) -> Ints:
    return np.unique(section.terms.parameter[_in_cut(section, cut)])


def _without_category(section: Section, category: int) -> Section:
    assert isinstance(section.family, Ordinal)
    kept, width = ~_in_cut(section, category), section.predictors[1 + category].design.shape[1]
    start = section.predictors[1 + category].start
    terms = Terms(*(field[kept] for field in section.terms))
    later = (own._replace(start=own.start - width) for own in section.predictors[2 + category :])
    return replace(
        section,
        family=replace(section.family, categories=section.family.categories - 1),
        predictors=(*section.predictors[: 1 + category], *later),
        terms=terms._replace(column=terms.column - width * (terms.column >= start)),
        y=section.y - (section.y > category),
    )


#: Two maxima of the log-likelihood that differ by less than this are the same.
SAME_LOGLIKE = 1e-3
# Data leave a parameter loose if they leave the linear predictors uncertain by more than `_FAR`,
# and its standard error is this many times the original.
_LOOSE = 20
_FAR = 3
# At this uncertainty in the predictors, the original estimate had itself run off.
_ENDLESS = 100


class Replicate(NamedTuple):
    values: Floats
    runaway: Bools  # parameters that grew until the likelihood was flat
    undetermined: Bools  # those of which the data say nothing


class Precision(NamedTuple):
    errors: Floats  # standard errors, huge along flat directions; 1 where there is none to give
    units: Floats  # the change in each parameter that moves the linear predictors by about 1

    @classmethod
    def of(cls, jacobian: Floats, information: Floats) -> "Precision":
        curvatures, axes = np.linalg.eigh(information)
        errors = np.sqrt(np.square(jacobian @ axes) @ (1 / np.maximum(np.abs(curvatures), 1e-12)))
        return cls(np.where(errors > 0, errors, 1.0), np.linalg.norm(jacobian, axis=1))


@dataclass(frozen=True, eq=False)
class Refitter:
    """Maximises other data as a fit was maximised."""

    fit: Fit
    start: Floats  # NaN where the automatic start should serve
    starts: int = 1

    def maximum(self, problem: Problem, rng: Any = None, cold: bool = False) -> Fit | str:
        """The fit, or why there is none."""
        return self._maximum(without_empty_categories(problem)[0], rng, cold)

    def replicate(self, problem: Problem, rng: Any = None) -> Replicate | str:
        """The estimates with the original's signs and order of classes, or why there are none."""
        problem, origin = without_empty_categories(problem)
        fit, target = self._maximum(problem, rng, cold=False), self.fit.values
        if isinstance(fit, str):
            return fit
        old = Precision.of(_finite(self.fit.jacobian), self.fit.information)
        matrix = aligning_matrix(problem, fit.values, target, old.errors)[origin]
        new = Precision.of(matrix @ _finite(fit.jacobian), fit.information)
        values, endless = matrix @ fit.values, old.errors > _ENDLESS * old.units
        endless[list(self.fit.boundary)] = True
        loose = new.errors > _FAR * new.units
        loose &= new.errors > np.where(endless, _ENDLESS * new.units, _LOOSE * old.errors)
        distance = np.abs(values - target)
        if not fit.converged:
            loose |= distance > _FAR**2 * np.maximum(old.errors, old.units)
        moved = endless | (distance > _FAR * np.minimum(old.errors, old.units))
        # The likelihood also flattens towards the edge of a range, where estimates are finite.
        positive = problem.structure.of_kind(Kind.SD, Kind.DISPERSION)
        at_edge = matrix[:, list(fit.boundary)].any(axis=1) | (
            moved & problem.structure.of_kind(Kind.CORR)
        )
        at_edge |= positive & (endless | (values < 0.99 * target))
        loose &= (new.units > 0) & ~at_edge
        return Replicate(values, loose & moved, loose & ~moved)

    def _maximum(self, problem: Problem, rng: Any, cold: bool) -> Fit | str:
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
        # Leaving out the estimates that run off would cut one tail from the replicates.
        if fit.diverged:
            return fit
        if not fit.converged:
            return fit.message
        if rule.method == "auto" and rule.accurate and not fit.integration.accurate:
            return "the integration did not reach its usual accuracy"
        return fit


def _finite(jacobian: Floats) -> Floats:
    return np.where(np.isfinite(jacobian), jacobian, 0)


# ---- The data of a replicate


def resampled(problem: Problem, groups: Ints | None, rng: np.random.Generator) -> Problem:
    """As many clusters as the data stand for, drawn with replacement; or as many ``groups``."""
    frequency = unit_frequencies(problem.clusters)
    if groups is not None:
        count = groups.max() + 1
        drawn = np.bincount(rng.integers(count, size=count), minlength=count)
        return _recounted(problem, frequency * drawn[groups])
    total = frequency.sum()
    return _recounted(problem, rng.multinomial(round(total), frequency / total).astype(float))


def without_one(problem: Problem, cluster: int) -> Problem:
    """The problem less one of the clusters that this one stands for."""
    frequency = unit_frequencies(problem.clusters).copy()
    frequency[cluster] -= 1
    return _recounted(problem, frequency)


def simulated(simulator: Simulator, rng: np.random.Generator) -> Problem:
    return with_responses(simulator.problem, simulator.draw(rng).responses)


def _recounted(problem: Problem, frequency: Floats) -> Problem:
    kept, sampling = frequency > 0, problem.clusters.sampling
    part = keep_clusters(problem, kept, frequency[kept])
    top = Level(int(kept.sum()), {}, frequency[kept], None if sampling is None else sampling[kept])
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
