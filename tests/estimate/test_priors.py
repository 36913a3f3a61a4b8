"""Posterior modes, against closed forms, the conditions for a maximum and a general optimiser."""

import pickle
import pickletools
import re
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit
from statsmodels.tools.numdiff import approx_hess

import lvmodels as lv
from lvmodels.core.priors import Prior
from lvmodels.exceptions import IdentificationWarning

SD = "sd[g:Intercept]"
ITEMS = "a + b + c + d + e + f ~ 1"


def clustered(seed=0, sd=1.0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(120, 2)), columns=["x", "z"]).assign(g=np.arange(120) // 6)
    effects = sd * rng.normal(size=(2, 20))[:, data.g]
    data["y"] = rng.normal(1 + data.x + effects[0] + effects[1] * data.z / 2)
    return data.assign(hit=rng.binomial(1, expit(data.x + effects[0])))


def without_variance():
    data = clustered(sd=0)
    return data.assign(y=data.y - 0.8 * data.groupby("g").y.transform("mean"))


def items(loadings=(0.8, 0.7, 0.6, 0.7, 0.6, 0.5)):
    rng = np.random.default_rng(1)
    table = rng.normal(size=(150, 1)) * loadings + 0.7 * rng.normal(size=(150, 6))
    return pd.DataFrame(table, columns=list("abcdef"))


def mixed(priors, formula="y ~ x + (1 | g)", data=None, **options):
    data = clustered() if data is None else data
    return lv.GLLAMM.from_formula(formula, data, priors=priors, **options)


def factor(priors, data=None, factors=1, **options):
    data = items() if data is None else data
    return lv.FactorModel.from_formula(
        ITEMS, data, factors=factors, family="gaussian", priors=priors, **options
    )


def log_posterior(data, priors, vector):
    """Of the random-intercept model, from the multivariate normal density."""
    params = dict(zip(["Intercept", "x", SD, "sigma"], vector, strict=True))
    residuals = (data.y - vector[0] - vector[1] * data.x).to_numpy().reshape(-1, 6)
    covariance = vector[2] ** 2 + vector[3] ** 2 * np.eye(6)
    squares = (residuals @ np.linalg.inv(covariance) * residuals).sum()
    loglike = -(squares + 20 * np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2
    return loglike + sum(prior.logpdf(params[name]) for name, prior in priors.items())


@pytest.mark.parametrize(
    ("frozen", "x", "slope", "bend"),
    [
        (stats.gamma(2.5, scale=1e4), 0.7, 1.5 / 0.7 - 1e-4, -1.5 / 0.49),
        (stats.beta(5, 17), 0.01, 400 - 16 / 0.99, -4e4 - 16 / 0.99**2),
        (stats.norm(1e6, 1e-2), 1e6 + 1, -1e4, -1e4),
        (stats.laplace(0, 1e-3), -1e-12, 1e3, 0),
        (stats.laplace(0, 1e-3), 5.0, -1e3, 0),  # where the density underflows
        (stats.halfnorm(), 0.0, 0, -1),
        (stats.t(3), 2.0, -8 / 7, 4 / 49),
    ],
)
def test_derivatives_of_a_density(frozen, x, slope, bend):
    plain = mixed({"x": frozen})._design.spec.priors["x"]
    prior = Prior(plain["family"], tuple(plain["arguments"]), (-np.inf, np.inf), False)
    found = prior.smooth(np.array([x]))[1:, 0]
    assert_allclose(found, [slope, bend], rtol=1e-5, atol=1e-5 * (1 + abs(slope)))


@pytest.mark.parametrize(
    ("priors", "corner"),
    [
        ({"x": stats.norm(0, 0.2), SD: stats.gamma(2.5, scale=1e4)}, {}),
        ({"x": stats.beta(2, 2, -1, 1), "sigma": stats.invgamma(3, scale=5)}, {}),
        ({"x": stats.laplace(0, 0.1), SD: stats.halfcauchy()}, {}),
        ({SD: stats.expon(scale=0.2)}, {}),
        ({SD: stats.expon(scale=0.02)}, {SD: 0}),
        ({"x": stats.laplace(0.5, 0.01)}, {"x": 0.5}),
        ({"x": stats.halfnorm(2), SD: stats.uniform(0.1, 0.2)}, {"x": 2, SD: 0.3}),
        ({"sigma": stats.uniform(0, 0.9), "x": stats.uniform(-5, 10)}, {"sigma": 0.9}),
    ],
)
def test_mode_and_curvature_match_the_dense_posterior(priors, corner):
    data = clustered()
    res = mixed(priors).fit()
    assert res.converged
    assert not res.reml
    assert set(res.on_boundary) == set(corner)
    assert dict(res.params[[*corner]]) == pytest.approx(corner, abs=1e-12)
    height = partial(log_posterior, data, priors)
    assert res.llf == pytest.approx(log_posterior(data, {}, res.params.to_numpy()), abs=1e-5)
    assert res.llf + res.log_prior == pytest.approx(height(res.params.to_numpy()), abs=1e-5)

    start = [priors[name].median() if name in priors else 1.0 for name in res.params.index]
    with np.errstate(all="ignore"):
        best = optimize.minimize(lambda vector: -height(vector), start, method="Nelder-Mead")
    assert res.llf + res.log_prior > -best.fun - 1e-6

    free = ~res.params.index.isin(corner)

    def given_corner(own):
        vector = res.params.to_numpy(copy=True)
        vector[free] = own
        return height(vector)

    covariance = np.linalg.inv(-approx_hess(res.params.to_numpy()[free], given_corner))
    assert_allclose(res.bse[free], np.sqrt(covariance.diagonal()), rtol=2e-3)


def test_laplace_priors_on_orthogonal_columns_are_soft_thresholding():
    rng = np.random.default_rng(2)
    columns = np.linalg.qr(rng.normal(size=(60, 12)))[0]
    data = pd.DataFrame(columns).add_prefix("x").assign(y=columns @ rng.normal(0, 3, 12))
    formula = "y ~ 0 + " + " + ".join(data.columns[:-1])
    res = mixed({"x*": stats.laplace(0, 0.5)}, formula, data, constraints="sigma = 1").fit()
    least_squares = columns.T @ data.y
    expected = np.sign(least_squares) * np.maximum(np.abs(least_squares) - 2, 0)
    assert 2 < np.count_nonzero(expected) < 10
    assert_allclose(res.params, expected, atol=1e-7)


def test_guesses_on_a_flat_likelihood_reach_the_ends_of_their_prior():
    counts = [3, 6, 2, 11, 1, 1, 3, 4, 1, 8, 0, 16, 0, 3, 2, 15, 10, 29, 14, 81, 3, 28, 15, 80]
    counts += [16, 56, 21, 173, 11, 61, 28, 298]  # Bock and Lieberman's LSAT 6
    lsat = pd.DataFrame(np.ndindex(*[2] * 5), columns=list("abcde")).assign(count=counts)
    res = lv.FactorModel.from_formula(
        "a + b + c + d + e ~ 1", lsat, factors=1, family="binomial", guessing=True,
        freq_weights="count", priors={"guess[*]": stats.uniform(0.1, 0.2)},
    ).fit()  # fmt: skip
    score = pd.Series(res.model.score(res.params), res.params.index)
    assert (res.params.filter(like="guess") == 0.1).all()
    assert (score.filter(like="guess") < 0).all()
    assert_allclose(score.drop(res.on_boundary), 0, atol=1e-3)


def test_a_dispersion_may_have_an_infinite_density_unless_it_runs_there():
    assert mixed({"sigma": stats.gamma(0.01, scale=100)}).fit().converged
    with pytest.raises(ValueError, match="alpha is infinite at 0"):
        mixed({"alpha": stats.gamma(0.5)}, "hit ~ x", family="negbin").fit()


def test_a_prior_speaks_of_the_printed_parameter_when_a_covariate_is_far_from_zero():
    data = clustered(sd=3).eval("z = z + 50")
    priors = {"Intercept": stats.norm(0, 3), SD: stats.lognorm(0.2, scale=50)}
    res = mixed(priors, "y ~ x + z + (z | g)", data).fit()
    params, names = res.params.to_numpy(), list(res.params.index)
    gradient, bends = np.zeros((2, len(params)))
    gradient[0], bends[0] = -params[0] / 9, -1 / 9
    sd, place = res.params[SD], names.index(SD)
    pull = 1 + np.log(sd / 50) / 0.04
    gradient[place], bends[place] = -pull / sd, (pull - 25) / sd**2
    covariance = np.linalg.inv(-res.model.hessian(params) - np.diag(bends))
    assert_allclose(covariance @ (res.model.score(params) + gradient) / res.bse, 0, atol=1e-3)
    assert_allclose(res.bse, np.sqrt(covariance.diagonal()), rtol=2e-3)


def test_priors_choose_the_signs_that_they_prefer():
    positive = factor({"loading[F1,a]": stats.norm(1, 0.1)}).fit()
    negative = factor({"loading[F1,a]": stats.norm(-1, 0.1)}).fit()
    loadings = positive.params.filter(like="loading")
    assert (loadings > 0).all()
    assert_allclose(negative.params[loadings.index], -loadings, atol=1e-6)
    assert negative.log_prior == pytest.approx(positive.log_prior, abs=1e-6)


def test_priors_choose_the_order_of_classes():
    name = "class[1]:mem1:Intercept"
    for mean in -2, 2:
        res = lv.LatentClassModel.from_formula(
            "mem1 + att1 + mem2 + att2 ~ 1", lv.datasets.load_leading_crowd(), classes=2,
            family="binomial", freq_weights="count", priors={name: stats.norm(mean, 1)},
        ).fit(starts=2)  # fmt: skip
        assert res.params[name] * mean > 0
        assert res.log_prior == pytest.approx(stats.norm(mean, 1).logpdf(res.params[name]))


def test_a_normal_about_zero_is_the_same_in_any_orthogonal_rotation():
    data = items().assign(e=lambda d: d.e + d.f, d=lambda d: d.d + d.f)
    priors = {"loading[*]": stats.norm(0, 0.5), "sigma[*]": stats.gamma(5)}
    res = factor(priors | {"a:Intercept": stats.uniform(1, 1)}, data, factors=2).fit(starts=1)
    expected = sum(priors[k].logpdf(res.params.filter(like=k[:-2])).sum() for k in priors)
    assert res.log_prior == pytest.approx(expected)
    with pytest.raises(ValueError, match="rotation"):
        factor({"loading[*]": stats.norm(1, 1)}, factors=2)


def test_a_pattern_skips_what_is_fixed_and_counts_equal_parameters_once():
    prior = stats.norm(1, 0.3)
    model = factor({"loading[*]": prior}, factors={"F": "a + b + c + d + e + f"}, identify="first")
    res = model.constrain(["loading[F,b] = loading[F,c]", "loading[F,d] = 1"]).fit()
    counted = res.params[["loading[F,b]", "loading[F,e]", "loading[F,f]"]]
    assert res.log_prior == pytest.approx(prior.logpdf(counted).sum())
    assert mixed({"x": prior}).constrain("x = 1").fit().log_prior == 0


def test_groups_that_share_nothing_have_the_modes_that_they_have_alone():
    data, tight = items().assign(half=np.arange(150) % 2), stats.norm(-0.5, 0.05)
    priors = {"sigma[*]": stats.uniform(0, 0.7), "loading[F,a]@1": tight}
    factors = {"F": "a + b + c + d + e + f"}
    res = factor(priors, data, factors, by="half").fit()
    for half, own in enumerate([{}, {"loading[F,a]": tight}]):
        alone = factor({"sigma[*]": priors["sigma[*]"]} | own, data[data.half == half], factors)
        expected = alone.fit().params.add_suffix(f"@{half}")
        assert_allclose(res.params[expected.index], expected, atol=1e-4)


def test_the_scale_of_sampling_weights_does_not_weaken_a_prior():
    data = clustered().eval("w = 1 + g % 3").eval("large = 1000 * w")
    small, large = (
        mixed({"x": stats.norm(0, 0.1)}, data=data, sampling_weights={"g": name}).fit()
        for name in ("w", "large")
    )
    assert_allclose(small.params, large.params, rtol=1e-6)
    assert_allclose(small.bse, large.bse, rtol=1e-5)


def test_other_ways_to_fit_use_the_priors():
    priors = {"x": stats.uniform(0, 0.3), "Intercept": stats.norm(1, 0.1)}
    model = mixed(priors, "hit ~ x + (1 | g)", family="binomial")
    exact, drawn, discrete = model.fit(), model.fit_mcem(rng=0), model.fit_npml(starts=2)
    assert_allclose(drawn.params, exact.params, atol=0.03)
    assert [res.params["x"] for res in (exact, drawn, discrete)] == [0.3] * 3
    assert discrete.params["Intercept"] == pytest.approx(1, abs=0.1)
    assert exact.get_influence("refit").d_params["Intercept"].abs().max() < 0.02
    with pytest.raises(ValueError, match=r"fit_npml.*sd\[\*\]"):
        mixed({"sd[*]": stats.gamma(2)}).fit_npml()


def test_profiles_and_intervals_keep_to_the_prior():
    data, priors = without_variance(), {SD: stats.gamma(2, scale=100)}
    res = mixed(priors, data=data).fit()
    assert res.conf_int().loc[SD, 0] > 0
    for limit in res.profile(SD).conf_int():
        best = optimize.minimize(
            lambda v, sd=limit: -log_posterior(data, priors, [v[0], v[1], sd, v[2]]), [0, 1, 1]
        )
        assert res.llf + res.log_prior + best.fun == pytest.approx(1.9207, abs=0.01)
    bounded = mixed({"x": stats.uniform(0, 0.9)}).fit()
    assert bounded.profile("x").conf_int()[1] == 0.9


def test_likelihood_ratios_and_reml_are_refused():
    model = mixed({"x": stats.norm()})
    res, smaller = model.fit(), mixed(None, "y ~ 1 + (1 | g)").fit()
    for test in res.compare_lr_test, res.bootstrap_lr_test:
        with pytest.raises(ValueError, match="posterior mode"):
            test(smaller)
    with pytest.raises(ValueError, match="priors"):
        model.fit(reml=True)


def test_gof_keeps_only_the_tests_that_are_no_likelihood_ratios():
    priors = {"loading[*]": stats.norm(1, 1)}
    with pytest.raises(ValueError, match="posterior mode"):
        factor(priors).fit().gof()
    binary = lv.FactorModel.from_formula(
        ITEMS, items() > 0, factors=1, family="binomial", priors=priors
    )
    test = binary.fit().gof()
    assert np.isnan(test.pvalue)
    assert 0.01 < test.m2_pvalue < 1  # the model is true
    assert "nan" not in str(test.summary()).lower()


def test_saving_keeps_priors_as_plain_data():
    res = mixed({"sd[*]": stats.gamma(a=2.5, scale=10), "x": stats.uniform(0, 0.5)}).fit()
    saved = pickle.dumps(res)
    assert not any("scipy" in str(text) for _, text, _ in pickletools.genops(saved))
    loaded = pickle.loads(saved)
    assert_allclose(loaded.model.fit().params, res.params)
    assert_allclose(loaded.profile(SD, [0.5]).table.lr, res.profile(SD, [0.5]).table.lr)
    loaded.remove_data()
    assert loaded.log_prior == res.log_prior
    for text in "posterior mode", "sd[*] ~ gamma(2.5, scale=10)":
        assert text in str(loaded.summary())


def pasted(text):
    code = re.search(r"priors=(\{.*?\}) in from_formula", " ".join(text.split()))[1]
    return eval(code, {"stats": stats})


def separated(priors):
    data = clustered().eval("marker = 1000 * (hit == 1 and z > 0.5)")
    return mixed(priors, "hit ~ x + marker + (1 | g)", data, family="binomial")


def all_or_none(priors):
    return mixed(priors, "hit ~ 1 + (1 | g)", clustered().eval("hit = g % 2"), family="binomial")


def repeated_item(priors):
    data, factors = (items() > 0).assign(b=lambda d: d.a), {"F": "a + b + c + d"}
    return lv.FactorModel.from_formula(
        "a + b + c + d ~ 1", data, factors=factors, family="binomial", identify="first",
        priors=priors,
    )  # fmt: skip


def separated_by_year(priors):
    data = clustered().eval("hit = x > 0").eval("year = 2000 + x")
    return mixed(priors, "hit ~ year", data, family="binomial")


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ConvergenceWarning")
@pytest.mark.parametrize("model", [separated, all_or_none, repeated_item, separated_by_year])
def test_the_prior_that_a_warning_offers_removes_it(model):
    with pytest.warns(IdentificationWarning) as caught:
        model(None).fit()
    res = model(pasted(str(caught.pop(IdentificationWarning).message))).fit()
    assert res.converged
    assert res.bse.notna().all()
    assert res.params.get("year", np.inf) > 2  # a prior on the intercept would flatten it


def heywood(priors):
    data = items().eval("a = b + c + d + e + f + a / 20")
    return factor(priors, 1e3 * data)


def perfect_correlation(priors):
    data = without_variance().eval("y = y + (g % 5) * (1 + z)")
    return mixed(priors, "y ~ x + (z | g)", data)


@pytest.mark.parametrize(
    "model", [partial(mixed, data=without_variance()), heywood, perfect_correlation]
)
def test_the_prior_that_the_summary_offers_keeps_estimates_inside(model):
    res = model(None).fit()
    assert res.on_boundary
    assert not model(pasted(str(res.summary()))).fit().on_boundary


class Own(stats.rv_continuous):
    def _pdf(self, x):
        return np.exp(-np.abs(x)) / 2


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"sd[h:Intercept]": stats.gamma(2)}, r"sd\[h:Intercept\].*Did you mean"),
        ({"loading[*]": stats.norm()}, r"loading\[\*\].*matches no parameter"),
        ({"Intercept": stats.norm()}, "'Intercept' has nothing to act on: constraint"),
        ({"s*": stats.gamma(2), "sigma": stats.gamma(3)}, "sigma two priors"),
        ({SD: stats.uniform(-2, 1)}, r"sd\[g:Intercept\] has 100% of its mass outside"),
        ({"sigma": stats.norm(-2, 1)}, "sigma has 98% of its mass outside"),
        ({SD: stats.gamma(0.5)}, "infinitely sharp peak at 0"),
        ({"x": stats.beta(2, 0.5)}, "infinitely sharp peak at 1"),
        ({"x": stats.gennorm(0.5, 3)}, "infinitely sharp peak at 3"),
        ({"x": stats.poisson(2)}, "'x' is poisson, which is discrete"),
        ({"x": stats.gamma}, r"'x' is not frozen.*stats.gamma\(a, loc, scale\)"),
        ({"x": stats.norm(0, -1)}, r"'x' is norm\(0, -1\), which is no distribution"),
        ({"x": stats.norm([0, 1])}, "'x' has an array"),
        ({"x": Own(name="norm")()}, "'x' is a Own.*saved model"),
        ({"x": (0, 1)}, "'x' is a tuple"),
        (stats.norm(), "priors must be a dict"),
    ],
)
def test_bad_priors_are_refused_by_name(priors, message):
    with pytest.raises(ValueError, match=message):
        mixed(priors, constraints="Intercept = 0")


