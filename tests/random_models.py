"""Random combinations of the library's features, built through the public interface."""

import numpy as np
import pandas as pd
from scipy.special import expit

import lvmodels as lv

RESPONSES = [
    ("gaussian", None),
    ("binomial", "logit"),
    ("binomial", "probit"),
    ("binomial", "cloglog"),
    ("poisson", None),
    ("negbin", None),
    ("gamma", None),
    ("ordinal", "logit"),
    ("ordinal", "probit"),
]


def draw(rng, family, eta):
    match family:
        case "binomial":
            return rng.binomial(1, expit(eta))
        case "poisson":
            return rng.poisson(np.exp(0.7 * eta))
        case "negbin":
            return rng.poisson(np.exp(1 + 0.7 * eta) * rng.gamma(2, 0.5, len(eta)))
        case "gamma":
            return np.exp(0.5 * eta) * rng.gamma(3, 1 / 3, len(eta))
        case "ordinal":
            return np.digitize(eta + rng.logistic(size=len(eta)), [-1.5, 0, 1.5])
    return eta + rng.normal(size=len(eta))


def random_model(seed, subjects=120, largest_sd=1.5):
    """A long-form model of four items, and a list of the features that it drew."""
    rng = np.random.default_rng(seed)
    features = [
        name
        for name in (
            "nested",
            "slope",
            "loadings",
            "mixed",
            "structural",
            "weights",
            "tied",
            "gaps",
        )
        if rng.random() < 0.35
    ]
    if rng.random() < 0.12:
        features.append("classes")
    subject, item = np.divmod(np.arange(4 * subjects), 4)
    data = pd.DataFrame(
        {"subject": subject, "school": subject // 6, "item": np.array([*"abcd"])[item]}
    )
    data["x"], data["w"] = rng.normal(size=len(data)), rng.normal(size=subjects)[subject]
    ability = rng.uniform(0.6, largest_sd) * rng.normal(size=subjects)[subject]
    formula, options = "y ~ x", {}
    if "structural" in features and "classes" not in features:
        ability += 0.5 * data["w"].to_numpy()
        options["structural"] = "ability ~ w"
    if "loadings" in features:
        ability *= rng.uniform(0.6, 1.3, 4)[item]
    eta = 0.5 * data["x"].to_numpy() + ability
    if "slope" in features and "classes" not in features:
        eta += 0.7 * data["x"].to_numpy() * rng.normal(size=subjects)[subject]
        formula += " + (0 + x | subject)"
    if "nested" in features or "classes" in features:
        eta += rng.choice([-0.8, 0.8], subjects)[data["school"]]
        formula += " + (1 | school)"
    if "classes" in features:
        options["mass_points"] = {"school": 2}
    loadings = "0 + item" if "loadings" in features else "1"
    options["latent"] = [lv.Latent("ability", groups="subject", loadings=loadings)]
    if "tied" in features:
        tied = "loading[ability,item[b]] = loading[ability,item[c]]"
        options["constraints"] = tied if "loadings" in features else "x = 0.5"
    if "weights" in features:
        data["weight"] = rng.integers(1, 4, subjects)[subject]
        options[rng.choice(["freq_weights", "sampling_weights"])] = {"subject": "weight"}

    chosen = [
        RESPONSES[n] for n in rng.integers(len(RESPONSES), size=2 if "mixed" in features else 1)
    ]
    by_item = {label: chosen[n % len(chosen)] for n, label in enumerate("abcd")}
    data["y"] = np.nan
    for label, (family, _) in by_item.items():
        own = (data["item"] == label).to_numpy()
        data.loc[own, "y"] = draw(rng, family, eta[own])
    if "gaps" in features:
        data.loc[rng.random(len(data)) < 0.2, "y"] = np.nan
    if "mixed" in features:
        options["item"] = "item"
        options["family"] = {label: family for label, (family, _) in by_item.items()}
        options["link"] = {label: link for label, (_, link) in by_item.items() if link}
        if all(family != "ordinal" for family, _ in chosen):
            formula += " + item"
    else:
        options["family"], options["link"] = chosen[0]
    return lv.GLLAMM.from_formula(formula, data, **options), [*features, *chosen]
