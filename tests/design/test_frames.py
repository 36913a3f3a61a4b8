"""Frames as people have them give the same model as a clean one."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.tools.sm_exceptions import SpecificationWarning

import lvmodels as lv

FORMULA = "y ~ center(x) + arm + C(seat) + (1 | person)"


def build(data, formula=FORMULA, **options):
    return lv.GLLAMM.from_formula(formula, data, family="binomial", **options)


def with_empty_rows(frame):
    return frame.reindex(range(-2, len(frame) + 2))


def days(frame):
    return pd.Timestamp("2020-01-01", tz="Europe/Rome") + pd.to_timedelta(frame.person, "D")


def polars(frame):
    pl = pytest.importorskip("polars")
    return pl.from_pandas(frame[::-1]).with_columns(pl.col("arm").cast(pl.Categorical))


RECODINGS = {
    "shuffled": lambda d: d.sample(frac=1, random_state=0),
    "duplicated index": lambda d: d.set_axis([7] * len(d)),
    "groups in the index": lambda d: d.set_index(["person", "item"]),
    "booleans": lambda d: d.assign(y=d.y == 1),
    "text response": lambda d: d.assign(y=d.y.map({0: "no", 1: "yes"})),
    "labelled response": lambda d: d.assign(
        y=pd.Categorical.from_codes(d.y * 2, ["well", "?", "ill"])
    ),
    "text groups": lambda d: d.assign(person="Zoë " + d.person.astype(str)),
    "date groups": lambda d: d.assign(person=days(d)),
    "day groups": lambda d: d.assign(person=days(d).dt.date),
    "huge labels": lambda d: with_empty_rows(d.assign(person=d.person + 2**60).convert_dtypes()),
    "unused levels": lambda d: d.assign(
        arm=pd.Categorical(d.arm, ["", "a", "control", "drug", "placebo"])
    ),
    "objects": lambda d: with_empty_rows(d.assign(y=d.y == 1).astype(object)),
    "nullable": lambda d: with_empty_rows(d.assign(y=d.y == 1).convert_dtypes()),
    "arrow": lambda d: with_empty_rows(
        d.assign(y=d.y == 1).convert_dtypes(dtype_backend="pyarrow")
    ),
    "blank text": lambda d: pd.concat([d, d[:2].assign(arm=["", " "])]),
    "a level only in dropped rows": lambda d: pd.concat([d, d[:1].assign(arm="aaa", x=np.nan)]),
    "a column named C": lambda d: d.assign(C=1, center=2),
    "dict": lambda d: d.to_dict("list"),
    "polars": polars,
}


@pytest.mark.parametrize("recode", RECODINGS.values(), ids=RECODINGS)
def test_the_form_of_the_frame_does_not_matter(long, point, recode):
    clean, model = build(long), build(recode(long))
    assert list(model.param_table.index) == list(clean.param_table.index)
    assert model.loglike(point(model)) == pytest.approx(clean.loglike(point(clean)))
    design = model._design
    restored = type(model)(design.from_plain(design.to_plain()))
    assert restored.loglike(point(model)) == pytest.approx(clean.loglike(point(clean)))
    assert restored._design.groupings[0].labels.equals(design.groupings[0].labels)
    again = build(design.frame)
    assert again.loglike(point(model)) == pytest.approx(clean.loglike(point(clean)))


@pytest.mark.parametrize(
    "name, term", [("dose (mg)", "Q('dose (mg)')"), ("µg", "I(µg)"), ("a.b", "a.b"), (3, "Q(3)")]
)
def test_unusual_column_names(long, name, term):
    renamed = long.rename(columns={"x": name, "person": "person id"})
    model = build(renamed, f"y ~ 0 + {term}", groups="person id")
    np.testing.assert_array_equal(model._design.exog.iloc[:, 0], long.x)
    assert model.param_table.index[-1] == "sd[person id:Intercept]"


def test_the_users_frame_is_neither_changed_nor_shared(long, point):
    before = long.copy(deep=True)
    model = build(long, freq_weights="w", offset="z")
    pd.testing.assert_frame_equal(long, before)
    expected = build(before, freq_weights="w", offset="z").loglike(point(model))
    long.loc[:, ["x", "z"]] = 0.0
    long.loc[:, ["y", "w", "person"]] = 1
    assert model.loglike(point(model)) == expected


def test_one_mask_serves_every_column_and_counts_each_row_once(long):
    long = long.astype(dict.fromkeys(("y", "w", "person", "pw"), float))
    for row, name in enumerate(["x", "person", "pw", "z", "w", "y"]):
        long.loc[row, name] = long.loc[0, name] = np.nan
    design = build(long, offset="z", trials="w", freq_weights={"person": "pw"})._design
    assert {reason: list(rows) for reason, rows in design.dropped.items()} == {
        "missing x": [0], "missing person": [1], "missing pw": [2], "missing z": [3],
        "missing w": [4], "missing response": [5],
    }  # fmt: skip
    assert list(design.used) == list(range(6, len(long)))


@pytest.mark.parametrize(
    "subset",
    [
        lambda d: d.x > 0,
        lambda d: (d.x > 0)[::-1],
        lambda d: list(d.x > 0),
        lambda d: d.index[d.x > 0],
    ],
)
def test_subset_applies_to_arrays_and_the_callers_variables(long, point, subset):
    long.index = long.index[::-1] + 100
    outside = long.z.to_numpy()  # noqa: F841
    model = lv.GLLAMM.from_formula(
        "y ~ outside", long, family="binomial", subset=subset(long),
        groups=long.person.to_numpy(), offset=long.age.sort_index(), trials=list(long.w),
    )  # fmt: skip
    plain = build(long[long.x > 0], "y ~ z + (1 | person)", offset="age", trials="w")
    assert model.loglike(point(model)) == pytest.approx(plain.loglike(point(plain)))
    assert model._design.column("count").equals(long["count"][long.x > 0])


def test_an_item_that_everyone_passes_takes_the_others_answers(wide):
    answers = wide[["y1", "y2"]].astype(str).replace({"0": "no", "1": "yes"}).assign(y3="yes")
    design = lv.FactorModel.from_formula(
        "y1 + y2 + y3 ~ 1", answers, factors=1, family="binomial"
    )._design
    assert [response.event for response in design.responses] == ["yes"] * 3
    assert design.problem.sections[2].y.all()


def test_ordered_categories_keep_their_order(long):
    long["grade"] = pd.Categorical.from_codes(
        long.grade, ["x", "low", "mid", "y", "high"], ordered=True
    )
    model = lv.GLLAMM.from_formula("grade ~ 1", long, family="ordinal")
    assert list(model.param_table.index) == ["cut[low|mid]", "cut[mid|high]"]


def test_group_labels_that_differ_in_case_stay_apart_with_a_warning(long):
    long["person"] = long.person.map(dict(enumerate("abcdefghijkA")))
    with pytest.warns(SpecificationWarning, match="'A', 'a'"):
        assert build(long)._design.problem.levels[0].size == 12


def test_a_choice_set_goes_with_its_chosen_row(offers):
    offers.loc[(offers.trip == 4) & (offers.bought == 1), "price"] = np.nan
    design = lv.GLLAMM.from_formula(
        "bought ~ price", offers, family="choice", choice_set="trip"
    )._design
    assert list(design.used) == list(np.flatnonzero(offers.trip != 4))
    assert design.problem.levels[0].size == 29
