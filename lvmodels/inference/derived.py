"""Functions of the estimates, with standard errors."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats, Ints
from lvmodels.core.differentiation import differences
from lvmodels.core.structure import Kind
from lvmodels.inference.estimate import Estimate
from lvmodels.inference.wald import (
    CORRELATION,
    POSITIVE,
    PROPORTION,
    REAL,
    estimate_table,
    wald,
    wald_of_params,
)
from lvmodels.spec.options import check_choice
from lvmodels.text import listing

_SCALES = {"identity": REAL, "log": POSITIVE, "logit": PROPORTION, "fisher": CORRELATION}

# Central differences step by this share of a standard error, over which a function is straight.
_STEP = 1e-4
# A smaller share of the value itself would be lost in rounding.
_LEAST_STEP = 1e-9
# For a parameter without a standard error, which gives no scale.
_BLIND_STEP = 1e-6


def exp_params(estimate: Estimate, alpha: float = 0.05) -> pd.DataFrame:
    """Odds, rate or hazard ratios: the exponentials of the fixed effects.

    Only responses with a logit, log or cloglog link have them; class membership's log-odds are
    included. They compare rows with the same latent values. `get_margeff` gives effects on the
    population average.

    Returns
    -------
    DataFrame
        ``estimate``, ``std err``, ``ci_lower`` and ``ci_upper``.
    """
    own = np.isin(estimate.parameters.estimated, ratio_parameters(estimate))
    if not own.any():
        links = dict.fromkeys(response.family.link for response in estimate.design.responses)
        raise ValueError(
            "exp_params() needs fixed effects, other than cuts, under a logit, log or cloglog "
            f"link. The model has none (its links: {listing(links)}). Use get_margeff() or "
            "delta_method()."
        )
    logs = wald_of_params(estimate)
    with np.errstate(over="ignore"):
        ratios, limits = np.exp(logs.estimates[own]), np.exp(logs.intervals(alpha)[own])
    return estimate_table(estimate.parameters.index[own], ratios, ratios * logs.errors[own], limits)


def ratio_parameters(estimate: Estimate) -> Ints:
    """The parameters whose exponentials are ratios."""
    if estimate.kept:
        return estimate.kept.ratios
    design = estimate.design
    structure = design.problem.structure
    gives = [response.family.link_function.gives_ratios for response in design.responses]
    own = structure.of_kind(Kind.MEMBER) | all(gives)
    own |= [bool(one.predictor) for one in structure.parameters]  # log-odds under any link
    # In long data only the rows tell which responses a column reaches.
    for section, source in zip(design.problem.sections, design.sources, strict=True):
        if source.response >= 0 and gives[source.response]:
            own[section.terms.parameter[section.terms.parameter >= 0]] = True
    return np.flatnonzero(own & structure.of_kind(Kind.FIXED, Kind.MEMBER))


def residual_sds(estimate: Estimate) -> list[int]:
    """The parameters that are the residual SDs of normal responses."""
    design = estimate.design
    return [
        number
        for number, one in enumerate(design.problem.structure.parameters)
        if one.printed_kind is Kind.DISPERSION
        and design.responses[one.responses[0]].family.unwrapped.normal
    ]


def scale(estimate: Estimate) -> float:
    """The residual variance of a single Gaussian response, as in MixedLM; otherwise 1."""
    parameters = estimate.design.problem.structure.parameters
    shared = [number for number in residual_sds(estimate) if not parameters[number].item]
    return float(estimate.values[shared[0]] ** 2) if shared else 1.0


def k_constant(estimate: Estimate) -> int:
    """1 if the model estimates an intercept."""
    parameters = estimate.design.problem.structure.parameters
    return int(
        any(
            one.kind is Kind.FIXED
            and one.intercept
            and not (one.item or one.predictor)
            and one.latent_class is None
            for one in (parameters[number] for number in estimate.parameters.estimated)
        )
    )


def delta_method(
    estimate: Estimate,
    function: Callable[[pd.Series], Any],
    alpha: float = 0.05,
    *,
    scale: str = "identity",
) -> pd.DataFrame:
    """Any smooth function of the parameters, with standard errors and intervals.

    Parameters
    ----------
    function : callable
        It takes a Series like `params`, and returns a number, an array, a Series or a dict.
    alpha : float
    scale : {"identity", "log", "logit", "fisher"}
        Where intervals are formed: the others keep them above 0, in (0, 1) or in (-1, 1).

    Returns
    -------
    DataFrame
        ``estimate``, ``std err``, ``ci_lower`` and ``ci_upper``. A function has no standard
        error if the data do not determine it, or if it depends only on parameters that lie on
        the boundary.

    Examples
    --------
    >>> import lvmodels as lv
    >>> res = lv.FactorModel.from_formula(
    ...     "y1 + y2 + y3 ~ 1", lv.datasets.load_influenza(), factors=1,
    ...     family="binomial", freq_weights="count").fit()
    >>> table = res.delta_method(lambda p: {"gap": p["y2:Intercept"] - p["y1:Intercept"]})
    >>> list(table.index), list(table.columns)
    (['gap'], ['estimate', 'std err', 'ci_lower', 'ci_upper'])
    """

    check_choice("scale", scale, *_SCALES)
    if not callable(function):
        raise ValueError(
            f"function={function!r} cannot be called. Pass a function of the parameters, such "
            f"as lambda p: 2 * p[{estimate.parameters.index[0]!r}]."
        )

    def evaluate(params: Floats) -> pd.Series:
        found = function(estimate.parameters.labelled(params.copy()))
        if isinstance(found, pd.DataFrame):
            found = found.T.unstack()
        return pd.Series(found if isinstance(found, Mapping | pd.Series) else np.ravel(found))

    params, errors = estimate.params.to_numpy(), estimate.bse.to_numpy()
    found = evaluate(params).astype(float)
    steps = np.maximum(_STEP * np.minimum(errors, np.abs(params) + 1), _LEAST_STEP * np.abs(params))
    with np.errstate(all="ignore"):
        gradients = differences(
            lambda p: evaluate(p).to_numpy(float),
            params,
            np.arange(len(params)),
            np.nan_to_num(steps, nan=_BLIND_STEP),
        )
        gradients = estimate.parameters.widen(gradients)
        functions = wald(estimate, found.to_numpy(), gradients, _SCALES[scale])
    if len(estimate.fit.boundary):  # a function that is flat there is not thereby known exactly
        functions.errors[~np.delete(gradients, estimate.fit.boundary, axis=1).any(axis=1)] = np.nan
    return functions.table(found.index, alpha)


def variances(estimate: Estimate) -> pd.DataFrame:
    """Variances and covariances, with standard errors and 95% intervals.

    There is a ``var[...]`` row for each ``sd[...]``, a ``cov[...]`` row for each ``corr[...]``,
    and ``var[residual]`` or ``var[residual,item]`` for each ``sigma``. For a latent variable
    that is regressed on others, they are those of its disturbance.
    """
    structure, values = estimate.design.problem.structure, estimate.fit.values
    products: dict[str, list[int]] = {}  # the parameters whose product each row is
    latent = np.append(structure.printed_as(Kind.SD, Kind.CORR), False)
    variables = [variable for variable in structure.variables if latent[variable.sd]]
    for variable in variables:
        products[f"var[{variable.name}]"] = [variable.sd, variable.sd]
    for link in (link for link in structure.correlations if latent[link.parameter]):
        first, second = structure.variables[link.source], structure.variables[link.target]
        products[f"cov[{first.name},{second.name}]"] = [second.sd, first.sd, link.parameter]
    for number in residual_sds(estimate):
        item = structure.parameters[number].item
        products[f"var[residual,{item}]" if item else "var[residual]"] = [number, number]
    for pair, factors in estimate.design.recipe.layout.error_covariances.items():
        products[f"cov[residual,{pair}]"] = factors

    estimates = np.array([values[factors].prod() for factors in products.values()])
    gradients = np.zeros((len(products), len(values)))
    for gradient, factors in zip(gradients, products.values(), strict=True):
        for place, number in enumerate(factors):
            gradient[number] += np.delete(values[factors], place).prod()
    lowest = [0 if len(factors) == 2 else -np.inf for factors in products.values()]
    found = wald(estimate, estimates, gradients, (lowest, np.inf))
    found.errors[found.errors == 0] = np.nan  # fixed, or at zero
    table = found.table(list(products))
    limits = estimate.parameters.widen(wald_of_params(estimate).intervals().T).T
    for variable in variables:
        if variable.sd in estimate.parameters.estimated:
            table.loc[f"var[{variable.name}]", ["ci_lower", "ci_upper"]] = limits[variable.sd] ** 2
    return table
