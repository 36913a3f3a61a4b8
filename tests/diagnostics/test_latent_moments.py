import numpy as np
import pandas as pd
import pytest
from scipy.stats import gumbel_r, norm

import lvmodels as lv
from lvmodels.core.differentiation import differences, gradients
from lvmodels.diagnostics.latent_responses import LatentResponses
from lvmodels.diagnostics.observations import Observations

FACTOR = {"factors": {"F": "a + b + c"}, "family": "binomial", "link": "probit"}


def test_equations_19_to_26(fsp, normal_model):
    gamma, psi = fsp.params.to_numpy()[:4], fsp.params["sd[f]"] ** 2
    loadings = np.array([1, 1, 1, fsp.params["loading[f,y4]"]])
    sd = np.sqrt(loadings**2 * psi + 1)
    corr = (psi * np.outer(loadings, loadings) + np.eye(4)) / np.outer(sd, sd)
    moments = fsp.latent_moments()
    np.testing.assert_allclose(moments.thresholds, gamma / sd)
    np.testing.assert_allclose(moments.corr, corr)
    matched = normal_model("probit", 2).match_moments(fsp)
    np.testing.assert_allclose(matched.iloc[:4], gamma / sd * np.sqrt(5))
    np.testing.assert_allclose(matched[["corr[y1,y2]", "corr[y1,y4]"]], corr[0, [1, 3]] * 5 / 4)


def test_the_bound_of_equation_14(fsl, normal_model):
    rho = fsl.latent_moments().corr.iloc[0, 1]
    least = np.sqrt(rho * np.pi**2 / 3 / (1 - rho))
    assert 0.99 < normal_model("logit", least * 1.001).match_moments(fsl)["corr[y1,y2]"] < 1
    with pytest.raises(ValueError, match=r"correlation corr\[y1,y2\] = 1.0.*larger"):
        normal_model("logit", least * 0.99).match_moments(fsl)


def test_a_free_sigma_gets_a_value_that_serves(fsp, normal_model):
    model = normal_model("probit")
    assert model.loglike(model.match_moments(fsp)) == pytest.approx(fsp.llf, abs=0.01)


def test_several_trials_determine_the_sds(survey):
    formula, data = "a + b + c ~ x", survey(items=3, size=300, trials=4)
    options = {"trials": 4, "link": "probit"}
    normal = lv.BinomialNormalModel.from_formula(formula, data, **options).fit()
    factor = lv.BinomialFactorModel.from_formula(formula, data, factors=1, **options).fit()
    for one, other in (normal, normal), (normal, factor), (factor, normal):
        assert list(one.model.match_moments(other)) == pytest.approx(list(one.params), abs=5e-3)
    # A fixed SD rules that out, and leaves the thresholds and the correlations between items.
    assert normal.model.constrain("sd[a] = 3").match_moments(normal)["a:x"] == pytest.approx(
        normal.params["a:x"] * np.sqrt(10 / (1 + normal.params["sd[a]"] ** 2))
    )


def test_a_model_that_cannot_match_says_which_moment(fsl):
    with pytest.raises(ValueError, match="correlation of y. and y4 is .* in place of -0.21"):
        fsl.model.constrain("loading[f,y4] = 1").match_moments(fsl)


@pytest.mark.parametrize("item", [None, "question"])
def test_slopes_are_matched_across_layouts(survey, item):
    data = survey(items=3)
    wide = lv.FactorModel.from_formula("a + b + c ~ g + x", data, **FACTOR)
    rows = data.reset_index(names="id").melt(["id", "g", "x"], var_name="question", value_name="y")
    long = lv.GLLAMM.from_formula(
        "y ~ 0 + question + question:(g + x)",
        rows.sample(frac=1, random_state=1),
        latent=[lv.Latent("F", "id", "0 + question")],
        family="binomial",
        link="probit",
        item=item,
    )
    fits = wide.fit(), long.fit()
    np.testing.assert_allclose(wide.match_moments(fits[1]), fits[0].params, atol=2e-3)
    assert long.loglike(long.match_moments(fits[0])) == pytest.approx(fits[0].llf, abs=0.01)
    pd.testing.assert_frame_equal(*(one.latent_moments().corr for one in fits), atol=1e-3)
    assert lv.equivalence(*fits).status == "equivalent"


def test_another_sample_can_be_matched(survey):
    first, second = (
        lv.FactorModel.from_formula("a + b + c ~ x", survey(items=3, seed=seed), **FACTOR)
        for seed in (1, 2)
    )
    results = first.fit()
    results.remove_data()
    np.testing.assert_allclose(second.match_moments(results), results.params, atol=1e-6)


def test_thresholds_at_given_covariates(survey):
    results = lv.FactorModel.from_formula(
        "a + b + c ~ 1", survey(items=3), structural="F ~ x", **FACTOR
    ).fit()
    p = results.params
    expected = [
        (p["a:Intercept"] + p["loading[F,a]"] * p["path[F,x]"] * x) / np.hypot(p["loading[F,a]"], 1)
        for x in (-1, 2)
    ]
    moments = results.latent_moments(pd.DataFrame({"x": [-1, 2]}, index=["low", "high"]))
    assert list(moments.thresholds["a"]) == pytest.approx(expected)
    assert moments.corr.loc["high"].shape == (3, 3)
    assert results.latent_moments({"x": 2}).thresholds["a"] == pytest.approx(expected[1])
    with pytest.raises(ValueError, match="Row 1 of exog has a missing x"):
        results.latent_moments(pd.DataFrame({"x": [0, np.nan]}))


