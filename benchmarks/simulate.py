"""Seeded data for the benchmarks. Each function returns a frame and its model's description."""

import numpy as np
import pandas as pd
from descriptions import Countries, Items, Mixed, OwnEffects, Repeated
from scipy.special import expit, ndtr

# Minozzo and Ferrari (2012), Table 1, with the signs reversed.
SELF_EFFICACY = [
    [0.865, 0.393, 0.302], [0.370, 0.810, 0.325], [0.256, 0.864, 0.335], [0.469, 0.864, 0.254],
    [0.658, 0.643, 0.390], [0.666, 0.372, 0.644], [0.803, 0.417, 0.414], [0.399, 0.565, 0.660],
    [0.299, 0.329, 0.895], [0.620, 0.305, 0.723], [0.681, 0.466, 0.495],
]  # fmt: skip


def trial(seed, subjects, visits=10):
    """Two arms, with errors that grow and decay over the visits; 4% drop out after each."""
    rng, each = np.random.default_rng(seed), np.arange(visits)
    root = np.linalg.cholesky(0.3 + 0.7 * 0.6 ** np.abs(each[:, None] - each))
    errors = rng.standard_normal((subjects, visits)) @ root.T * np.linspace(1, 2, visits)
    subject, visit = np.divmod(np.arange(errors.size), visits)
    data = pd.DataFrame({"id": subject, "visit": [f"v{k}" for k in visit], "arm": subject % 2})
    data["base"] = rng.standard_normal(subjects)[subject]
    data["y"] = 0.5 * data["base"] + 0.05 * visit * data["arm"] + errors.ravel()
    return data[visit < rng.geometric(0.04, subjects)[subject]], Repeated("y ~ base + arm * visit")


