import pickle

import numpy as np
import pandas as pd
import pytest
from statsmodels.iolib.summary2 import summary_col

import lvmodels as lv
from lvmodels.api import saving

SCALES = {"A": "A2 + A3 + A4", "C": "C1 + C2 + C3", "N": "N1 + N2 + N3"}


def gaussian(data, factors, predictors="1", **arguments):
    items = " + ".join(factors.values())
    return lv.FactorModel.from_formula(
        f"{items} ~ {predictors}", data, factors=factors, family="gaussian", **arguments
    ).fit()


@pytest.fixture(scope="module")
def mimic(gappy):
    paths = ["A ~ age", "N ~ A + age"]
    return gaussian(gappy, SCALES, "gender", structural=paths, correlated=[("A", "C")])


@pytest.fixture(scope="module")
def with_errors(gappy):
    factors = {"A": SCALES["A"], "N": SCALES["N"] + " + C1"}
    return gaussian(gappy, factors, residual=[("A2", "A4"), ("A3", "N3")])


@pytest.mark.parametrize(
    ("fit", "key", "rows"), [("mimic", "mimic", 13), ("with_errors", "errors", 10)]
)
def test_the_solution_is_lavaans(request, measured, fit, key, rows):
    res, theirs = request.getfixturevalue(fit), measured[key]
    table = res.standardized()
    assert len(table) == rows
    for name, row in table.iterrows():
        assert list(row[:2]) == pytest.approx(theirs["rows"][name], abs=5e-4), name
    assert res.rsquared.to_dict() == pytest.approx(theirs["r2"], abs=5e-4)
    assert np.allclose(res.factor_corr, theirs["corr"], atol=5e-4)
    assert table.loc["loading[N,N2]", "estimate"] == pytest.approx(res.std_loadings.loc["N2", "N"])


def test_omega_counts_correlated_errors(with_errors, measured):
    with pytest.warns(UserWarning, match="against the others: C1"):
        omega = with_errors.reliability()
    assert list(omega.loc["A"][:2]) == pytest.approx(measured["omega"], abs=5e-4)


def test_the_solution_outlasts_the_rows(mimic):
    bare = pickle.loads(pickle.dumps(mimic))
    bare.remove_data()
    bare = pickle.loads(pickle.dumps(bare))
    pd.testing.assert_frame_equal(bare.standardized(), mimic.standardized())
    assert str(bare.summary(blocks="standardized")) == str(mimic.summary(blocks="standardized"))


def test_format_1_keeps_its_conditional_figures(mimic):
    plain = mimic._to_plain()
    as_old = plain | {"extras": {}, "shown": None, "cov_description": ""}
    as_old["fit"] = plain["fit"] | {"converged": True}
    flag = saving.upgraded(as_old, 1)["pooled_standardising"]
    old = lv.LatentResults._from_plain(plain | {"pooled_standardising": flag}, 2)
    old = pickle.loads(pickle.dumps(old))
    loading = mimic.loadings.loc["A3", "A"] * np.sqrt(mimic.cov_re.loc["A", "A"])
    expected = loading / np.hypot(loading, mimic.params["sigma[A3]"])
    assert old.std_loadings.loc["A3", "A"] == pytest.approx(expected)
    assert old.factor_corr.loc["A", "C"] == pytest.approx(mimic.params["corr[A,C]"])
    assert mimic.std_loadings.loc["A3", "A"] != pytest.approx(expected)


def test_format_1_without_rows_has_no_moments_of_covariates(mimic):
    bare = pickle.loads(pickle.dumps(mimic))
    bare.remove_data()
    whole, plain = (one._to_plain() | {"pooled_standardising": True} for one in (mimic, bare))
    layout = {key: plain["kept"]["items"][key] for key in ("items", "rows", "entries")}
    plain["kept"]["items"] = layout
    whole, bare = (lv.LatentResults._from_plain(state, 2) for state in (whole, plain))
    pd.testing.assert_frame_equal(bare.std_loadings, whole.std_loadings)
    with pytest.raises(ValueError, match="Fit the model again"):
        bare.standardized()


