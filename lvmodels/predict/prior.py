"""Averages over the prior of the latent variables: a normal integral, summed over any classes.

A section's predictors are linear in ``[1, *known, *u]``, where ``known`` are given latent values
and ``u`` the dimensions left random; a *place* is a position in that vector. Given the classes
``c`` the predictors are normal, so the mean of a readout ``r`` is

    E[r] = sum over c of P(c) E[r(eta) | c].

If rows of zeros could not be in the data, it is taken given that the row is not one of those:

    E[r | seen] = E[r] + odds(only zeros) (E[r] - r at a response of zero).

Gradients are by the *entries* of the sections' matrices, of which one row of data uses few.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple, TypeVar

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.canonical import class_probabilities
from lvmodels.core.coefficients import CoefficientMap, latent_map
from lvmodels.core.differentiation import differences
from lvmodels.core.parameterisation import printed_parameterisation
from lvmodels.core.problem import (
    Problem,
    Section,
    coefficient_matrices,
    is_membership,
    predictor_slopes,
)
from lvmodels.core.structure import Kind
from lvmodels.families.readouts import Readout
from lvmodels.inference.moments import multipliers
from lvmodels.parallel import map_blocks
from lvmodels.predict.population import odds_of_being_missed

Result = TypeVar("Result")
Index = Ints | slice

# Blocks of cases stay in the cache, yet are long enough for NumPy to outweigh Python.
_BLOCK_NUMBERS, _FEWEST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 1_000_000, 16, 20_000
# Central differences step by this share of a value, or of `_LEAST_SIZE` for a value near zero.
_RELATIVE_STEP, _LEAST_SIZE = 1e-6, 1e-2
# Given variables that are collinear but for this share of their size count as one.
_COLLINEAR = 1e-10
# What is left of a variable, as a share of its size, when the given ones determine it.
_ROUNDING = 1e-12


@dataclass(eq=False)
class LatentPart:
    """For each section, a matrix that multiplies ``[1, *known, *u]``.

    Nothing is known here, so these are the engine's own matrices; ``random=False`` puts every
    disturbance at zero.
    """

    problem: Problem
    values: Floats
    random: bool = True

    @property
    def known(self) -> int:
        return 0

    @cached_property
    def live(self) -> list[Bools]:
        return self.problem.live()

    @cached_property
    def matrices(self) -> list[Floats]:
        return self.matrices_at(self.values)

    @cached_property
    def jacobians(self) -> list[Floats]:
        """For each section, (live entries, parameters that are not fixed)."""
        jacobian = self._map.at(self.values[self._map.parameterisation.coordinates], 1).jacobian
        return self._by_section(jacobian)

    @property
    def truncated(self) -> bool:
        """Whether averages are over the rows that would be seen."""
        return self.problem.structure.truncated and self.random and not self.known

    @cached_property
    def missed(self) -> tuple[Floats, Floats]:
        return odds_of_being_missed(self.problem, self.values)

    def matrices_at(self, values: Floats) -> list[Floats]:
        coefficients = self._map.at(values[self._map.parameterisation.coordinates], 0).value
        return coefficient_matrices(self.problem.live(), coefficients)

    @cached_property
    def _map(self) -> CoefficientMap:
        return CoefficientMap(self.problem, printed_parameterisation(self.problem.structure))

    def _by_section(self, jacobian: Floats) -> list[Floats]:
        return np.split(jacobian, np.cumsum([mask.sum() for mask in self.live])[:-1])


class GivenPart(LatentPart):
    """Some latent variables at given values, and the others distributed as they are given those.

    What is known of an observation is these values, followed by the structural covariates.
    """

    def __init__(self, problem: Problem, values: Floats, variables: Ints) -> None:
        super().__init__(problem, values)
        self._given = variables

    @property
    def known(self) -> int:
        return len(self._given) + len({link.source for link in self.problem.structure.regressions})

    @cached_property
    def live(self) -> list[Bools]:
        return [
            np.hstack([mask[:, :1], mask[:, 1:].any(axis=1, keepdims=True) | (matrix[:, 1:] != 0)])
            for mask, matrix in zip(self.problem.live(), self.matrices, strict=True)
        ]

    @cached_property
    def jacobians(self) -> list[Floats]:
        def entries(values: Floats) -> Floats:
            pairs = zip(self.matrices_at(values), self.live, strict=True)
            return np.concatenate([matrix[mask] for matrix, mask in pairs])

        moving = self._map.parameterisation.coordinates
        steps = _RELATIVE_STEP * np.maximum(np.abs(self.values[moving]), _LEAST_SIZE)
        at_edge = self.problem.structure.of_kind(Kind.PROBABILITY) & (self.values == 0)
        steps[at_edge[moving]] = 0
        return self._by_section(differences(entries, self.values, moving, steps))

    def matrices_at(self, values: Floats) -> list[Floats]:
        structure = self.problem.structure
        totals, effects = (
            np.split(one, structure.n_groups) for one in latent_map(structure, values)[1:]
        )
        latent = np.vstack(list(map(self._given_others, totals, effects)))
        factors = multipliers(structure, values)
        return [
            np.hstack([matrix[:, :1], _loadings(section, factors, len(latent)) @ latent])
            for section, matrix in zip(
                self.problem.sections, super().matrices_at(values), strict=True
            )
        ]

    def _given_others(self, total: Floats, effects: Floats) -> Floats:
        """One group's variables in terms of the given ones, the covariates and the dimensions.

        With ``eta = T u + G w``, ``eta = R (eta_given - G_given w) + G w + (T - R T_given) u``,
        where ``R = T pinv(T_given)``. The engine's own first column already holds ``G w``.
        """
        given = self._given
        regression = total @ np.linalg.pinv(total[given], _COLLINEAR)
        regression[given] = np.eye(len(given))
        left = total - regression @ total[given]
        left[np.abs(left) <= _ROUNDING * np.abs(total).max(axis=1, keepdims=True)] = 0
        return np.hstack([regression, -regression @ effects[given], left])


def _loadings(section: Section, factors: Floats, variables: int) -> Floats:
    """(columns, variables): what multiplies each latent variable."""
    terms = section.terms
    own = (terms.variable >= 0) & (terms.covariate < 0)
    loadings = np.zeros((section.n_columns, variables))
    weights = terms.weight[own] * factors[terms.parameter[own]]
    np.add.at(loadings, (terms.column[own], terms.variable[own]), weights)
    return loadings


class DiscreteLevel(NamedTuple):
    """A discrete level, as one section's observations see it."""

    places: Ints  # of its indicators
    section: int  # its membership section; -1 if it has a single class
    row: Ints | None  # each observation's row in that section's design; None if there is one row


