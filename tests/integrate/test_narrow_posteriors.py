"""Few clusters with very many inner units, and responses that all but reveal their effects."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_problems import random_problem
from scipy.special import expit, gammaln, logit, logsumexp, roots_hermitenorm
from scipy.stats import norm
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import lvmodels as lv
from lvmodels.core.coefficients import coefficients_at
from lvmodels.integrate.quadrature.arranged import ArrangedProblem
from lvmodels.integrate.quadrature.blocks import WorkSizes
from lvmodels.integrate.quadrature.integrator import Quadrature
from lvmodels.integrate.quadrature.tree import Sharpness


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 10_000), st.sampled_from([2, np.inf]))
def test_shifts_marginal_modes_and_parts_change_nothing_under_a_fine_rule(seed, populous):
    problem, values = random_problem(seed)
    coefficients = coefficients_at(problem, values)

    def evaluate(order, sharpness, **sizes):
        arranged = ArrangedProblem(problem, sizes=WorkSizes(**sizes), sharpness=sharpness)
        return Quadrature.uniform(arranged, "adaptive", 15).evaluate(coefficients, order, order > 1)

    expected, all_shifted = evaluate(2, Sharpness()), Sharpness(populous, narrow=np.inf)
    score = evaluate(1, Sharpness(populous), chunk=1, divided=0).score
    assert score == pytest.approx(expected.score, abs=1e-3)
    whole, divided = evaluate(2, all_shifted), evaluate(2, all_shifted, chunk=1, divided=0)
    for name in "cluster_loglike", "cluster_scores", "hessian":
        assert getattr(whole, name) == pytest.approx(getattr(expected, name), rel=1e-3, abs=1e-3)
        assert getattr(divided, name) == pytest.approx(getattr(whole, name), abs=1e-4)


def test_few_regions_of_many_pairs():
    """Against a fine fixed grid, on which a region's pairs count only by their sums."""
    rng, regions, pairs = np.random.default_rng(0), 4, 3_000
    eta = -1 + 0.6 * rng.normal(size=(regions, 1, 1)) + 1.5 * rng.normal(size=(regions, pairs, 1))
    y = rng.binomial(1, expit(eta), (regions, pairs, 2))
    rows = np.arange(y.size)
    frame = pd.DataFrame({"y": y.ravel(), "person": rows // 2, "region": rows // (2 * pairs)})
    model = lv.GLLAMM.from_formula("y ~ 1 + (1 | region) + (1 | person)", frame, family="binomial")
    results = model.fit()

    counts = (y.sum(axis=2)[..., None] == np.arange(3)).sum(axis=1)
    level, (z, weight) = np.linspace(-4, 2, 1201), roots_hermitenorm(60)
    weight /= weight.sum()

    def joint(params):
        mean, between, within = params
        p = expit(level[:, None] + within * z)
        patterns = np.stack([(1 - p) ** 2, p * (1 - p), p**2])
        prior = -0.5 * ((level - mean) / between) ** 2 - np.log(between * np.sqrt(2 * np.pi))
        return counts @ np.log(patterns @ weight) + prior + np.log(level[1] - level[0]), patterns

    def loglike(params):
        return logsumexp(joint(params)[0], axis=1).sum()

    params = results.params.to_numpy()
    se = np.sqrt(np.diag(np.linalg.inv(-approx_hess(params, loglike, 1e-3))))
    assert results.integration.accurate
    assert results.llf == pytest.approx(loglike(params), abs=0.01)
    assert approx_fprime(params, loglike, centered=True) * se == pytest.approx(0, abs=0.02)
    assert results.bse.to_numpy() == pytest.approx(se, rel=0.01)

    log_joint, patterns = joint(params)
    posterior = np.exp(log_joint - logsumexp(log_joint, axis=1, keepdims=True))
    mean = posterior @ level
    sd = np.sqrt(posterior @ level**2 - mean**2)
    scores = results.latent_scores("region")
    assert np.ravel(scores.mean) == pytest.approx(mean - params[0], abs=1e-3)
    assert np.ravel(scores.sd) == pytest.approx(sd, rel=0.01)
    given_level = patterns * expit(level[:, None] + params[2] * z) @ weight / (patterns @ weight)
    expected = np.take_along_axis(posterior @ given_level.T, y.sum(axis=2), axis=1)
    found = results.predict(latent="posterior")
    assert np.asarray(found)[::2] == pytest.approx(expected.ravel(), abs=1e-3)


@pytest.mark.parametrize("levels", ["(1 | row)", "(1 | g) + (1 | row)", "(x | g) + (1 | row)"])
@pytest.mark.parametrize("kind", ["millions", "billions", "binomial", "gamma", "negbin"])
def test_precise_responses_give_the_linear_model_of_their_predictors(kind, levels):
    rng = np.random.default_rng(1)
    g, x = np.repeat(range(30), 8), rng.normal(size=240)
    eta = (0.5 + 0.5 * rng.normal(size=30)[g]) * x + rng.normal(size=30)[g] + rng.normal(size=240)
    frame = pd.DataFrame({"x": x, "g": g, "row": range(240), "n": 10**10})
    options, link = {"family": "poisson"}, np.log
    if kind == "binomial":
        options, link = {"family": kind, "trials": "n"}, lambda y: logit(y / 1e10)
        frame["y"] = rng.binomial(10**10, expit(eta))
    elif kind == "gamma":
        options = {"family": kind, "constraints": "shape = 1e10"}
        frame["y"] = np.exp(eta) * rng.gamma(1e10, 1e-10, 240)
    else:
        frame["y"] = rng.poisson(np.exp(eta + (15 if kind == "millions" else 21)))
        if kind == "negbin":
            options = {"family": kind, "constraints": "alpha = 1e-10"}
    found = lv.GLLAMM.from_formula(f"y ~ x + {levels}", frame, **options).fit()
    formula = f"z ~ x + {levels}".removesuffix(" + (1 | row)")
    linear = lv.GLLAMM.from_formula(formula, frame.assign(z=link(frame.y))).fit(reml=False)
    expected = linear.bse.rename({"sigma": "sd[row:Intercept]"})
    assert found.converged and found.integration.accurate
    assert found.bse[expected.index].to_numpy() == pytest.approx(expected.to_numpy(), rel=0.003)


@pytest.mark.filterwarnings("ignore::lvmodels.IdentificationWarning")
def test_a_large_finite_sd_is_not_called_divergent():
    """Coarse rules understate it, so it grows with each. The check is by a fine fixed grid."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1_500, 4))
    y = rng.binomial(1, expit(x - 10 + 20 * rng.normal(size=(1_500, 1))))
    frame = pd.DataFrame({"y": y.ravel(), "x": x.ravel(), "g": np.arange(y.size) // 4})
    results = lv.GLLAMM.from_formula("y ~ x + (1 | g)", frame, family="binomial").fit()
    z = np.linspace(-6, 6, 401)

    def loglike(params):
        eta = params[0] + params[1] * x[..., None] + params[2] * z
        given = -np.logaddexp(0, (1 - 2 * y[..., None]) * eta).sum(axis=1)
        return (logsumexp(given - z * z / 2, axis=1) - logsumexp(-z * z / 2)).sum()

    params = results.params.to_numpy()
    score = approx_fprime(params, loglike, centered=True)
    assert results.converged and results.llf == pytest.approx(loglike(params), abs=0.01)
    assert score @ results.cov_params().to_numpy() @ score < 0.02**2


def test_a_few_clusters_with_huge_counts_among_zeros():
    """The search for modes overflows, and zeros make a cliff. The check is by a fine fixed grid."""
    rng, g = np.random.default_rng(0), np.repeat(range(300), 10)
    y = rng.poisson(np.exp(np.minimum(30 * rng.normal(size=300) - 69, 12))[g])
    frame = pd.DataFrame({"y": y, "g": g})
    results = lv.GLLAMM.from_formula("y ~ 1 + (1 | g)", frame, family="poisson").fit()
    sums, counts = np.unique(np.bincount(g, y), return_counts=True)
    eta = np.append(np.arange(-300, -10, 0.1), np.arange(-10, 14, 5e-4))
    given = sums[:, None] * eta - 10 * np.exp(eta) + np.log(np.gradient(eta))

    def loglike(params):
        joint = given + norm.logpdf(eta, *params)
        return counts @ logsumexp(joint, axis=1) - gammaln(y + 1).sum()

    params = results.params.to_numpy()
    se = np.sqrt(np.diag(np.linalg.inv(-approx_hess(params, loglike, 0.05))))
    assert results.llf == pytest.approx(loglike(params), abs=0.01)
    assert approx_fprime(params, loglike, 0.05, centered=True) * se == pytest.approx(0, abs=0.02)
    assert results.bse.to_numpy() == pytest.approx(se, rel=0.02)


def test_unique_factors_of_huge_counts_give_the_linear_factor_model():
    rng = np.random.default_rng(0)
    eta = 20 + rng.normal(size=(150, 1)) * [1, 0.8, 0.6, 0.7] + 0.5 * rng.normal(size=(150, 4))
    counts = pd.DataFrame(rng.poisson(np.exp(eta))).add_prefix("y")
    build = partial(lv.FactorModel.from_formula, "~ 1", items=list(counts), factors=1)
    found = build(counts, family="poisson", unique=True).fit()
    linear = build(np.log(counts), family="gaussian").fit()
    assert np.sort(found.bse) == pytest.approx(np.sort(linear.bse), rel=0.003)
