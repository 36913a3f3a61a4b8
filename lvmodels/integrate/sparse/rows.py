"""The observations of all sections as one list of rows: their predictors and log-densities."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.problem import Predictor, Problem, active_predictors, coefficient_matrices
from lvmodels.families.calculus import Table


class RowPredictors(NamedTuple):
    """The rows' predictors, or a gradient by them. The first is ``fixed[0] + slopes . u``."""

    fixed: Floats  # (active predictors, rows)
    slopes: Floats  # (dimensions, rows)


class Rows:
    """One section's observations after another's."""

    def __init__(self, problem: Problem) -> None:
        sections, self._live = problem.sections, problem.live()
        for section, live in zip(sections, self._live, strict=True):
            if any(live[other.columns, 1:].any() for other in section.predictors[1:]):
                raise ValueError(
                    "Crossed groups need a family whose latent variables act on one predictor, and "
                    f"this {section.family} response has them on several. Keep groups that are "
                    "nested, leave random effects out of inflation= and hurdle=, or fit each "
                    "contrast of categories as a binomial response."
                )
        counts = [len(section.y) for section in sections]
        self.size, self.n_dimensions = sum(counts), len(problem.structure.dimension_levels)
        self._spans = [
            slice(stop - count, stop) for count, stop in zip(counts, np.cumsum(counts), strict=True)
        ]
        self._predictors = [_by_observation(*active_predictors(section)) for section in sections]
        self.n_predictors = max(map(len, self._predictors))
        self._families = {s.family: len(p) for s, p in zip(sections, self._predictors, strict=True)}
        self._family = np.repeat([[*self._families].index(s.family) for s in sections], counts)
        self.units = np.concatenate([section.unit for section in sections])
        self._y = self._joined([section.y for section in sections])
        self._trials = self._joined([section.trials for section in sections])
        self._has_trials = {section.family for section in sections if section.trials is not None}
        self._weighted = any(section.weight is not None for section in sections)
        self._weight = self._joined([section.weight for section in sections])
        constants = [s.family.constant(s.y, s.trials) for s in sections]
        self.constant = self._weight * self._joined(constants)
        #: Where a Gaussian site is the density itself.
        self.normal = np.repeat([section.family.normal for section in sections], counts)
        self.log_concave = all(section.family.log_concave for section in sections)

    def _joined(self, parts: Sequence[Floats | float | None]) -> Floats:
        joined = np.ones(self.size)
        for span, part in zip(self._spans, parts, strict=True):
            joined[span] = 1 if part is None else part
        return joined

    def at(self, coefficients: Floats) -> RowPredictors:
        fixed = np.zeros((self.n_predictors, self.size))
        slopes = np.zeros((self.n_dimensions, self.size))
        matrices = coefficient_matrices(self._live, coefficients)
        for span, predictors, matrix in zip(self._spans, self._predictors, matrices, strict=True):
            slopes[:, span] = matrix[predictors[0].columns, 1:].T @ predictors[0].design.T
            for own, predictor in zip(fixed, predictors, strict=False):
                own[span] = predictor.design @ matrix[predictor.columns, 0]
                if predictor.offset is not None:
                    own[span] += predictor.offset
        return RowPredictors(fixed, slopes)

    def columns(self) -> Iterator[tuple[int, int, int, slice, Floats]]:
        """Each way that a coefficient enters a predictor.

        That is its number, the predictor, the entry of ``[1, *u]``, and the rows with their design.
        """
        start = 0
        for span, predictors, live in zip(self._spans, self._predictors, self._live, strict=True):
            numbers = start + np.cumsum(live).reshape(live.shape) - 1
            for place, predictor in enumerate(predictors):
                for column, entry in np.argwhere(live[predictor.columns]):
                    number = numbers[predictor.start + column, entry]
                    yield number, place, entry, span, predictor.design[:, column]
            start += int(live.sum())

    @cached_property
    def linear(self) -> Bools:
        """The coefficients that act only on the first predictor's fixed part."""
        found = np.ones(sum(int(live.sum()) for live in self._live), dtype=bool)
        found[[number for number, place, entry, *_ in self.columns() if place or entry]] = False
        return found

    def linear_design(self) -> Floats:
        """(those coefficients, rows)"""
        found, place = np.zeros((self.linear.sum(), self.size)), np.cumsum(self.linear) - 1
        for number, _, _, span, design in self.columns():
            if self.linear[number]:
                found[place[number], span] += design
        return found

    def derivatives(
        self, eta: Floats, fixed: Floats, order: int, rows: Ints | slice = slice(None)
    ) -> Table:
        """The weighted log-density less `constant`, at (..., rows) values of the first predictor.

        ``fixed`` holds the predictors of all rows.
        """
        if len(self._families) == 1:
            return self._of_family(0, eta, fixed, order, rows)
        table: Table = {}
        rows = np.arange(self.size)[rows] if isinstance(rows, slice) else rows
        for number in np.unique(self._family[rows]):
            own = np.flatnonzero(self._family[rows] == number)
            for key, part in self._of_family(
                number, eta[..., own], fixed, order, rows[own]
            ).items():
                table.setdefault(key, np.zeros(eta.shape))[..., own] = part
        return table

    def _of_family(
        self, number: int, eta: Floats, fixed: Floats, order: int, rows: Ints | slice
    ) -> Table:
        family, count = [*self._families.items()][number]
        trials = self._trials[rows] if family in self._has_trials else None
        found = family.derivatives(self._y[rows], trials, [eta, *fixed[1:count, rows]], order)
        table: Table = {(): found.value, **{(k,): own for k, own in found.first.items()}}
        table.update([*found.second.items(), *found.third.items()])
        if self._weighted:
            table = {key: own * self._weight[rows] for key, own in table.items()}
        return table


def _by_observation(predictors: tuple[Predictor, ...], row: Ints | None) -> list[Predictor]:
    own = slice(None) if row is None else row
    return [
        Predictor(start, np.asfortranarray(design[own]), None if offset is None else offset[own])
        for start, design, offset in predictors
    ]
