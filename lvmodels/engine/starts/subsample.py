"""A part of a large problem that is enough to start from."""

from dataclasses import replace

import numpy as np

from lvmodels.arrays import Bools, Ints
from lvmodels.engine.fingerprints import fingerprints
from lvmodels.engine.prepare.clusters import keep_clusters, keep_observations
from lvmodels.engine.problem import Problem, Section

# A subsample has at least about this many of each.
_OBSERVATIONS, _OBSERVATIONS_PER_SECTION = 20_000, 2_000
_CLUSTERS, _MEMBERS_PER_UNIT = 300, 50
_GOLDEN_RATIO = (np.sqrt(5) - 1) / 2


def subsample(problem: Problem) -> Problem:
    """Evenly spread clusters and, if those are large, evenly spread members of them."""
    top = problem.levels[0]
    if _share_wanted(problem) > 0.5 or any(map(_has_varying_cuts, problem.sections)):
        return problem
    if (share := max(_share_wanted(problem), _CLUSTERS / top.size)) < 0.5:
        kept = _spread(np.arange(top.size), share)
        for section in problem.sections:
            kept[problem.ancestors(section.unit[_needed(section, share)], section.level, 0)] = True
        weight = np.ones(top.size) if top.weight is None else top.weight / top.weight.mean()
        problem = keep_clusters(problem, kept, weight[kept])
    share = _share_wanted(problem)
    return replace(problem, sections=tuple(_thin(problem, s, share) for s in problem.sections))


def sample_clusters(problem: Problem, size: int) -> Problem:
    """About so many clusters, drawn in proportion to weight; the draws are their new weights.

    Which are drawn depends on what they hold, and not on their order or labels.
    """
    top = problem.levels[0]
    order = np.argsort(fingerprints(problem, np.float32)[0])
    running = np.cumsum(np.ones(top.size) if top.weight is None else top.weight[order])
    draws = np.zeros(top.size)
    draws[order] = np.diff(np.round(running * (size / running[-1])), prepend=0)
    for section in problem.sections:
        own = problem.ancestors(section.unit, section.level, 0)
        # Keep every section, and every category of an ordinal one.
        kinds = section.y.astype(int) if section.family.name == "ordinal" else np.zeros_like(own)
        for kind in np.flatnonzero(np.bincount(kinds, draws[own]) == 0):
            draws[order[np.isin(order, own[kinds == kind])][:1]] = 1
    return keep_clusters(problem, draws > 0, draws[draws > 0])


def _share_wanted(problem: Problem) -> float:
    wanted = max(_OBSERVATIONS, _OBSERVATIONS_PER_SECTION * len(problem.sections))
    return wanted / problem.n_observations


def _spread(numbers: Ints, share: float) -> Bools:
    return numbers * _GOLDEN_RATIO % 1 < share


def _thin(problem: Problem, section: Section, share: float) -> Section:
    """Fewer observations of large units, or else fewer of the units within large ones."""
    count, units = len(section.y), problem.levels[section.level].size
    by_observation = max(share, _MEMBERS_PER_UNIT * units / count)
    by_unit = max(share, _MEMBERS_PER_UNIT * problem.levels[max(section.level - 1, 0)].size / units)
    if (share := min(by_observation, by_unit)) > 0.5:
        return section
    kept = _spread(np.arange(count) if by_observation < by_unit else section.unit, share)
    kept[_needed(section, share)] = True
    return keep_observations(section, np.flatnonzero(kept))


def _needed(section: Section, share: float) -> Ints:
    """No section may lose most of its few observations, nor an ordinal one a category."""
    count = len(section.y)
    needed = np.arange(min(count, 100) if count * share < 100 else 0)
    if section.family.name != "ordinal":
        return needed
    examples = np.zeros(int(section.y.max()) + 1, dtype=int)
    examples[section.y.astype(int)] = np.arange(count)
    return np.append(needed, examples)


def _has_varying_cuts(section: Section) -> bool:
    """Such cuts could cross at an observation that a subsample leaves out."""
    cuts = section.predictors[1:] if section.family.name == "ordinal" else ()
    return any((cut.design != cut.design[0]).any() for cut in cuts)