class PriorAverage:
    """The prior of one section's predictors.

    Observations that share all their covariates make one *case*. ``known`` is (observations, known
    values), as ``part`` describes them.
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
        apart = known is not None or part.truncated
        apart |= any(each.row is not None for each in self.classes)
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
        own = np.vstack([self._part.jacobians[number] for number in self.sections])
        # The chance of being seen depends on every parameter, so those are entries too.
        return np.vstack([own, np.eye(own.shape[1])]) if self._part.truncated else own

    def by_observation(self, by_case: Floats) -> Floats:
        return by_case if self.case is None else np.take(by_case, self.case, axis=-1)

    @property
    def case_of_observations(self) -> Ints:
        return np.arange(self.cases) if self.case is None else self.case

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
        height = _BLOCK_NUMBERS // (readout.outputs * width)
        height = min(max(height, _FEWEST_BLOCK_ROWS), _MOST_BLOCK_ROWS)
        blocks = [slice(start, start + height) for start in range(0, self.cases, height)]
        missed = self._part.missed if self._part.truncated else None

        def run(cases: slice) -> Result:
            found = self._mean(readout, cases, derivatives)
            if missed is not None:
                found = _given_seen(readout, *found, *(a[self.section.unit[cases]] for a in missed))
            return function(cases, *found)

        return map_blocks(run, blocks)

    def means(self, readout: Readout) -> Floats:
        """(outputs, observations)."""
        blocks = self.map(readout, False, lambda _, value, __: value)
        return self.by_observation(np.hstack(list(blocks)))

    def predictors(self, cases: slice, matrices: list[Floats]) -> Floats:
        """(predictors, places, cases), with all that is known added to the first place."""
        rows = self._rows(cases)
        eta = predictor_slopes(self.section, matrices[self._number], rows)
        if self._known is not None:
            known = self._known[cases].T
            eta[:, 0] += (eta[:, 1 : 1 + len(known)] * known).sum(axis=1)
        return eta

    def shares(self, classes: DiscreteLevel, cases: slice, matrices: list[Floats]) -> Floats:
        """(classes, cases or 1): the prior probabilities."""
        if classes.section < 0:
            return np.ones((1, 1))
        section, rows = self._membership(classes, cases)
        return class_probabilities(section, matrices[classes.section], rows)

    def _classes(self, level: int) -> DiscreteLevel:
        problem = self._part.problem
        places = 1 + self._part.known + np.flatnonzero(problem.structure.dimension_levels == level)
        for number, section in enumerate(problem.sections):
            if is_membership(section) and section.level == level:
                if all((p.design == p.design[:1]).all() for p in section.predictors):
                    return DiscreteLevel(places, number, None)
                units = problem.units(self.section, level)
                return DiscreteLevel(
                    places, number, units if section.row is None else section.row[units]
                )
        return DiscreteLevel(places, -1, None)

    def _rows(self, cases: slice) -> Index:
        return cases if self._row is None else self._row[cases]

    def _membership(self, classes: DiscreteLevel, cases: slice) -> tuple[Section, Index]:
        rows = slice(1) if classes.row is None else classes.row[cases]
        return self._part.problem.sections[classes.section], rows

    def _mean(
        self, readout: Readout, cases: slice, derivatives: bool
    ) -> tuple[Floats, Floats | None]:
        eta = self.predictors(cases, self._part.matrices)
        shares = [self.shares(each, cases, self._part.matrices) for each in self.classes]
        places, shape = np.append(0, self.normal), (readout.outputs, eta.shape[2])
        value = np.zeros(shape)
        by_eta = np.zeros((readout.outputs, *eta.shape) if derivatives else 0)
        within = [np.zeros((shape[0], len(own), shape[1])) for own in shares if derivatives]
        for chosen in product(*(range(len(own)) for own in shares)):
            own, share = eta[:, places], np.ones(1)
            indicators = [each.places[k] for each, k in zip(self.classes, chosen, strict=True)]
            for place, level_shares, k in zip(indicators, shares, chosen, strict=True):
                own[:, 0] += eta[:, place]
                share = share * level_shares[k]
            mean, slopes = readout.averaged(own, derivatives)
            value += share * mean
            if slopes is not None:
                slopes *= share
                by_eta[:, :, places] += slopes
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
                # The slope by a class's log-odds is P(c) (E[r | c] - E[r]).
                by_log_odds = total - level_shares * value[:, None]
                by_log_odds[:, 0] = 0
                section, rows = self._membership(classes, cases)
                parts.append(
                    _by_entry(section, live[classes.section], rows, by_log_odds[:, :, None])
                )
        return value, parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def _given_seen(
    readout: Readout, value: Floats, gradient: Floats | None, odds: Floats, slopes: Floats
) -> tuple[Floats, Floats | None]:
    """``odds`` and ``slopes`` are from `odds_of_being_missed`. A predictor is left as it is."""
    odds, slopes = (0 * odds, 0 * slopes) if readout.linear else (odds, slopes)
    excess = value.copy()
    excess[0] -= readout.outputs > 1  # the probability of a zero
    if gradient is not None:
        gradient = np.concatenate([gradient, excess[:, None] * slopes.T], axis=1) * (1 + odds)
    return value + odds * excess, gradient


def _by_entry(section: Section, live: Floats, rows: Index, by_eta: Floats) -> Floats:
    """From (outputs, predictors, leading places, rows) to (outputs, live entries, rows)."""
    column, place = np.nonzero(live)
    gradient = np.zeros((len(by_eta), len(column), by_eta.shape[3]))
    for number, predictor in enumerate(section.predictors):
        inside = (column >= predictor.start) & (column < predictor.columns.stop)
        own = np.flatnonzero(inside & (place < by_eta.shape[2]))
        design = predictor.design[rows].T[column[own] - predictor.start]
        gradient[:, own] += by_eta[:, number, place[own]] * design
    return gradient
