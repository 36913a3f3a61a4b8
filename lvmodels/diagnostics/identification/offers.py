"""Weak priors that would keep estimates finite or off an edge, as code that can be pasted.

Their scales are in units that move a linear predictor by about 1, so they suit any data.
"""

from collections.abc import Iterable

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.problem import Problem
from lvmodels.core.roles import Roles, column_sizes, dispersion_units, rotating, spans
from lvmodels.core.structure import Kind, Parameter, arrow_table
from lvmodels.design.design import Design
from lvmodels.design.priors import named
from lvmodels.families import Range
from lvmodels.spec.priors import prior_text

# The SD of an effect over its column's whole range, and of a loading; and the scale of an SD.
_EFFECT, _LOADING, _SD = 5.0, 2.0, 1.0
# A gamma of this scale only rises over any likely value, as Chung et al. (2013) advise.
_FAR = 100.0
_WITHIN = {Range.CORRELATION: "beta(2, 2, loc=-1, scale=2)", Range.PROPORTION: "beta(5, 17)"}


def against_running(design: Design, parameters: Iterable[int]) -> str:
    """For parameters that the data do not limit."""
    problem, roles = design.problem, Roles(design.problem)
    structure, offered = problem.structure, {}
    mixed, free = rotating(structure), np.isnan(structure.restrictions.fixed)
    is_loading = structure.printed_as(Kind.LOADING) & free
    for number in parameters:
        parameter, name = structure.parameters[number], structure.names[number]
        if parameter.range in _WITHIN:
            offered[_key(parameter)] = _WITHIN[parameter.range]
        elif parameter.kind is Kind.SD or is_loading[number]:
            # Whatever else sets the variable's scale would take the place of one that is held.
            variable = parameter.variables[0]
            own = is_loading & (mixed if mixed[number] else roles.loading_of == variable)
            if own.any():
                key = structure.names[own.argmax()].partition(",")[0] + ",*]"
                scale = _rounded(_LOADING / roles.sizes[own].min())
                offered["loading[*]" if mixed[number] else key] = f"norm(0, {scale})"
            if (sd := structure.variables[variable].sd) >= 0 and free[sd]:
                scale = _rounded(_SD * _sd_units(roles)[sd])
                offered[structure.names[sd]] = f"gamma(2, scale={scale})"
        elif parameter.range is Range.REAL and not mixed[number]:
            span = spans(problem)[number] or roles.sizes[number]
            offered[name] = f"norm(0, {_rounded(_EFFECT / span)})"
    return _argument(design, offered)


def without_constants(problem: Problem, separated: list[int]) -> list[int]:
    """Less the intercepts and cuts that are finite once the effects beside them are.

    A constant's size depends on the covariates' origins, so no one prior suits it.
    """
    structure = problem.structure
    is_effect = structure.of_kind(Kind.FIXED, Kind.CUT, Kind.PATH)
    is_effect &= [bool(one.column) and not one.intercept for one in structure.parameters]
    beside = {k for own in separated if is_effect[own] for k in structure.parameters[own].responses}

    def is_needed(number: int) -> bool:
        parameter = structure.parameters[number]
        is_constant = parameter.kind in (Kind.FIXED, Kind.CUT) and not is_effect[number]
        if not (is_constant and beside.intersection(parameter.responses)):
            return True
        own = [one for one in problem.sections if number in one.terms.parameter]
        shares = [one.y / (1 if one.trials is None else one.trials.clip(1)) for one in own]
        return not np.ptp(np.concatenate(shares))

    return list(filter(is_needed, separated))


def against_edges(design: Design, values: Floats, boundary: Iterable[int]) -> str:
    """For an SD or a guess of zero, a Heywood case, and a correlation of 1."""
    structure, offered = design.problem.structure, {}
    at_edge = np.isin(np.arange(len(values)), list(boundary))
    at_edge &= (values == 0) | structure.of_kind(Kind.CORR) & (np.abs(values) > 0.999)
    # Kept off one edge of a covariance matrix, an estimate moves to another.
    sds = np.array([variable.sd for variable in structure.variables], dtype=int)
    first, second, correlations = arrow_table(structure.correlations)
    for own in np.transpose([sds[first], sds[second], correlations]):
        at_edge[own] |= at_edge[own].any()
    units = _sd_units(Roles(design.problem)) + dispersion_units(design.problem)
    for number in np.flatnonzero(at_edge & np.isnan(structure.restrictions.fixed)):
        parameter = structure.parameters[number]
        if parameter.range in _WITHIN:
            offered[_key(parameter)] = _WITHIN[parameter.range]
        elif units[number]:
            offered[parameter.name] = f"gamma(2, scale={_rounded(_FAR * units[number])})"
    return _argument(design, offered)


def _key(parameter: Parameter) -> str:
    """Guesses trade off against each other, so they all get the prior."""
    is_guess = parameter.kind is Kind.PROBABILITY and "[" in parameter.name
    return parameter.name.partition("[")[0] + "[*]" if is_guess else parameter.name


def _sd_units(roles: Roles) -> Floats:
    """For each SD, the value that moves a predictor by about 1, if its free loadings are 1."""
    problem, structure, terms = roles.problem, roles.structure, roles.terms
    columns = np.concatenate([column_sizes(section) for section in problem.sections])
    loadings = np.nan_to_num(np.append(structure.restrictions.fixed, 1))[terms.parameter]
    sizes, units = np.zeros(len(structure.variables) + 1), np.zeros(len(structure.parameters) + 1)
    effects = np.abs(loadings * terms.weight) * columns[terms.column] * (terms.covariate < 0)
    np.maximum.at(sizes, terms.variable, effects)
    units[[one.sd for one in structure.variables]] = 1 / np.where(sizes > 0, sizes, 1)[:-1]
    return units[:-1]


def _rounded(scale: float) -> str:
    return f"{float(f'{scale:.1g}'):g}"


def _argument(design: Design, offered: dict[str, str]) -> str:
    """With the priors that the model has; empty if none can be added to them."""
    structure = design.problem.structure
    taken = structure.priors.by_parameter.keys() if structure.priors else set()
    new = {key: text for key, text in offered.items() if taken.isdisjoint(named(structure, key))}
    if not new:
        return ""
    every = {key: prior_text(**plain) for key, plain in design.spec.priors.items()} | new
    entries = ", ".join(f"{key!r}: stats.{text}" for key, text in every.items())
    return f"priors={{{entries}}} in from_formula, with stats from scipy"
