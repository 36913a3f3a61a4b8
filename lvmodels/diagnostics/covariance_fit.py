"""The test of Gaussian items against free means and covariances."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats
from lvmodels.diagnostics.design_effects import (
    Sandwich,
    effect_by_difference,
    views_with_clusters,
)
from lvmodels.diagnostics.fit_indices import FitTest, root_mean_square, tests_report, upper_tail
from lvmodels.diagnostics.latent_responses import LatentResponses
from lvmodels.diagnostics.observations import Observations
from lvmodels.display.tables import Report
from lvmodels.inference.estimate import Estimate
from lvmodels.inference.groups import by_group
from lvmodels.inference.moments import sds_and_corr

# A variance of a smaller share of the item's is an estimate of zero, and has no correlations.
_NO_VARIANCE = 1e-5


class _Benchmark(NamedTuple):
    """The saturated or the independence model."""

    loglike: float
    k_params: int
    effects: float  # the sum of its parameters' design effects
    covs: Floats  # (groups, levels, items, items)


class CovarianceFit(FitTest):
    """Implied against observed means and covariances. See `LatentResults.gof`.

    Attributes
    ----------
    g2 : float
        The chi-square statistic: twice the shortfall in log-likelihood from the saturated model,
        in which each item has its own regression on every covariate and covariances are free.
    df : int
        The saturated model's parameters less the identified ones of this model.
    scaling : float
        The design effect by which ``g2`` has been divided; 1 without a sandwich.
    residuals : DataFrame
        The saturated model's covariances less this model's, divided by the saturated model's SDs.
        Both are conditional on the covariates. With clusters they are differences of correlations,
        level by level. The index has an outer level for any groups, and for any levels.
    """

    def __init__(self, estimate: Estimate, rank: int, sandwich: Sandwich | None = None) -> None:
        design, scale = estimate.model_design, sandwich.weight_scale if sandwich else 1.0
        clustered = len(design.groupings) > 1
        saturated, baseline = _benchmarks(estimate, sandwich)
        self.df, self._sandwich = saturated.k_params - rank, sandwich
        self._baseline_df = saturated.k_params - baseline.k_params
        self.scaling = baseline_scaling = 1.0
        if sandwich is not None:
            every, count = saturated.effects, saturated.k_params
            self.scaling = effect_by_difference(every, sandwich.model_effects, self.df, count)
            baseline_scaling = effect_by_difference(
                every, baseline.effects, self._baseline_df, count
            )
        self.g2 = max(0.0, 2 * (saturated.loglike - estimate.llf / scale)) / self.scaling
        self._baseline_misfit = (
            2 * (saturated.loglike - baseline.loglike) - baseline_scaling * self._baseline_df
        )
        self._sizes = np.array([view.nobs for view, _ in views_with_clusters(estimate)])
        self._incomplete = design.missing_cells > 0

        self._residuals = _residuals(saturated.covs, _implied(estimate))
        labels = [response.label for response in design.responses]
        outer = {design.spec.by: list(by_group(estimate))} if design.spec.by else {}
        if clustered:
            outer["level"] = [one.name or "within" for one in design.groupings]
        index = pd.MultiIndex.from_product([*outer.values(), labels], names=[*outer, None])
        stacked = self._residuals.reshape(-1, len(labels))
        self.residuals = pd.DataFrame(stacked, index if outer else labels, labels, copy=True)

    @property
    def pvalue(self) -> float:
        """Of `g2`; NaN without degrees of freedom."""
        return upper_tail(self.g2, self.df)

    @property
    def srmr(self) -> float:
        """The root mean square of `residuals`, on and below the diagonal.

        As in lavaan, it is summed over levels, and averaged over groups by their sizes.
        """
        lower = self._residuals[..., *np.tril_indices(self._residuals.shape[-1])]
        by_level = np.apply_along_axis(root_mean_square, -1, lower)
        return float(np.average(np.nansum(by_level, axis=1), weights=self._sizes))

    @property
    def notes(self) -> list[str]:
        """What to bear in mind when reading `pvalue`."""
        if self.df <= 0:
            return [
                "The model has a parameter for every mean and covariance, so nothing is tested."
            ]
        missing = ", and the missing answers to be missing at random" * self._incomplete
        taken = "normal" if self._sandwich is None else "of any distribution"
        scaled = self._scaling_notes("The chi-square is", self.scaling)
        return [*scaled, f"The test takes the items to be {taken}{missing}."]

    def summary(self) -> Report:
        """The test, the indices of fit and the notes."""
        indices = self._index_notes() * (self.df > 0)
        return tests_report({"Chi-square": (self.g2, self.df)}, indices + self.notes)

    @property
    def _misfits(self) -> tuple[tuple[float, int], tuple[float, int]]:
        misfit = self.scaling * (self.g2 - self.df)
        return (misfit, self.df), (self._baseline_misfit, self._baseline_df)

    @property
    def _rmsea_basis(self) -> tuple[float, int, float]:
        # Steiger (1998): with groups, the misfit is that of the average one.
        return self.g2, self.df, float(self._sizes.mean()) / self.scaling


def _benchmarks(estimate: Estimate, sandwich: Sandwich | None) -> list[_Benchmark]:
    from lvmodels.diagnostics.saturated_levels import ClusteredItems
    from lvmodels.diagnostics.saturated_normal import GaussianItems

    views, scale = views_with_clusters(estimate), sandwich.weight_scale if sandwich else 1.0
    kind = ClusteredItems if len(estimate.design.groupings) > 1 else GaussianItems
    answers = [kind(view.design, scale) for view, _ in views]
    benchmarks = []
    for fits in [one.saturated() for one in answers], [one.independent() for one in answers]:
        pairs = zip(fits, views, strict=True)
        effects = (
            sum(fit.summed_effects(sandwich, own) for fit, (_, own) in pairs) if sandwich else 0
        )
        loglike, k_params = sum(fit.loglike for fit in fits), sum(fit.k_params for fit in fits)
        shape = len(fits), len(estimate.design.groupings), *[len(estimate.design.responses)] * 2
        covs = np.full(shape, np.nan)
        for own, items, fit in zip(covs, answers, fits, strict=True):
            own[:, *np.ix_(items.asked, items.asked)] = fit.covs
        benchmarks.append(_Benchmark(loglike, k_params, effects, covs))
    return benchmarks


def _implied(estimate: Estimate) -> Floats:
    """(groups, levels, items, items): the covariances given the covariates."""
    covs = []
    for view, _ in views_with_clusters(estimate):
        responses = LatentResponses(Observations(view.design))
        _, ((parts,),), ((sd,),) = responses.at(view.values)
        np.fill_diagonal(parts[-1], 1 - np.einsum("lii->i", parts[:-1]))  # with the errors
        covs.append(parts * np.outer(sd, sd))
    return np.array(covs)


def _residuals(saturated: Floats, implied: Floats) -> Floats:
    variances = np.diagonal(saturated, axis1=-2, axis2=-1)
    sds = np.sqrt(np.where(variances > _NO_VARIANCE * variances[:, -1:], variances, np.nan))
    unit = sds[..., None] * sds[..., None, :]
    if saturated.shape[1] == 1:
        return (saturated - implied) / unit
    return saturated / unit - sds_and_corr(implied)[1]
