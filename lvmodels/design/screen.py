"""The decision to leave a design column out of a model."""

from collections.abc import Sequence

import numpy as np

from lvmodels.arrays import Bools, Ints
from lvmodels.design.aliasing import independent
from lvmodels.design.columns import EVERY_ROW, Rows, representatives
from lvmodels.design.limits import check_parameters
from lvmodels.design.regressors import Regressor
from lvmodels.design.sample import Sample
from lvmodels.design.values import Product

Named = tuple[str, Regressor]  # a column, under the name of the parameter that it would have


class Screen:
    """Decides from a sample, or repeats the decisions that were made from one."""

    def __init__(self, sample: Sample | None, omitted: Sequence[str] = ()) -> None:
        self._sample = sample
        self.omitted = list(omitted)
        self.aliased: list[str] = []  # those that the user should hear of
        self._on_every_row: dict[tuple[Product, ...], Bools] = {}
        self._count = 0

    def keep(
        self,
        candidates: list[Named],
        responses: Sequence[int] | None = None,
        absorbed: Sequence[Product] = (),
        within_sets: bool = False,
    ) -> list[Named]:
        """The candidates that add something, on these responses' rows, to ``absorbed``.

        With ``within_sets``, what is constant within a choice set adds nothing.
        """
        self._count += len(candidates)
        check_parameters(self._count, "The model", "Use fewer columns, items or categories.")
        if self._sample is not None and candidates:
            products = (*absorbed, *(regressor.parts for _, regressor in candidates))
            kept = self._independent(self._sample, products, responses, within_sets)
            for (name, regressor), stays in zip(candidates, kept[len(absorbed) :], strict=True):
                self.omitted += [] if stays else [name]
                self.aliased += [] if stays or not regressor.parts else [name]
        omitted = set(self.omitted)
        return [candidate for candidate in candidates if candidate[0] not in omitted]

    def _independent(
        self,
        sample: Sample,
        products: tuple[Product, ...],
        responses: Sequence[int] | None,
        within_sets: bool,
    ) -> Bools:
        rows = _rows(sample, responses)
        against = _first_alternatives(sample, responses) if within_sets else None
        if against is not None or rows is not EVERY_ROW:
            return independent(sample.values, products, rows, against)
        if products not in self._on_every_row:
            self._on_every_row[products] = independent(sample.values, products, rows)
        return self._on_every_row[products]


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
