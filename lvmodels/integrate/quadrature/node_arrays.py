"""Products of arrays whose last two axes are nodes and units.

With little work in each unit, units lie last in memory, so that NumPy's inner loops are long.
With much, nodes lie last and each unit's product goes to BLAS. Shapes are the same either way.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from lvmodels.arrays import Floats


@dataclass(frozen=True)
class NodeArrays:
    """The order in memory, and the precision, of arrays over nodes and units."""

    nodes_last: bool
    dtype: DTypeLike = np.float64

    def cast(self, array: Floats) -> Floats:
        return array.astype(self.dtype, copy=False)

    def empty(self, *shape: int) -> Floats:
        if self.nodes_last:
            return np.empty((*shape[:-2], shape[-1], shape[-2]), self.dtype).swapaxes(-1, -2)
        return np.empty(shape, self.dtype)

    def full(self, values: Floats | float, *shape: int) -> Floats:
        array = self.empty(*shape)
        array[...] = values
        return array

    def flat(self, array: Floats) -> Floats:
        """Nodes and units as one axis, in the order of memory."""
        ordered = array.swapaxes(-1, -2) if self.nodes_last else array
        return ordered.reshape(*array.shape[:-2], array.shape[-2] * array.shape[-1])

    def combine(self, slopes: Floats, u: Floats) -> Floats:
        """(items, components, rows, units) by (components, nodes, units), summed over components.

        The result is (items, rows, nodes, units).
        """
        items, components, rows, units = slopes.shape
        out = self.empty(items, rows, *u.shape[1:])
        if self.nodes_last:
            left = np.ascontiguousarray(slopes.transpose(3, 0, 2, 1), self.dtype)
            merged = out.reshape(items * rows, *u.shape[1:]).transpose(2, 0, 1)
            np.matmul(
                left.reshape(units, items * rows, components), u.transpose(2, 0, 1), out=merged
            )
        else:
            np.einsum("gsnu,squ->gnqu", self.cast(slopes), u, out=out)
        return out

    def sum_rows(self, design: Floats, values: Floats) -> Floats:
        """(items, columns, rows, units) by (items, rows, nodes, units), summed over rows.

        The result is (columns, items, nodes, units).
        """
        items, columns, rows, _ = design.shape
        design = self.cast(design)
        out = self.empty(columns, items, *values.shape[2:])
        if rows == 1:
            np.multiply(design.swapaxes(0, 1), values[:, 0], out=out)
        elif self.nodes_last and values.shape[2] > 1:
            left = np.ascontiguousarray(design.transpose(3, 0, 1, 2))
            np.matmul(left, values.transpose(3, 0, 1, 2), out=out.transpose(3, 1, 0, 2))
        else:
            np.einsum("gknu,gnqu->kgqu", design, values, out=out)
        return out

    def sum_nodes(self, values: Floats, weights: Floats) -> Floats:
        """(items, rows, nodes, units) by (sets, nodes, units), summed over nodes.

        The result is (items, sets, rows, units).
        """
        items, rows, nodes, units = values.shape
        if nodes == 1:
            return values.swapaxes(1, 2) * weights.sum(axis=1)[:, None]
        if self.nodes_last:
            merged = values.reshape(items * rows, nodes, units)
            product = merged.transpose(2, 0, 1) @ weights.transpose(2, 1, 0)
            return np.ascontiguousarray(
                product.reshape(units, items, rows, -1).transpose(1, 3, 2, 0)
            )
        return np.einsum("gnqu,mqu->gmnu", values, weights)
