"""Newton's method in a trust region."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import linalg

from lvmodels.arrays import Floats
from lvmodels.estimate.fit import Status
from lvmodels.estimate.objective import Point

# A Newton step this long for a negligible gain runs along a ridge, or towards infinity.
_LONG_STEP = 0.25
# A shorter step changes the log-likelihood by less than its rounding, which is this share of it.
_SMALLEST_RADIUS, _ROUNDING = 1e-9, 1e-11
# Beside this curvature, an ordinary one keeps six digits.
_SHARPEST = 1e10
# So much curvature means residuals at the rounding of the responses, and no finite maximum.
_BEYOND_ROUNDING = 1e28
# Curvature under this share of the largest is rounding; the second stands in if there is none.
_FLAT, _LEAST_CURVATURE = 1e-15, 1e-100
# As multiples of a negligible gain: one that is worth a long step, and upward curvature that is
# worth an escape. That must also be so many times the rounding.
_CLEAR_GAIN, _CLEAR_CURVATURE, _ABOVE_ROUNDING = 100, 10, 1e3
# A damped step may be this much longer than the radius.
_OVERRUN = 1.05
# Shares of its predicted gain that make a step poor or good.
_POOR_SHARE, _GOOD_SHARE = 0.25, 0.6
# A climb is at an edge once so many steps have left the parameter space.
_MOST_OUTSIDE = 12
# The least noise in a value whose nodes move, and the least share of its gain that an escape keeps.
_LEAST_NOISE, _ESCAPE_SHARE = 0.01, 0.1
# An update that leaves under this share of the curvature would make the next step too long.
_LEAST_UPDATE = 0.05
#: For a new attempt, after the radius has shrunk.
FRESH_RADIUS = 0.5


class NewtonStep(NamedTuple):
    change: Floats
    gain: float  # that the quadratic model predicts
    full_gain: float  # the same without the trust region
    escape: Floats | None  # the direction of the most upward curvature, scaled to a gain of 1

    @property
    def length(self) -> float:
        return float(np.linalg.norm(self.change))


def newton_step(score: Floats, information: Floats, radius: float, negligible: float) -> NewtonStep:
    """The step, with upward curvature treated as downward.

    Directions that would take a long step for a gain under ``negligible`` are left alone.
    """
    if not len(score):
        return NewtonStep(score, 0.0, 0.0, None)
    triangle, failed = linalg.lapack.dpotrf(information)
    if not failed:
        change = linalg.lapack.dpotrs(triangle, score)[0]
        length, gain = np.linalg.norm(change), float(score @ change) / 2
        if length <= radius and (length < _LONG_STEP or gain > _CLEAR_GAIN * negligible):
            return NewtonStep(change, gain, gain, None)
    # Scaled down, a very sharp direction does not drown the digits of the others.
    scale = np.sqrt(np.maximum(np.abs(information.diagonal()) / _SHARPEST, 1))
    signed, axes = np.linalg.eigh(information / np.outer(scale, scale))
    axes /= scale[:, None]
    floor = _FLAT * max(np.abs(signed).max(), _LEAST_CURVATURE)
    curvature, slope = np.maximum(np.abs(signed), floor), score @ axes
    slope[(np.abs(slope) > _LONG_STEP * curvature) & (slope**2 < 2 * negligible * curvature)] = 0
    slope[(curvature < negligible) & (np.abs(slope) < negligible)] = 0
    full_gain, damping = float(slope**2 @ (1 / curvature)) / 2, 0.0
    while (length := np.linalg.norm(along := slope / (curvature + damping))) > _OVERRUN * radius:
        damping += (length / radius - 1) / ((along / length) ** 2 @ (1 / (curvature + damping)))
    gain = float(slope @ along - along**2 @ curvature / 2) if damping else full_gain
    escape = None
    if signed[0] < -max(_ABOVE_ROUNDING * floor, _CLEAR_CURVATURE * negligible):
        escape = axes[:, 0] * np.copysign(np.sqrt(-2 / signed[0]), score @ axes[:, 0])
    return NewtonStep(axes @ along, gain, full_gain, escape)


def next_radius(radius: float, length: float, share: float) -> float:
    """The trust radius after a step of this length made this share of its predicted gain."""
    if not share > 0:
        return length / 4
    if share < _POOR_SHARE:
        return length / 2
    return max(radius, 2.5 * length) if share > _GOOD_SHARE else radius


class Goal(NamedTuple):
    """Near enough: under ``gain`` to go, or a step under ``length`` that gains under ``most``.

    Such a step must also be ``harmless``, which takes a point and the step from it.
    """

    gain: float
    length: float = 0.0
    most: float = np.inf
    harmless: Callable[[Floats, Floats], bool] | None = None

    def is_met(self, x: Floats, step: NewtonStep) -> bool:
        if step.full_gain <= self.gain:
            return True
        short = step.gain == step.full_gain <= self.most and step.length <= self.length
        short &= step.escape is None  # else tiny escapes would do the work of this one step
        return short and (self.harmless is None or self.harmless(x, step.change))


@dataclass
class Climber:
    """The state of an ascent, which can go on under another rule."""

    point: Point
    negligible: float
    radius: float = 1.0
    steps: int = 0
    _no_escape: Point | None = None  # where that was last tried in vain

    def step(self) -> NewtonStep:
        assert self.point.score is not None and self.point.information is not None
        return newton_step(self.point.score, self.point.information, self.radius, self.negligible)

    def climb(
        self,
        evaluate: Callable[[Floats], Point],
        goal: Goal,
        most_steps: int,
        noisy: bool = False,
        patience: int = 40,
        after_step: Callable[[Point], bool] | None = None,
        impatient: bool = False,
    ) -> Status:
        """Step until the goal is met and no direction curves upward.

        Where ``evaluate`` gives no information, the last is updated by the BFGS formula. ``noisy``
        says that the score is not quite the gradient of the value, as when nodes move.
        It stalls after more than ``patience`` small steps have failed, and stops when
        ``after_step`` returns False.
        ``impatient`` gives up at once if steps keep leaving the parameter space.
        """
        last_step, outside, failures = self.steps + most_steps, 0, 0
        while True:
            assert self.point.information is not None
            if np.abs(self.point.information).max(initial=0) > _BEYOND_ROUNDING:
                return Status.AT_EDGE
            step = self.step()
            if goal.is_met(self.point.x, step):
                if step.escape is None or not self._escape(evaluate, step.escape):
                    return Status.CONVERGED
            elif self.steps >= last_step:
                return Status.OUT_OF_STEPS
            else:
                trial = evaluate(self.point.x + step.change)
                outside += trial.score is None and (impatient or step.gain < step.full_gain)
                if not self._accept(trial, step, noisy):
                    belied = _gain_by_score(self.point, trial) > step.gain / 2
                    failures += trial.score is not None and (step.gain < 1 or belied)
                    if outside > (1 if impatient else _MOST_OUTSIDE):
                        return Status.AT_EDGE
                    if self.radius < _SMALLEST_RADIUS or failures > patience:
                        self.radius = FRESH_RADIUS
                        return Status.STALLED
                    continue
            self.steps += 1
            if after_step and not after_step(self.point):
                return Status.OUT_OF_STEPS

    def _accept(self, trial: Point, step: NewtonStep, noisy: bool) -> bool:
        old = self.point
        assert old.score is not None and old.information is not None
        gain = trial.value - old.value
        if trial.score is not None and gain < 0.5 * step.gain:
            # Near the top the value drowns in noise before the score does, so trust the score.
            by_score = _gain_by_score(old, trial)
            rounding = _ROUNDING * (1 + abs(old.value))
            noise = min(_LEAST_NOISE + step.gain**0.5, 1) if noisy else rounding
            left = newton_step(trial.score, old.information, np.inf, self.negligible).full_gain
            if abs(gain - by_score) < noise and left < step.full_gain:
                gain = by_score
        share = 0.0 if trial.score is None else gain / step.gain
        self.radius = next_radius(self.radius, step.length, share)
        if trial.score is None or not gain > 0:
            return False
        if trial.information is None:
            fall = old.score - trial.score
            trial = replace(trial, information=_bfgs(old.information, step.change, fall))
        self.point = trial
        return True

    def _escape(self, evaluate: Callable[[Floats], Point], direction: Floats) -> bool:
        """Leave a saddle, such as a column of zeros in a Cholesky factor, if that gains."""
        if self._no_escape is self.point:
            return False
        longest = min(1.0, 0.5 / float(np.linalg.norm(direction)))
        for share in longest, longest / 4, longest / 16:
            if share**2 < self.negligible:
                break
            trial = evaluate(self.point.x + share * direction)
            if (
                trial.score is not None
                and trial.value > self.point.value + _ESCAPE_SHARE * share**2
            ):
                known = self.point.information if trial.information is None else trial.information
                self.point = replace(trial, information=known)
                return True
        self._no_escape = self.point
        return False


def _gain_by_score(old: Point, new: Point) -> float:
    if old.score is None or new.score is None:
        return -np.inf
    return float((old.score + new.score) @ (new.x - old.x)) / 2


def _bfgs(information: Floats, change: Floats, fall: Floats) -> Floats:
    predicted = information @ change
    expected, observed = float(change @ predicted), float(change @ fall)
    if min(expected, observed) <= 0 or observed < _LEAST_UPDATE * expected:
        return information
    return information - np.outer(predicted, predicted) / expected + np.outer(fall, fall) / observed
