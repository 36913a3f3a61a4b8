import numpy as np
import pandas as pd
import pytest

import lvmodels as lv


@pytest.fixture(scope="session")
def pupils():
    """30 schools in 10 regions, with 3 rooms of 6 pupils each, in no order."""
    rng = np.random.default_rng(3)
    room = np.repeat(np.arange(90), 6)
    school = room // 3
    x = rng.normal(size=len(room))
    funds = rng.normal(size=30)[school]
    effect = 0.6 * funds + rng.normal(size=30)[school] + 0.8 * rng.normal(size=90)[room]
    linear = 0.3 + (0.7 + 0.5 * rng.normal(size=30)[school]) * x + effect
    frame = pd.DataFrame(
        {
            "region": school // 3,
            "school": [f"s{number:02}" for number in school],
            "room": room,
            "x": x,
            "funds": funds,
            "arm": rng.choice(["a", "b", "c"], len(room)),
            "score": linear + rng.normal(size=len(room)),
            "passed": (linear > rng.logistic(size=len(room))).astype(int),
            "copies": 1 + school % 3,
        }
    )
    return frame.sample(frac=1, random_state=0)


@pytest.fixture(scope="session")
def logit(pupils):
    return lv.GLLAMM.from_formula(
        "passed ~ x + arm + (1 | school)", pupils, family="binomial"
    ).fit()


@pytest.fixture(scope="session")
def slopes(pupils):
    return lv.GLLAMM.from_formula("score ~ x + (1 + x | school)", pupils).fit()


@pytest.fixture(scope="session")
def flat():
    """Clusters that differ less than chance would make them."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": np.repeat(range(12), 5), "x": np.tile(range(5), 12)})
    noise = pd.Series(rng.normal(size=60))
    frame["y"] = 1 + frame.x + noise - 0.9 * noise.groupby(frame.g).transform("mean")
    return frame


@pytest.fixture(scope="session")
def frailty():
    return lv.FactorModel.from_formula(
        "y1 + y2 + y3 + y4 ~ 1",
        lv.datasets.load_influenza(),
        factors={"frailty": "y1 + y2 + y3 + y4"},
        family="binomial",
        identify="first",
        constraints="loading[frailty,y2] = 1, loading[frailty,y3] = 1",
        freq_weights="count",
    ).fit()
