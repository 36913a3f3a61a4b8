import numpy as np
import pandas as pd
import pytest

import lvmodels as lv

ITEMS = ["y1", "y2", "y3", "y4"]


@pytest.fixture(scope="session")
def flu():
    return lv.datasets.load_influenza()


@pytest.fixture(scope="session")
def flu_long(flu):
    """A row for each person and outbreak, shuffled."""
    people = flu.loc[flu.index.repeat(flu["count"]), ITEMS].reset_index(drop=True)
    long = people.reset_index(names="id").melt("id", var_name="outbreak", value_name="y")
    return long.sample(frac=1, random_state=0).reset_index(drop=True)


@pytest.fixture(scope="session")
def frailty(flu):
    """The one-factor model of Rabe-Hesketh and Skrondal (2001)."""

    def build(link="logit", data=flu, **options):
        defaults = {
            "constraints": "loading[f,y2] = 1, loading[f,y3] = 1",
            "identify": "first",
            "freq_weights": "count",
        }
        return lv.FactorModel.from_formula(
            "y1 + y2 + y3 + y4 ~ 1",
            data,
            factors={"f": ITEMS},
            family="binomial",
            link=link,
            **defaults | options,
        )

    return build


@pytest.fixture(scope="session")
def normal_model(flu):
    """Their model with a correlated effect for each response."""

    def build(link, sigma=None):
        constraints = [
            "sd[y1] = sd[y2] = sd[y3] = sd[y4]" + ("" if sigma is None else f" = {sigma}"),
            "corr[y1,y2] = corr[y1,y3] = corr[y2,y3]",
            "corr[y1,y4] = corr[y2,y4] = corr[y3,y4]",
        ]
        return lv.BinomialNormalModel.from_formula(
            "y1 + y2 + y3 + y4 ~ 1", flu, link=link, constraints=constraints, freq_weights="count"
        )

    return build


@pytest.fixture(scope="session")
def fsl(frailty):
    return frailty("logit").fit()


@pytest.fixture(scope="session")
def fsp(frailty):
    return frailty("probit").fit()


@pytest.fixture(scope="session")
def survey():
    """Items a, b, c, ... on one factor, with a binary covariate g and a continuous x."""

    def draw(items=4, size=600, top=1, trials=None, seed=0):
        rng = np.random.default_rng(seed)
        data = pd.DataFrame({"g": rng.integers(2, size=size), "x": rng.normal(size=size)})
        trait = 1.3 * rng.normal(size=size) + 0.5 * data.g + 0.4 * data.x
        for number, name in enumerate("abcdefgh"[:items]):
            eta = trait * (1 + 0.1 * number) - 0.3 * number
            if trials:
                data[name] = rng.binomial(trials, 1 / (1 + np.exp(-eta - rng.normal(size=size))))
            else:
                data[name] = np.digitize(eta + rng.logistic(size=size), np.arange(top))
        return data

    return draw
