"""The test of Gaussian items against free means and covariances."""

import numpy as np
import pandas as pd

from lvmodels.design.design import Design
from lvmodels.diagnostics.design_effects import Sandwich, effect_by_difference
from lvmodels.diagnostics.fit_indices import FitTest, root_mean_square, tests_report, upper_tail
from lvmodels.diagnostics.latent_responses import LatentResponses
from lvmodels.diagnostics.observations import Observations
from lvmodels.display.tables import Report
from lvmodels.estimate.fit import Fit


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
        Both are conditional on the covariates.
    """

    def __init__(
        self, design: Design, fit: Fit, rank: int, sandwich: Sandwich | None = None
    ) -> None:
        from lvmodels.diagnostics.saturated_normal import GaussianItems

        answers = GaussianItems(design)
        saturated, baseline = answers.saturated(), answers.independent()
        self.df, self._sandwich = saturated.k_params - rank, sandwich
        self._baseline_df = saturated.k_params - baseline.k_params
        self.scaling = baseline_scaling = 1.0
        if sandwich is not None:
            every, count = saturated.summed_effects(sandwich), saturated.k_params
            self.scaling = effect_by_difference(every, sandwich.model_effects, self.df, count)
            baseline_scaling = effect_by_difference(
                every, baseline.summed_effects(sandwich), self._baseline_df, count
            )
        self.g2 = max(0.0, 2 * (saturated.loglike - fit.loglike)) / self.scaling
        self._baseline_misfit = (
            2 * (saturated.loglike - baseline.loglike) - baseline_scaling * self._baseline_df
        )
        self._size, self._incomplete = float(answers.weight.sum()), not answers.seen.all()

        responses = LatentResponses(Observations(design))
        _, (parts,), ((sd,),) = responses.at(fit.values)
        implied = responses.correlations(parts, together=True)[0] * np.outer(sd, sd)
        unit = np.sqrt(np.diag(saturated.cov))
        self.residuals = pd.DataFrame(
            (saturated.cov - implied) / np.outer(unit, unit), responses.labels, responses.labels
        )

    @property
    def pvalue(self) -> float:
        """Of `g2`; NaN without degrees of freedom."""
        return upper_tail(self.g2, self.df)

    @property
    def srmr(self) -> float:
        """The root mean square of `residuals`, on and below the diagonal."""
        return root_mean_square(self.residuals.to_numpy()[np.tril_indices(len(self.residuals))])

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
        return self.g2, self.df, self._size / self.scaling
