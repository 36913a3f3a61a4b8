"""Groupings, the order in which they nest, and choice sets."""

from copy import copy
from itertools import pairwise, starmap

import numpy as np
import pandas as pd

from lvmodels.arrays import Bools, Floats, Ints, stable_order
from lvmodels.data import columns
from lvmodels.data.columns import Rows, representatives
from lvmodels.data.dataset import Dataset
from lvmodels.data.parsed import Groups, ParsedSpec, groups_name
from lvmodels.data.records import Grouping, Response
from lvmodels.data.responses import describe, encode, with_categories
from lvmodels.exceptions import warn
from lvmodels.text import plain_label


def label_of(labels: pd.Index, number: int) -> str:
    label = labels[number : number + 1].tolist()[0]
    return repr(label if isinstance(label, tuple) else plain_label(label))


def find_units(dataset: Dataset, groups: Groups, rows: Rows) -> tuple[Ints, pd.Index]:
    """Each row's unit, and the units' labels in order."""
    parts = [columns.categorise(columns.take(dataset.labels(name, name), rows)) for name in groups]
    labels = [_tidy(part.levels).rename(name) for part, name in zip(parts, groups, strict=True)]
    units, count = parts[0].codes, len(labels[0])
    if len(groups) == 1:
        return units, labels[0]
    for part in parts[1:]:
        size = len(part.levels)
        units, present = columns.compact(units * size + part.codes, count * size)
        count = len(present)
    examples = representatives(units, count)
    codes = [part.codes[examples] for part in parts]
    return units, pd.MultiIndex(labels, codes, names=groups)  # type: ignore[arg-type]


def _tidy(labels: pd.Index) -> pd.Index:
    """Whole numbers as integers: a gap anywhere in a column made them floats."""
    if labels.dtype.kind == "f":
        values = labels.to_numpy()
        if np.all((values == np.rint(values)) & (np.abs(values) < 2**53)):
            return labels.astype(np.int64)
    return labels


def read_grouping(dataset: Dataset, groups: Groups, rows: Rows) -> Grouping:
    units, labels = find_units(dataset, groups, rows)
    return Grouping(groups_name(groups), groups, labels, units)


def check_labels(dataset: Dataset, groups: Groups, rows: Rows) -> None:
    """Stray spaces split a cluster. Case may do so too, but some identifiers depend on it."""
    for name in groups:
        if isinstance(dataset[name], columns.Coded):
            coded = columns.categorise(columns.take(dataset[name], rows))
            if alike := columns.spelt_alike(coded):
                columns.refuse_misspelling(coded, name, loosely=False)
                warn(columns.spelling_message(name, alike))


def nesting_order(groupings: dict[Groups, Grouping], latent: list[Groups]) -> list[list[Groups]]:
    """Levels from the one with the fewest units, each with the groupings that name it.

    A grouping that only carries weights joins the level that has the same units.
    """
    for groups, grouping in groupings.items():
        if groups in latent and len(grouping.labels) == 1:
            raise ValueError(
                f"{grouping.name!r} has only one cluster, {label_of(grouping.labels, 0)}, so "
                "nothing can vary between clusters. Remove its latent variables."
            )
    ordered = sorted(groupings, key=lambda groups: len(groupings[groups].labels))
    levels = [[groups] for groups in ordered[:1]]
    for before, groups in pairwise(ordered):
        outer, inner = groupings[before], groupings[groups]
        same = len(outer.labels) == len(inner.labels) and groups not in latent
        if same and contains(outer, inner):
            levels[-1].append(groups)
        else:
            levels.append([groups])
    return levels


def crossing(groupings: list[Grouping]) -> list[list[int]] | None:
    """The nearest groupings that contain each one, and then the rows; None if all are nested."""
    if not any(one.members for one in groupings) and all(starmap(contains, pairwise(groupings))):
        return None
    around = [
        {k for k, outer in enumerate(groupings[:number]) if contains(outer, inner)}
        for number, inner in enumerate(groupings)
    ]
    around.append({k for k, one in enumerate(groupings) if not one.members})
    return [sorted(own.difference(*(around[k] for k in own))) for own in around]


def contains(outer: Grouping, inner: Grouping) -> bool:
    return not outer.members and _by_unit(*_memberships(outer, inner))[1] is None


