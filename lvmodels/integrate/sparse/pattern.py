"""Which effects each row involves, and the products of sparse matrices on that pattern.

The effects make one vector, level by level and within that dimension by dimension. The *first*
grouping is the one with the most effects. No row has two of its units, so its block of ``Z'WZ`` is
block diagonal. A *cell* is one of its units and an effect of the *rest* that share a row.

``Z`` is given by ``slopes``, (dimensions, rows): what multiplies each row's own ``u``.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lvmodels.arrays import Floats, Ints
from lvmodels.core.problem import Problem
from lvmodels.integrate.posterior import distinct
from lvmodels.parallel import map_blocks

# Where more than this share of all cells occur, dense products are faster.
_DENSE_FILL = 0.08
# Columns of the dense block in one product with a sparse matrix: few enough for the cache.
_COLUMNS = 64
# Rows of the dense block in one thread's share of a product.
_BAND = 300


class Slot(NamedTuple):
    """One effect of the rest for each row. Multiple membership gives a dimension several."""

    dimension: int
    effect: Ints  # (rows,), counted from the first of the rest
    share: Floats | float
    cell: Ints  # (rows,)


class Blocks(NamedTuple):
    """A symmetric matrix on the pattern."""

    first: Floats  # (first's dimensions, the same, its units)
    between: Floats  # (first's dimensions, cells)
    rest: Floats  # dense


def product(left: Any, right: Any) -> Floats:
    """``left @ right`` as a dense matrix, a band of rows at a time."""
    found = np.empty((left.shape[0], right.shape[1]))

    def fill(start: int) -> None:
        if sparse.issparse(right):
            (left[start : start + _BAND] @ right).toarray(out=found[start : start + _BAND])
        else:
            np.matmul(left[start : start + _BAND], right, out=found[start : start + _BAND])

    list(map_blocks(fill, range(0, len(found), _BAND)))
    return found


class Pattern:
    """For rows that lie in these ``units`` of the problem's last level."""

    def __init__(self, problem: Problem, units: Ints) -> None:
        self.problem, self.units, self.n_rows = problem, units, len(units)
        self.dimension_levels = levels = problem.structure.dimension_levels
        self.members = {
            level: problem.members(units, level) for level in np.unique(levels).tolist()
        }
        #: The first grouping's level; -1 if every grouping has multiple membership.
        self.level = problem.largest_grouping
        self.first = np.flatnonzero(levels == self.level)  # its dimensions
        self.n_units, self.unit = 1, np.zeros(len(units), dtype=int)
        self.first_share: Floats | float = 1.0
        if len(self.first):
            ((self.unit, self.first_share),) = self.members[self.level]
            self.n_units = problem.levels[self.level].size
        order = np.argsort(np.where(levels == self.level, -1, levels), kind="stable")
        sizes = np.array([problem.levels[level].size for level in levels[order]], dtype=int)
        #: Where each dimension's effects start.
        self.starts = (np.cumsum(sizes) - sizes)[np.argsort(order)]
        self.size, self.n_first = int(sizes.sum()), len(self.first) * self.n_units
        self.n_rest = self.size - self.n_first

        slots = [
            (int(dimension), self.starts[dimension] - self.n_first + unit, share)
            for dimension in order[len(self.first) :]
            for unit, share in self.members[levels[dimension]]
        ]
        keys = np.array([self.unit.astype(int) * self.n_rest + effect for _, effect, _ in slots])
        cells, examples = distinct(keys.ravel()) if slots else (np.arange(0), np.arange(0))
        own = cells.reshape(len(slots), len(units))
        self.slots = [Slot(*slot, cell) for slot, cell in zip(slots, own, strict=True)]
        self.cell_unit, self.cell_effect = np.divmod(
            keys.ravel()[examples].astype(int), max(self.n_rest, 1)
        )
        self.dense = len(examples) >= _DENSE_FILL * self.n_units * self.n_rest

    def of_level(self, effects: Floats, level: int) -> Floats:
        """(..., the level's dimensions, its units), from (..., effects)."""
        return effects[..., self.places(level)]

    def places(self, level: int) -> Ints:
        """(the level's dimensions, its units): their places among the effects."""
        starts = self.starts[self.dimension_levels == level]
        return starts[:, None] + np.arange(self.problem.levels[level].size)

    @cached_property
    def selectors(self) -> list[sparse.csr_array]:
        """For each dimension, (rows, effects): what makes each row's own ``u``."""
        found = []
        for start, level in zip(self.starts, self.dimension_levels, strict=True):
            members = self.members[level]
            effects = np.column_stack([start + unit for unit, _ in members])
            shares = np.column_stack([np.broadcast_to(own, self.n_rows) for _, own in members])
            edges = np.arange(self.n_rows + 1) * len(members)
            shape = self.n_rows, self.size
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
        pairs = list(zip(self.selectors, slopes, strict=True))
        values = np.hstack([own.data.reshape(self.n_rows, -1) * z[:, None] for own, z in pairs])
        edges = np.arange(self.n_rows + 1) * values.shape[1]
        return sparse.csr_array((values.ravel(), self._effects, edges), (self.n_rows, self.size))

    @cached_property
    def _effects(self) -> Ints:
        return np.hstack([own.indices.reshape(self.n_rows, -1) for own in self.selectors]).ravel()

    def products(self, left: dict[int, Floats], right: Floats) -> Blocks:
        """``L'R + R'L`` for two sets of slopes. ``left`` lists the dimensions that it has."""
        count, cells, size = len(self.first), len(self.cell_unit), self.n_rest
        first, between = np.zeros((count, count, self.n_units)), np.zeros((count, cells))
        rest = np.zeros((size, size))
        on_first = right[self.first] * self.first_share
        on_rest = [right[slot.dimension] * slot.share for slot in self.slots]
        for place, dimension in enumerate(self.first.tolist()):
            if dimension in left:
                own = left[dimension] * self.first_share
                for other, slope in enumerate(on_first):
                    first[place, other] = np.bincount(self.unit, own * slope, self.n_units)
                for slot, slope in zip(self.slots, on_rest, strict=True):
                    between[place] += np.bincount(slot.cell, own * slope, cells)
        for slot in self.slots:
            if slot.dimension in left:
                own, start = left[slot.dimension] * slot.share, slot.effect * size
                for place, slope in enumerate(on_first):
                    between[place] += np.bincount(slot.cell, own * slope, cells)
                for partner, slope in zip(self.slots, on_rest, strict=True):
                    np.add.at(rest.reshape(-1), start + partner.effect, own * slope)
        return Blocks(first + first.swapaxes(0, 1), between, rest + rest.T)

    def times_blocks(self, blocks: Floats, between: Floats) -> Floats:
        """A block-diagonal matrix of the first grouping, times values on the cells."""
        return np.einsum("abc,bc->ac", np.take(blocks, self.cell_unit, axis=2), between)

    def as_matrix(self, between: Floats) -> Any:
        """(effects, rest) for some of the first's dimensions, dense or sparse."""
        shape = len(between) * self.n_units, self.n_rest
        if not self.dense:
            columns, edges = self._compressed
            parts = between.ravel(), columns[: between.size], edges[: shape[0] + 1]
            return sparse.csr_array(parts, shape)
        matrix = np.zeros((len(between), self.n_units, self.n_rest))
        matrix[:, self.cell_unit, self.cell_effect] = between
        return matrix.reshape(shape)

    def gram(self, left: Floats, right: Floats) -> Floats:
        """``L'R`` for two sets of values on the cells: (rest, rest)."""
        first, second = self.as_matrix(left).T, self.as_matrix(right)
        return product(first if self.dense else first.tocsr(), second)

    def times_dense(self, between: Floats, dense: Floats) -> Floats:
        """Values on the cells times a (rest, rest) matrix, on the cells only."""
        matrix, shape = self.as_matrix(between), (len(between), self.n_units)
        if self.dense:
            whole = product(matrix, dense).reshape(*shape, self.n_rest)
            return whole[:, self.cell_unit, self.cell_effect]
        found = np.empty_like(between)

        def fill(places: tuple[int, Ints, Ints, Ints]) -> None:
            start, cells, units, columns = places
            strip = np.ascontiguousarray(dense[:, start : start + _COLUMNS])
            found[:, cells] = (matrix @ strip).reshape(*shape, strip.shape[1])[:, units, columns]

        list(map_blocks(fill, self._strips))
        return found

    @cached_property
    def _compressed(self) -> tuple[Ints, Ints]:
        counts = np.tile(np.bincount(self.cell_unit, minlength=self.n_units), len(self.first))
        columns = np.tile(self.cell_effect, len(self.first))
        return columns.astype(np.int32), np.append(0, np.cumsum(counts)).astype(np.int32)

    @cached_property
    def _strips(self) -> list[tuple[int, Ints, Ints, Ints]]:
        strip, column = np.divmod(self.cell_effect, _COLUMNS)
        order = np.argsort(strip.astype(np.int16), kind="stable")
        return [
            (number * _COLUMNS, cells, self.cell_unit[cells], column[cells])
            for number, cells in enumerate(np.split(order, np.cumsum(np.bincount(strip))[:-1]))
        ]
