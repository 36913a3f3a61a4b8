"""Figures printed by others, to the digits that they print or as near as their rule allows."""

import numpy as np
import pytest
from validation.samples import sample

import lvmodels as lv

OUTBREAKS = "y1 + y2 + y3 + y4 ~ 1"
INTERCEPTS = [f"y{k}:Intercept" for k in range(1, 5)]
CORRELATIONS = ["corr[y1,y2]", "corr[y1,y4]"]
PAPERS_RULE = {"integration": "hermite", "points": 20}


def logit_normal(sigma=""):
    return lv.BinomialNormalModel.from_formula(
        OUTBREAKS,
        lv.datasets.load_influenza(),
        freq_weights="count",
        constraints=[
            f"sd[y1] = sd[y2] = sd[y3] = sd[y4] {sigma}",
            "corr[y1,y2] = corr[y1,y3] = corr[y2,y3]",
            "corr[y1,y4] = corr[y2,y4] = corr[y3,y4]",
        ],
    )


def correlations(res, names):
    return res.identification().param_corr.loc[names, names].to_numpy()


def test_rabe_hesketh_and_skrondals_tables_1_and_2_with_sigma_free():
    """The likelihood is nearly flat in sigma, so the last digits depend on where a fit stops."""
    with pytest.warns(lv.IdentificationWarning):
        res = logit_normal().fit(**PAPERS_RULE)
    names = [*INTERCEPTS, "sd[y1]", *CORRELATIONS]
    estimates = [-4.04, -4.42, -4.69, -4.56, 4.06, 0.43, -0.25]
    np.testing.assert_allclose(res.params[names], estimates, atol=0.01)
    np.testing.assert_allclose(res.bse[names], [6.85, 7.34, 7.77, 7.57, 7.99, 0.28, 0.20], 0.02)
    assert res.gof().g2 == pytest.approx(6.28, abs=0.005)
    below = [
        *(0.997, 0.997, 0.998, 0.997, 0.997, 0.997, -0.998, -0.998, -0.999, -0.998),
        *(0.941, 0.942, 0.942, 0.941, -0.942, -0.814, -0.815, -0.815, -0.815, 0.815, -0.788),
    ]
    np.testing.assert_allclose(correlations(res, names)[np.tril_indices(7, -1)], below, atol=0.003)


def test_rabe_hesketh_and_skrondals_tables_1_and_2_with_sigma_fixed():
    res, names = logit_normal("= 4.06").fit(**PAPERS_RULE), INTERCEPTS + CORRELATIONS
    # The first is 0.3955 here; the paper's came from numerical derivatives.
    np.testing.assert_allclose(res.bse[names], [0.39, 0.41, 0.42, 0.42, 0.10, 0.12], atol=0.006)
    above = [
        *(0.190, 0.187, -0.083, 0.050, -0.025, 0.185, -0.080, 0.062, -0.033),
        *(-0.077, 0.069, -0.037, 0.014, -0.045, -0.106),
    ]
    np.testing.assert_allclose(correlations(res, names)[np.triu_indices(6, 1)], above, atol=0.001)


@pytest.mark.parametrize("link, g2, condition", [("logit", 6.54, 3.5), ("probit", 6.26, 3.9)])
def test_rabe_hesketh_and_skrondals_factor_models(link, g2, condition):
    """The paper prints 6.58 for the logit model, which its own estimates do not give."""
    res = lv.FactorModel.from_formula(
        OUTBREAKS, lv.datasets.load_influenza(), factors={"f": "y1 + y2 + y3 + y4"},
        family="binomial", link=link, freq_weights="count",
        constraints="loading[f,y1] = loading[f,y2] = loading[f,y3] = 1",
    ).fit(**PAPERS_RULE)  # fmt: skip
    assert res.gof().g2 == pytest.approx(g2, abs=0.006)
    assert round(res.identification().condition_number, 1) == condition


def test_gllamms_multinomial_fit_under_its_five_point_rule():
    """gllamm's output for the homeless data, from G. Rodríguez's course on multilevel models."""
    res = lv.GLLAMM.from_formula(
        "y ~ sec * C(time, Treatment(24)) + (1 | id)", sample("housing"), family="multinomial"
    ).fit(integration="hermite", points=5)
    assert res.llf == pytest.approx(-1090.0378, abs=1e-4)
    ours = [res.params["y[2]:sec"], res.bse["y[2]:sec"]]
    ours += list(res.variances.loc["var[y[1]:id:Intercept]", ["estimate", "std err"]])
    np.testing.assert_allclose(ours, [1.094887, 0.5475455, 2.6772863, 0.68037322], rtol=1e-4)
