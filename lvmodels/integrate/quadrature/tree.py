"""The tree of conditional independence among a problem's dimensions.

Each branch integrates some dimensions of one level, given those of the branches above it. Nested
levels make a chain; bifactor blocks and unique factors fan out. The cost of a product rule is set
by the longest path, not by the number of dimensions.

Along a branch's path the predictors are linear in ``[1, *u]``, whose places are called components.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.problem import Predictor, Problem, active_predictors
from lvmodels.families.base import Family

Index = slice | Ints

# With this many inner units each, a unit's posterior is nearly normal.
_CROWDED = 4


class Sharpness(NamedTuple):
    """Where a posterior is so sharp as to need special care. Under fine rules none is needed."""

    #: With this many inner units, a marginal mode can lie an SD or more from the joint mode.
    populous: float = 100
    #: Under this posterior SD, Louis' formula magnifies errors a thousandfold unless it is shifted.
    narrow: float = 0.03


USUAL_SHARPNESS = Sharpness()


def as_slice(index: Ints) -> Index:
    """An increasing index as a slice where it has no gaps, since slices take views."""
    if len(index) and index[-1] - index[0] == len(index) - 1:
        return slice(int(index[0]), int(index[-1]) + 1)
    return index


class EntryRange(NamedTuple):
    """The coefficients of one predictor that multiply one component."""

    component: int
    entries: slice
    columns: Index  # in the predictor's own design


@dataclass(frozen=True, eq=False)
class ItemSet:
    """Sections of the same family and shape, computed together along an axis of *items*.

    An *entry* is one coefficient of each item.
    """

    sections: tuple[int, ...]
    family: Family
    columns: tuple[slice, ...]  # of each active predictor
    components: Ints  # those of the branch's path that are used; the first is 0
    live: Bools  # (components, columns); entries are in this array's order
    start: int  # in the tree's order of coefficients, which goes by entry, then by item

    @cached_property
    def positions(self) -> Ints:
        """(items, entries): places in the tree's order of coefficients."""
        count = np.count_nonzero(self.live) * len(self.sections)
        return self.start + np.arange(count).reshape(-1, len(self.sections)).T

    @cached_property
    def ranges(self) -> tuple[tuple[EntryRange, ...], ...]:
        """For each predictor, its entries by component."""
        before = (np.cumsum(self.live) - self.live.ravel()).reshape(self.live.shape)
        ranges = []
        for columns in self.columns:
            own = []
            for component in np.flatnonzero(self.live[:, columns].any(axis=1)):
                used = np.flatnonzero(self.live[component, columns])
                first = int(before[component, columns.start])
                own.append(
                    EntryRange(int(component), slice(first, first + len(used)), as_slice(used))
                )
            ranges.append(tuple(own))
        return tuple(ranges)

    @cached_property
    def latent(self) -> tuple[int, ...]:
        """The predictors that depend on ``u``."""
        return tuple(
            number for number, ranges in enumerate(self.ranges) if ranges and ranges[-1].component
        )

    def matrix(self, ordered: Floats) -> Floats:
        """(items, components, columns) from coefficients in the tree's order."""
        matrix = np.zeros((len(self.sections), *self.live.shape))
        matrix[:, self.live] = ordered[self.positions]
        return matrix


@dataclass(eq=False)
class Branch:
    """Dimensions of one level that are integrated together, with the sections they complete."""

    number: int
    level: int
    parent: "Branch | None"
    own: Ints  # the dimensions it integrates
    path: Ints  # those of the branches above it, then its own
    discrete: bool
    item_sets: list[ItemSet] = field(default_factory=list)
    children: list["Branch"] = field(default_factory=list)
    crowded: bool = False  # whether its units hold many units of each child
    populous: bool = False  # whether a typical innermost unit shares one with very many others
    coefficients: slice = field(default_factory=lambda: slice(0))  # its own and its children's

    @property
    def outer(self) -> int:
        """The components that the branches above it fill, the constant included."""
        return 1 + len(self.path) - len(self.own)


