"""Wide rows that could not have only zeros, against a likelihood written out on a grid."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from margin_checks import m2_by_definition
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, gamma, softmax
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import lvmodels as lv

ITEMS = ["a", "b", "c", "d"]
Z = np.linspace(-6, 6, 49)
PRIOR = softmax(-Z * Z / 2)


def histories(size=250, gaps=0.0, counts=False):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(size, 1))
    eta = np.linspace(-1.5, -0.5, 4) + 0.4 * x + rng.normal(size=(size, 1))
    y = rng.poisson(np.exp(eta)) if counts else rng.binomial(1, expit(eta))
    data = pd.DataFrame(1.0 * y, columns=ITEMS).mask(rng.random(y.shape) < gaps)
    data = data.assign(x=x, w=rng.integers(1, 4, size))
    return data[data[ITEMS].sum(axis=1) > 0].reset_index(drop=True)


def rasch(data, formula="~ 1", **options):
    options = {"family": "binomial", "truncated": True} | options
    return lv.FactorModel.from_formula(
        formula, data, items=ITEMS, factors={"F": " + ".join(ITEMS)},
        constraints=[f"loading[F,{item}] = 1" for item in ITEMS], **options,
    )  # fmt: skip


def chances(p, data, counts=False):
    """Each row's likelihood if nothing were truncated, and that of only zeros."""
    own, zeros = np.ones((2, len(data), len(Z)))
    for item in ITEMS:
        y, x = data[[item]].to_numpy(), data[["x"]].to_numpy()
        eta = p[f"{item}:Intercept"] + p.get(f"{item}:x", 0) * x + p["sd[F]"] * Z
        zero = np.exp(-np.exp(eta)) if counts else expit(-eta)
        own *= np.nan_to_num(zero * np.exp(y * eta) / gamma(y + 1), nan=1)
        zeros *= np.where(np.isnan(y), 1, zero)
    return own @ PRIOR, zeros @ PRIOR


@pytest.mark.parametrize(
    ("formula", "gaps", "family", "rule"),
    [
        ("~ 1", 0, "binomial", "shared grid"),
        ("~ 1", 0.15, "poisson", ""),
        ("~ x", 0.15, "binomial", "adaptive"),
    ],
)
def test_the_likelihood_its_derivatives_and_the_population(formula, gaps, family, rule):
    counts = family == "poisson"
    data = histories(gaps=gaps, counts=counts)
    res = rasch(data, formula, family=family, freq_weights="w").fit()
    assert rule in res.integration.rule
    w, p = data["w"].to_numpy(), res.params

    def at(values):
        return chances(dict(zip(p.index, values, strict=True)), data, counts)

    def each(values):
        own, zeros = at(values)
        return np.log(own / (1 - zeros))

    scores = approx_fprime(p.to_numpy(), each, centered=True)
    cov = np.linalg.inv(-approx_hess(p.to_numpy(), lambda values: w @ each(values)))
    assert res.llf == pytest.approx(w @ each(p), abs=1e-3)
    assert_allclose(w @ scores, 0, atol=0.01)
    assert_allclose(res.bse, np.sqrt(np.diag(cov)), rtol=0.003)
    sandwich = cov @ (scores.T * w) @ scores @ cov * w.sum() / (w.sum() - 1)
    assert_allclose(res.model.fit(cov_type="robust").bse, np.sqrt(np.diag(sandwich)), rtol=0.003)

    seen, size = 1 - at(p)[1], res.population_size().iloc[0]
    slope = approx_fprime(p.to_numpy(), lambda values: w @ (1 / (1 - at(values)[1])))
    total, variance = w @ (1 / seen), slope @ cov @ slope + w @ ((1 - seen) / seen**2)
    missed = total - w.sum()
    spread = np.exp(1.959964 * np.sqrt(np.log1p(variance / missed**2)))
    expected = [total, np.sqrt(variance), w.sum() + missed / spread, w.sum() + missed * spread]
    assert_allclose(size, expected, rtol=0.002)


