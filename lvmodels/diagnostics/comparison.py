"""Fits to the same data side by side: information criteria and the likelihood-ratio test."""

from collections.abc import Mapping
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtrc
from statsmodels.tools.sm_exceptions import InvalidTestWarning

from lvmodels.arrays import Floats
from lvmodels.core.structure import Kind, Structure
from lvmodels.design.design import Design
from lvmodels.diagnostics.goodness import replicated_g2
from lvmodels.diagnostics.identification.uncertainty import unit_rows
from lvmodels.diagnostics.identification.verdict import identified_rank, on_boundary
from lvmodels.diagnostics.observations import difference, same_rows
from lvmodels.estimate.accuracy import promised
from lvmodels.exceptions import warn
from lvmodels.families import Support
from lvmodels.inference.estimate import Estimate, estimate_of
from lvmodels.text import listing

# Deviances from saturated models that differ by more than this cannot be set side by side.
_SAME_SATURATED = 0.01
# A constraint is broken beyond this share of its terms plus this amount, which rounding leaves.
_BROKEN_SHARE, _BROKEN_AMOUNT = 1e-6, 1e-12
# A column lies outside the span of others if more than this share of its length does.
_OUTSIDE_SPAN = 1e-7
_BOOTSTRAP = "bootstrap_lr_test gives a valid p-value"


def compare(fits: Mapping[Any, Any]) -> pd.DataFrame:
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
    estimates = check_same_data({f"fits[{name!r}]": results for name, results in fits.items()})
    nobs = min(one.nobs for one in estimates)
    rows = [
        [one.llf, one.k_params, one.aic, replace(one, nobs=nobs).bic, replicated_g2(one)]
        for one in estimates
    ]
    table = pd.DataFrame(rows, index=list(fits), columns=["llf", "k_params", "aic", "bic", "g2"])
    table.attrs["nobs"] = nobs
    saturated = table["llf"] + table["g2"] / 2
    errors = [one.maximum.integration.llf_error for one in estimates]
    comparable = np.ptp(saturated.to_numpy()) <= _SAME_SATURATED + 2 * np.nansum(errors)
    return table if comparable else table.drop(columns="g2")


