"""The proportions and partial credit with the rest of the library; overdispersion at its limit."""

import io

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit, logsumexp

import lvmodels as lv

FORMULA, UNITS, SIZE, TRIALS = "y ~ x + (1 | g)", 40, 5, 8
TRUTH = pd.Series({"phi": 6.0, "cut[0|1]": -0.5, "cut[1|2]": 0.6, "cut[2|3]": 0.3})
FAMILIES = {"beta": {}, "betabinomial": {"trials": TRIALS}, "partial_credit": {}}


def step_logs(eta, params):
    logs = eta[..., None] * np.arange(4) - np.r_[0, params.filter(like="cut").cumsum()]
    return logs - logsumexp(logs, -1, keepdims=True)


def draw(family, eta, rng):
    if family == "partial_credit":
        return np.argmax(step_logs(eta, TRUTH) + rng.gumbel(size=(*eta.shape, 4)), -1)
    share = rng.beta(TRUTH.phi * expit(eta), TRUTH.phi * expit(-eta))
    return share if family == "beta" else rng.binomial(TRIALS, share)


def log_density(family, y, eta, params):
    if family == "partial_credit":
        return np.take_along_axis(step_logs(eta, params), y[..., None], -1)[..., 0]
    shapes = params.phi * expit(eta), params.phi * expit(-eta)
    if family == "beta":
        return stats.beta.logpdf(y, *shapes)
    return stats.betabinom.logpmf(y, TRIALS, *shapes)


def clusters(seed):
    rng = np.random.default_rng(seed)
    g, x = np.repeat(np.arange(UNITS), SIZE), rng.normal(size=UNITS * SIZE)
    data = pd.DataFrame({"g": g, "x": x, "h": rng.integers(10, size=len(g))})
    return data, 0.5 * x + 0.8 * rng.normal(size=UNITS)[g], rng


@pytest.fixture(scope="module", params=FAMILIES)
def fitted(request):
    family, (data, eta, rng) = request.param, clusters(1)
    data["y"] = draw(family, eta + 0.5 * rng.normal(size=10)[data.h], rng)
    model = lv.GLLAMM.from_formula(FORMULA, data, family=family, **FAMILIES[family])
    return family, data, model.fit()


def test_the_likelihood_and_scores_are_those_of_a_dense_grid(fitted):
    family, data, res = fitted
    params, z = res.params, np.linspace(-7, 7, 201)
    effects = params["sd[g:Intercept]"] * z
    eta = np.add.outer(params.get("Intercept", 0) + params.x * data.x.to_numpy(), effects)
    logs = log_density(family, data[["y"]].to_numpy(), eta, params).reshape(UNITS, SIZE, -1).sum(1)
    logs += stats.norm.logpdf(z) + np.log(z[1] - z[0])
    totals = logsumexp(logs, 1, keepdims=True)
    assert res.llf == pytest.approx(totals.sum(), abs=0.01)
    scores = res.latent_scores().mean.iloc[:, 0]
    assert list(scores) == pytest.approx(np.exp(logs - totals) @ effects, abs=0.005)


def test_monte_carlo_em_reaches_the_same_maximum(fitted):
    *_, res = fitted
    sampled = res.model.fit_mcem(rng=0)
    assert ((sampled.params - res.params).abs() < 0.15 * res.bse).all()
    assert sampled.llf == pytest.approx(res.llf, abs=0.1)


def test_a_saved_fit_without_data_simulates_what_it_predicts(fitted):
    family, _, res = fitted
    res.save(file := io.BytesIO())
    loaded = sm.load(io.BytesIO(file.getvalue()))
    loaded.remove_data()
    new = pd.DataFrame({"g": np.arange(20_000), "x": 0.5})
    y = loaded.simulate(new, rng=0).y.astype(float) / FAMILIES[family].get("trials", 1)
    assert y.mean() == pytest.approx(res.predict(new[:1], which="mean").iloc[0], abs=4 * y.sem())