def test_classes_and_unique_factors_divide_by_their_own_chance_of_being_seen():
    data, options = histories(400), {"items": ITEMS}
    doubled = data[ITEMS] + data[ITEMS].to_numpy()[::-1]
    for build, rows, own in [
        (lv.LatentClassModel, data, {"classes": 2, "family": "binomial"}),
        (lv.BinomialFactorModel, doubled, {"factors": 1, "trials": 2}),
    ]:
        whole = pd.concat([rows[ITEMS], rows[ITEMS][:1] * 0], ignore_index=True)
        plain = build.from_formula("~ 1", whole, **options, **own)
        model = build.from_formula("~ 1", rows, truncated=True, **options, **own)
        p = pd.Series(np.linspace(0.3, 0.9, len(model.exog_names)), model.exog_names)
        logs = plain.loglikeobs(p)
        assert_allclose(model.loglikeobs(p), logs[:-1] - np.log1p(-np.exp(logs[-1])), atol=1e-4)
        step = 1e-4 * np.random.default_rng(0).normal(size=len(p))
        change = (model.score(p + step) - model.score(p - step)) / 2
        assert_allclose(model.hessian(p) @ step, change, atol=2e-5)


@pytest.fixture(scope="module")
def fitted():
    return rasch(histories(2000)).fit()


def test_predictions_simulations_and_tests_of_fit_describe_the_rows_that_are_seen(fitted):
    every = pd.DataFrame(list(product([0.0, 1.0], repeat=4))[1:], columns=ITEMS).assign(x=0.0)
    y, p, size = every[ITEMS].to_numpy(), fitted.params, fitted.nobs

    def cells(values):
        own, zeros = chances(dict(zip(p.index, values, strict=True)), every)
        return own / (1 - zeros)

    shares, slopes = cells(p), approx_fprime(p.to_numpy(), cells, centered=True)
    found = fitted.get_prediction()
    assert_allclose(found.predicted_mean.iloc[0], shares @ y, rtol=1e-5)
    variances = np.diag(y.T @ slopes @ fitted.cov_params().to_numpy() @ slopes.T @ y)
    assert_allclose(found.se_mean.iloc[0], np.sqrt(variances), rtol=1e-3)
    assert_allclose(fitted.predict(which="prob").iloc[0, ::2], 1 - shares @ y, rtol=1e-5)

    def counted(frame):
        return np.bincount((frame[ITEMS] @ [8, 4, 2, 1]).astype(int), minlength=16)

    drawn = counted(fitted.simulate(pd.DataFrame(index=range(20_000)), rng=0))
    assert drawn[0] == 0
    assert stats.chisquare(drawn[1:], 20_000 * shares).pvalue > 0.001

    observed, fit = counted(histories(2000))[1:], fitted.gof()
    assert (fit.df, len(fit.table)) == (15 - 1 - 5, 15)
    assert fit.g2 == pytest.approx(2 * observed @ np.log(observed / size / shares), abs=1e-3)
    expected = m2_by_definition(y, observed, shares, slopes)
    assert (fit.m2, fit.m2_df) == pytest.approx((expected, 5), rel=1e-3)


def test_the_checks_of_a_true_model_pass(fitted):
    residuals = fitted.get_residuals("quantile", rng=0).to_numpy()
    assert stats.kstest(residuals.ravel(), "norm").pvalue > 0.001
    assert abs(residuals[:, -1].mean()) < 0.1
    zeros = fitted.check_responses(40, rng=0).loc["zeros"]
    assert zeros["expected"] == pytest.approx(zeros["observed"], rel=0.01)


def test_monte_carlo_em_and_a_saved_fit_keep_the_truncation(fitted, tmp_path):
    drawn = fitted.model.fit_mcem(rng=0)
    assert drawn.llf == pytest.approx(fitted.llf, abs=0.05)
    assert_allclose(drawn.bse, fitted.bse, rtol=0.1)
    fitted.save(tmp_path / "fit.pkl")
    loaded = sm.load(tmp_path / "fit.pkl")
    assert_allclose(loaded.population_size(), fitted.population_size())
    loaded.remove_data()
    assert_allclose(loaded.predict(histories()[:1]), fitted.predict()[:1])


