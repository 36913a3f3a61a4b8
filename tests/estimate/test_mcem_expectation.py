"""The E-step against quadrature, and its own account of its error against repeated runs."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from random_problems import random_problem
from scipy import stats
from scipy.special import expit

import lvmodels as lv
from lvmodels.core.coefficients import coefficients_at
from lvmodels.estimate.starts.values import start_values
from lvmodels.integrate.quadrature.arranged import ArrangedProblem
from lvmodels.integrate.quadrature.integrator import Quadrature
from lvmodels.integrate.sampling import ImportanceSampling, Sampler, random_shifts, standard_draws


def one_level(seed):
    """The first random problem from this seed on that has one level."""
    while True:
        problem, values = random_problem(seed)
        if len(problem.levels) == 1 and np.concatenate(problem.live())[:, 1:].any():
            return problem, coefficients_at(problem, values)
        seed += 100_003


def sampler_at(problem, coefficients):
    sampler = Sampler(problem, np.random.default_rng(0))
    sampler.centre(coefficients)
    return sampler


@pytest.mark.parametrize("dimensions", [1, 14])
def test_each_draw_has_the_density_that_is_reported(dimensions):
    shifts = random_shifts(np.random.default_rng(0), (2000, dimensions))
    draws, log_density = standard_draws(shifts, 5, np.float64)
    t = stats.t(3 * (dimensions + 1))
    assert stats.kstest(draws[:, -1, 3], t.cdf).pvalue > 0.01
    expected = t.logpdf(draws).sum(axis=1) + dimensions * np.log(2 * np.pi) / 2
    assert log_density == pytest.approx(expected)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 100_000))
def test_many_draws_give_the_likelihood_and_its_derivatives(seed):
    problem, coefficients = one_level(seed)
    exact = Quadrature.uniform(ArrangedProblem(problem), "adaptive", 21).evaluate(
        coefficients, 2, True
    )
    assume(np.isfinite(exact.loglike))
    sampler = sampler_at(problem, coefficients)
    plain = sampler.expect(coefficients, 8192)
    full = sampler.expect(coefficients, 8192, spread=True, by_cluster=True)
    scale = np.sqrt(1 + np.abs(np.diag(exact.hessian)))
    for found in plain, full:
        assert found.loglike == pytest.approx(exact.loglike, abs=0.01)
        assert found.score / scale == pytest.approx(exact.score / scale, abs=0.02)
    assert full.cluster_scores / scale == pytest.approx(exact.cluster_scores / scale, abs=0.02)
    error = (full.spread.observed + exact.hessian) / np.outer(scale, scale)
    assert np.abs(error).max() < 0.05


@pytest.mark.parametrize("draws", [64, 37])
def test_the_halves_measure_the_error(draws):
    problem, coefficients = one_level(3)
    sampler = sampler_at(problem, coefficients)
    runs = [sampler.expect(coefficients, draws, spread=True) for _ in range(150)]
    stated = np.mean([np.trace(run.spread.score_variance) for run in runs])
    # The SD of a variance from 150 runs is 12% or more.
    assert np.var([run.score for run in runs], axis=0).sum() == pytest.approx(stated, rel=0.4)
    stated = np.mean([run.loglike_variance for run in runs])
    assert np.var([run.loglike for run in runs]) == pytest.approx(stated, rel=0.4)


def unique_factors():
    rng = np.random.default_rng(0)
    eta = rng.normal(size=(200, 1)) + 0.6 * rng.normal(size=(200, 5))
    data = pd.DataFrame(rng.binomial(4, expit(eta)), columns=[*"abcde"])
    model = lv.BinomialFactorModel.from_formula("a + b + c + d + e ~ 1", data, factors=1, trials=4)
    problem = model._design.problem
    return problem, coefficients_at(problem, start_values(problem))


def test_integrating_unique_factors_gives_what_drawing_them_does():
    problem, coefficients = unique_factors()
    found = []
    for draw_all, draws, dimensions in (True, 2048, 6), (False, 256, 1):
        rule = ImportanceSampling(Sampler(problem, np.random.default_rng(0), draw_all), draws)
        assert rule.dimensions == dimensions
        found.append(rule.evaluate(coefficients, 2, by_cluster=True))
    drawn, integrated = found
    assert integrated.loglike == pytest.approx(drawn.loglike, abs=0.1)
    assert integrated.cluster_scores == pytest.approx(drawn.cluster_scores, abs=0.05)
    assert integrated.spread.observed == pytest.approx(drawn.spread.observed, abs=1)


def test_the_noise_of_a_score_without_recentring_is_known():
    problem, coefficients = unique_factors()
    sampler = sampler_at(problem, coefficients)
    stated = sampler.expect(coefficients, 64, spread=True).spread.plain_variance.diagonal()
    scores = [sampler.expect(coefficients, 64).score for _ in range(100)]
    assert np.std(scores, axis=0) == pytest.approx(np.sqrt(stated), rel=0.35)
