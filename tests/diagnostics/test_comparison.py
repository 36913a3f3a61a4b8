import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.stats import chi2
from statsmodels.tools.sm_exceptions import InvalidTestWarning

import lvmodels as lv


@pytest.fixture(scope="module")
def growth():
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"g": np.arange(200) // 5, "t": np.arange(200) % 5})
    data[["x", "z"]] = rng.normal(size=(200, 2))
    effects = rng.normal(size=(40, 2))[data.g] * [0.4, 0.15]
    return data.assign(
        y=effects[:, 0] + effects[:, 1] * data.t + 0.2 * data.x + rng.normal(size=200)
    )


def fit(formula, data, **options):
    return lv.GLLAMM.from_formula(formula, data, **options).fit()


def test_bic_has_one_sample_size_across_layouts(fsl, flu_long):
    wide = fsl.model.constrain("loading[f,y4] = 1").fit()
    long = fit("y ~ outbreak + (1 | id)", flu_long, family="binomial")
    table = lv.compare({"long": long, "wide": wide, "frailty": fsl})
    assert list(table) == ["llf", "k_params", "aic", "bic", "g2"]
    assert list(table.loc["long"]) == pytest.approx(list(table.loc["wide"]), abs=1e-3)
    assert list(table.loc["frailty", ["bic", "g2"]]) == pytest.approx([fsl.bic, fsl.gof().g2])
    assert fsl.compare_lr_test(long) == pytest.approx(fsl.compare_lr_test(wide), rel=1e-3)


def test_continuous_responses_have_no_g2(growth):
    assert "g2" not in lv.compare({"a": fit("y ~ x", growth), "b": fit("y ~ x", growth[::-1])})


def test_deviances_from_different_saturated_models_are_not_shown(fsl, flu_long):
    separate_rows = fit("y ~ outbreak", flu_long, family="binomial")
    assert separate_rows.gof().g2 == pytest.approx(0, abs=1e-6)
    assert "g2" not in lv.compare({"independent": separate_rows, "frailty": fsl})


def test_an_sd_fixed_at_zero_takes_its_correlations_with_it(growth):
    slopes, intercepts = fit("y ~ x + (x | g)", growth), fit("y ~ x + (1 | g)", growth)
    constrained = slopes.model.constrain("sd[g:x] = 0").fit()
    assert constrained.k_params == intercepts.k_params
    assert slopes.compare_lr_test(constrained) == pytest.approx(slopes.compare_lr_test(intercepts))


def test_fits_to_different_data_are_refused(growth, fsl, frailty, flu, flu_long):
    mixed_up = flu_long.assign(id=flu_long.groupby("outbreak").cumcount())
    pairs = {
        "200 and 199 responses": (fit("y ~ x", growth), fit("y ~ 1", growth[1:])),
        "responses, trials or weights": (fit("y ~ x", growth), fit("z ~ 1", growth)),
        "continuous": (fsl, fit("y ~ 1", flu_long)),
        "patterns": (fsl, fit("y ~ outbreak + (1 | id)", mixed_up, family="binomial")),
    }
    for how, (a, b) in pairs.items():
        for refuse in (
            lv.equivalence,
            type(a).compare_lr_test,
            lambda *two: lv.compare(dict(enumerate(two))),
        ):
            with pytest.raises(ValueError, match=f"different data.*{how}"):
                refuse(a, b)
    with pytest.raises(ValueError, match="must be a dict"):
        lv.compare([fsl])


def test_fixed_effects_are_tested_as_in_statsmodels(growth):
    expected = smf.ols("y ~ x + z", growth).fit().compare_lr_test(smf.ols("y ~ 1", growth).fit())
    assert fit("y ~ x + z", growth).compare_lr_test(fit("y ~ 1", growth)) == pytest.approx(expected)


def test_a_variance_is_tested_by_chi_bar_square(growth):
    none, intercept, slope = (
        fit(f"y ~ t {term}", growth) for term in ("", "+ (1 | g)", "+ (1 + t | g)")
    )
    for null in none, intercept.model.constrain("sd[g:Intercept] = 0").fit():
        statistic, pvalue, df = intercept.compare_lr_test(null)
        assert (pvalue, df) == pytest.approx((chi2.sf(statistic, 1) / 2, 1))
    statistic, pvalue, df = slope.compare_lr_test(intercept)
    assert (pvalue, df) == pytest.approx((chi2.sf(statistic, [1, 2]).mean(), 2))
    statistic, pvalue, _ = slope.compare_lr_test(fit("y ~ t + (1 + t || g)", growth))
    assert pvalue == pytest.approx(chi2.sf(statistic, 1))


