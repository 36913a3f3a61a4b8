"""The iterations of Monte Carlo EM: an E-step with fresh draws, then an accelerated M-step."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.estimate.criterion import Criterion
from lvmodels.estimate.fitting import IMPOSSIBLE_START
from lvmodels.estimate.newton import newton_step, next_radius
from lvmodels.estimate.objective import Point
from lvmodels.estimate.truncated_steps import e_steps
from lvmodels.integrate.sampling import Expectation, Sampler, Spread

# Where constraints leave an edge, a barrier keeps steps inside it, at this cost in log-likelihood.
# Noise could carry a step right up to the edge, so none may lose more clearance than the next.
_BARRIER, _MOST_CLEARANCE_LOST = 0.01, 2.0
# Less than a run resolves; a step from a saddle aims for the next.
_NEGLIGIBLE_GAIN, _ESCAPE_GAIN = 0.01, 0.05
# Added in every direction, so that noise does not drive a run along a ridge of equal likelihood.
_LEAST_INFORMATION = 0.5
# Lengths are root-mean-square changes in the linear predictors.
_SHORTEST_STEP, _LONGEST_STEP = 1e-6, 1.0
# The information that was last measured serves this far away, and for this many iterations.
_SAME_INFORMATION, _MOST_REUSES = 0.1, 25
_MOST_RETREATS, _MOST_HALVINGS = 6, 60
# Near the top of a long run, EM's step is lengthened by no more than the inverse of this.
_CALM_FRACTION = 0.2
# After a step that fell, by no more than the inverse of ten times this, and less after each fall.
_WARY_FRACTION = 1e-3
# A share that is rounding, and what stands for zero as a divisor.
_ROUNDING, _TINY = 1e-12, 1e-100


class LouisInformation:
    """Louis' information, along axes on which the complete-data information is the identity.

    Along each axis a *fraction* of the information is observed, and EM covers just that fraction
    of the way to the maximum. Dividing EM's step by it is Louis' acceleration, which is safe as far
    as the fraction stands clear of its Monte Carlo error.
    """

    def __init__(self, spread: Spread) -> None:
        self.spread = spread
        # Far from the maximum even the complete-data information need not be positive.
        ridge = _LEAST_INFORMATION * np.eye(len(spread.complete))
        sizes, turn = np.linalg.eigh(spread.complete + ridge)
        roots = np.sqrt(np.abs(sizes) + _ROUNDING * np.abs(sizes).max(initial=0) + _TINY)
        whiten = turn / roots
        self.fractions, own = np.linalg.eigh(whiten.T @ (spread.observed + ridge) @ whiten)
        self._axes, self._duals = whiten @ own, (turn * roots) @ own
        noise = self._axes.T @ spread.observed_error @ self._axes
        most = np.linalg.norm(noise, axis=0) + _ROUNDING
        # Noise that joins axes with very different fractions changes them only to second order.
        nearness = most / np.maximum(np.abs(self.fractions[:, None] - self.fractions), most)
        errors = np.hypot(np.linalg.norm(noise * nearness, axis=0), most / np.sqrt(len(most)))
        self._likely, self._safe = (np.maximum(np.abs(self.fractions), e) for e in (errors, most))
        self._upward = self.fractions < -2 * errors

    @property
    def is_saddle(self) -> bool:
        return bool(self._upward.any())

    @cached_property
    def covariance(self) -> Floats:
        """The inverse of the information, as far as it stands clear of its error."""
        return (self._axes / self._likely) @ self._axes.T

    @cached_property
    def noise(self) -> float:
        """The log-likelihood that the Monte Carlo error of one full step is expected to lose."""
        return float(np.vdot(self.covariance, self.spread.score_variance)) / 2

    def gain(self, score: Floats) -> float:
        """What a full step promises; `noise` is expected of it even at the maximum."""
        return float(score @ self.covariance @ score) / 2

    def step(self, score: Floats, least_fraction: float, radius: float) -> Floats:
        """EM's step, lengthened up to ``1 / least_fraction`` times, and bounded by ``radius``."""
        fractions = np.maximum(self._safe, least_fraction)
        if self.is_saddle:
            # The score is zero at a saddle, such as a wrong SD of zero, so EM would stay there.
            slope = score @ self._axes
            least = np.sqrt(-2 * _ESCAPE_GAIN * self.fractions * self._upward)
            score = self._duals @ np.copysign(np.maximum(np.abs(slope), least), slope)
        information = (self._duals * fractions) @ self._duals.T
        return newton_step(score, information, radius, _NEGLIGIBLE_GAIN).change


@dataclass(frozen=True, eq=False)
class EStep:
    """The criterion at a point by Monte Carlo, with its errors on the same scale."""

    point: Point
    error: float = 0.0  # of the value
    effective_share: float = 0.0
    information: LouisInformation | None = None

    @property
    def score(self) -> Floats:
        return self.point.x * np.nan if self.point.score is None else self.point.score


class Iterate(NamedTuple):
    x: Floats  # after the M-step
    loglike: float  # of the E-step, before it
    draws: int
    score_variance: Floats  # by Monte Carlo, as last measured


