"""The exact crossed likelihood, against dense matrices and its own differences."""

from functools import partial
from itertools import chain

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import lvmodels as lv
from lvmodels.core import ordering
from lvmodels.core.coefficients import coefficients_at
from lvmodels.design import crossing
from lvmodels.estimate import fitting
from lvmodels.estimate.starts.values import start_values
from lvmodels.integrate.sparse import coupling, gaussian, pattern, traces
from lvmodels.integrate.sparse.gaussian import exact_crossed


def frame(rows=90, first=12, second=7):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(rows, 4)), columns=["x", "z", "w1", "w2"])
    for name, size in {"a": first, "b": second, "c": second}.items():
        data[name] = rng.permutation(rows) % size
    effects = rng.normal(size=first)[data.a] + rng.normal(size=second)[data.b]
    data["y"] = data.x + effects + rng.normal(size=rows)
    data["pair"] = data.a // 2
    return data.assign(top=data.a // 4, count=rng.integers(1, 4, rows), c=data.c.mask(data.z > 1))


SHARED = lv.Latent("m", groups=["b", "c"], shares=["w1", "w2"])
MODELS = {
    "intercepts": ("(1 | top) + (1 | a) + (1 | b)", {}),
    "slopes": ("(x + z | a) + (x | b) + (1 | top)", {"freq_weights": {None: "count"}}),
    "scale": ("(x | a) + (1 | b)", {"scale": "z", "offset": "w1"}),
    "loadings": ("(1 | b)", {"latent": [lv.Latent("f", "a", loadings="x + z")]}),
    "members": ("(x | a)", {"latent": [SHARED]}),
    "members alone": ("z", {"latent": [SHARED]}),
    "chain": ("(x | a) + (z | pair) + (1 | top) + (x | b)", {}),
    "sites": ("(x | a) + (1 | top) + (x | top:b)", {}),
    "sites apart": ("(1 | a) + (x | top:b)", {"scale": "z"}),
}


def rule_and_point(name, data):
    terms, options = MODELS[name]
    problem = lv.GLLAMM.from_formula(f"y ~ x + {terms}", data, **options)._design.problem
    point = coefficients_at(problem, start_values(problem))
    return exact_crossed(problem), point + np.random.default_rng(1).uniform(0.1, 0.3, len(point))


def differences(function, point, step=1e-5):
    moves = step * np.eye(len(point))
    return np.array([function(point + h) - function(point - h) for h in moves]) / (2 * step)


@pytest.mark.parametrize("sizes", [(90, 12, 7), (200, 80, 70)], ids=["dense", "sparse"])
@pytest.mark.parametrize("name", MODELS)
def test_derivatives_match_differences(name, sizes):
    rule, point = rule_and_point(name, frame(*sizes))
    found = rule.evaluate(point, 2)
    close = {"rel": 1e-6, "abs": 1e-5}
    score = differences(lambda c: rule.evaluate(c, 0).loglike, point)
    assert found.score == pytest.approx(score, **close)
    hessian = differences(lambda c: rule.evaluate(c, 1).score, point)
    assert found.hessian == pytest.approx(hessian, **close)

    effects = np.random.default_rng(2).normal(size=(len(point), 2))
    root = np.array([[1.0, 0.3], [-0.2, 0.7]])
    fixed = rule.fixed_information(point, effects)
    slopes = differences(lambda c: rule.fixed_information(c, effects).value, point)
    assert fixed.slopes == pytest.approx(slopes[fixed.varying], **close)
    bends = differences(lambda c: rule.fixed_information(c, effects).slopes, point)[fixed.varying]
    assert fixed.curvature(root) == pytest.approx(np.tensordot(bends, root @ root.T), **close)


@pytest.mark.parametrize("dense_products", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_the_ways_of_large_problems_agree_with_one_small_block(name, dense_products, monkeypatch):
    """Folded groupings, separate parts, tiles, pairs of cells, and a few rows held at a time."""

    def figures():
        rule, point = rule_and_point(name, frame(200, 24, 11))
        found = rule.evaluate(point, 2)
        fixed = rule.fixed_information(point, np.ones((len(point), 1)))
        posterior = rule.posterior(start_values(rule.problem)).moments()
        own = found.loglike, found.score, found.hessian, fixed.expected_information(np.eye(1))
        return rule._pattern, np.concatenate([*own, *chain(*posterior)], axis=None)

    plain, expected = figures()
    monkeypatch.setattr(ordering, "_SMALL_BLOCK", 2)
    monkeypatch.setattr(pattern, "_TILE_SIDES", (3, 3))
    monkeypatch.setattr(coupling, "_BAND", 4)
    if not dense_products:
        for constant, value in {"_DENSE_FILL": 9, "_FEW_CELLS": 0, "_LEAST_PAIRS": 1}.items():
            monkeypatch.setattr(coupling, constant, value)
        for constant, value in {"_HELD": 200, "_HELD_PER_ENTRY": 0.01, "_DENSE_GAIN": 0}.items():
            monkeypatch.setattr(traces, constant, value)
    large, found = figures()
    assert found == pytest.approx(expected, rel=1e-8, abs=1e-8)
    assert len(plain.blocks) == 1
    assert len(large.tiers) == {"chain": 3, "sites": 2}.get(name, len(large.tiers))
    assert len(large.blocks) == (6 if "sites" in name else 1)


def dense_design(data):
    """For `(1 | a)` and the shared grouping; a gap has no member."""
    first = pd.get_dummies(data.a).to_numpy(float)
    labels = np.arange(7)
    second = sum(
        (data[group].to_numpy()[:, None] == labels) * data[share].to_numpy()[:, None]
        for group, share in [("b", "w1"), ("c", "w2")]
    )
    return first, second


def test_likelihood_scores_and_predictions_match_dense_matrices():
    data = frame()
    data["y"] += dense_design(data)[1] @ np.linspace(-2, 2, 7)
    res = lv.GLLAMM.from_formula("y ~ x + (1 | a)", data, latent=[SHARED]).fit(reml=False)
    sds = np.repeat(res.params[["sd[a:Intercept]", "sd[m]"]].to_numpy(), [12, 7])
    z, mean = np.hstack(dense_design(data)), res.params["Intercept"] + res.params["x"] * data.x
    cov = z * sds**2 @ z.T + res.params["sigma"] ** 2 * np.eye(len(data))
    assert res.llf == pytest.approx(stats.multivariate_normal(mean, cov).logpdf(data.y))
    gain = np.linalg.solve(cov, z * sds**2).T
    effects, spread = gain @ (data.y - mean), np.diag(sds**2) - gain @ z * sds**2
    scores = res.latent_scores("m")
    assert scores.mean["m"].to_numpy() == pytest.approx(effects[12:])
    assert scores.sd["m"].to_numpy() == pytest.approx(np.sqrt(spread.diagonal()[12:]))
    assert res.fittedvalues.to_numpy() == pytest.approx((mean + z @ effects).to_numpy())

    # Units that are new get their prior, beside the posterior of those that are known.
    new = data.iloc[:6].assign(a=[0, 1, 99, 99, 2, 3], b=[50, 1, 2, 50, 3, 4])
    known = np.hstack([new.a.to_numpy()[:, None] == np.arange(12), dense_design(new)[1]])
    expected = (mean[:6] + known @ effects).to_numpy()
    assert res.predict(new, latent="posterior").to_numpy() == pytest.approx(expected)

    draws = [res.latent_scores(g).draw(4000, rng=0).to_numpy().reshape(4000, -1) for g in "am"]
    assert np.corrcoef(np.hstack(draws).T) == pytest.approx(
        spread / np.sqrt(np.outer(spread.diagonal(), spread.diagonal())), abs=0.07
    )


def test_standard_errors_never_come_from_the_average_information():
    model = lv.GLLAMM.from_formula("y ~ x + (1 | a) + (1 | b)", frame())
    point = model.fit(reml=False).params
    scores = differences(lambda values: np.asarray(model.score(values)), point.to_numpy())
    expected = np.sqrt(np.linalg.inv(-scores).diagonal())
    for options in {}, {"integration": "laplace"}, {"start_params": point}, {"starts": 3}:
        found = model.fit(reml=False, **options).bse
        assert found.to_numpy() == pytest.approx(expected, rel=1e-4), options


def test_frequencies_stand_for_repeated_rows():
    data, formula = frame(), "y ~ x + (1 | a) + (1 | b)"
    counted = lv.GLLAMM.from_formula(formula, data, freq_weights={None: "count"})
    repeated = lv.GLLAMM.from_formula(formula, data.loc[data.index.repeat(data["count"])])
    first, second = (model.fit(ddf="kenward-roger") for model in (counted, repeated))
    assert first.llf_restricted == pytest.approx(second.llf_restricted)
    pd.testing.assert_series_equal(first.bse, second.bse, rtol=1e-3)
    pd.testing.assert_series_equal(first.df_denom, second.df_denom, rtol=1e-3)


def test_one_member_with_a_share_of_one_is_an_ordinary_grouping():
    """The nested integrator shares no algebra with this one."""
    data = frame().assign(y=lambda d: d.y + d.x * np.sin(d.a))
    nested = lv.GLLAMM.from_formula("y ~ x + z + (1 | a) + (1 | top)", data, scale="z")
    crossed = lv.GLLAMM.from_formula(
        "y ~ x + z + (1 | top)", data, scale="z", latent=[lv.Latent("a:Intercept", ["a"])]
    )
    for options in {"ddf": "kenward-roger"}, {"cov_type": "robust", "reml": False}:
        first, second = nested.fit(**options), crossed.fit(**options)
        assert second.llf == pytest.approx(first.llf)
        assert dict(second.bse) == pytest.approx(dict(first.bse), rel=2e-3, nan_ok=True)
        assert second.df_denom["x"] == pytest.approx(first.df_denom["x"], rel=2e-3)


@pytest.mark.parametrize("moved", [False, True])
def test_rows_to_predict_leave_groupings_folded_and_parts_apart(moved, monkeypatch):
    data = sites(4).assign(room=lambda d: d.a // 2, c=lambda d: d.site * 3 + d.index % 3)
    data["y"] += np.sin(data.room) + 2 * np.cos(data.c)
    res = lv.GLLAMM.from_formula("y ~ x + (x | a) + (1 | room) + (1 | b) + (1 | c)", data).fit()
    new = data.iloc[:5].assign(
        a=[0, 99, 98, 9, 30],
        room=[1 if moved else 0, 7, 99, 98, 3 if moved else 15],
        b=[19, 99, 3, 6, 0],
        c=[0, 4, 99, 11, 5],
    )
    expected = res.get_prediction(new, latent="posterior").summary_frame()
    orders = []
    monkeypatch.setattr(ordering, "_SMALL_BLOCK", 2)
    monkeypatch.setattr(
        pattern, "Ordering", lambda *a: orders.append(ordering.Ordering(*a)) or orders[-1]
    )
    pd.testing.assert_frame_equal(
        res.get_prediction(new, latent="posterior").summary_frame(), expected
    )
    assert {len(order.block_edges()) - 1 for order in orders} == {4}
    assert min(len(order.first) for order in orders) == 2


def sites(count, subjects=8, items=5):
    """Each site has its own subjects and items, and its own slope, which the model leaves out."""
    rng = np.random.default_rng(3)
    site, subject, item = np.indices((count, subjects, items)).reshape(3, -1)
    data = pd.DataFrame({"site": site, "x": rng.normal(size=len(site))})
    data["a"], data["b"] = site * subjects + subject, site * items + item
    effects = rng.normal(size=count * subjects)[data.a] + rng.normal(size=count * items)[data.b]
    return data.assign(y=rng.normal(effects + data.x * rng.normal(size=count)[site]))


def test_clusters_outside_the_model_give_the_sandwich_of_their_own_likelihoods():
    data = sites(7).sample(frac=0.9, random_state=0)
    model = lv.GLLAMM.from_formula("y ~ x + (1 | a) + (1 | b)", data)
    plain = model.fit(reml=False)
    res = model.fit(reml=False, cov_type="cluster", cov_kwds={"groups": "site"})
    names = ["Intercept", "x", "sd[a:Intercept]", "sd[b:Intercept]", "sigma"]

    def of_site(own, values):
        a, b = (np.equal.outer(*[own[k].to_numpy()] * 2) for k in "ab")
        cov = np.tensordot(values[2:] ** 2, [a, b, np.eye(len(own))], 1)
        return stats.multivariate_normal(values[0] + values[1] * own.x, cov).logpdf(own.y)

    point = plain.params[names].to_numpy()
    scores = [differences(partial(of_site, own), point) for _, own in data.groupby("site")]
    half = np.array(scores) @ plain.cov_params().loc[names, names].to_numpy()
    assert res.bse[names].to_numpy() == pytest.approx(np.sqrt((half**2).sum(0) * 7 / 6), rel=1e-3)
    assert res.df_denom["x"] == 6
    resampled = res.bootstrap(4, groups="site", rng=0)
    assert "7 clusters of site" in str(resampled.summary())
    with pytest.raises(ValueError, match="crossed.*split the units of b"):
        model.fit(cov_type="cluster", cov_kwds={"groups": "a"})


def test_nested_groupings_and_unconnected_parts_do_not_count_against_the_limit(monkeypatch):
    monkeypatch.setattr(crossing, "MAX_CROSSED_EFFECTS", 150)
    data = sites(40).assign(rater=lambda d: d.index % 3)
    res = lv.GLLAMM.from_formula("y ~ 1 + (1 | a) + (1 | b)", data).fit()
    # A balanced design's REML estimates are those of the analysis of variance, but for the mean.
    cells = data.y.to_numpy().reshape(40, 8, 5)
    left = cells - cells.mean(1, keepdims=True)
    left -= left.mean(2, keepdims=True)
    assert res.params["sigma"] == pytest.approx(np.sqrt((left**2).sum() / (40 * 7 * 4)), rel=1e-3)
    lv.GLLAMM.from_formula(
        "y ~ 1 + (1 | a) + (1 | room) + (1 | rater)", data.assign(room=data.a // 2)
    )
    with pytest.raises(ValueError, match="connects 203, in 'rater', 'b'"):
        lv.GLLAMM.from_formula("y ~ 1 + (1 | a) + (1 | b) + (1 | rater)", data)
    with pytest.raises(ValueError, match="5 unconnected parts"):
        lv.GLLAMM.from_formula("y ~ 1 + (1 | a) + (1 | b)", sites(5, 141, 140))


@pytest.mark.parametrize("terms, spared", [("", 1), (" + (1 | top)", 0)], ids=["inside", "edge"])
def test_a_dear_reml_fit_spares_the_likelihood_its_hessian_unless_near_an_edge(
    terms, spared, monkeypatch
):
    data = frame(600, 60, 30).assign(y=lambda d: d.y - d.groupby("top").y.transform("mean"))
    model = lv.GLLAMM.from_formula("y ~ x + (1 | a) + (1 | b)" + terms, data)
    plain, ml, ends = model.fit(), model.fit(reml=False), []
    monkeypatch.setattr(gaussian.CrossedGaussian, "work", 1e7)
    finish = fitting.finish_by_value
    monkeypatch.setattr(fitting, "finish_by_value", lambda a: ends.append(finish(a)) or ends[-1])
    found = model.fit()
    assert sum(ends) == spared
    assert found.llf == pytest.approx(ml.llf, abs=2e-5)
    assert found.llf_restricted == pytest.approx(plain.llf_restricted, abs=2e-5)
    pd.testing.assert_series_equal(found.bse, plain.bse, rtol=5e-3)


def test_a_sigma_beyond_the_precision_is_called_so():
    """Such a fit may seem to converge, with standard errors that are rounding."""
    data = frame(300, 40, 14).assign(y=lambda d: d.x + np.sin(d.a) + np.cos(2 * d.b) + 1e-6 * d.z)
    with pytest.warns(Warning, match="beyond the precision"):
        res = lv.GLLAMM.from_formula("y ~ x + (1 | a) + (1 | b)", data).fit(starts=1)
    assert not res.converged
