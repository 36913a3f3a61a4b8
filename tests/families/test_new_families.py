"""A family that is defined here alone, beside one of the package's, through the public API."""

import pickle
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from family_checks import assert_derivatives_match_differences
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.discrete.count_model import ZeroInflatedPoisson
from statsmodels.othermod.betareg import BetaModel
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import lvmodels as lv
from lvmodels.families import Beta, Family, Role, Support, register, unregister
from lvmodels.families.calculus import aligned, as_derivatives, compose, doubled, keys
from lvmodels.families.declarations import LOCATION, LinearPredictor


def softplus_series(z):
    """log(1 + exp(z)) and four derivatives."""
    p = special.expit(z)
    bend = p * (1 - p)
    return [np.logaddexp(0, z), p, bend, bend * (1 - 2 * p), bend * (1 - 6 * bend)]


@dataclass(frozen=True)
class Inflated(Family):
    """Its mean depends on two predictors, and its density is not log-concave."""

    name, support, links = "zip", Support.COUNTS, ("log",)
    predictors = (LOCATION, LinearPredictor("inflate", Role.AUXILIARY))

    def constant(self, y, trials):
        return -special.gammaln(y + 1)

    @np.errstate(all="ignore")
    def derivatives(self, y, trials, eta, order, wrt=None):
        y, eta = aligned(y, trials, eta)
        dtype, (y, log_rate, logit) = y.dtype, doubled(y, *eta)
        rate, every = np.exp(log_rate), [(), *keys((0, 1), order)]
        # y log(rate) - rate - softplus(logit), and for a zero also softplus(logit + rate).
        inner = {key: rate if 1 not in key else 1.0 * (key == (1,)) for key in every}
        outer = [term * (y == 0) for term in softplus_series(logit + rate)[: order + 1]]
        table = compose(outer, inner, (0, 1))
        for n in range(order + 1):
            table[(0,) * n] += [y * log_rate, y, 0, 0][n] - rate
            table[(1,) * n] -= softplus_series(logit)[n]
        return as_derivatives(table, dtype)

    def start(self, y, trials, weight):
        return np.array([np.log(y.mean() + 0.1), -1.0])

    def mean(self, eta, trials=None):
        return np.exp(eta[0]) * special.expit(-eta[1])

    def mean_slopes(self, eta, trials=None):
        return self.mean(eta) * np.stack(
            np.broadcast_arrays(0 * eta[0] + 1, -special.expit(eta[1]))
        )

    def variance(self, eta, trials=None):
        return self.mean(eta) * (1 + np.exp(eta[0]) * special.expit(eta[1]))

    def draw(self, eta, trials, rng):
        counts = rng.poisson(np.exp(eta[0]))
        return 1.0 * counts * (rng.random(counts.shape) > special.expit(eta[1]))

    def saturated(self, y, trials, eta):
        return stats.poisson.logpmf(y, y)


@pytest.fixture(scope="module", autouse=True)
def registered():
    register(Inflated)
    yield
    unregister(Inflated)


Z = np.linspace(-7, 7, 281)
WEIGHT = stats.norm.pdf(Z) / stats.norm.pdf(Z).sum()
GROUPS, SIZE = 40, 5


def beta_logpdf(y, logit, phi):
    return stats.beta.logpdf(y, special.expit(logit) * phi, special.expit(-logit) * phi)


def zip_logpmf(y, log_rate, logit):
    share = special.expit(logit)
    return np.log(share * (y == 0) + (1 - share) * stats.poisson.pmf(y, np.exp(log_rate)) + 1e-300)


def assert_is_the_maximum(results, joint):
    """``joint(params)`` is each cluster's likelihood at each of `Z`."""
    params = results.params.to_numpy()

    def loglike(params):
        return np.log(joint(params) @ WEIGHT).sum()

    assert results.llf == pytest.approx(loglike(params), abs=1e-3)
    assert_allclose(approx_fprime(params, loglike, centered=True) * results.bse, 0, atol=5e-3)
    errors = np.sqrt(np.diag(np.linalg.inv(-approx_hess(params, loglike))))
    assert_allclose(results.bse, errors, rtol=5e-3)


@pytest.fixture(scope="module")
def long():
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=GROUPS * SIZE), np.arange(GROUPS).repeat(SIZE)
    eta = 0.5 + 0.4 * x + 0.6 * rng.normal(size=GROUPS)[g]
    share = rng.beta(8 * special.expit(eta), 8 * special.expit(-eta))
    count = rng.poisson(np.exp(eta + 0.7)) * (rng.random(len(x)) > special.expit(x / 2 - 1))
    return pd.DataFrame({"x": x, "g": g, "beta": share, "zip": count})


def long_model(family, long, params):
    """The (rows, nodes) means and the (clusters, nodes) likelihoods."""
    y, x = long[[family]].to_numpy(), long[["x"]].to_numpy()
    eta = params[0] + params[1] * x + params[2] * Z
    if family == "beta":
        mean, logs = special.expit(eta), beta_logpdf(y, eta, params[3])
    else:
        logit = params[3] + params[4] * x
        mean, logs = np.exp(eta) * special.expit(-logit), zip_logpmf(y, eta, logit)
    return mean, np.exp(logs.reshape(GROUPS, SIZE, -1).sum(axis=1))


@pytest.fixture(scope="module", params=["beta", "zip"])
def fitted(request, long, registered):
    family = request.param
    return family, lv.GLLAMM.from_formula(f"{family} ~ x + (1 | g)", long, family=family).fit()


