import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2, norm

import lvmodels as lv
from lvmodels.core.simulation import individuals
from lvmodels.estimate.likelihood import Likelihood

N = 1500


def assert_drawn_from(build, data, params):
    """A score test, by the likelihood, of the params that the data were drawn at."""
    drawn = build(data).simulate(params, rng=0)
    model = build(drawn)
    score = model.score(params)
    statistic = score @ np.linalg.solve(model.information(params), score)
    assert 0 < statistic < chi2.isf(1e-3, len(score))
    return drawn


def generic_params(model):
    """Valid values that differ from each other, so that a mix-up shows."""
    table = model.param_table.query("status != 'fixed'")
    values = np.random.default_rng(0).uniform(0.3, 0.8, len(table))
    cuts = (table.kind == "cut") & ~table.index.str.contains(r"\]:")
    values[cuts] = np.arange(cuts.sum()) % 2 * 2 - 0.7
    values[table.index.str.match(r"cut.*\]:")] /= 10
    return pd.Series(values, table.index)


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    at = np.arange(4 * N)
    return pd.DataFrame(
        {
            "school": at // 24,
            "id": at // 4,
            "task": at // 2,
            "item": np.array([*"abcd"])[at % 4],
            "x": rng.uniform(-1, 1, 4 * N),
            "w": rng.normal(size=N)[at // 4],
            "n": rng.integers(1, 6, 4 * N),
            "copies": 1 + at // 4 % 2,
            "sites": 1 + at // 24 % 2,
            "binary": at % 2,
            "other": rng.integers(3, size=4 * N),
            "three": rng.integers(3, size=4 * N),
            "real": rng.gamma(2, size=4 * N),
        }
    )


ABILITY = [lv.Latent("f", "id", "0 + item")]
LONG = {
    "nested": ("real ~ x + (1 + x | school) + (1 | id)", {"scale": "x"}),
    "trials": ("binary ~ x + (1 | id)", {"family": "binomial", "link": "cloglog", "trials": "n"}),
    "failures": (
        "binary + three ~ x + (1 | id)",
        {"family": "binomial", "subset": slice(1, None, 2)},
    ),
    "derived failures": ("binary + I(n - binary) ~ x + (1 | id)", {"family": "binomial"}),
    "negbin": ("three ~ x + (1 | id)", {"family": "negbin", "exposure": "n"}),
    "gamma": ("real ~ x + (1 | id)", {"family": "gamma"}),
    "expression": ("np.log(real) ~ x + (1 | id)", {}),
    "ordinal": ("three ~ x + (1 | id)", {"family": "ordinal", "link": "loglog", "thresholds": "w"}),
    "multinomial": ("three ~ x + (1 | school)", {"family": "multinomial"}),
    "choice": ("binary ~ 0 + x + (0 + x | school)", {"family": "choice", "choice_set": "task"}),
    "counted choices": (
        "binary ~ 0 + x + (0 + x | school)",
        {"family": "choice", "choice_set": "task", "freq_weights": {None: "copies"}},
    ),
    "mixed": (
        "three ~ x",
        {
            "item": "item",
            "family": {"a": "gaussian", "b": "poisson", "c": "ordinal", "d": "gaussian"},
            "latent": ABILITY,
            "structural": "f ~ w",
        },
    ),
    "counts at three levels": (
        "real ~ x + (1 | school) + (1 | id)",
        {"freq_weights": {"school": "sites", "id": "copies", None: "n"}},
    ),
    "counted ancestors": ("real ~ item + (1 | school/item)", {"freq_weights": {"school": "sites"}}),
}


@pytest.mark.parametrize("case", LONG)
def test_long_data_follow_the_likelihood(rows, case):
    formula, options = LONG[case]
    build = partial(lv.GLLAMM.from_formula, formula, **options)
    assert_drawn_from(build, rows, generic_params(build(rows)))


WIDE = {
    "second order": (
        lv.FactorModel,
        "real + x + w + n ~ 1",
        {
            "family": "gaussian",
            "factors": {"f": "real + x", "g": "w + n"},
            "structural": "g ~ f + binary",
        },
    ),
    "two levels": (
        lv.FactorModel,
        "three + other + real ~ x",
        {
            "family": {"three": "ordinal", "other": "poisson", "real": "gaussian"},
            "factors": {"f": "three + other + real"},
            "latent": [lv.Latent("between", "school", "three + real")],
            "freq_weights": "copies",
        },
    ),
    "binomial normal": (lv.BinomialNormalModel, "three + other ~ 1", {"trials": 8}),
}


@pytest.mark.parametrize("case", WIDE)
def test_wide_data_follow_the_likelihood(rows, case):
    kind, formula, options = WIDE[case]
    build = partial(kind.from_formula, formula, **options)
    assert_drawn_from(build, rows, generic_params(build(rows)))


def test_classes_follow_their_membership_model(rows):
    build = partial(
        lv.LatentClassModel.from_formula,
        "real + w ~ 1",
        family="gaussian",
        classes=2,
        membership="x",
    )
    params = generic_params(build(rows))
    params[params.index.str.match(r"class\[2\].*Intercept")] += 2
    assert_drawn_from(build, rows, params)
    drawn = build(rows).simulate(params, latent=True, rng=0)
    second = 1 / (1 + np.exp(-params["member[2]:Intercept"] - params["member[2]:x"] * rows.x))
    assert (drawn["latent[class]"] == 2).mean() == pytest.approx(second.mean(), abs=0.02)
    means = drawn.groupby("latent[class]").w.mean()
    assert list(means) == pytest.approx(list(params.filter(like="w:Intercept")), abs=0.05)


def test_pattern_counts_match_a_direct_integral(frailty, frailty_model):
    table = lv.datasets.load_influenza().eval("count = 400 * count")
    people = frailty_model(table).simulate(frailty.params, rng=0)
    assert len(people) == table["count"].sum() and (people["count"] == 1).all()
    assert people.dtypes.equals(table.dtypes)
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    *intercepts, loading, sd = frailty.params
    ill = norm.cdf(np.array(intercepts) + np.outer(nodes, [sd, sd, sd, sd * loading]))
    counts = people.value_counts(["y1", "y2", "y3", "y4"])
    chances = [weights @ np.where(pattern, ill, 1 - ill).prod(axis=1) for pattern in counts.index]
    expected = len(people) * np.array(chances) / weights.sum()
    assert ((counts - expected) ** 2 / expected).sum() < chi2.isf(1e-3, 15)


def test_individuals_have_the_likelihood_of_their_table(rows):
    formula, options = LONG["counts at three levels"]
    model = lv.GLLAMM.from_formula(formula, rows[:240], **options)
    params = generic_params(model)
    written_out = individuals(model._design.problem).problem
    found = Likelihood(written_out).at(model._values(params), 0).loglike
    assert found == pytest.approx(model.loglike(params))
    drawn = model.simulate(params, rng=0)
    assert len(drawn) == model.nobs
    sizes = [drawn[name].nunique() for name in ("school", "id")]
    assert sizes == [level.size for level in written_out.levels]


@pytest.mark.parametrize(
    "recode",
    [
        lambda y: y.astype("int8"),
        lambda y: y.astype("float32"),
        lambda y: y.astype("Int64").mask(y.index < 9),
        lambda y: y.astype(float).mask(y.index < 9),
        lambda y: y == 1,
        lambda y: (y == 1).astype("boolean").mask(y.index < 9),
        lambda y: y.map({0: "no", 1: "yes"}).mask(y.index < 9),
        lambda y: y.map({0: "no", 1: "yes"}).astype(object),
        lambda y: y.map({0: "no", 1: "yes"}).astype(pd.CategoricalDtype(["no", "?", "yes"])),
        lambda y: pd.cut(y, [-1, 0, 1]),
        lambda y: (y + 1).astype("category"),
    ],
)
def test_the_frame_keeps_its_form(visits, recode):
    data = visits.assign(cured=recode(visits.cured)).set_index(["region", "clinic"], drop=False)
    before = data.copy()
    model = lv.GLLAMM.from_formula("cured ~ x + (1 | clinic)", data, family="binomial")
    drawn = model.simulate([0, 1, 1], rng=0)
    pd.testing.assert_frame_equal(data, before)
    pd.testing.assert_frame_equal(drawn.drop(columns="cured"), data.drop(columns="cured"))
    assert drawn.dtypes.equals(data.dtypes) and drawn.isna().equals(data.isna())
    assert set(drawn.cured.dropna()) == set(data.cured.dropna())
    again = lv.GLLAMM.from_formula("cured ~ x + (1 | clinic)", drawn, family="binomial")
    assert np.corrcoef(again.endog, again.exog[:, 1])[0, 1] > 0.2


def test_wide_data_keep_their_missing_cells(rows):
    data = rows[["three", "other", "real"]][:300].convert_dtypes().rename(columns={"real": "é 1"})
    data = data.mask(np.random.default_rng(0).random(data.shape) < 0.3).set_axis([0] * 300)
    family = {"three": "ordinal", "other": "poisson", "é 1": "gamma"}
    model = lv.FactorModel.from_formula("~ 1", data, items=[*data], factors=1, family=family)
    drawn = model.simulate(generic_params(model), rng=0)
    assert drawn.dtypes.equals(data.dtypes) and drawn.isna().equals(data.isna())
    assert not (drawn == data).all().any()


def test_later_edits_of_the_frame_change_nothing(visits):
    data = visits.copy()
    model = lv.GLLAMM.from_formula("score ~ x", data)
    before = model.simulate([0, 1, 1], rng=0)
    data.loc[:, "x"] = 0.0
    assert model.simulate([0, 1, 1], rng=0).equals(before)


def test_no_real_response_is_left_among_the_simulated(visits):
    data = visits.assign(x=visits.x.mask(visits.index < 5), size=np.exp(visits.score).round() + 1)
    data["size"] = data["size"].astype(int)
    drawn = lv.GLLAMM.from_formula("size ~ x", data).simulate([0, 1, 1], rng=0)
    assert drawn["size"].isna().equals(data.x.isna()) and (drawn["size"] % 1 > 0).sum() == 475
    drawn = lv.GLLAMM.from_formula("np.log(size) ~ x", data).simulate([0, 1, 1], rng=0)
    assert "size" not in drawn and "np.log(size)" in drawn


def test_latent_values_are_those_behind_the_responses(rows):
    model = lv.GLLAMM.from_formula(
        "real ~ 0 + (1 | school)", rows, latent=[lv.Latent("f", "id")], structural="f ~ w"
    )
    params = {"sd[school:Intercept]": 2, "sd[f]": 1, "path[f,w]": 3, "sigma": 1e-9}
    drawn = model.simulate(params, latent=True, rng=0)
    assert np.allclose(drawn.real, drawn["latent[f]"] + drawn["latent[school:Intercept]"])
    assert (drawn["latent[f]"] - 3 * drawn.w).std() == pytest.approx(1, abs=0.06)
    assert (drawn.groupby("school")["latent[school:Intercept]"].nunique() == 1).all()


def test_latent_values_follow_a_rotation(two_factors):
    many = pd.DataFrame(index=range(20_000))
    drawn = two_factors.simulate(many, latent=True, rng=0)
    factors = drawn[["latent[F1]", "latent[F2]"]]
    assert factors.corr().iloc[0, 1] == pytest.approx(two_factors.params["corr[F1,F2]"], abs=0.03)
    slopes = np.linalg.lstsq(factors, drawn.filter(like="x"), rcond=None)[0]
    assert np.allclose(slopes.T, two_factors.loadings, atol=0.04)
    by_model = two_factors.model.simulate(two_factors.params, many, latent=True, rng=0)
    pd.testing.assert_frame_equal(by_model, drawn)


def test_new_rows_are_simulated_after_the_data_are_removed(rows):
    data = rows[:400].assign(
        grade=pd.cut(rows.real[:400], [0, 1, 2, 99], labels=["lo", "mid", "hi"])
    )
    build = partial(
        lv.GLLAMM.from_formula,
        "grade ~ x + (1 | id)",
        family="ordinal",
        freq_weights={"id": "copies"},
    )
    res = build(data).fit()
    new = pd.DataFrame({"id": np.arange(90) // 3, "x": np.linspace(-1, 1, 90), "copies": 2})
    drawn = res.simulate(new, rng=0)
    assert len(drawn) == 180 and drawn.id.nunique() == 60 and drawn.grade.dtype == data.grade.dtype
    loaded = pickle.loads(pickle.dumps(res))
    assert loaded.simulate(rng=0).grade.equals(res.simulate(rng=0).grade)
    loaded.remove_data()
    pd.testing.assert_frame_equal(loaded.simulate(new, rng=0), drawn)
    with pytest.raises(ValueError, match="remove_data"):
        loaded.simulate()


def test_new_rows_need_their_trials(rows):
    model = lv.GLLAMM.from_formula("binary ~ x", rows, family="binomial", trials="n")
    drawn = model.simulate([50, 0], {"x": [0, 0, 0], "n": [7, np.nan, 2]})
    assert drawn.binary.equals(drawn.n)
    with pytest.raises(ValueError, match="no column 'n'.*trials"):
        model.simulate([0, 0], {"x": [0]})


def test_a_seed_repeats_a_draw(linear):
    assert linear.simulate(rng=1).equals(linear.model.simulate(linear.params, rng=1))
    assert not linear.simulate().equals(linear.simulate())


def test_draws_do_not_repeat_covariates_made_from_the_same_seed():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(2, 500)).T, columns=["x", "y"])
    drawn = lv.GLLAMM.from_formula("y ~ x", data).simulate([0, 0, 1], rng=0)
    assert abs(drawn.x.corr(drawn.y)) < 0.15


@pytest.mark.parametrize(
    "formula, options, params, message",
    [
        ("real ~ 1", {}, [0, -1], "params gives sigma = -1"),
        ("real ~ 1", {}, [np.nan, 1], "Intercept = nan"),
        ("three ~ 1", {"family": "ordinal"}, [1, 0], r"cuts cross.*= 0 lies below cut\["),
        ("three ~ 1", {"family": "poisson"}, [90], "poisson response reaches 90"),
        ("real ~ (x + n | id)", {}, [0, 1, 1, 1, 0.9, 0.9, -0.9, 1], "positive definite"),
        ("real ~ 1", {"freq_weights": "real"}, [0, 1], "whole number"),
        ("real ~ n", {"freq_weights": "n"}, [0, 0, 1], "also reads as a covariate"),
        ("real ~ 1", {"freq_weights": "huge"}, [0, 1], "limit is 100,000,000"),
    ],
)
def test_impossible_requests_are_refused(rows, formula, options, params, message):
    model = lv.GLLAMM.from_formula(formula, rows.assign(huge=10**9), **options)
    with pytest.raises(ValueError, match=message):
        model.simulate(params)
