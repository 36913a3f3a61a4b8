"""The decision to leave a design column out of a model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.design.aliasing import combinations, independent
from lvmodels.design.columns import EVERY_ROW, Rows, representatives
from lvmodels.design.limits import check_parameters
from lvmodels.design.regressors import Regressor
from lvmodels.design.sample import Sample
from lvmodels.design.values import Product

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
