"""The check that follows every fit."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from identification_cases import (
    SOUND,
    UNDERIDENTIFIED,
    WITHOUT_ESTIMATE,
    answers,
    classes,
    clustered,
    factor,
    mixed,
    rare_dummy,
    wide,
)
from identification_rates import GROUPS, trial

import lvmodels as lv
from lvmodels.diagnostics.identification.rank import may_lack_rank
from lvmodels.diagnostics.identification.separation import may_separate

SLOW = ("classes", "mass points", "a class with", "exploratory, binomial", "cluster's dummy")


@pytest.mark.parametrize(
    "expected, case",
    [(e, c) for e, cases in GROUPS.items() for c in cases if not any(s in c for s in SLOW)][::3],
)
def test_each_kind_of_model_gets_its_verdict_and_a_cure(expected, case):
    outcome = trial(expected, case, 100, seed=0)
    assert outcome["alarms"] == (expected != "identified")
    assert not (outcome["misses"] or outcome["failed remedies"] or outcome["wrong rank"])


def test_the_published_condition_numbers(influenza, alarmed):
    """Rabe-Hesketh and Skrondal (2001), section 3.2 and Tables 1 and 2."""
    rule = {"integration": "hermite", "points": 20}
    free = alarmed(influenza("logit").fit, r"the data give sd\[y1\] no upper limit", **rule)
    report = free.identification()
    assert (report.status, report.rank) == ("empirically underidentified", 7)
    assert report.condition_number == pytest.approx(179.5, rel=0.01)
    assert report.param_corr.loc["sd[y1]", "corr[y1,y2]"] == pytest.approx(-0.942, abs=0.005)
    assert free.bse["sd[y1]"] == pytest.approx(7.99, rel=0.02)
    cured = free.model.constrain(report.remedy).fit(**rule)
    assert cured.identification().condition_number == pytest.approx(5.2, abs=0.06)
    assert cured.llf == pytest.approx(free.llf, abs=1e-4)


@pytest.mark.parametrize(
    "link, words", [("logit", r"sd\[y1\] no upper limit"), ("probit", "rank is 6 for 7")]
)
def test_the_default_influenza_fits(influenza, alarmed, link, words):
    results = alarmed(influenza(link).fit, words)
    assert "underidentified" in str(results.summary())
    assert results.identification().remedy[0] in str(results.identification().summary())


def test_eigenvalues_are_those_of_the_printed_information(rng):
    results = mixed(rng, 40, "gaussian", "y ~ x + (1 + x | g)", slope=0.6).fit(reml=False)
    expected = np.linalg.eigvalsh(results.model.information(results.params))[::-1]
    assert results.identification().eigenvalues == pytest.approx(expected, rel=1e-4)


def test_identified_parameters_keep_the_errors_of_least_squares(rng, alarmed):
    data = clustered(rng, 200, "gaussian", rows=1)
    results = alarmed(lv.GLLAMM.from_formula("y ~ year + (1 | g)", data).fit, "rank is 3 for 4")
    expected = sm.OLS.from_formula("y ~ year", data).fit().bse
    assert list(results.bse[:2]) == pytest.approx(list(expected), rel=1e-4)
    assert results.bse[2:].isna().all()
    report = results.identification()
    assert report.flat_parameters == ["sd[g:Intercept]", "sigma"]
    assert (report.eigenvalues[-1], report.condition_number) == (0, np.inf)


@pytest.mark.parametrize("family", ["binomial", "poisson", "ordinal"])
def test_separated_rows_leave_the_errors_of_a_fit_without_them(family, alarmed):
    model = rare_dummy(np.random.default_rng(0), 60, family)
    results = alarmed(model.fit, "separation.* no limit to rare")
    data = clustered(np.random.default_rng(0), 60, family)
    data = data.drop(data.index[data.y == 0][:2])
    without = lv.GLLAMM.from_formula("y ~ year + (1 | g)", data, family=family).fit()
    assert np.isnan(results.bse["rare"])
    assert list(results.bse.drop("rare")) == pytest.approx(list(without.bse), rel=0.005)


def test_one_separated_row_among_very_many(rng, alarmed):
    data = clustered(rng, 10_000, "binomial", rows=10).assign(rare=lambda d: 1 * (d.index == 0))
    alarmed(lv.GLLAMM.from_formula("y ~ x + rare + (1 | g)", data, family="binomial").fit, "rare")


@pytest.mark.parametrize("factors", [1, 2])
def test_an_item_that_everyone_passes_is_the_only_one_named(rng, alarmed, factors):
    data, _ = answers(rng, 500, "binomial", [4, 4])
    model = wide(lv.FactorModel, data.assign(y3=1), factors=factors, family="binomial")
    results = alarmed(model.fit, "y3:Intercept")
    named = results.identification().flat_parameters
    assert named == [name for name in results.params.index if "y3" in name]
    assert results.bse[named].isna().all()
    assert (results.bse_fe.drop("y3:Intercept") < 1).all()


def test_an_anchor_that_everyone_passes_leaves_the_scale_undetermined(rng, alarmed):
    data, factors = answers(rng, 500, "binomial", [5])
    options = {"factors": factors, "family": "binomial", "identify": "first"}
    results = alarmed(wide(lv.FactorModel, data.assign(y1=1), **options).fit, "y1:Intercept")
    assert np.isnan(results.bse[["sd[f0]", "loading[f0,y2]"]]).all()
    assert results.bse_fe.drop("y1:Intercept").notna().all()
    cured = results.model.constrain(results.identification().remedy).fit()
    assert cured.llf == pytest.approx(results.llf, abs=0.01)


def test_separation_by_a_structural_covariate(rng, alarmed):
    data, factors = answers(rng, 400, "binomial", [4])
    data["w"] = 1 * data.index.isin(data.index[data.sum(axis=1) == 0][:3])
    model = lv.FactorModel.from_formula(
        "y1 + y2 + y3 + y4 ~ 1", data, factors=factors, family="binomial", structural="f0 ~ w"
    )
    assert alarmed(model.fit, "separation").identification().flat_parameters == ["path[f0,w]"]


def test_a_class_probability_of_zero_is_a_boundary_estimate():
    results = classes(np.random.default_rng(0), 100, items=5, fitted=2, chance=0).fit(starts=2)
    (name,) = results.on_boundary
    assert results.params[name] < -8
    assert list(results.bse.index[results.bse.isna()]) == [name]
    assert results.identification().status == "identified"


def test_too_many_classes(rng, alarmed):
    alarmed(classes(rng, 100, items=4, fitted=3).fit, "rank is 13 for 14.*Fewer classes", starts=1)


def test_a_variable_that_does_not_vary_has_no_correlation():
    """Every cluster holds the same rows."""
    data = pd.DataFrame({"x": [-1, 0, 1, 2] * 20, "y": [0.3, -0.4, 1.9, 1.1] * 20})
    results = lv.GLLAMM.from_formula("y ~ x + (1 + x | g)", data.assign(g=data.index // 4)).fit()
    assert results.identification().status == "identified"
    assert np.isnan(results.bse["corr[g:Intercept,g:x]"])
    assert results.bse[["Intercept", "x", "sigma"]].notna().all()


@pytest.mark.parametrize("seed", range(3))
def test_one_logit_row_in_each_cluster_is_flat_wherever_the_estimate_lands(seed, alarmed):
    model = mixed(np.random.default_rng(seed), 300, "binomial", rows=1)
    assert alarmed(model.fit, r"empirically.*sd\[g:Intercept\]").identification().rank == 3


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_very_sharp_direction_makes_no_other_flat(rng, family):
    g, x = np.repeat(np.arange(20), 500), rng.normal(size=10_000)
    eta = x + rng.normal(size=20)[g]
    y = eta + 1e-4 * rng.normal(size=len(g))
    y = y if family == "gaussian" else rng.poisson(np.exp(12 + eta))
    data = pd.DataFrame({"y": y, "x": x, "g": g})
    results = lv.GLLAMM.from_formula("y ~ x + (1 | g)", data, family=family).fit()
    expected = results.params["sd[g:Intercept]"] / np.sqrt(20)
    assert results.bse["Intercept"] == pytest.approx(expected, rel=0.01)


def test_a_few_clusters_give_wide_intervals_and_no_alarm(rng):
    assert mixed(rng, 3, "binomial", rows=20, sd=3).fit().identification().status == "identified"


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_an_anchor_that_hardly_loads_is_no_alarm(rng, family):
    data, factors = answers(rng, 400, family, [5])
    data["y1"] = rng.permutation(data.y1)
    model = wide(lv.FactorModel, data, factors=factors, family=family, identify="first")
    assert model.fit().identification().status == "identified"


def test_an_uncentred_attribute_of_alternatives_is_no_alarm(rng):
    data = pd.DataFrame({"set": np.arange(900) // 3, "price": rng.normal(size=900)})
    utility = rng.gumbel(size=900) - data.price
    data = data.assign(y=utility == utility.groupby(data.set).transform("max"))
    data["price"] += 2000
    results = lv.GLLAMM.from_formula("y ~ 0 + price", data, family="choice", choice_set="set").fit()
    assert results.params["price"] == pytest.approx(-1, abs=3 * results.bse["price"])


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_scale_of_sampling_weights_changes_nothing(rng, scale, alarmed):
    data = clustered(rng, 50, "binomial").assign(w=lambda d: 1 + d.g % 3)

    def model(rows, scale):
        return lv.GLLAMM.from_formula(
            "y ~ x + (1 | g)",
            rows.assign(w=rows.w * scale),
            family="binomial",
            link="probit",
            sampling_weights={"g": "w"},
        )

    plain, scaled = (model(data, one).fit().identification() for one in (1, scale))
    assert scaled.eigenvalues == pytest.approx(plain.eigenvalues, rel=1e-6)
    alarmed(model(data[data.t == 0], scale).fit, "rank is 2 for 3")


@pytest.mark.parametrize(
    "method, options",
    [
        ("fit", {"integration": "laplace"}),
        ("fit", {"integration": "hermite", "points": 3}),
        ("fit", {"maxiter": 0}),
        ("fit_mcem", {"rng": 0}),
    ],
)
def test_a_rough_method_neither_hides_nor_invents_a_fault(rng, alarmed, method, options):
    model = UNDERIDENTIFIED["one row in each cluster, probit"](rng, 300)
    if method == "fit_mcem":
        model = factor(rng, 100, "binomial", [2])
    assert alarmed(getattr(model, method), "Its rank", **options).bse.isna().any()
    if "maxiter" not in options:
        sound = getattr(factor(rng, 100, "binomial", [5]), method)(**options)
        assert sound.identification().status == "identified"


@pytest.mark.parametrize("remove_data", [False, True])
def test_the_report_survives_saving(rng, alarmed, tmp_path, remove_data):
    results = alarmed(WITHOUT_ESTIMATE["an item that everyone passes"](rng, 50).fit, "separation")
    results.save(tmp_path / "results.pkl", remove_data=remove_data)
    loaded = sm.load(tmp_path / "results.pkl")
    assert str(loaded.identification().summary()) == str(results.identification().summary())


def test_a_sound_fit_runs_no_costly_check(rng):
    for case in "one factor, binomial", "random intercept, ordinal", "exploratory, gaussian":
        results = SOUND[case](rng, 100).fit()
        problem, fit = results._estimate.model_design.problem, results._estimate.maximum
        assert not may_lack_rank(problem, fit, fit.information)
        assert not may_separate(problem, fit, fit.information)
        report = results.identification()
        assert len(report.eigenvalues) == report.rank == report.k_params


def test_a_fault_is_reported_once(alarmed):
    model = SOUND["one factor, binomial"](np.random.default_rng([5, 10]), 10)
    remedy = alarmed(model.fit, "no upper limit").identification().remedy
    assert len(remedy) == len(set(remedy)) > 0


def binomial_normal(**options):
    flu = lv.datasets.load_influenza()
    return lv.BinomialNormalModel.from_formula(
        "y1 + y2 + y3 + y4 ~ 1", flu, freq_weights="count", **options
    )


def test_no_parameter_of_the_unstructured_probit_model_is_identified():
    model = binomial_normal(link="probit")
    assert model.identification().flat_parameters == list(model.param_table.index)


def test_a_ridge_is_not_mistaken_for_an_error_of_integration(alarmed):
    pairs = [f"corr[y{a},y{b}]" for a in range(1, 5) for b in range(a + 1, 5)]
    constraints = ["sd[y1] = sd[y2] = sd[y3] = sd[y4]", " = ".join(pairs)]
    results = alarmed(binomial_normal(link="probit", constraints=constraints).fit, "rank is 5")
    assert results.integration.accurate


def test_the_unstructured_logit_model_climbs_clear_of_singular_correlations(alarmed):
    results = alarmed(binomial_normal().fit, "no upper limit")
    assert results.integration.accurate
    assert results.llf == pytest.approx(-447.333, abs=0.01)  # the probit model's, its limit
