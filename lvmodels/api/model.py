"""The base of the five model classes: the likelihood, and the ways to maximise it."""

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import replace
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import pandas as pd
from statsmodels.base.model import GenericLikelihoodModel
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from lvmodels.api import arguments
from lvmodels.api.delegation import model_method, unavailable
from lvmodels.api.results import LatentResults, MCEMResults
from lvmodels.arrays import Floats
from lvmodels.design.design import Design
from lvmodels.diagnostics import moment_matching
from lvmodels.diagnostics.absorbed import with_absorbed
from lvmodels.diagnostics.comparison import compare
from lvmodels.diagnostics.identification.verdict import checked, model_identification
from lvmodels.display.progress import progress_bar
from lvmodels.estimate.fit import Fit, FitOptions
from lvmodels.estimate.fitting import Maximiser
from lvmodels.estimate.likelihood import Likelihood
from lvmodels.estimate.restricted import Sensitivity, sensitivity
from lvmodels.exceptions import IdentificationWarning, warn
from lvmodels.factor.rotated import rotator
from lvmodels.inference.covariance import CovarianceRequest
from lvmodels.inference.estimate import (
    Estimate,
    LazyDesign,
    ShownParameters,
    oblique_design,
)
from lvmodels.inference.reference import KENWARD_ROGER, SATTERTHWAITE
from lvmodels.integrate.integrator import Evaluation
from lvmodels.parallel import threads
from lvmodels.report.summary import shortfalls
from lvmodels.resample.simulation import simulate_at
from lvmodels.spec.options import check_count, check_jobs, check_rng
from lvmodels.spec.spec import ROWS
from lvmodels.storage import Storable


