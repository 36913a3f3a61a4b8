"""What known variances say of the differences between studies: Cochran's Q, and the basis of I²."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from lvmodels.core.weights import observation_weights
from lvmodels.design.design import Design


class Heterogeneity(NamedTuple):
    """About the weighted least-squares fit of the fixed effects."""

    q: float
    df: float
    typical_variance: float  # of an error, as Higgins and Thompson (2002) define it


def heterogeneity(design: Design) -> Heterogeneity | None:
    """None unless the fitted rows have independent errors of known variance, and some to spare."""
    spec, problem = design.spec, design.problem
    if spec.known_variance is None or spec.residual or spec.sampling_weights:
        return None
    sources = [(k, one) for k, one in enumerate(design.sources) if one.response >= 0]
    parts = []
    for number, source in sources:
        section = problem.sections[number]
        row = slice(None) if section.row is None else section.row
        offset, log_sigma = (
            np.zeros(len(one.design))[row] if one.offset is None else one.offset[row]
            for one in section.predictors
        )
        counts = observation_weights(problem, section)
        parts.append([source.rows, section.y - offset, np.exp(-2 * log_sigma), counts])
    rows, y, precision, counts = np.hstack(parts)
    root = np.sqrt(precision * counts)
    weighted = design.exog.to_numpy()[design.used.searchsorted(rows)] * root[:, None]
    basis = linalg.orth(weighted / linalg.norm(weighted, axis=0))
    if (df := counts.sum() - basis.shape[1]) <= 0:
        return None
    residuals = y * root - basis @ (basis.T @ (y * root))
    trace = precision @ (counts - np.square(basis).sum(axis=1))
    return Heterogeneity(residuals @ residuals, df, df / trace)
