"""Profile likelihoods: maximising with one parameter held, and the intervals and plot."""

from dataclasses import dataclass, replace
from functools import partial
from operator import call
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from lvmodels.arrays import Floats
from lvmodels.core.problem import Problem, constrained
from lvmodels.core.roles import dispersion_units
from lvmodels.core.structure import Kind, Parameter
from lvmodels.display import figures
from lvmodels.display.progress import progress_bar
from lvmodels.estimate.accuracy import promised
from lvmodels.estimate.fit import SAME_MAXIMUM, Fit
from lvmodels.estimate.fitting import refit
from lvmodels.estimate.restricted import Restricted, free_effects
from lvmodels.exceptions import warn
from lvmodels.families import Range
from lvmodels.inference.estimate import Estimate
from lvmodels.inference.wald import critical_value
from lvmodels.parallel import map_jobs
from lvmodels.spec.options import check_jobs
from lvmodels.text import suggestion

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


# The root is that of twice the loss in log-likelihood: about the distance in standard errors.
# Steps aim to raise it by the first of these, and an interval's end is found within the second.
_ROOT_STEP, _ROOT_TOLERANCE = 0.6, 0.002
# An automatic profile reaches the 99% limits. Gaps are filled only below a root of 4, past any use.
_REACH, _FILLED_REACH = critical_value(0.01), 4
# Limits on the fits for one side, in case the likelihood is rough or undefined.
_MOST_STEPS, _MOST_FAILURES, _MOST_FILLS, _MOST_REFINEMENTS = 25, 4, 4, 8
# A gap whose first half has under this share of its rise may hide a jump.
_JUMP = 0.35
# A profile has levelled off once a far step loses this little. Far is so many `Profiler.unit`,
# or all but this share of the way to the end of the range.
_LEVEL_LOSS, _FAR_UNITS, _NEAR_EDGE = 0.02, 4, 1e-3
# On the boundary, a parameter with a smaller gradient is stationary in the optimiser's coordinates.
_STATIONARY = 1e-4
# Below these log-odds of a structural zero, a profile is level only as there are next to none.
_LEAST_LOG_ODDS = -8.0
# A point beats the fit if it is higher by so many times the promised accuracy.
_CLEAR_GAIN = 5
# Values are fitted in runs, each from the last. The runs do not depend on the number of workers.
_RUN = 6
# A fixed effect that is held at exactly zero loses its column, which REML needs.
_ALMOST_ZERO = 1e-100


def profile(
    estimate: Estimate,
    name: str,
    values: Any = None,
    *,
    n_jobs: int | None = None,
    disp: bool | None = None,
) -> "Profile":
    """Maximise the likelihood again at each of some values of one parameter.

    A REML fit profiles the restricted likelihood, always with the fit's own fixed-effect columns.
    A fit with priors profiles the log-likelihood plus the log prior.

    Parameters
    ----------
    name : str
        One of ``params``. Parameters that are tied to it move with it.
    values : list of float, optional
        By default they span the 99% likelihood interval, as far as the data limit it.
    n_jobs : int, optional
        Workers, through joblib; by default as `joblib.parallel_config` says. Results do not
        depend on it.
    disp : bool, optional
        Whether to show progress.

    Returns
    -------
    Profile
        With ``table``, ``conf_int()`` and ``plot()``.

    Warns
    -----
    ConvergenceWarning
        If the fit failed at one of ``values``, or beat the maximum.

    Examples
    --------
    >>> import lvmodels as lv
    >>> results = lv.FactorModel.from_formula(
    ...     "y1 + y2 + y3 + y4 ~ 1", lv.datasets.load_influenza(), family="binomial",
    ...     factors={"frailty": "y1 + y2 + y3 + y4"}, identify="first", freq_weights="count",
    ...     constraints="loading[frailty,y2] = 1, loading[frailty,y3] = 1").fit()
    >>> results.profile("sd[frailty]").conf_int().round(1).tolist()
    [0.9, 1.8]
    """
    check_jobs(n_jobs)
    estimate.refuse_sampling_weights("A profile", "conf_int, which uses robust standard errors")
    design, shown = estimate.source.with_rows(), estimate.parameters
    if name not in shown.param_names:
        fixed = name in shown.names
        advice = "It is fixed." if fixed else suggestion(str(name), shown.param_names, "parameters")
        raise ValueError(f"name={name!r} is not one of the estimated parameters. {advice}")
    number = shown.names.index(name)
    if design.spec.exploratory > 1 and shown.of_kind(Kind.LOADING, Kind.PATH, Kind.CORR)[number]:
        raise ValueError(
            f"{name} depends on the rotation, which the likelihood does not see. Profile it in "
            "a confirmatory model, with factors={...}."
        )
    profiler = Profiler.of(estimate, number)
    if values is not None:
        values = _checked_values(values, profiler.parameter)
    return Profile(profiler, values, n_jobs, disp)


