"""Maximising the likelihood with one parameter held, outwards from its estimate."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.fit import Fit
from lvmodels.engine.maximising.fitting import maximise
from lvmodels.engine.problem import Problem
from lvmodels.engine.restrictions import Restrictions
from lvmodels.engine.structure import Kind

# The root is that of twice the loss in log-likelihood: about the distance in standard errors.
_ROOT_STEP = 0.6
_ROOT_TOLERANCE = 0.002
_MOST_STEPS = 25
_MOST_FAILURES = 4
# A profile has levelled off once a far step, of many `Profiler.unit`, loses this little.
_LEVEL_LOSS = 0.02
_FAR_UNITS = 4


class Point(NamedTuple):
    value: float
    loglike: float  # NaN if the fit failed
    values: Floats
    failure: str = ""


class Side(NamedTuple):
    """The points on one side of the estimate, and the end of the likelihood interval there."""

    points: list[Point]
    limit: float  # infinite, or the end of the parameter's range, if the data set none; NaN if lost


@dataclass(frozen=True, eq=False)
class Profiler:
    """Each result depends only on its arguments, so any worker may compute it."""

    problem: Problem
    fit: Fit
    number: int  # of the parameter
    error: float  # its standard error, or NaN
    slope: Floats  # how the other estimates change with it

    @property
    def top(self) -> Point:
        return Point(float(self.fit.values[self.number]), self.fit.loglike, self.fit.values)

    @property
    def range(self) -> tuple[float, float]:
        kind = self.problem.structure.parameters[self.number].kind
        if kind is Kind.CORR:
            return -1.0, 1.0
        return (0.0 if kind in (Kind.SD, Kind.DISPERSION) else -np.inf), np.inf

    @property
    def unit(self) -> float:
        """A change that moves the linear predictors by about 1."""
        unit = float(np.linalg.norm(self.fit.jacobian[self.number]))
        # On the boundary, a parameter may be stationary in the optimiser's coordinates.
        lost = not np.isfinite(unit) or (self.number in self.fit.boundary and unit < 1e-4)
        return 1.0 if lost or self.range[1] == 1 else unit

    def root(self, point: Point) -> float:
        return float(np.sqrt(2 * max(self.fit.loglike - point.loglike, 0)))

    def along(self, values: list[float]) -> list[Point]:
        """At these values in turn, each fit starting from those before it."""
        points: list[Point] = []
        for value in values:
            points.append(self._at(value, points))
        return points

    def outwards(self, sign: int, root: float, known: list[Point], refine: bool) -> Side:
        """Go on from the ``known`` points of one side until the profile passes ``root``."""
        points, edge = list(known), self.range[sign > 0]
        # A dispersion only approaches zero.
        is_open = self.problem.structure.parameters[self.number].kind is Kind.DISPERSION
        barrier, failures = edge, 0
        for _ in range(_MOST_STEPS):
            good = self._good(points)
            last = good[-1]
            if self.root(last) >= root:
                return self._crossing(self._filled(points), root, refine)
            if last.value == edge or self._is_level(good, edge):
                return Side(points, edge)
            value = last.value + sign * self._step(good)
            if sign * (value - barrier) >= 0:
                reachable = barrier == edge and not (is_open or failures)
                value = edge if reachable else barrier + (last.value - barrier) / 5
            points.append(self._at(value, points))
            if points[-1].failure:
                barrier, failures = value, failures + 1
                if failures == _MOST_FAILURES:
                    break
        return Side(points, np.nan)

    def _good(self, points: list[Point]) -> list[Point]:
        """The estimate, then the successful points from near to far."""
        good = {point.value: point for point in (*points, self.top) if not point.failure}
        return sorted(good.values(), key=lambda point: abs(point.value - self.top.value))

    def _step(self, good: list[Point]) -> float:
        if len(good) == 1:
            return float(np.fmin(_ROOT_STEP * self.error, self.unit / 2))
        rise = max(self.root(good[-1]) - self.root(good[-2]), 1e-9)
        return abs(good[-1].value - good[-2].value) * float(np.clip(_ROOT_STEP / rise, 0.3, 3))

    def _is_level(self, good: list[Point], edge: float) -> bool:
        if len(good) < 4:
            return False
        top, (before, last) = self.top.value, good[-2:]
        if np.isfinite(edge):
            far = abs(last.value - edge) < 1e-3 * abs(top - edge)
        else:
            reach = abs(last.value - top)
            far = reach > max(_FAR_UNITS * self.unit, 2 * abs(before.value - top))
        return far and before.loglike - last.loglike < _LEVEL_LOSS

    def _filled(self, points: list[Point]) -> list[Point]:
        """With further points wherever a step rose much more than was meant."""
        for _ in range(4):
            good = self._good(points)
            roots = np.minimum([self.root(point) for point in good], 4)
            gap = int(np.diff(roots).argmax())
            if roots[gap + 1] - roots[gap] < 2 * _ROOT_STEP or points[-1].failure:
                break
            points = [*points, self._at((good[gap].value + good[gap + 1].value) / 2, points)]
        return points

    def _crossing(self, points: list[Point], root: float, refine: bool) -> Side:
        from scipy.interpolate import PchipInterpolator

        for _ in range(8):
            good = self._good(points)
            distances = [abs(point.value - self.top.value) for point in good]
            excess = [self.root(point) - root for point in good]
            distance = PchipInterpolator(distances, excess).solve(0, extrapolate=False)
            limit = self.top.value + np.sign(good[-1].value - self.top.value) * distance[0]
            if not refine or np.abs(excess).min() < _ROOT_TOLERANCE:
                break
            points = [*points, self._at(limit, points)]
            if points[-1].failure:
                return Side(points, np.nan)
        return Side(points, float(limit))

    def _at(self, value: float, known: list[Point]) -> Point:
        if value == self.top.value:
            return self.top
        structure, rule = self.problem.structure, self.fit.integration
        restrictions = structure.restrictions
        matrix = np.vstack([restrictions.matrix, np.eye(1, len(self.slope), self.number)])
        held = Restrictions.solve(matrix, np.append(restrictions.constants, value))
        problem = replace(self.problem, structure=replace(structure, restrictions=held))

        near, *others = sorted(self._good(known), key=lambda point: abs(point.value - value))
        slope = self.slope
        if others:
            slope = (others[0].values - near.values) / (others[0].value - near.value)
        failure = ""
        for start in near.values + slope * (value - near.value), near.values, None:
            if start is not None:
                start = held.origin + held.basis @ start[held.free]
                if not _in_range(problem, start):
                    continue
            try:
                fit = maximise(problem, start=start, method=rule.method, points=rule.points)
            except ValueError:
                failure = failure or "the likelihood is undefined there"
                continue
            if fit.converged:
                return Point(value, fit.loglike, fit.values)
            failure = fit.message
        return Point(value, np.nan, np.full(len(slope), np.nan), failure)


def _in_range(problem: Problem, values: Floats) -> bool:
    structure = problem.structure
    return bool(
        (values[structure.of_kind(Kind.SD, Kind.DISPERSION)] >= 0).all()
        and (np.abs(values[structure.of_kind(Kind.CORR)]) <= 1).all()
    )
