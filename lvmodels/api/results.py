"""The results that every fit returns. Each member hands its work to a function of the estimate."""

from copy import copy
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Self

import pandas as pd
from statsmodels.base.model import GenericLikelihoodModelResults

from lvmodels import storage
from lvmodels.api import saving
from lvmodels.api.delegation import attribute, method, unavailable
from lvmodels.core.structure import Kind
from lvmodels.diagnostics import (
    comparison,
    goodness,
    invariance,
    item_fit,
    modification,
    moment_matching,
    response_checks,
)
from lvmodels.diagnostics.identification import verdict
from lvmodels.estimate.fit import Integration
from lvmodels.factor import item_response, plots, reliability, rotated, standardised
from lvmodels.factor import loadings as factors
from lvmodels.factor.groups import on_first_scale
from lvmodels.inference import derived, hypotheses
from lvmodels.inference import profile as profiles
from lvmodels.inference.estimate import Estimate
from lvmodels.inference.groups import stacked, with_sd_profiles
from lvmodels.inference.reference import NORMAL
from lvmodels.inference.wald import summary_frame, wald_of_params
from lvmodels.predict import (
    classes,
    curves,
    intraclass,
    margins,
    population,
    predictions,
    scores,
    terms,
)
from lvmodels.predict import marginal_means as means
from lvmodels.report import class_plot
from lvmodels.report import summary as summaries
from lvmodels.report import trace as traces
from lvmodels.resample import bootstrap as bootstraps
from lvmodels.resample import influence, null_distribution, simulation


