"""EM for latent classes whose items may have any probabilities, where its M-step is a division.

An iteration costs a hundredth of one of Newton's steps or less, so the starts climb by this.
It is accelerated by squared extrapolation (SQUAREM).
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import softmax

from lvmodels.arrays import Floats, Ints
from lvmodels.core.parameterisation import k_params
from lvmodels.core.prepare import Prepared
from lvmodels.core.problem import Section, is_membership
from lvmodels.core.weights import unit_weights
from lvmodels.estimate.fit import SAME_MAXIMUM
from lvmodels.families import Family
from lvmodels.families.special import normalised

# EM never leaves a probability of zero, so each cell keeps this much of an observation.
_LEAST_COUNT = 1e-7
# A climb ends once so many cycles have gained this little, and no count grows by the last share.
_RECENT, _NO_GAIN, _NO_GROWTH = 8, SAME_MAXIMUM / 100, 0.01
# It is given up if it trails by this many times what those gained.
_PATIENCE = 150
_MOST_CYCLES = 1000
# The limit on an extrapolation grows by this factor when it binds, and shrinks when one fails.
_LONGER = 3.0


class _Item(NamedTuple):
    family: Family
    cells: slice
    predictors: Ints  # those that have a column
    parameters: Ints  # (those predictors, classes)


class Summit(NamedTuple):
    values: Floats
    value: float  # the log-likelihood, over the mean sampling weight


class ClassEM:
    """A *table* is (cells, classes): each item's probabilities in turn, then the classes' own."""

    def __init__(self, prepared: Prepared, items: list[_Item], sections: list[Section]) -> None:
        problem, self._items = prepared.problem, items
        self._member = problem.structure.mixtures[0].member[:, 0]
        self._size, clusters = len(problem.structure.parameters), problem.clusters.size
        self._weights = unit_weights(problem, 0) / prepared.weight_scale
        last = items[-1].cells.stop
        cells = [
            item.cells.start + s.y.astype(int) for item, s in zip(items, sections, strict=True)
        ]
        units = np.concatenate([*(s.unit for s in sections), np.arange(clusters)])
        counts = [np.ones(len(s.y)) if s.weight is None else s.weight for s in sections]
        self._counts = sparse.csr_array(
            (
                np.concatenate([*counts, np.ones(clusters)]),
                (units, np.concatenate([*cells, np.full(clusters, last)])),
            ),
            shape=(clusters, last + 1),
        )
        self._weighted = sparse.csr_array(self._counts.T * self._weights)
        self._firsts = np.array([item.cells.start for item in items] + [last])
        self._sizes = np.diff(self._firsts, append=last + 1)

    def random_start(self, rng: np.random.Generator) -> Floats:
        """Classes of one size, in which all probabilities of an item are equally likely."""
        counts = rng.exponential(size=(self._sizes.sum(), 1 + len(self._member)))
        counts[-1] = 1
        return self._values(self._shares(counts))

    @np.errstate(all="ignore")
    def climb(self, start: Floats, rival: float) -> Summit | None:
        """It stops short once its gains are too slow to bring it up to ``rival``."""
        value, table = self._step(self._table(start))
        if not np.isfinite(value):
            return None
        history, longest = [value], 1.0
        for _ in range(_MOST_CYCLES):
            value, once = self._step(table)
            history.append(value)
            if len(history) > _RECENT:
                gain = value - history[-1 - _RECENT]
                if gain < _NO_GAIN and (once / table).max() < 1 + _NO_GROWTH:
                    break
                if rival - value > SAME_MAXIMUM + _PATIENCE * gain:
                    break
            least, twice = self._step(once)
            # On the scale of roots, every extrapolation is a table.
            root, middle = np.sqrt(table), np.sqrt(once)
            slope, bend = middle - root, np.sqrt(twice) - 2 * middle + root
            length = np.clip(np.sqrt(np.vdot(slope, slope) / np.vdot(bend, bend)), 1, longest)
            leap = np.square(root + 2 * length * slope + length**2 * bend)
            reached, table = self._step(self._shares(leap))
            if not reached >= least:
                table, longest = twice, max(longest / _LONGER, 1.0)
            elif length == longest:
                longest *= _LONGER
        return Summit(self._values(table), value)

    def _step(self, table: Floats) -> tuple[float, Floats]:
        """The log-likelihood of this table, and the next."""
        posterior, loglike = normalised(np.ascontiguousarray((self._counts @ np.log(table)).T))
        expected = self._weighted @ posterior.T
        return float(self._weights @ loglike), self._shares(np.maximum(expected, _LEAST_COUNT))

    def _shares(self, counts: Floats) -> Floats:
        totals = np.add.reduceat(counts, self._firsts)
        totals[-1] = totals[-1].sum()
        return counts / totals.repeat(self._sizes, axis=0)

    def _table(self, values: Floats) -> Floats:
        parts = []
        for family, _, predictors, parameters in self._items:
            eta = np.zeros((family.n_predictors, parameters.shape[1]))
            eta[predictors] = values[parameters]
            parts.append(family.probabilities(list(eta)))
        return np.vstack([*parts, softmax(np.append(0, values[self._member]))])

    def _values(self, table: Floats) -> Floats:
        values = np.empty(self._size)
        values[self._member] = np.log(table[-1, 1:] / table[-1, 0])
        for family, cells, predictors, parameters in self._items:
            eta = family.predictors_for(table[cells])
            assert eta is not None
            values[parameters] = eta[predictors]
        return values


def class_em(prepared: Prepared) -> ClassEM | None:
    """None unless the model has only classes, with no covariate, constraint or truncation."""
    problem, structure = prepared.problem, prepared.problem.structure
    indicators = np.array([variable.indicator for variable in structure.variables] + [-1])
    if len(problem.levels) > 1 or not structure.mixtures or (indicators[:-1] < 0).any():
        return None
    if structure.truncated or structure.groups is not None:
        return None
    mixture, items, first = structure.mixtures[0], [], 0
    sections = [section for section in problem.sections if not is_membership(section)]
    for section in sections:
        family, terms, outcomes = section.family, section.terms, section.family.outcomes()
        designs = np.hstack([predictor.design for predictor in section.predictors])
        if (
            not outcomes
            or family.predictors_for(np.full(outcomes, 1 / outcomes)) is None
            or (section.trials is not None and (section.trials != 1).any())
            or any(predictor.offset is not None for predictor in section.predictors)
            or designs.shape[1] != outcomes - 1
            or (designs != 1).any()
            or (indicators[terms.variable] < 0).any()
            or (terms.weight != 1).any()
        ):
            return None
        parameters = np.full((outcomes - 1, mixture.classes), -1)
        parameters[terms.column, indicators[terms.variable]] = terms.parameter
        predictors = np.flatnonzero([p.design.shape[1] for p in section.predictors])
        items.append(_Item(family, slice(first, first + outcomes), predictors, parameters))
        first += outcomes
    # Each parameter is free, and has one place.
    places = np.concatenate([mixture.member[:, :1], *(i.parameters for i in items)], axis=None)
    is_free = len(places) == len(structure.parameters) == k_params(structure)
    if not (items and is_free and np.array_equal(np.sort(places), np.arange(len(places)))):
        return None
    return ClassEM(prepared, items, sections)
