"""Hashes of what each unit holds, which do not depend on labels or on the order of rows."""

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.engine.problem import Problem


def fingerprints(problem: Problem, dtype: type = np.float64) -> list[Ints]:
    """A 64-bit hash for each unit of each level, of its data rounded to ``dtype``.

    A unit's own weights are left out; those of everything within it count.
    """

    def absorb(state: Ints, *columns: Floats | None) -> Ints:
        for column in columns:
            if column is not None:
                state = scramble(state + column.astype(dtype).astype(float).view(np.uint64))
        return state

    hashes = [np.zeros(level.size, dtype=np.uint64) for level in problem.levels]
    for number, section in enumerate(problem.sections):
        rows = scramble(np.full(len(section.predictors[0].design), number, dtype=np.uint64))
        for predictor in section.predictors:
            rows = absorb(rows, *predictor.design.T, predictor.offset)
        if section.row is not None and len(rows) > 1:
            rows = rows[section.row]
        own = absorb(rows, section.y, section.trials, section.frequency, section.sampling)
        np.add.at(hashes[section.level], section.unit, own)
    for depth in range(len(hashes) - 1, 0, -1):
        level = problem.levels[depth]
        assert level.parent is not None
        own = absorb(scramble(hashes[depth]), level.frequency, level.sampling)
        np.add.at(hashes[depth - 1], level.parent, own)
    return hashes


def scramble(state: Ints) -> Ints:
    """One step of the SplitMix64 generator (Steele, Lea and Flood 2014)."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(multiplier)
    state ^= state >> np.uint64(31)
    return state
