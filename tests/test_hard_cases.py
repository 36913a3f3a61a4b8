"""Kinds of fault that users have met in programs of this type, through the public interface.

Others are tested beside their parts: numbers stored as text, unordered ordinal labels and ambiguous
weights in design/test_refusals.py; the constant inside cuts in design/test_columns.py; one mask for
missing values in design/test_frames.py; frequency weights in results/test_inference.py; growth
curves in validation/; and MCEM's stopping rule and correlated factors in mcem/test_agreement.py.
"""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, log_softmax, logsumexp
from statsmodels.tools.numdiff import approx_hess3

import lvmodels as lv

MIXED = "y ~ x + (1 | g)"
SD = "sd[g:Intercept]"
GLM_FAMILIES = {"binomial": sm.families.Binomial(), "poisson": sm.families.Poisson()}


def clustered(family="binomial", clusters=40, size=8, trials=1, intercept=0.3, sd=0.8):
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(clusters), size)
    data = pd.DataFrame({"g": g, "x": rng.normal(size=len(g)), "n": trials})
    eta = intercept + 0.5 * data.x + sd * rng.normal(size=clusters)[g]
    y = rng.binomial(trials, expit(eta)) if family == "binomial" else rng.poisson(np.exp(eta))
    return data.assign(y=y, arm=rng.choice(["a", "b", "c"], len(g)))


def mixed(data, family="binomial", formula=MIXED, **options):
    trials = "n" if family == "binomial" and data.n.max() > 1 else None
    return lv.GLLAMM.from_formula(formula, data, family=family, trials=trials, **options)


def glm(data, family):
    y = np.column_stack([data.y, data.n - data.y]) if family == "binomial" else data.y
    return sm.GLM(y, sm.add_constant(data.x), GLM_FAMILIES[family]).fit()


def answers(loadings, size=600):
    """Binary items y0, y1, ... from a table of items by independent factors."""
    rng = np.random.default_rng(1)
    loadings = np.reshape(loadings, (len(loadings), -1))
    logits = rng.normal(size=(size, loadings.shape[1])) @ loadings.T
    return pd.DataFrame(rng.binomial(1, expit(logits))).add_prefix("y")


def factor_model(data, **options):
    options = {"factors": {"f": list(data)}, "family": "binomial"} | options
    return lv.FactorModel.from_formula("~ 1", data, items=list(data), **options)


def same_fit(res, other, names=None):
    names = res.params.index if names is None else names
    assert res.llf == pytest.approx(other.llf, abs=0.01)
    assert_allclose((res.params[names] - other.params[names]) / other.bse[names], 0, atol=0.03)
    assert_allclose(res.bse[names], other.bse[names], rtol=0.015)


@pytest.mark.parametrize("family", GLM_FAMILIES)
def test_one_and_eleven_points_keep_the_same_constants(family):
    data = clustered(family, trials=30, intercept=2)
    model, flat = mixed(data, family), mixed(data, family, constraints=f"{SD} = 0")
    one, eleven = (model.fit(integration="adaptive", points=points) for points in (1, 11))
    assert one.llf == pytest.approx(eleven.llf, abs=0.2)
    for points in (1, 11):
        res = flat.fit(integration="adaptive", points=points)
        assert res.llf == pytest.approx(glm(data, family).llf, abs=1e-6)


def test_standard_errors_do_not_depend_on_how_tightly_the_fit_is_solved():
    """There is no inner tolerance to set, so the fit is polished, and its rule made finer."""
    model = mixed(clustered(sd=2))
    res = model.fit()
    same_fit(res, model.fit(res.params))
    same_fit(res, model.fit(res.params, integration="adaptive", points=61))


