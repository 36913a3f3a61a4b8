"""The data's columns that a model's formulas read."""

from dataclasses import replace
from typing import Any, NamedTuple

from lvmodels.data.dataset import Dataset
from lvmodels.design.design import Design


class CovariateUse(NamedTuple):
    """How the formulas use a column."""

    levels: tuple[Any, ...] | None  # if it is taken as categories; the reference comes first
    stepped: bool  # some term makes categories from it, as ``I(x > 3)`` does


def covariate_columns(design: Design) -> dict[str, CovariateUse]:
    inputs: dict[str, CovariateUse] = {}
    for factor in design._recipe.plan.factors.values():
        for name in factor.expression.columns:
            levels, stepped = inputs.get(name, (None, False))
            if factor.levels is not None and factor.expression.column is None:
                stepped = True
            elif factor.levels is not None and levels is None:
                reference = factor.levels[factor.coding(False).matrix.any(axis=1).argmin()]
                levels = (reference, *(level for level in factor.levels if level != reference))
            inputs[name] = CovariateUse(levels, stepped)
    return inputs


def if_all_incomplete(design: Design, data: Any) -> Design | None:
    """The model with the index of ``data`` and no used rows, if each row lacks a covariate."""
    table = Dataset.read(data)
    complete = table.complete(covariate_columns(design))
    return None if complete.any() else replace(design.without_rows(), _table=table)
