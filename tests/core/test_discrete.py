import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit
from statsmodels.tools.sm_exceptions import ConvergenceWarning

import lvmodels as lv


@pytest.fixture(scope="module")
def litters():
    rng = np.random.default_rng(0)
    risk = expit(rng.choice([-2, 0, 1.5], 80, p=[0.5, 0.3, 0.2]))
    return pd.DataFrame({"litter": [f"L{n:02}" for n in range(80)], "ill": rng.binomial(40, risk)})


def litter_model(litters, **options):
    return lv.GLLAMM.from_formula(
        "ill ~ 1 + (1 | litter)", litters, family="binomial", trials=40, **options
    )


@pytest.fixture(scope="module")
def npml(litters):
    return litter_model(litters).fit_npml(starts=2)


def joint_probabilities(results, litters):
    points = results.mass_points("litter")
    risk = expit(results.params["Intercept"] + points["litter:Intercept"].to_numpy())
    return stats.binom.pmf(litters[["ill"]], 40, risk) * points["probability"].to_numpy()


def test_npml_meets_the_condition_for_the_best_of_all_distributions(npml, litters):
    likelihood = joint_probabilities(npml, litters).sum(axis=1)
    assert npml.llf == pytest.approx(np.log(likelihood).sum())
    anywhere = stats.binom.pmf(litters[["ill"]], 40, expit(np.linspace(-8, 8, 801)))
    # Lindsay's bound: no distribution beats this one by more than the largest derivative.
    assert (anywhere / likelihood[:, None] - 1).sum(axis=0).max() < 0.05
    points = npml.mass_points()
    assert points["probability"].is_monotonic_decreasing
    assert points["probability"] @ points["litter:Intercept"] == pytest.approx(0, abs=1e-9)
    assert npml.k_params == 2 * len(points) - 1
    assert "nonparametric" in npml.summary().as_text()


def test_posteriors_follow_bayes_rule_under_the_users_labels(npml, litters):
    joint = joint_probabilities(npml, litters)
    posteriors = npml.class_posteriors.loc[litters["litter"]]
    assert_allclose(posteriors, joint / joint.sum(axis=1, keepdims=True), atol=1e-9)


def test_npml_says_when_it_runs_out_of_points(litters):
    with pytest.warns(ConvergenceWarning, match="max_points=2"):
        results = litter_model(litters).fit_npml(max_points=2, starts=1)
    assert len(results.class_probs) == 2


def test_npml_keeps_one_point_where_clusters_do_not_differ(litters):
    results = litter_model(litters.assign(ill=[9, 10, 11, 10] * 20)).fit_npml()
    assert list(results.class_probs) == [1]
    assert expit(results.params["Intercept"]) == pytest.approx(0.25)


def test_npml_finds_points_in_two_dimensions_whatever_the_units():
    rng = np.random.default_rng(1)
    lines = np.repeat([[0, 1], [3, -1], [3, 1]], [20, 12, 8], axis=0)
    data = pd.DataFrame({"g": np.repeat(range(40), 5), "t": np.tile(np.linspace(-1, 1, 5), 40)})
    noise = np.tile([1, -2, 0, 2, -1], 40) * rng.normal(size=40)[data.g]  # no part in any line
    data["y"] = lines[data.g, 0] + lines[data.g, 1] * data.t + 0.2 * noise
    data["year"] = 2000 + data.t
    results = lv.GLLAMM.from_formula("y ~ year + (year | g)", data).fit_npml(starts=2)
    points = results.mass_points("g")
    assert_allclose(points["probability"], [0.5, 0.3, 0.2], atol=1e-4)
    assert_allclose(points["g:year"] + results.params["year"], [1, -1, 1], atol=1e-3)


@pytest.mark.parametrize(
    "options, arguments, message",
    [
        ({}, {"groups": "herd"}, "groups='herd'.*groupings are 'litter'"),
        ({}, {"max_points": 0}, "max_points=0"),
        ({"mass_points": {"litter": 2}, "membership": {"litter": "x"}}, {}, "membership"),
        (
            {"mass_points": {"litter": 2}, "constraints": "member[2]:Intercept = 0"},
            {},
            "constraints",
        ),
    ],
)
def test_npml_refuses_with_the_reason(litters, options, arguments, message):
    with pytest.raises(ValueError, match=message):
        litter_model(litters.assign(x=range(80)), **options).fit_npml(**arguments)


def test_a_normal_model_has_no_classes(litters):
    with pytest.raises(ValueError, match="no classes or mass points"):
        litter_model(litters).fit().mass_points()


@pytest.fixture(scope="module")
def survey():
    rng = np.random.default_rng(2)
    x = rng.exponential(size=600)
    second = rng.random(600) < expit(4 * x - 3.6)
    answers = np.digitize(3.0 * second[:, None] + rng.logistic(size=(600, 4)), [0.5, 2.5])
    return pd.DataFrame(answers, columns=list("abcd")).assign(x=x, w=rng.integers(1, 4, 600))


def survey_model(survey, **options):
    return lv.LatentClassModel.from_formula(
        "a + b + c + d ~ 1", survey, classes=2, family="ordinal", membership="x", **options
    )


def test_class_sizes_average_over_covariates_and_weights(survey):
    results = survey_model(survey, freq_weights="w").fit(starts=3)
    second = expit(results.params["member[2]:Intercept"] + results.params["member[2]:x"] * survey.x)
    assert results.class_probs[2] == pytest.approx(np.average(second, weights=survey.w))
    assert results.class_probs.is_monotonic_decreasing
    lowest = expit(results.params["class[2]:cut[a,0|1]"])
    assert results.class_profiles.loc["a[0]", 2] == pytest.approx(lowest)


def test_classes_keep_the_numbers_that_constraints_use(survey):
    results = survey_model(survey, constraints="class[1]:cut[a,0|1] = -2.5").fit(starts=6)
    assert results.class_probs[1] < results.class_probs[2]
    assert results.class_profiles.loc["a[0]", 1] == pytest.approx(expit(-2.5))


def test_npml_refuses_an_unbounded_likelihood(litters):
    with pytest.raises(ValueError, match="no maximum"):
        lv.GLLAMM.from_formula("ill ~ 1 + (1 | litter)", litters).fit_npml()


def test_choices_have_no_class_profiles():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"id": np.arange(600) // 20, "task": np.arange(600) // 2})
    data["x"] = rng.normal(size=600)
    utility = data.x * np.where(data.id % 2, 2, -1) + rng.gumbel(size=600)
    data["y"] = utility == utility.groupby(data.task).transform("max")
    results = lv.GLLAMM.from_formula(
        "y ~ x + (0 + x | id)", data, family="choice", choice_set="task", mass_points={"id": 2}
    ).fit(starts=1)
    assert "Mass points" in str(results.summary())
    with pytest.raises(ValueError, match="mass_points"):
        _ = results.class_profiles
