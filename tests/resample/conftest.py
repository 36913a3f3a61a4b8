from functools import partial

import numpy as np
import pandas as pd
import pytest

import lvmodels as lv


@pytest.fixture(scope="session")
def frailty_model():
    return partial(
        lv.FactorModel.from_formula,
        "y1 + y2 + y3 + y4 ~ 1",
        factors={"frailty": "y1 + y2 + y3 + y4"},
        family="binomial",
        link="probit",
        identify="first",
        constraints="loading[frailty,y2] = 1, loading[frailty,y3] = 1",
        freq_weights="count",
    )


@pytest.fixture(scope="session")
def frailty(frailty_model):
    return frailty_model(lv.datasets.load_influenza()).fit()


@pytest.fixture(scope="session")
def visits():
    """80 clinics of 6 visits in 20 regions, in no order."""
    rng = np.random.default_rng(1)
    clinic = np.arange(480) // 6
    x = rng.normal(size=480)
    linear = 0.3 + 0.6 * x + rng.normal(size=80)[clinic]
    frame = pd.DataFrame(
        {
            "region": clinic // 4,
            "clinic": [f"c{number:02}" for number in clinic],
            "x": x,
            "score": linear + rng.normal(size=480),
            "cured": (linear > rng.logistic(size=480)).astype(int),
            "copies": 1 + clinic % 3,
            "note": "unused",
        }
    )
    return frame.sample(frac=1, random_state=0)


@pytest.fixture(scope="session")
def linear(visits):
    return lv.GLLAMM.from_formula("score ~ x + (1 | clinic)", visits).fit()


@pytest.fixture(scope="session")
def two_factors():
    rng = np.random.default_rng(0)
    factors = rng.multivariate_normal([0, 0], [[1, 0.4], [0.4, 1]], 600)
    tests = pd.DataFrame(factors.repeat(3, axis=1) + rng.normal(size=(600, 6))).add_prefix("x")
    model = lv.FactorModel.from_formula(
        " + ".join(tests) + " ~ 1", tests, factors=2, family="gaussian"
    )
    return model.fit(rotation="oblimin")


@pytest.fixture(scope="session")
def class_model():
    """Two classes of equal size, whose order therefore changes between samples."""
    rng = np.random.default_rng(0)
    chances = np.array([0.2, 0.8])[np.arange(600) % 2, None]
    items = pd.DataFrame(rng.random((600, 5)) < chances, columns=[*"abcde"]).astype(int)
    table = items.value_counts().reset_index()
    return partial(
        lv.LatentClassModel.from_formula,
        "a + b + c + d + e ~ 1",
        table,
        family="binomial",
        freq_weights="count",
    )
