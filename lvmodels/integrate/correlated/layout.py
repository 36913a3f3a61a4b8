"""A problem as batches of subjects below a tree of outer units.

A subject's own dimensions join its errors in one dense covariance matrix, which subjects with the
same pattern share. Only the dimensions of outer levels are left to integrate.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lvmodels.arrays import Floats, Ints
from lvmodels.core.clusters import hash_columns
from lvmodels.core.problem import Problem
from lvmodels.core.subjects import PatternBatch, batches, joined, without_error
from lvmodels.core.weights import unit_weights

# With fewer subjects in a pattern, sufficient statistics cost more than they save.
_FEW_SUBJECTS = 16


class ColumnTable(NamedTuple):
    """One predictor's design, whose last column has the coefficient 1.

    A row holds only the columns of its section.
    """

    entries: Floats  # (observations, widest)
    section: Ints  # (observations,)
    columns: Ints  # (sections, widest): places among all sections' columns; padding is at -1

    @classmethod
    def of(cls, problem: Problem, predictor: int, last: list[Floats]) -> "ColumnTable":
        widths = [section.predictors[predictor].design.shape[1] for section in problem.sections]
        entries = np.zeros((problem.n_observations, max(widths) + 1))
        columns = np.full((len(widths), entries.shape[1]), -1)
        columns[:, -1], entries[:, -1] = sum(widths), np.concatenate(last)
        number = np.repeat(np.arange(len(widths)), [len(own) for own in last])
        start = 0
        for k, (section, width) in enumerate(zip(problem.sections, widths, strict=True)):
            design = section.predictors[predictor].design
            rows = slice(start, start := start + len(section.y))
            entries[rows, :width] = design if section.row is None else design[section.row]
            columns[k, :width] = sum(widths[:k]) + np.arange(width)
        return cls(entries, number, columns)

    def dense(self, rows: Ints) -> Floats:
        """(*rows.shape, columns)"""
        if len(self.columns) == 1:
            return self.entries[rows]
        dense = np.zeros((*rows.shape, self.columns[0, -1] + 2))
        np.put_along_axis(dense, self.columns[self.section[rows]], self.entries[rows], axis=-1)
        return dense[..., :-1]


class Sums:
    """Adds the entries of units to those of the units that hold them."""

    def __init__(self, holder: Ints, weight: Floats) -> None:
        self._holders, place = np.unique(holder, return_inverse=True)
        self._matrix: Any = weight.reshape(1, -1)
        if len(self._holders) > 1:
            self._matrix = sparse.csr_array((weight.ravel(), (place.ravel(), range(holder.size))))

    def add(self, totals: Floats, entries: Floats) -> None:
        if totals.size:
            sums = self._matrix @ entries.reshape(self._matrix.shape[1], -1)
            totals[self._holders] += sums.reshape(-1, *totals.shape[1:])


@dataclass(frozen=True, eq=False)
class OuterLevel:
    own: slice  # among the outer dimensions
    parent: Ints  # at the top, each unit itself
    weight: Floats
    total_weight: Floats

    @cached_property
    def sums(self) -> Sums:
        return Sums(self.parent, self.weight)


@dataclass(frozen=True, eq=False)
class Subjects:
    """The root of a subject's weight within its parent is folded into its data."""

    data: ColumnTable  # the last column is the offset less the response
    example: Ints  # for each row, an observation of the problem with the same covariance
    unit: Ints  # each row's subject
    count: Floats  # of each subject: how many it stands for
    parent: Ints


@dataclass(frozen=True, eq=False)
class SubjectBlock:
    """A batch. Arrays begin with the axis of patterns, and then any of subjects."""

    table: ColumnTable
    batch: PatternBatch
    count: Floats
    parent: Ints
    weight: Floats  # the parent's total
    occasions: Floats | None  # (patterns, n)
    scale: Floats  # (patterns, n, columns): log sigma's design
    design: Floats  # (patterns, n, columns): the mean's, where it multiplies own dimensions

    def data(self) -> Floats:
        """(patterns, subjects, n, columns)"""
        data = self.table.dense(self.batch.rows)
        data[~self.batch.real] = 0
        return data

    @cached_property
    def sums(self) -> Sums:
        return Sums(self.parent, np.ones(self.parent.shape))


