import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from statsmodels.tools.sm_exceptions import ValueWarning

import lvmodels as lv

FORMULA = "passed ~ x + arm"


def fit(data, formula=FORMULA, model=None, **options):
    return lv.GLLAMM.from_formula(formula, data, family="binomial", **model or {}).fit(**options)


@pytest.fixture(scope="module")
def both(pupils):
    return fit(pupils), smf.logit(FORMULA, pupils).fit(disp=0)


def test_without_latent_variables_the_members_are_statsmodels_own(both):
    ours, theirs = both
    for name in ["params", "bse", "tvalues", "pvalues", "normalized_cov_params"]:
        assert getattr(ours, name).index.equals(theirs.params.index)
        assert np.allclose(getattr(ours, name), getattr(theirs, name), rtol=2e-3, atol=1e-4)
    for name in ["llf", "aic", "bic", "nobs", "df_model", "df_resid"]:
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name))
    assert np.allclose(ours.conf_int(0.1), theirs.conf_int(0.1), atol=1e-3)
    assert np.array_equal(ours.model.endog, theirs.model.endog)
    assert np.array_equal(ours.model.exog, theirs.model.exog)


@pytest.mark.parametrize("hypothesis", ["arm[T.b] = arm[T.c], x = 1", np.eye(4)[1:]])
def test_tests_are_statsmodels_own(both, hypothesis):
    ours, theirs = both
    assert np.allclose(*(r.t_test(hypothesis).summary_frame() for r in both), atol=5e-3)
    for method, options in [("wald_test", {"scalar": True}), ("f_test", {})]:
        mine, expected = (getattr(r, method)(hypothesis, **options) for r in both)
        assert mine.statistic == pytest.approx(expected.statistic, rel=2e-3)
        assert mine.df_denom == expected.df_denom
    tables = [r.wald_test_terms(combine_terms=["m"], scalar=True).table for r in both]
    grand_mean = [1, 1 / 3, 1 / 3, theirs.model.data.frame.x.mean()]
    tables[1].loc["Intercept", "statistic"] = theirs.wald_test(grand_mean, scalar=True).statistic
    tables[1].loc["Intercept", "pvalue"] = theirs.wald_test(grand_mean, scalar=True).pvalue
    pd.testing.assert_frame_equal(*tables, rtol=5e-3, check_dtype=False)


def test_pairwise_comparisons_are_statsmodels_own_for_each_item(both, pupils):
    frames = [r.t_test_pairwise("arm").result_frame for r in both]
    pd.testing.assert_frame_equal(*frames, atol=5e-3)
    families = {"score": "gaussian", "passed": "binomial"}
    wide = lv.FactorModel.from_formula(
        "score + passed ~ arm",
        pupils,
        factors=1,
        family=families,
        constraints="loading[F1,score] = loading[F1,passed]",
    ).fit()
    expected = wide.params["passed:arm[T.c]"] - wide.params["passed:arm[T.b]"]
    assert wide.t_test_pairwise("arm").result_frame.coef["passed:c-b"] == pytest.approx(expected)
    with pytest.raises(ValueError, match="'x' is not a categorical term"):
        both[0].t_test_pairwise("x")


def test_a_wald_test_does_not_depend_on_units(pupils, logit):
    tiny = fit(pupils.assign(x=pupils.x * 1e9), FORMULA + " + (1 | school)")
    hypothesis = "x = 0, arm[T.b] = 0"
    assert tiny.wald_test(hypothesis).statistic == pytest.approx(
        logit.wald_test(hypothesis).statistic, rel=1e-3
    )


def test_tied_parameters_count_once(logit):
    res = logit.model.constrain("arm[T.b] = arm[T.c]").fit()
    assert res.wald_test_terms().table.df_constraint["arm"] == 1
    assert np.isnan(res.t_test("arm[T.b] = arm[T.c]").pvalue)
    with pytest.warns(ValueWarning, match="Only 1 of the 2"):
        test = res.wald_test("arm[T.b] = 0, arm[T.c] = 0")
    assert test.statistic == pytest.approx(res.tvalues["arm[T.b]"] ** 2)


def test_hypotheses_are_read_as_constraints_are(slopes):
    test = slopes.t_test("corr[school:x, school:Intercept] = 0")
    assert test.effect[0] == slopes.params["corr[school:Intercept,school:x]"]
    with pytest.raises(ValueError, match="Intercept"):
        slopes.t_test("Intrcept = 0")


def test_sandwiches_are_statsmodels_own_times_g_over_g_less_one(pupils):
    plain = smf.logit(FORMULA, pupils)
    rows = len(pupils)
    expected = plain.fit(disp=0, cov_type="HC0").cov_params()
    assert np.allclose(
        fit(pupils, cov_type="robust").cov_params(), expected * rows / (rows - 1), 5e-3
    )
    assert np.allclose(fit(pupils).covjhj, expected, 5e-3)
    options = {"groups": pupils.region, "use_correction": False}
    expected = plain.fit(disp=0, cov_type="cluster", cov_kwds=options).cov_params() * 10 / 9
    for groups in ["region", pupils.region, pupils.region.to_numpy()]:
        res = fit(pupils, cov_type="cluster", cov_kwds={"groups": groups})
        assert np.allclose(res.cov_params(), expected, 5e-3, 1e-5)


