"""Predictions against integrals written out here."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from prediction_cases import MODELS, fitted, frame, subjects
from scipy import stats
from scipy.special import expit, softmax

import lvmodels as lv
from lvmodels.integrate.choice import Integrators, posterior_of
from lvmodels.integrate.posterior import Posterior, Tolerance
from lvmodels.integrate.quadrature.posterior import QuadraturePosterior

Z = np.linspace(-7, 7, 141)
W = stats.norm.pdf(Z) / stats.norm.pdf(Z).sum()


def by_cluster(log_density, groups, prior=W):
    """(rows, nodes): the posterior of each row's cluster."""
    sums = pd.DataFrame(log_density).groupby(np.asarray(groups)).transform("sum")
    return softmax(sums.to_numpy() + np.log(prior), axis=1)


def logit_case():
    res, data = fitted("logit")
    fixed = np.asarray(res.model.exog) @ res.fe_params.to_numpy()
    p = expit(fixed[:, None] + res.params["sd[g:Intercept]"] * Z)
    y = data.binary.to_numpy()[:, None]
    return res, data, fixed, p, y, by_cluster(stats.bernoulli.logpmf(y, p), data.g)


def test_each_kind_of_average_for_a_random_intercept():
    res, data, fixed, p, _, weights = logit_case()
    assert res.predict().index.equals(data.index)
    assert res.predict().to_numpy() == pytest.approx(p @ W, abs=1e-8)
    assert res.predict(latent="zero").to_numpy() == pytest.approx(expit(fixed))
    assert res.predict(which="linear").to_numpy() == pytest.approx(fixed)
    assert res.fittedvalues.to_numpy() == pytest.approx((p * weights).sum(1), abs=2e-5)
    linear = fixed + weights @ Z * res.params["sd[g:Intercept]"]
    assert res.predict(None, "linear", "posterior").to_numpy() == pytest.approx(linear, abs=1e-3)
    scores = res.latent_scores().mean
    assert res.predict(latent=scores).to_numpy() == pytest.approx(expit(linear), abs=1e-3)
    assert res.predict(latent={"g:Intercept": 2}).to_numpy() == pytest.approx(expit(fixed + 2))
    each = pd.DataFrame({"g:Intercept": data.w}).sample(frac=1, random_state=0)
    assert res.predict(latent=each).to_numpy() == pytest.approx(expit(fixed + data.w))


def test_residuals_are_averaged_over_the_posterior():
    res, _, _, p, y, weights = logit_case()
    pearson = (y - p) / np.sqrt(p * (1 - p))
    deviance = np.sign(y - p) * np.sqrt(-2 * stats.bernoulli.logpmf(y, p))
    for found, each in (
        (res.resid, y - p),
        (res.resid_pearson, pearson),
        (res.resid_deviance, deviance),
    ):
        assert found.to_numpy() == pytest.approx((each * weights).sum(1), abs=2e-4)


def test_nested_levels_with_new_units():
    res, data = fitted("nested")
    intercept, slope, outer, inner = res.params
    z, w = Z[::2], W[::2] / W[::2].sum()

    def chance(x):
        eta = intercept + slope * np.reshape(x, (-1, 1, 1)) + outer * z[:, None] + inner * z
        return np.clip(-np.expm1(-np.exp(eta)), 1e-300, 1 - 1e-16)

    rows = data[data.g == 105]
    density = stats.binom.pmf(rows.hits.to_numpy()[:, None, None], 5, chance(rows.x))
    units = np.array([density[rows.h == h].prod(0) * w for h in rows.h.unique()])
    top = units.sum(2).prod(0) * w / (units.sum(2).prod(0) @ w)
    joint = top[:, None] * units[0] / units[0].sum(1, keepdims=True)
    p = chance(0.3)[0]
    new = pd.DataFrame({"g": [105, 105, 999], "h": [rows.h.iloc[0], -1, rows.h.iloc[0]], "x": 0.3})
    expected = [(joint * p).sum(), top @ p @ w, w @ p @ w]
    assert list(res.predict(new, latent="posterior")) == pytest.approx(expected, abs=1e-4)
    given = pd.DataFrame({"g:Intercept": [outer * z[40]]})
    assert res.predict(new[:1], latent=given)[0] == pytest.approx(p[40] @ w, abs=1e-5)