class SubjectTree(NamedTuple):
    levels: list[OuterLevel]
    blocks: list[SubjectBlock]


class Places(NamedTuple):
    """Some coefficients, with the column and the dimension that each multiplies."""

    numbers: Ints
    column: Ints
    dimension: Ints

    def matrix(self, coefficients: Floats, shape: tuple[int, int]) -> Floats:
        matrix = np.zeros(shape)
        matrix[self.column, self.dimension] = coefficients[self.numbers]
        return matrix


class Layout:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.residual = problem, problem.structure.residual
        live, levels = problem.all_live(), problem.structure.dimension_levels
        index = np.where(live, np.cumsum(live).reshape(live.shape) - 1, -1)
        of_scale = np.concatenate(
            [np.arange(s.n_columns) >= s.predictors[1].start for s in problem.sections]
        )
        order = np.append(0, 1 + np.argsort(levels, kind="stable"))
        self.outer = int(np.count_nonzero(levels < len(problem.levels) - 1))
        self.inner = len(levels) - self.outer
        self.columns = 1 + int(np.count_nonzero(~of_scale))
        #: Dimension 0 is the constant, and the rest are the outer ones.
        self.mean = _places(index[~of_scale][:, order[: 1 + self.outer]])
        self.own = _places(index[~of_scale][:, order[1 + self.outer :]])
        self.scale = _places(index[of_scale, :1])
        self.correlations = live.sum() + np.arange(
            len(self.residual.parameters) if self.residual else 0
        )
        #: The coefficients of a subject's covariance matrix.
        self.covariance = np.concatenate([self.own.numbers, self.scale.numbers, self.correlations])
        self.size = len(self.mean.numbers) + len(self.covariance)

        responses, offsets = [], []
        for section in problem.sections:
            rows = slice(None) if section.row is None else section.row
            mean, log_sigma = (
                np.zeros(len(p.design)) if p.offset is None else p.offset
                for p in section.predictors
            )
            responses.append(mean[rows] - section.y)
            offsets.append(log_sigma[rows])
        self._data, self._scale = (
            ColumnTable.of(problem, 0, responses),
            ColumnTable.of(problem, 1, offsets),
        )
        self._scale.entries[without_error(problem), -1] = -np.inf
        self._occasions = joined(problem, "occasion") if self.residual else None
        data = self._data
        loaded = np.isin(data.columns, self.own.column)
        own = (data.entries * loaded[data.section])[:, loaded.any(axis=0)] + 0.0
        kinds = data.section.astype(np.uint64)
        self._kinds = hash_columns(kinds, self._occasions, *self._scale.entries.T, *own.T)

    @cached_property
    def by_cluster(self) -> SubjectTree:
        problem, subjects = self.problem, self.problem.levels[-1]
        if len(problem.levels) == 1:  # each subject is alone in its cluster
            whole = self._subjects(None, np.arange(subjects.size))
        else:
            whole = self._subjects(subjects.weight, subjects.parent)
        return self._forest(self._levels(), whole, 1)

    @cached_property
    def for_totals(self) -> SubjectTree:
        problem, subjects = self.problem, self.problem.levels[-1]
        if self.outer:
            levels, whole = self._levels(), self._subjects(subjects.weight, subjects.parent)
        else:
            levels = [OuterLevel(slice(0, 0), np.arange(1), np.ones(1), np.ones(1))]
            weight = unit_weights(problem, len(problem.levels) - 1)
            whole = self._subjects(weight, np.zeros(subjects.size, dtype=int))
        return self._forest(levels, self._condensed(whole), self.columns)

    def _levels(self) -> list[OuterLevel]:
        problem, found = self.problem, []
        dimensions = np.sort(problem.structure.dimension_levels)[: self.outer]
        for k, level in enumerate(problem.levels[:-1] or problem.levels):
            own = slice(*dimensions.searchsorted([k, k + 1]).tolist())
            weight = np.ones(level.size) if level.weight is None else level.weight
            parent = level.parent if k else np.arange(level.size)
            found.append(OuterLevel(own, parent, weight, unit_weights(problem, k)))
        return found

    def _subjects(self, weight: Floats | None, parent: Ints) -> Subjects:
        unit, data = joined(self.problem, "unit"), self._data
        if weight is None:
            weight = np.ones(len(parent))
        elif (weight != 1).any():
            data = data._replace(entries=data.entries * np.sqrt(weight)[unit, None])
        return Subjects(data, np.arange(len(unit)), unit, weight, parent)

    def _condensed(self, whole: Subjects) -> Subjects:
        """In place of those with one pattern and parent, a few with the same sums of products."""
        data, parts = whole.data, []
        kinds = hash_columns(self._kinds, whole.parent[whole.unit])
        for rows, subjects, real in batches(
            whole.unit, kinds, lambda n: (0, n * data.entries.shape[1])
        ):
            entries, count = (
                data.entries[rows] * real[..., None, None],
                whole.count[subjects] * real,
            )
            if real.shape[1] >= _FEW_SUBJECTS and (short := _shortened(entries)) is not None:
                entries, real = (
                    short,
                    np.repeat(np.any(real, axis=1, keepdims=True), short.shape[1], axis=1),
                )
                count = real * count.sum(axis=1, keepdims=True) / short.shape[1]
            kept = np.nonzero(real)
            sizes = np.full(len(kept[0]), rows.shape[2])
            entries = entries[kept].reshape(-1, entries.shape[-1])
            parts.append((entries, rows[kept].ravel(), sizes, count[kept], subjects[kept]))
        entries, example, sizes, count, subjects = map(np.concatenate, zip(*parts, strict=True))
        data = ColumnTable(entries, data.section[example], data.columns)
        unit = np.arange(len(sizes)).repeat(sizes)
        return Subjects(data, example, unit, count, whole.parent[subjects])

    def _forest(self, levels: list[OuterLevel], subjects: Subjects, responses: int) -> SubjectTree:
        """``responses`` is the most that are solved for at once."""

        def entries(n: int) -> tuple[int, int]:
            count = len(self.covariance) + 1
            return count * n * n, n * (count * responses + self.size * (1 + self.outer))

        blocks = []
        for batch in batches(subjects.unit, self._kinds[subjects.example], entries):
            example, parent = subjects.example[batch.rows[:, 0]], subjects.parent[batch.subjects]
            blocks.append(
                SubjectBlock(
                    subjects.data,
                    batch,
                    subjects.count[batch.subjects] * batch.real,
                    parent,
                    levels[-1].total_weight[parent],
                    None if self._occasions is None else self._occasions[example],
                    self._scale.dense(example),
                    self._data.dense(example),
                )
            )
        return SubjectTree(levels, blocks)


def _places(index: Ints) -> Places:
    column, dimension = np.nonzero(index >= 0)
    return Places(index[column, dimension], column, dimension)


def _shortened(entries: Floats) -> Floats | None:
    """The triangular factor of each pattern's (subjects, cells), unless that saves little.

    Most cells repeat others, as a baseline covariate does at every visit.
    """
    flat = entries.reshape(*entries.shape[:2], -1)
    mixed = np.einsum("ps,psc->c", np.random.default_rng(0).normal(size=flat.shape[:2]), flat)
    _, distinct, cell = np.unique(mixed, return_index=True, return_inverse=True)
    if 2 * len(distinct) > flat.shape[1]:
        return None
    triangle = np.asarray(np.linalg.qr(flat[..., distinct], mode="r"))
    return triangle[..., cell].reshape(len(flat), -1, *entries.shape[2:])
