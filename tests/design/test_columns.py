"""Design columns against patsy's own."""

import numpy as np
import pandas as pd
import patsy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from split_designs import split_by_levels
from statsmodels.tools.sm_exceptions import SpecificationWarning

import lvmodels as lv

FACTORS = [
    "x",
    "dose",
    "arm",
    "flag",
    "C(dose, Sum)",
    "C(site, Treatment(reference=2))",
    "center(x)",
    "I(dose - dose.mean())",
    "bs(u, df=3)",
    "np.log(u)",
]


def frame(size):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "y": rng.normal(size=size),
            "x": rng.normal(size=size),
            "u": rng.uniform(1, 2, size),
            "dose": rng.integers(0, 3, size),
            "site": rng.integers(1, 11, size),
            "arm": rng.choice(["b", "a", "c"], size),
            "flag": rng.random(size) < 0.5,
        }
    )


def fixed_design(model):
    """The matrix that the engine would multiply by the fixed effects."""
    design = model._design
    names = [design.problem.structure.names[k] for own in design.terms.values() for k in own]
    matrix = np.zeros((len(design.index), len(names)))
    for section, source in zip(design.problem.sections, design.sources, strict=True):
        values = section.predictors[0].design
        values = values if section.row is None else values[section.row]
        for column, parameter in zip(section.terms.column, section.terms.parameter, strict=True):
            if column < values.shape[1]:
                matrix[source.rows, parameter] += values[:, column]
    return pd.DataFrame(matrix, columns=names)


@pytest.mark.filterwarnings("ignore:Left out")
@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    terms=st.lists(
        st.lists(st.sampled_from(FACTORS), min_size=1, max_size=2, unique=True),
        min_size=1,
        max_size=3,
    ),
    intercept=st.sampled_from(["0", "1"]),
    size=st.sampled_from([200, 3000]),
    item=st.sampled_from([None, "arm"]),
)
def test_columns_are_patsys_less_the_aliased(terms, intercept, size, item):
    data = frame(size)
    right = " + ".join([intercept, *map(":".join, terms)])
    model = lv.GLLAMM.from_formula(f"y ~ {right}", data, item=item)
    theirs, ours = patsy.dmatrix(right, data, return_type="dataframe"), fixed_design(model)
    assert list(ours) == [name for name in theirs if name not in model._design.aliased]
    np.testing.assert_allclose(ours, theirs[list(ours)], atol=1e-12)
    np.testing.assert_allclose(model._design.exog, ours, atol=1e-12)
    assert ours.shape[1] == np.linalg.matrix_rank(ours) == np.linalg.matrix_rank(theirs)


def test_repeated_covariates_are_stored_once():
    (section,) = lv.GLLAMM.from_formula("y ~ arm * dose", frame(9000))._design.problem.sections
    assert section.predictors[0].design.shape == (9, 6)


def test_a_large_design_is_split_so_that_dummies_are_not_stored():
    data = frame(500)
    whole = lv.GLLAMM.from_formula("y ~ 0 + C(site) + x", data)
    split = split_by_levels(whole)
    assert [one.predictors[0].design.shape[1] for one in split._design.problem.sections] == [2] * 10
    pd.testing.assert_frame_equal(fixed_design(split), fixed_design(whole))


@pytest.mark.parametrize("size", [50, 5000])
@pytest.mark.parametrize("shift, unit", [(0, 1), (1e9, 1), (0, 1e-9), (0, 1e9)])
def test_aliasing_does_not_depend_on_units(size, shift, unit):
    data = frame(size).assign(x=lambda d: d.x * unit + shift)
    assert lv.GLLAMM.from_formula("y ~ x + u", data)._design.aliased == ()
    with pytest.warns(SpecificationWarning, match="'twice'") as caught:
        model = lv.GLLAMM.from_formula("y ~ x + twice + u", data.assign(twice=2 * data.x + unit))
    assert list(model.param_table.index) == ["Intercept", "x", "u", "sigma"]
    assert caught[0].filename == __file__


def test_a_column_that_differs_in_one_row_of_many_is_kept():
    data = frame(9000).assign(near=lambda d: d.x + (d.index == 4321))
    assert lv.GLLAMM.from_formula("y ~ x + near", data)._design.aliased == ()


@pytest.mark.parametrize(
    "formula, options, aliased",
    [
        ("grade ~ 0 + arm", {}, ("arm[placebo]",)),
        ("grade ~ x + age", {"thresholds": "x"}, ("x",)),
        ("grade ~ item + x", {"item": "item"}, ("item[T.b]", "item[T.c]")),
        ("grade ~ x", {"scale": "0 + item"}, ("scale[item[c]]",)),
    ],
)
def test_cuts_and_baselines_hide_a_constant(long, formula, options, aliased):
    with pytest.warns(SpecificationWarning):
        model = lv.GLLAMM.from_formula(formula, long, family="ordinal", **options)
    assert model._design.aliased == aliased


def test_a_covariate_is_aliased_only_for_the_item_that_lacks_its_contrast(wide):
    wide = wide.assign(old=wide.x > 0, y2=wide.y2.where(wide.x > 0))
    with pytest.warns(SpecificationWarning):
        model = lv.FactorModel.from_formula(
            "y1 + y2 + y3 ~ old", wide, factors=1, family="binomial"
        )
    assert model._design.aliased == ("y2:old[T.True]",)


def test_what_is_constant_in_a_choice_set_is_left_out(offers):
    with pytest.warns(SpecificationWarning, match="'person'"):
        model = lv.GLLAMM.from_formula(
            "bought ~ price + person + (price | person)", offers, family="choice", choice_set="trip"
        )
    assert list(model.param_table.index) == ["price", "sd[person:price]"]


def test_a_factor_with_one_level_is_left_out_by_name(long):
    with pytest.warns(SpecificationWarning, match="'arm'"):
        model = lv.GLLAMM.from_formula("z ~ arm + x", long, subset=long.arm == "drug")
    assert list(model.param_table.index) == ["Intercept", "x", "sigma"]
