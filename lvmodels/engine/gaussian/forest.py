"""Rows laid out level by level in dense arrays, with units on the last axis."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.engine.gaussian.rows import Rows
from lvmodels.engine.gaussian.runs import Runs
from lvmodels.engine.indexing import stable_order
from lvmodels.engine.problem import Problem

# Numbers in the largest arrays of a block.
_BLOCK_SIZE = 1 << 19


class CoefficientPlaces:
    """Where the coefficients of sections with one shape stand."""

    def __init__(self, sections: list[Rows]) -> None:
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
class Panel:
    """The `Rows` of sections with one shape, stacked.

    A unit has one or more tiles, each with ``depth`` rows of every section. Rows of zeros, which
    add nothing, stand for missing responses and fill the last tile.
    """

    tiles: Runs  # by unit
    data: Floats  # (sections, columns, depth, tiles)
    scale: Floats  # (sections, scale columns, depth, tiles)
    layout: CoefficientPlaces


@dataclass(frozen=True, eq=False)
class Tier:
    """The units of a level, sorted by parent."""

    own: range  # the level's places in [1, *u], with dimensions sorted by level
    siblings: Runs  # by parent; at the top each unit stands alone
    weight: Floats
    total_weight: Floats  # the product of the unit's weight and those of all above it
    panels: tuple[Panel, ...] = ()

    @cached_property
    def size(self) -> int:
        return len(self.weight)


Forest = list[Tier]


def bare_forest(problem: Problem) -> tuple[Forest, list[Ints]]:
    """The levels without rows, and at each level the place of every unit. Clusters keep theirs."""
    forest: Forest = []
    places: list[Ints] = []
    for number, level in enumerate(problem.levels):
        weight = np.ones(level.size) if level.weight is None else level.weight
        place = np.arange(level.size)
        if level.parent is None:
            start, siblings, total = 1, Runs(np.arange(level.size + 1)), weight
        else:
            above, parent = forest[-1], places[-1][level.parent]
            order = stable_order(parent)
            place[order] = np.arange(level.size)
            siblings = Runs.of_lengths(np.bincount(parent, minlength=above.size))
            start, weight = above.own.stop, weight[order]
            total = weight * siblings.spread(above.total_weight)
        stop = start + int(np.count_nonzero(problem.structure.dimension_levels == number))
        forest.append(Tier(range(start, stop), siblings, weight, total))
        places.append(place)
    return forest, places


def with_rows(forest: Forest, sections: list[Rows]) -> Forest:
    shapes: list[dict[tuple[int, int], list[Rows]]] = [defaultdict(list) for _ in forest]
    for rows in sections:
        shapes[rows.level][len(rows.data), len(rows.scale)].append(rows)
    return [
        replace(tier, panels=tuple(_stack(alike, tier.size) for alike in by_shape.values()))
        for tier, by_shape in zip(forest, shapes, strict=True)
    ]


def _stack(sections: list[Rows], units: int) -> Panel:
    longest = np.ones(units, dtype=int)
    for rows in sections:
        np.maximum(longest, np.bincount(rows.unit, minlength=units), out=longest)
    depth = int(longest.max() if longest.max() <= 2 * longest.mean() else longest.mean())
    tiles = Runs.of_lengths(-(-longest // depth))
    shape = depth, tiles.edges[-1]
    data = np.zeros((len(sections), len(sections[0].data), *shape))
    scale = np.zeros((len(sections), len(sections[0].scale), *shape))
    for number, rows in enumerate(sections):
        place: tuple[int | slice | Ints, ...]
        if shape == (1, units):
            place = 0, slice(None) if len(rows.unit) == units else rows.unit
        else:
            runs = Runs.of_lengths(np.bincount(rows.unit, minlength=units))
            rank = np.arange(len(rows.unit)) - runs.spread(runs.edges[:-1])
            place = rank % depth, rank // depth + runs.spread(tiles.edges[:-1])
        data[number][:, *place] = rows.data
        scale[number][:, *place] = rows.scale
    return Panel(tiles, data, scale, CoefficientPlaces(sections))


def cluster_sizes(forest: Forest, hessian: bool) -> Floats:
    """The numbers that each cluster adds to the largest arrays of a pass."""
    below: Floats | float = 0.0
    for tier in reversed(forest):
        sizes, width = np.ones(tier.size) + below, tier.own.stop
        for panel in tier.panels:
            sections, columns, depth, _ = panel.data.shape
            sizes += panel.tiles.lengths * sections * (columns + width) * depth
            sizes += len(panel.layout.coefficients) * (
                width * (width + 1) / 2 if hessian else width
            )
        below = tier.siblings.sum(sizes)
    return sizes


def blocks(forest: Forest, hessian: bool) -> list[Forest]:
    """The forest in pieces of whole clusters."""
    sizes = Runs.of_lengths(cluster_sizes(forest, hessian))
    count = sum(len(panel.layout.coefficients) for tier in forest for panel in tier.panels)
    # A block's Hessian is the product of a matrix with a row for each coefficient. Its rows must be
    # long for that to be efficient.
    size = max(_BLOCK_SIZE, hessian * count * max(_BLOCK_SIZE // 64, 4 * count))
    if sizes.edges[-1] <= size:
        return [forest]
    return [_cut(forest, batch) for batch in sizes.batches(size)]


def _cut(forest: Forest, units: slice) -> Forest:
    block = []
    for tier in forest:
        siblings, units = tier.siblings.cut(units)
        if units.start == units.stop:
            break
        panels = []
        for panel in tier.panels:
            tiles, part = panel.tiles.cut(units)
            data, scale = panel.data[..., part], panel.scale[..., part]
            panels.append(replace(panel, tiles=tiles, data=data, scale=scale))
        weights = tier.weight[units], tier.total_weight[units]
        block.append(Tier(tier.own, siblings, *weights, tuple(panels)))
    return block
