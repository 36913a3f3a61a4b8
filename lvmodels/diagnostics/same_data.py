"""Whether two likelihoods are of the same responses, however each was laid out.

Wide and long data, shuffled rows, and a table of counts against its expansion are all the same.
"""

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.design.design import Design
from lvmodels.diagnostics.observations import Observations, hash_rows
from lvmodels.engine.fingerprints import scramble
from lvmodels.engine.weights import unit_weights
from lvmodels.families.base import CONTINUOUS


def difference(first: Design, second: Design) -> str | None:
    """How the data differ, if they do. Of a design without rows, only the number is known."""
    kinds = [sorted({one.family in CONTINUOUS for one in d.responses}) for d in (first, second)]
    if kinds[0] != kinds[1]:
        return "one takes as continuous a response that the other takes as discrete"
    if not (len(first.used) and len(second.used)):
        if first.spec.wide == second.spec.wide and first.nobs != second.nobs:
            return f"they have {first.nobs:,} and {second.nobs:,} observations"
        return None
    both = Observations(first), Observations(second)
    if _in_the_same_order(*both):
        return None
    tallies = [
        _tally(
            np.concatenate([one.hashes(part, labelled=False) for part in one.parts]),
            np.concatenate([one.weights(part) for part in one.parts]),
        )
        for one in both
    ]
    sizes = [counts.sum() for _, counts in tallies]
    if not np.isclose(sizes[0], sizes[1], rtol=1e-9):
        return f"they have {sizes[0]:,.10g} and {sizes[1]:,.10g} responses, counting any weights"
    if not _equal(*tallies):
        return "their responses, trials or weights differ"
    if levels := _common_level(first, second):
        tallies = [
            _tally(_unit_keys(one, other, level, []), unit_weights(one.problem, level))
            for one, other, level in zip(both, both[::-1], levels, strict=True)
        ]
        if not _equal(*tallies):
            return "their clusters have different patterns of responses"
    return None


def same_rows(first: Design, second: Design) -> bool:
    """Whether both have one layout and use the same rows in the same order."""
    if first.spec.wide != second.spec.wide or not len(first.used):
        return False
    if not first.index[first.used].equals(second.index[second.used]):
        return False
    return _in_the_same_order(Observations(first), Observations(second))


def common_clusters(first: Design, second: Design) -> tuple[Ints, Ints] | None:
    """A number for each top-level cluster of each, equal where their data are.

    None if the two divide the data into different clusters.
    """
    if same_rows(first, second):
        units = first.groupings[0].units, second.groupings[0].units
        number = np.zeros(second.problem.levels[0].size, dtype=int)
        number[units[1]] = units[0]
        same = len(number) == first.problem.levels[0].size and (number[units[1]] == units[0]).all()
        return (np.arange(len(number)), number) if same else None
    both = Observations(first), Observations(second)
    shared = [name for name in both[0].covariates if name in both[1].covariates]
    keys = [_unit_keys(one, other, 0, shared) for one, other in (both, both[::-1])]
    (kinds, one), (others, other) = (np.unique(own, return_inverse=True) for own in keys)
    return (one, other) if np.array_equal(kinds, others) else None


def _in_the_same_order(first: Observations, second: Observations) -> bool:
    if first.design.spec.wide != second.design.spec.wide or len(first.parts) != len(second.parts):
        return False
    return all(
        np.array_equal(one.section.y, other.section.y)
        and np.array_equal(one.section.trials, other.section.trials)  # type: ignore[arg-type]
        and np.allclose(first.weights(one), second.weights(other), rtol=1e-9, atol=0)
        and (not first.design.spec.wide or np.array_equal(one.section.unit, other.section.unit))
        for one, other in zip(first.parts, second.parts, strict=True)
    )


def _common_level(first: Design, second: Design) -> tuple[int, int] | None:
    """A level of each at which the units should be the same."""
    for one, grouping in reversed(list(enumerate(first.groupings))):
        for other, rival in reversed(list(enumerate(second.groupings))):
            sizes = (
                unit_weights(first.problem, one).sum(),
                unit_weights(second.problem, other).sum(),
            )
            subjects = any(
                design.spec.wide and not own.columns
                for design, own in ((first, grouping), (second, rival))
            )
            named_alike = grouping.columns and grouping.columns == rival.columns
            if (subjects or named_alike) and np.isclose(sizes[0], sizes[1], rtol=1e-9):
                return one, other
    return None


def _unit_keys(own: Observations, other: Observations, level: int, covariates: list[str]) -> Ints:
    """A hash of each unit's responses, with their items if ``other`` labels them alike."""
    labelled = {*own.labels} == {*other.labels}
    rows = hash_rows(own.design.frame[covariates])
    keys = np.zeros(own.problem.levels[level].size, dtype=np.uint64)
    for part in own.parts:
        hashes = scramble(own.hashes(part, labelled) + rows[part.rows])
        if part.section.frequency is not None:
            hashes *= part.section.frequency.astype(np.uint64)
        np.add.at(keys, own.units(part, level), hashes)
    return keys


def _tally(keys: Ints, weights: Floats) -> tuple[Ints, Floats]:
    kinds, kind = np.unique(keys, return_inverse=True)
    return kinds, np.bincount(kind, weights)


def _equal(first: tuple[Ints, Floats], second: tuple[Ints, Floats]) -> bool:
    return np.array_equal(first[0], second[0]) and np.allclose(first[1], second[1], 1e-9, 0)
