"""Eliminating the first effects, one stage at a time and all its units at once.

A stage has the diagonal ``d``, and the entries ``a`` with all that comes later, which make ``E``.
With ``l = a / d``, and ``C`` for the inverse of what is left::

    E becomes E - l' a,      inv(H) = [1 / d + l C l'   -l C]
                                      [-C l'              C  ]

Of ``l C`` only the pattern is needed, and that needs only the pattern of ``C`` (Takahashi, Fagan
and Chen 1973). Matrices on the pattern may have leading axes.
"""

from functools import cached_property

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.integrate.sparse.pattern import Pattern

#: Views of a stage's entries, by the later stage; its cells come after the last.
Row = dict[int, Floats]


class Stages:
    """Eliminates them from ``I + matrix``, which it leaves as `eliminate` does."""

    def __init__(self, pattern: Pattern, matrix: Floats) -> None:
        self.pattern, self.count = pattern, pattern.n_stages
        self._tiers = [tier for tier in pattern.tiers for _ in tier.stages]
        #: On the pattern: ``d`` on the diagonal, and ``l`` beside it.
        self.factor = np.empty(pattern.rest.start)
        self._factor, rows = self.rows(self.factor), self.rows(matrix)
        for a, own in enumerate(self._factor):
            rows[a][a] += 1
            own[a][:] = rows[a][a]
            for b in self.later(a):
                np.divide(rows[a][b], self._beside(a, b, own[a]), out=own[b])
            self.eliminate(rows, a)
        self.pivots = np.concatenate([[], *(own[a] for a, own in enumerate(self._factor))])

    def rows(self, matrix: Floats) -> list[Row]:
        return [{b: matrix[..., span] for b, span in own.items()} for own in self.pattern.spans]

    def later(self, a: int) -> range:
        return range(a + 1, self.count + 1)

    def eliminate(self, rows: list[Row], a: int) -> None:
        """Takes ``h' l + l' h`` off the later stages, and leaves ``h = a - d l / 2`` for ``a``.

        For the matrix itself that is ``l' a``, and for a change in it, the change in ``l' a``.
        """
        half, ratios = rows[a], self._factor[a]
        for b in self.later(a):
            half[b] -= self._beside(a, b, half[a] / 2) * ratios[b]
        for b in range(a + 1, self.count):
            for c in range(b, self.count + 1):
                term = self._beside(a, c, half[b]) * ratios[c]
                term += self._beside(a, c, ratios[b]) * half[c]
                rows[b][c] -= _sums(self._holders(a, b, c), term, rows[b][c].shape[-1])

    def invert(self, covariance: Floats, products: Floats) -> None:
        """Fills in the stages' entries of ``inv(H)``, given ``l C`` from the cells alone."""
        rows, spread = self.rows(covariance), self.rows(products)
        for a, own in reversed(list(enumerate(self._factor))):
            self._add_later(a, own, rows, spread[a])
            rows[a][a][:] = 1 / own[a] + self._dot(a, own, spread[a])
            for b in self.later(a):
                np.negative(spread[a][b], out=rows[a][b])

    def off_diagonals(self, eliminated: Floats) -> Floats:
        """``a - d l``, for changes whose stages have been eliminated."""
        found = eliminated.copy()
        for a, own in enumerate(self.rows(found)):
            for b in self.later(a):
                own[b] -= self._beside(a, b, own[a] / 2) * self._factor[a][b]
        return found

    def weigh(self, changes: Floats, covariance: Floats, products: Floats) -> None:
        """Turns ``products`` into what, times another eliminated change, gives the stages' terms.

        ``changes`` are `off_diagonals`, with their ``products`` as in `invert`. A stage's term of
        ``trace(inv(H) H_i inv(H) H_j)`` is::

            d_i d_j / d**2 + 2 (a_i - d_i l) C (a_j - d_j l)' / d
        """
        rows = self.rows(covariance)
        for a, (own, found) in enumerate(zip(self.rows(changes), self.rows(products), strict=True)):
            pivots = self._factor[a][a]
            self._add_later(a, own, rows, found)
            for b in self.later(a):
                found[b] *= self._beside(a, b, 2 / pivots)
            found[a][:] = own[a] / pivots**2 - self._dot(a, self._factor[a], found) / 2

    def _add_later(self, a: int, row: Row, covariance: list[Row], found: Row) -> None:
        """Adds the terms of ``row @ C`` that involve a later stage."""
        cells, tier = self.count, self._tiers[a]
        for b in range(a + 1, cells):
            for c in range(b, cells + 1):
                holders, own = self._holders(a, b, c), covariance[b][c]
                own = own if holders is None else own.take(holders)
                found[c] += self._beside(a, c, row[b]) * own
                if c != b:
                    found[b] += _sums(
                        tier.cell_unit if c == cells else None, row[c] * own, tier.size
                    )

    def _dot(self, a: int, one: Row, other: Row) -> Floats:
        """By unit."""
        tier, cells = self._tiers[a], self.count
        found = _sums(tier.cell_unit, one[cells] * other[cells], tier.size)
        return sum((one[b] * other[b] for b in range(a + 1, cells)), found)

    def _beside(self, a: int, b: int, by_unit: Floats) -> Floats:
        """A figure for each of ``a``'s units, beside its entries with ``b``."""
        return by_unit.take(self._tiers[a].cell_unit, axis=-1) if b == self.count else by_unit

    def _holders(self, a: int, b: int, c: int) -> Ints | None:
        """The entry of ``b`` with ``c`` that holds each of ``a``'s; None within one grouping."""
        both = self.pattern.holders.get((self._tiers[a].level, self._tiers[b].level))
        return None if both is None else both[c == self.count]

    # ---- Solving, in place and for (effects, columns)

    def forward(self, right: Floats) -> None:
        rows = [right[effects].T for effects in self._effects]
        for a, own in enumerate(self._factor):
            for b in range(a + 1, self.count):
                rows[b] -= _sums(self._holders(a, b, b), own[b] * rows[a], rows[b].shape[-1])

    def backward(self, right: Floats) -> None:
        rows = [right[effects].T for effects in self._effects]
        for a, own in reversed(list(enumerate(self._factor))):
            for b in range(a + 1, self.count):
                holders = self._holders(a, b, b)
                rows[a] -= own[b] * (rows[b] if holders is None else rows[b][:, holders])

    @cached_property
    def _effects(self) -> list[slice]:
        stops = np.cumsum([tier.size for tier in self._tiers])
        return [
            slice(stop - tier.size, stop) for tier, stop in zip(self._tiers, stops, strict=True)
        ]


def _sums(index: Ints | None, values: Floats, size: int) -> Floats:
    """Along the last axis, into ``size`` places; with no index, the values themselves."""
    if index is None:
        return values
    if values.ndim == 1:
        return np.bincount(index, values, size)
    return np.reshape([np.bincount(index, own, size) for own in values], (-1, size))
