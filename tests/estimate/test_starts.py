import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from random_problems import random_problem
from sketches import ALL, SKETCHES, fix, sketch

from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.prepare import prepare
from lvmodels.estimate.likelihood import Likelihood
from lvmodels.estimate.starts.values import complete_start, random_start, start_values


def assert_feasible(problem, values):
    restrictions = problem.structure.restrictions
    assert_allclose(restrictions.matrix @ values, restrictions.constants, atol=1e-8)
    assert np.isfinite(coefficients_at(problem, values)).all()


@pytest.mark.parametrize("problem", SKETCHES.values(), ids=SKETCHES)
def test_starts_satisfy_every_kind_of_constraint(problem):
    values = start_values(problem)
    assert_feasible(problem, values)
    assert_feasible(problem, random_start(problem, values, np.random.default_rng(0)))


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 10**6))
def test_the_likelihood_is_finite_at_the_start_even_on_a_few_rows(seed):
    problem, _ = random_problem(seed)
    for form in problem, prepare(problem).problem:
        assert np.isfinite(Likelihood(problem, "adaptive", 3).at(start_values(form), 0).loglike)


def test_fixed_correlations_can_rule_out_zero_for_another():
    problem = sketch("abc", ALL, constraints=fix(r_ab=0.95, r_ac=0.95))
    assert_feasible(problem, start_values(problem))


def test_given_values_are_kept_and_their_ties_follow():
    problem = SKETCHES["tied SDs"]
    names = problem.structure.names
    given = np.full(len(names), np.nan)
    given[[names.index(name) for name in ("sd_c", "mean1", "sd_b")]] = 3, -7, 0
    values = dict(zip(names, complete_start(problem, given), strict=True))
    assert [values["sd_c"], values["sd_a"], values["mean1"]] == pytest.approx([3, 6, -7], rel=1e-4)
    assert values["sd_b"] > 0


def test_values_give_way_to_a_new_constraint():
    values = start_values(sketch("abc", ALL, constraints=fix(r_ab=0.8, r_ac=0.8, r_cb=0.8)))
    problem = sketch("abc", ALL, constraints=fix(r_ab=-0.8))
    assert_feasible(problem, complete_start(problem, values))
