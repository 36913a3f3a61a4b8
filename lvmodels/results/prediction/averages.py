"""Weighted sums of predictions over rows, with their gradients."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from lvmodels.arrays import Floats, Ints
from lvmodels.design.table import as_frame
from lvmodels.engine.prediction.population import Population
from lvmodels.engine.prediction.readouts import Readout
from lvmodels.engine.weights import unit_weights
from lvmodels.results.core import ResultsCore
from lvmodels.results.prediction.layout import Layout
from lvmodels.results.prediction.rows import PriorRows
from lvmodels.spec.text import suggestion


class WeightedRows(NamedTuple):
    """The rows to average over, under a plain index."""

    frame: pd.DataFrame
    weights: Floats

    @classmethod
    def of(cls, results: ResultsCore, exog: Any) -> "WeightedRows":
        """The complete rows of ``exog``, or the fitted ones with their weights at every level."""
        if exog is not None:
            design = results._design_for(exog, responses=False, groups=False)
            # The design's own columns are clean, and include any that are levels of the index.
            frame = as_frame(exog).rename(columns=str).reset_index(drop=True)
            frame[design.frame.columns] = design.frame.reset_index(drop=True)
            return cls(frame.iloc[design.used].reset_index(drop=True), np.ones(len(design.used)))
        design = results._fitted_design()
        problem, weights = design.problem, np.ones(len(design.index))
        for section, source in zip(problem.sections, design.sources, strict=True):
            if section.weight is not None:
                weights[source.rows.T] = section.weight
        units = unit_weights(problem, len(problem.levels) - 1)[design.groupings[-1].units]
        return cls(
            design.frame.iloc[design.used].reset_index(drop=True), weights[design.used] * units
        )

    def column(self, name: str, argument: str) -> pd.Series:
        if name not in self.frame:
            raise ValueError(
                f"{argument} names {name!r}, which is not among the model's columns. "
                + suggestion(str(name), self.frame.columns, "columns")
            )
        return self.frame[name]

    def at(self, values: dict[str, Any] | None, argument: str) -> "WeightedRows":
        """These rows with some columns set."""
        for name in values or {}:
            self.column(name, argument)
        return self._replace(frame=self.frame.assign(**values or {}))

    def compact(self) -> "WeightedRows":
        """Equal rows as one. Only numbers and labels that predictions read should be left."""
        if not len(self.frame.columns):
            return WeightedRows(self.frame[:1], self.weights.sum(keepdims=True))
        columns = list(self.frame.columns)
        kind = self.frame.groupby(columns, sort=False, observed=True, dropna=False).ngroup()
        frame = self.frame[~kind.duplicated()].reset_index(drop=True)
        return WeightedRows(frame, np.bincount(kind, self.weights))


class Keys:
    """The columns of predictions, with those of long data's items kept apart."""

    def __init__(self, layout: Layout) -> None:
        design, self.which = layout.design, layout.which
        pairs = [(r, c) for r, columns in enumerate(layout.columns) for c in columns]
        self.responses = [design.responses[response] for response, _ in pairs]
        self.place = {(design.responses[r].label, c): n for n, (r, c) in enumerate(pairs)}
        keys = [layout.keys[column] for _, column in pairs]
        #: For each level of labels that is needed, each key's label.
        self.levels: dict[str, list[Any]] = {}
        if design.spec.wide and layout.which == "prob":
            items, categories = map(list, zip(*keys, strict=True))
            self.levels = {"item": items, "category": categories}
        elif design.spec.wide:
            self.levels["item"] = keys
        else:
            if design.spec.item:
                self.levels["item"] = [response.label for response in self.responses]
            if not layout.single:
                self.levels["category"] = keys


def weighted_sums(
    rows: PriorRows, keys: Keys, weights: Floats, counted: Floats, group: Ints, logs: bool = False
) -> tuple[Floats, Floats]:
    """Sums over each group of the frame's rows; with ``logs``, of the predictions' logarithms.

    Gives the (groups, keys, 1 + params) sums with their gradients, and the (groups, keys) sums of
    ``counted``, by which averages divide.
    """
    groups = int(group.max()) + 1
    params = int(np.isnan(rows.part.problem.structure.restrictions.fixed).sum())
    total = np.zeros((groups, len(keys.place), 1 + params))
    count = np.zeros((groups, len(keys.place)))
    for output, population in rows:
        cases = population.by_observation(np.arange(population.cases))
        matrices = []
        for number, column in enumerate(output.columns):
            own = output.rows_of(number)
            if number == 0 or output.rows.ndim > 1:
                entries = weights[own], (group[own], cases)
                matrix = sparse.csc_array(entries, shape=(groups, population.cases))
            matrices.append(matrix)
            count[:, keys.place[output.response.label, column]] += np.bincount(
                group[own], counted[own], groups
            )
        sums, jacobian = _sum_cases(population, output.readout, matrices, logs), population.jacobian
        for column, own in zip(output.columns, sums, strict=True):
            place = keys.place[output.response.label, column]
            total[:, place] += np.hstack([own[:, :1], own[:, 1:] @ jacobian])
    return total, count


def _sum_cases(population: Population, readout: Readout, weights: list[Any], logs: bool) -> Floats:
    """(outputs, groups, 1 + entries), given each output's (groups, cases) weights."""

    def block(cases: slice, value: Floats, gradient: Any) -> Floats:
        if logs:
            value, gradient = np.log(value), gradient / value[:, None]
        both = np.concatenate([value[:, None], gradient], axis=1)
        return np.array([own[:, cases] @ each.T for own, each in zip(weights, both, strict=True)])

    return np.sum(list(population.map(readout, True, block)), axis=0)