class Tree:
    """The branches of a problem, parents before children.

    ``split`` is ``"all"`` to give a dimension its own branch wherever some sections do not use it,
    ``"forks"`` to divide a level only where it falls into independent parts, or ``"levels"`` never
    to divide one.
    """

    def __init__(
        self,
        problem: Problem,
        live: list[Bools],
        split: str = "all",
        sharpness: Sharpness = USUAL_SHARPNESS,
    ) -> None:
        self.problem, self.live, self._split, self.sharpness = problem, live, split, sharpness
        self.active = [active_predictors(section) for section in problem.sections]
        self.branches: list[Branch] = []
        self._levels = problem.structure.dimension_levels
        self._discrete = {mixture.level for mixture in problem.structure.mixtures}
        self._uses = np.array([mask[:, 1:].any(axis=0) for mask in live])
        self._starts = np.cumsum([0, *map(np.count_nonzero, live)])
        #: The place in the problem's coefficients of each one in the tree's order.
        self.order = np.empty(self._starts[-1], dtype=int)
        self._placed = 0
        self._grow(np.arange(len(live)), 0, None, self._uses.sum(axis=0) > 0)

    @cached_property
    def dimensions(self) -> int:
        """The normal dimensions on the longest path."""
        normal = self.problem.structure.normal_dimensions
        return max(int(np.count_nonzero(normal[branch.path])) for branch in self.branches)

    @cached_property
    def log_concave(self) -> bool:
        """Whether every posterior is, given any classes."""
        item_sets = [own for branch in self.branches for own in branch.item_sets]
        return all(own.family.log_concave or not own.latent for own in item_sets)

    @cached_property
    def inner_level(self) -> int:
        """The level by whose units a large cluster is divided."""
        return 1 + max((branch.level for branch in self.branches if branch.populous), default=0)

    @cached_property
    def first_inner(self) -> list[Branch]:
        """The outermost branches from that level inwards."""
        return [
            b for b in self.branches if b.parent and b.parent.level < self.inner_level <= b.level
        ]

    @cached_property
    def components(self) -> Ints:
        """For each coefficient in the tree's order, the component that it multiplies."""
        components = np.empty_like(self.order)
        for item_set in (own for branch in self.branches for own in branch.item_sets):
            components[item_set.positions] = item_set.components[np.nonzero(item_set.live)[0]]
        return components

    def matrices(self, coefficients: Floats) -> dict[ItemSet, Floats]:
        """Each item set's ``C``, as (items, components, columns)."""
        ordered = coefficients[self.order]
        return {s: s.matrix(ordered) for branch in self.branches for s in branch.item_sets}

    def _grow(self, sections: Ints, level: int, parent: Branch | None, left: Bools) -> None:
        own = self._common_dimensions(sections, level, left)
        path = np.concatenate([parent.path if parent else [], np.flatnonzero(own)]).astype(int)
        discrete = level in self._discrete and bool(own.any())
        branch = Branch(len(self.branches), level, parent, np.flatnonzero(own), path, discrete)
        self.branches.append(branch)
        if parent:
            parent.children.append(branch)
        first, left = self._placed, left & ~own
        settled = ~self._uses[sections][:, left].any(axis=1)
        self._add_item_sets(sections[settled], branch)
        for part in self._parts(sections[~settled], left):
            used = left & self._uses[part].any(axis=0)
            self._grow(part, int(self._levels[used].min()), branch, used)
        branch.coefficients = slice(first, self._placed)
        fewest = min(
            (self.problem.levels[child.level].size for child in branch.children), default=0
        )
        branch.crowded = fewest >= _CROWDED * self.problem.levels[level].size
        innermost = max(other.level for other in self.branches[branch.number :])
        branch.populous = self._company(innermost, level) >= self.sharpness.populous

    def _company(self, level: int, outer: int) -> float:
        """Averaged over a level's units, how many of them their unit of an outer level holds."""
        if level == outer:
            return 1.0
        levels = self.problem.levels
        counts: Floats = np.ones(levels[level].size)
        for inner in range(level, outer, -1):
            weight = levels[inner].weight
            weighted = counts if weight is None else counts * weight
            counts = np.bincount(levels[inner].parent, weighted, levels[inner - 1].size)
        return float(counts @ counts / max(counts.sum(), 1))

    def _common_dimensions(self, sections: Ints, level: int, left: Bools) -> Bools:
        """The dimensions of this level to integrate before any others."""
        here = left & (self._levels == level)
        if level in self._discrete:
            return self._levels == level
        if self._split == "levels" or not here.any():
            return here
        # Sections that share an inner dimension need all their outer ones on one path.
        inner_parts = self._parts(sections, left & ~here)
        needs = np.array([self._uses[part].any(axis=0) for part in inner_parts])
        own = np.zeros_like(here)
        while (rest := here & ~own).any():
            needs = needs[needs[:, rest].any(axis=1)]
            if len(_connected_rows(needs[:, rest])) > 1 or (own.any() and self._split == "all"):
                break
            demand = needs.sum(axis=0) * rest
            most = demand == demand.max()
            own |= most if demand.max() == len(needs) else np.arange(len(own)) == most.argmax()
        return own

    def _parts(self, sections: Ints, dimensions: Bools) -> list[Ints]:
        """These sections in sets that share none of these dimensions."""
        return [sections[part] for part in _connected_rows(self._uses[sections][:, dimensions])]

    def _add_item_sets(self, sections: Ints, branch: Branch) -> None:
        path_components = np.concatenate([[0], 1 + branch.path])
        alike: dict[tuple, list[int]] = {}
        for number in sections:
            shapes = tuple((p.start, p.design.shape[1]) for p in self.active[number][0])
            mask = self.live[number]
            key = (self.problem.sections[number].family, shapes, mask.shape, mask.tobytes())
            alike.setdefault(key, []).append(int(number))
        for (family, *_), members in alike.items():
            mask = self.live[members[0]]
            components = np.flatnonzero(
                mask[:, path_components].any(axis=0) | (path_components == 0)
            )
            live = mask[:, path_components[components]].T
            predictors: tuple[Predictor, ...] = self.active[members[0]][0]
            columns = tuple(predictor.columns for predictor in predictors)
            item_set = ItemSet(tuple(members), family, columns, components, live, self._placed)
            within = (
                (np.cumsum(mask) - 1).reshape(mask.shape)[:, path_components[components]].T[live]
            )
            self.order[item_set.positions] = self._starts[members, None] + within
            self._placed += item_set.positions.size
            branch.item_sets.append(item_set)


def _connected_rows(uses: Bools) -> list[Ints]:
    """The rows of a table in sets that have no true column in common."""
    label = np.arange(len(uses))
    for column in uses.T:
        if column.any():
            joined = np.zeros(len(uses), dtype=bool)
            joined[label[column]] = True
            label[joined[label]] = label[column].min()
    return [np.flatnonzero(label == value) for value in np.unique(label)]
