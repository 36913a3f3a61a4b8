"""The results of a bootstrap, and how far each top-level cluster moves the estimates."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtrc, ndtr, ndtri

from lvmodels.arrays import Floats
from lvmodels.display.labels import listed
from lvmodels.display.tables import Report, Table, interval_headings, number
from lvmodels.inference.intervals import critical_value, estimate_table
from lvmodels.resample.refitting import failure_text
from lvmodels.spec.options import check_choice

# With a larger share of infinite replicates, the spread of the others would mislead.
_MOST_INFINITE = 0.05
_INFINITE_NOTE = "count in intervals, and in a standard error only if they are over 5%"
_INTERVALS = {"percentile": "percentile", "bc": "bias-corrected percentile"}


@dataclass(frozen=True, eq=False, repr=False)
class BootstrapResults:
    """Replicates of a fit's parameters. As in statsmodels, it unpacks as ``mean, bse, replicates``.

    Attributes
    ----------
    params : Series
        The original estimates.
    replicates : DataFrame
        A row for each refit that succeeded, under its number. An estimate that ran off is
        infinite, and one that the replicate's data do not determine is NaN.
    nrep : int
        The replicates that were drawn.
    failures : dict
        How many refits failed, by reason.
    description : str
        How the data were drawn.
    """

    params: pd.Series
    replicates: pd.DataFrame
    nrep: int
    failures: dict[str, int]
    description: str

    @property
    def n_failed(self) -> int:
        """The number of refits that failed."""
        return sum(self.failures.values())

    @property
    def mean(self) -> pd.Series:
        """The mean of each parameter's finite replicates."""
        return self._finite.mean()

    @property
    def bse(self) -> pd.Series:
        """The standard deviation of each parameter's finite replicates.

        It is infinite if more than 5% ran off; `mean` and `cov_params` are then NaN.
        """
        return self._finite.std().mask(self._unbounded, np.inf)

    @property
    def bias(self) -> pd.Series:
        """`mean` less the original estimates."""
        return self.mean - self.params

    def cov_params(self) -> pd.DataFrame:
        """The covariance of each pair of parameters, over the replicates where both are finite."""
        return self._finite.cov()

    def conf_int(self, alpha: float = 0.05, method: str = "percentile") -> pd.DataFrame:
        """Confidence intervals, in columns 0 and 1. Infinite replicates count.

        Parameters
        ----------
        alpha : float
        method : {"percentile", "bc"}
            Quantiles of the replicates; ``"bc"`` shifts them for the replicates' median bias.
        """
        check_choice("method", method, *_INTERVALS)
        reach = critical_value(alpha) * np.array([-1, 1])
        limits = [
            _limits(draws[~np.isnan(draws)], estimate, reach, corrected=method == "bc")
            for draws, estimate in zip(self.replicates.to_numpy().T, self.params, strict=True)
        ]
        return pd.DataFrame(np.reshape(limits, (-1, 2)), index=self.params.index)

    def summary_frame(self, alpha: float = 0.05, method: str = "percentile") -> pd.DataFrame:
        """Estimates, standard errors, intervals, bias and the number of finite replicates."""
        limits = self.conf_int(alpha, method).to_numpy()
        table = estimate_table(
            self.params.index, self.params.to_numpy(), self.bse.to_numpy(), limits
        )
        return table.assign(bias=self.bias, finite=np.isfinite(self.replicates).sum())

    def summary(self, alpha: float = 0.05, method: str = "percentile") -> Report:
        """`summary_frame` as a report, with notes on the replicates that fell short."""
        frame = self.summary_frame(alpha, method)
        facts = [
            ["Data", self.description],
            ["Replicates", f"{self.nrep:,}, of which {self.n_failed:,} failed"],
            ["Intervals", _INTERVALS[method]],
        ]
        rows = [
            [str(name), *map(number, figures)]
            for name, figures in zip(frame.index, frame.to_numpy()[:, :-1], strict=True)
        ]
        headings = ["estimate", "std err", *interval_headings(alpha), "bias"]
        notes = [failure_text(self.failures, self.nrep)] if self.failures else []
        tables = [Table("Bootstrap", facts), Table("Parameters", rows, headings)]
        return Report(tables, notes + self._shortfalls())

    def _shortfalls(self, overlooked: float = 0.0) -> list[str]:
        """What becomes of the replicates that are not finite, where they are over this share."""
        notes = []
        for marked, happened, consequence in [
            (np.isinf, "ran off to infinity", _INFINITE_NOTE),
            (np.isnan, "were not determined by the data", "are left out"),
        ]:
            counts = marked(self.replicates).sum()
            counts = counts[counts > overlooked * len(self.replicates)]
            if names := [f"{name} in {count:,}" for name, count in counts.items()]:
                notes.append(
                    f"Of {len(self.replicates):,} replicates, some estimates {happened}: "
                    f"{listed(names)}. These {consequence}."
                )
        return notes

    @property
    def _finite(self) -> pd.DataFrame:
        return self.replicates.where(np.isfinite(self.replicates) & ~self._unbounded.to_numpy())

    @property
    def _unbounded(self) -> pd.Series:
        return (self.replicates.abs() == np.inf).mean() > _MOST_INFINITE

    def __iter__(self) -> Iterator[Any]:
        return iter((self.mean, self.bse, self.replicates))

    def __getitem__(self, place: int) -> Any:
        return tuple(self)[place]

    def __repr__(self) -> str:
        return f"<BootstrapResults: {self.nrep:,} replicates, {self.n_failed:,} failed>"


