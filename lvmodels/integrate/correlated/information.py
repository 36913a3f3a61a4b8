"""``M = X' inv(V) X`` and its derivatives, with each column of ``X`` taken as a response.

Their residuals are ``R = inv(V) X``, and ``-U`` are the outer dimensions' posterior means. Then
``M = R'R + U'U``, and ``V_i R`` is ``G_i R`` for a coefficient of the subject's covariance. For one
that puts the column ``z`` on an outer dimension with the slopes ``a``, it is ``z U + a (z'R)``.
"""

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.integrate.correlated.covariance import times
from lvmodels.integrate.correlated.layout import Layout, Places
from lvmodels.integrate.correlated.solution import Solution
from lvmodels.integrate.linear import FixedInformation


class CorrelatedInformation(FixedInformation):
    def __init__(self, layout: Layout, coefficients: Floats, effects: Floats) -> None:
        self._layout, self._coefficients = layout, coefficients
        mean, count = layout.mean, effects.shape[1]
        self._latent = latent = Places(*(own[mean.dimension > 0] for own in mean))
        self.varying = np.append(latent.numbers, layout.covariance)
        self._columns, fixed = np.zeros((layout.columns, count)), mean.dimension == 0
        self._columns[mean.column[fixed]] = effects[mean.numbers[fixed]]
        self._solution = found = Solution(layout, layout.for_totals, coefficients, self._columns)

        self.value, first = np.zeros((count, count)), len(latent.numbers)
        self.slopes = np.zeros((len(self.varying), count, count))
        self._pulls = np.zeros((found.parents, first, count))  # z'R
        for covariance, rows in found.parts:
            block, r = covariance.block, rows[:, :, :count]
            weighted = r * block.weight[..., None, None]
            self.value += np.tensordot(weighted, r, ((0, 1, 3), (0, 1, 3)))
            changed = times(r, covariance.changes())
            self.slopes[first:] -= np.tensordot(changed, weighted, ((1, 2, 4), (0, 1, 3)))
            if first:
                z = covariance.whiten(block.data()[..., latent.column])
                block.sums.add(self._pulls, z @ r.swapaxes(2, 3))
        for level, basis in zip(found.levels, found.bases, strict=True):
            self.value += _gram(basis[:, level.own, :count], level.total_weight)
        self._means = -found.bases[-1][:, latent.dimension - 1, :count]  # U
        weighted = self._pulls * found.levels[-1].total_weight[:, None, None]
        half = weighted.transpose(1, 2, 0) @ self._means.swapaxes(0, 1)
        self.slopes[:first] = -half - half.swapaxes(1, 2)

    def curvature(self, root: Floats) -> Floats:
        layout = self._layout
        found = Solution(layout, layout.for_totals, self._coefficients, self._columns @ root)
        return -2 * found.derivatives(self._latent, hessian=True, determinant=False)[1]

    def products(self, root: Floats) -> Floats:
        """``W'W - W'BB'W``, for sums ``W`` of ``V_i R`` and the slopes ``B`` on ``e``."""
        layout, found, latent = self._layout, self._solution, self._latent
        count, first = found.count, len(latent.numbers)
        slopes = layout.mean.matrix(self._coefficients, (layout.columns, 1 + layout.outer))
        columns = np.hstack([np.eye(layout.columns)[:, latent.column], slopes[:, latent.dimension]])
        factors = np.concatenate([self._means, self._whole_pulls()], axis=1)
        total = np.zeros((count, count))
        shared = np.zeros((found.parents, layout.outer, root.shape[1], count))
        for covariance, rows in found.parts:
            block = covariance.block
            moved = times(
                rows[:, :, :count], np.tensordot(root[first:], covariance.changes(), (0, 0))
            )
            if first:
                own = np.einsum(
                    "il,psim->lpsmi", np.tile(root[:first], (2, 1)), factors[block.parent]
                )
                moved += own @ covariance.whiten(block.data() @ columns)
                block.sums.add(shared, np.einsum("psea,lpsma->pselm", rows[:, :, count:], moved))
            weighted = moved * block.weight[..., None, None]
            total += np.tensordot(weighted, moved, ((0, 1, 2, 4), (0, 1, 2, 4)))
        for k, level in reversed(list(enumerate(found.levels))):
            total -= _gram(shared[:, level.own], level.total_weight)
            shared = found.lift(k, shared[:, : level.own.start])
        return total

    def _whole_pulls(self) -> Floats:
        """For each parent, ``z'R`` over the whole unit that has the coefficient's dimension."""
        found, dimension = self._solution, self._latent.dimension - 1
        whole, sums, unit = self._pulls.copy(), self._pulls, np.arange(found.parents)
        for k, level in reversed(list(enumerate(found.levels))):
            own = (dimension >= level.own.start) & (dimension < level.own.stop)
            whole[:, own] = sums[unit][:, own]
            sums, unit = found.lift(k, sums), level.parent[unit]
        return whole


def _gram(entries: Floats, weight: Floats) -> Floats:
    """The sums of products in the last axis, with a weight for each entry of the first."""
    others = list(range(entries.ndim - 1))
    return np.tensordot((entries.T * weight).T, entries, (others, others))
