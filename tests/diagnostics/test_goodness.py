import json
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

import lvmodels as lv
from lvmodels.diagnostics.goodness import GoodnessOfFit

MIRT = json.loads((Path(__file__).parents[1] / "reference/mirt_m2.json").read_text())


def agrees_with_its_table(fit):
    table = fit.table
    seen = table[table.observed > 0]
    assert len(table) == fit.cells
    assert table.expected.sum() == pytest.approx(table.observed.sum(), rel=1e-5)
    assert fit.g2 == pytest.approx(
        2 * seen.observed @ np.log(seen.observed / seen.expected), abs=0.02
    )
    assert fit.pearson == pytest.approx((table.residual**2).sum(), rel=1e-3)


@pytest.mark.parametrize(
    "case, data, options",
    [
        ("lsat7_2pl", "lsat7", {"family": "binomial"}),
        (
            "lsat7_rasch",
            "lsat7",
            {"family": "binomial", "constraints": " = ".join(f"loading[F,{k}]" for k in "abcde")},
        ),
        ("science_graded", "science", {"family": "ordinal"}),
    ],
)
def test_statistics_agree_with_mirt(case, data, options):
    items = list("abcde"[: len(MIRT[data][0]) - 1])
    frame, expected = pd.DataFrame(MIRT[data], columns=[*items, "n"]), MIRT[case]
    results = lv.FactorModel.from_formula(
        "~ 1", frame, items=items, factors={"F": items}, freq_weights="n", **options
    ).fit()
    fit = results.gof()
    assert (fit.df, fit.m2_df) == (expected["df"], expected["m2_df"])
    assert (fit.g2, fit.m2) == pytest.approx((expected["g2"], expected["m2"]), abs=0.005)
    # mirt divides by N - 1 in the estimate, but by N in its interval.
    limits = np.array(fit.rmsea_conf_int()) * np.sqrt(1 - 1 / results.nobs)
    assert (fit.rmsea, *limits) == pytest.approx(
        (expected["rmsea"], expected["rmsea_low"], expected["rmsea_high"]), abs=2e-5
    )
    assert fit.pvalue == pytest.approx(stats.chi2.sf(fit.g2, fit.df))
    assert fit.sparse == (data == "science") == ("unreliable" in str(fit))
    agrees_with_its_table(fit)


def test_the_table_lists_patterns_in_order(fsp, flu):
    table = fsp.gof().table
    pd.testing.assert_frame_equal(table.iloc[:, :4], flu.iloc[:, :4], check_dtype=False)
    assert list(table.observed) == list(flu["count"])
    moments = fsp.latent_moments()
    nobody = stats.multivariate_normal(cov=moments.corr, seed=0).cdf(-moments.thresholds)
    assert table.expected[0] == pytest.approx(263 * nobody, abs=0.02)


def test_long_data_give_what_wide_data_do(frailty, flu_long):
    wide = frailty(constraints="loading[f,y2] = loading[f,y3] = loading[f,y4] = 1").fit().gof()
    long = (
        lv.GLLAMM.from_formula("y ~ outbreak + (1 | id)", flu_long, family="binomial").fit().gof()
    )
    for name in "g2", "pearson", "df", "m2", "m2_df", "rmsea":
        assert getattr(long, name) == pytest.approx(getattr(wide, name), rel=1e-3)
    pd.testing.assert_frame_equal(
        long.table.sort_values(["y1", "y2", "y3", "y4"], ignore_index=True), wide.table, atol=0.01
    )


def test_rows_that_cannot_be_told_apart_count_as_their_total(flu_long):
    rows = lv.GLLAMM.from_formula("y ~ 1 + (1 | id)", flu_long, family="binomial").fit().gof()
    totals = flu_long.groupby("id", as_index=False).y.sum()
    counts = lv.GLLAMM.from_formula("y ~ 1 + (1 | id)", totals, family="binomial", trials=4).fit()
    assert (rows.g2, rows.df) == pytest.approx((counts.gof().g2, 2), abs=1e-3)
    assert list(rows.table.expected) == pytest.approx(list(counts.gof().table.expected), rel=1e-3)
    with pytest.raises(ValueError, match="item="):
        _ = rows.m2


def test_three_levels():
    rng = np.random.default_rng(1)
    data = pd.MultiIndex.from_product([range(400), range(2), range(2)], names=["pair", "twin", "t"])
    data = data.to_frame(index=False)
    eta = rng.normal(size=400).repeat(4) + 1.5 * rng.normal(size=800).repeat(2) + data.t
    data["y"] = eta + rng.logistic(size=1600) > 0
    fit = lv.GLLAMM.from_formula("y ~ t + (1 | pair/twin)", data, family="binomial").fit().gof()
    assert (fit.cells, fit.df) == (10, 5)  # unordered pairs of four patterns
    agrees_with_its_table(fit)
    assert "2 levels" in str(fit)


