"""The censored normal's density and moments, whose limits have no derivatives."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from family_checks import assert_derivatives_match_differences, flat
from numpy.testing import assert_allclose
from scipy import integrate, stats

import lvmodels as lv
from lvmodels.families import Censored, Gaussian

FAMILY = Censored.around(Gaussian(), {"lower": -0.5, "upper": 1.0})
LIMITS = [np.array([-0.5]), np.array([1.0])]
FAR = np.array([-800.0, -90, -13, -6, 0.25, 6, 13, 90, 800])


def at_limits(y, trials, eta, order):
    return FAMILY.derivatives(y, trials, [*eta, *(x.astype(y.dtype) for x in LIMITS)], order)


@pytest.mark.parametrize("y", [-0.5, 0.3, 1.0])
@pytest.mark.parametrize("log_sigma", [-4.0, 0.3, 50.0])
def test_density_and_derivatives_far_into_the_tails(y, log_sigma):
    location = np.append(FAR, np.random.default_rng(0).normal(size=5))
    normal, eta = stats.norm(location, np.exp(log_sigma)), [location, np.array([log_sigma])]
    expected = {-0.5: normal.logcdf, 1.0: normal.logsf}.get(y, normal.logpdf)(y)
    y = np.array([y])
    assert_allclose(FAMILY.log_density(y, None, eta + LIMITS), expected, rtol=1e-11, atol=1e-12)
    held = SimpleNamespace(derivatives=at_limits)
    assert_derivatives_match_differences(held, y, None, eta, step=2e-5, tolerance=2e-5)
    single = flat(at_limits(np.float32(y), None, [np.float32(x) for x in eta], 2))
    for key, term in flat(at_limits(y, None, eta, 2)).items():
        assert single[key].dtype == np.float32
        assert_allclose(single[key], term, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("location", [-5.0, 0.2, 3.0])
def test_moments_and_information(location):
    eta, normal = [np.array([location]), np.log([0.8]), *LIMITS], stats.norm(location, 0.8)

    def expectation(function):
        inside = integrate.quad(lambda y: function(y) * normal.pdf(y), -0.5, 1, epsabs=0)[0]
        return inside + function(-0.5) * normal.cdf(-0.5) + function(1.0) * normal.sf(1)

    mean = -0.5 + expectation(lambda y: y + 0.5)
    assert_allclose(FAMILY.mean(eta), mean, rtol=1e-12)
    assert_allclose(FAMILY.variance(eta), expectation(lambda y: (y - mean) ** 2), rtol=1e-6)
    information = expectation(lambda y: at_limits(np.array([y]), None, eta[:2], 1).first[0][0] ** 2)
    assert_allclose(FAMILY.mean_slopes(eta)[0] ** 2 / FAMILY.effective_variance(eta), information)


@pytest.mark.parametrize("limits", [(0.7, 1.1), (np.log(2), 4 / 3)])  # these round outward
def test_limits_in_single_precision_censor_the_responses_at_them(limits):
    y = np.clip(np.random.default_rng(0).normal(1, 0.4, 80), *limits)
    data = pd.DataFrame({"y": y, "low": np.float32(limits[0]), "high": np.float32(limits[1])})
    single, double = (
        lv.GLLAMM.from_formula("y ~ 1", data, censored=own).fit()
        for own in (("low", "high"), limits)
    )
    assert single.llf == pytest.approx(double.llf, abs=1e-4)


def test_responses_near_a_limit_that_was_not_rounded_stay_as_they_are():
    y = 1e9 + np.array([0.5, 3, 20])
    assert (FAMILY.recorded(y, [np.array([1e9]), np.array([2e9])]) == y).all()
