"""What a formula learns from constraints and from frequency weights."""

import numpy as np
import pandas as pd
import patsy
import pytest
from statsmodels.tools.sm_exceptions import SpecificationWarning

import lvmodels as lv


def test_dummies_that_sum_to_zero_are_sum_contrasts(long):
    dummies = long.join(pd.get_dummies(long.arm, dtype=float))
    res = lv.GLLAMM.from_formula(
        "z ~ control + drug + placebo", dummies, constraints="control + drug + placebo = 0"
    ).fit()
    contrasts = lv.GLLAMM.from_formula("z ~ C(arm, Sum)", long).fit()
    np.testing.assert_allclose(res.params.drop("placebo"), contrasts.params, atol=1e-6)
    np.testing.assert_allclose(res.bse.drop("placebo"), contrasts.bse, rtol=1e-5)


@pytest.mark.parametrize(
    "formula, options, stays",
    [
        ("z ~ x + twice", {"constraints": "x = 0"}, "twice"),
        ("z ~ x + twice", {"constraints": "twice = 1"}, "twice"),
        ("z ~ x", {"scale": "0 + item", "constraints": "sigma = 1"}, "scale[item[c]]"),
        ("grade ~ 0 + arm", {"constraints": "cut[1|2] = 0"}, "arm[placebo]"),
        ("grade ~ x", {"thresholds": "x", "constraints": "cut[2|4]:x = 0"}, "x"),
        (
            "grade ~ 1",
            {"thresholds": "x + twice", "constraints": "cut[1|2]:x = cut[2|4]:x = 0"},
            "cut[2|4]:twice",
        ),
        (
            "grade ~ item",
            {"item": "item", "constraints": "cut[a,1|2] = cut[b,1|2] = cut[c,1|2]"},
            "item[T.c]",
        ),
    ],
)
def test_constraints_identify_an_aliased_column(long, formula, options, stays):
    family = "ordinal" if formula.startswith("grade") else "gaussian"
    data = long.assign(twice=2e6 * long.x)
    res = lv.GLLAMM.from_formula(formula, data, family=family, **options).fit()
    assert stays in res.model.param_table.index
    assert res.identification().status == "identified"


@pytest.mark.parametrize("constraints", ["age = 1", "x = -Intercept", "sigma = 1"])
def test_constraints_that_leave_it_free_do_not_keep_it(long, constraints):
    data = long.assign(less=long.x - 1)
    with pytest.warns(SpecificationWarning, match="'less'"):
        model = lv.GLLAMM.from_formula("z ~ x + age + less", data, constraints=constraints)
    with pytest.raises(ValueError, match="give from_formula constraints"):
        model.constrain("less = 0")


def test_one_constraint_keeps_only_one_of_two_columns(long):
    data = long.assign(twice=2 * long.x, thrice=3 * long.x)
    with pytest.warns(SpecificationWarning, match="'twice'"):
        model = lv.GLLAMM.from_formula("z ~ x + twice + thrice", data, constraints="x = thrice")
    assert list(model.param_table.index) == ["Intercept", "x", "thrice", "sigma"]


def test_a_slope_that_one_item_cannot_estimate_may_be_shared(wide):
    wide = wide.assign(old=(wide.x > 0) * 1, y2=wide.y2.where(wide.x > 0))
    tied = [f"class[{k}]:y1:old = class[{k}]:y2:old" for k in (1, 2)]
    model = lv.LatentClassModel.from_formula(
        "y1 + y2 + y3 ~ old", wide, classes=2, family="binomial", constraints=tied
    )
    assert model.param_table.loc["class[2]:y2:old", "status"] == "tied"


def test_independent_effects_keep_aliased_columns(long):
    model = lv.GLLAMM.from_formula("z ~ 1 + (1 + y + I(1 - y) || person)", long)
    assert model.param_table.index.str.startswith("sd[").sum() == 3


TERMS = ["center(x)", "standardize(x, ddof=1)", "bs(x, df=5)", "I((x - x.median()) / np.std(x))"]


@pytest.mark.parametrize("term", TERMS)
def test_transforms_count_rows_as_often_as_their_frequencies(long, term):
    weights = {None: "w", "person": "pw"}
    res = lv.GLLAMM.from_formula(f"center(z) ~ {term}", long, freq_weights=weights).fit()
    rows = long.loc[long.index.repeat(long.w * long.pw)]
    y, design = patsy.dmatrices(f"center(z) ~ {term}", rows)
    expected = np.linalg.lstsq(design, y[:, 0], rcond=None)[0]
    np.testing.assert_allclose(res.fe_params, expected, atol=1e-6)


@pytest.mark.parametrize("unit", [0.37, 1e9])
def test_fractional_and_enormous_frequencies_count_in_proportion(long, unit):
    data = long.assign(w=long.w * unit)
    model = lv.GLLAMM.from_formula("z ~ center(x)", data, freq_weights="w")
    assert np.average(model.exog[:, 1], weights=data.w) == pytest.approx(0, abs=1e-4)
