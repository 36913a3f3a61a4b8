"""Reading the user's choice of rotation."""

from typing import Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats
from lvmodels.design.design import Design
from lvmodels.results.rotation.methods import Method
from lvmodels.results.rotation.parameters import Exploratory


def checked_method(design: Design, method: str | None, **options: Any) -> Method | None:
    """The method for this design, or None if its one factor leaves nothing to rotate."""
    if not design.spec.exploratory:
        raise ValueError(
            f"rotation {method!r} needs exploratory factors, but this model states its own "
            "loadings. Build a FactorModel with a number, such as factors=2."
        )
    if design.spec.exploratory == 1:
        Method.named(method, **options)
        return None
    if options.get("target") is not None:
        options["target"] = _target(options["target"], Exploratory(design))
    return Method.named(method, **options)


def _target(target: Any, exploratory: Exploratory) -> Floats:
    items, factors = exploratory.labels, exploratory.names
    if isinstance(target, pd.DataFrame):
        if set(target.columns) == set(factors):
            target = target[factors]
        if not target.index.equals(pd.RangeIndex(len(target))):
            strange = target.index[~target.index.isin(items) | target.index.duplicated()]
            if len(strange):
                raise ValueError(
                    f"target has a row {strange[0]!r}, which is repeated or is not an item. "
                    f"Label its rows with {', '.join(items)}."
                )
            target = target.reindex(items)
    try:
        table = pd.DataFrame(target).to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"target must be a table of numbers: {error}.") from None
    if table.shape != (len(items), len(factors)):
        raise ValueError(
            f"target has shape {table.shape}. Give a row for each of the {len(items)} items and a "
            f"column for each of the {len(factors)} factors."
        )
    if np.isinf(table).any():
        raise ValueError(
            "target holds an infinity. Use NaN for a loading that is left unspecified."
        )
    return table
