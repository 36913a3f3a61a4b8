"""Response patterns of top-level clusters, within strata.

A stratum holds the clusters with the same covariates, trials and answered items. Responses or
units that the model cannot tell apart are counted without regard to their order, so that the order
of the data's rows does not matter.
"""

from dataclasses import replace
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy.special import betaln, gammaln

from lvmodels.arrays import Floats, Ints, members_of
from lvmodels.core.clusters import fingerprints, keep_observations, scramble
from lvmodels.core.problem import Level, Problem, Section, is_membership

MOST_CELLS = 100_000
_MOST_LISTED_RESPONSES = 5_000_000


class Listed(NamedTuple):
    """Every pattern of every stratum, each as a cluster of a problem."""

    problem: Problem
    origins: list[Ints]  # for each section, the observation that each of its own copies
    kept: Ints  # the clusters that stand for a cell; others only reorder one of these
    stratum: Ints  # of each cell
    observed: Floats
    log_orderings: Floats


def why_no_patterns(problem: Problem) -> str | None:
    """Why a problem has no table of patterns, if it has none."""
    for section in problem.sections:
        if section.family.outcomes(section.trials) is None:
            return (
                f"A {section.family.name} response has no finite list of patterns to count, and "
                "gof() tests covariances only if all items are Gaussian. Use compare_lr_test "
                "against a larger model, or inspect the residuals."
            )
    weighted: tuple[Level | Section, ...] = (*problem.levels, *problem.sections)
    if any(one.sampling is not None for one in weighted):
        return (
            "Counts of patterns under sampling_weights have no chi-square distribution. Use "
            "wald_test in a larger model, or fit without the weights."
        )
    if any(one.frequency is not None for one in weighted[1:]):
        return (
            "Patterns are counted over whole clusters, and freq_weights within them hide their "
            "rows. Repeat those rows, or give binomial counts with trials."
        )
    return None


class Patterns:
    """The observed patterns. Nothing here lists those that were not observed, except `listed`."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        nested = _with_level_of_repeats(problem)
        designs, contents = _design_fingerprints(nested), fingerprints(nested)
        log_cells, log_orderings = _count_arrangements(nested, designs, contents)
        weight = problem.clusters.weight

        self.keys, self.first, pattern = np.unique(
            contents[0], return_index=True, return_inverse=True
        )
        self.observed: Floats = np.bincount(pattern, weight).astype(float)
        self.log_orderings = log_orderings[self.first]
        _, first, stratum = np.unique(designs[0], return_index=True, return_inverse=True)
        order = np.argsort(first)
        #: A cluster of each stratum, and each cluster's stratum, numbered as they first appear.
        self.examples, self.strata = first[order], np.argsort(order)[stratum]
        self.sizes: Floats = np.bincount(self.strata, weight).astype(float)
        with np.errstate(over="ignore"):
            self.cells = float(np.round(np.exp(log_cells[self.examples])).sum())

    @property
    def saturated(self) -> float:
        """The log-likelihood when each pattern's probability is its share of its stratum."""
        shares = self.observed / self.sizes[self.strata[self.first]]
        return float(self.observed @ (np.log(shares) - self.log_orderings))

    def expected(self, cluster_loglike: Floats) -> Floats:
        """The expected count of each observed pattern."""
        probabilities = np.exp(cluster_loglike[self.first] + self.log_orderings)
        return self.sizes[self.strata[self.first]] * probabilities

    def listed(self) -> Listed:
        if self.cells > MOST_CELLS:
            raise _too_many(self.cells)
        examples, sources = _copy_clusters(self.problem, self.examples)
        copies, origins, stratum = _with_every_pattern(examples)
        origins = [source[origin] for source, origin in zip(sources, origins, strict=True)]
        every = Patterns(copies)
        observed = np.zeros(len(every.keys))
        observed[np.searchsorted(every.keys, self.keys)] = self.observed
        order = np.argsort(every.first)
        kept = every.first[order]
        return Listed(
            copies, origins, kept, stratum[kept], observed[order], every.log_orderings[order]
        )


