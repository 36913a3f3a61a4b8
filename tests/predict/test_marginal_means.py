"""Marginal means and tests of terms, against emmeans and lmerTest (reference/emmeans.R)."""

import json
import pickle
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.tools.sm_exceptions import ValueWarning

import lvmodels as lv
from lvmodels.inference.multiplicity import adjusted
from lvmodels.inference.wald import Wald

R = json.loads((Path(__file__).parents[1] / "reference" / "emmeans.json").read_text())
DATA = pd.DataFrame(R["data"])
MIXED = "y ~ a * b + a * np.log(x) + b * c + (1 | g)"
COLUMNS = ["estimate", "std err", "df", "ci_lower", "ci_upper", "pvalue"]


def fit(formula, data=DATA, **model):
    return lv.GLLAMM.from_formula(formula, data, **model).fit()


def check(table, name, columns=6):
    expected = pd.DataFrame(R[name], dtype=float).iloc[:, :columns]
    found = table[COLUMNS[:columns]].replace(np.inf, np.nan).to_numpy()
    assert found == pytest.approx(expected.to_numpy(), rel=2e-3, abs=2e-4, nan_ok=True)


@pytest.fixture(scope="module")
def mixed():
    return fit(MIXED)


def test_means_pairs_and_contrasts_are_those_of_emmeans(mixed):
    means = mixed.marginal_means
    check(means("a").summary_frame(), "equal")
    check(means("a", weights="observed").summary_frame(), "observed")
    check(means("a", by="b", at={"x": 2}).summary_frame(), "by")
    check(means("a", by="b").pairwise(), "tukey")
    check(means("a").pairwise("holm"), "holm")
    check(means("b", by="c").contrast({"trend": [-1, 0, 1]}), "trend")
    check(means("b", by="c").contrast({"trend": {"w": 1, "u": -1}}), "trend")
    check(means("b", by="c").contrast({"trend": pd.Series({"w": 1, "v": 0, "u": -1})}), "trend")
    assert means("a", by="b").pairwise().index[1] == ("u", "r - p")


def test_other_families_have_the_means_of_emmeans():
    counts = fit("count ~ a * c + x", family="poisson", exposure="t")
    check(counts.marginal_means("a").summary_frame(), "counts")
    logit = fit("passed ~ a * c + b + x", DATA.assign(passed=DATA["pass"]), family="binomial")
    check(logit.marginal_means("a", which="mean").summary_frame(), "risks", 3)
    ordinal = fit("grade ~ a * c + x", family="ordinal")
    check(ordinal.marginal_means("a").summary_frame(), "ordinal")
    shares = ordinal.marginal_means("a", which="prob").summary_frame()["estimate"]
    assert list(shares.groupby("a").sum()) == pytest.approx([1, 1, 1])


def test_terms_get_the_type_three_tests_of_lmertest(mixed):
    names = [term.replace("z", "np.log(x)") for term in R["terms"]["term"]]
    table = mixed.wald_test_terms().table.loc[names].to_numpy(float)
    expected = pd.DataFrame(R["terms"])[["F value", "Pr(>F)", "NumDF", "DenDF"]]
    assert table == pytest.approx(expected.to_numpy(), rel=2e-3)


@pytest.mark.parametrize("contrast", ["Treatment(2)", "Sum", "Helmert", "Poly"])
@pytest.mark.parametrize("formula", ["{a} * b * x", "b + {a}:b", "0 + b * {a}", "{a} * bs(x, 3)"])
def test_no_test_depends_on_contrasts(formula, contrast):
    plain, coded = (fit("y ~ " + formula.format(a=a)) for a in ("a", f"C(a, {contrast})"))
    tables = [res.wald_test_terms().table.to_numpy(float) for res in (plain, coded)]
    assert tables[1] == pytest.approx(tables[0], rel=1e-5)


def test_pairwise_tests_are_of_marginal_means_even_without_the_rows(mixed):
    loaded = pickle.loads(pickle.dumps(mixed))
    loaded.remove_data()
    expected = mixed.marginal_means("a").pairwise("none")[["estimate", "std err", "pvalue"]]
    for res in mixed, loaded:
        found = res.t_test_pairwise("a").result_frame.iloc[:, [0, 1, 3]]
        assert found.to_numpy() == pytest.approx(expected.to_numpy())
    pd.testing.assert_frame_equal(loaded.wald_test_terms().table, mixed.wald_test_terms().table)
    check(loaded.marginal_means("a").summary_frame(), "equal")


@pytest.mark.parametrize("reference", ["p", "r"])
def test_an_empty_cell_leaves_no_mean_whichever_column_is_left_out(reference):
    term = f"C(a, Treatment('{reference}'))"
    with pytest.warns(UserWarning, match="Left out"):
        res = fit(f"y ~ {term} * b + x", DATA.query("a != 'r' or b != 'v'"))
    res.remove_data()
    with pytest.warns(ValueWarning, match="no estimate of 'r'"):
        means = res.marginal_means("a")
    check(means.summary_frame(), "holed")
    with pytest.warns(ValueWarning, match="'r - p', 'r - q'"):
        assert list(means.pairwise()["pvalue"].isna()) == [False, True, True]
    with pytest.warns(ValueWarning, match="'r-p', 'r-q'"):
        assert list(res.t_test_pairwise(term).result_frame["coef"].isna()) == [False, True, True]
    with pytest.warns(ValueWarning, match="Only the rest is tested"):
        table = res.wald_test_terms().table.loc[[term, "b", "x", f"{term}:b"]]
    assert list(table["df_constraint"]) == R["holed_terms"]["df1"][:4]
    assert list(table["pvalue"]) == pytest.approx(R["holed_terms"]["p.value"][:4], rel=1e-4)


