"""Finding equal clusters, and merging, copying, selecting and sampling clusters."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.problem import Level, Member, Predictor, Problem, Section

# A subsample has at least about this many of each.
_OBSERVATIONS, _OBSERVATIONS_PER_SECTION = 20_000, 2_000
# Normal responses need fewer, as a step more costs their closed form next to nothing.
_NORMAL_OBSERVATIONS = 4_000
_CLUSTERS, _MEMBERS_PER_UNIT = 300, 50
_GOLDEN_RATIO = (np.sqrt(5) - 1) / 2
# Merging saves too little if more than this share of the clusters are distinct.
_MOSTLY_DISTINCT = 0.9


def fingerprints(problem: Problem, dtype: type = np.float64) -> list[Ints]:
    """A 64-bit hash for each unit of each level, of its data rounded to ``dtype``.

    A unit's own weights are left out; those of everything within it count.
    """
    absorb = partial(hash_columns, dtype=dtype)
    hashes = [np.zeros(level.size, dtype=np.uint64) for level in problem.levels]
    for number, section in enumerate(problem.sections):
        rows = scramble(np.full(len(section.predictors[0].design), number, dtype=np.uint64))
        for predictor in section.predictors:
            rows = absorb(rows, *predictor.design.T, predictor.offset)
        if section.row is not None and len(rows) > 1:
            rows = rows[section.row]
        own = absorb(rows, section.y, section.trials, section.frequency, section.sampling)
        own = absorb(own, section.occasion)
        np.add.at(hashes[section.level], section.unit, own)
    for depth in range(len(hashes) - 1, 0, -1):
        level = problem.levels[depth]
        own = absorb(scramble(hashes[depth]), level.frequency, level.sampling)
        np.add.at(hashes[depth - 1], level.parent, own)
    return hashes


def hash_columns(state: Ints, *columns: Floats | None, dtype: type = np.float64) -> Ints:
    """Hashes that also depend on these columns, rounded to ``dtype``."""
    for column in columns:
        if column is not None:
            state = scramble(state + column.astype(dtype).astype(float).view(np.uint64))
    return state


def scramble(state: Ints) -> Ints:
    """One step of the SplitMix64 generator (Steele, Lea and Flood 2014)."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(multiplier)
    state ^= state >> np.uint64(31)
    return state


def collapse(problem: Problem) -> tuple[Problem, Ints | slice]:
    """Equal clusters as one with their total weight, and which one stands for each."""
    if not _may_repeat(problem):
        return problem, slice(None)
    top = problem.clusters
    _, first, kind = np.unique(fingerprints(problem)[0], return_index=True, return_inverse=True)
    if len(first) > _MOSTLY_DISTINCT * top.size:
        return problem, slice(None)
    kept = np.zeros(top.size, dtype=bool)
    kept[first] = True
    cluster = (np.cumsum(kept) - 1)[first][kind]
    return keep_clusters(problem, kept, np.bincount(cluster, top.weight).astype(float)), cluster


def keep_clusters(problem: Problem, kept: Bools, frequency: Floats) -> Problem:
    """The problem of some clusters, with these as their only weights."""
    part = copy_clusters(problem, [kept]).problem
    return replace(part, levels=(Level(len(frequency), frequency=frequency), *part.levels[1:]))


@dataclass(frozen=True, eq=False)
class Copies:
    """The copies of some units or observations; those of one origin are consecutive."""

    counts: Ints  # of each origin; booleans select, which is far quicker

    @cached_property
    def origin(self) -> Ints:
        """Of each copy."""
        if self.counts.dtype == bool:
            return np.flatnonzero(self.counts)
        return np.arange(len(self.counts)).repeat(self.counts)

    @cached_property
    def _starts(self) -> Ints:
        return self.counts.cumsum() - self.counts

    @property
    def number(self) -> Ints:
        """Of each copy, among those of its origin."""
        return np.arange(len(self.origin)) - self.place(self.origin, 0)

    def place(self, origin: Ints, number: Ints | int) -> Ints:
        """The positions of these copies."""
        return self._starts[origin] + number

    def within(self, holder: Ints, times: Ints | None) -> tuple["Copies", Ints]:
        """The copies of things that these hold so many times each, and the copy that holds each."""
        inner = Copies(self.counts.take(holder) if times is None else self.counts[holder] * times)
        if self.counts.max(initial=0) <= 1:
            return inner, self.place(holder[inner.origin], 0)
        number = inner.number if times is None else inner.number // times[inner.origin]
        return inner, self.place(holder[inner.origin], number)


class CopiedProblem(NamedTuple):
    problem: Problem
    units: list[Copies]  # for each level
    observations: list[Copies]  # for each section