class Chain:
    """Each iteration is an E-step with fresh draws, then a step up the expected log-likelihood.

    The first step is EM's. Each later one may be accelerated three times as much as the last, and
    one that lowers the likelihood by more than its Monte Carlo error is taken back and shortened.
    """

    def __init__(self, criterion: Criterion, sampler: Sampler) -> None:
        self.objective, self.sampler = criterion.objective, sampler
        self.criterion, self._e_steps = criterion.behind_barrier(_BARRIER), e_steps(sampler)
        self.x = np.zeros(self.objective.parameterisation.size)
        self.iterates: list[Iterate] = []
        self._least_fraction, self._radius = 1.0, _LONGEST_STEP
        self._measured_at, self._measure_by = self.x, 0
        # Cheap E-steps that proved too noisy; each doubles the wait before the next is tried.
        self._spoiled = self._retry_at = 0
        self.last: EStep
        self.information: LouisInformation

    @property
    def gain(self) -> float:
        """What a full step promised at the last E-step."""
        return self.information.gain(self.last.score)

    def e_step(self, x: Floats, draws: int, order: int, by_cluster: bool = False) -> EStep:
        """With ``order`` 2 it centres the draws afresh and measures the information."""
        bare = self.objective.at(self._e_steps(draws), x, order, by_cluster)
        point, scale = self.criterion.add_terms(bare), self.objective.prepared.weight_scale
        found, chain, information = point.evaluation, point.chain, None
        if not isinstance(found, Expectation):
            return EStep(point)
        if found.spread is not None:
            assert not (chain is None or point.information is None or bare.information is None)
            complete, _, error, *variances = (chain.T @ m @ chain / scale for m in found.spread)
            complete += point.information - bare.information  # nothing of a term is missing
            spread = Spread(complete, point.information, error, *(v / scale for v in variances))
            information = LouisInformation(spread)
        return EStep(point, found.loglike_variance**0.5 / scale, found.effective_share, information)

    def iterate(self, draws: int, calm: bool) -> None:
        """``calm`` accelerates less and minds noise less, as suits a long run near the top."""
        if self.iterates:
            self._move_on(draws, calm)
        else:
            self.last = self._measure(draws)
            if self.last.information is None:
                raise ValueError(IMPOSSIBLE_START)
            self.information = self.last.information
        self._least_fraction = max(self._least_fraction, _CALM_FRACTION * calm)
        self._m_step()
        spread = self.information.spread
        variance = spread.score_variance if self.last.information else spread.plain_variance
        self.iterates.append(Iterate(self.x, self.last.point.loglike, draws, variance))
        self._least_fraction /= 3

    def _move_on(self, draws: int, calm: bool) -> None:
        """Take the E-step where the last M-step led, and adjust the trust radius by it."""
        promised = self.gain
        found = self._cheap_e_step(draws, calm) or self._measure(draws)
        for _ in range(_MOST_RETREATS):
            noise = np.hypot(found.error, self.last.error) + self.information.noise
            if found.point.value > self.last.point.value - 0.2 - 4 * noise:
                break
            self._adjust_radius(0.0)
            self._least_fraction = min(1.0, 10 * max(self._least_fraction, _WARY_FRACTION))
            self._m_step()
            self.iterates[-1] = self.iterates[-1]._replace(x=self.x)
            found = self._measure(draws)
        if found.point.score is None:
            return
        self.information = found.information or self.information
        # Noise hides what a step gained. But a long one that leaves more to gain than it found, as
        # on a curved ridge, was poor.
        is_long = np.linalg.norm(self.x - self.last.point.x) > _SAME_INFORMATION
        is_poor = is_long and self.information.gain(found.score) > promised
        self._adjust_radius(0.1 if is_poor else 1.0)
        self.last = found

    def _measure(self, draws: int) -> EStep:
        count = len(self.iterates)
        self._measured_at, self._measure_by = self.x, count + min(1 + count, _MOST_REUSES)
        return self.e_step(self.x, draws, 2)

    def _cheap_e_step(self, draws: int, calm: bool) -> EStep | None:
        """One without the information, if the last still serves and the score is not too noisy."""
        count, usual = len(self.iterates), (10 if calm else 3) * self.information.noise
        if draws != self.iterates[-1].draws or not self._retry_at <= count < self._measure_by:
            return None
        # Wandering by Monte Carlo error alone changes the information little.
        reach = _SAME_INFORMATION * (1 if self.gain > usual + 0.1 else 5)
        if np.linalg.norm(self.x - self._measured_at) >= reach:
            return None
        found = self.e_step(self.x, draws, 1)
        # Where posteriors are narrow, old centres and the plain score are too noisy.
        if self.information.gain(found.score) < usual + self.gain * (1 if calm else 0.5):
            self._spoiled = max(self._spoiled - 1, 0)
            return found
        self._retry_at = count + 2**self._spoiled
        self._spoiled += 1
        return None

    def _adjust_radius(self, share: float) -> None:
        radius = next_radius(self._radius, float(np.linalg.norm(self.x - self.last.point.x)), share)
        self._radius = min(max(radius, _SHORTEST_STEP), _LONGEST_STEP)

    def _m_step(self) -> None:
        x, clearance = self.last.point.x, self.objective.clearance
        step = self.information.step(self.last.score, self._least_fraction, self._radius)
        if (here := clearance(x)) is not None:
            for _ in range(_MOST_HALVINGS):
                there = clearance(x + step)
                if there is not None and there >= here - _MOST_CLEARANCE_LOST:
                    break
                step = step / 2
        self.x = x + step
