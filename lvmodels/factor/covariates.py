"""The sample moments of covariates, by which what they explain adds to a variance."""

from collections.abc import Iterator

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.core.problem import Section
from lvmodels.core.structure import Kind
from lvmodels.core.weights import unit_weights
from lvmodels.design.design import Design


def structural_moments(design: Design, level: int) -> Floats:
    """The structural covariates' means, above their covariances, over the units of a level.

    One that is not constant within those units gets zeros.
    """
    problem = design.problem
    weights = unit_weights(problem, level)
    table = np.zeros((len(design.covariates), len(weights)))
    for own, one in zip(table, design.covariates, strict=True):
        if one.level in problem.containing(level):
            own[:] = one.values[problem.ancestors(np.arange(len(weights)), level, one.level)]
    return np.vstack([np.average(table, 1, weights), np.cov(table, bias=True, aweights=weights)])


class DirectEffects:
    """The formula's covariates, which act on items and not through a factor."""

    def __init__(self, design: Design) -> None:
        self._design = design
        #: The formula's column for each of their coefficients.
        self.parameters = {
            number: one.column
            for number, one in enumerate(design.problem.structure.parameters)
            if one.kind is Kind.FIXED and one.column and not one.intercept
        }
        self._known: dict[tuple[str, ...], tuple[Ints, Floats]] = {}

    def on(
        self, parts: list[tuple[Section, Ints, Floats]], predictor: int, error_level: int
    ) -> Iterator[tuple[int, Ints, Floats]]:
        """For each level at which an item's predictor has covariates: that level, their
        coefficients, and their covariances with each other and then with the structural ones.

        ``parts`` has the item's sections, with its positions in the frame and their weights. In
        wide data, those who did not answer it count too.
        """
        found = set()
        for section, _, _ in parts:
            terms, own = section.terms, section.predictors[predictor].columns
            inside = (terms.variable < 0) & (own.start <= terms.column) & (terms.column < own.stop)
            found |= self.parameters.keys() & terms.parameter[inside].tolist()
        if not found:
            return
        design, numbers = self._design, np.array(sorted(found))
        columns = tuple(self.parameters[number] for number in numbers)
        if not design.spec.wide:
            rows = np.searchsorted(design.used, np.concatenate([part[1] for part in parts]))
            weights = np.concatenate([part[2] for part in parts])
            self._known[columns] = self._moments(columns, rows, weights, error_level)
        elif columns not in self._known:
            rows, subjects = np.arange(len(design.used)), design.groupings[-1].units
            weights = unit_weights(design.problem, error_level)[subjects]
            self._known[columns] = self._moments(columns, rows, weights, error_level)
        levels, moments = self._known[columns]
        structural = np.ones(len(design.covariates), dtype=bool)
        for level in np.unique(levels[levels >= 0]).tolist():
            here = levels == level
            yield level, numbers[here], moments[np.ix_(here, np.append(here, structural))]

    def _moments(
        self, columns: tuple[str, ...], rows: Ints, weights: Floats, error_level: int
    ) -> tuple[Ints, Floats]:
        """Each column's level (-1 if it is constant), and its covariances over that level's units.

        Its level is the outermost within whose units it is constant.
        """
        design = self._design
        table = design.exog.iloc[rows][list(columns)].to_numpy()
        structural = [
            one.values[design.groupings[one.level].units[rows]] for one in design.covariates
        ]
        every = np.column_stack([table, *structural])
        levels, moments = np.full(len(columns), -1), np.zeros((len(columns), every.shape[1]))
        left = np.ptp(table, axis=0) > 0
        for level in range(error_level + 1):
            here, share = left, weights
            if level < error_level:
                units = design.groupings[level].units[rows]
                _, first, unit = np.unique(units, return_index=True, return_inverse=True)
                here = left & (table == table[first[unit]]).all(axis=0)
                share = weights / np.bincount(unit, weights)[unit]
                share = share * unit_weights(design.problem, level)[units]
            centred = every - np.average(every, 0, share)
            moments[here] = centred[:, np.flatnonzero(here)].T * share @ centred / share.sum()
            levels[here], left = level, left & ~here
        return levels, moments
