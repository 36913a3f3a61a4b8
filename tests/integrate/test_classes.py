"""The tabulated sum over classes, and the screening of starts on a sample."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import lvmodels as lv
from lvmodels.core.clusters import sample_clusters
from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.prepare import prepare
from lvmodels.estimate.starts.values import random_start, start_values
from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.grid.classes import class_sums
from lvmodels.integrate.quadrature.posterior import QuadraturePosterior

ITEMS = "a + b + c + d"


def answers(categories, missing=0.0):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.integers(categories, size=(150, 4)), columns=list("abcd"))
    data = data.mask((rng.random(data.shape) < missing) & (data.columns != "a"))
    data["z"] = rng.normal(size=150)
    return data.assign(x=rng.integers(2, size=150), w=rng.integers(1, 4, 150), g=data.index % 30)


def classes(family, categories, missing=0.0, right="1", **options):
    data = answers(categories, missing)
    return lv.LatentClassModel.from_formula(
        f"{ITEMS} ~ {right}", data, classes=3, family=family, **options
    )


def points(formula, family, **options):
    return lv.GLLAMM.from_formula(
        formula, answers(6), family=family, mass_points={"g": 3}, **options
    )


MODELS = {
    "binary": lambda: classes("binomial", 2),
    "missing and weights": lambda: classes("binomial", 2, 0.2, freq_weights="w"),
    "covariates": lambda: classes("binomial", 2, right="x", membership="x"),
    "continuous membership": lambda: classes("binomial", 2, membership="z + C(w)"),
    "ordinal": lambda: classes("ordinal", 4, 0.1),
    "multinomial": lambda: classes("multinomial", 3),
    "mass points": lambda: points("a ~ x + (x | g)", "poisson", freq_weights={None: "w"}),
    "dispersion": lambda: points("a ~ x + (1 | g)", "gaussian"),
}


@pytest.mark.parametrize("name", MODELS)
def test_tables_agree_with_the_general_sum(name):
    problem = prepare(MODELS[name]()._design.problem).problem
    values = random_start(problem, start_values(problem), np.random.default_rng(1))
    coefficients = coefficients_at(problem, values)
    fast = class_sums(problem).evaluate(coefficients, 2, by_cluster=True)
    slow = Integrators(problem, remember=False).general().evaluate(coefficients, 2, by_cluster=True)
    assert np.isfinite(slow.loglike)
    for field in "loglike", "cluster_loglike", "score", "hessian", "cluster_scores":
        assert_allclose(getattr(fast, field), getattr(slow, field), rtol=1e-9, atol=1e-9)
    (fast,) = class_sums(problem).posterior(values).moments()
    (slow,) = QuadraturePosterior(problem, values).moments()
    assert_allclose(fast.mean, slow.mean, atol=1e-9)
    assert_allclose(fast.cov, slow.cov, atol=1e-9)


def test_cuts_that_cross_in_one_class_have_no_likelihood():
    problem = prepare(MODELS["ordinal"]()._design.problem).problem
    values = start_values(problem)
    first, second = [n for n, p in enumerate(problem.structure.parameters) if p.kind == "cut"][:2]
    values[[first, second]] = values[[second, first]]
    assert not np.isfinite(
        class_sums(problem).evaluate(coefficients_at(problem, values), 0).loglike
    )


def test_ordinal_classes_reach_the_multinomial_maximum_where_two_cuts_meet():
    # Without covariates the two are one model. The second class never gives the middle answer.
    rng = np.random.default_rng(0)
    shares = [0.6, 0.35, 0.05], [0.15, 0.0, 0.85]
    data = pd.DataFrame(
        np.vstack([rng.choice(3, (150, 4), p=share) for share in shares]), columns=list("abcd")
    )
    ordinal, multinomial = (
        lv.LatentClassModel.from_formula(f"{ITEMS} ~ 1", data, classes=2, family=f).fit(starts=2)
        for f in ("ordinal", "multinomial")
    )
    assert ordinal.converged
    assert ordinal.llf == pytest.approx(multinomial.llf, abs=1e-4)
    assert np.diff(ordinal.params.filter(like="cut").to_numpy().reshape(-1, 2)).min() < 1e-6


@pytest.fixture(scope="module")
def visits():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(24_000) // 6, "x": rng.normal(size=24_000)})
    risk = expit(data["x"] + rng.choice([-2, 0, 2], 4_000)[data["g"]])
    return data.assign(y=rng.binomial(1, risk))


def visit_model(data):
    return lv.GLLAMM.from_formula("y ~ x + (1 | g)", data, family="binomial", mass_points={"g": 3})


def test_a_sample_does_not_depend_on_order_or_labels(visits):
    shuffled = visits.assign(g=-visits["g"]).sample(frac=1, random_state=0)
    drawn = [sample_clusters(visit_model(d)._design.problem, 300) for d in (visits, shuffled)]
    assert drawn[0].levels[0].weight.sum() == 300
    first, second = (np.sort(each.sections[0].predictors[0].design, axis=None) for each in drawn)
    assert_allclose(first, second)


def test_a_sample_keeps_a_rare_category():
    data = answers(3)
    data.loc[7, "a"] = 3
    model = lv.LatentClassModel.from_formula(f"{ITEMS} ~ 1", data, classes=2, family="ordinal")
    assert 3 in sample_clusters(model._design.problem, 5).sections[0].y


def test_a_start_at_the_maximum_is_reported_in_full_precision(visits, monkeypatch):
    model = visit_model(visits)
    first = model.fit(starts=1)
    monkeypatch.setattr("lvmodels.integrate.integrator.CHEAP_WORK", 0)
    assert model.fit(start_params=first.params).llf == pytest.approx(first.llf, abs=1e-7)
