"""Starting values for the correlation of errors."""

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.problem import Problem
from lvmodels.core.residual import Form
from lvmodels.core.subjects import joined, normal_predictors

# The correlation of neighbours where latent variables hide it, and the range of a start. It keeps
# clear of 0, where a power of it has no slope.
_BESIDE_LATENT, _LEAST, _MOST = 0.3, 0.1, 0.95
# A printed correlation between these holds the rate of decay to six digits.
_LEAST_RHO, _MOST_RHO = 1e-200, 1 - 1e-10


def with_error_correlations(
    problem: Problem, values: Floats, rng: np.random.Generator | None = None
) -> Floats:
    """Correlations that fall off from that of neighbours, or with ``rng`` from a random one."""
    residual = problem.structure.residual
    if residual is None:
        return values
    unit, occasion = joined(problem, "unit"), joined(problem, "occasion")
    order = np.lexsort((occasion, unit))
    together = np.diff(unit[order]) == 0
    first, second = order[:-1][together], order[1:][together]
    if rng is not None:
        near = rng.uniform(_LEAST, _MOST)
    elif problem.structure.variables or not len(first):
        near = _BESIDE_LATENT * (residual.form in (Form.POWER, Form.DECAY))
    else:
        means, sigma = normal_predictors(problem, values)
        errors = (joined(problem, "y") - means[:, 0]) / sigma
        near = errors[first] @ errors[second] / np.linalg.norm(errors[first])
        near = np.clip(np.nan_to_num(near / np.linalg.norm(errors[second])), _LEAST, _MOST)
    gap = np.median(occasion[second] - occasion[first]) if len(first) else 1.0
    values, rho = values.copy(), near if residual.form is Form.EQUAL else near ** (1 / gap)
    if residual.form is Form.DECAY and not _LEAST_RHO < rho < _MOST_RHO:
        raise ValueError(
            f"The times of residual= are typically {gap:.3g} apart, so the correlation at a "
            "distance of 1 is too near 0 or 1 for floating point. Measure time in other units."
        )
    if residual.table is None:
        values[residual.parameters] = rho
    else:
        a, b = np.nonzero(residual.table >= 0)
        values[residual.parameters[residual.table[a, b]]] = rho ** np.abs(a - b)
    return values
