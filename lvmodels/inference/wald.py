"""The delta method, and the tests and intervals that rest on a standard error."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.polynomial import Chebyshev
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from lvmodels.arrays import Floats
from lvmodels.core.structure import Kind
from lvmodels.families import Range
from lvmodels.inference.estimate import FLAT_SHARE, Estimate, cached, moves_along
from lvmodels.inference.reference import AS_NORMAL

# The lowest and highest that a quantity can be. Each may also be an array, by quantity.
Bounds = tuple[Any, Any]
REAL, POSITIVE = Range.REAL.value, Range.POSITIVE.value
PROPORTION, CORRELATION = Range.PROPORTION.value, Range.CORRELATION.value

# A variance this small a share of its terms is what rounding leaves when they cancel.
CANCELLED = 1e-14
# A parameter with a smaller share of a function's standard error is in it only by rounding.
_INVOLVED = 1e-7
# For this many quantiles of t, a polynomial of this degree gives nine digits far sooner.
_MANY, _DEGREE = 2000, 20


def critical_value(alpha: float, df: Any = np.inf) -> Any:
    """The quantile for a two-sided interval: Student's, or the normal's at infinite ``df``."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha={alpha!r} must lie between 0 and 1; 0.05 gives 95% intervals.")
    if np.isinf(df).all():
        return -float(ndtri(alpha / 2))
    if np.size(df) < _MANY or np.min(df) < 1 or np.isnan(df).any():
        return -stdtrit(_finite(df), alpha / 2)
    # The quantile is costly, and its logarithm is very smooth in 1 / df.
    curve = Chebyshev.interpolate(
        lambda x: np.log(-stdtrit(1 / x, alpha / 2)), _DEGREE, (0, 1 / _finite(np.min(df)))
    )
    return np.exp(curve(1 / df))


def _finite(df: Any) -> Any:
    return np.minimum(df, AS_NORMAL)


@dataclass(frozen=True, eq=False)
class Wald:
    """Quantities with their standard errors, reference distribution and range."""

    estimates: Floats
    errors: Floats
    df: Any = np.inf  # from `DeltaMethod.degrees_of_freedom`
    bounds: Bounds = REAL

    @property
    def statistics(self) -> Floats:
        """For the hypothesis of zero; NaN where that is the edge of the range."""
        with np.errstate(all="ignore"):
            return np.where(np.equal(self.bounds[0], 0), np.nan, self.estimates / self.errors)

    @property
    def pvalues(self) -> Floats:
        """Two-sided."""
        below = -np.abs(self.statistics)
        return 2 * (ndtr(below) if np.isinf(self.df).all() else stdtr(_finite(self.df), below))

    @np.errstate(all="ignore")
    def intervals(self, alpha: float = 0.05) -> Floats:
        """(..., 2) limits that stay in range.

        They are symmetric in x, in log(x - low), or in log((x - low) / (high - x)), which is the
        logit of a proportion and twice Fisher's z of a correlation.
        """
        value, low, high = (np.asarray(x, float)[..., None] for x in (self.estimates, *self.bounds))
        reach = np.multiply.outer(self.errors * critical_value(alpha, self.df), [-1, 1])
        above, below = value - low, high - value
        odds_against = below / above * np.exp(-reach / above - reach / below)
        return np.select(
            [np.isinf(low), np.isinf(high)],
            [value + reach, low + above * np.exp(reach / above)],
            low + (high - low) / (1 + odds_against),
        )

    def table(self, index: Any, alpha: float = 0.05) -> pd.DataFrame:
        return estimate_table(index, self.estimates, self.errors, self.intervals(alpha))


def estimate_table(index: Any, estimates: Floats, errors: Floats, limits: Floats) -> pd.DataFrame:
    """The layout that every table of derived quantities shares."""
    return pd.DataFrame(
        np.column_stack([estimates, errors, limits]),
        index=index,
        columns=["estimate", "std err", "ci_lower", "ci_upper"],
    )


