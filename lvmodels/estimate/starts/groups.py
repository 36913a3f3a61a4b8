"""Starting values for several groups: each one's own, put on the first group's scales."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.core.canonical import aligning_matrix
from lvmodels.core.clusters import keep_observations
from lvmodels.core.groups import split
from lvmodels.core.problem import Problem, Section
from lvmodels.core.roles import Roles
from lvmodels.core.structure import Kind, Structure, arrow_table
from lvmodels.estimate.starts.guess import plain_values
from lvmodels.estimate.starts.values import Starts, nearest_feasible

# Loadings that differ by more than this factor say little of a group's SD.
_MOST_STRETCH = 4.0


class GroupStarts(Starts):
    """Alone, every group takes the first one's restrictions, which identify it."""

    def __init__(self, problem: Problem) -> None:
        self._roles, self._parts = Roles(problem), split(problem)
        self._structure = first = problem.structure.of_groups[0]
        self._alone = [
            Problem(first, own.levels, tuple(map(_with_every_category, own.sections)))
            for own in (part.problem for part in self._parts)
        ]
        self._starts = [Starts(own) for own in self._alone]

    def best(self) -> Floats:
        return self._joined(self._best)

    def doubt(self) -> float:
        doubts, structure = [own.doubt() for own in self._starts], self._roles.structure
        pooled = (structure.shared & structure.of_kind(Kind.LOADING)).any()
        return float(np.median(doubts) if pooled else max(doubts))

    def has_one_peak(self) -> bool:
        return False

    def others(
        self, first: Floats, rng: np.random.Generator, near: bool = False
    ) -> Iterator[Floats]:
        each = [
            own.others(best, rng, near) for own, best in zip(self._starts, self._best, strict=True)
        ]
        return (self._joined(list(values)) for values in zip(*each, strict=True))

    @cached_property
    def _best(self) -> list[Floats]:
        return [own.best() for own in self._starts]

    @np.errstate(all="ignore")
    def _joined(self, each: list[Floats]) -> Floats:
        """A shared parameter gets the mean of the groups that have observations on it."""
        structure, reference = self._roles.structure, each[0]
        totals, weights = np.zeros((2, len(structure.parameters)))
        for part, alone, values in zip(self._parts, self._alone, each, strict=True):
            if structure.shared[part.parameters].any():
                own = part.problem.structure
                values = aligning_matrix(alone, values, reference, np.ones(len(values))) @ values
                values = _stretched(own, Roles(alone).loading_of, values, reference)
                values = _shifted(own, values, reference)
            known = np.isin(np.arange(len(values)), alone.terms.parameter)
            known |= self._structure.of_kind(Kind.SD, Kind.CORR, Kind.PATH, Kind.ERROR_CORR)
            weight = alone.n_observations * (known & np.isfinite(values))
            totals[part.parameters] += weight * np.nan_to_num(values)
            weights[part.parameters] += weight
        values = np.where(weights > 0, totals / weights, plain_values(structure))
        return nearest_feasible(self._roles, values, insist=True)


def _with_every_category(section: Section) -> Section:
    """A group may lack a category whose cuts it shares. One answer in each keeps them in order."""
    size, categories = len(section.y), np.arange(section.family.n_cuts + 1)
    if not section.family.n_cuts or not len(absent := np.setdiff1d(categories, section.y)):
        return section
    longer = keep_observations(section, np.arange(size + len(absent)) % size)
    return replace(longer, y=np.append(section.y, absent))


def _stretched(structure: Structure, loading_of: Ints, values: Floats, reference: Floats) -> Floats:
    """The same model, with each free SD such that its loadings are nearest to the reference's."""
    values = values.copy()
    target, source, paths = arrow_table(structure.paths)
    explained, _, regressions = arrow_table(structure.regressions)
    for number, variable in enumerate(structure.variables):
        own = loading_of == number
        free = np.isnan(structure.restrictions.fixed[np.append(np.flatnonzero(own), variable.sd)])
        ratio = np.linalg.norm(values[own]) / np.linalg.norm(reference[own])
        if free.all() and np.isfinite(ratio):
            ratio = np.clip(ratio, 1 / _MOST_STRETCH, _MOST_STRETCH)
            values[[variable.sd, *paths[target == number]]] *= ratio
            values[regressions[explained == number]] *= ratio
            values[[*np.flatnonzero(own), *paths[source == number]]] /= ratio
    return values


def _shifted(structure: Structure, values: Floats, reference: Floats) -> Floats:
    """The same model, with free factor means taking up most of how its intercepts differ."""
    parameters, free = structure.parameters, np.isnan(structure.restrictions.fixed)
    means = [one for one in structure.regressions if parameters[one.parameter].intercept]
    means = [one for one in means if free[one.parameter] and not parameters[one.parameter].item]
    if not means:
        return values
    # (parameters, variables): how far each intercept or cut falls as a variable rises.
    loadings: dict[str, Floats] = {}
    for number in np.flatnonzero(structure.of_kind(Kind.LOADING)):
        own = loadings.setdefault(parameters[number].item, np.zeros(len(structure.variables)))
        own[parameters[number].variables[0]] = values[number]
    slopes = np.zeros((len(values), len(structure.variables)))
    for row, one in zip(slopes, parameters, strict=True):
        sign = (one.kind is Kind.FIXED and one.intercept) - (
            one.kind is Kind.CUT and not one.column
        )
        row += sign * loadings.get(one.item, 0.0)
    paths = np.eye(len(structure.variables))
    target, source, numbers = arrow_table(structure.paths)
    paths[target, source] = -values[numbers]
    slopes = slopes @ np.linalg.inv(paths)[:, [one.target for one in means]]
    if not np.isfinite(slopes).all():
        return values
    shift = np.linalg.lstsq(slopes, np.nan_to_num(values - reference), rcond=None)[0]
    values = values - slopes @ shift
    values[[one.parameter for one in means]] += shift
    return values
