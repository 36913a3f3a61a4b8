"""What a model offers before it is fitted: its data, its parameters and its likelihood."""

from copy import copy
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import pandas as pd
from statsmodels.base.model import GenericLikelihoodModel

from lvmodels.api import arguments, saving
from lvmodels.api.delegation import model_method, unavailable
from lvmodels.arrays import Floats
from lvmodels.design.design import Design
from lvmodels.diagnostics import moment_matching
from lvmodels.diagnostics.identification.verdict import model_identification
from lvmodels.estimate.likelihood import Likelihood
from lvmodels.estimate.origins import check_digits
from lvmodels.inference.estimate import (
    LazyDesign,
    ShownParameters,
    oblique_design,
)
from lvmodels.integrate.integrator import Evaluation
from lvmodels.parallel import threads
from lvmodels.resample.simulation import simulate_at
from lvmodels.storage import Storable


class SpecifiedModel(Storable, GenericLikelihoodModel):
    """A design behind statsmodels' interface. `LatentModel` adds the ways to fit it."""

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
                table[source.rows, 0] = section.marks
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
                "kind": [parameter.printed_kind.value for parameter in structure.parameters],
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
        weight = self._design.problem.clusters.weight
        parts = self._evaluate(params, 0, by_cluster=True).cluster_loglike
        return parts if weight is None else parts * weight

    def score(self, params: Any) -> Floats:
        """The gradient of `loglike`. Tied parameters are differentiated separately."""
        return np.asarray(self._evaluate(params, 1).score)

    def score_obs(self, params: Any) -> Floats:
        """Each top-level cluster's part of `score`, its weight included."""
        weight = self._design.problem.clusters.weight
        parts = np.asarray(self._evaluate(params, 1, by_cluster=True).cluster_scores)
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
        likelihood, structure = model._likelihood, model._design.problem.structure
        with threads():
            check_digits(structure, values, lambda near: likelihood.at(near, 0).loglike)
            return likelihood.at(values, order, by_cluster=by_cluster)

    @cached_property
    def _likelihood(self) -> Likelihood:
        return Likelihood(self._source.with_rows().problem)

    @cached_property
    def _oblique(self) -> Self:
        return type(self)(oblique_design(self._design))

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
        model._source = LazyDesign(saving.upgraded_design(plain["design"], version))
        model._label(plain["formula"], plain["nobs"], plain["responses"], plain["names"])
        return model
