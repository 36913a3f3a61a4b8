"""A fit of a `Recentred` problem in the printed parameters, and the reverse."""

from dataclasses import replace

import numpy as np

from lvmodels.core.origins import Recentred
from lvmodels.core.structure import Kind, arrow_table
from lvmodels.estimate.fit import Fit
from lvmodels.exceptions import warn

# Beyond this factor between a dispersion and its value among the data, its variance overflows.
_WIDEST_FACTOR = 1e150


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
    for number in np.flatnonzero(structure.of_kind(Kind.DISPERSION) & (fit.values > 0)):
        if not 1 / _WIDEST_FACTOR < values[number] / fit.values[number] < _WIDEST_FACTOR:
            warn(
                f"{structure.names[number]} is the value where the covariates of scale= are zero, "
                "which is too far from the data for floating point to hold it. The other estimates "
                "stand, but predictions need it: subtract a typical value from those covariates."
            )
    return replace(fit, values=values, jacobian=jacobian, boundary=tuple(sorted(boundary)))


def inner_fit(recentred: Recentred, fit: Fit) -> Fit:
    """The reverse of `printed_fit`, to the digits that the printed correlations hold."""
    if recentred.is_plain:
        return fit
    jacobian = recentred.inner_jacobian(fit.values, fit.jacobian)
    return replace(fit, values=recentred.inner(fit.values), jacobian=jacobian)