def _memberships(outer: Grouping, inner: Grouping) -> tuple[Ints, Grouping]:
    """The outer units and the inner grouping, with a row for each of the latter's members."""
    if not inner.members:
        return outer.units, inner
    units = np.concatenate([member.unit for member in inner.members])
    return np.tile(outer.units, len(inner.members)), inner._replace(units=units)


def parents(outer: Grouping, inner: Grouping) -> Ints:
    """The outer unit of each inner unit."""
    units, inner = _memberships(outer, inner)
    parent, row = _by_unit(units, inner)
    if row is None:
        return parent
    unit = inner.units[row]
    both = " and ".join(label_of(outer.labels, k) for k in (parent[unit], units[row]))
    if inner.name is None:
        raise ValueError(
            f"A choice set lies in more than one {outer.name!r}: {both}. Every alternative of a "
            "set must be in the same cluster."
        )
    raise ValueError(
        f"The model was fitted with {inner.name!r} nested in {outer.name!r}, but here they are "
        f"crossed: {inner.name} {label_of(inner.labels, unit)} occurs in {outer.name} {both}. "
        f"Give each {inner.name} one {outer.name}."
    )


def _by_unit(values: Floats, grouping: Grouping) -> tuple[Floats, int | None]:
    """A value for each unit, and a row that disagrees with its unit's, if there is one."""
    of_unit = np.ones(len(grouping.labels), dtype=values.dtype)
    of_unit[grouping.units] = values
    differs = of_unit[grouping.units] != values
    return of_unit, int(differs.argmax()) if differs.any() else None


def is_constant_within(values: Floats, grouping: Grouping) -> bool:
    return _by_unit(values, grouping)[1] is None


def unit_values(values: Floats, grouping: Grouping, subject: str, remedy: str) -> Floats:
    """The one value that each unit's rows share."""
    of_unit, row = _by_unit(values, grouping)
    if row is None:
        return of_unit
    # Transforms such as splines may round equal inputs differently.
    excess = np.abs(of_unit[grouping.units] - values)
    if excess.max() <= 1e-12 * np.abs(values).max():
        return of_unit
    row = int(excess.argmax())
    unit = grouping.units[row]
    place = "a choice set"
    if grouping.name is not None:
        place = f"{grouping.name} {label_of(grouping.labels, unit)}"
    raise ValueError(
        f"{subject} varies within {place}: it is both {values[row]:g} and {of_unit[unit]:g}. "
        + remedy
    )


def sets_by_size(sets: Ints) -> list[Ints]:
    """For each size of set, (sets, alternatives) positions."""
    order, sizes = stable_order(sets), np.bincount(sets)
    starts = np.cumsum(sizes) - sizes
    return [order[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes)]


def idle_choices(
    parsed: ParsedSpec, dataset: Dataset, response: Response, own: Bools, available: Bools
) -> dict[str, Bools]:
    """Rows of the choice sets that say nothing, by reason; ties and wrong counts are refused."""
    rows = np.flatnonzero(own & dataset.complete(parsed.choice_set))
    sets, labels = find_units(dataset, parsed.choice_set, rows)
    known = dataset.complete(parsed.responses[0].columns)[rows]
    chosen = np.zeros(len(rows))
    if known.any():
        answers = copy(parsed.responses[0]).learn(dataset, rows[known])
        (coded,) = (
            [response] if response.categories else with_categories([response], [answers], [None])
        )
        chosen[known] = encode(coded, answers, None, rows[known])
    left, marking = np.bincount(sets, available[rows]), response.family.marking
    used, name = left[sets] > 0, groups_name(parsed.choice_set)
    if fault := marking.fault(sets[used], chosen[used], known[used]):
        raise ValueError(
            f"{fault.rule}, but {name} {label_of(labels, int(fault.sets[0]))} has {fault.finding} "
            f"in {describe(response)} ({len(fault.sets):,} such sets). {fault.remedy} If the "
            f"labels repeat across people, use choice_set='person:{name}'."
        )
    lost = np.bincount(sets, chosen * available[rows]) == 0
    idle = {}
    for reason, of_sets in ((marking.unanswered, lost), ("only one alternative", left == 1)):
        idle[reason] = np.zeros(len(own), dtype=bool)
        idle[reason][rows] = of_sets[sets]
    return idle
