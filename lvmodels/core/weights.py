"""How much each unit and observation counts."""

from collections.abc import Sequence

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.core.problem import Level, Problem, Section, multiply_weights


def unit_frequencies(level: Level) -> Floats:
    return np.ones(level.size) if level.frequency is None else level.frequency


def unit_weights(problem: Problem, level: int) -> Floats:
    """How much each unit counts: its own weight times those of the units that hold it."""
    return innermost_weights(problem.levels[: level + 1])


def innermost_weights(levels: Sequence[Level]) -> Floats:
    """`unit_weights` for the last of these levels, which start from the top."""
    weights = np.ones(0)
    for before, units in enumerate(levels, -1):  # crossed levels have no weights
        weights = weights[units.parents[before]] if before in units.parents else np.ones(units.size)
        weights = weights if units.weight is None else weights * units.weight
    return weights


def observation_weights(problem: Problem, section: Section) -> Floats:
    """How much each observation counts, with the weights of every level."""
    weights = unit_weights(problem, section.level)[section.unit]
    return weights if section.weight is None else weights * section.weight


def lifted(problem: Problem, section: Section, level: int) -> tuple[Ints, Floats | None]:
    """Each observation's unit at an outer level, and its weight within that unit."""
    units, weight = section.unit, section.weight
    for inner in range(section.level, level, -1):
        if (unit_weight := problem.levels[inner].weight) is not None:
            weight = multiply_weights(weight, unit_weight[units])
        units = problem.ancestors(units, inner, inner - 1)
    return units, weight


def weight_scale(problem: Problem) -> float:
    """The mean top-level sampling weight, on which no tolerance or verdict may depend."""
    top = problem.levels[0]
    return 1.0 if top.sampling is None else float(np.average(top.sampling, weights=top.frequency))
