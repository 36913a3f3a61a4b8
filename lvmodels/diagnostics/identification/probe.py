"""A small design that can identify whatever the user's design can.

Rank depends on the kinds of cluster in a design, not on how many there are of each. So common
kinds are thinned, and rare ones (a rare dummy, the few clusters with a second row) are repeated.
"""

from dataclasses import replace

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.engine.indexing import members_of
from lvmodels.engine.linear_algebra import inverse_root
from lvmodels.engine.prepare.clusters import keep_observations
from lvmodels.engine.problem import Level, Problem, Section

# Each direction in the space of a section's columns keeps about this many observations.
_PER_COLUMN = 8
_OBSERVATIONS_PER_UNIT, _UNITS_PER_UNIT = 24, 8
_MOST_TRIALS = 40


def probe_design(problem: Problem, clusters: int, rng: np.random.Generator) -> Problem:
    """At least about this many clusters like the problem's, without weights."""
    problem = _with_rows_repeated(problem)
    rarities = [_leverages(section) for section in problem.sections]
    unit_rarities = _unit_rarities(problem, rarities)
    top = problem.levels[0].size
    expected = np.maximum(clusters / top, _PER_COLUMN * unit_rarities[0])
    originals = [np.repeat(np.arange(top), (expected + rng.random(top)).astype(int))]
    levels = [Level(len(originals[0]))]
    for level, rarity in zip(problem.levels[1:], unit_rarities[1:], strict=True):
        assert level.parent is not None
        kept = _thinned(level.parent, rarity, _UNITS_PER_UNIT, rng)
        members, parent = _copies(level.parent, kept, originals[-1])
        if level.frequency is not None:
            times = np.where(level.frequency[members] > 1, 2, 1)
            members, parent = np.repeat(members, times), np.repeat(parent, times)
        originals.append(members)
        levels.append(Level(len(members), parent))
    sections = []
    for section, rarity in zip(problem.sections, rarities, strict=True):
        kept = _thinned(section.unit, rarity, _OBSERVATIONS_PER_UNIT, rng)
        members, unit = _copies(section.unit, kept, originals[section.level])
        part = keep_observations(section, members)
        trials = None if part.trials is None else np.minimum(part.trials, _MOST_TRIALS)
        part = replace(part, unit=unit, trials=trials, frequency=None, sampling=None)
        sections.append(part)
    return Problem(problem.structure, tuple(levels), tuple(sections))


def _with_rows_repeated(problem: Problem) -> Problem:
    """A frequency within a cluster stands for further observations, so spell a few of them out."""
    sections = []
    for section in problem.sections:
        if section.frequency is not None:
            times = np.ceil(np.minimum(section.frequency, _OBSERVATIONS_PER_UNIT)).astype(int)
            section = keep_observations(section, np.repeat(np.arange(len(times)), times))
        sections.append(section)
    return replace(problem, sections=tuple(sections))


def _leverages(section: Section) -> Floats:
    """Each observation's largest leverage: in any predictor's design, or by its trials."""
    rows = len(section.predictors[0].design)
    counts = np.ones(rows) if section.row is None else np.bincount(section.row, minlength=rows)
    leverage = np.zeros(rows)
    for predictor in section.predictors:
        if predictor.design.shape[1]:
            design = predictor.design
            whitened = design @ inverse_root((design.T * counts) @ design)
            leverage = np.maximum(leverage, np.einsum("ij,ij->i", whitened, whitened))
    leverage = leverage if section.row is None else leverage[section.row]
    return leverage if section.trials is None else np.maximum(leverage, _repeated(section.trials))


def _repeated(sizes: Floats) -> Floats:
    """The leverage of having more than one of something, or else of having more than two."""
    return np.maximum(*((sizes > few) / np.maximum(1, np.sum(sizes > few)) for few in (1, 2)))


def _unit_rarities(problem: Problem, rarities: list[Floats]) -> list[Floats]:
    """For each level, each unit's largest share of any section's leverage."""
    found = []
    for number, level in enumerate(problem.levels):
        rarity, sizes = np.zeros((2, level.size))
        for section, leverage in zip(problem.sections, rarities, strict=True):
            if section.level >= number:
                units = problem.ancestors(section.unit, section.level, number)
                rarity = np.maximum(rarity, np.bincount(units, leverage, level.size))
                sizes += np.bincount(units, minlength=level.size)
        rarity = np.maximum(rarity, _repeated(sizes))
        for inner in problem.levels[number + 1 : number + 2]:
            assert inner.parent is not None
            rarity = np.maximum(rarity, _repeated(np.bincount(inner.parent, minlength=level.size)))
        found.append(rarity)
    for number in range(len(found) - 1, 0, -1):
        parents = problem.ancestors(np.arange(len(found[number])), number, number - 1)
        np.maximum.at(found[number - 1], parents, found[number])
    return found


def _thinned(holder: Ints, rarity: Floats, enough: int, rng: np.random.Generator) -> Bools:
    """The rare members, and enough of the others in each unit that holds them."""
    share = np.maximum(enough / np.bincount(holder)[holder], _PER_COLUMN * rarity)
    return rng.random(len(holder)) < share


def _copies(holder: Ints, kept: Bools, originals: Ints) -> tuple[Ints, Ints]:
    """The kept members of each copy of a unit, and the copy that each then belongs to."""
    wanted = np.zeros(max(holder.max(initial=0), originals.max(initial=0)) + 1, dtype=bool)
    wanted[originals] = True
    members = np.flatnonzero(kept & wanted[holder])
    places, copy = members_of(holder[members], originals, len(wanted))
    return members[places], copy
