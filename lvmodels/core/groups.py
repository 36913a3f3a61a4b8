"""A problem with several groups, taken apart into an ordinary one for each.

Each group has its own sections and latent variables, and a parameter that groups share is one
parameter in the terms of each. A subject belongs to one group, so the groups' variables can stand
on the same dimensions. The whole is therefore a `Problem` like any other, and the parts serve only
to keep the work linear in the number of groups, or to describe one group.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.core.problem import Level, Problem, Section, Terms
from lvmodels.core.structure import Groups
from lvmodels.core.transforms import ONE, ZERO, Transform


@dataclass(frozen=True, eq=False)
class GroupPart:
    """One group's ``problem``, and where its pieces lie in the whole."""

    group: int
    problem: Problem
    parameters: Ints
    sections: list[int]
    units: list[Ints]  # for each level, in order

    def localised(self, section: Section) -> Section:
        """One of the group's sections, in the part's own numbers."""
        terms, count = section.terms, len(self.problem.structure.variables)
        own = np.full(self.parameters.max() + 2, -1)
        own[self.parameters] = np.arange(len(self.parameters))
        variable = np.where(terms.variable < 0, -1, terms.variable - self.group * count)
        occasion = section.occasion
        if occasion is not None and (residual := self.problem.structure.residual):
            occasion = occasion % residual.occasions
        return replace(
            section,
            terms=terms._replace(parameter=own[terms.parameter], variable=variable),
            unit=self.units[section.level].searchsorted(section.unit),
            occasion=occasion,
            group=0,
        )


def in_group(section: Section, groups: Groups, group: int) -> Section:
    """The reverse of `GroupPart.localised`, for a section whose units are those of the whole."""
    terms, plain, occasion = section.terms, groups.plain, section.occasion
    parameter = np.append(groups.numbers[group], -1)[terms.parameter]
    variable = np.where(terms.variable < 0, -1, terms.variable + group * len(plain.variables))
    if occasion is not None and plain.residual:
        occasion = occasion + group * plain.residual.occasions
    terms = Terms(terms.column, parameter, variable, terms.covariate, terms.weight)
    return replace(section, terms=terms, occasion=occasion, group=group)


def split(problem: Problem, others: Sequence[Section] = ()) -> list[GroupPart]:
    """The groups that have observations. The units of ``others`` are given a place too."""
    groups, members = problem.structure.groups, defaultdict(list)
    assert groups is not None
    every = [*problem.sections, *others]
    for number, section in enumerate(every):
        if len(section.y):
            members[section.group].append(number)
    parts = []
    for group, own in sorted(members.items()):
        units, levels = _levels_of(problem, [every[number] for number in own])
        own = [number for number in own if number < len(problem.sections)]
        bare = Problem(problem.structure.of_groups[group], levels, ())
        part = GroupPart(group, bare, groups.numbers[group], own, units)
        sections = tuple(part.localised(every[number]) for number in own)
        parts.append(replace(part, problem=replace(bare, sections=sections)))
    return parts


def _levels_of(problem: Problem, sections: list[Section]) -> tuple[list[Ints], tuple[Level, ...]]:
    """The units that hold these observations, which lie at the last of the nested levels."""
    present = np.zeros(problem.levels[-1].size, dtype=bool)
    for section in sections:
        present[section.unit] = True
    units = [np.flatnonzero(present)]
    for level in problem.levels[:0:-1]:
        units.insert(0, np.unique(level.parent[units[0]]))

    def taken(weights: Floats | None, own: Ints) -> Floats | None:
        return None if weights is None else weights[own]

    return units, tuple(
        Level(
            len(own),
            {k: units[k].searchsorted(holders[own]) for k, holders in level.parents.items()},
            taken(level.frequency, own),
            taken(level.sampling, own),
        )
        for level, own in zip(problem.levels, units, strict=True)
    )


def transforms_by_group(transform: Transform) -> list[tuple[Transform, Ints]]:
    """Each group's transform, with the places of its working parameters among the whole's.

    A model without groups is its own single part.
    """
    structure = transform.structure
    first, count = len(structure.parameters), len(structure.variables)
    if structure.groups is None:
        return [(transform, np.arange(first + count + 2))]
    parts, variables = [], np.arange(count).reshape(len(structure.of_groups), -1)
    for own, numbers, chosen in zip(
        structure.of_groups, structure.groups.numbers, variables, strict=True
    ):
        flags = transform.logs[numbers], transform.squares[numbers]
        rows = transform.cholesky[chosen], transform.sphere[chosen]
        odds = None if transform.odds is None else np.flatnonzero(np.isin(numbers, transform.odds))
        places = np.concatenate([numbers, first + chosen, first + count + 2 + np.r_[ONE, ZERO]])
        parts.append((Transform(own, *flags, *rows, odds=odds), places))
    return parts
