"""A design's responses, labelled alike whether the data are wide or long.

Wide and long data, shuffled rows, and a table of counts against its expansion are all the same.
"""

from dataclasses import replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats, Ints
from lvmodels.core.clusters import hash_columns, scramble
from lvmodels.core.problem import Section
from lvmodels.core.weights import observation_weights, unit_weights
from lvmodels.design.design import Design, covariate_columns
from lvmodels.families import Support
from lvmodels.text import label_text

# A numeric covariate with more values than this does not name items, unless it is written C(x).
_FEW_VALUES = 12
_MOST_ITEMS = 500
# Weights and their totals that differ by a smaller share are equal but for rounding.
_SAME_WEIGHT = 1e-9


class Part(NamedTuple):
    """A section of responses, as opposed to one of class probabilities."""

    number: int  # in `Problem.sections`
    section: Section
    response: int
    rows: Ints  # each observation's position in the frame


class Coding(Enum):
    """What stands for a response when two data sets are compared."""

    EXACT = auto()  # its value and trials
    VALUE = auto()
    RANK = auto()  # a discrete value's place among its response's
    RANK_IN_ITEM = auto()


class Observations:
    """An item is a column of wide data. In long data it is a value of ``item``, or of the
    categorical covariates that tell a cluster's rows apart."""

    def __init__(self, design: Design) -> None:
        self.design, self.problem = design, design.problem
        pairs = enumerate(zip(self.problem.sections, design.sources, strict=True))
        self.parts = [
            Part(number, _answered(section, rows), response, rows if rows.ndim == 1 else rows[:, 0])
            for number, (section, (response, rows)) in pairs
            if response >= 0
        ]

    def units(self, part: Part, level: int = 0) -> Ints:
        return self.problem.units(part.section, level)

    def weights(self, part: Part) -> Floats:
        """How much each observation counts, with the weights of every level."""
        return observation_weights(self.problem, part.section)

    def items(self, part: Part) -> Ints:
        if self.design.spec.wide:
            return np.full(len(part.rows), part.response)
        return self._long_items[0][part.rows]

    @cached_property
    def labels(self) -> list[str]:
        """The label of each item."""
        if self.design.spec.wide:
            return [response.label for response in self.design.responses]
        return self._long_items[1]

    @cached_property
    def repeats_items(self) -> bool:
        """Whether some top-level cluster has several responses to one item."""
        if self.design.spec.wide:
            return self.problem.clusters.size < self.problem.levels[-1].size
        return _repeats(self._long_items[0][self.design.used], self.design.groupings[0].units)

    @cached_property
    def covariates(self) -> list[str]:
        """The frame's columns that the formulas' right sides use, apart from those of items."""
        naming = [] if self.design.spec.wide else self._long_items[2]
        return [name for name in self._mentioned if name not in naming]

    def hashes(self, part: Part, labelled: bool, coding: Coding) -> Ints:
        """A hash of each observation's response and, if ``labelled``, item."""
        section = part.section
        state = np.zeros(len(section.y), dtype=np.uint64)
        if labelled:
            state = pd.util.hash_array(np.array(self.labels, object))[self.items(part)]
        y, trials = section.y + 0.0, section.trials  # -0.0 is 0.0
        if coding in (Coding.RANK, Coding.RANK_IN_ITEM) and not section.family.continuous:
            own = [one for one in self.parts if one.response == part.response]
            own.sort(key=lambda one: one is not part)
            values = pd.Series(np.concatenate([one.section.y for one in own]))
            items = np.concatenate([self.items(one) for one in own]) * (coding is not Coding.RANK)
            y = values.groupby(items).rank(method="dense").to_numpy()[: len(y)]
        exact = coding is Coding.EXACT and trials is not None
        return hash_columns(state, trials if exact else np.ones(1), y)

    @cached_property
    def _mentioned(self) -> list[str]:
        design = self.design
        taken = {name for grouping in design.groupings for name in grouping.columns}
        taken |= {response.column for response in design.responses if response.column}
        covariates = covariate_columns(design).keys() - taken
        return [name for name in design.frame.columns if name in covariates]

    @cached_property
    def _long_items(self) -> tuple[Ints, list[str], list[str]]:
        """The item of each row of the frame, the items' labels, and the columns that name them."""
        design, clusters = self.design, self.design.groupings[0].units
        by_row = np.zeros(len(design.index), dtype=int)
        for part in self.parts:
            by_row[part.rows] = part.response
        items, naming = by_row[design.used], []
        for name, codes, values in [] if design.spec.choice_set else self._categorical():
            if not _repeats(items, clusters):
                break
            kinds, finer = np.unique(items * len(values) + codes, return_inverse=True)
            separates = _distinct(finer, clusters) > _distinct(items, clusters)
            if separates and len(kinds) <= _MOST_ITEMS:
                items = finer
                naming.append((name, codes, values))
        _, first, items = np.unique(items, return_index=True, return_inverse=True)
        labels, numbered = [], any(pd.api.types.is_numeric_dtype(one[2]) for one in naming)
        for row in first:
            response = [design.responses[by_row[design.used[row]]].label]
            texts = [label_text(values[codes[row]]) for _, codes, values in naming]
            if len(naming) > 1 or design.spec.item or numbered:
                texts = [f"{one[0]}={text}" for one, text in zip(naming, texts, strict=True)]
            labels.append(", ".join(response + texts if design.spec.item or not texts else texts))
        by_row[design.used] = items
        return by_row, labels, [str(design.spec.item), *(name for name, _, _ in naming)]

    def _categorical(self) -> list[tuple[str, Ints, pd.Index]]:
        """Each categorical covariate's name, codes and values; those with most values first."""
        found, uses = [], covariate_columns(self.design)
        for name in self._mentioned:
            column = self.design.frame[name].iloc[self.design.used]
            codes, values = pd.factorize(column, sort=True)
            declared = uses[name].levels is not None
            if len(values) <= _FEW_VALUES or declared or not pd.api.types.is_numeric_dtype(column):
                found.append((name, codes, values))
        return sorted(found, key=lambda one: -len(one[2]))


