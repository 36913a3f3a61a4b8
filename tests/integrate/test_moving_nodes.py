import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_problems import random_problem
from statsmodels.tools.numdiff import approx_fprime

from lvmodels.core.coefficients import coefficients_at
from lvmodels.integrate.quadrature.adaptive import Laplace, MovingNodes
from lvmodels.integrate.quadrature.arranged import ArrangedProblem
from lvmodels.integrate.quadrature.blocks import WorkSizes
from lvmodels.integrate.quadrature.integrator import Quadrature

quick = settings(max_examples=20, derandomize=True, deadline=None)
seeds = st.integers(0, 10_000)
splits = st.sampled_from(["all", "forks"])


def setup(seed, split, points, **sizes):
    problem, values = random_problem(seed, most_dimensions=4)
    kind = Laplace if points == 1 else MovingNodes
    rule = kind.uniform(
        ArrangedProblem(problem, split=split, sizes=WorkSizes(**sizes)), "adaptive", points
    )
    return rule, coefficients_at(problem, values)


@quick
@given(seeds, splits, st.sampled_from([1, 1, 2, 3]))
def test_derivatives_are_those_of_the_rule_with_its_nodes_moving(seed, split, points):
    rule, coefficients = setup(seed, split, points)
    found = rule.evaluate(coefficients, 2, by_cluster=True)
    plain = Quadrature.uniform(rule.arranged, "adaptive", points).evaluate(coefficients, 0)
    assert found.cluster_loglike == pytest.approx(plain.cluster_loglike, abs=1e-6)
    assert rule.evaluate(coefficients, 0).loglike == pytest.approx(found.loglike, abs=1e-10)
    assert rule.evaluate(coefficients, 1).score == pytest.approx(found.score, abs=1e-10)
    directions = np.random.default_rng(seed).normal(size=(len(coefficients), 1))

    def parts(t):
        moved = rule.evaluate(coefficients + directions @ t, 1)
        return np.concatenate([[moved.loglike], moved.cluster_loglike, moved.score])

    total, by_cluster, second = np.split(
        approx_fprime(np.zeros(1), parts, 2e-5, centered=True), [1, 4]
    )
    close = {"rel": 1e-5, "abs": 1e-6}
    assert found.score @ directions == pytest.approx(total[0], **close)
    assert found.cluster_scores @ directions == pytest.approx(by_cluster, **close)
    if not rule.approximate_hessian:
        assert found.hessian @ directions == pytest.approx(second, rel=1e-5, abs=1e-5)


@settings(quick, max_examples=10)
@given(seeds, splits, st.sampled_from([1, 2]))
def test_blocks_chunks_and_layouts_change_nothing(seed, split, points):
    rule, coefficients = setup(seed, split, points)
    expected = rule.evaluate(coefficients, 2)
    # A block of one observation has a single cluster. By default so few units put nodes last.
    rule, _ = setup(seed, split, points, block=1, padding=0, few_units=0, heavy_unit=np.inf)
    found = rule.evaluate(coefficients, 2)
    assert found.cluster_loglike == pytest.approx(expected.cluster_loglike, abs=1e-9)
    assert found.score == pytest.approx(expected.score, abs=1e-8)
    assert found.hessian == pytest.approx(expected.hessian, abs=1e-6)
