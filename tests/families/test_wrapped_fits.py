"""Inflated, hurdle, truncated and censored fits, against R, dense grids and simulation."""

import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_fprime

import lvmodels as lv
from lvmodels.estimate import rehearsal

R = json.loads((Path(__file__).parents[1] / "reference" / "zeros.json").read_text())
DATA = pd.DataFrame(R["data"])
SEEN = DATA[DATA.negbin > 0]
Z = np.linspace(-7, 7, 281)
WEIGHT = stats.norm.pdf(Z) / stats.norm.pdf(Z).sum()
CASES = {
    "inflated_poisson": ("poisson", {"inflation": "z + (1 | g)"}),
    "inflated_negbin": ("negbin", {"inflation": "z"}),
    "inflated_binomial": ("binomial", {"inflation": "z", "trials": "n"}),
    "inflated_crossed": ("poisson", {"inflation": "z"}),
    "hurdle_poisson": ("poisson", {"hurdle": "z + (1 | g)"}),
    "hurdle_gamma": ("gamma", {"hurdle": "z"}),
    "truncated_negbin": ("negbin", {"truncated": True}),
    "tobit": ("gaussian", {"censored": (0.5, "top")}),
}


def model(family, right="x + (1 | g)", data=DATA, **options):
    return lv.GLLAMM.from_formula(f"{family} ~ {right}", data, family=family, **options)


def case(name):
    family, options = CASES[name]
    right = "x + (1 | g)" + " + (1 | h)" * name.endswith("crossed")
    return model(family, right, SEEN if "truncated" in options else DATA, **options)


@pytest.mark.parametrize("name", [name for name in CASES if name != "tobit"])
def test_laplace_is_glmmtmb(name):
    res, theirs = case(name).fit(integration="laplace"), R[name]
    assert res.llf == pytest.approx(theirs["llf"][0], abs=1e-3)
    assert_allclose(res.fe_params, theirs["coefficients"], atol=2e-3)
    assert_allclose(res.bse[res.fe_params.index], theirs["errors"], rtol=0.01)
    if "|" not in str(CASES[name]):
        assert_allclose(res.predict(latent="zero")[:6], theirs["means"], rtol=2e-3)


def test_a_tobit_regression_is_survreg():
    res, theirs = model("gaussian", "x", censored=(0.5, "top")).fit(), R["tobit"]
    assert not res.reml
    assert res.llf == pytest.approx(theirs["llf"][0], abs=1e-6)
    assert_allclose(res.params, theirs["coefficients"] + theirs["sigma"], atol=1e-5)
    assert_allclose(res.bse[:2], theirs["errors"], rtol=1e-4)
    assert res.scale == pytest.approx(theirs["sigma"][0] ** 2, rel=1e-4)


def on_grid(name, params, data):
    """The density, mean and second moment as (rows, location's nodes, zeros' nodes)."""
    family, options = CASES[name]
    y, x, z, n, top = (data[c].to_numpy()[:, None, None] for c in (family, "x", "z", "n", "top"))
    eta = params["Intercept"] + params["x"] * x + params["sd[g:Intercept]"] * Z[:, None]
    if family == "gaussian":
        sigma = params["sigma"]
        below, above = stats.norm.cdf(0.5, eta, sigma), stats.norm.sf(top, eta, sigma)
        density = np.select([y <= 0.5, y >= top], [below, above], stats.norm.pdf(y, eta, sigma))
        nodes, weights = special.roots_legendre(20)
        t = (0.5 + top[..., None]) / 2 + (top[..., None] - 0.5) / 2 * nodes
        inside = stats.norm.pdf(t, eta[..., None], sigma) * (top[..., None] - 0.5) / 2
        return density, *(0.5**k * below + top**k * above + t**k * inside @ weights for k in (1, 2))
    mean, alpha, shape = np.exp(eta), params.get("alpha", 1), params.get("shape", 1)
    rest = {
        "poisson": stats.poisson(mean),
        "negbin": stats.nbinom(1 / alpha, 1 / (1 + alpha * mean)),
        "binomial": stats.binom(n, special.expit(eta)),
        "gamma": stats.gamma(shape, scale=mean / shape),
    }[family]
    density = rest.pdf(np.where(y > 0, y, 1)) if family == "gamma" else rest.pmf(y)
    parts = np.array([density, rest.mean(), rest.var() + rest.mean() ** 2])
    if "inflation" not in options:
        parts /= rest.sf(0)
        parts[0] *= y > 0
    if "truncated" in options:
        return parts
    own = "hurdle" if "hurdle" in options else "inflate"
    sd = params.get(f"sd[{own}:g:Intercept]")
    share = special.expit(
        params[f"{own}[Intercept]"] + params[f"{own}[z]"] * z + (sd * Z[::7] if sd else 0)
    )
    parts = parts * (1 - share)
    parts[0] += share * (y == 0)
    return parts


