"""Constraints that reach or pass the edge of the parameters' range."""

import numpy as np
import pandas as pd
import pytest

import lvmodels as lv

FACTORS = {"a": "x0 + x1 + x2", "b": "x3 + x4 + x5", "c": "x6 + x7 + x8"}


def model(factors=FACTORS, constraints=None):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(200, 1)) + rng.normal(size=(200, 3)) * [0.3, 0.3, 1]
    data = pd.DataFrame(scores.repeat(3, axis=1) + rng.normal(size=(200, 9))).add_prefix("x")
    return lv.FactorModel.from_formula(
        "~ 1", data, items=list(data), family="gaussian", factors=factors, constraints=constraints
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_a_correlation_of_one_merges_two_factors(sign):
    fitted = model(constraints=f"corr[a,b] = {sign}").fit()
    merged = model({"ab": f"{FACTORS['a']} + {FACTORS['b']}", "c": FACTORS["c"]}).fit()
    assert fitted.llf == pytest.approx(merged.llf, abs=1e-6)
    assert fitted.k_params == merged.k_params and not fitted.on_boundary
    errors = list(fitted.bse[["corr[a,c]", "corr[b,c]"]])
    assert errors == pytest.approx([merged.bse["corr[ab,c]"]] * 2, rel=1e-3)


@pytest.mark.parametrize(
    "constraints, named",
    [
        ("sigma[x0] + sigma[x1] = -1", r"sigma\[x0\], sigma\[x1\] contradict"),
        ("corr[a,b] + corr[b,c] = 3", r"corr\[a,b\], corr\[b,c\] contradict"),
        ("corr[a,b] = corr[b,c] = 0.9, corr[a,c] = -0.9", "valid correlation matrix"),
        ("corr[a,b] = 1, corr[a,c] = 0.2, corr[b,c] = 0.3", r"follows from corr\[a,b\] = 1"),
    ],
)
def test_constraints_that_no_values_meet_are_refused(constraints, named):
    with pytest.raises(ValueError, match=named):
        model(constraints=constraints).fit()
