"""One climb of a criterion, which can change rules on the way."""

from collections.abc import Callable

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.estimate.criterion import Criterion
from lvmodels.estimate.fit import Status
from lvmodels.estimate.newton import FRESH_RADIUS, Climber, Goal
from lvmodels.estimate.objective import Point
from lvmodels.integrate.integrator import Integrator

Progress = Callable[[float, str], None]

# A gain of g in the log-likelihood is a distance of sqrt(2 g) standard errors; this is 2% of one.
NEGLIGIBLE = 2e-4
#: Newton's error after a step is about the square of its length, so a short one needs no check.
ROUGH = Goal(0.5, 0.07)
# A rule that has not been checked is trusted until the steepness reaches this, or grows by this.
_STEEP, _STEEPER = 4.0, 1.5
_STEPS_BEFORE_BFGS = 3
# The barrier's weights in turn. The last costs far less than any digit that is printed.
_BARRIERS = (0.3, 0.03, 3e-3, 3e-4, 3e-5)
#: In place of `NEGLIGIBLE`, where the value is smooth to rounding.
NEGLIGIBLE_IF_SMOOTH = 1e-7


def first_point(criterion: Criterion, rule: Integrator, x: Floats) -> tuple[Integrator, Point]:
    """The rule to step with, which is another if this one cannot evaluate ``x``, and its point."""
    point = criterion.at(rule.for_steps(), x)
    if point.score is None and (other := rule.fallback()):
        return first_point(criterion, other, x)
    return rule, point


class Ascent:
    """A climb from ``x``, by default the objective's origin. It may be evaluated already.

    ``rule`` is the one it has reached, and ``criterion`` includes any barrier that is still up.
    """

    def __init__(
        self,
        criterion: Criterion,
        rule: Integrator,
        most_steps: int,
        progress: Progress | None = None,
        x: Floats | Point | None = None,
        steps: int = 0,
    ) -> None:
        self.objective = criterion.objective
        self.criterion = self._without_barrier = criterion
        self._most_steps, self._progress, self._barrier = most_steps, progress, 0.0
        self.status = Status.OUT_OF_STEPS
        x = np.zeros(self.objective.parameterisation.size) if x is None else x
        self.rule, point = (rule, x) if isinstance(x, Point) else first_point(criterion, rule, x)
        negligible = NEGLIGIBLE_IF_SMOOTH if rule.exact else NEGLIGIBLE
        self.climber = Climber(point, negligible, steps=steps)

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

    def adopt(self, rule: Integrator, point: Point) -> None:
        """Go on under another rule, from a point that it has evaluated."""
        self.rule, self.climber.point = rule, point

    def change_rule(self, rule: Integrator, x: Floats) -> None:
        self.rule = rule
        self.restart(rule.for_steps(), x)

    def restart(self, rule: Integrator, x: Floats) -> None:
        """Evaluate ``x`` and go on from there, or from where we are if it is outside the space."""
        for start in x, self.point.x:
            if (point := self.criterion.at(rule, start)).score is not None:
                self.climber.point = point
                break

    def approach(self, goal: Goal = ROUGH, steps: int = 30, patience: int = 2) -> None:
        """Climb cheaply under a rule that has not been checked, but not far from where it began."""
        if self.rule.exact:
            rough = self.rule.for_steps()
            self.climb(rough, goal, None if rough is self.rule else steps)
            return
        limit = max(_STEEP, _STEEPER * self.objective.steepness(self.point.x))

        def strayed(x: Floats) -> bool:
            return self.objective.steepness(x) > limit

        rough, order = self.rule.for_steps(), 2
        if self.rule.is_expansion:  # its Hessian serves only at first, and BFGS then does better
            self.climb(rough, ROUGH, _STEPS_BEFORE_BFGS, patience=patience, strayed=strayed)
            order = 1
        self.climb(rough, goal, steps, order=order, patience=patience, strayed=strayed)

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
        # A rule that can hand over does so at an edge.
        has_edge = not rule.has_fallback and self.objective.clearance(self.point.x) is not None

        def after_step(point: Point) -> bool:
            if self._progress:
                self._progress(
                    point.loglike * self.objective.prepared.weight_scale, rule.description
                )
            return strayed is None or not strayed(point.x)

        def run(goal: Goal, steps: int | None) -> Status:
            return self.climber.climb(
                lambda x: self.criterion.at(rule, x, order),
                goal,
                self.steps_left if steps is None else min(steps, self.steps_left),
                noisy,
                patience if noisy else 40,
                after_step,
                impatient=has_edge and not self._barrier,
            )

        self.status = run(goal, steps)
        if self.status is Status.AT_EDGE and has_edge:
            self._follow_edge(lambda own: run(own or goal, None))
        # Noise in the value can hide a last small gain.
        if self.status is Status.STALLED and self.climber.step().full_gain < NEGLIGIBLE:
            self.status = Status.CONVERGED

    def _follow_edge(self, run: Callable[[Goal | None], Status]) -> None:
        """Keep off the edge behind a barrier, and take it down as soon as the way is clear."""
        for weight in _BARRIERS:
            self._set_barrier(weight)
            self.status = run(Goal(weight / 10))
            self._set_barrier(0.0)
            if self._is_clear() and (status := run(None)) is not Status.AT_EDGE:
                self.status = status
                return
        self._set_barrier(_BARRIERS[-1])

    def _is_clear(self) -> bool:
        clearance = self.objective.clearance(self.point.x + 2 * self.climber.step().change)
        return clearance is not None and bool(np.isfinite(clearance))

    def _set_barrier(self, weight: float) -> None:
        # A barrier is linear in its weight, so the point needs no new pass over the data.
        change = Criterion(self.objective).behind_barrier(weight - self._barrier)
        self.climber.point, self.climber.radius = change.add_terms(self.point), FRESH_RADIUS
        self.criterion, self._barrier = self._without_barrier.behind_barrier(weight), weight