class DeltaMethod:
    """The uncertainty of functions of some entries, which are themselves functions of the values.

    With ``J`` the entries' derivatives by the optimiser's coordinates and ``C`` the covariance of
    those, a function with gradient ``g`` has the variance ``g' J C J' g``. A dispersion or
    probability on the boundary is held there. A function that changes along a direction which the
    data do not determine gets NaN; one that merely involves such parameters does not.

    Parameters
    ----------
    estimate : Estimate
    jacobian : ndarray, optional
        (entries, values). By default the entries are the values.
    """

    def __init__(self, estimate: Estimate, jacobian: Floats | None = None) -> None:
        fit, flat = estimate.fit, estimate.findings.flat
        estimated = estimate.parameters.estimated
        jacobian = (np.eye(len(fit.values)) if jacobian is None else jacobian)[:, estimated]
        slopes = fit.jacobian[estimated]
        finite, at_edge = np.isfinite(slopes).all(axis=1), np.isin(estimated, fit.boundary)
        # The optimiser's coordinates pass smoothly through an SD of zero or singular correlations.
        # Holding one of those would drop the part of a change that cancels what the others do.
        smooth = estimate.parameters.params_of_kind(Kind.SD, Kind.CORR) & finite
        held = at_edge & ~smooth
        unknown = estimate.undetermined[estimated] & ~at_edge & ~moves_along(slopes, flat)
        self._unknown = jacobian[:, unknown]
        self._slopes = jacobian @ np.where((held | unknown)[:, None], 0, slopes)
        self._flat = self._slopes @ flat
        self._of_coordinates, self._reference = estimate.covariance, estimate.reference
        self._estimate, self._jacobian = estimate, jacobian

    def errors(self, gradients: Floats) -> Floats:
        """(..., functions) from gradients shaped (..., entries, functions)."""
        lengths, covariance = self._factored
        changes = lengths @ gradients
        variances = _quadratic(covariance, changes)
        if (variances < 0).any():  # by rounding, or short of a maximum
            terms = _quadratic(np.abs(covariance), np.abs(changes))
            variances[variances < -CANCELLED * terms] = np.nan
        if self._unknown.any():
            variances[(self._unknown.T @ gradients).any(axis=-2)] = np.nan
        if self._flat.any():
            along = np.square(self._flat.T @ gradients).sum(axis=-2)
            variances[along > FLAT_SHARE**2 * np.square(changes).sum(axis=-2)] = np.nan
        return np.sqrt(np.maximum(variances, 0))

    def degrees_of_freedom(self, gradients: Floats, joint: bool = False) -> Any:
        """Of the t distribution to which each function is referred; infinity gives the normal.

        Every test and interval asks here, with gradients shaped as for `errors`.
        """
        reference = self._reference
        if joint:
            return self.joint_reference(gradients)[0]
        if reference.fixed.size:
            return reference.satterthwaite(*self._whitened(gradients))
        if not len(reference.by_parameter):
            return reference.df
        df, shares = self._counted
        parts = np.abs(shares @ gradients)
        involved = parts > _INVOLVED * parts.max(axis=-2, keepdims=True, initial=0)
        return np.where(involved, df[:, None], np.inf).min(axis=-2, initial=np.inf)

    def joint_reference(self, gradients: Floats) -> tuple[float, float]:
        """For (entries, functions) gradients: ``scale * chi2 / rank`` is F on ``(rank, df)``.

        Returns ``(df, scale)``. Infinity gives the chi-squared.
        """
        if self._reference.fixed.size:
            return self._reference.joint(*self._whitened(gradients))
        return float(np.min(self.degrees_of_freedom(gradients), initial=np.inf)), 1.0

    def _whitened(self, gradients: Floats) -> tuple[Floats, Floats]:
        fixed, others = self._slopes @ self._reference.fixed, self._slopes @ self._reference.others
        return fixed.T @ gradients, others.T @ gradients

    @cached_property
    def _counted(self) -> tuple[Floats, Floats]:
        """The `params` that have degrees of freedom: those, and their effects on the entries."""
        estimated, df = self._estimate.parameters.estimated, self._reference.by_parameter
        own = np.isin(estimated, np.flatnonzero(np.isfinite(df)))
        errors = np.nan_to_num(np.sqrt(np.diag(self._estimate.cov_params)), nan=1.0)
        return df[estimated[own]], (self._jacobian * errors).T[own]

    @cached_property
    def _factored(self) -> tuple[Floats, Floats]:
        """``R`` and ``Q' C Q``, with ``J' = Q R``: terms then cancel before they are squared."""
        if self._slopes.shape[0] >= self._slopes.shape[1]:
            return self._slopes.T, self._of_coordinates
        axes, lengths = np.linalg.qr(self._slopes.T)
        return lengths, axes.T @ self._of_coordinates @ axes


@cached
def delta_of_values(estimate: Estimate) -> DeltaMethod:
    return DeltaMethod(estimate)


def standard_errors(estimate: Estimate, gradients: Floats) -> Floats:
    """Of functions with these (functions, values) gradients."""
    return delta_of_values(estimate).errors(gradients.T)


def wald(estimate: Estimate, quantities: Floats, gradients: Floats, bounds: Bounds = REAL) -> Wald:
    """Functions of the estimate, from their values and (functions, values) gradients."""
    delta = delta_of_values(estimate)
    errors, df = delta.errors(gradients.T), delta.degrees_of_freedom(gradients.T)
    return Wald(quantities, errors, df, bounds)


@dataclass(frozen=True, eq=False, kw_only=True)
class _WaldOfParams(Wald):
    estimate: Estimate

    def intervals(self, alpha: float = 0.05) -> Floats:
        from lvmodels.inference.small_sds import with_small_sds

        limits = with_small_sds(self.estimate, super().intervals(alpha), alpha)
        shown = self.estimate.parameters
        for number, *ends in shown.prior_ends:
            own = shown.estimated == number
            limits[own] = limits[own].clip(*ends)
        return limits


@cached
def wald_of_params(estimate: Estimate) -> Wald:
    """`params` themselves. One on the boundary has no standard error."""
    shown = estimate.parameters
    gradients = np.eye(len(shown.names))[:, shown.estimated]
    df = delta_of_values(estimate).degrees_of_freedom(gradients)
    return _WaldOfParams(
        estimate.values[shown.estimated],
        np.sqrt(np.diag(estimate.cov_params)),
        np.full(len(shown.estimated), df),
        shown.bounds,
        estimate=estimate,
    )


def summary_frame(estimate: Estimate, alpha: float = 0.05) -> pd.DataFrame:
    """The table of estimates, with a row for each of `params`.

    Returns
    -------
    DataFrame
        ``estimate``, ``std err``, ``ci_lower``, ``ci_upper``, ``df``, ``statistic`` and ``pvalue``.
    """
    found = wald_of_params(estimate)
    table = found.table(estimate.parameters.index, alpha)
    return table.assign(df=found.df, statistic=found.statistics, pvalue=found.pvalues)


def _quadratic(matrix: Floats, gradients: Floats) -> Floats:
    return np.einsum("...en,...en->...n", matrix @ gradients, gradients)
