"""The chosen rows as numbers: covariates, units, weights and responses."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.core.problem import Level
from lvmodels.data import columns
from lvmodels.data.columns import Column, Rows
from lvmodels.data.dataset import Dataset
from lvmodels.data.expression import Expression
from lvmodels.data.groupings import (
    check_labels,
    crossing,
    find_units,
    nesting_order,
    parents,
    read_grouping,
    unit_values,
)
from lvmodels.data.memberships import read_members, share_lengths, standardised
from lvmodels.data.occasions import (
    LOG_SIGMA,
    OCCASION,
    Occasions,
    known_log_sigmas,
    learn_schedule,
    read_occasions,
    refuse_finer_units,
    refuse_repeats,
)
from lvmodels.data.parsed import Groups, ParsedSpec, Weight, groups_name
from lvmodels.data.records import Grouping, Response
from lvmodels.data.regressors import ITEM, Values
from lvmodels.data.responses import check_counts, describe, encode, with_categories
from lvmodels.data.selection import (
    Purpose,
    Selection,
    argument_for,
    given_for,
    groups_read,
    select,
    takes,
)
from lvmodels.data.weights import check_zeros, read_weights, refuse_ambiguous, row_frequencies
from lvmodels.families import Support, family_named, registered
from lvmodels.families.declarations import NO_LIMIT
from lvmodels.spec.spec import ALL
from lvmodels.text import listing


class Outline(NamedTuple):
    """What the fitted rows settle, before any parameter is laid out."""

    responses: list[Response]
    levels: list[list[Groups]]  # from the outermost: the groupings that name each
    schedule: Occasions | None = None
    # With crossed groups: for each level, the nearest that contain it.
    crossed: list[list[int]] | None = None

    def parents(self, level: int) -> list[int]:
        return self.crossed[level] if self.crossed else [level - 1][:level]

    def level_of(self, groups: Groups) -> int | None:
        return next((k for k, names in enumerate(self.levels) if groups in names), None)


class Observed(NamedTuple):
    """One response's observations."""

    rows: Rows  # among the used rows
    y: Floats
    trials: Floats | None
    offset: str | None  # its key in `Sample.values`
    sets: Ints | None  # the choice set of each row
    given: tuple[str, ...] = ()  # the keys of its given predictors in `Sample.values`


@dataclass(frozen=True)
class Sample:
    """The used rows, read and checked, but not yet arranged in sections."""

    outline: Outline
    selection: Selection
    values: Values
    groupings: list[Grouping]
    levels: list[Level]
    row_weights: dict[str, Floats]
    observed: list[Observed]
    occasions: Floats | None = None  # of long data's rows, under ``residual``


def read_sample(
    parsed: ParsedSpec, dataset: Dataset, purpose: Purpose, outline: Outline | None
) -> Sample:
    """Without an outline this learns one, with the factors' levels and transforms."""
    learning = outline is None
    selection = select(parsed, dataset, purpose, None if outline is None else outline.responses)
    rows = selection.rows
    frequencies = row_frequencies(parsed, dataset, rows) if learning else None
    arrays = {
        code: factor.learn(dataset, rows, frequencies)
        if learning
        else factor.evaluate(dataset, rows)
        for code, factor in parsed.factors.items()
    }
    if selection.item is not None:
        arrays[ITEM] = selection.item
    for shared in parsed.shared.values():
        arrays[shared.length] = share_lengths(dataset, shared, rows)
    values = Values(arrays, len(selection.used))
    responses, observed = _read_responses(parsed, dataset, selection, values, purpose, learning)

    wanted = groups_read(parsed, purpose) if purpose.groups else []
    named = {
        groups: read_members(dataset, parsed.shared[groups], rows)
        if groups in parsed.shared
        else read_grouping(dataset, groups, rows)
        for groups in wanted
    }
    if outline is None:
        for grouping in named.values():
            for name in grouping.columns:
                own = selection.used[dataset.complete([name])[rows]] if grouping.members else rows
                check_labels(dataset, (name,), own)
        outline = _outline(parsed, responses, named)
        if parsed.residual:
            units = named[parsed.subjects].units
            schedule = learn_schedule(parsed.residual, dataset, rows, units)
            outline = outline._replace(schedule=schedule)
    alone = _lone_units(dataset, selection, observed)
    groupings = _groupings(outline, named, alone)
    if learning:
        refuse_ambiguous(parsed, dataset, selection, groupings)
        check_zeros(parsed, dataset, selection)
    placed = [
        (weight, None if outline.crossed else outline.level_of(weight.groups))
        for weight in purpose.weights
    ]
    weights = read_weights(parsed, dataset, selection, placed, groupings)
    if any(own.sets is not None for own in observed):
        parents(groupings[-1], alone)
        for own in weights.rows.values():
            unit_values(own, alone, "The row weight", "Give its alternatives one weight.")
    levels = [
        Level(
            len(grouping.labels),
            {outer: parents(groupings[outer], grouping) for outer in outline.parents(k)},
            own.get("frequency"),
            own.get("sampling"),
        )
        for k, (grouping, own) in enumerate(zip(groupings, weights.levels, strict=True))
    ]
    members = {
        k: standardised(groupings[k])
        for k, (groups, *_) in enumerate(outline.levels)
        if groups in parsed.shared
    }
    levels[-1] = replace(levels[-1], members=members)
    sample = Sample(outline, selection, values, groupings, levels, weights.rows, observed)
    if parsed.subjects in named:
        refuse_finer_units(parsed, named[parsed.subjects], groupings[-1])
    return _with_errors(parsed, dataset, sample, purpose.responses)


