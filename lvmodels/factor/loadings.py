"""Loadings, and what they say about items and factors."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats
from lvmodels.core.differentiation import gradients
from lvmodels.factor.items import ItemModel, factor_names, factors_of, items_of
from lvmodels.inference.estimate import Estimate, cached
from lvmodels.inference.moments import sds_and_corr
from lvmodels.inference.wald import REAL, Bounds, Wald, wald

# What the model fixes, such as a standardised loading of 1, moves only by this share of itself.
ROUNDING = 1e-12


def loadings(estimate: Estimate) -> pd.DataFrame:
    """The loadings, items by factors: fixed ones too, and zero where there is none.

    In long data the rows are the columns of the loadings formulas.
    """
    design, values = estimate.design, np.append(estimate.values, 1)
    by_factor = [design.loadings[factor] for factor in factors_of(design)]
    every = [one for own in by_factor for one in own if not one.path]
    every.sort(key=lambda one: one.response)
    rows = {label: row for row, label in enumerate(dict.fromkeys(one.label for one in every))}
    table = np.zeros((len(rows), len(by_factor)))
    for column, own in zip(table.T, by_factor, strict=True):
        shown = [one for one in own if one.label in rows]
        column[[rows[one.label] for one in shown]] = values[[one.parameter for one in shown]]
    return pd.DataFrame(table, index=list(rows), columns=factor_names(design))


def std_loadings(estimate: Estimate) -> pd.DataFrame:
    r"""Each loading times the SD of its factor, over the SD of the item's latent response.

    The latent response is the linear predictor plus an error, of variance :math:`\sigma^2`
    (Gaussian), 1 (probit), :math:`\pi^2/3` (logit) or :math:`\pi^2/6` (cloglog). An item with
    a unique factor, or with no such error (counts, gamma, multinomial), is standardised by the
    SD of its linear predictor. Variances count what covariates explain, and are those at the
    factor's own level, as in lavaan's ``std.all``.
    """
    items = items_of(estimate)
    table = item_model(estimate).std_loadings[0]
    return pd.DataFrame(table, items.labels, items.factor_names)


def std_loadings_se(estimate: Estimate) -> pd.DataFrame:
    """Standard errors of `std_loadings`, by the delta method; NaN where there is no loading."""
    items = items_of(estimate)
    return pd.DataFrame(_std_loading_errors(estimate), items.labels, items.factor_names, copy=True)


def unique_variances(estimate: Estimate) -> pd.Series:
    """The variance of each item's unique factor, or else of its latent response's error.

    It is on the scale of `loadings`. The standardised one is ``1 - rsquared``.
    """
    return pd.Series(item_model(estimate).unique[0], items_of(estimate).labels, copy=True)


def communalities(estimate: Estimate) -> pd.Series:
    """The factors' share of each item's variance, at the innermost level where it has one."""
    items, model = items_of(estimate), item_model(estimate)
    levels = (items.loads * model.levels).max(axis=1)
    return pd.Series(model.shares[0, levels, np.arange(len(levels))], items.labels)


def factor_corr(estimate: Estimate) -> pd.DataFrame:
    """The correlations of the factors, level by level, with those that covariates and paths
    induce."""
    model, names = item_model(estimate), factor_names(estimate.design)
    count, levels = len(names), model.levels
    corr = sds_and_corr(model.covs[0])[1][levels, np.arange(count), :count]
    return pd.DataFrame(np.where(levels[:, None] == levels, corr, 0), index=names, columns=names)


def explained_variance(estimate: Estimate) -> pd.DataFrame:
    """Each factor's ``sum_of_squares`` of `std_loadings`, and its ``share``: that over the number
    of items. The shares of correlated factors do not add up to the common variance."""
    table = std_loadings(estimate)
    squares = (table**2).sum()
    return pd.DataFrame({"sum_of_squares": squares, "share": squares / len(table)})


@cached
def item_model(estimate: Estimate) -> ItemModel:
    """The items at the estimates, as a stack of one."""
    return shown_model(estimate, estimate.values[None])


def shown_model(estimate: Estimate, values: Floats) -> ItemModel:
    items = items_of(estimate)
    return items.given_covariates(values) if estimate.pooled_standardising else items.at(values)


def wald_of(
    estimate: Estimate, function: Callable[[Floats], Floats], bounds: Bounds = REAL
) -> Wald:
    """Of an analytic function of a stack of values, flattened. What cannot move has no error."""
    figures = function(estimate.values[None]).ravel()
    slopes = np.nan_to_num(gradients(function, estimate.values, estimate.parameters.estimated))
    found = wald(estimate, figures, slopes.reshape(len(figures), -1), bounds)
    found.errors[~(found.errors > ROUNDING * np.abs(figures))] = np.nan
    return found


@cached
def _std_loading_errors(estimate: Estimate) -> Floats:
    errors = wald_of(estimate, lambda values: shown_model(estimate, values).std_loadings).errors
    return errors.reshape(items_of(estimate).loads.shape)
