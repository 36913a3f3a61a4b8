"""Maximum likelihood, from starting values to the record of a fit."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.prepare import prepare
from lvmodels.core.problem import Problem
from lvmodels.core.recentring import recentre
from lvmodels.core.structure import Kind
from lvmodels.estimate.accuracy import NO_ERRORS, Errors, promised
from lvmodels.estimate.ascent import NEGLIGIBLE, Ascent, Progress
from lvmodels.estimate.boundary import settle
from lvmodels.estimate.criterion import Criterion, Term
from lvmodels.estimate.fit import (
    USUAL_STEPS,
    Fit,
    FitOptions,
    Integration,
    Status,
)
from lvmodels.estimate.multistart import Search
from lvmodels.estimate.named_rule import finish_named
from lvmodels.estimate.newton import newton_step
from lvmodels.estimate.objective import Objective, Point, objective_about
from lvmodels.estimate.origins import printed_fit
from lvmodels.estimate.posterior_mode import LogPrior, posterior_mode
from lvmodels.estimate.refinement import finish_accurately, finish_by_value
from lvmodels.estimate.rehearsal import rehearsed
from lvmodels.estimate.restricted import Restricted, is_restricted, restricted_information
from lvmodels.estimate.stiff import sharpened
from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.integrator import is_cheap

# The last step is taken unseen only as far as this; the goals of the climbs leave less.
_LAST_RADIUS = 0.02

IMPOSSIBLE_START = (
    "The likelihood is zero or undefined at the starting values. Check start_params and the "
    "constraints: cuts must increase, SDs and dispersions be positive, and correlations form a "
    "positive definite matrix."
)
_REASONS = {
    Status.OUT_OF_STEPS: "it reached the limit on iterations",
    Status.STALLED: "no step raised the likelihood, though the score is not zero",
    Status.AT_EDGE: "it ran into values at which the likelihood cannot be computed",
}


class Maximum(NamedTuple):
    """A fit, with the optimiser's coordinates and its last point in them."""

    fit: Fit
    objective: Objective
    point: Point
    seen: Point | None = None  # the last that the climb evaluated, if another can go on from it


def maximise(
    problem: Problem,
    options: FitOptions,
    *,
    start: Floats | None = None,
    rng: Any = None,
    by_cluster: bool = False,
    progress: Progress | None = None,
) -> Fit:
    """The maximum of the criterion. ``start`` holds NaN where the automatic start should serve."""
    return Maximiser(problem, options, rng, by_cluster, progress).climb(options, start).fit


class Maximiser:
    """Maxima of criteria that share a problem and a rule, and so any sufficient statistics."""

    def __init__(
        self,
        problem: Problem,
        options: FitOptions,
        rng: Any = None,
        by_cluster: bool = False,
        progress: Progress | None = None,
    ) -> None:
        self._problem, self._recentred = problem, recentre(problem)
        self._prepared = prepare(self._recentred.problem)
        self._integrators = Integrators(self._prepared.problem, remember=True)
        self._rule, self._wanted = self._integrators.starting(options.integration, options.points)
        self._rng, self._by_cluster, self._progress = rng, by_cluster, progress
        self._searched: Search | None = None

    def climb(
        self, options: FitOptions, start: Floats | None = None, by_value: bool = False
    ) -> Maximum:
        """The problem's priors count, unless the options already have their term.

        With ``by_value``, the fit's information may be approximate.
        """
        if any(isinstance(term, LogPrior) for term in options.terms):
            return self._search(options, start)

        def search(
            terms: tuple[Term, ...] = (),
            start: Floats | None = start,
            starts: int | None = options.starts,
        ) -> tuple[Fit, Maximum]:
            found = self._search(
                replace(options, terms=options.terms + terms, starts=starts), start, by_value
            )
            return found.fit, found

        fit, found = posterior_mode(self._problem, search)
        return found._replace(fit=fit)

    def _search(self, options: FitOptions, start: Floats | None, by_value: bool = False) -> Maximum:
        prepared, inner = self._prepared, None if start is None else self._recentred.inner(start)
        self._searched = search = Search(
            prepared, options, self._rule, inner, self._rng, self._progress, self._searched
        )
        best = search.before_fit()
        values, x, steps = (best.start, best.x, best.steps) if best else (search.first, None, 0)
        if not best and start is None:
            values = rehearsed(prepared, values)
        found = self._finish(options, objective_about(prepared, values), x, steps, by_value)
        rival = search.after_fit(found.fit)
        if rival := rival or search.with_other_shares(found.fit, found.objective, found.point):
            objective = objective_about(prepared, rival.start)
            other = self._finish(options, objective, rival.x, rival.steps)
            found = max(found, other, key=lambda each: each.fit.criterion)
        return found._replace(fit=replace(found.fit, start_loglikes=search.reached))

    def restricted(self, options: FitOptions, start: Floats | None = None) -> tuple[Maximum, Fit]:
        """The maximum of the restricted likelihood, and that of the likelihood itself."""
        patient = replace(options, maxiter=max(options.most_steps, USUAL_STEPS))
        ml = self.climb(patient, by_value=not self._by_cluster)  # a sandwich reads its information
        restricted = replace(options, terms=(*options.terms, Restricted()))
        # From an edge, or from one of several maxima, a few steps may lead to the wrong one.
        in_doubt = ml.fit.boundary or ml.fit.start_loglikes or not ml.fit.converged
        if in_doubt or start is not None or options.maxiter is not None:
            reml = self.climb(restricted, start)
        else:
            seen = ml.seen and Criterion(ml.objective, restricted.terms[-1:]).add_terms(ml.seen)
            reml = self._finish(restricted, ml.objective, seen or ml.point.x)
            if reml.fit.boundary and is_cheap(self._rule):
                reml = max(reml, self.climb(restricted), key=lambda each: each.fit.criterion)
        if in_doubt or start is not None:
            again = self._finish(ml.fit.options, reml.objective, reml.point.x)
            if again.fit.loglike > ml.fit.loglike + NEGLIGIBLE:
                ml = again
        return reml, ml.fit

    def _finish(
        self,
        options: FitOptions,
        objective: Objective,
        x: Floats | Point | None,
        steps: int = 0,
        by_value: bool = False,
    ) -> Maximum:
        criterion = Criterion(objective, options.terms)
        ascent = Ascent(criterion, self._rule, options.most_steps, self._progress, x, steps)
        if ascent.point.score is None:
            raise ValueError(IMPOSSIBLE_START)
        if options.integration == "auto":
            is_done = by_value and finish_by_value(ascent)
            errors = NO_ERRORS if is_done else finish_accurately(ascent)
        else:
            noisy = options.integration == "qmc"
            errors = finish_named(ascent, self._wanted, self._integrators, noisy=noisy)

        ascent = sharpened(ascent)
        objective, rule, status = ascent.objective, ascent.rule, ascent.status
        point = _last_step(ascent) if status is Status.CONVERGED else ascent.point
        scores = objective.at(rule, point.x, 1, True).cluster_scores if self._by_cluster else None
        point = replace(point, cluster_scores=scores, rule=rule)
        limits = promised(point.loglike, rule.dimensions)
        culprit = _runaway(ascent) if status is Status.DIVERGED else None
        problem = self._prepared.problem
        message = _REASONS.get(status, "") if culprit is None else _divergence(problem, culprit)
        fit = record(
            objective, options, point, errors, limits, status, message, ascent.climber.steps
        )
        if is_restricted(options.terms):
            fit = replace(fit, information=restricted_information(objective, fit.information))
        fit = printed_fit(self._recentred, replace(fit, culprit=culprit))
        is_plain = rule.exact and ascent.criterion is criterion
        return Maximum(fit, objective, point, ascent.point if is_plain else None)


