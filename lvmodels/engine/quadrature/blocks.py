"""The data as padded rectangles of whole clusters, with units on the last axis."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.engine.quadrature.tree import Index, Stack, as_slice


def pick(array: Floats, index: Index) -> Floats:
    """Some units of an array. An array with one unit stands for all."""
    if array.shape[-1] == 1:
        return array
    return array[..., index] if isinstance(index, slice) else np.take(array, index, axis=-1)


@dataclass(frozen=True, eq=False)
class Sheet:
    """A stack's observations in some units, shaped (items, rows, units).

    Padding repeats a real observation with weight zero. A design that is the same for every unit
    is stored for one.
    """

    stack: Stack
    units: Ints  # increasing places in the block's tier
    y: Floats
    trials: Floats | None
    weight: Floats | None
    designs: tuple[Floats, ...]  # for each predictor: (items, columns, rows, units)
    offsets: tuple[Floats | None, ...]

    @cached_property
    def where(self) -> Index:
        return as_slice(self.units)

    def slopes(self, matrix: Floats) -> list[Floats]:
        """Each predictor's multipliers of ``[1, *u]``, as (items, slots, rows, units).

        A predictor that does not depend on ``u`` has only the first slot.
        """
        slopes = []
        for number, (design, offset) in enumerate(zip(self.designs, self.offsets, strict=True)):
            items, columns, rows, units = design.shape
            slots = slice(None) if number in self.stack.latent else slice(1)
            own = matrix[:, slots, self.stack.columns[number]]
            flat = design.reshape(items, columns, rows * units)
            product = (own * flat if columns == 1 else own @ flat).reshape(items, -1, rows, units)
            if offset is not None:
                product[:, 0] += offset
            slopes.append(product)
        return slopes

    def select(self, units: Index, new_units: Ints, rows: slice = slice(None)) -> "Sheet":
        def part(array: Floats) -> Floats:
            return pick(array[..., rows, :], units)

        return Sheet(
            self.stack,
            new_units,
            part(self.y),
            None if self.trials is None else part(self.trials),
            None if self.weight is None else part(self.weight),
            tuple(map(part, self.designs)),
            tuple(None if offset is None else part(offset) for offset in self.offsets),
        )

    def pieces(self, most: int) -> Iterator["Sheet"]:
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
class Tier:
    """A block's units at one level."""

    units: Ints  # their numbers in the problem
    parent: Ints  # places in the tier above; unused at the top
    weight: Floats | None

    @cached_property
    def segments(self) -> tuple[Index, Ints, Index]:
        """An order that puts siblings together, where each family starts, and its parent."""
        ordered = bool((self.parent[1:] >= self.parent[:-1]).all())
        order = slice(None) if ordered else np.argsort(self.parent, kind="stable")
        parents = self.parent[order]
        starts = np.flatnonzero(np.diff(parents, prepend=-1))
        return order, starts, as_slice(parents[starts])


@dataclass(frozen=True, eq=False)
class Block:
    """Some whole clusters."""

    tiers: tuple[Tier, ...]
    sheets: tuple[tuple[Sheet, ...], ...]  # for each branch
    branch_levels: tuple[int, ...]

    @property
    def clusters(self) -> Ints:
        return self.tiers[0].units

    def size(self, level: int) -> int:
        return len(self.tiers[level].units)

    def sum_up(self, array: Floats, level: int, outer: int) -> Floats:
        """Weighted sums over the units within each unit of an outer level."""
        for inner in range(level, outer, -1):
            tier = self.tiers[inner]
            order, starts, parents = tier.segments
            weighted = array if tier.weight is None else array * tier.weight.astype(array.dtype)
            array = np.zeros((*array.shape[:-1], self.size(inner - 1)), array.dtype)
            if len(starts):
                array[..., parents] = np.add.reduceat(pick(weighted, order), starts, axis=-1)
        return array

    def hand_down(self, array: Floats, outer: int, level: int, weighted: bool = False) -> Floats:
        """Each unit's copy of its ancestor's values, times the weights between if ``weighted``."""
        for tier in self.tiers[outer + 1 : level + 1]:
            array = pick(array, tier.parent)
            if weighted and tier.weight is not None:
                array = array * tier.weight.astype(array.dtype)
        return array

    def total_by_cluster(self, by_unit: Floats, level: int) -> Floats:
        """Each cluster's sum over its units of a level, without their weights."""
        cluster = self.hand_down(np.arange(self.size(0)), 0, level)
        return np.bincount(np.broadcast_to(cluster, by_unit.shape), by_unit, self.size(0))

    def take(self, clusters: Ints) -> tuple["Block", list[Index]]:
        """The clusters at these increasing places, and where their units lie in each tier."""
        if len(clusters) == self.size(0):
            return self, [slice(None)] * len(self.tiers)
        tiers, places, renumber = [], [], list[Ints]()
        for tier in self.tiers:
            if renumber:
                kept = np.flatnonzero(renumber[-1][tier.parent] >= 0)
                parent = renumber[-1][tier.parent[kept]]
            else:
                kept = parent = clusters
            weight = None if tier.weight is None else tier.weight[kept]
            tiers.append(Tier(tier.units[kept], parent, weight))
            places.append(as_slice(kept))
            renumber.append(np.full(len(tier.units), -1))
            renumber[-1][kept] = np.arange(len(kept))
        sheets = []
        for level, whole in zip(self.branch_levels, self.sheets, strict=True):
            parts = []
            for sheet in whole:
                new_units = renumber[level][sheet.where]
                if len(kept := np.flatnonzero(new_units >= 0)):
                    parts.append(sheet.select(as_slice(kept), new_units[kept]))
            sheets.append(tuple(parts))
        return replace(self, tiers=tuple(tiers), sheets=tuple(sheets)), places
