import numpy as np
import pytest
from random_models import random_model
from statsmodels.tools.numdiff import approx_fprime

from lvmodels.estimate.likelihood import Likelihood
from lvmodels.estimate.starts.values import start_values


@pytest.mark.parametrize("seed", range(25))
def test_derivatives_by_printed_parameter_are_the_numerical_ones(seed):
    model, _ = random_model(seed, subjects=24)
    problem = model._design.problem
    likelihood, values = Likelihood(problem, "hermite", 3), start_values(problem)
    free = np.isnan(problem.structure.restrictions.fixed)
    direction = np.zeros(len(values))
    direction[free] = np.random.default_rng(seed).normal(size=free.sum())

    def slope(part):
        def along(t):
            return getattr(likelihood.at(values + t * direction, 1), part)

        return approx_fprime(np.zeros(1), along, 1e-6, centered=True).ravel()

    found = likelihood.at(values, 2)
    assert [found.score @ direction[free]] == pytest.approx(slope("loglike"), rel=1e-5, abs=1e-5)
    assert found.hessian @ direction[free] == pytest.approx(slope("score"), rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("seed", range(20, 40))
def test_a_default_fit_keeps_its_promise(seed):
    """Against a named rule with far more points, which needs maxima off ridges and edges."""
    model, _ = random_model(seed, largest_sd=1.0)
    results = model.fit(reml=False)
    assert results.converged and results.integration.accurate
    fit, problem = results._estimate.fit, model._design.problem
    normal = sum(variable.sd >= 0 for variable in problem.structure.variables)
    rule = ("hermite", 150) if normal == 1 or problem.structure.mixtures else ("adaptive", 15)
    found = Likelihood(problem, *rule).at(fit.values, 1)
    score = found.score @ fit.jacobian[np.isnan(problem.structure.restrictions.fixed)]
    assert found.loglike == pytest.approx(results.llf, abs=0.01)
    assert score @ np.linalg.solve(fit.information, score) < 0.02**2
