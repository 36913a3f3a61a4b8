"""A model and its data as arrays: all that the engine knows.

Given the dimensions ``u``, a section's predictor is ``offset + design @ C[columns] @ [1, *u]``,
where ``C`` is the section's own (columns, 1 + dimensions) matrix. The entries of every ``C`` that
can be other than zero, section by section and row by row, make the vector of *coefficients*.
Integrators differentiate by coefficients and know nothing of parameters.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints, product
from lvmodels.core.restrictions import Restrictions
from lvmodels.core.structure import Structure
from lvmodels.families import Family, Role, Support


class Member(NamedTuple):
    """For each of some units, one that it belongs to at another level, and its share there."""

    unit: Ints
    share: Floats | float = 1.0


@dataclass(frozen=True, eq=False)
class Level:
    """The units of one grouping. A level comes after those that contain it.

    In a nested model each level has the one before as its only parent. Crossed groupings have no
    path between them, and the last level then has a unit for each row, subject or choice set.

    A model with no grouping has one level, with a unit per row. A weight multiplies its unit's
    log-likelihood inside the integral above it; None is 1. Weights are never zero.
    """

    size: int
    # For each of the nearest levels that contain this one, each unit's unit there.
    parents: dict[int, Ints] = field(default_factory=dict)
    frequency: Floats | None = None
    sampling: Floats | None = None
    # Multiple membership, in the last level only: a unit's ``u`` at these levels is the sum of its
    # distinct members' times their shares. The shares' squares sum to 1, so that ``u`` is standard
    # normal and their scale is in the design; what they lack belongs to units outside the problem.
    members: dict[int, list[Member]] = field(default_factory=dict)

    @property
    def parent(self) -> Ints:
        """Each unit's unit at the level before, in a `Problem` that is `nested`."""
        (parent,) = self.parents.values()
        return parent

    @cached_property
    def weight(self) -> Floats | None:
        return multiply_weights(self.frequency, self.sampling)


class Predictor(NamedTuple):
    """One linear predictor. Its design multiplies columns ``start`` onwards of its section.

    The predictors of a choice set share their columns; other families' have their own.
    """

    start: int
    design: Floats  # (design rows, columns); no columns is allowed
    offset: Floats | None = None  # (design rows,)

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.design.shape[1])


class Terms(NamedTuple):
    """What multiplies a section's columns: each adds ``weight * parameter * source`` to one.

    The source is 1 if ``variable`` is -1. Otherwise it is that latent variable's part in ``u`` if
    ``covariate`` is -1, or else its total coefficient ``(inverse(I - B) Gamma)`` on that structural
    covariate, and the column then holds the loading's column times the covariate.
    """

    column: Ints
    parameter: Ints  # -1 is the constant 1; a dispersion enters as its logarithm
    variable: Ints
    covariate: Ints
    weight: Floats


@dataclass(frozen=True, eq=False)
class Section:
    """Observations that share a family and a small dense design: often one item.

    Observations with equal covariates point to one design row, which lets the engine collapse
    equal clusters and tabulate. A discrete level's class probabilities are a section too, of the
    membership family, with one observation for each of its units.
    """

    family: Family
    predictors: tuple[Predictor, ...]
    terms: Terms
    y: Floats  # (observations,)
    unit: Ints  # (observations,): the unit at `level`, in any order
    level: int
    row: Ints | None = None  # (observations,) design rows; None is one each, in order
    trials: Floats | None = None
    frequency: Floats | None = None
    sampling: Floats | None = None
    occasion: Floats | None = None  # (observations,): what `Structure.residual` reads
    group: int = 0  # in `Structure.groups`

    @property
    def marks(self) -> Floats:
        """(sets, alternatives): what the data hold for each predictor's row."""
        return self.family.marking.marks(self.y, self.trials, len(self.predictors))

    @cached_property
    def predictor_units(self) -> tuple[float, ...]:
        return self.family.predictor_units(self.y)

    @cached_property
    def grams(self) -> list[Floats]:
        """The products of each predictor's columns, summed over the design rows."""
        return [product(predictor.design.T, predictor.design) for predictor in self.predictors]

    def column_peaks(self) -> Floats:
        """Each column's largest entry, in units of a large change in its predictor."""
        peaks = np.zeros(self.n_columns)
        for predictor, unit in zip(self.predictors, self.predictor_units, strict=True):
            own = [np.abs(column).max(initial=0) / unit for column in predictor.design.T]
            peaks[predictor.columns] = np.maximum(peaks[predictor.columns], own)
        return peaks

    @property
    def given(self) -> list[Floats]:
        """Each observation's value of each given predictor."""
        offsets = [self.predictors[place].offset for place in self.family.places(Role.GIVEN)]
        return [np.asarray(own)[slice(None) if self.row is None else self.row] for own in offsets]

    @property
    def n_columns(self) -> int:
        return max(predictor.columns.stop for predictor in self.predictors)

    @cached_property
    def weight(self) -> Floats | None:
        return multiply_weights(self.frequency, self.sampling)


