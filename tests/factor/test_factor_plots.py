"""What the plots of loadings, items and information draw."""

import warnings

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import integrate, special, stats

import lvmodels as lv


@pytest.fixture(autouse=True)
def no_window():
    plt.switch_backend("Agg")
    yield
    plt.close("all")


def heights(figure, theta):
    return {line.get_label(): np.interp(theta, *line.get_data()) for line in figure.axes[0].lines}


@pytest.mark.parametrize("kind", ["binary", "graded"])
def test_curves_and_information_match_mirt(request, peers, kind):
    res, theirs = request.getfixturevalue(kind), peers[kind]
    total = heights(res.plot_information(), [-2, 0, 1])["total"]
    assert total == pytest.approx(theirs["information"], rel=0.005)
    curves = np.array(list(heights(res.plot_items("C1"), [-2, 0, 1]).values())).T
    assert curves == pytest.approx(np.array(theirs["first_item"])[:, kind == "binary" :], abs=0.002)


def test_curves_average_over_a_unique_factor(bfi):
    res = lv.BinomialFactorModel.from_formula(
        "A2 + A3 + A4 ~ 1", bfi[["A2", "A3", "A4"]] - 1, factors=1, trials=5
    ).fit()
    intercept, loading, sd = res.params[["A4:Intercept", "loading[F1,A4]", "sd[A4]"]]

    def chances(theta):
        def given(u):
            chance = special.expit(intercept + loading * theta + sd * u)
            return stats.binom.pmf(range(6), 5, chance) * stats.norm.pdf(u)

        return integrate.fixed_quad(lambda u: given(u[:, None]).T, -8, 8, n=200)[0]

    slopes = (chances(-0.9999) - chances(-1.0001)) / 2e-4
    information = (slopes**2 / chances(-1)).sum()
    assert heights(res.plot_items(), -1)["A4"] == pytest.approx(
        chances(-1) @ range(6) / 5, rel=1e-4
    )
    assert heights(res.plot_information(), -1)["A4"] == pytest.approx(information, rel=1e-3)


def test_each_exploratory_factor_shows_its_own_items(varimax):
    panels = [{line.get_label()[0] for line in ax.lines} for ax in varimax.plot_items().axes]
    assert sorted(map("".join, panels)) == ["A", "C", "N"]
    total = heights(varimax.plot_information(factor="F2"), 0)["total"]
    assert total == pytest.approx((varimax.loadings["F2"] ** 2 / varimax.unique_variances).sum())


@pytest.mark.parametrize("plot", ["plot_loadings", "plot_items", "plot_information"])
def test_labels_stay_text_on_the_users_axes(care, plot):
    names = [r"$\oops$", "_hidden", "a $5 or $6 tip"]
    answers = care.set_axis(names, axis=1)
    res = lv.FactorModel.from_formula(
        "~ 1", answers, items=names, factors={r"$\bad$": names}, family="gaussian"
    ).fit()
    figure, ax = plt.subplots()
    assert getattr(res, plot)(ax=ax) is figure
    figure.canvas.draw()
    texts = ax.get_yticklabels() if plot == "plot_loadings" else ax.get_legend().get_texts()
    assert [text.get_text() for text in texts][-3:] == names


def test_unknown_names_are_refused(binary):
    with pytest.raises(ValueError, match="'C9'.*C1, C2, C3"):
        binary.plot_items(["C9"])
    with pytest.raises(ValueError, match="'F2'.*F1"):
        binary.plot_information(factor="F2")


def test_a_trace_of_many_items_names_every_line(gappy):
    answers = gappy.filter(regex=r"^[A-Z]\d$")[:200] > 3
    model = lv.FactorModel.from_formula(
        "~ 1", answers, items=list(answers), factors=1, family="binomial"
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # so short a run need not converge
        figure = model.fit_mcem(iterations=5, draws=20, rng=0).plot_trace()
    panels = [ax for ax in figure.axes if ax.get_title().startswith("Loadings on F1")]
    assert sorted(text.get_text() for ax in panels for text in ax.texts) == sorted(answers)
    plt.close(figure)
