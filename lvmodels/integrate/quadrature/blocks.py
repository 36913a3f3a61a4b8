"""The data as padded rectangles of whole clusters, with units on the last axis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints, stable_order
from lvmodels.core.problem import Problem, multiply_weights
from lvmodels.core.weights import lifted
from lvmodels.integrate.quadrature.tree import Index, ItemSet, Tree, as_slice
from lvmodels.parallel import map_blocks

# An observation costs about as much as this many entries of a Hessian.
_HESSIAN_CELLS = 8


class WorkSizes(NamedTuple):
    """How the work is divided. These change the time and memory of a pass, not its accuracy."""

    #: Observations in a block, which one thread packs and searches for modes.
    block: float = 50_000
    #: A further batch costs about as much as this many padded observations.
    padding: float = 1_000
    #: Numbers in the arrays of a chunk: enough to hide Python's overhead, few enough for the cache.
    chunk: float = 800_000
    #: Densities that are computed at once, which bounds the memory for a large unit.
    piece: int = 1_000_000
    #: A chunk with more densities than this has them computed twice, not kept.
    kept: float = 4_000_000
    #: A chunk with more numbers than this is swept in parts, which costs a second pass.
    divided: float = 2_000_000
    #: With fewer units in a chunk, NumPy's loops over them are too short, so nodes lie last.
    few_units: float = 24
    #: They also do from this many numbers for each unit, where BLAS beats einsum.
    heavy_unit: float = 400


def pick(array: Floats, index: Index) -> Floats:
    """Some units of an array. An array with one unit stands for all."""
    if array.shape[-1] == 1:
        return array
    return array[..., index] if isinstance(index, slice) else np.take(array, index, axis=-1)


@dataclass(frozen=True, eq=False)
class Batch:
    """An item set's observations in some units, shaped (items, rows, units).

    Padding repeats a real observation with weight zero.
    """

    item_set: ItemSet
    units: Ints  # increasing places among the block's units of their level
    y: Floats
    trials: Floats | None
    weight: Floats | None
    designs: tuple[Floats, ...]  # for each predictor: (items, columns, rows, units)
    offsets: tuple[Floats | None, ...]

    @cached_property
    def where(self) -> Index:
        return as_slice(self.units)

    def slopes(self, matrix: Floats) -> list[Floats]:
        """Each predictor's multipliers of ``[1, *u]``, as (items, components, rows, units).

        A predictor that does not depend on ``u`` has only the first component.
        """
        slopes = []
        for number, (design, offset) in enumerate(zip(self.designs, self.offsets, strict=True)):
            items, columns, rows, units = design.shape
            components = slice(None) if number in self.item_set.latent else slice(1)
            own = matrix[:, components, self.item_set.columns[number]]
            flat = design.reshape(items, columns, rows * units)
            product = (own * flat if columns == 1 else own @ flat).reshape(items, -1, rows, units)
            if offset is not None:
                product[:, 0] += offset
            slopes.append(product)
        return slopes

    def select(self, units: Index, new_units: Ints, rows: slice = slice(None)) -> "Batch":
        def part(array: Floats) -> Floats:
            return pick(array[..., rows, :], units)

        return Batch(
            self.item_set,
            new_units,
            part(self.y),
            None if self.trials is None else part(self.trials),
            None if self.weight is None else part(self.weight),
            tuple(map(part, self.designs)),
            tuple(None if offset is None else part(offset) for offset in self.offsets),
        )

    def pieces(self, most: int) -> Iterator["Batch"]:
        """Parts of at most about ``most`` observations; a large unit is cut by rows."""
        items, rows, units = self.y.shape
        if self.y.size <= most:
            yield self
            return
        height = max(1, min(rows, most // items))
        width = max(1, most // (items * height))
        for left in range(0, units, width):
            across = slice(left, left + width)
            for top in range(0, rows, height):
                yield self.select(across, self.units[across], slice(top, top + height))


@dataclass(frozen=True, eq=False)
class BlockLevel:
    """A block's units at one level."""

    units: Ints  # their numbers in the problem
    parent: Ints  # places in the own above; unused at the top
    weight: Floats | None

    @cached_property
    def segments(self) -> tuple[Index, Ints, Index]:
        """An order that puts siblings together, where each set starts, and its parent."""
        ordered = bool((self.parent[1:] >= self.parent[:-1]).all())
        order = slice(None) if ordered else np.argsort(self.parent, kind="stable")
        parents = self.parent[order]
        starts = np.flatnonzero(np.diff(parents, prepend=-1))
        return order, starts, as_slice(parents[starts])


