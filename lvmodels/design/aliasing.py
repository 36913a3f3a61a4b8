"""Finding design columns that are linear combinations of earlier ones."""

from collections.abc import Sequence

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.design.columns import Rows, representatives
from lvmodels.design.values import Product, Values, factors_of

# What a column must add to the earlier ones. Measuring against its spread keeps the verdict free
# of units and centring; the bound on its size is the rounding in computing that.
_OF_SPREAD = 1e-7
_OF_SIZE = 1e-13
_BLOCK_CELLS = 2_000_000


def independent(
    values: Values, products: Sequence[Product], rows: Rows, against: Ints | None = None
) -> Bools:
    """Which columns add something to those before them, on these rows.

    ``against`` gives each row another row to subtract, or -1: only differences count in a choice.
    """
    # Repeats, and a constant in choice sets, are settled without a pass over every row.
    first = {parts: number for number, parts in reversed(list(enumerate(products)))}
    if against is not None and against[rows].min() >= 0:
        first.pop((), None)
    numbers = sorted(first.values())
    kept = np.zeros(len(products), dtype=bool)
    kept[numbers] = True
    if factors_of(first):
        kept[numbers] = _independent(values, [products[k] for k in numbers], rows, against)
    return kept


def combinations(
    values: Values, products: Sequence[Product], kept: Bools, rows: Rows, against: Ints | None
) -> Floats:
    """(kept, others): each column that `independent` left out, in terms of those that it kept."""
    if against is None:
        rows, _ = values.distinct(factors_of(products), rows)
    columns = _reduced(values, products, values.rows[rows], against)[:, 1:]
    sizes = np.linalg.norm(columns, axis=0)
    sizes[sizes == 0] = 1
    columns = columns / sizes
    shares = np.linalg.lstsq(columns[:, kept], columns[:, ~kept], rcond=None)[0]
    shares[np.abs(shares) < _OF_SPREAD] = 0
    return np.asarray(shares * sizes[~kept] / sizes[kept, None])


def _independent(
    values: Values, products: Sequence[Product], rows: Rows, against: Ints | None
) -> Bools:
    if against is None:
        rows, _ = values.distinct(factors_of(products), rows)
    positions = values.rows[rows]
    enough = 500 + 4 * len(products)
    if len(positions) > 4 * enough:
        # Columns that are independent on some rows are independent on all.
        sample = [positions[:: len(positions) // enough]]
        coded = {
            p.factor: len(p.coding) for parts in products for p in parts if p.coding is not None
        }
        for key, count in coded.items():
            sample.append(positions[representatives(values.arrays[key][rows], count)])
        kept = _independent_on(values, products, np.concatenate(sample), against)
        if kept.all():
            return kept
    return _independent_on(values, products, positions, against)


def _reduced(
    values: Values, products: Sequence[Product], rows: Ints, against: Ints | None
) -> Floats:
    """The QR factor of a constant and the columns; it gives their spread without cancellation."""
    triangle = np.empty((0, 1 + len(products)))
    step = max(_BLOCK_CELLS // (1 + len(products)), 2 * len(products))
    for start in range(0, len(rows), step):
        chosen = rows[start : start + step]
        block = values.matrix([(), *products], chosen)
        if against is not None:
            paired = against[chosen] >= 0
            block[paired, 1:] -= values.matrix(products, against[chosen][paired])
        triangle = _triangle(np.vstack([triangle, block]) if start else block)
    return triangle


def _independent_on(
    values: Values, products: Sequence[Product], rows: Ints, against: Ints | None
) -> Bools:
    columns = _reduced(values, products, rows, against)[:, 1:]
    least = _OF_SPREAD * np.linalg.norm(columns[1:], axis=0)
    least += _OF_SIZE * np.linalg.norm(columns, axis=0)
    diagonal = np.abs(_triangle(columns).diagonal())
    if len(diagonal) == len(products) and (diagonal > least).all():
        return np.ones(len(products), dtype=bool)
    return _sweep(columns, least)


def _triangle(matrix: Floats) -> Floats:
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def _sweep(columns: Floats, least: Floats) -> Bools:
    """Gram-Schmidt in order, passing over the columns that add too little."""
    basis = np.empty((columns.shape[1], len(columns)))
    kept = np.zeros(columns.shape[1], dtype=bool)
    for number, residual in enumerate(columns.T):
        earlier = basis[: np.count_nonzero(kept)]
        for _ in range(2):
            residual = residual - (earlier @ residual) @ earlier
        length = np.linalg.norm(residual)
        if length > least[number]:
            basis[len(earlier)] = residual / length
            kept[number] = True
    return kept
