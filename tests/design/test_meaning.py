"""Each argument's likelihood, against the model written out directly."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit, softmax

import lvmodels as lv

NODES, MASSES = np.polynomial.hermite_e.hermegauss(60)
MASSES = MASSES / MASSES.sum()


def close(value):
    return pytest.approx(value, abs=5e-3)


def integrate(density, clusters, masses=MASSES, weights=1):
    """``density`` is (rows, nodes)."""
    joint = pd.DataFrame(density).groupby(np.asarray(clusters)).prod().to_numpy()
    return (weights * np.log((joint * masses).sum(1))).sum()


def col(values):
    return np.asarray(values)[:, None]


def test_loadings_structural_covariates_offset_and_exposure(long, point):
    model = lv.GLLAMM.from_formula(
        "count ~ x", long, family="poisson", offset="z", exposure="w",
        latent=[lv.Latent("f", "person", "0 + item")], structural="f ~ 1 + age",
    )  # fmt: skip
    p = point(model)
    loading = long.item.map({"a": 1, "b": p["loading[f,item[b]]"], "c": p["loading[f,item[c]]"]})
    factor = col(p["path[f,Intercept]"] + p["path[f,age]"] * long.age) + p["sd[f]"] * NODES
    mean = col(long.w * np.exp(p["Intercept"] + p["x"] * long.x + long.z)) * np.exp(
        col(loading) * factor
    )
    assert model.loglike(p) == close(
        integrate(stats.poisson.pmf(col(long["count"]), mean), long.person)
    )


def test_ordinal_cuts_with_thresholds_and_scale(long, point):
    model = lv.GLLAMM.from_formula(
        "grade ~ x + (1 | person)", long, family="ordinal", thresholds="age", scale="z"
    )
    p = point(model)
    location = col(p["x"] * long.x) + p["sd[person:Intercept]"] * NODES
    first, second = (
        expit(
            (col(p[cut] + p[f"{cut}:age"] * long.age) - location)
            / col(np.exp(p["scale[z]"] * long.z))
        )
        for cut in ("cut[1|2]", "cut[2|4]")
    )
    grade = col(long.grade)
    density = np.where(grade == 1, first, np.where(grade == 2, second - first, 1 - second))
    assert model.loglike(p) == close(integrate(density, long.person))


def test_mixed_families_each_use_their_own_arguments(long, point):
    long["value"] = np.select(
        [long.item == "a", long.item == "b"], [long.z, long.y], np.exp(long.z)
    )
    long["n"] = long.w.where(long.item == "b")
    model = lv.GLLAMM.from_formula(
        "value ~ 0 + item", long, item="item", link="probit", trials="n", scale="x",
        family={"a": "gaussian", "b": "binomial", "c": sm.families.Gamma(sm.families.links.Log())},
    )  # fmt: skip
    p = point(model)
    a, b, c = (long[long.item == item] for item in "abc")
    shape = p["shape[c]"] * np.exp(-2 * p["scale[x]"] * c.x)
    assert model.loglike(p) == close(
        stats.norm.logpdf(a.value, p["item[a]"], p["sigma[a]"] * np.exp(p["scale[x]"] * a.x)).sum()
        + stats.binom.logpmf(
            b.value, b.n, stats.norm.cdf(p["item[b]"] / np.exp(p["scale[x]"] * b.x))
        ).sum()
        + stats.gamma.logpdf(c.value, shape, scale=np.exp(p["item[c]"]) / shape).sum()
    )


def test_multinomial_with_a_loading_for_each_category(long, point):
    model = lv.GLLAMM.from_formula(
        "C(arm) ~ x",
        long,
        family="multinomial",
        latent=lv.Latent("f", "person", identify="variance"),
    )
    p = point(model)
    odds = [
        col(p[f"{k}:Intercept"] + p[f"{k}:x"] * long.x) + p[f"loading[f,{k}:Intercept]"] * NODES
        for k in ("arm[drug]", "arm[placebo]")
    ]
    chances = softmax([0 * odds[0], *odds], axis=0)
    density = chances[pd.factorize(long.arm, sort=True)[0], np.arange(len(long))]
    assert model.loglike(p) == close(integrate(density, long.person))


def test_choices_with_a_random_coefficient(offers, point):
    model = lv.GLLAMM.from_formula(
        "bought ~ price + (0 + price | person)", offers, family="choice", choice_set="trip"
    )
    p = point(model)
    size = pd.DataFrame(np.exp(col(offers.price) * (p["price"] + p["sd[person:price]"] * NODES)))
    share = (size / size.groupby(offers.trip.to_numpy()).transform("sum")).to_numpy()
    assert model.loglike(p) == close(integrate(share ** col(offers.bought), offers.person))


def test_mass_points_with_membership(long, point):
    model = lv.GLLAMM.from_formula(
        "y ~ x + (1 | person)", long, family="binomial",
        mass_points={"person": 2}, membership={"person": "age"},
    )  # fmt: skip
    p = point(model)
    points = p.filter(like="location").to_numpy()
    density = stats.bernoulli.pmf(
        col(long.y), expit(col(p["Intercept"] + p["x"] * long.x) + points)
    )
    second = expit(p["member[2]:Intercept"] + p["member[2]:age"] * long.age[::6])
    assert model.loglike(p) == close(integrate(density, long.person, np.c_[1 - second, second]))
    assert model._design.problem.structure.mixtures[0].reference == close([1, long.age.mean()])


def test_latent_classes_have_their_own_coefficients_and_cuts(wide, point):
    model = lv.LatentClassModel.from_formula(
        "y1 + z + grade ~ 1", wide, classes=2, freq_weights="w",
        family={"y1": "binomial", "z": "gaussian", "grade": "ordinal"},
    )  # fmt: skip
    p = point(model)
    total = 0
    for k, share in zip(
        ("class[1]:", "class[2]:"), softmax([0, p["member[2]:Intercept"]]), strict=True
    ):
        grades = np.diff([0, *expit(p.filter(like=f"{k}cut")), 1])
        total += (
            share
            * stats.bernoulli.pmf(wide.y1, expit(p[f"{k}y1:Intercept"]))
            * stats.norm.pdf(wide.z, p[f"{k}z:Intercept"], p["sigma[z]"])
            * grades[wide.grade // 2]
        )
    assert model.loglike(p) == close(wide.w @ np.log(total))


def test_unique_factors_beside_mass_points(wide, point):
    model = lv.BinomialFactorModel.from_formula(
        "y1 + y2 ~ 1", wide, factors=1, trials=2, mass_points=2
    )
    p = point(model)
    total = np.array([1.0, np.exp(p["member[2]:Intercept"])])
    total = total / total.sum()
    for item, loading in (("y1", 1), ("y2", p["loading[F1,y2]"])):
        logit = (
            col(p[f"{item}:Intercept"] + loading * p.filter(like="location"))
            + p[f"sd[{item}]"] * NODES
        )
        total = total * (
            stats.binom.pmf(wide[item].to_numpy()[:, None, None], 2, expit(logit)) @ MASSES
        )
    assert model.loglike(p) == close(np.log(total.sum(1)).sum())


def test_wide_and_long_forms_agree_inside_clusters(wide, point):
    wide.loc[[3, 8], "y2"] = np.nan
    shared = {"family": "binomial", "structural": "f ~ x + between"}
    between = lv.Latent("between", "school", None)
    across = lv.FactorModel.from_formula(
        "~ 1", wide, items=["y1", "y2", "y3"], factors={"f": ["y1", "y2", "y3"]}, identify="first",
        latent=[between], freq_weights="w", **shared,
    )  # fmt: skip
    melted = wide.reset_index(names="id").melt(["id", "x", "school", "w"], ["y1", "y2", "y3"])
    down = lv.GLLAMM.from_formula(
        "value ~ 0 + variable", melted, latent=[lv.Latent("f", "id", "0 + variable"), between],
        freq_weights={"id": "w"}, **shared,
    )  # fmt: skip
    assert across.loglike(point(across)) == close(down.loglike(point(down)))
    assert (across.nobs, across._design.missing_cells) == (wide.w.sum(), 2)


def test_frequencies_at_each_level_repeat_their_units(long, point):
    long.loc[5, "w"] = 0
    long.loc[long.person == 2, "pw"] = 0
    formula = "y ~ x + (1 | person)"
    weighted = lv.GLLAMM.from_formula(
        formula, long, family="binomial", freq_weights={None: "w", "person": "pw"}
    )
    rows = long.loc[long.index.repeat(long.w)]
    copies = [rows[rows.pw > k].assign(person=lambda d, k=k: d.person + 100 * k) for k in range(3)]
    repeated = lv.GLLAMM.from_formula(formula, pd.concat(copies), family="binomial")
    assert weighted.loglike(point(weighted)) == close(repeated.loglike(point(repeated)))
    assert weighted.nobs == repeated.nobs
    assert list(weighted._design.placed) == list(range(len(long)))


@pytest.mark.parametrize("scaling", [None, "size", "effective"])
def test_sampling_weights_and_their_scaling(long, point, scaling):
    model = lv.GLLAMM.from_formula(
        "y ~ 1 + (1 | person)", long, family="binomial",
        sampling_weights={None: "w", "person": "pw"}, weight_scaling=scaling,
    )  # fmt: skip
    p = point(model)
    sums, squares = (long.w.pow(k).groupby(long.person).transform("sum") for k in (1, 2))
    weights = long.w * {None: 1, "size": 6 / sums, "effective": sums / squares}[scaling]
    density = stats.bernoulli.pmf(col(long.y), expit(p.iloc[0] + p.iloc[1] * NODES)) ** col(weights)
    assert model.loglike(p) == close(integrate(density, long.person, weights=long.pw[::6]))


@pytest.mark.parametrize(
    "formula, options",
    [
        ("y + fail ~ x + (1 | school) + (1 | person)", {}),
        ("y ~ (1 | school) + x + (1 | school:seat)", {"trials": "w"}),
        ("y ~ x + (1 | C(school))", {"trials": "w", "groups": "person"}),
        (
            "y ~ x",
            {"trials": "w", "latent": [lv.Latent("a", "school"), lv.Latent("b", "school:seat")]},
        ),
    ],
)
def test_spellings_of_one_nested_model(long, point, formula, options):
    long["fail"] = long.w - long.y
    model = lv.GLLAMM.from_formula(formula, long, family="binomial", **options)
    plain = lv.GLLAMM.from_formula("y ~ x + (1 | school/seat)", long, family="binomial", trials="w")
    assert model.loglike(point(model)) == close(plain.loglike(point(plain)))


def test_zero_trials_add_nothing(long):
    long.loc[:8, ["y", "w"]] = 0
    fits = [
        lv.GLLAMM.from_formula("y ~ x + (1 | school)", data, family="binomial", trials="w").fit()
        for data in (long, long[9:])
    ]
    assert fits[0].llf == close(fits[1].llf)