@dataclass(frozen=True, eq=False)
class Block:
    """Some whole clusters."""

    levels: tuple[BlockLevel, ...]
    batches: tuple[tuple[Batch, ...], ...]  # for each branch
    branch_levels: tuple[int, ...]
    sizes: WorkSizes

    @property
    def clusters(self) -> Ints:
        return self.levels[0].units

    def size(self, level: int) -> int:
        return len(self.levels[level].units)

    def sum_up(self, array: Floats, level: int, outer: int) -> Floats:
        """Weighted sums over the units within each unit of an outer level."""
        for inner in range(level, outer, -1):
            weight = self.levels[inner].weight
            order, starts, parents = self.levels[inner].segments
            weighted = array if weight is None else array * weight.astype(array.dtype)
            array = np.zeros((*array.shape[:-1], self.size(inner - 1)), array.dtype)
            if len(starts):
                array[..., parents] = np.add.reduceat(pick(weighted, order), starts, axis=-1)
        return array

    def broadcast_down(
        self, array: Floats, outer: int, level: int, weighted: bool = False
    ) -> Floats:
        """Each unit's copy of its ancestor's values, times the weights between if ``weighted``."""
        for own in self.levels[outer + 1 : level + 1]:
            array = pick(array, own.parent)
            if weighted and own.weight is not None:
                array = array * own.weight.astype(array.dtype)
        return array

    def total_by_cluster(self, by_unit: Floats, level: int) -> Floats:
        """Each cluster's sum over its units of a level, without their weights."""
        cluster = self.broadcast_down(np.arange(self.size(0)), 0, level)
        return np.bincount(np.broadcast_to(cluster, by_unit.shape), by_unit, self.size(0))

    def take(
        self, units: Ints, level: int = 0, outer_observations: bool = True
    ) -> tuple["Block", list[Index]]:
        """A level's units at these increasing places, and where the units taken lie at each level.

        All units of the levels above it are kept, with their own observations or without.
        """
        if len(units) == self.size(level):
            return self, [slice(None)] * len(self.levels)
        levels, renumber = list(self.levels[:level]), list[Ints]()
        places: list[Index] = [slice(None)] * level
        for own in self.levels[level:]:
            if renumber:
                kept = np.flatnonzero(renumber[-1][own.parent] >= 0)
                parent = renumber[-1][own.parent[kept]]
            else:
                kept, parent = units, own.parent[units]
            weight = None if own.weight is None else own.weight[kept]
            levels.append(BlockLevel(own.units[kept], parent, weight))
            places.append(as_slice(kept))
            renumber.append(np.full(len(own.units), -1))
            renumber[-1][kept] = np.arange(len(kept))
        batches = []
        for home, whole in zip(self.branch_levels, self.batches, strict=True):
            if home < level:
                batches.append(whole if outer_observations else ())
                continue
            parts = []
            for batch in whole:
                new_units = renumber[home - level][batch.where]
                if len(kept := np.flatnonzero(new_units >= 0)):
                    parts.append(batch.select(as_slice(kept), new_units[kept]))
            batches.append(tuple(parts))
        return replace(self, levels=tuple(levels), batches=tuple(batches)), places


