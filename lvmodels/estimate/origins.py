"""A fit of a `Recentred` problem in the printed parameters, and the reverse."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.origins import Recentred
from lvmodels.core.recentring import centring_advice
from lvmodels.core.structure import Kind, Structure, arrow_table
from lvmodels.estimate.fit import Fit

# The square of a smaller value, or of its inverse, is out of range.
_LEAST_VALUE = 1e-150
# A correlation this near 1 or -1 holds few digits of its distance.
_FEW_DIGITS = 1e-11
# Its last digit, and the least distance that a Cholesky factor does not take for zero.
_LAST_DIGIT, _LEAST_SHOWN = 1.2e-16, 7e-16
# What those may do to the log-likelihood.
_MOST_CHANGE = 0.05


def printed_fit(recentred: Recentred, fit: Fit) -> Fit:
    """The optimiser's coordinates stay, so only the values and their Jacobian change."""
    if recentred.is_plain:
        return fit
    structure, values = recentred.problem.structure, recentred.printed(fit.values)
    _check_range(recentred, fit.values, values)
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
    fit = replace(fit, correlation_root=recentred.correlation_root(fit.values))
    return replace(fit, values=values, jacobian=jacobian, boundary=tuple(sorted(boundary)))


def _check_range(recentred: Recentred, inner: Floats, values: Floats) -> None:
    """An effect on the scale compounds all the way from the data to the origin."""
    structure = recentred.problem.structure
    held = (np.abs(values) > _LEAST_VALUE) & (np.abs(values) < 1 / _LEAST_VALUE) | (inner == 0)
    for shift in recentred.shifts:
        effect, lost = structure.parameters[shift.source.parameter], ~held[shift.takers]
        if effect.kind is Kind.SCALE and lost.any():
            raise ValueError(
                f"{structure.names[shift.takers[lost][0]]} is its value where the column of "
                f"{effect.name} is zero, and that is too far from the data for floating point to "
                f"hold it. {centring_advice(effect.column)}"
            )


def check_digits(structure: Structure, values: Floats, loglike: Callable[[Floats], float]) -> None:
    """Refuse printed values whose likelihood hangs on the rounding of a correlation."""
    free = structure.of_kind(Kind.CORR) & np.isnan(structure.restrictions.fixed)
    rounded = np.flatnonzero(free & (np.abs(1 - np.abs(values)) < _FEW_DIGITS))
    if not len(rounded):
        return
    nudge = _LEAST_SHOWN if (1 - np.abs(values[rounded])).min() < _LEAST_SHOWN else _LAST_DIGIT
    change = loglike(values * (1 - nudge * free)) - loglike(values)
    if abs(change) > _MOST_CHANGE:
        correlation = structure.parameters[rounded[0]]
        slope = structure.variables[max(correlation.variables)]
        raise ValueError(
            f"The likelihood depends on more digits of {correlation.name} than floating point "
            f"holds, since the column of {slope.name} is so far from zero. "
            + centring_advice(structure.parameters[slope.sd].column)
        )


def inner_fit(recentred: Recentred, fit: Fit) -> Fit:
    """The reverse of `printed_fit`, to the digits that the printed correlations hold."""
    if recentred.is_plain:
        return fit
    jacobian = recentred.inner_jacobian(fit.values, fit.jacobian)
    return replace(fit, values=recentred.inner(fit.values), jacobian=jacobian)