@pytest.mark.parametrize(
    "term, weights", [("", "copies"), (" + (1 | school)", {"school": "copies"})]
)
@pytest.mark.parametrize(
    "options",
    [{}, {"cov_type": "robust"}, {"cov_type": "cluster", "cov_kwds": {"groups": "region"}}],
)
def test_frequencies_equal_repeated_rows(pupils, term, weights, options):
    copies = [
        pupils[pupils.copies > k].assign(school=lambda d, k=k: d.school + str(k)) for k in range(3)
    ]
    weighted = fit(pupils, FORMULA + term, {"freq_weights": weights}, **options)
    repeated = fit(pd.concat(copies), FORMULA + term, **options)
    assert weighted.nobs == repeated.nobs
    assert np.allclose(weighted.bse, repeated.bse, rtol=2e-3)


def test_sampling_weights_give_a_sandwich_that_ignores_their_scale(pupils):
    small, large = (
        fit(
            pupils.assign(w=pupils.copies * scale),
            FORMULA + " + (1 | school)",
            {"sampling_weights": {"school": "w"}},
        )
        for scale in (0.1, 10)
    )
    assert small.cov_type == "robust"
    assert np.allclose(small.bse, large.bse, rtol=1e-3)
    scores, bread = (
        small.model.score_obs(small.params),
        np.linalg.inv(small.model.hessian(small.params)),
    )
    assert np.allclose(
        small.bse**2, np.diag(bread @ scores.T @ scores @ bread) * 30 / 29, rtol=0.01
    )
    assert "pseudo-likelihood" in str(small.summary())


def test_a_boundary_estimate_spoils_no_other_test(flat):
    res = lv.GLLAMM.from_formula("y ~ x + (1 | g)", flat).fit()
    ols = smf.ols("y ~ x", flat).fit()
    assert res.on_boundary == ["sd[g:Intercept]"]
    assert res.params["sd[g:Intercept]"] == 0
    assert list(res.bse.isna()) == list(res.params.index == "sd[g:Intercept]")
    assert res.t_test("x = 1").sd[0] == pytest.approx(ols.bse["x"], rel=1e-3)
    assert res.wald_test("x = 1, Intercept = 1").pvalue > 0
    assert res.variances.loc["var[g:Intercept]"].isna().tolist() == [False, True, False, False]
    with pytest.raises(ValueError, match=r"sd\[g:Intercept\]"):
        res.wald_test("sd[g:Intercept] = 0")


def test_intervals_stay_in_range_and_sds_have_no_z_test(pupils):
    res = lv.GLLAMM.from_formula("score ~ x + (1 + x | region)", pupils).fit(ddf="normal")
    limits = res.conf_int(1e-12)
    positive = limits.index.str.startswith(("sd[", "sigma"))
    assert (limits[positive] >= 0).all(axis=None)
    assert (limits.filter(like="corr[", axis=0).abs() < 1).all(axis=None)
    assert list(res.pvalues.isna()) == list(positive)
    assert np.allclose(res.conf_int(0.99).diff(axis=1)[1], 2 * 0.012533 * res.bse, rtol=1e-3)


def test_variances_and_mixedlm_members_match_mixedlm(pupils, slopes):
    theirs = smf.mixedlm("score ~ x", pupils, groups="school", re_formula="x").fit()
    assert np.allclose(slopes.fe_params, theirs.fe_params, atol=2e-3)
    assert np.allclose(slopes.bse_fe, theirs.bse_fe, rtol=5e-3)
    assert np.allclose(slopes.cov_re, theirs.cov_re, atol=5e-3)
    assert slopes.scale == pytest.approx(theirs.scale, rel=1e-3)
    (a, c), (_, b) = theirs.cov_re.to_numpy()
    assert np.allclose(slopes.variances.estimate, [a, b, c, theirs.scale], atol=5e-3)
    for school, effects in theirs.random_effects.items():
        assert np.allclose(slopes.random_effects[school], effects, atol=3e-3)
        assert np.allclose(
            slopes.random_effects_cov[school], theirs.random_effects_cov[school], atol=1e-3
        )


def test_the_standard_error_of_a_covariance_is_the_delta_methods(slopes):
    names = ["sd[school:Intercept]", "sd[school:x]", "corr[school:Intercept,school:x]"]
    gradient = slopes.params[names].prod() / slopes.params[names]
    expected = np.sqrt(gradient @ slopes.cov_params().loc[names, names] @ gradient)
    assert slopes.variances["std err"]["cov[school:Intercept,school:x]"] == pytest.approx(expected)
