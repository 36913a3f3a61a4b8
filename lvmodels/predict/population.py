"""The chance that a row of truncated data is seen, and the size of the population."""

from dataclasses import replace

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ValueWarning

from lvmodels.arrays import Floats
from lvmodels.core.problem import Level, Problem, multiply_weights
from lvmodels.core.truncation import zero_rows
from lvmodels.core.weights import observation_weights
from lvmodels.estimate.likelihood import Likelihood
from lvmodels.exceptions import warn
from lvmodels.families import wrappers
from lvmodels.inference.estimate import Estimate
from lvmodels.inference.wald import estimate_table, wald
from lvmodels.parallel import threads

# With less variance than this, in rows squared, nobody was missed.
_CERTAIN = 1e-12
# A class's log-odds that has run to its limit has no standard error. It lies beyond the first, and
# doubling it changes the odds of being missed by less than the second share, so it is held there.
_FAR_LOG_ODDS, _NO_EFFECT = 8, 1e-3
# Odds of being missed that are running to infinity stop beyond these.
_RUNAWAY_ODDS = 1e3


def odds_of_being_missed(problem: Problem, values: Floats) -> tuple[Floats, Floats]:
    """Each row's odds of having only zeros, and the gradient of minus the log of its chance of
    being seen: (rows, parameters that are not fixed)."""
    rows = zero_rows(problem)
    found = Likelihood(rows.problem).at(values, 1, by_cluster=True)
    assert found.cluster_scores is not None
    with np.errstate(over="ignore", divide="ignore"):
        odds = 1 / np.expm1(-found.cluster_loglike[rows.zero])
    slopes = odds[:, None] * found.cluster_scores[rows.zero]
    sizes = np.abs(values[np.isnan(problem.structure.restrictions.fixed)])
    effects = sizes * np.abs(slopes).max(axis=0) / min(odds.max() + _CERTAIN, 1)
    spent = (sizes > _FAR_LOG_ODDS) & (effects < _NO_EFFECT)
    return odds, slopes * ~spent


def with_unseen(problem: Problem, values: Floats) -> Problem:
    """The problem in which each truncated row also counts for those like it that were missed."""
    if not (problem.structure.truncated and problem.sections):
        return problem
    with threads():
        odds = np.fmin(odds_of_being_missed(problem, values)[0], _RUNAWAY_ODDS)
    top = problem.clusters
    return replace(
        problem, levels=(replace(top, frequency=multiply_weights(1 + odds, top.frequency)),)
    )


def population_size(estimate: Estimate, alpha: float = 0.05) -> pd.DataFrame:
    """The rows that were seen and those that ``truncated=True`` hid: the sum of 1 / P(seen).

    Its variance is that of the parameters plus the binomial one of who was seen (Huggins 1989).
    The interval is log-normal in the number that were missed (Chao 1987), so it never falls below
    the number seen. Each row counts by its weights, which are taken as known. Where the
    data do not determine the size, a warning says so, and its error and limits are NaN.

    Returns
    -------
    DataFrame
        One row, with ``estimate``, ``std err``, ``ci_lower`` and ``ci_upper``.
    """
    problem = estimate.fitted_design().problem
    if not estimate.design.spec.truncated:
        raise ValueError(
            "population_size() counts the rows that had only zeros and so were never seen. It "
            "needs a model with truncated=True."
        )
    rows = problem if problem.structure.truncated else _observations_as_rows(problem)
    with threads():
        odds, slopes = odds_of_being_missed(rows, estimate.values)
    top = rows.clusters
    weights = np.ones(top.size) if top.weight is None else top.weight
    seen, missed = weights.sum(), np.array([weights @ odds])
    gradient = estimate.parameters.widen((weights * (1 + odds)) @ slopes)
    if estimate.fit.converged and estimate.findings.flat.size and odds.max() < _RUNAWAY_ODDS:
        # Points that coincide or lie at infinity leave many parameters without an error. The size
        # lacks one only if it changes along the flat directions itself.
        estimate = replace(estimate, findings=replace(estimate.findings, undetermined=()))
    found = wald(estimate, missed, gradient[None], (0.0, np.inf))
    if np.isnan(found.errors).any():
        warn(
            "The data do not determine the population size, so it has no standard error and its "
            "estimate is arbitrary. Other sizes fit as well, as when a class, a mass point or a "
            "group is almost never seen. Use fewer classes, points or covariates, or a normal "
            "factor."
            if estimate.fit.converged
            else "The fit did not converge, so the population size has no standard error. See "
            "the notes of summary().",
            ValueWarning,
        )
    variance = found.errors**2 + multiply_weights(weights, top.sampling) @ (odds * (1 + odds))
    with np.errstate(all="ignore"):
        log_normal = replace(found, errors=missed * np.sqrt(np.log1p(variance / missed / missed)))
    limits = missed * np.ones((1, 2)) if variance < _CERTAIN else log_normal.intervals(alpha)
    return estimate_table(["population size"], seen + missed, np.sqrt(variance), seen + limits)


def _observations_as_rows(problem: Problem) -> Problem:
    """Long data's truncated observations, each as a row of its untruncated family."""
    if problem.structure.variables:
        raise ValueError(
            "population_size() needs long data without random effects, since whole clusters may "
            f"have gone unseen, and this model has {problem.structure.variables[0].name!r}. Leave "
            "it out, or give each individual one wide row in a FactorModel."
        )
    sections, weights, sampling, size = [], [], [], 0
    plain = replace(problem, levels=tuple(replace(one, sampling=None) for one in problem.levels))
    for section in problem.sections:
        if isinstance(section.family, wrappers()["truncated"]):
            weights.append(observation_weights(problem, section))
            sampling.append(
                weights[-1] / observation_weights(plain, replace(section, sampling=None))
            )
            unit, size = size + np.arange(len(section.y)), size + len(section.y)
            sections.append(
                replace(
                    section,
                    family=section.family.unwrapped,
                    unit=unit,
                    level=0,
                    frequency=None,
                    sampling=None,
                )
            )
    scale = np.concatenate(sampling)
    level = Level(size, frequency=np.concatenate(weights) / scale, sampling=scale)
    return Problem(problem.structure, (level,), tuple(sections))
