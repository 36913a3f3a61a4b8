"""One climb of the likelihood, which can change rules on the way."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.estimate.fit import Status
from lvmodels.estimate.newton import Climber, Goal, Step
from lvmodels.estimate.objective import Objective, Point
from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.integrator import Integrator, is_cheap

Progress = Callable[[float, str], None]

# A gain of g in the log-likelihood is a distance of sqrt(2 g) standard errors; this is 2% of one.
NEGLIGIBLE = 2e-4
#: Newton's error after a step is about the square of its length, so a short one needs no check.
ROUGH = Goal(0.5, 0.07)
# A rule that has not been checked is trusted until the steepness reaches this, or grows by this.
_STEEP, _STEEPER = 4.0, 1.5
_BARRIERS = (0.3, 0.03, 3e-3, 3e-4, 3e-5)


def for_stepping(rule: Integrator) -> Integrator:
    return rule if rule.exact or is_cheap(rule) else rule.rough()


class Ascent:
    """A climb from ``x``, by default the objective's origin. ``rule`` is the one it has reached."""

    def __init__(
        self,
        objective: Objective,
        integrators: Integrators,
        rule: Integrator,
        most_steps: int,
        progress: Progress | None = None,
        x: Floats | None = None,
    ) -> None:
        self.objective, self.integrators = objective, integrators
        self._most_steps, self._progress, self._barrier = most_steps, progress, 0.0
        self.stop = Status.OUT_OF_STEPS
        self.rule, point = self.enter(rule, np.zeros(objective.chart.size) if x is None else x)
        self.climber = Climber(point, 1e-7 if rule.exact else NEGLIGIBLE)

    @property
    def point(self) -> Point:
        return self.climber.point

    @property
    def onward(self) -> Floats:
        """Where the next step would lead."""
        return self.point.x + self.climber.step().change

    @property
    def steps_left(self) -> int:
        return max(0, self._most_steps - self.climber.steps)

    def at(self, rule: Integrator, x: Floats, order: int = 2) -> Point:
        return self.penalised(self.objective.at(rule, x, order))

    def enter(self, rule: Integrator, x: Floats) -> tuple[Integrator, Point]:
        """The first point under a rule, or under the general one if a grid cannot give it."""
        point = self.at(for_stepping(rule), x)
        if point.score is None and rule.on_factors:
            return self.enter(self.integrators.general(), x)
        return rule, point

    def restart(self, rule: Integrator, x: Floats) -> None:
        """Go on under ``rule`` from ``x``, or from where we are if ``x`` is outside the space."""
        for start in x, self.point.x:
            if (point := self.at(rule, start)).score is not None:
                self.climber.point = point
                break

    def approach(self, goal: Goal = ROUGH, steps: int = 30, patience: int = 2) -> None:
        """Climb cheaply under a rule that has not been checked, but not far from where it began."""
        if self.rule.exact:
            self.climb(self.rule, goal)
            return
        limit = max(_STEEP, _STEEPER * self.objective.steepness(self.point.x))

        def strayed(x: Floats) -> bool:
            return self.objective.steepness(x) > limit

        self.climb(for_stepping(self.rule), goal, steps, patience=patience, strayed=strayed)

    def climb(
        self,
        rule: Integrator,
        goal: Goal,
        steps: int | None = None,
        *,
        order: int = 2,
        noisy: bool = True,
        patience: int = 3,
        strayed: Callable[[Floats], bool] | None = None,
    ) -> None:
        """`Climber.climb` under a rule; ``noisy`` and ``patience`` apply to inexact ones."""
        noisy = noisy and not rule.exact
        has_edge = not rule.on_factors and self._edge(self.point.x) is not None

        def after_step(point: Point) -> bool:
            if self._progress:
                self._progress(
                    point.loglike * self.objective.prepared.weight_scale, rule.description
                )
            return strayed is None or not strayed(point.x)

        def run(goal: Goal, steps: int | None) -> Status:
            return self.climber.climb(
                lambda x: self.at(rule, x, order),
                goal,
                self.steps_left if steps is None else min(steps, self.steps_left),
                noisy,
                patience if noisy else 40,
                after_step,
                impatient=has_edge and not self._barrier,
            )

        self.stop = run(goal, steps)
        if self.stop is Status.AT_EDGE and has_edge:
            self._follow_edge(lambda own: run(own or goal, None))
        # Noise in the value can hide a last small gain.
        if self.stop is Status.STALLED and self.climber.step().full_gain < NEGLIGIBLE:
            self.stop = Status.CONVERGED

    def penalised(self, point: Point, weight: float | None = None) -> Point:
        """The point with the barrier added, by default at its present weight."""
        weight = self._barrier if weight is None else weight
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

    def _follow_edge(self, run: Callable[[Goal | None], Status]) -> None:
        """Keep off the edge behind a barrier, and take it down as soon as the way is clear."""
        for weight in _BARRIERS:
            self._set_barrier(weight)
            self.climber.radius = 0.5
            self.stop = run(Goal(weight / 10))
            self._set_barrier(0.0)
            self.climber.radius = 0.5
            if self._is_clear(self.climber.step()) and (stop := run(None)) is not Status.AT_EDGE:
                self.stop = stop
                return
        self._set_barrier(_BARRIERS[-1])

    def _is_clear(self, step: Step) -> bool:
        edge = self._edge(self.point.x + 2 * step.change)
        return edge is not None and bool(np.isfinite(edge[0]))

    def _edge(self, x: Floats) -> tuple[float, Floats, Floats] | None:
        return self.objective.chart.barrier(self.objective.theta(x))

    def _set_barrier(self, weight: float) -> None:
        self.climber.point = self.penalised(self.point, weight - self._barrier)
        self._barrier = weight
