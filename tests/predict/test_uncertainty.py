"""Intervals, marginal effects and derived quantities."""

import copy

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from prediction_cases import MODELS, fitted, frame, numerical_errors, subjects
from scipy.special import expit

import lvmodels as lv

GLMS = {
    "logit": ("binary", sm.families.Binomial()),
    "cloglog": ("binary", sm.families.Binomial(sm.families.links.CLogLog())),
    "poisson": ("counts", sm.families.Poisson()),
}


@pytest.mark.parametrize("name", GLMS)
def test_without_latent_variables_it_is_the_glm(name):
    response, family = GLMS[name]
    formula = f"{response} ~ x + arm"
    res = lv.GLLAMM.from_formula(formula, frame(), family=family).fit()
    glm = smf.glm(formula, frame(), family=family).fit(method="newton")
    found, expected = (each.get_prediction(frame()).summary_frame(0.1) for each in (res, glm))
    assert list(found) == list(expected)
    assert found.to_numpy() == pytest.approx(expected.to_numpy(), rel=1e-4)
    for kind in "pearson", "deviance":
        residuals = np.asarray(getattr(glm, f"resid_{kind}"))
        assert res.get_residuals(kind).to_numpy() == pytest.approx(residuals, abs=1e-4)
    assert res.resid_anscombe.to_numpy() == pytest.approx(
        np.asarray(glm.resid_anscombe_scaled), abs=1e-4
    )
    assert res.exp_params()[["ci_lower", "ci_upper"]].loc["x"].to_numpy() == pytest.approx(
        np.exp(glm.conf_int().loc["x"]), rel=1e-4
    )


@pytest.mark.parametrize("name", ["negbin", "gamma"])
def test_residuals_are_scaled_by_the_dispersion(name):
    res, data = fitted(name)
    y, mean = data[{"negbin": "counts", "gamma": "amount"}[name]], res.predict(latent="zero")
    family, scale = sm.families.Gamma(sm.families.links.Log()), 1 / res.params.get("shape", 1)
    if name == "negbin":
        family = sm.families.NegativeBinomial(alpha=res.params["alpha"])
    for kind, function in ("deviance", family.resid_dev), ("anscombe", family.resid_anscombe):
        expected = np.asarray(function(y, mean, scale=scale))
        assert res.get_residuals(kind, "zero").to_numpy() == pytest.approx(expected)


def test_fitted_values_are_those_of_mixedlm():
    res = lv.GLLAMM.from_formula("real ~ x + (1 + x | g)", frame()).fit(reml=False)
    mixed = smf.mixedlm("real ~ x", frame(), groups="g", re_formula="~x").fit(reml=False)
    assert res.fittedvalues.to_numpy() == pytest.approx(mixed.fittedvalues.to_numpy(), abs=2e-3)
    assert res.resid.to_numpy() == pytest.approx(mixed.resid.to_numpy(), abs=2e-3)


@pytest.mark.parametrize("name", MODELS)
def test_standard_errors_are_the_delta_method(name):
    res, data = fitted(name)
    rows, family = data[:6], res._estimate.design.responses[0].family
    which = "prob" if family.n_cuts else "mean"
    table = res.get_prediction(rows, which).summary_frame()
    expected = numerical_errors(res, lambda moved: moved.predict(rows, which))
    assert table.mean_se.to_numpy() == pytest.approx(expected, rel=1e-4)
    assert (table.mean_ci_lower < table["mean"]).all() and (
        table["mean"] < table.mean_ci_upper
    ).all()


@pytest.mark.parametrize(
    "name, latent",
    [
        ("structural", {"b": 0.5}),
        ("structural", "zero"),
        ("points", {"g:Intercept": 1}),
        ("unique", {"F1": -1}),
    ],
)
def test_standard_errors_at_given_values(name, latent):
    res, data = fitted(name)
    found = np.ravel(res.get_prediction(data[:3], latent=latent).se_mean)
    expected = numerical_errors(res, lambda moved: moved.predict(data[:3], latent=latent))
    assert found == pytest.approx(expected, rel=1e-4)


def test_intervals_stay_in_range_far_from_the_data():
    res, _ = fitted("logit")
    table = res.get_prediction({"x": [-4000, -40, 40, 4000], "arm": "a"}).summary_frame()
    assert table.drop(columns="mean_se").stack().between(0, 1).all()


def test_an_sd_on_the_boundary_leaves_the_glms_intervals():
    data = pd.DataFrame({"y": [0, 1, 1] * 20, "g": np.arange(60) // 3})
    res = lv.GLLAMM.from_formula("y ~ 1 + (1 | g)", data, family="binomial").fit()
    assert res.on_boundary
    assert res.get_prediction().se_mean[0] == pytest.approx(np.sqrt(2 / 9 / 60), rel=1e-4)
    assert res.icc().estimate.item() == 0


def test_a_separated_coefficient_spoils_only_its_own_rows():
    data = frame().assign(rare=1 * (frame().index == 0))
    with pytest.warns(UserWarning, match="rare"):
        res = lv.GLLAMM.from_formula("binary ~ x + rare + (1 | g)", data, family="binomial").fit()
    assert res.get_prediction().se_mean.isna().equals(data.rare.eq(1).rename(None))


def test_an_unidentified_model_can_have_identified_predictions():
    model = lv.FactorModel.from_formula(
        "y2 + y3 ~ 1", subjects(), factors={"f": "y2 + y3"}, family="binomial", link="probit"
    )
    with pytest.warns(lv.IdentificationWarning):
        res = model.fit()
    share = subjects().y2.mean()
    assert res.get_prediction().se_mean.y2.iloc[0] == pytest.approx(
        np.sqrt(share * (1 - share) / 300), rel=1e-2
    )
    assert res.get_prediction(latent={"f": 1}).se_mean.isna().all().all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"at": "mean"},
        {"at": "median"},
        {"method": "eyex"},
        {"method": "eydx"},
        {"dummy": True},
        {"count": True},
    ],
)
def test_marginal_effects_are_those_of_logit(options):
    formula, data = "binary ~ x + t + flag + hits", frame().assign(flag=lambda d: 1 * (d.w > 0))
    found = lv.GLLAMM.from_formula(formula, data, family="binomial").fit().get_margeff(**options)
    expected = smf.logit(formula, data).fit(disp=0).get_margeff(**options).summary_frame()
    assert list(found.summary_frame()) == list(expected)
    rows = ["x", "t", "hits"] if "count" in options else expected.index
    assert found.summary_frame().loc[rows].iloc[:, :2].to_numpy() == pytest.approx(
        expected.loc[rows].iloc[:, :2].to_numpy(), rel=1e-3
    )


