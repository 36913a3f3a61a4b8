"""Columns and labels as builtin values and NumPy arrays, which every release can read."""

from datetime import date
from typing import Any

import numpy as np
import pandas as pd

from lvmodels.design.columns import Coded, Column
from lvmodels.spec.text import plain_label


def column_to_plain(column: Column) -> Any:
    if isinstance(column, Coded):
        return {**column._asdict(), "levels": index_to_plain(column.levels)}
    return column


def column_from_plain(plain: Any) -> Column:
    return coded_from_plain(plain) if isinstance(plain, dict) else plain


def coded_from_plain(plain: dict[str, Any]) -> Coded:
    return Coded(**{**plain, "levels": index_from_plain(plain["levels"])})


def index_to_plain(index: pd.Index) -> dict[str, Any]:
    if isinstance(index, pd.MultiIndex):
        return {"parts": [index_to_plain(index.get_level_values(k)) for k in range(index.nlevels)]}
    plain: dict[str, Any] = {"name": None if index.name is None else plain_label(index.name)}
    if isinstance(index, pd.RangeIndex):
        return plain | {"range": [index.start, index.stop, index.step]}
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        return plain | {"values": index.tz_convert(None).to_numpy(), "zone": str(index.tz)}
    if isinstance(index.dtype, np.dtype) and index.dtype.kind != "O":
        return plain | {"values": index.to_numpy()}
    labels = index.tolist()
    if labels and all(type(label) is date for label in labels):
        return plain | {"days": [label.toordinal() for label in labels]}
    missing = index.isna().tolist()
    values = [
        None if gap else plain_label(label) for label, gap in zip(labels, missing, strict=True)
    ]
    return plain | {"values": values}


def index_from_plain(plain: dict[str, Any]) -> pd.Index:
    if "parts" in plain:
        return pd.MultiIndex.from_arrays([index_from_plain(part) for part in plain["parts"]])
    if "range" in plain:
        return pd.Index(range(*plain["range"]), name=plain["name"])
    if "days" in plain:
        return pd.Index([date.fromordinal(day) for day in plain["days"]], name=plain["name"])
    if "zone" in plain:
        moments = pd.DatetimeIndex(plain["values"], name=plain["name"], tz="UTC")
        return moments.tz_convert(plain["zone"])
    return pd.Index(plain["values"], name=plain["name"])