@dataclass(frozen=True, eq=False)
class Problem:
    structure: Structure
    levels: tuple[Level, ...]
    sections: tuple[Section, ...]

    def live(self, on_factors: bool = False) -> list[Bools]:
        """For each section, the entries of its ``C`` that are coefficients.

        ``on_factors`` is as in `Structure.dimension_pattern`; the vector of coefficients then ends
        with the value of each of `Structure.correlations`.
        """
        if not self.sections:
            return []
        live = self.all_live(on_factors)
        return [live[start:stop] for start, stop in pairwise(self._edges)]

    def all_live(self, on_factors: bool = False) -> Bools:
        """`live` for the columns of all sections, one after another."""
        if on_factors not in self._live:
            pattern, terms = self.structure.dimension_pattern(on_factors), self.terms
            # An added last row serves the index -1: no variable, or the constant parameter.
            sources = np.zeros((len(pattern) + 1, 1 + pattern.shape[1]), dtype=bool)
            sources[:-1, 1:] = pattern
            sources[-1, 0] = True
            # A dispersion enters by its logarithm, so one of zero is still there.
            present = (self.structure.restrictions.fixed != 0) | self.structure.absent_errors
            present = np.append(present, True)
            source = sources[np.where(terms.covariate < 0, terms.variable, -1)]
            term, component = np.nonzero(source & present[terms.parameter, None])
            live = np.zeros((self._edges[-1], sources.shape[1]), dtype=bool)
            live[terms.column[term], component] = True
            live.flags.writeable = False
            self._live[on_factors] = live
        return self._live[on_factors]

    @cached_property
    def terms(self) -> Terms:
        """The terms of every section, with columns numbered through the sections."""
        each = [section.terms for section in self.sections]
        terms = Terms(*map(np.concatenate, zip(*each, strict=True)))
        starts = np.repeat(self._edges[:-1], [len(own.column) for own in each])
        return terms._replace(column=terms.column + starts)

    @cached_property
    def _edges(self) -> list[int]:
        return [0, *accumulate(section.n_columns for section in self.sections)]

    @cached_property
    def _live(self) -> dict[bool, Bools]:
        return {}

    @property
    def n_observations(self) -> int:
        return sum(len(section.y) for section in self.sections)

    # ---- Groupings

    @cached_property
    def nested(self) -> bool:
        """Whether each level lies within the one before."""
        return all(k - 1 in level.parents for k, level in enumerate(self.levels) if k)

    @cached_property
    def clusters(self) -> Level:
        """The independent clusters: level 0, provided that it contains every other."""
        if not self.has_clusters:
            raise ValueError(
                "This needs independent clusters, and the model has none: its groups are crossed, "
                "and no grouping contains all the others. If one does, such as a site, add it to "
                "the model, as in (1 | site), or name it: in cov_kwds with cov_type='cluster', or "
                "in bootstrap(groups=). Otherwise use bootstrap(), which then simulates."
            )
        return self.levels[0]

    @property
    def has_clusters(self) -> bool:
        return all(level.parents for level in self.levels[1:])

    def members(self, units: Ints, level: int) -> list[Member]:
        """What these units of the last level belong to at any level."""
        if level not in self.levels[-1].members:
            return [Member(self.ancestors(units, len(self.levels) - 1, level))]
        return [
            Member(unit[units], np.broadcast_to(share, len(unit))[units])
            for unit, share in self.levels[-1].members[level]
        ]

    def containing(self, level: int) -> set[int]:
        """The levels whose units hold whole units of this one, itself included."""
        return {level}.union(*map(self.containing, self.levels[level].parents))

    def units(self, section: Section, level: int) -> Ints:
        """Each observation's unit at a level; under multiple membership, its first."""
        if level in self.levels[-1].members:
            return self.members(section.unit, level)[0].unit
        return self.ancestors(section.unit, section.level, level)

    def ancestors(self, units: Ints, level: int, outer: int) -> Ints:
        """The units at level ``outer`` that hold these units of ``level``."""
        if level == outer:
            return units
        for parent, holders in self.levels[level].parents.items():
            if outer in self.containing(parent):
                return self.ancestors(holders[units], parent, outer)
        raise ValueError(f"Level {outer} does not contain level {level}.")


