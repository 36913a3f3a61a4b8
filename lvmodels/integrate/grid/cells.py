"""Observations reduced to cells, and how often each cluster holds each cell.

A cell is a section, a design row, a response and a number of trials. All observations in a cell
have one density.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.problem import Section
from lvmodels.families.base import Family
from lvmodels.integrate.active_predictors import active_predictors

# Up to this many cells, a dense matrix of cells by cells is small, and has less overhead.
_FEW_CELLS = 200
# A sample has this many clusters, more for each coefficient of a factor, and so many in each cell.
_LEAST, _PER_COEFFICIENT, _PER_CELL = 1000, 5, 100


class CodedSection(NamedTuple):
    """A section, with the cell of each of its observations."""

    section: Section
    live: Bools  # (columns, functions): the coefficients of 1, and of its factor or each class
    first: int  # the number of its first coefficient
    cell: Ints  # (observations,)
    example: Ints  # (cells,): an observation in each


@dataclass(frozen=True, eq=False)
class SectionBatch:
    """Sections of one family and shape, which are tabulated together."""

    family: Family
    y: Floats  # (sections, cells, 1)
    trials: Floats | None
    # (sections, active predictors, functions, cells, coefficients); see `CodedSection.live`
    design: Floats
    offset: Floats  # (sections, active predictors, cells)
    cells: slice  # among the factor's
    coefficients: slice  # among the factor's


class CellCounts(NamedTuple):
    """The added weights of each cluster's observations on one factor."""

    full: Floats  # (cells, clusters)
    # The same in fewer rows: ones, then all cells but the first of each section that every cluster
    # answered once. That halves the matrix products for binary items.
    compact: Floats
    complete: Bools  # (clusters,): answered every section once

    def of(self, clusters: slice | Ints) -> "CellCounts":
        if isinstance(clusters, slice):
            return CellCounts(*(part[..., clusters] for part in self))
        return CellCounts(*(part.take(clusters, axis=-1) for part in self))


@dataclass(frozen=True, eq=False)
class FactorCells:
    """The cells that depend on one dimension."""

    batches: tuple[SectionBatch, ...]
    counts: CellCounts
    expansion: Floats | sparse.csr_array  # counts.full == expansion @ counts.compact
    constant: Floats  # (cells,): the part of the log-density that is free of coefficients
    coefficients: Ints  # their numbers in the problem
    slopes: Bools  # which of them multiply the factor


def code_sections(
    sections: Sequence[Section], live: list[Bools], most: float
) -> list[CodedSection] | None:
    """None if there are over ``most`` cells in all."""
    coded, first = [], 0
    for section, mask in zip(sections, live, strict=True):
        cells = _code_cells(section, most) if len(section.y) else None
        if cells is None:
            return None
        coded.append(CodedSection(section, mask, first, *cells))
        first += int(mask.sum())
        most -= len(cells[1])
    return coded


def _code_cells(section: Section, most: float) -> tuple[Ints, Ints] | None:
    """Each observation's cell and an observation in each cell; None if there are over ``most``."""
    size = len(section.y)
    rows = len(section.predictors[0].design)
    if min(rows, size) > most:
        return None
    if section.row is None:
        return np.arange(size), np.arange(size)
    cell, count = section.row, rows
    for column in (section.y, section.trials):
        if column is not None:
            codes, distinct = _codes(column)
            cell = codes if count == 1 else cell.astype(np.intp) * distinct + codes
            count *= distinct
    if count > max(size, 256):
        _, example, cell = np.unique(cell, return_index=True, return_inverse=True)
    else:
        example = np.full(count, -1)
        # The first few observations usually show every cell.
        for seen in min(size, 500), size:
            if example.min() < 0:
                example[cell[:seen]] = np.arange(seen)
        used = example >= 0
        if not used.all():
            cell, example = (np.cumsum(used) - 1)[cell], example[used]
    return (
        (cell.astype(np.min_scalar_type(len(example))), example) if len(example) <= most else None
    )


def _codes(values: Floats) -> tuple[Ints, int]:
    """Small whole numbers are their own codes, which spares sorting them."""
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.uint8)
    if np.array_equal(whole, values):
        return whole, int(whole.max()) + 1
    distinct, codes = np.unique(values, return_inverse=True)
    return codes, len(distinct)


def gather_factor(sections: list[CodedSection], clusters: int) -> FactorCells:
    """The factor that these sections measure."""
    alike: dict[Hashable, list[CodedSection]] = defaultdict(list)
    for coded in sections:
        shape = len(coded.example), np.count_nonzero(coded.live), coded.section.trials is None
        alike[coded.section.family, shape].append(coded)
    batches, cell, coefficient = [], 0, 0
    for members in alike.values():
        batches.append(_batch(members, cell, coefficient))
        cell, coefficient = batches[-1].cells.stop, batches[-1].coefficients.stop
    ordered = [coded for members in alike.values() for coded in members]
    constants = [np.broadcast_to(s.family.constant(s.y, s.trials), s.y.shape) for s in batches]
    counts, expansion = _compact([_counts(coded, clusters) for coded in ordered])
    return FactorCells(
        batches=tuple(batches),
        counts=counts,
        expansion=expansion,
        constant=np.concatenate(constants, axis=None),
        coefficients=np.concatenate([c.first + np.arange(c.live.sum()) for c in ordered]),
        slopes=np.concatenate([coded.live.nonzero()[1] == 1 for coded in ordered]),
    )


