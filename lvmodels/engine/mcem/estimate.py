"""The estimate that the last iterates give: their average, with SDs near zero set there."""

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.engine.mcem.surface import Curvature, Reading
from lvmodels.engine.objective import Objective

# An SD this small is tried at zero, and stays there if that loses this little log-likelihood.
_NEAR, _NEAR_IN_SE = 0.1, 0.5
_MOST_LOSS = 0.02


class Estimate:
    """The optimiser's coordinates hold rotation and signs still, so they can be averaged."""

    def __init__(self, objective: Objective, points: Floats, curvature: Curvature) -> None:
        chart, structure = objective.chart, objective.chart.structure
        self._objective = objective
        self._moves = np.linalg.inv(objective.basis)  # by a unit of each of the chart's coordinates
        sds = np.array([variable.sd for variable in structure.variables])
        is_sd = np.isin(chart.coordinates, np.setdiff1d(sds, chart.positive))
        # The sign of an SD means nothing unless a correlation shares it.
        unsigned = is_sd & ~np.isin(chart.coordinates, sds[structure.correlated.sum(axis=1) > 1])
        thetas = objective.origin + np.asarray(points) @ objective.basis.T
        thetas = np.where(unsigned, np.copysign(thetas, thetas[-1]), thetas)
        self._theta = thetas.mean(axis=0)
        deviations = (thetas - self._theta) @ self._moves.T
        #: The covariance of the iterates.
        self.scatter = deviations.T @ deviations / max(len(points) - 1, 1)
        self._zero: Bools = (
            is_sd
            & (np.abs(self._bending(curvature)) < _NEAR_IN_SE**2)
            & (np.linalg.norm(self._moves * self._theta, axis=0) < _NEAR)
        )

    @property
    def x(self) -> Floats:
        return self._moves @ (self._theta * ~self._zero - self._objective.origin)

    def release(self, reading: Reading) -> bool:
        """Give back the SDs that this E-step at `x` shows to be worth it; True if there are any."""
        costly = self._zero.copy()
        if reading.curvature is not None:
            # About zero the log-likelihood is a quadratic in the variance.
            slope = reading.score @ self._moves * self._theta
            costly &= slope / 2 - self._bending(reading.curvature) / 4 > _MOST_LOSS
        self._zero &= ~costly
        return bool(costly.any())

    def apart(self, matrix: Floats) -> Floats:
        """Information with each SD of zero on its own, as symmetry has it but for error."""
        own, zero = self._moves.T @ matrix @ self._moves, self._zero
        own = own * np.outer(~zero, ~zero) + np.diag(zero * np.abs(np.diag(own)))
        return self._objective.basis.T @ own @ self._objective.basis

    def _bending(self, curvature: Curvature) -> Floats:
        stiffness = np.einsum("xk,xk->k", self._moves, curvature.spread.observed @ self._moves)
        return stiffness * self._theta**2