def test_counts_take_their_exposure():
    res, data = fitted("negbin")
    p = res.params
    expected = data.t * np.exp(p["Intercept"] + p["x"] * data.x + p["sd[g:Intercept]"] ** 2 / 2)
    pd.testing.assert_series_equal(res.predict(), expected)


def test_ordinal_probabilities_and_means():
    res, data = fitted("ordinal")
    p, row = res.params, data.iloc[5]
    cuts = np.array([p[f"cut[{c}]"] + p[f"cut[{c}]:t"] * row.t for c in ("1|2", "2|4")])
    location = p["x"] * row.x + p["sd[g:Intercept]"] * Z
    above = stats.gumbel_r.cdf((location - cuts[:, None]) / np.exp(p["scale[w]"] * row.w)) @ W
    expected = -np.diff([1, *above, 0])
    assert dict(res.predict(which="prob").iloc[5]) == pytest.approx(
        dict(zip([1, 2, 4], expected, strict=True))
    )
    assert res.predict().iloc[5] == pytest.approx(expected @ [1, 2, 4])


def test_multinomial_probabilities():
    res, data = fitted("multinomial")
    rows, z, w = data[data.g == 103], Z[::2], W[::2] / W[::2].sum()
    effects = np.linalg.cholesky(res.cov_re) @ np.reshape(np.meshgrid(z, z), (2, -1))
    weights, p = np.outer(w, w).ravel(), res.params
    eta = np.zeros((len(rows), 3, len(weights)))
    for k, name in enumerate(["kind[car]", "kind[foot]"]):
        eta[:, k + 1] = np.add.outer(
            p[f"{name}:Intercept"] + p[f"{name}:x"] * rows.x.to_numpy(), effects[k]
        )
    chances = softmax(eta, axis=1)
    assert list(res.predict(rows)) == ["bus", "car", "foot"]
    assert res.predict(rows).to_numpy() == pytest.approx(chances @ weights, abs=1e-6)
    chosen = rows.kind.map({"bus": 0, "car": 1, "foot": 2})
    weights = weights * chances[np.arange(len(rows)), chosen].prod(0)
    expected = chances @ weights / weights.sum()
    assert res.predict(rows, latent="posterior").to_numpy() == pytest.approx(expected, abs=1e-4)


def test_choice_probabilities_follow_their_rows():
    res, data = fitted("choice")
    rows, p = data[data.trip == 4], res.params
    utility = np.outer(rows.x, p["x"] + p["sd[g:x]"] * Z) + p["t"] * rows.t.to_numpy()[:, None]
    shuffled = data.sample(frac=1, random_state=0).drop(columns=["chosen", "g"])
    found = res.predict(shuffled)
    assert list(found[rows.index]) == pytest.approx(softmax(utility, axis=0) @ W, abs=1e-6)
    assert res.fittedvalues.groupby(data.trip).sum().to_numpy() == pytest.approx(1)


def test_mass_points_with_membership_covariates():
    res, data = fitted("points")
    p = res.params
    locations = p.filter(like="location").to_numpy()
    odds = [p[f"member[{k}]:Intercept"] + p[f"member[{k}]:w"] * data.w for k in (2, 3)]
    prior = softmax(np.column_stack([0 * data.w, *odds]), axis=1)
    chance = expit(np.add.outer((p["Intercept"] + p["x"] * data.x).to_numpy(), locations))
    assert res.predict().to_numpy() == pytest.approx((prior * chance).sum(1))
    weights = by_cluster(
        stats.binom.logpmf(data.hits.to_numpy()[:, None], 5, chance), data.g, prior
    )
    assert res.fittedvalues.to_numpy() == pytest.approx((weights * chance).sum(1))
    at_point = res.predict(latent={"g:Intercept": locations[1]})
    assert at_point.to_numpy() == pytest.approx(chance[:, 1])


def test_structural_covariates_and_paths():
    res, data = fitted("structural")
    p, age = res.params, data.age.to_numpy()[:, None]
    path, loading, sd = p["path[b,a]"], p["loading[b,y5]"], p["sd[b]"]

    def y5(b):
        return expit(p["y5:Intercept"] + loading * b)

    mean = path * p["path[a,age]"] * age
    assert res.predict().y5.to_numpy() == pytest.approx(y5(mean + np.hypot(path, sd) * Z) @ W)
    assert res.predict(latent="zero").y5.to_numpy() == pytest.approx(y5(mean[:, 0]))
    given = res.predict(latent={"a": 1.5}).y5.to_numpy()
    assert given == pytest.approx(y5(path * 1.5 + sd * Z) @ W)
    assert res.predict(latent={"a": 1.5, "b": -1}).y5.to_numpy() == pytest.approx(y5(-1))


