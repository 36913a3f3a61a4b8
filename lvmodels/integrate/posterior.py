"""What every integrator says about the posterior of the dimensions ``u``, and what they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.problem import Problem, Section, coefficient_matrices, predictor_slopes
from lvmodels.integrate.integrator import CHEAP_WORK, Integrator

# Added to a variance when a change is measured in SDs, so that a certain class is not divided by 0.
_LEAST_VARIANCE = 1e-4
# Entries in the largest array of a batch: few enough for the cache.
_ELEMENTS = 100_000
# Responses beyond this seldom repeat, so sorting them into kinds saves nothing.
_LARGEST_COUNT = 1000
# Numbers that are drawn at once, which bounds the working copies.
_DRAWN_AT_ONCE = 10_000_000


class Tolerance(NamedTuple):
    """The change from one rule to the next that ends refinement; it is stricter for cheap rules.

    The finer rule's results are kept, and their error is far smaller.
    """

    strict: float
    loose: float
    dear_work: float = CHEAP_WORK + 1  # the `Integrator.work` from which it is loose

    def at(self, rule: Integrator) -> float:
        return float(np.interp(rule.work, [CHEAP_WORK, self.dear_work], [self.strict, self.loose]))


class Moments(NamedTuple):
    """For a level's units, over the dimensions of that level and those above; the rest are 0."""

    mean: Floats  # (units, dimensions)
    cov: Floats  # (units, dimensions, dimensions)

    def change(self, old: "Moments") -> Floats:
        """For each unit, the largest change in a mean and its SD, in SDs."""
        old_sd, sd = (np.sqrt(np.diagonal(each.cov, axis1=1, axis2=2)) for each in (old, self))
        change = np.abs(old.mean - self.mean) + np.abs(old_sd - sd)
        return (change / np.sqrt(sd**2 + _LEAST_VARIANCE)).max(axis=1, initial=0)


Function = Callable[[Sequence[Floats], Floats, Floats | None], Floats]


class Target(NamedTuple):
    """Observations, in units of the innermost level, and a function of them to average."""

    section: Section
    function: Function  # of the predictors, y and trials; its first axis holds the outputs
    outputs: int
    floor: float  # below this size, the error allowed is absolute
    linear: bool = False  # in the dimensions, so that their means serve
    reads_response: bool = False
    canonical_mean: bool = False  # the function is the mean, under a count's canonical link

    def change(self, old: Floats, new: Floats) -> Floats:
        """For each observation, the largest relative change in an output."""
        with np.errstate(invalid="ignore"):
            return (np.abs(new - old) / (np.abs(new) + self.floor)).max(axis=0)


@dataclass(frozen=True, eq=False)
class Posterior(ABC):
    """The dimensions given the responses, at printed values of the parameters."""

    problem: Problem
    values: Floats
    _: KW_ONLY
    #: For `Moments.change`: far below what a score's own SD lets anyone read from it.
    moment_tolerance: Tolerance = Tolerance(1e-4, 5e-3, 50 * CHEAP_WORK)
    #: For `Target.change`: three significant digits at least.
    expectation_tolerance: Tolerance = Tolerance(1e-5, 1e-3)

    @abstractmethod
    def moments(self, unwanted: Bools | None = None) -> list[Moments]:
        """The moments at each level.

        The entries of ``unwanted`` dimensions may be left at their prior, where that saves work.
        """

    @abstractmethod
    def modes(self) -> list[Moments]:
        """The normal approximation at each level. Every dimension must be normal."""

    @abstractmethod
    def expectations(self, targets: list[Target]) -> list[Floats]:
        """Each target's (outputs, observations) posterior means."""

    @abstractmethod
    def draws(self, level: int, count: int, rng: np.random.Generator) -> Floats:
        """(draws, units, dimensions) for a level's units; dimensions of inner levels are 0.

        The same ``rng`` gives the same draws of an outer level, whichever level is asked for.
        """


def has_normal_posterior(problem: Problem) -> bool:
    """Whether the modes and curvatures are the whole posterior."""
    return all(section.family.normal for section in problem.sections)


def prior_moments(problem: Problem) -> list[Moments]:
    """The prior of normal dimensions, at each level."""
    dimension_levels = problem.structure.dimension_levels
    return [
        Moments(
            np.zeros((level.size, len(dimension_levels))),
            np.tile(np.diag(1.0 * (dimension_levels <= depth)), (level.size, 1, 1)),
        )
        for depth, level in enumerate(problem.levels)
    ]


