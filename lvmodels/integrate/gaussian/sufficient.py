"""Sufficient statistics, in the form of a smaller data set with the same total likelihood.

Rows rather than sums of squares stand for the data, so residuals are formed before they are
squared, and one algorithm serves both the data and their statistics.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from lvmodels.arrays import Floats, Ints, stable_order
from lvmodels.integrate.gaussian.forest import (
    Forest,
    Panel,
    Rows,
    Runs,
    Tier,
    batch_rows,
    multiplies_latent,
    with_rows,
)
from lvmodels.parallel import map_blocks

# More rows of a unit than this are rotated in parts, which bounds the working copies.
_LONGEST_RUN = 50_000


def condense(forest: Forest, sections: Iterable[Rows]) -> list[Forest]:
    """Forests whose log-likelihoods add up to that of these rows in this bare forest."""
    between: list[Rows] = []
    within: list[Rows] = []
    for rows in sections:
        kept, remainder = _split_rows(rows, forest[rows.level].total_weight)
        between += kept
        within += remainder
    *outer, innermost = with_rows(forest, between)
    forests = [[*outer, _pool_units(innermost, top=not outer)]]
    if within:
        alone = Tier(range(1, 1), Runs(np.arange(2)), np.ones(1), np.ones(1))
        forests.append(with_rows([alone], within))
    return forests


def _split_rows(rows: Rows, weight: Floats) -> tuple[list[Rows], list[Rows]]:
    """Rotate each unit's rows into one for each latent column, and others that are free of them.

    The others are pooled over units. Only rows with equal scale can be rotated together.
    """
    mask = multiplies_latent(rows.index)
    latent, fixed = np.flatnonzero(mask), np.flatnonzero(~mask)
    count = len(rows.unit)
    if count <= 1.5 * len(latent) * (1 + np.count_nonzero(rows.unit[1:] != rows.unit[:-1])):
        return [rows], []
    example, stratum = _distinct(rows.scale, count)
    if len(example) * len(fixed) * 4 > count:
        return [rows], []
    cell, order = rows.unit, None
    if len(example) > 1:
        order = stable_order(stratum)
        cell = (stratum * len(weight) + cell)[order]
    cells = Runs.of_equal(cell)
    if count <= 1.5 * len(latent) * len(cells.lengths):
        return [rows], []
    if cells.lengths.max() > _LONGEST_RUN:
        cells = Runs(np.union1d(cells.edges, np.arange(0, count, _LONGEST_RUN)))
    stratum, unit = np.divmod(cell[cells.edges[:-1]], len(weight))
    columns = np.concatenate([latent, fixed])

    def split(batch: slice) -> tuple[Floats, Floats, Ints]:
        runs, part = cells.cut(batch)
        data = (rows.data[:, part] if order is None else rows.data[:, order[part]])[columns]
        leading = _eliminate(data, runs, len(latent))
        remainder = data[len(latent) :] * runs.spread(np.sqrt(weight[unit[batch]]))
        return leading, *_triangles(remainder, runs.spread(stratum[batch]))

    parts = zip(*map_blocks(split, cells.batches(batch_rows(len(columns)))), strict=True)
    leading, remainder, owner = (np.concatenate(part, axis=-1) for part in parts)
    remainder, owner = _triangles(remainder, owner)
    within = Rows(
        0,
        np.zeros_like(owner),
        remainder,
        rows.index[fixed, :1],
        rows.origin[fixed],
        rows.scale[:, example[owner]],
        rows.scale_index,
    )
    if not len(latent):
        return [], [within]
    by_unit = stable_order(unit)
    between = Rows(
        rows.level,
        unit[by_unit].repeat(len(latent)),
        leading.transpose(1, 2, 0)[:, by_unit].reshape(len(columns), -1),
        rows.index[columns],
        rows.origin[columns],
        rows.scale[:, example[stratum[by_unit]]].repeat(len(latent), axis=1),
        rows.scale_index,
    )
    return [between], [within]


def _eliminate(data: Floats, runs: Runs, count: int) -> Floats:
    """Gram-Schmidt on the first columns within each run: (count, columns, runs) rows of R.

    The other columns of ``data`` become residuals.
    """
    leading = np.zeros((count, len(data), len(runs.lengths)))
    for number, column in enumerate(data[:count]):
        products = runs.sum(data[number:] * column)
        norm = np.sqrt(np.where(products[0] > 0, products[0], np.inf))
        leading[number, number:] = products / norm
        data[number + 1 :] -= runs.spread(leading[number, number + 1 :] / norm) * column
    return leading


def _triangles(data: Floats, group: Ints) -> tuple[Floats, Ints]:
    """For each group of sorted rows, as many rows as columns with the same cross-products."""
    width = len(data)
    while True:
        runs = Runs.of_equal(group)
        depth = max(2 * width, min(int(runs.lengths.mean()), 2 * batch_rows(width)))
        tiles, place = runs.tiles(depth)
        if tiles.edges[-1] * depth > len(group):
            padded = np.zeros((width, tiles.edges[-1] * depth))
            padded[:, place] = data
            data = padded
        triangles = np.linalg.qr(data.reshape(width, -1, depth).transpose(1, 2, 0), mode="r")
        data = np.reshape(triangles, (-1, width)).T
        group = tiles.spread(group[runs.edges[:-1]]).repeat(width)
        if tiles.single:
            return data, group


def _distinct(columns: Iterable[Floats], count: int) -> tuple[Ints, Ints]:
    """An example of each distinct row, and each row's number among these."""
    varying = [column for column in columns if (column != column[0]).any()]
    if not varying:
        return np.zeros(1, dtype=int), np.zeros(count, dtype=int)
    digest, unlike = np.zeros(count), np.zeros(count, dtype=bool)
    for column, factor in zip(varying, np.random.default_rng(0).random(len(varying)), strict=True):
        digest += factor * column
    _, example, number = np.unique(digest, return_index=True, return_inverse=True)
    first = example[number]
    for column in varying:
        unlike |= column != column[first]
    number[unlike] = len(example) + np.arange(np.count_nonzero(unlike))
    return np.concatenate([example, np.flatnonzero(unlike)]), number


