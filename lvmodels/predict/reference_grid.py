"""The grid of marginal means: each cell, crossed with the values of the other covariates.

A linear predictor is a sum of terms in few columns each. Its average therefore needs only each
term's own columns to vary, with the others held anywhere; inclusion and exclusion then count each
part once. So its grid grows with the number of terms, and not with the product of all levels.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats, Ints
from lvmodels.data.columns import EVERY_ROW, clean
from lvmodels.data.formula_factors import match_levels
from lvmodels.design.design import Design
from lvmodels.inference.estimate import Estimate
from lvmodels.predict.covariate_grid import CovariateGrid
from lvmodels.predict.reference_point import formula_products, grid_columns, reference
from lvmodels.text import suggestion

# A mean that is not linear is averaged over Sobol' points if there are more combinations.
_MOST_COMBINATIONS = 2**14
_MOST_ROWS = 5_000_000
_MOST_VALUES = 20  # of a numeric column, that are taken as levels without being asked for


@dataclass(frozen=True, eq=False)
class ReferenceGrid:
    estimate: Estimate
    values: dict[str, pd.Index]  # of every column that predictions depend on
    cells: list[str]  # the columns that have a mean for each value; the last varies fastest
    observed: list[str]  # the columns whose combinations count as often as the data have them

    @classmethod
    def of(
        cls, estimate: Estimate, named: list[str], at: Mapping[str, Any], weights: str
    ) -> "ReferenceGrid":
        design, item = estimate.design, estimate.design.spec.item
        means, levels = reference(estimate)["means"], _levels(design)
        known = [*grid_columns(design), *([item] if item else [])]
        for name in [*named, *at]:
            if name not in known:
                raise ValueError(
                    f"{name!r} is no covariate of the model. "
                    + suggestion(str(name), known, "covariates")
                )
        values = {}
        for name in known:
            if name in at:
                values[name] = _given(name, at[name], levels.get(name), name in means)
            elif name in levels:
                values[name] = pd.Index(levels[name])
            elif name in means and name not in named:
                values[name] = pd.Index([means[name]])
            else:
                values[name] = _fitted_values(estimate, name, name in means)
        cells = [name for name in named if name != item]
        others = [name for name in known if name not in (*cells, *at, item)]
        observed = [name for name in others if weights == "observed" and len(values[name]) > 1]
        return cls(estimate, values, cells, observed)

    @property
    def cell_codes(self) -> Ints:
        """(cells, their columns): each value's place."""
        return self._every(self.cells)

    def rows(self, linear: bool) -> CovariateGrid:
        spec, cells = self.estimate.design.spec, self.cell_codes
        # Each item's rows are averaged apart, so all of them are crossed with every combination.
        items = [spec.item] if spec.item else []
        others = [
            n for n, own in self.values.items() if len(own) > 1 and n not in self.cells + items
        ]
        parts, weights = [], []
        for names, sign in self._additive_parts(others) if linear else [(others, 1)]:
            codes, shares = self._combinations(names, _MOST_ROWS if linear else _MOST_COMBINATIONS)
            parts.append(np.zeros((len(codes), len(others)), dtype=int))
            parts[-1][:, [others.index(name) for name in names]] = codes
            weights.append(sign * shares)
        blocks = [cells, self._every(items), np.vstack(parts)]
        _check_size(prod(map(len, blocks)))
        places = np.indices(tuple(map(len, blocks))).reshape(3, -1)
        frame = pd.DataFrame(
            {name: own[0] for name, own in self.values.items()}, pd.RangeIndex(places.shape[1])
        )
        for names, block, place in zip([self.cells, items, others], blocks, places, strict=True):
            for name, column in zip(names, block.T, strict=True):
                frame[name] = self.values[name][column[place]]
        # The alternatives of a choice are the values of the last column.
        alternatives = len(self.values[self.cells[-1]]) if self.cells else 1
        sets = np.ravel_multi_index((places[0] // alternatives, *places[1:]), [*map(len, blocks)])
        for name in self.estimate.design.recipe.parsed.choice_set:
            frame[name] = sets
        return CovariateGrid(frame, np.concatenate(weights)[places[2]], places[0])

    def _every(self, names: list[str]) -> Ints:
        sizes = [len(self.values[name]) for name in names]
        _check_size(prod(sizes))
        return np.indices(sizes).reshape(len(sizes), prod(sizes)).T

    def _additive_parts(self, others: list[str]) -> list[tuple[list[str], int]]:
        """Sets of columns to vary, and how many times the average over each counts."""
        design = self.estimate.design
        factors = design.recipe.parsed.factors
        products = design.recipe.layout.products + formula_products(
            design, design.recipe.parsed.fixed
        )
        terms = [{name} for name in others] + [
            {name for code in codes & factors.keys() for name in factors[code].expression.columns}
            for codes in {frozenset(part.factor for part in parts) for parts in products}
        ]
        within = {own for term in terms for own in _subsets([n for n in others if n in term])}
        signs: Counter[tuple[str, ...]] = Counter()
        for larger in sorted(within | {()}):
            signs.update({own: (-1) ** (len(larger) - len(own)) for own in _subsets(list(larger))})
        return [(list(names), sign) for names, sign in signs.items() if sign]

    def _combinations(self, names: list[str], most: int) -> tuple[Ints, Floats]:
        """(combinations, names) places among the values, and the share of each combination."""
        seen = [name for name in names if name in self.observed]
        even = [name for name in names if name not in seen]
        codes, shares = np.zeros((1, 0), dtype=int), np.ones(1)
        if seen:
            fitted = CovariateGrid.of(self.estimate, None).condensed(seen, _MOST_ROWS)
            codes = np.transpose([_places(fitted.frame[n], self.values[n]) for n in seen])
            shares = fitted.weights / fitted.weights.sum()
        sizes = [len(self.values[name]) for name in even]
        if prod(sizes) <= most:
            levels = self._every(even)
        else:
            from scipy.stats.qmc import Sobol

            levels = (Sobol(len(even), seed=0).random(_MOST_COMBINATIONS) * sizes).astype(int)
        _check_size(len(codes) * len(levels))
        first, second = np.indices((len(codes), len(levels))).reshape(2, -1)
        order = [(seen + even).index(name) for name in names]
        return np.hstack([codes[first], levels[second]])[:, order], shares[first] / len(levels)


def _subsets(names: list[str]) -> list[tuple[str, ...]]:
    return [own for size in range(len(names) + 1) for own in combinations(names, size)]


def _check_size(rows: int) -> None:
    if rows > _MOST_ROWS:
        raise ValueError(
            f"These means need {rows:,} predictions, and the limit is {_MOST_ROWS:,}. Choose fewer "
            "levels with at=, or use which='linear'."
        )


def _levels(design: Design) -> dict[str, tuple[Any, ...]]:
    """Of each column that a formula takes as categories, and of the item."""
    levels: dict[str, tuple[Any, ...]] = {}
    for factor in design.recipe.parsed.factors.values():
        if factor.levels is not None and factor.expression.column is not None:
            levels.setdefault(factor.expression.column, factor.levels)
    if design.spec.item:
        levels.setdefault(design.spec.item, tuple(one.label for one in design.responses))
    return levels


def _places(column: pd.Series, values: pd.Index) -> Ints:
    name = str(column.name)
    return match_levels(clean(column, name), tuple(values), name, EVERY_ROW)


def _given(name: str, given: Any, levels: tuple[Any, ...] | None, numeric: bool) -> pd.Index:
    values = pd.Index(list(given) if pd.api.types.is_list_like(given) else [given]).unique()
    numbers = pd.api.types.is_numeric_dtype(values) and np.isfinite(values).all()
    if values.empty or values.hasnans or (numeric and levels is None and not numbers):
        kind = "a number" if numeric and levels is None else "a level"
        raise ValueError(f"at sets {name!r} to {given!r}. Give {kind}, or a list of them.")
    if levels is None:
        return values
    return pd.Index(levels)[_places(values.to_series(name=name), pd.Index(levels))]


def _fitted_values(estimate: Estimate, name: str, numeric: bool) -> pd.Index:
    design = estimate.design
    values = pd.Index(pd.factorize(design.frame[name].iloc[design.used], sort=True)[1])
    if values.empty or (numeric and len(values) > _MOST_VALUES):
        cause = f"has {len(values):,} values" if len(values) else "lost its values with the data"
        raise ValueError(
            f"{name!r} is not categorical, and {cause}. Choose some, as in at={{{name!r}: [0, 1]}}."
        )
    return values