def refit(
    fit: Fit,
    problem: Problem,
    *,
    start: Floats | None = None,
    starts: int | None = None,
    rng: Any = None,
) -> Fit:
    """The maximum for other data or constraints, by the rule and the criterion of ``fit``.

    The starts are the refit's own. It gets at least the usual number of steps, since a limit that
    was enough for one problem says nothing of another.
    """
    maxiter = max(fit.options.maxiter or 0, USUAL_STEPS)
    options = replace(fit.options, starts=starts, maxiter=maxiter)
    return maximise(problem, options, start=start, rng=rng)


def record(
    objective: Objective,
    options: FitOptions,
    point: Point,
    errors: Errors,
    limits: Errors,
    status: Status,
    message: str,
    iterations: int,
) -> Fit:
    """The fit at a point, with signs and classes in their fixed order and edges labelled."""
    point, values, jacobian, boundary = settle(objective, point)
    assert point.score is not None and point.information is not None and point.rule is not None
    prepared, scores = objective.prepared, point.cluster_scores
    scale = prepared.weight_scale
    integration = Integration(
        options.integration,
        point.rule.description,
        options.points,
        point.rule.dimensions,
        errors.loglike * scale,
        errors.shift,
        errors.se,
        errors.excess(limits) <= 1,
    )
    return Fit(
        values,
        point.loglike * scale,
        point.information * scale,
        jacobian,
        point.score * scale,
        None if scores is None else scores[prepared.cluster],
        boundary,
        status,
        message,
        iterations,
        integration,
        options,
        term_values=Criterion(objective, options.terms).term_values(point),
    )


def _last_step(ascent: Ascent) -> Point:
    """The point after a last step, which is too short to need another pass over the data."""
    point, objective = ascent.point, ascent.objective
    assert point.score is not None and point.information is not None
    step = newton_step(point.score, point.information, _LAST_RADIUS, ascent.climber.negligible)
    x = point.x + step.change
    if not np.isfinite(objective.values(x)).all():
        return point
    end = replace(point, x=x, rule=ascent.rule, stepped_from=point.x)
    added = sum(ascent.criterion.term_values(end)) / objective.prepared.weight_scale
    if not np.isfinite(added):
        return point
    score = point.score - point.information @ step.change
    return replace(end, loglike=point.value + step.gain - added, added=added, score=score)


def _runaway(ascent: Ascent) -> int:
    """The loading or SD that has grown the most."""
    objective, x = ascent.objective, ascent.point.x
    structure = objective.prepared.problem.structure
    unit = np.linalg.norm(objective.jacobian(0 * x), axis=1)
    growth = (np.abs(objective.values(x)) - np.abs(objective.values(0 * x))) / np.maximum(
        unit, 1e-300
    )
    return int(np.argmax(growth * structure.of_kind(Kind.LOADING, Kind.SD) * (unit > 0)))


def _divergence(problem: Problem, culprit: int) -> str:
    parameter = problem.structure.parameters[culprit]
    name = parameter.name
    if problem.structure.exploratory is not None and parameter.kind is Kind.LOADING:
        name = f"the loadings of {parameter.item}"  # which factor is up to the rotation
    return f"{name} kept growing with each finer rule, so there may be no finite maximum"