def m2_from_the_table(results, items, features, by=None):
    """The definition, with every moment summed over the full table and differences for slopes."""
    design, fit = results._estimate.model_design, results._estimate.maximum
    table = results.gof().table
    margins = [one(table[item]) for item in items for one in features]
    margins += [table[one] * table[other] for one, other in combinations(items, 2)]
    margins = np.array([own.astype(float).fillna(0) for own in margins])
    if by:
        margins = np.concatenate(
            [margins * (table[by] == k).to_numpy() for k in table[by].unique()]
        )
    covariance = 0
    for rows in table.groupby(table.get("stratum", np.zeros(len(table)))).indices.values():
        counts, own = table.expected.to_numpy()[rows], margins[:, rows]
        covariance += counts.sum() * np.cov(own, aweights=counts, ddof=0)

    def expected(change):
        moved = replace(fit, values=fit.values + 1e-4 * change)
        return margins @ GoodnessOfFit(design, moved, 0).table.expected

    slopes = np.array([expected(change) - expected(-change) for change in fit.jacobian.T])
    free = linalg.null_space(slopes)
    residual = free.T @ margins @ (table.observed - table.expected)
    return residual @ np.linalg.solve(free.T @ covariance @ free, residual), len(residual)


def with_gaps(data):
    return data.assign(a=data.a.mask(data.index % 5 == 0), c=data.c.mask(data.index % 7 == 0))


BINARY = [lambda y: y]
ONE_FACTOR = {"factors": {"F": "a + b + c + d"}, "family": "binomial"}


@pytest.mark.parametrize(
    "build, features, by",
    [
        pytest.param(
            lambda draw: lv.FactorModel.from_formula(
                "a+b+c+d ~ g", with_gaps(draw()), **ONE_FACTOR
            ),
            BINARY,
            "g",
            id="groups and missing answers",
        ),
        pytest.param(
            lambda draw: lv.FactorModel.from_formula(
                "a+b+c+d ~ 1", with_gaps(draw(size=100)), structural="F ~ x", **ONE_FACTOR
            ),
            BINARY,
            None,
            id="a continuous covariate",
        ),
        pytest.param(
            lambda draw: lv.BinomialFactorModel.from_formula(
                "a+b+c+d ~ 1", draw(trials=3), factors=1, trials=3
            ),
            [lambda y: y, lambda y: y**2],
            None,
            id="trials and unique factors",
        ),
        pytest.param(
            lambda draw: lv.LatentClassModel.from_formula(
                "a+b+c+d ~ 1", draw(), classes=2, membership="g", family="binomial"
            ),
            BINARY,
            "g",
            id="classes",
        ),
    ],
)
def test_m2_is_what_the_full_table_gives(survey, build, features, by):
    results = build(survey).fit(starts=1)
    fit = results.gof()
    agrees_with_its_table(fit)
    assert (fit.m2, fit.m2_df) == pytest.approx(
        m2_from_the_table(results, list("abcd"), features, by), rel=2e-3
    )


def test_m2_of_two_nominal_items_is_pearsons_statistic(survey):
    data = survey(items=2, top=2)
    fit = lv.LatentClassModel.from_formula("a + b ~ 1", data, classes=1, family="multinomial").fit()
    expected = stats.chi2_contingency(pd.crosstab(data.a, data.b))
    assert (fit.gof().m2, fit.gof().pearson) == pytest.approx((expected[0],) * 2)
    assert fit.gof().m2_df == fit.gof().df == 4


def test_strata_and_categories_keep_their_labels(survey):
    data = with_gaps(survey()).assign(b=lambda d: d.b.map({0: "no", 1: "yes"}))
    fit = lv.FactorModel.from_formula("a+b+c+d ~ g", data, **ONE_FACTOR).fit().gof()
    table = fit.table
    assert list(table) == ["stratum", "g", *"abcd", "observed", "expected", "residual"]
    assert fit.df == 2 * (15 + 7 + 7 + 3) - 12
    row = table.query("g == 1 and a.isna() and b == 'yes' and c == 1 and d == 0")
    assert row.observed.item() == len(
        data.query("g == 1 and a.isna() and b == 'yes' and c == 1 and d == 0")
    )
    assert "completely at random" in str(fit)


def test_forty_items_have_m2_but_no_table():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(1500, 1)) + rng.logistic(size=(1500, 40)) > 0).add_prefix(
        "y"
    )
    model = lv.FactorModel.from_formula("~ 1", data, items=list(data), factors=1, family="binomial")
    fit = model.fit().gof()
    assert (fit.df, fit.m2_df, fit.sparse) == (2**40 - 81, 740, True)
    assert 0.01 < fit.m2_pvalue < 0.99
    with pytest.raises(ValueError, match="too many to list.*m2"):
        _ = fit.table


def test_only_identified_parameters_use_degrees_of_freedom(normal_model):
    with pytest.warns(lv.IdentificationWarning):
        fit = normal_model("probit").fit().gof()
    assert (fit.g2, fit.df, fit.m2_df) == pytest.approx((6.256, 9, 4), abs=0.01)


def test_refusals_give_their_reason(frailty, flu, flu_long):
    with pytest.raises(ValueError, match="poisson response has no finite list"):
        lv.GLLAMM.from_formula("y ~ outbreak", flu_long, family="poisson").fit().gof()
    with pytest.raises(ValueError, match="sampling_weights"):
        frailty(freq_weights=None, sampling_weights="count").fit(cov_type="nonrobust").gof()
    results = frailty().fit()
    results.remove_data()
    with pytest.raises(ValueError, match="remove_data"):
        results.gof()
