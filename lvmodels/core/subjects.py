"""Subjects whose errors are correlated, in batches by their pattern of occasions.

Observations are numbered through the sections.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints, stable_order
from lvmodels.core.clusters import hash_columns, scramble
from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.problem import Problem, coefficient_matrices, predictor_slopes

# The largest array of a batch holds about this many numbers.
_ENTRIES = 1 << 21
# Each batch repeats the work of its patterns, so their subjects may hold this many times as much.
_SHARED = 8


class PatternBatch(NamedTuple):
    """Patterns of one length, with about equally many subjects. Copies fill the spare places."""

    rows: Ints  # (patterns, subjects, n): observations, in one order within a pattern
    subjects: Ints  # (patterns, subjects)
    real: Bools  # (patterns, subjects): not a copy


def batches(
    unit: Ints, kinds: Ints, entries: Callable[[int], tuple[int, int]] = lambda n: (n * n, n)
) -> Iterator[PatternBatch]:
    """Subjects share a pattern if their observations have the same ``kinds``, which are hashes.

    ``entries`` gives the numbers that a pattern of some length needs, and each of its subjects.
    """
    order, sizes = np.lexsort((kinds, unit)), np.bincount(unit)
    starts, present = np.cumsum(sizes) - sizes, np.flatnonzero(sizes)
    hashes = np.add.reduceat(scramble(kinds)[order], starts[present])
    _, pattern, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    members, firsts = present[stable_order(pattern)], np.cumsum(counts) - counts
    shapes = 64 * sizes[members[firsts]] + np.log2(counts).astype(int)
    for shape in np.unique(shapes).tolist():
        alike, n = np.flatnonzero(shapes == shape), shape // 64
        most, (of_pattern, of_subject) = counts[alike].max(), entries(n)
        width = min(most, max(_ENTRIES, _SHARED * of_pattern) // of_subject + 1)
        step = _ENTRIES // (of_pattern + width * of_subject) + 1
        for own in np.split(alike, range(step, len(alike), step)):
            for start in range(0, counts[own].max(), width):
                places = np.arange(start, min(start + width, counts[own].max()))
                real = places < counts[own, None]
                subjects = members[firsts[own, None] + places * real]
                yield PatternBatch(order[starts[subjects, None] + np.arange(n)], subjects, real)


def joined(problem: Problem, field: str) -> Floats:
    """A field of the sections, for every observation."""
    return np.concatenate([getattr(section, field) for section in problem.sections])


def by_section(problem: Problem, values: Floats) -> list[Floats]:
    return np.split(values, np.cumsum([len(section.y) for section in problem.sections])[:-1])


def normal_predictors(problem: Problem, values: Floats) -> tuple[Floats, Floats]:
    """For normal responses: what multiplies ``[1, *u]`` in each one's mean, and its sigma."""
    parts, matrices = [], coefficient_matrices(problem.live(), coefficients_at(problem, values))
    for section, matrix in zip(problem.sections, matrices, strict=True):
        slopes = predictor_slopes(section, matrix)
        parts.append(slopes if section.row is None else slopes[..., section.row])
    mean, log_sigma = np.concatenate(parts, axis=2)
    return mean.T, np.exp(log_sigma[0])


def without_error(problem: Problem) -> Bools:
    """Which of the normal responses have a sigma that is fixed at 0."""
    parts, absent = [], np.append(problem.structure.absent_errors, False)
    for section in problem.sections:
        terms, log_sigma = section.terms, section.predictors[1]
        weights = np.bincount(
            terms.column, terms.weight * absent[terms.parameter], section.n_columns
        )
        own = log_sigma.design @ weights[log_sigma.columns] > 0.5
        parts.append(own if section.row is None else own[section.row])
    return np.concatenate(parts)


def error_roots(problem: Problem, values: Floats) -> Iterator[tuple[PatternBatch, Floats]]:
    """Batches, with the (patterns, n, n) Cholesky factors of their errors' correlations."""
    residual, occasions = problem.structure.residual, joined(problem, "occasion")
    assert residual is not None
    kinds = hash_columns(np.zeros(len(occasions), dtype=np.uint64), occasions)
    for batch in batches(joined(problem, "unit"), kinds):
        matrices = residual.matrices(occasions[batch.rows[:, 0]], residual.coefficients(values))
        yield batch, np.linalg.cholesky(matrices)


def correlate(problem: Problem, values: Floats, rows: Floats, power: int = 1) -> Floats:
    """Each subject's (observations, columns) times its factor, or with -1 by the inverse."""
    mixed = np.empty_like(rows)
    for batch, root in error_roots(problem, values):
        mixed[batch.rows] = np.linalg.matrix_power(root, power)[:, None] @ rows[batch.rows]
    return mixed