def test_ordinal_thresholds_give_the_chance_of_a_higher_category(survey):
    data = survey(items=3, top=2)
    results = lv.FactorModel.from_formula(
        "a + b + c ~ 1", data, **FACTOR | {"family": "ordinal"}
    ).fit()
    table, thresholds = results.gof().table, results.latent_moments().thresholds
    above = [table.expected[table.b > k].sum() / len(data) for k in (0, 1)]
    assert list(norm.cdf(thresholds[["b,0|1", "b,1|2"]])) == pytest.approx(above, abs=1e-5)


def test_the_error_of_cloglog_has_a_mean(flu_long):
    results = lv.GLLAMM.from_formula("y ~ 1", flu_long, family="binomial", link="cloglog").fit()

    assert gumbel_r.sf(-results.params.item()) == pytest.approx(flu_long.y.mean())
    expected = (results.params.item() + gumbel_r.mean()) / gumbel_r.std()
    assert results.latent_moments().thresholds.item() == pytest.approx(expected)


def test_rows_correlate_through_the_levels_they_share():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": np.arange(600) // 12, "b": np.arange(600) // 4})
    data["y"] = rng.normal(size=50)[data.a] + rng.normal(size=150)[data.b] + rng.normal(size=600)
    results = lv.GLLAMM.from_formula("y ~ 1 + (1 | a/b)", data).fit()
    outer, inner, error = results.params[["sd[a:Intercept]", "sd[a:b:Intercept]", "sigma"]] ** 2
    corr = results.latent_moments(pd.DataFrame({"a": [1, 1, 1, 2], "b": [1, 1, 2, 3]})).corr
    total = outer + inner + error
    np.testing.assert_allclose(corr.iloc[0], np.array([total, outer + inner, outer, 0]) / total)


def test_classes_have_moments_but_cannot_be_matched(survey, fsl):
    model = lv.LatentClassModel.from_formula("a+b+c+d ~ 1", survey(), classes=2, family="binomial")
    results = model.fit(starts=1)
    shares = results.class_probs.to_numpy()
    logits = results.params[[f"class[{k}]:a:Intercept" for k in (1, 2)]].to_numpy()
    variance = shares @ (logits - shares @ logits) ** 2 + np.pi**2 / 3
    assert results.latent_moments().thresholds["a"] == pytest.approx(
        shares @ logits / variance**0.5
    )
    with pytest.raises(ValueError, match="do not determine latent classes"):
        model.match_moments(results)


def test_refusals(flu_long, fsl, survey):
    with pytest.raises(ValueError, match="poisson response"):
        lv.GLLAMM.from_formula("y ~ 1", flu_long, family="poisson").fit().latent_moments()
    other = lv.FactorModel.from_formula("a + b + c ~ 1", survey(), **FACTOR)
    with pytest.raises(ValueError, match="different items"):
        other.match_moments(fsl)
    with pytest.raises(ValueError, match="results is a FactorModel"):
        other.match_moments(other)


def test_variances_are_matched_level_by_level():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": np.arange(900) // 15, "b": np.arange(900) // 5})
    data["x"] = rng.normal(size=900)
    eta = rng.normal(size=60)[data.a] * (1 + data.x) + rng.normal(size=180)[data.b]
    data["y"] = eta + rng.normal(size=60)[data.a] + rng.logistic(size=900) > 0

    def model(terms, link):
        return lv.GLLAMM.from_formula(f"y ~ x + {terms}", data, family="binomial", link=link)

    terms = "(1 + x | a) + (1 | a:b)"
    logit = model(terms, "logit").fit(integration="laplace")
    expected = logit.params / np.where(logit.params.index.str.startswith("corr"), 1, np.pi / 3**0.5)
    np.testing.assert_allclose(model(terms, "probit").match_moments(logit), expected, rtol=1e-6)
    outer = model("(1 | a)", "logit").fit()
    matched = model("(1 | a/b)", "logit").match_moments(outer)
    np.testing.assert_allclose(matched, [*outer.params, 0], atol=2e-3)
    with pytest.raises(ValueError, match="No parameters"):
        outer.model.match_moments(model("(1 | a/b)", "logit").fit())


@pytest.mark.parametrize(
    "model, options",
    [
        (lv.FactorModel, FACTOR | {"family": "ordinal", "structural": "F ~ x", "scale": "x"}),
        (lv.LatentClassModel, {"classes": 2, "family": "binomial", "membership": "x"}),
    ],
)
def test_the_moments_are_analytic_in_the_values(survey, model, options):
    data = survey(items=3, top=1 + (options["family"] == "ordinal"))
    design = model.from_formula("a + b + c ~ 1", data, **options)._design
    responses = LatentResponses(Observations(design), np.arange(len(data)) % 2)

    def moments(values):
        return np.hstack([part.reshape(len(values), -1) for part in responses.stacked(values)])

    every = np.arange(len(design.problem.structure.names))
    values = np.random.default_rng(0).uniform(0.3, 1, len(every))
    expected = differences(lambda one: moments(one[None])[0], values, every, values * 1e-6)
    np.testing.assert_allclose(gradients(moments, values, every), expected, atol=1e-7)