def test_a_subject_is_conditioned_on_the_items_that_it_answered():
    res, data = fitted("items")
    p, row = res.params, data.loc[["s1"], ["y2", "y3"]]

    def chance(item, factor, values):
        return expit(p[f"{item}:Intercept"] + p[f"loading[{factor},{item}]"] * values)

    weights = W * np.prod([stats.bernoulli.pmf(row[y].item(), chance(y, "a", Z)) for y in row], 0)
    weights, r = weights / weights.sum(), p["corr[a,b]"]
    found = res.predict(row, latent="posterior").loc["s1"]
    assert found["y1"] == pytest.approx(weights @ chance("y1", "a", Z), abs=1e-4)
    other = chance("y5", "b", r * Z[:, None] + np.sqrt(1 - r * r) * Z) @ W
    assert found["y5"] == pytest.approx(weights @ other, abs=1e-4)
    assert res.predict(latent="posterior").notna().all().all()
    assert list(res.fittedvalues.y1.pipe(lambda s: s.index[s.isna()])) == ["s3", "s8"]


def test_a_grid_of_latent_values_needs_no_rows():
    res, _ = fitted("items")
    found = res.predict(latent=pd.DataFrame({"a": [-1, 0, 2]}))
    expected = expit(
        res.params["y2:Intercept"] + res.params["loading[a,y2]"] * np.array([-1, 0, 2])
    )
    assert list(found.y2) == pytest.approx(expected)


def expect_within(monkeypatch, tolerance):
    """Have predictions ask for this tolerance."""

    def posterior(problem, values):
        wanted = Tolerance(tolerance, tolerance)
        return replace(posterior_of(problem, values), expectation_tolerance=wanted)

    monkeypatch.setattr("lvmodels.predict.conditioning.posterior_of", posterior)


@pytest.mark.parametrize("name", MODELS)
def test_posterior_means_agree_with_a_finer_general_rule(name, monkeypatch):
    res, data = fitted(name)
    found = res.predict(latent="posterior")
    expect_within(monkeypatch, 2e-6)
    monkeypatch.setattr(
        Integrators, "posterior", lambda own, at: QuadraturePosterior(own.problem, at)
    )
    finer = res.predict(data[:40], latent="posterior")
    assert found[:40].to_numpy() == pytest.approx(finer.to_numpy(), rel=3e-4, abs=3e-5)


@pytest.mark.parametrize("name", ["logit", "nested", "ordinal", "negbin", "items", "unique"])
def test_the_rules_for_large_data_hold_their_tolerance(name, monkeypatch):
    res, _ = fitted(name)
    strict = np.ravel(res.predict(latent="posterior")), np.ravel(res.resid_pearson)
    expect_within(monkeypatch, Posterior.expectation_tolerance.loose)
    assert np.ravel(res.predict(latent="posterior")) == pytest.approx(strict[0], rel=1e-3, abs=2e-5)
    assert np.ravel(res.resid_pearson) == pytest.approx(strict[1], rel=1e-3, abs=1e-3, nan_ok=True)


