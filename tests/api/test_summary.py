import csv
import io
import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from statsmodels.iolib.summary2 import summary_col
from statsmodels.iolib.table import SimpleTable

import lvmodels as lv
from lvmodels.display.tables import Report, Table, number

AWKWARD = ["<b>&amp;", "=1+1", "@a", "-b", "+c", 'a, "b"', r"\input{x}_%$#^~", "[1]", "a\nb"]


def words(summary):
    return " ".join(str(summary).split())


def test_the_header_accounts_for_the_data(pupils):
    data = pupils.assign(passed=pupils.passed.map({0: "no", 1: "yes"}))
    data = data.assign(x=pupils.x.mask(pupils.index < 3))
    res = lv.GLLAMM.from_formula("passed ~ x + (1 | school/room)", data, family="binomial").fit()
    text = words(res.summary())
    for expected in [
        "passed: binomial, logit link, the event is yes",
        "537 used, 3 dropped (missing x)",
        "Units of school: 30, with 15 to 18 rows each",
        "Units of school:room: 90, with 3 to 6 rows each",
        res.integration.rule,
        f"Log-likelihood: {res.llf:.3f}",
    ]:
        assert expected in text


def test_each_kind_has_a_block_and_fixed_parameters_are_marked(frailty):
    effects, loadings, latent = frailty.summary(alpha=0.1).tables[1].blocks()
    assert [row[0] for row in effects.rows] == list(frailty.fe_params.index)
    assert [row[2] == "fixed" for row in loadings.rows] == [True, True, True, False]
    assert latent.headings[-2:] == ["[0.05", "0.95]"]
    limits = frailty.conf_int(0.1).loc["sd[frailty]"]
    assert latent.rows[0][3:] == ["", "", f"{limits[0]:.4f}", f"{limits[1]:.4f}"]


def test_reml_shows_its_criterion_and_t_tests(pupils):
    res = lv.GLLAMM.from_formula("score ~ 1 + (1 | school)", pupils).fit(
        reml=True, ddf="satterthwaite"
    )
    text, table = words(res.summary()), res.summary().tables[1]
    assert f"restricted log-likelihood {res.llf_restricted:.3f}" in text
    assert f"Log-likelihood: {res.model.fit(reml=False).llf:.3f}" in text
    assert table.headings[3:5] == ["t", "P>|t|"] and table.rows[0][-1] == "29"  # 30 equal schools


def test_a_boundary_estimate_is_labelled(flat):
    text = words(lv.GLLAMM.from_formula("y ~ x + (1 | g)", flat).fit().summary())
    assert "sd[g:Intercept] 0.0000 boundary" in text
    assert "On the boundary: sd[g:Intercept]" in text


def test_several_starts_are_counted(pupils):
    model = lv.GLLAMM.from_formula("score ~ x + (1 | school)", pupils, mass_points={"school": 2})
    assert re.search("Starts: [1-4] of 4 reached the best", words(model.fit(starts=4).summary()))


def test_long_names_stay_whole_and_columns_line_up(pupils):
    name = "a_very_long_name_" * 6
    res = lv.GLLAMM.from_formula(
        f"score ~ {name} + (1 | school)", pupils.rename(columns={"x": name})
    )
    lines = str(res.fit().summary()).splitlines()
    rows = [line for line in lines if line.startswith((name, "Intercept", "sd[", "sigma"))]
    assert len(rows) == 4 and len(set(map(len, rows))) == 1


def test_summary_col_sets_fits_side_by_side(logit, slopes, frailty):
    text = str(summary_col([logit, slopes, frailty], stars=True))
    for res in (logit, slopes, frailty):
        assert all(f"{value:.4f}" in text for value in res.params)


def test_the_second_table_has_every_parameter_and_others_can_be_added(slopes):
    summary = slopes.summary()
    table = pd.read_csv(io.StringIO(summary.tables[1].as_csv()), index_col=0)
    assert dict(table["coef"]) == pytest.approx(dict(slopes.params), abs=1e-4)
    summary.tables[1][1][0].data = "renamed"
    summary.tables.append(SimpleTable([[1.5]], ["<i>"], ["added"]))
    assert "renamed" in str(summary) and "added 1.5" in words(summary)
    assert "&lt;i&gt;" in summary.as_html()


def test_summary2_holds_frames_and_escapes_them(frailty):
    summary = frailty.summary2(yname="<b>", title="50%")
    assert list(summary.tables[1]["Std.Err."]) == list(frailty.bse)
    summary.add_dict({"<u>": 1.0, "n": 2})
    assert not re.search("<[bu]>", summary.as_html()) and r"50\%" in summary.as_latex()


def test_nothing_is_printed_that_has_no_meaning(pupils):
    counts = np.random.default_rng(0).poisson(np.exp(pupils[["x"] * 3].to_numpy() / 2))
    data = pd.DataFrame(counts, columns=list("abc")).assign(w=1 + pupils.index % 2)
    model = lv.FactorModel.from_formula(
        "a + b + c ~ 1", data, factors=1, family="poisson", sampling_weights="w"
    )
    assert not re.search("AIC:|BIC:|Standardised", str(model.fit().summary()))


def test_latex_comes_in_pieces_that_fit_a_page():
    rows = [[f"row {row}", *(f"{row}.{column:03}" for column in range(20))] for row in range(100)]
    latex = Table("Large", rows, ["heading"] * 20).as_latex_tabular()
    assert all(latex.count(f" {cell} ") == 1 for row in rows[::9] for cell in row[1:])
    assert max(piece.count("\n") for piece in latex.split(r"\end{tabular}")) < 46
    assert max(line.count("&") for line in latex.splitlines()) < 8


@pytest.fixture
def report():
    rows = [[label, "-1.5"] for label in AWKWARD]
    return Report([Table(AWKWARD[0], rows, [AWKWARD[1]])], AWKWARD)


def test_html_holds_labels_as_text(report):
    class Reader(HTMLParser):
        tags, texts = set(), []

        def handle_starttag(self, tag, attrs):
            self.tags.add(tag)

        def handle_data(self, data):
            self.texts.append(data)

    Reader().feed(report._repr_html_())
    assert "b" not in Reader.tags
    assert all(Reader.texts.count(label) >= 2 for label in AWKWARD[:-1])
    assert "<b>" not in report.tables[0].as_html()


def test_csv_holds_no_formula_and_keeps_negative_numbers(report):
    rows = list(csv.reader(io.StringIO(report.as_csv())))
    assert ['a, "b"', "-1.5"] in rows and ["'=1+1", "-1.5"] in rows
    assert {cell for row in rows for cell in row if cell.startswith(tuple("=+-@"))} == {"-1.5"}


def test_latex_holds_no_command_of_the_users(report):
    latex = report.as_latex()
    assert r"\textbackslash{}input\{x\}\_\%\$\#\textasciicircum{}\textasciitilde{}" in latex
    assert not re.search(r"\\input|[<>]|^\[", latex, re.MULTILINE)


@pytest.mark.parametrize(
    "value, text", [(0, "0.0000"), (-1.23456, "-1.2346"), (2.5e-8, "2.500e-08"), (3e9, "3.000e+09")]
)
def test_figures_keep_their_leading_digits(value, text):
    assert number(value) == text
