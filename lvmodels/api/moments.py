"""Matching another model's latent moments."""

from contextlib import suppress

import numpy as np
import pandas as pd

from lvmodels.api.model_core import ModelCore
from lvmodels.api.results import LatentResults
from lvmodels.arrays import Floats
from lvmodels.core.canonical import canonical_matrix
from lvmodels.design.design import Design
from lvmodels.diagnostics.comparison import check_results
from lvmodels.estimate.starts.values import start_values
from lvmodels.parallel import threads


class MomentMixin(ModelCore):
    def match_moments(self, results: LatentResults) -> pd.Series:
        """This model's parameters that give the latent responses the moments of another fit.

        The thresholds and correlations of `LatentResults.latent_moments` are matched, at all
        values of the covariates. This is the general form of equations 23 to 26 of Rabe-Hesketh
        and Skrondal (2001). So is the correlation between two trials of one response, if this
        model can. Between probit models the likelihood is then the same. If the moments do not
        determine every parameter, the result is one of the solutions.

        Parameters
        ----------
        results : LatentResults
            A fit of any model with this one's items.

        Returns
        -------
        Series
            Laid out as ``params``, for `loglike` or as ``start_params``.

        Raises
        ------
        ValueError
            If no parameters match. It names the moment that is out of reach, or the correlation
            that would have to exceed 1.

        Examples
        --------
        >>> import lvmodels as lv
        >>> flu = lv.datasets.load_influenza()
        >>> options = {"factors": 1, "family": "binomial", "freq_weights": "count"}
        >>> logit = lv.FactorModel.from_formula("y1 + y2 + y3 + y4 ~ 1", flu, **options).fit()
        >>> probit = lv.FactorModel.from_formula(
        ...     "y1 + y2 + y3 + y4 ~ 1", flu, link="probit", **options)
        >>> print(f"{(logit.params / probit.match_moments(logit)).mean():.4f}")  # pi / sqrt(3)
        1.8138
        """
        from lvmodels.diagnostics.equivalence import (
            items_with_trials,
            matching_values,
            side_by_side,
        )

        check_results({"results": results})
        design = self._fitted_design()
        problem = design.problem
        if problem.structure.mixtures:
            raise ValueError(
                "Means and correlations do not determine latent classes or mass points. Call "
                "match_moments on a model with normal latent variables."
            )
        own, other = design, results._model._design
        if own.spec.wide == other.spec.wide and _has_columns_for(own, other):
            # This model's rows serve both, whatever data the other was fitted to.
            rows = own.frame.iloc[own.used]
            own, other = (one.for_data(rows, responses=False) for one in (own, other))
        else:
            results._fitted_design()

        def matched(with_trials: set[str]) -> Floats:
            side, source = side_by_side(own, other, with_trials)
            return matching_values(side, source.at(results._maximum.values), start_values(problem))

        values = None
        with threads():
            if with_trials := items_with_trials(design):
                with suppress(ValueError):
                    values = matched(with_trials)
            values = matched(set()) if values is None else values
        values = canonical_matrix(problem, values) @ values
        estimated = np.isnan(problem.structure.restrictions.fixed)
        return pd.Series(values, index=problem.structure.names)[estimated]


def _has_columns_for(own: Design, other: Design) -> bool:
    weights = {*other.spec.freq_weights.values(), *other.spec.sampling_weights.values()}
    return {*other.frame} - weights <= {*own.frame}
