"""Anchors that hardly measure their latent variable, and so set its scale badly."""

import numpy as np

from lvmodels.arrays import Bools
from lvmodels.core.problem import Problem
from lvmodels.core.roles import Roles
from lvmodels.core.weights import weight_scale
from lvmodels.diagnostics.identification.uncertainty import StandardErrors
from lvmodels.estimate.fit import Fit

# Every other loading is a ratio to the anchor's effect. Within this many standard errors of zero,
# such ratios are far from normal. Another item is better if it is so many times as far from zero.
_WEAK, _BETTER = 4.0, 2.0


def weak_anchors(problem: Problem, fit: Fit, undetermined: Bools) -> list[str]:
    """A note on each variable whose one fixed loading is weak, where another would do well."""
    structure, fixed = problem.structure, problem.structure.restrictions.fixed
    if not (
        fit.converged and any(v.sd >= 0 and np.isnan(fixed[v.sd]) for v in structure.variables)
    ):
        return []
    notes, loading_of, errors = [], Roles(problem).loading_of, None
    for number, variable in enumerate(structure.variables):
        anchors = np.flatnonzero((loading_of == number) & (np.abs(fixed) > 0))
        others = np.flatnonzero((loading_of == number) & np.isnan(fixed))
        if len(anchors) != 1 or not len(others) or variable.sd < 0:
            continue
        if not np.isnan(fixed[variable.sd]) or undetermined[variable.sd]:
            continue
        jacobian = np.nan_to_num(fit.jacobian, posinf=0, neginf=0)
        errors = errors or StandardErrors(fit.information / weight_scale(problem), jacobian)
        # Each loading times the SD, which does not depend on the anchor.
        loadings, sd = np.append(anchors, others), fit.values[variable.sd]
        gradients = sd * jacobian[loadings] + np.outer(fit.values[loadings], jacobian[variable.sd])
        z = np.abs(fit.values[loadings]) * sd / errors.of(gradients)
        if z[0] < _WEAK and z.max() > max(_WEAK, _BETTER * z[0]):
            anchor, best = (structure.parameters[k] for k in loadings[[0, z.argmax()]])
            notes.append(
                f"{anchor.item or anchor.name} is a weak anchor: it hardly measures "
                f"{variable.name} (z = {z[0]:.1f}), so the other loadings and their standard "
                f"errors are unstable. List {best.item or best.column} first, or fix the SD "
                "instead with identify='variance'."
            )
    return notes
