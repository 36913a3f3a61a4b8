"""Far tails, huge counts and limits of dispersion, against decimal arithmetic and differences."""

from decimal import Context, Decimal, localcontext
from functools import cache
from math import comb, prod

import numpy as np
import pytest
from family_checks import assert_derivatives_match_differences, flat
from numpy.testing import assert_allclose
from scipy import special, stats

from lvmodels import families as fam
from lvmodels.families.special import stirling_error, tabulated_stirling_error

FAR = np.array([-800.0, -720, -90, -50, -13, -9.5, -6, 0.25, 4.5, 6, 6.625, 13, 50, 90, 720, 800])
SHORT = Context(prec=30)
LINKS = ["logit", "probit", "cloglog", "loglog"]


@cache
def exact_log_interval(link, lower, upper):
    """log(F(upper) - F(lower))."""
    if link == "loglog":
        return exact_log_interval("cloglog", -upper, -lower)
    if link == "probit":
        far, near = special.log_ndtr(sorted([lower, upper] if lower < -upper else [-lower, -upper]))
        return near + np.log(-np.expm1(far - near))
    with localcontext(prec=400):
        low, high = Decimal(lower).exp(), Decimal(upper).exp()
        if link == "logit":
            return float((1 / (1 + low) - 1 / (1 + high)).ln(SHORT))
        return float(-low + (1 - (low - high).exp()).ln(SHORT))


def check_at_each(family, y, trials, eta, expected):
    """Each element alone takes its own path, and must agree with all together, in both dtypes."""
    y, *eta = (array.copy() for array in np.broadcast_arrays(float(y), *eta))
    trials = None if trials is None else np.full(1, float(trials))
    together = flat(family.derivatives(y, trials, eta, 3))
    value = together[()] + family.constant(y, trials)
    assert_allclose(value, expected, rtol=1e-11, atol=1e-12)
    for n in np.flatnonzero(value > -1e300):
        own = [array[n : n + 1] for array in (y, *eta)]
        assert_derivatives_match_differences(family, own[0], trials, own[1:])
        for dtype, tolerance in (np.float64, 1e-8), (np.float32, 2e-3):
            if value[n] > -1e-8 * np.finfo(dtype).max:
                cast = [array.astype(dtype) for array in own]
                for key, term in flat(family.derivatives(cast[0], trials, cast[1:], 3)).items():
                    whole = np.broadcast_to(together[key], y.shape)[n]
                    assert abs(term.item() - whole) <= tolerance * (1 + abs(whole)), (key, own)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(("y", "trials"), [(0, None), (1, None), (0, 6), (2, 6), (6, 6)])
def test_binomial_tails(link, y, trials):
    count = trials or 1
    expected = np.full(len(FAR), np.log(comb(count, y)))
    if y:
        expected += [y * exact_log_interval(link, -np.inf, z) for z in FAR]
    if y < count:
        expected += [(count - y) * exact_log_interval(link, z, np.inf) for z in FAR]
    check_at_each(fam.Binomial(link), y, trials, [FAR], expected)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(
    ("y", "lower", "upper"),
    [(0, -np.inf, 0.5), (1, -1, 0.5), (1, 0.5, 0.53125), (1, -60, 70), (2, 0.5, np.inf)],
)
def test_ordinal_tails(link, y, lower, upper):
    expected = [exact_log_interval(link, z - upper, z - lower) for z in FAR]
    cuts = np.nan_to_num([lower, upper], posinf=0, neginf=0)
    check_at_each(fam.Ordinal(link, 3), y, None, [FAR, *cuts], expected)


@pytest.mark.parametrize("y", [0, 1, 2])
@pytest.mark.parametrize("other", [-800.0, 0.5, 800.0])
def test_softmax_tails(y, other):
    expected = special.log_softmax(np.broadcast_arrays(0.0, FAR, other), axis=0)[y]
    check_at_each(fam.Multinomial(3), y, None, [FAR, other], expected)
    check_at_each(fam.Choice(3), y, None, [0.0, FAR, other], expected)


@pytest.mark.parametrize("y", [0, 3, 40])
@pytest.mark.parametrize("log_alpha", [-50.0, -18.0, -5.0, -2.5, 0.0, 50.0, 800.0])
def test_negative_binomial_tails(y, log_alpha):
    with localcontext(prec=450):
        alpha = Decimal(log_alpha).exp()
        rising = prod(((1 + k * alpha) / (k + 1) for k in range(y)), start=Decimal(1)).ln()
        expected = [
            float(rising + y * z - (y + 1 / alpha) * (1 + alpha * z.exp()).ln(SHORT))
            for z in map(Decimal, FAR[::3])
        ]
    check_at_each(fam.NegativeBinomial(), y, None, [FAR[::3], log_alpha], expected)


