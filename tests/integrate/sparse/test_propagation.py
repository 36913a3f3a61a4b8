"""Crossed groups in other families than the Gaussian."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import lvmodels as lv

CROSSED = "y ~ x + (1 | a) + (1 | b)"


def simulated(family="binomial", seed=0, units=60, each=4, items=8, sd=1.5):
    rng = np.random.default_rng(seed)
    a = np.repeat(np.arange(units), each)
    b, x = rng.integers(items, size=len(a)), rng.normal(size=len(a))
    eta = 0.5 * x + sd * rng.normal(size=units)[a] + 0.7 * rng.normal(size=items)[b]
    latent, mean, chance = eta + rng.logistic(size=len(a)), np.exp(eta / 2), special.expit(eta / 2)
    y = {
        "binomial": 1 * (latent > 0),
        "ordinal": np.digitize(latent, [-1, 0.5, 2]),
        "poisson": rng.poisson(mean),
        "negbin": rng.poisson(3 * mean * rng.gamma(2, 0.5, len(a))),
        "gamma": mean * rng.gamma(3, 1 / 3, len(a)),
        "beta": rng.beta(8 * chance, 8 * (1 - chance)),
    }[family]
    other = (a + rng.integers(1, units, len(a))) % units
    return pd.DataFrame({"y": y, "x": x, "a": a, "b": b, "c": a % 6, "d": a % 3, "other": other})


def plausible(model):
    """Values near enough to the truth, and far enough from the maximum to have a score."""
    names = pd.Series(model.exog_names)
    values = np.where(names.str.match("sd|alpha|shape|prec|phi|loading"), 0.9, 0.2)
    cuts = names.str.startswith("cut").to_numpy()
    values[cuts] = np.linspace(-1, 2, cuts.sum())
    return values


def differences(function, values, step=1e-4):
    moves = step * np.eye(len(values))
    return np.array([function(values + h) - function(values - h) for h in moves]) / (2 * step)


@pytest.mark.parametrize("family", ["binomial", "ordinal", "poisson", "negbin", "gamma", "beta"])
def test_one_grouping_agrees_with_adaptive_quadrature(family):
    """The second grouping's SD is held at next to nothing."""
    frame = simulated(family)
    nested = lv.GLLAMM.from_formula("y ~ x + (1 | a)", frame, family=family).fit()
    crossed = lv.GLLAMM.from_formula(
        CROSSED, frame, family=family, constraints="sd[b:Intercept] = 0.0001"
    ).fit()
    assert crossed.converged and crossed.integration.accurate
    assert crossed.llf == pytest.approx(nested.llf, abs=0.02)
    names = nested.params.index
    assert ((crossed.params[names] - nested.params) / nested.bse).abs().max() < 0.02
    assert list(crossed.bse[names]) == pytest.approx(list(nested.bse), rel=0.01)
    ours, exact = crossed.latent_scores("a"), nested.latent_scores("a")
    assert ours.mean.to_numpy() == pytest.approx(exact.mean.to_numpy(), abs=0.01)
    assert ours.sd.to_numpy() == pytest.approx(exact.sd.to_numpy(), rel=0.01)
    means = crossed.predict(latent="posterior"), nested.predict(latent="posterior")
    assert np.asarray(means[0]) == pytest.approx(np.asarray(means[1]), rel=0.01, abs=0.003)


@pytest.mark.parametrize(
    "formula, family, latent",
    [
        ("y ~ x + (1 + x | a) + (1 | b)", "binomial", []),
        ("y ~ x + (1 | c/a) + (1 | b)", "ordinal", []),
        ("y ~ x + (1 | b)", "negbin", [lv.Latent("f", groups=["a", "other"])]),
        ("y ~ x + (1 | b)", "poisson", [lv.Latent("f", groups="a", loadings="1 + d")]),
    ],
    ids=["slopes", "nested", "members", "loadings"],
)
def test_the_score_is_the_slope_of_the_log_likelihood(formula, family, latent):
    """It holds the sites, so it differs by the slope of the terms that are left out."""
    frame = simulated(family, units=18, items=5)
    model = lv.GLLAMM.from_formula(formula, frame, family=family, latent=latent)
    values = plausible(model)
    assert model.score(values) == pytest.approx(differences(model.loglike, values), abs=0.05)


@pytest.mark.parametrize("family", ["ordinal", "negbin", "beta"])
def test_laplace_with_one_grouping_is_the_nested_rule(family):
    frame = simulated(family)
    nested = lv.GLLAMM.from_formula("y ~ x + (1 | a)", frame, family=family)
    crossed = lv.GLLAMM.from_formula(
        CROSSED, frame, family=family, constraints="sd[b:Intercept] = 0.0001"
    )
    nested, crossed = nested.fit(integration="laplace"), crossed.fit(integration="laplace")
    assert crossed.llf == pytest.approx(nested.llf, abs=1e-4)
    names = nested.params.index
    assert list(crossed.params[names]) == pytest.approx(list(nested.params), rel=1e-3, abs=1e-4)
    assert list(crossed.bse[names]) == pytest.approx(list(nested.bse), rel=2e-3)


