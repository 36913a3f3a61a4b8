"""Which parameters a model has, their names, and which are fixed."""

import numpy as np
import pytest

import lvmodels as lv
from lvmodels.families import Range

ITEMS = "y1 + y2 + y3 + y4 + y5 + y6 ~ 1"
TWO = {"f": "y1 + y2 + y3", "g": "y4 + y5 + y6"}


def factor_model(wide, **options):
    return lv.FactorModel.from_formula(
        ITEMS, wide, **{"factors": TWO, "family": "binomial"} | options
    )


def fixed(model):
    return model.param_table.value.dropna().to_dict()


def named(model, kind):
    return list(model.param_table.query("kind == @kind").index)


@pytest.mark.parametrize(
    "constraints, anchored",
    [
        (None, ["sd[f]", "sd[g]"]),
        ("loading[f,y1] = -1", ["sd[g]"]),
        ("loading[f,y1] = 0, corr[g, f] = 0.3", ["sd[f]", "sd[g]"]),
        ("loading[f,y1] = loading[f,y2] = loading[f,y3]", ["sd[f]", "sd[g]"]),
        ("loading[f,y1] + loading[f,y2] + loading[f,y3] = 3", ["sd[g]"]),
        ("loading[f,y1] = loading[g,y4], loading[f,y2] = loading[g,y5]", ["sd[f]"]),
        ("loading[g,y4] = 1e-3, sd[f] = sd[g]", []),
        (["sd[f] = 2", "sd[g] = 0"], []),
        ("loading[f,y1] = 1, loading[g,y4] = 0, loading[g,y5] = 1, loading[g,y6] = 2", []),
    ],
)
def test_auto_fixes_only_the_scales_that_constraints_leave_open(wide, constraints, anchored):
    table = factor_model(wide, constraints=constraints).param_table
    assert list(table.index[table.reason.str.contains("auto")]) == anchored
    assert (table.value[anchored] == 1).all()


def test_identify_by_factor(wide):
    assert fixed(factor_model(wide, identify={"g": "first"})) == {"loading[g,y4]": 1, "sd[f]": 1}
    assert fixed(factor_model(wide, identify=None)) == {}


@pytest.mark.parametrize(
    "options, anchor",
    [({}, "sd[h]"), ({"identify": "first"}, "path[f,h]"), ({"mass_points": 2}, "path[f,h]")],
)
def test_a_second_order_factor_gets_a_scale(wide, options, anchor):
    model = factor_model(wide, factors=TWO | {"h": None}, structural="f + g ~ h", **options)
    assert len(fixed(model)) == 3 and fixed(model)[anchor] == 1
    assert named(model, "corr") == []


def test_constrain_keeps_every_restriction_and_shares_the_data(wide):
    model = factor_model(wide, constraints="loading[g,y4] = loading[g,y5]")
    narrower = model.constrain("loading[f,y1] = 1").constrain({"loading[g,y5]": 2})
    assert fixed(narrower) == {
        "loading[f,y1]": 1, "loading[g,y4]": 2, "loading[g,y5]": 2, "sd[f]": 1, "sd[g]": 1,
    }  # fmt: skip
    assert narrower._design.problem.sections is model._design.problem.sections
    assert fixed(model) == {"sd[f]": 1, "sd[g]": 1}


def test_an_automatic_anchor_gives_way_to_a_value_for_the_same_sd(wide):
    assert fixed(factor_model(wide).constrain("sd[f] = 2")) == {"sd[f]": 2, "sd[g]": 1}


def test_constraints_read_names_with_commas_and_operators(long):
    long["band"] = long.arm.map({"control": "(0, 1]", "drug": "a = b", "placebo": "c-d, e"})
    model = lv.GLLAMM.from_formula(
        "z ~ 0 + band + I(x - 1) + x:age", long,
        constraints="band[(0, 1]] = 2 * (band[a = b] - 1), band[c-d, e] = I(x - 1) = x:age = -1e-2",
    )  # fmt: skip
    restrictions = model._design.problem.structure.restrictions
    assert len(restrictions.free) == 2
    np.testing.assert_allclose(
        restrictions.matrix @ [4, 3, -0.01, -0.01, -0.01, 9], restrictions.constants
    )