def prior_of(array):
    own = WEIGHT[::7] if array.shape[-1] > 1 else np.ones(1)
    return np.outer(WEIGHT, own / own.sum())


def averaged(array):
    return np.tensordot(array, prior_of(array))


@pytest.fixture(scope="module", params=[name for name in CASES if "crossed" not in name])
def fitted(request):
    data = SEEN if "truncated" in request.param else DATA
    res = case(request.param).fit()
    return request.param, data, res, on_grid(request.param, res.params, data)


def test_the_default_fit_and_its_posterior_match_a_dense_grid(fitted):
    _, data, res, (density, mean, _) = fitted
    _, starts, cluster = np.unique(data.g, return_index=True, return_inverse=True)
    joint = np.multiply.reduceat(density, starts) * prior_of(density)
    likelihood = joint.sum(axis=(1, 2))
    assert res.llf == pytest.approx(np.log(likelihood).sum(), abs=2e-3)
    posterior = joint / likelihood[:, None, None]
    scores = res.params["sd[g:Intercept]"] * posterior.sum(axis=2) @ Z
    assert_allclose(res.latent_scores().mean["g:Intercept"], scores, atol=5e-3)
    trials = data.n if "binomial" in fitted[0] else 1
    expected = (posterior[cluster] * mean).sum(axis=(1, 2)) / trials
    assert_allclose(res.predict(latent="posterior"), expected, rtol=5e-3)
    assert_allclose(res.predict(latent="zero") * trials, mean[:, len(Z) // 2, mean.shape[2] // 2])


def test_marginal_predictions_and_their_errors(fitted):
    name, data, res, _ = fitted

    def means(values):
        params = dict(zip(res.params.index, values, strict=True))
        trials = data.n[:2].to_numpy() if "binomial" in name else 1
        return averaged(on_grid(name, params, data[:2])[1]) / trials

    table = res.get_prediction(data[:2]).summary_frame()
    slopes = approx_fprime(res.params.to_numpy(), means)
    assert_allclose(table["mean"], means(res.params), rtol=1e-5)
    assert_allclose(table["mean_se"] ** 2, np.diag(slopes @ res.cov_params() @ slopes.T), rtol=1e-3)
    nudged = res.predict(data.assign(x=data.x + 1e-6)) - res.predict(data)
    effect = res.get_margeff(variables=["x"]).summary_frame().iloc[0, 0]
    assert effect == pytest.approx(nudged.mean() / 1e-6, rel=1e-4)


def test_the_icc_is_the_share_of_the_variance_between_clusters(fitted):
    name, _, res, (_, mean, square) = fitted
    centre = averaged(mean) ** 2
    expected = np.sum(averaged(mean**2) - centre) / np.sum(averaged(square) - centre)
    if name == "tobit":
        expected = 1 / (1 + (res.params["sigma"] / res.params["sd[g:Intercept]"]) ** 2)
    assert res.icc()["estimate"].item() == pytest.approx(expected, rel=1e-4)


def test_simulations_have_the_mean_and_give_normal_residuals(fitted):
    name, data, res, (_, mean, _) = fitted
    family, options = CASES[name]
    many = pd.concat([data.assign(g=data.g + 100 * k) for k in range(10)], ignore_index=True)
    drawn = res.simulate(many, rng=0)
    totals = drawn.groupby("g")[family].sum()
    assert totals.sum() == pytest.approx(
        10 * averaged(mean).sum(), abs=4 * stats.sem(totals) * len(totals)
    )
    again = model(family, data=drawn, **options).fit()
    assert stats.kstest(again.get_residuals("quantile", rng=0), "norm").pvalue > 0.01
    assert (again.check_responses(50, rng=0)["pvalue"] > 0.05).all()


def test_saving_keeps_the_wrapper(fitted):
    _, data, res, _ = fitted
    loaded = pickle.loads(pickle.dumps(res))
    assert loaded.model.loglike(res.params) == pytest.approx(res.llf, abs=2e-3)
    loaded.remove_data()
    loaded = pickle.loads(pickle.dumps(loaded))
    assert str(loaded.summary()) == str(res.summary())
    assert_allclose(loaded.predict(data), res.predict(data))


def test_the_icc_at_two_levels_and_with_mass_points():
    """Under inflation by a constant, the log-normal and the discrete moments are closed forms."""
    data = DATA.assign(top=(DATA.g + 1) // 2)
    res = model(
        "poisson",
        "1 + (1 | top) + (1 | g)",
        data,
        inflation="1",
        constraints="sd[top:Intercept] = 0.5",
    ).fit()
    keep, inner = special.expit(-res.params["inflate[Intercept]"]), res.params["sd[g:Intercept]"]
    between = np.array([0.25, 0.25 + inner**2])
    mean = np.exp(res.params["Intercept"] + between[1] / 2)
    total = keep * (mean + mean**2 * np.exp(between[1])) - (keep * mean) ** 2
    assert_allclose(res.icc()["estimate"], (keep * mean) ** 2 * np.expm1(between) / total, 1e-6)

    res = model("poisson", "1 + (1 | g)", inflation="1", mass_points={"g": 2}).fit(starts=2)
    keep, shares = special.expit(-res.params["inflate[Intercept]"]), np.ravel(res.class_probs)
    means = np.exp(res.params["Intercept"] + res.params.filter(like="location").to_numpy())
    centre = (keep * shares @ means) ** 2
    expected = (keep**2 * shares @ means**2 - centre) / (
        keep * shares @ (means + means**2) - centre
    )
    assert res.icc()["estimate"].item() == pytest.approx(expected)


def test_wide_items_with_different_wrappers():
    rng = np.random.default_rng(0)
    factor, kept = rng.normal(size=200), rng.random((2, 200)) > 0.3
    wide = pd.DataFrame({
        "a": rng.poisson(np.exp(1 + 0.5 * factor)) * kept[0],
        "b": rng.gamma(3, np.exp(0.5 * factor) / 3) * kept[1],
        "c": np.maximum(factor + rng.normal(size=200), 0),
    })  # fmt: skip
    res = lv.FactorModel.from_formula(
        "a + b + c ~ 1", wide, factors=1, family={"a": "poisson", "b": "gamma", "c": "gaussian"},
        inflation="1", hurdle={"b": "1"}, censored=(0, None),
    ).fit()  # fmt: skip
    p, (a, b, c) = res.params, wide.to_numpy().T[:, :, None]
    eta = {item: p[f"{item}:Intercept"] + p[f"loading[F1,{item}]"] * Z for item in "abc"}
    first, second = special.expit(p[["inflate[a,Intercept]", "hurdle[b,Intercept]"]])
    amounts = stats.gamma.pdf(b, p["shape[b]"], scale=np.exp(eta["b"]) / p["shape[b]"])
    normal = stats.norm(eta["c"], p["sigma[c]"])
    joint = first * (a == 0) + (1 - first) * stats.poisson.pmf(a, np.exp(eta["a"]))
    joint *= np.where(b == 0, second, (1 - second) * amounts)
    joint *= np.where(c == 0, normal.cdf(0), normal.pdf(c))
    assert res.llf == pytest.approx(np.log(joint @ WEIGHT).sum(), abs=2e-3)
    assert second == pytest.approx((b == 0).mean(), abs=1e-4)


def test_censoring_does_not_depend_on_units_and_an_infinite_limit_is_none():
    data = DATA.assign(top=DATA.top.where(DATA.z > 0, np.inf))
    res = model("gaussian", data=data, censored=(0.5, "top")).fit()
    far = model(
        "gaussian", data=data.fillna({"top": 99}).replace(np.inf, 99), censored=(0.5, "top")
    )
    assert far.fit().llf == pytest.approx(res.llf, abs=1e-6)
    moved = data.assign(gaussian=1e9 - 1e4 * data.gaussian, top=1e9 - 1e4 * data.top)
    other = model("gaussian", data=moved, censored=("top", 1e9 - 5e3)).fit()
    assert_allclose(np.abs(other.params[1:]), 1e4 * res.params[1:], rtol=1e-4)


def test_a_climb_on_a_sample_leads_to_the_same_maximum(monkeypatch):
    many = pd.concat([DATA.assign(g=DATA.g + 100 * k, x=DATA.x + k / 1e4) for k in range(40)])
    whole = model("negbin", data=many, hurdle="z")
    plain = whole.fit()
    monkeypatch.setattr(rehearsal, "_OBSERVATIONS", 0)
    monkeypatch.setattr(rehearsal, "_MOST_SHARE", 0.5)
    rehearsed = whole.fit()
    assert not rehearsed.params.equals(plain.params)
    assert_allclose((rehearsed.params - plain.params) / plain.bse, 0, atol=0.02)


# ---- An inflation of zero


def clusters(intercept):
    rng = np.random.RandomState(2)
    g, x = np.repeat(np.arange(60), 5), rng.normal(size=300)
    y = rng.poisson(np.exp(intercept + 0.4 * x + rng.normal(0, 0.5, 60)[g]))
    return pd.DataFrame({"g": g, "x": x, "poisson": y, "negbin": y, "f": rng.choice(2, 300)})


@pytest.mark.parametrize("intercept", [0.5, 3.5], ids=["few zeros", "none"])
@pytest.mark.parametrize("formula", ["1", "0 + C(f)", "1 + (1 | g)"])
def test_an_inflation_of_zero_is_the_simpler_model(intercept, formula):
    data = clusters(intercept)
    plain = model("poisson", data=data).fit()
    res = model("poisson", data=data, inflation=formula).fit()
    assert res.llf == pytest.approx(plain.llf, abs=1e-4)
    assert set(res.on_boundary) == set(res.params.index) - set(plain.params.index)
    assert_allclose(res.bse[plain.params.index], plain.bse, rtol=2e-3)
    assert_allclose(res.get_prediction().se_mean, plain.get_prediction().se_mean, rtol=2e-3)
    assert res.compare_lr_test(plain)[1] == pytest.approx(1)
    assert "boundary" in str(res.summary())


def test_the_higher_of_two_accounts_of_the_zeros_is_found():
    """A vast alpha or a large inflation: SciPy's optimiser climbs to each."""
    x = [4, 2, -15, -4, -3, 9, 6, -11, -1, -3, 3, -8, -4, 3, 5, 6, -2, 3, 1, 15]
    x += [-1, 7, 12, 0, 6, 3, -11, 13, -5, -2, -4, -5, 2, -7, 16, -11, -6, 8, -2, -15]
    x, y = np.array(x) / 10, np.zeros(40)
    y[[15, 17, 23, 24, 27, 30]] = 4, 3, 1, 13, 1, 18

    def loss(p):
        counts = stats.nbinom.pmf(y, np.exp(-p[2]), special.expit(-p[0] - p[1] * x - p[2]))
        return -np.log(special.expit(p[3]) * (y == 0) + special.expit(-p[3]) * counts).sum()

    low, high = (-optimize.minimize(loss, p).fun for p in ([0, 0.5, 3, -5], [2, -1, 0, 1.5]))
    res = model("negbin", "x", pd.DataFrame({"negbin": y, "x": x}), inflation="1").fit()
    assert res.llf == pytest.approx(high, abs=1e-4) and high > low + 0.1


def test_the_profile_bounds_an_inflation_of_zero_from_above():
    whole = model("poisson", data=clusters(0.5), inflation="1")
    res = whole.fit()
    lower, upper = res.profile("inflate[Intercept]").conf_int()
    at_limit = whole.constrain({"inflate[Intercept]": upper}).fit()
    assert (lower, res.llf - at_limit.llf) == (-np.inf, pytest.approx(1.92, abs=0.01))


def test_a_group_without_inflation_is_on_the_boundary():
    data = clusters(3.5)
    data["poisson"] *= (data.f == 0) | (data.index % 4 > 0)
    res = model("poisson", data=data, inflation="C(f)").fit()
    assert set(res.on_boundary) == {"inflate[Intercept]", "inflate[C(f)[T.1]]"}
    share = special.expit(res.params.filter(like="inflate").sum())
    assert share == pytest.approx((data.poisson[data.f == 1] == 0).mean(), abs=1e-4)
    assert np.isfinite(res.get_prediction().se_mean).all()


@pytest.mark.parametrize("family", ["poisson", "negbin"])
def test_the_test_of_inflation_halves_its_pvalue(family):
    res = model(family, inflation="1").fit()
    statistic, pvalue, df = res.compare_lr_test(model(family).fit())
    assert (df, pvalue) == (1, pytest.approx(stats.chi2.sf(statistic, 1) / 2, rel=1e-9, abs=0))


def test_comparisons_that_mean_nothing_are_refused():
    larger = model("poisson", "x", inflation="x + n").fit()
    for other in {"inflation": "z"}, {"hurdle": "1"}:
        with pytest.raises(ValueError, match="not nested.*(z in inflate|hurdle poisson)"):
            larger.compare_lr_test(model("poisson", "x", **other).fit())
    data = DATA.assign(gaussian=DATA.gaussian.clip(0))
    fits = [model("gaussian", "x", data, censored=limits).fit() for limits in ((0, None), None)]
    with pytest.raises(ValueError, match="censored values a probability"):
        lv.compare(dict(zip("ab", fits, strict=True)))


@pytest.mark.parametrize(
    ("family", "options", "value", "culprit"),
    [
        ("gaussian", {"censored": (0, None)}, 0, r"C\(f\)"),
        ("gamma", {"hurdle": "C(f)"}, 2.5, r"hurdle\[C\(f\)"),
        ("poisson", {"hurdle": "1"}, 1, r"C\(f\)"),
    ],
)
def test_a_group_that_sets_no_limit_is_named(family, options, value, culprit):
    data = DATA.assign(f=DATA.g == 1)
    data.loc[data.f, family] = value
    with pytest.warns(UserWarning, match=f"separation.*{culprit}"):
        model(family, "x + C(f)", data, **options).fit()


@pytest.mark.parametrize(
    ("family", "options", "change", "message"),
    [
        ("poisson", {"truncated": True}, {}, "'poisson' is 0 in .* rows.*hurdle='1'"),
        ("poisson", {"truncated": True}, {"poisson": 1}, "'poisson' is never above 1"),
        ("poisson", {"truncated": 3}, {}, "truncated=3 must be True or False"),
        ("poisson", {"inflation": "1", "hurdle": "1"}, {}, "inflation= and hurdle=.*Keep one"),
        ("poisson", {"inflation": True}, {}, "inflation must be the right side of a formula"),
        ("poisson", {"inflation": "w"}, {}, "'w'"),
        ("poisson", {"inflation": {"y": "1"}}, {}, "inflation has an entry for 'y'"),
        ("poisson", {"inflation": "1"}, {"poisson": 0}, "'poisson' has only zeros"),
        ("poisson", {"hurdle": "1"}, {"poisson": DATA.n}, "no zeros.*truncated=True"),
        ("poisson", {"censored": (0, 5)}, {}, "censored applies to gaussian.*'poisson'"),
        ("gaussian", {"inflation": "1"}, {}, "inflation applies to binomial, poisson.*'gaussian'"),
        ("binomial", {"hurdle": "1", "trials": "n"}, {}, "hurdle applies to poisson, negbin and"),
        ("gamma", {}, {}, "'gamma' must be above zero.*hurdle='1'"),
        ("gamma", {"hurdle": "1"}, {"gamma": DATA.x}, "'gamma' cannot be negative"),
        ("gaussian", {"censored": 0}, {}, r"censored=0 must be a pair"),
        ("gaussian", {"censored": (None, np.inf)}, {}, "has no limit"),
        ("gaussian", {"censored": (np.nan, 1)}, {}, "censored=nan must be a finite number"),
        ("gaussian", {"censored": (2.5, "top")}, {}, "lower limit 2.5 and the upper limit 2"),
        ("gaussian", {"censored": (50, None)}, {}, "'gaussian' is at or past a limit.*every row"),
        ("gaussian", {"censored": (0, "roof")}, {}, "no column 'roof'"),
    ],
)
def test_bad_input_is_refused(family, options, change, message):
    with pytest.raises(ValueError, match=message):
        model(family, data=DATA.assign(**change), **options)


def test_censored_fits_refuse_reml():
    with pytest.raises(ValueError, match="censored gaussian"):
        case("tobit").fit(reml=True)


def test_a_separated_inflation_is_marked_as_on_the_boundary():
    y = [0, 0, 0, 2, 3, 4, 1, 2, 3, 4, 3, 5] * 10
    data = pd.DataFrame({"y": y, "g": np.tile(np.repeat([0, 1], 6), 10)})
    res = lv.GLLAMM.from_formula("y ~ 1", data, family="poisson", inflation="g").fit()
    (row,) = (line for line in str(res.summary()).splitlines() if line.startswith("inflate[g]"))
    assert row.split()[2] == "boundary"


def test_an_inflation_that_becomes_a_step_at_the_last_zeros_is_separated():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": np.linspace(-2, 2, 200), "y": rng.poisson(2, 200)})
    data.loc[:8, "y"] = [0] * 8 + [3]
    model = lv.GLLAMM.from_formula("y ~ 1", data, family="poisson", inflation="x")
    with pytest.warns(lv.IdentificationWarning, match=r"separation.*inflate\[x\]"):
        res = model.fit()
    rest = data["y"][8:]
    assert res.llf == pytest.approx(stats.poisson.logpmf(rest, rest.mean()).sum(), abs=0.01)
    assert res.bse.isna().tolist() == [False, True, True]


@pytest.mark.parametrize("start", [{"inflate[Intercept]": -30}, {"alpha": 1e-9}])
def test_a_start_without_inflation_or_overdispersion_does_not_stay_there(start):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"y": rng.negative_binomial(3, 0.3, 400) * (rng.random(400) > 0.3)})
    model = lv.GLLAMM.from_formula("y ~ 1", data, family="negbin", inflation="1")
    fresh = model.fit()
    assert_allclose(model.fit(fresh.params.to_dict() | start).params, fresh.params, 1e-3)


def test_an_inflation_of_zero_leaves_its_other_parameters_to_their_priors():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"y": rng.binomial(4, 0.5, 200), "x": rng.normal(size=200)})
    priors = {"inflate[x]": stats.norm(1, 0.2), "sd[inflate*]": stats.gamma(3, scale=0.25)}
    res = lv.GLLAMM.from_formula(
        "y ~ 1", data.assign(g=data.index // 10), family="poisson", inflation="x + (1 | g)",
        priors=priors,
    ).fit()  # fmt: skip
    assert res.converged and res.on_boundary == ["inflate[Intercept]"]
    assert_allclose(res.params[["inflate[x]", "sd[inflate:g:Intercept]"]], [1, 0.5], 0.01)


@pytest.mark.parametrize("wrapper", ["hurdle", "inflation"])
def test_weighted_likelihood_scores_of_only_zeros_do_not_run_off(wrapper):
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.exp(0.8 + 0.4 * rng.normal(size=(400, 1))), (400, 3))
    data = pd.DataFrame(counts * (rng.random((400, 3)) > 0.25), columns=list("abc"))
    res = lv.FactorModel.from_formula(
        "a + b + c ~ 1", data, factors=1, family="poisson", **{wrapper: "1"}
    ).fit()
    new = pd.DataFrame({"a": [0, 0, 1], "b": [np.nan, 0, 1], "c": [np.nan, 0, 1]})
    *zeros, ones = res.latent_scores(data=new, method="wle").mean["F1"]
    assert -9 < ones < 0
    assert np.isnan(zeros).all() if wrapper == "hurdle" else -9 < zeros[1] < zeros[0] < 0


def test_an_item_below_its_fixed_guess_is_named():
    rng = np.random.default_rng(2)
    chances = 0.25 + 0.75 * special.expit(1.6 * rng.normal(size=(800, 1)))
    data = pd.DataFrame(rng.binomial(1, chances * [1, 1, 1, 1, 0.2]), columns=list("abcde"))
    model = lv.FactorModel.from_formula(
        "a + b + c + d + e ~ 1", data, factors=1, family="binomial", guessing=0.25
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.fit()
    assert any("right answers to 'e' is below" in str(one.message) for one in caught)