def _limits(draws: Floats, estimate: float, reach: Floats, corrected: bool) -> Floats:
    if len(draws) < 2:
        return np.full(2, np.nan)
    if corrected:
        below = (np.sum(draws < estimate) + np.sum(draws <= estimate) + 1) / (2 * len(draws) + 2)
        reach = reach + 2 * ndtri(below)
    # Interpolation is undefined beside an infinite replicate, so the limit moves out to it.
    with np.errstate(invalid="ignore"):
        limits = np.quantile(draws, ndtr(reach))
    low, high = ndtr(reach)
    outer = np.quantile(draws, low, method="lower"), np.quantile(draws, high, method="higher")
    return np.where(np.isnan(limits), outer, limits)


@dataclass(frozen=True, eq=False, repr=False)
class ClusterInfluence:
    """The influence of each top-level cluster, under statsmodels' names.

    Attributes
    ----------
    d_params : DataFrame
        The estimates less those without the cluster, with a row for each cluster.
    failures : dict
        How many refits failed, by reason. Their rows are NaN.
    """

    d_params: pd.DataFrame
    failures: dict[str, int]
    _covariance: Floats

    @cached_property
    def dfbetas(self) -> pd.DataFrame:
        """`d_params` in the fit's standard errors."""
        return self.d_params / np.sqrt(np.diag(self._covariance))

    @cached_property
    def cooks_distance(self) -> tuple[pd.Series, pd.Series]:
        """Cook's distances and, as in statsmodels, their tail probabilities.

        A distance is ``d' inverse(V) d / k``, where ``d`` is a row of `d_params`, ``V`` is the
        fit's covariance and ``k`` its rank. Parameters without a standard error are left out.
        """
        errors = np.sqrt(np.diag(self._covariance))
        known = errors > 0
        # Correlations, unlike covariances, have a rank that does not depend on units.
        sizes, axes = np.linalg.eigh((self._covariance / np.outer(errors, errors))[known][:, known])
        kept = sizes > 1e-11
        changes, rank = self.dfbetas.to_numpy()[:, known], max(1, int(kept.sum()))
        finite = np.where(np.isinf(changes), 0, changes)
        squares = np.square(finite @ axes[:, kept]) @ (1 / sizes[kept])
        squares[np.isinf(changes).any(axis=1)] = np.inf
        index = self.d_params.index
        distances = pd.Series(squares / rank, index, name="cooks_d")
        return distances, pd.Series(chdtrc(rank, squares), index, name="pvalue")

    def summary_frame(self) -> pd.DataFrame:
        """A row for each cluster: ``dfb_`` and each parameter's name, then ``cooks_d``."""
        return self.dfbetas.add_prefix("dfb_").assign(cooks_d=self.cooks_distance[0].to_numpy())

    def __repr__(self) -> str:
        return f"<ClusterInfluence of {len(self.d_params):,} clusters>"