@pytest.mark.parametrize(
    "option", [{"inflation": "1"}, {"guessing": 0.2}], ids=["zeros", "guesses"]
)
def test_densities_that_are_not_log_concave_agree_with_adaptive_quadrature(option):
    family = "poisson" if "inflation" in option else "binomial"
    frame = simulated(family, each=8, sd=2.5)
    frame.loc[::5, "y"] = int("guessing" in option)
    nested = lv.GLLAMM.from_formula("y ~ x + (1 | a)", frame, family=family, **option).fit()
    crossed = lv.GLLAMM.from_formula(
        CROSSED, frame, family=family, constraints="sd[b:Intercept] = 0.0001", **option
    ).fit()
    names = nested.params.index
    assert crossed.converged and crossed.llf == pytest.approx(nested.llf, abs=0.02)
    assert ((crossed.params[names] - nested.params) / nested.bse).abs().max() < 0.02
    assert list(crossed.bse[names]) == pytest.approx(list(nested.bse), rel=0.01)


def test_inflated_counts_take_few_steps():
    """Among thousands of rows, some have a density with no curvature at their mean."""
    frame = simulated("poisson", units=500, each=8, items=20)
    frame.loc[::5, "y"] = 0
    res = lv.GLLAMM.from_formula(CROSSED, frame, family="poisson", inflation="1").fit()
    assert res.converged and res.mle_retvals["iterations"] < 15


