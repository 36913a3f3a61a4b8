"""Terms added to the log-likelihood, against closed forms and differences."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.special import expit

import lvmodels as lv
from lvmodels.core.prepare import prepare
from lvmodels.estimate.criterion import Criterion, Term
from lvmodels.estimate.fit import FitOptions
from lvmodels.estimate.fitting import maximise, refit
from lvmodels.estimate.mcem.fitting import Schedule, maximise_by_mcem
from lvmodels.estimate.objective import objective_about
from lvmodels.estimate.starts.values import start_values
from lvmodels.integrate.choice import Integrators


@dataclass(frozen=True)
class NormalPrior(Term):
    """Independent normal priors about zero, on the printed scale."""

    parameters: tuple[int, ...]
    sd: float

    def at(self, objective, rule, theta):
        values = objective.parameterisation.printed(theta)[np.array(self.parameters)]
        kernel = (values * values).sum() * (-0.5 / self.sd**2)
        value = stats.norm.logpdf(values.value, scale=self.sd).sum()
        return value, kernel.slope[:, 0], kernel.curvature(np.ones(1))


def clustered(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(120, 2)), columns=["a", "b"]).assign(g=np.arange(120) // 4)
    data["y"] = rng.normal(1 + data.a - 2 * data.b + 3 * rng.normal(size=30)[data.g])
    return data.assign(hit=rng.binomial(1, expit(data.y)))


def known_variances(data):
    fixed = ["sigma = 1", "sd[g:Intercept] = 1"]
    return lv.GLLAMM.from_formula("y ~ a + b + (1 | g)", data, constraints=fixed)._design.problem


def ridge(data):
    """The estimate, its covariance and the log-likelihood, under `RIDGE`."""
    x = np.column_stack([np.ones(len(data)), data.a, data.b])
    v = np.eye(len(data)) + np.equal.outer(data.g.values, data.g.values)
    cov = np.linalg.inv(x.T @ np.linalg.solve(v, x) + np.diag([0, 100, 100]))
    estimate = cov @ x.T @ np.linalg.solve(v, data.y)
    return estimate, cov, stats.multivariate_normal(x @ estimate, v).logpdf(data.y)


RIDGE = (NormalPrior((1, 2), 0.1),)


def covariance(fit):
    return fit.jacobian @ np.linalg.solve(fit.information, fit.jacobian.T)


@pytest.mark.parametrize("options", [{}, {"starts": 3}])
def test_a_normal_prior_gives_the_ridge_estimate_and_a_refit_keeps_it(options):
    first = maximise(known_variances(clustered(0)), FitOptions(terms=RIDGE, **options))
    second = refit(first, known_variances(clustered(1)), start=first.values)
    for seed, fit in enumerate([first, second]):
        estimate, cov, loglike = ridge(clustered(seed))
        log_prior = stats.norm.logpdf(estimate[1:], scale=0.1).sum()
        assert fit.converged and fit.values[:3] == pytest.approx(estimate)
        assert covariance(fit)[:3, :3] == pytest.approx(cov)
        assert (fit.loglike, *fit.term_values) == pytest.approx((loglike, log_prior))
        assert fit.criterion == pytest.approx(loglike + log_prior)


def test_monte_carlo_em_maximises_the_same_criterion():
    problem, (estimate, cov, _) = known_variances(clustered(0)), ridge(clustered(0))
    fit, _ = maximise_by_mcem(problem, Schedule(), np.random.default_rng(0), terms=RIDGE)
    assert fit.converged and fit.options.terms == RIDGE
    assert (abs(fit.values[:3] - estimate) < 0.1 * np.diag(cov) ** 0.5).all()
    assert np.diag(covariance(fit))[:3] == pytest.approx(np.diag(cov), rel=0.1)


@pytest.mark.parametrize("rule", [("auto", None), ("adaptive", 15)])
def test_a_prior_beside_quadrature_gives_the_posterior_mode(rule):
    model = lv.GLLAMM.from_formula("hit ~ a + (1 | g)", clustered(2), family="binomial")
    fit = maximise(model._design.problem, FitOptions(*rule, terms=(NormalPrior((1, 2), 1.0),)))
    best = optimize.minimize(
        lambda p: p[1:] @ p[1:] / 2 - model.loglike(p),
        [0, 0, 1],
        bounds=[(-5, 5)] * 2 + [(0.01, 5)],
    )
    assert fit.values == pytest.approx(best.x, abs=1e-3)
    assert fit.loglike == pytest.approx(model.loglike(fit.values), abs=1e-4)


def test_the_derivatives_hold_in_curved_coordinates_behind_a_barrier():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(50, 1)) + rng.normal(size=(50, 4)), columns=[*"abcw"])
    problem = lv.FactorModel.from_formula(
        "a + b + c ~ 1", data.assign(w=data.w + 5), family="gaussian", factors={"f": "a + b + c"},
        structural="f ~ w", constraints="sigma[a] + sigma[b] = 2",
    )._design.problem  # fmt: skip
    prepared = prepare(problem)
    objective = objective_about(prepared, start_values(prepared.problem))
    prior = NormalPrior(tuple(problem.structure.restrictions.free), 0.5)
    criterion = Criterion(objective, (prior,)).behind_barrier(3.0)
    assert len(criterion.terms) == 2
    rule, x = (
        Integrators(prepared.problem, False).first(),
        rng.normal(0, 0.02, objective.parameterisation.size),
    )
    point, step = criterion.at(rule, x), 1e-5 * rng.normal(size=len(x))
    up, down = criterion.at(rule, x + step), criterion.at(rule, x - step)
    assert (up.value - down.value) / 2 == pytest.approx(point.score @ step, rel=1e-5)
    assert (down.score - up.score) / 2 == pytest.approx(point.information @ step, rel=1e-5)
