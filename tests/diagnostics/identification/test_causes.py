"""What the check names as the cause, and what it offers as the remedy."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from identification_cases import (
    SOUND,
    UNDERIDENTIFIED,
    WITHOUT_ESTIMATE,
    answers,
    clustered,
    derived_item,
    own_effects,
    wide,
)
from scipy.special import expit

import lvmodels as lv
from lvmodels.diagnostics.identification import verdict


@pytest.mark.parametrize(
    "case, words",
    [
        ("a reverse-coded item", "extra is a copy of y2"),
        ("a total among its parts", "extra is an exact weighted sum of y1, y5"),
        ("constant within clusters, gaussian", "same is constant within each g"),
        ("an exact line, gaussian", "reproduces line exactly"),
        ("an exact line, gamma", "reproduces line exactly"),
        ("a two-valued indicator of profiles", "y3 takes only 2 values"),
        ("a diverging scale", r"scale\[z\] diverges"),
    ],
)
def test_a_likelihood_without_a_maximum_has_its_cause_named(case, words, rng, alarmed):
    results = alarmed(WITHOUT_ESTIMATE[case](rng, 20).fit, words)
    assert not results.converged
    assert results.identification().status == "empirically underidentified"


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("formula", ["line ~ x + (1 | g)", "lines ~ x + (1 + x | g)"])
def test_exact_lines_under_reml_have_their_cause_named(formula, seed, alarmed):
    data = clustered(np.random.default_rng(seed), 30, "gaussian")
    means = data.groupby("g")[["x", "y"]].transform("mean")
    data = data.assign(line=1 + 2 * data.x, lines=means.y + means.x * data.x)
    assert not alarmed(lv.GLLAMM.from_formula(formula, data).fit, "reproduces line").converged


def test_one_factor_cannot_make_a_total_so_its_maximum_is_finite(rng, alarmed):
    model = derived_item(rng, 50, "y1 + y2 + y3")
    assert alarmed(model.fit, "extra is an exact weighted sum of y1, y2, y3").converged


def test_a_copy_is_found_among_missing_answers(rng, alarmed):
    data, _ = answers(rng, 200, "gaussian", [8])
    data = data.assign(y8=-data.y1).mask(rng.random(data.shape) < 0.3)
    alarmed(wide(lv.FactorModel, data, factors=1, family="gaussian").fit, "y8 is a copy of y1")


def test_a_large_but_finite_effect_of_scale_is_no_alarm(rng):
    data = clustered(rng, 30, "gaussian").eval("y = y * 1000 ** z")
    results = lv.GLLAMM.from_formula("y ~ z", data, scale="z").fit()
    ratio = data.y[data.z == 1].std() / data.y[data.z == 0].std()
    assert results.params["scale[z]"] == pytest.approx(np.log(ratio), abs=1e-4)


@pytest.mark.parametrize(
    "case, starts",
    [
        ("correlated bifactor, anchored", ["corr[g,f0] = 0", "corr[g,f1] = 0"]),
        ("a single indicator, identify=first", ["sigma[y5] = "]),
        ("a covariate on the items and their factor, gaussian", ["path[f0,w] = 0"]),
        ("loadings and SD both free, gaussian", ["sd[f0] = 1"]),
        ("the same where nothing varies", ["sd[g:Intercept] = 0"]),
    ],
)
def test_the_remedy_is_the_customary_one_and_keeps_the_likelihood(case, starts, alarmed):
    model = UNDERIDENTIFIED[case](np.random.default_rng(1), 60)
    results = alarmed(model.fit, "Its rank")
    remedy = sorted(results.identification().remedy)
    assert all(one.startswith(start) for one, start in zip(remedy, starts, strict=True))
    assert model.constrain(remedy).fit().llf == pytest.approx(results.llf, abs=0.01)


def test_a_runaway_loading_is_held_along_with_its_free_sd(alarmed):
    model = SOUND["one factor, binomial"](np.random.default_rng([5, 10]), 10)
    results = alarmed(model.fit, "no upper limit")
    cured = model.constrain(results.identification().remedy).fit()
    # No Gaussian rule resolves so steep an item, so the reference is a fine, even grid.
    values, u = model.param_table["value"].fillna(results.params), np.linspace(-8, 8, 20_001)
    intercepts, loadings = (values.filter(like=kind).to_numpy() for kind in ("Intercept", "load"))
    eta = intercepts[:, None] + np.outer(loadings * values["sd[f0]"], u)
    weights = np.exp(-(u**2) / 2) / np.exp(-(u**2) / 2).sum()
    chances = np.exp(model.endog @ eta - np.logaddexp(0, eta).sum(axis=0)) @ weights
    assert not results.converged
    assert cured.llf == pytest.approx(np.log(chances).sum(), abs=0.05)


@pytest.mark.parametrize("structural, lost", [(None, 0), ("f ~ 1", 1)])
def test_a_few_sections_stand_for_many(rng, structural, lost):
    data, _ = answers(rng, 30, "binomial", [110])
    trait = lv.Latent("f", groups="id")
    options = {"items": list(data), "factors": {}, "family": "binomial", "latent": [trait]}
    model = lv.FactorModel.from_formula(
        "~ 1", data.assign(id=range(30)), structural=structural, **options
    )
    report = model.identification()
    assert report.k_params - report.rank == lost


def test_a_weak_anchor_is_noted(rng):
    data, factors = answers(rng, 400, "gaussian", [5])

    def summary(data):
        model = wide(lv.FactorModel, data, factors=factors, family="gaussian", identify="first")
        return " ".join(str(model.fit().summary()).split())

    assert "weak anchor" not in summary(data)
    assert "y1 is a weak anchor" in summary(data.assign(y1=rng.permutation(data.y1)))


def test_faint_directions_count_for_the_logit_but_not_the_probit(rng):
    """A probit's latent response is normal, so each of its seven scales is arbitrary."""
    for link, rank in ("logit", 35), ("probit", 28):
        model = own_effects(rng, 50, lv.BinomialNormalModel, trials=1, items=7, link=link)
        assert model.identification().rank == rank


