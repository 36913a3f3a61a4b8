"""Rotating the estimates of a fit, with their derivatives."""

from dataclasses import replace

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.differences import COMPLEX_STEP, directional
from lvmodels.engine.fit import Fit
from lvmodels.results.item_analysis.items import Items
from lvmodels.results.rotation.methods import Method
from lvmodels.results.rotation.parameters import Exploratory
from lvmodels.results.rotation.solution import Rotation, rotate

# A change in a correlation that is more than rounding, for a unit step along a flat direction.
_ADRIFT = 1e-3


class Rotator:
    """Rotates on the standardised loadings of the items that the data determine.

    Others, such as an item that everyone passes, would steer it by arbitrary numbers.
    """

    def __init__(self, exploratory: Exploratory, items: Items, fit: Fit, flat: Floats) -> None:
        self._exploratory, self._items, self._fit = exploratory, items, fit
        self._steps = np.nan_to_num(fit.jacobian.T)
        row = {label: number for number, label in enumerate(items.labels)}
        self._rows = [row[label] for label in exploratory.labels]
        self.counted = np.ones(len(self._rows), dtype=bool)
        if flat.size:
            # An item's correlations with the others do not depend on the rotation.
            drift = directional(self._common_correlations, fit.values, flat.T @ self._steps)
            steady = np.median(np.linalg.norm(drift, axis=0), axis=1) < _ADRIFT
            if steady.sum() > len(exploratory.factors):
                self.counted = steady

    def rotation(self, values: Floats, method: Method) -> Rotation:
        if method.target is not None:
            method = replace(method, target=method.target[self.counted])
        return rotate(self.standardised(values[None])[0], method)

    def rotated_fit(self, rotation: Rotation) -> Fit:
        """The same maximum in rotated parameters.

        They get no derivatives, and so no standard errors, from a rotation that failed.
        """
        fit, exploratory, oblique = self._fit, self._exploratory, rotation.method.oblique
        changes = directional(self.standardised, fit.values, self._steps)
        matrices = rotation.matrix + 1j * COMPLEX_STEP * rotation.derivative(changes)
        jacobian = directional(
            lambda values: exploratory.turn(values, matrices, oblique), fit.values, self._steps
        ).T
        jacobian[: len(fit.values)][~np.isfinite(fit.jacobian)] = np.nan
        if not (rotation.converged and rotation.determined):
            jacobian[exploratory.loadings] = jacobian[exploratory.paths] = np.nan
            jacobian[len(fit.values) :] = np.nan
        values = exploratory.turn(fit.values, rotation.matrix, oblique)
        return replace(fit, values=values, jacobian=jacobian)

    def standardised(self, values: Floats) -> Floats:
        """(stack, counted items, factors): the loadings that a rotation acts on."""
        sds = np.sqrt(self._items.at(values).total)[:, self._rows, None]
        return (values[:, self._exploratory.loadings] / sds)[:, self.counted]

    def _common_correlations(self, values: Floats) -> Floats:
        loadings = self.standardised(values)
        return loadings @ loadings.swapaxes(1, 2)
