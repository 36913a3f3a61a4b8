import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.special import expit
from statsmodels.tools.sm_exceptions import ConvergenceWarning

import lvmodels as lv
from lvmodels.core.prepare import prepare
from lvmodels.estimate.fit import FitOptions, Status
from lvmodels.estimate.fitting import maximise, refit
from lvmodels.estimate.multistart import Climbs
from lvmodels.estimate.newton import Climber, Goal
from lvmodels.estimate.objective import Point
from lvmodels.integrate.quadrature.tree import Tree


def clustered(seed, clusters, size, sd):
    rng = np.random.default_rng(seed)
    g, x = np.repeat(np.arange(clusters), size), rng.normal(size=clusters * size)
    eta = 0.5 * x + sd * rng.normal(size=clusters)[g]
    return pd.DataFrame({"g": g, "x": x, "eta": eta, "y": rng.binomial(1, expit(eta))})


def logit(data, **options):
    return lv.GLLAMM.from_formula("y ~ x + (1 | g)", data, family="binomial", **options)


def test_a_large_sd_with_equal_responses_matches_a_dense_grid():
    data = clustered(0, 200, 4, 8)
    results = logit(data).fit()
    u = np.linspace(-8, 8, 1601)
    sign, x = (2 * data["y"].to_numpy() - 1).reshape(200, 4, 1), data["x"].to_numpy()

    def dense(params):
        eta = (params[0] + params[1] * x).reshape(200, 4, 1) + params[2] * u
        return np.log(expit(sign * eta).prod(axis=1) @ stats.norm.pdf(u) * 0.01).sum()

    best = optimize.minimize(lambda params: -dense(params), results.params)
    assert results.llf == pytest.approx(-best.fun, abs=1e-3)
    assert (abs(results.params - best.x) < 0.02 * results.bse).all()


@pytest.mark.parametrize(
    "family, log_count", [("poisson", 14), ("poisson", 17), ("poisson", 21), ("negbin", 15)]
)
def test_enormous_counts_give_the_errors_of_observed_effects(family, log_count):
    data = clustered(1, 50, 4, 0.5)
    data["y"] = np.random.default_rng(0).poisson(np.exp(log_count + data["eta"]))
    results = lv.GLLAMM.from_formula("y ~ x + (1 | g)", data, family=family).fit()
    sd = (data["eta"] - 0.5 * data["x"])[::4].std(ddof=0)
    assert results.bse["Intercept"] == pytest.approx(sd / 50**0.5, rel=0.01)
    assert results.bse["sd[g:Intercept]"] == pytest.approx(sd / 100**0.5, rel=0.01)


def test_the_number_of_threads_changes_nothing():
    model = logit(clustered(2, 12_000, 5, 1))
    one, two = model.fit(n_jobs=1), model.fit(n_jobs=2)
    assert one.params.equals(two.params) and one.bse.equals(two.bse)


def test_a_costly_fit_agrees_with_a_fine_named_rule():
    """It steps in single precision and does not evaluate its last step."""
    model = logit(clustered(3, 8_000, 6, 2))
    default, fine = model.fit(), model.fit(integration="adaptive", points=31)
    assert default.llf == pytest.approx(fine.llf, abs=1e-6 * abs(fine.llf))
    assert (abs(default.params - fine.params) < 0.02 * fine.bse).all()
    assert list(default.bse) == pytest.approx(list(fine.bse), rel=0.01)


def test_a_named_rule_reports_its_real_error():
    model = logit(clustered(4, 300, 3, 2.5))
    laplace = model.fit(integration="laplace")
    error = abs(model.loglike(laplace.params) - laplace.llf)
    assert error > 1 and not laplace.integration.accurate
    assert laplace.integration.llf_error == pytest.approx(error, rel=0.1)


def test_too_few_iterations_are_reported():
    with pytest.warns(ConvergenceWarning, match="iterations"):
        results = logit(clustered(5, 100, 5, 1)).fit([3, -2, 0.1], maxiter=1)
    assert not results.converged