def test_levels_are_standardised_apart():
    rng = np.random.default_rng(0)
    school = np.repeat(np.arange(80), rng.integers(3, 12, 80))
    size, x = rng.normal(size=80), rng.normal(size=len(school))
    shared = (rng.normal(size=80) + rng.normal(size=(3, 80)) + size)[:, school]
    y = shared + rng.normal(size=len(school)) + x + rng.normal(size=shared.shape)
    data = pd.DataFrame(y.T, columns=["a", "b", "c"]).assign(school=school, size=size[school], x=x)
    latent = [lv.Latent("B", "school", "a + b + c"), lv.Latent("u", "school", "b")]
    res = gaussian(
        data, {"f": "a + b + c"}, "size", latent=latent, structural="f ~ x", correlated=False
    )
    p = res.params
    factor = 1 + p["path[f,x]"] ** 2 * x.var()
    within = p["loading[f,b]"] ** 2 * factor
    between = np.array([p["loading[B,b]"] * p["sd[B]"], p["sd[u]"], p["b:size"] * size.std()])
    share = within / (within + p["sigma[b]"] ** 2)
    expected = [np.sqrt(share), *between[:2] / np.linalg.norm(between)]
    assert list(res.std_loadings.loc["b"]) == pytest.approx(expected)
    assert [res.communalities["b"], res.rsquared["b"]] == pytest.approx([share, share])
    assert res.rsquared["f"] == pytest.approx(1 - 1 / factor)


def test_long_data_count_covariates_as_wide_data_do(bfi):
    wide = gaussian(bfi, {"N": SCALES["N"]}, "gender", structural="N ~ age")
    long = bfi.reset_index().melt(["index", "age", "gender"], ["N1", "N2", "N3"], "item")
    res = lv.GLLAMM.from_formula(
        "value ~ 0 + item + item:gender",
        long,
        item="item",
        latent=[lv.Latent("N", "index", "0 + item")],
        structural="N ~ age",
    ).fit()
    assert np.allclose(res.standardized().iloc[:, :2], wide.standardized().iloc[:, :2], atol=1e-4)


def test_the_summary_opens_with_the_solution_and_takes_blocks(mimic):
    text = str(mimic.summary())
    titles = ["Standardised loadings", "Standardised paths", "\nLoadings", "Fixed effects"]
    assert sorted(titles, key=text.index) == titles
    assert mimic.summary().tables[2].rows[0][2:4] == ["", ""]
    chosen = str(mimic.summary(blocks=["fixed", "paths"]))
    assert chosen.index("A2:gender") < chosen.index("path[N,A]") and "\nLoadings" not in chosen
    assert "Standardised paths" in str(mimic.summary2())
    assert "path[N,A]" in str(summary_col([mimic]))
    with pytest.raises(ValueError, match="blocks='loading' is not known"):
        mimic.summary(blocks="loading")


def test_format_1_keeps_its_item_parameters(gappy):
    data = gappy.assign(**(gappy[["N1", "N2", "N3"]] > 3))
    res = lv.FactorModel.from_formula(
        "~ 1", data, factors={"N": SCALES["N"]}, family="binomial", structural="N ~ age"
    ).fit()
    old = lv.LatentResults._from_plain(res._to_plain() | {"pooled_standardising": True}, 2)
    slope, intercept = res.params[["loading[N,N1]", "N1:Intercept"]]
    found = old.irt_params().loc["N1", ["discrimination", "difficulty"]]
    assert found.tolist() == pytest.approx([slope, -intercept / slope])


def test_a_mediators_own_error_is_no_part_of_its_icc(gappy):
    res = gaussian(gappy, {"A": SCALES["A"]}, structural=["C1 ~ A", "C2 ~ C1"])
    path, sigma = res.params[["path[C1,A]", "sigma[C1]"]]
    found = res.icc().loc[("C1", "subject"), "estimate"]
    assert found == pytest.approx(path**2 / (path**2 + sigma**2))


def test_a_common_random_intercept_leaves_the_items_their_names(gappy):
    items, data = " + ".join([SCALES["A"], SCALES["N"]]), gappy.assign(s=np.arange(len(gappy)) % 30)
    data[["A2", "A3", "A4", "N1", "N2", "N3"]] += np.sin(data[["s"]].to_numpy())
    res = lv.FactorModel.from_formula(
        f"{items} ~ 1", data, factors=2, family="gaussian", latent=[lv.Latent("B", groups="s")]
    ).fit()
    assert list(res.std_loadings.index) == items.split(" + ")
