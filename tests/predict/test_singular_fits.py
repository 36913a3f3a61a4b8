"""At the edge of the covariance's range, results do not depend on the covariates' origins."""

import numpy as np
import pandas as pd
import pytest

import lvmodels as lv


def without_slopes(seed):
    rng = np.random.default_rng(seed)
    g, (x, z) = np.arange(200) // 8, rng.normal(size=(2, 200))
    y = 0.5 * x + 0.5 * rng.normal(size=25)[g] + rng.normal(size=200)
    return pd.DataFrame({"g": g, "x": x, "z": z, "y": y})


@pytest.mark.parametrize("effects, seed", [("x", 41), ("x + z", 1)])
def test_a_shifted_covariate_changes_no_prediction_or_error(effects, seed):
    data = without_slopes(seed)
    centred, shifted = (
        lv.GLLAMM.from_formula(f"y ~ x + ({effects} | g)", data.assign(x=data.x + shift)).fit()
        for shift in (0, 100)
    )
    assert shifted.on_boundary
    ml = shifted.model.fit(reml=False)
    assert shifted.model.loglike(ml.params) == pytest.approx(shifted.llf, abs=1e-4)
    assert list(shifted.fittedvalues) == pytest.approx(list(centred.fittedvalues), abs=0.01)
    assert shifted.icc().to_numpy() == pytest.approx(centred.icc().to_numpy(), rel=0.02)
