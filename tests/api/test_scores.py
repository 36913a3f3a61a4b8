import matplotlib
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import lvmodels as lv
from lvmodels.integrate.choice import posterior_of

matplotlib.use("agg")
EFFECT = "school:Intercept"


def log_posterior(res, rows):
    """Of one school's effect, written out directly."""
    fixed = res.params["Intercept"] + res.params["x"] * rows.x
    fixed += rows.arm.map(lambda arm: res.params.get(f"arm[T.{arm}]", 0))
    sign = 2 * rows.passed.to_numpy() - 1

    def at(effect):
        linear = np.add.outer(effect, fixed.to_numpy())
        prior = stats.norm.logpdf(effect, scale=res.params[f"sd[{EFFECT}]"])
        return special.log_expit(sign * linear).sum(axis=-1) + prior

    return at


@pytest.fixture(scope="module")
def nested(pupils):
    return lv.GLLAMM.from_formula("score ~ x + (1 | school) + (1 | room)", pupils).fit()


def test_means_and_modes_match_a_direct_calculation(pupils, logit):
    means, modes = logit.latent_scores(), logit.latent_scores(method="mode")
    assert list(means.mean.index) == sorted(set(pupils.school))
    grid = np.linspace(-8, 8, 801)
    for school, rows in list(pupils.groupby("school"))[::6]:
        at = log_posterior(logit, rows)
        weights = special.softmax(at(grid))
        mean = weights @ grid
        assert means.mean[EFFECT][school] == pytest.approx(mean, abs=1e-3)
        assert means.sd[EFFECT][school] ** 2 == pytest.approx(
            weights @ (grid - mean) ** 2, abs=1e-3
        )
        mode = optimize.minimize_scalar(lambda effect, at=at: -at(effect)).x
        curvature = (2 * at(mode) - at(mode + 1e-3) - at(mode - 1e-3)) / 1e-6
        assert modes.mean[EFFECT][school] == pytest.approx(mode, abs=1e-5)
        assert modes.sd[EFFECT][school] == pytest.approx(curvature**-0.5, abs=1e-4)


@pytest.mark.parametrize("method", ["mean", "mode"])
def test_nested_gaussian_scores_match_the_dense_formula(pupils, nested, method):
    params = nested.params
    z = np.hstack([pd.get_dummies(pupils[g], dtype=float) for g in ("school", "room")])
    prior = np.repeat(params[[f"sd[{EFFECT}]", "sd[room:Intercept]"]] ** 2, [30, 90]).to_numpy()
    cov = np.linalg.inv(z.T @ z / params["sigma"] ** 2 + np.diag(1 / prior))
    residuals = pupils.score - params["Intercept"] - params["x"] * pupils.x
    mean, variance = cov @ z.T @ residuals / params["sigma"] ** 2, np.diag(cov)
    for groups, own in [("school", slice(30)), ("room", slice(30, None))]:
        scores = nested.latent_scores(groups, method=method)
        assert np.allclose(scores.mean.squeeze(), mean[own])
        assert np.allclose(scores.sd.squeeze() ** 2, variance[own])
        assert np.allclose(scores.standardized.squeeze(), (mean / np.sqrt(prior - variance))[own])
        assert scores.reliability.item() == pytest.approx(1 - (variance / prior)[own].mean())
    effects = nested.random_effects["s01"]
    assert list(effects.index) == [EFFECT, *(f"room:Intercept[{room}]" for room in (3, 4, 5))]
    assert np.allclose(effects, mean[[1, 33, 34, 35]])


def test_the_level_must_be_named_where_there_are_several(nested, pupils):
    with pytest.raises(ValueError, match="groups='school' or groups='room'"):
        nested.latent_scores()
    with pytest.raises(ValueError, match="no latent variables"):
        lv.GLLAMM.from_formula("score ~ x", pupils).fit().latent_scores()


def test_scores_include_the_structural_part(pupils):
    inside = lv.GLLAMM.from_formula(
        "score ~ x", pupils, latent=[lv.Latent("quality", "school")], structural="quality ~ funds"
    ).fit()
    outside = lv.GLLAMM.from_formula("score ~ x + funds + (1 | school)", pupils).fit(reml=False)
    explained = outside.params["funds"] * pupils.groupby("school").funds.first()
    ours, expected = inside.latent_scores(), outside.latent_scores()
    assert np.allclose(ours.mean.quality, expected.mean[EFFECT] + explained, atol=2e-3)
    assert np.allclose(ours.standardized, expected.standardized, atol=5e-3)
    assert ours.reliability.item() > expected.reliability.item()
    draws = ours.draw(200, rng=0).groupby("school").mean()
    assert ((draws - ours.mean).abs() < 4 * ours.sd / np.sqrt(200)).all(axis=None)


def test_new_clusters_are_scored_under_their_own_labels(pupils, slopes):
    rows = pupils[pupils.school == "s07"]
    new = pd.concat([rows.assign(school="new"), rows.assign(school="absent", score=np.nan)])
    scores, fitted = slopes.latent_scores(data=new), slopes.latent_scores()
    assert np.allclose(scores.mean.loc["new"], fitted.mean.loc["s07"], atol=1e-4)
    assert np.allclose(scores.cov.loc["new"], fitted.cov.loc["s07"], atol=1e-4)
    assert np.allclose(scores.mean.loc["absent"], 0, atol=1e-4)
    assert np.allclose(scores.cov.loc["absent"], slopes.cov_re, atol=1e-4)
    assert scores.standardized.loc["absent"].isna().all()


