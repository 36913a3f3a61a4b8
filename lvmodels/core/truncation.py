"""Problems in which a row of only zeros could not be in the data, as with capture histories.

They have one level, whose units are the rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.clusters import copy_clusters, fingerprints
from lvmodels.core.problem import Level, Problem, is_membership
from lvmodels.core.weights import unit_weights

# Rows of zeros are drawn again until one round would take more responses than this.
_MOST_REDRAWN = 50_000_000


class ZeroRows(NamedTuple):
    """An untruncated problem with a row of zeros for each design among the rows that were seen.

    Each has the total weight of the rows that it serves.
    """

    problem: Problem
    zero: Ints  # for each row that was seen, its row of zeros
    seen: Ints | None  # and its own place, if it is there too


def zero_rows(problem: Problem, beside_seen: bool = False) -> ZeroRows:
    blank = tuple(replace(one, y=np.zeros(len(one.y))) for one in problem.sections)
    designs = fingerprints(replace(problem, sections=blank))[0]
    _, examples, design = np.unique(designs, return_index=True, return_inverse=True)
    times = np.bincount(examples, minlength=len(design)) + beside_seen
    both, (units,), _ = copy_clusters(untruncated(problem), [times], weights=())
    zero, weights = units.place(examples[design], int(beside_seen)), unit_weights(problem, 0)
    frequency = np.bincount(zero, weights, both.clusters.size)
    sections = tuple(replace(one, y=one.y * (frequency[one.unit] == 0)) for one in both.sections)
    seen = units.place(np.arange(len(design)), 0) if beside_seen else None
    if seen is not None:
        frequency[seen] = weights
    levels = (Level(len(frequency), frequency=frequency),)
    return ZeroRows(replace(both, levels=levels, sections=sections), zero, seen)


def untruncated(problem: Problem) -> Problem:
    if not problem.structure.truncated:
        return problem
    return replace(problem, structure=replace(problem.structure, truncated=False))


def only_zeros(problem: Problem, responses: Sequence[Floats] | None = None) -> Bools:
    """The rows whose responses are all zero; by default, the problem's own responses."""
    zeros = np.ones(problem.clusters.size, dtype=bool)
    for number, section in enumerate(problem.sections):
        y = section.y if responses is None else responses[number]
        zeros[section.unit[y != 0]] = False
    return zeros


def drawn_until_seen(
    problem: Problem, draw: Callable[[Problem], tuple[Floats, list[Floats]]]
) -> tuple[Floats, list[Floats]]:
    """Rejection sampling. ``draw`` gives a problem's rows their dimensions and responses.

    The rows that are still unseen get twice the tries in each round, so that rounds are few.
    """
    u, responses = draw(problem)
    tries = 1
    while (unseen := only_zeros(problem, responses)).any():
        tries *= 2
        if tries * unseen.sum() * len(responses) > _MOST_REDRAWN:
            raise ValueError(
                f"No data can be drawn at these params: {unseen.sum():,} rows had only zeros in "
                f"each of {tries - 1:,} tries, and truncated=True leaves such rows out. Give "
                "higher intercepts."
            )
        copies, (rows,), observations = copy_clusters(problem, [tries * unseen])
        new_u, new_responses = draw(copies)
        seen, chosen = np.flatnonzero(~only_zeros(copies, new_responses)), np.full(len(u), -1)
        chosen[rows.origin[seen]] = seen
        u[chosen >= 0] = new_u[chosen[chosen >= 0]]
        for y, new, section, own in zip(
            responses, new_responses, copies.sections, observations, strict=True
        ):
            if not is_membership(section):
                kept = chosen[rows.origin[section.unit]] == section.unit
                y[own.origin[kept]] = new[kept]
    return u, responses
