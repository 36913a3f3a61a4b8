"""Sufficient statistics, in the form of a smaller data set with the same total likelihood.

Rows rather than sums of squares stand for the data, so residuals are formed before they are
squared, and one algorithm serves both the data and their statistics. There are two reductions.

Within a unit, rows ``[Z X y]`` of equal scale enter only through their cross-products, so a QR
factorisation leaves one row for each column of ``Z``, and others in which ``Z`` is zero. Those do
not involve the latent variables, and are pooled over units by a second factorisation.

Units with the same ``Z`` have log-likelihoods that are one quadratic function of their ``[X y]``,
so any weighted units with the same mean and covariance can replace them.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from lvmodels.arrays import Floats, Ints, stable_order
from lvmodels.integrate.gaussian.forest import (
    Forest,
    ForestLevel,
    LeastSquaresRows,
    Segments,
    TiledRows,
    batch_rows,
    multiplies_latent,
    with_rows,
)
from lvmodels.parallel import map_blocks

# Rotating a unit's rows pays only if it has over this many for each that would be left.
_LEAST_REDUCTION = 1.5


def condense(forest: Forest, sections: Iterable[LeastSquaresRows], batch_size: int) -> list[Forest]:
    """Forests whose log-likelihoods add up to that of these rows in this bare forest."""
    between: list[LeastSquaresRows] = []
    within: list[LeastSquaresRows] = []
    for rows in sections:
        kept, remainder = _split_rows(rows, forest[rows.level].total_weight, batch_size)
        between += kept
        within += remainder
    *outer, innermost = with_rows(forest, between)
    forests = [[*outer, _pool_units(innermost, not outer, batch_size)]]
    if within:
        alone = ForestLevel(range(1, 1), Segments(np.arange(2)), np.ones(1), np.ones(1))
        forests.append(with_rows([alone], within))
    return forests


def _split_rows(
    rows: LeastSquaresRows, weight: Floats, batch_size: int
) -> tuple[list[LeastSquaresRows], list[LeastSquaresRows]]:
    """Rotate each unit's rows into one for each latent column, and others that are free of them.

    The others are pooled over units. Only rows with equal scale can be rotated together.
    """
    mask = multiplies_latent(rows.index)
    latent, fixed = np.flatnonzero(mask), np.flatnonzero(~mask)
    count = len(rows.unit)
    if count <= _LEAST_REDUCTION * len(latent) * (
        1 + np.count_nonzero(rows.unit[1:] != rows.unit[:-1])
    ):
        return [rows], []
    example, stratum = _distinct(rows.scale, count)
    if len(example) * len(fixed) * 4 > count:
        return [rows], []
    cell, order = rows.unit, None
    if len(example) > 1:
        order = stable_order(stratum)
        cell = (stratum * len(weight) + cell)[order]
    cells = Segments.of_equal(cell)
    if count <= _LEAST_REDUCTION * len(latent) * len(cells.lengths):
        return [rows], []
    # A unit with more rows is rotated in parts, which bounds the working copies.
    if cells.lengths.max() > (longest := batch_size // 2):
        cells = Segments(np.union1d(cells.edges, np.arange(0, count, longest)))
    stratum, unit = np.divmod(cell[cells.edges[:-1]], len(weight))
    columns = np.concatenate([latent, fixed])

    def split(batch: slice) -> tuple[Floats, Floats, Ints]:
        segments, part = cells.cut(batch)
        data = (rows.data[:, part] if order is None else rows.data[:, order[part]])[columns]
        leading = _orthogonalise(data, segments, len(latent))
        remainder = data[len(latent) :] * segments.spread(np.sqrt(weight[unit[batch]]))
        return leading, *_triangles(remainder, segments.spread(stratum[batch]))

    parts = zip(
        *map_blocks(split, cells.batches(batch_rows(len(columns), batch_size))), strict=True
    )
    leading, remainder, owner = (np.concatenate(part, axis=-1) for part in parts)
    remainder, owner = _triangles(remainder, owner)
    within = LeastSquaresRows(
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
    between = LeastSquaresRows(
        rows.level,
        unit[by_unit].repeat(len(latent)),
        leading.transpose(1, 2, 0)[:, by_unit].reshape(len(columns), -1),
        rows.index[columns],
        rows.origin[columns],
        rows.scale[:, example[stratum[by_unit]]].repeat(len(latent), axis=1),
        rows.scale_index,
    )
    return [between], [within]


def _orthogonalise(data: Floats, segments: Segments, count: int) -> Floats:
    """Gram-Schmidt on the first columns within each segment: (count, columns, segments) rows of R.

    The other columns of ``data`` become residuals.
    """
    leading = np.zeros((count, len(data), len(segments.lengths)))
    for number, column in enumerate(data[:count]):
        products = segments.sum(data[number:] * column)
        norm = np.sqrt(np.where(products[0] > 0, products[0], np.inf))
        leading[number, number:] = products / norm
        data[number + 1 :] -= segments.spread(leading[number, number + 1 :] / norm) * column
    return leading


def _triangles(data: Floats, group: Ints) -> tuple[Floats, Ints]:
    """For each group of sorted rows, as many rows as columns with the same cross-products."""
    width = len(data)
    while True:
        segments = Segments.of_equal(group)
        depth = max(2 * width, min(int(segments.lengths.mean()), 2 * batch_rows(width)))
        tiles, place = segments.tiles(depth)
        if tiles.edges[-1] * depth > len(group):
            padded = np.zeros((width, tiles.edges[-1] * depth))
            padded[:, place] = data
            data = padded
        triangles = np.linalg.qr(data.reshape(width, -1, depth).transpose(1, 2, 0), mode="r")
        data = np.reshape(triangles, (-1, width)).T
        group = tiles.spread(group[segments.edges[:-1]]).repeat(width)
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


def _pool_units(level: ForestLevel, top: bool, batch_size: int) -> ForestLevel:
    """Replace many childless units of one pattern by a few with the same two moments.

    Units have one pattern if they share parent, latent columns and scale. Their log-likelihood is
    then the same quadratic function of the other columns, the response among them.
    """
    if not level.tables or not all(table.tiles.single for table in level.tables):
        return level
    keys = [] if top else [level.siblings.spread(np.arange(len(level.siblings.lengths)))]
    for table in level.tables:
        keys += [*table.scale.reshape(-1, level.size), *_by_unit(table, latent=True)]
    example, pattern = _distinct(keys, level.size)
    values = [column for table in level.tables for column in _by_unit(table, latent=False)]
    values, copies = _without_copies(values)
    points = len(values) + 1
    common = np.bincount(pattern) > 2 * points
    if not common.any():
        return level

    kept, pooled = np.flatnonzero(~common[pattern]), np.flatnonzero(common[pattern])
    corners, weight = _simplices(
        values, level.weight, pooled[stable_order(pattern[pooled])], pattern, batch_size
    )
    source = np.concatenate([kept, example[common].repeat(points)])
    order = stable_order(source)
    source, weight = source[order], np.concatenate([level.weight[kept], weight])[order]
    singles = Segments(np.arange(len(source) + 1))
    tables = tuple(
        replace(p, tiles=singles, data=p.data.take(source, -1), scale=p.scale.take(source, -1))
        for p in level.tables
    )
    stand_ins = np.argsort(order)[len(kept) :]
    targets = [column for table in tables for column in _by_unit(table, latent=False)]
    for column, copy in zip(targets, copies, strict=True):
        column[stand_ins] = corners[copy]
    siblings = singles if top else Segments(np.searchsorted(source, level.siblings.edges))
    total_weight = weight * (level.total_weight[source] / level.weight[source])
    return ForestLevel(level.own, siblings, weight, total_weight, tables)


def _by_unit(table: TiledRows, latent: bool) -> list[Floats]:
    """Views of the data's latent columns or of the others, each with a value for every unit."""
    chosen = np.argwhere(multiplies_latent(table.places.index) == latent)
    return [layer for section, column in chosen for layer in table.data[section, column]]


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
    columns: list[Floats], weight: Floats, units: Ints, pattern: Ints, batch_size: int
) -> tuple[Floats, Floats]:
    """For each pattern, the corners of a simplex with its mean and covariance; and their weights.

    ``units`` are sorted by pattern.
    """
    width = len(columns) + 1

    def reduce(batch: Ints) -> tuple[Floats, Ints]:
        data = np.array([np.ones(len(batch)), *(column[batch] for column in columns)])
        return _triangles(data * np.sqrt(weight[batch]), pattern[batch])

    batches = np.array_split(units, 1 + len(units) // batch_rows(width, batch_size))
    parts = zip(*map_blocks(reduce, batches), strict=True)
    roots, _ = _triangles(*(np.concatenate(part, axis=-1) for part in parts))
    # Only a triangle's first row has a constant. This rotation shares it equally among the rows.
    rotation = np.linalg.qr(np.ones((width, 1)), mode="complete")[0].T
    corners = (roots.reshape(-1, width) @ rotation).reshape(width, -1)
    return corners[1:] / corners[0], np.square(corners[0])