def test_a_start_at_zero_sd_is_left():
    model = logit(clustered(6, 100, 8, 0.8))
    assert model.fit([0, 0, 0]).llf == pytest.approx(model.fit().llf, abs=1e-6)


def test_a_saddle_is_not_taken_for_a_maximum():
    def evaluate(x):
        value = -(x[0] ** 2) + x[1] ** 2 - x[1] ** 4
        score = np.array([-2 * x[0], 2 * x[1] - 4 * x[1] ** 3])
        return Point(x, value, np.zeros(0), score, np.diag([2, 12 * x[1] ** 2 - 2]))

    climber = Climber(evaluate(np.array([0.3, 0.0])), 1e-7)
    assert climber.climb(evaluate, Goal(1e-12), 50) is Status.CONVERGED
    assert climber.point.loglike == pytest.approx(0.25)


def test_a_patterned_correlation_reaches_its_edge():
    """Equal SDs and a tied correlation that wants to be 1 are then a one-factor model."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        rng.binomial(5, expit(rng.normal(size=(150, 1)) + np.zeros(3))), columns=[*"abc"]
    )
    data["b"] = data["a"]
    ties = ["sd[a] = sd[b] = sd[c]", "corr[a,b] = corr[a,c] = corr[b,c]"]
    results = lv.BinomialNormalModel.from_formula(
        "a + b + c ~ 1", data, trials=5, constraints=ties
    ).fit()
    factor = lv.FactorModel.from_formula(
        "a + b + c ~ 1", data, factors=1, family="binomial", trials=5,
        constraints="loading[F1,a] = loading[F1,b] = loading[F1,c]",
    ).fit()  # fmt: skip
    assert results.converged and "corr[a,b]" in results.on_boundary
    assert results.llf == pytest.approx(factor.llf, abs=0.01)


def test_a_rule_with_billions_of_nodes_is_refused():
    data = pd.DataFrame(np.random.default_rng(0).binomial(3, 0.5, (30, 8)), columns=[*"abcdefgh"])
    model = lv.BinomialNormalModel.from_formula(" + ".join(data) + " ~ 1", data, trials=3)
    with pytest.raises(ValueError, match="limit is 4,000,000.*'auto'"):
        model.fit(integration="hermite", points=20)


def test_specific_factors_add_one_dimension_in_long_form_too():
    rng = np.random.default_rng(0)
    subject, item = np.divmod(np.arange(60 * 9), 9)
    data = pd.DataFrame({"subject": subject, "item": item, "y": rng.integers(2, size=540)})
    latent = [lv.Latent("general", "subject", "0 + C(item)", "variance")]
    for block in range(3):
        data[f"block{block}"] = 1 * (item // 3 == block)
        latent.append(lv.Latent(f"specific{block}", "subject", f"0 + block{block}"))
    model = lv.GLLAMM.from_formula(
        "y ~ 0 + C(item)", data, family="binomial", latent=latent, correlated=False
    )
    problem = prepare(model._design.problem).problem
    assert Tree(problem, problem.live()).dimensions == 2


def test_a_raw_polynomial_in_years_fits_as_the_centred_one_does():
    data = clustered(7, 100, 6, 1).assign(year=lambda d: 2000 + d["x"])
    raw, centred = (
        lv.GLLAMM.from_formula(f"y ~ {x} + I({x} ** 2) + ({x} | g)", data, family="binomial").fit()
        for x in ("year", "x")
    )
    assert raw.llf == pytest.approx(centred.llf, abs=1e-3)
    assert raw.bse["I(year ** 2)"] == pytest.approx(centred.bse["I(x ** 2)"], rel=0.01)


@pytest.mark.filterwarnings("ignore::lvmodels.IdentificationWarning")
@pytest.mark.parametrize("factors", [1, 2])
def test_a_loading_without_a_finite_maximum_is_named(factors):
    rng = np.random.default_rng(0)
    eta = rng.normal(size=(400, 2)) @ rng.uniform(0.3, 1.5, (2, 7))
    data = pd.DataFrame(rng.binomial(1, expit(eta)), columns=[*"abcdefg"]).assign(
        twin=lambda d: d["a"]
    )
    model = lv.FactorModel.from_formula(
        " + ".join(data) + " ~ 1", data, factors=factors, family="binomial"
    )
    with pytest.warns(ConvergenceWarning, match=r"\b(a|twin)\]? kept growing") as caught:
        assert not model.fit().converged
    (message,) = [str(one.message) for one in caught if one.category is ConvergenceWarning]
    assert "repeat each other" in message and "maxiter" not in message


def test_a_rare_dummy_in_a_large_sample_is_fitted_as_closely_as_the_rest():
    data = clustered(8, 20_000, 5, 1).assign(rare=0)
    data.loc[[0, 5, 10, 15], ["rare", "y", "x"]] = [[1, y, -4] for y in (1, 1, 1, 0)]
    model = lv.GLLAMM.from_formula("y ~ x + rare + (1 | g)", data, family="binomial")
    results = model.fit()
    cov = np.linalg.inv(-model.hessian(results.params))
    assert (abs(cov @ model.score(results.params)) < 0.02 * results.bse).all()
    assert list(results.bse) == pytest.approx(np.sqrt(np.diag(cov)), rel=0.01)


@pytest.mark.parametrize("family", ["gaussian", "ordinal"])
def test_the_centring_of_a_structural_covariate_does_not_matter(family):
    rng = np.random.default_rng(0)
    w = rng.normal(size=300)
    factor = 0.5 * w + rng.normal(size=300)
    answers = np.outer(factor, [1, 0.8, 1.2, 0.6]) + rng.normal(size=(300, 4))
    data = pd.DataFrame(np.digitize(answers, [-1, 0, 1]), columns=[*"abcd"])

    def model(shift):
        options = {"family": family, "factors": {"f": "a + b + c + d"}, "structural": "f ~ w"}
        return lv.FactorModel.from_formula("a + b + c + d ~ 1", data.assign(w=w + shift), **options)

    centred, far = model(0).fit(), model(200_000).fit()
    same = centred.params.filter(regex="loading|path").index
    assert far.llf == pytest.approx(centred.llf, abs=1e-6)
    assert list(far.params[same]) == pytest.approx(list(centred.params[same]), abs=1e-4)
    assert list(far.bse[same]) == pytest.approx(list(centred.bse[same]), rel=1e-3)
    assert model(2000).fit_mcem(rng=0).llf == pytest.approx(centred.llf, abs=0.5)


def test_screened_starts_report_what_they_reach_on_all_the_data():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(72_000) // 6, "x": rng.normal(size=72_000)})
    data["y"] = rng.binomial(1, expit(data["x"] + rng.choice([-2, 0, 2], 12_000)[data["g"]]))
    problem = logit(data, mass_points={"g": 3})._design.problem
    assert Climbs(prepare(problem), FitOptions()).on_sample() is not None
    whole, screened = (maximise(problem, FitOptions(starts=count)) for count in (1, 4))
    assert screened.values == pytest.approx(whole.values, abs=1e-3)
    assert len(screened.start_loglikes) == 4
    assert max(screened.start_loglikes) == pytest.approx(whole.loglike, abs=1e-3)


def test_a_refit_keeps_the_rule_but_not_a_short_limit_on_steps():
    problem = logit(clustered(5, 100, 5, 1))._design.problem
    short = maximise(problem, FitOptions("hermite", 4, maxiter=1), start=np.array([3, -2, 0.1]))
    again = refit(short, problem)
    assert (short.status, again.status) == (Status.OUT_OF_STEPS, Status.CONVERGED)
    assert again.loglike == pytest.approx(maximise(problem, FitOptions("hermite", 4)).loglike)
    assert again.integration.rule == short.integration.rule
