"""The iterations of Monte Carlo EM."""

from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.estimate.mcem.surface import Curvature, Reading, Surface
from lvmodels.estimate.objective import Objective

# Lengths are root-mean-square changes in the linear predictors.
_SHORTEST_STEP, _LONGEST_STEP = 1e-6, 1.0
_SURVEY_DISTANCE = 0.1
_MOST_BETWEEN_SURVEYS = 25
_MOST_RETREATS = 6
_CALM_FRACTION = 0.2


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

    def __init__(self, surface: Surface) -> None:
        self.surface = surface
        self.x = np.zeros(self.surface.objective.chart.size)
        self.iterates: list[Iterate] = []
        self._least_fraction, self._radius = 1.0, _LONGEST_STEP
        self._surveyed_at, self._survey_due = self.x, 0
        # Cheap E-steps that proved too noisy; each doubles the wait before the next is tried.
        self._spoiled = self._retry_at = 0
        self._calm = False
        self.last: Reading
        self.curvature: Curvature

    def iterate(self, draws: int, calm: bool) -> None:
        """``calm`` accelerates less and minds noise less, as suits a long run near the top."""
        self._calm = calm
        if self.iterates and draws != self.iterates[-1].draws:
            self._survey_due = 0
        promised = self.gain if self.iterates else np.inf
        reading = self._read(draws)
        if not (self.iterates or np.isfinite(reading.loglike)):
            raise ValueError(
                "The likelihood is zero or undefined at the starting values. Check start_params "
                "and the constraints."
            )
        for _ in range(_MOST_RETREATS):
            if not self._fell_to(reading):
                break
            self._retreat()
            reading = self._read(draws)
        if not np.isfinite(reading.loglike):
            reading = self.last
        elif reading.curvature is not None:
            self.curvature = reading.curvature
        length = np.linalg.norm(self.x - self.last.x) if self.iterates else 0.0
        self.last = reading
        if self.gain > promised and length > _SURVEY_DISTANCE:
            # The step left more to gain than it found, as it does on a curved ridge.
            self._radius = min(self._radius, float(length) / 3)
        self._least_fraction = max(self._least_fraction, _CALM_FRACTION * calm)
        self._step()
        variance = self.curvature.spread.score_variance
        self.iterates.append(Iterate(self.x, reading.loglike, draws, variance))
        self._least_fraction /= 3
        self._radius = min(1.5 * self._radius, _LONGEST_STEP)

    @property
    def gain(self) -> float:
        """What a full step promised at the last E-step."""
        return self.curvature.gain(self.last.score)

    def _read(self, draws: int) -> Reading:
        """A survey, unless the last one still serves and a much cheaper E-step will do."""
        count = len(self.iterates)
        if self._retry_at <= count < self._survey_due:
            usual = (10 if self._calm else 3) * self.curvature.noise
            # Wandering by Monte Carlo error alone changes the curvature little.
            reach = _SURVEY_DISTANCE * (1 if self.gain > usual + 0.1 else 5)
            if np.linalg.norm(self.x - self._surveyed_at) < reach:
                reading = self.surface.read(self.x, draws)
                # Where posteriors are narrow, old centres and the plain score are too noisy.
                expected = usual + self.gain * (1 if self._calm else 0.5)
                if self.curvature.gain(reading.score) < expected:
                    self._spoiled = max(self._spoiled - 1, 0)
                    return reading
                self._retry_at = count + 2**self._spoiled
                self._spoiled += 1
        self._surveyed_at, self._survey_due = self.x, count + min(1 + count, _MOST_BETWEEN_SURVEYS)
        return self.surface.read(self.x, draws, survey=True)

    def _fell_to(self, reading: Reading) -> bool:
        if not self.iterates:
            return False
        noise = np.hypot(reading.loglike_error, self.last.loglike_error)
        allowed = 0.2 + 4 * (noise + self.curvature.noise)
        return not reading.loglike > self.last.loglike - allowed

    def _retreat(self) -> None:
        self._radius = max(float(np.linalg.norm(self.x - self.last.x)) / 4, _SHORTEST_STEP)
        self._least_fraction = min(1.0, 10 * max(self._least_fraction, 1e-3))
        self._step()
        self.iterates[-1] = self.iterates[-1]._replace(x=self.x)
        self._survey_due = 0

    def _step(self) -> None:
        step = self.curvature.step(self.last.score, self._least_fraction, self._radius)
        self.x = self.surface.inside(self.last.x, step)


# An SD this small is tried at zero, and stays there if that loses this little log-likelihood.
_NEAR, _NEAR_IN_SE = 0.1, 0.5
_MOST_LOSS = 0.02


class Estimate:
    """The optimiser's coordinates hold rotation and signs still, so they can be averaged."""

    def __init__(self, objective: Objective, points: Floats, curvature: Curvature) -> None:
        chart, structure = objective.chart, objective.chart.structure
        self._objective = objective
        self._moves = np.linalg.inv(objective.basis)  # by a unit of each of the chart's coordinates
        sds = np.array([variable.sd for variable in structure.variables])
        is_sd = np.isin(chart.coordinates, np.setdiff1d(sds, chart.positive))
        # The sign of an SD means nothing unless a correlation shares it.
        unsigned = is_sd & ~np.isin(chart.coordinates, sds[structure.correlated.sum(axis=1) > 1])
        thetas = objective.origin + np.asarray(points) @ objective.basis.T
        thetas = np.where(unsigned, np.copysign(thetas, thetas[-1]), thetas)
        self._theta = thetas.mean(axis=0)
        deviations = (thetas - self._theta) @ self._moves.T
        #: The covariance of the iterates.
        self.scatter = deviations.T @ deviations / max(len(points) - 1, 1)
        self._zero: Bools = (
            is_sd
            & (np.abs(self._bending(curvature)) < _NEAR_IN_SE**2)
            & (np.linalg.norm(self._moves * self._theta, axis=0) < _NEAR)
        )

    @property
    def x(self) -> Floats:
        return self._moves @ (self._theta * ~self._zero - self._objective.origin)

    def release(self, reading: Reading) -> bool:
        """Give back the SDs that this E-step at `x` shows to be worth it; True if there are any."""
        costly = self._zero.copy()
        if reading.curvature is not None:
            # About zero the log-likelihood is a quadratic in the variance.
            slope = reading.score @ self._moves * self._theta
            costly &= slope / 2 - self._bending(reading.curvature) / 4 > _MOST_LOSS
        self._zero &= ~costly
        return bool(costly.any())

    def apart(self, matrix: Floats) -> Floats:
        """Information with each SD of zero on its own, as symmetry has it but for error."""
        own, zero = self._moves.T @ matrix @ self._moves, self._zero
        own = own * np.outer(~zero, ~zero) + np.diag(zero * np.abs(np.diag(own)))
        return self._objective.basis.T @ own @ self._objective.basis

    def _bending(self, curvature: Curvature) -> Floats:
        stiffness = np.einsum("xk,xk->k", self._moves, curvature.spread.observed @ self._moves)
        return stiffness * self._theta**2
