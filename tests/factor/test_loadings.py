"""Loadings, their standardisation and item response parameters."""

import numpy as np
import pandas as pd
import pytest
from split_designs import split_by_levels

import lvmodels as lv

SCALES = {"A": "A2 + A3 + A4", "C": "C1 + C2 + C3", "N": "N1 + N2 + N3"}


def same(first, second, tolerance=1e-3):
    return np.asarray(first) == pytest.approx(np.asarray(second, float), abs=tolerance, nan_ok=True)


@pytest.mark.parametrize("identify", ["first", "variance"])
def test_a_structural_model_matches_lavaan(bfi_model, peers, identify):
    res = bfi_model(factors=SCALES, structural="N ~ A", identify=identify).fit()
    theirs = {key: np.array(table, dtype=float) for key, table in peers["confirmatory"].items()}
    assert list(res.loadings) == ["A", "C", "N"]
    assert same(res.loadings, np.nan_to_num(theirs["loadings"])) == (identify == "first")
    assert same(res.std_loadings, np.nan_to_num(theirs["std_loadings"]), 2e-4)
    assert same(res.std_loadings_se, theirs["std_loadings_se"], 1e-4)
    assert same(res.factor_corr, theirs["corr"], 2e-4)
    assert same(res.communalities, theirs["communalities"], 2e-4)
    assert same(res.unique_variances, theirs["unique_variances"])


@pytest.mark.parametrize("kind", ["binary", "graded"])
def test_irt_params_match_mirt(request, peers, kind):
    table = request.getfixturevalue(kind).irt_params()
    estimates, errors = np.hsplit(table.to_numpy(), 2)
    assert table.columns[1] == {"binary": "difficulty", "graded": "difficulty[1|2]"}[kind]
    assert estimates == pytest.approx(np.array(peers[kind]["estimates"]), abs=0.005)
    assert errors == pytest.approx(np.array(peers[kind]["errors"]), rel=0.01)


@pytest.mark.parametrize("split", [False, True])
def test_long_data_give_the_same_tables(care, binary, split):
    long = (care > 4).reset_index().melt("index", var_name="item", value_name="y")
    for loadings, rows in [
        ("0 + item", ["item[C1]", "item[C2]", "item[C3]"]),
        ("item", ["Intercept", "Intercept + item[T.C2]", "Intercept + item[T.C3]"]),
    ]:
        latent = [lv.Latent("care", groups="index", loadings=loadings)]
        model = lv.GLLAMM.from_formula("y ~ item", long[::-1], family="binomial", latent=latent)
        res = (split_by_levels(model) if split else model).fit()
        assert list(res.std_loadings.index) == rows
        assert res.loadings["care"].iloc[0] == 1
        assert same(res.std_loadings, binary.std_loadings)
        assert same(res.std_loadings_se, binary.std_loadings_se)
        assert same(res.irt_params(), binary.irt_params(), 0.005)


def test_each_family_has_its_own_error(bfi):
    answers = bfi.assign(C1=bfi.C1 > 4, N1=bfi.N1 - 1)
    res = lv.FactorModel.from_formula(
        "C1 + C2 + C3 + N1 ~ 1",
        answers,
        factors=1,
        family={"C1": "binomial", "C2": "ordinal", "C3": "gaussian", "N1": "poisson"},
        link={"C2": "probit"},
    ).fit()
    errors = [np.pi**2 / 3, 1, res.params["sigma[C3]"] ** 2, 0]
    loadings = res.loadings["F1"]
    assert list(res.unique_variances) == pytest.approx(errors)
    assert same(res.std_loadings["F1"], loadings / np.sqrt(loadings**2 + errors), 1e-12)
    assert "for N1 by the SD of the linear predictor" in " ".join(str(res.summary()).split())


def test_mass_points_are_standardised_by_their_spread(bfi):
    res = lv.FactorModel.from_formula(
        "N1 + N2 + N3 ~ 1", bfi, factors=1, family="gaussian", mass_points=3
    ).fit(starts=2)
    points = res.mass_points()
    sd = np.sqrt(points["probability"] @ points["F1"] ** 2)
    assert same(res.irt_params()["discrimination"], res.loadings["F1"] * sd, 1e-10)


