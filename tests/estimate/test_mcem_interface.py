"""Schedules, refusals, and what the results add."""

import pickle
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from statsmodels.tools.sm_exceptions import ConvergenceWarning

import lvmodels as lv
from lvmodels.report.summary import shortfalls

SCHEDULE = {"iterations": 16, "draws": 200, "average_last": 8}
LOADINGS = np.array([[1.2, 0.1], [1, 0.2], [1.1, 0], [0.1, 1.1], [0.2, 1], [0, 0.9]])


@pytest.fixture(scope="module")
def answers():
    rng = np.random.default_rng(0)
    eta = rng.normal(size=(400, 2)) @ LOADINGS.T + 0.7 * rng.normal(size=(400, 6))
    return pd.DataFrame(rng.binomial(8, expit(eta))).add_prefix("y")


@pytest.fixture(scope="module")
def model(answers):
    formula = " + ".join(answers) + " ~ 1"
    return lv.BinomialFactorModel.from_formula(formula, answers, factors=2, trials=8)


@pytest.fixture(scope="module")
def res(model):
    return model.fit_mcem(rng=1, n_jobs=1, **SCHEDULE)


@pytest.fixture(scope="module")
def long():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(300) // 5, "draws": rng.normal(size=300)})
    data["school"] = data.g // 6
    return data.assign(y=rng.poisson(np.exp(0.7 * rng.normal(size=60)[data.g])))


def poisson(formula, data, **options):
    return lv.GLLAMM.from_formula(formula, data, family="poisson", **options)


def test_a_fixed_schedule_is_run_exactly(res):
    assert isinstance(res, lv.MCEMResults) and res.converged
    assert list(res.trace.index) == list(range(1, 17))
    assert list(res.trace.columns) == [*res.params.index, "llf", "draws"]
    assert (res.trace["draws"] == 200).all()


def test_the_seed_alone_decides_the_result(model, res):
    again = model.fit_mcem(rng=np.random.default_rng(1), n_jobs=3, **SCHEDULE)
    assert again.trace.equals(res.trace) and again.bse.equals(res.bse) and again.llf == res.llf
    assert not model.fit_mcem(rng=2, **SCHEDULE).params.equals(res.params)


def test_either_half_of_a_schedule_may_be_left_to_the_run(long):
    model = poisson("y ~ 1 + (1 | g)", long)
    assert len(model.fit_mcem(iterations=12, rng=0).trace) == 12
    assert set(model.fit_mcem(draws=51, rng=0).trace["draws"]) == {51}
    assert len(model.fit_mcem(average_last=20, rng=0).trace) >= 20


@pytest.mark.parametrize("method", ["varimax", "oblimin", "none"])
def test_the_trace_and_its_errors_follow_a_rotation(res, method):
    turned = res.rotate(method)
    assert isinstance(turned, lv.MCEMResults)
    average = turned.trace.tail(8).mean()[turned.params.index]
    assert list(average) == pytest.approx(list(turned.params), abs=1e-3)
    assert ((turned.mc_se > 0) & (turned.mc_se < 0.2 * turned.bse)).all()


def test_a_start_in_another_rotation_and_sign_gives_the_same_path_end(model, res):
    start = res.params.copy()
    names = start.filter(like="loading").index
    start[names] = (res.loadings.to_numpy() @ [[0.6, 0.8], [0.8, -0.6]]).T.ravel()
    trace = model.fit_mcem(rng=3, start_params=start, **SCHEDULE).trace
    assert (trace[names] - res.params[names]).abs().max().max() < 0.1


def test_results_score_and_survive_saving(model, res):
    scores = res.latent_scores().mean
    assert scores.to_numpy() == pytest.approx(model.fit().latent_scores().mean.to_numpy(), abs=0.05)
    loaded = pickle.loads(pickle.dumps(res))
    loaded.remove_data()
    assert isinstance(loaded, lv.MCEMResults)
    assert loaded.trace.equals(res.trace) and loaded.mc_se.equals(res.mc_se)
    assert str(loaded.summary()) == str(res.summary())