def test_ordinal_pearson_residuals_are_of_the_category_number():
    res, data = fitted("ordinal")
    p, codes = res.predict(which="prob", latent="zero").to_numpy(), np.arange(3)
    expected = (data.grade // 2 - p @ codes) / np.sqrt(p @ codes**2 - (p @ codes) ** 2)
    assert res.get_residuals("pearson", "zero").to_numpy() == pytest.approx(expected.to_numpy())


@pytest.mark.parametrize("name", MODELS)
def test_saved_results_without_rows_predict_alike(name):
    res, data = fitted(name)
    loaded = pickle.loads(pickle.dumps(res))
    loaded.remove_data()
    loaded, rows = pickle.loads(pickle.dumps(loaded)), data[:40]
    assert loaded.predict(rows).to_numpy() == pytest.approx(res.predict()[:40].to_numpy(), abs=1e-6)
    expected = res.predict(latent="posterior")[:40].to_numpy()
    found = loaded.predict(rows, latent="posterior", given=rows)
    assert found.to_numpy() == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("method", ["varimax", "oblimin"])
def test_a_rotation_changes_no_prediction(method):
    items = "r1 + r2 + r3 + r4 + r5 + r6 ~ age"
    res = lv.FactorModel.from_formula(items, subjects(), factors=2, family="gaussian").fit(
        rotation=None
    )
    turned = res.rotate(method)
    pd.testing.assert_frame_equal(turned.fittedvalues, res.fittedvalues)
    pd.testing.assert_frame_equal(
        turned.predict(latent=turned.latent_scores().mean), res.fittedvalues
    )
    pd.testing.assert_frame_equal(turned.get_prediction().se_mean, res.get_prediction().se_mean)


def test_monte_carlo_results_predict():
    model = lv.BinomialFactorModel.from_formula("n1 + n2 + n3 ~ 1", subjects(), factors=1, trials=8)
    res, exact = model.fit_mcem(rng=0), fitted("unique")[0]
    assert res.fittedvalues.to_numpy() == pytest.approx(exact.fittedvalues.to_numpy(), abs=0.02)


def test_long_and_wide_items_agree():
    res, data = fitted("items")
    rows = data.filter(like="y").melt(ignore_index=False).rename_axis("id").reset_index().dropna()
    dummies = pd.get_dummies(rows.variable, dtype=float)
    latent = [
        lv.Latent(name, "id", loadings=f"0 + {items}", identify="variance")
        for name, items in [("a", "y1 + y2 + y3"), ("b", "y4 + y5 + y6")]
    ]
    long = lv.GLLAMM.from_formula(
        "value ~ 0 + variable", rows.join(dummies), family="binomial", latent=latent
    ).fit()
    found = rows.assign(fitted=long.fittedvalues).pivot(
        index="id", columns="variable", values="fitted"
    )
    assert found.loc[data.index].to_numpy() == pytest.approx(
        res.fittedvalues.to_numpy(), abs=1e-3, nan_ok=True
    )


def test_incomplete_rows_keep_their_place():
    data = frame().astype({"binary": float, "g": float}).set_axis([0] * len(frame()))
    for place, name in enumerate(["x", "binary", "g"]):
        data.iloc[place, data.columns.get_loc(name)] = np.nan
    res = lv.GLLAMM.from_formula("binary ~ center(x) + (1 | g)", data, family="binomial").fit()
    assert list(res.predict().isna()[:4]) == [True, False, False, False]
    assert list(res.predict(latent="posterior").isna()[:4]) == [True, False, True, False]
    assert list(res.resid.isna()[:4]) == [True, True, True, False]
    assert res.predict(data[:1]).isna().all() and res.predict(data[:0]).empty
    assert res.predict(data[:1], latent="posterior").isna().all()
    assert (
        res.get_prediction(data[:1], latent={"g:Intercept": 0}).summary_frame().isna().all().all()
    )
    assert res.predict(data[5:6][["x"]]).item() == pytest.approx(res.predict().iloc[5])


@pytest.mark.parametrize(
    "call, named",
    [
        (lambda res, data: res.predict(which="response"), "which='response'"),
        (lambda res, data: res.predict(latent="mode"), "latent='mode'"),
        (lambda res, data: res.predict(latent={"g:intercept": 1}), "g:Intercept"),
        (lambda res, data: res.predict(latent=res.latent_scores().mean[1:]), "g 100"),
        (lambda res, data: res.predict(data.assign(arm="z")), "'arm'.*'z'"),
        (lambda res, data: res.predict(data.drop(columns="g"), latent="posterior"), "'g'"),
        (lambda res, data: res.predict(given=data), "given"),
        (lambda res, data: res.get_margeff(latent="posterior"), "posterior"),
        (lambda res, data: res.get_residuals("pearson", "marginal"), "pearson"),
        (lambda res, data: res.get_margeff(atexog={"X": 1}), "Did you mean 'x'"),
        (lambda res, data: res.plot_prediction("age"), "age"),
    ],
)
def test_bad_requests_name_their_cause(call, named):
    with pytest.raises(ValueError, match=named):
        call(*fitted("logit"))
