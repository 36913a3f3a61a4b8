"""Seeded models whose identification is known from theory, by the verdict that each deserves.

Each case is a function of a random generator and a number of clusters.
"""

from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit

import lvmodels as lv


def respond(rng, eta, family, trials=1):
    """Responses with these linear predictors."""
    if family == "gaussian":
        return eta + rng.normal(size=eta.shape)
    if family == "binomial":
        return rng.binomial(trials, expit(eta))
    if family == "ordinal":
        return np.digitize(eta + rng.logistic(size=eta.shape), [-1.2, 0, 1.2])
    if family == "multinomial":
        return np.argmax(np.stack([0 * eta, eta, -eta]) + rng.gumbel(size=(3, *eta.shape)), axis=0)
    mean = np.exp(eta + 1) * (1 if family == "poisson" else rng.gamma(3, 1 / 3, eta.shape))
    return mean if family == "gamma" else rng.poisson(mean)


def clustered(rng, clusters, family, rows=6, sd=0.8, slope=0.0):
    """``year`` is uncentred, ``z`` is 0 or 1 for a whole cluster, and ``top`` holds five."""
    g = np.repeat(np.arange(clusters), rows)
    x, u = rng.normal(size=len(g)), rng.normal(size=(3, clusters))
    eta = (0.5 + slope * u[0, g]) * x + sd * (0.8 * u[1, g] + 0.6 * u[2, g // 5])
    columns = {"y": respond(rng, eta, family), "x": x, "year": 2000 + 5 * x, "z": g % 2}
    return pd.DataFrame(columns | {"g": g, "top": g // 5, "t": np.arange(len(g)) % rows})


def mixed(rng, n, family, formula="y ~ year + (1 | g)", link=None, **shape):
    data = clustered(rng, n, family, **shape)
    return lv.GLLAMM.from_formula(formula, data, family=family, link=link)


def answers(rng, n, family, sizes, trials=1, unique=0.0):
    """Items ``y1``, ``y2``, ... in blocks of these sizes, whose factors correlate 0.4."""
    block = np.repeat(np.arange(len(sizes)), sizes)
    scores = 0.4**0.5 * rng.normal(size=(n, 1)) + 0.6**0.5 * rng.normal(size=(n, len(sizes)))
    loadings = rng.uniform(0.8, 1.5, len(block)) * (0.5 if family in ("poisson", "negbin") else 1)
    eta = scores[:, block] * loadings + rng.uniform(-0.7, 0.7, len(block))
    eta += unique * rng.normal(size=eta.shape)
    names = [f"y{number + 1}" for number in range(len(block))]
    factors = {f"f{k}": list(np.array(names)[block == k]) for k in range(len(sizes))}
    return pd.DataFrame(respond(rng, eta, family, trials), columns=names), factors


def wide(model, data, **options):
    return model.from_formula("~ 1", data, items=list(data), **options)


def factor(rng, n, family, sizes, **options):
    data, factors = answers(rng, 4 * n, family, sizes)
    return wide(lv.FactorModel, data, family=family, **{"factors": factors} | options)


def own_effects(rng, n, model, trials, items=3, **options):
    data, _ = answers(rng, 4 * n, "binomial", [items], trials, unique=0.8)
    return wide(model, data, trials=trials, **options)


def classes(rng, n, items, fitted, chance=0.2):
    """Two classes, in one of which the first item has this chance."""
    chances = np.array([[chance] + [0.2] * (items - 1), [0.8] * items])
    data = pd.DataFrame(rng.random((4 * n, items)) < chances[rng.integers(2, size=4 * n)])
    return wide(lv.LatentClassModel, data.add_prefix("y"), classes=fitted, family="binomial")


def mass_points(rng, n, family, rows, points):
    data = clustered(rng, n, family, rows, sd=1.5)
    return lv.GLLAMM.from_formula("y ~ (1 | g)", data, family=family, mass_points={"g": points})


def rare_dummy(rng, n, family, formula="y ~ year + rare + (1 | g)"):
    """The two rows that have the dummy both have the lowest response."""
    data = clustered(rng, n, family)
    data["rare"] = data.index.isin(data.index[data.y == 0][:2]).astype(int)
    return lv.GLLAMM.from_formula(formula, data, family=family)


def item_everyone_passes(rng, n):
    data, _ = answers(rng, 4 * n, "binomial", [6])
    return wide(lv.FactorModel, data.assign(y3=1), factors=1, family="binomial")


def repeated_item(rng, n):
    data, _ = answers(rng, 4 * n, "binomial", [5])
    return wide(lv.FactorModel, data.assign(y5=data.y4), factors=1, family="binomial")


def unanimous_clusters(rng, n):
    data = clustered(rng, n, "binomial", rows=4)
    data["y"] = data.groupby("g").y.transform("first")
    return lv.GLLAMM.from_formula("y ~ 1 + (1 | g)", data, family="binomial")


def bifactor(rng, n, **options):
    """A general factor, which the model lets correlate with both specific ones."""
    data, factors = answers(rng, 4 * n, "gaussian", [5, 5])
    data += rng.normal(size=(len(data), 1)) * rng.uniform(0.2, 1.6, 10)
    factors = {"g": list(data)} | factors
    return wide(lv.FactorModel, data, family="gaussian", factors=factors, **options)


def covariate_on_everything(rng, n, family):
    """It acts on every item and on their factor."""
    data, factors = answers(rng, 4 * n, family, [4])
    return lv.FactorModel.from_formula(
        "y1 + y2 + y3 + y4 ~ w",
        data.assign(w=rng.normal(size=len(data))),
        factors=factors,
        family=family,
        structural="f0 ~ w",
    )


def exact(rng, n, family, formula):
    """``same`` is constant within clusters, and ``line`` is linear in ``x`` on the link's scale."""
    data = clustered(rng, n, "gaussian")
    linear = {"same": data.groupby("g").y.transform("mean"), "line": 1 + data.x / 2}
    data = data.assign(**{k: np.exp(v) if family == "gamma" else v for k, v in linear.items()})
    return lv.GLLAMM.from_formula(formula, data, family=family)


def derived_item(rng, n, formula, factors=1):
    data, _ = answers(rng, 4 * n, "gaussian", [4, 3])
    return wide(lv.FactorModel, data.eval(f"extra = {formula}"), factors=factors, family="gaussian")


def two_valued_indicator(rng, n):
    data, _ = answers(rng, 4 * n, "gaussian", [3])
    return wide(
        lv.LatentClassModel, data.assign(y3=1 * (data.y3 > 0)), classes=2, family="gaussian"
    )


def only_extremes(rng, n):
    """Clusters with ``z`` give only the lowest or the highest answer, as at an infinite scale."""
    data = clustered(rng, n, "ordinal")
    data["y"] = data.y.mask(data.z == 1, 3 * (data.t % 2))
    return lv.GLLAMM.from_formula("y ~ x", data, family="ordinal", scale="z")


FAMILIES = ("gaussian", "binomial", "poisson", "negbin", "gamma", "ordinal")
SLOPE = "y ~ year + (1 + x | g)"
TIED = ["sd[y1] = sd[y2] = sd[y3]"]

# fmt: off
SOUND = {
    **{f"random intercept, {f}": partial(mixed, family=f) for f in FAMILIES},
    "random intercept, multinomial": partial(mixed, family="multinomial"),
    "no variation between clusters": partial(mixed, family="binomial", sd=0),
    "an SD of 3": partial(mixed, family="binomial", sd=3, rows=10),
    "no overdispersion": lambda rng, n: lv.GLLAMM.from_formula(
        "y ~ x + (1 | g)", clustered(rng, n, "poisson"), family="negbin"),
    "one count in each cluster": partial(mixed, family="poisson", rows=1),
    **{f"random slope, {f}": partial(mixed, family=f, formula=SLOPE, slope=0.5, rows=8)
       for f in FAMILIES[:3]},
    "a slope that does not vary": partial(mixed, family="binomial", formula=SLOPE),
    "nothing varies": partial(mixed, family="gaussian", formula=SLOPE, sd=0),
    "uncentred random slope": partial(
        mixed, family="gaussian", formula="y ~ year + (1 + year | g)", slope=0.5),
    **{f"three levels, {f}": partial(mixed, family=f, formula="y ~ x + (1 | top/g)")
       for f in FAMILIES[:2]},
    **{f"one factor, {f}": partial(factor, family=f, sizes=[6], identify="first")
       for f in ("gaussian", "binomial", "poisson", "ordinal")},
    **{f"two factors, {f}": partial(factor, family=f, sizes=[4, 4]) for f in FAMILIES[:2]},
    "two factors of two items": partial(factor, family="gaussian", sizes=[2, 2]),
    "second-order factor": partial(
        factor, family="gaussian", sizes=[3, 3, 3], structural="f0 + f1 + f2 ~ g",
        factors={"f0": "y1+y2+y3", "f1": "y4+y5+y6", "f2": "y7+y8+y9", "g": None}),
    **{f"exploratory, {f}": partial(factor, family=f, sizes=[5, 5], factors=2)
       for f in FAMILIES[:2]},
    "logit-normal, 5 trials": partial(own_effects, model=lv.BinomialNormalModel, trials=5),
    "unique factors, 8 trials": partial(
        own_effects, model=lv.BinomialFactorModel, trials=8, items=5, factors=1),
    "two classes": partial(classes, items=5, fitted=2),
    "a class with a probability of 0": partial(classes, items=5, fitted=2, chance=0),
    "two mass points": partial(mass_points, family="binomial", rows=8, points=2),
}

UNDERIDENTIFIED = {
    "one row in each cluster, gaussian": partial(mixed, family="gaussian", rows=1),
    "one row in each cluster, probit": partial(mixed, family="binomial", link="probit", rows=1),
    "a slope on two occasions": partial(
        mixed, family="gaussian", formula="y ~ t + (1 + t | g)", rows=2),
    "a slope on a cluster's dummy": partial(
        mixed, family="poisson", formula="y ~ x + z + (1 + z | g)"),
    **{f"a factor with two items, {f}": partial(factor, family=f, sizes=[2]) for f in FAMILIES[:2]},
    "an uncorrelated factor with two items": partial(
        factor, family="gaussian", sizes=[4, 2], correlated=False),
    **{f"loadings and SD both free, {f}": partial(factor, family=f, sizes=[5], identify=None)
       for f in ("gaussian", "ordinal")},
    **{f"a latent mean beside intercepts, {f}": partial(
        factor, family=f, sizes=[5], structural="f0 ~ 1") for f in FAMILIES[:2]},
    "a second-order factor over two": partial(
        factor, family="gaussian", sizes=[3, 3], structural="f0 + f1 ~ g",
        factors={"f0": "y1+y2+y3", "f1": "y4+y5+y6", "g": None}),
    "probit-normal, 1 trial": partial(
        own_effects, model=lv.BinomialNormalModel, trials=1, link="probit", constraints=TIED),
    "correlated bifactor": bifactor,
    "correlated bifactor, anchored": partial(bifactor, identify="first"),
    **{f"a single indicator, identify={i}": partial(
        factor, family="gaussian", sizes=[4, 1], identify=i) for i in ("first", "variance")},
    **{f"a covariate on the items and their factor, {f}": partial(covariate_on_everything, family=f)
       for f in ("gaussian", "ordinal")},
    "an intercept beside an effect for each level": partial(
        mixed, family="gaussian", formula="y ~ x + (1 | g) + (0 + C(t % 3) | g)"),
    "the same where nothing varies": partial(
        mixed, family="gaussian", formula="y ~ x + (1 | g) + (0 + C(t % 2) | g)", sd=0),
    "two classes for two items": partial(classes, items=2, fitted=2),
    "three classes for four items": partial(classes, items=4, fitted=3),
    "three mass points for three rows": partial(mass_points, family="binomial", rows=3, points=3),
}

WITHOUT_ESTIMATE = {
    **{f"a separating dummy, {f}": partial(rare_dummy, family=f)
       for f in ("binomial", "poisson", "ordinal", "multinomial")},
    "a separating reference level": partial(
        rare_dummy, family="binomial", formula="y ~ x + I(1 - rare) + (1 | g)"),
    "an item that everyone passes": item_everyone_passes,
    "an item entered twice": repeated_item,
    "clusters that never disagree": unanimous_clusters,
    "a reverse-coded item": partial(derived_item, formula="7 - 2 * y2"),
    "a total among its parts": partial(derived_item, formula="y1 + y5", factors=2),
    **{f"{name}, {f}": partial(exact, family=f, formula=formula) for f in ("gaussian", "gamma")
       for name, formula in [("constant within clusters", "same ~ x + (1 | g)"),
                             ("an exact line", "line ~ x + (1 | g)")]},
    "a two-valued indicator of profiles": two_valued_indicator,
    "a diverging scale": only_extremes,
}
# fmt: on