@pytest.mark.parametrize(
    "family, design",
    [
        ("binomial", {"clusters": 8, "size": 1500}),
        ("binomial", {"clusters": 100, "size": 1, "trials": 5000}),
        ("poisson", {"size": 3, "intercept": 4.6}),
        ("poisson", {"size": 3, "intercept": 15}),
    ],
)
def test_very_informative_clusters_match_a_direct_integral(family, design):
    data = clustered(family, **design)
    res = mixed(data, family).fit()
    y, x, n = (data[name].to_numpy()[:, None] for name in "yxn")
    scores = res.latent_scores()
    # Any grid that covers a posterior gives its integral; this one holds the whole intercept.
    steps = np.linspace(-8, 8, 25)
    centres = res.params["Intercept"] + scores.mean.to_numpy()
    spread = scores.sd.to_numpy()
    slope = data.groupby("g").x.mean().to_numpy()[:, None]

    def loglike(in_errors):
        intercept, of_x, sd = res.params + res.bse * in_errors
        levels = centres + spread * steps - slope * (of_x - res.params["x"])
        eta = levels[data.g] + of_x * x
        if family == "binomial":
            log_density = stats.binom.logpmf(y, n, expit(eta))
        else:
            # Centred on each count, so that nothing cancels.
            log_density = y * (eta - np.log(y) - np.expm1(eta - np.log(y)))
            log_density += stats.poisson.logpmf(y, y)
        totals = log_density.reshape(len(levels), -1, len(steps)).sum(1)
        totals += stats.norm.logpdf(levels, intercept, sd) + np.log(spread * (steps[1] - steps[0]))
        return logsumexp(totals, axis=1).sum()

    assert res.converged
    assert res.llf == pytest.approx(loglike(np.zeros(3)), abs=0.01)
    information = -approx_hess3(np.zeros(3), loglike, 0.01)
    assert_allclose(np.sqrt(np.linalg.inv(information).diagonal()), 1, rtol=0.01)


@pytest.mark.parametrize("family", GLM_FAMILIES)
def test_clusters_that_do_not_differ_give_the_glm_on_the_boundary(family):
    rows = clustered(family, clusters=1, size=20)
    data = pd.concat([rows.assign(g=g) for g in range(15)])
    res, plain = mixed(data, family).fit(), glm(data, family)
    assert res.on_boundary == [SD]
    assert res.llf == pytest.approx(plain.llf, abs=1e-4)
    assert_allclose(res.fe_params, plain.params, atol=1e-3)
    assert_allclose(res.bse_fe, plain.bse, rtol=0.01)


def test_a_separating_dummy_is_named_and_spares_the_other_errors():
    data = clustered()
    data["rare"] = ((data.y == 1) & (data.index % 9 == 0)) * 1
    with pytest.warns(lv.IdentificationWarning, match="rare"):
        res = mixed(data, formula=f"{MIXED} + rare").fit()
    assert np.isnan(res.bse["rare"])
    same_fit(res, mixed(data.query("rare == 0")).fit(), ["Intercept", "x", SD])


@pytest.mark.parametrize("identify", ["auto", "first"])
def test_an_item_that_everyone_passes_is_named_and_spares_the_other_errors(identify):
    data = answers([1.5, 1, 2, 1.2])
    with pytest.warns(lv.IdentificationWarning, match="easy:Intercept"):
        res = factor_model(data.assign(easy=1), identify=identify).fit()
    without = factor_model(data, identify=identify).fit()
    same_fit(res, without, without.params.index)


@pytest.mark.parametrize("first", [0.05, -1.5])
def test_a_weak_or_negative_first_item_changes_neither_maximum_nor_constraints(first):
    data = answers([first, 1.5, 1, 2, 1.2])
    free = factor_model(data).fit()
    for options, anchor in [
        ({"identify": "first"}, 1),
        ({"constraints": "loading[f,y0] = -1"}, -1),
    ]:
        res = factor_model(data, **options).fit()
        assert res.llf == pytest.approx(free.llf, abs=0.01)
        assert res.loadings.f["y0"] == anchor
        assert_allclose(res.std_loadings.abs(), free.std_loadings.abs(), atol=0.005)