def _checked_values(values: Any, parameter: Parameter) -> list[float]:
    name, ends = parameter.name, parameter.range.value
    try:
        numbers = np.array(values, dtype=float, ndmin=1)
    except (TypeError, ValueError):
        numbers = np.zeros(0)
    if numbers.ndim > 1 or not len(numbers):
        raise ValueError(f"values={values!r} must be a list of numbers for {name}, or None.")
    inside = np.isfinite(numbers) & (numbers >= ends[0]) & (numbers <= ends[1])
    for value in numbers[~inside | ((numbers == 0) & (parameter.kind is Kind.DISPERSION))]:
        raise ValueError(
            f"values holds {value:g}, but {name} lies between {ends[0]:g} and {ends[1]:g}. Values "
            "are on the scale that the summary prints."
        )
    return numbers.tolist()


class ProfilePoint(NamedTuple):
    value: float
    criterion: float  # the log-likelihood with any further terms of the fit; NaN if that failed
    values: Floats
    failure: str = ""


class _HalfProfile(NamedTuple):
    """The points on one side of the estimate, and the end of the likelihood interval there."""

    points: list[ProfilePoint]
    limit: float  # infinite, or the end of the parameter's range, if the data set none; NaN if lost


@dataclass(frozen=True, eq=False)
class Profiler:
    """Each result depends only on its arguments, so any worker may compute it."""

    problem: Problem
    fit: Fit
    number: int  # of the parameter
    error: float  # its standard error, or NaN
    slope: Floats  # how the other estimates change with it

    @classmethod
    def of(cls, estimate: Estimate, number: int) -> "Profiler":
        problem, fit = estimate.source.with_rows().problem, estimate.maximum
        error = float(estimate.bse[estimate.parameters.names[number]])
        slope = np.zeros(len(fit.values))
        if np.isfinite(error):
            covariance = np.nan_to_num(estimate.cov_values[number])
            slope = covariance / covariance[number]
        if estimate.reml:
            terms = (Restricted(free_effects(problem.structure)),)
            fit = replace(fit, options=replace(fit.options, terms=terms))
        return cls(problem, fit, number, error, slope)

    @property
    def top(self) -> ProfilePoint:
        return ProfilePoint(
            float(self.fit.values[self.number]), self.fit.criterion, self.fit.values
        )

    @property
    def parameter(self) -> Parameter:
        return self.problem.structure.parameters[self.number]

    @property
    def ends(self) -> tuple[float, ...]:
        """Of the parameter's range, or of the part that its prior allows."""
        priors = self.problem.structure.priors
        prior = priors and priors.by_parameter.get(self.number)
        return tuple(prior.ends) if prior else self.parameter.range.value

    @property
    def unit(self) -> float:
        """A change that moves the linear predictors by about 1."""
        unit = float(np.linalg.norm(self.fit.jacobian[self.number]))
        lost = not np.isfinite(unit) or (self.number in self.fit.boundary and unit < _STATIONARY)
        if self.parameter.kind is Kind.DISPERSION and self.number in self.fit.boundary:
            return float(dispersion_units(self.problem)[self.number]) / 4 or 1.0
        if lost and self.parameter.kind is Kind.PROBABILITY:
            return 0.1
        return 1.0 if lost or self.parameter.range is Range.CORRELATION else unit

    def root(self, point: ProfilePoint) -> float:
        return float(np.sqrt(2 * max(self.fit.criterion - point.criterion, 0)))

    def along(self, values: list[float]) -> list[ProfilePoint]:
        """At these values in turn, each fit starting from those before it."""
        points: list[ProfilePoint] = []
        for value in values:
            points.append(self.at(value, points))
        return points

    def outwards(
        self, sign: int, root: float, known: list[ProfilePoint], refine: bool
    ) -> _HalfProfile:
        """Go on from the ``known`` points of one side until the profile passes ``root``."""
        points, edge = list(known), self.ends[sign > 0]
        # A dispersion only approaches zero, and a correlation of errors its limits.
        is_open = self.parameter.kind in (Kind.DISPERSION, Kind.ERROR_CORR, Kind.DECAY)
        priors = self.problem.structure.priors
        is_open |= bool(priors and priors.excludes(self.number, edge))
        from_no_share = sign > 0 and self.parameter.predictor and self.parameter.intercept
        from_no_share = from_no_share and self.top.value < _LEAST_LOG_ODDS
        barrier, failures = edge, 0
        for _ in range(_MOST_STEPS):
            good = self._good(points)
            last = good[-1]
            if self.root(last) >= root:
                points = self._filled(points)
                if self.root(self._good(points)[-1]) < root:
                    continue
                return self._crossing(points, root, refine)
            value = last.value + sign * self._step(good)
            if from_no_share and last.value < 0:
                value = max(last.value + 1, _LEAST_LOG_ODDS)
            elif last.value == edge or self._is_level(good, edge):
                return _HalfProfile(points, edge)
            if sign * (value - barrier) >= 0:
                reachable = barrier == edge and not (is_open or failures)
                value = edge if reachable else barrier + (last.value - barrier) / 5
            points.append(self.at(value, points))
            if points[-1].failure:
                barrier, failures = value, failures + 1
                if failures == _MOST_FAILURES:
                    break
        return _HalfProfile(points, np.nan)

    def _good(self, points: list[ProfilePoint]) -> list[ProfilePoint]:
        """The estimate, then the successful points from near to far."""
        good = {point.value: point for point in (*points, self.top) if not point.failure}
        return sorted(good.values(), key=lambda point: abs(point.value - self.top.value))

    def _step(self, good: list[ProfilePoint]) -> float:
        if len(good) == 1:
            return float(np.fmin(_ROOT_STEP * self.error, self.unit / 2))
        rise = max(self.root(good[-1]) - self.root(good[-2]), 1e-9)
        return abs(good[-1].value - good[-2].value) * float(np.clip(_ROOT_STEP / rise, 0.3, 3))

    def _is_level(self, good: list[ProfilePoint], edge: float) -> bool:
        if len(good) < 4:
            return False
        top, (before, last) = self.top.value, good[-2:]
        if np.isfinite(edge):
            far = abs(last.value - edge) < _NEAR_EDGE * abs(top - edge)
        else:
            reach = abs(last.value - top)
            far = reach > max(_FAR_UNITS * self.unit, 2 * abs(before.value - top))
        return far and before.criterion - last.criterion < _LEVEL_LOSS

    def _filled(self, points: list[ProfilePoint]) -> list[ProfilePoint]:
        """With further points wherever a step rose much more than was meant.

        Such a step may have led to a lower maximum. If so, the points beyond it are dropped.
        """
        for _ in range(_MOST_FILLS):
            good = self._good(points)
            roots = np.minimum([self.root(point) for point in good], _FILLED_REACH)
            gap = int(np.diff(roots).argmax())
            if roots[gap + 1] - roots[gap] < 2 * _ROOT_STEP or points[-1].failure:
                break
            inner, outer = good[1 : gap + 1], good[gap + 1]
            middle = self.at((good[gap].value + outer.value) / 2, inner)
            points = [*points, middle]
            if self.root(middle) - roots[gap] < _JUMP * (roots[gap + 1] - roots[gap]):
                again = self.at(outer.value, [*inner, middle])
                if again.criterion > outer.criterion + SAME_MAXIMUM:
                    return [*inner, middle, again]
        return points

    def _crossing(self, points: list[ProfilePoint], root: float, refine: bool) -> _HalfProfile:
        from scipy.interpolate import PchipInterpolator

        for _ in range(_MOST_REFINEMENTS):
            good = self._good(points)
            distances = [abs(point.value - self.top.value) for point in good]
            excess = [self.root(point) - root for point in good]
            distance = PchipInterpolator(distances, excess).solve(0, extrapolate=False)
            limit = self.top.value + np.sign(good[-1].value - self.top.value) * distance[0]
            if not refine or np.abs(excess).min() < _ROOT_TOLERANCE:
                break
            points = [*points, self.at(limit, points)]
            if points[-1].failure:
                return _HalfProfile(points, np.nan)
        return _HalfProfile(points, float(limit))

    def at(self, value: float, known: list[ProfilePoint]) -> ProfilePoint:
        if value == self.top.value:
            return self.top
        constant = value or (_ALMOST_ZERO if self.parameter.kind is Kind.FIXED else 0.0)
        problem = constrained(self.problem, {self.number: constant})
        held = problem.structure.restrictions

        near, *others = sorted(self._good(known), key=lambda point: abs(point.value - value))
        slope = self.slope
        if others:
            slope = (others[0].values - near.values) / (others[0].value - near.value)
        failure = ""
        for start in near.values + slope * (value - near.value), near.values, None:
            if start is not None:
                start = held.origin + held.basis @ start[held.free]
                if not _in_range(problem, start):
                    continue
            try:
                fit = refit(self.fit, problem, start=start)
            except ValueError:
                failure = failure or "the likelihood is undefined there"
                continue
            if fit.converged:
                return ProfilePoint(value, fit.criterion, fit.values)
            failure = fit.message
        return ProfilePoint(value, np.nan, np.full(len(slope), np.nan), failure)


def _in_range(problem: Problem, values: Floats) -> bool:
    low, high = np.transpose([parameter.range.value for parameter in problem.structure.parameters])
    return bool(((low <= values) & (values <= high)).all())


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
        self._points: list[ProfilePoint] = points

        index = pd.Index([point.value for point in points], name=self.name)
        llf = np.array([point.criterion for point in points])
        lr = np.maximum(2 * (top.criterion - llf), 0)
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
            warn(
                f"A limit for {self.name} is NaN, as the fits failed before reaching it. Call "
                "profile with values closer together on that side.",
                ConvergenceWarning,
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
        gain = self.table["llf"].iloc[best] - fit.criterion
        if gain > _CLEAR_GAIN * promised(fit.criterion, fit.integration.dimensions).loglike:
            messages.append(
                f"At {self.name} = {self.table.index[best]:g} the log-likelihood is {gain:.3g} "
                "above the fit's, which is then not the maximum. Fit again with that row of the "
                "profile's params as start_params."
            )
        for message in messages:
            warn(message, ConvergenceWarning)
