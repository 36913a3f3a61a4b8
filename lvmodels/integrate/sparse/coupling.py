"""Products of the matrix that couples an eliminated grouping with one dense block.

Its entries lie in *cells*: a unit of the grouping and an effect of the block that share a row.
Values on the cells are (dimensions, cells), and make a (dimensions * units, block) matrix.
"""

from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lvmodels.arrays import Floats, Ints, even_parts, stable_order
from lvmodels.integrate.sparse.dense import Cholesky, in_threads
from lvmodels.parallel import map_blocks

# Where more than this share of all cells occur, or there are so few, dense products are faster.
_DENSE_FILL, _FEW_CELLS = 0.08, 20_000
# Rows of the dense block in one thread's share of a product.
_BAND = 192
# Pairs of cells: the least in one thread's share, and the most that are kept (64 MB).
_LEAST_PAIRS, _MOST_KEPT = 250_000, 4_000_000
# Entries of the block that take as long to pass over as one pair.
_ENTRIES_PER_PAIR = 8
# The multiplications of a dense product, and the pairs, in a unit of `Integrator.work`.
DENSE_RATE, _PAIR_RATE = 800, 3


class _Pairs(NamedTuple):
    """Some cells, each with the later cells of its unit, as the rows of a sparse matrix."""

    rows: slice  # of the block, which hold these cells' effects and no others
    cells: Ints
    partners: Ints
    edges: Ints
    places: Ints  # of each pair's two effects, in those rows when flattened


class Coupling:
    """``cells`` is a run of the grouping's, in the order of ``unit`` and then of ``column``."""

    def __init__(self, cells: slice, unit: Ints, column: Ints, size: int, places: Ints) -> None:
        is_new = np.diff(unit, prepend=-1) > 0
        self.cells, self._size = cells, size
        self._row, self._column = np.cumsum(is_new) - 1, column
        self._edges = np.append(np.flatnonzero(is_new), len(unit))
        #: The effect in each row of a `matrix`.
        self.effects = places[:, unit[is_new]].ravel()
        self._n_units = len(self._edges) - 1
        self._is_dense = self._n_units * size <= max(len(unit) / _DENSE_FILL, _FEW_CELLS)
        self._n_pairs = int(np.square(np.diff(self._edges)).sum()) // 2
        self._kept: dict[int, _Pairs] = {}

    @property
    def work(self) -> float:
        """That of one `subtract_gram` and one `times_inverse`."""
        dense = 2 * self._n_units * self._size**2 / DENSE_RATE
        each = dense if self._is_dense else self._n_pairs / _PAIR_RATE
        return each * len(self.effects) / max(self._n_units, 1)

    def matrix(self, values: Floats) -> Any:
        """Dense or sparse."""
        shape = len(values) * self._n_units, self._size
        if not self._is_dense:
            columns = np.tile(self._column.astype(np.int32), len(values))
            edges = np.append(0, np.cumsum(np.tile(np.diff(self._edges), len(values))))
            return sparse.csr_array((values.ravel(), columns, edges.astype(np.int32)), shape)
        matrix = np.zeros((len(values), self._n_units * self._size))
        matrix[:, self._flat] = values
        return matrix.reshape(shape)

    def subtract_gram(self, block: Floats, left: Floats, right: Floats) -> None:
        """Takes ``left' right`` off the block's upper triangle, and perhaps off more."""
        if self._is_dense or self._n_pairs > _MOST_KEPT:
            self.subtract_rows(block, left, right, 0, upper=True)
            return

        def subtract(number: int) -> None:
            rows, cells, partners, edges, places = self._pairs(number)
            out = block[rows].ravel()
            for one, other in zip(left, right, strict=True):
                pairs = sparse.csc_array(
                    (other.take(partners), places, edges), (len(out), len(cells))
                )
                out -= pairs @ one[cells]

        in_threads(subtract, range(len(self._shares)))
        block.flat[:: self._size + 1] -= np.bincount(
            self._column, (left * right).sum(0), self._size
        )

    def subtract_rows(
        self, out: Floats, left: Floats, right: Floats, start: int, upper: bool = False
    ) -> None:
        """Takes the rows of ``left' right`` from ``start`` on off ``out``, or their upper part."""
        one, other = self.matrix(left).T, self.matrix(right)
        one = one if self._is_dense else one.tocsr()

        def subtract(row: int) -> None:
            own, skipped = out[row : row + _BAND], row if upper else 0
            band = one[start + row : start + row + len(own)]
            product = band @ (other[:, skipped:] if skipped else other)
            own[:, skipped:] -= product if self._is_dense else product.toarray()

        in_threads(subtract, range(0, len(out), _BAND))

    def times_inverse(self, values: Floats, factor: Cholesky) -> Floats:
        """The product with the block's inverse, on the cells only."""
        if self._is_dense:
            matrix = self.matrix(values)
            whole = np.hstack(
                [*map_blocks(lambda t: factor.times_inverse(matrix, t), factor.tiles)]
            )
            return whole.reshape(len(values), -1).take(self._flat, axis=1)
        columns = np.ascontiguousarray(values.T)

        def both_ways(number: int) -> Floats:
            rows, cells, partners, edges, places = self._pairs(number)
            shape = len(cells), len(columns)
            pairs = sparse.csr_array((factor.block[rows].take(places), partners, edges), shape)
            found = pairs.T @ columns[cells]
            found[cells] += pairs @ columns
            return found

        found = columns * factor.block.diagonal()[self._column, None]
        for part in map_blocks(both_ways, range(len(self._shares))):
            found += part
        return found.T

    @cached_property
    def _flat(self) -> Ints:
        return self._row * self._size + self._column

    @cached_property
    def _shares(self) -> list[tuple[Ints, Ints]]:
        """The cells in some rows of the block, and how many partners each has."""
        order = stable_order(self._column)
        counts, columns = self._edges[self._row[order] + 1] - order - 1, self._column[order]
        # A row's load is its pairs and a little for its length, which keeps a share's rows few.
        load = np.bincount(columns, counts) + self._size / _ENTRIES_PER_PAIR
        runs = even_parts(load, load.sum() // max(_LEAST_PAIRS, len(order)) + 1)
        edges = np.unique([*columns.searchsorted([run[0] for run in runs]), len(order)])
        return [(order[start:stop], counts[start:stop]) for start, stop in pairwise(edges)]

    def _pairs(self, number: int) -> _Pairs:
        if number in self._kept:
            return self._kept[number]
        cells, counts = self._shares[number]
        edges, row = np.append(0, np.cumsum(counts)), self._column[cells]
        partners = np.repeat(cells + 1 - edges[:-1], counts)
        partners += np.arange(len(partners))
        places = self._column.take(partners)
        places += np.repeat((row - row[0]) * self._size, counts)
        pairs = _Pairs(slice(row[0], row[-1] + 1), cells, partners, edges, places)
        if self._n_pairs <= _MOST_KEPT:
            self._kept[number] = pairs
        return pairs
