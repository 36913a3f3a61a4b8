"""The likelihood and its maximisation, shared by every model."""

import warnings
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pandas as pd
from statsmodels.base.model import GenericLikelihoodModel
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from lvmodels.api.arguments import check_rule, checked_start, values_from
from lvmodels.api.results import LatentResults
from lvmodels.arrays import Floats
from lvmodels.design.design import Design
from lvmodels.display.progress import progress_bar
from lvmodels.estimate.fit import Fit, FitOptions
from lvmodels.estimate.fitting import maximise
from lvmodels.estimate.likelihood import Likelihood
from lvmodels.exceptions import IdentificationWarning
from lvmodels.inference.covariance import CovarianceRequest
from lvmodels.inference.estimate import Estimate, Findings, LazyDesign, ShownParameters
from lvmodels.integrate.integrator import Evaluation
from lvmodels.parallel import threads
from lvmodels.spec.options import check_count, check_jobs, check_rng
from lvmodels.storage import Storable

Results = TypeVar("Results", bound=LatentResults)


class Reporting(NamedTuple):
    """How a fit is to be reported, checked before the work begins."""

    covariance: CovarianceRequest
    rotate: Callable[[Any], Any]


class ModelCore(Storable, GenericLikelihoodModel):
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

    # ---- Before fitting

    @cached_property
    def endog(self) -> Floats:
        """The coded responses of the rows used; on wide data, a column for each item."""
        design = self._fitted_design()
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
        return self._fitted_design().exog.to_numpy()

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

    def _values(self, params: Any) -> Floats:
        """The engine's ``values`` for a user's ``params``."""
        return values_from(self._design.problem.structure, params, "params")

    def _evaluate(self, params: Any, order: int, by_cluster: bool = False) -> Evaluation:
        values = self._values(params)
        with threads():
            return self._likelihood.at(values, order, by_cluster=by_cluster)

    @cached_property
    def _likelihood(self) -> Likelihood:
        return Likelihood(self._fitted_design().problem)

    # ---- Fitting

    def fit(
        self,
        start_params: Any = None,
        *,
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
        """Maximise the likelihood by Newton's method.

        Parameters
        ----------
        start_params : array_like, Series or dict, optional
            Starting values on the printed scale. A Series or dict may name only some parameters.
        integration : {"auto", "adaptive", "hermite", "laplace", "qmc"}
            ``"auto"`` refines its rule until a finer one no longer matters. Any other is used
            exactly as asked, and the summary reports its error.
        points : int, optional
            Points per dimension for ``"adaptive"`` and ``"hermite"``; draws for ``"qmc"``.
        cov_type : {"nonrobust", "robust", "cluster"}, optional
            The inverse of the observed information, or the sandwich over top-level clusters (the
            default under sampling weights) or over the clusters in ``cov_kwds``.
        cov_kwds : dict, optional
            ``{"groups": column}`` for ``cov_type="cluster"``.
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
        check_rule(integration, points)
        check_count("starts", starts)
        check_count("maxiter", maxiter, least=0)
        check_jobs(n_jobs)
        reporting = self._reporting(cov_type, cov_kwds, rotation)
        with progress_bar(disp, "Fitting") as advance, threads(n_jobs):
            fit = maximise(
                self._design.problem,
                FitOptions(integration, points, starts, maxiter),
                start=None if start_params is None else self._start(start_params),
                rng=check_rng(rng),
                by_cluster=reporting.covariance.by_cluster,
                progress=lambda loglike, rule: advance(f"log-likelihood {loglike:.3f}, {rule}"),
            )
            return self._finish(fit, reporting, LatentResults)

    def _start(self, start_params: Any) -> Floats:
        return checked_start(self._design, start_params)

    def _reporting(
        self,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
        rotation: Any = "varimax",
    ) -> Reporting:
        covariance = CovarianceRequest.check(self._fitted_design(), cov_type, cov_kwds)
        return Reporting(covariance, self._rotator(rotation))

    def _finish(
        self,
        fit: Fit,
        reporting: Reporting,
        results_class: type[Results],
        *,
        warn: bool = True,
        **extras: Any,
    ) -> Results:
        """The results of a maximum. Warnings point at the caller of the method that calls this."""
        findings, request = self._examine(fit), reporting.covariance
        estimate = Estimate.of(self._design, type(self).__name__, fit, request, findings)
        results = results_class(self, replace(estimate, source=self._source, **extras))
        if warn:
            for message in results._shortfalls():
                warnings.warn(message, ConvergenceWarning, stacklevel=3)
            for message in findings.warnings:
                warnings.warn(message, IdentificationWarning, stacklevel=3)
        return reporting.rotate(results)

    def _examine(self, fit: Fit) -> Findings:
        """Hook: the check of identification that follows every fit."""
        raise NotImplementedError

    def _rotator(self, rotation: Any) -> Callable[[Any], Any]:
        """Hook: check ``rotation``, and give the function that applies it to finished results."""
        return lambda results: results

    def _naming(self, names: list[str]) -> Self:
        """This model under some results' parameter names, where statsmodels looks for them."""
        if names == self.data.param_names:
            return self
        model = copy(self)
        model._label(self.formula, self.nobs, self._responses, names)
        return model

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
    def _from_plain(cls, plain: dict[str, Any]) -> Self:
        model = object.__new__(cls)
        model._source = LazyDesign(plain["design"])
        model._label(plain["formula"], plain["nobs"], plain["responses"], plain["names"])
        return model

    @property
    def _design(self) -> Design:
        return self._source.built

    def _without_rows(self) -> Self:
        return type(self)(self._design.without_rows())

    def _fitted_design(self) -> Design:
        """`_design`, for work that needs the fitted rows."""
        return self._source.with_rows()
