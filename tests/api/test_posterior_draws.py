import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_problems import random_problem

from lvmodels.core.coefficients import coefficients_at
from lvmodels.integrate.choice import posterior_of
from lvmodels.integrate.posterior import Posterior
from lvmodels.integrate.quadrature.posterior import integrate_moments
from lvmodels.parallel import threads

seeds = given(st.integers(0, 10_000))
quick = settings(max_examples=6, derandomize=True, deadline=None)


@pytest.mark.parametrize("family", [None, "gaussian"])
@quick
@seeds
def test_draws_have_the_moments_that_quadrature_gives(family, seed):
    problem, values = random_problem(seed, family=family)
    count, level = 500, len(problem.levels) - 1
    draws = posterior_of(problem, values).draws(level, count, np.random.default_rng(seed))
    mean, cov = posterior_of(problem, values).moments()[level]
    sd = np.sqrt(np.diagonal(cov, axis1=1, axis2=2))
    centred = (draws - mean) / sd
    products = np.einsum("nud,nue->ude", centred, centred) / count
    assert np.abs(centred.mean(axis=0)).max() < 4.5 / np.sqrt(count)
    assert products == pytest.approx(
        cov / sd[:, None] / sd[..., None], abs=4.5 * np.sqrt(2 / count)
    )


@quick
@seeds
def test_levels_drawn_with_one_seed_belong_together_on_any_number_of_threads(seed):
    problem, values = random_problem(seed)
    level = len(problem.levels) - 1
    with threads(1):
        outer = posterior_of(problem, values).draws(0, 70, np.random.default_rng(1))
    with threads(2):
        inner = posterior_of(problem, values).draws(level, 70, np.random.default_rng(1))
    holders = problem.ancestors(np.arange(inner.shape[1]), level, 0)
    top = problem.structure.dimension_levels == 0
    assert np.array_equal(inner[..., top], outer[:, holders][..., top])


@quick
@seeds
def test_gaussian_modes_are_the_means_that_quadrature_gives(seed):
    problem, values = random_problem(seed, family="gaussian")
    integrated = integrate_moments(
        problem, None, coefficients_at(problem, values), Posterior.moment_tolerance
    )
    for modes, means in zip(posterior_of(problem, values).modes(), integrated, strict=True):
        assert modes.mean == pytest.approx(means.mean, abs=1e-4)
        assert modes.cov == pytest.approx(means.cov, abs=1e-4)
