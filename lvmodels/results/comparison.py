"""Several fits side by side."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from lvmodels.results.core import ResultsCore


def compare(fits: Mapping[Any, ResultsCore]) -> pd.DataFrame:
    """The log-likelihood, free parameters and information criteria of fits to the same data."""
    columns = ["llf", "k_params", "aic", "bic"]
    rows = [[getattr(results, column) for column in columns] for results in fits.values()]
    return pd.DataFrame(rows, index=list(fits), columns=columns)
