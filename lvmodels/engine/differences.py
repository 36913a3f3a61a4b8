"""Numerical derivatives: central differences, and the complex step for analytic functions."""

from collections.abc import Callable

import numpy as np

from lvmodels.arrays import Floats, Ints

COMPLEX_STEP = 1e-30


def directional(function: Callable[[Floats], Floats], values: Floats, changes: Floats) -> Floats:
    """The derivative of an analytic function along each of a stack of changes."""
    return function(values + 1j * COMPLEX_STEP * changes).imag / COMPLEX_STEP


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
