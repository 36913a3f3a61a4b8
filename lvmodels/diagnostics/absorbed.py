"""Variances that the likelihood determines, but the restricted likelihood does not."""

from dataclasses import replace

import numpy as np

from lvmodels.core.structure import Kind
from lvmodels.design.design import Design
from lvmodels.estimate.fit import Fit
from lvmodels.estimate.restricted import is_restricted
from lvmodels.inference.estimate import Findings, moves_along
from lvmodels.text import listing

# With less curvature, the predictors are uncertain by a thousand times the response's SD.
_FLAT = 1e-6


def with_absorbed(design: Design, fit: Fit, findings: Findings) -> Findings:
    """The findings, with any random effects whose every pattern the fixed effects can make."""
    if not is_restricted(fit.options.terms) or findings.warnings or not fit.converged:
        return findings
    curvatures, axes = np.linalg.eigh(fit.information)
    flat, structure = axes[:, np.abs(curvatures) < _FLAT], design.problem.structure
    moving = np.flatnonzero(moves_along(fit.jacobian, flat) & structure.of_kind(Kind.SD))
    if not len(moving):
        return findings
    names = [structure.names[number] for number in moving]
    warning = (
        f"REML cannot estimate {listing(names)}: the fixed effects take up all the differences "
        "between those groups, so their standard errors are arbitrary too. Drop the random term, "
        "or the fixed effects that repeat it."
    )
    return replace(
        findings, flat=findings.flat if findings.flat.size else flat, warnings=(warning,)
    )