def test_a_huge_fixed_sd_costs_no_rank(rng):
    model = lv.GLLAMM.from_formula("y ~ (1 | g)", clustered(rng, 40, "poisson"), family="poisson")
    assert model.constrain("sd[g:Intercept] = 30").identification().rank == 1


@pytest.mark.parametrize("link, deficiency", [("probit", 1), ("logit", 0)])
def test_many_covariates_keep_a_defect_of_scale(rng, link, deficiency):
    data = clustered(rng, 600, "binomial", rows=1)
    formula = "y ~ year + C(g % 60) + (1 | g)"
    report = lv.GLLAMM.from_formula(formula, data, family="binomial", link=link).identification()
    assert report.k_params - report.rank == deficiency
    assert len(report.flat_parameters) == report.k_params * deficiency


def test_many_covariates_keep_a_defect_that_involves_one_of_them(rng):
    data, factors = answers(rng, 300, "gaussian", [3])
    data = data.assign(w=rng.normal(size=300), site=np.arange(300) % 40)
    model = lv.FactorModel.from_formula(
        "y1 + y2 + y3 ~ w + C(site)", data, factors=factors, family="gaussian", structural="f0 ~ w"
    )
    assert model.identification().flat_parameters == ["y1:w", "y2:w", "y3:w", "path[f0,w]"]


def test_separated_levels_among_hundreds_are_found_in_little_memory(rng, alarmed):
    level, t = np.divmod(np.arange(1500), 10)
    y = rng.binomial(1, expit(1.5 * rng.normal(size=150)[level] * (level > 0)))
    data = pd.DataFrame({"y": y, "level": level, "t": t})
    model = lv.GLLAMM.from_formula("y ~ C(level) + (1 | t)", data, family="binomial")
    tracemalloc.start()
    results = alarmed(model.fit, "separation")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    unanimous = np.flatnonzero(data.groupby("level").y.nunique() == 1)
    assert results.identification().flat_parameters == [f"C(level)[T.{k}]" for k in unanimous]
    assert peak < 100e6


def test_a_failed_check_keeps_the_fit(rng, monkeypatch, alarmed):
    def fail(*_):
        raise MemoryError

    model = SOUND["random intercept, gaussian"](rng, 20)
    expected = model.fit().bse
    monkeypatch.setattr(verdict, "diagnose_fit", fail)
    results = alarmed(model.fit, "could not be checked: too little memory")
    assert results.identification().status == "unchecked"
    assert list(results.bse) == list(expected)
