"""What marginal means need of the fitted rows: the covariates' means, and what is not estimable.

A design column that was left out as aliased is a combination of the others on the fitted rows. Its
*departure* is the column less that combination. A linear function of rows is estimable if it
makes every departure zero; otherwise its value depends on which column was left out.
"""

from typing import Any, TypedDict, cast

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats, Ints
from lvmodels.data.columns import EVERY_ROW
from lvmodels.data.dataset import Dataset
from lvmodels.data.regressors import Product, Values, factors_of, regressors
from lvmodels.design.aliasing import combinations, independent
from lvmodels.design.design import Design, covariate_columns
from lvmodels.inference.estimate import Estimate, cached
from lvmodels.predict.covariate_grid import CovariateGrid

# A departure this small a share of its terms is what rounding leaves when they cancel.
CANCELLED_DEPARTURE = 1e-9


class Aliasing(TypedDict):
    formula: str
    responses: list[int]  # that it bears on
    departures: Floats  # (a constant and the formula's columns, those left out)


class ReferencePoint(TypedDict):
    """It is saved as it is, and outlasts the rows."""

    means: dict[str, float]  # of the numeric columns
    centres: dict[str, Floats]  # each numeric factor of the formula, at those means
    aliasing: list[Aliasing]


@cached
def reference(estimate: Estimate) -> ReferencePoint:
    if estimate.saved_reference:
        return cast(ReferencePoint, estimate.saved_reference)
    design, grid = estimate.design, CovariateGrid.of(estimate, None)
    means = {}
    for name in grid_columns(design):
        if pd.api.types.is_numeric_dtype(grid.frame[name]):
            x = grid.frame[name].to_numpy(float)
            known = ~np.isnan(x)  # an item's offset may be missing where the item is
            means[name] = float(np.average(x[known], weights=grid.weights[known]))
    centres, at_means = {}, Dataset.read(pd.DataFrame(means, index=[0]))
    for code, factor in design.recipe.parsed.factors.items():
        if factor.levels is None:
            try:
                centre = factor.evaluate(at_means, EVERY_ROW)[0]
            except ValueError:  # it has values only for the fitted rows
                fitted = factor.evaluate(design.dataset, design.used)
                centre = np.average(fitted, axis=0, weights=grid.weights)
            centres[code] = np.atleast_1d(centre).astype(float)
    return ReferencePoint(means=means, centres=centres, aliasing=_aliasing(design))


def reference_to_save(estimate: Estimate) -> dict[str, Any]:
    saved = estimate.saved_reference
    return dict(reference(estimate)) if saved is None else saved


def grid_columns(design: Design) -> list[str]:
    """The columns that a prediction depends on, but for the item."""
    spec = design.spec
    names = [*covariate_columns(design), *spec.given_columns]
    return [name for name in dict.fromkeys(names) if name != spec.item]


def formula_products(design: Design, formula: str) -> list[Product]:
    """A constant, and every column of a formula, aliased or not."""
    return [(), *(column.parts for column in regressors(formula, design.recipe.parsed.factors))]


def factor_values(design: Design, products: list[Product], dataset: Dataset, rows: Ints) -> Values:
    factors = design.recipe.parsed.factors
    arrays = {code: factors[code].evaluate(dataset, rows) for code in factors_of(products)}
    return Values(arrays, len(rows))


def departs(departures: Floats, sizes: Floats) -> Any:
    """Whether any in the last axis is NaN or more than rounding, given the sizes of their terms."""
    return ~(np.abs(departures) <= CANCELLED_DEPARTURE * sizes).all(axis=-1)


def _aliasing(design: Design) -> list[Aliasing]:
    if not design.aliased:
        return []
    parsed, parameters = design.recipe.parsed, design.problem.structure.parameters
    others = [design.spec.scale, design.spec.thresholds, *parsed.membership.values()]
    others += [formula for formula, _ in parsed.auxiliary.values()]
    others += [equation.covariates for equation in parsed.equations]
    fixed = [parameters[number] for numbers in design.terms.values() for number in numbers]
    every, any_column = tuple(range(len(design.responses))), {one.column for one in parameters}
    # Responses that share their coefficients also share the rows that determine them.
    uses = [
        (parsed.fixed, shared, {one.column for one in fixed if one.responses == shared})
        for shared in dict.fromkeys(one.responses for one in fixed) or [every]
    ]
    uses += [(formula, every, any_column) for formula in others if formula]
    found = []
    for formula, responses, present in uses:
        products, columns = formula_products(design, formula), regressors(formula, parsed.factors)
        absent = np.array([False, *(bool(c.parts) and c.name not in present for c in columns)])
        if not absent.any():
            continue
        rows = [source.rows.ravel() for source in design.sources if source.response in responses]
        values = factor_values(design, products, design.dataset, np.unique(np.concatenate(rows)))
        kept = independent(values, products, EVERY_ROW)
        departures = np.eye(len(products))[:, ~kept]
        departures[kept] = -combinations(values, products, kept, EVERY_ROW, None)
        if (own := departures[:, absent[~kept]]).size:
            found.append(Aliasing(formula=formula, responses=list(responses), departures=own))
    return found
