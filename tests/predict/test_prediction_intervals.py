"""Intervals for a new response and for a known cluster, against calculations by hand."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit

import lvmodels as lv


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(3)
    g, x = rng.integers(12, size=90), rng.normal(size=90)
    eta = x + rng.normal(size=12)[g] + 0.7 * x * rng.normal(size=12)[g]
    hit = 1 * (eta + rng.logistic(size=90) > 0)
    return pd.DataFrame({"g": g, "x": x, "y": eta + rng.normal(size=90), "hit": hit})


def test_without_latent_variables_the_table_is_that_of_ols(data):
    ours, theirs = (
        lv.GLLAMM.from_formula("y ~ x", data).fit(),
        smf.ols("y ~ x", data).fit(),
    )
    tables = [res.get_prediction(data[:4]).summary_frame(0.1) for res in (ours, theirs)]
    pd.testing.assert_frame_equal(*tables, rtol=1e-5)


def test_a_known_clusters_error_is_that_of_the_mixed_model_equations(data):
    res = lv.GLLAMM.from_formula("y ~ x + (x | g)", data).fit(ddf="normal")
    new = pd.DataFrame({"g": [0, 5, 12], "x": [2.0, -1.0, 0.5]})

    def columns(rows):
        fixed = np.column_stack([np.ones(len(rows)), rows.x])
        random = np.eye(13)[rows.g][:, :, None] * fixed[:, None]
        return np.hstack([fixed, random.reshape(len(rows), -1)])

    precision = columns(data).T @ columns(data) / res.scale
    precision[2:, 2:] += np.kron(np.eye(13), np.linalg.inv(res.cov_re))
    variances = np.diag(columns(new) @ np.linalg.solve(precision, columns(new).T))
    known = res.get_prediction(new, latent="posterior").summary_frame()
    assert list(known["mean"]) == pytest.approx(list(res.predict(new, latent="posterior")))
    assert list(known["mean_se"]) == pytest.approx(variances**0.5, rel=1e-5)
    reach = 1.959964 * np.sqrt(variances + res.scale)
    assert list(known["obs_ci_upper"] - known["mean"]) == pytest.approx(reach, rel=1e-5)
    anyone = res.get_prediction(new).conf_int(obs=True)
    assert list(anyone[2]) == pytest.approx(list(known.iloc[2, -2:]))


def test_a_known_clusters_probability_counts_both_kinds_of_uncertainty(data):
    res = lv.GLLAMM.from_formula("hit ~ x + (1 | g)", data, family="binomial").fit()
    z = np.linspace(-8, 8, 801)
    u = z * res.params["sd[g:Intercept]"]

    def moments(beta, cluster):
        own = data[data.g == cluster]
        eta = (beta[0] + beta[1] * own.x.to_numpy())[:, None] + u
        weights = expit((2 * own.hit.to_numpy() - 1)[:, None] * eta).prod(0) * np.exp(-(z**2) / 2)
        p = expit(beta.sum() + u)
        return np.average([p, p**2], 1, weights)

    table = res.get_prediction(pd.DataFrame({"g": [3, 99], "x": 1}), latent="posterior")
    beta = res.fe_params.to_numpy()
    for cluster, error in zip([3, 99], table.se_mean, strict=True):
        mean, square = moments(beta, cluster)
        slopes = np.array([moments(beta + h, cluster)[0] - mean for h in 1e-6 * np.eye(2)]) * 1e6
        passed_on = slopes @ res.cov_params().to_numpy()[:2, :2] @ slopes
        assert error == pytest.approx(np.sqrt(square - mean**2 + passed_on), rel=1e-3)
    assert "obs_ci_lower" not in table.summary_frame()


@pytest.mark.parametrize("formula", ["y ~ x + (1 | g)", "y ~ x + (1 | g/pair)", "flat ~ (1 | g)"])
def test_icc_is_the_delta_methods_ratio_with_and_without_the_rows(data, formula):
    rows = data.assign(pair=np.arange(90) % 2, flat=data.y - data.groupby("g").y.transform("mean"))
    res = lv.GLLAMM.from_formula(formula, rows).fit()

    def ratios(params):
        variances = np.cumsum(params.filter(like="sd[").to_numpy() ** 2)
        return variances / (variances[-1] + params["sigma"] ** 2)

    expected = pytest.approx(res.delta_method(ratios, scale="logit").to_numpy(), 1e-5, nan_ok=True)
    assert res.icc().to_numpy() == expected
    res.remove_data()
    assert res.icc().to_numpy() == expected
