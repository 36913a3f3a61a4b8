"""Bad input gets a ValueError that names its cause."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import lvmodels as lv

MIXED = "y ~ x + (1 | person)"
F, G = lv.Latent("f", "person"), lv.Latent("g", "school")


def spoil(name, row, value):
    return lambda d: d.assign(**{name: [value if k == row else v for k, v in enumerate(d[name])]})


@pytest.mark.parametrize(
    "formula, options, message",
    [
        ("y x", {}, "form 'y ~ x'"),
        ("y ~ agee", {}, "no column 'agee'. Did you mean 'age'"),
        ("y ~ np.exp(agee)", {}, "no column 'agee'"),
        ("y ~ C(id)", {}, "no column 'id'"),
        ("y ~ logg(x)", {}, "'logg', which is not defined"),
        ("y ~ factor(arm)", {}, r"Write C\(arm\)"),
        ("y ~ I(w^2)", {}, "exclusive or"),
        ("y ~ x.sort_values()", {}, "in their order"),
        ("I(0 * z) ~ x", {}, "only the value"),
        ("y ~ my var", {}, r"Q\("),
        ("y ~ x + (1 | person", {}, "cannot be read"),
        ("y ~ x + 1 | person", {}, "own parentheses"),
        ("y ~ x * (1 | person)", {}, "own parentheses"),
        ("y ~ (1 | person + school)", {}, "own parentheses"),
        ("y ~ np.log(x)", {}, r"'np.log\(x\)' is missing or undefined"),
        ("y ~ np.log(seat)", {}, r"'np.log\(seat\)' is -inf"),
        ("y ~ C(arm, Treatment('none'))", {}, "contrast.*'control'"),
        ("y + z ~ x", {}, "one response"),
        ("y ~ (1 | person) + (x | person)", {}, "named 'person:Intercept'"),
        ("y ~ x", {"re_formula": "x"}, "needs groups"),
        ("y ~ x", {"groups": [1, 2]}, "groups must.*72 rows"),
        ("z ~ (1 | person)", {"subset": [0, 1]}, "only one cluster"),
        (MIXED, {"subset": [False] * 72}, "None of the 0 rows"),
        (MIXED, {"subset": "x > 0"}, "subset must be booleans"),
        (MIXED, {"family": "binomal"}, "Did you mean 'binomial'"),
        (MIXED, {"family": "poisson", "link": "probit"}, "link='probit'.*'log'"),
        (MIXED, {"family": sm.families.Gamma()}, "link='inversepower'"),
        (MIXED, {"family": sm.families.Binomial(), "link": "probit"}, "disagrees"),
        (MIXED, {"family": {"a": "poisson"}}, "item="),
        (MIXED, {"family": {"a": "poisson"}, "item": "item"}, "no entry for the item 'b'"),
        (MIXED, {"family": "choice"}, "needs choice_set"),
        (MIXED, {"family": "gamma"}, "'y' must be above zero"),
        ("z ~ x", {"family": "poisson"}, "'z' cannot be negative"),
        ("I(y / 2) ~ x", {"family": "binomial"}, "whole numbers.*0.5.*trials="),
        ("count ~ x", {"family": "binomial", "trials": "w"}, "'count' must lie between"),
        ("arm ~ x", {"family": "binomial"}, "'arm' has 3 values"),
        ("arm ~ x", {"family": "ordinal"}, "no order.*ordered=True"),
        ("arm ~ x", {}, "'arm' must hold numbers"),
        (MIXED, {"trials": 3}, "trials applies to binomial"),
        (MIXED, {"family": "binomial", "trials": 2.5}, "trials=2.5"),
        (MIXED, {"exposure": "w"}, "exposure applies to"),
        (MIXED, {"family": "poisson", "exposure": "seat"}, "exposure='seat' must be above zero"),
        (MIXED, {"family": "poisson", "scale": "x"}, "scale='x' needs"),
        (MIXED, {"thresholds": "x"}, "needs an ordinal"),
        (MIXED, {"freq_weights": "pw"}, r"ambiguous.*\{'person': 'pw'\}.*\{None: 'pw'\}"),
        (MIXED, {"freq_weights": {"person": "w"}}, "'w' varies within person 2"),
        ("z ~ (1 | person)", {"freq_weights": {"person": "y"}}, "'y' varies within person"),
        (MIXED, {"sampling_weights": "x"}, "sampling_weights cannot be negative.*'x'"),
        (MIXED, {"weight_scaling": "size"}, "there are none"),
        ("y ~ x", {"weight_scaling": "size", "sampling_weights": "w"}, "no clusters"),
        (MIXED, {"constraints": "sd[persn:Intercept] = 1"}, r"mean 'sd\[person:Intercept\]'"),
        (MIXED, {"constraints": "x2 = 0"}, "names 'x2'"),
        (MIXED, {"constraints": "x = 0, x = 1"}, "'x = 1' contradicts 'x = 0'"),
        (MIXED, {"constraints": "x > 0"}, "not a linear equality"),
        (MIXED, {"constraints": "x * sigma = 1"}, "not a linear equality"),
        (MIXED, {"constraints": "1 = 1"}, "not a linear equality"),
        (MIXED, {"constraints": "x / 0 = 1"}, "not a linear equality"),
        (MIXED, {"constraints": "sigma = 0"}, "'sigma' cannot be 0"),
        ("y ~ (x | person)", {"constraints": "corr[person:x,person:Intercept] = 2"}, "between -1"),
        ("grade ~ x", {"family": "ordinal", "constraints": "cut[1|2] = cut[2|4]"}, "cuts cross"),
        ("y ~ x", {"latent": [F], "constraints": "loading[f,Intercept] = 2"}, "identify=None"),
        ("y ~ x", {"latent": [F], "structural": "f ~ x"}, "'x' varies within person"),
        ("y ~ x", {"latent": [F], "structural": "ff ~ age"}, "Did you mean 'f'"),
        ("y ~ x", {"latent": [F, G], "structural": "f ~ g:age"}, "term of its own"),
        ("y ~ x", {"latent": [F, G], "structural": ["f ~ g", "g ~ f"]}, "cycle: f -> g -> f"),
        ("y ~ x", {"latent": [F, G], "structural": "g ~ f"}, "same level or a higher"),
        ("y ~ x", {"latent": [F, G], "correlated": [("f", "g")]}, "different levels"),
        ("y ~ x", {"latent": [lv.Latent("f", "person", None)]}, "'f' has no loadings"),
        (MIXED, {"mass_points": 2}, "must name the grouping"),
        (MIXED, {"mass_points": {"school": 2}}, "'school', which has no latent"),
        (MIXED, {"membership": {"person": "age"}}, "no mass_points"),
        (MIXED, {"mass_points": {"person": 2}, "membership": {"person": "x"}}, "'x' varies within"),
        (MIXED, {"missing": "omit"}, "missing='omit'"),
    ],
)
def test_bad_arguments_for_long_data(long, formula, options, message):
    with pytest.raises(ValueError, match=message):
        lv.GLLAMM.from_formula(formula, long, **options)


@pytest.mark.parametrize(
    "change, message",
    [
        (spoil("x", 3, np.inf), "'x' is inf"),
        (spoil("x", 3, "."), r"'x' holds numbers stored as text.*beside '\.'"),
        (spoil("x", 3, "refused"), "'x' holds numbers stored as text.*'refused'"),
        (spoil("x", 3, [1]), "Column 'x' must hold"),
        (spoil("x", 3, np.nan), "'x' is missing in 1 rows, first at index 3"),
        (spoil("arm", 3, "Drug "), "'arm' has values that differ.*'Drug ', 'drug'"),
        (spoil("arm", 3, "drug."), "'arm' has values that differ"),
        (lambda d: d.assign(arm=["caf\u00e9", "cafe\u0301"] * 36), "'arm' has values that differ"),
        (lambda d: pd.DataFrame({"y;x;arm": ["1;2;a"]}), "only one column.*sep="),
        (spoil("person", 3, "0"), "'person' has values that differ"),
        (lambda d: d.assign(x=d.x.astype(str).str.replace(".", ",")), r"as text.*C\(x\)"),
        (lambda d: d.assign(x=pd.date_range("2020", periods=len(d))), "'x' holds dates"),
        (lambda d: d.assign(y=d.y + 1), "'y' must lie between 0 and 1.*subtract 1"),
        (lambda d: d.assign(y=["Yes", "yes", "no"] * 24), "'y' has values that differ"),
        (lambda d: d.assign(y="yes"), "only the value 'yes'"),
        (lambda d: pd.concat([d, d.x], axis=1), "2 columns named 'x'"),
        (lambda d: d.to_numpy(), "must be a DataFrame"),
    ],
)
def test_bad_frames(long, change, message):
    with pytest.raises(ValueError, match=message):
        lv.GLLAMM.from_formula(f"{MIXED} + arm", change(long), family="binomial", missing="raise")


@pytest.mark.parametrize(
    "formula, options, message",
    [
        ("y1 + y2 ~ (1 | school)", {}, "no lme4-style terms"),
        ("y1 + y1 ~ 1", {}, "repeat 'y1'"),
        ("~ 1", {}, "List the items"),
        ("y1 + y2 ~ 1", {"factors": {"f": "y1 + y3"}}, "'f' lists 'y3'"),
        ("y1 + y2 ~ 1", {"factors": "y1 + y2"}, "factors must be a number"),
        ("y1 + y2 ~ 1", {"identify": "last"}, "identify='last'"),
        ("y1 + y2 ~ 1", {"trials": {"y3": 2}}, "trials has an entry for 'y3'"),
        ("y1 + w ~ 1", {"trials": 2}, "'w' must lie between 0 and 2.*subtract 1"),
        ("x + z ~ 1", {"family": "gaussian", "unique": True}, "already its unique SD"),
        ("y1 + y2 + y3 + y4 + y5 ~ 1", {"factors": 3}, "the limit is 2"),
        (
            "y1 + y2 + y3 + y4 + y5 ~ 1",
            {"factors": 2, "constraints": "loading[F1,y1] = 0"},
            "rotated",
        ),
        ("y1 + y2 + y3 + y4 + y5 ~ 1", {"factors": 2, "structural": "F1 ~ x"}, "all alike"),
        ("y1 + y2 ~ 1", {"mass_points": 2, "identify": "variance"}, "no SD"),
    ],
)
def test_bad_arguments_for_wide_data(wide, formula, options, message):
    with pytest.raises(ValueError, match=message):
        lv.FactorModel.from_formula(formula, wide, **{"factors": 1, "family": "binomial"} | options)


@pytest.mark.parametrize(
    "formula, bought, message",
    [
        ("bought ~ price", 0, "trip 7 has 0"),
        ("bought ~ price", 1, "trip 7 has [234]"),
        ("bought ~ price + (1 | person)", None, "cancels"),
    ],
)
def test_bad_choices(offers, formula, bought, message):
    if bought is not None:
        offers.loc[offers.trip == 7, "bought"] = bought
    with pytest.raises(ValueError, match=message):
        lv.GLLAMM.from_formula(formula, offers, family="choice", choice_set="trip")


def test_a_covariate_named_like_a_parameter(long):
    long = long.rename(columns={"x": "alpha"})
    with pytest.raises(ValueError, match=r'Q\("alpha"\)'):
        lv.GLLAMM.from_formula("count ~ alpha", long, family="negbin")
    model = lv.GLLAMM.from_formula('count ~ Q("alpha")', long, family="negbin")
    assert list(model.param_table.index) == ["Intercept", 'Q("alpha")', "alpha"]


@pytest.mark.parametrize(
    "formula, options, message",
    [
        (
            "y ~ C(id)",
            {},
            r"'C\(id\)' would need 30,000 parameters; the limit is 5,000.*\(1 \| id\)",
        ),
        ("y ~ C(a):C(b)", {}, "30,000 parameters"),
        ("y ~ (0 + C(a) | b)", {}, "Correlating"),
        ("y ~ 1", {"item": "id"}, "item='id' has 30,000 values"),
        ("id ~ 1", {"family": "ordinal"}, "30,000 categories"),
    ],
)
def test_requests_past_a_limit(formula, options, message):
    ids = np.arange(30_000)
    data = pd.DataFrame({"y": ids % 2, "id": ids, "a": ids % 150, "b": ids // 150})
    with pytest.raises(ValueError, match=message):
        lv.GLLAMM.from_formula(formula, data, **options)
