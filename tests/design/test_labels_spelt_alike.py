"""The quick look at all labels together misses no pair that differs only in form."""

import pandas as pd
import pytest

from lvmodels.data.columns import clean, spelt_alike


@pytest.mark.parametrize("dtype", [object, "string"])
@pytest.mark.parametrize(
    ("labels", "alike"),
    [
        (["St é", "St e\u0301"], True),
        (["a b", "a\u00a0 b "], True),
        (["Straße.", "STRASSE"], True),
        (["1.10 a", "11.0 a"], False),
        (["a b", "ab"], False),
    ],
)
def test_pairs_among_other_labels(labels, alike, dtype):
    values = ["Zoë", *labels, "Ann B"]
    column = clean(pd.Series(values, dtype=dtype), "g")
    assert list(column.levels) == sorted(values) and list(column.levels[column.codes]) == values
    assert spelt_alike(column) == (sorted(labels) if alike else [])
