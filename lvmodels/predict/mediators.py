"""A mediator's answers, as its own equation predicts them.

A mediator equals its stand-in, so the posterior would only give its answers back. Where it has
been answered, its error is left out of the prediction, like that of any other item.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.core.clusters import keep_observations
from lvmodels.core.problem import Section, Terms
from lvmodels.core.structure import Kind, Structure, arrow_table
from lvmodels.design.design import Design


def stand_in_of(section: Section, structure: Structure) -> int | None:
    """The variable that the section's item equals, if any."""
    terms = section.terms
    for variable in terms.variable[(terms.parameter < 0) & (terms.variable >= 0)].tolist():
        sd = structure.variables[variable].sd
        if sd >= 0 and structure.parameters[sd].printed is Kind.DISPERSION:
            return variable
    return None


def own_equation(section: Section, structure: Structure, values: Floats) -> Section:
    """With a stand-in's sources in its place, and its SD as the item's sigma."""
    if (variable := stand_in_of(section, structure)) is None:
        return section
    terms, (mean, sigma) = section.terms, section.predictors
    itself = (terms.variable == variable) & (terms.covariate < 0)
    paths = arrow_table(structure.paths)
    _, sources, slopes = paths[:, paths[0] == variable]
    added = np.broadcast_arrays(terms.column[itself], slopes, sources, -1, 1.0)
    kept = ~itself & (terms.column < sigma.start)
    terms = Terms(*(np.append(old[kept], new) for old, new in zip(terms, added, strict=True)))
    with np.errstate(divide="ignore"):
        offset = np.full(len(sigma.design), np.log(values[structure.variables[variable].sd]))
    return replace(section, terms=terms, predictors=(mean, sigma._replace(offset=offset)))


def with_own_equations(
    rows: Design, values: Floats, answered: Callable[[Section], Bools] | None = None
) -> Design:
    """These rows, with `own_equation` for the observations that are answered: by default, all."""
    if not rows.recipe.layout.stand_ins:
        return rows
    structure, parts = rows.problem.structure, []
    for section, source in zip(rows.problem.sections, rows.sources, strict=True):
        own = own_equation(section, structure, values)
        if own is section or answered is None:
            parts.append((own, source))
            continue
        known = answered(section)
        parts += [
            (keep_observations(one, np.flatnonzero(kept)), source._replace(rows=source.rows[kept]))
            for one, kept in ((own, known), (section, ~known))
            if kept.any()
        ]
    sections, sources = zip(*parts, strict=True)
    return replace(rows, problem=replace(rows.problem, sections=sections), sources=sources)