def _with_errors(parsed: ParsedSpec, dataset: Dataset, sample: Sample, answered: bool) -> Sample:
    """Add occasions and given variances. Rows to predict may lack them, and then have no sigma."""
    used, arrays = sample.selection.used, sample.values.arrays
    term, schedule = parsed.residual, sample.outline.schedule
    if (name := parsed.spec.known_variance) is not None:
        arrays[LOG_SIGMA] = known_log_sigmas(name, dataset, used, answered)
    if term is None or schedule is None:
        return sample
    own = np.concatenate([sample.values.rows[one.rows] for one in sample.observed])
    occasions, subjects = np.full(len(used), np.nan), sample.groupings[-1]
    occasions[own] = read_occasions(term, schedule, dataset, used[own], answered)
    if answered:
        subjects = subjects._replace(units=subjects.units[own])
        refuse_repeats(term, dataset, used[own], occasions[own], subjects)
    if term.own_sigmas:
        arrays[OCCASION] = np.nan_to_num(occasions).astype(int)
        if name is None and np.isnan(occasions[own]).any():
            arrays[LOG_SIGMA] = 0 * occasions
    return replace(sample, occasions=occasions)


def inner_weights(parsed: ParsedSpec, outline: Outline, dataset: Dataset) -> list[Weight]:
    """The weights that a posterior depends on, where the table has them."""
    return [
        weight
        for weight in parsed.weights
        if outline.level_of(weight.groups) != 0
        and all(name in dataset for name in (weight.column, *weight.groups))
    ]


def _outline(
    parsed: ParsedSpec, responses: list[Response], groupings: dict[Groups, Grouping]
) -> Outline:
    levels = nesting_order(groupings, parsed.latent_groups)
    if crossed := crossing([groupings[groups] for groups, *_ in levels]):
        _check_crossed(parsed, responses, [str(groupings[groups].name) for groups, *_ in levels])
        return Outline(responses, [*levels, [()]], crossed=crossed)
    if parsed.spec.weight_scaling and not levels:
        raise ValueError(
            f"weight_scaling={parsed.spec.weight_scaling!r} scales row weights within clusters,"
            " but the model has no clusters. Leave it out."
        )
    if parsed.spec.wide or not levels:
        levels.append([()])
    # A level is normal or discrete, so unique factors beside mass points need their own.
    if parsed.spec.own_effects and () in parsed.mass_points:
        levels.append([()])
    return Outline(responses, levels)


def _check_crossed(parsed: ParsedSpec, responses: list[Response], names: list[str]) -> None:
    spec = parsed.spec
    of_units = any(weight.groups for weight in parsed.weights) or (spec.wide and parsed.weights)
    faults = {
        "mass points and latent classes": parsed.mass_points,
        "residual covariances": spec.residual,
        "weights of groups or subjects": of_units,
        "sampling weights": spec.sampling_weights,
        "choice sets": any(one.family.support is Support.ALTERNATIVES for one in responses),
    }
    for feature in filter(faults.get, faults):
        raise ValueError(
            f"The groups are crossed ({listing(names)}), and {feature} need nested groups. Leave "
            "those out. If one grouping's labels repeat within another's, the groups are nested: "
            "write them as 'outer:inner'."
        )


