"""Products that skip zeros, and the designs that stay whole because of them."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import lvmodels as lv
from lvmodels.arrays import product
from lvmodels.families.categorical import Multinomial


@pytest.mark.parametrize("shares", [(0.01, 0.01), (0.01, 1), (1, 0.01), (0, 1), (1, 1)])
@pytest.mark.parametrize("stack", [(), (2,)])
@pytest.mark.parametrize("order", "CF")
def test_a_product_is_the_same_whatever_its_zeros(shares, stack, order):
    rng = np.random.default_rng(0)
    left, right = (
        np.asarray(rng.normal(size=shape) * (rng.random(shape) < share), order=order)
        for shape, share in zip([(*stack, 210, 320), (*stack, 320, 230)], shares, strict=True)
    )
    weight = rng.normal(size=(*stack, 320))
    np.testing.assert_allclose(product(left, right), left @ right, atol=1e-12)
    expected = (left * weight[..., None, :]) @ right
    np.testing.assert_allclose(product(left, right, weight), expected, atol=1e-12)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_hundreds_of_dummies_agree_with_statsmodels(family):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"f": np.arange(1750) % 250, "x": rng.normal(size=1750)})
    data["y"] = rng.poisson(np.exp(2 + 0.3 * data["x"]))
    ours = lv.GLLAMM.from_formula("y ~ x + C(f)", data, family=family).fit()
    theirs = (smf.ols if family == "gaussian" else smf.poisson)("y ~ x + C(f)", data).fit(disp=0)
    names = theirs.params.index
    np.testing.assert_allclose(ours.params[names], theirs.params, atol=1e-4)
    np.testing.assert_allclose(ours.bse[names], theirs.bse, rtol=1e-3)


def test_many_categories_need_no_array_for_each_pair():
    eta = np.random.default_rng(0).normal(size=(99, 2000))
    family, y = Multinomial().with_categories(100), np.arange(2000.0) % 100
    tracemalloc.start()
    try:
        found = family.derivatives(y, None, list(eta), 2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * eta.nbytes
    p = np.exp(eta) / (1 + np.exp(eta).sum(axis=0))
    np.testing.assert_allclose(found.second[3, 70], p[3] * p[70])
    np.testing.assert_allclose(found.second[3, 3], -p[3] * (1 - p[3]))
    assert len(found.second) == len(list(found.second)) == 99 * 100 // 2
