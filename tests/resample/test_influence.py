import numpy as np
import pytest
import statsmodels.api as sm
from statsmodels.stats.outliers_influence import MLEInfluence

import lvmodels as lv


def assert_close_to_refits(res, rows=slice(None)):
    """One step is right to first order, so its error is small beside the largest change."""
    quick, exact = (res.get_influence(how).dfbetas[rows] for how in ("one-step", "refit"))
    assert ((quick - exact).abs().max() < 0.25 * exact.abs().max()).all()


@pytest.mark.parametrize("weights", [{}, {"sampling_weights": {"clinic": "copies"}}])
def test_influence_agrees_with_leaving_a_cluster_out(visits, weights):
    def fit(data):
        formula = "cured ~ x + (1 | clinic)"
        return lv.GLLAMM.from_formula(formula, data, family="binomial", **weights).fit()

    res = fit(visits)
    influence = res.get_influence()
    table = influence.summary_frame()
    assert table.index.tolist() == sorted(set(visits.clinic))
    assert table.columns.tolist() == [*("dfb_" + res.params.index), "cooks_d"]
    for clinic in table.cooks_d.nlargest(3).index:
        change = res.params - fit(visits[visits.clinic != clinic]).params
        assert np.allclose(influence.dfbetas.loc[clinic], change / res.bse, rtol=0.15, atol=0.03)
        distance = change @ np.linalg.solve(res.cov_params(), change) / 3
        assert table.cooks_d[clinic] == pytest.approx(distance, rel=0.25)


def test_a_row_of_a_table_has_the_influence_of_one_person(frailty, frailty_model):
    table = lv.datasets.load_influenza()
    table.loc[1, "count"] -= 1
    change = frailty.params - frailty_model(table).fit().params
    assert np.allclose(frailty.get_influence("refit").d_params.loc[1], change, atol=1e-5)
    assert_close_to_refits(frailty)


def test_without_latent_variables_it_is_statsmodels_but_for_leverage(visits):
    res = lv.GLLAMM.from_formula("cured ~ x", visits, family="binomial").fit()
    theirs = MLEInfluence(sm.Logit.from_formula("cured ~ x", visits).fit(disp=0))
    kept = 1 - theirs.hat_matrix_diag
    ours = res.get_influence()
    assert ours.dfbetas.index.equals(visits.index)
    assert np.allclose(ours.dfbetas, theirs.dfbetas * kept[:, None], atol=1e-6)
    assert np.allclose(ours.cooks_distance[0], theirs.cooks_distance[0] * kept**2, atol=1e-7)


def test_influence_follows_a_rotation(two_factors):
    influence = two_factors.get_influence()
    worst = influence.cooks_distance[0].idxmax()
    data = two_factors._estimate.design.frame.drop(worst)
    model = lv.FactorModel.from_formula(
        two_factors.model.formula, data, factors=2, family="gaussian"
    )
    change = (two_factors.params - model.fit(rotation="oblimin").params) / two_factors.bse
    assert np.allclose(influence.dfbetas.loc[worst], change, atol=0.1 * change.abs().max())
    other = two_factors.rotate("varimax").get_influence()
    assert np.allclose(other.cooks_distance[0], influence.cooks_distance[0], rtol=1e-3)


def test_a_correlation_of_one_spoils_no_other_parameter(visits):
    data = visits.assign(
        y=visits.score + visits.x * visits.score.groupby(visits.clinic).transform("mean")
    )
    res = lv.GLLAMM.from_formula("y ~ x + (1 + x | clinic)", data[data.region < 10]).fit()
    assert res.on_boundary == ["corr[clinic:Intercept,clinic:x]"]
    table = res.get_influence().summary_frame()
    assert table.isna().any().sum() == 1
    quick, exact = (res.get_influence(how).dfbetas["x"] for how in ("one-step", "refit"))
    assert np.corrcoef(quick, exact)[0, 1] > 0.99
    assert res.simulate(rng=0).y.notna().all()
