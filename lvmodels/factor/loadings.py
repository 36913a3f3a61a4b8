"""Loadings, and what they say about items and factors."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats
from lvmodels.core.differentiation import gradients
from lvmodels.display.labels import listed
from lvmodels.display.tables import Table
from lvmodels.factor.items import ItemModel, Items, factor_names, factors_of, items_of
from lvmodels.factor.rotated import rotation_method
from lvmodels.inference.estimate import Estimate, Overview, cached
from lvmodels.inference.moments import LatentDistribution, sds_and_corr
from lvmodels.inference.wald import standard_errors

# What the model fixes, such as a standardised loading of 1, moves only by this share of itself.
_ROUNDING = 1e-12


def loadings(estimate: Estimate) -> pd.DataFrame:
    """The loadings, items by factors: fixed ones too, and zero where there is none.

    In long data the rows are the columns of the loadings formulas.
    """
    design, values = estimate.design, np.append(estimate.values, 1)
    by_factor = [design.loadings[factor] for factor in factors_of(design)]
    every = sorted((one for own in by_factor for one in own), key=lambda one: one.response)
    rows = {label: row for row, label in enumerate(dict.fromkeys(one.label for one in every))}
    table = np.zeros((len(rows), len(by_factor)))
    for column, own in zip(table.T, by_factor, strict=True):
        column[[rows[one.label] for one in own]] = values[[one.parameter for one in own]]
    return pd.DataFrame(table, index=list(rows), columns=factor_names(design))


def std_loadings(estimate: Estimate) -> pd.DataFrame:
    r"""Each loading times the SD of its factor, over the SD of the item's latent response.

    The latent response is the linear predictor plus an error, of variance :math:`\sigma^2`
    (Gaussian), 1 (probit), :math:`\pi^2/3` (logit) or :math:`\pi^2/6` (cloglog). An item with
    a unique factor, or with no such error (counts, gamma, multinomial), is standardised by the
    SD of its linear predictor. All variances are conditional on the covariates.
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

    It is on the scale of `loadings`. The standardised one is ``1 - communalities``.
    """
    return pd.Series(item_model(estimate).unique[0], items_of(estimate).labels, copy=True)


def communalities(estimate: Estimate) -> pd.Series:
    """The factors' share of the variance by which `std_loadings` standardises each item."""
    model = item_model(estimate)
    return pd.Series((model.common / model.total)[0], items_of(estimate).labels)


def factor_corr(estimate: Estimate) -> pd.DataFrame:
    """The correlations of the factors given the covariates, with those that paths induce."""
    design, names = estimate.design, factor_names(estimate.design)
    latent = LatentDistribution(design.problem.structure, estimate.values, factors_of(design))
    return pd.DataFrame(sds_and_corr(latent.cov)[1], index=names, columns=names)


def factor_overview(estimate: Estimate) -> Overview:
    """The summary's lines on the rotation, and for wide data its standardised loadings."""
    overview, design, method = Overview(), estimate.design, rotation_method(estimate)
    if estimate.rotation is not None:
        overview.facts["Rotation"] = str(method)
        overview.notes += estimate.rotation.notes
    if design.spec.wide and "factor" in design.roles:
        items, table = items_of(estimate), std_loadings(estimate)
        # An item with no variance of its own has a communality of 1, and so has a lone loading.
        shared = (
            (communalities(estimate) < 1 - _ROUNDING)
            | items.with_error
            | ("unique" in design.roles)
        )
        shown = shared | (np.count_nonzero(table, axis=1) != 1)
        if shared.any():
            beside = {
                "communality": communalities(estimate),
                "unique var.": unique_variances(estimate),
            }
            table = pd.concat([table, pd.DataFrame(beside)], axis=1)
        rotated = "" if method is None or method.name == "none" else f", rotated by {method.name}"
        if shown.any():
            overview.tables.append(
                Table.from_frame(f"Standardised loadings{rotated}", table[shown])
            )
            overview.notes.append(_standardisation(items, design.roles))
    return overview


@cached
def item_model(estimate: Estimate) -> ItemModel:
    """The items at the estimates, as a stack of one."""
    return items_of(estimate).at(estimate.values[None])


def table_errors(estimate: Estimate, function: Callable[[Floats], Floats]) -> Floats:
    """Standard errors of an analytic function of a stack of values; NaN for what cannot move."""
    table = function(estimate.values[None])[0]
    slopes = np.nan_to_num(gradients(function, estimate.values, estimate.parameters.estimated))
    errors = standard_errors(estimate, slopes.reshape(table.size, -1)).reshape(table.shape)
    return np.where(errors > _ROUNDING * np.abs(table), errors, np.nan)


@cached
def _std_loading_errors(estimate: Estimate) -> Floats:
    return table_errors(estimate, lambda values: items_of(estimate).at(values).std_loadings)


def _standardisation(items: Items, roles: Sequence[str]) -> str:
    with_error = "the SD of the latent response, its error included"
    without = "the SD of the linear predictor" + ", unique factor included" * ("unique" in roles)
    if items.with_error.all() or not items.with_error.any():
        divisor = with_error if items.with_error.all() else without
    else:
        others = listed(np.array(items.labels)[~items.with_error].tolist())
        divisor = f"{with_error}, or for {others} by {without}"
    return (
        f"Standardised loadings are for factors of unit variance and divide by {divisor}. Unique "
        "variances are on the scale of the unstandardised loadings."
    )