def mixed(seed, sizes, sds, *, covariates=2, nesting=(), family="binomial", link=None):
    """Clusters ``g`` of the given sizes, with a random intercept and ``len(sds) - 1`` slopes.

    ``nesting`` lists outer levels, outermost first, as (name, clusters in each unit, SD).
    """
    rng = np.random.default_rng(seed)
    cluster = np.repeat(np.arange(len(sizes)), sizes)
    x = rng.standard_normal((len(cluster), covariates)).round(6)
    slopes = np.r_[0.8, -0.5, 0.3, 0.0, 0.2, np.resize([0.05, -0.05], covariates)][:covariates]
    eta = x @ slopes - 0.5
    names = [f"x{number}" for number in range(1, covariates + 1)]
    data, groups = pd.DataFrame(x, columns=names), {}
    for name, width, sd in nesting:
        data[name], groups[name] = cluster // width, []
        eta += sd * rng.standard_normal(-(-len(sizes) // width))[cluster // width]
    root = np.array(sds)[:, None] * np.linalg.cholesky(0.4 + 0.6 * np.eye(len(sds)))
    effects = (rng.standard_normal((len(sizes), len(sds))) @ root.T)[cluster]
    eta += effects[:, 0] + (effects[:, 1:] * x[:, : len(sds) - 1]).sum(axis=1)
    data["g"], groups["g"] = cluster, names[: len(sds) - 1]
    data["y"] = responses(rng, eta, family, link)
    return data, Mixed(names, groups, family, link)


def inflated_counts(seed, clusters=5_000, size=10):
    """Negative binomial counts with a random intercept, and structural zeros that follow ``z``."""
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(clusters), size)
    x, z = rng.normal(size=(2, len(g)))
    mean = np.exp(1 + 0.4 * x + 0.6 * rng.normal(size=clusters)[g]) * rng.gamma(3, 1 / 3, len(g))
    y = rng.poisson(mean) * (rng.logistic(size=len(g)) > -1 + 0.5 * z)
    data = pd.DataFrame({"y": y, "x": x, "z": z, "g": g})
    return data, Mixed(["x"], {"g": []}, "negbin", options={"inflation": "z"})


def responses(rng, eta, family, link):
    match family, link:
        case "binomial", None:
            return rng.binomial(1, expit(eta))
        case "binomial", "probit":
            return rng.binomial(1, ndtr(eta))
        case "binomial", "cloglog":
            return rng.binomial(1, -np.expm1(-np.exp(eta)))
        case "poisson", _:
            return rng.poisson(np.exp(eta + 1))
        case "negbin", _:
            return rng.poisson(np.exp(eta + 1) * rng.gamma(2, 0.5, len(eta)))
        case "gamma", _:
            return np.exp(eta) * rng.gamma(3, 1 / 3, len(eta))
        case "ordinal", _:
            return np.digitize(eta + rng.logistic(size=len(eta)), [-2, -0.5, 1])
        case "multinomial", _:
            return (np.c_[0 * eta, eta, eta[::-1] / 2] + rng.gumbel(size=(len(eta), 3))).argmax(1)
    return eta + rng.standard_normal(len(eta))


def _graded(rng, subjects, loadings, intercepts, corr, description):
    scores = rng.standard_normal((subjects, len(corr))) @ np.linalg.cholesky(corr).T
    latent = scores @ loadings.T + rng.logistic(size=(subjects, len(loadings)))
    answers = (latent[..., None] > -intercepts).sum(axis=-1)
    return pd.DataFrame(answers, columns=description.items), description


def _blocks(factors, each):
    return [list(range(k * each, (k + 1) * each)) for k in range(factors)]


def two_parameter(seed, subjects, items, missing=0.0):
    rng = np.random.default_rng(seed)
    loadings, intercepts = rng.uniform(0.7, 2.2, (items, 1)), rng.normal(0, 1, (items, 1))
    data, description = _graded(rng, subjects, loadings, intercepts, np.eye(1), Items(items, 1))
    return data.mask(rng.random(data.shape) < missing) if missing else data, description


def three_parameter(seed, subjects=20_000, items=40):
    rng, description = np.random.default_rng(seed), Items(items, 1, guessing=True)
    slopes, ability = rng.uniform(1, 2.2, items), rng.normal(size=(subjects, 1))
    logit = slopes * (ability - rng.uniform(-1, 1.5, items))
    guess = rng.uniform(0.1, 0.25, items)
    right = rng.random(logit.shape) < guess + (1 - guess) / (1 + np.exp(-logit))
    return pd.DataFrame(right.astype(int), columns=description.items), description


def graded_three_factors(seed):
    rng = np.random.default_rng(seed)
    loadings = np.kron(np.eye(3), np.ones((6, 1))) * rng.uniform(1.0, 2.5, (18, 1))
    intercepts = rng.normal(0, 0.5, (18, 1)) + [2.4, 0.8, -0.8, -2.4]
    corr = np.array([[1, 0.5, 0.3], [0.5, 1, 0.4], [0.3, 0.4, 1]])
    return _graded(rng, 5_000, loadings, intercepts, corr, Items(18, _blocks(3, 6), "ordinal"))


def exploratory_five_factors(seed):
    rng = np.random.default_rng(seed)
    major, minor = rng.uniform(1.2, 2.2, (30, 1)), rng.normal(0.2, 0.3, (30, 5))
    loadings = np.where(np.kron(np.eye(5), np.ones((6, 1))), major, minor)
    return _graded(rng, 3_000, loadings, rng.normal(0, 0.8, (30, 1)), np.eye(5), Items(30, 5))


def bifactor(seed):
    rng = np.random.default_rng(seed)
    pattern = np.c_[np.ones(24), np.kron(np.eye(4), np.ones((6, 1)))]
    description = Items(24, [list(range(24)), *_blocks(4, 6)], correlated=False)
    loadings = pattern * rng.uniform(0.8, 1.8, pattern.shape)
    return _graded(rng, 3_000, loadings, rng.normal(0, 1, (24, 1)), np.eye(5), description)


def linear_factors(seed, subjects, factors, missing=0.0):
    rng = np.random.default_rng(seed)
    loadings = np.kron(np.eye(factors), np.ones((8, 1))) * rng.uniform(0.5, 1, (8 * factors, 1))
    scores = rng.multivariate_normal(np.zeros(factors), 0.3 + 0.7 * np.eye(factors), subjects)
    description = Items(8 * factors, _blocks(factors, 8), "gaussian")
    answers = scores @ loadings.T + rng.normal(0, 0.7, (subjects, 8 * factors))
    data = pd.DataFrame(answers, columns=description.items)
    return data.mask(rng.random(data.shape) < missing), description


def binomial_factors(seed, rows=770, mcem=None):
    rng = np.random.default_rng(seed)
    intercepts, unique_variances = rng.uniform(0.3, 1.3, 11), rng.uniform(0.1, 0.5, 11)
    eta = rng.standard_normal((770, 3)) @ (1.2 * np.array(SELF_EFFICACY)).T
    eta += np.sqrt(unique_variances) * rng.standard_normal((770, 11))
    description = Items(11, 3, trials=6, mcem=mcem)
    answers = rng.binomial(6, expit(intercepts + eta))
    return pd.DataFrame(answers[:rows], columns=description.items), description


def own_effects(seed):
    rng = np.random.default_rng(seed)
    sd, lag = rng.uniform(0.7, 1.5, 10), np.abs(np.subtract.outer(range(10), range(10)))
    eta = rng.multivariate_normal(rng.normal(0, 0.7, 10), np.outer(sd, sd) * 0.6**lag, 1_000)
    description = OwnEffects(10, 5)
    return pd.DataFrame(rng.binomial(5, expit(eta)), columns=description.items), description


def crossed(seed, rows, sizes, family):
    """Each row has a person and an item at random, whose effects have the SDs 1.2 and 0.8."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["x", "z"])
    predictor = 0.5 * data["x"] - 0.5
    for name, size, sd in zip(["person", "item"], sizes, [1.2, 0.8], strict=True):
        data[name] = rng.integers(size, size=rows)
        predictor += rng.normal(0, sd, size)[data[name]]
    if family == "gaussian":
        data["y"], ddf = rng.normal(predictor), "satterthwaite"
    else:
        data["y"], ddf = (rng.logistic(predictor) > 0).astype(int), None
    return data, Mixed(["x", "z"], {"person": [], "item": []}, family, ddf=ddf)


def subjects_by_items(seed, subjects=80, items=64):
    """A 2 x 2 experiment in which all four effects vary by subject and by item."""
    rng = np.random.default_rng(seed)
    subject, item = np.indices((subjects, items)).reshape(2, -1)
    condition = (subject + item) % 4
    p, q = condition % 2 - 0.5, condition // 2 - 0.5
    data = pd.DataFrame({"p": p, "q": q, "pq": p * q})
    effects = rng.normal([0, 0.3, 0.1, 0.2], [0.7, 0.4, 0.4, 0.5], (subjects, 4))[subject]
    effects += rng.normal(0, [0.5, 0.3, 0.3, 0.4], (items, 4))[item]
    y = rng.normal(effects[:, 0] + (effects[:, 1:] * data).sum(axis=1))
    slopes = {"subject": [*data], "item": [*data]}
    description = Mixed([*data], slopes, "gaussian", ddf="satterthwaite")
    return data.assign(y=y, subject=subject, item=item), description


def countries(seed, groups=20, size=1_000):
    """Three correlated factors of five Gaussian items each, whose means differ by country."""
    rng, country = np.random.default_rng(seed), np.repeat(np.arange(groups), size)
    factors = 0.8 * rng.normal(size=(len(country), 3)) + 0.6 * rng.normal(size=(len(country), 1))
    factors += 0.3 * rng.normal(size=(groups, 3))[country]
    y = np.repeat(factors, 5, axis=1) * rng.uniform(0.6, 1, 15)
    y += 0.7 * rng.normal(size=y.shape)
    description = Countries(15, np.arange(15).reshape(3, 5).tolist(), "gaussian")
    return pd.DataFrame(y, columns=description.items).assign(country=country), description


def graded_countries(seed, groups=10, size=1_000):
    """Twenty five-point items of one factor, whose mean and SD differ by country."""
    rng, country = np.random.default_rng(seed), np.repeat(np.arange(groups), size)
    factor = rng.normal(
        rng.normal(0, 0.4, groups)[country], rng.uniform(0.8, 1.25, groups)[country]
    )
    latent = rng.logistic(factor[:, None] * rng.uniform(0.8, 2, 20) + rng.normal(0, 0.5, 20))
    y, description = (
        np.digitize(latent, [-2, -0.7, 0.7, 2]),
        Countries(20, [[*range(20)]], "ordinal"),
    )
    return pd.DataFrame(y, columns=description.items).assign(country=country), description
