"""An index of labels as builtins and arrays, from which each label returns with its own type."""

import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd

from lvmodels.text import plain_label

# Labels that their own text restores, by the name of their type.
_READERS: dict[str, Callable[[str], Any]] = {
    "UUID": UUID,
    "Decimal": Decimal,
    "Fraction": Fraction,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
}


def index_to_plain(index: pd.Index) -> dict[str, Any]:
    if isinstance(index, pd.MultiIndex):
        return {"parts": [index_to_plain(index.get_level_values(k)) for k in range(index.nlevels)]}
    return {"name": None if index.name is None else plain_label(index.name), **_contents(index)}


def _contents(index: Any) -> dict[str, Any]:
    if isinstance(index, pd.RangeIndex):
        return {"range": [index.start, index.stop, index.step]}
    if isinstance(index, pd.CategoricalIndex):
        values = pd.Categorical(index)
        categories = index_to_plain(values.categories)
        return {"codes": values.codes, "categories": categories, "ordered": values.ordered}
    if isinstance(index, pd.IntervalIndex):
        return {"ends": [*map(index_to_plain, (index.left, index.right))], "closed": index.closed}
    if isinstance(index, pd.PeriodIndex):
        return {"ordinals": np.asarray(index.astype("int64")), "period": index.freqstr}
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        offset = index.tz.utcoffset(None)
        zone = str(index.tz if offset is None else timezone(offset))
        return {"values": index.tz_convert(None).to_numpy(), "zone": zone}
    if isinstance(index.dtype, np.dtype) and index.dtype.kind != "O":
        return {"values": index.to_numpy()}
    labels = zip(index.tolist(), index.isna().tolist(), strict=True)
    return {"values": [None if gap else _label_to_plain(label) for label, gap in labels]}


def _label_to_plain(label: Any) -> Any:
    if label is None or type(label) in (str, int, float, bool, bytes):
        return label
    if isinstance(label, tuple):
        return tuple(map(_label_to_plain, label))
    has_dtype = isinstance(label, datetime | timedelta | pd.Period | pd.Interval)
    if has_dtype and (alone := pd.Index([label])).dtype != object:
        return {"index": index_to_plain(alone)}
    if type(label).__name__ in _READERS:
        return {"type": type(label).__name__, "text": str(label)}
    if isinstance(label, Enum):
        return _label_to_plain(label.value)
    return _label_to_plain(label.item()) if isinstance(label, np.generic) else str(label)


def index_from_plain(plain: dict[str, Any]) -> pd.Index:
    if "parts" in plain:
        return pd.MultiIndex.from_arrays([index_from_plain(part) for part in plain["parts"]])
    return pd.Index(_labels(plain), name=plain["name"], tupleize_cols=False)


def _labels(plain: dict[str, Any]) -> Any:
    if "range" in plain:
        return range(*plain["range"])
    if "codes" in plain:
        categories = index_from_plain(plain["categories"])
        return pd.Categorical.from_codes(plain["codes"], categories, plain["ordered"])
    if "ends" in plain:
        left, right = map(index_from_plain, plain["ends"])
        return pd.IntervalIndex.from_arrays(left, right, plain["closed"])
    if "ordinals" in plain:
        return pd.arrays.PeriodArray(plain["ordinals"], pd.PeriodDtype(plain["period"]))
    if "days" in plain:  # format 1
        return [date.fromordinal(day) for day in plain["days"]]
    if "zone" in plain:
        return _in_zone(pd.DatetimeIndex(plain["values"], tz="UTC"), plain["zone"])
    values = plain["values"]
    return list(map(_label_from_plain, values)) if isinstance(values, list) else values


def _label_from_plain(plain: Any) -> Any:
    if isinstance(plain, tuple):
        return tuple(map(_label_from_plain, plain))
    if not isinstance(plain, dict):
        return plain
    if "index" in plain:
        return index_from_plain(plain["index"])[0]
    return _READERS[plain["type"]](plain["text"])


def _in_zone(moments: pd.DatetimeIndex, zone: str) -> pd.DatetimeIndex:
    """The same instants; in UTC if the zone has no name that this machine knows."""
    from_file = re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?(.*)'\)", zone)
    try:
        return moments.tz_convert(f"dateutil/{from_file[1]}" if from_file else zone)
    except (KeyError, ValueError):
        return moments