def test_predictions_are_those_of_the_maximum(long):
    model = poisson("y ~ draws + (1 | g)", long)
    assert list(model.fit_mcem(rng=0).predict()) == pytest.approx(
        list(model.fit().predict()), rel=0.02
    )


def test_a_model_that_is_not_identified_ends_and_says_so():
    model = lv.FactorModel.from_formula(
        "mem1 + mem2 ~ 1",
        lv.datasets.load_leading_crowd(),
        factors=1,
        family="binomial",
        freq_weights="count",
    )
    with pytest.warns(lv.IdentificationWarning):
        res = model.fit_mcem(rng=0)
    assert len(res.trace) < 60 and np.isnan(res.bse["loading[F1,mem2]"])


def test_the_summary_describes_the_run(res):
    text = " ".join(str(res.summary()).split())
    for part in "Monte Carlo EM", "last 8 iterates", "200 draws", "Louis", "varimax", "AIC":
        assert part in text


def test_the_plot_has_a_panel_for_each_factor_and_shades_the_window(res):
    figure = res.plot_trace()
    assert [ax.get_title() for ax in figure.axes] == [
        *("Loadings on F1", "Loadings on F2", "Intercepts", "Unique variances"),
        *("Log-likelihood", "Draws for each unit"),
    ]
    assert figure.axes[3].lines[0].get_ydata() == pytest.approx(res.trace["sd[y0]"] ** 2)
    assert figure.axes[0].patches[0].get_x() == 8.5
    plt.close(figure)


def test_a_covariate_may_be_called_draws(long):
    res = poisson("y ~ draws + (1 | g)", long).fit_mcem(rng=0)
    assert list(res.trace.columns) == ["Intercept", "draws", "sd[g:Intercept]", "llf", "draws_"]


@pytest.mark.parametrize("options", [{"iterations": 1, "draws": 50}, {"maxiter": 1}])
def test_a_run_that_ends_short_says_so(long, options):
    with pytest.warns(ConvergenceWarning, match="below its maximum"):
        res = poisson("y ~ 1 + (1 | g)", long).fit_mcem(
            start_params={"Intercept": 3}, rng=0, **options
        )
    assert not res.converged and "did not converge" in str(res.summary())


def test_warnings_advise_what_monte_carlo_em_can_do(long):
    model = poisson("y ~ 1 + (1 | g)", long)
    with pytest.warns(ConvergenceWarning, match="more draws or iterations"):
        model.fit_mcem(start_params={"Intercept": 3}, iterations=1, draws=50, rng=0)
    res = model.fit_mcem(rng=0)
    noisy = replace(res.integration, se_change=0.3, accurate=False)
    estimate = res._estimate
    (message,) = shortfalls(replace(estimate, maximum=replace(estimate.maximum, integration=noisy)))
    assert "Monte Carlo error" in message and "30%" in message and "integration=" not in message


@pytest.mark.parametrize(
    "formula, options, reason",
    [
        ("y ~ 1", {}, "none that vary"),
        ("y ~ 1 + (1 | g)", {"constraints": "sd[g:Intercept] = 0"}, "none that vary"),
        ("y ~ 1 + (1 | school/g)", {}, "has 2 .*school:Intercept"),
        ("y ~ 1 + (1 | g)", {"mass_points": {"g": 2}}, "discrete"),
    ],
)
def test_other_models_are_refused_with_the_reason(long, formula, options, reason):
    with pytest.raises(ValueError, match=rf"{reason}.*Use fit\(\)"):
        poisson(formula, long, **options).fit_mcem()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"draws": 2}, "draws=2 .* at least 4"),
        ({"draws": 10**9}, "limit of 131,072"),
        ({"iterations": 2.5}, "iterations=2.5"),
        ({"iterations": 10, "average_last": 30}, "average_last=30 .* 10 iterations"),
        ({"iterations": 10, "maxiter": 20}, "maxiter=20"),
        ({"starts": 0}, "starts=0"),
    ],
)
def test_bad_schedules_are_explained(model, options, message):
    with pytest.raises(ValueError, match=message):
        model.fit_mcem(**options)


def test_a_bad_seed_is_named(model):
    with pytest.raises(ValueError, match="rng='a'"):
        model.fit_mcem(rng="a")