def _too_many(cells: float) -> ValueError:
    return ValueError(
        f"The table of patterns has {cells:.3g} cells, too many to list (the limits are "
        f"{MOST_CELLS:,} cells and {_MOST_LISTED_RESPONSES:,} responses in them). Judge the fit by "
        "m2 and rmsea, which need no table."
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
        # Multisets of `count` units, each of which has `kinds` patterns.
        kinds = np.exp(np.minimum(cells[depth][alike], 700))
        multisets = -betaln(kinds, count) - np.log(count)
        cells[depth - 1] += np.bincount(parent[alike], multisets, size)
    return cells[0], orderings


def _copy_clusters(problem: Problem, clusters: Ints) -> tuple[Problem, list[Ints]]:
    """The problem of these clusters, repeats allowed, and where its observations come from."""
    levels, copied = [Level(len(clusters))], [clusters]
    for outer, level in zip(problem.levels, problem.levels[1:], strict=False):
        units, parent = members_of(level.parent, copied[-1], outer.size)
        levels.append(Level(len(units), {len(levels) - 1: parent}))
        copied.append(units)
    sections, origins = [], []
    for section in problem.sections:
        size = problem.levels[section.level].size
        origin, unit = members_of(section.unit, copied[section.level], size)
        if section.row is None:
            section = replace(section, row=np.arange(len(section.y)))
        sections.append(replace(keep_observations(section, origin), unit=unit))
        origins.append(origin)
    return replace(problem, levels=tuple(levels), sections=tuple(sections)), origins


def _with_every_pattern(examples: Problem) -> tuple[Problem, list[Ints], Ints]:
    """Copies of each cluster that show all its patterns, their origins, and their strata.

    A copy's number within its stratum is read as digits, one for each set of like observations.
    """
    nested = _with_level_of_repeats(examples)
    designs = _design_fingerprints(nested)
    strides, plans = np.ones(examples.clusters.size), []
    # The first item is the slowest digit, so that patterns come in dictionary order.
    for section, own in zip(examples.sections[::-1], nested.sections[::-1], strict=True):
        stratum = examples.units(section, 0)
        key = designs[own.level][own.unit] + scramble(section.unit.astype(np.uint64))
        _, first, group, size = np.unique(
            key, return_index=True, return_inverse=True, return_counts=True
        )
        outcomes = _outcomes(section)[first]
        log_base = -betaln(outcomes, size) - np.log(size)
        order = np.lexsort((-first, stratum[first]))
        before = np.cumsum(log_base[order]) - log_base[order]
        before -= before[np.searchsorted(stratum[first][order], stratum[first][order])]
        stride = np.round(strides[stratum[first]] * np.exp(before[np.argsort(order)]))
        strides = np.round(strides * np.exp(np.bincount(stratum[first], log_base, len(strides))))
        members, place = members_of(group, np.arange(len(first)), len(first))
        rank = (np.arange(len(place)) - np.searchsorted(place, place))[np.argsort(members)]
        plans.append((stratum, stride[group], outcomes[group], size[group], rank))
    if sum(strides[stratum].sum() for stratum, *_ in plans) > _MOST_LISTED_RESPONSES:
        raise _too_many(strides.sum())

    strata = np.repeat(np.arange(len(strides)), strides.astype(int))
    number = np.arange(len(strata)) - np.searchsorted(strata, strata)
    (copies, origins), sections = _copy_clusters(examples, strata), []
    for section, origin, plan in zip(copies.sections, origins, plans[::-1], strict=True):
        _, stride, outcomes, size, rank = (array[origin] for array in plan)
        digit = number[copies.units(section, 0)] // stride.astype(int)
        y = digit % outcomes
        for kinds, count in np.unique(np.c_[outcomes, size][size > 1], axis=0):
            multisets = np.array(list(combinations_with_replacement(range(kinds), count)))
            among = (outcomes == kinds) & (size == count)
            y[among] = multisets[digit[among] % len(multisets), rank[among]]
        sections.append(replace(section, y=y.astype(float)))
    return replace(copies, sections=tuple(sections)), origins, strata
