"""No result depends on a covariate's origin or units, or loses digits to a tiny residual SD."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import lvmodels as lv

mixed = lv.GLLAMM.from_formula
ITEMS = ["i0", "i1", "i2", "i3"]


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(3)
    g, t = np.repeat(np.arange(80), 8), np.tile(np.arange(8.0) - 3.5, 80)
    x, w = rng.normal(size=640), rng.integers(-4, 5, 80)[g] * 1.0
    own, outer = rng.normal(size=(2, 80))[:, g], rng.normal(size=(2, 20))[:, g // 4]
    level = 0.3 * x + 0.15 * t + 0.2 * w + own[0] + 0.7 * outer[0]
    eta = level + t * (0.2 * own[1] + 0.05 * own[0] + 0.2 * outer[1])
    trait = 0.2 * t + rng.normal(size=640)
    return pd.DataFrame(
        {
            "g": g,
            "top": g // 4,
            "t": t,
            "x": x,
            "w": w,
            "f": np.where(g % 3, "a", "b"),
            "y": eta + 0.7 * rng.normal(size=640),
            "singular": own[0] * (1 + 0.2 * t) + np.tile([1, -1, -1, 1], 160) * own[1],
            "b": 1 * (eta + rng.logistic(size=640) > 0),
            "o": np.digitize(eta + rng.logistic(size=640), [-1.5, 0, 1.5]),
            "n": rng.poisson(np.exp(level / 2)),
            "positive": rng.gamma(3, np.exp(level / 2)),
        }
        | {item: np.digitize(trait + rng.logistic(size=640), [-1, 1]) for item in ITEMS}
    )


def mimic(data, family):
    return lv.FactorModel.from_formula(
        "~ 1", data, items=ITEMS, factors={"a": ITEMS}, family=family, structural="a ~ t"
    )


# Each model, and a slope of t or w that is the same at any origin.
MODELS = {
    "ordinal": (lambda d: mixed("o ~ x + t + (1 | g)", d, family="ordinal"), "t"),
    "interaction": (lambda d: mixed("o ~ x * t + f * t + (1 | g)", d, family="ordinal"), "x:t"),
    "thresholds": (
        lambda d: mixed("o ~ x + w + (1 | g)", d, family="ordinal", thresholds="t"),
        "w",
    ),
    "multinomial": (lambda d: mixed("o ~ t", d, family="multinomial"), None),
    "gamma": (lambda d: mixed("positive ~ t + w + (1 | g)", d, family="gamma"), "t"),
    "poisson": (lambda d: mixed("n ~ t * x + (1 | g)", d, family="poisson"), "t:x"),
    "slopes": (lambda d: mixed("y ~ t + (t | g)", d), "t"),
    "two levels": (lambda d: mixed("y ~ t + (t | top) + (t | g)", d), "t"),
    "two slopes": (lambda d: mixed("y ~ t + x + (x + t | g)", d), "t"),
    "singular": (lambda d: mixed("singular ~ t + (t | g)", d), "t"),
    "explained slopes": (
        lambda d: mixed(
            "y ~ t + (t | g)", d.assign(z=d.g % 5), structural=["g:t ~ z", "g:Intercept ~ z"]
        ),
        "path[g:t,z]",
    ),
    "loadings": (
        lambda d: mixed("y ~ t", d, latent=[lv.Latent("a", groups="g", loadings="1 + t")]),
        "t",
    ),
    "tied cuts": (
        lambda d: mixed("o ~ t", d, family="ordinal", constraints="cut[2|3] - cut[1|2] = 1"),
        "t",
    ),
    "logit slopes": (lambda d: mixed("b ~ t + (t | g)", d, family="binomial"), "t"),
    "ordinal items": (lambda d: mimic(d, "ordinal"), "path[a,t]"),
    "gaussian items": (lambda d: mimic(d, "gaussian"), "path[a,t]"),
    "mass points": (
        lambda d: mixed("y ~ t + (t | g)", d, mass_points={"g": 2}, membership={"g": "w"}),
        "t",
    ),
    "classes": (
        lambda d: lv.LatentClassModel.from_formula(
            "~ x", d, items=ITEMS, family="ordinal", classes=2, membership="t"
        ),
        None,
    ),
}


@pytest.mark.parametrize("origin, unit", [(2000, 1), (20_240_101, 1), (1.7e9, 86_400)])
@pytest.mark.parametrize("name", MODELS)
def test_origin_and_units(frame, name, origin, unit):
    build, slope = MODELS[name]
    near = build(frame).fit()
    far = build(frame.assign(t=origin + unit * frame.t, w=origin + unit * frame.w)).fit()
    assert far.converged and far.llf == approx(near.llf, abs=2e-3)
    assert list(far.on_boundary) == list(near.on_boundary)
    assert far.identification().status == near.identification().status
    assert far._estimate.fit.iterations <= near._estimate.fit.iterations + 2
    if slope:
        assert far.params[slope] * unit == approx(near.params[slope], rel=2e-3)
        assert far.bse[slope] * unit == approx(near.bse[slope], rel=2e-3)
    assert np.asarray(far.fittedvalues) == approx(np.asarray(near.fittedvalues), abs=0.01)
    ours, theirs = (np.asarray(one.get_prediction().se_mean) for one in (far, near))
    assert ours == approx(theirs, rel=0.01)


def test_slopes_on_seconds_predict_though_their_correlation_rounds_to_one(frame):
    near, far = (mixed("y ~ t + (t | g)", frame.assign(t=frame.t + k)).fit() for k in (0, 1.7e9))
    assert not list(far.on_boundary)
    assert far.fittedvalues.to_numpy() == approx(near.fittedvalues.to_numpy(), abs=1e-4)
    with pytest.raises(ValueError, match="more digits of corr"):
        far.model.loglike(far.params)


def test_a_quartic_in_years(frame):
    formula = "y ~ t + I(t**2) + I(t**3) + I(t**4)"
    far = mixed(formula, frame.assign(t=frame.t + 2000)).fit()
    expected = np.polyval(np.polyfit(frame.t, frame.y, 4), frame.t)
    assert far.fittedvalues.to_numpy() == approx(expected, abs=1e-3)


def test_squares_and_scale_in_years(frame):
    near, far = (
        mixed("y ~ t + I(t**2) + (t | g)", frame.assign(t=frame.t + year), scale="t").fit()
        for year in (0, 2000)
    )
    same = ["I(t ** 2)", "scale[t]", "sd[g:t]"]
    assert far.llf == approx(near.llf, abs=1e-6)
    assert far.bse[same].to_numpy() == approx(near.bse[same].to_numpy(), rel=1e-4)
    shifted = np.log(near.params["sigma"]) - 2000 * near.params["scale[t]"]
    assert np.log(far.params["sigma"]) == approx(shifted, abs=0.01)


def test_a_scale_without_a_constant_in_years(frame):
    near, far = (
        mixed("o ~ x + (1 | g)", frame.assign(t=frame.t + year), family="ordinal", scale="t").fit()
        for year in (0, 2000)
    )
    assert far.llf == approx(near.llf, abs=1e-4)
    assert far.bse["scale[t]"] == approx(near.bse["scale[t]"], rel=1e-3)
    assert far.model.loglike(far.params) == approx(far.llf, abs=2e-3)


@pytest.mark.parametrize(
    "formula, options",
    [
        ("y ~ t", {"scale": "t"}),
        ("o ~ x", {"scale": "t", "family": "ordinal"}),
        ("y ~ t + (t || g)", {}),
        ("y ~ t + I(t**2)", {}),
        ("y ~ t + (t || g)", {"structural": "g:t ~ g:Intercept"}),
    ],
)
def test_what_floating_point_cannot_hold_is_refused(frame, formula, options):
    with pytest.raises(ValueError, match="Centre"):
        mixed(formula, frame.assign(t=frame.t + 20_240_101), **options).fit()


def test_the_intercept_is_that_at_the_origin(frame):
    near, far = (mixed("y ~ t + (t | g)", frame.assign(t=frame.t + k)).fit() for k in (0, 100))
    row = np.array([1, -100])
    sds, r = near.params[["sd[g:Intercept]", "sd[g:t]"]].to_numpy(), near.params.filter(like="corr")
    covariance = np.outer(sds, sds) * np.where(np.eye(2), 1, r.iloc[0])
    assert far.params["sd[g:Intercept]"] ** 2 == approx(row @ covariance @ row, rel=1e-4)
    fixed = near.cov_params().to_numpy()[:2, :2]
    assert far.bse["Intercept"] ** 2 == approx(row @ fixed @ row, rel=1e-4)
    assert far.model.loglike(far.params) == approx(near.model.loglike(near.params), abs=1e-5)


@pytest.mark.parametrize(
    "ratio, mean, reml",
    [(1e-6, 0, False), (1e-8, 5, False), (1e-7, 1e4, False), (1e-8, 5, True), (1e-7, 1e4, True)],
)
def test_tiny_sigma_leaves_a_regression_of_cluster_means(ratio, mean, reml):
    rng = np.random.default_rng(0)
    g, x = np.repeat(np.arange(30), 5), rng.normal(size=150)
    w, effect = rng.normal(size=(2, 30))
    y = mean + x + (w + effect)[g] + ratio * rng.normal(size=150)
    res = mixed("y ~ x + w + (1 | g)", pd.DataFrame({"y": y, "x": x, "w": w[g], "g": g})).fit(
        reml=reml
    )
    count = 30 - 2 * reml
    design = np.column_stack([np.ones(30), w])
    sd = np.sqrt(np.linalg.lstsq(design, effect, rcond=None)[1][0] / count)
    expected = sd * np.sqrt(np.diag(np.linalg.inv(design.T @ design)))
    assert res.converged
    assert res.bse[["Intercept", "w"]].to_numpy() == approx(expected, rel=2e-3)
    assert res.bse["sd[g:Intercept]"] == approx(sd / np.sqrt(2 * count), rel=2e-3)


@pytest.mark.parametrize(
    "kind, reml",
    [*product(["slopes", "levels"], [False, True]), ("factors", False), ("exploratory", False)],
)
def test_tiny_sigma_gives_the_errors_of_a_small_one(frame, kind, reml):
    rng = np.random.default_rng(1)
    own, outer = rng.normal(size=(2, 80))[:, frame.g], rng.normal(size=20)[frame.top]
    noise, traits = rng.normal(size=(640, 6)), rng.normal(size=(640, 2)) @ [[1, 0.5], [0, 1]]

    def fit(sigma):
        if kind in ("factors", "exploratory"):
            scores = traits.repeat(3, axis=1) * [1, 2, 0.5, 1, 0.7, 3] + 4 + sigma * noise
            # Factors that explain exactly equal shares would come in either order.
            scores[:, 4] += (kind == "exploratory") * traits[:, 0]
            data, groups = pd.DataFrame(scores, columns=list("abcdef")), {"p": "abc", "q": "def"}
            groups = {name: list(items) for name, items in groups.items()}
            groups = groups if kind == "factors" else 2
            model = lv.FactorModel.from_formula(
                "~ 1", data, items=list(data), factors=groups, family="gaussian"
            )
            return model.fit()
        random = own[1] * frame.t if kind == "slopes" else outer
        terms = "(t | g)" if kind == "slopes" else "(1 | top) + (1 | g)"
        y = frame.x + own[0] + random + sigma * noise[:, 0]
        return mixed(f"y ~ x + t + w + {terms}", frame.assign(y=y)).fit(reml=reml)

    small, tiny = fit(1e-4), fit(1e-8)
    shrinks = np.where(small.bse < 1e-4, 1e-4, 1)
    assert tiny.converged
    assert tiny.bse.to_numpy() == approx(small.bse.to_numpy() * shrinks, rel=0.01)


@pytest.mark.parametrize("formula", ["n ~ x", "n ~ x + (1 | g)"])
def test_alpha_on_the_boundary_is_the_poisson(frame, formula):
    chance = np.where(frame.g % 2, 0.4, 0.7)
    data = frame.assign(n=np.random.default_rng(0).binomial(6, chance))
    res, poisson = (mixed(formula, data, family=name).fit() for name in ("negbin", "poisson"))
    assert res.params["alpha"] == 0 and list(res.on_boundary) == ["alpha"]
    assert res.llf == approx(poisson.llf, abs=5e-5)
    assert res.model.loglike(res.params) == approx(poisson.llf, abs=1e-3)
    assert res.bse[:-1].to_numpy() == approx(poisson.bse.to_numpy(), rel=2e-3)
    ours, theirs = (np.asarray(one.get_prediction().se_mean) for one in (res, poisson))
    assert ours == approx(theirs, rel=2e-3)
    assert res.model.fit(start_params=res.params).llf == approx(res.llf, abs=2e-4)


def test_an_infinite_shape_is_called_so():
    # No gamma can add to a right skew of the logarithms, so the limit is the lognormal.
    y = 1 / np.random.default_rng(2).gamma(3, size=300)
    res = mixed("y ~ (1 | row)", pd.DataFrame({"y": y, "row": range(300)}), family="gamma").fit()
    assert list(res.on_boundary) == ["shape"]
    text = " ".join(str(res.summary()).split())
    assert "shape is infinite" in text
    assert "shape inf boundary" in text
    lognormal = -np.log(y).sum() - 150 * np.log(2 * np.pi * np.e * np.log(y).var())
    assert res.llf == approx(lognormal, abs=0.01)


def test_a_heywood_case_has_a_sigma_of_zero():
    correlations = np.array([[1, 0.8, 0.7], [0.8, 1, 0.4], [0.7, 0.4, 1]])
    scores = np.random.default_rng(0).multivariate_normal(np.zeros(3), correlations, 300)
    data = pd.DataFrame(scores, columns=list("abc"))
    res = lv.FactorModel.from_formula(
        "~ 1", data, items=list("abc"), factors=1, family="gaussian"
    ).fit()
    assert res.params["sigma[a]"] == 0 and list(res.on_boundary) == ["sigma[a]"]
    assert res.model.loglike(res.params) == approx(res.llf, abs=1e-5)
    assert np.asarray(res.fittedvalues)[:, 0] == approx(data.a.to_numpy(), abs=1e-6)


def test_a_path_that_direct_effects_absorb_stays_finite(frame):
    options = {"items": ITEMS, "factors": {"a": ITEMS}, "family": "ordinal", "structural": "a ~ x"}
    model = lv.FactorModel.from_formula("~ x", frame, **options)
    with pytest.warns(lv.IdentificationWarning):
        res = model.fit()
    assert res.params.abs().max() < 10
    assert res.llf == approx(model.constrain("path[a,x] = 0").fit().llf, abs=0.01)
