"""Fits to the same data side by side: information criteria and the likelihood-ratio test."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtrc, fdtrc
from statsmodels.tools.sm_exceptions import InvalidTestWarning

from lvmodels.diagnostics.design_effects import effect_of_restriction
from lvmodels.diagnostics.goodness import replicated_g2
from lvmodels.diagnostics.identification.verdict import (
    fitted_weight_scale,
    identified_rank,
)
from lvmodels.diagnostics.nesting import Nesting, plainly_not_nested, position
from lvmodels.diagnostics.observations import difference
from lvmodels.estimate.accuracy import promised
from lvmodels.exceptions import warn
from lvmodels.inference.estimate import Estimate, estimate_of

# Deviances from saturated models that differ by more than this cannot be set side by side.
_SAME_SATURATED = 0.01
_BOOTSTRAP = "bootstrap_lr_test gives a valid p-value"


def compare(fits: Mapping[Any, Any]) -> pd.DataFrame:
    """The log-likelihood, free parameters and information criteria of fits to the same data.

    Parameters
    ----------
    fits : dict
        Results by name. The data may be wide for some and long for others, and discrete
        answers may be coded differently, as for a binomial and a graded model.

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
    named = {f"fits[{name!r}]": results for name, results in fits.items()}
    estimates = check_same_data(named, recoded=True)
    nobs = min(one.nobs for one in estimates)
    rows = [
        [one.llf, one.k_params, one.aic, replace(one, nobs=nobs).bic, replicated_g2(one)]
        for one in estimates
    ]
    table = pd.DataFrame(rows, index=list(fits), columns=["llf", "k_params", "aic", "bic", "g2"])
    table.attrs["nobs"] = nobs
    saturated = table["llf"] + table["g2"] / 2
    errors = [one.ml.integration.llf_error for one in estimates]
    comparable = np.ptp(saturated.to_numpy()) <= _SAME_SATURATED + 2 * np.nansum(errors)
    return table if comparable else table.drop(columns="g2")


def compare_lr_test(estimate: Estimate, restricted: Any) -> tuple[float, float, int]:
    r"""The likelihood-ratio test of a model that is nested in this one.

    If the restriction sets a variance to zero, with or without its correlations, or a
    correlation to 1, the statistic is referred to the chi-bar-square distribution
    :math:`(\chi^2_{df-1} + \chi^2_{df}) / 2` (Stram and Lee 1994). With several such
    parameters, that p-value is an upper bound.

    If this fit has a sandwich covariance, as under sampling weights, the statistic is divided by
    the mean design effect of the restrictions (Rao and Scott 1984), and F on the design's degrees
    of freedom takes the place of chi-square. Fits by REML are compared by maximum likelihood.

    Parameters
    ----------
    restricted : LatentResults

    Returns
    -------
    lr_stat, p_value, df_diff
        As in statsmodels. Only identified parameters count in ``df_diff``.

    Raises
    ------
    ValueError
        For fits to different data or with priors, and for models that are plainly not nested.

    Warns
    -----
    InvalidTestWarning
        For a number of classes or mass points, where ``p_value`` is NaN; for a number of
        factors, where it tends to be too small; and if a fit did not converge.

    Examples
    --------
    >>> import lvmodels as lv
    >>> model = lv.FactorModel.from_formula(
    ...     "y1 + y2 + y3 + y4 ~ 1", lv.datasets.load_influenza(), family="binomial",
    ...     factors={"f": "y1 + y2 + y3 + y4"}, freq_weights="count")
    >>> equal = model.constrain("loading[f,y1] = loading[f,y2] = loading[f,y3]")
    >>> statistic, pvalue, df = model.fit().compare_lr_test(equal.fit())
    >>> df, pvalue > 0.05
    (2, True)
    """
    _, smaller = check_same_data({"this model": estimate, "restricted": restricted}, recoded=True)
    for one in estimate, smaller:
        one.refuse_priors("A likelihood-ratio test")
    if not estimate.request.scales_tests:
        estimate.refuse_sampling_weights("An unscaled likelihood ratio", "a fit with a sandwich")
    ranks = identified_rank(estimate), identified_rank(smaller)
    statistic, df = 2 * (estimate.llf - smaller.llf), ranks[0] - ranks[1]
    designs = estimate.model_design, smaller.model_design
    advice = "Call compare_lr_test on the larger of two nested models, or use lv.compare."
    if df <= 0:
        raise ValueError(
            f"restricted has {ranks[1]} identified parameters and this model has "
            f"{ranks[0]}, so it is not nested in this one. {advice}"
        )
    if extra := plainly_not_nested(*designs, smaller.ml.values):
        raise ValueError(f"restricted is not nested in this model, as it has {extra}. {advice}")
    scale = fitted_weight_scale(estimate)
    accuracy = joint_accuracy(estimate, smaller, scale) * scale
    if statistic < -2 * accuracy:
        raise ValueError(
            f"restricted has the higher log-likelihood, by {-statistic / 2:.4g}. Either it is "
            "not nested in this model, or this fit is not at its maximum: try more starts, "
            "and the same integration for both."
        )
    null = position(estimate, smaller)
    at_edge = null is Nesting.ON_BOUNDARY and df == 1 and estimate.ml.boundary
    statistic = 0.0 if at_edge and statistic < 2 * accuracy else max(statistic, 0.0)
    if estimate.request.scales_tests and statistic:
        statistic /= effect_of_restriction(estimate, smaller, df)
    design_df = np.inf if estimate.ddf == "normal" else estimate.request.df
    pvalue = _upper_tail(statistic, df, design_df)
    if null is Nesting.ON_BOUNDARY:
        pvalue = (pvalue + _upper_tail(statistic, df - 1, design_df)) / 2
    doubts = {
        "A fit did not converge, so the test is unreliable.": not (
            estimate.converged and smaller.converged
        ),
        "The statistic for a number of classes or mass points is not chi-square, so the "
        f"p-value is NaN. {_BOOTSTRAP}; lv.compare gives BIC.": null is Nesting.FEWER_CLASSES,
        "The statistic for a number of factors is only roughly chi-square, and the p-value "
        f"tends to be too small. {_BOOTSTRAP}.": null is Nesting.FEWER_FACTORS,
    }
    for message in filter(doubts.get, doubts):
        warn(message, InvalidTestWarning)
    return statistic, np.nan if null is Nesting.FEWER_CLASSES else pvalue, df


def _upper_tail(statistic: float, df: int, design_df: float) -> float:
    if not df:
        return float(statistic == 0)
    known = np.isinf(design_df)
    return float(chdtrc(df, statistic) if known else fdtrc(df, design_df, statistic / df))


def check_same_data(fits: Mapping[str, Any], recoded: bool = False) -> list[Estimate]:
    """The estimates behind these arguments, provided that their likelihoods can be compared.

    With ``recoded``, they may give the same discrete answers different codes.
    """
    estimates = {name: estimate_of(results, name) for name, results in fits.items()}
    (name, first), *others = estimates.items()
    for other, estimate in others:
        if how := difference(first.model_design, estimate.model_design, recoded):
            raise ValueError(
                f"{name} and {other} were fitted to different data: {how}. Their likelihoods "
                "cannot be compared. Fit both to the same rows, dropping first any that either "
                "model finds incomplete."
            )
    return list(estimates.values())


def joint_accuracy(first: Estimate, second: Estimate, weight_scale: float = 1.0) -> float:
    """How far integration error may move the difference of two log-likelihoods."""
    return sum(
        promised(one.llf / weight_scale, one.ml.integration.dimensions).loglike
        for one in (first, second)
    )
