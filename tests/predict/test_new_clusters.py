"""Posteriors for new rows: their labels, rows without responses, and accuracy."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import lvmodels as lv
from lvmodels.integrate.unique import integrator as unique
from lvmodels.integrate.unique.integrator import without_own_effects


def binary_panel(clusters, size, sd, slope_sd=0.0):
    rng = np.random.default_rng(0)
    g, x = np.arange(clusters * size) // size, rng.uniform(0, 2, clusters * size)
    effect = sd * rng.normal(size=clusters)[g] + slope_sd * rng.normal(size=clusters)[g] * x
    return pd.DataFrame({"g": g, "x": x, "y": 1 * (effect - x > rng.logistic(size=len(g)))})


def fit(data, formula="y ~ x + (1 | g)"):
    return lv.GLLAMM.from_formula(formula, data, family="binomial").fit()


def days(g):
    return pd.Timestamp("2020-01-01") + pd.to_timedelta(g, "D")


@pytest.mark.parametrize(
    "fitted, new",
    [
        (lambda g: g.astype(str).str.zfill(3), lambda g: g),
        (lambda g: g, lambda g: g.astype(float).astype(str)),
        (days, lambda g: days(g).dt.strftime("%Y-%m-%d")),
        (days, lambda g: days(g).dt.date),
        (lambda g: "\u00e9" + g.astype(str), lambda g: "e\u0301" + g.astype(str) + " "),
    ],
)
def test_labels_in_another_form_find_their_clusters(fitted, new):
    data = binary_panel(15, 8, 1.5)
    res = fit(data.assign(g=fitted(data.g)))
    found = res.predict(data.assign(g=new(data.g)), latent="posterior")
    assert list(found) == pytest.approx(list(res.fittedvalues))


def test_padded_text_is_another_label_than_plain_text():
    data = binary_panel(15, 8, 1.5).astype({"g": str})
    res, new = fit(data), data[:2].assign(g="00")
    assert list(res.predict(new, latent="posterior")) == pytest.approx(list(res.predict(new)))


@pytest.mark.parametrize("method", ["mean", "mode"])
def test_rows_without_any_response_get_the_prior(method):
    data = binary_panel(15, 8, 1.5)
    res = fit(data)
    scores = res.latent_scores(data=data[:9].assign(y=np.nan), method=method)
    sd = res.params["sd[g:Intercept]"]
    assert scores.mean.to_numpy().tolist() == [[0], [0]]
    assert scores.sd.to_numpy() == pytest.approx(sd)
    assert scores.draw(2000, rng=0).to_numpy().std() == pytest.approx(sd, rel=0.05)


def test_skewed_posteriors_in_two_dimensions_match_a_dense_grid():
    data, size = binary_panel(200, 7, 3, 1.5), 7
    res = fit(data, "y ~ x + (x | g)")
    z = np.reshape(np.meshgrid(*[np.linspace(-7, 7, 61)] * 2), (2, -1))
    effects = np.linalg.cholesky(res.cov_re) @ z
    eta = np.column_stack([data.x**0, data.x]) @ (res.fe_params.to_numpy()[:, None] + effects)
    rows = special.log_expit((2 * data.y.to_numpy() - 1)[:, None] * eta)
    joint = rows.reshape(200, size, -1).sum(axis=1) + stats.norm.logpdf(z).sum(axis=0)
    weights = special.softmax(joint, axis=1)
    expected = (special.expit(eta) * weights[data.g]).sum(axis=1)
    assert res.fittedvalues.to_numpy() == pytest.approx(expected, abs=1e-4)
    assert res.latent_scores().mean.to_numpy() == pytest.approx(weights @ effects.T, abs=2e-3)


def test_crossed_starting_cuts_are_named():
    data = binary_panel(15, 8, 1.5)
    model = lv.GLLAMM.from_formula("y ~ x", data.assign(y=data.index % 4), family="ordinal")
    with pytest.raises(ValueError, match=r"cut\[2\|3\] = 0 lies below cut\[0\|1\] = 1"):
        model.fit({"cut[0|1]": 1, "cut[2|3]": 0})


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_means_read_off_the_unique_factors_tables_are_the_integrated_ones(family, monkeypatch):
    rng = np.random.default_rng(0)
    x, trials = rng.integers(0, 2, 4000), rng.integers(3, 6, 4000)
    eta = (rng.normal(size=4000) + x - 1)[:, None] * 0.7 + rng.normal(size=(4000, 4)) * 0.6
    counts = {
        "binomial": rng.binomial(trials[:, None], special.expit(2 * eta)),
        "poisson": rng.poisson(np.exp(eta)),
    }
    data = pd.DataFrame(counts[family], columns=list("abcd")).assign(x=x, n=trials)
    options = {"trials": "n"} if family == "binomial" else {}
    res = lv.FactorModel.from_formula(
        "a + b + c + d ~ x", data, factors=1, family=family, unique=True, **options
    ).fit()
    served = []

    def spy(*arguments):
        served.append(without_own_effects(*arguments))
        return served[-1]

    monkeypatch.setattr(unique, "without_own_effects", spy)
    fast = res.predict(latent="posterior")
    res.predict(data.assign(a=data.a.where(data.index > 0)), latent="posterior")
    assert served[0] and served[1] is None
    monkeypatch.setattr(unique, "without_own_effects", lambda *_: None)
    assert fast.to_numpy() == pytest.approx(res.predict(latent="posterior").to_numpy(), rel=2e-4)
