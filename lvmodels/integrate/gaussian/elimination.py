"""Gaussian elimination of one unit's dimensions from a normal density, for many units at once.

With ``w = [1, *u]``, minus the log-density is ``w' Q w / 2``. The first ``outer`` components of
``w`` belong to the units that hold this one, and the rest are its own. Integrating out the last
component ``i`` gives its regression on those before it, and their Schur complement::

    w[i] = -Q[i, :i] @ w[:i] / Q[i, i] + z[i] / sqrt(Q[i, i]),    z[i] standard normal
    Q[:i, :i] -= outer(Q[i, :i], Q[i, :i]) / Q[i, i]

What is left for the outer components is added to the parent's ``Q``. A tree of units is therefore
solved from its leaves upwards, in time linear in the units.

``Q`` is (components, components, units). Only its lower triangle is read, and it is overwritten.
"""

from collections.abc import Callable

import numpy as np

from lvmodels.arrays import Floats


def eliminate(quadratic: Floats, outer: int, positive: Callable[[Floats], Floats]) -> Floats:
    """Leave the Schur complement in the outer block, and a regression in each own row.

    Such a row has its slopes, and on the diagonal the SD about them. ``positive`` gives the
    precision to use for a pivot ``Q[i, i]``. Returns the pivots as they were met: (own, units).
    """
    pivots = np.empty((len(quadratic) - outer, quadratic.shape[-1]))
    for i in reversed(range(outer, len(quadratic))):
        pivots[i - outer] = quadratic[i, i]
        variance = 1 / positive(quadratic[i, i])
        slopes = quadratic[i, :i] * -variance
        quadratic[:i, :i] += slopes[:, None] * quadratic[i, :i]
        quadratic[i, :i] = slopes
        np.sqrt(variance, out=quadratic[i, i])
    return pivots


def back_substitute(eliminated: Floats, outer: int) -> tuple[Floats, Floats]:
    """``centre`` and ``factor`` such that ``w[outer:] = centre @ w[:outer] + factor @ z``.

    They are views of ``eliminated``, shaped (own, outer, units) and (own, own, units). The factor
    is lower triangular.
    """
    for i in range(outer, len(eliminated)):
        eliminated[i, i + 1 :] = 0
        if i > outer:
            earlier = np.einsum("eu,esu->su", eliminated[i, outer:i], eliminated[outer:i, :i])
            eliminated[i, outer:i] = 0
            eliminated[i, :i] += earlier
    return eliminated[outer:, :outer], eliminated[outer:, outer:]
