"""Estimates and their uncertainty: what every other part of the results builds on."""

from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import ndtr
from statsmodels.base.model import GenericLikelihoodModelResults

from lvmodels.arrays import Bools, Floats
from lvmodels.core.structure import Kind
from lvmodels.design.design import Design
from lvmodels.estimate.fit import Fit, Integration
from lvmodels.inference.estimate import FLAT_SHARE, AppliedRotation, Estimate, Overview, moves_along
from lvmodels.inference.intervals import wald_intervals
from lvmodels.storage import Storable

__all__ = ["FLAT_SHARE", "ResultsCore", "moves_along"]


class ResultsCore(Storable, GenericLikelihoodModelResults):
    """The estimates of a fit. Results never change, so everything derived from them is cached."""

    use_t = False

    def __init__(self, model: Any, estimate: Estimate) -> None:
        # statsmodels' constructor expects unlabelled arrays and one parameter for each free one.
        self._model = model
        self._estimate = estimate
        self.cov_type = estimate.request.cov_type
        self.cov_kwds = {"description": estimate.request.description}

        self._maximum, self._fit = estimate.maximum, estimate.fit
        self._covariance, self._findings = estimate.covariance, estimate.findings
        self._listing = estimate.parameters

    def _presenting(self, estimate: Estimate) -> Self:
        """Another estimate as results."""
        model = self._model
        if estimate.source is not self._estimate.source:
            model = type(model)(estimate.model_design)
        return type(self)(model, estimate)

    # ---- For mixins and subclasses

    @cached_property
    def _extras(self) -> dict[str, Any]:
        estimate, extras = self._estimate, {}
        if kept := estimate.kept:
            extras = {
                name: getattr(kept, name)
                for name in ("data_facts", "ratios", "icc", "items", "shares")
            }
            extras["identification"] = {"verdict": kept.verdict, "weight_scale": kept.weight_scale}
        if turn := estimate.rotation:
            extras["rotation"] = {"method": turn.method, "matrix": turn.matrix, "notes": turn.notes}
        if estimate.mcem:
            extras["mcem"] = asdict(estimate.mcem)
        return extras | {"npml": estimate.npml}

    @property
    def _design(self) -> Design:
        return self._estimate.design

    def _shown_design(self) -> Design:
        return self._estimate.design

    def _fitted_design(self) -> Design:
        return self._estimate.fitted_design()

    def _design_for(self, data: Any, **options: bool) -> Design:
        return self._estimate.design_for(data, **options)

    def _describe(self, overview: Overview) -> None:
        """Hook: add to the summary, after calling ``super()``."""

    def _lasting_extras(self) -> dict[str, Any]:
        """Hook: ``super()``'s extras, plus what must be worked out before the rows are removed."""
        return self._extras

    def _replace(self, shown: Fit | None = None, **extras: Any) -> Self:
        if not extras:
            return self._presenting(replace(self._estimate, maximum=shown or self._maximum))
        return self._presenting(
            self._estimate.rotated(AppliedRotation(shown, **extras["rotation"]))
        )

    def _values(self, params: Any) -> Floats:
        """The values of every parameter of `_design`, given a vector laid out as `params`."""
        values = self._fit.values.copy()
        values[self._listing.estimated] = params
        return values

    def _delta_covariance(self, gradients: Floats) -> Floats:
        """The covariance of functions with these (functions, values) gradients.

        It is NaN only for functions of a parameter that has no standard error.
        """
        known = ~self._undetermined
        gradient = gradients[:, known] @ self._fit.jacobian[known]
        covariance = gradient @ self._covariance @ gradient.T
        spoiled = (gradients[:, ~known] != 0).any(axis=1)
        covariance[spoiled] = covariance[:, spoiled] = np.nan
        return covariance

    def _delta_errors(self, gradients: Floats) -> Floats:
        """The square roots of the diagonal of `_delta_covariance`, for any number of functions."""
        known = ~self._undetermined
        gradient = gradients[:, known] @ self._fit.jacobian[known]
        variances = ((gradient @ self._covariance) * gradient).sum(axis=1)
        spoiled = (gradients[:, ~known] != 0).any(axis=1) | (variances < 0)
        return np.sqrt(np.where(spoiled, np.nan, variances))

    @property
    def _undetermined(self) -> Bools:
        return self._estimate.undetermined

    @cached_property
    def _param_index(self) -> pd.Index:
        return pd.Index(self._listing.param_names)

    def _refuse_sampling_weights(self, what: str, instead: str) -> None:
        if self._model._design.spec.sampling_weights:
            raise ValueError(
                f"{what} needs a true likelihood, and sampling_weights give a pseudo-likelihood. "
                f"Use {instead}."
            )

    def _by_param(self, figures: Floats) -> pd.Series:
        return pd.Series(figures, index=self._param_index)

    def _params_of_kind(self, *kinds: Kind) -> Bools:
        return self._listing.of_kind(*kinds)[self._listing.estimated]

    # ---- Estimates

    @cached_property
    def model(self) -> Any:
        """The model that was fitted."""
        return self._model._naming(self._listing.param_names)

    @cached_property
    def params(self) -> pd.Series:
        """The estimates, on the printed scale. Fixed parameters are left out."""
        return self._by_param(self._fit.values[self._listing.estimated])

    @cached_property
    def bse(self) -> pd.Series:
        """Standard errors; NaN for a parameter on the boundary or not identified."""
        return self._by_param(np.sqrt(np.diag(self._cov_params)))

    @cached_property
    def tvalues(self) -> pd.Series:
        """z statistics; NaN for SDs and dispersions, for which zero is the edge of the range."""
        return (self.params / self.bse).mask(self._params_of_kind(Kind.SD, Kind.DISPERSION))

    @cached_property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values of `tvalues`."""
        return self._by_param(2 * ndtr(-np.abs(self.tvalues.to_numpy())))

    @property
    def fe_params(self) -> pd.Series:
        """The fixed effects."""
        return self.params[self._params_of_kind(Kind.FIXED)]

    @property
    def bse_fe(self) -> pd.Series:
        """The standard errors of the fixed effects."""
        return self.bse[self._params_of_kind(Kind.FIXED)]

    @property
    def on_boundary(self) -> list[str]:
        """The parameters estimated at the edge of their range, such as an SD of zero."""
        return [self._listing.names[number] for number in self._fit.boundary]

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Confidence intervals, in columns 0 and 1.

        Those of SDs and dispersions are formed on the log scale, and those of correlations on
        Fisher's z scale, so that they stay in range.
        """
        limits = wald_intervals(
            self.params.to_numpy(),
            self.bse.to_numpy(),
            alpha,
            positive=self._params_of_kind(Kind.SD, Kind.DISPERSION),
            correlation=self._params_of_kind(Kind.CORR),
        )
        return pd.DataFrame(limits, index=self._param_index)

    @cached_property
    def _cov_params(self) -> Floats:
        return self._delta_covariance(self._by_values(np.eye(len(self._param_index))))

    def _by_values(self, gradients: Floats) -> Floats:
        return self._listing.widen(gradients)

    @property
    def normalized_cov_params(self) -> pd.DataFrame:
        """`cov_params` divided by `scale`."""
        return self.cov_params() / self.scale

    # ---- The fit as a whole

    @property
    def llf(self) -> float:
        """The log-likelihood with all its constants; a pseudo-likelihood under sampling weights."""
        return float(self._fit.loglike)

    @property
    def k_params(self) -> int:
        """The number of free parameters."""
        return int(self._fit.jacobian.shape[1])

    @property
    def nobs(self) -> float:
        """The rows of the frame that were used, times their frequencies."""
        return self._model.nobs

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return -2 * self.llf + 2 * self.k_params

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, with `nobs` as the sample size."""
        return -2 * self.llf + float(np.log(self.nobs)) * self.k_params

    @property
    def df_modelwc(self) -> int:
        """`k_params`."""
        return self.k_params

    @property
    def df_model(self) -> int:
        """The free parameters other than the intercept."""
        return self.k_params - self.k_constant

    @property
    def df_resid(self) -> float:
        """`nobs` less the free parameters."""
        return self.nobs - self.k_params

    @property
    def converged(self) -> bool:
        """Whether the fit reached a maximum."""
        return bool(self._fit.converged)

    @property
    def integration(self) -> Integration:
        """The rule that was used, with its ``llf_error`` and ``estimate_shift``."""
        return self._fit.integration

    @property
    def mle_retvals(self) -> dict[str, Any]:
        """How the optimiser ended: ``converged``, ``iterations`` and ``message``."""
        fit = self._fit
        return {"converged": self.converged, "iterations": fit.iterations, "message": fit.message}

    def __repr__(self) -> str:
        state = "" if self.converged else ", not converged"
        return (
            f"<{type(self).__name__} of {type(self._model).__name__}: llf={self.llf:.3f}, "
            f"k_params={self.k_params}{state}>"
        )
