"""A frequency-weighted problem written out as the individuals that it stands for."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.core.problem import Level, Problem
from lvmodels.core.weights import innermost_weights

MOST_OBSERVATIONS = 100_000_000


class Copies(NamedTuple):
    """The copies of some units or observations; those of one origin are consecutive."""

    counts: Ints  # of each origin
    origin: Ints  # of each copy
    number: Ints  # of each copy, among those of its origin

    @classmethod
    def of(cls, counts: Ints) -> "Copies":
        origin = np.arange(len(counts)).repeat(counts)
        return cls(counts, origin, np.arange(len(origin)) - (counts.cumsum() - counts)[origin])

    def place(self, origin: Ints, number: Ints) -> Ints:
        """The positions of these copies."""
        return (self.counts.cumsum() - self.counts)[origin] + number

    def within(self, holder: Ints, frequency: Floats | None) -> tuple["Copies", Ints]:
        """The copies of things that these hold, and the copy that holds each."""
        own = _whole(frequency, len(holder))
        inner = Copies.of(self.counts[holder] * own)
        return inner, self.place(holder[inner.origin], inner.number // own[inner.origin])


class Individuals(NamedTuple):
    problem: Problem  # without frequencies
    units: list[Copies]  # for each level
    observations: list[Copies]  # for each section


def individuals(problem: Problem) -> Individuals:
    """The same likelihood, with a unit or observation of its own for each one counted."""
    _check_size(problem)
    copies, levels, units = Copies.of(np.ones(1, dtype=int)), list[Level](), []
    for level in problem.levels:
        holder = level.parent if levels else np.zeros(level.size, dtype=int)
        copies, parent = copies.within(holder, level.frequency)
        sampling = None if level.sampling is None else level.sampling[copies.origin]
        levels.append(Level(len(parent), dict.fromkeys(level.parents, parent), sampling=sampling))
        units.append(copies)
    sections, observations = [], []
    for section in problem.sections:
        copies, unit = units[section.level].within(section.unit, section.frequency)
        kept, row = copies.origin, section.row
        if len(kept) > len(section.y):
            row = kept if row is None else row[kept]
        trials, sampling = (a if a is None else a[kept] for a in (section.trials, section.sampling))
        copied = replace(section, y=section.y[kept], unit=unit, row=row, trials=trials)
        sections.append(replace(copied, frequency=None, sampling=sampling))
        observations.append(copies)
    written_out = replace(problem, levels=tuple(levels), sections=tuple(sections))
    return Individuals(written_out, units, observations)


def _check_size(problem: Problem) -> None:
    levels = [replace(own, sampling=None) for own in problem.levels]
    counts = [innermost_weights(levels[: number + 1]) for number in range(len(levels))]
    total = sum(
        (counts[own.level][own.unit] * (1 if own.frequency is None else own.frequency)).sum()
        for own in problem.sections
    )
    if total > max(MOST_OBSERVATIONS, problem.n_observations):
        raise ValueError(
            f"freq_weights stand for {total:,.0f} responses, each of which must be drawn; the "
            f"limit is {MOST_OBSERVATIONS:,}. Use smaller counts, or bootstrap by cluster."
        )


def _whole(frequency: Floats | None, size: int) -> Ints:
    if frequency is None:
        return np.ones(size, dtype=int)
    counts = np.rint(frequency).astype(int)
    if (broken := ~np.isclose(counts, frequency, rtol=1e-9, atol=0)).any():
        raise ValueError(
            f"freq_weights has the value {frequency[broken][0]:g}, but only a whole number of "
            "individuals can be simulated. Round the counts, or pass them as sampling_weights."
        )
    return counts
