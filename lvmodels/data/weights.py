"""Frequency and sampling weights at each level."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.data import columns
from lvmodels.data.columns import Rows
from lvmodels.data.dataset import Dataset
from lvmodels.data.groupings import is_constant_within, read_grouping, unit_values
from lvmodels.data.parsed import ParsedSpec, Weight
from lvmodels.data.records import ZERO_WEIGHT, Grouping
from lvmodels.data.selection import Selection
from lvmodels.exceptions import warn
from lvmodels.spec.spec import ROWS

FIELDS = {"freq_weights": "frequency", "sampling_weights": "sampling"}
# Mean weights that differ by a smaller share may do so by rounding.
_SAME_MEAN = 0.01


class Weights(NamedTuple):
    """Keyword arguments for the engine's records."""

    levels: list[dict[str, Floats]]
    rows: dict[str, Floats]  # long data in clusters: for each used row


def read_weights(
    parsed: ParsedSpec,
    dataset: Dataset,
    selection: Selection,
    placed: list[tuple[Weight, int | None]],
    groupings: list[Grouping],
) -> Weights:
    """``placed`` gives each weight's level; None is the rows within the last."""
    weights = Weights([{} for _ in groupings], {})
    for weight, level in placed:
        argument, _, name = weight
        values, rows = _positive(dataset, name, selection)
        if level is None:
            target, values = weights.rows, _spread(values, rows, len(selection.used))
        else:
            grouping = groupings[level]._replace(units=groupings[level].units[rows])
            values = _of_units(values, grouping, weight)
            target = weights.levels[level]
        target[FIELDS[argument]] = target.get(FIELDS[argument], 1) * values
    if parsed.spec.weight_scaling:
        _scale(parsed, weights, placed, groupings, selection)
    return weights


def row_frequencies(parsed: ParsedSpec, dataset: Dataset, rows: Rows) -> Floats | None:
    """How often each of these fitted rows occurs, by the frequencies of every level."""
    names = [weight.column for weight in parsed.weights if weight.argument == "freq_weights"]
    counts = [columns.numbers(columns.take(dataset[name], rows), name) for name in names]
    return np.prod(counts, axis=0, dtype=float) if counts else None


def _of_units(values: Floats, grouping: Grouping, weight: Weight) -> Floats:
    argument, _, name = weight
    advice = f"Give each one weight, or make it a row weight: {argument}={{None: {name!r}}}."
    return unit_values(values, grouping, f"The weight {name!r}", advice)


def check_zeros(parsed: ParsedSpec, dataset: Dataset, selection: Selection) -> None:
    """A cluster's weight of zero must be on all its rows, or it would only thin the cluster."""
    if ZERO_WEIGHT not in selection.dropped:
        return
    rows = np.concatenate([selection.used, selection.dropped[ZERO_WEIGHT]])
    for weight in parsed.weights:
        if weight.groups:
            values = columns.numbers(columns.take(dataset[weight.column], rows), weight.column)
            _of_units(values.astype(float), read_grouping(dataset, weight.groups, rows), weight)


def _positive(dataset: Dataset, name: str, selection: Selection) -> tuple[Floats, Rows]:
    """A column's weights above zero, and their places among the used rows.

    Others occur only when scoring, in rows that count as unanswered.
    """
    column = columns.take(dataset[name], selection.rows)
    gaps = columns.gaps(column)
    rows = columns.EVERY_ROW if gaps is None else np.flatnonzero(~gaps)
    values = columns.numbers(columns.take(column, rows), name).astype(float, copy=False)
    if values.all():
        return values, rows
    return values[values > 0], np.arange(len(selection.used))[rows][values > 0]


def _spread(values: Floats, rows: Rows, size: int) -> Floats:
    spread = np.ones(size)
    spread[rows] = values
    return spread


def _scale(
    parsed: ParsedSpec,
    weights: Weights,
    placed: list[tuple[Weight, int | None]],
    groupings: list[Grouping],
    selection: Selection,
) -> None:
    """Make the rows' sampling weights sum to their cluster's size, or its effective size."""
    for weight, level in placed:
        if weight.argument != "sampling_weights" or weight.groups or level == 0:
            continue
        own = weights.rows if level is None else weights.levels[level]
        clusters = groupings[-1 if level is None else level - 1].units
        counts = np.zeros(len(clusters))
        for rows in selection.observed:
            counts[rows] = 1
        counts *= own.get("frequency", 1)
        sampling = own["sampling"]
        ratio = sampling if parsed.spec.weight_scaling == "effective" else 1
        above = np.bincount(clusters, counts * ratio)
        below = np.bincount(clusters, counts * ratio * sampling)
        factors = np.divide(above, below, out=np.ones(len(below)), where=below > 0)
        own["sampling"] = sampling * factors[clusters]


def warn_of_discarded(
    parsed: ParsedSpec, dataset: Dataset, used: Ints, groupings: Sequence[Grouping]
) -> None:
    """Warn if scaling evens out clusters' mean weights, and no cluster weight stands for them."""
    name = parsed.spec.sampling_weights[ROWS]
    inner = next(grouping for grouping in reversed(groupings) if grouping.name)
    weights = columns.numbers(columns.take(dataset[name], used), name)
    counts = row_frequencies(parsed, dataset, used)
    counts = np.ones(len(used)) if counts is None else counts

    def means(units: Ints) -> Floats:
        return (np.bincount(units, counts * weights) / np.bincount(units, counts))[units]

    carriers = [np.zeros(len(used), dtype=int)] + [
        read_grouping(dataset, weight.groups, used).units
        for weight in parsed.weights
        if weight.argument == "sampling_weights" and weight.groups
    ]
    if np.ptp(means(inner.units) / means(max(carriers, key=np.max))) > _SAME_MEAN:
        warn(
            f"The sampling weights {name!r} are scaled to sum to the size of each {inner.name!r}, "
            "which discards the differences between those clusters' mean weights. Give the "
            f"clusters their own weight with sampling_weights={{None: {name!r}, {inner.name!r}: "
            "column}, or choose weight_scaling='size' or None yourself."
        )


def refuse_ambiguous(
    parsed: ParsedSpec, dataset: Dataset, selection: Selection, groupings: list[Grouping]
) -> None:
    """A bare column that varies only between clusters may be meant for them or for their rows."""
    for argument, groups, name in parsed.weights:
        if parsed.spec.wide or groups or argument not in parsed.spec.bare_weights:
            continue
        values, _ = _positive(dataset, name, selection)
        within = (g for g in groupings if g.columns in parsed.latent_groups and not g.members)
        level = next((g.name for g in within if is_constant_within(values, g)), None)
        if level is not None and values.min() < values.max():
            raise ValueError(
                f"{argument}={name!r} is ambiguous, as it is constant within each {level!r}. If "
                f"it weights whole clusters, use {argument}={{{level!r}: {name!r}}}; if it "
                f"weights rows within their cluster, use {argument}={{None: {name!r}}}."
            )
