"""Climbing to a maximum while keeping the integration accurate."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.accuracy import Errors, compare, is_cheap, promised, worst_clusters
from lvmodels.engine.choice import Integrators
from lvmodels.engine.integrator import Integrator
from lvmodels.engine.newton import Climber, Stop
from lvmodels.engine.objective import Objective, Point

Progress = Callable[[float, str], None]

# Gains in log-likelihood. A gain of g is a distance of sqrt(2 g) standard errors.
_ROUGH = 0.5
_LAST_STEP = 5e-3  # from here one more step, not evaluated, lands within rounding of the top
_TIGHT = 1e-10
_NEGLIGIBLE = 2e-4  # 2% of a standard error
_STEPS_BETWEEN_CHECKS = 12


class Ascent:
    """A climb from the origin of an objective."""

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
        self._is_rough = not is_cheap(integrator)
        origin = np.zeros(objective.chart.size)
        point = self._at(integrator.rough() if self._is_rough else integrator, origin, 2)
        if point.score is None and self._is_rough:
            point = self._at(integrator, origin, 2)
        self.climber = Climber(point, 1e-7 if integrator.exact else _NEGLIGIBLE)

    @property
    def point(self) -> Point:
        return self.climber.point

    def approach(self, tolerance: float = _ROUGH) -> None:
        """Come near the top as cheaply as possible."""
        rule = self.integrator.rough() if self._is_rough else self.integrator
        self._climb(rule, 2, tolerance, self._most_steps if rule.exact else 30, noisy=True)

    def finish_named(self, noisy: bool) -> None:
        """Maximise under this very rule."""
        rule, self.climber.negligible = self.integrator, 1e-7
        if self._is_rough:
            self.approach()
            self.climber.point = self._at(rule, self.point.x, 2)
        order = 1 if rule.approximate_hessian else 2
        if rule.approximate_hessian:
            self._climb(rule, 2, _ROUGH, 10)
        for _ in range(3):
            self._climb(rule, order, 1e-6 if noisy else 1e-9, self._most_steps, noisy)
            if order == 2 or self.stop is Stop.OUT_OF_STEPS:
                break
            self.climber.point = self._penalised(self.objective.exact_at(rule, self.point.x))
            step = self.climber.step()
            if step.full_gain < 1e-6 and step.escape is None:
                self.stop = Stop.CONVERGED
                break

    def finish_accurately(self) -> None:
        """Maximise, refining the rule until a finer one changes nothing that matters."""
        if self._is_rough:
            self.approach()
            self._restart(self.integrator, self.point.x + self.climber.step().change)
        last_excess = np.inf
        while not self.integrator.exact:
            rule = self.integrator
            tolerance = 1e-4 if is_cheap(rule) else _ROUGH
            self._climb(rule, 2, tolerance, _STEPS_BETWEEN_CHECKS, noisy=True)
            finer = self.integrators.finer(rule)
            if finer is None:
                self.errors = self.errors if last_excess < np.inf else Errors(*[np.inf] * 3)
                break
            coarse, fine = self.point, self._at(finer, self.point.x, 2)
            self.errors = compare(self.objective, coarse, fine)
            # Where it costs little, keep the limits for few dimensions whatever their number.
            limits = promised(coarse.loglike, 0 if is_cheap(finer) else finer.dimensions)
            excess = self.errors.excess(limits)
            if fine.score is None:
                break
            if excess <= 1 and self.stop is Stop.OUT_OF_STEPS and self._steps_left:
                continue
            some = None
            if 1 < excess < last_excess / 2 and not is_cheap(finer):
                some = worst_clusters(self.objective, coarse, fine, excess)
            partly_finer = None if some is None else rule.finer(some)
            self.integrator, self.climber.point, last_excess = finer, fine, excess
            if partly_finer:
                self._restart(partly_finer, fine.x + self.climber.step().change)
            if excess <= 1 or not self._steps_left:
                checked_at = self.point.x
                self._polish()
                moved = np.linalg.norm(self.point.x - checked_at)
                if not self._steps_left or (moved < 0.1 and self.stop is not Stop.STALLED):
                    return
        self._polish()

    def check_named(self) -> None:
        """Measure the error of a named rule against automatic ones, as far as it takes to tell."""
        if self.integrator.exact or self.point.score is None:
            return
        rule, x = self.integrators.first(), self.point.x
        reference = self._at(rule, x, 2)
        while finer := self.integrators.finer(rule):
            coarse, reference, rule = reference, self._at(finer, x, 2), finer
            limits = promised(reference.loglike, rule.dimensions)
            named = compare(self.objective, self.point, reference).excess(limits)
            if compare(self.objective, coarse, reference).excess(limits) <= max(1, named / 3):
                break
        self.errors = compare(self.objective, self.point, reference)

    @property
    def _steps_left(self) -> int:
        return max(0, self._most_steps - self.climber.steps)

    def _polish(self) -> None:
        rule = self.integrator
        tolerance = _TIGHT if is_cheap(rule) else _LAST_STEP
        self._climb(rule, 2, tolerance, self._most_steps, noisy=not rule.exact)
        if self.stop is Stop.STALLED and self.climber.step().full_gain < _NEGLIGIBLE:
            self.stop = Stop.CONVERGED

    def _restart(self, rule: Integrator, x: Floats) -> None:
        """Go on under ``rule`` from ``x``, or from where we are if ``x`` is outside the space."""
        point = self._at(rule, x, 2)
        self.integrator = rule
        self.climber.point = point if point.score is not None else self._at(rule, self.point.x, 2)

    def _climb(
        self, rule: Integrator, order: int, tolerance: float, steps: int, noisy: bool = False
    ) -> None:
        def report(loglike: float) -> None:
            if self._progress:
                self._progress(loglike * self.objective.prepared.weight_scale, rule.description)

        def run(tolerance: float) -> Stop:
            return self.climber.climb(
                lambda x: self._at(rule, x, order),
                tolerance,
                min(steps, self._steps_left),
                noisy and not (rule.exact and rule is self.integrator),
                report,
            )

        self.stop = run(tolerance)
        has_edge = self.objective.chart.barrier(self.objective.theta(self.point.x)) is not None
        if self.stop is Stop.AT_EDGE and has_edge:
            # Slide along the edge from inside, behind a barrier that is then taken down.
            steps = self._most_steps
            self.climber.point = replace(self.point, x=0.9 * self.point.x)
            for self._barrier in 0.1, 1e-2, 1e-3, 1e-4, 1e-5:
                self.climber.point, self.climber.radius = self._at(rule, self.point.x, 2), 0.5
                self.stop = run(min(tolerance, self._barrier / 100))

    def _at(self, rule: Integrator, x: Floats, order: int) -> Point:
        return self._penalised(self.objective.at(rule, x, order))

    def _penalised(self, point: Point) -> Point:
        if not self._barrier or point.score is None:
            return point
        basis, weight = self.objective.basis, self._barrier
        barrier = self.objective.chart.barrier(self.objective.theta(point.x))
        assert barrier is not None
        value, gradient, hessian = barrier
        if not np.isfinite(value):
            return Point(point.x, -np.inf, point.cluster_loglike)
        information = point.information
        return replace(
            point,
            loglike=point.loglike + weight * value,
            score=point.score + weight * gradient @ basis,
            information=None
            if information is None
            else information - weight * basis.T @ hessian @ basis,
        )