class LatentResults(storage.Storable, GenericLikelihoodModelResults):
    """A maximum-likelihood fit of a latent variable model.

    It has statsmodels' usual members (`params`, `bse`, `conf_int`, `t_test`, `summary` and so on),
    always labelled, and on the scale that the summary prints.
    """

    def __init__(self, model: Any, estimate: Estimate) -> None:
        # statsmodels' constructor expects unlabelled arrays and one parameter for each free one.
        self._model, self._estimate = model, estimate
        self.cov_type = estimate.request.cov_type
        self.cov_kwds = {"description": estimate.request.description}

    def _presenting(self, estimate: Estimate) -> Self:
        """Another estimate, which may be of another design, as results."""
        same = estimate.source is self._estimate.source
        return type(self)(
            self._model if same else type(self._model)(estimate.model_design), estimate
        )

    def __repr__(self) -> str:
        state = "" if self.converged else ", not converged"
        return (
            f"<{type(self).__name__} of {type(self._model).__name__}: llf={self.llf:.3f}, "
            f"k_params={self.k_params}{state}>"
        )

    @cached_property
    def model(self) -> Any:
        """The model that was fitted."""
        return self._model._naming(self._estimate.parameters.param_names)

    @property
    def _results(self) -> Any:
        """Where statsmodels' MICE looks for the estimates without their labels."""
        covariance = self._estimate.cov_params
        return SimpleNamespace(params=self.params.to_numpy(), cov_params=covariance.copy)

    # ---- Estimates

    @cached_property
    def params(self) -> pd.Series:
        """The estimates, on the printed scale. Fixed parameters are left out."""
        return self._estimate.params

    @cached_property
    def bse(self) -> pd.Series:
        """Standard errors; NaN for a parameter on the boundary or not identified."""
        return self._estimate.bse

    @cached_property
    def tvalues(self) -> pd.Series:
        """t or z statistics; NaN for SDs and dispersions, whose range ends at zero."""
        return self._estimate.parameters.labelled(wald_of_params(self._estimate).statistics)

    @cached_property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values of `tvalues`."""
        return self._estimate.parameters.labelled(wald_of_params(self._estimate).pvalues)

    @cached_property
    def df_denom(self) -> pd.Series:
        """The degrees of freedom of `tvalues`; infinite where the reference is normal."""
        return self._estimate.parameters.labelled(wald_of_params(self._estimate).df)

    @property
    def use_t(self) -> bool:
        """Whether tests and intervals are by t and F; see ``ddf`` of ``fit``."""
        return self._estimate.ddf != NORMAL

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Confidence intervals, in columns 0 and 1.

        Those of SDs and dispersions are formed on the log scale, and those of correlations on
        Fisher's z scale, so that they stay in range. An SD that the likelihood cannot tell from
        zero gets the limits of its profile, from 0.
        """
        limits = wald_of_params(self._estimate).intervals(alpha)
        return pd.DataFrame(limits, index=self._estimate.parameters.index)

    @property
    def fe_params(self) -> pd.Series:
        """The fixed effects."""
        return self.params[self._estimate.parameters.params_of_kind(Kind.FIXED)]

    @property
    def bse_fe(self) -> pd.Series:
        """The standard errors of the fixed effects."""
        return self.bse[self.fe_params.index]

    @property
    def normalized_cov_params(self) -> pd.DataFrame:
        """`cov_params` divided by `scale`."""
        return self.cov_params() / self.scale

    scale = attribute(derived.scale)
    variances = attribute(stacked(derived.variances, named=True, views_of=with_sd_profiles))
    exp_params = method(derived.exp_params)
    delta_method = method(derived.delta_method)
    summary_frame = method(summary_frame)
    get_nlfun = unavailable("use delta_method(function) for a function of the parameters")
    initialize = unavailable("results never change. Fit the model again")
    summary = method(summaries.summary)
    summary2 = method(summaries.summary2)

    # ---- The fit as a whole

    @property
    def llf(self) -> float:
        """The log-likelihood with all its constants; a pseudo-likelihood under sampling weights.

        It is that of maximum likelihood even under REML, as are `aic`, `bic` and all comparisons.
        """
        return self._estimate.llf

    @property
    def reml(self) -> bool:
        """Whether the estimates are by restricted maximum likelihood."""
        return self._estimate.reml

    @property
    def llf_restricted(self) -> float:
        """The restricted log-likelihood, as lmer's ``logLik``; NaN unless `reml`."""
        return self._estimate.llf_restricted

    @property
    def log_prior(self) -> float:
        """The sum of the priors' ``logpdf`` at the estimates; 0 without priors."""
        return self._estimate.log_prior

    @property
    def k_params(self) -> int:
        """The number of free parameters."""
        return self._estimate.k_params

    @property
    def nobs(self) -> float:
        """The rows of the frame that were used, times their frequencies."""
        return self._estimate.nobs

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return self._estimate.aic

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, with `nobs` as the sample size."""
        return self._estimate.bic

    k_constant = attribute(derived.k_constant)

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
        return self._estimate.df_resid

    @property
    def converged(self) -> bool:
        """Whether the fit reached a maximum."""
        return self._estimate.converged

    @property
    def integration(self) -> Integration:
        """The rule that was used, with its ``llf_error`` and ``estimate_shift``."""
        return self._estimate.maximum.integration

    @property
    def mle_retvals(self) -> dict[str, Any]:
        """How the optimiser ended: ``converged``, ``iterations`` and ``message``."""
        fit = self._estimate.maximum
        return {"converged": self.converged, "iterations": fit.iterations, "message": fit.message}

    # ---- Tests and intervals

    cov_params = method(hypotheses.cov_params)
    covjac = attribute(hypotheses.covjac)
    covjhj = attribute(hypotheses.covjhj)
    t_test = method(hypotheses.t_test)
    t_test_pairwise = method(terms.t_test_pairwise)
    wald_test = method(hypotheses.wald_test)
    wald_test_terms = method(terms.wald_test_terms)
    profile = method(profiles.profile)
    compare_lr_test = method(comparison.compare_lr_test)

    # ---- Prediction

    predict = method(predictions.predict)
    get_prediction = method(predictions.get_prediction)
    get_residuals = method(predictions.get_residuals)
    fittedvalues = attribute(predictions.fittedvalues)
    resid = attribute(predictions.resid)
    resid_pearson = attribute(predictions.resid_pearson)
    resid_deviance = attribute(predictions.resid_deviance)
    resid_anscombe = attribute(predictions.resid_anscombe)
    check_responses = method(response_checks.check_responses)
    plot_diagnostics = method(response_checks.plot_diagnostics)
    get_margeff = method(margins.get_margeff)
    marginal_means = method(means.marginal_means)
    plot_prediction = method(curves.plot_prediction)
    icc = method(intraclass.icc)
    population_size = method(population.population_size)

    # ---- Latent variables and classes

    latent_scores = method(scores.latent_scores)
    random_effects = attribute(scores.random_effects)
    random_effects_cov = attribute(scores.random_effects_cov)
    cov_re = attribute(stacked(scores.cov_re))
    mass_points = method(classes.mass_points)
    class_probs = attribute(classes.class_probs)
    class_posteriors = attribute(classes.class_posteriors)
    class_profiles = attribute(classes.class_profiles)
    entropy = attribute(classes.entropy)
    plot_class_profiles = method(class_plot.plot_class_profiles)

    # ---- Factors

    loadings = attribute(stacked(factors.loadings))
    std_loadings = attribute(stacked(factors.std_loadings))
    std_loadings_se = attribute(stacked(factors.std_loadings_se))
    unique_variances = attribute(stacked(factors.unique_variances))
    communalities = attribute(stacked(factors.communalities))
    factor_corr = attribute(stacked(factors.factor_corr))
    explained_variance = attribute(stacked(factors.explained_variance))
    standardized = method(stacked(standardised.standardized, named=True))
    rsquared = attribute(stacked(standardised.rsquared))
    reliability = method(stacked(reliability.reliability))
    rotate = method(rotated.rotate)
    rotation_matrix = attribute(rotated.rotation_matrix)
    irt_params = method(stacked(item_response.irt_params, views_of=on_first_scale))
    information = method(stacked(item_response.information, views_of=on_first_scale))
    plot_loadings = method(plots.plot_loadings)
    plot_items = method(plots.plot_items)
    plot_information = method(plots.plot_information)

    # ---- Diagnostics

    identification = method(verdict.identification)
    on_boundary = attribute(verdict.on_boundary)
    gof = method(goodness.gof)
    modification_indices = method(modification.modification_indices)
    item_fit = method(stacked(item_fit.item_fit))
    dif = method(invariance.dif)
    latent_moments = method(moment_matching.latent_moments)

    # ---- Resampling

    simulate = method(simulation.simulate)
    bootstrap = method(bootstraps.bootstrap)
    bootstrap_lr_test = method(null_distribution.bootstrap_lr_test)
    get_influence = method(influence.get_influence)

    # ---- Saving

    def save(self, fname: Any, remove_data: bool = False) -> None:
        """Save the results, to be opened by ``statsmodels.api.load`` in this or any later release.

        The file is a pickle, and opening a pickle can run code: open only files that you trust.

        Parameters
        ----------
        fname : str, path or open binary file
            A name ending in ``.gz`` is compressed. If saving fails, an earlier file stays whole.
        remove_data : bool
            Leave the rows out of the file, as `remove_data` does. These results keep them.
        """
        results = copy(self)
        if remove_data:
            results.remove_data()
        storage.save(results, fname)

    def remove_data(self) -> None:
        """Let go of the rows that were fitted.

        Estimates, tests and the summary remain, as do predictions and scores for new data.
        """
        self.__dict__ = self._presenting(saving.without_rows(self._estimate)).__dict__

    def _to_plain(self) -> dict[str, Any]:
        return {"model": storage.pack(self._model), **saving.to_plain(self._estimate)}

    @classmethod
    def _from_plain(cls, plain: dict[str, Any], version: int) -> Self:
        model, state = storage.unpack(plain["model"], version), saving.upgraded(plain, version)
        return cls(model, saving.from_plain(state, model._source, type(model).__name__, model.nobs))


class MCEMResults(LatentResults):
    """A maximum-likelihood fit by Monte Carlo EM.

    It has every member of `LatentResults`, and also the path of the run and its Monte Carlo error.
    Standard errors come from Louis' formula for the observed information, and `llf` is the marginal
    log-likelihood at the estimate.

    Examples
    --------
    >>> import lvmodels as lv
    >>> res = lv.FactorModel.from_formula(
    ...     "mem1 + att1 + mem2 + att2 ~ 1", lv.datasets.load_leading_crowd(),
    ...     factors=1, family="binomial", freq_weights="count").fit_mcem(rng=1)
    >>> list(res.trace.columns[-3:])
    ['loading[F1,att2]', 'llf', 'draws']
    >>> bool((res.mc_se < 0.2 * res.bse).all())
    True
    """

    trace = attribute(traces.trace)
    mc_se = attribute(traces.mc_se)
    plot_trace = method(traces.plot_trace)
