"""Evaluated factors, from which design matrices are built for just the rows that need them."""

from collections.abc import Iterable, Sequence
from math import isqrt
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.design.columns import Rows, categorise, compact, representatives
from lvmodels.design.limits import MAX_DESIGN_CELLS
from lvmodels.design.regressors import Part

ITEM = "<item>"  # the key of long data's response numbers
Product = tuple[Part, ...]

_FEW_ROWS = 2_000


class Patterns(NamedTuple):
    """Rows with equal values."""

    of_row: Ints
    examples: Ints  # a row of each pattern


class Values:
    """Each formula factor's values on the used rows, by the factor's code."""

    def __init__(self, arrays: dict[str, Floats], size: int) -> None:
        self.arrays = arrays
        self.rows = np.arange(size)
        self._patterns: dict[frozenset[str], Patterns | None] = {}

    def matrix(self, products: Sequence[Product], rows: Rows) -> Floats:
        size = len(self.rows[rows]) if isinstance(rows, slice) else len(rows)
        if size * len(products) > MAX_DESIGN_CELLS:
            raise ValueError(
                f"The design would have {size:,} distinct rows and {len(products):,} columns; the "
                f"limit is {MAX_DESIGN_CELLS:,} cells. Use fewer columns, or replace a factor "
                "with many levels by a random effect."
            )
        chosen = {key: self.arrays[key][rows] for key in factors_of(products)}
        matrix = np.empty((len(products), size))
        for out, parts in zip(matrix, products, strict=True):
            out[:] = _part_values(parts[0], chosen) if parts else 1
            for part in parts[1:]:
                out *= _part_values(part, chosen)
        return matrix.T

    def patterns(self, keys: Iterable[str]) -> Patterns | None:
        """The distinct combinations of these factors, unless most rows have their own."""
        wanted = frozenset(keys)
        if wanted not in self._patterns:
            arrays = [self.arrays[key] for key in sorted(wanted)]
            vectors = [vector for array in arrays for vector in np.atleast_2d(array.T)]
            self._patterns[wanted] = _patterns(vectors, len(self.rows))
        return self._patterns[wanted]

    def distinct(self, keys: Iterable[str], rows: Rows) -> tuple[Rows, Ints | None]:
        """Rows that stand for these, and which stands for each (None: itself)."""
        patterns = self.patterns(keys)
        if patterns is None:
            return rows, None
        if isinstance(rows, slice):
            return patterns.examples, patterns.of_row
        of_row, present = compact(patterns.of_row[rows], len(patterns.examples))
        return patterns.examples[present], of_row


def factors_of(products: Iterable[Product]) -> set[str]:
    return {part.factor for parts in products for part in parts}


def _part_values(part: Part, arrays: dict[str, Floats]) -> Floats:
    values = arrays[part.factor]
    if part.coding is not None:
        return part.coding[values]
    return values if values.ndim == 1 else values[:, part.position]


def _patterns(vectors: list[Floats], size: int) -> Patterns | None:
    if not vectors:
        return Patterns(np.zeros(size, dtype=np.intp), np.zeros(min(size, 1), dtype=np.intp))
    if size > _FEW_ROWS and not _repeats_often(vectors, size):
        return None
    codes, count = None, 1
    for vector in vectors:
        own, levels, *_ = categorise(vector)
        if codes is None:
            codes, count = own, len(levels)
        else:
            codes, present = compact(codes * len(levels) + own, count * len(levels))
            count = len(present)
        if count == size:
            return None
    assert codes is not None
    return Patterns(codes, representatives(codes, count))


def _repeats_often(vectors: list[Floats], size: int) -> bool:
    """Whether a sample suggests three rows or more to a pattern. Only speed depends on it."""
    rng = np.random.default_rng(0)
    sample = rng.choice(size, 6 * isqrt(size), replace=False)
    mixed = sum(rng.random() * vector[sample] for vector in vectors)
    # With r rows to a pattern, about 18 (r - 1) of these rows repeat another.
    return len(sample) - len(np.unique(mixed)) >= 36