@pytest.mark.parametrize(("shape", "seed"), [(2, 3), (4, 3), (4, 4)])
def test_a_correlation_beside_an_sd_of_zero_rests_at_its_priors_mode(shape, seed):
    rng, n = np.random.default_rng(seed), 500
    g, h, x = rng.integers(25, size=n), rng.integers(12, size=n), rng.normal(size=n)
    eta = 0.5 * x + 0.7 * rng.normal(size=25)[g] + 0.5 * rng.normal(size=12)[h]
    data = pd.DataFrame({"g": g, "h": h, "x": x, "y": rng.random(n) < 1 / (1 + np.exp(-eta))})
    priors = {"corr[*]": stats.beta(shape, 2, loc=-1, scale=2)}
    res, without = (
        lv.GLLAMM.from_formula(f"y ~ x + ({x} | g) + (1 | h)", data, family="binomial", **own).fit()
        for x, own in [("x", {"priors": priors}), ("1", {})]
    )
    assert res.converged and res.on_boundary == ["sd[g:x]"]
    assert res.llf == pytest.approx(without.llf, abs=0.01)
    assert res.params["corr[g:Intercept,g:x]"] == pytest.approx(1 - 2 / shape, abs=0.02)


@pytest.mark.parametrize("seed", range(4))
def test_a_correlation_prior_at_a_distant_origin_finds_the_modes_with_one_effect(seed):
    rng, g = np.random.default_rng(seed), np.arange(120) // 6
    x, (u, v) = rng.normal(size=120), rng.normal(size=(2, 20))
    data = pd.DataFrame({"g": g, "x": x + 20, "y": rng.normal(0.7 * u[g] + 0.4 * v[g] * x)})
    prior = stats.beta(2, 2, loc=-1, scale=2)
    res = lv.GLLAMM.from_formula("y ~ x + (x | g)", data, priors={"corr[*]": prior}).fit()
    simpler = [lv.GLLAMM.from_formula(f"y ~ x + ({z} | g)", data).fit().llf for z in ("1", "0 + x")]
    assert res.converged
    assert res.llf + res.log_prior > max(simpler) + prior.logpdf(0) - 0.005


def test_a_prior_that_forbids_a_distant_slopes_correlation_ends_at_its_corner():
    rng, (g, t) = np.random.default_rng(2), np.divmod(np.arange(240), 6)
    u, v = rng.normal(size=(40, 2)).T
    data = pd.DataFrame({"g": g, "t": t + 5, "y": rng.normal(u[g] + 0.4 * v[g] * (t - 2.5))})
    res = lv.GLLAMM.from_formula("y ~ t + (t | g)", data, priors={"corr[*]": stats.uniform()}).fit()
    apart = lv.GLLAMM.from_formula("y ~ t + (t || g)", data).fit()
    assert res.converged and res.llf == pytest.approx(apart.llf, abs=1e-3)