@pytest.mark.parametrize("family, y", [(Beta(), [0.1, 0.5, 0.97]), (Inflated(), [0.0, 1, 6])])
def test_derivatives(family, y):
    eta = list(np.random.default_rng(1).normal(size=(2, 3)))
    assert_derivatives_match_differences(family, np.array(y), None, eta)


def test_without_latent_variables_they_are_statsmodels(long):
    exog = np.column_stack([np.ones(len(long)), long.x])
    ours = lv.GLLAMM.from_formula("beta ~ x", long, family="beta", scale="x").fit()
    theirs = BetaModel(long.beta, exog, exog_precision=exog).fit(disp=False, gtol=1e-9)
    assert list(ours.params.index) == ["Intercept", "x", "phi", "scale[x]"]
    assert_allclose(ours.params, np.where([0, 0, 1, 0], np.exp(theirs.params), theirs.params), 1e-4)
    ours = lv.GLLAMM.from_formula("zip ~ x", long, family="zip").fit()
    theirs = ZeroInflatedPoisson(long.zip, exog, exog_infl=exog).fit(disp=False, maxiter=200)
    assert list(ours.params.index) == ["Intercept", "x", "inflate[Intercept]", "inflate[x]"]
    assert_allclose(ours.params, np.roll(theirs.params, 2), atol=1e-3)


def test_a_long_fit_is_the_maximum(fitted, long):
    family, results = fitted
    assert_is_the_maximum(results, lambda params: long_model(family, long, params)[1])


def test_predictions_and_scores(fitted, long):
    family, results = fitted
    params = results.params.to_numpy()
    mean, joint = long_model(family, long, params)
    posterior = joint * WEIGHT / (joint @ WEIGHT)[:, None]
    assert_allclose(results.predict(latent="zero"), mean[:, len(Z) // 2], rtol=1e-9)
    assert_allclose(results.predict(latent="marginal"), mean @ WEIGHT, rtol=1e-6)
    expected = (mean * posterior[long.g]).sum(axis=1)
    assert_allclose(results.predict(latent="posterior"), expected, rtol=2e-3)
    assert_allclose(results.latent_scores().mean.iloc[:, 0], params[2] * posterior @ Z, atol=2e-3)

    slopes = approx_fprime(params, lambda p: long_model(family, long, p)[0] @ WEIGHT, centered=True)
    errors = np.sqrt(np.einsum("ij,jk,ik->i", slopes, results.cov_params(), slopes))
    assert_allclose(results.get_prediction(latent="marginal").se_mean, errors, rtol=1e-4)


def test_simulation_has_the_model_s_mean(fitted, long):
    family, results = fitted
    draws = [results.simulate(rng=seed)[family].mean() for seed in range(60)]
    expected = (long_model(family, long, results.params.to_numpy())[0] @ WEIGHT).mean()
    assert np.mean(draws) == pytest.approx(expected, abs=4 * stats.sem(draws))


def test_summary_and_pickle(fitted, long):
    family, results = fitted
    text = str(results.summary())
    wanted = {"beta": "beta, logit link, precision phi", "zip": "inflate[x]"}[family]
    assert wanted in text
    loaded = pickle.loads(pickle.dumps(results))
    assert str(loaded.summary()) == text
    assert_allclose(loaded.predict(long), results.predict(long))


def test_wide_items_beside_another_family():
    rng = np.random.default_rng(2)
    factor = rng.normal(size=150)
    share = special.expit(0.8 * factor + np.array([[0.3], [-0.4]]))
    a, b = rng.beta(10 * share, 10 * (1 - share))
    wide = pd.DataFrame({"a": a, "b": b, "c": factor + rng.normal(size=150)})
    families = {"a": "beta", "b": "beta", "c": "gaussian"}
    results = lv.FactorModel.from_formula("a + b + c ~ 1", wide, factors=1, family=families).fit()

    def joint(params):
        p = dict(zip(results.params.index, params, strict=True))
        eta = {item: p[f"{item}:Intercept"] + p[f"loading[F1,{item}]"] * Z for item in families}
        logs = sum(beta_logpdf(wide[[i]].to_numpy(), eta[i], p[f"phi[{i}]"]) for i in "ab")
        return np.exp(logs + stats.norm.logpdf(wide[["c"]].to_numpy(), eta["c"], p["sigma[c]"]))

    assert_is_the_maximum(results, joint)
    likelihood = joint(results.params)
    expected = likelihood @ (WEIGHT * Z) / (likelihood @ WEIGHT)
    assert_allclose(results.latent_scores().mean["F1"], expected, atol=2e-3)
    assert "phi[b]" in str(results.summary())
    assert results.simulate(rng=0)["a"].between(0, 1, inclusive="neither").all()


def test_a_response_outside_the_support_is_refused(long):
    with pytest.raises(ValueError, match="beta response 'beta' must lie strictly between 0 and 1"):
        lv.GLLAMM.from_formula("beta ~ x", long.assign(beta=long.beta.round()), family="beta")


def test_names_are_known_and_unique(long):
    with pytest.raises(ValueError, match="family='betta' is not known.*'beta'"):
        lv.GLLAMM.from_formula("beta ~ x", long, family="betta")

    class Impostor(Beta):
        name = "normal"

    with pytest.raises(ValueError, match="belongs to the family Gaussian"):
        register(Impostor)