def test_a_difference_can_be_estimable_where_its_means_are_not():
    data = DATA.assign(copy=DATA.b == "w")
    with pytest.warns(UserWarning, match="Left out"):
        res = fit("y ~ a + b + copy", data)
    with pytest.warns(ValueWarning, match="no estimate"):
        means = res.marginal_means("a")
    assert means.pairwise().loc["q - p", "estimate"] == pytest.approx(res.params["a[T.q]"])
    assert res.marginal_means("a", weights="observed").summary_frame().notna().all(axis=None)


def test_a_fixed_coefficient_is_left_out_of_its_terms_test():
    res = fit("y ~ b", constraints="b[T.w] = 1")
    assert res.wald_test_terms().table.pvalue["b"] == pytest.approx(res.pvalues["b[T.v]"])


def test_many_factors_need_no_full_grid():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({f"f{k}": rng.choice([*"abc"], 600) for k in range(25)})
    formula = "y ~ " + " + ".join(f"f{k} * f{k + 1}" for k in range(24))
    res = fit(formula, data.assign(y=rng.normal(size=600)))
    # Under equal weights a dummy of another factor averages 1/3.
    shares = [3.0 ** -(name.count("[") - name.startswith("f0[")) for name in res.fe_params.index]
    expected = (res.fe_params * shares)[~res.fe_params.index.str.startswith("f0[")].sum()
    assert res.marginal_means("f0").summary_frame()["estimate"]["a"] == pytest.approx(expected)

    res = fit("n ~ " + " + ".join(data), data.assign(n=rng.poisson(3, 600)), family="poisson")
    ratios = [(1 + np.exp(res.params.filter(like=f"f{k}[")).sum()) / 3 for k in range(1, 25)]
    found = res.marginal_means("f0", which="mean").summary_frame()["estimate"]["a"]
    assert found == pytest.approx(np.exp(res.params["Intercept"]) * np.prod(ratios), rel=1e-3)


def test_each_item_has_the_average_of_its_predictions_in_wide_and_long_data():
    families = {"y": "gaussian", "count": "poisson"}
    wide = lv.FactorModel.from_formula(
        "y + count ~ a * c + x",
        DATA,
        factors=0,
        latent=[lv.Latent("u", "g", ["y"])],
        family=families,
    ).fit()
    grid = pd.DataFrame(product("pqr", ["no", "yes"], [DATA.x.mean()]), columns=["a", "c", "x"])
    expected = wide.predict(grid).groupby(grid.a).mean().unstack()
    found = wide.marginal_means("a", which="mean")
    assert found.summary_frame()["estimate"].to_dict() == pytest.approx(expected.to_dict())
    assert [panel.get_ylabel() for panel in found.plot().axes] == ["mean of y", "mean of count"]
    plt.close("all")

    rows = DATA.melt(["a", "c", "x", "g"], ["y", "count"], "measure")
    formula = "value ~ 0 + measure + measure:(a * c + x)"
    long = fit(formula, rows, item="measure", family=families)
    means = long.marginal_means("measure", by="a", which="mean").summary_frame()["estimate"]
    assert means["q", "count"] == pytest.approx(expected["count", "q"], rel=1e-4)


@pytest.mark.parametrize("means, df", [(3, 2), (5, 11.5), (30, 200), (4, np.inf)])
def test_tukeys_adjustment_is_scipys_studentized_range(means, df):
    t = np.array([0.3, 2.5, 5.0])
    pvalues, limits = adjusted(Wald(t, np.ones(3), df), "tukey", 0.05, means)
    law = stats.studentized_range(means, df)
    assert pvalues == pytest.approx(law.sf(t * 2**0.5), rel=1e-4)
    assert law.sf((limits[0, 1] - t[0]) * 2**0.5) == pytest.approx(0.05, rel=1e-4)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"factor": "arm"}, "'arm' is no covariate"),
        ({"factor": "x"}, "Choose some"),
        ({"factor": "a", "by": "a"}, "each of them once"),
        ({"factor": "a", "at": {"b": "z"}}, "no level for: 'z'"),
        ({"factor": "a", "at": {"x": "z"}}, "Give a number"),
        ({"factor": "a", "weights": "cells"}, "observed"),
    ],
)
def test_bad_arguments_are_named(mixed, arguments, message):
    with pytest.raises(ValueError, match=message):
        mixed.marginal_means(**arguments)


def test_a_joint_test_beyond_the_clusters_is_refused():
    model = lv.GLLAMM.from_formula("y ~ a * b", DATA.assign(site=DATA.g % 4))
    res = model.fit(cov_type="cluster", cov_kwds={"groups": "site"})
    assert res.f_test(np.eye(10)[1:4]).df_num == 3
    with pytest.raises(ValueError, match=r"4 constraints.*4 clusters of site"):
        res.f_test(np.eye(10)[1:5])
    with pytest.warns(ValueWarning, match="'a:b' is not tested"):
        assert list(res.wald_test_terms().table["pvalue"].isna()) == [False, False, False, True]


def test_marginal_effects_of_chosen_variables(mixed):
    chosen = mixed.get_margeff(variables=["x", "c"]).margeff
    assert chosen.to_dict() == mixed.get_margeff().margeff[["x", "c[T.yes]"]].to_dict()
    with pytest.raises(ValueError, match="variables names 'z'"):
        mixed.get_margeff(variables="z")
