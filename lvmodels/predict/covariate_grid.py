"""Predictions averaged over a grid of covariates: what marginal effects and curves are made of.

A grid is a frame of weighted rows, each in one *cell*. A cell's average is ``sum(w m) / sum(w)``
over its rows, for weights ``w`` and predictions ``m``.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from lvmodels.arrays import Floats, Ints
from lvmodels.core.weights import unit_weights
from lvmodels.data.dataset import as_frame
from lvmodels.design.design import covariate_columns
from lvmodels.families.readouts import Linear, Readout
from lvmodels.inference.estimate import Estimate
from lvmodels.inference.wald import Wald, wald
from lvmodels.predict.prior import PriorAverage
from lvmodels.predict.rows import PredictionTable, PriorRows, is_posterior
from lvmodels.text import suggestion


@dataclass(frozen=True, eq=False)
class CovariateGrid:
    frame: pd.DataFrame  # under a plain index
    weights: Floats
    cell: Ints

    @classmethod
    def one_cell(cls, frame: pd.DataFrame, weights: Floats) -> Self:
        return cls(frame.reset_index(drop=True), weights, np.zeros(len(frame), dtype=int))

    @classmethod
    def of(cls, estimate: Estimate, exog: Any) -> Self:
        """The complete rows of ``exog``, or the fitted ones with their weights at every level."""
        if exog is not None:
            design = estimate.design_for(exog, responses=False, groups=False)
            # The design's own columns are clean, and include any that are levels of the index.
            frame = as_frame(exog).rename(columns=str).reset_index(drop=True)
            frame[design.frame.columns] = design.frame.reset_index(drop=True)
            return cls.one_cell(frame.iloc[design.used], np.ones(len(design.used)))
        design = estimate.fitted_design()
        problem, weights = design.problem, np.ones(len(design.index))
        for section, source in zip(problem.sections, design.sources, strict=True):
            if section.weight is not None:
                weights[source.rows.T] = section.weight
        units = unit_weights(problem, len(problem.levels) - 1)[design.groupings[-1].units]
        return cls.one_cell(design.frame.iloc[design.used], weights[design.used] * units)

    def column(self, name: str, argument: str) -> pd.Series:
        if name not in self.frame:
            raise ValueError(
                f"{argument} names {name!r}, which is not among the model's columns. "
                + suggestion(str(name), self.frame.columns, "columns")
            )
        return self.frame[name]

    def at(self, values: dict[str, Any] | None, argument: str) -> Self:
        """These rows with some columns set."""
        for name in values or {}:
            self.column(name, argument)
        return replace(self, frame=self.frame.assign(**values or {}))

    def split(self, name: str, argument: str) -> tuple[Self, pd.Index]:
        """These rows with a cell for each value that a column has, and those values."""
        cell, values = pd.factorize(self.column(name, argument), sort=True, use_na_sentinel=False)
        return replace(self, cell=cell), values

    def crossed(self, name: str, values: list[Any]) -> Self:
        """Every row at each of these values of a column, which divide each cell into as many."""
        value, row = np.divmod(np.arange(len(values) * len(self.frame)), len(self.frame))
        frame = self.frame.iloc[row].reset_index(drop=True)
        frame[name] = pd.Index(values)[value]
        return type(self)(frame, self.weights[row], self.cell[row] * len(values) + value)

    def condensed(self, columns: list[str], most: int) -> Self:
        """One cell of at most so many rows, with the distribution of these columns.

        Equal rows become one. If too many are left, they are sorted and sampled systematically
        in proportion to their weights.
        """
        frame = self.frame[columns]
        if not columns:
            return self.one_cell(frame[:1], self.weights.sum(keepdims=True))
        kind = frame.groupby(columns, sort=False, observed=True, dropna=False).ngroup()
        frame = frame[~kind.duplicated()].reset_index(drop=True)
        weights = np.bincount(kind, self.weights)
        if len(frame) <= most:
            return self.one_cell(frame, weights)
        order = frame.sort_values(sorted(columns, key=lambda name: frame[name].nunique())).index
        running = np.cumsum(weights[order])
        chosen = order[running.searchsorted((np.arange(most) + 0.5) * running[-1] / most)]
        return self.one_cell(frame.loc[chosen], np.ones(most))


class GridPredictions:
    """What is averaged: a *quantity* for each item, and for each category where those apply.

    Attributes
    ----------
    covariates : dict
        The columns that predictions can be compared along.
    responses : list of Response
        Of each quantity.
    labels : dict
        Under "item" and "category", where they are needed, the label of each quantity.

    An ordinal location has no origin of its own; ``from_cuts`` measures it from the mean cut.
    """

    def __init__(
        self, estimate: Estimate, which: str, latent: Any, method: str, from_cuts: bool = False
    ) -> None:
        if is_posterior(latent):
            raise ValueError(
                f"{method} has no latent='posterior': it averages over rows whose clusters are not "
                "known. Use 'marginal', 'zero' or given values, or get_prediction() for clusters."
            )
        if np.ndim(latent) == 2 and len(latent) > 1:
            raise ValueError(
                f"{method} takes one row of values as latent, but got {len(latent):,}."
            )
        self._estimate, self.which, self._latent = estimate, which, latent
        design, self._from_cuts = estimate.design, from_cuts and which == "linear"
        self.covariates = covariate_columns(design)
        self.covariates.pop(design.spec.item or "", None)
        table = PredictionTable(design, which)
        pairs = [(r, c) for r, columns in enumerate(table.columns) for c in columns]
        self.responses = [design.responses[response] for response, _ in pairs]
        self._place = {(design.responses[r].label, c): n for n, (r, c) in enumerate(pairs)}
        keys = [table.keys[column] for _, column in pairs]
        self.labels: dict[str, list[Any]] = {}
        if design.spec.wide and which == "prob":
            items, categories = map(list, zip(*keys, strict=True))
            self.labels = {"item": items, "category": categories}
        elif design.spec.wide:
            self.labels["item"] = keys
        else:
            if design.spec.item:
                self.labels["item"] = [response.label for response in self.responses]
            if not table.single:
                self.labels["category"] = keys

    def averages(
        self, grid: CovariateGrid, factor: Floats | float = 1.0, logs: bool = False
    ) -> Floats:
        """(cells, quantities, 1 + params): each average, followed by its gradient.

        It is of each row's ``factor`` times its prediction or, with ``logs``, its logarithm.
        """
        cells, weights = int(grid.cell.max()) + 1, grid.weights * factor
        total = np.zeros((cells, len(self._place), 1 + len(self._estimate.parameters.estimated)))
        count = np.zeros((cells, len(self._place)))
        for output, prior in PriorRows(self._estimate, grid.frame, self.which, self._latent):
            places = [self._place[output.response.label, column] for column in output.columns]
            summing = []
            for number, place in enumerate(places):
                own = output.rows_of(number)
                if number == 0 or output.rows.ndim > 1:
                    entries = weights[own], (grid.cell[own], prior.case_of_observations)
                    matrix = sparse.csc_array(entries, shape=(cells, prior.cases))
                summing.append(matrix)
                count[:, place] += np.bincount(grid.cell[own], grid.weights[own], cells)
            cuts = output.response.family.n_cuts * self._from_cuts
            if cuts:
                sums = _sum_cases(prior, Linear(1 + cuts), summing * (1 + cuts), logs)
                sums = sums[:1] - sums[1:].mean(axis=0)
            else:
                sums = _sum_cases(prior, output.readout, summing, logs)
            jacobian = prior.jacobian
            for place, own in zip(places, sums, strict=True):
                total[:, place] += np.hstack([own[:, :1], own[:, 1:] @ jacobian])
        with np.errstate(invalid="ignore"):
            return total / count[:, :, None]

    def observed(self) -> Floats:
        """(quantities, fitted rows): the responses on their scale; NaN where there is none."""
        design = self._estimate.fitted_design()
        found = np.full((len(self._place), len(design.index)), np.nan)
        for output in PredictionTable(design, self.which).outputs:
            section = design.problem.sections[output.section]
            places = [self._place[output.response.label, column] for column in output.columns]
            found[np.c_[places], output.rows] = output.readout.observed(section.y, section.trials)
        return found[:, design.used]

    def wald(self, averages: Floats) -> Wald:
        """Of some `averages`, or of linear combinations of them: (functions, 1 + params)."""
        gradients = self._estimate.parameters.widen(averages[:, 1:])
        return wald(self._estimate, averages[:, 0], gradients)


def _sum_cases(prior: PriorAverage, readout: Readout, weights: list[Any], logs: bool) -> Floats:
    """(outputs, cells, 1 + entries), given each output's (cells, cases) weights."""

    def block(cases: slice, value: Floats, gradient: Any) -> Floats:
        if logs:
            value, gradient = np.log(value), gradient / value[:, None]
        both = np.concatenate([value[:, None], gradient], axis=1)
        return np.array([own[:, cases] @ each.T for own, each in zip(weights, both, strict=True)])

    return np.sum(list(prior.map(readout, True, block)), axis=0)
