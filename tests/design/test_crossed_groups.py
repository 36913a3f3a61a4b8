"""Crossed groups as a user meets them: what is derived, what follows a fit, and what is refused."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import lvmodels as lv
from lvmodels.exceptions import IdentificationWarning

TWO_WAY = "y ~ 1 + (1 | a) + (1 | b)"


def table(first=9, second=6, seed=0):
    rng = np.random.default_rng(seed)
    a, b = np.indices((first, second)).reshape(2, -1)
    y = 2 * rng.normal(size=first)[a] + rng.normal(size=second)[b] + rng.normal(size=len(a))
    return pd.DataFrame({"y": y, "a": a, "b": b, "x": rng.normal(size=len(a)), "w": 1.0 + a % 2})


def sites():
    parts = [table(4, 3, site).assign(site=site, y=lambda d: d.y + 3 * d.site) for site in range(7)]
    return pd.concat(parts, ignore_index=True)


def test_a_balanced_table_gives_the_analysis_of_variance():
    data = table()
    y = data.y.to_numpy().reshape(9, 6)
    rows, columns = 6 * y.mean(1).var(ddof=1), 9 * y.mean(0).var(ddof=1)
    error = np.square(y - y.mean(0) - y.mean(1)[:, None] + y.mean()).sum() / 40
    variances = np.array([(rows - error) / 6, (columns - error) / 9, error])
    total = rows + columns - error
    df = total**2 / (rows**2 / 8 + columns**2 / 5 + error**2 / 40)
    for ddf in "satterthwaite", "kenward-roger":
        res = lv.GLLAMM.from_formula(TWO_WAY, data).fit(ddf=ddf)
        found = res.params[["sd[a:Intercept]", "sd[b:Intercept]", "sigma"]].to_numpy() ** 2
        assert found == pytest.approx(variances, rel=1e-3)
        assert res.bse["Intercept"] ** 2 == pytest.approx(total / 54, rel=1e-3)
        assert res.df_denom["Intercept"] == pytest.approx(df, rel=1e-2)
    shares = res.icc()["estimate"][["a", "b"]].to_numpy()
    assert shares == pytest.approx(variances[:2] / variances.sum(), rel=1e-3)


def test_a_grouping_that_contains_the_others_gives_independent_clusters():
    data, formula = sites(), "y ~ x + (1 | site) + (1 | site:a) + (1 | site:b)"
    model = lv.GLLAMM.from_formula(formula, data)
    res = model.fit(cov_type="robust", reml=False)
    alone = [data.query(f"site != {site}") for site in range(7)]
    without = [lv.GLLAMM.from_formula(formula, part).loglike(res.params) for part in alone]
    assert model.loglikeobs(res.params) == pytest.approx(res.llf - np.array(without))
    refitted = lv.GLLAMM.from_formula(formula, alone[2]).fit(reml=False).params
    change = res.get_influence(method="refit").d_params.iloc[2]
    assert dict(res.params - change) == pytest.approx(dict(refitted), abs=2e-3)
    assert "resampled" in str(res.bootstrap(3, rng=0).summary())


def test_without_clusters_the_bootstrap_simulates_and_the_rest_is_refused():
    model = lv.GLLAMM.from_formula(TWO_WAY, table())
    res = model.fit()
    assert "simulated" in str(res.bootstrap(3, rng=0).summary())
    for call in [
        lambda: model.fit(cov_type="robust"),
        lambda: model.fit(integration="adaptive"),
        lambda: res.bootstrap(3, method="cluster"),
        lambda: model.score_obs(res.params),
        lambda: res.random_effects,
        lambda: res.latent_scores("a", method="wle"),
        res.latent_moments,
        res.get_influence,
        model.fit_mcem,
        model.fit_npml,
    ]:
        with pytest.raises(ValueError, match="crossed"):
            call()


@pytest.mark.parametrize(
    "options",
    [
        {"mass_points": {"a": 2}},
        {"sampling_weights": {None: "w"}},
        {"freq_weights": {"a": "w"}},
        {"latent": [lv.Latent("f", "a"), lv.Latent("g", "b")], "structural": "f ~ g"},
    ],
)
def test_what_needs_nested_groups_is_refused(options):
    with pytest.raises(ValueError, match="crossed"):
        lv.GLLAMM.from_formula(TWO_WAY, table(), **options)


def test_too_many_effects_are_refused_before_any_fit():
    rows = np.arange(26_000)
    data = pd.DataFrame({"y": np.sin(rows), "a": rows // 2, "b": (rows + 1) // 2 % 12_500})
    with pytest.raises(ValueError, match=r"12,000 effects.*12,500, in 'b'"):
        lv.GLLAMM.from_formula(TWO_WAY, data)


def test_variances_that_only_add_up_are_named():
    data = table().assign(twin=lambda d: d.b + 10)
    with pytest.warns(IdentificationWarning, match=r"sd\[twin:Intercept\]"):
        lv.GLLAMM.from_formula(TWO_WAY + " + (1 | twin)", data).fit()
    assert lv.GLLAMM.from_formula(TWO_WAY, data).identification().status == "identified"


def test_members_pool_their_labels_and_survive_saving(tmp_path):
    """A label that comes twice has both shares, and a row with no label is dropped."""
    data = table().assign(first=lambda d: "t" + d.b.astype(str))
    data["second"] = data["first"].where(data.x > 0)
    data.loc[0, ["first", "second"]] = None
    shared = [lv.Latent("t", groups=["first", "second"])]
    res = lv.GLLAMM.from_formula("y ~ 1 + (1 | a)", data, latent=shared).fit()
    plain = lv.GLLAMM.from_formula(TWO_WAY, data.iloc[1:]).fit()
    assert (res.nobs, res.llf) == (53, pytest.approx(plain.llf))
    smaller = lv.GLLAMM.from_formula("y ~ 1 + (1 | a)", data.iloc[1:]).fit()
    assert res.compare_lr_test(smaller)[:2] == pytest.approx(plain.compare_lr_test(smaller)[:2])
    res.save(tmp_path / "fit.pkl")
    found = sm.load(tmp_path / "fit.pkl").predict(data.iloc[1:], latent="posterior")
    assert found.to_numpy() == pytest.approx(plain.fittedvalues.to_numpy(), abs=1e-3)


def test_simulated_members_act_by_their_shares():
    data = table().assign(c=lambda d: (d.a + d.b) % 6)
    shared = [lv.Latent("t", groups=["b", "c"], shares=["w", "x"])]
    model = lv.GLLAMM.from_formula("y ~ 1", data, latent=shared)
    drawn = model.simulate({"Intercept": 0, "sd[t]": 1, "sigma": 1e-9}, latent=True, rng=0)
    z = sum(np.eye(6)[data[g]] * data[[share]].to_numpy() for g, share in ["bw", "cx"])
    assert z @ np.linalg.lstsq(z, drawn.y, rcond=None)[0] == pytest.approx(drawn.y, abs=1e-6)
    assert drawn["latent[t]"].to_numpy() == pytest.approx(drawn.y, abs=1e-6)
