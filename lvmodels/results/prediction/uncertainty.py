"""The delta method for predictions."""

from functools import cached_property

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.structure import Kind
from lvmodels.results.core import FLAT_SHARE, ResultsCore, moves_along


class Uncertainty:
    """Standard errors of functions of some entries, whose ``jacobian`` is by `params`.

    A dispersion or probability on the boundary is held there. A function that changes along a
    direction which the data do not determine gets NaN; one that merely involves such parameters
    does not.
    """

    def __init__(self, results: ResultsCore, jacobian: Floats) -> None:
        fit, estimated = results._fit, results._listing.estimated
        chart = fit.jacobian[estimated]
        # The chart is smooth through an SD of zero or singular correlations. Holding one of those
        # would drop the part of a change that cancels what the others do.
        smooth = results._listing.of_kind(Kind.SD, Kind.CORR)[estimated]
        held = np.isin(estimated, fit.boundary) & ~(smooth & np.isfinite(chart).all(axis=1))
        unknown = np.isin(estimated, results._findings.undetermined) & ~np.isin(
            estimated, fit.boundary
        )
        unknown &= ~moves_along(chart, results._findings.flat)
        unknown |= ~np.isfinite(chart).all(axis=1)
        self._unknown = jacobian[:, unknown & ~held]
        self._slope = jacobian @ np.where((held | unknown)[:, None], 0, chart)
        self._flat = self._slope @ results._findings.flat
        self._covariance = self._slope @ results._covariance @ self._slope.T

    def errors(self, gradient: Floats) -> Floats:
        """(..., functions) from gradients shaped (..., entries, functions)."""
        variance = _quadratic(self._covariance, gradient)
        if self._unknown.any():
            variance[(self._unknown.T @ gradient).any(axis=-2)] = np.nan
        if self._flat.any():
            along = np.square(self._flat.T @ gradient).sum(axis=-2)
            variance[along > FLAT_SHARE**2 * _quadratic(self._gram, gradient)] = np.nan
        return np.sqrt(np.maximum(variance, 0))

    @cached_property
    def _gram(self) -> Floats:
        return self._slope @ self._slope.T


def derived_errors(results: ResultsCore, gradients: Floats) -> Floats:
    """The standard errors of functions with these (functions, params) gradients."""
    return Uncertainty(results, np.eye(gradients.shape[1])).errors(gradients.T)


def _quadratic(matrix: Floats, gradient: Floats) -> Floats:
    return np.einsum("...en,...en->...n", matrix @ gradient, gradient)
