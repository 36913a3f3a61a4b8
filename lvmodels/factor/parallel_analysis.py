"""Horn's parallel analysis: how many eigenvalues of the correlations exceed chance."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Bools, Floats
from lvmodels.display import figures
from lvmodels.spec.options import check_count, check_rng
from lvmodels.text import listing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DRAWS = 200
_QUANTILE = 0.95  # Glorfeld's (1995): against the mean, pure noise has a factor half the time
# A variance that is this small a share of the mean square is rounding.
_CONSTANT = 1e-12


@dataclass(frozen=True, eq=False, repr=False)
class ParallelAnalysis:
    """The result of `parallel_analysis`.

    Attributes
    ----------
    table : DataFrame
        For each eigenvalue, largest first: the ``observed`` one, and its ``mean`` and 95th
        percentile (``threshold``) among independent items.
    """

    table: pd.DataFrame

    @property
    def factors(self) -> int:
        """The number of leading eigenvalues that exceed their thresholds."""
        return int((self.table["observed"] > self.table["threshold"]).cummin().sum())

    def plot(self, *, ax: "Axes | None" = None) -> "Figure":
        """The scree plot, with the thresholds."""
        figure, (ax,) = figures.panels(ax, 1, (5.6, 3.8))
        ax.plot(self.table["observed"], "o-", markersize=4, label="observed")
        ax.plot(self.table["threshold"], "--", color="0.4", label="95th percentile by chance")
        ax.locator_params(axis="x", integer=True)
        ax.set(xlabel="Component", ylabel="Eigenvalue", title=f"Factors to keep: {self.factors}")
        ax.legend(frameon=False)
        return figure

    def __repr__(self) -> str:
        return f"Factors to keep: {self.factors}\n{self.table.head(self.factors + 3).round(3)}"


def parallel_analysis(frame: Any, *, draws: int = _DRAWS, rng: Any = None) -> ParallelAnalysis:
    """Horn's rule for the number of factors.

    The eigenvalues of the items' Pearson correlations are compared with those of independent
    normal items that have the same gaps. Each correlation uses the rows that have both items.

    Parameters
    ----------
    frame : DataFrame
        A row for each subject, and only the items: numbers, booleans or ordered categories.
    draws : int
        The number of simulated samples.
    rng : int or numpy.random.Generator, optional
        Without it, every call gives the same answer.

    Returns
    -------
    ParallelAnalysis
        With ``factors``, ``table`` and ``plot()``.

    Examples
    --------
    >>> import numpy as np, pandas as pd, lvmodels as lv
    >>> rng = np.random.default_rng(0)
    >>> tests = rng.normal(size=(300, 2)).repeat(4, axis=1) + rng.normal(size=(300, 8))
    >>> lv.parallel_analysis(pd.DataFrame(tests)).factors
    2
    """
    check_count("draws", draws)
    generator = check_rng(rng) or np.random.default_rng(0)
    frame = pd.DataFrame(frame)
    if frame.shape[1] < 2:
        raise ValueError(f"frame has {frame.shape[1]} columns. Give it two or more items.")
    table = np.column_stack([_numbers(name, column) for name, column in frame.items()])
    seen = ~np.isnan(table)
    corr = _correlations(table - np.nanmean(table, axis=0), seen)
    if np.isnan(corr).any():
        pair = frame.columns[np.argwhere(np.isnan(corr))[0]]
        raise ValueError(
            f"The items {listing(pair)} do not both vary in the rows that have both, so they have "
            "no correlation. Leave one out."
        )
    samples = (generator.standard_normal(table.shape) for _ in range(draws or _DRAWS))
    chance = np.array([np.linalg.eigvalsh(_correlations(sample, seen)) for sample in samples])
    columns = {
        "observed": np.linalg.eigvalsh(corr)[::-1],
        "mean": chance.mean(axis=0)[::-1],
        "threshold": np.quantile(chance, _QUANTILE, axis=0)[::-1],
    }
    return ParallelAnalysis(pd.DataFrame(columns, pd.RangeIndex(1, len(corr) + 1, name="number")))


def _numbers(name: Any, column: pd.Series) -> Floats:
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
        column = column.cat.codes.where(column.notna())
    column = column.convert_dtypes() if column.dtype == object else column
    if not pd.api.types.is_numeric_dtype(column):
        raise ValueError(
            f"Column {name!r} holds {column.dtype} values, which have no correlations. Pass only "
            "the items, as numbers or ordered categories."
        )
    numbers = column.to_numpy(float, na_value=np.nan)
    if np.isinf(numbers).any() or column.nunique() < 2:
        raise ValueError(f"Column {name!r} is constant, empty or infinite. Leave it out.")
    return numbers


@np.errstate(all="ignore")
def _correlations(table: Floats, seen: Bools) -> Floats:
    """Each over the rows that have both columns; NaN if one is constant there."""
    if seen.all():
        return np.corrcoef(table.T)
    table, present = np.where(seen, table, 0), seen.astype(float)
    counts, sums, squares = present.T @ present, table.T @ present, (table**2).T @ present
    spread = squares - sums**2 / counts
    spread[spread <= _CONSTANT * squares] = np.nan
    return (table.T @ table - sums * sums.T / counts) / np.sqrt(spread * spread.T)
