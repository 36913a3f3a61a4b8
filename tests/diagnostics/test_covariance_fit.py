import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lvmodels as lv

LAVAAN = json.loads((Path(__file__).parents[1] / "reference" / "lavaan_fit.json").read_text())
ITEMS = [f"x{number}" for number in range(1, 10)]
FACTORS = {"visual": ITEMS[:3], "textual": ITEMS[3:6], "speed": ITEMS[6:]}
MIMIC = "visual + textual + speed ~ sex + age"


def pupils(gaps=False):
    data = pd.DataFrame(LAVAAN["pupils"], columns=[*ITEMS, "sex", "age"])
    for number in range(9 * gaps):
        data.iloc[number :: number + 4, number] = np.nan
    return data


def gof(data, formula="~ 1", **options):
    options = {"items": ITEMS, "factors": FACTORS, "family": "gaussian"} | options
    return lv.FactorModel.from_formula(formula, data, **options).fit().gof()


def figures(fit):
    return [
        fit.g2,
        fit.df,
        fit.pvalue,
        fit.rmsea,
        *fit.rmsea_conf_int(),
        fit.cfi,
        fit.tli,
        fit.srmr,
    ]


@pytest.mark.parametrize("case", ["complete", "gaps", "mimic", "mimic_gaps"])
def test_against_lavaan(case):
    fit = gof(pupils("gaps" in case), structural=MIMIC if "mimic" in case else None)
    compared = 8 if "mimic" in case else 9  # lavaan's SRMR counts the covariates as variables
    assert figures(fit)[:compared] == pytest.approx([*LAVAAN[case].values()][:compared], rel=2e-4)
    assert f"CFI {LAVAAN[case]['cfi']:.3f}" in str(fit)
    assert ("missing at random" in fit.notes[0]) == ("gaps" in case)


def test_units_order_offsets_and_frequencies_change_nothing():
    data = pupils(gaps=True).assign(count=lambda d: d.index % 3)
    expected = gof(data.loc[data.index.repeat(data["count"])], "~ sex", structural="speed ~ age")
    data = data.sample(frac=1, random_state=0).assign(
        age=lambda d: 12 * d.age - 150, x1=lambda d: 1e6 + 1e3 * d.x1, shift=np.sin(range(301))
    )
    data["x2"] += data["shift"]
    options = {"structural": "speed ~ age", "freq_weights": "count", "offset": {"x2": "shift"}}
    assert figures(gof(data, "~ sex", **options)) == pytest.approx(figures(expected), rel=1e-3)


def test_rotation_is_not_counted_in_the_degrees_of_freedom():
    assert gof(pupils(), factors=3).df == ((9 - 3) ** 2 - (9 + 3)) / 2


def test_a_pair_that_nobody_answered_is_not_tested():
    data = pupils()
    data.loc[:150, "x1"] = data.loc[151:, "x9"] = np.nan
    fit = gof(data)
    assert fit.df == 23
    assert fit.residuals.isna().sum().sum() == 2
    assert np.isfinite(fit.srmr)


def test_three_items_leave_nothing_to_test():
    fit = gof(pupils(), items=ITEMS[3:6], factors=1)
    assert (fit.g2, fit.df, fit.srmr) == pytest.approx((0, 0, 0), abs=1e-3)
    assert np.isnan(fit.pvalue)
    assert "nothing is tested" in fit.notes[0]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"scale": "sex"}, "scale="),
        ({"items": ITEMS[3:6], "factors": {"f": ITEMS[3:6]}, "mass_points": 2}, "mixture"),
        ({"factors": 1, "subset": np.arange(301) < 9}, "too few"),
    ],
)
def test_refusals_give_their_reason(options, reason):
    with pytest.raises(ValueError, match=reason):
        gof(pupils(), **options)


def test_long_data_are_refused():
    with pytest.raises(ValueError, match="needs a FactorModel"):
        lv.GLLAMM.from_formula("x1 ~ sex + (1 | age)", pupils()).fit().gof()