@pytest.mark.parametrize(
    "terms, options, pairs",
    [
        ("(x | person)", {}, ["person:Intercept,person:x"]),
        ("(x || person)", {}, []),
        ("(1 | person) + (0 + x | person) - 1", {}, []),
        ("1", {"groups": "person", "re_formula": "~ x"}, ["person:Intercept,person:x"]),
        ("(x | person)", {"correlated": False}, []),
        ("(1 | person)", {"latent": [lv.Latent(k, "person", f"0 + {k}") for k in "xw"]}, ["x,w"]),
        (
            "(1 | person)",
            {
                "latent": [lv.Latent("f", "person", "0 + x")],
                "correlated": [("f", "person:Intercept")],
            },
            ["person:Intercept,f"],
        ),
        ("(x | person)", {"structural": "person:x ~ person:Intercept + age"}, []),
    ],
)
def test_which_variables_are_correlated(long, terms, options, pairs):
    model = lv.GLLAMM.from_formula(f"z ~ {terms}", long, **options)
    assert named(model, "corr") == [f"corr[{pair}]" for pair in pairs]


@pytest.mark.parametrize(
    "right, paths",
    [
        ("C(seat)", ["C(seat)[T.1]", "C(seat)[T.2]"]),
        ("1 + age", ["Intercept", "age"]),
        ("age - 1", ["age"]),
        ("0 + C(seat)", ["C(seat)[0]", "C(seat)[1]", "C(seat)[2]"]),
    ],
)
def test_a_latent_mean_only_where_it_is_written(long, right, paths):
    model = lv.GLLAMM.from_formula(
        "z ~ 0", long, latent=[lv.Latent("f", "person")], structural=f"f ~ {right}"
    )
    assert named(model, "path") == [f"path[f,{name}]" for name in paths]


def test_names_on_wide_data(wide):
    model = lv.FactorModel.from_formula(
        "Q('a b') + grade + y1 ~ x", wide.rename(columns={"z": "a b"}).astype({"grade": float}),
        factors={"f": "Q('a b') + grade + y1"},
        family={"a b": "gaussian", "grade": "ordinal", "y1": "multinomial"},
    )  # fmt: skip
    assert list(model.param_table.index) == [
        "a b:Intercept", "a b:x", "grade:x", "y1[1]:Intercept", "y1[1]:x",
        "cut[grade,1|2]", "cut[grade,2|4]",
        "loading[f,a b]", "loading[f,grade]", "loading[f,y1[1]]", "sd[f]", "sigma[a b]",
    ]  # fmt: skip
    assert model._design.terms == {"Intercept": [0, 3], "x": [1, 2, 4]}


def test_exploratory_factors_of_another_number(wide):
    one = factor_model(wide, factors=1)._design
    assert one.problem.structure.exploratory is None
    structure = one.respecify(exploratory=3).problem.structure
    assert structure.names[structure.exploratory[4, 2]] == "loading[F3,y5]"
    assert structure.exploratory.shape == (6, 3) and not structure.correlations


def test_two_discrete_levels_name_their_grouping(long):
    model = lv.GLLAMM.from_formula(
        "z ~ (1 | school) + (1 | person)", long, mass_points={"school": 2, "person": 2}
    )
    assert named(model, "member") == ["member[school,2]:Intercept", "member[person,2]:Intercept"]


@pytest.mark.parametrize("trials, cautions", [(1, 1), (2, 0)])
def test_unique_factors_need_more_than_one_trial(wide, trials, cautions):
    model = lv.BinomialFactorModel.from_formula(ITEMS, wide, factors=1, trials=trials)
    assert ["one trial" in caution for caution in model._design.cautions] == [True] * cautions


def test_parameters_know_their_owners_and_ranges(wide):
    model = lv.FactorModel.from_formula(
        "z + grade + y1 + y2 ~ x", wide.astype({"grade": float}),
        factors={"f": "z + grade", "g": "y1 + y2"}, structural="g ~ f",
        family={"z": "gaussian", "grade": "ordinal", "y1": "multinomial", "y2": "binomial"},
    )  # fmt: skip
    of = {one.name: one for one in model._design.problem.structure.parameters}
    owners = {name: (one.responses, one.item, one.variables) for name, one in of.items()}
    assert owners["y1[1]:x"] == ((2,), "y1[1]", ())
    assert owners["cut[grade,1|2]"] == ((1,), "grade", ())
    assert owners["loading[g,y2]"] == ((3,), "y2", (1,))
    assert owners["path[g,f]"] == ((), "", (1, 0))
    assert owners["sigma[z]"] == ((0,), "z", ())
    assert (of["z:x"].column, of["z:x"].intercept, of["z:Intercept"].intercept) == (
        "x",
        False,
        True,
    )
    positive = [name for name, one in of.items() if one.range is Range.POSITIVE]
    assert positive == ["sd[f]", "sd[g]", "sigma[z]"]

    model = lv.LatentClassModel.from_formula("y1 + y2 ~ 1", wide, classes=2, family="binomial")
    classes = [one.latent_class for one in model._design.problem.structure.parameters]
    assert classes == [0, 0, 1, 1, 1]
