"""Levels that nest or cross, and copies of clusters."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_problems import random_problem

from lvmodels.core.clusters import copy_clusters, fingerprints
from lvmodels.core.problem import Level, Problem

SUBJECT, ITEM = np.divmod(np.arange(12), 3)
CELLS = SimpleNamespace(unit=np.arange(12)[::-1])


def test_crossed_groupings_each_have_an_index_but_no_clusters():
    problem = Problem(None, (Level(3), Level(4), Level(12, {0: ITEM, 1: SUBJECT})), ())
    section = SimpleNamespace(unit=CELLS.unit, level=2)
    assert list(problem.units(section, 0)) == list(ITEM[::-1])
    assert list(problem.units(section, 1)) == list(SUBJECT[::-1])
    assert not problem.nested and problem.containing(1) == {1}
    with pytest.raises(ValueError, match="groups are crossed"):
        _ = problem.clusters


def test_groupings_crossed_within_schools_keep_their_clusters():
    pupil, rater = np.arange(8).repeat(2), np.arange(16) % 2 + np.arange(16) // 8 * 2
    levels = (
        Level(2),
        Level(4, {0: np.arange(4) // 2}),
        Level(8, {0: np.arange(8) // 4}),
        Level(16, {1: rater, 2: pupil}),
    )
    problem = Problem(None, levels, ())
    assert not problem.nested and problem.clusters.size == 2
    assert list(problem.ancestors(np.arange(16), 3, 0)) == [0] * 8 + [1] * 8


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.integers(0, 10_000))
def test_each_copy_holds_what_its_cluster_held(seed):
    problem = random_problem(seed)[0]
    times = np.random.default_rng(seed).permutation([0, 1, 3])
    copied = copy_clusters(problem, [times])
    assert list(copied.units[0].origin) == list(np.arange(3).repeat(times))
    assert list(fingerprints(copied.problem)[0]) == list(fingerprints(problem)[0].repeat(times))
