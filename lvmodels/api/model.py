"""The base of the five model classes, and the ways to fit them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from lvmodels.api import arguments
from lvmodels.api.results import LatentResults, MCEMResults
from lvmodels.api.specified import SpecifiedModel
from lvmodels.design.design import Design
from lvmodels.diagnostics.absorbed import with_absorbed
from lvmodels.diagnostics.comparison import compare
from lvmodels.diagnostics.identification.verdict import checked
from lvmodels.diagnostics.invariance import invariance_table
from lvmodels.display.progress import progress_bar
from lvmodels.estimate.fit import Fit, FitOptions
from lvmodels.estimate.fitting import Maximiser
from lvmodels.estimate.posterior_mode import posterior_mode
from lvmodels.estimate.restricted import VarianceSensitivity, sensitivity
from lvmodels.exceptions import IdentificationWarning, warn
from lvmodels.factor.rotated import rotator
from lvmodels.inference.covariance import CovarianceRequest
from lvmodels.inference.estimate import Estimate
from lvmodels.inference.reference import KENWARD_ROGER, SATTERTHWAITE
from lvmodels.parallel import threads
from lvmodels.report.summary import shortfalls
from lvmodels.spec.advice import FIT_KEYWORDS, advising
from lvmodels.spec.options import check_count, check_jobs, check_rng
from lvmodels.spec.spec import ROWS


class LatentModel(SpecifiedModel):
    r"""A generalized linear latent and mixed model.

    A row's linear predictor is :math:`x'\beta + \text{offset} + \sum_m \eta_m (z_m'\lambda_m)`,
    where :math:`\eta = B\eta + \Gamma w + \zeta` and :math:`\zeta` is normal or discrete at each
    nested level. Build one with the ``from_formula`` of a subclass.
    """

    @advising(FIT_KEYWORDS)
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
            with Gaussian responses and no free loadings, structural terms, mass points, priors or
            sampling weights. ``llf``, ``aic`` and comparisons always refer to maximum likelihood.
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
                request.clustered(design.problem),
                options,
                rng=check_rng(rng),
                by_cluster=request.by_cluster,
                progress=lambda loglike, rule: advance(f"log-likelihood {loglike:.3f}, {rule}"),
            )
            (fit, objective, point, _), ml = (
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
            from the highest maximum that `fit` would find; or three, for exploratory factors in a
            small sample where that search is too dear.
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
        arguments.refuse_crossed(design, "fit_mcem()")
        request = CovarianceRequest.check(design, cov_type, cov_kwds)
        ddf = arguments.checked_ddf(design, request, ddf, use_t=None, reml=None)
        rotate = rotator(design, rotation)
        steps = iterations and iterations * (starts or 1)
        with progress_bar(disp, "Monte Carlo EM", steps) as advance, threads(n_jobs):
            climb = partial(
                maximise_by_mcem,
                design.problem,
                schedule,
                np.random.default_rng(check_rng(rng)),
                start=arguments.checked_start(design, start_params),
                starts=starts,
                by_cluster=request.by_cluster,
                progress=lambda llf, count: advance(f"log-likelihood {llf:.1f}, {count:,} draws"),
            )
            fit, run = posterior_mode(design.problem, climb, noisy=True)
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
        arguments.refuse_crossed(design, "fit_npml()")
        level = arguments.npml_level(design, groups)
        key = design.groupings[level].name or ROWS
        request = CovarianceRequest.check(design, cov_type, cov_kwds)
        ddf = arguments.checked_ddf(design, request, ddf, use_t=None, reml=None)

        @cache
        def design_with(points: int) -> Design:
            return design.respecify(mass_points=design.spec.mass_points | {key: points})

        if design.spec.priors:
            arguments.check_npml_priors(design, design_with(2))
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

    def compare_classes(self, classes: Iterable[int], **options: Any) -> pd.DataFrame:
        """`compare_factors` for a latent class model: a row for each number of classes."""
        designs = arguments.designs_by_classes(self._design, classes)
        fits = {size: type(self)(design).fit(**options) for size, design in designs.items()}
        return compare(fits).rename_axis("classes")

    def invariance(self, **options: Any) -> pd.DataFrame:
        """Fit the steps of measurement invariance across the groups of ``by``, and test each.

        The groups share nothing (``configural``), then their loadings (``metric``), intercepts
        or cuts (``scalar``) and, with Gaussian items, residual SDs (``strict``). The model's own
        ``equal`` plays no part; its ``free`` and ``constraints`` hold in every step.

        Parameters
        ----------
        **options
            For `fit`.

        Returns
        -------
        DataFrame
            The table of `lvmodels.compare`; ``lr``, ``df`` and ``pvalue`` against the row above;
            and the ``cfi`` and ``rmsea`` of ``gof()``, which are NaN where it has none.
        """
        return invariance_table(
            self._source.with_rows(), lambda design: type(self)(design).fit(**options)
        )

    def _conclude(
        self,
        fit: Fit,
        request: CovarianceRequest,
        ddf: str,
        changes: VarianceSensitivity | None = None,
        **fields: Any,
    ) -> Estimate:
        """The record of a maximum, with these further fields, once its faults are warned of."""
        fit, findings = checked(self._design, fit)
        findings, name = with_absorbed(self._design, fit, findings), type(self).__name__
        estimate = Estimate.of(self._design, name, fit, request, findings, ddf, changes)
        if request.by_cluster and (ml := fields.get("unrestricted")):
            top = self._design.problem.levels[0]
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