def test_a_unique_factor_at_zero_leaves_other_errors_known(bfi):
    res = lv.BinomialFactorModel.from_formula(
        "N1 + N2 + N3 + N4 ~ 1", bfi[["N1", "N2", "N3", "N4"]] - 1, factors=1, trials=5
    ).fit()
    unique = res.params.filter(like="sd[") ** 2
    loadings = res.loadings["F1"]
    assert list(res.unique_variances) == pytest.approx(list(unique))
    assert same(res.communalities, loadings**2 / (loadings**2 + unique.to_numpy()), 1e-12)
    assert res.on_boundary and res.irt_params().notna().all(axis=None)
    assert res.std_loadings_se["F1"].notna().tolist() == (unique > 0).tolist()


def test_covariates_are_at_their_weighted_means(bfi):
    answers = (bfi[["C1", "C2", "C3"]] > 4).assign(age=bfi.age, copies=bfi.gender)
    res = lv.FactorModel.from_formula(
        "C1 + C2 + C3 ~ age", answers, factors=1, family="binomial", freq_weights="copies"
    ).fit()
    age = np.average(answers.age, weights=answers.copies)
    location = res.params["C2:Intercept"] + age * res.params["C2:age"]
    expected = -location / res.params["loading[F1,C2]"]
    assert res.irt_params().loc["C2", "difficulty"] == pytest.approx(expected)


def test_multidimensional_difficulty_is_reckases(varimax):
    expected = -varimax.fe_params.to_numpy() / np.linalg.norm(varimax.loadings, axis=1)
    assert varimax.irt_params()["difficulty"].to_numpy() == pytest.approx(expected)


def test_a_multinomial_item_has_a_row_for_each_later_category(care):
    bands = care.apply(lambda answers: pd.cut(answers, [0, 3, 4, 6], labels=["lo", "mid", "hi"]))
    res = lv.FactorModel.from_formula(
        "C1 + C2 + C3 ~ 1", bands, factors=1, family="multinomial"
    ).fit()
    assert list(res.std_loadings.index) == list(res.loadings.index)
    assert list(res.loadings.index[:2]) == ["C1[mid]", "C1[hi]"]
    assert same(res.irt_params()["discrimination"], res.loadings["F1"], 1e-12)


def test_a_table_that_is_edited_does_not_change_the_results(binary):
    table = binary.std_loadings_se
    table.iloc[0, 0] = 99
    assert binary.std_loadings_se.iloc[0, 0] < 1


def test_a_model_without_factors_says_so(bfi):
    res = lv.GLLAMM.from_formula("A2 ~ age", bfi).fit()
    assert not hasattr(res, "loadings")
    with pytest.raises(ValueError, match="no loadings"):
        res.irt_params()


def test_item_parameters_refer_to_the_factor_over_the_whole_sample():
    rng = np.random.default_rng(1)
    born = rng.normal(1980, 10, 500)
    factor = (born - 1980) / 10 + rng.normal(size=500)
    data = pd.DataFrame(factor[:, None] + rng.logistic(size=(500, 4)) > 0, columns=list("abcd"))
    res = lv.FactorModel.from_formula(
        "a + b + c + d ~ 1",
        data.assign(born=born),
        factors={"f": "a + b + c + d"},
        family="binomial",
        structural="f ~ born",
    ).fit()
    loadings, explained = res.loadings["f"].to_numpy(), res.params["path[f,born]"] * born
    slopes = loadings * np.sqrt(1 + explained.var())
    difficulties = -(res.fe_params.to_numpy() + loadings * explained.mean()) / slopes
    res.remove_data()
    assert res.irt_params().to_numpy()[:, :2] == pytest.approx(np.c_[slopes, difficulties])
    theta, chances = res.plot_items("a").axes[0].lines[0].get_data()
    assert chances == pytest.approx(1 / (1 + np.exp(slopes[0] * (difficulties[0] - theta))))
