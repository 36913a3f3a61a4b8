"""The bootstrap, by resampling clusters or by simulation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from lvmodels.arrays import Floats, Ints
from lvmodels.core.groups import split
from lvmodels.core.problem import Problem
from lvmodels.core.simulation import Simulator, individuals
from lvmodels.core.weights import unit_frequencies
from lvmodels.display.labels import listed
from lvmodels.display.tables import Report, Table, interval_headings, number
from lvmodels.exceptions import warn
from lvmodels.inference.covariance import CovarianceRequest
from lvmodels.inference.estimate import Estimate
from lvmodels.inference.wald import critical_value, estimate_table
from lvmodels.resample.refitting import (
    Refitter,
    Replicate,
    failure_text,
    recounted,
    replicate_params,
    run_refits,
    seeds,
)
from lvmodels.spec.options import check_choice

Resampler = Callable[[np.random.Generator], Problem]

# A smaller share of replicates without a finite estimate gets a note but no warning.
_WORTH_A_WARNING = 0.01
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
        return Report(tables, notes + _shortfalls(self.replicates))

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


def bootstrap(
    estimate: Estimate,
    nrep: int = 200,
    method: str | None = None,
    *,
    groups: Any = None,
    starts: int | None = None,
    rng: Any = None,
    n_jobs: int | None = None,
    disp: bool | None = None,
) -> BootstrapResults:
    """Refit the model to resampled clusters, or to data simulated from this fit.

    Each refit starts at the estimates and uses the same integration. Its signs, rotation and
    order of classes are matched to theirs.

    Parameters
    ----------
    nrep : int
        The number of replicates. Intervals need 1,000 or more to be steady.
    method : {"cluster", "parametric"}, optional
        ``"cluster"`` draws top-level clusters with replacement, each with its sampling weight;
        one with a frequency counts as that many, and each group of ``by`` keeps its size.
        ``"parametric"`` draws as `simulate` does.
        The default is ``"cluster"``, unless crossed groups leave no independent clusters.
    groups : str or array_like, optional
        Larger clusters to resample, such as a survey's primary sampling units.
    starts : int, optional
        Starting points for each refit; those after the first are random.
    rng : int or numpy.random.Generator, optional
    n_jobs : int, optional
        joblib's workers. By default `joblib.parallel_config` decides; without one, a long run
        of small fits uses the cores, up to 8. Results do not depend on it.
    disp : bool, optional
        Whether to show progress, as in ``fit``.

    Returns
    -------
    BootstrapResults

    Warns
    -----
    ConvergenceWarning
        If refits failed, or over 1% left a parameter without a finite estimate.

    Examples
    --------
    >>> import lvmodels as lv
    >>> res = lv.FactorModel.from_formula(
    ...     "y1 + y2 + y3 ~ 1", lv.datasets.load_influenza(), factors=1,
    ...     family="binomial", freq_weights="count",
    ...     constraints="loading[F1,y1] = loading[F1,y2] = loading[F1,y3]").fit()
    >>> boot = res.bootstrap(20, rng=0)
    >>> boot.replicates.shape, boot.n_failed
    ((20, 6), 0)
    """
    draw, description = _resampler(estimate, method, groups)
    job = partial(_replicate, Refitter.of(estimate, starts), draw)
    found, failures = run_refits("Bootstrap", job, seeds(nrep, rng), n_jobs, disp)
    table = pd.DataFrame(replicate_params(estimate, found, nrep), columns=estimate.parameters.index)
    table = table.loc[list(found)].rename_axis("replicate")
    for message in _shortfalls(table, overlooked=_WORTH_A_WARNING):
        warn(message, ConvergenceWarning)
    return BootstrapResults(estimate.params, table, nrep, failures, description)


def resampled(problem: Problem, groups: Ints | None, rng: np.random.Generator) -> Problem:
    """As many clusters as the data stand for, drawn with replacement; or as many ``groups``."""
    frequency = unit_frequencies(problem.clusters)
    if groups is not None:
        count = groups.max() + 1
        drawn = np.bincount(rng.integers(count, size=count), minlength=count)
        return recounted(problem, frequency * drawn[groups])
    counts = np.zeros(len(frequency))
    for own in _strata(problem):
        total = frequency[own].sum()
        counts[own] = rng.multinomial(round(total), frequency[own] / total)
    return recounted(problem, counts)


def _strata(problem: Problem) -> list[Ints]:
    """The clusters of each group of ``by``, which keeps its size; otherwise all clusters as one."""
    each = [part.units[0] for part in split(problem)] if problem.structure.groups else []
    return (
        each if sum(map(len, each)) == problem.clusters.size else [np.arange(problem.clusters.size)]
    )


def _resampler(estimate: Estimate, method: str | None, groups: Any) -> tuple[Resampler, str]:
    """The function that draws a replicate's problem, and what it does."""
    design = estimate.source.with_rows()
    if method is None:
        method = "cluster" if design.problem.has_clusters or groups is not None else "parametric"
    check_choice("method", method, "cluster", "parametric")
    if method == "parametric":
        if groups is not None:
            raise ValueError("groups has no meaning with method='parametric'. Leave it out.")
        simulator = Simulator(individuals(design.problem).problem, estimate.maximum.values)
        return simulator.draw_problem, "simulated from the fit"
    if estimate.request.strata is not None or estimate.request.population is not None:
        raise ValueError(
            "This fit has strata or a finite population, which resampling its clusters would "
            "ignore. Use its own standard errors, which follow that design."
        )
    if groups is None and estimate.request.cov_type == "cluster":
        raise ValueError(
            "This fit has cov_type='cluster', so its top-level units are not independent. "
            "Name the clusters to resample with groups=."
        )
    kind = ("robust", None) if groups is None else ("cluster", {"groups": groups})
    request = CovarianceRequest.check(design, *kind)
    problem = request.clustered(design.problem)
    return partial(resampled, problem, request.clusters), f"resampled from {request.units}"


def _replicate(refitter: Refitter, draw: Resampler, seed: Any) -> Replicate | str:
    rng = np.random.default_rng(seed)
    return refitter.replicate(draw(rng), rng)


def _shortfalls(replicates: pd.DataFrame, overlooked: float = 0.0) -> list[str]:
    """What becomes of the replicates that are not finite, where they are over this share."""
    notes = []
    for marked, happened, consequence in [
        (np.isinf, "ran off to infinity", _INFINITE_NOTE),
        (np.isnan, "were not determined by the data", "are left out"),
    ]:
        counts = marked(replicates).sum()
        counts = counts[counts > overlooked * len(replicates)]
        if names := [f"{name} in {count:,}" for name, count in counts.items()]:
            notes.append(
                f"Of {len(replicates):,} replicates, some estimates {happened}: "
                f"{listed(names)}. These {consequence}."
            )
    return notes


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
