"""Numerical derivatives: central differences, and the complex step for analytic functions."""

from collections.abc import Callable

from lvmodels.arrays import Floats

COMPLEX_STEP = 1e-30


def directional(function: Callable[[Floats], Floats], values: Floats, changes: Floats) -> Floats:
    """The derivative of an analytic function along each of a stack of changes."""
    return function(values + 1j * COMPLEX_STEP * changes).imag / COMPLEX_STEP
