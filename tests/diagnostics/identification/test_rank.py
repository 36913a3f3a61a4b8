"""The rank before fitting, against counts of moments and known results."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from identification_cases import SOUND, UNDERIDENTIFIED, answers, classes, clustered, wide

import lvmodels as lv


def ranks(model):
    report = model.identification()
    return report.rank, report.k_params


def test_only_the_logit_version_of_the_influenza_model_has_full_rank(influenza):
    assert ranks(influenza("logit")) == (7, 7)
    probit = influenza("probit")
    assert ranks(probit) == (6, 7)
    assert ranks(probit.constrain(probit.identification().remedy)) == (6, 6)


@pytest.mark.parametrize("case", SOUND)
def test_sound_models_have_full_rank(case, rng):
    report = SOUND[case](rng, 20).identification()
    assert (report.status, report.remedy, report.flat_parameters) == ("identified", [], [])


@pytest.mark.parametrize("case", UNDERIDENTIFIED)
def test_the_remedy_restores_the_rank_and_keeps_it(case, rng):
    model = UNDERIDENTIFIED[case](rng, 20)
    report = model.identification()
    assert report.status == "underidentified"
    assert ranks(model.constrain(report.remedy)) == (report.rank, report.rank)


def test_three_classes_on_four_items_lack_one_though_the_cells_suffice(rng):
    assert ranks(classes(rng, 50, items=4, fitted=3)) == (13, 14)
    assert ranks(classes(rng, 50, items=5, fitted=3)) == (17, 17)


@pytest.mark.parametrize("rows, points", [(2, 2), (3, 2), (6, 4), (7, 4), (11, 6)])
def test_a_binomial_mixture_has_as_many_moments_as_trials(rng, rows, points):
    data = clustered(rng, 50, "binomial", rows)
    model = lv.GLLAMM.from_formula(
        "y ~ (1 | g)", data, family="binomial", mass_points={"g": points}
    )
    assert ranks(model) == (min(rows, 2 * points - 1), 2 * points - 1)


def test_one_cluster_with_a_second_row_is_enough(rng):
    data = clustered(rng, 20_000, "gaussian", rows=1)
    assert ranks(lv.GLLAMM.from_formula("y ~ x + (1 | g)", data)) == (3, 4)
    data.loc[1, "g"] = 0
    assert ranks(lv.GLLAMM.from_formula("y ~ x + (1 | g)", data)) == (4, 4)


def test_a_frequency_counts_as_further_rows(rng):
    data = clustered(rng, 50, "gaussian", rows=1).assign(w=2)
    assert ranks(lv.GLLAMM.from_formula("y ~ (1 | g)", data, freq_weights={None: "w"})) == (3, 3)


def test_a_rare_dummy_in_a_few_large_clusters_keeps_its_rank(rng):
    data = clustered(rng, 3, "binomial", rows=10_000).assign(rare=lambda d: 1 * (d.index == 77))
    model = lv.GLLAMM.from_formula("y ~ x + rare + (1 | g)", data, family="binomial")
    assert ranks(model) == (4, 4)


def test_factors_that_are_never_measured_together_have_no_correlation(rng):
    data, factors = answers(rng, 200, "gaussian", [3, 3])
    data.iloc[:100, :3] = data.iloc[100:, 3:] = np.nan
    report = wide(lv.FactorModel, data, factors=factors, family="gaussian").identification()
    assert report.flat_parameters == ["corr[f0,f1]"]


@settings(derandomize=True, deadline=None, max_examples=10)
@given(
    st.sampled_from([0, 2000, -1e4]),
    st.sampled_from([1e-6, 1, 1e6]),
    st.sampled_from(["gaussian", "binomial", "ordinal"]),
    st.booleans(),
)
def test_units_and_centring_leave_the_rank_alone(shift, unit, family, latent_mean):
    rng = np.random.default_rng(1)
    data, factors = answers(rng, 100, family, [4])
    model = lv.FactorModel.from_formula(
        "y1 + y2 + y3 + y4 ~ 1",
        data.assign(w=(rng.normal(size=100) + shift) * unit),
        factors=factors,
        family=family,
        structural="f0 ~ 1 + w" if latent_mean else "f0 ~ w",
    )
    rank, count = ranks(model)
    assert count - rank == latent_mean
