"""Finding design columns that are linear combinations of earlier ones, and leaving them out."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.linear_algebra import qr_triangle
from lvmodels.core.recentring import centring_advice
from lvmodels.data.columns import EVERY_ROW, Rows, representatives
from lvmodels.data.limits import check_parameters
from lvmodels.data.regressors import Product, Regressor, Values, factors_of
from lvmodels.data.sample import Sample

# What a column must add to the earlier ones. Measuring against its spread keeps the verdict free
# of units and centring; the bound on its size is the rounding in computing that.
_OF_SPREAD = 1e-7
_OF_SIZE = 1e-13
# A covariate is far from zero if its SD is under this share of its size.
_FAR = 0.01
# A power or product that could add under this share of its size may be lost in rounding.
_LOST = 1e-11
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
        triangle = qr_triangle(np.vstack([triangle, block]) if start else block)
    return triangle


def _independent_on(
    values: Values, products: Sequence[Product], rows: Ints, against: Ints | None
) -> Bools:
    columns = _reduced(values, products, rows, against)[:, 1:]
    spreads, sizes = np.linalg.norm(columns[1:], axis=0), np.linalg.norm(columns, axis=0)
    # The spread of an interaction or a power grows with the distance from the origin.
    single = np.array([len(parts) < 2 for parts in products]) & (spreads > _FAR * sizes)
    least = _OF_SPREAD * single * spreads + _OF_SIZE * sizes
    diagonal = np.abs(qr_triangle(columns).diagonal())
    if len(diagonal) == len(products) and (diagonal > least).all():
        return np.ones(len(products), dtype=bool)
    return _sweep(columns, least)


def _check_not_lost(values: Values, column: Regressor, rows: Rows) -> None:
    """A column that adds nothing only because of rounding must not be dropped as aliased."""
    share = 1.0
    for part in (part for part in column.parts if part.coding is None):
        own = values.matrix([(part,)], rows)
        if own.size and np.ptp(own) and (near := own.std() / np.abs(own).max()) < _FAR:
            # Any other function of a covariate is all but linear, and adds what a square does.
            powers = map(int, re.findall(r"\*\*\s*([1-9]\d*)", part.factor))
            degree = max(powers, default=1 if part.factor.isidentifier() else 2)
            share *= (near / degree) ** degree
    if share < _LOST:
        raise ValueError(
            f"The column {column.name!r} is so far from zero that floating point cannot tell it "
            f"from a combination of earlier columns. {centring_advice(None)}"
        )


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


Named = tuple[str, Regressor]  # a column, under the name of the parameter that it would have
# A column that the model has already, and how other parameters move to offset a unit of it.
Absorbed = tuple[Product, dict[str, float]]


class Direction(NamedTuple):
    """A change of parameters that leaves the likelihood as it is."""

    parameter: str  # of the aliased column
    moves: dict[str, float]


class Screen:
    """Decides from a sample, or repeats the decisions that were made from one."""

    def __init__(
        self, sample: Sample | None, omitted: Sequence[str] = (), directions: bool = False
    ) -> None:
        self._sample, self._directions = sample, directions
        self.flat: dict[str, list[Direction]] = {}  # if asked for: one for each copy of the aliased
        self.omitted = list(omitted)
        self.aliased: list[str] = []  # those that the user should hear of
        self._on_every_row: dict[tuple[Product, ...], Bools] = {}
        self._count = 0

    def keep(
        self,
        candidates: list[Named],
        responses: Sequence[int] | None = None,
        absorbed: Sequence[Absorbed] = (),
        within_sets: bool = False,
        stem: str = "",
        copies: Sequence[str] = ("",),
    ) -> list[Named]:
        """The candidates that add something, on these responses' rows, to ``absorbed``.

        With ``within_sets``, what is constant within a choice set adds nothing. A column has a
        parameter for each of ``copies``, which replaces the ``stem`` that starts its name.
        """
        self._count += len(candidates)
        check_parameters(self._count, "The model", "Use fewer columns, items or categories.")
        if self._sample is not None and candidates:
            columns = [*absorbed, *((one.parts, {name: -1.0}) for name, one in candidates)]
            products = tuple(product for product, _ in columns)
            rows = _rows(self._sample, responses)
            against = _first_alternatives(self._sample, responses) if within_sets else None
            kept = self._independent(self._sample, products, rows, against)
            for (name, regressor), stays in zip(candidates, kept[len(absorbed) :], strict=True):
                if not stays:
                    _check_not_lost(self._sample.values, regressor, rows)
                self.omitted += [] if stays else [name]
                self.aliased += [] if stays or not regressor.parts else [name]
            if self._directions and not kept.all():
                shares = combinations(self._sample.values, products, kept, rows, against)
                offsets = [columns[number][1] for number in np.flatnonzero(kept)]
                for number, own in zip(
                    np.flatnonzero(~kept) - len(absorbed), shares.T, strict=True
                ):
                    if number >= 0 and candidates[number][1].parts:
                        name = candidates[number][0]
                        self.flat[name] = [_direction(name, own, offsets, stem, c) for c in copies]
        omitted = set(self.omitted)
        return [candidate for candidate in candidates if candidate[0] not in omitted]

    def _independent(
        self, sample: Sample, products: tuple[Product, ...], rows: Rows, against: Ints | None
    ) -> Bools:
        if against is not None or rows is not EVERY_ROW:
            return independent(sample.values, products, rows, against)
        if products not in self._on_every_row:
            self._on_every_row[products] = independent(sample.values, products, rows)
        return self._on_every_row[products]


def _direction(
    name: str, shares: Floats, offsets: list[dict[str, float]], stem: str, copy: str
) -> Direction:
    moves = {name: 1.0}
    for number in np.flatnonzero(shares):
        for other, move in offsets[number].items():
            moves[other] = moves.get(other, 0.0) + shares[number] * move
    renamed = {copy + other.removeprefix(stem): move for other, move in moves.items()}
    return Direction(copy + name.removeprefix(stem), renamed)


def _rows(sample: Sample, responses: Sequence[int] | None) -> Rows:
    if responses is None or len(responses) == len(sample.observed) > 1:
        return EVERY_ROW
    if len(responses) == 1:
        return sample.observed[responses[0]].rows
    chosen = np.zeros(len(sample.values.rows), dtype=bool)
    for number in responses:
        chosen[sample.observed[number].rows] = True
    return np.flatnonzero(chosen)


def _first_alternatives(sample: Sample, responses: Sequence[int] | None) -> Ints | None:
    against = None
    for own in (sample.observed[number] for number in responses or ()):
        if own.sets is not None:
            against = np.full(len(sample.values.rows), -1) if against is None else against
            first = representatives(own.sets, own.sets.max() + 1)
            against[own.rows] = sample.values.rows[own.rows][first[own.sets]]
    return against
