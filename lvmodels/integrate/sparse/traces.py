"""The traces in the second derivatives of ``log(det(H))``, without a second dense block.

``trace(inv(H) H_i inv(H) H_j)`` is a term for each stage, plus ``trace(C S_i C S_j)`` for each
block of the rest. There ``C`` is the inverse, and ``S_i`` the change in the Schur complement.
"""

from collections.abc import Iterator
from itertools import combinations_with_replacement, product

import numpy as np
from scipy import sparse

from lvmodels.arrays import Floats, Ints
from lvmodels.integrate.sparse.dense import in_threads
from lvmodels.integrate.sparse.system import System
from lvmodels.parallel import map_blocks

# Numbers that may be held at once: so many (32 MB), or for each entry of the pattern, or this share
# of a dense block, whichever is most.
_HELD, _HELD_PER_ENTRY, _HELD_SHARE = 4_000_000, 16, 0.25
# Numbers in a batch of changes: small ones share the calls, and large ones stay in the cache.
_BATCH = 100_000
# Where the data explain less of an effect's variance, ``I - inv(H)`` keeps under ten digits.
_LEAST_EXPLAINED = 1e-6
# Multiplications of a dense product in the time that a sparse one takes for one.
_DENSE_GAIN = 200


def trace_products(system: System, changes: list[dict[int, Floats]]) -> Floats:
    """``trace(inv(H) H_i inv(H) H_j)``, where ``H_i`` comes from a change in the slopes.

    Each change lists the dimensions that it has.
    """
    pattern, weighted = system.pattern, system.slopes * system.weights
    matrices = np.empty((len(changes), pattern.n_entries))
    for matrix, change in zip(matrices, changes, strict=True):
        matrix[:] = pattern.products(change, weighted)
    return _traces(system, matrices, np.empty((0, pattern.size), dtype=int))


def trace_mixings(system: System, mixings: Floats) -> tuple[Floats, Floats] | None:
    """``trace(E_i' P E_j)`` and ``trace(S_i P S_j P)``, for ``P = I - inv(H)``, ``S = E + E'``.

    Each (dimensions, dimensions) ``E_i`` mixes the effects within each unit. This is None where it
    would lose its digits.
    """
    pattern, levels = system.pattern, system.pattern.dimension_levels
    linear, products = np.zeros((2, len(mixings), len(mixings)))
    symmetric, weights = mixings + mixings.swapaxes(1, 2), []
    for level in pattern.ordering.first + pattern.ordering.rest:
        dimensions = np.flatnonzero(levels == level)
        own, both = (each[:, dimensions[:, None], dimensions] for each in (mixings, symmetric))
        identity, covariance = np.eye(len(dimensions)), system.unit_covariance(level).mean(axis=2)
        explained, used = identity - covariance, own.any(axis=(0, 1))
        if np.linalg.eigvalsh(explained[used][:, used]).min(initial=1) < _LEAST_EXPLAINED:
            return None
        size = pattern.problem.levels[level].size
        linear += size * np.einsum("iad,ab,jbd->ij", own, explained, own)
        products += size * np.einsum("iad,ab,jbd->ij", both, identity - 2 * covariance, both)
        weights += [both[:, a, b] for a, b in _pairs(range(len(dimensions)))]

    # Every S is a sum of matrices that each swap two dimensions of a level and drop the others.
    spans = [pattern.spans[a][b] for tier in pattern.tiers for a, b in _pairs(tier.stages)]
    of_first = np.zeros((len(spans), pattern.n_entries))
    for matrix, span in zip(of_first, spans, strict=True):
        matrix[span] = 1
    swapped = [pair for level in pattern.ordering.rest for pair in _pairs(pattern.places(level))]
    of_rest = np.full((len(swapped), pattern.size), -1)
    for partner, (one, other) in zip(of_rest, swapped, strict=True):
        partner[one], partner[other] = other, one
    parts = np.array(weights)
    return linear, products + parts.T @ _traces(system, of_first, of_rest) @ parts


def _pairs(items: range | Ints) -> Iterator[tuple[int, int]]:
    return combinations_with_replacement(items, 2)


def _traces(system: System, matrices: Floats, swaps: Ints) -> Floats:
    """For changes on the pattern, which are overwritten, and then for swaps within the rest.

    A swap is (effects,): the column of the 1 in each row of ``H_i``, or -1.
    """
    stages, covariance, count = system.stages, system.covariance, len(matrices)
    found, rows = np.zeros((count + len(swaps),) * 2), stages.rows(matrices)
    for stage in range(stages.count):
        stages.eliminate(rows, stage)
    first, batch = matrices[:, : len(stages.factor)], 1 + _BATCH // len(covariance)
    for start in range(0, count, batch):
        changes = stages.off_diagonals(first[start : start + batch])
        weighed = system.times_inverses(changes)
        stages.weigh(changes, covariance, weighed)
        found[start : start + len(changes), :count] = weighed @ first.T
    for number in range(len(system.factors)):
        found += _BlockTraces(system, number, matrices, swaps).total()
    return (found + found.T) / 2


