"""Weak priors that would keep estimates finite or off an edge, as code that can be pasted.

Their scales are in units that move a linear predictor by about 1, so they suit any data.
"""

from collections.abc import Iterable

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.roles import Roles, column_sizes, dispersion_units, rotating, spans
from lvmodels.core.structure import Kind, arrow_table
from lvmodels.design.design import Design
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
    mixed = rotating(structure)
    for number in parameters:
        parameter, name = structure.parameters[number], structure.names[number]
        if parameter.range in _WITHIN:
            offered[name] = _WITHIN[parameter.range]
        elif parameter.kind is Kind.SD:
            offered[name] = f"gamma(2, scale={_rounded(_SD * _sd_units(roles)[number])})"
        elif parameter.printed_kind is Kind.LOADING:
            # The next loading would take the place of one that is held back alone.
            own = mixed if mixed[number] else roles.loading_of == roles.loading_of[number]
            own = own & structure.of_kind(Kind.LOADING)
            key = "loading[*]" if mixed[number] else name.partition(",")[0] + ",*]"
            offered[key] = f"norm(0, {_rounded(_LOADING / roles.sizes[own].min())})"
        elif parameter.range is Range.REAL and not mixed[number]:
            span = spans(problem)[number] or roles.sizes[number]
            offered[name] = f"norm(0, {_rounded(_EFFECT / span)})"
    return _argument(design, offered)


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
            offered[parameter.name] = _WITHIN[parameter.range]
        elif units[number]:
            offered[parameter.name] = f"gamma(2, scale={_rounded(_FAR * units[number])})"
    return _argument(design, offered)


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
    taken = (
        [] if structure.priors is None else [structure.names[n] for n in structure.priors.numbers]
    )
    new = {
        key: text
        for key, text in offered.items()
        if not any(name == key or name.startswith(key.removesuffix("*]")) for name in taken)
    }
    if not new:
        return ""
    every = {key: prior_text(**plain) for key, plain in design.spec.priors.items()} | new
    entries = ", ".join(f"{key!r}: stats.{text}" for key, text in every.items())
    return f"priors={{{entries}}} in from_formula, with stats from scipy"
