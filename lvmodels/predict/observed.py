"""The fitted responses, on the scale of the curves that are drawn through them."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats, Ints
from lvmodels.data.records import Response
from lvmodels.data.selection import argument_for
from lvmodels.design.design import Design
from lvmodels.predict.covariate_grid import CovariateGrid

# A continuous covariate with more values than the first is cut into this many bins.
_FEW_VALUES, _BINS = 15, 10


class Exposure(NamedTuple):
    """The exposure of a response's curves. Under a log link, an offset is the log of one."""

    column: str
    logged: bool
    mean: float = np.nan
    varies: bool = False

    @classmethod
    def of(cls, design: Design, response: Response, grid: CovariateGrid) -> "Exposure | None":
        for argument in ("exposure", "offset")[: 1 + response.family.multiplicative]:
            if isinstance(column := argument_for(design.recipe.parsed, argument, response), str):
                found = cls(column, argument == "offset")
                amounts = found.amounts(grid)
                mean = np.average(amounts, weights=grid.weights)
                return found._replace(mean=mean, varies=bool(np.ptp(amounts)))
        return None

    def amounts(self, grid: CovariateGrid) -> Floats:
        values = grid.frame[self.column].to_numpy(float)
        return np.exp(values) if self.logged else values

    def __str__(self) -> str:
        name = f"exp({self.column})" if self.logged else self.column
        return f"{name} {'averaging' if self.varies else '='} {self.mean:.3g}"


def observed_points(
    rows: CovariateGrid, responses: Floats, place: Floats, exposure: Exposure | None, means: bool
) -> pd.DataFrame:
    """``place`` along the axis and ``value`` of the rows or their means, by the grid's cells.

    Places that are integers stand for categories, which are never binned.
    """
    weights = rows.weights
    if exposure:  # a mean is then the sum of the responses over the sum of the exposures
        amounts = exposure.amounts(rows)
        responses, weights = responses * exposure.mean / amounts, weights * amounts
    points = pd.DataFrame({"place": place, "value": responses}, rows.cell).dropna()
    if not means:
        return points
    weights, bins = weights[~np.isnan(responses)], points["place"]
    if bins.dtype == float and bins.nunique() > _FEW_VALUES:
        bins = pd.qcut(bins, _BINS, labels=False, duplicates="drop")
    sums = points.mul(weights, axis=0).assign(weight=weights).groupby([points.index, bins]).sum()
    return sums[["place", "value"]].div(sums["weight"], axis=0).droplevel(1)


def nearest(column: pd.Series, values: list[Any], discrete: bool) -> Ints:
    """Each row's place among these categories, or the nearest of these numbers."""
    if discrete:
        return pd.Index(values).get_indexer(pd.Index(column))
    return np.abs(column.to_numpy(float)[:, None] - values).argmin(axis=1)