def test_subjects_without_answers_or_weight_keep_their_place():
    flu = lv.datasets.load_influenza()
    options = {"factors": 1, "family": "binomial"}
    people = flu.loc[flu.index.repeat(flu["count"])]
    people = pd.concat([people, pd.DataFrame({"count": [1]}, index=[99])])
    repeated, weighted = (
        lv.FactorModel.from_formula("y1 + y2 + y3 ~ 1", data, **options, **more)
        .fit()
        .latent_scores()
        for data, more in [(people, {}), (flu, {"freq_weights": "count"})]
    )
    assert repeated.mean.index.equals(people.index) and weighted.mean.index.equals(flu.index)
    assert (repeated.mean.F1[99], repeated.sd.F1[99]) == pytest.approx((0, 1), abs=1e-3)
    assert repeated.reliability.item() == pytest.approx(weighted.reliability.item(), abs=1e-3)
    assert repeated.draw(2, rng=0).loc[1].index.equals(people.index)


def test_plausible_values_follow_a_skewed_posterior(pupils, logit):
    wide = logit.model.constrain(f"sd[{EFFECT}] = 6").fit()
    wide.params[f"sd[{EFFECT}]"] = 6
    rows = pupils[:8].assign(school="all pass", passed=1)
    draws = wide.latent_scores(data=rows).draw(4000, rng=0)[EFFECT]
    grid = np.linspace(-30, 40, 7001)
    cdf = special.softmax(log_posterior(wide, rows)(grid)).cumsum()
    assert stats.skew(draws) > 0.5
    assert stats.kstest(draws, lambda x: np.interp(x, grid, cdf)).pvalue > 0.01


@pytest.mark.parametrize("term", ["", " + (1 | room)"])
def test_scores_of_mass_points(pupils, term):
    res = lv.GLLAMM.from_formula(
        f"passed ~ x + (1 | school){term}", pupils, family="binomial", mass_points={"school": 2}
    ).fit(starts=2)
    locations = res.params.filter(like="location[")
    scores = res.latent_scores("school")
    assert res.cov_re[EFFECT][EFFECT] == pytest.approx(-locations.prod(), rel=1e-6)
    assert np.allclose(np.unique(scores.draw(4, rng=0)), np.sort(locations))
    inner = res.latent_scores("room" if term else "school")
    draws = inner.draw(16, rng=0).groupby(level=1).mean()
    assert ((draws - inner.mean).abs() < 4.5 * inner.sd / 4 + 0.1).all(axis=None)
    if not term:
        modes = res.latent_scores(method="mode").mean[EFFECT]
        nearest = np.abs(scores.mean.to_numpy() - locations.to_numpy()).argmin(axis=1)
        assert np.allclose(modes, locations.iloc[nearest])


def test_scores_follow_a_rotation():
    rng = np.random.default_rng(0)
    factors = rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], 300)
    tests = pd.DataFrame(factors.repeat(3, axis=1) + rng.normal(size=(300, 6))).add_prefix("x")
    res = lv.FactorModel.from_formula(
        " + ".join(tests) + " ~ 1", tests, factors=2, family="gaussian"
    ).fit()
    oblique = res.rotate("oblimin")
    first, second = (r.latent_scores(data=tests).mean @ r.loadings.T for r in (res, oblique))
    assert np.allclose(first, second)
    assert np.allclose(oblique.latent_scores().mean @ oblique.loadings.T, first)
    assert np.allclose(oblique.cov_re, oblique.factor_corr)


def test_the_caterpillar_plot_orders_labelled_units(slopes):
    import matplotlib.pyplot as plt

    scores = slopes.latent_scores()
    assert [ax.get_title() for ax in scores.plot().axes] == list(scores.mean)
    figure, ax = plt.subplots()
    assert scores.plot("school:x", ax=ax) is figure
    ordered = scores.mean["school:x"].sort_values()
    assert [label.get_text() for label in ax.get_xticklabels()] == list(ordered.index)
    assert np.allclose(ax.lines[-1].get_ydata(), ordered)
    plt.close("all")


def test_common_factors_are_scored_alike_with_the_unique_ones_integrated_apart():
    rng = np.random.default_rng(0)
    linear = rng.normal(size=(300, 1)) + 0.7 * rng.normal(size=(300, 4))
    items = pd.DataFrame(rng.binomial(6, special.expit(linear))).add_prefix("y")
    res = lv.BinomialFactorModel.from_formula(
        "y0 + y1 + y2 + y3 ~ 1", items, factors=1, trials=6
    ).fit()
    scores = res.latent_scores()
    (joint,) = posterior_of(res._estimate.design.problem, res._estimate.values).moments()
    assert list(scores.mean) == ["F1"]
    assert np.allclose(scores.mean.F1, joint.mean[:, 0], atol=2e-3)
    assert np.allclose(scores.sd.F1**2, joint.cov[:, 0, 0], atol=2e-3)
