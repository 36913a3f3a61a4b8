"""Several fits side by side, and how one model lies within another."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import numpy as np
import pandas as pd

from lvmodels.api.results_core import ResultsCore
from lvmodels.arrays import Floats
from lvmodels.core.structure import Kind, Structure
from lvmodels.design.design import Design
from lvmodels.diagnostics.observations import same_rows
from lvmodels.text import listing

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
    from lvmodels.diagnostics.observations import difference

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
    from lvmodels.diagnostics.goodness import GoodnessOfFit
    from lvmodels.diagnostics.patterns import why_no_patterns

    design = results._model._design
    if not len(design.used) or why_no_patterns(design.problem):
        return np.nan
    fit = GoodnessOfFit(design, results._maximum, results.k_params)
    return fit.g2 if fit._replicated else np.nan


class Null(Enum):
    """Where the smaller model lies in the larger."""

    INSIDE = auto()
    ON_BOUNDARY = auto()
    FEWER_FACTORS = auto()  # the loadings of the absent factor are not identified
    FEWER_CLASSES = auto()


def plainly_not_nested(full: Design, restricted: Design, values: Floats) -> str | None:
    """What the restricted model has that the full one cannot, as far as that is plain.

    ``values`` are the restricted model's estimates.
    """
    allowed = {(one.family, one.link) for one in full.responses}
    allowed |= {("poisson", link) for family, link in allowed if family == "negbin"}
    for response in restricted.responses:
        binary = len(response.categories) == 2 and ("binomial", response.link) in allowed
        if (response.family, response.link) not in allowed and not binary:
            return f"a {response.family} response with the {response.link} link"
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


def position(full: Design, restricted: Design) -> Null:
    large, small = full.problem.structure, restricted.problem.structure
    if _classes(large) != _classes(small):
        return Null.FEWER_CLASSES
    if _normals(large) > _normals(small):
        if _free_loadings(large) > _free_loadings(small):
            return Null.FEWER_FACTORS
        # With fixed SDs, items' own effects only set the scale of their latent responses.
        sds = [v.sd for v, r in zip(large.variables, full.roles, strict=True) if r == "correlated"]
        if not sds or np.isnan(large.restrictions.fixed[sds]).any():
            return Null.ON_BOUNDARY
    overdispersed = [sum(one.family == "negbin" for one in d.responses) for d in (full, restricted)]
    if overdispersed[0] > overdispersed[1] or _at_one(small) > _at_one(large):
        return Null.ON_BOUNDARY
    return Null.INSIDE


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
    broken = np.abs(matrix @ values - constants) > 1e-6 * (np.abs(matrix) @ np.abs(values)) + 1e-12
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
    large = np.column_stack([full.exog.to_numpy(), np.ones(len(small))])
    large = large / np.linalg.norm(large, axis=0).clip(1e-300)
    residuals = small.to_numpy() - large @ np.linalg.lstsq(large, small.to_numpy(), rcond=None)[0]
    outside = np.linalg.norm(residuals, axis=0) > 1e-7 * np.linalg.norm(small.to_numpy(), axis=0)
    return list(small.columns[outside])
