"""EM for the starts of latent classes, against Newton's method on the engine's likelihood."""

import numpy as np
import pandas as pd
import pytest

import lvmodels as lv
from lvmodels.core.prepare import prepare
from lvmodels.estimate.class_em import class_em

pytestmark = pytest.mark.filterwarnings("ignore::lvmodels.IdentificationWarning")


def classes(family="binomial", categories=2, right="1", **options):
    rng = np.random.default_rng(0)
    shares = rng.dirichlet(np.full(categories, 2), (5, 2)).cumsum(axis=-1)
    codes = (rng.random((5, 400, 1)) > shares[:, rng.integers(2, size=400)]).sum(axis=-1)
    data = pd.DataFrame(codes.T, columns=[*"abcde"])
    data = data.mask(rng.random(data.shape) < 0.1).assign(w=rng.integers(1, 4, 400))
    return lv.LatentClassModel.from_formula(
        f"a + b + c + d + e ~ {right}", data, classes=2, family=family, **options
    )


@pytest.mark.parametrize(
    "family, categories, options",
    [
        ("binomial", 2, {"freq_weights": "w"}),
        ("binomial", 2, {"link": "cloglog"}),
        ("ordinal", 4, {"link": "cloglog", "sampling_weights": "w"}),
        ("multinomial", 3, {}),
        ("partial_credit", 3, {}),
    ],
)
def test_em_ends_at_a_maximum_of_the_engines_likelihood(family, categories, options):
    model = classes(family, categories, **options)
    prepared = prepare(model._design.problem)
    em = class_em(prepared)
    values, value = em.climb(em.random_start(np.random.default_rng(0)), -np.inf)
    loglike = value * prepared.weight_scale
    assert model.loglike(values) == pytest.approx(loglike, abs=1e-3)
    assert model.fit(start_params=values).llf == pytest.approx(loglike, abs=2e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"right": "w"},
        {"membership": "w"},
        {"constraints": "class[1]:a:Intercept = class[2]:a:Intercept"},
        {"categories": 3, "trials": 2},
        {"family": "poisson"},
    ],
)
def test_other_models_of_classes_are_left_to_newtons_method(options):
    assert class_em(prepare(classes(**options)._design.problem)) is None
