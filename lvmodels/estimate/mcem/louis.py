"""Louis' two terms, with the latent variables recentred so that little information is missing.

Items that differ only in which dimensions they use, as with unique factors, are given one common
pattern. They then make one set, whose predictors and score each take a single matrix product.

Louis' formula holds for any choice of what is missing. Where a cluster's data nearly fix ``u``, the
usual choice makes it a small difference of two huge terms, which Monte Carlo cannot resolve, and EM
crawls. So the missing data here are ``u - B c``, where ``B`` is how the posterior's centre moves
with the coefficients ``c``. That adds ``B' h`` to the complete-data score, where ``h``, the
gradient of the log joint density by ``u``, has posterior mean zero. The Hessian changes to match.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.problem import Problem
from lvmodels.families.base import Derivatives
from lvmodels.integrate.quadrature.blocks import Sheet
from lvmodels.integrate.quadrature.sweep import Sweep, complete_hessian
from lvmodels.integrate.quadrature.tree import Stack, Tree


def common_patterns(problem: Problem) -> list[Bools]:
    """`Problem.live`, widened so that sections of the same family and shape agree."""
    live = problem.live()
    keys = [(s.family, mask.shape) for s, mask in zip(problem.sections, live, strict=True)]
    union: dict[object, Bools] = {}
    for key, mask in zip(keys, live, strict=True):
        union[key] = union.get(key, mask) | mask
    return [union[key] for key in keys]


class Entries:
    """Where a problem's coefficients lie in a tree with one branch.

    Columns are numbered through the sections, and a component is a place in ``[1, *u]``.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        live, widened = np.concatenate(tree.problem.live()), np.concatenate(tree.live)
        self._is_coefficient = live[widened]
        self.size = int(np.count_nonzero(live))
        #: (columns, components): the coefficients, in their order.
        self.live = live[:, np.concatenate([[0], 1 + tree.branches[0].path])]
        #: For each coefficient, its place in the tree's order.
        self.places = np.argsort(tree.order)[self._is_coefficient]
        #: The reverse, with ``size`` for an entry that is no coefficient.
        self.coefficients = np.full(len(tree.order), self.size)
        self.coefficients[self.places] = np.arange(self.size)
        self._first_columns = np.cumsum([0, *map(len, tree.live)])

    def columns(self, item_set: Stack, predictor: int) -> Ints:
        """(items, columns of the predictor's design)."""
        own = item_set.columns[predictor]
        return self._first_columns[list(item_set.sections), None] + np.arange(own.start, own.stop)

    def matrices(self, coefficients: Floats) -> dict[Stack, Floats]:
        widened = np.zeros(len(self._is_coefficient))
        widened[self._is_coefficient] = coefficients
        return self._tree.matrices(widened)


class RecentredTerms(NamedTuple):
    """By coefficient. The matrices are sums over clusters, with their weights."""

    cluster_scores: Floats  # (clusters, coefficients)
    complete: Floats  # the expected complete-data information
    missing: Floats  # the variance of the complete-data score


