"""Fits of lme4, glmmTMB, ordinal, lavaan and mirt, stored by reference/validation.R."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from validation.samples import ABILITIES, sample

import lvmodels as lv

REFERENCE = json.loads((Path(__file__).parents[1] / "reference" / "validation.json").read_text())


def agrees(res, case):
    """Within the accuracy that a fit promises, for every parameter of the model."""
    theirs = REFERENCE[case]
    expected = pd.DataFrame(
        {k: theirs[k] for k in ("estimate", "se")}, theirs["names"], dtype=float
    )
    assert res.converged
    assert res.llf == pytest.approx(theirs["llf"], abs=0.01)
    assert sorted(res.params.index) == sorted(expected.index)
    assert ((res.params - expected.estimate).abs() / res.bse).fillna(np.inf).max() < 0.02
    known = expected.se.dropna()
    np.testing.assert_allclose(res.bse[known.index], known, rtol=0.01)


def long(formula, data, **options):
    return lv.GLLAMM.from_formula(formula, sample(data), **options)


def wide(items, data, right="1", **options):
    return lv.FactorModel.from_formula(f"{' + '.join(items)} ~ {right}", sample(data), **options)


SEIZURES = "y ~ lbase + trt + (1 | subject)"
REACTION = "Reaction ~ Days + (1 | Subject)"
CONTRACEPTION = "use ~ urban + age + (1 | district)"


@pytest.mark.parametrize(
    "case, formula, data, family",
    [
        ("slopes", "Reaction ~ Days + (Days | Subject)", "sleepstudy", "gaussian"),
        ("nested", "strength ~ 1 + (1 | batch/cask)", "Pastes", "gaussian"),
        ("logit", CONTRACEPTION, "Contraception", "binomial"),
        ("poisson", SEIZURES, "epil", "poisson"),
    ],
)
def test_lme4(case, formula, data, family):
    agrees(long(formula, data, family=family).fit(reml=False), case)


def test_lme4s_modes_and_predictions():
    res, theirs = long(CONTRACEPTION, "Contraception", family="binomial").fit(), REFERENCE["logit"]
    modes = res.latent_scores(method="mode").mean
    np.testing.assert_allclose(modes.iloc[:, 0], theirs["modes"], atol=2e-3)
    ours = {
        "linear": res.predict(which="linear", latent=modes),
        "fitted": res.predict(latent=modes),
        "at_zero": res.predict(latent="zero"),
    }
    for name, predicted in ours.items():
        np.testing.assert_allclose(predicted[::200], theirs[name], atol=2e-3)


@pytest.mark.parametrize(
    "case, formula, data, options",
    [
        ("negbin", SEIZURES, "epil", {"family": "negbin"}),
        ("gamma", REACTION, "sleepstudy", {"family": "gamma"}),
        ("gaussian scale", REACTION, "sleepstudy", {"scale": "Days"}),
    ],
)
def test_glmmtmb_under_its_rule(case, formula, data, options):
    agrees(long(formula, data, **options).fit(reml=False, integration="laplace"), case)


@pytest.mark.parametrize(
    "case, right, options",
    [
        *(
            (f"clmm {link}", "temp + contact + (1 | judge)", {"link": link})
            for link in ("logit", "probit", "cloglog", "loglog")
        ),
        ("clm cloglog", "temp + contact", {"link": "loglog"}),
        ("clm loglog", "temp + contact", {"link": "cloglog"}),
        ("ordinal scale", "temp + contact + (1 | judge)", {"scale": "temp"}),
        ("thresholds", "temp + (1 | judge)", {"thresholds": "contact"}),
    ],
)
def test_ordinal(case, right, options):
    agrees(long(f"rating ~ {right}", "wine", family="ordinal", **options).fit(), case)


def abilities(*names, identify="first", **options):
    factors = {name: ABILITIES[name] for name in names} | options.pop("factors", {})
    items = dict.fromkeys(item for own in factors.values() for item in own or ())
    return wide(
        items, "abilities", factors=factors, family="gaussian", identify=identify, **options
    )


TWO = ("spatial", "verbal")
GENERAL = ABILITIES["spatial"] + ABILITIES["speed"] + ABILITIES["memory"]


@pytest.mark.parametrize(
    "case, factors, options",
    [
        ("cfa", (*TWO, "speed"), {}),
        ("standardised cfa", TWO, {"identify": "auto"}),
        ("missing", TWO, {"factors": {"spatial": ["visual", "patchy", "flags"]}}),
        ("mimic", TWO, {"structural": ["spatial ~ male + age", "verbal ~ spatial + age"]}),
        (
            "second order",
            ABILITIES,
            {"factors": {"general": None}, "structural": " + ".join(ABILITIES) + " ~ general"},
        ),
        (
            "bifactor",
            ("speed", "memory"),
            {"factors": {"general": GENERAL}, "correlated": False, "identify": "auto"},
        ),
        ("weighted", TWO, {"sampling_weights": "weight"}),
    ],
)
def test_lavaan(case, factors, options):
    agrees(abilities(*factors, **options).fit(), case)


def test_lavaans_sandwiches():
    model = abilities(*TWO)
    agrees(model.fit(cov_type="robust"), "sandwich")
    agrees(model.fit(cov_type="cluster", cov_kwds={"groups": "room"}), "clustered")


def test_lavaans_growth_curve_with_means():
    ages = ["age8", "age10", "age12", "age14"]
    fixed = [f"loading[level,{age}] = 1, loading[slope,{age}] = {k}" for k, age in enumerate(ages)]
    model = wide(
        ages, "jaws", "0", family="gaussian", factors={"level": ages, "slope": ages},
        structural="level + slope ~ 1 + male", constraints=fixed,
    )  # fmt: skip
    agrees(model.fit(), "growth")


def test_lavaans_two_level_factors():
    tests = ["aritPRET", "aritPOST", "langPRET", "langPOST"]
    between = lv.Latent("between", groups="school", loadings=" + ".join(tests))
    model = wide(
        tests, "schools", family="gaussian", factors={"within": tests}, latent=[between],
        identify="first",
    )  # fmt: skip
    agrees(model.fit(), "two levels")


LSAT = [f"Q{k}" for k in range(1, 6)]
GRADED = [f"N{k}" for k in range(1, 6)]
HIGH = [f"high_{item}" for item in GRADED]
CAREFUL = ["high_C1", "high_C2", "high_C3"]
MIXED = dict.fromkeys(GRADED[:2], "ordinal") | dict.fromkeys(HIGH[2:], "binomial")


@pytest.mark.parametrize(
    "case, items, data, options",
    [
        ("rasch", LSAT, "lsat6", {"constraints": [f"loading[F1,{q}] = 1" for q in LSAT]}),
        ("graded", GRADED, "personality", {"family": "ordinal"}),
        ("mixed items", MIXED, "personality", {"family": MIXED}),
        ("latent regression", HIGH, "personality", {"structural": "F1 ~ female"}),
        (
            "binary bifactor",
            HIGH + CAREFUL,
            "personality",
            {"factors": {"general": HIGH + CAREFUL, "careful": CAREFUL}, "correlated": False},
        ),
    ],
)
def test_mirt(case, items, data, options):
    agrees(wide(items, data, **{"factors": 1, "family": "binomial"} | options).fit(), case)


def test_mirts_two_parameter_model_with_its_scores():
    res, theirs = wide(LSAT, "lsat6", factors=1, family="binomial").fit(), REFERENCE["2pl"]
    agrees(res, "2pl")
    scores = res.latent_scores()
    np.testing.assert_allclose(
        np.hstack([scores.mean, scores.sd])[::100], theirs["scores"], 0, 2e-3
    )
    np.testing.assert_allclose(res.irt_params()["difficulty"], theirs["difficulty"], atol=2e-3)


def test_mirts_latent_classes():
    model = lv.LatentClassModel.from_formula(
        "~ 1", sample("personality"), items=HIGH, classes=2, family="binomial"
    )
    agrees(model.fit(), "classes")
