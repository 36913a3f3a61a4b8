"""Derivatives: carried forward with small arrays, by central differences, or by a complex step.

First derivatives are carried forwards. Second derivatives are only ever wanted as a weighted sum
over the entries, so the weights are passed backwards instead and no Hessian of an entry is stored.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lvmodels.arrays import Floats, Ints

Curvature = Callable[[Floats], Floats | float]

# A squared pivot below this is rounding; the factor then reproduces the matrix to its root.
_ZERO_PIVOT = 1e-15
_SINGULAR_SLACK = 1e-6  # what the rest of such a column may hold: thirty times that root
_SAME_MATRIX = 2e-15  # the rounding in a product of unit rows
# Nothing is subtracted in a complex step, so it can be so small that its square is lost.
COMPLEX_STEP = 1e-30


def _flat(weights: Floats) -> float:
    return 0.0


class Jet:
    """``value``, its ``slope`` (coordinates, *shape), and the ``curvature`` of a weighted sum.

    Jets that are combined have the same number of axes; a constant may have fewer.
    """

    __slots__ = ("curvature", "slope", "value")
    __array_ufunc__ = None

    def __init__(self, value: Floats, slope: Floats, curvature: Curvature = _flat) -> None:
        self.value, self.slope, self.curvature = value, slope, curvature

    @classmethod
    def constant(cls, value: Floats, coordinates: int = 0) -> "Jet":
        return cls(value, np.zeros((coordinates, *value.shape)))

    def __getitem__(self, index: Any) -> "Jet":
        index = index if isinstance(index, tuple) else (index,)

        def back(weights: Floats) -> Floats:
            spread = np.zeros(self.value.shape)
            np.add.at(spread, index, weights)
            return spread

        return self._linear(self.value[index], self.slope[:, *index], back)

    def __add__(self, other: "Jet | Floats | float") -> "Jet":
        if not isinstance(other, Jet):
            return Jet(self.value + other, self.slope, self.curvature)
        return Jet(
            self.value + other.value,
            self.slope + other.slope,
            lambda weights: self._pull(weights) + other._pull(weights),
        )

    def __mul__(self, other: "Jet | Floats | float") -> "Jet":
        if not isinstance(other, Jet):
            return self._linear(self.value * other, self.slope * other, lambda w: w * other)

        def curvature(weights: Floats) -> Floats:
            cross = _inner(self.slope * weights, other.slope * np.ones(weights.shape))
            own = self._pull(weights * other.value) + other._pull(weights * self.value)
            return cross + cross.T + own

        slope = self.slope * other.value + self.value * other.slope
        return Jet(self.value * other.value, slope, curvature)

    def __matmul__(self, other: "Jet") -> "Jet":
        def curvature(weights: Floats) -> Floats:
            cross = _inner(self.slope, weights @ other.slope.swapaxes(1, 2))
            own = self._pull(weights @ other.value.T) + other._pull(self.value.T @ weights)
            return cross + cross.T + own

        slope = self.slope @ other.value + self.value @ other.slope
        return Jet(self.value @ other.value, slope, curvature)

    def __pow__(self, power: float) -> "Jet":
        x = self.value
        return self._map(x**power, power * x ** (power - 1), power * (power - 1) * x ** (power - 2))

    def exp(self) -> "Jet":
        value = np.exp(self.value)
        return self._map(value, value, value)

    def log(self) -> "Jet":
        return self._map(np.log(self.value), 1 / self.value, -(self.value**-2))

    def sum(self) -> "Jet":
        """Along the last axis, which is kept."""
        value, slope = self.value.sum(-1, keepdims=True), self.slope.sum(-1, keepdims=True)
        return self._linear(value, slope, lambda weights: weights * np.ones(self.value.shape))

    def transpose(self) -> "Jet":
        return self._linear(self.value.T, self.slope.swapaxes(1, 2), np.transpose)

    def ravel(self) -> "Jet":
        shape = self.value.shape
        return self._linear(self.value.ravel(), _rows(self.slope), lambda w: w.reshape(shape))

    def replace(self, index: Ints, entries: "Jet") -> "Jet":
        """This vector with other entries at ``index``."""
        value, slope = self.value.copy(), self.slope.copy()
        value[index], slope[:, index] = entries.value, entries.slope

        def curvature(weights: Floats) -> Floats | float:
            kept = weights.copy()
            kept[index] = 0
            return self.curvature(kept) + entries.curvature(weights[index])

        return Jet(value, slope, curvature)

    def through(self, function: Callable[["Jet"], "Jet"]) -> "Jet":
        """``function`` of this linear vector, which few of many coordinates move."""
        size, moving = len(self.slope), np.flatnonzero(self.slope.any(axis=1))
        found = function(Jet(self.value, self.slope[moving]))
        slope = np.zeros((size, len(found.value)))
        slope[moving] = found.slope

        def curvature(weights: Floats) -> Floats:
            whole = np.zeros((size, size))
            whole[moving[:, None], moving] = found.curvature(weights)
            return whole

        return Jet(found.value, slope, curvature)

    def cholesky(self, known: Floats | None = None) -> "Jet":
        """The lower factor of a correlation matrix; derivatives keep a singular matrix's rank.

        A ``known`` factor is taken if it gives the matrix to rounding.
        """
        if known is not None and np.abs(known @ known.T - self.value).max() < _SAME_MATRIX:
            factor = known
        else:
            factor = semidefinite_cholesky(self.value)
        if np.isnan(factor).any():
            return self * np.nan
        empty = np.diag(factor) == 0
        full = factor + np.diag(empty)
        inverse = np.linalg.inv(full)
        half = (np.tri(len(factor)) - np.eye(len(factor)) / 2) * ~empty
        slope = full @ (half * (inverse @ self.slope @ inverse.T))

        def curvature(weights: Floats) -> Floats:
            back = inverse.T @ (half * (full.T @ weights)) @ inverse
            return self.curvature(back) - _inner(slope, (back + back.T) @ slope)

        return Jet(factor, slope, curvature)

    def _linear(self, value: Floats, slope: Floats, back: Callable[[Floats], Floats]) -> "Jet":
        if self.curvature is _flat:
            return Jet(value, slope)
        return Jet(value, slope, lambda weights: self._pull(back(weights)))

    def _map(self, value: Floats, first: Floats, second: Floats) -> "Jet":
        def curvature(weights: Floats) -> Floats:
            own = _inner(self.slope * (weights * second), self.slope)
            return own + self.curvature(weights * first)

        return Jet(value, self.slope * first, curvature)

    def _pull(self, weights: Floats) -> Floats | float:
        """The curvature under weights on a broadcast copy."""
        if self.curvature is _flat:
            return 0.0
        stretched = tuple(axis for axis, length in enumerate(self.value.shape) if length == 1)
        return self.curvature(weights.sum(stretched, keepdims=True) if stretched else weights)


def join(vectors: Sequence[Jet]) -> Jet:
    stops = np.cumsum([len(vector.value) for vector in vectors])

    def curvature(weights: Floats) -> Floats | float:
        parts = zip(vectors, stops, strict=True)
        return sum(jet.curvature(weights[stop - len(jet.value) : stop]) for jet, stop in parts)

    value = np.concatenate([vector.value for vector in vectors])
    return Jet(value, np.concatenate([vector.slope for vector in vectors], axis=1), curvature)


def semidefinite_cholesky(correlations: Floats) -> Floats:
    """A lower factor with a zero column for each dependent variable; NaN if there is none."""
    factor = np.zeros(correlations.shape)
    for j in range(len(factor)):
        column = correlations[j:, j] - factor[j:, :j] @ factor[j, :j]
        if column[0] > _ZERO_PIVOT:
            factor[j:, j] = column / np.sqrt(column[0])
        elif not np.abs(column).max() < _SINGULAR_SLACK:
            return np.full(factor.shape, np.nan)
    return factor


def _rows(slope: Floats) -> Floats:
    return slope.reshape(len(slope), -1 if len(slope) else np.prod(slope.shape[1:]))


def _inner(first: Floats, second: Floats) -> Floats:
    return _rows(first) @ _rows(second).T


def directional(function: Callable[[Floats], Floats], values: Floats, changes: Floats) -> Floats:
    """The derivative of an analytic function along each of a stack of changes."""
    return function(values + 1j * COMPLEX_STEP * changes).imag / COMPLEX_STEP


def gradients(function: Callable[[Floats], Floats], values: Floats, moving: Ints) -> Floats:
    """(*outputs, values) for an analytic function of a stack of values; zero but for ``moving``."""
    slopes = directional(function, values, np.eye(len(values))[moving])
    found = np.zeros((*slopes.shape[1:], len(values)))
    found[..., moving] = np.moveaxis(slopes, 0, -1)
    return found


def differences(
    function: Callable[[Floats], Floats], values: Floats, moving: Ints, steps: Floats
) -> Floats:
    """(outputs, moving) central differences, or zeros where the step is zero."""
    jacobian = np.zeros((len(function(values)), len(moving)))
    for place in np.flatnonzero(steps):
        shift = np.zeros(len(values))
        shift[moving[place]] = steps[place]
        jacobian[:, place] = function(values + shift) - function(values - shift)
        jacobian[:, place] /= 2 * steps[place]
    return jacobian
