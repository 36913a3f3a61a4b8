"""What every integrator says about the posterior of the dimensions ``u``, and how accurately."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.core.problem import Problem, Section
from lvmodels.integrate.integrator import CHEAP_WORK, Integrator

# Added to a variance when a change is measured in SDs, so that a certain class is not divided by 0.
_LEAST_VARIANCE = 1e-4


class Tolerance(NamedTuple):
    """The change from one rule to the next that ends refinement; it is stricter for cheap rules.

    The finer rule's results are kept, and their error is far smaller.
    """

    strict: float
    loose: float
    dear_work: float = CHEAP_WORK + 1  # the `Integrator.work` from which it is loose

    def at(self, rule: Integrator) -> float:
        return float(np.interp(rule.work, [CHEAP_WORK, self.dear_work], [self.strict, self.loose]))


#: For `Moments.change`: far below what a score's own SD lets anyone read from it.
MOMENT_TOLERANCE = Tolerance(1e-4, 5e-3, 50 * CHEAP_WORK)
#: For `Target.change`: three significant digits at least.
EXPECTATION_TOLERANCE = Tolerance(1e-5, 1e-3)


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


class Posterior(ABC):
    """The dimensions given the responses, at fixed values of the parameters."""

    @abstractmethod
    def moments(
        self, unwanted: Bools | None = None, tolerance: Tolerance = MOMENT_TOLERANCE
    ) -> list[Moments]:
        """The moments at each level.

        The entries of ``unwanted`` dimensions may be left at their prior, where that saves work.
        """

    @abstractmethod
    def modes(self) -> list[Moments]:
        """The normal approximation at each level. Every dimension must be normal."""

    @abstractmethod
    def expectations(
        self, targets: list[Target], tolerance: Tolerance = EXPECTATION_TOLERANCE
    ) -> list[Floats]:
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
        own = rng.standard_normal((count, problem.levels[outer].size, np.sum(levels == outer)))
        draws[:, :, levels == outer] = own[:, problem.ancestors(units, level, outer)]
    return draws