@pytest.mark.parametrize("log_alpha", [-60.0, -800.0])
@pytest.mark.parametrize("y", [np.zeros(30), np.arange(30.0) % 4])
def test_negative_binomial_tends_to_poisson(y, log_alpha):
    log_mean = np.linspace(-3, 3, 30)
    limit = flat(fam.Poisson().derivatives(y, None, [log_mean], 3))
    eta = [log_mean, np.full(30, log_alpha)]
    for key, term in flat(fam.NegativeBinomial().derivatives(y, None, eta, 3)).items():
        assert_allclose(term, limit.get(key, 0), atol=1e-11)


@pytest.mark.parametrize("y", [0, 5])
def test_poisson_tails(y):
    with np.errstate(over="ignore"):
        expected = y * FAR - np.exp(FAR) - special.gammaln(y + 1)
    check_at_each(fam.Poisson(), y, None, [FAR], expected)


@pytest.mark.parametrize("log_shape", [-800.0, -50.0, -3.0, 2.5, 7.0])
def test_gamma_tails(log_shape):
    shape, ratio = np.exp(log_shape), log_shape + np.log(2) - FAR
    log_gamma = special.gammaln(1 + shape) - log_shape
    with np.errstate(over="ignore"):
        expected = shape * ratio - np.exp(ratio) - np.log(2) - log_gamma
    check_at_each(fam.Gamma(), 2, None, [FAR, log_shape], expected)


def test_gamma_with_a_huge_shape_is_normal():
    shape, z = 1e16, np.linspace(-3, 3, 7)
    found = fam.Gamma().log_density(np.ones(1), None, [z / np.sqrt(shape), np.log([shape])])
    assert_allclose(found, stats.norm.logpdf(z) + 0.5 * np.log(shape), atol=1e-6)


def test_counts_in_the_millions():
    y, near = 4_000_000, np.arange(-3, 4) / 2048
    log_mean = np.float32(np.log(y)).item() + near
    mean = np.exp(log_mean)
    cases = [
        (fam.Poisson(), None, [log_mean], stats.poisson.logpmf(y, mean)),
        (
            fam.NegativeBinomial(),
            None,
            [log_mean, np.full(7, -12.0)],
            stats.nbinom.logpmf(y, np.exp(12), 1 / (1 + mean * np.exp(-12))),
        ),
        (
            fam.Binomial(),
            np.full(1, 2.0 * y),
            [near],
            stats.binom.logpmf(y, 2 * y, special.expit(near)),
        ),
    ]
    for family, trials, eta, expected in cases:
        counts = np.full(1, float(y))
        assert_allclose(family.log_density(counts, trials, eta), expected, atol=1e-6)
        single = family.derivatives(np.float32(counts), trials, list(np.float32(eta)), 1).value
        assert_allclose(single + family.constant(counts, trials), expected, atol=1e-5)


@pytest.mark.parametrize("dtype, tolerance", [(np.float64, 1e-7), (np.float32, 2e-4)])
def test_the_table_of_stirling_s_error_is_the_function(dtype, tolerance):
    log_x = np.append(np.random.default_rng(0).uniform(-45, 45, 5000), FAR).astype(dtype)
    exact = stirling_error(log_x.astype(float), 3)
    found = tabulated_stirling_error(log_x, 3)
    assert_allclose(found, exact, rtol=tolerance, atol=tolerance)
    assert_allclose(found[0], exact[0], *[100 * np.finfo(dtype).eps] * 2)


@pytest.mark.parametrize("y", [1e-30, 0.25, 1 - 2.0**-20])
@pytest.mark.parametrize("log_phi", [-800.0, -50.0, -3.0, 2.5, 6.0])
def test_beta_tails(y, log_phi):
    logs = np.array([*special.log_expit([FAR, -FAR]), 0 * FAR]) + log_phi
    a, b, _ = shapes = np.exp(logs)
    gammas = special.gammaln(1 + shapes) - logs
    expected = (a - 1) * np.log(y) + (b - 1) * np.log1p(-y) + gammas[2] - gammas[0] - gammas[1]
    check_at_each(fam.Beta(), y, None, [FAR, log_phi], expected)


def test_beta_with_a_huge_precision_is_normal():
    phi, z = 1e10, np.linspace(-3, 3, 7)
    found = fam.Beta().log_density(np.full(1, 0.5), None, [2 * z / np.sqrt(phi), np.log([phi])])
    assert_allclose(found, stats.norm.logpdf(z) + np.log(2 * np.sqrt(phi)), atol=1e-5)


