"""Keeping some of a problem's clusters, and merging equal ones."""

from dataclasses import replace

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.engine.fingerprints import fingerprints
from lvmodels.engine.problem import Level, Predictor, Problem, Section
from lvmodels.families.base import CONTINUOUS


def collapse(problem: Problem) -> tuple[Problem, Ints | slice]:
    """Equal clusters as one with their total weight, and which one stands for each."""
    if not _may_repeat(problem):
        return problem, slice(None)
    top = problem.levels[0]
    _, first, kind = np.unique(fingerprints(problem)[0], return_index=True, return_inverse=True)
    if len(first) > 0.9 * top.size:
        return problem, slice(None)
    kept = np.zeros(top.size, dtype=bool)
    kept[first] = True
    cluster = (np.cumsum(kept) - 1)[first][kind]
    return keep_clusters(problem, kept, np.bincount(cluster, top.weight).astype(float)), cluster


def keep_clusters(problem: Problem, kept: Bools, frequency: Floats) -> Problem:
    """The problem of some clusters, with these as their only weights."""
    levels = [Level(len(frequency), frequency=frequency)]
    masks, numbers = [kept], [np.cumsum(kept) - 1]
    for level in problem.levels[1:]:
        mask = masks[-1][level.parent]
        parent = numbers[-1][level.parent][mask]
        weights = _take(level.frequency, mask), _take(level.sampling, mask)
        levels.append(Level(len(parent), parent, *weights))
        masks.append(mask)
        numbers.append(np.cumsum(mask) - 1)
    sections = []
    for section in problem.sections:
        part = keep_observations(section, np.flatnonzero(masks[section.level][section.unit]))
        sections.append(replace(part, unit=numbers[section.level][part.unit]))
    return replace(problem, levels=tuple(levels), sections=tuple(sections))


def keep_observations(section: Section, kept: Ints) -> Section:
    """The section of some observations, with only the design rows that they use."""
    if section.row is None:
        rows, row = kept, None
    else:
        row = section.row[kept]
        used = np.bincount(row, minlength=1) > 0
        rows, row = np.flatnonzero(used), (np.cumsum(used) - 1)[row]
    return replace(
        section,
        predictors=tuple(
            Predictor(p.start, p.design[rows], _take(p.offset, rows)) for p in section.predictors
        ),
        y=section.y[kept],
        unit=section.unit[kept],
        row=row,
        trials=_take(section.trials, kept),
        frequency=_take(section.frequency, kept),
        sampling=_take(section.sampling, kept),
    )


def _may_repeat(problem: Problem) -> bool:
    """False where clusters are plainly too varied for the search to pay."""
    clusters = problem.levels[0].size
    if any(section.family.name in CONTINUOUS for section in problem.sections):
        return False
    observations = problem.n_observations
    rows = sum(len(section.predictors[0].design) for section in problem.sections)
    if rows > max(100, observations / 4):
        return False
    # Each response that can be told from the others at least doubles the possible patterns.
    return min(rows, observations / clusters) < 2 * np.log2(clusters)


def _take(array: Floats | None, index: Ints) -> Floats | None:
    return None if array is None else array[index]
