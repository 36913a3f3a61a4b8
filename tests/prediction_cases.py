"""One small fit of each kind of model, and its predictions at other parameters."""

import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

import lvmodels as lv


@cache
def frame():
    rng = np.random.default_rng(7)
    g = np.repeat(np.arange(60), 8)
    size, h = len(g), np.repeat(np.arange(180), [3, 3, 2] * 60)
    x, w = rng.normal(size=size), rng.normal(size=60)[g]
    eta = 0.6 * x + 0.5 * w + rng.normal(size=60)[g] + 0.6 * rng.normal(size=60)[g] * x
    eta += 0.8 * rng.normal(size=180)[h]
    data = pd.DataFrame({"g": g + 100, "h": h, "x": x, "w": w, "t": rng.uniform(1, 3, size)})
    utility = np.column_stack([0 * x, eta, rng.normal(size=60)[g] - x])
    return data.assign(
        arm=rng.choice(["a", "b", "c"], size),
        real=eta + rng.normal(size=size),
        binary=1 * (eta > rng.logistic(size=size)),
        hits=rng.binomial(5, 1 / (1 + np.exp(-eta))),
        counts=rng.poisson(data.t * np.exp(eta / 2) * rng.gamma(3, 1 / 3, size)),
        amount=rng.gamma(3, np.exp(eta / 3)),
        grade=np.array([1, 2, 4])[np.digitize(eta + rng.logistic(size=size), [-1, 1])],
        kind=np.array(["bus", "car", "foot"])[(utility + rng.gumbel(size=(size, 3))).argmax(1)],
    ).set_axis(np.arange(size)[::-1] * 2)


@cache
def trips():
    data = frame().assign(trip=frame().h)
    rng = np.random.default_rng(1)
    utility = data.x * (1 + rng.normal(size=60)[data.g - 100]) + rng.gumbel(size=len(data))
    return data.assign(chosen=1 * (utility == utility.groupby(data.trip).transform("max")))


@cache
def subjects():
    rng = np.random.default_rng(3)
    size = 300
    age, school = rng.normal(size=size), np.arange(size) // 10
    first = rng.normal(size=size) + 0.5 * age + 0.7 * rng.normal(size=30)[school]
    second = 0.5 * first + rng.normal(size=size)
    data = {"age": age, "school": school}
    for number, factor in enumerate([first] * 3 + [second] * 3, 1):
        data[f"y{number}"] = 1.0 * (1.3 * factor > rng.logistic(size=size))
        data[f"r{number}"] = factor + rng.normal(size=size)
        data[f"n{number}"] = rng.binomial(8, 1 / (1 + np.exp(-data[f"r{number}"])))
    data["grade"] = np.digitize(first + rng.logistic(size=size), [-1, 1])
    data["kind"] = (np.outer(first, [0, 1, -1]) + rng.gumbel(size=(size, 3))).argmax(1)
    data = pd.DataFrame(data, [f"s{number}" for number in range(size)])
    data.loc[["s3", "s8"], "y1"] = np.nan
    return data


def long(formula, family, data=frame, **options):
    return lambda: (lv.GLLAMM.from_formula(formula, data(), family=family, **options), data())


def wide(formula, model=lv.FactorModel, **options):
    return lambda: (model.from_formula(formula, subjects(), **options), subjects())


TWO = {"a": "y1 + y2 + y3", "b": "y4 + y5 + y6"}
MODELS = {
    "logit": long("binary ~ x * arm + (1 | g)", "binomial"),
    "slopes": long("hits ~ x + (1 + x | g)", "binomial", link="probit", trials=5),
    "nested": long("hits ~ x + (1 | g/h)", "binomial", link="cloglog", trials=5),
    "gaussian": long("real ~ x + (1 | g/h)", "gaussian", scale="w"),
    "negbin": long("counts ~ x + (1 | g)", "negbin", exposure="t"),
    "gamma": long("amount ~ x + (1 | g)", "gamma"),
    "ordinal": long("grade ~ x + (1 | g)", "ordinal", scale="w", thresholds="t", link="loglog"),
    "multinomial": long("kind ~ x + (1 | g)", "multinomial"),
    "choice": long("chosen ~ x + t + (0 + x | g)", "choice", trips, choice_set="trip"),
    "points": long(
        "hits ~ x + (1 | g)", "binomial", trials=5, mass_points={"g": 3}, membership={"g": "w"}
    ),
    "points and normal": long("counts ~ x + (1 | g/h)", "poisson", mass_points={"g": 2}),
    "structural": wide(
        "y1 + y2 + y3 + y4 + y5 + y6 ~ 1",
        factors=TWO,
        family="binomial",
        structural=["a ~ age", "b ~ a"],
    ),
    "mixed": wide(
        "y1 + r2 + grade + kind ~ 1",
        factors=1,
        family={"y1": "binomial", "r2": "gaussian", "grade": "ordinal", "kind": "multinomial"},
    ),
    "items": wide("y1 + y2 + y3 + y4 + y5 + y6 ~ 1", factors=TWO, family="binomial"),
    "schools": wide(
        "y1 + y2 + y3 ~ age",
        factors=1,
        family="binomial",
        latent=[lv.Latent("between", groups="school", loadings="y1 + y2 + y3")],
    ),
    "unique": wide("n1 + n2 + n3 ~ 1", lv.BinomialFactorModel, factors=1, trials=8),
    "classes": wide(
        "y1 + y2 + y3 + grade ~ 1",
        lv.LatentClassModel,
        classes=2,
        membership="age",
        family={"y1": "binomial", "y2": "binomial", "y3": "binomial", "grade": "ordinal"},
    ),
}


@cache
def fitted(name):
    """Results, with the whole frame that they came from."""
    model, data = MODELS[name]()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return model.fit(), data


def numerical_errors(res, function):
    """Delta-method standard errors of ``function(results)``, by differences in the parameters."""

    def at(params):
        estimate = res._estimate
        fit = replace(estimate.fit, values=estimate.values_at(params))
        if estimate.rotation is None:
            moved = replace(estimate, maximum=fit)
        else:
            moved = estimate.rotated(replace(estimate.rotation, fit=fit))
        return np.ravel(function(lv.LatentResults(res.model, moved)))

    free = res.bse.notna().to_numpy()
    steps = 1e-5 * np.eye(len(free))[free]
    slopes = np.array([at(res.params + step) - at(res.params - step) for step in steps]) / 2e-5
    covariance = res.cov_params().to_numpy()[np.ix_(free, free)]
    return np.sqrt(np.einsum("pn,pq,qn->n", slopes, covariance, slopes))