def _pool_units(tier: Tier, top: bool) -> Tier:
    """Replace many childless units of one pattern by a few with the same two moments.

    Units have one pattern if they share parent, latent columns and scale. Their log-likelihood is
    then the same quadratic function of the other columns, the response among them.
    """
    if not tier.panels or not all(panel.tiles.single for panel in tier.panels):
        return tier
    keys = [] if top else [tier.siblings.spread(np.arange(len(tier.siblings.lengths)))]
    for panel in tier.panels:
        keys += [*panel.scale.reshape(-1, tier.size), *_by_unit(panel, latent=True)]
    example, pattern = _distinct(keys, tier.size)
    values = [column for panel in tier.panels for column in _by_unit(panel, latent=False)]
    values, copies = _without_copies(values)
    points = len(values) + 1
    common = np.bincount(pattern) > 2 * points
    if not common.any():
        return tier

    kept, pooled = np.flatnonzero(~common[pattern]), np.flatnonzero(common[pattern])
    corners, weight = _simplices(
        values, tier.weight, pooled[stable_order(pattern[pooled])], pattern
    )
    source = np.concatenate([kept, example[common].repeat(points)])
    order = stable_order(source)
    source, weight = source[order], np.concatenate([tier.weight[kept], weight])[order]
    singles = Runs(np.arange(len(source) + 1))
    panels = tuple(
        replace(p, tiles=singles, data=p.data.take(source, -1), scale=p.scale.take(source, -1))
        for p in tier.panels
    )
    stand_ins = np.argsort(order)[len(kept) :]
    targets = [column for panel in panels for column in _by_unit(panel, latent=False)]
    for column, copy in zip(targets, copies, strict=True):
        column[stand_ins] = corners[copy]
    siblings = singles if top else Runs(np.searchsorted(source, tier.siblings.edges))
    total_weight = weight * (tier.total_weight[source] / tier.weight[source])
    return Tier(tier.own, siblings, weight, total_weight, panels)


def _by_unit(panel: Panel, latent: bool) -> list[Floats]:
    """Views of the data's latent columns or of the others, each with a value for every unit."""
    chosen = np.argwhere(multiplies_latent(panel.layout.index) == latent)
    return [layer for section, column in chosen for layer in panel.data[section, column]]


def _without_copies(columns: list[Floats]) -> tuple[list[Floats], list[int]]:
    """Items often share covariates. Returns the distinct columns, and each one's place there."""
    distinct: list[Floats] = []
    places, seen = [], dict[float, int]()
    for column in columns:
        total = float(column.sum())
        if total not in seen or not np.array_equal(column, distinct[seen[total]]):
            seen[total] = len(distinct)
            distinct.append(column)
        places.append(seen[total])
    return distinct, places


def _simplices(
    columns: list[Floats], weight: Floats, units: Ints, pattern: Ints
) -> tuple[Floats, Floats]:
    """For each pattern, the corners of a simplex with its mean and covariance; and their weights.

    ``units`` are sorted by pattern.
    """
    width = len(columns) + 1

    def reduce(batch: Ints) -> tuple[Floats, Ints]:
        data = np.array([np.ones(len(batch)), *(column[batch] for column in columns)])
        return _triangles(data * np.sqrt(weight[batch]), pattern[batch])

    batches = np.array_split(units, 1 + len(units) // batch_rows(width))
    parts = zip(*map_blocks(reduce, batches), strict=True)
    roots, _ = _triangles(*(np.concatenate(part, axis=-1) for part in parts))
    # Only a triangle's first row has a constant. This rotation shares it equally among the rows.
    rotation = np.linalg.qr(np.ones((width, 1)), mode="complete")[0].T
    corners = (roots.reshape(-1, width) @ rotation).reshape(width, -1)
    return corners[1:] / corners[0], np.square(corners[0])
