"""Log-densities and their derivatives, against SciPy and differences."""

from itertools import combinations

import numpy as np
import pytest
from family_checks import assert_derivatives_match_differences, flat
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from lvmodels import families as fam

ERRORS = {
    "logit": stats.logistic,
    "probit": stats.norm,
    "cloglog": stats.gumbel_l,
    "loglog": stats.gumbel_r,
}
FAMILIES = [
    fam.Gaussian(),
    fam.Poisson(),
    fam.NegativeBinomial(),
    fam.Gamma(),
    fam.Beta(),
    fam.PartialCredit(2),
    fam.PartialCredit(5),
    fam.Multinomial(2),
    fam.Multinomial(4),
    fam.Choice(3),
    *(fam.Binomial(link, scaled) for link in ERRORS for scaled in (False, True)),
    *(fam.Ordinal(link, 4, scaled) for link in ERRORS for scaled in (False, True)),
    fam.Ordinal("probit", 2),
]
CASES = [(family, None) for family in FAMILIES]
CASES += [(family, most) for family in FAMILIES if family.name == "binomial" for most in (7, 900)]
CASES += [(fam.BetaBinomial(), most) for most in (7, 900)]
COUNTS, ZEROS = (fam.Poisson(), fam.NegativeBinomial()), {"inflate": "1", "hurdle": "1"}
WRAPPED = [(fam.Inflated.around(family, ZEROS), None) for family in COUNTS]
WRAPPED += [
    (fam.Inflated.around(family, ZEROS), 7) for family in (fam.Binomial(), fam.BetaBinomial())
]
WRAPPED += [(fam.Hurdle.around(family, ZEROS), None) for family in (*COUNTS, fam.Gamma())]
WRAPPED += [(fam.Truncated(family), None) for family in COUNTS]
CASES += WRAPPED
MEMBERSHIP = [(fam.Membership(3), None), (fam.Membership(1), None)]

responses = pytest.mark.parametrize(("family", "most"), CASES, ids=repr)
densities = pytest.mark.parametrize(("family", "most"), CASES + MEMBERSHIP, ids=repr)
seeded = settings(derandomize=True, deadline=None, max_examples=3, database=None)
seeds = given(seed=st.integers(0, 2**32))


def sample(family, most, seed, rows=12, nodes=3):
    """A block as the engine has it: only the first predictor varies along the last axis."""
    rng = np.random.default_rng(seed)
    eta = list(rng.uniform(-0.7, 0.7, (family.n_predictors, rows, 1)))
    if family.name == "ordinal":
        cuts = np.cumsum(rng.uniform(0.3, 1, (family.categories - 1, rows, 1)), axis=0) - 1.3
        eta[1 : family.categories] = cuts
    trials = None if most is None else rng.integers(0, most + 1, (rows, 1)).astype(float)
    y = np.zeros((rows, 1)) if family.name == "membership" else family.draw(eta, trials, rng)
    eta[0] = eta[0] + rng.uniform(-0.7, 0.7, (rows, nodes))
    return y, trials, eta


def active(family, y, eta):
    places = family.active(y[:, 0].astype(int))
    if places is None:
        return eta
    small = np.stack([predictor[:, 0] for predictor in eta] + [np.zeros(len(y))])
    return [eta[0], *(small[place, np.arange(len(y))][:, None] for place in places[1:])]


def scipy_wrapped(family, y, trials, eta):
    share = special.expit(eta[-1]) if family.own else 0
    rest = np.exp(scipy_log_density(family.inner, y, trials, eta))
    if not isinstance(family, fam.Inflated):
        zero = 0 if family.continuous else np.exp(scipy_log_density(family.inner, 0, None, eta))
        rest = np.where(y > 0, rest, 0) / (1 - zero)
    return np.log(share * (y == 0) + (1 - share) * rest)


def scipy_log_density(family, y, trials, eta):
    eta = np.array(np.broadcast_arrays(*eta))
    if isinstance(family, fam.Wrapper):
        return scipy_wrapped(family, y, trials, eta)
    scale = np.exp(eta[-1]) if getattr(family, "scaled", False) else 1
    match family.name:
        case "gaussian":
            return stats.norm.logpdf(y, eta[0], np.exp(eta[1]))
        case "poisson":
            return stats.poisson.logpmf(y, np.exp(eta[0]))
        case "negbin":
            return stats.nbinom.logpmf(y, np.exp(-eta[1]), special.expit(-eta[0] - eta[1]))
        case "gamma":
            return stats.gamma.logpdf(y, np.exp(eta[1]), scale=np.exp(eta[0] - eta[1]))
        case "binomial":
            count = 1 if trials is None else trials
            return stats.binom.logpmf(y, count, ERRORS[family.link].cdf(eta[0] / scale))
        case "beta":
            return stats.beta.logpdf(y, *special.expit([eta[0], -eta[0]]) * np.exp(eta[1]))
        case "betabinomial":
            shapes = special.expit([eta[0], -eta[0]]) * np.exp(eta[1])
            return stats.betabinom.logpmf(y, trials, *shapes)
        case "partial_credit":
            logs = special.log_softmax(np.cumsum(eta[0] - eta, axis=0), axis=0)
        case "membership":
            return eta[0] - np.log1p(np.exp(eta[1:]).sum(axis=0))
        case "ordinal":
            below = ERRORS[family.link].sf((eta[0] - eta[1 : family.categories]) / scale)
            logs = np.log(np.diff(below, axis=0, prepend=0, append=1).clip(1e-300))
        case "multinomial":
            logs = special.log_softmax(np.insert(eta, 0, 0, axis=0), axis=0)
        case "choice":
            logs = special.log_softmax(eta, axis=0)
    return np.take_along_axis(logs, y.astype(int)[None], 0)[0]


