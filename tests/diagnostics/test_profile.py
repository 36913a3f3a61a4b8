import numpy as np
import pandas as pd
import pytest
from joblib import parallel_config
from matplotlib.figure import Figure
from scipy.stats import chi2
from statsmodels.tools.sm_exceptions import ConvergenceWarning

import lvmodels as lv

CUTOFF = chi2.ppf(0.95, 1)


@pytest.fixture(scope="module")
def noise():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(60) // 5, "x": rng.normal(size=60)})
    return data.assign(y=rng.normal(size=60))


@pytest.mark.parametrize("unit", [1, 1e-6, 1e6])
def test_a_mean_has_the_interval_of_its_closed_form(noise, unit):
    y = noise.y * unit
    model = lv.GLLAMM.from_formula("y ~ 1", noise.assign(y=y))
    profile = model.fit(reml=False).profile("Intercept")
    expected = 60 * np.log1p((profile.table["value"] - y.mean()) ** 2 / y.var(ddof=0))
    np.testing.assert_allclose(profile.table["lr"], expected, atol=1e-6)
    for alpha in 0.05, 1e-4:
        reach = y.std(ddof=0) * np.sqrt(np.expm1(chi2.isf(alpha, 1) / 60))
        assert list(profile.conf_int(alpha)) == pytest.approx(
            [y.mean() - reach, y.mean() + reach], rel=1e-3
        )


@pytest.mark.parametrize("name", ["sd[f]", "loading[f,y4]", "y1:Intercept"])
def test_the_ends_of_an_interval_are_just_rejected(fsl, name):
    for end in fsl.profile(name, [fsl.params[name]]).conf_int():
        held = fsl.model.constrain(f"{name} = {end}").fit()
        assert 2 * (fsl.llf - held.llf) == pytest.approx(CUTOFF, abs=0.01)


def test_an_sd_of_zero_has_a_one_sided_interval(noise):
    level = noise.assign(y=noise.y - 0.8 * noise.groupby("g").y.transform("mean"))
    results = lv.GLLAMM.from_formula("y ~ 1 + (1 | g)", level).fit()
    low, high = results.profile("sd[g:Intercept]").conf_int()
    held = results.model.constrain(f"sd[g:Intercept] = {high}").fit()
    loss = results.llf_restricted - held.llf_restricted
    assert (low, 2 * loss) == pytest.approx((0, CUTOFF), abs=0.01)


def test_a_separating_covariate_has_no_upper_limit(noise):
    data = noise.assign(rare=noise.index < 4, y=(noise.y > 0) | (noise.index < 4))
    with pytest.warns(lv.IdentificationWarning):
        results = lv.GLLAMM.from_formula("y ~ rare", data, family="binomial").fit()
    low, high = results.profile("rare[T.True]").conf_int()
    held = results.model.constrain(f"rare[T.True] = {low}").fit()
    assert (high, 2 * (results.llf - held.llf)) == pytest.approx((np.inf, CUTOFF), abs=0.01)


def test_values_keep_their_order_whatever_the_workers(fsl):
    values = [2.0, 0.5, 1.0, *np.linspace(1.4, 3, 8), 0.5]
    alone = fsl.profile("sd[f]", values).table
    assert list(alone["value"]) == values
    with parallel_config(backend="threading", n_jobs=3):
        pd.testing.assert_frame_equal(fsl.profile("sd[f]", values).table, alone, check_exact=True)


def test_a_dask_cluster_serves(fsl):
    from distributed import Client

    with (
        Client(processes=False, n_workers=2, threads_per_worker=1, dashboard_address=None),
        parallel_config(backend="dask"),
    ):
        spread = fsl.profile("sd[f]", [1, 2]).table
    pd.testing.assert_frame_equal(spread, fsl.profile("sd[f]", [1, 2]).table, check_exact=True)


def test_a_failed_point_is_reported(noise):
    data = noise.assign(y=np.digitize(noise.y, [-0.5, 0.5]))
    model = lv.GLLAMM.from_formula("y ~ x", data, family="ordinal", constraints="cut[1|2] = 0.5")
    with pytest.warns(ConvergenceWarning, match=r"failed with cut\[0\|1\] at 1 "):
        profile = model.fit().profile("cut[0|1]", [-1, 1])
    assert list(profile.table["converged"]) == [True, False]
    assert list(profile.failures) == [1]


def test_plot(fsl):
    figure = Figure()
    profile, ax = fsl.profile("sd[f]", [1, 1.5, 2]), figure.add_subplot()
    assert profile.plot(ax=ax) is figure
    assert ax.get_xlabel() == "sd[f]"
    assert list(ax.lines[0].get_ydata()) == list(profile.table["lr"])


def test_refusals(fsl):
    for arguments, message in [
        (["sd[g]"], r"sd\[f\]"),
        (["loading[f,y1]"], "is fixed"),
        (["sd[f]", [1, -1]], "holds -1"),
        (["sd[f]", "wide"], "list of numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            fsl.profile(*arguments)
