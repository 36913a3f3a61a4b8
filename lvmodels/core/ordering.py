"""The order in which crossed effects are eliminated.

*First* come the largest grouping and the large ones that it is nested in, from the innermost out.
No row has two units of one of these, so they are eliminated unit by unit. The *rest* make a dense
block for each *part*: a set of effects that no row or eliminated unit connects with another.
"""

from functools import cached_property
from itertools import combinations

import numpy as np
from scipy import sparse

from lvmodels.arrays import Bools, Ints, stable_order
from lvmodels.core.problem import Problem

# A dense block of this many effects costs less than the calls that would avoid it.
_SMALL_BLOCK = 128


class Ordering:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._widths = np.bincount(
            problem.structure.dimension_levels, minlength=len(problem.levels)
        )
        self._counts = counts = self._widths * [level.size for level in problem.levels]
        present, members = np.flatnonzero(counts).tolist(), problem.levels[-1].members
        single = [level for level in present if len(members.get(level, ())) < 2]
        #: Levels. None is first if every grouping has multiple membership.
        self.first = self._longest_chain(single)
        self.rest = [level for level in present if level not in self.first]
        self.n_first, self.n_rest = int(counts[self.first].sum()), int(counts[self.rest].sum())
        self._sizes = np.array([problem.levels[level].size for level in self.rest], dtype=int)
        self._unit_widths = np.repeat(self._widths[self.rest], self._sizes)

    def _longest_chain(self, levels: list[int]) -> list[int]:
        """Levels that each lie within the next, from one of these, with the most effects in all."""
        chains = []
        for level in levels:
            outer = sorted(self._problem.containing(level) - {level})
            large = [k for k in outer if self._counts[k] > _SMALL_BLOCK]
            chains.append([level, *self._longest_chain(large)])
        return max(chains, key=lambda chain: self._counts[chain].sum(), default=[])

    def moved(self, units: Ints) -> Bools:
        """Which of these units of the last level break the nesting of the first groupings.

        Only rows to predict can: they may put a known pupil in a known room that is not its own.
        """
        problem, found = self._problem, np.zeros(len(units), dtype=bool)
        for inner, outer in combinations(self.first, 2):
            ((unit, share),), ((holder, held),) = (
                problem.members(units, level) for level in (inner, outer)
            )
            found |= share * held * (problem.ancestors(unit, inner, outer) != holder) != 0
        return found

    @cached_property
    def _parts(self) -> Ints:
        """That of each unit of the rest, level by level. Only observations connect them."""
        if self.n_rest <= _SMALL_BLOCK:
            return np.zeros(len(self._unit_widths), dtype=int)
        from scipy.sparse.csgraph import connected_components

        observed = np.concatenate([np.empty(0, int), *(one.unit for one in self._problem.sections)])
        nodes, count = [], 0
        for level in self.rest + self.first[-1:]:
            nodes += [count + unit for unit, _ in self._problem.members(observed, level)]
            count += self._problem.levels[level].size
        ends = np.tile(nodes[-1], len(nodes) - 1), np.concatenate(nodes[:-1])
        links = sparse.coo_array((np.ones(len(ends[0]), dtype=bool), ends), (count, count))
        return connected_components(links, directed=False)[1][: len(self._unit_widths)]

    @cached_property
    def part_sizes(self) -> Ints:
        """The effects in each."""
        return np.bincount(self._parts, self._unit_widths).astype(int)

    @cached_property
    def unit_starts(self) -> Ints:
        """Where each unit of the rest has its effects, which lie side by side, part by part."""
        order = stable_order(self._parts)
        widths, starts = self._unit_widths[order], np.empty_like(order)
        starts[order] = np.cumsum(widths) - widths
        return starts

    def block_edges(self) -> Ints:
        """Among the rest. Small parts share a block."""
        starts = np.cumsum(self.part_sizes) - self.part_sizes
        return np.append(starts[np.diff(starts // _SMALL_BLOCK, prepend=-1) > 0], self.n_rest)

    def places(self) -> dict[int, Ints]:
        """For each level, (its dimensions, its units): their places among all the effects."""
        found, start = {}, 0
        for level in self.first:
            found[level] = start + np.arange(self._counts[level]).reshape(self._widths[level], -1)
            start += self._counts[level]
        by_level = np.split(self.unit_starts, np.cumsum(self._sizes))
        for level, starts in zip(self.rest, by_level, strict=False):
            found[level] = start + starts + np.arange(self._widths[level])[:, None]
        return found
