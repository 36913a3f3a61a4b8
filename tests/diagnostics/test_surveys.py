import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import lvmodels as lv

REFERENCE = Path(__file__).parents[1] / "reference"
R = json.loads((REFERENCE / "surveys.json").read_text())
ITEMS = [f"x{number}" for number in range(1, 10)]
FACTORS = {"visual": ITEMS[:3], "textual": ITEMS[3:6], "speed": ITEMS[6:]}
DESIGN = {"groups": "psu", "strata": "stratum", "fpc": "population"}


@pytest.fixture
def sample():
    rows = json.loads((REFERENCE / "lavaan_fit.json").read_text())["pupils"]
    data = pd.DataFrame(rows, columns=[*ITEMS, "sex", "age"])
    place = data.x4.rank(method="first").astype(int) - 1
    data = data.assign(room=place // 5, stratum=place // 5 % 4, psu=place // 20)
    return data.assign(
        weight=10 * (1 + data.index % 4), high=data.x5 > 4.5, population=20 + 10 * data.stratum
    )


def logit(terms, data, design=DESIGN, **options):
    model = lv.GLLAMM.from_formula(
        f"high ~ {terms}", data, family="binomial", sampling_weights="weight", **options
    )
    return model.fit(cov_type="cluster", cov_kwds=design)


def test_errors_and_a_likelihood_ratio_agree_with_survey(sample):
    large = logit("x1 + x7 + x9 + sex", sample)
    df = large._estimate.request.df
    assert [*large.bse, df] == pytest.approx(R["errors"], rel=1e-4)
    constrained = large.model.constrain("x7 = x9 = sex = 0").fit()
    for small in logit("x1", sample), constrained:
        expected = R["ratio"][0], stats.f.sf(R["ratio"][0] / 3, 3, df), 3
        assert large.compare_lr_test(small) == pytest.approx(expected, rel=1e-3)
    # Another name for the covariate leaves only the two models' own design effects to go by.
    renamed = large.compare_lr_test(logit("I(2 * x1)", sample))
    assert renamed[0] == pytest.approx(R["ratio"][0], rel=0.1)


def test_clusters_outside_a_subpopulation_still_count(sample):
    inside = sample.x4 > 2.7
    for res in (
        logit("x1", sample, subset=inside),
        logit("x1", sample.assign(x1=sample.x1.where(inside))),
        logit("x1", sample.assign(weight=sample.weight * inside)),
    ):
        assert [*res.bse, res._estimate.request.df] == pytest.approx(R["domain"], rel=1e-4)


def test_reml_fits_are_compared_as_their_maximum_likelihood_fits(sample):
    def ratio(reml):
        large, small = (
            lv.GLLAMM.from_formula(f"x5 ~ {terms} + (1 | room)", sample).fit(
                cov_type="robust", reml=reml
            )
            for terms in ("x1 + x7", "1")
        )
        return large.compare_lr_test(small)[0]

    assert ratio(True) == pytest.approx(ratio(False), rel=1e-5)


def test_other_ways_to_state_a_design(sample):
    by_room = logit("x1", sample, {"groups": "room"})
    assert list(logit("x1", sample, {"groups": "stratum:psu"}).bse) == pytest.approx(
        list(by_room.bse)
    )
    data = sample.assign(count=1 + sample.index % 3)
    expanded = data.loc[data.index.repeat(data["count"])].reset_index(drop=True)
    counted = logit("x1", data, {"strata": "stratum"}, freq_weights="count")
    listed = logit("x1", expanded, {"strata": "stratum", "groups": np.arange(len(expanded))})
    assert list(counted.bse) == pytest.approx(list(listed.bse))


def test_faulty_designs_are_refused_by_name(sample):
    lone = sample.assign(stratum=sample.stratum.mask(sample.room == 7, 83))
    for data, design, reason in [
        (lone, {"groups": "psu", "strata": "stratum"}, "stratum 83 of stratum"),
        (sample.assign(population=0.1), DESIGN, "population is 0.1 in stratum"),
        (sample.assign(population=99 + sample.sex), DESIGN, "same number"),
        (sample.assign(stratum=sample.stratum.shift()), DESIGN, "strata in stratum are missing"),
        (sample, {"groups": "psu", "stratum": "stratum"}, "'strata' and 'fpc'"),
    ]:
        with pytest.raises(ValueError, match=reason):
            logit("x1", data, design)
    certain = lone.assign(population=(20 + 10 * lone.stratum).mask(lone.room == 7, 1))
    assert logit("x1", certain).bse.notna().all()


@pytest.mark.parametrize("case", ["clustered", "weighted", "mimic_gaps"])
def test_scaled_tests_of_fit_agree_with_lavaan(sample, case):
    options, design = {}, {"cov_type": "cluster", "cov_kwds": {"groups": "room"}}
    if case == "weighted":
        options, design = {"sampling_weights": "weight"}, {}
    if case == "mimic_gaps":
        options = {"structural": "visual + textual + speed ~ sex + age"}
        for number in range(9):
            sample.iloc[number :: number + 4, number] = np.nan
    model = lv.FactorModel.from_formula(
        "~ 1", sample, items=ITEMS, factors=FACTORS, family="gaussian", **options
    )
    fit = model.fit(**design).gof()
    # Without clusters, lavaan leaves out the factor N / (N - 1).
    found = [fit.g2, fit.rmsea, fit.cfi, fit.tli][: len(R[case])]
    assert found == pytest.approx(R[case], rel=1e-3 if design else 4e-3)
    assert f"design effect of {fit.scaling:.3f}" in fit.notes[0]


@pytest.mark.parametrize("formula", ["~ 1", "~ sex", "~ x"])
def test_copies_within_clusters_and_the_weights_unit_change_no_test(formula):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(900, 1)) + rng.logistic(size=(900, 5)) > 0).astype(int)
    items = list("abcde")
    data = data.set_axis(items, axis=1).assign(
        id=range(900), sex=rng.integers(2, size=900), x=rng.integers(80, size=900), weight=250.0
    )

    def model(data, **options):
        return lv.FactorModel.from_formula(
            formula, data, items=items, factors=1, family="binomial", **options
        )

    def figures(fit):
        return [fit.g2, fit.pearson, fit.m2]

    plain, robust = model(data).fit().gof(), model(data).fit(cov_type="robust").gof()
    assert figures(robust) == pytest.approx(figures(plain), rel=0.05)
    copies = model(pd.concat([data] * 2, ignore_index=True), sampling_weights="weight")
    scaled = copies.fit(cov_type="cluster", cov_kwds={"groups": "id"}).gof()
    assert figures(scaled) == pytest.approx(figures(robust), rel=2e-3)