@pytest.mark.filterwarnings("ignore::lvmodels.IdentificationWarning")
@pytest.mark.parametrize(
    "larger, smaller, visits, on_edge",
    [
        ("(0 + C(arm) || g)", "(1 | g)", 5, False),  # a variance for each arm
        ("(1 + arm || g)", "(1 | g)", 5, True),  # which here can only rise
        ("(1 + t | g)", "(1 | g)", 2, False),  # the errors can take the slope's part
        ("z + (1 | g) + (1 | g:t)", "(1 | g)", 5, False),
        ("(0 + C(t) | g) + (1 | site)", "(1 | g)", 2, True),
    ],
)
def test_only_a_true_boundary_halves_the_p_value(growth, larger, smaller, visits, on_edge):
    data = growth.assign(arm=growth.g % 2, site=growth.g // 4).query("t >= 5 - @visits")
    data = data.assign(y=data.y + np.sin(data.g) * data.arm + 0.1 * data.z)
    large, small = (fit(f"y ~ t + {terms}", data) for terms in (larger, smaller))
    statistic, pvalue, df = large.compare_lr_test(small)
    tails = np.nan_to_num(chi2.sf(statistic, [df, df - on_edge]))
    assert statistic > 0.01 and pvalue == pytest.approx(tails.mean())


def test_other_codings_of_the_same_answers_compare(growth):
    data = growth.assign(y=np.digitize(growth.y, [-1, 0, 1]), n=3)
    counts = fit("y ~ x", data, family="binomial", trials="n")
    same = {
        "counts": counts,
        "failures": fit("y ~ x", data.assign(y=3 - data.y), family="binomial", trials="n"),
        "poisson": fit("y ~ x", data[::-1], family="poisson"),
        "graded": fit("y ~ x", data.assign(y=data.y + 1)[::-1], family="ordinal"),
        "nominal": fit("y ~ x", data.assign(y=np.r_[2, 0, 3, 1][data.y]), family="multinomial"),
    }
    assert list(lv.compare(same)["llf"]) == [res.llf for res in same.values()]
    for other in (
        fit("y ~ x", data.assign(y=data.y.clip(1)), family="ordinal"),
        fit("y ~ x", data.assign(y=np.digitize(growth.z, [-1, 0, 1])), family="ordinal"),
        fit("y ~ x", data.assign(n=4), family="binomial", trials="n"),
        fit("y ~ x", data.assign(y=2 * data.y), family="poisson"),
    ):
        with pytest.raises(ValueError, match="different data"):
            lv.compare({"counts": counts, "other": other})


def test_a_variance_estimated_as_zero_has_a_p_value_of_one(growth):
    level = growth.assign(y=growth.y - growth.groupby("g").y.transform("mean"))
    assert fit("y ~ 1 + (1 | g)", level).compare_lr_test(fit("y ~ 1", level)) == (0, 1, 1)


def test_overdispersion_is_on_the_boundary(growth):
    counts = growth.assign(y=np.exp(growth.y).round())
    full, null = (fit("y ~ x", counts, family=family) for family in ("negbin", "poisson"))
    statistic, pvalue, _ = full.compare_lr_test(null)
    assert pvalue == pytest.approx(chi2.sf(statistic, 1) / 2)


def test_pairs_that_are_not_nested_are_refused(growth, fsl, fsp, frailty):
    full = fit("y ~ x + t + (1 | g)", growth)
    for reason, larger, smaller in [
        ("identified parameters", fit("y ~ x", growth), full),
        ("fixed effects 'z'", full, fit("y ~ z + (1 | g)", growth)),
        ("latent variable for 't'", full, fit("y ~ x + (1 | t)", growth)),
        ("probit link", frailty(constraints=None).fit(), fsp),
        (
            "forbid",
            full.model.constrain("x = 0").fit(),
            full.model.constrain("t = Intercept = 0").fit(),
        ),
    ]:
        with pytest.raises(ValueError, match=reason):
            larger.compare_lr_test(smaller)


def test_sampling_weights_need_a_sandwich(frailty):
    model = frailty(freq_weights=None, sampling_weights="count")
    with pytest.raises(ValueError, match="pseudo-likelihood.*sandwich"):
        model.fit(cov_type="nonrobust").compare_lr_test(model.constrain("loading[f,y4] = 1").fit())


def test_a_number_of_classes_has_no_chi_square_p_value(survey):
    two, one = (
        lv.LatentClassModel.from_formula("a+b+c+d ~ 1", survey(), classes=k, family="binomial").fit(
            starts=1
        )
        for k in (2, 1)
    )
    with pytest.warns(InvalidTestWarning, match="not chi-square"):
        statistic, pvalue, df = two.compare_lr_test(one)
    assert (statistic, df) == (2 * (two.llf - one.llf), 5)
    assert np.isnan(pvalue)


def test_equivalent_models(growth, fsl, frailty):
    other_anchor = frailty(
        identify="variance", constraints="loading[f,y1] = loading[f,y2] = loading[f,y3]"
    )
    verdict = lv.equivalence(fsl, other_anchor.fit())
    assert verdict.status == "equivalent"
    assert max(verdict.probability_difference, verdict.corr_difference) < 1e-5
    centred = fit("y ~ I(t - 2) + (1 + I(t - 2) | g)", growth[::-1])
    assert lv.equivalence(fit("y ~ t + (1 + t | g)", growth), centred).status == "equivalent"


def test_equal_fits_need_not_be_equivalent_models(fsl, normal_model):
    held = [
        fsl.model.constrain(f"{name} = {fsl.params[name]}").fit()
        for name in ("y1:Intercept", "loading[f,y4]")
    ]
    assert lv.equivalence(*held).status == "empirically equivalent"
    assert lv.equivalence(held[0], fsl).status == "empirically equivalent"
    wide, wider = (normal_model("logit", sigma).fit() for sigma in (3, 4))
    assert lv.equivalence(wide, wider).status == "empirically equivalent"


def test_equal_likelihoods_need_not_be_equal_fits(growth):
    halves = pd.concat([growth, growth.rename(columns={"x": "t", "t": "x"})], ignore_index=True)
    halves["y"] += halves.x + halves.t
    verdict = lv.equivalence(fit("y ~ x", halves), fit("y ~ t", halves))
    assert (verdict.status, verdict.llf_difference) == ("different", pytest.approx(0, abs=1e-6))
    assert "Distance" in str(verdict)
