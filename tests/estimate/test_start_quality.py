"""Starts and charts on whole models."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import lvmodels as lv
from lvmodels.estimate.starts.values import start_values


def start_of(model):
    problem = model._design.problem
    return pd.Series(start_values(problem), problem.structure.names)


def clustered(clusters, size, seed=0):
    rng = np.random.default_rng(seed)
    g = np.repeat(range(clusters), size)
    x = rng.normal(size=len(g))
    eta = -0.5 + rng.normal(size=clusters)[g] + (0.5 + 0.5 * rng.normal(size=clusters)[g]) * x
    return pd.DataFrame({"g": g, "x": x, "y": rng.binomial(1, expit(eta))})


def answers(loadings, subjects=1500):
    rng = np.random.default_rng(1)
    eta = rng.normal(size=(subjects, 1)) * loadings
    y = np.where(rng.random(eta.shape) < 0.2, np.nan, rng.binomial(1, expit(eta)))
    return pd.DataFrame(y).add_prefix("y")


def one_factor(data, **options):
    return lv.FactorModel.from_formula(
        "~ 1", data, items=list(data), factors={"f": list(data)}, family="binomial", **options
    )


@pytest.mark.parametrize("clusters, size", [(1000, 10), (10000, 10), (200, 600)])
def test_the_start_is_near_the_truth_with_or_without_a_subsample(clusters, size):
    model = lv.GLLAMM.from_formula("y ~ x + (x | g)", clustered(clusters, size), family="binomial")
    assert_allclose(start_of(model)[:4], [-0.5, 0.5, 1, 0.5], atol=0.2)


def test_the_start_does_not_depend_on_units_or_row_order():
    data = clustered(200, 10)
    other = data.assign(x=1e-6 * data.x).sample(frac=1, random_state=0)
    plain, changed = (
        start_of(lv.GLLAMM.from_formula("y ~ x + (x | g)", d, family="binomial"))
        for d in (data, other)
    )
    assert_allclose(changed * [1, 1e-6, 1, 1e-6, 1], plain, rtol=1e-6)


def test_an_uncentred_covariate_gets_about_the_same_start():
    data = clustered(200, 10)
    plain, year = (
        start_of(lv.GLLAMM.from_formula("y ~ x + (x | g)", d, family="binomial"))
        for d in (data, data.assign(x=2000 + data.x))
    )
    assert_allclose(year[["x", "sd[g:x]"]], plain[["x", "sd[g:x]"]], rtol=0.05)


def test_loadings_start_with_the_right_signs_in_wide_and_long_form():
    loadings = np.array([1.5, -1, 1, 0.7, -0.6, 1.2])
    data = answers(loadings)
    wide = start_of(one_factor(data)).filter(like="loading")
    long = lv.GLLAMM.from_formula(
        "value ~ 0 + variable",
        data.melt(ignore_index=False).reset_index(),
        family="binomial",
        latent=[lv.Latent("f", groups="index", loadings="0 + variable", identify="variance")],
    )
    assert_allclose(wide, one_factor(data).fit().params[wide.index], rtol=0.1)
    assert_allclose(start_of(long).filter(like="loading"), wide, atol=0.02)


@pytest.mark.parametrize("first", [0.0, -0.8])
def test_every_anchor_reaches_the_same_maximum(first):
    data = answers(np.array([first, 1, 1.5, 1, 1]), 500)
    best = one_factor(data).fit().llf
    for anchor in "loading[f,y0] = 1", "loading[f,y0] = -1":
        assert one_factor(data, constraints=anchor).fit().llf == pytest.approx(best, abs=1e-3)


def test_one_wild_count_does_not_take_over_the_factor():
    rng = np.random.default_rng(1)
    u = rng.normal(size=4000)
    data = pd.DataFrame({f"y{j}": rng.binomial(1, expit(1.5 * u)) for j in range(5)})
    data["count"] = np.append(300, rng.poisson(np.exp(0.5 * u[1:])))
    family = dict.fromkeys(data, "binomial") | {"count": "poisson"}
    model = lv.FactorModel.from_formula("~ 1", data, items=list(data), factors=1, family=family)
    assert_allclose(start_of(model).filter(like="loading"), [1.5] * 5 + [0.5], atol=0.3)


@pytest.mark.parametrize(
    "constraints, start",
    [("cut[0|1] = 4", None), ("cut[0|1] = 4, cut[2|3] = 4.2", None), (None, {"cut[0|1]": 3})],
)
def test_other_cuts_make_room_for_a_given_one(constraints, start):
    data = clustered(40, 5)
    data["y"] = data.y + 2 * (np.arange(len(data)) % 2)
    model = lv.GLLAMM.from_formula(
        "y ~ x + (1 | g)", data, family="ordinal", constraints=constraints
    )
    assert model.fit(start).converged
