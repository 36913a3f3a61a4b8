"""Averages over the prior: a normal integral for each row, summed over any classes."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple, TypeVar

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.core.canonical import class_probabilities
from lvmodels.core.problem import Section, is_membership, predictor_slopes
from lvmodels.parallel import map_blocks
from lvmodels.predict.latent_part import LatentPart
from lvmodels.predict.readouts import Readout

Result = TypeVar("Result")
Index = Ints | slice

_BLOCK_NUMBERS, _MOST_BLOCK_ROWS = 1_000_000, 20_000


class Classes(NamedTuple):
    """A discrete level, as one section's observations see it."""

    slots: Ints  # of its indicators
    section: int  # its membership section; -1 if it has a single class
    row: Ints | None  # each observation's row in that section's design; None if there is one row


class Population:
    """One section's observations. Those that share all their covariates make one *case*.

    ``known`` is (observations, known values), as ``part`` describes them.
    """

    def __init__(self, part: LatentPart, number: int, known: Floats | None = None) -> None:
        self._part, self._number, self._known = part, number, known
        self.section = section = part.problem.sections[number]
        structure, first = part.problem.structure, 1 + part.known
        used = (part.live[number][:, first:].sum(axis=0) > 0) & part.random
        self.normal = first + np.flatnonzero(used & structure.normal_dimensions)
        self.classes = [
            self._classes(mixture.level)
            for mixture in structure.mixtures
            if used[structure.dimension_levels == mixture.level].any()
        ]
        apart = known is not None or any(each.row is not None for each in self.classes)
        #: Each observation's case; None if each is its own.
        self.case = None if apart else section.row
        self._row = section.row if apart else None
        self.cases = len(section.y) if self.case is None else len(section.predictors[0].design)

    @property
    def sections(self) -> list[int]:
        """Its own section, then the membership sections that it depends on."""
        return [self._number, *(each.section for each in self.classes if each.section >= 0)]

    @property
    def jacobian(self) -> Floats:
        """(entries, parameters that are not fixed), for the entries that gradients are by."""
        return np.vstack([self._part.jacobians[number] for number in self.sections])

    def by_observation(self, by_case: Floats) -> Floats:
        return by_case if self.case is None else np.take(by_case, self.case, axis=-1)

    def map(
        self,
        readout: Readout,
        derivatives: bool,
        function: Callable[[slice, Floats, Floats | None], Result],
    ) -> Iterator[Result]:
        """``function`` of each block of cases, its (outputs, cases) means and their gradients.

        Gradients are (outputs, entries, cases).
        """
        live = self._part.live[self._number]
        width = len(self.section.predictors) * live.shape[1] + derivatives * int(live.sum())
        height = int(np.clip(_BLOCK_NUMBERS // (readout.outputs * width), 16, _MOST_BLOCK_ROWS))
        blocks = [slice(start, start + height) for start in range(0, self.cases, height)]
        return map_blocks(lambda own: function(own, *self._mean(readout, own, derivatives)), blocks)

    def predictors(self, cases: slice, matrices: list[Floats]) -> Floats:
        """(predictors, slots, cases), with all that is known added to the first slot."""
        rows = self._rows(cases)
        eta = predictor_slopes(self.section, matrices[self._number], rows)
        if self._known is not None:
            known = self._known[cases].T
            eta[:, 0] += (eta[:, 1 : 1 + len(known)] * known).sum(axis=1)
        return eta

    def shares(self, classes: Classes, cases: slice, matrices: list[Floats]) -> Floats:
        """(classes, cases or 1): the prior probabilities."""
        if classes.section < 0:
            return np.ones((1, 1))
        section, rows = self._membership(classes, cases)
        return class_probabilities(section, matrices[classes.section], rows)

    def _classes(self, level: int) -> Classes:
        problem = self._part.problem
        slots = 1 + self._part.known + np.flatnonzero(problem.structure.dimension_levels == level)
        for number, section in enumerate(problem.sections):
            if is_membership(section) and section.level == level:
                if all((p.design == p.design[:1]).all() for p in section.predictors):
                    return Classes(slots, number, None)
                units = problem.units(self.section, level)
                return Classes(slots, number, units if section.row is None else section.row[units])
        return Classes(slots, -1, None)

    def _rows(self, cases: slice) -> Index:
        return cases if self._row is None else self._row[cases]

    def _membership(self, classes: Classes, cases: slice) -> tuple[Section, Index]:
        rows = slice(1) if classes.row is None else classes.row[cases]
        return self._part.problem.sections[classes.section], rows

    def _mean(
        self, readout: Readout, cases: slice, derivatives: bool
    ) -> tuple[Floats, Floats | None]:
        eta = self.predictors(cases, self._part.matrices)
        shares = [self.shares(each, cases, self._part.matrices) for each in self.classes]
        slots, shape = np.append(0, self.normal), (readout.outputs, eta.shape[2])
        value = np.zeros(shape)
        by_eta = np.zeros((readout.outputs, *eta.shape) if derivatives else 0)
        within = [np.zeros((shape[0], len(own), shape[1])) for own in shares if derivatives]
        for chosen in product(*(range(len(own)) for own in shares)):
            own, share = eta[:, slots], np.ones(1)
            indicators = [each.slots[k] for each, k in zip(self.classes, chosen, strict=True)]
            for slot, level_shares, k in zip(indicators, shares, chosen, strict=True):
                own[:, 0] += eta[:, slot]
                share = share * level_shares[k]
            mean, slopes = readout.averaged(own, derivatives)
            value += share * mean
            if slopes is not None:
                slopes *= share
                by_eta[:, :, slots] += slopes
                by_eta[:, :, indicators] += slopes[:, :, :1]
                for total, k in zip(within, chosen, strict=True):
                    total[:, k] += share * mean
        if not derivatives:
            return value, None

        if self._known is not None:
            by_eta[:, :, 1 : 1 + self._part.known] = by_eta[:, :, :1] * self._known[cases].T
        live = self._part.live
        parts = [_by_entry(self.section, live[self._number], self._rows(cases), by_eta)]
        for classes, total, level_shares in zip(self.classes, within, shares, strict=True):
            if classes.section >= 0:
                by_log_odds = total - level_shares * value[:, None]
                by_log_odds[:, 0] = 0
                section, rows = self._membership(classes, cases)
                parts.append(
                    _by_entry(section, live[classes.section], rows, by_log_odds[:, :, None])
                )
        return value, parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def _by_entry(section: Section, live: Floats, rows: Index, by_eta: Floats) -> Floats:
    """From (outputs, predictors, leading slots, rows) to (outputs, live entries, rows)."""
    column, slot = np.nonzero(live)
    gradient = np.zeros((len(by_eta), len(column), by_eta.shape[3]))
    for number, predictor in enumerate(section.predictors):
        inside = (column >= predictor.start) & (column < predictor.columns.stop)
        own = np.flatnonzero(inside & (slot < by_eta.shape[2]))
        design = predictor.design[rows].T[column[own] - predictor.start]
        gradient[:, own] += by_eta[:, number, slot[own]] * design
    return gradient
