"""Which effects each row involves, and where the entries of ``Z'WZ`` therefore lie.

The effects make one vector, in their `Ordering`. ``Z`` is given by ``slopes``, (dimensions, rows):
what multiplies each row's own ``u``.

A symmetric matrix *on the pattern* is one flat array. Each of the first dimensions is a *stage* of
the elimination, and has an entry by unit with itself and with each later stage. Then come the
stages' cells, which are their entries with the rest, and last the entries within the rest.
"""

from collections.abc import Iterable
from functools import cached_property
from itertools import combinations_with_replacement, pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from lvmodels.arrays import Floats, Ints
from lvmodels.core.ordering import Ordering
from lvmodels.core.problem import Problem
from lvmodels.integrate.sparse.coupling import DENSE_RATE, Coupling

# The side of a dense block's tiles: enough of them for threads, and large enough for BLAS.
_TILES, _TILE_SIDES = 12, (96, 256)


class Slot(NamedTuple):
    """One effect for each row. Multiple membership gives a dimension several, side by side."""

    dimension: int
    effect: Ints  # (rows,)
    share: Floats | float


class DenseBlock(NamedTuple):
    """A dense block of the rest. All blocks lie one after another in one flat array."""

    effects: slice  # among all
    storage: slice
    tiles: list[slice]  # which split no unit

    @property
    def size(self) -> int:
        return self.effects.stop - self.effects.start


class Tier(NamedTuple):
    """One of the first groupings."""

    level: int
    size: int
    stages: range
    cell_unit: Ints
    cells: slice  # on the pattern: (stages, cells)
    couplings: list[Coupling]  # with each block


