"""Exploratory fits under rotation."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from statsmodels.tools.sm_exceptions import ConvergenceWarning

import lvmodels as lv
from lvmodels.factor.rotated import rotated_alike, rotated_values


@pytest.fixture(scope="module")
def oblimin(varimax):
    return varimax.rotate("oblimin")


@pytest.mark.parametrize("number", range(6))
def test_estimates_and_errors_match_r(varimax, peers, number):
    theirs = peers["exploratory"][number]
    res = varimax.rotate(theirs["method"], normalize=theirs["normalize"])
    signed = np.linalg.lstsq(theirs["loadings"], res.loadings, rcond=None)[0].round()
    order = np.abs(signed)
    assert res.loadings.to_numpy() == pytest.approx(theirs["loadings"] @ signed, abs=2e-4)
    assert res.std_loadings.to_numpy() == pytest.approx(theirs["std_loadings"] @ signed, abs=2e-4)
    assert res.factor_corr.to_numpy() == pytest.approx(signed.T @ theirs["corr"] @ signed, abs=2e-4)

    errors = [
        [res.bse[f"loading[{f},{item}]"] for f in res.loadings] for item in res.loadings.index
    ]
    assert np.array(errors) == pytest.approx(theirs["loadings_se"] @ order, rel=3e-3)
    std_errors = theirs["std_loadings_se"] @ order
    assert res.std_loadings_se.to_numpy() == pytest.approx(std_errors, rel=3e-3)
    corr_errors = (order.T @ theirs["corr_se"] @ order)[np.triu_indices(3, 1)]
    assert list(res.bse.filter(like="corr")) == pytest.approx(
        corr_errors[corr_errors > 1e-6], rel=3e-3
    )


def test_the_default_matches_lavaans_varimax(varimax, oblimin, peers):
    theirs = peers["varimax"]
    order = np.abs(np.linalg.lstsq(theirs["loadings"], varimax.loadings, rcond=None)[0].round())
    errors = theirs["std_loadings_se"] @ order
    assert varimax.std_loadings_se.to_numpy() == pytest.approx(errors, rel=3e-3)
    for res in (varimax, oblimin):
        assert list(res.communalities) == pytest.approx(theirs["communalities"], abs=2e-4)
        assert list(res.unique_variances) == pytest.approx(theirs["unique_variances"], abs=5e-4)


@pytest.mark.parametrize("method", ["none", "equamax", "promax", "geomin"])
def test_rotated_params_give_the_same_model(varimax, method):
    res, model = varimax.rotate(method), varimax.model
    assert len(res.params) == 45 + 3 * (method in ("promax", "geomin"))
    assert (res.llf, res.k_params) == (varimax.llf, 42)
    assert model.loglike(res.params) == pytest.approx(res.llf, abs=1e-6)
    assert res.model.loglike(res.params.to_numpy()) == pytest.approx(res.llf, abs=1e-6)
    assert np.linalg.matrix_rank(res.cov_params(), tol=1e-10) == 42
    unrotated = varimax.rotate("none").loadings
    assert (unrotated @ res.rotation_matrix).to_numpy() == pytest.approx(res.loadings.to_numpy())


def test_the_score_is_by_the_oblique_params(oblimin):
    model, params = oblimin.model, oblimin.params.to_numpy() + 0.02
    step = 1e-5 * np.random.default_rng(0).normal(size=len(params))
    change = model.loglike(params + step) - model.loglike(params - step)
    assert model.score(params) @ step == pytest.approx(change / 2, rel=1e-5)


def test_oblique_params_start_a_fit(oblimin):
    again = oblimin.model.fit(oblimin.params, rotation="oblimin")
    assert again.mle_retvals["iterations"] <= 1
    assert again.params.to_numpy() == pytest.approx(oblimin.params.to_numpy(), abs=1e-4)


def test_a_rotation_does_not_depend_on_the_one_before(varimax, oblimin):
    assert oblimin.rotate("varimax").params.equals(varimax.params)


def test_fit_takes_the_options_of_a_rotation(varimax):
    res = varimax.model.fit(rotation={"method": "promax", "power": 2})
    assert res.params.equals(varimax.rotate("promax", power=2).params)


def test_scores_turn_with_the_loadings(varimax, oblimin):
    common = [(res.latent_scores().mean @ res.loadings.T).to_numpy() for res in (varimax, oblimin)]
    assert common[1] == pytest.approx(common[0], abs=1e-8)


def test_paths_turn_with_the_factors(bfi_model):
    res = bfi_model(structural=[f"F{number} ~ age + gender" for number in (1, 2, 3)]).fit()
    oblique = res.rotate("promax")

    def effects(res):
        return (res.loadings @ [res.params[f"path[{f},age]"] for f in res.loadings]).to_numpy()

    assert effects(oblique) == pytest.approx(effects(res))
    assert res.model.loglike(res.params) == pytest.approx(res.llf, abs=1e-6)
    assert res.model.loglike(oblique.params) == pytest.approx(res.llf, abs=1e-6)


def test_a_target_is_read_by_its_labels(varimax, oblimin):
    wanted = oblimin.std_loadings * [1, -1, 1]
    res = varimax.rotate("target", target=wanted.iloc[::-1, ::-1], oblique=True)
    assert res.std_loadings.to_numpy() == pytest.approx(wanted.to_numpy(), abs=1e-7)
    assert res.params["corr[F1,F2]"] == pytest.approx(-oblimin.params["corr[F1,F2]"])


def test_an_undetermined_rotation_has_no_standard_errors(varimax):
    target = pd.DataFrame({"F1": {"A2": 0, "A3": 0}, "F2": np.nan, "F3": np.nan})
    with pytest.warns(ConvergenceWarning, match="Specify more of the target") as caught:
        res = varimax.rotate("target", target=target)
    assert caught[0].filename == __file__
    assert res.bse.filter(like="loading").isna().all() and res.bse_fe.notna().all()
    assert "equally good" in " ".join(str(res.summary()).split())


def test_an_item_that_everyone_passes_does_not_steer_the_rotation():
    rng, items = np.random.default_rng(0), list("abcdefgh")
    responses = rng.normal(size=(1000, 2)).repeat(4, axis=1) + rng.logistic(size=(1000, 8))
    answers = pd.DataFrame(responses > 0, columns=items).assign(easy=1)

    def fit(items):
        return lv.FactorModel.from_formula(
            "~ 1", answers, items=items, factors=2, family="binomial"
        ).fit(rotation="promax", starts=1)

    with warnings.catch_warnings(action="ignore", category=lv.IdentificationWarning):
        res = fit(["easy", *items])
    without = fit(items)
    names = without.params.index
    assert ((res.params[names] - without.params).abs() < 0.05 * without.bse).all()
    assert res.bse[names].to_numpy() == pytest.approx(without.bse.to_numpy(), rel=0.02)
    assert "ignores the undetermined loadings of easy" in str(res.summary())


def test_another_fit_is_matched_to_the_same_factors(varimax, oblimin):
    flipped = varimax.rotate("target", target=oblimin.std_loadings.to_numpy()[:, ::-1] * -1)
    for res in (varimax, oblimin, flipped):
        estimate = res._estimate
        alike = rotated_alike(estimate, flipped._estimate.values)
        assert alike == pytest.approx(estimate.values, abs=1e-7)
        (turned,) = rotated_values(estimate, estimate.maximum.values[None])
        assert turned == pytest.approx(estimate.values)


def test_the_summary_names_the_rotation_and_the_standardisation(oblimin):
    text = " ".join(str(oblimin.summary()).split())
    assert "oblimin (oblique, gamma 0)" in text and "corr[F1,F2]" in text
    assert "SD of the latent response" in text
    row = [
        *oblimin.std_loadings.loc["N2"],
        oblimin.communalities["N2"],
        oblimin.unique_variances["N2"],
    ]
    assert "N2 " + " ".join(f"{figure:.3f}" for figure in row) in text


@pytest.mark.parametrize("remove_data", [False, True])
def test_a_rotation_is_saved(varimax, tmp_path, remove_data):
    res = varimax.model.fit(rotation="oblimin")
    std_loadings, irt = res.std_loadings, res.irt_params()
    res.save(str(tmp_path / "fit.pkl"), remove_data=remove_data)
    loaded = sm.load(str(tmp_path / "fit.pkl"))
    assert loaded.std_loadings.equals(std_loadings) and loaded.irt_params().equals(irt)
    assert loaded.rotate("varimax").params.equals(varimax.params)


def test_compare_factors(varimax):
    table = varimax.model.compare_factors([1, 2, 3])
    assert list(table.index) == [1, 2, 3] and list(table["k_params"]) == [27, 35, 42]
    assert table.loc[3, "llf"] == pytest.approx(varimax.llf) and table["bic"].idxmin() == 3


def test_one_factor_needs_no_rotation(binary):
    assert binary.rotate("promax").params.equals(binary.params)
    assert binary.rotation_matrix.to_numpy().tolist() == [[1]]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda res: res.model.fit(rotation="varymax"), "'varymax' is not known"),
        (lambda res: res.rotate("target", target=np.zeros((9, 2))), r"\(9, 2\).*3 factors"),
        (lambda res: res.rotate("target", target=res.loadings.rename({"A2": "B2"})), "'B2'"),
        (lambda res: res.rotate("target", target=[["a"]]), "table of numbers"),
        (lambda res: res.model.compare_factors(3), r"\[1, 2, 3\]"),
        (lambda res: res.model.compare_factors([1, 8]), "8"),
        (lambda res: res.model.loglike([*res.params, 0.9, 0.9, -0.9]), "positive definite"),
    ],
)
def test_bad_requests_are_explained(varimax, call, message):
    with pytest.raises(ValueError, match=message):
        call(varimax)


def test_confirmatory_factors_are_not_rotated(bfi_model):
    model = bfi_model(factors={"a": "A2 + A3 + A4", "b": "C1 + C2 + C3 + N1 + N2 + N3"})
    for call in (lambda: model.fit(rotation="promax"), lambda: model.compare_factors([1, 2])):
        with pytest.raises(ValueError, match="needs exploratory factors"):
            call()