def test_crossed_groups_come_near_laplaces_estimates(fitted):
    family, data, _ = fitted
    model = lv.GLLAMM.from_formula(f"{FORMULA} + (1 | h)", data, family=family, **FAMILIES[family])
    res = model.fit()
    assert res.converged
    assert ((model.fit(integration="laplace").params - res.params).abs() < 0.3 * res.bse).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_groups_of_wide_rows_beside_a_gaussian_item_are_the_sum_of_their_fits(family):
    rng = np.random.default_rng(2)
    factor = rng.normal(size=300)
    data = pd.DataFrame(draw(family, np.outer(factor, [0.8, 1, 1.2]), rng), columns=list("abc"))
    data = data.assign(d=factor + rng.normal(size=300), group=np.arange(300) % 2)
    options = {name: dict.fromkeys("abc", own) for name, own in FAMILIES[family].items()}
    options |= {"family": dict.fromkeys("abc", family) | {"d": "gaussian"}, "factors": 1}

    def llf(rows, **more):
        return lv.FactorModel.from_formula("a + b + c + d ~ 1", rows, **options, **more).fit().llf

    apart = sum(llf(rows) for _, rows in data.groupby("group"))
    assert llf(data, by="group", equal=[]) == pytest.approx(apart, abs=0.02)


@pytest.fixture(scope="module")
def narrow():
    """Counts with less spread than a binomial's."""
    data, eta, rng = clusters(3)
    return data.assign(y=np.clip(np.round(6 * expit(eta) + rng.normal(0, 0.7, len(eta))), 0, 6))


@pytest.mark.parametrize("method, options", [("fit", {}), ("fit_mcem", {"rng": 0})])
@pytest.mark.parametrize("scale", [None, "x"])
@pytest.mark.parametrize(
    "family, simpler, name, trials",
    [("negbin", "poisson", "alpha", None), ("betabinomial", "binomial", "phi", 6)],
)
def test_no_overdispersion_is_a_boundary(
    narrow, method, options, scale, family, simpler, name, trials
):
    expected = lv.GLLAMM.from_formula(FORMULA, narrow, family=simpler, trials=trials).fit()
    model = lv.GLLAMM.from_formula(FORMULA, narrow, family=family, trials=trials, scale=scale)
    res = getattr(model, method)(**options)
    assert res.on_boundary == [name, "scale[x]"][: 1 + bool(scale)]
    assert res.params.get("scale[x]", 0) == 0
    assert res.llf == pytest.approx(expected.llf, abs=0.01)
    assert res.bse.x == pytest.approx(expected.bse.x, rel=0.05)


def test_an_alpha_that_scale_keeps_in_some_rows_is_not_set_to_zero(narrow):
    wide = np.random.default_rng(0).negative_binomial(2, 0.4, len(narrow))
    data = narrow.assign(k=narrow.g % 2, y=narrow.y.where(narrow.g % 2 == 0, wide))
    with pytest.warns(Warning, match=r"scale\[k\] diverges"):
        res = lv.GLLAMM.from_formula("y ~ k", data, family="negbin", scale="k").fit()
    own = data.y[data.k == 1]
    alpha = sm.NegativeBinomial(own, np.ones(len(own))).fit(disp=0).params["alpha"]
    assert res.params.alpha * np.exp(res.params["scale[k]"]) == pytest.approx(alpha, rel=0.01)
    assert res.model.loglike(res.params) == pytest.approx(res.llf, abs=0.01)


def test_an_interval_stops_at_the_end_of_a_prior(narrow):
    free = lv.GLLAMM.from_formula(FORMULA, narrow, family="poisson").fit()
    end = free.params.x + free.bse.x
    priors = {"x": stats.uniform(-1, 1 + end)}
    res = lv.GLLAMM.from_formula(FORMULA, narrow, family="poisson", priors=priors).fit()
    expected = [free.conf_int().loc["x", 0], end]
    res.save(file := io.BytesIO(), remove_data=True)
    for fit in res, sm.load(io.BytesIO(file.getvalue())):
        assert list(fit.conf_int().loc["x"]) == pytest.approx(expected, abs=1e-3)


def test_a_response_in_single_precision_is_censored_at_its_limits():
    data, eta, rng = clusters(4)
    data["y"] = np.clip(eta + rng.normal(size=len(eta)), 0.1, 0.7)  # both round inward
    double, single = (
        lv.GLLAMM.from_formula("y ~ x", data.astype({"y": dtype}), censored=(0.1, 0.7)).fit()
        for dtype in (np.float64, np.float32)
    )
    assert single.llf == pytest.approx(double.llf, abs=1e-4)
