"""Ordinal responses whose replicate lacks a middle category.

The two cuts beside it then meet at the maximum. Left in the model they would cross, since no
observation keeps them apart, and the likelihood would rise without limit.
"""

from dataclasses import replace

import numpy as np

from lvmodels.arrays import Bools, Ints
from lvmodels.engine.problem import Problem, Section, Terms
from lvmodels.families.ordinal import Ordinal


def without_empty_categories(problem: Problem) -> tuple[Problem, Ints]:
    """The problem less the cut above each such category, and whose value each parameter takes."""
    origin = np.arange(len(problem.structure.parameters))
    responses: dict[bytes, list[int]] = {}  # sections, by the parameters of their first cut
    for number, section in enumerate(problem.sections):
        if isinstance(section.family, Ordinal):
            responses.setdefault(_cut_parameters(section, 0).tobytes(), []).append(number)
    sections, equations = list(problem.sections), problem.structure.restrictions.matrix
    for numbers in responses.values():
        seen = np.unique(np.concatenate([sections[number].y for number in numbers])).astype(int)
        for category in np.setdiff1d(np.arange(seen[0], seen[-1]), seen)[::-1]:
            below, above = (_cut_parameters(sections[numbers[0]], category + k) for k in (-1, 0))
            # A cut that is tied to another item's is kept in place by that item.
            if not equations[:, above].any() and len(above) == len(below):
                merged = np.arange(len(origin))
                merged[above] = below
                origin = merged[origin]
                for number in numbers:
                    sections[number] = _without_category(sections[number], category)
    return replace(problem, sections=tuple(sections)), origin


def _in_cut(section: Section, cut: int) -> Bools:
    columns = section.predictors[1 + cut].columns
    return (section.terms.column >= columns.start) & (section.terms.column < columns.stop)


def _cut_parameters(section: Section, cut: int) -> Ints:
    return np.unique(section.terms.parameter[_in_cut(section, cut)])


def _without_category(section: Section, category: int) -> Section:
    assert isinstance(section.family, Ordinal)
    kept, width = ~_in_cut(section, category), section.predictors[1 + category].design.shape[1]
    start = section.predictors[1 + category].start
    terms = Terms(*(field[kept] for field in section.terms))
    later = (own._replace(start=own.start - width) for own in section.predictors[2 + category :])
    return replace(
        section,
        family=replace(section.family, categories=section.family.categories - 1),
        predictors=(*section.predictors[: 1 + category], *later),
        terms=terms._replace(column=terms.column - width * (terms.column >= start)),
        y=section.y - (section.y > category),
    )
