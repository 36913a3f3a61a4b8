"""The occasions of repeated measures, and error variances that are given."""

import re
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.data import columns
from lvmodels.data.columns import Coded, Rows
from lvmodels.data.dataset import Dataset
from lvmodels.data.formula_factors import UnseenLevel, match_levels
from lvmodels.data.groupings import label_of
from lvmodels.data.parsed import ParsedSpec
from lvmodels.data.records import Grouping
from lvmodels.spec.residual import ResidualTerm
from lvmodels.text import label_text, listing, plain_label

# Keys in `Sample.values`: each row's place among the levels, and what is added to its log sigma.
OCCASION, LOG_SIGMA = "<occasion>", "<log sigma>"
# A subject's covariance matrix is dense, and its derivatives take this number cubed.
_MOST_RESPONSES = 2_000


class Occasions(NamedTuple):
    """What the fitted rows say of the occasions. Continuous time has no levels."""

    levels: list[object]  # in order, with those that no row has
    used: list[int]  # the places of those that have a response
    largest: int  # the most responses of one subject


def learn_schedule(term: ResidualTerm, dataset: Dataset, rows: Rows, units: Ints) -> Occasions:
    name, largest = term.occasion, int(np.bincount(units).max())
    if not 1 < largest <= _MOST_RESPONSES:
        fault = "only one response" if largest == 1 else f"up to {largest:,} responses"
        raise ValueError(
            f"Each {term.groups!r} has {fault}, and residual= needs from 2 to {_MOST_RESPONSES:,}. "
            "Put the column of subjects after the bar, as in 'us(visit | id)'."
        )
    if term.structure == "exp":
        return Occasions([], [], largest)
    column = dataset[name]
    if not (isinstance(column, Coded) and column.declared):
        column = columns.categorise(columns.take(column, dataset.complete([name])))
        columns.refuse_misspelling(column, name)
    levels = list(map(plain_label, column.levels.tolist()))
    if term.structure in ("ar1", "toep") and not column.declared:
        _refuse_alphabetical(levels, name)
    places = match_levels(columns.take(dataset[name], rows), tuple(levels), name, rows)
    return Occasions(levels, np.unique(places).tolist(), largest)


def _refuse_alphabetical(levels: list[object], name: str) -> None:
    """Text sorts 'week 12' before 'week 2'."""

    def by_number(label: object) -> list[object]:
        parts = re.split(r"(\d+(?:\.\d+)?)", str(label))
        return [float(part) if place % 2 else part for place, part in enumerate(parts)]

    if all(isinstance(level, str) for level in levels) and levels != sorted(levels, key=by_number):
        raise ValueError(
            f"Lags follow the order of {name!r}, whose text sorts as {listing(levels)}. State the "
            "order with pd.Categorical(..., categories=[...]), or use numbers."
        )


def read_occasions(
    term: ResidualTerm, schedule: Occasions, dataset: Dataset, rows: Ints, needed: bool
) -> Floats:
    """Each row's time or place among the levels. Unless ``needed``, NaN where it has none."""
    name, occasions = term.occasion, np.full(len(rows), np.nan)
    if not needed and name not in dataset:
        return occasions
    known = np.flatnonzero(dataset.complete([name])[rows])
    column = columns.take(dataset[name], rows[known])
    if term.structure == "exp":
        occasions[known] = columns.numbers(column, name)
        return occasions
    # Other structures have parameters only for the levels that were used.
    every = term.structure in ("ar1", "cs") and not term.own_sigmas
    places = np.arange(len(schedule.levels)) if every else np.array(schedule.used)
    levels = tuple(schedule.levels[place] for place in places)
    try:
        occasions[known] = places[match_levels(column, levels, name, rows[known])]
    except UnseenLevel as error:
        if needed:
            raise
        seen = known[~error.among]
        occasions[seen] = read_occasions(term, schedule, dataset, rows[seen], True)
    return occasions


def refuse_repeats(
    term: ResidualTerm, dataset: Dataset, rows: Ints, occasions: Floats, subjects: Grouping
) -> None:
    """``rows``, ``occasions`` and the subjects' units are those of the responses."""
    order = np.lexsort((occasions, subjects.units))
    twice = order[1:][(np.diff(subjects.units[order]) == 0) & (np.diff(occasions[order]) == 0)]
    if len(twice):
        value = columns.to_pandas(columns.take(dataset[term.occasion], rows[twice[:1]]))[0]
        raise ValueError(
            f"{subjects.name} {label_of(subjects.labels, subjects.units[twice[0]])} has "
            f"{term.occasion} {label_text(plain_label(value))} more than once ({len(twice):,} "
            "repeats in all), and those errors would have a correlation of 1. Keep one row for "
            f"each; if labels repeat across sites, write 'site:{term.groups}' in residual=."
        )


def refuse_finer_units(parsed: ParsedSpec, subjects: Grouping, innermost: Grouping) -> None:
    if len(innermost.labels) > len(subjects.labels):
        raise ValueError(
            f"residual={parsed.spec.residual!r} correlates the errors within each "
            f"{subjects.name!r}, so the model cannot also have the smaller groups "
            f"{innermost.name!r}. Remove those, or make them the subjects of residual=."
        )


def known_log_sigmas(name: str, dataset: Dataset, rows: Ints, needed: bool) -> Floats:
    """Half the log of each row's given variance. Unless ``needed``, NaN where it has none.

    A row to predict may have a variance of 0: its response is then a study's true effect.
    """
    variances = np.full(len(rows), np.nan)
    if needed or name in dataset:
        known = dataset.complete([name])[rows]
        variances[known] = columns.numbers(columns.take(dataset[name], rows[known]), name)
    if (wrong := np.flatnonzero(variances <= 0 if needed else variances < 0)).size:
        raise ValueError(
            f"known_variance={name!r} must be above zero, but is {variances[wrong[0]]:g} at index "
            f"{label_of(dataset.index, rows[wrong[0]])}. Give each row its squared standard "
            "error, or NaN to leave it out."
        )
    return np.log(np.maximum(variances, np.finfo(float).tiny)) / 2