@densities
@seeded
@seeds
def test_log_density_matches_scipy(family, most, seed):
    y, trials, eta = sample(family, most, seed)
    expected = scipy_log_density(family, y, trials, eta)
    value = family.derivatives(y, trials, active(family, y, eta), 0).value
    assert_allclose(value + family.constant(y, trials), expected, rtol=1e-8, atol=1e-11)
    assert_allclose(family.log_density(y, trials, eta), expected, rtol=1e-8, atol=1e-11)


@densities
@seeded
@seeds
def test_derivatives_match_differences(family, most, seed):
    y, trials, eta = sample(family, most, seed)
    assert_derivatives_match_differences(family, y, trials, active(family, y, eta))


@densities
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_results_are_the_callers_own_and_keep_dtype_and_order(family, most, dtype):
    y, trials, eta = sample(family, most, 0)
    eta = active(family, y, eta)
    full = flat(family.derivatives(y, trials, eta, 3))
    y, *eta = (np.asfortranarray(array, dtype=dtype) for array in (y, *eta))
    trials = None if trials is None else trials.astype(dtype)
    for array in (y, *eta):
        array.flags.writeable = False
    for order in range(4):
        for wrt in (None, [0], [len(eta) - 1]):
            table = flat(family.derivatives(y, trials, eta, order, wrt))
            assert table[()].shape == eta[0].shape
            asked = {key for key in full if len(key) <= order and set(key) <= set(wrt or key)}
            assert asked <= set(table)
            for key, term in table.items():
                assert len(key) <= order
                assert term.dtype == dtype and term.flags.writeable and term.flags.f_contiguous
                assert np.all(np.abs(term - full[key]) < 5e-4 * (1 + np.abs(full[key])))
            assert not any(np.shares_memory(*pair) for pair in combinations(table.values(), 2))


@densities
def test_any_input_may_be_the_large_one(family, most):
    y, trials, eta = sample(family, most, 1, nodes=1)
    eta = active(family, y, eta)
    expected = flat(family.derivatives(y, trials, eta, 3))
    for number in range(len(eta) + 1):
        inputs = [y, *eta]
        inputs[number] = np.repeat(inputs[number], 2, axis=1)
        table = flat(family.derivatives(inputs[0], trials, inputs[1:], 3))
        assert table[()].shape == (len(y), 2)
        for key, term in table.items():
            assert_allclose(term - expected[key], 0, atol=1e-9)


@responses
def test_moments_and_slopes_match_draws_and_differences(family, most):
    _, trials, eta = sample(family, most, 2, rows=4, nodes=1)
    mean, variance = family.mean(eta, trials), family.variance(eta, trials)
    count = 20_000
    draws = family.draw(
        [np.repeat(x, count, axis=1) for x in eta], trials, np.random.default_rng(0)
    )
    for values, expected in ((draws, mean), ((draws - mean) ** 2, variance)):
        error = np.abs(values.mean(axis=1) - expected[:, 0])
        assert np.all(error <= 4.5 * values.std(axis=1) / np.sqrt(count))
    pairs = [(family.mean, family.mean_slopes)]
    if family.outcomes(trials):
        pairs.append((family.probabilities, family.probability_slopes))
        probabilities = family.probabilities(eta, trials)
        assert_allclose(probabilities.sum(axis=0), 1)
        assert_allclose(np.tensordot(np.arange(len(probabilities)), probabilities, 1), mean)
    for function, slopes in pairs:
        for step, slope in zip(1e-6 * np.eye(len(eta)), slopes(eta, trials), strict=True):
            up, down = (function(list(eta + s * step[:, None, None]), trials) for s in (1, -1))
            assert_allclose(slope, (up - down) / 2e-6, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("family", "most"), [case for case in WRAPPED if not case[0].continuous])
def test_the_effective_variance_gives_the_information(family, most):
    _, trials, eta = sample(family, most, 2, rows=4, nodes=1)
    y = np.arange(float(isinstance(family, fam.Truncated)), (most or 150) + 1)
    trials = most and np.full(1, float(most))
    squares = family.derivatives(y, trials, eta, 1).first[0] ** 2
    information = np.sum(np.exp(family.log_density(y, trials, eta)) * squares, 1, keepdims=True)
    found = family.mean_slopes(eta, trials)[0] ** 2 / family.effective_variance(eta, trials)
    # The beta-binomial's own is that of a quasi-likelihood.
    assert_allclose(found, information, rtol=0.2 if family.name == "betabinomial" else 1e-8)


