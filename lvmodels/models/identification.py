"""Identification before fitting, and the check that follows every fit."""

import numpy as np

from lvmodels.engine.fit import Fit
from lvmodels.models.core import ModelCore
from lvmodels.results.core import moves_along
from lvmodels.results.records import Findings

_FLAT = 1e-9
# However sharp other directions are, one with this much curvature is not flat.
_CURVED = 1e-3


class IdentificationMixin(ModelCore):
    def _examine(self, fit: Fit) -> Findings:
        structure = self._design.problem.structure
        curvatures, directions = np.linalg.eigh(np.nan_to_num(fit.information))
        flat = directions[:, curvatures <= min(_FLAT * curvatures.max(initial=0), _CURVED)]
        # A variable that does not vary has no correlations.
        undefined = [
            link.parameter
            for link in structure.correlations
            if any(structure.variables[end].sd in fit.boundary for end in link[:2])
            and np.isnan(structure.restrictions.fixed[link.parameter])
        ]
        moving = moves_along(fit.jacobian, flat)
        moving[[*fit.boundary, *undefined]] = False
        warnings = list(self._design.cautions)
        if moving.any() and fit.converged:
            names = ", ".join(structure.names[number] for number in np.flatnonzero(moving))
            warnings.append(f"The model is underidentified: the data do not determine {names}.")
        return Findings(flat, tuple(undefined), tuple(warnings))
