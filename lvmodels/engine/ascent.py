"""Climbing to a maximum while keeping the integration accurate."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.accuracy import (
    MODEST_WORK,
    Errors,
    compare,
    is_cheap,
    promised,
    worst_clusters,
)
from lvmodels.engine.choice import Integrators
from lvmodels.engine.integrator import Integrator
from lvmodels.engine.newton import Climber, Goal, Stop
from lvmodels.engine.objective import Objective, Point
from lvmodels.engine.probing import probed_at

Progress = Callable[[float, str], None]

# A gain of g in the log-likelihood is a distance of sqrt(2 g) standard errors.
_NEGLIGIBLE = 2e-4  # 2% of a standard error
# Newton's error after a step is about the square of its length, so a short one needs no check.
_ROUGH = Goal(0.5, 0.07)
_NEAR = Goal(1e-4)
_TIGHT = Goal(1e-10)
_STEPS_BETWEEN_CHECKS = 12
# A grid this far from the limits does not resolve the posteriors; adaptive nodes will.
_HOPELESS_EXCESS = 100
_BARRIERS = (0.3, 0.03, 3e-3, 3e-4, 3e-5, 3e-6)


class Ascent:
    """A climb from the origin of an objective. Costly rules take their first steps roughly."""

    def __init__(
        self,
        objective: Objective,
        integrators: Integrators,
        integrator: Integrator,
        most_steps: int,
        progress: Progress | None,
    ) -> None:
        self.objective, self.integrators, self.integrator = objective, integrators, integrator
        self._most_steps, self._progress = most_steps, progress
        self.errors = Errors(0.0, 0.0, 0.0)
        self.stop = Stop.OUT_OF_STEPS
        self._barrier = 0.0
        self.integrator, point = self._enter(integrator, np.zeros(objective.chart.size))
        self.climber = Climber(point, 1e-7 if integrator.exact else _NEGLIGIBLE)

    @property
    def point(self) -> Point:
        return self.climber.point

    def approach(self, goal: Goal = _ROUGH) -> None:
        """Come near the top as cheaply as possible."""
        steps = self._most_steps if self.integrator.exact else 30
        self._climb(_for_stepping(self.integrator), 2, goal, steps)

    def finish_named(self, rule: Integrator, noisy: bool) -> None:
        """Maximise under this very rule. The climb may have started on a cheaper one."""
        if self.integrator is not rule:
            self.approach(Goal(0.002))
            self.integrator = rule
            self._restart(_for_stepping(rule), self.point.x)
        self.climber.negligible = 1e-7
        if _for_stepping(rule) is not rule:
            self.approach(Goal(1e-4, 0.01))
            self._restart(rule, self.point.x + self.climber.step().change)
        order = 1 if rule.approximate_hessian else 2
        if rule.approximate_hessian:
            self._climb(rule, 2, _ROUGH, 10, noisy=False)
        for _ in range(3):
            goal = Goal(1e-6 if noisy else 1e-9, 0 if is_cheap(rule) else 0.004, 1e-6)
            self._climb(rule, order, goal, self._most_steps, noisy)
            if order == 2 or self.stop is Stop.OUT_OF_STEPS:
                break
            probed = probed_at(self.objective, rule, self.point.x)
            self.climber.point = self._penalised(probed, self._barrier)
            step = self.climber.step()
            if step.full_gain < 1e-6 and step.escape is None:
                self.stop = Stop.CONVERGED
                break
        # With huge counts, rounding in the value hides the last small gain.
        if self.stop is Stop.STALLED and self.climber.step().full_gain < _NEGLIGIBLE:
            self.stop = Stop.CONVERGED

    def finish_accurately(self) -> None:
        """Maximise, refining the rule until a finer one changes nothing that matters."""
        if not is_cheap(self.integrator):
            self.approach()
            x = self.point.x + self.climber.step().change
            if not self.integrator.exact and self.stop is Stop.CONVERGED:
                limit = promised(self.point.loglike, self.integrator.dimensions).loglike
                coefficients = self.objective.coefficients(self.integrator, x)
                tolerance = 0.7 * limit * self.objective.prepared.weight_scale
                self.integrator = self.integrator.suited(coefficients, tolerance)
            self._restart(
                self.integrator if self.integrator.exact else _for_stepping(self.integrator), x
            )
        if self.integrator.exact:
            self._polish()
            return
        # A finer rule may lead far on, or show that a coarser one was misled, so check again there.
        for _ in range(4):
            self._refine()
            checked_at = self.point.x
            self._polish()
            settled = np.linalg.norm(self.point.x - checked_at) < 0.1
            if not self._steps_left or (settled and self.stop is Stop.CONVERGED):
                break

    def _refine(self) -> None:
        """Climb and refine in turn, ending on the finer of two rules that agree if there are such."""
        last_excess = np.inf
        self.errors = Errors(np.inf, np.inf, np.inf)
        while True:
            rule, stepper = self.integrator, _for_stepping(self.integrator)
            goal = _NEAR if is_cheap(rule) else self._last_step
            self._climb(stepper, 2, goal, _STEPS_BETWEEN_CHECKS)
            if rule.on_factors and self.stop in (Stop.STALLED, Stop.AT_EDGE):
                finer: Integrator | None = self.integrators.general()
            else:
                finer = self.integrators.finer(rule)
            # Approximate Hessians are compared with their like.
            judge = finer.rough() if finer and stepper.approximate_hessian else finer
            coarse = self.point
            if not finer or not judge or (fine := self._at(judge, coarse.x, 2)).score is None:
                self._restart(rule, coarse.x)
                return
            self.errors = compare(self.objective, coarse, fine)
            # Where it costs little, keep the limits for few dimensions whatever their number.
            limits = promised(coarse.loglike, 0 if finer.work < MODEST_WORK else finer.dimensions)
            excess = self.errors.excess(limits)
            if excess <= 1 and self.stop is Stop.OUT_OF_STEPS and self._steps_left:
                continue
            self.integrator, self.climber.point = finer, fine
            onward = fine.x + self.climber.step().change
            if excess <= 1 or not self._steps_left:
                if judge is not finer:
                    self._restart(finer, onward if self._steps_left else fine.x)
                return
            if excess < last_excess / 2 and not is_cheap(finer) and not rule.on_factors:
                some = worst_clusters(self.objective, coarse, fine, excess)
                partly_finer = None if some is None else rule.finer(some)
                if partly_finer and partly_finer.work < 0.9 * finer.work:
                    self.integrator = partly_finer
                    self._restart(_for_stepping(partly_finer), onward)
            elif rule.on_factors and is_cheap(rule) and excess > _HOPELESS_EXCESS:
                self.integrator = self.integrators.general()
                self._restart(_for_stepping(self.integrator), fine.x)
            last_excess = excess

    def check_named(self) -> None:
        """Measure the error of a named rule against automatic ones, as far as it takes to tell."""
        if self.integrator.exact or self.point.score is None:
            return
        x = self.point.x
        rule, reference = self._enter(self.integrators.first(), x)
        while finer := self.integrators.finer(rule):
            coarse, reference, rule = reference, self._at(finer, x, 2), finer
            limits = promised(reference.loglike, rule.dimensions)
            named = compare(self.objective, self.point, reference).excess(limits)
            if compare(self.objective, coarse, reference).excess(limits) <= max(1, named / 3):
                break
        self.errors = compare(self.objective, self.point, reference)

    def _enter(self, rule: Integrator, x: Floats) -> tuple[Integrator, Point]:
        """The first point under a rule, or under the general one if a grid cannot give it."""
        point = self._at(_for_stepping(rule), x, 2)
        if point.score is None and rule.on_factors:
            return self._enter(self.integrators.general(), x)
        return rule, point

    @property
    def _steps_left(self) -> int:
        return max(0, self._most_steps - self.climber.steps)

    def _polish(self) -> None:
        rule = self.integrator
        self._climb(rule, 2, _TIGHT if is_cheap(rule) else self._last_step, self._most_steps)
        if self.stop is Stop.STALLED and self.climber.step().full_gain < _NEGLIGIBLE:
            self.stop = Stop.CONVERGED

    @property
    def _last_step(self) -> Goal:
        """From where one more step, not evaluated, changes no standard error by 0.5%."""
        clusters = self.objective.prepared.original.levels[0].size
        return Goal(_NEGLIGIBLE, 0.004, min(0.5, 1e-5 * clusters))

    def _restart(self, rule: Integrator, x: Floats) -> None:
        """Go on under ``rule`` from ``x``, or from where we are if ``x`` is outside the space."""
        for start in x, self.point.x:
            if (point := self._at(rule, start, 2)).score is not None:
                self.climber.point = point
                break

    def _climb(
        self, rule: Integrator, order: int, goal: Goal, steps: int, noisy: bool = True
    ) -> None:
        def report(loglike: float) -> None:
            if self._progress:
                self._progress(loglike * self.objective.prepared.weight_scale, rule.description)

        def run(goal: Goal) -> Stop:
            return self.climber.climb(
                lambda x: self._at(rule, x, order),
                goal,
                min(steps, self._steps_left),
                noisy and not rule.exact,
                report,
                impatient=has_edge and not self._barrier,
            )

        has_edge = not rule.on_factors and self._edge(self.point.x) is not None
        self.stop = run(goal)
        if self.stop is not Stop.AT_EDGE or not has_edge:
            return
        # Keep off the edge behind a barrier, and take it down as soon as the way is clear.
        steps = self._most_steps
        for weight in _BARRIERS:
            self._set_barrier(weight)
            self.climber.radius = 0.5
            self.stop = run(Goal(weight / 10))
            self._set_barrier(0.0)
            edge = self._edge(self.point.x + 2 * self.climber.step().change)
            if edge and np.isfinite(edge[0]) and (stop := run(goal)) is not Stop.AT_EDGE:
                self.stop = stop
                return
        self._set_barrier(_BARRIERS[-1])

    def _edge(self, x: Floats) -> tuple[float, Floats, Floats] | None:
        return self.objective.chart.barrier(self.objective.theta(x))

    def _set_barrier(self, weight: float) -> None:
        self.climber.point = self._penalised(self.point, weight - self._barrier)
        self._barrier = weight

    def _at(self, rule: Integrator, x: Floats, order: int) -> Point:
        return self._penalised(self.objective.at(rule, x, order), self._barrier)

    def _penalised(self, point: Point, weight: float) -> Point:
        if not weight or point.score is None or not (edge := self._edge(point.x)):
            return point
        (value, gradient, hessian), basis = edge, self.objective.basis
        if not np.isfinite(value):
            return Point(point.x, -np.inf, point.cluster_loglike)
        information = point.information
        if information is not None:
            information = information - weight * basis.T @ hessian @ basis
        loglike, score = point.loglike + weight * value, point.score + weight * gradient @ basis
        return replace(point, loglike=loglike, score=score, information=information)


def _for_stepping(rule: Integrator) -> Integrator:
    return rule if is_cheap(rule) else rule.rough()
