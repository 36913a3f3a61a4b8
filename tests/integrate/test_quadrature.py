from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_problems import random_problem, slow_cluster_loglikes
from statsmodels.tools.numdiff import approx_fprime

from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.prepare import prepare
from lvmodels.integrate.quadrature.arranged import ArrangedProblem
from lvmodels.integrate.quadrature.blocks import WorkSizes
from lvmodels.integrate.quadrature.integrator import Quadrature

seeds = given(st.integers(0, 10_000))
quick = settings(max_examples=30, derandomize=True, deadline=None)


def setup(seed, **options):
    problem, values = random_problem(seed, **options)
    return problem, coefficients_at(problem, values)


@quick
@seeds
def test_every_rule_gives_the_slow_integrators_likelihood(seed):
    problem, values = random_problem(seed)
    expected = slow_cluster_loglikes(problem, coefficients_at(problem, values))
    problem = prepare(problem, merge_clusters=False).problem
    coefficients = coefficients_at(problem, values)
    for split, method, size, tolerance in [
        ("all", "hermite", 25, 1e-9),
        ("all", "adaptive", 11, 1e-4),
        ("forks", "auto", 5, 1e-4),
    ]:
        rule = Quadrature.uniform(ArrangedProblem(problem, split=split), method, size)
        assert rule.evaluate(coefficients, 0).cluster_loglike == pytest.approx(
            expected, abs=tolerance
        )


@quick
@seeds
def test_quasi_random_nodes_approach_the_slow_integrator(seed):
    problem, coefficients = setup(seed, most_dimensions=2)
    rule = Quadrature.uniform(ArrangedProblem(problem, split="forks"), "qmc", 256)
    expected = slow_cluster_loglikes(problem, coefficients)
    assert rule.evaluate(coefficients, 0).cluster_loglike == pytest.approx(expected, abs=0.01)


@quick
@seeds
def test_score_and_hessian_are_the_numerical_derivatives(seed):
    problem, coefficients = setup(seed)
    rule = Quadrature.uniform(ArrangedProblem(problem), "hermite", 3)
    found = rule.evaluate(coefficients, 2, by_cluster=True)
    directions = np.random.default_rng(seed).normal(size=(len(coefficients), 2))

    def derivative(part):
        def along(t):
            return getattr(rule.evaluate(coefficients + directions @ t, 1), part)

        return approx_fprime(np.zeros(2), along, 1e-5, centered=True)

    close = {"rel": 1e-5, "abs": 1e-6}
    assert found.score @ directions == pytest.approx(derivative("loglike"), **close)
    assert found.cluster_scores @ directions == pytest.approx(
        derivative("cluster_loglike"), **close
    )
    assert found.hessian @ directions == pytest.approx(derivative("score"), **close)


@quick
@seeds
def test_one_adaptive_point_is_exact_for_gaussian_responses(seed):
    """So the joint mode and curvature are right, at any depth and with weights."""
    problem, values = random_problem(seed, family="gaussian")
    coefficients, arranged = coefficients_at(problem, values), ArrangedProblem(problem)
    one, many = (
        Quadrature.uniform(arranged, "adaptive", n).evaluate(coefficients, 0) for n in (1, 9)
    )
    assert one.cluster_loglike == pytest.approx(many.cluster_loglike, abs=1e-9)


@quick
@seeds
def test_blocks_chunks_and_layouts_change_nothing(seed):
    problem, coefficients = setup(seed)
    expected = Quadrature.uniform(ArrangedProblem(problem), "auto", 1).evaluate(coefficients, 2)
    small = WorkSizes(block=20, padding=0, chunk=1, piece=50, kept=0)
    units_last, nodes_last = {"few_units": 0, "heavy_unit": np.inf}, {"few_units": np.inf}
    for sizes in (
        WorkSizes(**units_last),
        small._replace(**units_last),
        small._replace(**nodes_last),
    ):
        rule = Quadrature.uniform(ArrangedProblem(problem, sizes=sizes), "auto", 1)
        found = rule.evaluate(coefficients, 2)
        assert rule.evaluate(coefficients, 1).score == pytest.approx(expected.score, abs=1e-6)
        assert found.cluster_loglike == pytest.approx(expected.cluster_loglike, abs=1e-6)
        assert found.hessian == pytest.approx(expected.hessian, abs=1e-6)


@quick
@seeds
def test_single_precision_agrees_with_double(seed):
    problem, coefficients = setup(seed)
    rule = Quadrature.uniform(ArrangedProblem(problem), "auto", 1)
    double, single = (r.evaluate(coefficients, 2) for r in (rule, replace(rule, dtype=np.float32)))
    assert single.loglike == pytest.approx(double.loglike, rel=1e-5)
    assert single.hessian == pytest.approx(double.hessian, rel=1e-3, abs=1e-3)
