"""Coordinates in which the centring of structural covariates does not matter.

With ``eta = gamma w``, an intercept must cancel ``loading * gamma * mean(w)``. For a covariate such
as a year, that puts the maximum on a narrow curved ridge. Here the fixed effects take up whatever
the other parameters add along the fixed columns, which straightens it.
"""

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.objective import Objective
from lvmodels.engine.parameters.chart import Chart
from lvmodels.engine.parameters.charts import optimiser_chart
from lvmodels.engine.parameters.coefficients import Coefficients
from lvmodels.engine.prepare import Prepared
from lvmodels.engine.structure import Kind


def objective_about(prepared: Prepared, values: Floats) -> Objective:
    """The objective to climb from these values."""
    kind = _Centred if prepared.problem.structure.regressions else Objective
    return kind(prepared, optimiser_chart(prepared.original, values), values)


class _Centred(Objective):
    def __init__(self, prepared: Prepared, chart: Chart, values: Floats) -> None:
        super().__init__(prepared, chart, values, scaled=False)
        here, near = (self._map(False).at(self.origin + shift, 1) for shift in (0, 1e-3))
        others = ~prepared.problem.structure.of_kind(Kind.FIXED, Kind.CUT)
        linear = (here.jacobian == near.jacobian).all(axis=0)
        self._fixed = np.flatnonzero(linear & ~chart.jacobian(self.origin)[others].any(axis=0))
        self._at_origin = here.value
        weighted = self._in_predictor_units(np.eye(len(here.value)))
        columns = weighted @ here.jacobian[:, self._fixed]
        length = np.maximum(np.linalg.norm(columns, axis=0), 1e-300)
        #: (fixed coordinates, coefficients): the least-squares fit of a change by the fixed part.
        self._taken_up = np.linalg.pinv(columns / length, 1e-11) @ weighted / length[:, None]
        self.basis = self._scaling(here.jacobian @ self.tangent(self.origin))

    def theta(self, x: Floats) -> Floats:
        theta = super().theta(x)
        theta[self._fixed] = self.origin[self._fixed]
        added = self._map(False).at(theta, 0).value - self._at_origin
        theta[self._fixed] += self.basis[self._fixed] @ x - self._taken_up @ added
        return theta

    def tangent(self, theta: Floats) -> Floats:
        added = self._map(False).at(theta, 1).jacobian.copy()
        added[:, self._fixed] = 0
        tangent = self.basis.copy()
        tangent[self._fixed] -= self._taken_up @ added @ self.basis
        return tangent

    def bending(self, mapped: Coefficients, theta: Floats, score: Floats) -> Floats:
        pull = (score @ mapped.jacobian)[self._fixed] @ self._taken_up
        return mapped.curvature(score) - self._map(False).at(theta, 1).curvature(pull)
