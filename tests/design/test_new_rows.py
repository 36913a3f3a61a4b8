"""A model applied to other rows, and restored from plain data."""

import pickle

import numpy as np
import pandas as pd
import patsy
import pytest

import lvmodels as lv
from lvmodels.design.design import Design

TERMS = "arm + center(x) + I(z / z.std()) + bs(x, knots=knots, degree=1):age + cr(age, df=3) - 1"


def assert_plain(value):
    if isinstance(value, dict):
        assert_plain([*value, *value.values()])
    elif type(value) in (list, tuple):
        for entry in value:
            assert_plain(entry)
    elif isinstance(value, np.ndarray):
        assert value.dtype.kind != "O"
    else:
        assert value is None or type(value) in (bool, int, float, str)


def saved(design):
    assert_plain(design.to_plain())
    return Design.from_plain(pickle.loads(pickle.dumps(design.to_plain())))


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize(
    "route", [lambda d: d, saved, Design.without_rows, lambda d: saved(d.without_rows())]
)
def test_one_new_row_gets_the_fitted_columns(long, route):
    knots = [0.0]
    design = lv.GLLAMM.from_formula(f"count ~ {TERMS} + (1 | person)", long)._design
    knots.append(1.0)
    row = long.iloc[[17]].drop(columns=["count", "person"]).astype({"arm": "category"})
    new = route(design).for_data(row, responses=False, groups=False)
    pd.testing.assert_frame_equal(new.exog, design.exog.iloc[[17]])
    assert new.problem.structure.names == design.problem.structure.names


@pytest.mark.parametrize("route", [lambda d: d, lambda d: saved(d.without_rows())])
@pytest.mark.parametrize("dtype", ["category", object])
def test_codes_and_order_are_those_of_the_fitted_categories(long, route, dtype):
    grade = pd.cut(long.x.rank(), 3, labels=["low", "mid", "high"])
    data = long.assign(grade=grade)
    design = lv.GLLAMM.from_formula("z ~ grade.cat.codes + I(grade > 'mid')", data)._design
    upper = (grade != "low").to_numpy()
    new = data[upper].astype({"grade": object}).astype({"grade": dtype})
    pd.testing.assert_frame_equal(route(design).for_data(new).exog, design.exog[upper])
    with pytest.raises(ValueError, match="categories of 'grade'.*'top'"):
        route(design).for_data(new.assign(grade="top"))


def test_a_local_function_is_saved_as_its_values(long, point):
    def double(x):
        return 2 * x

    contrast = patsy.Sum()  # noqa: F841
    model = lv.GLLAMM.from_formula("z ~ double(x) + C(arm, contrast) + (1 | person)", long)
    assert list(model._design.for_data(long[:2]).exog["double(x)"]) == list(2 * long.x[:2])
    restored = saved(saved(model._design))
    assert lv.GLLAMM(restored).loglike(point(model)) == model.loglike(point(model))
    assert restored.respecify(scale=None).exog.equals(model._design.exog)
    with pytest.raises(ValueError, match="'double', which could not be saved"):
        restored.for_data(long)


@pytest.mark.parametrize(
    "term, change, message",
    [
        ("arm", {"arm": "herbal"}, "'arm' has .* 'herbal'"),
        ("x.rank()", {}, "depends on the other rows"),
        ("arm.astype(str).astype('category').cat.codes", {}, "depends on the other rows"),
        ("bs(x, df=4)", {"x": 99.0}, "outside the range"),
        ("x", {"x": "1,5"}, "'x' holds numbers stored as text"),
    ],
)
def test_new_rows_that_the_model_cannot_take(long, term, change, message):
    design = lv.GLLAMM.from_formula(f"z ~ {term}", long)._design
    with pytest.raises(ValueError, match=message):
        design.for_data(long[:3].assign(**change))


def test_rows_that_were_not_fitted_keep_their_place(wide):
    wide = wide.astype({"y1": float, "y2": float}).set_axis([f"s{k}" for k in range(len(wide))])
    wide.loc["s1", ["y1", "y2"]] = wide.loc["s3", "x"] = np.nan
    wide.loc["s2", "w"] = 0
    design = lv.FactorModel.from_formula(
        "y1 + y2 ~ x", wide, factors=1, family="binomial", freq_weights="w"
    )._design
    assert list(design.groupings[0].labels[:2]) == ["s0", "s4"]
    scored = design.for_data()
    assert list(scored.groupings[0].labels[:4]) == ["s0", "s1", "s2", "s4"]
    assert list(scored.used) == list(design.placed)
    assert list(scored.problem.sections[0].unit[:3]) == [0, 2, 3]
    assert scored.problem.levels[0].weight is None
    assert list(design.for_data(responses=False).sources[0].rows[:4]) == [0, 1, 2, 4]


@pytest.mark.parametrize("term, left_out", [("arm", [0]), ("x.rank()", [0, 1])])
def test_unfitted_rows_that_the_model_cannot_take_stay_out(long, term, left_out):
    long.loc[[0, 1], "w"] = 0
    long.loc[0, "arm"] = "herbal"
    design = lv.GLLAMM.from_formula(f"z ~ {term}", long, freq_weights="w")._design
    assert list(np.setdiff1d(long.index, design.for_data().used)) == left_out


def test_new_clusters_keep_inner_weights_and_the_fitted_categories(long):
    design = lv.GLLAMM.from_formula(
        "grade ~ x + (1 | school/seat)", long, family="ordinal", item="item",
        freq_weights={None: "w", "school:seat": "pw"},
    )._design  # fmt: skip
    rows = long[:3].assign(school=99, item="b", grade=[4, np.nan, 2], w=[2, 1, 0])
    new = design.for_data(rows)
    (section,) = new.problem.sections
    assert (list(section.y), list(section.frequency), new.sources[0].response) == ([2], [2], 1)
    assert list(new.groupings[1].labels) == [(99, 0)]
    assert list(new.problem.levels[1].frequency) == [long.pw[0]]


def test_without_groups_each_choice_set_is_its_own_cluster(offers):
    design = lv.GLLAMM.from_formula(
        "bought ~ price + (0 + price | person)", offers, family="choice", choice_set="trip"
    )._design
    new = design.for_data(offers[["trip", "price"]], responses=False, groups=False)
    assert new.problem.levels[0].size == 30
    for source in new.sources:
        assert np.ptp(offers.trip.to_numpy()[source.rows], axis=1).max() == 0


def test_trials_default_to_one_where_only_covariates_are_given(long):
    design = lv.GLLAMM.from_formula("y ~ x", long, family="binomial", trials="w")._design
    known, unknown = (
        design.for_data(long[names], responses=False) for names in (["x", "w"], ["x"])
    )
    assert list(known.problem.sections[0].trials) == list(long.w)
    assert unknown.problem.sections[0].trials is None