def pack(tree: Tree, work: WorkSizes) -> list[Block]:
    """Blocks of clusters of similar size. Within one, each level's units are in order of size."""
    problem = tree.problem
    tables = [
        [_SortedObservations(tree, s, branch.level) for s in branch.item_sets]
        for branch in tree.branches
    ]
    sizes = [np.zeros(level.size, dtype=int) for level in problem.levels]
    for branch, own in zip(tree.branches, tables, strict=True):
        for table in own:
            sizes[branch.level] += table.heights * table.items
    for depth in range(len(sizes) - 1, 0, -1):
        parents = problem.levels[depth].parent
        sizes[depth - 1] += np.bincount(parents, sizes[depth], len(sizes[depth - 1])).astype(int)

    by_size = stable_order(sizes[0])
    before = np.cumsum(sizes[0][by_size]) - sizes[0][by_size]
    total = max(1, int(sizes[0].sum()))
    count = int(np.ceil(total / work.block))
    # Each block adds a whole Hessian, which must not cost more than its observations.
    count = min(count, 2 + _HESSIAN_CELLS * total // max(1, len(tree.order)) ** 2)
    count += count % 2 if count > 1 else 0  # so that two threads finish together
    block_of = np.empty_like(by_size)
    block_of[by_size] = np.minimum(before * count // total, count - 1)

    members, places = [], []
    for level, size in zip(problem.levels, sizes, strict=True):
        if level.parents:
            block_of = block_of[level.parent]
            by_size = stable_order(size)
        order = by_size[stable_order(block_of[by_size])]
        edges = np.searchsorted(block_of[order], np.arange(count + 1))
        members.append(np.split(order, edges[1:-1]))
        places.append(np.empty_like(order))
        places[-1][order] = np.arange(len(order)) - edges[block_of[order]]

    def build(number: int) -> Block:
        levels = []
        for depth, level in enumerate(problem.levels):
            units = members[depth][number]
            parent = units if not level.parents else places[depth - 1][level.parent[units]]
            levels.append(
                BlockLevel(units, parent, None if level.weight is None else level.weight[units])
            )
        homes = tuple(branch.level for branch in tree.branches)
        batches = tuple(
            tuple(b for table in own for b in table.batches(levels[level].units, work.padding))
            for level, own in zip(homes, tables, strict=True)
        )
        return Block(tuple(levels), batches, homes, work)

    return list(map_blocks(build, [n for n in range(count) if len(members[0][n])]))


def cluster_constants(problem: Problem) -> Floats:
    """The part of each cluster's log-likelihood that no coefficient changes."""
    total = np.zeros(problem.clusters.size)
    for section in problem.sections:
        constant = section.family.constant(section.y, section.trials)
        if np.any(constant):
            clusters, weight = lifted(problem, section, 0)
            terms = np.broadcast_to(
                constant if weight is None else constant * weight, len(clusters)
            )
            total += np.bincount(clusters, terms, len(total))
    return total


class _SortedObservations:
    """All observations of an item set, ordered by unit and item."""

    def __init__(self, tree: Tree, item_set: ItemSet, level: int) -> None:
        problem = tree.problem
        sections = [problem.sections[number] for number in item_set.sections]
        lengths = [len(section.y) for section in sections]
        units, weights = zip(*(lifted(problem, s, level) for s in sections), strict=True)
        self.item_set, self.items = item_set, len(sections)
        keys = _join([unit.astype(int) * self.items + item for item, unit in enumerate(units)])
        self.order = stable_order(keys)
        counts = np.bincount(keys, minlength=problem.levels[level].size * self.items)
        self.counts = counts.reshape(-1, self.items)
        self.starts = (np.cumsum(counts) - counts).reshape(-1, self.items)
        self.heights = self.counts.max(axis=1)
        self.firsts = np.minimum(np.cumsum([0, *lengths[:-1]]), len(keys) - 1)
        self.y = _join([section.y for section in sections])
        self.trials = _join_optional([section.trials for section in sections], lengths, 1.0)
        self.weight = _join_optional(weights, lengths, 1.0)

        predictors, rows = zip(*(tree.active[number] for number in item_set.sections), strict=True)
        heights = [len(own[0].design) for own in predictors]
        first_rows = np.cumsum([0, *heights[:-1]])
        self.row = None
        if any(row is not None for row in rows):
            own_rows = [
                np.arange(n) if r is None else r for r, n in zip(rows, lengths, strict=True)
            ]
            self.row = _join([r + first for r, first in zip(own_rows, first_rows, strict=True)])
        alike = list(zip(*predictors, strict=True))
        self.designs = [_join([p.design for p in own]) for own in alike]
        self.offsets = [_join_optional([p.offset for p in own], heights, 0.0) for own in alike]

    def batches(self, units: Ints, most_padding: float) -> Iterator[Batch]:
        heights = self.heights[units]
        for low, high in _height_classes(heights, most_padding / self.items):
            places = np.flatnonzero((heights >= low) & (heights <= high))
            counts, starts = (a[units[places]].T[:, None] for a in (self.counts, self.starts))
            rank = np.arange(high)[:, None]
            index = np.take(self.order, starts + np.minimum(rank, counts - 1), mode="clip")
            weight = None
            if counts.min() < high:
                index = np.where(counts > 0, index, self.firsts[:, None, None])
                weight = np.ascontiguousarray(rank < counts, dtype=float)
            index = np.ascontiguousarray(index)
            if self.weight is not None:
                weight = multiply_weights(weight, self.weight[index])
            row = index if self.row is None else self.row[index]
            yield Batch(
                self.item_set,
                places,
                self.y[index].astype(float, copy=False),
                None if self.trials is None else self.trials[index].astype(float, copy=False),
                weight,
                tuple(_gather(design, row) for design in self.designs),
                tuple(None if offset is None else offset[row] for offset in self.offsets),
            )


def _height_classes(heights: Ints, most_padding: float) -> Iterator[tuple[int, int]]:
    """Ranges of unit sizes, each as wide as it can be before its padding outweighs a new batch."""
    values, counts = np.unique(heights[heights > 0], return_counts=True)
    while len(values):
        padding = np.cumsum(((values[-1] - values) * counts)[::-1])
        joined = int(np.searchsorted(padding, most_padding, side="right"))
        yield int(values[-joined]), int(values[-1])
        values, counts = values[:-joined], counts[:-joined]


def _gather(design: Floats, row: Ints) -> Floats:
    if design.flags.f_contiguous:
        return np.ascontiguousarray(np.take(design.T, row, axis=1).swapaxes(0, 1))
    return np.ascontiguousarray(np.take(design, row, axis=0).transpose(0, 3, 1, 2))


def _join(arrays: Sequence[Floats]) -> Floats:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _join_optional(
    arrays: Sequence[Floats | None], lengths: Sequence[int], default: float
) -> Floats | None:
    if all(array is None for array in arrays):
        return None
    return _join(
        [np.full(n, default) if a is None else a for a, n in zip(arrays, lengths, strict=True)]
    )
