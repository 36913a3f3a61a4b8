"""Sufficient statistics, in the form of a smaller data set with the same total likelihood.

Rows rather than sums of squares stand for the data, so residuals are formed before they are
squared, and one algorithm serves both the data and their statistics.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.engine.gaussian.forest import Forest, Tier, with_rows
from lvmodels.engine.gaussian.rows import ZERO, Rows
from lvmodels.engine.gaussian.runs import Runs
from lvmodels.engine.threads import map_blocks

# Numbers in a batch of rows that stays in the cache.
_BATCH_SIZE = 1 << 17


def condense(forest: Forest, sections: Iterable[Rows]) -> list[Forest]:
    """Forests whose log-likelihoods add up to that of these rows in this bare forest."""
    between, within = [], []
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
    latent, fixed = np.flatnonzero(rows.latent), np.flatnonzero(~rows.latent)
    count = len(rows.unit)
    if count <= 1.5 * len(latent) * (1 + np.count_nonzero(rows.unit[1:] != rows.unit[:-1])):
        return [rows], []
    example, stratum = _distinct(rows.scale)
    if len(example) * len(fixed) * 4 > count:
        return [rows], []
    cell, order = rows.unit, None
    if len(example) > 1:
        cell = stratum * len(weight) + cell
        order = np.argsort(cell, kind="stable")
        cell = cell[order]
    cells = Runs(np.concatenate([[0], 1 + np.flatnonzero(cell[1:] != cell[:-1]), [count]]))
    if count <= 1.5 * len(latent) * len(cells.lengths):
        return [rows], []
    stratum, unit = np.divmod(cell[cells.edges[:-1]], len(weight))
    columns = np.concatenate([latent, fixed])

    def split(batch: slice) -> tuple[Floats, Floats, Ints]:
        runs, part = cells.cut(batch)
        data = (rows.data[:, part] if order is None else rows.data[:, order[part]])[columns]
        leading = _eliminate(data, runs, len(latent))
        remainder = data[len(latent) :] * runs.spread(np.sqrt(weight[unit[batch]]))
        return leading, *_triangles(remainder, runs.spread(stratum[batch]))

    parts = zip(*map_blocks(split, cells.batches(_BATCH_SIZE / len(columns))), strict=True)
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
    by_unit = np.argsort(unit, kind="stable")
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
        runs = Runs(np.concatenate([[0], 1 + np.flatnonzero(np.diff(group)), [len(group)]]))
        depth = max(2 * width, min(int(runs.lengths.mean()), _BATCH_SIZE // width))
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


def _distinct(columns: Floats) -> tuple[Ints, Ints]:
    """An example of each distinct column, and each column's number among these."""
    if (columns == columns[:, :1]).all():
        return np.zeros(1, dtype=int), np.zeros(columns.shape[1], dtype=int)
    digest = np.einsum("i,ij->j", np.random.default_rng(0).random(len(columns)), columns)
    _, example, number = np.unique(digest, return_index=True, return_inverse=True)
    unlike = np.flatnonzero((columns != columns.take(example[number], axis=1)).any(axis=0))
    number[unlike] = len(example) + np.arange(len(unlike))
    return np.concatenate([example, unlike]), number


def _pool_units(tier: Tier, top: bool) -> Tier:
    """Replace many childless units of one pattern by a few with the same two moments.

    Units have one pattern if they share parent, latent columns and scale. Their log-likelihood is
    then the same quadratic function of the other columns, the response among them.
    """
    if not tier.panels or not all(panel.tiles.single for panel in tier.panels):
        return tier
    parent = tier.siblings.spread(np.arange(len(tier.siblings.lengths)))
    keys, parts = [] if top else [parent[None]], []
    masks = [(panel.index[..., 1:] == ZERO).all(axis=2) for panel in tier.panels]
    for panel, fixed in zip(tier.panels, masks, strict=True):
        keys += [panel.data[~fixed].reshape(-1, tier.size), panel.scale.reshape(-1, tier.size)]
        parts.append(panel.data[fixed].reshape(-1, tier.size))
    example, pattern = _distinct(np.concatenate(keys))
    values = np.concatenate(parts)
    varying, copies = _distinct(values.T)
    points = len(varying) + 1
    counts = np.bincount(pattern)
    common = counts > 2 * points
    if not common.any():
        return tier

    kept = np.flatnonzero(~common[pattern])
    pooled = np.flatnonzero(common[pattern])
    pooled = pooled[np.argsort(pattern[pooled], kind="stable")]
    groups = Runs.of_lengths(counts[common])
    stand_ins, weight = _simplices(
        values[varying].take(pooled, axis=1), tier.weight[pooled], groups
    )
    source = np.concatenate([kept, example[common].repeat(points)])
    order = np.argsort(source, kind="stable")
    source, weight = source[order], np.concatenate([tier.weight[kept], weight])[order]
    values = np.concatenate([values[:, kept], stand_ins[copies]], axis=1)[:, order]

    singles, panels, start = Runs(np.arange(len(source) + 1)), [], 0
    for panel, fixed, part in zip(tier.panels, masks, parts, strict=True):
        data, scale = panel.data.take(source, axis=-1), panel.scale.take(source, axis=-1)
        data[fixed] = values[start : start + len(part)].reshape(-1, *data.shape[2:])
        panels.append(replace(panel, tiles=singles, data=data, scale=scale))
        start += len(part)
    siblings = singles if top else Runs(np.searchsorted(source, tier.siblings.edges))
    total_weight = weight * (tier.total_weight / tier.weight)[source]
    return Tier(tier.own, siblings, weight, total_weight, tuple(panels))


def _simplices(values: Floats, weight: Floats, groups: Runs) -> tuple[Floats, Floats]:
    """For each group, the corners of a simplex with its mean and covariance, and their weights."""
    width = len(values)
    total = groups.sum(weight)
    share = weight / groups.spread(total)
    mean = groups.sum(values * share)
    deviations = (values - groups.spread(mean)) * np.sqrt(share)
    roots, _ = _triangles(deviations, groups.spread(np.arange(len(total))))
    contrasts = np.linalg.qr(np.ones((width + 1, 1)), mode="complete")[0][:, 1:].T
    corners = mean[..., None] + roots.reshape(width, -1, width) @ contrasts * np.sqrt(width + 1)
    return corners.reshape(width, -1), (total / (width + 1)).repeat(width + 1)
