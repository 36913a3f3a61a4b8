"""Observations reduced to cells: each cluster's counts of them, and their densities at each node.

A cell is a section, a design row, a response and a number of trials. All observations in a cell
have one density.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.problem import Section, active_predictors
from lvmodels.families.base import Family

# Up to this many cells, a dense matrix of cells by cells is small, and has less overhead.
_FEW_CELLS = 200
# A sample has this many clusters, more for each coefficient of a factor, and so many in each cell.
_LEAST, _PER_COEFFICIENT, _PER_CELL = 1000, 5, 100
# A log-density this far below its cell's largest is cut off. The node then has no weight, and
# matrix products meet no infinity.
_DEPTH = 1e4
# Second differences below this are the rounding of a straight line.
_ROUNDING = 1e-10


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


# ---- Each cell's log-density and its derivatives, at every node


class LinearScores(NamedTuple):
    """A complete cluster's score as ``common + constant + (rates @ compact counts) * factor``."""

    common: Floats  # (coefficients, nodes)
    rates: Floats  # for the slopes only; the other coefficients' are zero


class CellTable:
    """One factor's cells at given coefficients. A cell that no node allows makes its values NaN.

    ``basis`` is (functions, nodes): ones, then the factor's values or each class's indicator. A
    predictor is a linear combination of these functions.
    """

    def __init__(
        self,
        factor: FactorCells,
        coefficients: Floats,
        basis: Floats,
        order: int,
        depth: float = _DEPTH,
    ) -> None:
        self.factor, self.nodes, self._basis = factor, basis[1], basis
        self.coefficients = coefficients[factor.coefficients]
        self._value = np.empty((len(factor.constant), len(self.nodes)))
        #: For each batch, (sections, cells, coefficients, nodes)
        self.scores: list[Floats] = []
        self._second: list[Floats] = []
        for batch in factor.batches:
            self._tabulate(batch, order, depth)
        #: The log-densities, constants included, that multiply `CellCounts.compact`
        self.compact_value = factor.expansion.T @ (self._value + factor.constant[:, None])

    def _tabulate(self, batch: SectionBatch, order: int, depth: float) -> None:
        sections, predictors, functions, cells, size = batch.design.shape
        coefficients = self.coefficients[batch.coefficients].reshape(sections, size)
        eta = np.einsum("skacp,sp->ksca", batch.design, coefficients) @ self._basis
        eta += batch.offset.swapaxes(0, 1)[..., None]
        density = batch.family.derivatives(batch.y, batch.trials, list(eta), order)
        floor = np.fmax.reduce(density.value, axis=-1, keepdims=True) - depth
        kept = density.value > floor
        self._value[batch.cells] = np.where(kept, density.value, floor).reshape(
            sections * cells, -1
        )
        if order >= 1:
            first = np.zeros((sections, cells, predictors, 1, len(self.nodes)))
            for k, derivative in density.first.items():
                np.copyto(first[:, :, k, 0], derivative, where=kept)
            by_function = (first * self._basis).reshape(sections, cells, functions * predictors, -1)
            design = batch.design.reshape(sections, functions * predictors, cells, size)
            self.scores.append(design.transpose(0, 2, 3, 1) @ by_function)
        if order >= 2:
            second = np.zeros((predictors, predictors, *kept.shape))
            for (j, k), derivative in density.second.items():
                np.copyto(second[j, k], derivative, where=kept)
                second[k, j] = second[j, k]
            self._second.append(second)

    def total_score(self, mass: Floats) -> Floats:
        """The complete-data score of expected `CellCounts.compact` at each node."""
        mass = self.factor.expansion @ mass
        parts = [
            np.einsum("scpq,scq->sp", score, mass[batch.cells].reshape(*score.shape[:2], -1))
            for batch, score in zip(self.factor.batches, self.scores, strict=True)
        ]
        return np.concatenate(parts, axis=None)

    def total_hessian(self, mass: Floats) -> Floats:
        """The complete-data Hessian of expected `CellCounts.compact` at each node."""
        mass = self.factor.expansion @ mass
        hessian = np.zeros((len(self.coefficients),) * 2)
        products = (self._basis[:, None] * self._basis).reshape(-1, len(self.nodes))
        for batch, second in zip(self.factor.batches, self._second, strict=True):
            sections, predictors, functions, cells, size = batch.design.shape
            weighted = second * mass[batch.cells].reshape(sections, cells, -1)
            moments = (weighted @ products.T).reshape(*weighted.shape[:-1], functions, functions)
            inner = predictors * functions
            moments = moments.transpose(2, 3, 0, 4, 1, 5).reshape(sections, cells, inner, inner)
            design = batch.design.reshape(sections, inner, cells, size).swapaxes(1, 2)
            shape = sections, cells * inner, size
            blocks = design.reshape(shape).swapaxes(1, 2) @ (moments @ design).reshape(shape)
            place = batch.coefficients.start + np.arange(sections * size).reshape(sections, size)
            hessian[place[:, :, None], place[:, None, :]] = blocks
        return hessian

    def cluster_scores(self, counts: Floats, weights: Floats) -> Floats:
        """(coefficients, clusters): each cluster's score, summed with (nodes, clusters) weights."""
        clusters = counts.shape[1]
        sums = np.empty((len(self.coefficients), clusters), dtype=weights.dtype)
        scores = self._single_scores if weights.dtype == np.float32 else self.scores
        for batch, score in zip(self.factor.batches, scores, strict=True):
            sections, cells, size, nodes = score.shape
            np.einsum(
                "scpn,scn->spn",
                (score.reshape(-1, nodes) @ weights).reshape(sections, cells, size, clusters),
                counts[batch.cells].reshape(sections, cells, clusters),
                out=sums[batch.coefficients].reshape(sections, size, clusters),
            )
        return sums

    def node_scores(self, counts: Floats) -> Floats:
        """(coefficients, nodes, clusters): every cluster's score at every node."""
        parts = []
        for batch, score in zip(self.factor.batches, self.scores, strict=True):
            sections, cells, size, nodes = score.shape
            by_cell = score.reshape(sections, cells, size * nodes).swapaxes(1, 2)
            sums = by_cell @ counts[batch.cells].reshape(sections, cells, -1)
            parts.append(sums.reshape(sections * size, nodes, counts.shape[1]))
        return np.concatenate(parts)

    @cached_property
    def scale_score(self) -> Floats:
        """(cells, nodes): the score for growing all loadings in proportion, or faster if small."""
        direction = self.coefficients * self.factor.slopes
        typical = np.sqrt(direction @ direction / max(self.factor.slopes.sum(), 1))
        if 0 < typical < 1:
            direction /= typical
        parts = []
        for batch, score in zip(self.factor.batches, self.scores, strict=True):
            along = direction[batch.coefficients].reshape(len(score), -1)
            parts.append(np.einsum("scpq,sp->scq", score, along).reshape(-1, len(self.nodes)))
        return np.concatenate(parts)

    @cached_property
    def linear_scores(self) -> LinearScores | None:
        """The scores in that form, which they have for canonical links without covariates."""
        common = []
        rates = np.zeros((len(self.coefficients), len(self.factor.constant)))
        for batch, score in zip(self.factor.batches, self.scores, strict=True):
            sections, cells, size, nodes = score.shape
            differences = score - score[:, :1]
            if not np.abs(np.diff(differences, 2)).max(initial=0) < _ROUNDING:
                return None
            common.append(score[:, 0].reshape(-1, nodes))
            rows = batch.coefficients.start + np.arange(sections * size).reshape(sections, 1, size)
            columns = batch.cells.start + np.arange(sections * cells).reshape(sections, cells, 1)
            rates[rows, columns] = (differences[..., -1] - differences[..., 0]) / np.ptp(self.nodes)
        return LinearScores(
            np.concatenate(common), rates[self.factor.slopes] @ self.factor.expansion
        )

    @cached_property
    def _single_scores(self) -> list[Floats]:
        return [score.astype(np.float32) for score in self.scores]
