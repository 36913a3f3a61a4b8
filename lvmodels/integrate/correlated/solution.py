"""The posterior of the outer dimensions, and the derivatives of the likelihood in it.

There may be several responses at once. With ``w`` an indicator for each of them and then standard
normals ``e``, the outer dimensions are ``basis @ w`` and a subject's whitened residuals are
``r = w @ residuals``. Given ``e``, the score of a coefficient is a quadratic ``w' S w``::

    (r' G_i r - trace(G_i)) / 2     for one of the subject's covariance
    -(z' r) (basis[d] @ w)          for one that puts the column z on the dimension d

The Hessian is the mean of their derivatives plus their covariance (Louis 1982), which is a sum of
squares of the entries of ``S``. A unit keeps those of its own ``e`` and passes on the others.

In subscripts, i is the coefficient, p the pattern, s the subject and u the unit.
"""

from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.integrate.correlated.covariance import Covariance, inner, times
from lvmodels.integrate.correlated.layout import Layout, Places, SubjectTree


class SolvedBlock(NamedTuple):
    """A block at the solution."""

    covariance: Covariance
    residuals: Floats  # (patterns, subjects, w, n)


class Solution:
    """``responses`` is (columns, count): each is a sum of the data's columns."""

    def __init__(
        self, layout: Layout, forest: SubjectTree, coefficients: Floats, responses: Floats
    ) -> None:
        self.layout, self.levels, self.count = layout, forest.levels, responses.shape[1]
        self.parents, count = len(self.levels[-1].weight), self.count
        slopes = layout.mean.matrix(coefficients, (layout.columns, 1 + layout.outer))[:, 1:]
        matrix, self.parts = np.hstack([responses, slopes]), []
        products = np.zeros((self.parents, layout.outer, matrix.shape[1]))
        for block in forest.blocks:
            covariance = Covariance(layout, block, coefficients)
            data = block.data()
            rows = covariance.whiten(
                (data.reshape(-1, len(matrix)) @ matrix).reshape(*data.shape[:3], -1)
            )
            block.sums.add(products, rows[:, :, count:] @ rows.swapaxes(2, 3))
            self.parts.append(SolvedBlock(covariance, rows))
        #: For each level, (units, outer dimensions so far, w so far).
        self.bases = self._substitute(self._eliminate(products))
        for covariance, rows in self.parts if layout.outer else ():
            moved = self.bases[-1][covariance.block.parent].swapaxes(2, 3) @ rows[:, :, count:]
            rows[:, :, count:] = 0
            rows += moved

    def _eliminate(self, products: Floats) -> list[tuple[Floats, Floats]]:
        """For each level, its dimensions' regression on what precedes, and a root about it."""
        steps = []
        for k, level in reversed(list(enumerate(self.levels))):
            own, before = level.own, self.count + level.own.start
            precision = products[:, own, before:] + np.eye(own.stop - own.start)
            root = np.linalg.inv(np.linalg.cholesky(precision)).swapaxes(1, 2)
            regression = -root @ (root.swapaxes(1, 2) @ products[:, own, :before])
            steps.append((regression, root))
            outer = products[:, : own.start]
            products = self.lift(k, outer[..., :before] + outer[..., before:] @ regression)
        return steps[::-1]

    def _substitute(self, steps: list[tuple[Floats, Floats]]) -> list[Floats]:
        count, bases = self.count, list[Floats]()
        for level, (regression, root) in zip(self.levels, steps, strict=True):
            own, before = level.own, count + level.own.start
            basis = np.zeros((len(root), own.stop, count + own.stop))
            if bases:
                basis[:, : own.start, :before] = bases[-1][level.parent]
            basis[:, own] = regression[..., count:] @ basis[:, : own.start]
            basis[:, own, :count] += regression[..., :count]
            basis[:, own, before:] = root
            bases.append(basis)
        return bases

    def lift(self, level: int, entries: Floats) -> Floats:
        """Weighted sums over the units of each parent. The top level's stay as they are."""
        if not level:
            return entries
        totals = np.zeros((len(self.levels[level - 1].weight), *entries.shape[1:]))
        self.levels[level].sums.add(totals, entries)
        return totals

    def cluster_loglikes(self) -> Floats:
        loglikes = np.zeros(self.parents)
        for covariance, rows in self.parts:
            block, squares = covariance.block, np.square(rows[:, :, 0]).sum(axis=-1)
            block.sums.add(loglikes, block.count * covariance.peak[:, None] - squares / 2)
        for k, basis in reversed(list(enumerate(self.bases))):
            own = basis[:, self.levels[k].own]
            root = own[..., 1 + self.levels[k].own.start :]
            loglikes += (np.log(root.diagonal(0, 1, 2)) - own[..., 0] ** 2 / 2).sum(axis=1)
            loglikes = self.lift(k, loglikes)
        return loglikes

    def derivatives(
        self, mean: Places, hessian: bool, determinant: bool = True
    ) -> tuple[Floats, Floats]:
        """The (clusters, coefficients) scores, and the total Hessian or zeros.

        The coefficients are ``mean`` and then `Layout.covariance`. Without the ``determinant``
        these are of ``-y' inv(V) y / 2`` alone, summed over the responses.
        """
        count, outer, first = self.count, self.layout.outer, len(mean.numbers)
        size, used = first + len(self.layout.covariance), count + outer * determinant
        constant = np.broadcast_to(np.arange(count + outer) == 0, (self.parents, 1, count + outer))
        bases = np.concatenate([constant, self.bases[-1]], axis=1)
        scores, total = np.zeros((self.parents, size)), np.zeros((size, size))
        pulls = np.zeros((self.parents, first, count + outer))
        squares = np.zeros((self.parents, size, outer * hessian, used))  # the rows of S for e
        for covariance, rows in self.parts:
            block, changes, r = covariance.block, covariance.changes(), rows[:, :, :used]
            z = covariance.whiten(block.data()[..., mean.column])
            block.sums.add(pulls, z @ rows.swapaxes(2, 3))
            if not (determinant or outer):  # only the Hessian is wanted, and it has no cross terms
                total += _covariance_hessian(covariance, changes, r, determinant)
                continue
            changed = times(r, changes)
            traces = determinant * block.count[..., None] * np.einsum("ipaa->pi", changes)[:, None]
            block.sums.add(
                scores[:, first:], (np.einsum("ipswa,pswa->psi", changed, r) - traces) / 2
            )
            if not hessian:
                continue
            if outer:
                own = rows[:, :, count:] @ changed.swapaxes(3, 4)
                block.sums.add(squares[:, first:], np.moveaxis(own, 0, 2) / 2)
            factors = bases[block.parent][:, :, mean.dimension, :used]
            moved = np.einsum("psia,psiw->ipswa", z, factors, order="C")
            weighted = moved * block.weight[..., None, None]
            total[:first, :first] -= inner(weighted, moved)
            total[:first, first:] += inner(weighted, changed)
            total[first:, first:] += _covariance_hessian(covariance, changes, r, determinant)
        total[first:, :first] = total[:first, first:].T
        factors = bases[:, mean.dimension]
        scores[:, :first] = -(pulls * factors)[..., :used].sum(axis=2)
        if hessian:
            squares[:, :first] -= pulls[..., count:, None] * factors[..., None, :used] / 2
            squares[:, :first] -= factors[..., count:, None] * pulls[..., None, :used] / 2
        for k, level in reversed(list(enumerate(self.levels))):
            before = count + level.own.start
            shares = np.where(np.arange(squares.shape[-1]) < before, 4, 2)
            own = np.moveaxis(squares[:, :, level.own], 1, 0)
            total += inner(own * shares * level.total_weight[:, None, None], own)
            scores = self.lift(k, scores)
            squares = self.lift(k, squares[:, :, : level.own.start, :before])
        return scores, total


def _covariance_hessian(
    covariance: Covariance, changes: Floats, residuals: Floats, determinant: bool
) -> Floats:
    """The mean of the second derivatives given ``e``, from each pattern's sums of products."""
    block, n = covariance.block, residuals.shape[-1]
    flat = (residuals * np.sqrt(block.weight)[..., None, None]).reshape(len(residuals), -1, n)
    products = flat.swapaxes(1, 2) @ flat
    expected = determinant * (block.count * block.weight).sum(axis=1)[:, None, None] * np.eye(n)
    own = inner(changes, changes @ (expected / 2 - products))
    return own + covariance.bending(products - expected) / 2