def _batch(members: list[CodedSection], cell: int, coefficient: int) -> SectionBatch:
    ys, trials, designs, offsets = [], [], [], []
    for section, live, _, _, example in members:
        rows = example if section.row is None else section.row[example]
        predictors, active_rows = active_predictors(
            replace(section, y=section.y[example], row=rows)
        )
        design = np.zeros((len(predictors), len(example), len(live)))
        offset = np.zeros(design.shape[:2])
        for place, predictor in enumerate(predictors):
            design[place, :, predictor.columns] = predictor.design[active_rows]
            if predictor.offset is not None:
                offset[place] = predictor.offset[active_rows]
        column, function = live.nonzero()
        designs.append(
            design[:, None, :, column] * (function == np.arange(live.shape[1])[:, None, None])
        )
        offsets.append(offset)
        ys.append(section.y[example, None])
        if section.trials is not None:
            trials.append(section.trials[example, None])
    return SectionBatch(
        family=members[0].section.family,
        y=np.array(ys, dtype=float),
        trials=np.array(trials, dtype=float) if trials else None,
        design=np.array(designs),
        offset=np.array(offsets),
        cells=slice(cell, cell + len(members) * len(ys[0])),
        coefficients=slice(coefficient, coefficient + len(members) * designs[0].shape[-1]),
    )


def _compact(sections: list[Floats]) -> tuple[CellCounts, Floats | sparse.csr_array]:
    full = np.concatenate(sections)
    sizes = np.array([len(counts) for counts in sections])
    once = np.array([counts.sum(axis=0, dtype=counts.dtype) == 1 for counts in sections])
    implied, starts = np.asarray(once.all(axis=1)), np.cumsum(sizes) - sizes
    kept = np.delete(np.arange(len(full)), starts[implied])
    compact = np.ones((1 + len(kept), full.shape[1]), dtype=full.dtype)
    compact[1:] = full[kept]
    section = np.repeat(np.arange(len(sizes)), sizes)[kept]
    others = np.flatnonzero(implied[section])
    rows = np.concatenate([kept, starts[implied], starts[section[others]]])
    columns = np.concatenate([1 + np.arange(len(kept)), 0 * starts[implied], 1 + others])
    signs = np.repeat([1.0, -1.0], [len(full), len(others)])
    counts = CellCounts(full, compact, np.asarray(once.all(axis=0)))
    if len(full) > _FEW_CELLS:
        return counts, sparse.csr_array((signs, (rows, columns)), shape=(len(full), len(compact)))
    expansion = np.zeros((len(full), len(compact)))
    expansion[rows, columns] = signs
    return counts, expansion


def _counts(coded: CodedSection, clusters: int) -> Floats:
    section, cells = coded.section, len(coded.example)
    in_order = len(section.unit) == clusters and (section.unit[1:] > section.unit[:-1]).all()
    if section.weight is None and in_order:
        return (coded.cell == np.arange(cells, dtype=coded.cell.dtype)[:, None]).view(np.uint8)
    place = coded.cell.astype(np.intp) * clusters + section.unit
    if section.weight is not None:
        return np.bincount(place, section.weight, cells * clusters).reshape(cells, clusters)
    # The smallest type that holds a cluster's total
    dtype = np.min_scalar_type(np.bincount(section.unit).max())
    counts = np.zeros(cells * clusters, dtype=dtype)
    np.add.at(counts, place, dtype.type(1))
    return counts.reshape(cells, clusters)


class ClusterCounts(NamedTuple):
    counts: list[CellCounts]  # for each factor
    weights: Floats

    def of(self, clusters: slice | Ints) -> "ClusterCounts":
        return ClusterCounts([each.of(clusters) for each in self.counts], self.weights[clusters])


def draw_sample(clusters: ClusterCounts, coefficients: int) -> ClusterCounts | None:
    """A sample in proportion to weight that keeps the rare cells; None if it saves little."""
    counts, weights = clusters
    size = _LEAST + _PER_COEFFICIENT * coefficients
    if len(weights) < 2 * size:
        return None
    chance = size * weights / weights.sum()
    for count in counts:
        for row in count.full:
            rate = _PER_CELL / np.count_nonzero(row)
            if rate * len(weights) > size:
                np.maximum(chance, rate * (row > 0), out=chance)
    np.minimum(chance, 1, out=chance)
    # A fixed stride would fall in step with data that are laid out in a pattern.
    chosen = np.flatnonzero(np.random.default_rng(0).random(len(chance)) < chance)
    if 2 * len(chosen) > len(weights):
        return None
    return ClusterCounts(counts, weights / chance).of(chosen)
