"""Several fits side by side."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from lvmodels.results.core import ResultsCore

# Deviances from saturated models that differ by more than this cannot be set side by side.
_SAME_SATURATED = 0.01


def compare(fits: Mapping[Any, ResultsCore]) -> pd.DataFrame:
    """The log-likelihood, free parameters and information criteria of fits to the same data.

    Parameters
    ----------
    fits : dict
        Results by name. The data may be wide for some and long for others.

    Returns
    -------
    DataFrame
        A row for each fit, with ``llf``, ``k_params``, ``aic`` and ``bic``. Every ``bic`` takes
        the smallest ``nobs`` as its sample size, which is the number of subjects if any fit is to
        wide data; it is kept in ``attrs["nobs"]``. ``g2``, as in `LatentResults.gof`, is there
        where responses are categorical, some clusters share their covariates, and all fits count
        their patterns in the same strata.

    Raises
    ------
    ValueError
        If the fits are to different data.

    Examples
    --------
    >>> import lvmodels as lv
    >>> fits = {
    ...     link: lv.FactorModel.from_formula(
    ...         "y1 + y2 + y3 + y4 ~ 1", lv.datasets.load_influenza(), factors=1,
    ...         family="binomial", link=link, freq_weights="count").fit()
    ...     for link in ("logit", "probit")}
    >>> list(lv.compare(fits).columns)
    ['llf', 'k_params', 'aic', 'bic', 'g2']
    """
    if not isinstance(fits, Mapping) or not fits:
        raise ValueError(
            f"fits must be a dict of one or more results, such as {{'small': a, 'large': b}}, not "
            f"{'an empty' if isinstance(fits, Mapping) else 'a'} {type(fits).__name__}."
        )
    check_same_data({f"fits[{name!r}]": results for name, results in fits.items()})
    nobs = min(results.nobs for results in fits.values())
    rows = [
        [one.llf, one.k_params, one.aic, np.log(nobs) * one.k_params - 2 * one.llf, _g2(one)]
        for one in fits.values()
    ]
    table = pd.DataFrame(rows, index=list(fits), columns=["llf", "k_params", "aic", "bic", "g2"])
    table.attrs["nobs"] = nobs
    saturated = table["llf"] + table["g2"] / 2
    errors = [one.integration.llf_error for one in fits.values()]
    comparable = np.ptp(saturated.to_numpy()) <= _SAME_SATURATED + 2 * np.nansum(errors)
    return table if comparable else table.drop(columns="g2")


def check_results(fits: Mapping[str, Any]) -> None:
    for argument, results in fits.items():
        if not isinstance(results, ResultsCore):
            raise ValueError(
                f"{argument} is a {type(results).__name__}, but must be the results of fitting an "
                "lvmodels model, as model.fit() returns."
            )


def check_same_data(fits: Mapping[str, ResultsCore]) -> None:
    """Refuse fits, named as the user's arguments are, whose likelihoods cannot be compared."""
    from lvmodels.diagnostics.same_data import difference

    check_results(fits)
    (name, first), *others = fits.items()
    for other, results in others:
        if how := difference(first._model._design, results._model._design):
            raise ValueError(
                f"{name} and {other} were fitted to different data: {how}. Their likelihoods "
                "cannot be compared. Fit both to the same rows, dropping first any that either "
                "model finds incomplete."
            )


def _g2(results: ResultsCore) -> float:
    from lvmodels.diagnostics.patterns import why_no_patterns
    from lvmodels.results.goodness import GoodnessOfFit

    design = results._model._design
    if not len(design.used) or why_no_patterns(design.problem):
        return np.nan
    fit = GoodnessOfFit(design, results._maximum, results.k_params)
    return fit.g2 if fit._replicated else np.nan