@pytest.mark.parametrize(
    ("family", "most"), [case for case in CASES if case not in WRAPPED], ids=repr
)
def test_start_is_near_the_constants_that_made_the_data(family, most):
    truth = np.array([x[0, 0] for x in sample(family, most, 3)[2]])
    if getattr(family, "scaled", False):
        truth[-1] = 0
    if family.name in ("ordinal", "partial_credit", "choice"):
        truth[: 1 if family.n_cuts else None] = 0
    trials = None if most is None else np.full(20_000, float(most))
    y = family.draw([np.full(20_000, x) for x in truth], trials, np.random.default_rng(0))
    assert_allclose(family.start(y, trials, None), truth, atol=0.15)
    assert_allclose(family.start(y, trials, np.full(len(y), 9.0)), family.start(y, trials, None))
    constant = np.full(5, 0.5 if family.name in ("gamma", "beta") else 0.0)
    assert np.isfinite(family.start(constant, None, None)).all()


def test_deviance_matches_statsmodels():
    from statsmodels.genmod import families as glm

    y, log_mean, zero = np.array([0.0, 1, 4, 9]), np.array([0.3, -1, 1.2, 2.5]), np.zeros(1)
    mean = np.exp(log_mean)
    for ours, theirs, response, eta in [
        (fam.Poisson(), glm.Poisson(), y, [log_mean]),
        (fam.NegativeBinomial(), glm.NegativeBinomial(alpha=0.5), y, [log_mean, np.log([0.5])]),
        (fam.Gamma(), glm.Gamma(glm.links.Log()), y + 1, [log_mean, zero]),
        (fam.Gaussian(), glm.Gaussian(), y, [mean, zero]),
    ]:
        assert_allclose(ours.deviance(response, None, eta), theirs.resid_dev(response, mean) ** 2)
    expected = 9 * glm.Binomial().resid_dev(y / 9, special.expit(log_mean)) ** 2
    assert_allclose(fam.Binomial().deviance(y, np.full(4, 9.0), [log_mean]), expected)


def test_error_variances():
    for link, error in ERRORS.items():
        assert fam.Binomial(link).error_variance() == pytest.approx(error.var())
        scaled = fam.Ordinal(link, 2, scaled=True).error_variance([0.0, 0.0, np.log(2)])
        assert scaled == pytest.approx(4 * error.var())
    assert fam.Gaussian().error_variance([0.0, np.log(3)]) == pytest.approx(9)
    assert fam.Poisson().error_variance() is None


@pytest.mark.parametrize("link", ERRORS)
def test_two_ordered_categories_are_a_binary_response(link):
    location = np.linspace(-3, 3, 7)
    expected = fam.Binomial(link).probabilities([location - 0.4])
    assert_allclose(fam.Ordinal(link, 2).probabilities([location, 0.4]), expected)


def test_padding_alternatives_change_nothing():
    y, _, eta = sample(fam.Choice(3), None, 4)
    expected = flat(fam.Choice(3).derivatives(y, None, eta, 3))
    padded = flat(fam.Choice(4).derivatives(y, None, [*eta, np.full((len(y), 1), -1e4)], 3))
    for key, term in padded.items():
        assert_array_equal(term, expected.get(key, 0))


@pytest.mark.parametrize("link", ERRORS)
@pytest.mark.parametrize("location", [0.0, -40.0, 900.0])
def test_crossed_cuts_are_impossible(link, location):
    eta = [np.array([location]), np.array([0.5]), np.array([0.2])]
    assert not np.isfinite(fam.Ordinal(link, 3).derivatives(np.ones(1), None, eta, 2).value[0])


def test_refusals_name_the_remedy():
    with pytest.raises(ValueError, match="'cauchit'.*logit, probit, cloglog"):
        fam.Binomial("cauchit")
    with pytest.raises(ValueError, match="poisson.*mean"):
        fam.Poisson().probabilities([np.zeros(2)])


@responses
def test_the_distribution_function_accumulates_the_density(family, most):
    y, trials, eta = sample(family, most, 0)
    if family.continuous:
        step = 1e-6 * np.abs(y) + 1e-300
        change = family.cdf(y + step, trials, eta) - family.cdf(y - step, trials, eta)
        change /= np.where(y == 0, 1, 2 * step)
    else:
        change = family.cdf(y, trials, eta) - family.cdf(y - 1, trials, eta)
    assert_allclose(change, np.exp(scipy_log_density(family, y, trials, eta)), 1e-6, 1e-10)
    assert_allclose(family.cdf(0 * y - 100, trials, eta), 0, atol=1e-12)
    assert_allclose(family.cdf(0 * y + 1000, trials, eta), 1)


@responses
def test_quantile_residuals_of_draws_are_standard_normal(family, most):
    rng = np.random.default_rng(0)
    _, trials, eta = sample(family, most, 5, rows=1000, nodes=1)
    found = family.quantile_residuals(eta, family.draw(eta, trials, rng), trials, rng)
    assert all(stats.kstest(own.ravel(), "norm").pvalue > 1e-4 for own in found)
