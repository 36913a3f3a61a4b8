"""Predictions with their standard errors and intervals."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from lvmodels.api.results_core import FLAT_SHARE, ResultsCore, moves_along
from lvmodels.arrays import Floats
from lvmodels.core.structure import Kind
from lvmodels.data.records import Response
from lvmodels.display.labels import crossed
from lvmodels.families.links import link_named
from lvmodels.inference.intervals import wald_intervals
from lvmodels.predict.population import Population
from lvmodels.predict.rows import Layout, Output, PriorRows, category_scores


class Uncertainty:
    """Standard errors of functions of some entries, whose ``jacobian`` is by `params`.

    A dispersion or probability on the boundary is held there. A function that changes along a
    direction which the data do not determine gets NaN; one that merely involves such parameters
    does not.
    """

    def __init__(self, results: ResultsCore, jacobian: Floats) -> None:
        fit, estimated = results._fit, results._listing.estimated
        chart = fit.jacobian[estimated]
        # The chart is smooth through an SD of zero or singular correlations. Holding one of those
        # would drop the part of a change that cancels what the others do.
        smooth = results._listing.of_kind(Kind.SD, Kind.CORR)[estimated]
        held = np.isin(estimated, fit.boundary) & ~(smooth & np.isfinite(chart).all(axis=1))
        unknown = np.isin(estimated, results._findings.undetermined) & ~np.isin(
            estimated, fit.boundary
        )
        unknown &= ~moves_along(chart, results._findings.flat)
        unknown |= ~np.isfinite(chart).all(axis=1)
        self._unknown = jacobian[:, unknown & ~held]
        self._slope = jacobian @ np.where((held | unknown)[:, None], 0, chart)
        self._flat = self._slope @ results._findings.flat
        self._covariance = self._slope @ results._covariance @ self._slope.T

    def errors(self, gradient: Floats) -> Floats:
        """(..., functions) from gradients shaped (..., entries, functions)."""
        variance = _quadratic(self._covariance, gradient)
        if self._unknown.any():
            variance[(self._unknown.T @ gradient).any(axis=-2)] = np.nan
        if self._flat.any():
            along = np.square(self._flat.T @ gradient).sum(axis=-2)
            variance[along > FLAT_SHARE**2 * _quadratic(self._gram, gradient)] = np.nan
        return np.sqrt(np.maximum(variance, 0))

    @cached_property
    def _gram(self) -> Floats:
        return self._slope @ self._slope.T


def derived_errors(results: ResultsCore, gradients: Floats) -> Floats:
    """The standard errors of functions with these (functions, params) gradients."""
    return Uncertainty(results, np.eye(gradients.shape[1])).errors(gradients.T)


def _quadratic(matrix: Floats, gradient: Floats) -> Floats:
    return np.einsum("...en,...en->...n", matrix @ gradient, gradient)


class Prediction:
    """What ``get_prediction`` returns.

    Attributes
    ----------
    predicted_mean, se_mean : Series or DataFrame
        Laid out as ``predict`` lays them out. ``predicted`` and ``se`` are the same.
    """

    def __init__(self, results: ResultsCore, rows: PriorRows) -> None:
        self._layout = rows.layout
        self._found = [_with_errors(results, output, population) for output, population in rows]
        self._cases = [population.case for population in rows.populations]
        self._tables = self._spread(self._found)
        self.predicted_mean, self.se_mean = (self._layout.labelled(t.copy()) for t in self._tables)
        self.predicted, self.se = self.predicted_mean, self.se_mean

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """The lower and upper limits, with a row for each row of `summary_frame`."""
        return np.column_stack([table.T.ravel() for table in self._limits(alpha)])

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """``mean``, ``mean_se``, ``mean_ci_lower`` and ``mean_ci_upper``, as for a GLM.

        Where a row has several predictions, the index gains a level for items or categories.
        """
        figures = [table.T.ravel() for table in (*self._tables, *self._limits(alpha))]
        names = ["mean", "mean_se", "mean_ci_lower", "mean_ci_upper"]
        return pd.DataFrame(dict(zip(names, figures, strict=True)), _stacked(self._layout))

    def _limits(self, alpha: float) -> list[Floats]:
        limits = []
        for output, own in zip(self._layout.outputs, self._found, strict=True):
            mean, error = own.reshape(2, -1)
            both = interval(output.response, self._layout.which, mean, error, alpha)
            limits.append(both.T.reshape(own.shape))
        return self._spread(limits)

    def _spread(self, pairs: list[Floats]) -> list[Floats]:
        """Two tables, from each section's (2, outputs, cases)."""
        return [
            self._layout.fill(
                pair[side] if case is None else pair[side][:, case]
                for pair, case in zip(pairs, self._cases, strict=True)
            )
            for side in range(2)
        ]

    def __repr__(self) -> str:
        return repr(self.summary_frame())


def _with_errors(results: ResultsCore, output: Output, population: Population) -> Floats:
    """(2, outputs, cases)."""
    uncertainty = Uncertainty(results, population.jacobian)

    def pair(_: slice, value: Floats, gradient: Any) -> Floats:
        return np.array([value, np.where(np.isnan(value), np.nan, uncertainty.errors(gradient))])

    blocks = population.map(output.readout, True, pair)
    return np.concatenate(list(blocks), axis=2)


@np.errstate(all="ignore")
def interval(response: Response, which: str, mean: Floats, error: Floats, alpha: float) -> Floats:
    """(means, 2) limits, formed on the link's scale as a GLM's are, or else on the logit's."""
    if which == "linear" or response.family == "gaussian":
        return wald_intervals(mean, error, alpha)
    if response.link == "log":
        limits = wald_intervals(mean, error, alpha, positive=True)
    elif response.family == "binomial" and which == "mean":
        link = link_named(response.link)
        linear = link.quantile(mean)
        limits = link.cdf(wald_intervals(linear, error / link.density(linear), alpha))
    else:
        scored = response.family == "ordinal" and which == "mean"
        scores = category_scores(response) if scored else np.array([0.0, 1.0])
        low, span = scores.min(), np.ptp(scores)
        limits = low + span * wald_intervals(
            (mean - low) / span, error / span, alpha, proportion=True
        )
    # A mean that has rounded to the end of its range has no place on the link's scale.
    return np.where(np.isnan(limits) & ~np.isnan(error[:, None]), mean[:, None], limits)


def _stacked(layout: Layout) -> pd.Index:
    if layout.single:
        return layout.design.index
    labels = layout.labels
    if labels.nlevels == 1:
        labels = labels.rename("item" if layout.design.spec.wide else "category")
    return crossed(layout.design.index, labels)