@pytest.mark.parametrize("y", [0, 2, 6])
@pytest.mark.parametrize("log_phi", [-800.0, -50.0, -3.0, 2.5, 18.0, 50.0, 800.0])
def test_beta_binomial_tails(y, log_phi):
    def rising(x, count):
        return prod((x + k for k in range(count)), start=Decimal(1))

    with localcontext(prec=60):
        phi, odds = Decimal(log_phi).exp(), [Decimal(z).exp() for z in FAR[::3]]
        tops = [rising(phi * r / (1 + r), y) * rising(phi / (1 + r), 6 - y) for r in odds]
        expected = [float((comb(6, y) * top / rising(phi, 6)).ln()) for top in tops]
    check_at_each(fam.BetaBinomial(), y, 6, [FAR[::3], log_phi], expected)


@pytest.mark.parametrize("y", [0, 1, 2])
@pytest.mark.parametrize("cut", [-800.0, 0.5, 800.0])
def test_partial_credit_tails(y, cut):
    expected = special.log_softmax([0 * FAR, FAR - 1, 2 * FAR - 1 - cut], axis=0)[y]
    check_at_each(fam.PartialCredit(3), y, None, [FAR, 1.0, cut], expected)


@pytest.mark.parametrize("dtype, tolerance", [(np.float64, 1e-7), (np.float32, 2e-3)])
def test_the_beta_binomial_s_table_is_its_formula(dtype, tolerance):
    """Many elements take the table, and few the formula."""
    rng = np.random.default_rng(0)
    trials, location = rng.integers(0, 65, 2500) * 1.0, np.append(rng.normal(0, 4, 2484), FAR)
    y, eta = np.floor(rng.random(2500) * (trials + 1)), [location, rng.uniform(-5, 5, 2500)]
    found = flat(fam.BetaBinomial().derivatives(y, trials, [x.astype(dtype) for x in eta], 3))
    for own in np.split(np.arange(2500), 2):
        exact = fam.BetaBinomial().derivatives(y[own], trials[own], [x[own] for x in eta], 3)
        for key, term in flat(exact).items():
            own_tolerance = tolerance * (1e-4 if key == () and dtype is np.float64 else 1)
            own_tolerance *= 30 if len(key) == 3 else 1
            assert_allclose(found[key][own], term, own_tolerance, own_tolerance, err_msg=str(key))


def exact_count_logs(y, z, log_alpha):
    """The log-probabilities of ``y`` and of zero; the Poisson's without ``log_alpha``."""
    mean, alpha = Decimal(z).exp(), 0 if log_alpha is None else Decimal(log_alpha).exp()
    zero = -(1 + alpha * mean).ln() / alpha if alpha else -mean
    rising = prod((Decimal(1 + k * alpha) / (k + 1) for k in range(y)), start=Decimal(1)).ln()
    return rising + y * (Decimal(z) + alpha * zero) + zero, zero


@pytest.mark.parametrize("y", [1, 7])
@pytest.mark.parametrize("log_alpha", [None, -50.0, -2.5, 50.0])
def test_truncated_and_hurdle_tails(y, log_alpha):
    inner, others = (fam.NegativeBinomial(), [log_alpha]) if log_alpha else (fam.Poisson(), [])
    with localcontext(prec=420):
        logs = [exact_count_logs(y, z, log_alpha) for z in FAR[::3]]
        expected = np.array([float(own - (1 - zero.exp()).ln()) for own, zero in logs])
    check_at_each(fam.Truncated(inner), y, None, [FAR[::3], *others], expected)
    hurdle, eta = fam.Hurdle.around(inner, {"hurdle": "1"}), [FAR[::3], *others, FAR[::-3]]
    check_at_each(hurdle, y, None, eta, expected + special.log_expit(-FAR[::-3]))
    check_at_each(hurdle, 0, None, eta, special.log_expit(FAR[::-3]))


@pytest.mark.parametrize("y", [0, 4])
@pytest.mark.parametrize("log_odds", [-800.0, -30.0, 0.5, 800.0])
@pytest.mark.parametrize("log_alpha", [None, -2.5])
def test_inflated_tails(y, log_odds, log_alpha):
    inner, others = (fam.NegativeBinomial(), [log_alpha]) if log_alpha else (fam.Poisson(), [])
    with localcontext(prec=30):
        logs = np.array([float(exact_count_logs(y, z, log_alpha)[0]) for z in FAR[::3]])
    expected = np.logaddexp(logs, -np.inf if y else log_odds) + special.log_expit(-log_odds)
    family = fam.Inflated.around(inner, {"inflate": "1"})
    check_at_each(family, y, None, [FAR[::3], *others, log_odds], expected)


def test_truncated_draws_from_tiny_means_and_long_tails():
    rng, family = np.random.default_rng(0), fam.Truncated(fam.NegativeBinomial())
    assert (family.draw([np.full(5, -50.0), np.zeros(1)], None, rng) == 1).all()
    draws = family.draw([np.full(4000, -6.0), np.full(1, 8.0)], None, rng)
    counts = stats.nbinom(np.exp(-8), special.expit(-2))
    assert draws.mean() == pytest.approx(counts.mean() / counts.sf(0), abs=4 * stats.sem(draws))