class Louis:
    """The terms from a sweep of order 2 whose draws lie last in memory."""

    def __init__(
        self, entries: Entries, sweep: Sweep, coefficients: Floats, weight: Floats
    ) -> None:
        self._entries, self._sweep, self._weight = entries, sweep, weight
        self._matrix = np.zeros(entries.live.shape)
        self._matrix[entries.live] = coefficients
        self._u, self._posterior = sweep.nodes[0].u, sweep.conditional[0][0]
        # Moments are kept for each coefficient, and for the constant component of every column.
        self._kept = entries.live | (np.arange(len(self._u)) == 0)
        self._number = np.cumsum(self._kept).reshape(self._kept.shape) - 1
        #: (columns, draws, clusters): the score by each column's multiplier.
        self._by_column = sweep.arrays.full(0.0, len(self._matrix), *self._posterior.shape)
        #: (clusters, kept, dimensions): the mean of a component times that score's gradient by u.
        self._bending = np.zeros((len(weight), np.count_nonzero(self._kept), len(self._u) - 1))
        self._hessian = np.zeros((entries.size + 1, entries.size + 1))
        for batch, u, found in sweep.pieces(sweep.tree.branches[0], 2):
            self._add_scores(batch, found)
            self._add_bending(batch, u, found)
            own, weights = entries.coefficients[batch.item_set.positions], sweep.weights[0]
            hessian = complete_hessian(batch, found, u, weights[:, batch.where], sweep.arrays)
            self._hessian[own[:, :, None], own[:, None]] += hessian

    @cached_property
    def cross(self) -> Floats:
        """(clusters, coefficients, dimensions): the mean complete-data Hessian by both."""
        live = self._entries.live
        columns, components = np.nonzero(live)
        cross = self._bending[:, self._number[live]]
        mean_by_column = np.einsum("cqu,qu->uc", self._by_column, self._posterior)
        latent = np.flatnonzero(components)
        cross[:, latent, components[latent] - 1] += mean_by_column[:, columns[latent]]
        return cross

    def terms(self, sensitivity: Floats) -> RecentredTerms:
        """For any ``B'``, shaped like `cross`. One from these same draws would bias the score."""
        loadings = self._matrix[:, 1:]
        curvature = loadings.T @ self._bending[:, self._number[:, 0]] - np.eye(loadings.shape[1])
        bent = (self.cross + sensitivity @ (curvature / 2)) * self._weight[:, None, None]
        half = np.tensordot(bent, sensitivity, ([0, 2], [0, 2]))
        scores, missing = self._score_moments(sensitivity)
        return RecentredTerms(scores, -(self._hessian[:-1, :-1] + half + half.T), missing)

    def _score_moments(self, sensitivity: Floats) -> tuple[Floats, Floats]:
        """Each cluster's mean score, and the sum of its variances."""
        cast, root_weight = self._sweep.arrays.cast, np.sqrt(self._weight)[:, None]
        by_column, root = self._by_column.swapaxes(1, 2), np.sqrt(self._posterior.T)
        scale = root * cast(root_weight)
        by_column *= scale
        u = self._u.swapaxes(1, 2)
        gradient = np.tensordot(cast(self._matrix[:, 1:].T), by_column, 1)
        gradient -= u[1:] * scale
        scores = np.empty((self._entries.size, *scale.shape), scale.dtype)
        np.matmul(cast(sensitivity), gradient.swapaxes(0, 1), out=scores.swapaxes(0, 1))
        for score, column, component in zip(scores, *np.nonzero(self._entries.live), strict=True):
            score += by_column[column] * u[component] if component else by_column[column]
        means = (scores.swapaxes(0, 1) @ root[:, :, None])[:, :, 0].astype(float)
        flat = scores.reshape(len(scores), -1)
        return means / root_weight, flat @ flat.T - means.T @ means

    def _add_scores(self, batch: Sheet, found: Derivatives) -> None:
        for number, first in found.first.items():
            columns = self._entries.columns(batch.item_set, number).T
            if columns.size:
                full = np.broadcast_to(first, found.value.shape)
                sums = self._sweep.arrays.sum_rows(_weighted_design(batch, number), full)
                for column, part in zip(
                    columns.flat, (p for own in sums for p in own), strict=True
                ):
                    self._by_column[column][:, batch.where] += part

    def _add_bending(self, batch: Sheet, u: Floats, found: Derivatives) -> None:
        item_set, clusters = batch.item_set, np.arange(len(self._weight))[batch.where]
        moments = u * self._posterior[:, batch.where]
        for own, other, second in _pairs(batch, found):
            columns = self._entries.columns(item_set, own)
            item, column, component = np.nonzero(self._kept[columns][..., item_set.components])
            full = np.broadcast_to(second, (*batch.y.shape[:2], *np.shape(second)[-2:]))
            needed = moments if own in item_set.latent else moments[:1]
            means = self._sweep.arrays.sum_nodes(full, needed)
            left = _weighted_design(batch, own)[item, column] * means[item, component]
            loadings = self._matrix[self._entries.columns(item_set, other), 1:]
            by_other = np.einsum("knu,kcnu->kuc", left, batch.designs[other][item])
            kept = self._number[columns[item, column], item_set.components[component]]
            self._bending[clusters, kept[:, None]] += by_other @ loadings[item]


def _weighted_design(batch: Sheet, number: int) -> Floats:
    design = batch.designs[number]
    return design if batch.weight is None else design * batch.weight[:, None]


def _pairs(batch: Sheet, found: Derivatives) -> Iterator[tuple[int, int, Floats]]:
    """Second derivatives by any predictor that has columns, and then one that depends on u."""
    for (a, b), second in found.second.items():
        for own, other in {(a, b), (b, a)}:
            if other in batch.item_set.latent and batch.designs[own].shape[1]:
                yield own, other, second