def _lone_units(dataset: Dataset, selection: Selection, observed: list[Observed]) -> Grouping:
    """A unit for each row or choice set, labelled by its first row."""
    units = np.arange(len(selection.used))
    labels = dataset.index if isinstance(selection.rows, slice) else dataset.index[selection.used]
    if all(own.sets is None for own in observed):
        return Grouping(None, (), labels, units)
    for own in observed:
        if own.sets is not None and len(own.sets):
            first = columns.representatives(own.sets, own.sets.max() + 1)
            units[own.rows] = units[own.rows][first[own.sets]]
    units, firsts = columns.compact(units, len(units))
    return Grouping(None, (), labels[firsts], units)


def _groupings(outline: Outline, named: dict[Groups, Grouping], alone: Grouping) -> list[Grouping]:
    """A level whose labels were not read has the units of the level within it."""
    groupings = []
    inner = alone
    for groups, *_ in reversed(outline.levels):
        unread = inner._replace(name=groups_name(groups) or None, columns=groups)
        groupings.append(named.get(groups, unread))
        inner = alone if outline.crossed else groupings[-1]
    return groupings[::-1]


def _read_responses(
    parsed: ParsedSpec,
    dataset: Dataset,
    selection: Selection,
    values: Values,
    purpose: Purpose,
    learning: bool,
) -> tuple[list[Response], list[Observed]]:
    responses = selection.responses
    reader = _Reader(parsed, dataset, selection, values, learning)
    trials = [reader.trials(number, purpose.responses) for number in range(len(responses))]
    answers = reader.answers(0) if purpose.responses else []
    if learning:
        _check_arguments(parsed, responses)
        responses = with_categories(responses, answers, trials)
    observed = []
    for number, (response, rows) in enumerate(zip(responses, selection.observed, strict=True)):
        in_table, size, sets = selection.in_table(rows), len(values.rows[rows]), None
        family, keys = response.family, reader.given(response, rows)
        given = [values.arrays[key][rows] for key in keys]
        subject = f"The {family} response {describe(response)}"
        if purpose.responses and size:
            y = encode(response, answers[number], trials[number], in_table)
            family.check(y, given, subject, learning)
            y = family.recorded(y, given)
        else:
            family.check(None, given, subject, learning)
            y = np.zeros(size)
        if family.support is Support.ALTERNATIVES:
            sets, _ = find_units(dataset, parsed.choice_set, in_table)
        counted = trials[number]
        if counted is not None and (counted == 1).all():
            counted = None
        observed.append(Observed(rows, y, counted, reader.offset(response, rows), sets, keys))
    return responses, observed


def _check_arguments(parsed: ParsedSpec, responses: list[Response]) -> None:
    """Refuse trials, exposures and wrappers that no response would use."""
    spec = parsed.spec
    by_item: dict[str, Iterable[str]] = {
        "trials": spec.trials,
        "exposure": spec.exposure,
        **spec.wrappers,
    }
    for argument, keys in by_item.items():
        for key in keys:
            meant = [response for response in responses if key in (ALL, response.label)]
            if meant and not any(takes(one.family.unwrapped, argument) for one in meant):
                *others, last = (n for n in registered() if takes(family_named(n), argument))
                users = f"{', '.join(others)} and {last}" if others else last
                raise ValueError(
                    f"{argument} applies to {users} responses, but {meant[0].label!r} is "
                    f"{meant[0].family}. Leave it out, or change the family."
                )


