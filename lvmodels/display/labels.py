"""Labels of items and units, in sentences and in indexes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from lvmodels.text import label_text

_MOST_LISTED = 12


def listed(names: Sequence[Any], separator: str = ", ") -> str:
    """Names in a sentence; a long list keeps its ends."""
    text = [label_text(name) for name in names]
    if len(text) <= _MOST_LISTED:
        return separator.join(text)
    return f"{separator.join([*text[:3], '...', text[-1]])} ({len(text):,} in all)"


def unit_text(label: Any) -> str:
    """A unit's label as text; one with several parts is written ``a:b``."""
    return ":".join(map(label_text, label if isinstance(label, tuple) else [label]))


def crossed(outer: pd.Index, inner: pd.Index) -> pd.MultiIndex:
    """Every pair of labels. Either index may have several levels, or repeat labels."""
    levels: list[Any] = []
    codes: list[Any] = []
    for index, axis in (outer, 1), (inner, 0):
        for level in range(index.nlevels):
            own_codes, labels = index.get_level_values(level).factorize()
            levels.append(labels)
            small = np.expand_dims(own_codes, axis).astype(np.min_scalar_type(-len(labels) - 1))
            codes.append(np.broadcast_to(small, (len(outer), len(inner))).ravel())
    return pd.MultiIndex(levels, codes, names=[*outer.names, *inner.names], verify_integrity=False)
