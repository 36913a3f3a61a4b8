"""The covariance ``V = D R D + A A'`` of a subject's responses, given the outer dimensions.

``A`` holds the slopes on the subject's own dimensions. With ``V = L L'``, everything is *whitened*
by ``inv(L)``, and ``G_i = inv(L) V_i inv(L)'`` for the derivative ``V_i`` by coefficient ``i``.
"""

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.integrate.correlated.layout import Layout, SubjectBlock


class Covariance:
    """Of each pattern in a block. It raises `LinAlgError` unless all are positive definite."""

    def __init__(self, layout: Layout, block: SubjectBlock, coefficients: Floats) -> None:
        self.layout, self.block = layout, block
        self._correlations = coefficients[layout.correlations]
        by_column = layout.scale.matrix(coefficients, (block.scale.shape[-1] - 1, 1))[:, 0]
        self._sigma = np.exp(block.scale[..., :-1] @ by_column + block.scale[..., -1])
        self._slopes = block.design @ layout.own.matrix(
            coefficients, (layout.columns, layout.inner)
        )
        root = np.linalg.cholesky(self._errors() + self._slopes @ self._slopes.swapaxes(1, 2))
        self.whitener = np.linalg.inv(root)
        #: The log of each pattern's density at its mean.
        self.peak = -np.log(root.diagonal(0, 1, 2) * np.sqrt(2 * np.pi)).sum(axis=1)

    def whiten(self, columns: Floats) -> Floats:
        """(patterns, subjects, columns, n), from (patterns, subjects, n, columns)."""
        return times(columns.swapaxes(2, 3), self.whitener.swapaxes(1, 2))

    def changes(self) -> Floats:
        """(coefficients, patterns, n, n): ``G``, in the order of `Layout.covariance`."""
        own, whitener = self.layout.own, self.whitener
        z, a = (np.moveaxis(whitener @ each, 2, 0) for each in (self.block.design, self._slopes))
        products = z[own.column, :, :, None] * a[own.dimension, :, None, :]
        of_errors = np.concatenate([self._by_scale() * self._errors(), self._by_correlation()[0]])
        of_errors = whitener @ of_errors @ whitener.swapaxes(1, 2)
        return np.concatenate([products + products.swapaxes(2, 3), of_errors])

    def bending(self, weights: Floats) -> Floats:
        """The sums of ``inv(L) V_ij inv(L)'`` times symmetric (patterns, n, n) weights."""
        own, size = self.layout.own, len(self.layout.covariance)
        weights = self.whitener.swapaxes(1, 2) @ weights @ self.whitener
        z = self.block.design[..., own.column]
        found, count = np.zeros((size, size)), len(own.column)
        same = own.dimension[:, None] == own.dimension
        found[:count, :count] = 2 * same * np.tensordot(z, weights @ z, ((0, 1), (0, 1)))
        by_scale, (by_correlation, second) = self._by_scale(), self._by_correlation()
        scale = slice(count, count + len(by_scale))
        found[scale, count:] = inner(
            by_scale * weights, np.concatenate([by_scale * self._errors(), by_correlation])
        )
        found[count:, scale] = found[scale, count:].T
        found[-1:, -1:] += np.sum(second * weights)
        return found

    def _products(self) -> Floats:
        return self._sigma[:, :, None] * self._sigma[:, None]

    def _errors(self) -> Floats:
        residual, occasions = self.layout.residual, self.block.occasions
        if residual is None or occasions is None:
            return self._products() * np.eye(self._sigma.shape[1])
        return self._products() * residual.matrices(occasions, self._correlations)

    def _by_scale(self) -> Floats:
        """What the errors' covariance is multiplied by in each derivative."""
        columns = np.moveaxis(self.block.scale[..., self.layout.scale.column], 2, 0)
        return columns[..., None] + columns[..., None, :]

    def _by_correlation(self) -> tuple[Floats, Floats | float]:
        residual, occasions, products = self.layout.residual, self.block.occasions, self._products()
        if residual is None or occasions is None:
            return products[None][:0], 0.0
        first, second = residual.derivatives(occasions, self._correlations)
        return first * products, second * products


def times(rows: Floats, matrices: Floats) -> Floats:
    """(patterns, subjects, columns, n) times the (..., patterns, n, n) matrices of its patterns."""
    flat = rows.reshape(len(rows), -1, rows.shape[-1])
    return (flat @ matrices).reshape(*matrices.shape[:-3], *rows.shape)


def inner(first: Floats, second: Floats) -> Floats:
    """The sums of products over all axes but the first."""
    size = int(np.prod(first.shape[1:]))
    return first.reshape(len(first), size) @ second.reshape(len(second), size).T
