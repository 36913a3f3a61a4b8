"""Moving values to where the constraints hold and the model is defined."""

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.engine.linear_algebra import solve_scaled
from lvmodels.engine.parameters.jets import semidefinite_cholesky
from lvmodels.engine.parameters.roles import Roles, cut_gaps
from lvmodels.engine.structure import Kind, Structure, link_table

_ROUNDS = 400


def nearest_feasible(
    roles: Roles, values: Floats, held: Bools | None = None, insist: bool = False
) -> Floats:
    """Project in turn on the constraints and on the inside of the parameters' range.

    ``held`` parameters move only as far as they must. If no values are feasible, neither is the
    result, or with ``insist`` the constraints are refused.
    """
    structure, restrictions = roles.structure, roles.structure.restrictions
    matrix, moving = restrictions.matrix, np.isnan(restrictions.fixed)
    positive = structure.of_kind(Kind.SD, Kind.DISPERSION) & moving
    first, second, correlations = link_table(structure.correlations)
    tied = matrix[np.count_nonzero(matrix, axis=1) > 1].any(0)
    freedom = np.where(positive & (values > 0), values, 1 / roles.sizes if tied.any() else 1)
    mobility = freedom**2 if held is None else np.where(held, 1e-8, 1) * freedom**2
    normal = (matrix * mobility) @ matrix.T

    # Cuts that are all free come in order from the marginal fit.
    gaps = np.zeros((0, len(values)))
    if held is not None or matrix[:, structure.of_kind(Kind.CUT)].any():
        gaps = cut_gaps(roles.problem)
    movable = moving if held is None else moving & ~held

    for number, margin in enumerate(0.2 * 0.98 ** np.arange(_ROUNDS)):
        if tied.any():
            misfit = restrictions.constants - matrix @ values
            values = values + mobility * (solve_scaled(normal, misfit) @ matrix)
        values = restrictions.origin + restrictions.basis @ values[restrictions.free]
        correlation = structure.correlation_matrix(values)
        narrow = gaps[gaps @ values <= (margin / 2 if number else 0)]
        in_range = (values[positive] > 0).all() and not len(narrow)
        if in_range and np.isfinite(semidefinite_cholesky(correlation)).all():
            break
        if insist and number == _ROUNDS - 1:
            outside = positive & (values <= 0) | narrow.any(axis=0)
            raise _refusal(structure, outside if outside.any() else structure.of_kind(Kind.CORR))
        inside = np.where(positive, np.maximum(values, margin * freedom), values)
        spectrum, axes = np.linalg.eigh(correlation)
        inside[correlations] = (axes * np.maximum(spectrum, margin) @ axes.T)[first, second]
        pushes = narrow * movable
        inside += solve_scaled(pushes @ pushes.T, margin - narrow @ values) @ pushes
        values = np.where(movable, inside, values)
    return values


def _refusal(structure: Structure, outside: Bools) -> ValueError:
    matrix = structure.restrictions.matrix
    involved = np.flatnonzero(matrix[matrix[:, outside].any(axis=1)].any(axis=0))
    return ValueError(
        f"The constraints on {', '.join(structure.names[p] for p in involved)} contradict each "
        "other: no values that meet them have positive SDs, cuts in order and a valid correlation "
        "matrix. Change or remove one."
    )
