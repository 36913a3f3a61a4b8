"""The three-parameter model: its density, and fits against mirt and the two-parameter model."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from family_checks import assert_derivatives_match_differences, flat
from margin_checks import m2_by_definition
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit
from statsmodels.tools.numdiff import approx_fprime

import lvmodels as lv
from lvmodels.families import Binomial, Guessing
from lvmodels.families.probability import predictor_at
from lvmodels.integrate.choice import posterior_of

MIRT = json.loads((Path(__file__).parents[1] / "reference" / "guessing.json").read_text())
ITEMS = [f"y{k}" for k in range(7)]
ANSWERS = pd.DataFrame([list(map(int, own)) for own in MIRT["patterns"]], columns=ITEMS)
ERRORS = {
    "logit": stats.logistic,
    "probit": stats.norm,
    "cloglog": stats.gumbel_l,
    "loglog": stats.gumbel_r,
}


def guessing(link="logit", scaled=False):
    return Guessing.around(Binomial(link, scaled), {"guess": True})


def model(data=None, **options):
    data = ANSWERS.assign(count=MIRT["counts"]) if data is None else data
    options = {"factors": 1, "family": "binomial", "guessing": True} | options
    return lv.FactorModel.from_formula("~ 1", data, items=ITEMS, freq_weights="count", **options)


@pytest.fixture(scope="module")
def free():
    return model().fit()


@pytest.mark.parametrize("most", [None, 7, 900])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("link", ERRORS)
def test_the_density_and_its_derivatives(link, scaled, most):
    rng, family = np.random.default_rng(0), guessing(link, scaled)
    guess = rng.uniform(0.02, 0.6, (12, 1))
    eta = [rng.uniform(-1, 1, (12, 3)), *rng.uniform(-0.5, 0.5, (int(scaled), 12, 1))]
    chance = guess + (1 - guess) * ERRORS[link].cdf(eta[0] / np.exp(eta[1] if scaled else 0))
    eta.append(predictor_at(guess) * rng.choice([-1, 1], guess.shape))
    trials = None if most is None else rng.integers(0, most + 1, (12, 1)).astype(float)
    y = family.draw(eta, trials, rng)[:, :1]
    exact = stats.binom(1 if most is None else trials, chance)
    assert_allclose(family.log_density(y, trials, eta), exact.logpmf(y), rtol=1e-9, atol=1e-12)
    assert_allclose(family.mean(eta, trials), exact.mean())
    assert_allclose(family.variance(eta, trials), exact.var())
    assert_allclose(family.cdf(y, trials, eta), exact.cdf(y), atol=1e-12)
    assert_derivatives_match_differences(family, y, trials, eta)
    for place, slope in enumerate(family.mean_slopes(eta, trials)):
        up, down = (
            family.mean([one + step * (k == place) for k, one in enumerate(eta)], trials)
            for step in (1e-6, -1e-6)
        )
        assert_allclose(slope, (up - down) / 2e-6, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("guess", [0, 1e-8, 0.25, 0.999])
@pytest.mark.parametrize("link", ERRORS)
def test_far_tails(link, guess, dtype):
    far, family = np.array([-800.0, -90, -13, -3, 0.25, 3, 13, 90, 800]), guessing(link)
    with np.errstate(all="ignore"):
        known, unknown = ERRORS[link].cdf(far), ERRORS[link].logsf(far)
    # A guess of 0 stands for one of 1e-20.
    logs = np.log1p(-guess) + unknown, np.log(guess + 1e-20 + (1 - guess) * known)
    eta = [far.astype(dtype), np.full(1, predictor_at(guess), dtype)]
    for y, expected in enumerate(logs):
        table, possible = (
            flat(family.derivatives(np.full(1, y, dtype), None, eta, 3)),
            expected > -1e30,
        )
        tolerance = 1e-9 if dtype is np.float64 else 1e-4
        assert_allclose(table[()][possible], expected[possible], rtol=tolerance, atol=tolerance)
        for term in table.values():
            assert term.dtype == dtype
            assert np.isfinite(np.broadcast_to(term, far.shape)[possible]).all()


@pytest.mark.parametrize(("case", "argument"), [("free", True), ("fixed", 0.2)])
def test_fits_agree_with_mirt(case, argument):
    res, mirt = model(guessing=argument).fit(), MIRT[case]
    assert res.llf == pytest.approx(mirt["llf"], abs=0.002)
    table, names = res.irt_params(), ["discrimination", "difficulty", "guessing"]
    assert_allclose(table[names], mirt["items"], atol=0.003)
    errors = np.array(mirt["se"], dtype=float)
    assert_allclose(table[[f"{name}_se" for name in names]], errors, rtol=0.01)
    assert_allclose(res.information([-1, 0, 1.5])["total"], mirt["information"], rtol=0.003)
    assert_allclose(res.item_fit()["statistic"], mirt["item_fit"], rtol=0.01)
    scores = res.latent_scores()
    assert_allclose(np.c_[scores.mean, scores.sd], mirt["eap"], atol=0.002)
    assert_allclose(res.latent_scores(method="wle").mean["F1"], mirt["wle"], atol=0.003)


def test_m2_is_the_quadratic_form_of_its_definition(free):
    y, z, counts = ANSWERS.to_numpy(), np.linspace(-7, 7, 141), np.array(MIRT["counts"])

    def cells(values):
        intercept, slope, guess = values.reshape(3, -1, 1)
        chance = guess + (1 - guess) * expit(intercept + slope * z)
        return np.exp(y @ np.log(chance) + (1 - y) @ np.log1p(-chance)) @ stats.norm.pdf(z) / 10

    values = free.params.to_numpy()
    expected = m2_by_definition(
        y, counts, cells(values), approx_fprime(values, cells, centered=True)
    )
    assert (free.gof().m2, free.gof().m2_df) == pytest.approx((expected, 7), rel=1e-4)
    # mirt's M2() gives 6.073, since it takes the 2PL's P(1 - P) as the slope of P in the predictor.
    intercept, slope, guess = values.reshape(3, -1, 1)
    chance = guess + (1 - guess) * expit(intercept + slope * z)
    joint = np.exp(y @ np.log(chance) + (1 - y) @ np.log1p(-chance)) * stats.norm.pdf(z) / 10
    errors = (y[:, :, None] - chance) * joint[:, None]
    mirts = np.hstack([errors.sum(2), errors @ z, (errors / chance).sum(2)])
    assert m2_by_definition(y, counts, cells(values), mirts) == pytest.approx(6.073, abs=0.01)


def test_many_posterior_draws_follow_the_density_on_a_dense_grid(free):
    estimate, z = free._estimate, np.linspace(-8, 8, 3201)
    posterior = posterior_of(estimate.design.problem, estimate.values)
    drawn = np.sort(posterior.draws(0, 1280, np.random.default_rng(0))[:, :, 0], axis=0)
    (intercept, slope, guess), y = free.params.to_numpy().reshape(3, -1, 1), ANSWERS.to_numpy()
    chance = guess + (1 - guess) * expit(intercept + slope * z)
    density = np.exp(y @ np.log(chance) + (1 - y) @ np.log1p(-chance) - z**2 / 2)
    below = (density.cumsum(axis=1) - density / 2) / density.sum(axis=1, keepdims=True)
    places = [np.interp(own, z, cdf) for own, cdf in zip(drawn.T, below, strict=True)]
    assert stats.kstest(np.ravel(places), "uniform").pvalue > 0.001


def test_long_data_and_monte_carlo_reach_the_same_maximum(free):
    long = ANSWERS.assign(count=MIRT["counts"]).reset_index().melt(["index", "count"])
    ability = lv.Latent("F1", groups="index", loadings="0 + variable", identify="variance")
    res = lv.GLLAMM.from_formula(
        "value ~ 0 + variable", long, family="binomial", item="variable", guessing=True,
        latent=[ability], freq_weights={"index": "count"},
    ).fit()  # fmt: skip
    assert res.llf == pytest.approx(free.llf, abs=1e-3)
    assert_allclose(res.bse.filter(like="guess"), free.bse.filter(like="guess"), rtol=0.005)
    drawn = free.model.fit_mcem(rng=0)
    assert ((drawn.params - free.params) / free.bse).abs().max() < 0.3


def test_a_guess_of_zero_is_a_boundary_with_the_likelihood_of_two_parameters():
    """Counts that a model with guesses of -0.03 expects, so that no guess above 0 helps."""
    z = np.linspace(-5, 5, 101)
    chance = np.maximum(1.03 * expit(1.5 * z - np.linspace(-1, 1, 7)[:, None]) - 0.03, 1e-6)
    y = ANSWERS.to_numpy()
    likelihood = np.exp(y @ np.log(chance) + (1 - y) @ np.log1p(-chance))
    data = ANSWERS.assign(count=500 * likelihood @ stats.norm.pdf(z))
    res, plain = model(data).fit(), model(data, guessing=False).fit()
    guesses = [f"guess[{item}]" for item in ITEMS]
    assert res.on_boundary == guesses
    assert (res.params[guesses] == 0).all()
    assert (res.irt_params()["guessing"] == 0).all()
    assert res.llf == pytest.approx(plain.llf, abs=1e-5)
    assert_allclose(res.bse.drop(guesses), plain.bse, rtol=1e-3)
    at = {"latent": pd.DataFrame({"F1": [0.5]})}
    assert_allclose(res.get_prediction(**at).se_mean, plain.get_prediction(**at).se_mean, rtol=1e-3)


def test_standard_errors_of_weak_items_are_those_at_the_very_maximum():
    rng = np.random.default_rng(0)
    logit = rng.uniform(0.7, 2, 20) * (rng.normal(size=(3000, 1)) - rng.uniform(-1.5, 1.5, 20))
    guess = rng.uniform(0, 0.25, 20)
    data = pd.DataFrame(1 * (rng.random(logit.shape) < guess + (1 - guess) * expit(logit)))
    data = data.add_prefix("y")
    built = lv.FactorModel.from_formula(
        "~ 1", data, items=list(data), factors=1, family="binomial", guessing=True
    )
    res = built.fit(starts=1)
    again = built.fit(start_params=res.params.replace(0.0, 1e-9))
    assert_allclose(res.bse, again.bse, rtol=0.005)
    assert res.llf == pytest.approx(built.loglike(res.params), abs=0.002)


def test_constraints_on_guesses(free):
    tied = ["guess[y0] = guess[y3]", "guess[y1] = 2 * guess[y4]", "guess[y2] + guess[y6] = 0.5"]
    res = free.model.constrain(tied).fit()
    g = res.params.filter(like="guess").to_numpy()
    assert_allclose([g[0], g[1], g[2]], [g[3], 2 * g[4], 0.5 - g[6]])
    slope = (
        pd.Series(free.model.score(res.params), res.params.index).filter(like="guess").to_numpy()
    )
    assert_allclose([slope[0], 2 * slope[1], slope[2]], [-slope[3], -slope[4], slope[6]], atol=0.05)


def test_predictions_and_simulations_count_the_guesses_and_survive_saving(free, tmp_path):
    z, p = np.linspace(-7, 7, 141), free.params
    guess, slope, intercept = (
        p.filter(like=name).to_numpy()[:, None] for name in ("guess", "loading", "Intercept")
    )
    means = (guess + (1 - guess) * expit(intercept + slope * z)) @ stats.norm.pdf(z) / 10
    free.save(tmp_path / "fit.pkl", remove_data=False)
    loaded = sm.load(tmp_path / "fit.pkl")
    loaded.remove_data()
    assert_allclose(loaded.predict(ANSWERS[:1]).iloc[0], means, rtol=1e-6)
    assert_allclose(free.predict(which="prob").iloc[0], np.c_[1 - means, means].ravel(), rtol=1e-6)
    # Each item's own share of right answers all but fixes its mean.
    errors = np.sqrt(means * (1 - means) / free.nobs)
    assert_allclose(free.get_prediction().se_mean.iloc[0], errors, rtol=0.02)
    assert (np.abs(free.simulate(rng=0)[ITEMS].mean() - means) < 4 * errors).all()


@pytest.mark.parametrize("value", [1, 1.5, -0.1, np.nan, "a"])
def test_a_guess_must_be_a_probability_below_one(value):
    with pytest.raises(ValueError, match=r"guessing=.* probability below 1"):
        model(guessing=value)
