"""Normal averages of links and of the softmax, against adaptive quadrature."""

import numpy as np
import pytest
from scipy import integrate, special, stats

from lvmodels import families as fam
from lvmodels.families.averaging import smoothed_curve, smoothed_softmax
from lvmodels.families.categorical import Categorical
from lvmodels.families.links import CDF_LINKS

ERRORS = {
    "logit": stats.logistic,
    "probit": stats.norm,
    "cloglog": stats.gumbel_l,
    "loglog": stats.gumbel_r,
}


def simpson(function, mean, sd):
    z = np.linspace(-14, 14, 40_001)
    with np.errstate(over="ignore"):
        return integrate.simpson(function(mean + sd * z) * stats.norm.pdf(z), x=z)


@pytest.mark.parametrize("link", ERRORS)
def test_curves_are_accurate_for_any_sd(link):
    means, sds = (a.ravel() for a in np.meshgrid([-9, -1.3, 0.4, 5], [0, 0.02, 0.7, 2.1, 8, 30]))
    with np.errstate(over="ignore"):
        value, by_mean, by_sd = smoothed_curve(CDF_LINKS[link], means, sds, True)
        wider, narrower = (
            smoothed_curve(CDF_LINKS[link], means, sds * k, False)[0] for k in (1.001, 0.999)
        )
    for found, function in (value, ERRORS[link].cdf), (by_mean, ERRORS[link].pdf):
        expected = [simpson(function, *pair) for pair in zip(means, sds, strict=True)]
        assert found == pytest.approx(expected, abs=3e-8)
    assert by_sd * sds == pytest.approx((wider - narrower) / 0.002, abs=2e-6)


@pytest.mark.parametrize("mean, sd", [(-30, 4.0), (-20, 1.0), (-60, 10.0)])
def test_rare_events_keep_their_relative_accuracy(mean, sd):
    found = smoothed_curve(CDF_LINKS["logit"], np.array([mean], float), np.array([sd]), False)[0, 0]
    assert found == pytest.approx(simpson(special.expit, mean, sd), rel=1e-6, abs=0)


@pytest.mark.parametrize("sd", [0, 0.5, 3, 30])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_softmax_of_independent_effects(sd, rows):
    """Each utility is then a normal plus a Gumbel, and a probability is one integral."""
    mean = np.array([0.0, 1.0, -0.5])
    slopes = np.eye(3)[:, :, None] * np.array([sd, sd / 2])[:rows]
    found = smoothed_softmax(np.tile(mean[:, None], rows), slopes, False)[0][:, 0]
    x = np.linspace(-8 * sd - 8, 8 * sd + 30, 600)
    with np.errstate(over="ignore"):
        cdf, pdf = np.stack(
            [smoothed_curve(CDF_LINKS["loglog"], x - m, 0 * x + sd, True)[:2] for m in mean], 1
        )
    expected = [integrate.trapezoid(pdf[k] * np.delete(cdf, k, 0).prod(0), x) for k in range(3)]
    assert found == pytest.approx(expected, abs=1e-6)


def test_a_softmax_in_many_dimensions_is_symmetric():
    found = smoothed_softmax(np.zeros((7, 1)), 1.5 * np.eye(7)[:, :, None], False)[0]
    assert found == pytest.approx(1 / 7, abs=1e-3)


@pytest.mark.parametrize("sd", [0, 0.3, 6])
def test_many_rows_with_one_sd_are_interpolated_to_the_same_curve(sd):
    means, some = np.linspace(-25, 45, 50_001), slice(None, None, 500)
    sds = np.full(len(means), float(sd))
    direct = smoothed_curve(CDF_LINKS["logit"], means[some], sds[some], True)
    many = smoothed_curve(CDF_LINKS["logit"], means, sds, True)
    assert many[:, some] == pytest.approx(direct, rel=1e-6, abs=1e-14)
    assert many[0].min() > 0 and many[0].max() <= 1
    slope = (smoothed_curve(CDF_LINKS["logit"], means + 1e-5, sds, False)[0] - many[0]) / 1e-5
    assert slope == pytest.approx(many[1], rel=1e-4, abs=1e-9)


@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_rows_with_the_same_slopes_agree_with_the_general_path(dimensions):
    rng = np.random.default_rng(dimensions)
    mean, slopes = 3 * rng.normal(size=(4, 5)), rng.normal(size=(4, dimensions, 1)).repeat(5, 2)
    shared = smoothed_softmax(mean, slopes, True)
    slopes[0, 0, -1] += 1e-9
    for fast, general in zip(shared, smoothed_softmax(mean, slopes, True), strict=True):
        assert fast == pytest.approx(general, abs=1e-5)


@pytest.mark.parametrize(
    "family",
    [
        fam.Gaussian(),
        fam.NegativeBinomial(),
        fam.Binomial("probit", scaled=True),
        fam.Ordinal("logit", 3, scaled=True),
        fam.Multinomial(3),
    ],
    ids=repr,
)
@pytest.mark.parametrize("dimensions", [0, 1, 4])
def test_a_family_s_own_readouts_agree_with_the_general_one(family, dimensions):
    rng = np.random.default_rng(dimensions)
    eta = 0.5 * rng.normal(size=(family.n_predictors, 1 + dimensions, 5))
    eta[family.n_locations :, 1:] = 0
    eta[family.cuts, 0] = np.sort(eta[family.cuts, 0], axis=0)
    pairs = []
    if family.categorical:
        pairs.append((family.readout("prob"), fam.Family._probability_readout(family)))
    if family.n_cuts:
        scores = np.array([1.0, 2, 5])
        pairs.append((family.readout("mean", scores), Categorical._mean_readout(family, scores)))
    elif family.n_locations == 1:
        pairs.append((family.readout("mean"), fam.Family._mean_readout(family, None)))
    for own, general in pairs:
        (value, slopes), expected = own.averaged(eta, True), general.averaged(eta, True)
        assert value == pytest.approx(expected[0], abs=1e-6)
        assert slopes[:, :, 0] == pytest.approx(expected[1][:, :, 0], abs=1e-6)
        located = slice(family.n_locations)
        assert slopes[:, located] == pytest.approx(expected[1][:, located], abs=1e-5)


@pytest.mark.parametrize("family", [fam.Poisson(), fam.NegativeBinomial(), fam.Gamma()], ids=str)
def test_a_variance_averaged_over_a_lognormal_mean(family):
    eta, sd = [np.full(3, 0.3), np.full(3, 0.6)][: family.n_predictors], np.array([0, 0.7, 4])
    general = fam.Family.averaged_variance(family, eta, sd)
    assert family.averaged_variance(eta, sd) == pytest.approx(general, rel=1e-10)
