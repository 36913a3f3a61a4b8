import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import lvmodels as lv

# The seeded models are those on which the error rates are measured.
sys.path.append(str(Path(__file__).parents[3] / "benchmarks"))

PATTERN = [
    "sd[y1] = sd[y2] = sd[y3] = sd[y4]",
    "corr[y1,y2] = corr[y1,y3] = corr[y2,y3]",
    "corr[y1,y4] = corr[y2,y4] = corr[y3,y4]",
]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def influenza():
    """The model of Rabe-Hesketh and Skrondal (2001), by its link."""

    def model(link):
        return lv.BinomialNormalModel.from_formula(
            "y1 + y2 + y3 + y4 ~ 1",
            lv.datasets.load_influenza(),
            link=link,
            constraints=PATTERN,
            freq_weights="count",
        )

    return model


@pytest.fixture(scope="session")
def alarmed():
    """Fit a model that must warn in these words."""

    def fit(method, words, **options):
        with pytest.warns(lv.IdentificationWarning, match=words):
            warnings.filterwarnings("ignore", "The (fit|integration) did not")
            return method(**options)

    return fit
