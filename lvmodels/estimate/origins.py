"""A fit of a `Recentred` problem in the printed parameters, and the reverse."""

from dataclasses import replace

import numpy as np

from lvmodels.core.origins import Recentred
from lvmodels.core.structure import Kind, arrow_table
from lvmodels.estimate.fit import Fit
from lvmodels.exceptions import warn

# The square of a smaller value, or of its inverse, is out of range.
_LEAST_VALUE = 1e-150


def printed_fit(recentred: Recentred, fit: Fit) -> Fit:
    """The optimiser's coordinates stay, so only the values and their Jacobian change."""
    if recentred.is_plain:
        return fit
    structure, values = recentred.problem.structure, recentred.printed(fit.values)
    jacobian = recentred.printed_jacobian(fit.values, fit.jacobian)
    boundary = set(fit.boundary)
    first, second, correlations = arrow_table(structure.correlations)
    for number, variable in enumerate(structure.variables):
        if variable.sd in boundary and values[variable.sd] > 0 and fit.values[variable.sd] == 0:
            # What does not vary among the data varies at the origin, in step with a slope.
            own = np.flatnonzero(
                (np.minimum(first, second) == number) & (values[correlations] != 0)
            )
            boundary = boundary - {variable.sd} | set(correlations[own].tolist())
    held = (np.abs(values) > _LEAST_VALUE) & (np.abs(values) < 1 / _LEAST_VALUE) | (fit.values == 0)
    scaled = [
        one for one in recentred.shifts if structure.of_kind(Kind.SCALE)[one.source.parameter]
    ]
    if lost := [taker for one in scaled for taker in one.takers if not held[taker]]:
        warn(
            f"{structure.names[lost[0]]} is reported where the covariates of scale= are zero, too "
            "far from the data for floating point to hold it. The log-likelihood and the effects "
            "on the scale stand, but predictions do not. Subtract a typical value from those "
            "covariates."
        )
    fit = replace(fit, correlation_root=recentred.correlation_root(fit.values))
    return replace(fit, values=values, jacobian=jacobian, boundary=tuple(sorted(boundary)))


def inner_fit(recentred: Recentred, fit: Fit) -> Fit:
    """The reverse of `printed_fit`, to the digits that the printed correlations hold."""
    if recentred.is_plain:
        return fit
    jacobian = recentred.inner_jacobian(fit.values, fit.jacobian)
    return replace(fit, values=recentred.inner(fit.values), jacobian=jacobian)