def hash_rows(frame: pd.DataFrame) -> Ints:
    """A hash of the values in each row, whatever their dtypes."""
    state = np.zeros(len(frame), dtype=np.uint64)
    for _, column in frame.items():
        if pd.api.types.is_numeric_dtype(column):
            own = hash_columns(np.zeros_like(state), column.to_numpy(float, na_value=np.nan) + 0.0)
        else:
            codes, values = pd.factorize(column, use_na_sentinel=False)
            own = pd.util.hash_array(np.array(list(map(label_text, values)), object))[codes]
        state = scramble(state + own)
    return state


def _distinct(items: Ints, clusters: Ints) -> int:
    return len(pd.unique(clusters.astype(int) * (items.max() + 1) + items))


def _answered(section: Section, rows: Ints) -> Section:
    """A set's answer is which of its rows have which marks, so ``y`` becomes a hash of that."""
    if rows.ndim == 1:
        return section
    marks = np.take_along_axis(section.marks, np.argsort(rows), 1)
    hashed = hash_columns(np.zeros(len(rows), np.uint64), *marks.T).astype(float)
    # One mark is a category's number, as for a multinomial response.
    return replace(section, y=np.where(marks.sum(axis=1) == 1, marks.argmax(axis=1), hashed))


def _repeats(items: Ints, clusters: Ints) -> bool:
    return _distinct(items, clusters) < len(items)


def difference(first: Design, second: Design, recoded: bool) -> str | None:
    """How the data differ, if they do. Of a design without rows, only the number is known."""
    families = [[one.family for one in design.responses] for design in (first, second)]
    if {one.continuous for one in families[0]} != {one.continuous for one in families[1]}:
        return "one takes as continuous a response that the other takes as discrete"
    if {one.has_atoms for one in families[0]} != {one.has_atoms for one in families[1]}:
        return "one gives its zeros or censored values a probability, and the other a density"
    if not (len(first.used) and len(second.used)):
        if first.spec.wide == second.spec.wide and first.nobs != second.nobs:
            return f"they have {first.nobs:,} and {second.nobs:,} observations"
        return None
    both = Observations(first), Observations(second)
    if _in_the_same_order(*both, recoded):
        return None
    found = None
    for coding in _codings(first, second) if recoded else [Coding.EXACT]:
        if not (found := _difference_in_any_order(both, coding)):
            break
    return found


def _codings(first: Design, second: Design) -> list[Coding]:
    """Counts and trials mean what they say, while the codes of categories are arbitrary."""
    supports = [{one.family.support for one in design.responses} for design in (first, second)]
    if (supports[0] | supports[1]) & {Support.ORDERED, Support.UNORDERED}:
        return [Coding.RANK_IN_ITEM, Coding.RANK, Coding.EXACT]
    return [Coding.EXACT if supports[0] == supports[1] else Coding.VALUE]


def _difference_in_any_order(both: tuple[Observations, Observations], coding: Coding) -> str | None:
    tallies = [
        _tally(
            np.concatenate([one.hashes(part, False, coding) for part in one.parts]),
            np.concatenate([one.weights(part) for part in one.parts]),
        )
        for one in both
    ]
    sizes = [counts.sum() for _, counts in tallies]
    if not np.isclose(sizes[0], sizes[1], rtol=_SAME_WEIGHT):
        return f"they have {sizes[0]:,.10g} and {sizes[1]:,.10g} responses, counting any weights"
    if not _equal(*tallies):
        return "their responses, trials or weights differ"
    if levels := _common_level(both[0].design, both[1].design):
        tallies = [
            _tally(_unit_keys(one, other, level, [], coding), unit_weights(one.problem, level))
            for one, other, level in zip(both, both[::-1], levels, strict=True)
        ]
        if not _equal(*tallies):
            return "their clusters have different patterns of responses"
    return None


