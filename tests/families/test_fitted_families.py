"""Fits of proportions, partial credit and modelled dispersions, against R and dense grids."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import lvmodels as lv
from lvmodels import families as fam

REFERENCE = Path(__file__).parents[1] / "reference"
R = json.loads((REFERENCE / "responses.json").read_text())
DATA = pd.DataFrame(R["data"])
Z = np.linspace(-7, 7, 281)
WEIGHT = stats.norm.pdf(Z) / stats.norm.pdf(Z).sum()


def model(formula, family, data=DATA, **options):
    trials = {"trials": "n"} if "binomial" in family else {}
    return lv.GLLAMM.from_formula(formula, data, family=family, **trials, **options)


def test_a_beta_response_that_single_precision_rounds_to_one():
    many = pd.concat([DATA.assign(g=DATA.g + 100 * k) for k in range(100)], ignore_index=True)
    many.loc[0, "beta"] = 1 - 1e-10
    res = model("beta ~ x + (1 | g)", "beta", many).fit()
    assert res.llf == pytest.approx(res.model.loglike(res.params), abs=0.01)


@pytest.mark.parametrize("family", ["beta", "betabinomial", "negbin"])
def test_laplace_with_a_modelled_dispersion_is_glmmtmb(family):
    res = model(f"{family} ~ x + (1 | g)", family, scale="x").fit(integration="laplace")
    expected = R[family]
    name, sign = ("alpha", -1) if family == "negbin" else ("phi", 1)
    found = sign * np.array([np.log(res.params[name]), res.params["scale[x]"]])
    assert res.llf == pytest.approx(expected["llf"][0], abs=1e-3)
    assert_allclose(found, expected["dispersion"], atol=2e-3)
    assert_allclose(res.params.iloc[:3], expected["mean"] + expected["sd"], atol=1e-3)
    assert_allclose(res.bse.iloc[:2], expected["se"], rtol=5e-3)


def test_generalised_partial_credit_is_mirt():
    table = json.loads((REFERENCE / "mirt_m2.json").read_text())["science"]
    data = pd.DataFrame(table, columns=[*"abcd", "count"])
    res = lv.FactorModel.from_formula(
        "a + b + c + d ~ 1", data, factors=1, family="partial_credit", freq_weights="count"
    ).fit()
    assert res.llf == pytest.approx(R["science"]["llf"][0], abs=2e-3)
    assert_allclose(res.irt_params().to_numpy()[:, :4].ravel(), R["science"]["items"], atol=5e-3)


def test_items_of_all_three_families_share_a_factor():
    rng = np.random.default_rng(0)
    theta = rng.normal(size=200)
    a, b = rng.beta(*9 * special.expit([theta, -theta]), size=(2, 200))
    c = fam.PartialCredit(3).draw([theta, 0.5, -0.5], None, rng)
    data = pd.DataFrame({"a": a, "b": rng.binomial(12, b), "c": c})
    families = {"a": "beta", "b": "betabinomial", "c": "partial_credit"}
    wide = lv.FactorModel.from_formula(
        "a + b + c ~ 1", data, factors=1, family=families, trials={"b": 12}
    )
    res = wide.fit()

    p = res.params
    eta = {k: p.get(f"{k}:Intercept", 0) + p[f"loading[F1,{k}]"] * Z for k in "abc"}
    shapes = {k: p[f"phi[{k}]"] * special.expit([eta[k], -eta[k]]) for k in "ab"}
    steps = [0 * Z, eta["c"] - p["cut[c,0|1]"], eta["c"] - p["cut[c,1|2]"]]
    chances = special.softmax(np.cumsum(steps, axis=0), axis=0)
    joint = stats.beta.pdf(a[:, None], *shapes["a"]) * chances[c.astype(int)] * WEIGHT
    joint *= stats.betabinom.pmf(data[["b"]].to_numpy(), 12, *shapes["b"])
    assert res.llf == pytest.approx(np.log(joint.sum(axis=1)).sum(), abs=1e-3)
    assert_allclose(res.latent_scores().mean["F1"], joint @ Z / joint.sum(axis=1), atol=2e-3)
    means = [*special.expit([eta["a"], eta["b"]]), np.arange(3) @ chances] @ WEIGHT
    loaded = pickle.loads(pickle.dumps(res))
    assert_allclose(loaded.predict().iloc[0], means, rtol=1e-6)
    drawn = loaded.simulate(pd.DataFrame(index=range(20_000)), rng=0)[[*"abc"]] / [1, 12, 1]
    assert (np.abs(drawn.mean() - means) < 4 * drawn.sem()).all()
    assert_allclose((wide.fit_mcem(rng=0).params - p) / res.bse, 0, atol=0.2)


def test_without_overdispersion_phi_is_on_the_boundary():
    data = DATA.assign(y=np.rint(DATA.n * special.expit(DATA.x)))
    res, simpler = (model("y ~ x", family, data).fit() for family in ("betabinomial", "binomial"))
    assert res.llf == pytest.approx(simpler.llf, abs=1e-5)
    assert_allclose(res.bse.iloc[:2], simpler.bse, rtol=1e-4)
    assert "On the boundary: phi" in str(res.summary())


@pytest.mark.parametrize(
    "family, y, trials", [(fam.Beta(), 0.03, None), (fam.BetaBinomial(), 2.0, 9.0)]
)
def test_a_deviance_is_measured_from_the_density_s_peak(family, y, trials):
    def minus_log_density(location):
        shapes = 2.5 * special.expit([location, -location])
        if trials is None:
            return -stats.beta.logpdf(y, *shapes)
        return -stats.betabinom.logpmf(y, trials, *shapes)

    peak = optimize.minimize_scalar(minus_log_density)
    location = peak.x + np.array([-1, -0.01, 0.01, 1])
    expected = np.sign(peak.x - location) * np.sqrt(2 * (minus_log_density(location) - peak.fun))
    found = family.residuals("deviance", [location, np.log([2.5])], np.array([y]), trials)
    assert_allclose(found[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    "name, use",
    [("gpcm", "partial_credit"), ("beta_family", "beta"), ("quasibinomial", "betabinomial")],
)
def test_other_programs_names_lead_here(name, use):
    with pytest.raises(ValueError, match=f"Use family='{use}'"):
        fam.family_class(name)


def test_a_beta_response_has_more_information_than_its_variance_shows():
    mean, phi, step = 0.1, 4.0, 1e-5
    up, at, down = (stats.beta(m * phi, (1 - m) * phi) for m in mean + step * np.array([1, 0, -1]))
    information = at.expect(lambda y: ((up.logpdf(y) - down.logpdf(y)) / (2 * step)) ** 2)
    found = fam.Beta().effective_variance([special.logit(mean), np.log(phi)])
    assert 1 / found == pytest.approx(information, rel=1e-5)
