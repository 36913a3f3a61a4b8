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
        for number, tile in enumerate(tiles):
            before = block[tile, : tile.start]
            corner, failed = lapack.dpotrf((block[tile, tile] - before @ before.T).T, lower=True)
            if failed:
                raise np.linalg.LinAlgError("The matrix is not positive definite.")
            self._corners.append(corner)
            self._inverses.append(lapack.dtrtri(corner, lower=True)[0])
            in_threads(partial(self._fill_factor, tile), tiles[number + 1 :])
        self.diagonal = np.concatenate([corner.diagonal() for corner in self._corners])

    def _fill_factor(self, tile: slice, below: slice) -> None:
        block, done = self.block, slice(tile.start)
        left = block[tile, below] - block[tile, done] @ block[below, done].T
        np.matmul(left.T, self._inverses[-1].T, out=block[below, tile])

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
        """Puts the inverse ``C`` in the tiles on and above the diagonal, from the last row up."""
        for number, tile in reversed(list(enumerate(self.tiles))):
            inverse, later = self._inverses[number], self.tiles[number + 1 :]
            regression = -inverse.T @ self.block[tile.stop :, tile].T
            parts = map_blocks(partial(self._fill_inverse, tile, regression), later)
            self.block[tile, tile] = sum(parts, inverse.T @ inverse)

    def _fill_inverse(self, tile: slice, regression: Floats, other: slice) -> Floats:
        """Returns this tile's term of the one on the diagonal."""
        self.block[tile, other] = found = self.times_inverse(regression, other)
        return found @ regression[:, other.start - tile.stop : other.stop - tile.stop].T

    def times_inverse(self, left: Floats, tile: slice) -> Floats:
        """``left @ C[:, tile]`` once inverted. A narrow ``left`` meets the last rows of ``C``."""
        block, skipped = self.block, len(self.block) - left.shape[1]
        found = left[:, : tile.stop - skipped] @ block[skipped : tile.stop, tile]
        if tile.stop < len(block):
            found += left[:, tile.stop - skipped :] @ block[tile, tile.stop :].T
        return found