def copy_clusters(
    problem: Problem,
    unit_times: Sequence[Ints | None],
    observation_times: Sequence[Ints | None] = (),
    weights: Container[str] = ("frequency", "sampling"),
) -> CopiedProblem:
    """The problem in which each unit and observation occurs so many times in what holds it.

    The times are by level from the top, and by section. Zero leaves a thing out with all that it
    holds; None, or no entry, is once each. The copies keep the named ``weights``. With crossed
    groups, only observations and `Problem.clusters` can have times.
    """

    def weights_of(original: Level | Section, copies: Copies) -> dict[str, Any]:
        own = {"frequency": original.frequency, "sampling": original.sampling}
        return {name: _take(own[name], copies.origin) if name in weights else None for name in own}

    levels, units = list[Level](), list[Copies]()
    for level, times in zip_longest(problem.levels, unit_times):
        number: Ints | int = 0  # in a crossed problem: which copy of its cluster each lies in
        if level.parents:
            (first, holders), *others = level.parents.items()
            copies, parent = units[first].within(holders, times)
            if others or level.members:
                number = units[first].number[parent]
            parents = {k: units[k].place(own[copies.origin], number) for k, own in others}
            parents[first] = parent
        else:
            copies = Copies(np.ones(level.size, bool) if times is None else times)
            parents = {}
        members = {
            k: [
                Member(units[k].place(unit, number), share)
                for unit, share in problem.members(copies.origin, k)
            ]
            for k in level.members
        }
        size = len(copies.origin)
        levels.append(Level(size, parents, members=members, **weights_of(level, copies)))
        units.append(copies)
    sections, observations = [], []
    for section, times in zip_longest(problem.sections, observation_times):
        copies, unit = units[section.level].within(section.unit, times)
        if section.row is None and copies.counts.max(initial=0) > 1:
            section = replace(section, row=np.arange(len(section.y)))  # copies share a design row
        part = keep_observations(section, copies.origin)
        sections.append(replace(part, unit=unit, **weights_of(section, copies)))
        observations.append(copies)
    copied = replace(problem, levels=tuple(levels), sections=tuple(sections))
    return CopiedProblem(copied, units, observations)


def within_clusters(problem: Problem, cluster: Ints) -> Problem:
    """A crossed problem under a new top level, given the cluster of each unit of its last level."""
    levels, innermost = [Level(int(cluster.max()) + 1)], np.arange(len(cluster))
    for number, level in enumerate(problem.levels):
        parents = {k + 1: holders for k, holders in level.parents.items()}
        if not parents:
            parents[0] = np.zeros(level.size, dtype=int)
            for unit, _ in problem.members(innermost, number):
                parents[0][unit] = cluster
        members = {k + 1: own for k, own in level.members.items()}
        levels.append(replace(level, parents=parents, members=members))
    variables = tuple(own._replace(level=own.level + 1) for own in problem.structure.variables)
    sections = tuple(replace(section, level=section.level + 1) for section in problem.sections)
    return Problem(replace(problem.structure, variables=variables), tuple(levels), sections)


def keep_innermost(problem: Problem, kept: Bools) -> Problem:
    """A crossed problem with some units of its last level, and only the units that those have."""
    last, chosen = len(problem.levels) - 1, np.flatnonzero(kept)
    present = [
        np.unique([member.unit for member in problem.members(chosen, k)]) for k in range(last + 1)
    ]
    levels = [
        Level(
            len(own),
            {k: present[k].searchsorted(holders[own]) for k, holders in level.parents.items()},
            members={
                k: [
                    Member(present[k].searchsorted(unit), share)
                    for unit, share in problem.members(own, k)
                ]
                for k in level.members
            },
        )
        for level, own in zip(problem.levels, present, strict=True)
    ]
    parts = [keep_observations(one, np.flatnonzero(kept[one.unit])) for one in problem.sections]
    sections = [replace(one, unit=chosen.searchsorted(one.unit)) for one in parts if len(one.y)]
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
        occasion=_take(section.occasion, kept),
    )


def _may_repeat(problem: Problem) -> bool:
    """False where clusters are plainly too varied for the search to pay."""
    clusters = problem.clusters.size
    if any(section.family.continuous for section in problem.sections):
        return False
    observations = problem.n_observations
    rows = sum(len(section.predictors[0].design) for section in problem.sections)
    if rows > max(100, observations / 4):
        return False
    # Each response that can be told from the others at least doubles the possible patterns.
    return min(rows, observations / clusters) < 2 * np.log2(clusters)


def _take(array: Floats | None, index: Ints) -> Floats | None:
    return None if array is None else array[index]


def subsample(problem: Problem) -> Problem:
    """Evenly spread clusters and, if those are large, evenly spread members of them."""
    top, needed = problem.levels[0], _share_wanted(problem) > 0.5
    if needed or not problem.nested or any(map(_has_varying_cuts, problem.sections)):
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
    top = problem.clusters
    order = np.argsort(fingerprints(problem, np.float32)[0])
    running = np.cumsum(np.ones(top.size) if top.weight is None else top.weight[order])
    draws = np.zeros(top.size)
    draws[order] = np.diff(np.round(running * (size / running[-1])), prepend=0)
    for section in problem.sections:
        own = problem.units(section, 0)
        # Keep every section, and every category of an ordinal one.
        kinds = section.y.astype(int) if section.family.n_cuts else np.zeros_like(own)
        for kind in np.flatnonzero(np.bincount(kinds, draws[own]) == 0):
            draws[order[np.isin(order, own[kinds == kind])][:1]] = 1
    return keep_clusters(problem, draws > 0, draws[draws > 0])


def _share_wanted(problem: Problem) -> float:
    is_normal = all(section.family.normal for section in problem.sections)
    least = _NORMAL_OBSERVATIONS if is_normal else _OBSERVATIONS
    return max(least, _OBSERVATIONS_PER_SECTION * len(problem.sections)) / problem.n_observations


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
    if not section.family.n_cuts:
        return needed
    examples = np.zeros(int(section.y.max()) + 1, dtype=int)
    examples[section.y.astype(int)] = np.arange(count)
    return np.append(needed, examples)


def _has_varying_cuts(section: Section) -> bool:
    """Such cuts could cross at an observation that a subsample leaves out."""
    cuts = section.predictors[section.family.cuts] if section.family.cumulative else ()
    return any((cut.design != cut.design[0]).any() for cut in cuts)
