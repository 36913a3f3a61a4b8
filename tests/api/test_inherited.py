"""What statsmodels' classes hand down either works or says why it does not."""

import numpy as np
import pytest
from statsmodels.imputation import mice

import lvmodels as lv


def test_mice_pools_by_rubins_rules(pupils):
    rows = pupils[["score", "x"]].assign(school=pupils.school.factorize()[0]).astype(float)
    rows.iloc[::7, 1] = np.nan
    analysis = mice.MICE("score ~ x + (1 | school)", lv.GLLAMM, mice.MICEData(rows), n_skip=0)
    pooled = analysis.fit(1, 3)
    slopes, errors = np.transpose([(r.params["x"], r.bse["x"]) for r in analysis.results_list])
    assert pooled.params[1] == pytest.approx(slopes.mean())
    assert pooled.bse[1] ** 2 == pytest.approx(np.mean(errors**2) + 4 / 3 * slopes.var(ddof=1))
    assert "sd[school:Intercept]" in str(pooled.summary())


def test_inherited_members_work_or_give_a_remedy(logit):
    model = logit.model.constrain("x = 0.5")
    full = logit.params.where(logit.params.index != "x", 0.5)
    params = full.drop("x").to_numpy()
    assert list(model.expandparams(params)) == list(full)
    assert list(model.reduceparams(full)) == list(params)
    assert model.nloglike(params) == pytest.approx(-logit.model.loglike(full))
    for member, remedy in [
        (model.predict, "fit"),
        (model.hessian_factor, "hessian"),
        (logit.get_nlfun, "delta_method"),
        (logit.initialize, "Fit"),
    ]:
        with pytest.raises(NotImplementedError, match=remedy):
            member(params)