def prior_draws(problem: Problem, level: int, count: int, rng: np.random.Generator) -> Floats:
    """Standard normals, which stand for any dimension on which no response depends."""
    levels = problem.structure.dimension_levels
    units = np.arange(problem.levels[level].size)
    draws = np.zeros((count, len(units), len(levels)))
    for outer in range(level + 1):
        shape = problem.levels[outer].size, np.sum(levels == outer)
        holders = problem.ancestors(units, level, outer)
        for part in np.array_split(draws, 1 + draws.size // _DRAWN_AT_ONCE):
            part[:, :, levels == outer] = rng.standard_normal((len(part), *shape))[:, holders]
    return draws


# ---- Targets in parts whose observations use the same dimensions


@dataclass(eq=False)
class Integrand:
    """Some of a target's observations that use the same dimensions.

    Observations of one *kind* have the same predictors and response.
    """

    target: Target
    number: int  # the target's, among those asked for
    observations: Ints | slice  # among the target's
    unit: Ints
    kind: Ints
    entries: Ints  # those of ``[1, *u]`` that it uses
    slopes: Floats  # (predictors, entries, kinds)
    y: Floats
    trials: Floats | None

    def __post_init__(self) -> None:
        self._random = [True, *(slopes[1:].any() for slopes in self.slopes[1:])]

    def evaluate(self, kind: Ints, u: Floats) -> Floats:
        """(outputs, nodes, kinds) at (entries, nodes, kinds or 1)."""
        eta = []
        for slopes, random in zip(np.take(self.slopes, kind, axis=2), self._random, strict=True):
            own = slopes[:1]
            if random:
                own = own + (slopes[1] * u[1] if len(u) > 1 else 0 * u[0])
                for slope, dimension in zip(slopes[2:], u[2:], strict=True):
                    own += slope * dimension
            eta.append(own)
        trials = None if self.trials is None else self.trials[kind]
        with np.errstate(all="ignore"):
            return self.target.function(eta, self.y[kind], trials)

    def at(self, points: Floats) -> Floats:
        """(outputs, observations), at one row ``[1, *u]`` for each unit."""
        return self.evaluate(self.kind, points[self.unit[:, None], self.entries].T[:, None])[:, 0]

    def average(self, kind: Ints, u: Floats, weights: Floats, place: Ints) -> Floats:
        """(outputs, kinds), each under the nodes and weights at its place on their last axis."""
        mean = np.empty((self.target.outputs, len(kind)))
        width = max(1, _ELEMENTS // (len(weights) * len(self.slopes)))
        for start in range(0, len(kind), width):
            own = slice(start, start + width)
            nodes = u if u.shape[2] == 1 else u[:, :, place[own]]
            at_nodes = self.evaluate(kind[own], nodes)
            mean[:, own] = np.einsum("oqn,qn->on", at_nodes, weights[:, place[own]])
        return mean


def make_integrands(
    problem: Problem, values: Floats, targets: list[Target], on_factors: bool = False
) -> Iterator[Integrand]:
    """The targets in parts; ``on_factors`` is as in `Problem.live`."""
    problem = replace(problem, sections=tuple(target.section for target in targets))
    live = problem.live(on_factors)
    matrices = coefficient_matrices(live, coefficients_at(problem, values, on_factors))
    for number, (target, mask, matrix) in enumerate(zip(targets, live, matrices, strict=True)):
        section = target.section
        kind, example = _kinds(section, target.reads_response)
        rows = example if section.row is None else section.row[example]
        for own, dimensions in _by_dimensions(section, mask[:, 1:], rows):
            entries = np.append(0, 1 + np.flatnonzero(dimensions))
            observations: Ints | slice = slice(None)
            own_kind = kind
            if not own.all():
                observations = np.flatnonzero(own[kind])
                own_kind = (np.cumsum(own) - 1)[kind[observations]]
            whole = section.row is None and own.all()
            slopes = predictor_slopes(
                section, matrix[:, entries], slice(None) if whole else rows[own]
            )
            trials = None if section.trials is None else section.trials[example[own]]
            y = section.y[example[own]]
            unit = section.unit[observations]
            yield Integrand(
                target, number, observations, unit, own_kind, entries, slopes, y, trials
            )


def by_target(targets: list[Target], means: Iterable[tuple[Integrand, Floats]]) -> list[Floats]:
    """Each target's (outputs, observations), put together from its integrands'."""
    found = [np.empty((target.outputs, len(target.section.y))) for target in targets]
    for integrand, mean in means:
        found[integrand.number][:, integrand.observations] = mean
    return found


def _kinds(section: Section, by_response: bool) -> tuple[Ints, Ints]:
    """Each observation's kind, and an observation of each kind."""
    each = np.arange(len(section.y))
    if section.row is None:
        return each, each
    key = section.row.astype(np.int64)
    for counts in (section.y, section.trials) if by_response else ():
        if counts is not None:
            if section.family.continuous or counts.max() > _LARGEST_COUNT:
                return each, each
            key = key * int(counts.max() + 1) + counts.astype(np.int64)
    return distinct(key)


def distinct(key: Ints) -> tuple[Ints, Ints]:
    """Each key's number among the distinct ones, and a place where each of those occurs."""
    if key.max() > 4 * len(key):
        return np.unique(key, return_index=True, return_inverse=True)[:0:-1]
    example = np.full(key.max() + 1, -1)
    example[key] = np.arange(len(key))
    return (np.cumsum(example >= 0) - 1)[key], example[example >= 0]


def _by_dimensions(section: Section, live: Bools, rows: Ints) -> Iterator[tuple[Bools, Bools]]:
    """Design rows in sets, with the dimensions of each. Long data may hold many items' rows."""
    left, every = np.ones(len(rows), dtype=bool), live.sum(axis=0) > 0
    if every.sum() < 2:
        yield left, every
        return
    uses = np.full((len(rows), len(every)), False)
    for predictor in section.predictors:
        own = live[predictor.columns]
        loaded = own.any(axis=1)
        uses |= (predictor.design[:, loaded] != 0)[rows].astype(np.float32) @ own[loaded] > 0
    counts = uses.sum(axis=1)
    while left.any():
        dimensions = uses[(counts * left + left).argmax()]
        covered = left & ~uses[:, ~dimensions].any(axis=1)
        left = left & ~covered
        yield covered, dimensions
