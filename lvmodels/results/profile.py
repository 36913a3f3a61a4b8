"""A profile likelihood, with its intervals and plot."""

import warnings
from functools import partial
from operator import call
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from lvmodels.diagnostics.profiling import Point, Profiler
from lvmodels.engine.accuracy import promised
from lvmodels.engine.parallel import map_jobs
from lvmodels.progress import progress_bar
from lvmodels.results import figures
from lvmodels.results.intervals import critical_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_REACH = critical_value(0.01)
# Values are fitted in runs, each from the last. The runs do not depend on the number of workers.
_RUN = 6


class Profile:
    """The largest log-likelihood at each value of one parameter. See `LatentResults.profile`.

    Attributes
    ----------
    name : str
    estimate : float
    table : DataFrame
        A row for each ``value``, which is also the index: ``llf``, ``lr`` (twice its shortfall
        from the maximum) and ``converged``. A failed point has NaN.
    params : DataFrame
        The estimates at each value.
    failures : dict
        The reason for each value at which the fit failed.
    """

    def __init__(
        self, profiler: Profiler, values: list[float] | None, n_jobs: int | None, disp: bool | None
    ) -> None:
        self._profiler, self._n_jobs, self._disp = profiler, n_jobs, disp
        self._intervals: dict[float, list[float]] = {}
        structure, top = profiler.problem.structure, profiler.top
        self.name, self.estimate = structure.names[profiler.number], top.value
        if values is None:
            sides = self._map(
                [partial(profiler.outwards, sign, _REACH, [], False) for sign in (-1, 1)]
            )
            points = sorted([*sides[0].points, top, *sides[1].points], key=lambda one: one.value)
        else:
            below = sorted({value for value in values if value < top.value}, reverse=True)
            above = sorted({value for value in values if value >= top.value})
            runs = [
                side[k : k + _RUN] for side in (below, above) for k in range(0, len(side), _RUN)
            ]
            found = self._map([partial(profiler.along, run) for run in runs])
            by_value = {point.value: point for run in found for point in run}
            points = [by_value[value] for value in values]
        self._points: list[Point] = points

        index = pd.Index([point.value for point in points], name=self.name)
        llf = np.array([point.loglike for point in points])
        lr = np.maximum(2 * (top.loglike - llf), 0)
        columns = {"value": index, "llf": llf, "lr": lr, "converged": ~np.isnan(llf)}
        self.table = pd.DataFrame(columns, index=index)
        every = pd.DataFrame([point.values for point in points], index, structure.names)
        self.params = every.loc[:, np.isnan(structure.restrictions.fixed)]
        self.failures = {point.value: point.failure for point in points if point.failure}
        self._warn(of_failures=values is not None)

    def conf_int(self, alpha: float = 0.05) -> pd.Series:
        """The values that a likelihood-ratio test at level ``alpha`` does not reject.

        Further fits locate each end, whatever the values in `table`. Where the data set no limit,
        the end is that of the parameter's range: 0 for an SD, 1 for a correlation, or infinity.

        Returns
        -------
        Series
            The lower and upper limits, labelled 0 and 1. One is NaN, with a warning, if fits
            failed before it was reached.
        """
        root, top = critical_value(alpha), self.estimate
        if alpha not in self._intervals:
            jobs = []
            for sign in -1, 1:
                known = [point for point in self._points if sign * (point.value - top) > 0]
                jobs.append(partial(self._profiler.outwards, sign, root, known, True))
            self._intervals[alpha] = [side.limit for side in self._map(jobs)]
        limits = pd.Series(self._intervals[alpha], name=self.name)
        if limits.isna().any():
            warnings.warn(
                f"A limit for {self.name} is NaN, as the fits failed before reaching it. Call "
                "profile with values closer together on that side.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return limits

    def plot(self, alpha: float = 0.05, ax: "Axes | None" = None) -> "Figure":
        """The likelihood-ratio statistic by value. Those under the line form the interval.

        Parameters
        ----------
        alpha : float
        ax : matplotlib Axes, optional
        """
        from scipy.interpolate import PchipInterpolator

        cutoff = critical_value(alpha) ** 2
        figure, (ax,) = figures.panels(ax, 1, (5.5, 3.8))
        lr = self.table["lr"].dropna().groupby(level=0).first()
        inside = len(lr) > 0 and lr.index[0] <= self.estimate <= lr.index[-1]
        through = lr.combine_first(pd.Series(0.0, [self.estimate])) if inside else lr
        (dots,) = ax.plot(lr.index, lr, "o", markersize=4)
        if len(through) > 1:
            # The signed root is nearly straight, so few points give a true curve.
            root = np.sign(through.index - self.estimate) * np.sqrt(through.to_numpy())
            places = np.linspace(0, len(through) - 1, 20 * len(through))
            grid = np.interp(places, np.arange(len(through)), through.index)
            ax.plot(grid, PchipInterpolator(through.index, root)(grid) ** 2, color=dots.get_color())
        ax.axhline(cutoff, color="grey", linestyle="--", label=f"{100 * (1 - alpha):g}% limit")
        if inside:
            ax.axvline(self.estimate, color="grey", linestyle=":", label="estimate")
        if self.failures:
            ax.plot(list(self.failures), [0] * len(self.failures), "x", color="C3", label="failed")
        ax.set_xlabel(self.name, parse_math=False)
        ax.set_ylabel("Likelihood-ratio statistic")
        ax.legend()
        return figure

    def __repr__(self) -> str:
        return self.table.drop(columns="value").to_string()

    def _map(self, jobs: list[partial[Any]]) -> list[Any]:
        with progress_bar(self._disp, "Profiling", len(jobs)) as advance:
            return map_jobs(call, jobs, self._n_jobs, lambda _: advance(self.name))

    def _warn(self, of_failures: bool) -> None:
        messages, fit = [], self._profiler.fit
        # An automatic profile feels for the edge of the possible values, and may step over it.
        if self.failures and of_failures:
            reasons = "; ".join(f"{value:g} ({why})" for value, why in self.failures.items())
            messages.append(f"The fit failed with {self.name} at {reasons}. Those rows are NaN.")
        best = int(self.table["llf"].fillna(-np.inf).argmax())
        gain = self.table["llf"].iloc[best] - fit.loglike
        if gain > 5 * promised(fit.loglike, fit.integration.dimensions).loglike:
            messages.append(
                f"At {self.name} = {self.table.index[best]:g} the log-likelihood is {gain:.3g} "
                "above the fit's, which is then not the maximum. Fit again with that row of the "
                "profile's params as start_params."
            )
        for message in messages:
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