class _Reader:
    """Reads the columns that belong to single responses."""

    def __init__(
        self,
        parsed: ParsedSpec,
        dataset: Dataset,
        selection: Selection,
        values: Values,
        learning: bool,
    ) -> None:
        self._parsed, self._dataset, self._selection = parsed, dataset, selection
        self._values, self._learning = values, learning
        self._answers: dict[int, list[Column]] = {}
        self._constants: dict[tuple[float, int], Floats] = {}

    def answers(self, side: int) -> list[Column]:
        """For each response, its values (side 0) or its failures (side 1)."""
        if side not in self._answers:
            observed, expressions = self._selection.observed, self._parsed.responses
            if self._parsed.spec.wide:
                self._answers[side] = list(map(self._evaluate, expressions, observed))
            elif expressions[side].column is not None or len(observed) == 1:
                self._answers[side] = [self._evaluate(expressions[side], own) for own in observed]
            else:
                # A transform such as center(y) sees every item's rows.
                rows = np.sort(np.concatenate([self._values.rows[own] for own in observed]))
                whole = self._evaluate(expressions[side], rows)
                places = [np.searchsorted(rows, self._values.rows[own]) for own in observed]
                self._answers[side] = [columns.take(whole, own) for own in places]
        return self._answers[side]

    def _evaluate(self, expression: Expression, rows: Rows) -> Column:
        if not len(self._values.rows[rows]):
            return np.empty(0)
        dataset, rows = self._dataset, self._selection.in_table(rows)
        if self._learning and expression.column is None:
            answers = expression.learn(dataset, rows, row_frequencies(self._parsed, dataset, rows))
        else:
            answers = expression.evaluate(dataset, rows)
        if not isinstance(answers, columns.Coded) and answers.ndim > 1:
            raise ValueError(f"The response {expression.code!r} has several columns. Give one.")
        return answers

    def trials(self, number: int, answered: bool) -> Floats | None:
        """Without answers, a count that the data lack is 1."""
        response, rows = self._selection.responses[number], self._selection.observed[number]
        size = len(self._values.rows[rows])
        given = argument_for(self._parsed, "trials", response)
        if not size:
            return None
        if not self._parsed.spec.wide and len(self._parsed.responses) == 2:
            if not answered:
                return self._known_sum([response.column, response.failures], rows)
            successes, failures = (
                columns.numbers(self.answers(side)[number], expression.code)
                for side, expression in enumerate(self._parsed.responses)
            )
            check_counts(failures, f"The count of failures {self._parsed.responses[1].code!r}")
            return np.add(successes, failures, dtype=float)
        if isinstance(given, str):
            trials = self._column(given, rows) if answered else self._known_sum([given], rows)
            check_counts(trials, f"trials={given!r}")
            return trials
        if given is not None and (given, size) not in self._constants:
            self._constants[given, size] = np.full(size, float(given))
        return None if given is None else self._constants[given, size]

    def _column(self, name: str, rows: Rows, most: float | None = None) -> Floats:
        column = columns.take(self._dataset[name], self._selection.in_table(rows))
        if most and not isinstance(column, columns.Coded):
            column = np.clip(column.astype(float), -most, most)
        return columns.numbers(column, name).astype(float, copy=False)

    def _known_sum(self, names: list[str | None], rows: Rows) -> Floats:
        positions = self._values.rows[rows]
        total = np.ones(len(positions))
        present = [name for name in names if name is not None and name in self._dataset]
        if len(present) == len(names):
            known = self._dataset.complete(present)[self._selection.used[positions]]
            total[known] = sum(self._column(name, positions[known]) for name in present)
        return total

    def given(self, response: Response, rows: Rows) -> tuple[str, ...]:
        """Add a response's given predictors to the values, and give their keys."""
        keys = []
        for source in given_for(self._parsed, response):
            keys.append(f"<given {source!r}>")
            values = self._values.arrays.setdefault(keys[-1], np.zeros(len(self._values.rows)))
            values[rows] = (
                self._column(source, rows, NO_LIMIT) if isinstance(source, str) else source
            )
        return tuple(keys)

    def offset(self, response: Response, rows: Rows) -> str | None:
        """Add a response's offset and log exposure to the values, and give their key."""
        offset = argument_for(self._parsed, "offset", response)
        exposure = argument_for(self._parsed, "exposure", response)
        if offset is None and exposure is None:
            return None
        total = self._column(offset, rows) if isinstance(offset, str) else offset or 0.0
        if exposure is not None:
            amounts = self._column(exposure, rows) if isinstance(exposure, str) else exposure
            if np.min(amounts, initial=1) <= 0:
                raise ValueError(
                    f"exposure={exposure!r} must be above zero, but has the value "
                    f"{np.min(amounts):g}. Leave out those rows; a logarithm belongs in offset=."
                )
            total = total + np.log(amounts)
        key = f"<offset {offset!r} {exposure!r}>"
        self._values.arrays.setdefault(key, np.zeros(len(self._values.rows)))[rows] = total
        return key
