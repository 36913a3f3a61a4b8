import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import integrate, stats
from scipy.special import expit

import lvmodels as lv
from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.prepare import prepare
from lvmodels.estimate.starts.values import start_values
from lvmodels.families import Binomial
from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.quadrature.arranged import ArrangedProblem
from lvmodels.integrate.quadrature.integrator import Quadrature
from lvmodels.integrate.unique.density import Smoothed
from lvmodels.integrate.unique.integrator import ReducedQuadrature


def own_effects_model(seed):
    rng = np.random.default_rng(seed)
    kind = ["binomial", "poisson", "correlated"][seed % 3]
    x = rng.normal(size=(150, 1))
    eta = 0.3 * x + 0.8 * rng.normal(size=(150, 1)) + 0.6 * rng.normal(size=(150, 3))
    y = rng.poisson(np.exp(eta)) if kind == "poisson" else rng.binomial(4, expit(eta))
    data = pd.DataFrame(y, columns=[*"abc"]).mask(rng.random(y.shape) < 0.1).assign(x=x)
    if kind == "correlated":
        link = rng.choice(["logit", "probit"])
        return lv.BinomialNormalModel.from_formula("a + b + c ~ x", data, trials=4, link=link)
    trials = 4 if kind == "binomial" else None
    return lv.FactorModel.from_formula(
        "a + b + c ~ x", data, factors=1, family=kind, trials=trials, unique=True
    )


@settings(max_examples=6, derandomize=True, deadline=None)
@given(st.integers(0, 1000))
def test_the_reduction_agrees_with_the_general_path(seed):
    problem = prepare(own_effects_model(seed)._design.problem).problem
    coefficients = coefficients_at(problem, start_values(problem))
    rule = Integrators(problem, remember=False).first()
    assume(isinstance(rule, ReducedQuadrature))  # a table does not pay for many distinct counts
    fast = rule.finer().finer().finer().evaluate(coefficients, 2, by_cluster=True)
    general = Quadrature.uniform(ArrangedProblem(problem), "auto", 6).evaluate(
        coefficients, 2, True
    )
    assert fast.cluster_loglike == pytest.approx(general.cluster_loglike, abs=2e-5)
    assert fast.cluster_scores == pytest.approx(general.cluster_scores, abs=1e-3)
    scale = np.sqrt(np.abs(np.outer(*[np.diag(general.hessian)] * 2)))
    assert fast.hessian / scale == pytest.approx(general.hessian / scale, abs=1e-3)


@pytest.mark.parametrize("sd", [0, 0.5, 3, 12])
def test_the_table_matches_direct_integration(sd):
    family, y, trials = Binomial(), np.array([0.0, 2, 6]), np.full(3, 6.0)
    density = Smoothed(family, y, trials)
    density.tabulate(np.full(3, -20.0), np.full(3, 20.0), np.full(3, float(sd)))
    eta, outcome = np.array([[-7.31, 0.123, 4.56]]), np.arange(3.0)[:, None]
    found = density.derivatives(outcome, None, [eta + 0 * outcome], 0).value
    z = np.linspace(-10, 10, 8001)
    binomial = stats.binom.pmf(y[:, None, None], 6, expit(eta[..., None] + sd * z))
    expected = np.log(integrate.trapezoid(binomial * stats.norm.pdf(z), z))
    assert found + density.constant(outcome, None) == pytest.approx(expected, abs=5e-5)
