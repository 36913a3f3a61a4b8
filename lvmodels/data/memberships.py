"""Multiple membership: rows that belong to several units of one grouping, each with a share."""

from itertools import combinations

import numpy as np
import pandas as pd

from lvmodels.arrays import Bools, Floats
from lvmodels.core.problem import Member
from lvmodels.data import columns
from lvmodels.data.columns import Rows
from lvmodels.data.dataset import Dataset
from lvmodels.data.groupings import find_units
from lvmodels.data.parsed import SharedGroups
from lvmodels.data.records import Grouping


def without_members(dataset: Dataset, shared: SharedGroups) -> Bools:
    """Rows with no label at all, or with a label that lacks its share."""
    present = np.array([dataset.complete([name]) for name in shared.columns])
    lacking = np.count_nonzero(present, axis=0) == 0
    for own, name in zip(present, shared.shares, strict=False):
        lacking |= own & ~dataset.complete([name])
    return lacking


def read_members(dataset: Dataset, shared: SharedGroups, rows: Rows) -> Grouping:
    """A gap gets the share 0, and so does a repeated label, whose share goes to the first."""
    positions = np.arange(len(dataset))[rows]
    present = np.array([dataset.complete([name])[rows] for name in shared.columns])
    found = {
        place: find_units(dataset, (name,), positions[present[place]])
        for place, name in enumerate(shared.columns)
        if present[place].any()
    }
    labels = _pooled([own for _, own in found.values()], shared)
    units, shares = np.zeros(present.shape, dtype=int), present / present.sum(axis=0)
    for place, (codes, own) in found.items():
        units[place, present[place]] = labels.get_indexer(own)[codes]
        if shared.shares:
            name = shared.shares[place]
            given = columns.take(dataset[name], positions[present[place]])
            shares[place, present[place]] = columns.numbers(given, name)
    first = units[present.argmax(axis=0), np.arange(len(positions))]
    units = np.where(present, units, first)
    for one, other in combinations(range(len(units)), 2):
        same = units[one] == units[other]
        shares[one, same] += shares[other, same]
        shares[other, same] = 0
    return Grouping(shared.name, shared.columns, labels, first, tuple(map(Member, units, shares)))


def _pooled(labels: list[pd.Index], shared: SharedGroups) -> pd.Index:
    if len({pd.api.types.is_numeric_dtype(np.asarray(own)) for own in labels}) > 1:
        raise ValueError(
            f"The groups {list(shared.columns)} of Latent {shared.name!r} draw on one set of "
            "labels, but some hold numbers and others do not. Give them one type."
        )
    return pd.Index(np.concatenate(labels)).unique().sort_values().rename(shared.name)


def share_lengths(dataset: Dataset, shared: SharedGroups, rows: Rows) -> Floats:
    """The root of each row's squared shares. A row that tells nothing of them has one member."""
    positions = np.arange(len(dataset))[rows]
    lengths = np.ones(len(positions))
    if all(name in dataset for name in (*shared.columns, *shared.shares)):
        if (known := ~without_members(dataset, shared)[rows]).any():
            lengths[known] = _lengths(read_members(dataset, shared, positions[known]).members)
    elif shared.shares and all(name in dataset for name in shared.shares):
        squares = np.zeros(len(positions))
        for name in shared.shares:
            known = dataset.complete([name])[rows]
            given = columns.numbers(columns.take(dataset[name], positions[known]), name)
            squares[known] += np.square(given, dtype=float)
        lengths = np.sqrt(squares)
    return lengths


def standardised(grouping: Grouping) -> list[Member]:
    """The members as `Level.members` holds them."""
    if not grouping.members:  # the labels were not read
        return [Member(grouping.units)]
    lengths = _lengths(grouping.members)
    lengths[lengths == 0] = 1
    return [Member(unit, share / lengths) for unit, share in grouping.members]


def _lengths(members: tuple[Member, ...]) -> Floats:
    return np.linalg.norm(np.array([share for _, share in members]), axis=0)
