"""Predictions with their standard errors and intervals."""

from typing import Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats
from lvmodels.design.records import Response
from lvmodels.engine.prediction.population import Population
from lvmodels.families.links import link_named
from lvmodels.results.core import ResultsCore
from lvmodels.results.intervals import wald_intervals
from lvmodels.results.prediction.layout import Layout, Output, category_scores
from lvmodels.results.prediction.rows import PriorRows
from lvmodels.results.prediction.uncertainty import Uncertainty
from lvmodels.results.text.labels import crossed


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
