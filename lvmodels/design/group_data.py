"""The rows of several groups: a section for each, and whether they suffice for its parameters."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.clusters import keep_observations
from lvmodels.core.groups import in_group
from lvmodels.core.problem import Problem, Section
from lvmodels.core.structure import Kind, Parameter, Structure
from lvmodels.core.weights import innermost_weights
from lvmodels.data.columns import split_rows
from lvmodels.data.groupings import unit_values
from lvmodels.data.parsed import ParsedSpec
from lvmodels.data.records import Response, Source
from lvmodels.data.sample import Sample
from lvmodels.design.groups import item_parameters, word_for
from lvmodels.design.parameters import ParameterTable
from lvmodels.families import Support
from lvmodels.text import label_text

UNANSWERED = "was never answered"
_LEAVE_OUT = "Leave out the item or the group"


def sections_by_group(
    parsed: ParsedSpec, structure: Structure, sample: Sample, built: list[tuple[Section, Source]]
) -> list[tuple[Section, Source]]:
    """A section for each of these in each group that has observations on it, group by group."""
    groups = structure.groups
    if groups is None or parsed.by is None:
        return built
    codes = sample.values.arrays[parsed.by]
    if sample.outline.crossed:
        raise ValueError(
            f"by={parsed.spec.by!r} needs independent groups, and the model's clusters are "
            "crossed. Leave out by, and give the groups their means through structural."
        )
    outermost = min((variable.level for variable in structure.variables), default=-1)
    if sample.groupings[outermost].name is not None:
        remedy = (
            "A cluster with latent variables must lie within one group. Use cov_type='cluster' in "
            "place of those variables, or give the groups their means through structural."
        )
        subject = f"The number of the group in by={parsed.spec.by!r}"
        unit_values(codes, sample.groupings[outermost], subject, remedy)
    of_unit = np.empty(sample.levels[-1].size, dtype=int)
    of_unit[sample.groupings[-1].units] = codes
    found = []
    for section, source in built:
        each = split_rows(np.arange(len(section.y)), of_unit[section.unit], len(groups.labels))
        found += [
            (
                in_group(keep_observations(section, own), groups, group),
                source._replace(rows=source.rows[own]),
            )
            for group, own in enumerate(each)
            if len(own)
        ]
    return sorted(found, key=lambda pair: pair[0].group)


class DataGap(NamedTuple):
    """A parameter of an item that one group's answers could not determine alone."""

    group: int
    item: str
    parameter: int  # in the table of one group
    fault: str
    remedy: str


def subject_frequencies(problem: Problem) -> Floats:
    return innermost_weights([replace(level, sampling=None) for level in problem.levels])


def check_groups(
    table: ParameterTable, problem: Problem, sources: tuple[Source, ...], by: str | None
) -> None:
    """Refuse a group whose rows cannot determine the parameters that are its own."""
    structure, groups, plain = problem.structure, problem.structure.groups, table.plain
    if groups is None or plain is None or not problem.sections:
        return
    own = ~(structure.shared | structure.restrictions.matrix.any(axis=0))[groups.numbers]
    frequency, (subjects, answers) = subject_frequencies(problem), np.zeros((2, len(own)))
    group_of = np.zeros(len(frequency), dtype=int)
    for section in problem.sections:
        group_of[section.unit] = section.group
        answers[section.group] += frequency[section.unit].sum()
    subjects += np.bincount(group_of, frequency, len(own))
    # So few subjects lie in the span of the factors, which then leave no error.
    factors, counts = sum(one.role == "factor" for one in plain.declared), own.sum(axis=1)
    for group in np.flatnonzero(
        (counts > 0) & ((subjects <= factors + 1) | (answers <= counts))
    ).tolist():
        raise ValueError(
            f"The group {groups.labels[group]!r} of {by!r} has {subjects[group]:,.10g} subject(s), "
            f"too few for the {counts[group]} parameters that it has to itself. Merge it with "
            "another group, leave it out, or share more with equal=."
        )
    for group, item, number, fault, remedy in gaps(plain, problem, sources):
        if own[group, number]:
            label, parameter = groups.labels[group], plain.parameters[number]
            raise ValueError(
                f"In the group {label!r} of {by!r}, the item {item!r} {fault}, so nothing "
                f"determines {parameter.name}@{label}. {remedy}, or let the groups share that "
                f"parameter, with {word_for(plain, parameter)!r} in equal= and not in free=."
            )


def gaps(table: ParameterTable, problem: Problem, sources: tuple[Source, ...]) -> Iterator[DataGap]:
    """``table`` is that of one group."""
    assert problem.structure.groups is not None
    pairs, frequency = zip(problem.sections, sources, strict=True), subject_frequencies(problem)
    sections = {(section.group, source.response): section for section, source in pairs}
    for item, response in enumerate(table.responses):
        own = {number: table.parameters[number] for number in item_parameters(table, item)}
        for group in range(len(problem.structure.groups.labels)):
            section = sections.get((group, item))
            count = 0 if section is None else frequency[section.unit].sum()
            for numbers, *words in _faults(response, section, count, own):
                yield from (DataGap(group, response.label, number, *words) for number in numbers)


def _faults(
    response: Response, section: Section | None, count: float, own: dict[int, Parameter]
) -> Iterator[tuple[list[int], str, str]]:
    """Parameters of an item, what its answers lack for them, and a remedy."""
    family = response.family
    if section is None or count < len(own) - family.n_cuts:
        fault = f"has only {count:,.10g} answer(s)" if count else UNANSWERED
        yield list(own), fault, _LEAVE_OUT
    elif family.support in (Support.ORDERED, Support.UNORDERED):
        counts = np.bincount(section.y.astype(int), minlength=len(response.categories))
        for category in np.flatnonzero(counts == 0).tolist():
            cuts = [k for k, one in own.items() if one.kind is Kind.CUT and not one.column]
            unused = label_text(response.categories[category])
            concerned = cuts[max(category - 1, 0) : category + 1] or list(own)
            yield concerned, f"is never {unused}", "Merge that category with another"
    elif family.support is Support.SUCCESSES:
        if not section.y.any() or np.all(
            section.y == (1 if section.trials is None else section.trials)
        ):
            yield list(own), "has only one outcome", _LEAVE_OUT
    elif np.ptp(section.y) == 0 and (family.continuous or not section.y[0]):
        yield list(own), f"is always {section.y[0]:g}", _LEAVE_OUT