def multiply_weights(first: Floats | None, second: Floats | None) -> Floats | None:
    if first is None or second is None:
        return second if first is None else first
    return first * second


def coefficient_matrices(live: list[Bools], coefficients: Floats) -> list[Floats]:
    """Each section's ``C``."""
    matrices, start = [], 0
    for mask in live:
        matrix = np.zeros(mask.shape)
        stop = start + int(np.count_nonzero(mask))
        matrix[mask] = coefficients[start:stop]
        matrices.append(matrix)
        start = stop
    return matrices


def is_membership(section: Section) -> bool:
    return section.family.support is Support.LATENT_CLASS


def predictor_slopes(section: Section, matrix: Floats, rows: Ints | slice = slice(None)) -> Floats:
    """(predictors, 1 + dimensions, design rows): what multiplies ``[1, *u]``, given ``C``."""
    slopes = np.array([matrix[p.columns].T @ p.design[rows].T for p in section.predictors])
    for own, predictor in zip(slopes, section.predictors, strict=True):
        if predictor.offset is not None:
            own[0] += predictor.offset[rows]
    return slopes


def active_predictors(section: Section) -> tuple[tuple[Predictor, ...], Ints | None]:
    """The active predictors, and each observation's row in their designs (None: one each).

    An ordinal response uses only the two cuts beside it, so each of those two places gets a design
    that is zero except in the columns of the observation's own cut.
    """
    categories = section.y.astype(int)
    if section.family.active(categories[:1]) is None:
        return section.predictors, section.row
    count = int(categories.max()) + 1
    if section.row is None:
        rows, row_categories, row = np.arange(len(categories)), categories, None
    else:
        rows, row_categories = np.divmod(
            np.arange(len(section.predictors[0].design) * count), count
        )
        row = section.row * count + categories
    active = section.family.active(row_categories)
    assert active is not None
    return tuple(_choose(section.predictors, choice, rows) for choice in active), row


def _choose(predictors: tuple[Predictor, ...], choice: Ints, rows: Ints) -> Predictor:
    used = {number: predictors[number] for number in np.unique(choice[choice >= 0])}
    start = min((predictor.start for predictor in used.values()), default=0)
    stop = max((predictor.columns.stop for predictor in used.values()), default=0)
    design, offset = np.zeros((len(rows), stop - start)), np.zeros(len(rows))
    for number, predictor in used.items():
        chosen = np.flatnonzero(choice == number)
        columns = slice(predictor.start - start, predictor.columns.stop - start)
        design[chosen, columns] = predictor.design[rows[chosen]]
        if predictor.offset is not None:
            offset[chosen] = predictor.offset[rows[chosen]]
    return Predictor(start, design, offset if offset.any() else None)


def constrained(problem: Problem, constraints: dict[int, float]) -> Problem:
    """The problem in which these parameters are also fixed, at these values."""
    old = problem.structure.restrictions
    rows = np.equal.outer(list(constraints), np.arange(old.matrix.shape[1]))
    restrictions = Restrictions.solve(
        np.vstack([old.matrix, rows]), np.append(old.constants, list(constraints.values()))
    )
    return replace(problem, structure=replace(problem.structure, restrictions=restrictions))
