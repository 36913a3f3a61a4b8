"""What the data say about each unit's latent variables."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats
from lvmodels.results.figures import panels
from lvmodels.results.intervals import critical_value
from lvmodels.results.text.labels import crossed, unit_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_DRAWN = 500_000_000
_MOST_LABELLED = 40
_MOST_PLOTTED = 2_000


@dataclass(frozen=True, eq=False, repr=False)
class LatentScores:
    """The posterior of the latent variables for each unit of one level, given the estimates.

    Attributes
    ----------
    mean : DataFrame
        Units by latent variables: posterior means, or modes with ``method="mode"``. They include
        what ``structural`` explains.
    """

    mean: pd.DataFrame
    _cov: Floats  # (units, variables, variables)
    _expected: Floats  # (units, variables): the prior means, given covariates
    _prior_variance: Floats  # (variables,): about those means
    _weights: Floats  # (units,)
    _sample: Callable[[int, np.random.Generator], Floats]

    @cached_property
    def sd(self) -> pd.DataFrame:
        """Posterior standard deviations."""
        return self._like_mean(np.sqrt(self._variance))

    @cached_property
    def cov(self) -> pd.DataFrame:
        """Posterior covariances: ``cov.loc[unit]`` is a unit's matrix."""
        units, variables = self.mean.axes
        index = crossed(units, variables.rename("variable"))
        return pd.DataFrame(self._cov.reshape(len(index), -1), index=index, columns=variables)

    @cached_property
    def standardized(self) -> pd.DataFrame:
        """Each score's distance from its prior mean, in SDs of that score over repeated samples.

        The divisor is the root of the prior less the posterior variance. Values beyond 3 or so
        mark unusual units. A unit whose data do not narrow its prior gets NaN.
        """
        sampling = self._prior_variance - self._variance
        sampling = np.where(sampling > 1e-6 * self._prior_variance, sampling, np.nan)
        return self._like_mean((self.mean.to_numpy() - self._expected) / np.sqrt(sampling))

    @cached_property
    def reliability(self) -> pd.Series:
        """1 less the mean posterior variance as a share of each variable's variance."""
        share = self._weights / self._weights.sum()
        total = self._prior_variance + share @ np.square(self._expected - share @ self._expected)
        unexplained = share @ self._variance / np.where(total > 0, total, np.nan)
        return pd.Series(1 - unexplained, index=self.mean.columns)

    def draw(self, n: int = 1, rng: Any = None) -> pd.DataFrame:
        """Plausible values: independent draws from each unit's posterior.

        Parameters
        ----------
        n : int
            The number of draws.
        rng : int or numpy.random.Generator, optional
            With the same seed and ``n``, draws for different levels belong together.

        Returns
        -------
        DataFrame
            ``.loc[k]`` is draw ``k``, laid out as `mean`.
        """
        most = _MOST_DRAWN // self.mean.size
        if not isinstance(n, Integral) or not 1 <= n <= most:
            raise ValueError(
                f"n={n!r} must be a whole number from 1 to {most:,} for {len(self.mean):,} units. "
                "For more, call draw again with another rng."
            )
        draws = self._sample(int(n), np.random.default_rng(rng))
        index = crossed(pd.RangeIndex(n, name="draw"), self.mean.index)
        return pd.DataFrame(draws.reshape(len(index), -1), index=index, columns=self.mean.columns)

    def plot(
        self, variable: str | None = None, *, alpha: float = 0.05, ax: "Axes | None" = None
    ) -> "Figure":
        """A caterpillar plot: the units in order of their scores, each with an interval.

        Parameters
        ----------
        variable : str, optional
            By default each variable gets a panel; with ``ax``, the first is drawn.
        alpha : float
            Intervals are normal approximations that cover with probability ``1 - alpha``.
        ax : matplotlib Axes, optional
        """
        names = list(self.mean.columns)
        if variable is not None and variable not in names:
            raise ValueError(f"variable={variable!r} is not at this level. Use one of {names}.")
        names, reach = names if variable is None else [variable], critical_value(alpha)
        figure, axes = panels(ax, len(names), (7, 3), across=1 + len(names) // 4)
        for panel, name in zip(axes, names, strict=False):
            _caterpillar(panel, self.mean[name], reach * self.sd[name].to_numpy(), alpha)
        return figure

    def __repr__(self) -> str:
        return repr(pd.concat({"mean": self.mean, "sd": self.sd}, axis=1))

    @property
    def _variance(self) -> Floats:
        return np.maximum(np.diagonal(self._cov, axis1=1, axis2=2), 0)

    def _like_mean(self, figures: Floats) -> pd.DataFrame:
        return pd.DataFrame(figures, index=self.mean.index, columns=self.mean.columns)


def _caterpillar(ax: "Axes", scores: pd.Series, reach: Floats, alpha: float) -> None:
    count = len(scores)
    # More units than this would only overprint each other.
    ranks = np.linspace(0, count - 1, min(count, _MOST_PLOTTED)).round().astype(int)
    order = np.argsort(scores.to_numpy(), kind="stable")[ranks]
    centre, few = scores.to_numpy()[order], count <= _MOST_LABELLED
    ax.axhline(0, color="0.4", linewidth=0.8, linestyle="--")
    width = min(1.5, max(0.3, 150 / len(ranks)))
    ax.vlines(ranks + 1, centre - reach[order], centre + reach[order], "C0", lw=width, alpha=0.5)
    ax.plot(ranks + 1, centre, "o", color="C0", markersize=4 if few else 2)
    units = ":".join(str(name) for name in scores.index.names if name is not None) or "unit"
    if few:
        labels = list(map(unit_text, scores.index[order]))
        crowded = count * max(map(len, labels)) > 60
        ax.set_xticks(ranks + 1, labels, rotation=90 * crowded, parse_math=False)
    ax.set_xlabel(units if few else f"rank of {units}", parse_math=False)
    ax.set_ylabel(f"score with {100 * (1 - alpha):g}% interval")
    ax.set_title(str(scores.name), parse_math=False)