def test_scores_with_slopes_outside_the_largest_grouping():
    """The largest grouping's SD is held at next to nothing, so adaptive quadrature serves."""
    frame = simulated("poisson", units=80, each=1, items=12)
    given = ["sd[b:Intercept] = 1.5", "sd[b:x] = 1", "corr[b:Intercept,b:x] = 0.4"]
    nested = lv.GLLAMM.from_formula("y ~ x + (x | b)", frame, family="poisson", constraints=given)
    crossed = lv.GLLAMM.from_formula(
        "y ~ x + (1 | a) + (x | b)",
        frame.assign(a=frame.a // 2),
        family="poisson",
        constraints=[*given, "sd[a:Intercept] = 0.0001"],
    )
    ours, exact = crossed.fit().latent_scores("b"), nested.fit().latent_scores("b")
    assert ours.mean.to_numpy() == pytest.approx(exact.mean.to_numpy(), abs=0.01)
    assert ours.cov.to_numpy() == pytest.approx(exact.cov.to_numpy(), abs=0.005)


def test_draws_of_a_unit_with_like_responses_are_skewed():
    """Against a grid over that unit's effect."""
    frame = simulated(units=30, sd=4)
    given = {"Intercept": 0, "sd[a:Intercept]": 4, "sd[b:Intercept]": 0.0001}
    constraints = [f"{name} = {value}" for name, value in given.items()]
    res = lv.GLLAMM.from_formula(CROSSED, frame, family="binomial", constraints=constraints).fit()
    unit, u = frame.groupby("a").y.sum().idxmin(), np.linspace(-24, 24, 2001)
    eta = res.params["x"] * frame.x[frame.a == unit].to_numpy()[:, None] + u
    cdf = np.cumsum(special.expit(-eta).prod(axis=0) * stats.norm.pdf(u / 4))
    draws = res.latent_scores("a").draw(4000, rng=0)["a:Intercept"].xs(unit, level=-1)
    shares = [0.05, 0.5, 0.95]
    exact = np.interp(shares, cdf / cdf[-1], u)
    assert np.quantile(draws, shares) == pytest.approx(exact, abs=0.2)  # a normal misses by 0.45


@pytest.mark.parametrize("formula", [CROSSED, "y ~ x + (1 | c/a) + (1 | b)"])
def test_the_analytic_part_of_the_information_is_the_slope_of_the_score(formula):
    model = lv.GLLAMM.from_formula(formula, simulated(units=90, each=8), family="binomial")
    res = model.fit()
    cov = np.linalg.inv(-model.hessian(res.params))
    inside = res.bse.notna().to_numpy()
    assert list(res.bse[inside]) == pytest.approx(list(cov.diagonal()[inside] ** 0.5), rel=0.005)


def test_rare_responses_of_many_subjects_against_a_triple_quadrature():
    """Each of two raters sees every subject, so there are four patterns of responses."""
    counts, patterns = np.array([880, 50, 30, 40]), np.array([[0, 0], [1, 0], [0, 1], [1, 1]])
    y = patterns.repeat(counts, axis=0)
    a, b = np.indices(y.shape).reshape(2, -1)
    frame = pd.DataFrame({"y": y.ravel(), "a": a, "b": b})
    model = lv.GLLAMM.from_formula("y ~ 1 + (1 | a) + (1 | b)", frame, family="binomial")
    z, v = np.linspace(-6, 6, 81), np.linspace(-2, 2, 81)
    chance = special.expit(-5 + v[:, None] + 3 * z)
    outcomes, weight = [1 - chance, chance], stats.norm.pdf(z) * (z[1] - z[0])
    logs = np.log([(outcomes[one] * weight) @ outcomes[other].T for one, other in patterns])
    prior = stats.norm.logpdf(v) + np.log(v[1] - v[0])
    exact = special.logsumexp(np.tensordot(counts, logs, 1) + np.add.outer(prior, prior))
    given = {"Intercept": -5, "sd[a:Intercept]": 3, "sd[b:Intercept]": 1}
    values = [given[name] for name in model.exog_names]
    # Without the term for pairs of units the error is 0.09.
    assert model.loglike(values) == pytest.approx(exact, abs=0.05)


def test_two_raters_against_a_double_quadrature():
    """Given the raters' two effects, the subjects are independent."""
    frame = simulated(units=25, each=3, items=2, sd=2)
    given = {"Intercept": 0.2, "x": 0.5, "sd[a:Intercept]": 2.0, "sd[b:Intercept]": 0.7}
    z = np.linspace(-6, 6, 41)
    log_weight = stats.norm.logpdf(z) + np.log(z[1] - z[0])
    raters = np.stack(np.meshgrid(z, z)).reshape(2, -1)
    eta = (0.2 + 0.5 * frame.x.to_numpy())[:, None] + 0.7 * raters[frame.b]
    logs = special.log_expit((2 * frame.y.to_numpy() - 1)[:, None, None] * (eta[..., None] + 2 * z))
    subjects = special.logsumexp(logs.reshape(25, 3, -1, len(z)).sum(axis=1) + log_weight, axis=2)
    exact = special.logsumexp(subjects.sum(axis=0) + np.add.outer(log_weight, log_weight).ravel())
    model = lv.GLLAMM.from_formula(CROSSED, frame, family="binomial")
    assert model.loglike([given[name] for name in model.exog_names]) == pytest.approx(
        exact,
        abs=0.03,  # the manual promises 0.1
    )


def test_the_log_likelihood_ignores_earlier_calls_the_order_of_rows_and_their_merging():
    frame = simulated("poisson").assign(count=lambda d: 1 + d.index % 2)
    model = lv.GLLAMM.from_formula(CROSSED, frame, family="poisson", freq_weights="count")
    values = plausible(model)
    first = model.loglike(values)
    model.loglike(2 * values), model.fit()
    assert model.loglike(values) == first
    shuffled = frame.sample(frac=1, random_state=0)
    other = lv.GLLAMM.from_formula(CROSSED, shuffled, family="poisson", freq_weights="count")
    assert other.loglike(values) == pytest.approx(first, abs=1e-8)
    repeated = frame.loc[frame.index.repeat(frame["count"])].reset_index()
    other = lv.GLLAMM.from_formula(CROSSED, repeated, family="poisson")
    assert other.loglike(values) == pytest.approx(first, abs=0.05)


def test_a_variance_of_zero_is_a_boundary_estimate():
    """Every answer is given once to each of two raters, who therefore cannot differ."""
    frame = pd.concat([simulated(each=3).assign(b=rater) for rater in (0, 1)], ignore_index=True)
    crossed = lv.GLLAMM.from_formula(CROSSED, frame, family="binomial").fit()
    nested = lv.GLLAMM.from_formula("y ~ x + (1 | a)", frame, family="binomial").fit()
    assert crossed.converged and crossed.on_boundary == ["sd[b:Intercept]"]
    assert crossed.llf == pytest.approx(nested.llf, abs=0.03)


def test_clusters_that_contain_both_groupings_add_up():
    frame = simulated(units=24, items=3)
    model = lv.GLLAMM.from_formula(
        "y ~ x + (1 | c) + (1 | c:a) + (1 | c:b)", frame, family="binomial"
    )
    values = plausible(model)
    assert model.loglikeobs(values).sum() == pytest.approx(model.loglike(values), abs=1e-6)
    slopes = differences(model.loglikeobs, values).T
    assert model.score_obs(values) == pytest.approx(slopes, abs=0.05)


def test_other_rules_and_several_predictors_are_refused():
    with pytest.raises(ValueError, match="crossed"):
        lv.GLLAMM.from_formula(CROSSED, simulated(), family="binomial").fit(integration="adaptive")
    with pytest.raises(ValueError, match="one predictor"):
        lv.GLLAMM.from_formula(CROSSED, simulated("ordinal"), family="multinomial").fit()


def test_climbs_that_fail_on_the_slope_do_not_prolong_the_search():
    rng = np.random.default_rng(2)
    person, item = np.indices((14, 20)).reshape(2, -1)
    x = (person + item) % 2 - 0.5
    eta = 0.5 * x + rng.normal(size=14)[person] + 0.6 * rng.normal(size=20)[item]
    data = pd.DataFrame({"y": rng.poisson(np.exp(eta)), "x": x, "person": person, "item": item})
    res = lv.GLLAMM.from_formula("y ~ x + (x | person) + (1 | item)", data, family="poisson").fit()
    reached = res._estimate.maximum.start_loglikes
    assert len(reached) == 8 and min(reached) < res.llf - 1
    assert max(reached) == pytest.approx(res.llf, abs=0.02)
