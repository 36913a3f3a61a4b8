"""Gaussian sections as rows of a least-squares problem, laid out level by level."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints, product, stable_order
from lvmodels.core.problem import Problem, Section

# Indices into the coefficients with these two values appended.
ONE, ZERO = -2, -1
CONSTANTS = (1.0, 0.0)

#: Numbers in a batch of rows that stays in the cache.
BATCH_SIZE = 1 << 17
# The largest arrays of a block may hold this many batches.
_BLOCK_BATCHES = 4
# Keeps the rough fit bounded when columns are collinear.
_RIDGE = 1e-10


@dataclass(frozen=True, eq=False)
class Segments:
    """Segment ``i`` holds entries ``edges[i]`` up to ``edges[i + 1]``; it may be empty."""

    edges: Ints

    @classmethod
    def of_lengths(cls, lengths: Ints) -> "Segments":
        return cls(np.concatenate([[0], np.cumsum(lengths)]))

    @classmethod
    def of_equal(cls, codes: Ints) -> "Segments":
        return cls(np.concatenate([[0], 1 + np.flatnonzero(codes[1:] != codes[:-1]), [len(codes)]]))

    @cached_property
    def lengths(self) -> Ints:
        return np.diff(self.edges)

    @cached_property
    def single(self) -> bool:
        """Whether every segment has one entry."""
        return bool((self.lengths == 1).all())

    def sum(self, entries: Floats) -> Floats:
        if self.single:
            return entries
        if self.lengths.all():
            return np.add.reduceat(entries, self.edges[:-1], axis=-1)
        filled = np.flatnonzero(self.lengths)
        sums = np.zeros((*entries.shape[:-1], len(self.lengths)))
        sums[..., filled] = np.add.reduceat(entries, self.edges[filled], axis=-1)
        return sums

    def spread(self, values: Floats) -> Floats:
        """Each segment's value at each of its entries."""
        return values if self.single else np.repeat(values, self.lengths, axis=-1)

    def cut(self, segments: slice) -> tuple["Segments", slice]:
        """These segments alone, and their entries."""
        edges = self.edges[segments.start : segments.stop + 1]
        return Segments(edges - edges[0]), slice(edges[0], edges[-1])

    def batches(self, size: float) -> list[slice]:
        """Ranges of whole segments with about ``size`` entries each."""
        cuts = np.searchsorted(self.edges, np.arange(0, max(1, self.edges[-1]), size))
        cuts = np.unique(np.append(cuts, len(self.lengths)))
        return [slice(*pair) for pair in zip(cuts[:-1], cuts[1:], strict=True)]

    def tiles(self, depth: int) -> tuple["Segments", Ints]:
        """Segments of tiles that hold ``depth`` entries each, and each entry's place among them."""
        tiles = Segments.of_lengths(-(-self.lengths // depth))
        shift = tiles.edges[:-1] * depth - self.edges[:-1]
        return tiles, np.arange(self.edges[-1]) + self.spread(shift)


@dataclass(frozen=True, eq=False)
class LeastSquaresRows:
    """Rows that each add ``-r**2 / 2`` to their unit's log-density.

    With ``c`` the coefficients, ``r = exp(-c[scale_index] @ scale) * data @ (c[index] - origin) @
    [1, *u]``, where ``origin`` is taken from the first column only. The last of the data's columns
    is minus the response. Weights and offsets are folded into the data.
    """

    level: int
    unit: Ints  # (rows,), sorted
    data: Floats  # (columns, rows)
    index: Ints  # (columns, 1 + dimensions at this level and above)
    origin: Floats  # (columns,)
    scale: Floats  # (scale columns, rows)
    scale_index: Ints


def batch_rows(width: int, batch_size: int = BATCH_SIZE) -> int:
    return max(batch_size // width, 8 * width)


def multiplies_latent(index: Ints) -> Bools:
    """For each column, whether it has a coefficient on some dimension."""
    return (index[..., 1:] != ZERO).any(axis=-1)


def section_rows(section: Section, index: Ints, unit: Ints, batch_size: int) -> LeastSquaresRows:
    """``index`` numbers the entries of the section's ``C``; ``unit`` replaces its own units."""
    mean, log_sigma = section.predictors
    order = slice(None) if (unit[1:] >= unit[:-1]).all() else stable_order(unit)
    row = order if section.row is None else section.row[order]

    used = np.flatnonzero((index[mean.columns] != ZERO).any(axis=1))
    data = np.empty((len(used) + 1, len(unit)))
    step = batch_rows(len(data), batch_size)
    for start in range(0, len(unit), step):
        batch = slice(start, start + step)
        design = mean.design[batch] if isinstance(row, slice) else mean.design[row[batch]]
        data[:-1, batch] = design.T[used]
    np.negative(section.y[order], out=data[-1])
    if mean.offset is not None:
        data[-1] += mean.offset[row]
    response = np.full(index.shape[1], ZERO)
    response[0] = ONE
    mean_index = np.vstack([index[mean.columns][used], response])
    origin = _centre(data, np.flatnonzero(mean_index[:-1, 0] != ZERO))
    if section.weight is not None:
        data *= np.sqrt(section.weight[order])
    if log_sigma.offset is not None:
        data *= np.exp(-log_sigma.offset)[row]

    scale_index = index[log_sigma.columns, 0]
    scale = log_sigma.design.T[scale_index != ZERO]
    if (scale == scale[:, :1]).all():
        scale = np.broadcast_to(scale[:, :1].copy(), (len(scale), len(unit)))
    else:
        scale = scale[:, row]
    return LeastSquaresRows(
        section.level,
        unit[order],
        data,
        mean_index,
        origin,
        scale,
        scale_index[scale_index != ZERO],
    )


def _centre(data: Floats, fixed: Ints) -> Floats:
    """Take a rough fit out of the response, so that a huge mean costs no digits; return it."""
    gram = product(data, data.T)
    origin = np.zeros(len(data))
    size = np.sqrt(gram[fixed, fixed])
    size[size == 0] = 1
    normal = gram[fixed][:, fixed] / size / size[:, None] + _RIDGE * np.eye(len(fixed))
    origin[fixed] = np.linalg.solve(normal, -gram[fixed, -1] / size) / size
    data[-1] += origin @ data
    return origin


class CoefficientPlaces:
    """Where the coefficients of sections with one shape stand."""

    def __init__(self, sections: list[LeastSquaresRows]) -> None:
        self.index = np.array([rows.index for rows in sections])
        self.origin = np.array([rows.origin for rows in sections])
        self.scale_index = np.array([rows.scale_index for rows in sections])
        # The mean's coefficients in order of dimension, the fixed ones first; then the scale's.
        live = self.index.transpose(2, 0, 1) >= 0
        self.dimension, self.section, self.column = live.nonzero()
        self.fixed = int(live[0].sum())
        of_mean = self.index[self.section, self.column, self.dimension]
        self.coefficients = np.concatenate([of_mean, self.scale_index.ravel()])
        # A section's block of the Hessian spans the entries of C that any of them uses.
        self.used_dimension, self.used_column = np.nonzero(live.any(axis=1))
        used = self.index[:, self.used_column, self.used_dimension]
        numbers = np.concatenate([used, self.scale_index], axis=1)
        self.in_blocks = (numbers[:, :, None] >= 0) & (numbers[:, None] >= 0)
        section, first, second = self.in_blocks.nonzero()
        self.in_hessian = numbers[section, first], numbers[section, second]


@dataclass(frozen=True, eq=False)
class TiledRows:
    """The `LeastSquaresRows` of sections with one shape, stacked.

    A unit has one or more tiles, each with ``depth`` rows of every section. Rows of zeros, which
    add nothing, stand for missing responses and fill the last tile.
    """

    tiles: Segments  # by unit
    data: Floats  # (sections, columns, depth, tiles)
    scale: Floats  # (sections, scale columns, depth, tiles)
    places: CoefficientPlaces


@dataclass(frozen=True, eq=False)
class ForestLevel:
    """The units of a level, sorted by parent."""

    own: range  # the level's places in [1, *u], with dimensions sorted by level
    siblings: Segments  # by parent; at the top each unit stands alone
    weight: Floats
    total_weight: Floats  # the product of the unit's weight and those of all above it
    tables: tuple[TiledRows, ...] = ()

    @cached_property
    def size(self) -> int:
        return len(self.weight)


Forest = list[ForestLevel]


def bare_forest(problem: Problem) -> tuple[Forest, list[Ints]]:
    """The levels without rows, and at each level the place of every unit. Clusters keep theirs."""
    forest: Forest = []
    places: list[Ints] = []
    for number, level in enumerate(problem.levels):
        weight = np.ones(level.size) if level.weight is None else level.weight
        place = np.arange(level.size)
        if not level.parents:
            start, siblings, total = 1, Segments(np.arange(level.size + 1)), weight
        else:
            above, parent = forest[-1], places[-1][level.parent]
            order = stable_order(parent)
            place[order] = np.arange(level.size)
            siblings = Segments.of_lengths(np.bincount(parent, minlength=above.size))
            start, weight = above.own.stop, weight[order]
            total = weight * siblings.spread(above.total_weight)
        stop = start + int(np.count_nonzero(problem.structure.dimension_levels == number))
        forest.append(ForestLevel(range(start, stop), siblings, weight, total))
        places.append(place)
    return forest, places


def with_rows(forest: Forest, sections: list[LeastSquaresRows]) -> Forest:
    shapes: list[dict[tuple[int, int], list[LeastSquaresRows]]] = [
        defaultdict(list) for _ in forest
    ]
    for rows in sections:
        shapes[rows.level][len(rows.data), len(rows.scale)].append(rows)
    return [
        replace(level, tables=tuple(_tiled(alike, level.size) for alike in by_shape.values()))
        for level, by_shape in zip(forest, shapes, strict=True)
    ]


def _tiled(sections: list[LeastSquaresRows], units: int) -> TiledRows:
    longest = np.ones(units, dtype=int)
    for rows in sections:
        np.maximum(longest, np.bincount(rows.unit, minlength=units), out=longest)
    depth = int(longest.max() if longest.max() <= 2 * longest.mean() else longest.mean())
    tiles = Segments.of_lengths(-(-longest // depth))
    shape = depth, tiles.edges[-1]
    data = np.zeros((len(sections), len(sections[0].data), *shape))
    scale = np.zeros((len(sections), len(sections[0].scale), *shape))
    for number, rows in enumerate(sections):
        place: tuple[int | slice | Ints, ...]
        if shape == (1, units):
            place = 0, slice(None) if len(rows.unit) == units else rows.unit
        else:
            segments = Segments.of_lengths(np.bincount(rows.unit, minlength=units))
            rank = np.arange(len(rows.unit)) - segments.spread(segments.edges[:-1])
            place = rank % depth, rank // depth + segments.spread(tiles.edges[:-1])
        data[number][:, *place] = rows.data
        scale[number][:, *place] = rows.scale
    return TiledRows(tiles, data, scale, CoefficientPlaces(sections))


def cluster_sizes(forest: Forest, hessian: bool) -> Floats:
    """The numbers that each cluster adds to the largest arrays of a pass."""
    below: Floats | float = 0.0
    for level in reversed(forest):
        sizes, width = np.ones(level.size) + below, level.own.stop
        for table in level.tables:
            sections, columns, depth, _ = table.data.shape
            sizes += table.tiles.lengths * sections * (columns + width) * depth
            sizes += len(table.places.coefficients) * (
                width * (width + 1) / 2 if hessian else width
            )
        below = level.siblings.sum(sizes)
    return sizes


def blocks(forest: Forest, hessian: bool, batch_size: int) -> list[Forest]:
    """The forest in pieces of whole clusters."""
    sizes = Segments.of_lengths(cluster_sizes(forest, hessian))
    count = sum(len(table.places.coefficients) for level in forest for table in level.tables)
    # A block's Hessian is the product of a matrix with a row for each coefficient. Its rows must be
    # long for that to be efficient.
    size = _BLOCK_BATCHES * batch_size
    size = max(size, hessian * count * max(size // 64, 4 * count))
    if sizes.edges[-1] <= size:
        return [forest]
    return [_cut(forest, batch) for batch in sizes.batches(size)]


def _cut(forest: Forest, units: slice) -> Forest:
    block = []
    for level in forest:
        siblings, units = level.siblings.cut(units)
        if units.start == units.stop:
            break
        tables = []
        for table in level.tables:
            tiles, part = table.tiles.cut(units)
            data, scale = table.data[..., part], table.scale[..., part]
            tables.append(replace(table, tiles=tiles, data=data, scale=scale))
        weights = level.weight[units], level.total_weight[units]
        block.append(ForestLevel(level.own, siblings, *weights, tuple(tables)))
    return block
