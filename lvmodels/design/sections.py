"""A layout and a sample joined into the engine's sections."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.problem import Predictor, Section, Terms
from lvmodels.core.structure import Kind
from lvmodels.data.columns import Rows, representatives, split_rows
from lvmodels.data.groupings import sets_by_size
from lvmodels.data.limits import MAX_DESIGN_CELLS
from lvmodels.data.occasions import LOG_SIGMA
from lvmodels.data.records import Source
from lvmodels.data.regressors import factors_of
from lvmodels.data.sample import Observed, Sample
from lvmodels.design.parameters import ParameterTable
from lvmodels.families import Family, Membership, Role

_SIGMA_KEY = "<kinds of sigma>"
_NO_ENTRIES = np.empty((0, 5))
# A larger design is split by the levels of a factor, so that its dummies are never all stored.
_SPLIT_CELLS = 20_000_000
_SPLIT_LEVELS = 8  # fewer would save too little to pay for the sections
_HESSIAN_COPIES = 4  # that a fit holds for each copy of the design
_MOST_PADDING = 2  # more places for each row would outweigh the copies of a whole design


class SectionBuilder:
    """Gives each response's sections, and then a membership section for each discrete level."""

    def __init__(
        self,
        layout: ParameterTable,
        sample: Sample,
        wide: bool,
        split_cells: int = _SPLIT_CELLS,
        split_levels: int = _SPLIT_LEVELS,
    ) -> None:
        self._split_cells, self._split_levels = split_cells, split_levels
        self._layout, self._sample, self._values, self._wide = layout, sample, sample.values, wide
        self._shared: dict[bytes, Floats] = {}  # wide data: designs by their columns
        used = {key for keys in layout.keys for key in keys}
        columns = [layout.entries.get(key, _NO_ENTRIES)[:, 0] for key in used]
        products = [layout.products[k] for k in np.unique(np.concatenate(columns)).astype(int)]
        self._factors = factors_of(products) | {own.offset for own in sample.observed if own.offset}
        self._factors |= {key for own in sample.observed for key in own.given}
        self._log_sigma = self._values.arrays.get(LOG_SIGMA)
        if self._log_sigma is not None:  # rows are told apart by values, which cannot be NaN
            self._values.arrays[_SIGMA_KEY] = np.nan_to_num(self._log_sigma, nan=np.inf)
            self._factors.add(_SIGMA_KEY)
        # For each categorical factor, (levels, products): where its parts are not zero.
        self._support: dict[str, Bools] = {}
        for number, parts in enumerate([] if wide else layout.products):
            for part in parts:
                if part.coding is not None and part.factor in self._factors:
                    if part.factor not in self._support:
                        shape = (len(part.coding), len(layout.products))
                        self._support[part.factor] = np.ones(shape, dtype=bool)
                    self._support[part.factor][:, number] &= part.coding != 0

    def build(self) -> Iterator[tuple[Section, Source]]:
        for number, observed in enumerate(self._sample.observed):
            if observed.sets is not None:
                for places in sets_by_size(observed.sets):
                    yield self._choices(number, observed, places)
            elif len(observed.y):
                for piece in self._pieces(observed):
                    yield self._observations(number, piece)
        for level, (_, member) in self._layout.membership.items():
            if len(member):
                yield self._membership(level, len(member) + 1)

    def _pieces(self, observed: Observed) -> list[Observed]:
        cells = len(observed.y) * len(self._layout.products)
        if cells <= self._split_cells or not self._support or self._values.patterns(self._factors):
            return [observed]
        key, support = min(self._support.items(), key=lambda entry: entry[1].mean())
        if len(support) < self._split_levels or support.mean() > 0.5:
            return [observed]
        if _SPLIT_CELLS < cells <= MAX_DESIGN_CELLS and self._costs_more_split(observed, support):
            return [observed]
        rows, trials = self._values.rows[observed.rows], observed.trials
        codes = self._values.arrays[key][rows]
        return [
            observed._replace(
                rows=rows[own], y=observed.y[own], trials=None if trials is None else trials[own]
            )
            for own in split_rows(np.arange(len(rows)), codes, len(support))
            if len(own)
        ]

    def _costs_more_split(self, observed: Observed, support: Bools) -> bool:
        """Whether the sections would need larger arrays than the dummies that they save."""
        rows, units = len(observed.y), self._sample.levels[-1].size
        # Each has coefficients of its own for the shared columns, and the Hessian has every pair.
        if _HESSIAN_COPIES * int(support.sum()) ** 2 > rows * support.shape[1]:
            return True
        # REML holds every fixed effect's column for each unit in each section, used or not.
        linear = all(response.family.normal for response in self._layout.responses)
        linear &= not self._layout.unrestricted.of_kind(Kind.LOADING).any()
        return linear and units < rows < units * len(support) / _MOST_PADDING

    def _observations(self, number: int, observed: Observed) -> tuple[Section, Source]:
        rows, keys = observed.rows, self._layout.keys[number]
        if self._wide:
            at, row = self._values.distinct(self._factors, slice(None))
            if not isinstance(rows, slice):
                row = rows if row is None else row[rows]
        else:
            at, row = self._values.distinct(self._factors, rows)
        columns, terms = self._arrange(keys, None if isinstance(rows, slice) else at)
        offset = None if observed.offset is None else self._values.arrays[observed.offset][at]
        designs = self._designs(columns, at, self._shared if self._wide else {})
        family = self._layout.responses[number].family
        offsets = [offset if place < family.n_locations else None for place in range(len(keys))]
        if self._log_sigma is not None:
            offsets[family.places(Role.DISPERSION)[0]] = self._log_sigma[at]
        for place, key in zip(family.places(Role.GIVEN), observed.given, strict=True):
            offsets[place] = self._values.arrays[key][at]
        predictors = tuple(map(Predictor, _starts(columns), designs, offsets))
        section = self._section(family, predictors, terms, observed.y, rows, row, observed.trials)
        if self._sample.occasions is not None:
            section = replace(section, occasion=self._sample.occasions[rows])
        elif self._layout.unrestricted.residual:
            section = replace(section, occasion=np.broadcast_to(float(number), len(observed.y)))
        return section, Source(number, self._sample.selection.used[rows])

    def _choices(self, number: int, observed: Observed, places: Ints) -> tuple[Section, Source]:
        family = self._layout.responses[number].family
        order, y, trials = family.marking.arrange(observed.y[places])
        places = np.take_along_axis(places, order, 1)
        rows = self._values.rows[observed.rows][places]
        (columns,), terms = self._arrange(self._layout.keys[number], rows.ravel())
        offset = None if observed.offset is None else self._values.arrays[observed.offset]
        products = [self._layout.products[product] for product in columns]
        predictors = tuple(
            Predictor(0, self._values.matrix(products, at), None if offset is None else offset[at])
            for at in rows.T
        )
        family = family.with_categories(len(predictors))
        section = self._section(family, predictors, terms, y, rows[:, 0], trials=trials)
        return section, Source(number, self._sample.selection.used[rows])

    def _section(
        self,
        family: Family,
        predictors: tuple[Predictor, ...],
        terms: Terms,
        y: Floats,
        rows: Rows,
        row: Ints | None = None,
        trials: Floats | None = None,
    ) -> Section:
        sample = self._sample
        weights: dict[str, Any] = {
            field: values[rows] for field, values in sample.row_weights.items()
        }
        unit, level = sample.groupings[-1].units[rows], len(sample.levels) - 1
        return Section(family, predictors, terms, y, unit, level, row, trials, **weights)

    def _membership(self, level: int, classes: int) -> tuple[Section, Source]:
        grouping = self._sample.groupings[level]
        size = len(grouping.labels)
        rows = representatives(grouping.units, size)
        columns, terms = self._arrange([(level, "member", k) for k in range(classes)], None)
        factors = factors_of(column.parts for column in self._layout.membership[level][0])
        at, row = self._values.distinct(factors, rows)
        predictors = tuple(map(Predictor, _starts(columns), self._designs(columns, at, {})))
        family = Membership(classes)
        section = Section(family, predictors, terms, np.zeros(size), np.arange(size), level, row)
        return section, Source(-1, self._sample.selection.used[rows])

    def _arrange(self, keys: list[Hashable], rows: Rows | None) -> tuple[list[Ints], Terms]:
        """Each predictor's products, without the dummies that are zero on ``rows``."""
        alive = np.ones(len(self._layout.products), dtype=bool)
        for key, support in self._support.items() if rows is not None else ():
            present = np.bincount(self._values.arrays[key][rows], minlength=len(support)) > 0
            alive &= support[present].any(0)
        columns, blocks, start = [], [], 0
        for name in keys:
            entries = self._layout.entries.get(name, _NO_ENTRIES)
            entries = entries[alive[entries[:, 0].astype(int)]]
            products = np.flatnonzero(np.bincount(entries[:, 0].astype(int)))
            entries[:, 0] = start + np.searchsorted(products, entries[:, 0])
            columns.append(products)
            blocks.append(entries)
            start += len(products)
        *numbers, weight = np.concatenate(blocks).T
        column, parameter, variable, covariate = np.array(numbers, dtype=int)
        return columns, Terms(column, parameter, variable, covariate, weight.copy())

    def _designs(self, columns: list[Ints], rows: Rows, made: dict[bytes, Floats]) -> list[Floats]:
        for own in columns:
            if own.tobytes() not in made:
                products = [self._layout.products[number] for number in own]
                made[own.tobytes()] = self._values.matrix(products, rows)
        return [made[own.tobytes()] for own in columns]


def _starts(columns: list[Ints]) -> Iterator[int]:
    return accumulate(map(len, columns), initial=0)
