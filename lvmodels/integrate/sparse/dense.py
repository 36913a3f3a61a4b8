"""A dense matrix, its Cholesky factor and its inverse, all in one square array.

The work goes by tiles, which threads share without changing the order of any sum.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
from scipy.linalg import lapack

from lvmodels.arrays import Floats
from lvmodels.parallel import map_blocks

Item = TypeVar("Item")


def in_threads(function: Callable[[Item], object], items: Sequence[Item]) -> None:
    list(map_blocks(function, items))


class Cholesky:
    """Reads the upper triangle of ``block``, and leaves ``L`` below the diagonal's tiles.

    Raises `numpy.linalg.LinAlgError` unless the matrix is positive definite.
    """

    def __init__(self, block: Floats, tiles: list[slice]) -> None:
        self.block, self.tiles = block, tiles
        self._corners: list[Floats] = []  # the tiles on the diagonal of L
        self._inverses: list[Floats] = []  # of those
        self._fill_corner(tiles[0])
        for number, tile in enumerate(tiles):
            in_threads(
                partial(self._fill_factor, tile, self._inverses[number]), tiles[number + 1 :]
            )
        self.diagonal = np.concatenate([corner.diagonal() for corner in self._corners])

    def _fill_corner(self, tile: slice) -> None:
        before = self.block[tile, : tile.start]
        corner, failed = lapack.dpotrf((self.block[tile, tile] - before @ before.T).T, lower=True)
        if failed:
            raise np.linalg.LinAlgError("The matrix is not positive definite.")
        self._corners.append(corner)
        self._inverses.append(lapack.dtrtri(corner, lower=True)[0])

    def _fill_factor(self, tile: slice, inverse: Floats, below: slice) -> None:
        block, done = self.block, slice(tile.start)
        left = block[tile, below] - block[tile, done] @ block[below, done].T
        np.matmul(left.T, inverse.T, out=block[below, tile])
        if below.start == tile.stop:  # while other threads finish the column
            self._fill_corner(below)

    def forward(self, right: Floats) -> None:
        """Multiplies (size, columns) by ``inv(L)``, in place."""
        for tile, corner in zip(self.tiles, self._corners, strict=True):
            own = right[tile] - self.block[tile, : tile.start] @ right[: tile.start]
            right[tile] = lapack.dtrtrs(corner, own, lower=True)[0]

    def backward(self, right: Floats) -> None:
        """The same by ``inv(L')``."""
        for tile, corner in zip(self.tiles[::-1], self._corners[::-1], strict=True):
            right[tile] = own = lapack.dtrtrs(corner, right[tile], lower=True, trans=1)[0]
            right[: tile.start] -= (own.T @ self.block[tile, : tile.start]).T

    def invert(self) -> None:
        """Puts the inverse ``C = U U'`` in the tiles on and above the diagonal, by way of ``U``."""
        numbers = range(len(self.tiles))
        in_threads(self._fill_root, numbers)
        # A row of tiles reads only those from its own on, so in this order it can be overwritten.
        for tile, row in zip(self.tiles, map_blocks(self._inverse_row, numbers), strict=True):
            self.block[tile, tile.start :] = row

    def _fill_root(self, number: int) -> None:
        """A row of tiles of ``U = inv(L')``."""
        block, tile = self.block, self.tiles[number]
        block[tile, tile] = self._inverses[number].T
        for later, inverse in [*zip(self.tiles, self._inverses, strict=True)][number + 1 :]:
            done = slice(tile.start, later.start)
            np.matmul(block[tile, done] @ block[later, done].T, -inverse.T, out=block[tile, later])

    def _inverse_row(self, number: int) -> Floats:
        block, tile, tiles = self.block, self.tiles[number], self.tiles[number:]
        return np.hstack([block[tile, k.start :] @ block[k, k.start :].T for k in tiles])

    def times_inverse(self, left: Floats, tile: slice) -> Floats:
        """``left @ C[:, tile]``, once inverted."""
        found = left[:, : tile.stop] @ self.block[: tile.stop, tile]
        if tile.stop < len(self.block):
            found += left[:, tile.stop :] @ self.block[tile, tile.stop :].T
        return found