class _BlockTraces:
    """``trace(C S_i C S_j)``, from the tiles of ``S_i C``. It holds some rows of each ``S_i``."""

    def __init__(self, system: System, number: int, matrices: Floats, swaps: Ints) -> None:
        self._system, self._number, self._matrices = system, number, matrices
        self._factor, block = system.factors[number], system.pattern.blocks[number]
        self._size, self._swaps = block.size, swaps[:, block.effects] - block.effects.start
        pattern = system.pattern
        own = slice(*pattern.stored.searchsorted([block.storage.start, block.storage.stop]))
        self._values = matrices[:, pattern.rest][:, own]
        self._entries = np.divmod(pattern.stored[own] - block.storage.start, block.size)

    def total(self) -> Floats:
        tiles, needed = self._factor.tiles, len(self._matrices) * self._size**2
        held = max(_HELD, _HELD_PER_ENTRY * self._matrices.shape[1], _HELD_SHARE * self._size**2)
        step = len(tiles) if needed <= held else max(1, int(len(tiles) * held / needed / 2))
        bands = [tiles[start : start + step] for start in range(0, len(tiles), step)]
        found = np.zeros((len(self._matrices) + len(self._swaps),) * 2)
        for number, band in enumerate(bands):
            rows = self._rows(band)
            found += sum(map_blocks(self._term, [*combinations_with_replacement(rows, 2)]))
            for later in bands[number + 1 :]:
                found += sum(map_blocks(self._term, [*product(rows, self._rows(later))]))
        return found

    def _rows(self, tiles: list[slice]) -> list[tuple[slice, Floats]]:
        """Each of these tiles, with its (changes, rows, block) of ``S``."""
        start, stop, system = tiles[0].start, tiles[-1].stop, self._system
        rows = np.zeros((len(self._matrices), stop - start, self._size))
        is_whole, factor = stop - start == self._size, system.stages.factor
        for coupling, halves, ratios in system.on_cells(self._number, self._matrices, factor):
            for out, half in zip(rows, halves, strict=True):
                used = half.any(axis=1)  # a change seldom reaches the stages before its own
                left, right = (
                    np.vstack([half[used], ratios[used]]),
                    np.vstack([ratios[used], half[used]]),
                )
                if is_whole:
                    coupling.subtract_gram(out, left, right)
                else:
                    coupling.subtract_rows(out, left, right, start)

        def mirror(tile: slice) -> None:
            corner = np.triu(rows[:, tile, tile])
            rows[:, tile, tile] = corner + np.triu(corner, 1).swapaxes(1, 2)
            rows[:, tile.stop :, tile] = rows[:, tile, tile.stop :].swapaxes(1, 2)

        in_threads(mirror, tiles * is_whole)
        upper, lower = self._entries
        for row, column, wanted in (upper, lower, True), (lower, upper, upper != lower):
            inside = np.flatnonzero((start <= row) & (row < stop) & wanted)
            rows[:, row[inside] - start, column[inside]] += self._values[:, inside]
        return [(tile, rows[:, tile.start - start : tile.stop - start]) for tile in tiles]

    def _term(self, pair: tuple[tuple[slice, Floats], tuple[slice, Floats]]) -> Floats:
        """That of a tile on or above the diagonal, and of its mirror image."""
        (one, of_one), (other, of_other) = pair
        inverse = self._factor.block[one, other]
        left = right = self._tile(one, of_one, other, inverse)
        if one != other:
            right = self._tile(other, of_other, one, inverse.T)
        found = left.reshape(len(left), -1) @ right.swapaxes(1, 2).reshape(len(left), -1).T
        return found if one == other else found + found.T

    def _tile(self, tile: slice, rows: Floats, columns: slice, inverse: Floats) -> Floats:
        """(changes and swaps, rows, columns): that of each ``S C``."""
        found = np.zeros((len(rows) + len(self._swaps), *inverse.shape))
        for out, own in zip(found, rows, strict=False):
            out[:] = self._factor.times_inverse(own, columns)
        swap, row = np.nonzero(self._swaps[:, tile] >= 0)
        found[len(rows) + swap, row] = inverse[self._swaps[swap, tile.start + row] - tile.start]
        return found


def trace_precision(system: System, left: sparse.csr_array, right: sparse.csr_array) -> float:
    """``trace(left' inv(V) right)``, where ``V = inv(W) + Z Z'``."""
    pattern, count, weights = (
        system.pattern,
        system.pattern.n_first,
        sparse.diags_array(system.weights),
    )
    total = left.multiply(weights @ right).sum()
    sides = [sparse.csc_array(system.transposed @ (weights @ side)) for side in (left, right)]
    used = np.flatnonzero(np.diff(sides[0].indptr))
    width = max(1, _HELD // max([1, *(block.size for block in pattern.blocks)]))
    for start in range(0, len(used), width):
        one, other = (system.eliminated(side[:, used[start : start + width]]) for side in sides)
        total -= one[:count].multiply(other[:count]).sum(axis=1) @ (1 / system.stages.pivots)
        for block, factor in zip(pattern.blocks, system.factors, strict=True):
            own, partner = (sparse.csc_array(side[block.effects]) for side in (one, other))
            sizes = np.diff(own.indptr).astype(float)
            present = np.flatnonzero(sizes)
            if _DENSE_GAIN * (sizes @ sizes) > len(present) * block.size**2:
                dense = [side[:, present].toarray() for side in (own, partner)]
                in_threads(factor.forward, dense)
                total -= np.vdot(*dense)
            else:
                pairs = sparse.coo_array(own @ partner.T)
                ends = (block.effects.start + end for end in (pairs.row, pairs.col))
                total -= pairs.data @ system.inverses[pattern.stored_at(*ends)]
    return float(total)
