"""Posteriors that are skewed or have two modes, against sums over a dense grid."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, logsumexp, softmax

import lvmodels as lv

GUESS = 0.2


def log_chances(y, logit):
    right = np.log(GUESS + (1 - GUESS) * expit(logit))
    return np.where(y, right, np.log1p(-GUESS) - np.logaddexp(0, logit))


def assert_scores_match(res, log_joint, values):
    """``log_joint`` is (subjects, nodes), and ``values`` (factors, subjects or 1, nodes)."""
    posterior, scores = softmax(log_joint, axis=1), res.latent_scores()
    mean = (posterior * values).sum(axis=2)
    sd = np.sqrt((posterior * (values - mean[..., None]) ** 2).sum(axis=2))
    assert res.integration.accurate
    assert res.llf == pytest.approx(logsumexp(log_joint, axis=1).sum(), abs=0.01)
    assert np.abs((scores.mean.to_numpy().T - mean) / sd).max() < 0.005
    assert_allclose(scores.sd.to_numpy().T, sd, rtol=0.005)
    return posterior


@pytest.mark.parametrize("covariate", [False, True], ids=["grid", "adaptive"])
@pytest.mark.parametrize(("factors", "points"), [(1, 201), (2, 51)])
def test_steep_hard_items(factors, points, covariate):
    rng, items = np.random.default_rng(1), [f"y{k}" for k in range(10)]
    x, owner, slope = rng.normal(size=(150, 1)) * covariate, np.arange(10) % factors, 3.0
    root = np.linalg.cholesky([[1, 0.5], [0.5, 1]])[:factors, :factors]
    ability = rng.normal(size=(150, factors)) @ root.T + 0.5 * x
    y = rng.random((150, 10)) < np.exp(log_chances(True, slope * ability[:, owner] - 2))
    names = [f"F{k + 1}" for k in range(factors)]
    res = lv.FactorModel.from_formula(
        "~ 1",
        pd.DataFrame(1 * y, columns=items).assign(x=x),
        items=items,
        factors={name: " + ".join(items[k::factors]) for k, name in enumerate(names)},
        family="binomial",
        guessing=GUESS,
        structural=[f"{name} ~ x" for name in names] if covariate else None,
        identify="variance",
        constraints=[
            f"loading[{names[k]},{i}] = {slope}" for k, i in zip(owner, items, strict=True)
        ],
    ).fit(starts=1)
    assert ("adaptive" in res.integration.rule) == covariate

    p, u = res.params, np.linspace(-6, 6, points)[np.indices((points,) * factors)]
    u, corr = u.reshape(factors, -1), p.get("corr[F1,F2]", 0)
    root = np.linalg.cholesky([[1, corr], [corr, 1]])[:factors, :factors]
    effects = np.array([p.get(f"path[{name},x]", 0) for name in names])
    values = (root @ u)[:, None] + effects[:, None, None] * x
    logits = [p[f"{i}:Intercept"] + slope * values[k] for k, i in zip(owner, items, strict=True)]
    log_joint = sum(map(log_chances, y.T[:, :, None], logits))
    log_joint += np.log(softmax(-np.square(u).sum(axis=0) / 2))
    posterior = assert_scores_match(res, log_joint, values)
    fitted = [(posterior * np.exp(log_chances(True, logit))).sum(axis=1) for logit in logits]
    assert_allclose(res.fittedvalues.T, fitted, rtol=0.002)


@pytest.mark.parametrize("right", [110, 112, 114])
def test_a_second_mode_beyond_the_reach_of_coarse_rules(right):
    """One subject guesses at 40 easy items, yet answers many of 160 harder ones."""
    rng, z = np.random.default_rng(0), np.linspace(-7, 7, 701)
    level = np.r_[np.linspace(-2, -1, 40), np.linspace(-0.6, 0.6, 160)]
    y = rng.random((12, 200)) < np.exp(
        log_chances(True, 3 * (rng.uniform(-0.3, 0.3, (12, 1)) - level))
    )
    y[0] = np.r_[np.arange(40) % 5 == 0, np.arange(160) < right]
    data = pd.DataFrame({"y": 1 * y.ravel(), "g": np.arange(12).repeat(200)})
    # An offset of its own for each row rules out the shared grid.
    data["offset"] = -3 * np.tile(level, 12) + 1e-9 * rng.random(len(data))
    model = lv.GLLAMM.from_formula(
        "y ~ 1 + (1 | g)", data, family="binomial", guessing=GUESS, offset="offset",
        constraints=["sd[g:Intercept] = 3", "Intercept = 0"],
    )  # fmt: skip
    log_joint = log_chances(y[:, :, None], 3 * (z - level[:, None])).sum(axis=1)
    log_joint += np.log(softmax(-z * z / 2))
    res = model.fit()
    posterior = assert_scores_match(res, log_joint, 3 * z[None, None])[0]
    low = posterior[z < -1].sum()
    assert 0.01 < low < 0.99
    mode = res.latent_scores(method="mode").mean.iloc[0, 0]
    assert mode == pytest.approx(3 * z[posterior.argmax()], abs=0.06)
    draws = res.latent_scores(data=data[:200]).draw(500, rng=0)
    assert (draws.to_numpy() < -3).mean() == pytest.approx(low, abs=0.1)


def test_inflated_clusters_of_only_zeros():
    rng, z = np.random.default_rng(0), np.linspace(-7, 7, 1401)
    y = rng.poisson(np.exp(2 + rng.normal(size=(60, 1))), (60, 4)) * (rng.random((60, 4)) > 0.3)
    y[:3] = 0
    x = rng.normal(size=y.shape)
    data = pd.DataFrame({"y": y.ravel(), "x": x.ravel(), "g": np.arange(60).repeat(4)})
    res = lv.GLLAMM.from_formula("y ~ x + (1 | g)", data, family="poisson", inflation="1").fit()
    p, y = res.params, y[:, :, None]
    effect, share = p["sd[g:Intercept]"] * z, expit(p["inflate[Intercept]"])
    counts = stats.poisson.logpmf(y, np.exp(p["Intercept"] + p["x"] * x[:, :, None] + effect))
    counts += np.log1p(-share)
    log_joint = np.where(y, counts, np.logaddexp(counts, np.log(share))).sum(axis=1)
    assert_scores_match(res, log_joint + np.log(softmax(-z * z / 2)), effect[None, None])


@pytest.mark.parametrize("gaps", [0, 0.2])
@pytest.mark.parametrize("factors", [1, 2])
def test_the_grid_gives_a_mixture_the_hessian_of_its_own_score(factors, gaps):
    rng, items = np.random.default_rng(2), [f"y{k}" for k in range(14)]
    ability = rng.normal(size=(3000, 1)) + rng.normal(size=(3000, factors))
    y = rng.random((3000, 14)) < np.exp(log_chances(True, 2 * ability.repeat(14 // factors, 1) - 1))
    data = pd.DataFrame(1.0 * y, columns=items).mask(rng.random(y.shape) < gaps)
    parts = np.split(np.array(items), factors)
    model = lv.FactorModel.from_formula(
        "~ 1", data, items=items, factors={f"F{k}": " + ".join(own) for k, own in enumerate(parts)},
        family="binomial", guessing=True,
    )  # fmt: skip
    res = model.fit(starts=1)
    assert "shared grid" in res.integration.rule
    # A step of 1 in the flattest direction should change its own score by 1.
    sizes, axes = np.linalg.eigh(res.cov_params())
    step = axes[:, -1] * np.sqrt(sizes[-1])
    down, up = (model.score(res.params + side * 0.01 * step) for side in (-1, 1))
    assert (down - up) @ step / 0.02 == pytest.approx(1, abs=0.005)
