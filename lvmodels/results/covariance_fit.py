"""The test of a model for Gaussian items against free means and covariances."""

import numpy as np
import pandas as pd

from lvmodels.design.design import Design
from lvmodels.diagnostics.latent_responses import LatentResponses
from lvmodels.diagnostics.observations import Observations
from lvmodels.diagnostics.saturated_normal import Answers, refusal
from lvmodels.engine.fit import Fit
from lvmodels.results.chi_square import rmsea, rmsea_interval, rmsea_note, upper_tail
from lvmodels.results.text.report import Report, Table, number


class CovarianceFit:
    """Implied against observed means and covariances. See `LatentResults.gof`.

    Attributes
    ----------
    g2 : float
        The chi-square statistic: twice the shortfall in log-likelihood from the saturated model,
        in which each item has its own regression on every covariate and covariances are free.
    df : int
        The saturated model's parameters less the identified ones of this model.
    residuals : DataFrame
        The saturated model's covariances less this model's, divided by the saturated model's SDs.
        Both are conditional on the covariates.
    """

    def __init__(self, design: Design, fit: Fit, rank: int) -> None:
        if reason := refusal(design):
            raise ValueError(reason)
        answers = Answers(design)
        saturated, baseline = answers.saturated(), answers.independent()
        self.g2 = max(0.0, 2 * (saturated.loglike - fit.loglike))
        self.df = saturated.k_params - rank
        self._baseline_g2 = 2 * (saturated.loglike - baseline.loglike)
        self._baseline_df = saturated.k_params - baseline.k_params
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
    def rmsea(self) -> float:
        """The root mean square error of approximation."""
        return rmsea(self.g2 - self.df, self.df, self._size)

    def rmsea_conf_int(self, alpha: float = 0.1) -> tuple[float, float]:
        """An interval for `rmsea`; 90% is the custom."""
        return rmsea_interval(self.g2, self.df, self._size, alpha)

    @property
    def cfi(self) -> float:
        """The comparative fit index, against items unrelated to each other and to covariates."""
        misfit = max(self.g2 - self.df, 0)
        return 1 - misfit / max(self._baseline_g2 - self._baseline_df, misfit) if misfit else 1.0

    @property
    def tli(self) -> float:
        """The Tucker-Lewis index, against the same baseline; NaN without degrees of freedom."""
        if min(self.df, self._baseline_df) <= 0:
            return np.nan
        baseline = self._baseline_g2 / self._baseline_df
        return (baseline - self.g2 / self.df) / (baseline - 1)

    @property
    def srmr(self) -> float:
        """The root mean square of `residuals`, on and below the diagonal."""
        below = self.residuals.to_numpy()[np.tril_indices(len(self.residuals))]
        return float(np.sqrt(np.nanmean(below**2)))

    @property
    def notes(self) -> list[str]:
        """What to bear in mind when reading `pvalue`."""
        if self.df <= 0:
            return [
                "The model has a parameter for every mean and covariance, so nothing is tested."
            ]
        missing = ", and the missing answers to be missing at random" * self._incomplete
        return [f"The test takes the items to be normal{missing}."]

    def summary(self) -> Report:
        """The test, the indices of fit and the notes."""
        row = ["Chi-square", number(self.g2, 3), str(self.df), number(self.pvalue)]
        indices = [
            rmsea_note(self.rmsea, *self.rmsea_conf_int()),
            f"CFI {self.cfi:.3f}, TLI {self.tli:.3f}, SRMR {self.srmr:.3f}.",
        ]
        table = Table("Goodness of fit", [row], ["statistic", "df", "p-value"])
        return Report([table], indices * (self.df > 0) + self.notes)

    def __repr__(self) -> str:
        return self.summary().as_text()
