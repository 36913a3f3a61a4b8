"""Response patterns of top-level clusters, within strata.

A stratum holds the clusters with the same covariates, trials and answered items. Responses or
units that the model cannot tell apart are counted without regard to their order, so that the order
of the data's rows does not matter.
"""

from dataclasses import replace
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import betaln, gammaln

from lvmodels.arrays import Floats, Ints, members_of
from lvmodels.core.clusters import CopiedProblem, copy_clusters, fingerprints, scramble
from lvmodels.core.problem import Level, Problem, Section, is_membership
from lvmodels.core.truncation import only_zeros
from lvmodels.diagnostics.design_effects import Sandwich

# A table is listed up to these sizes, beyond which it is too large to read or to hold.
_MOST_CELLS = 100_000
_MOST_LISTED_RESPONSES = 5_000_000
_LARGEST_LOG = 700  # whose exponential is finite


class PatternList(NamedTuple):
    """Every pattern of every stratum, each as a cluster of a problem."""

    problem: Problem
    origins: list[Ints]  # for each section, the observation that each of its own copies
    kept: Ints  # the clusters that stand for a cell; others only reorder one of these
    stratum: Ints  # of each cell
    observed: Floats
    log_orderings: Floats


class Patterns:
    """The observed patterns. Nothing here lists those that were not observed, except `listed`."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        nested = _with_level_of_repeats(problem)
        designs, contents = _design_fingerprints(nested), fingerprints(nested)
        log_cells, log_orderings = _count_arrangements(nested, designs, contents)
        weight = problem.clusters.weight

        self.keys, self.first, self._pattern = np.unique(
            contents[0], return_index=True, return_inverse=True
        )
        self.observed: Floats = np.bincount(self._pattern, weight).astype(float)
        self.log_orderings = log_orderings[self.first]
        _, first, stratum = np.unique(designs[0], return_index=True, return_inverse=True)
        order = np.argsort(first)
        #: A cluster of each stratum, and each cluster's stratum, numbered as they first appear.
        self.examples, self.strata = first[order], np.argsort(order)[stratum]
        self.sizes: Floats = np.bincount(self.strata, weight).astype(float)
        with np.errstate(over="ignore"):
            self.cells = float(np.round(np.exp(log_cells[self.examples])).sum())
        self.cells -= len(self.sizes) * problem.structure.truncated  # the pattern of zeros

    @property
    def saturated(self) -> float:
        """The log-likelihood when each pattern's probability is its share of its stratum."""
        shares = self.observed / self.sizes[self.strata[self.first]]
        return float(self.observed @ (np.log(shares) - self.log_orderings))

    def expected(self, cluster_loglike: Floats) -> Floats:
        """The expected count of each observed pattern."""
        probabilities = np.exp(cluster_loglike[self.first] + self.log_orderings)
        return self.sizes[self.strata[self.first]] * probabilities

    def mean_effect(self, sandwich: Sandwich) -> float:
        """The mean design effect of the observed patterns' shares of their strata, if any vary."""

        def variance(kind: Ints, totals: Floats) -> float:
            indicators = sparse.csr_array((totals[kind] ** -0.5, (np.arange(len(kind)), kind)))
            return sandwich.total_variance(indicators)

        free = len(self.observed) - len(self.sizes)
        summed = variance(self._pattern, self.observed) - variance(self.strata, self.sizes)
        return summed / free if free else np.nan

    def listed(self) -> PatternList:
        if self.cells > _MOST_CELLS:
            raise _too_many(self.cells)
        chosen = np.bincount(self.examples, minlength=len(self.strata))
        examples = copy_clusters(self.problem, [chosen], weights=())
        copies = _with_every_pattern(examples.problem)
        pairs = zip(examples.observations, copies.observations, strict=True)
        origins = [example.origin[copy.origin] for example, copy in pairs]
        every = Patterns(copies.problem)
        observed = np.zeros(len(every.keys))
        observed[np.searchsorted(every.keys, self.keys)] = self.observed
        order = np.argsort(every.first)
        if self.problem.structure.truncated:
            order = order[~only_zeros(copies.problem)[every.first[order]]]
        kept = every.first[order]
        return PatternList(
            copies.problem,
            origins,
            kept,
            copies.units[0].origin[kept],
            observed[order],
            every.log_orderings[order],
        )


def _too_many(cells: float) -> ValueError:
    return ValueError(
        f"The table of patterns has {cells:.3g} cells, too many to list (the limits are "
        f"{_MOST_CELLS:,} cells and {_MOST_LISTED_RESPONSES:,} responses in them). Judge the fit "
        "by m2 and rmsea, which need no table."
    )