class Pattern:
    """For rows that lie in these ``units`` of the last level, none of them `Ordering.moved`."""

    def __init__(self, problem: Problem, units: Ints) -> None:
        self.problem, self.units, self.n_rows = problem, units, len(units)
        self.dimension_levels = levels = problem.structure.dimension_levels
        self.members = {
            level: problem.members(units, level) for level in np.unique(levels).tolist()
        }
        self.ordering = order = Ordering(problem)
        self.n_first, self.n_rest = order.n_first, order.n_rest
        self.size, self._places = self.n_first + self.n_rest, order.places()
        self.slots = self._slots(units)
        self.n_stages = sum(len(self._places[level]) for level in order.first)
        self.n_entries = 0
        #: For slots ``j <= k``, each row's entry.
        self.entries: dict[tuple[int, int], Ints] = {}
        #: For a stage, its entries with itself and each later one; its cells are at `n_stages`.
        self.spans: list[dict[int, slice]] = [{} for _ in range(self.n_stages)]
        #: For an inner and an outer level, the latter's unit for each unit, and cell for each cell.
        self.holders: dict[tuple[int, int], list[Ints]] = {}
        self._lay_out_blocks()
        self.tiers: list[Tier] = []
        self._lay_out_first()
        self._lay_out_rest()

    def _slots(self, units: Ints) -> list[Slot]:
        return [
            Slot(dimension, places[unit], share)
            for level in self.ordering.first + self.ordering.rest
            for members in [self.problem.members(units, level)]
            for dimension, places in zip(
                np.flatnonzero(self.dimension_levels == level).tolist(),
                self._places[level],
                strict=True,
            )
            for unit, share in members
        ]

    def _reserve(self, count: int) -> slice:
        self.n_entries += count
        return slice(self.n_entries - count, self.n_entries)

    def _lay_out_blocks(self) -> None:
        unit_starts = np.append(np.sort(self.ordering.unit_starts), self.n_rest)
        self.blocks: list[DenseBlock] = []
        self._row_starts, self.n_stored = np.empty(self.n_rest, dtype=int), 0
        self._block_of = np.zeros(self.size, dtype=int)
        for start, stop in pairwise(self.ordering.block_edges().tolist()):
            size = stop - start
            count = max(1, size // np.clip(size // _TILES, *_TILE_SIDES))
            cuts = unit_starts.searchsorted(start + np.arange(count + 1) * size // count)
            tiles = [slice(*own) for own in pairwise((unit_starts[cuts] - start).tolist())]
            storage = slice(self.n_stored, self.n_stored + size**2)
            effects = slice(self.n_first + start, self.n_first + stop)
            self._block_of[effects] = len(self.blocks)
            self.blocks.append(DenseBlock(effects, storage, tiles))
            self._row_starts[start:stop] = storage.start + np.arange(size) * size - effects.start
            self.n_stored = storage.stop

    def _lay_out_first(self) -> None:
        problem, count = self.problem, self.n_stages
        effects = np.array([slot.effect for slot in self.slots[count:]], int).reshape(
            -1, self.n_rows
        )
        inner_effects: list[Ints] = []  # of each tier's cells
        for level in self.ordering.first:
            ((unit, _),), (width, size) = self.members[level], self._places[level].shape
            parents = [problem.ancestors(np.arange(k.size), k.level, level) for k in self.tiers]
            units = [unit, *(own[k.cell_unit] for own, k in zip(parents, self.tiers, strict=True))]
            # Cells run by block, unit and effect.
            keys = [
                ((self._block_of[effect] * size + own) * self.size + effect).ravel()
                for own, effect in zip(units, [effects, *inner_effects], strict=True)
            ]
            cells, inverse = np.unique(np.concatenate(keys), return_inverse=True)
            row_cells, *holders = np.split(
                inverse, np.cumsum([len(own) for own in keys[:-1]], dtype=int)
            )
            row_cells = row_cells.reshape(effects.shape)
            cell_block, rest = np.divmod(cells, size * self.size)
            cell_unit, cell_effect = np.divmod(rest, self.size)
            inner_effects.append(cell_effect)
            for tier, *both in zip(self.tiers, parents, holders, strict=True):
                self.holders[tier.level, level] = both
            first = self.tiers[-1].stages.stop if self.tiers else 0
            stages, start = range(first, first + width), self.n_entries
            for a in stages:
                self.spans[a][count] = span = self._reserve(len(cells))
                self.entries |= {(a, k): span.start + x for k, x in enumerate(row_cells, count)}
            runs = pairwise(cell_block.searchsorted(np.arange(len(self.blocks) + 1)))
            couplings = [
                Coupling(
                    slice(low, high),
                    cell_unit[low:high],
                    cell_effect[low:high] - block.effects.start,
                    block.size,
                    self._places[level],
                )
                for (low, high), block in zip(runs, self.blocks, strict=True)
            ]
            on_cells = slice(start, self.n_entries)
            self.tiers.append(Tier(level, size, stages, cell_unit, on_cells, couplings))
            for a in stages:
                for b in range(a, count):
                    self.spans[a][b] = span = self._reserve(size)
                    self.entries[a, b] = span.start + unit

    def _lay_out_rest(self) -> None:
        pairs = list(combinations_with_replacement(range(self.n_stages, len(self.slots)), 2))
        places = [self.stored_at(self.slots[j].effect, self.slots[k].effect) for j, k in pairs]
        #: Where the entries within the rest are stored in the blocks.
        self.stored, inverse = np.unique(np.array(places, dtype=int).ravel(), return_inverse=True)
        self.rest = self._reserve(len(self.stored))
        inverse = inverse.reshape(len(pairs), self.n_rows) + self.rest.start
        self.entries |= zip(pairs, inverse, strict=True)

    def stored_at(self, one: Ints, other: Ints) -> Ints:
        """The place of two effects of the rest: in their block's upper triangle, or else last."""
        places = self._row_starts[np.minimum(one, other) - self.n_first] + np.maximum(one, other)
        if len(self.blocks) > 1:
            places[self._block_of[one] != self._block_of[other]] = self.n_stored
        return places

    @cached_property
    def work(self) -> float:
        """That of a factorisation and an inverse on the pattern, as in `Integrator.work`."""
        dense = sum(block.size**3 for block in self.blocks) / 2 / DENSE_RATE
        products = sum(coupling.work for tier in self.tiers for coupling in tier.couplings)
        return dense + products + self.n_rows * len(self.entries) / 4

    # ---- Matrices on the pattern

    def summed(self, by_row: Iterable[tuple[int, int, Floats]]) -> Floats:
        """From slots ``j <= k``, each pair with its entry in every row's own matrix."""
        found = np.zeros(self.n_entries)
        for j, k, values in by_row:
            np.add.at(found, self.entries[j, k], values)
        return found

    def products(self, left: dict[int, Floats], right: Floats) -> Floats:
        """``L'R + R'L`` for two sets of slopes. ``left`` lists the dimensions that it has."""
        on_right = [right[slot.dimension] * slot.share for slot in self.slots]
        found = np.zeros(self.n_entries)
        for j, slot in enumerate(self.slots):
            if slot.dimension in left:
                own = left[slot.dimension] * slot.share
                for k, slope in enumerate(on_right):
                    entry = self.entries[min(j, k), max(j, k)]
                    np.add.at(found, entry, own * slope * 2 if j == k else own * slope)
        return found

    # ---- Effects and rows

    def of_level(self, effects: Floats, level: int) -> Floats:
        """(..., the level's dimensions, its units), from (..., effects)."""
        return effects[..., self.places(level)]

    def places(self, level: int) -> Ints:
        """(the level's dimensions, its units): their places among the effects."""
        return self._places.get(level, np.empty((0, self.problem.levels[level].size), dtype=int))

    @cached_property
    def selectors(self) -> list[sparse.csr_array]:
        """For each dimension, (rows, effects): what makes each row's own ``u``."""
        return self._selectors(self.slots)

    def selectors_of(self, units: Ints) -> list[sparse.csr_array]:
        """The same for any units of the last level."""
        return self._selectors(self._slots(units))

    def _selectors(self, slots: list[Slot]) -> list[sparse.csr_array]:
        found = []
        for dimension in range(len(self.dimension_levels)):
            own = [slot for slot in slots if slot.dimension == dimension]
            effects = np.column_stack([slot.effect for slot in own])
            shares = np.column_stack([np.broadcast_to(slot.share, len(effects)) for slot in own])
            edges = np.arange(len(effects) + 1) * len(own)
            shape = len(effects), self.size
            found.append(sparse.csr_array((shares.ravel(), effects.ravel(), edges), shape))
        return found

    def by_row(self, effects: Floats) -> Floats:
        """(dimensions, rows): each row's own ``u``."""
        return np.array([selector @ effects for selector in self.selectors])

    def totals(self, dimension: int, by_row: Floats) -> Floats:
        """(effects,): a figure for each row, summed into one dimension's effects."""
        return self._collectors[dimension] @ by_row

    @cached_property
    def _collectors(self) -> list[sparse.csc_array]:
        return [selector.T for selector in self.selectors]

    @cached_property
    def clusters(self) -> tuple[Ints, Ints]:
        """The one of `Problem.clusters` that holds each row, and each effect."""
        problem, of_effects = self.problem, np.empty(self.size, dtype=int)
        for level in self.members:
            units = np.arange(problem.levels[level].size)
            of_effects[self.places(level)] = problem.ancestors(units, level, 0)
        return problem.ancestors(self.units, len(problem.levels) - 1, 0), of_effects

    def matrix(self, slopes: Floats) -> sparse.csr_array:
        """``Z``: (rows, effects)."""
        values = np.empty((self.n_rows, len(self.slots)))
        for column, slot in zip(values.T, self.slots, strict=True):
            np.multiply(slopes[slot.dimension], slot.share, out=column)
        return sparse.csr_array((values.ravel(), *self._compressed), (self.n_rows, self.size))

    @cached_property
    def _compressed(self) -> tuple[Ints, Ints]:
        effects = np.column_stack([slot.effect for slot in self.slots]).ravel()
        return effects, np.arange(self.n_rows + 1) * len(self.slots)
