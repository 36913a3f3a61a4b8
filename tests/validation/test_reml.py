"""REML, degrees of freedom and the intervals of small SDs, against R and dense algebra."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import lvmodels as lv
from lvmodels.inference import small_sds
from lvmodels.inference.profile import Profiler
from lvmodels.inference.wald import critical_value, delta_of_values

R = json.loads((Path(__file__).parents[1] / "reference" / "reml.json").read_text())
FRAME = pd.DataFrame(R["frame"])
THREE_LEVELS = "y ~ arm + size + x + (1 | school) + (x | room)"
ON_THE_BOUNDARY = "flat ~ arm + size + x + (1 | room)"


def model(formula, data=FRAME, **options):
    return lv.GLLAMM.from_formula(formula, data, **options)


def assert_same(first, second):
    assert first.llf_restricted == pytest.approx(second.llf_restricted, abs=1e-6)
    assert first.llf == pytest.approx(second.llf, abs=1e-6)
    columns = ["estimate", "std err", "df"]
    np.testing.assert_allclose(
        first.summary_frame()[columns], second.summary_frame()[columns], 1e-4
    )


@pytest.mark.parametrize("ddf", ["satterthwaite", "kenward-roger"])
@pytest.mark.parametrize("formula", R["fits"])
def test_fits_and_tests_are_those_of_lmertest_and_pbkrtest(formula, ddf):
    expected, res = R["fits"][formula], model(formula).fit(ddf=ddf)
    assert res.reml and bool(res.on_boundary) == expected["singular"]
    assert res.llf == pytest.approx(expected["llf"], abs=1e-5)
    assert res.llf_restricted == pytest.approx(expected["llf_restricted"], abs=1e-5)
    np.testing.assert_allclose(res.fe_params, expected["fixed"], atol=1e-4)
    assert res.params["sigma"] == pytest.approx(expected["sigma"], rel=1e-4)
    np.testing.assert_allclose(res.bse_fe, expected[ddf]["se"], 1e-3)
    np.testing.assert_allclose(res.df_denom[:4], expected[ddf]["df"], 2e-3)
    slopes = np.eye(len(res.params))[:, 1:4]
    df, scale = delta_of_values(res._estimate).joint_reference(slopes)
    chi2 = res.params[1:4] @ np.linalg.solve(res.cov_params(slopes.T), res.params[1:4])
    np.testing.assert_allclose([scale * chi2 / 3, df], expected[ddf]["joint"], 2e-3)


def test_satterthwaite_under_maximum_likelihood_is_lmertests():
    res = model(THREE_LEVELS).fit(reml=False)
    assert not res.reml and np.isnan(res.llf_restricted)
    np.testing.assert_allclose(res.df_denom[:4], R["fits"][THREE_LEVELS]["ml_df"], 2e-3)


def test_between_within_is_nlmes_but_for_the_intercept():
    res = model("y ~ arm * size + x + (1 | school) + (1 | room)").fit(ddf="between-within")
    expected = {name: df for name, df in R["nlme"].items() if name != "(Intercept)"}
    assert res.df_denom[list(expected)].to_dict() == expected
    assert res.df_denom["Intercept"] == expected["arm"] and np.isinf(res.df_denom["sigma"])
    assert res.t_test("size + x = 0").df_denom == expected["size"]


def test_a_random_slope_and_its_cross_level_interaction_count_as_between():
    data = FRAME.assign(high=FRAME.y > 0)
    res = model("high ~ arm * x + flat + (x | room)", data, family="binomial").fit()
    assert res.df_denom[["arm", "x", "arm:x", "flat"]].tolist() == [21] * 3 + [len(data) - 26]


@pytest.mark.parametrize("rows", [len(FRAME), 1600])  # many rows take sufficient statistics
@pytest.mark.parametrize("level", [None, "room", "school"])
def test_frequencies_are_copies(level, rows):
    data = FRAME.iloc[np.arange(rows) % len(FRAME)].reset_index(drop=True)
    data["w"] = 1 + (data[level] if level else data.index) % 3
    copies = data.loc[data.index.repeat(data.w)]
    copy = copies.groupby(level=0).cumcount() * 100
    renamed = {None: [], "room": ["room"], "school": ["room", "school"]}[level]
    copies = copies.assign(**{name: copies[name] + copy for name in renamed})
    expected = model(THREE_LEVELS, copies, scale="arm").fit(ddf="kenward-roger")
    weighted = model(THREE_LEVELS, data, scale="arm", freq_weights={level: "w"})
    assert_same(weighted.fit(ddf="kenward-roger"), expected)


def dense_criterion(design, y, covariance):
    precision = np.linalg.inv(covariance)
    information = design.T @ precision @ design
    residual = y - design @ np.linalg.solve(information, design.T @ precision @ y)
    loglike = stats.multivariate_normal(cov=covariance).logpdf(residual)
    return loglike - np.linalg.slogdet(information / (2 * np.pi))[1] / 2, np.linalg.inv(information)


def test_scale_and_constraints_against_dense_algebra():
    res = model("y ~ arm + size + x + (1 | room)", scale="size", constraints="arm = x").fit()
    design = np.column_stack([np.ones(len(FRAME)), FRAME.arm + FRAME.x, FRAME["size"]])
    same = np.equal.outer(*[FRAME.room.to_numpy()] * 2)

    def at(p):
        variances = p[1] ** 2 * np.exp(2 * p[2] * FRAME["size"])
        return dense_criterion(design, FRAME.y, p[0] ** 2 * same + np.diag(variances))

    best = optimize.minimize(lambda p: -at(p)[0], [1, 1, 0])
    assert res.llf_restricted == pytest.approx(-best.fun, abs=1e-6)
    own = res.params[["sd[room:Intercept]", "sigma", "scale[size]"]].to_numpy()
    steps = 1e-4 * np.eye(3)
    hessian = [
        [sum(s * t * at(own + s * a + t * b)[0] for s in (1, -1) for t in (1, -1)) for a in steps]
        for b in steps
    ]
    slope = np.array([at(own + a)[1][1, 1] - at(own - a)[1][1, 1] for a in steps])
    variance = at(own)[1][1, 1]
    assert res.bse["x"] ** 2 == pytest.approx(variance, rel=1e-5)
    df = -2 * variance**2 / (slope @ np.linalg.solve(hessian, slope))
    assert res.df_denom["x"] == pytest.approx(df, rel=1e-3)


def test_two_items_with_their_own_means_and_sds_give_welchs_test():
    data = FRAME.assign(item=np.where(FRAME.index < 12, "a", "b"))
    res = model("y ~ item", data, item="item", family={"a": "gaussian", "b": "gaussian"}).fit()
    welch = stats.ttest_ind(data.y[12:], data.y[:12], equal_var=False)
    assert res.pvalues["item[T.b]"] == pytest.approx(welch.pvalue, rel=1e-4)


def test_the_origin_and_units_of_a_covariate_do_not_matter():
    near, far = (
        model(THREE_LEVELS, FRAME.assign(x=x)).fit(ddf="kenward-roger")
        for x in (FRAME.x, 1e6 + 1e3 * FRAME.x)
    )
    assert far.llf_restricted == pytest.approx(near.llf_restricted - np.log(1e3), abs=1e-6)
    assert far.pvalues["x"] == pytest.approx(near.pvalues["x"], rel=1e-3)


@pytest.mark.parametrize("sigma", [1, 1e-6])
def test_a_balanced_trial_has_its_exact_degrees_of_freedom(sigma):
    rng, g = np.random.default_rng(0), np.arange(60) // 6
    data = pd.DataFrame({"g": g, "arm": g % 2, "time": np.arange(60) % 6})
    data["y"] = data.time + 3 * rng.normal(size=10)[g] + sigma * rng.normal(size=60)
    res = model("y ~ arm + time + (1 | g)", data).fit()
    np.testing.assert_allclose(res.df_denom[["arm", "time"]], [8, 49], 1e-2)


def test_fixed_effects_that_absorb_a_random_one_are_named():
    with pytest.warns(lv.IdentificationWarning, match=r"sd\[school:Intercept\]"):
        res = model("y ~ C(school) + x + (1 | school)").fit()
    assert np.isnan(res.bse["sd[school:Intercept]"])


@pytest.mark.parametrize("alpha", [0.5, 0.05, 1e-4])
def test_many_quantiles_of_t_are_interpolated_closely(alpha):
    df = np.geomspace(1, 1e6, 3000)
    np.testing.assert_allclose(critical_value(alpha, df), stats.t.isf(alpha / 2, df), 1e-8)


def test_a_profile_of_a_fixed_effect_keeps_its_column():
    res = model("y ~ size + x").fit()
    values, df = np.array([0, 0.5, res.params["x"] + 1e-3]), len(FRAME) - 3
    t = (values - res.params["x"]) / res.bse["x"]
    np.testing.assert_allclose(res.profile("x", values).table.lr, df * np.log1p(t**2 / df), 1e-3)


def test_refits_keep_the_criterion_and_tests_of_likelihoods_do_not():
    formula = "y ~ arm + x + (1 | school)"
    res, smaller = model(formula).fit(), model("y ~ x + (1 | school)")
    without = model(formula, FRAME[FRAME.school > 0]).fit()
    changes = res.get_influence("refit").d_params
    np.testing.assert_allclose(changes.iloc[0], res.params - without.params, atol=1e-4)
    by_reml = res.bootstrap_lr_test(smaller.fit(), 3, rng=0)
    by_ml = model(formula).fit(reml=False).bootstrap_lr_test(smaller.fit(reml=False), 3, rng=0)
    np.testing.assert_allclose(by_reml.replicates, by_ml.replicates, atol=1e-5)


@pytest.mark.parametrize(
    "formula, family",
    [
        (ON_THE_BOUNDARY, "gaussian"),
        ("y ~ x + (1 | school) + (1 | room)", "gaussian"),
        ("I(flat > 0) ~ x + (1 | school)", "binomial"),
    ],
)
def test_an_sd_reaches_zero_when_its_profile_does(formula, family):
    res = model(formula, family=family).fit()
    names = [name for name in res.params.index if name.startswith("sd[")]
    profiles = {name: res.profile(name).conf_int() for name in names}
    assert any(limits[0] == 0 for limits in profiles.values())
    for name, limits in profiles.items():
        found = res.conf_int().loc[name]
        assert (found[0] == 0) == (limits[0] == 0)
        assert limits[0] > 0 or found[1] == pytest.approx(limits[1], rel=0.03)
        variance = res.variances.loc["var" + name[2:], ["ci_lower", "ci_upper"]]
        np.testing.assert_allclose(variance, found**2)


def test_a_small_sds_limit_follows_its_profile_at_other_levels():
    res, name = model("flat ~ x + (1 | school)").fit(), "sd[school:Intercept]"
    for alpha in 0.2, 0.01, 0.001:
        exact = res.profile(name).conf_int(alpha)[1]
        assert res.conf_int(alpha).loc[name, 1] == pytest.approx(exact, rel=0.08)


def test_an_sd_of_zero_has_a_limit_without_any_refit():
    res, name = model(ON_THE_BOUNDARY).fit(), "sd[room:Intercept]"
    ((_, sds, _),) = small_sds.sd_profiles(res._estimate, budget=()).values()
    assert sds[-1] == pytest.approx(res.profile(name).conf_int()[1], rel=0.2)


def test_beside_a_tiny_sigma_the_degrees_of_freedom_are_right_or_refused():
    rng, g = np.random.default_rng(0), np.arange(72) // 6
    x, errors = rng.normal(size=(2, 72))
    data = pd.DataFrame({"g": g, "arm": g % 2, "x": x, "u": rng.normal(size=12)[g]})
    stiff = model("y ~ arm + x + (1 | g)", data.assign(y=data.u + x + 1e-8 * errors))
    np.testing.assert_allclose(stiff.fit().df_denom[["arm", "x"]], [10, 59], 1e-3)
    with pytest.raises(ValueError, match="satterthwaite"):
        stiff.fit(ddf="kenward-roger")
    steep = model("y ~ arm + g + (1 | g)", data.assign(y=data.u + 1e7 * g + errors))
    assert steep.fit(ddf="kenward-roger").df_denom["arm"] == pytest.approx(9, rel=1e-3)


@pytest.mark.parametrize("ddf", ["satterthwaite", "kenward-roger", "between-within"])
def test_everything_survives_saving_without_the_data(ddf):
    res, light = (model(ON_THE_BOUNDARY).fit(ddf=ddf) for _ in range(2))
    light.remove_data()
    loaded = pickle.loads(pickle.dumps(light))
    assert (loaded.llf, loaded.llf_restricted) == (res.llf, res.llf_restricted)
    pd.testing.assert_frame_equal(loaded.summary_frame(0.1), res.summary_frame(0.1))
    new = FRAME.head(3)
    pd.testing.assert_frame_equal(*(r.get_prediction(new).summary_frame() for r in (loaded, res)))


@pytest.mark.parametrize(
    "options, arguments, message",
    [
        ({"sampling_weights": {"room": "w"}}, {"reml": True}, "sampling weights"),
        ({"mass_points": {"room": 2}}, {"reml": True}, "mass points"),
        ({"family": "poisson"}, {"ddf": "satterthwaite"}, "poisson"),
        ({"constraints": "x = sigma"}, {"reml": True}, "tie a fixed effect"),
        ({}, {"reml": False, "ddf": "kenward-roger"}, "needs REML"),
        ({}, {"cov_type": "robust", "ddf": "kenward-roger"}, "cov_type"),
        ({}, {"use_t": False, "ddf": "satterthwaite"}, "contradicts"),
        ({}, {"ddf": "residual"}, "residual"),
        ({}, {"method": "lbfgs"}, "Newton"),
        ({}, {"REML": False}, "reml="),
        ({}, {"reml": "yes"}, "True, False or None"),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_reason(options, arguments, message):
    data = FRAME.assign(y=FRAME.y.abs().round(), w=1 + FRAME.room % 2)
    with pytest.raises(ValueError, match=message):
        model("y ~ x + (1 | room)", data, **options).fit(**arguments)


def test_a_profile_leaves_a_lower_maximum_that_a_long_step_led_to(monkeypatch):
    res = model(ON_THE_BOUNDARY).fit()
    expected, at = res.profile("x", n_jobs=1).conf_int(), Profiler.at
    trap = res.params["x"] + 1.5 * res.bse["x"]
    trapped = []

    def misled(self, value, known):
        point = at(self, value, known)
        if value > trap and not trapped:
            trapped.append(value)
            return point._replace(criterion=point.criterion - 5)
        return point

    monkeypatch.setattr(Profiler, "at", misled)
    assert list(res.profile("x", n_jobs=1).conf_int()) == pytest.approx(list(expected), abs=1e-3)
    assert trapped
