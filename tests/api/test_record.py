"""The record of an estimate, the delta method, and the results that delegate to them."""

import inspect
import warnings

import numpy as np
import pytest
from scipy import special, stats

import lvmodels as lv
from lvmodels.inference.estimate import cached
from lvmodels.inference.wald import CORRELATION, POSITIVE, PROPORTION, DeltaMethod, Wald


def test_members_show_their_functions_signatures_and_docstrings(logit):
    assert list(inspect.signature(logit.t_test).parameters) == ["r_matrix", "cov_p", "use_t"]
    assert list(inspect.signature(logit.model.match_moments).parameters) == ["results"]
    assert inspect.signature(lv.LatentResults.rotate).return_annotation == "LatentResults"
    assert lv.LatentResults.t_test.__doc__.startswith("A t test")
    assert lv.LatentResults.variances.__doc__.startswith("Variances and covariances")


def test_a_cached_function_runs_once_for_each_estimate_and_argument(logit, slopes):
    calls = []

    @cached
    def times(estimate, factor):
        calls.append(factor)
        return estimate.llf * factor

    asked = [(logit, 2), (logit, 2), (logit, 3), (slopes, 2)]
    assert [times(res._estimate, k) for res, k in asked] == [res.llf * k for res, k in asked]
    assert calls == [2, 3, 2]


def test_warnings_point_at_the_users_line(logit):
    tied = logit.model.constrain("arm[T.b] = arm[T.c]").fit()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        logit.model.fit(maxiter=0)
        tied.f_test("arm[T.b] = 0, arm[T.c] = 0")
    assert len(caught) >= 2 and {warning.filename for warning in caught} == {__file__}


def test_a_covariate_named_sigma_is_not_the_dispersion(pupils):
    data = pupils.assign(sigma=pupils.x)
    res = lv.GLLAMM.from_formula("passed ~ sigma + (1 | school)", data, family="binomial").fit()
    assert res.scale == 1
    assert list(res.variances.index) == ["var[school:Intercept]"]
    assert res.tvalues["sigma"] == res.params["sigma"] / res.bse["sigma"]


@pytest.mark.parametrize("df", [np.inf, 7])
@pytest.mark.parametrize(
    "bounds, link, slope, inverse",
    [
        (POSITIVE, np.log, lambda x: 1 / x, np.exp),
        (PROPORTION, special.logit, lambda x: 1 / (x * (1 - x)), special.expit),
        (CORRELATION, np.arctanh, lambda x: 1 / (1 - x**2), np.tanh),
    ],
)
def test_intervals_are_symmetric_on_the_scale_of_their_range(df, bounds, link, slope, inverse):
    values, errors = np.array([0.1, 0.5, 0.95]), np.array([0.3, 0.01, 0.2])
    quantile = stats.t.ppf(0.95, df) if np.isfinite(df) else stats.norm.ppf(0.95)
    reach = np.outer(errors * slope(values), [-quantile, quantile])
    expected = inverse(link(values)[:, None] + reach)
    assert Wald(values, errors, df, bounds).intervals(0.1) == pytest.approx(expected)


def test_every_test_and_interval_takes_its_degrees_of_freedom_from_one_place(logit, monkeypatch):
    monkeypatch.setattr(DeltaMethod, "degrees_of_freedom", lambda *_, **__: 5.0)
    res = logit.model.fit()
    value, error = res.params["x"], res.bse["x"]
    pvalue, limits = 2 * stats.t.sf(abs(value / error), 5), stats.t.interval(0.95, 5, value, error)
    tests = [res.t_test("x = 0"), res.wald_test("x = 0")]
    found = [res.pvalues["x"], res.wald_test_terms().table.pvalue["x"]]
    assert [*found, *(test.pvalue.item() for test in tests)] == pytest.approx([pvalue] * 4)
    assert list(res.conf_int().loc["x"]) == pytest.approx(limits)
    assert list(res.delta_method(lambda p: p["x"]).iloc[0, 2:]) == pytest.approx(limits)
    assert list(res.exp_params().loc["x"].iloc[2:]) == pytest.approx(np.exp(limits))
    effects = res.get_margeff()
    statistics = np.abs(effects.margeff / effects.margeff_se)
    assert np.allclose(effects.pvalues, 2 * stats.t.sf(statistics, 5), rtol=1e-6, atol=0)
    band = res.get_prediction(which="linear").summary_frame().iloc[0]
    assert list(band.iloc[2:]) == pytest.approx(stats.t.interval(0.95, 5, *band.iloc[:2]))


def test_a_function_that_the_data_determine_has_an_error_though_its_parameters_have_none(pupils):
    data = pupils.assign(row=np.arange(len(pupils)))
    with pytest.warns(lv.IdentificationWarning):
        res = lv.GLLAMM.from_formula("score ~ 1 + (1 | row)", data).fit()
    table = res.delta_method(
        lambda p: {"sum": p["sd[row:Intercept]"] ** 2 + p["sigma"] ** 2, "part": p["sigma"] ** 2}
    )
    total = data.score.var(ddof=1)
    expected = [total, total * np.sqrt(2 / (len(data) - 1))]  # of a normal sample's variance
    assert list(table.loc["sum"].iloc[:2]) == pytest.approx(expected, rel=1e-3)
    assert np.isnan(table.loc["part", "std err"])


def test_a_function_of_a_boundary_estimate_alone_has_no_error(flat):
    res = lv.GLLAMM.from_formula("y ~ x + (1 | g)", flat).fit()
    errors = res.delta_method(lambda p: [p["sd[g:Intercept]"] / p["sigma"], p["x"]])["std err"]
    assert np.isnan(errors[0]) and errors[1] == pytest.approx(res.bse["x"])