def test_the_order_of_rows_and_terms_changes_nothing():
    data = clustered(size=12).assign(top=lambda d: d.g // 4)
    data["y"] = data.y.mask((data.top % 2 == 0) & (data.index % 2 == 0), 1)
    res = mixed(data, formula="y ~ x + arm + (1 | top) + (1 | g)").fit()
    other = mixed(
        data.sample(frac=1, random_state=0), formula="y ~ (1|g) + arm + (1|top) + x"
    ).fit()
    same_fit(res, other)
    assert_allclose(other.fittedvalues[data.index], res.fittedvalues, atol=2e-3)
    ours, theirs = (fit.latent_scores("g").mean for fit in (res, other))
    assert_allclose(theirs.loc[ours.index], ours, atol=5e-3)


TWO_FACTORS = [[1.5, 0], [1, 0], [2, 0], [0.8, 1.5], [0.5, 1], [0.9, 1.8]]


def test_the_order_of_items_and_factors_changes_nothing():
    data = answers(TWO_FACTORS)
    res = factor_model(data, factors={"f": "y0 + y1 + y2", "h": "y3 + y4 + y5"}).fit()
    other = factor_model(
        data.iloc[:, ::-1], factors={"h": "y5 + y3 + y4", "f": "y2 + y1 + y0"}
    ).fit()
    same_fit(res, other, res.params.index.drop("corr[f,h]"))
    assert other.params["corr[h,f]"] == pytest.approx(res.params["corr[f,h]"], abs=2e-3)
    assert_allclose(other.latent_scores().mean[["f", "h"]], res.latent_scores().mean, atol=0.01)


@pytest.mark.parametrize(
    "labels, event",
    [
        ([False, True], "True"),
        (["ill", "well"], "well"),
        (pd.Categorical(["well", "ill"], categories=["well", "ill"]), "ill"),
    ],
)
def test_the_later_level_is_the_event_and_the_summary_says_so(labels, event):
    data = clustered()
    res = mixed(data.assign(y=pd.Series(labels).iloc[data.y].array)).fit()
    same_fit(res, mixed(data).fit())
    (line,) = [line for line in str(res.summary()).splitlines() if "event" in line]
    assert event in line


def test_cuts_are_named_by_the_real_values():
    data = clustered(trials=2).assign(n=1)
    res = mixed(data.assign(y=2**data.y), "ordinal").fit()
    assert list(res.params.index) == ["x", "cut[1|2]", "cut[2|4]", SD]
    assert_allclose(res.params, mixed(data, "ordinal").fit().params)


def test_a_respondent_without_answers_changes_nothing_and_keeps_their_place():
    data = answers([1.5, 1, 2, 1.2]).astype(float)
    data.loc[7] = np.nan
    res, without = factor_model(data).fit(), factor_model(data.drop(7)).fit()
    same_fit(res, without)
    assert res.bic == pytest.approx(without.bic)
    assert_allclose(res.latent_scores().mean.drop(7), without.latent_scores().mean, atol=1e-6)
    assert res.latent_scores().mean.index.equals(data.index)


@pytest.mark.parametrize("unit", [0.1, 10])
def test_the_unit_of_top_level_sampling_weights_changes_nothing(unit):
    data, weights = clustered().assign(w=lambda d: 1 + d.g % 3), {"g": "w"}
    res = mixed(data, sampling_weights=weights).fit()
    scaled = mixed(data.assign(w=unit * data.w), sampling_weights=weights).fit()
    assert_allclose(scaled.params, res.params, atol=1e-4)
    assert_allclose(scaled.bse, res.bse, rtol=1e-3)


def test_redundant_constraints_count_by_their_rank():
    model = mixed(clustered(), formula=f"{MIXED} + arm")
    once = model.constrain("x = arm[T.b] = arm[T.c]").fit()
    again = model.constrain("x = arm[T.b], arm[T.b] = arm[T.c], 2 * x = 2 * arm[T.c]").fit()
    same_fit(again, once)
    assert again.k_params == 3
    assert model.fit().compare_lr_test(again)[2] == 2


@pytest.fixture(scope="module")
def trained():
    data = clustered()
    return data, mixed(data, formula="y ~ center(x) + arm + (1 | g)").fit()


def test_new_rows_reuse_the_fitted_design(trained):
    data, res = trained
    reordered = data.astype({"arm": pd.CategoricalDtype(["c", "unused", "a", "b"])})
    for latent in ("marginal", "posterior", "zero"):
        expected = res.predict(latent=latent)
        assert_allclose(res.predict(data[5:6], latent=latent), expected[5:6], atol=1e-4)
        assert_allclose(res.predict(reordered, latent=latent), expected, atol=1e-4)


def test_a_new_cluster_gets_the_prior(trained):
    data, res = trained
    new = data[:3].drop(columns="y").assign(g=[0, 1000, 1000])
    expected = [res.fittedvalues[0], *res.predict()[1:3]]
    assert_allclose(res.predict(new, latent="posterior"), expected, atol=1e-4)


def test_an_unseen_level_is_named(trained):
    data, res = trained
    with pytest.raises(ValueError, match="'arm'.*'d'"):
        res.predict(data[:2].assign(arm=["a", "d"]))


def test_twelve_factors_keep_their_names_scores_and_residuals():
    rng = np.random.default_rng(2)
    latent = rng.normal(size=(300, 12)) + 0.5 * rng.normal(size=(300, 1))
    data = pd.DataFrame(np.repeat(latent, 3, axis=1) + 0.6 * rng.normal(size=(300, 36)))
    data = data.add_prefix("y")
    factors = {f"f{k + 1}": list(data)[3 * k : 3 * k + 3] for k in range(12)}
    res = factor_model(data, factors=factors, family="gaussian").fit()
    loadings, corr = res.loadings.to_numpy(), res.factor_corr.to_numpy()
    centred = (data - data.mean()).to_numpy()
    implied = loadings @ corr @ loadings.T + np.diag(res.unique_variances)
    expected = centred @ np.linalg.solve(implied, loadings @ corr)
    assert list(res.latent_scores().mean) == list(factors)
    assert res.params["corr[f2,f11]"] == pytest.approx(corr[1, 10])
    assert_allclose(res.latent_scores().mean, expected, atol=1e-4)
    assert_allclose(res.resid, centred - expected @ loadings.T, atol=1e-4)


def test_a_flipped_factor_takes_its_scores_paths_and_correlations_with_it():
    data = answers(TWO_FACTORS)
    data["x"] = data.sum(axis=1) + 4 * np.random.default_rng(3).normal(size=len(data))
    res, flipped = (
        lv.FactorModel.from_formula(
            "y0 + y1 + y2 + y3 + y4 + y5 ~ 1", data, family="binomial", structural="f ~ x",
            factors={"f": "y0 + y1 + y2", "h": "y3 + y4 + y5"},
            constraints=f"loading[f,y0] = {anchor}",
        ).fit()
        for anchor in (1, -1)
    )  # fmt: skip
    signs = np.where(res.params.index.str.match(r"(loading|path|corr)\[f,"), -1, 1)
    assert_allclose((flipped.params * signs - res.params) / res.bse, 0, atol=0.03)
    assert_allclose(flipped.latent_scores().mean * [-1, 1], res.latent_scores().mean, atol=0.01)
    assert_allclose(flipped.fittedvalues, res.fittedvalues, atol=2e-3)


@pytest.mark.parametrize("method", ["none", "oblimin", "promax"])
def test_a_rotation_leaves_fitted_values_and_predictions(method):
    res = factor_model(answers(TWO_FACTORS + [[0, 1.5]]), factors=2).fit()
    rotated = res.rotate(method)
    assert_allclose(rotated.fittedvalues, res.fittedvalues, atol=2e-3)
    assert_allclose(rotated.predict(), res.predict(), atol=1e-4)
    ours, theirs = (fit.latent_scores().mean @ fit.loadings.T for fit in (res, rotated))
    assert_allclose(ours, theirs, atol=0.02)


def test_slopes_have_no_hidden_bounds():
    truth = np.array([0.02, -1.5, 7, 1.5, 2, 3, 2.5, -2])
    data = answers(truth, size=20_000)
    res = factor_model(data).fit()
    slopes, errors = res.params.filter(like="loading"), res.bse.filter(like="loading")
    assert abs(slopes.iloc[0]) < 0.1 and slopes.iloc[1] < 0 and slopes.iloc[2] > 5
    assert (abs(slopes - truth) < 3 * errors).all()
    counts, nodes = data.value_counts(), np.linspace(-7, 7, 401)
    signs = 2 * np.array(counts.index.tolist())[:, None] - 1
    logits = res.fe_params.to_numpy() + np.outer(nodes, slopes)
    patterns = logsumexp(
        np.log(expit(signs * logits)).sum(2) + log_softmax(-(nodes**2) / 2), axis=1
    )
    assert res.llf == pytest.approx(counts @ patterns, rel=1e-6)