def _with_level_of_repeats(problem: Problem) -> Problem:
    """With a further level, of the observations that share a section and a unit with others."""
    sections, parents, size = [], [], 0
    for section in problem.sections:
        if len(section.y) and np.bincount(section.unit).max() > 1:
            parents.append(section.unit)
            unit = size + np.arange(len(section.y))
            section = replace(section, unit=unit, level=len(problem.levels))
            size += len(unit)
        sections.append(section)
    if not size:
        return problem
    levels = (*problem.levels, Level(size, {len(problem.levels) - 1: np.concatenate(parents)}))
    return replace(problem, levels=levels, sections=tuple(sections))


def _design_fingerprints(problem: Problem) -> list[Ints]:
    blank = tuple(replace(one, y=np.zeros(len(one.y))) for one in problem.sections)
    return fingerprints(replace(problem, sections=blank))


def _outcomes(section: Section) -> Ints:
    """How many values each observation can take."""
    if section.trials is not None:
        return section.trials.astype(int) + 1
    return np.full(len(section.y), 1 if is_membership(section) else section.family.outcomes())


def _log_multisets(kinds: Floats, count: Ints) -> Floats:
    """The ways to choose ``count`` things of so many kinds: ``1 / (count B(kinds, count))``."""
    return -betaln(kinds, count) - np.log(count)


def _count_arrangements(
    problem: Problem, designs: list[Ints], contents: list[Ints]
) -> tuple[Floats, Floats]:
    """Logarithms of each cluster's possible patterns, and of the orderings of its own pattern."""
    cells = [np.zeros(level.size) for level in problem.levels]
    for section in problem.sections:
        size = len(cells[section.level])
        cells[section.level] += np.bincount(section.unit, np.log(_outcomes(section)), size)
    orderings = np.zeros(problem.levels[-1].size)
    for depth in range(len(problem.levels) - 1, 0, -1):
        parent, size = problem.levels[depth].parent, problem.levels[depth - 1].size
        place = scramble(parent.astype(np.uint64))
        _, alike, count = np.unique(designs[depth] + place, return_index=True, return_counts=True)
        _, equal, ties = np.unique(contents[depth] + place, return_index=True, return_counts=True)
        orderings = (
            np.bincount(parent, orderings, size)
            + np.bincount(parent[alike], gammaln(count + 1), size)
            - np.bincount(parent[equal], gammaln(ties + 1), size)
        )
        kinds = np.exp(np.minimum(cells[depth][alike], _LARGEST_LOG))
        cells[depth - 1] += np.bincount(parent[alike], _log_multisets(kinds, count), size)
    return cells[0], orderings


def _with_every_pattern(examples: Problem) -> CopiedProblem:
    """Copies of each cluster that show all its patterns.

    A copy's number within its stratum is read as digits, one for each set of like observations.
    """
    nested = _with_level_of_repeats(examples)
    designs = _design_fingerprints(nested)
    patterns, plans = np.ones(examples.clusters.size), []
    # The first item is the slowest digit, so that patterns come in dictionary order.
    for section, own in zip(examples.sections[::-1], nested.sections[::-1], strict=True):
        stratum = examples.units(section, 0)
        key = designs[own.level][own.unit] + scramble(section.unit.astype(np.uint64))
        _, first, group, size = np.unique(
            key, return_index=True, return_inverse=True, return_counts=True
        )
        outcomes = _outcomes(section)[first]
        log_base = _log_multisets(outcomes, size)
        order = np.lexsort((-first, stratum[first]))
        before = np.cumsum(log_base[order]) - log_base[order]
        before -= before[np.searchsorted(stratum[first][order], stratum[first][order])]
        place_value = np.round(patterns[stratum[first]] * np.exp(before[np.argsort(order)]))
        patterns = np.round(patterns * np.exp(np.bincount(stratum[first], log_base, len(patterns))))
        members, owner = members_of(group, np.arange(len(first)), len(first))
        rank = (np.arange(len(owner)) - np.searchsorted(owner, owner))[np.argsort(members)]
        plans.append((stratum, place_value[group], outcomes[group], size[group], rank))
    if sum(patterns[stratum].sum() for stratum, *_ in plans) > _MOST_LISTED_RESPONSES:
        raise _too_many(patterns.sum())

    copies, sections = copy_clusters(examples, [patterns.astype(int)]), []
    problem, number = copies.problem, copies.units[0].number
    for section, copy, plan in zip(problem.sections, copies.observations, plans[::-1], strict=True):
        _, place_value, outcomes, size, rank = (array[copy.origin] for array in plan)
        digit = number[problem.units(section, 0)] // place_value.astype(int)
        y = digit % outcomes
        for kinds, count in np.unique(np.c_[outcomes, size][size > 1], axis=0):
            multisets = np.array(list(combinations_with_replacement(range(kinds), count)))
            among = (outcomes == kinds) & (size == count)
            y[among] = multisets[digit[among] % len(multisets), rank[among]]
        sections.append(replace(section, y=y.astype(float)))
    return copies._replace(problem=replace(problem, sections=tuple(sections)))