def same_rows(first: Design, second: Design) -> bool:
    """Whether both have one layout and use the same rows in the same order."""
    if first.spec.wide != second.spec.wide or not len(first.used):
        return False
    if not first.index[first.used].equals(second.index[second.used]):
        return False
    return _in_the_same_order(Observations(first), Observations(second), recoded=True)


def common_clusters(first: Design, second: Design) -> tuple[Ints, Ints] | None:
    """A number for each top-level cluster of each, equal where their data are.

    None if the two divide the data into different clusters.
    """
    if same_rows(first, second):
        units = first.groupings[0].units, second.groupings[0].units
        number = np.zeros(second.problem.clusters.size, dtype=int)
        number[units[1]] = units[0]
        same = len(number) == first.problem.clusters.size and (number[units[1]] == units[0]).all()
        return (np.arange(len(number)), number) if same else None
    both = Observations(first), Observations(second)
    shared = [name for name in both[0].covariates if name in both[1].covariates]
    coding = _codings(first, second)[0]
    keys = [_unit_keys(one, other, 0, shared, coding) for one, other in (both, both[::-1])]
    (kinds, one), (others, other) = (np.unique(own, return_inverse=True) for own in keys)
    return (one, other) if np.array_equal(kinds, others) else None


def _in_the_same_order(first: Observations, second: Observations, recoded: bool) -> bool:
    if first.design.spec.wide != second.design.spec.wide or len(first.parts) != len(second.parts):
        return False
    return all(
        _same_answers(one.section, other.section, recoded)
        and np.allclose(first.weights(one), second.weights(other), rtol=_SAME_WEIGHT, atol=0)
        and (not first.design.spec.wide or np.array_equal(one.section.unit, other.section.unit))
        for one, other in zip(first.parts, second.parts, strict=True)
    )


def _same_answers(one: Section, other: Section, recoded: bool) -> bool:
    """Whether each observation is the same event in both, so that their probabilities compare."""
    if len(one.y) != len(other.y):
        return False
    same_values = np.array_equal(one.y, other.y)
    same_trials = np.array_equal(one.trials, other.trials)  # type: ignore[arg-type]
    if not recoded or one.family.continuous or other.family.continuous:
        return same_values and same_trials
    supports = {one.family.support, other.family.support}
    if supports & {Support.ORDERED, Support.UNORDERED}:
        pairs = np.unique(one.y + 1j * other.y)
        return len(pairs) == len(np.unique(pairs.real)) == len(np.unique(pairs.imag))
    if supports == {Support.SUCCESSES}:
        failures = (1 if one.trials is None else one.trials) - one.y
        return same_trials and (same_values or np.array_equal(failures, other.y))
    return same_values


def _common_level(first: Design, second: Design) -> tuple[int, int] | None:
    """A level of each at which the units should be the same."""
    for one, grouping in reversed(list(enumerate(first.groupings))):
        for other, rival in reversed(list(enumerate(second.groupings))):
            sizes = (
                unit_weights(first.problem, one).sum(),
                unit_weights(second.problem, other).sum(),
            )
            subjects = any(
                design.spec.wide and not own.columns
                for design, own in ((first, grouping), (second, rival))
            )
            named_alike = grouping.columns and grouping.columns == rival.columns
            if (subjects or named_alike) and np.isclose(sizes[0], sizes[1], rtol=_SAME_WEIGHT):
                return one, other
    return None


def _unit_keys(
    own: Observations, other: Observations, level: int, covariates: list[str], coding: Coding
) -> Ints:
    """A hash of each unit's responses, with their items if ``other`` labels them alike."""
    labelled = {*own.labels} == {*other.labels}
    rows = hash_rows(own.design.frame[covariates])
    keys = np.zeros(own.problem.levels[level].size, dtype=np.uint64)
    for part in own.parts:
        hashes = scramble(own.hashes(part, labelled, coding) + rows[part.rows])
        if part.section.frequency is not None:
            hashes *= part.section.frequency.astype(np.uint64)
        np.add.at(keys, own.units(part, level), hashes)
    return keys


def _tally(keys: Ints, weights: Floats) -> tuple[Ints, Floats]:
    kinds, kind = np.unique(keys, return_inverse=True)
    return kinds, np.bincount(kind, weights)


def _equal(first: tuple[Ints, Floats], second: tuple[Ints, Floats]) -> bool:
    return np.array_equal(first[0], second[0]) and np.allclose(first[1], second[1], _SAME_WEIGHT, 0)