def compare_lr_test(estimate: Estimate, restricted: Any) -> tuple[float, float, int]:
    r"""The likelihood-ratio test of a model that is nested in this one.

    If the restriction sets a variance to zero, with or without its correlations, or a
    correlation to 1, the statistic is referred to the chi-bar-square distribution
    :math:`(\chi^2_{df-1} + \chi^2_{df}) / 2` (Stram and Lee 1994). With several such
    parameters, that p-value is an upper bound.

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
        Under sampling weights, for fits to different data, and for models that are plainly
        not nested.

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
    _, smaller = check_same_data({"this model": estimate, "restricted": restricted})
    for one in estimate, smaller:
        one.refuse_sampling_weights("A likelihood-ratio test", "wald_test")
    ranks = identified_rank(estimate), identified_rank(smaller)
    statistic, df = 2 * (estimate.llf - smaller.llf), ranks[0] - ranks[1]
    designs = estimate.model_design, smaller.model_design
    advice = "Call compare_lr_test on the larger of two nested models, or use lv.compare."
    if df <= 0:
        raise ValueError(
            f"restricted has {ranks[1]} identified parameters and this model has "
            f"{ranks[0]}, so it is not nested in this one. {advice}"
        )
    if extra := _plainly_not_nested(*designs, smaller.maximum.values):
        raise ValueError(f"restricted is not nested in this model, as it has {extra}. {advice}")
    accuracy = joint_accuracy(estimate, smaller)
    if statistic < -2 * accuracy:
        raise ValueError(
            f"restricted has the higher log-likelihood, by {-statistic / 2:.4g}. Either it is "
            "not nested in this model, or this fit is not at its maximum: try more starts, "
            "and the same integration for both."
        )
    null = _position(*designs)
    at_edge = null is _Nesting.ON_BOUNDARY and df == 1 and on_boundary(estimate)
    statistic = 0.0 if at_edge and statistic < 2 * accuracy else max(statistic, 0.0)
    pvalue = float(chdtrc(df, statistic))
    if null is _Nesting.ON_BOUNDARY:
        pvalue = (pvalue + float(chdtrc(df - 1, statistic) if df > 1 else statistic == 0)) / 2
    doubts = {
        "A fit did not converge, so the test is unreliable.": not (
            estimate.converged and smaller.converged
        ),
        "The statistic for a number of classes or mass points is not chi-square, so the "
        f"p-value is NaN. {_BOOTSTRAP}; lv.compare gives BIC.": null is _Nesting.FEWER_CLASSES,
        "The statistic for a number of factors is only roughly chi-square, and the p-value "
        f"tends to be too small. {_BOOTSTRAP}.": null is _Nesting.FEWER_FACTORS,
    }
    for message in filter(doubts.get, doubts):
        warn(message, InvalidTestWarning)
    return statistic, np.nan if null is _Nesting.FEWER_CLASSES else pvalue, df


def check_same_data(fits: Mapping[str, Any]) -> list[Estimate]:
    """The estimates behind these arguments, provided that their likelihoods can be compared."""
    estimates = {name: estimate_of(results, name) for name, results in fits.items()}
    (name, first), *others = estimates.items()
    for other, estimate in others:
        if how := difference(first.model_design, estimate.model_design):
            raise ValueError(
                f"{name} and {other} were fitted to different data: {how}. Their likelihoods "
                "cannot be compared. Fit both to the same rows, dropping first any that either "
                "model finds incomplete."
            )
    return list(estimates.values())


def joint_accuracy(first: Estimate, second: Estimate, weight_scale: float = 1.0) -> float:
    """How far integration error may move the difference of two log-likelihoods."""
    return sum(
        promised(one.llf / weight_scale, one.maximum.integration.dimensions).loglike
        for one in (first, second)
    )


class _Nesting(Enum):
    """Where the smaller model lies in the larger."""

    INSIDE = auto()
    ON_BOUNDARY = auto()
    FEWER_FACTORS = auto()  # the loadings of the absent factor are not identified
    FEWER_CLASSES = auto()


def _plainly_not_nested(full: Design, restricted: Design, values: Floats) -> str | None:
    """What the restricted model has that the full one cannot, as far as that is plain.

    ``values`` are the restricted model's estimates.
    """
    families = [response.family for response in full.responses]
    families += [family.limit for family in families if family.limit]
    allowed = {(type(family), family.link) for family in families}
    binary_links = {family.link for family in families if family.support is Support.SUCCESSES}
    for response in restricted.responses:
        family = response.family
        binary = len(response.categories) == 2 and family.link in binary_links
        if (type(family), family.link) not in allowed and not binary:
            return f"a {family} response with the {family.link} link"
    large, small = full.problem.structure, restricted.problem.structure
    if _classes(small) > 1 and not large.mixtures:
        return "latent classes or mass points"
    if _normals(small) and not _normals(large):
        return "normal latent variables"
    if full.spec.wide == restricted.spec.wide:
        groupings = {frozenset(grouping.columns) for grouping in full.groupings}
        sizes = {level.size for level in full.problem.levels}
        for variable in small.variables:
            grouping = restricted.groupings[variable.level]
            known = frozenset(grouping.columns) in groupings or len(grouping.labels) in sizes
            if not known and (variable.sd < 0 or small.restrictions.fixed[variable.sd] != 0):
                return f"a latent variable for {grouping.name!r}"
    if large.regressions or large.mixtures:
        return None  # covariates may then act through the latent variables
    if large.names == small.names and (broken := _broken_constraints(large, values)):
        return f"values of {listing(broken)} that the other's constraints forbid"
    if same_rows(full, restricted) and (columns := _further_columns(full, restricted)):
        return f"the fixed effects {listing(columns)}"
    return None


def _position(full: Design, restricted: Design) -> _Nesting:
    large, small = full.problem.structure, restricted.problem.structure
    if _classes(large) != _classes(small):
        return _Nesting.FEWER_CLASSES
    if _normals(large) > _normals(small):
        if _free_loadings(large) > _free_loadings(small):
            return _Nesting.FEWER_FACTORS
        # With fixed SDs, items' own effects only set the scale of their latent responses.
        sds = [v.sd for v, r in zip(large.variables, full.roles, strict=True) if r == "correlated"]
        if not sds or np.isnan(large.restrictions.fixed[sds]).any():
            return _Nesting.ON_BOUNDARY
    with_limit = [sum(bool(one.family.limit) for one in d.responses) for d in (full, restricted)]
    if with_limit[0] > with_limit[1] or _at_one(small) > _at_one(large):
        return _Nesting.ON_BOUNDARY
    return _Nesting.INSIDE


def _classes(structure: Structure) -> int:
    return int(np.prod([mixture.classes for mixture in structure.mixtures]))


def _normals(structure: Structure) -> int:
    fixed = structure.restrictions.fixed
    return sum(variable.sd >= 0 and fixed[variable.sd] != 0 for variable in structure.variables)


def _free_loadings(structure: Structure) -> int:
    return int(structure.of_kind(Kind.LOADING)[structure.restrictions.free].sum())


def _at_one(structure: Structure) -> int:
    return int((np.abs(structure.restrictions.fixed[structure.of_kind(Kind.CORR)]) == 1).sum())


def _broken_constraints(structure: Structure, values: Floats) -> list[str]:
    """Constraints that may only set a latent variable's scale or sign are not judged."""
    matrix, constants = structure.restrictions.matrix, structure.restrictions.constants
    scaling = matrix[:, structure.of_kind(Kind.LOADING, Kind.PATH, Kind.SD)].any(axis=1)
    sets_zero = (np.count_nonzero(matrix, axis=1) == 1) & (constants == 0)
    rounding = _BROKEN_SHARE * (np.abs(matrix) @ np.abs(values)) + _BROKEN_AMOUNT
    broken = np.abs(matrix @ values - constants) > rounding
    broken &= sets_zero | ~scaling
    return [structure.names[number] for number in structure.restrictions.pivots[broken]]


def _further_columns(full: Design, restricted: Design) -> list[str]:
    """The restricted model's columns of fixed effects that the full model's do not span."""
    structure = restricted.problem.structure
    constrained = structure.restrictions.matrix[:, structure.of_kind(Kind.FIXED)].any()
    if constrained or full.spec.thresholds or full.spec.item != restricted.spec.item:
        return []
    small = restricted.exog
    if {*small} <= {*full.exog}:
        return []
    large = unit_rows(np.vstack([full.exog.to_numpy().T, np.ones(len(small))])).T
    wanted = unit_rows(small.to_numpy().T).T
    residuals = wanted - large @ np.linalg.lstsq(large, wanted, rcond=None)[0]
    return list(small.columns[np.linalg.norm(residuals, axis=0) > _OUTSIDE_SPAN])