def test_the_population_of_long_counts():
    """Van der Heijden and others' (2003) estimate, from statsmodels' truncated Poisson fit."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=600), "g": np.arange(600) % 30})
    data = data.assign(y=rng.poisson(np.exp(0.4 * data["x"]))).query("y > 0")
    exog = sm.add_constant(data["x"].to_numpy())
    peer = sm.TruncatedLFPoisson(data["y"].to_numpy(), exog).fit(method="newton", disp=False)
    mean = np.exp(exog @ peer.params)
    seen = -np.expm1(-mean)
    slope = (mean * (1 - seen) / seen**2) @ exog
    variance = slope @ peer.cov_params() @ slope + np.sum((1 - seen) / seen**2)
    options = {"family": "poisson", "truncated": True}
    size = lv.GLLAMM.from_formula("y ~ x", data, **options).fit().population_size()
    assert_allclose(size.iloc[0, :2], [np.sum(1 / seen), np.sqrt(variance)], rtol=1e-4)
    with pytest.raises(ValueError, match="without random effects"):
        lv.GLLAMM.from_formula("y ~ x + (1 | g)", data, **options).fit().population_size()


@pytest.mark.parametrize("formula", ["~ 1", "~ x"])
def test_without_recaptures_in_a_group_its_size_has_no_limit(formula):
    data = pd.DataFrame(np.eye(4)[np.arange(40) % 4], columns=ITEMS).assign(x=1)
    if formula == "~ x":
        data = pd.concat([data, histories().assign(x=0)[list(data)]], ignore_index=True)
    model = lv.FactorModel.from_formula(
        formula, data, items=ITEMS, factors=0, family="binomial", truncated=True
    )
    with pytest.warns(lv.IdentificationWarning, match="no limit"):
        res = model.fit()
    with pytest.warns(UserWarning, match="do not determine the population size"):
        assert res.population_size().iloc[0, 1:].isna().all()


def test_a_class_that_is_always_caught_leaves_the_size_its_error():
    """The counts are those that a probability of 1.01 would give."""
    y = np.array(list(product([0, 1], repeat=4))[1:])
    classes = np.array([[0.3, 0.3, 0.3, 0.3], [1.01, 0.7, 0.7, 0.7]])[:, None]
    counts = [700, 300] @ np.where(y, classes, 1 - classes).prod(axis=2)
    data = pd.DataFrame(y, columns=ITEMS).assign(w=counts)
    options = {"items": ITEMS, "classes": 2, "family": "binomial", "truncated": True}
    model = lv.LatentClassModel.from_formula("~ 1", data, freq_weights="w", **options)
    res = model.fit()
    (name,) = res.on_boundary
    held = model.constrain(f"{name} = 20").fit(start_params=res.params.mask(res.bse.isna(), 20))
    assert_allclose(res.population_size(), held.population_size(), rtol=1e-3)


def test_a_class_that_is_never_caught_leaves_the_size_undetermined():
    """Rows seen once are in excess, as from ever more rows that are ever harder to see."""
    y = np.array(list(product([0, 1], repeat=4))[1:])
    data = pd.DataFrame(y, columns=ITEMS).assign(w=np.array([0, 60, 18, 20, 20])[y.sum(axis=1)])
    res = rasch(data, mass_points=2, freq_weights="w").fit()
    with pytest.warns(UserWarning, match="do not determine the population size"):
        assert res.population_size()["std err"].isna().all()


def test_a_mass_point_that_is_always_caught_adds_its_rows_to_the_size():
    y = np.array(list(product([0, 1], repeat=4))[1:])
    data = pd.DataFrame(y, columns=ITEMS).assign(w=np.array([0, 40, 21, 9, 60])[y.sum(axis=1)])
    found = rasch(data, mass_points=2, freq_weights="w").fit().population_size().iloc[0]
    # The other point's rows that are seen 1 to 3 times give its odds, and so the number missed.
    times, counts = np.arange(1, 4), np.array([160, 126, 36])
    ways = np.array([4, 6, 4])
    poisson = sm.GLM(counts, sm.add_constant(times), sm.families.Poisson(), offset=np.log(ways))
    fit = poisson.fit()
    missed = np.exp(fit.params[0])
    assert found["estimate"] == pytest.approx(data["w"].sum() + missed, rel=1e-3)
    assert found["std err"] == pytest.approx(np.sqrt(missed + (missed * fit.bse[0]) ** 2), rel=0.01)


@pytest.mark.filterwarnings("ignore::lvmodels.IdentificationWarning")
def test_a_mass_point_too_many_leaves_the_size_its_error():
    rng, items = np.random.default_rng(8), [*ITEMS, "e"]
    y = rng.random((80, 5)) < expit(0.3 * rng.normal(size=(80, 1)) - 0.4)
    data = pd.DataFrame(1 * y[y.any(axis=1)], columns=items)
    options = {"items": items, "factors": {"F": " + ".join(items)}, "family": "binomial"}
    options |= {"constraints": [f"loading[F,{item}] = 1" for item in items], "truncated": True}
    two, three = (
        lv.FactorModel.from_formula("~ 1", data, mass_points=k, **options).fit() for k in (2, 3)
    )
    assert three.bse.isna().any()
    assert_allclose(three.population_size(), two.population_size(), rtol=0.01)


def test_what_cannot_be_truncated_is_refused_by_name():
    data = histories()
    with pytest.raises(ValueError, match=r"only zeros .* these do: 3\."):
        rasch(data.assign(**{item: data[item].mask(data.index == 3, 0) for item in ITEMS}))
    with pytest.raises(ValueError, match="'a' is gaussian"):
        rasch(data, family="gaussian")
    with pytest.raises(ValueError, match="groups of 'w'"):
        rasch(data, latent=[lv.Latent("site", groups="w")])
    with pytest.raises(ValueError, match="needs a model with truncated=True"):
        rasch(histories(counts=True), family="poisson", truncated=False).fit().population_size()


def test_groups_that_share_nothing_are_the_separate_fits():
    data = histories(900)
    data["site"] = np.where(data["x"] > 0, "north", "south")
    both = rasch(data, by="site").fit()
    alone = [rasch(own).fit() for _, own in data.groupby("site")]
    sizes = [one.population_size()["estimate"].sum() for one in (both, *alone)]
    assert sizes[0] == pytest.approx(sum(sizes[1:]), rel=1e-3)
    assert_allclose(
        both.predict(), pd.concat([one.predict() for one in alone]).sort_index(), 0, 1e-3
    )
    assert both.gof().m2 == pytest.approx(sum(one.gof().m2 for one in alone), rel=0.01)
    assert_allclose(
        both.gof().residuals, pd.concat([one.gof().residuals for one in alone]), 0, 1e-3
    )


def test_shares_and_standardised_figures_count_the_rows_that_were_missed():
    rng = np.random.default_rng(0)
    z = rng.integers(2, size=20_000)
    shy = rng.random(len(z)) < np.where(z, 0.9, 0.1)
    chance = np.where(shy, 0.15, 0.7)[:, None]
    data = pd.DataFrame(rng.binomial(1, chance, (len(z), 5)), columns=list("abcde")).assign(z=z)
    res = lv.LatentClassModel.from_formula(
        "a + b + c + d + e ~ 1", data.query("a + b + c + d + e > 0"), classes=2,
        family="binomial", membership="z", truncated=True,
    ).fit()  # fmt: skip
    assert_allclose(res.class_probs, 0.5, 0, 0.02)

    chance = expit(rng.normal(2 * z - 3))[:, None]
    data[ITEMS] = rng.binomial(1, chance, (len(z), 4))
    res = rasch(data.query("a + b + c + d > 0"), structural="F ~ z").fit()
    assert res.rsquared["F"] == pytest.approx(0.5, abs=0.03)