def test_marginal_effects_pass_through_interactions_and_transforms():
    formula = "binary ~ bs(x, df=3) + np.log(t) * C(arm, Treatment('b')) + (1 | g)"
    res = lv.GLLAMM.from_formula(formula, frame(), family="binomial").fit()

    def effects(res):
        def mean(**columns):
            return res.predict(frame().assign(**columns)).mean()

        slope = (mean(t=frame().t + 1e-4) - mean(t=frame().t - 1e-4)) / 2e-4
        return [slope, mean(arm="c") - mean(arm="b")]

    found, names = res.get_margeff(), ["t", "arm[T.c]"]
    assert set(found.margeff.index) == {"x", "t", "arm[T.a]", "arm[T.c]"}
    assert list(found.margeff[names]) == pytest.approx(effects(res), rel=1e-5)
    assert list(found.margeff_se[names]) == pytest.approx(numerical_errors(res, effects), rel=1e-3)
    assert "arm[T.c]" in str(found.summary())
    within = res.get_margeff(by="arm").margeff["t"]
    assert within @ frame().arm.value_counts(normalize=True) == pytest.approx(found.margeff["t"])


def test_marginal_effects_count_frequencies():
    data = frame().assign(n=lambda d: 1 + d.h % 3)
    formula, options = "binary ~ x + arm + (1 | g)", {"family": "binomial"}
    weighted = lv.GLLAMM.from_formula(formula, data, freq_weights={None: "n"}, **options).fit()
    repeated = lv.GLLAMM.from_formula(formula, data.loc[data.index.repeat(data.n)], **options).fit()
    pd.testing.assert_frame_equal(
        *(r.get_margeff().summary_frame() for r in (weighted, repeated)), rtol=1e-3, atol=1e-5
    )


def test_effects_by_item_and_category():
    res, data = fitted("classes")
    found = res.get_margeff(which="prob").margeff["age"]
    above, below = (
        res.predict(data.assign(age=data.age + h), "prob").mean() for h in (1e-4, -1e-4)
    )
    pd.testing.assert_series_equal(found, (above - below) / 2e-4, check_index_type=False)


def test_an_attribute_acts_on_its_own_alternative():
    res, _ = fitted("choice")
    p = res.predict(latent="zero")
    expected = res.params["t"] * (p * (1 - p)).mean()
    assert res.get_margeff(latent="zero").margeff["t"] == pytest.approx(expected, rel=1e-5)


def test_icc_of_latent_responses():
    res, _ = fitted("nested")

    def shares(p):
        parts = np.cumsum([p["sd[g:Intercept]"] ** 2, p["sd[g:h:Intercept]"] ** 2, np.pi**2 / 6])
        return {"g": parts[0] / parts[2], "g:h": parts[1] / parts[2]}

    pd.testing.assert_frame_equal(res.icc(), res.delta_method(shares, scale="logit"))
    bare = copy.copy(res)
    bare.remove_data()
    pd.testing.assert_frame_equal(bare.icc(), res.icc())
    pd.testing.assert_frame_equal(bare.exp_params(), res.exp_params())


def test_icc_with_a_random_slope_depends_on_the_covariate():
    res, _ = fitted("slopes")
    variance = [1, 2] @ res.cov_re.to_numpy() @ [1, 2]
    assert res.icc({"x": [2]}).estimate["g"] == pytest.approx(variance / (variance + 1))


@pytest.mark.parametrize(
    "name, response", [("negbin", "counts"), ("gamma", "amount"), ("points and normal", "counts")]
)
def test_icc_on_the_observed_scale_is_a_correlation(name, response):
    res, _ = fitted(name)
    rows = np.arange(200_000)
    pairs = pd.DataFrame({"g": rows // 2, "h": rows, "x": 0.5, "t": 2.0})
    draws = res.simulate(pairs, rng=0)[response].to_numpy()
    assert res.icc(pairs[:1]).estimate["g"] == pytest.approx(
        np.corrcoef(draws[::2], draws[1::2])[0, 1], abs=0.015
    )


def test_only_suitable_links_have_ratios():
    res, _ = fitted("mixed")
    assert list(res.exp_params().index) == [
        "y1:Intercept",
        "kind[1]:Intercept",
        "kind[2]:Intercept",
    ]
    with pytest.raises(ValueError, match="probit"):
        fitted("slopes")[0].exp_params()


def test_delta_method_of_a_known_function():
    res, _ = fitted("logit")
    p = expit(res.params["x"])
    row = res.delta_method(lambda params: expit(params["x"]), scale="logit").iloc[0]
    assert list(row) == pytest.approx(
        [p, p * (1 - p) * res.bse["x"], *expit(res.conf_int().loc["x"])]
    )