class LatentModel(Storable, GenericLikelihoodModel):
    r"""A generalized linear latent and mixed model.

    A row's linear predictor is :math:`x'\beta + \text{offset} + \sum_m \eta_m (z_m'\lambda_m)`,
    where :math:`\eta = B\eta + \Gamma w + \zeta` and :math:`\zeta` is normal or discrete at each
    nested level. Build one with the ``from_formula`` of a subclass.
    """

    def __init__(self, design: Design, *arrays: Any, **options: Any) -> None:
        # statsmodels' constructor would copy the data and take the rank of the design.
        if not isinstance(design, Design) or arrays or options:
            raise TypeError(f"Build the model with {type(self).__name__}.from_formula.")
        self._source = LazyDesign(design)
        labels = design.spec.responses
        self._label(
            design.spec.formula, design.nobs, labels, ShownParameters.of(design).param_names
        )

    def _label(self, formula: str, nobs: float, responses: list[str], names: list[str]) -> None:
        self.formula, self.nobs, self._responses = formula, nobs, responses
        ynames = responses[0] if len(responses) == 1 else responses
        self.data = SimpleNamespace(ynames=ynames, xnames=names, param_names=names)

    def _naming(self, names: list[str]) -> Self:
        """This model under some results' parameter names, where statsmodels looks for them."""
        if names == self.data.param_names:
            return self
        model = copy(self)
        model._label(self.formula, self.nobs, self._responses, names)
        return model

    @property
    def _design(self) -> Design:
        return self._source.built

    # ---- Before fitting

    @cached_property
    def endog(self) -> Floats:
        """The coded responses of the rows used; on wide data, a column for each item."""
        design = self._source.with_rows()
        table = np.full(
            (len(design.index), len(self._responses) if design.spec.wide else 1), np.nan
        )
        for section, source in zip(design.problem.sections, design.sources, strict=True):
            if source.rows.ndim == 2:
                table[source.rows, 0] = section.y[:, None] == np.arange(source.rows.shape[1])
            elif source.response >= 0:
                table[source.rows, source.response if design.spec.wide else 0] = section.y
        return table[design.used] if design.spec.wide else table[design.used, 0]

    @property
    def exog(self) -> Floats:
        """The formula's fixed-effect columns on the rows used."""
        return self._source.with_rows().exog.to_numpy()

    @property
    def param_table(self) -> pd.DataFrame:
        """Every parameter with its ``kind``, ``status`` (free, fixed or tied), fixed ``value``
        and the ``reason`` for that status."""
        structure = self._design.problem.structure
        restrictions = structure.restrictions
        status = np.where(restrictions.matrix.any(axis=0), "tied", "free")
        return pd.DataFrame(
            {
                "kind": [parameter.kind.value for parameter in structure.parameters],
                "status": np.where(np.isnan(restrictions.fixed), status, "fixed"),
                "value": restrictions.fixed,
                "reason": self._design.reasons,
            },
            index=structure.names,
        )

    def constrain(self, constraints: str | list[str]) -> Self:
        """A new model with these constraints as well as all of this one's.

        Parameters
        ----------
        constraints : str or list of str
            Linear equalities in the names of `param_table`, such as ``"sd[a] = sd[b]"``.
        """
        return type(self)(self._design.constrain(constraints))

    identification = model_method(model_identification)
    match_moments = model_method(moment_matching.match_moments)

    def simulate(
        self, params: Any, data: Any = None, *, latent: bool = False, rng: Any = None
    ) -> pd.DataFrame:
        """Draw latent variables, and then responses, at the given parameters.

        Parameters
        ----------
        params : array_like, Series or dict
            Each parameter that is not fixed, on the printed scale.
        data, latent, rng
            As for `LatentResults.simulate`, which describes the frame.

        Returns
        -------
        DataFrame

        Examples
        --------
        >>> import numpy as np, pandas as pd, lvmodels as lv
        >>> plan = pd.DataFrame({"clinic": np.arange(4000) // 8, "visits": 0})
        >>> model = lv.GLLAMM.from_formula("visits ~ (1 | clinic)", plan, family="poisson")
        >>> study = model.simulate({"Intercept": 1, "sd[clinic:Intercept]": 0.5}, rng=0)
        >>> res = lv.GLLAMM.from_formula("visits ~ (1 | clinic)", study, family="poisson").fit()
        >>> res.params.round(1).tolist()
        [1.0, 0.5]
        """
        design = self._source.with_rows() if data is None else self._design
        if arguments.is_oblique(design, params):
            design = oblique_design(design)
        return simulate_at(design, arguments.checked_values(design, params), data, latent, rng)

    # ---- The likelihood

    def loglike(self, params: Any) -> float:
        """The log-likelihood, integrated as accurately as a default fit's.

        Parameters
        ----------
        params : array_like, Series or dict
            Each parameter that is not fixed, on the printed scale: in the order of a fit's
            ``params``, or by name.
        """
        return float(self._evaluate(params, 0).loglike)

    def loglikeobs(self, params: Any) -> Floats:
        """Each top-level cluster's part of `loglike`, its weight included."""
        parts = self._evaluate(params, 0, by_cluster=True).cluster_loglike
        weight = self._design.problem.clusters.weight
        return parts if weight is None else parts * weight

    def score(self, params: Any) -> Floats:
        """The gradient of `loglike`. Tied parameters are differentiated separately."""
        return np.asarray(self._evaluate(params, 1).score)

    def score_obs(self, params: Any) -> Floats:
        """Each top-level cluster's part of `score`, its weight included."""
        parts = np.asarray(self._evaluate(params, 1, by_cluster=True).cluster_scores)
        weight = self._design.problem.clusters.weight
        return parts if weight is None else parts * weight[:, None]

    def hessian(self, params: Any) -> Floats:
        """The second derivatives of `loglike`."""
        return np.asarray(self._evaluate(params, 2).hessian)

    def information(self, params: Any) -> Floats:
        """The observed information: minus `hessian`."""
        return -self.hessian(params)

    def expandparams(self, params: Any) -> Floats:
        """`params` with the fixed parameters put in, in the order of `param_table`."""
        return self._values(params)

    def reduceparams(self, params: Any) -> Floats:
        """Of a value for each row of `param_table`, those that are not fixed."""
        return np.asarray(params)[ShownParameters.of(self._design).estimated]

    hessian_factor = unavailable("rows of a cluster have no separate Hessians. Use hessian(params)")
    predict = unavailable("predictions belong to results. Use model.fit().predict(exog)")

    def initialize(self) -> None:
        """Nothing is left to prepare once the model is built."""

    def _values(self, params: Any) -> Floats:
        return arguments.own_values(self._design, params)

    def _evaluate(self, params: Any, order: int, by_cluster: bool = False) -> Evaluation:
        # Derivatives must be by the parameters as given; the value is the same in any rotation.
        oblique = order and arguments.is_oblique(self._design, params)
        model = self._oblique if oblique else self
        values = model._values(params)
        with threads():
            return model._likelihood.at(values, order, by_cluster=by_cluster)

    @cached_property
    def _likelihood(self) -> Likelihood:
        return Likelihood(self._source.with_rows().problem)

    @cached_property
    def _oblique(self) -> Self:
        return type(self)(oblique_design(self._design))

    # ---- Fitting

    def fit(
        self,
        start_params: Any = None,
        *,
        reml: bool | None = None,
        ddf: str | None = None,
        use_t: bool | None = None,
        integration: str = "auto",
        points: int | None = None,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
        starts: int | None = None,
        rng: Any = None,
        maxiter: int | None = None,
        n_jobs: int | None = None,
        disp: bool | None = None,
        rotation: Any = "varimax",
    ) -> LatentResults:
        """Maximise the likelihood, or the restricted likelihood, by Newton's method.

        Parameters
        ----------
        start_params : array_like, Series or dict, optional
            Starting values on the printed scale. A Series or dict may name only some parameters.
        reml : bool, optional
            Restricted maximum likelihood. It is the default for a linear mixed model: a `GLLAMM`
            with Gaussian responses and no free loadings, structural terms, mass points or sampling
            weights. ``llf``, ``aic`` and comparisons always refer to maximum likelihood.
        ddf : {"satterthwaite", "kenward-roger", "between-within", "normal"}, optional
            The degrees of freedom of tests and intervals. The default is Satterthwaite's for a
            linear mixed model, between-within for any other `GLLAMM` with latent variables, the
            clusters less their strata under a sandwich, and otherwise the normal distribution.
            Kenward and Roger's method also adjusts the standard errors.
        use_t : bool, optional
            False means ``ddf="normal"``.
        integration : {"auto", "adaptive", "hermite", "laplace", "qmc"}
            ``"auto"`` refines its rule until a finer one no longer matters. Any other is used
            exactly as asked, and the summary reports its error.
        points : int, optional
            Points per dimension for ``"adaptive"`` and ``"hermite"``; draws for ``"qmc"``.
        cov_type : {"nonrobust", "robust", "cluster"}, optional
            The inverse of the observed information, or the sandwich over top-level clusters (the
            default under sampling weights) or over the clusters in ``cov_kwds``.
        cov_kwds : dict, optional
            ``{"groups": column}`` for ``cov_type="cluster"``, where the column may be ``"a:b"``.
            A survey adds the columns ``"strata"`` and ``"fpc"``.
        starts : int, optional
            The number of starting points. By default there are several only for models that are
            prone to local maxima.
        rng : int or numpy.random.Generator, optional
            For random starts and draws. Without it, every fit gives the same answer.
        maxiter : int, optional
            The most Newton steps.
        n_jobs : int, optional
            Threads; by default the cores, up to 8. Results do not depend on it.
        disp : bool, optional
            Whether to show progress. By default it appears after two seconds, on a terminal or in
            a notebook.
        rotation : str or None
            For two or more exploratory factors; see `LatentResults.rotate`.

        Returns
        -------
        LatentResults

        Warns
        -----
        ConvergenceWarning
            If no maximum was reached, or ``"auto"`` could not reach its accuracy.
        IdentificationWarning
            If the data do not determine every parameter.
        """
        arguments.check_rule(integration, points)
        check_count("starts", starts)
        check_count("maxiter", maxiter, least=0)
        check_jobs(n_jobs)
        design = self._source.with_rows()
        request = CovarianceRequest.check(design, cov_type, cov_kwds)
        reml = arguments.checked_reml(design, reml)
        ddf = arguments.checked_ddf(design, request, ddf, use_t, reml)
        rotate, start = rotator(design, rotation), arguments.checked_start(design, start_params)
        options = FitOptions(integration, points, starts, maxiter)
        with progress_bar(disp, "Fitting") as advance, threads(n_jobs):
            maximiser = Maximiser(
                design.problem,
                options,
                rng=check_rng(rng),
                by_cluster=request.by_cluster,
                progress=lambda loglike, rule: advance(f"log-likelihood {loglike:.3f}, {rule}"),
            )
            (fit, objective, point), ml = (
                maximiser.restricted(options, start)
                if reml
                else (maximiser.climb(options, start), None)
            )
            changes = None
            if ddf in (SATTERTHWAITE, KENWARD_ROGER):
                changes = sensitivity(objective, point, fit, adjusted=ddf == KENWARD_ROGER)
            estimate = self._conclude(fit, request, ddf, changes, unrestricted=ml)
            return LatentResults(self, rotate(estimate))

    def fit_mcem(
        self,
        *,
        iterations: int | None = None,
        draws: int | None = None,
        average_last: int | None = None,
        rng: Any = None,
        start_params: Any = None,
        starts: int | None = None,
        maxiter: int | None = None,
        ddf: str | None = None,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
        n_jobs: int | None = None,
        disp: bool | None = None,
        rotation: Any = "varimax",
    ) -> MCEMResults:
        r"""Maximise the likelihood by Monte Carlo EM.

        Each iteration draws every cluster's latent variables :math:`u` afresh, by importance
        sampling around their posterior mode, and takes a bounded step up
        :math:`E[\log p(y, u) \mid y]`. The estimate is the average of the last iterates. By default
        the draws grow, and the run stops, by its own Monte Carlo error, within 0.5 of the maximum
        that `fit` finds. The model must have one level of latent variables, all normal.

        Parameters
        ----------
        iterations : int, optional
            Run exactly this many.
        draws : int, optional
            Take exactly this many for each cluster in each iteration, from 4 to 131,072.
        average_last : int, optional
            The iterates to average. By default, the last 15% of the given ``iterations``, or else
            those since the run settled.
        rng : int or numpy.random.Generator, optional
            The same seed gives the same result. Without one, runs differ by about ``mc_se``.
        start_params : array_like, Series or dict, optional
            Starting values on the printed scale. A Series or dict may name only some parameters.
        starts : int, optional
            Runs from different starting points, of which the best is kept. By default there is one,
            or three for two or more exploratory factors in a small sample.
        maxiter : int, default 300
            The most iterations of a run that stops by itself.
        ddf, cov_type, cov_kwds, n_jobs, disp, rotation
            As for `fit`.

        Returns
        -------
        MCEMResults

        Warns
        -----
        ConvergenceWarning
            If the estimate seems more than 0.5 below the maximum, or the run did not settle.

        References
        ----------
        Minozzo, M. and Ferrari, C. (2012). Binomial factor analysis with the MCEM algorithm.
        *Electronic Journal of Applied Statistical Analysis*, 5(3), 346-352.

        Examples
        --------
        >>> import lvmodels as lv
        >>> model = lv.FactorModel.from_formula(
        ...     "mem1 + att1 + mem2 + att2 ~ 1", lv.datasets.load_leading_crowd(),
        ...     factors=1, family="binomial", freq_weights="count")
        >>> res = model.fit_mcem(rng=1)
        >>> res.converged, abs(res.llf - model.fit().llf) < 0.5
        (True, True)
        >>> len(model.fit_mcem(iterations=50, draws=200, average_last=10, rng=1).trace)
        50
        """
        from lvmodels.estimate.mcem.fitting import maximise_by_mcem

        schedule = arguments.checked_schedule(iterations, draws, average_last, maxiter)
        check_count("starts", starts)
        check_jobs(n_jobs)
        design = self._source.with_rows()
        arguments.refuse_joint_errors(design, "fit_mcem()")
        request = CovarianceRequest.check(design, cov_type, cov_kwds)
        ddf = arguments.checked_ddf(design, request, ddf, use_t=None, reml=None)
        rotate = rotator(design, rotation)
        steps = iterations and iterations * (starts or 1)
        with progress_bar(disp, "Monte Carlo EM", steps) as advance, threads(n_jobs):
            fit, run = maximise_by_mcem(
                design.problem,
                schedule,
                np.random.default_rng(check_rng(rng)),
                start=arguments.checked_start(design, start_params),
                starts=starts,
                by_cluster=request.by_cluster,
                progress=lambda llf, count: advance(f"log-likelihood {llf:.1f}, {count:,} draws"),
            )
            return MCEMResults(self, rotate(self._conclude(fit, request, ddf, mcem=run)))

    def fit_npml(
        self,
        groups: str | None = None,
        *,
        max_points: int = 30,
        starts: int = 10,
        rng: Any = None,
        ddf: str | None = None,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
        n_jobs: int | None = None,
        disp: bool | None = None,
    ) -> LatentResults:
        """Estimate a level's latent distribution without assuming its shape.

        The nonparametric maximum likelihood estimate is discrete: the level's latent variables take
        the values ``z_k`` with probabilities ``p_k``, where ``sum(p_k * z_k) = 0``. Starting from
        one point, another is added wherever the derivative of the log-likelihood by its mass is
        positive, until none gains more than 0.002.

        Parameters
        ----------
        groups : str, optional
            The grouping whose latent variables become discrete; needed if several have some.
            Other levels stay as the model has them.
        max_points : int
            If more would help, the fit stops here and reports that it has not converged.
        starts : int
            Fresh starting points that are tried with the final number of mass points.
        rng : int or numpy.random.Generator, optional
            For the search. Without it, every fit gives the same answer.
        ddf, cov_type, cov_kwds, n_jobs, disp
            As for `fit`.

        Returns
        -------
        LatentResults
            Of the model with the number of mass points that was found. Its standard errors take
            that number as known.

        Examples
        --------
        >>> import lvmodels as lv
        >>> import pandas as pd
        >>> litters = pd.DataFrame({"litter": range(8), "ill": [1, 2, 2, 3, 2, 2, 15, 15]})
        >>> model = lv.GLLAMM.from_formula(
        ...     "ill ~ 1 + (1 | litter)", litters, family="binomial", trials=20)
        >>> model.fit_npml().mass_points("litter").round(2)
               litter:Intercept  probability
        class
        1                 -0.82         0.75
        2                  2.47         0.25
        """
        from lvmodels.estimate.npml import fit_npml

        check_count("max_points", max_points)
        check_count("starts", starts)
        check_jobs(n_jobs)
        design = self._source.with_rows()
        level = arguments.npml_level(design, groups)
        key = design.groupings[level].name or ROWS
        request = CovarianceRequest.check(design, cov_type, cov_kwds)
        ddf = arguments.checked_ddf(design, request, ddf, use_t=None, reml=None)

        @cache
        def design_with(points: int) -> Design:
            return design.respecify(mass_points=design.spec.mass_points | {key: points})

        with progress_bar(disp, "Adding mass points") as advance, threads(n_jobs):
            points, fit = fit_npml(
                lambda points: design_with(points).problem,
                level,
                max_points,
                starts=starts,
                rng=np.random.default_rng(0 if rng is None else rng),
                by_cluster=request.by_cluster,
                progress=lambda loglike, rule: advance(f"log-likelihood {loglike:.3f}"),
            )
            model = type(self)(design_with(points))
            return LatentResults(model, model._conclude(fit, request, ddf, npml=True))

    def compare_factors(self, factors: Iterable[int], **options: Any) -> pd.DataFrame:
        """Fit this exploratory model with each number of factors, and compare the fits.

        Parameters
        ----------
        factors : list of int
        **options
            For `fit`.

        Returns
        -------
        DataFrame
            The table of `lvmodels.compare`, with a row for each number.
        """
        # Every size is checked before the first is fitted.
        designs = arguments.designs_by_factors(self._design, factors)
        options = {"rotation": None} | options
        fits = {size: type(self)(design).fit(**options) for size, design in designs.items()}
        return compare(fits).rename_axis("factors")

    def _conclude(
        self,
        fit: Fit,
        request: CovarianceRequest,
        ddf: str,
        changes: Sensitivity | None = None,
        **fields: Any,
    ) -> Estimate:
        """The record of a maximum, with these further fields, once its faults are warned of."""
        fit, findings = checked(self._design, fit)
        findings, name = with_absorbed(self._design, fit, findings), type(self).__name__
        estimate = Estimate.of(self._design, name, fit, request, findings, ddf, changes)
        if request.by_cluster and (ml := fields.get("unrestricted")):
            top = self._design.problem.clusters
            fields["unrestricted_sandwich"] = request.estimate(ml, findings.flat, top)
        estimate = replace(estimate, **fields)
        for message in shortfalls(estimate):
            warn(message, ConvergenceWarning)
        if fit.converged and not estimate.ml.converged:
            warn(
                "REML converged, but the maximum-likelihood fit behind llf, aic and bic did not: "
                f"{estimate.ml.message}. Do not compare this fit with others by them.",
                ConvergenceWarning,
            )
        for message in findings.warnings:
            warn(message, IdentificationWarning)
        return estimate

    # ---- Saving

    def _to_plain(self) -> dict[str, Any]:
        return {
            "design": self._source.to_plain(),
            "formula": self.formula,
            "nobs": self.nobs,
            "responses": self._responses,
            "names": self.data.param_names,
        }

    @classmethod
    def _from_plain(cls, plain: dict[str, Any], version: int) -> Self:
        model = object.__new__(cls)
        model._source = LazyDesign(plain["design"])
        model._label(plain["formula"], plain["nobs"], plain["responses"], plain["names"])
        return model
