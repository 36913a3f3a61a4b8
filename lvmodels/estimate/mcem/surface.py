"""E-steps in the optimiser's coordinates, and the M-step that they support."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.coefficients import CoefficientMap
from lvmodels.core.prepare import Prepared
from lvmodels.estimate.mcem.expectation import Sampler, Spread
from lvmodels.estimate.newton import newton_step
from lvmodels.estimate.objective import objective_about

# Where constraints leave an edge, a barrier keeps steps inside it, at this cost in log-likelihood.
_BARRIER = 0.01
_MOST_BARRIER_FALL = 2.0
_NEGLIGIBLE_GAIN = 0.01
# Added in every direction, so that noise does not drive a run along a ridge of equal likelihood.
_LEAST_INFORMATION = 0.5
_ESCAPE_GAIN = 0.05


class Curvature:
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
        roots = np.sqrt(np.abs(sizes) + 1e-12 * np.abs(sizes).max(initial=0) + 1e-100)
        whiten = turn / roots
        self.fractions, own = np.linalg.eigh(whiten.T @ (spread.observed + ridge) @ whiten)
        self._axes, self._duals = whiten @ own, (turn * roots) @ own
        noise = self._axes.T @ spread.observed_error @ self._axes
        most = np.linalg.norm(noise, axis=0) + 1e-12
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
class Reading:
    """An E-step at ``x``. Like the objective, it is divided by the mean sampling weight."""

    x: Floats
    loglike: float
    loglike_error: float
    score: Floats
    effective_share: float = 0.0
    curvature: Curvature | None = None
    cluster_scores: Floats | None = None


class Surface:
    """The log-likelihood near some values, read by Monte Carlo."""

    def __init__(self, prepared: Prepared, sampler: Sampler, values: Floats) -> None:
        self.sampler = sampler
        self.objective = objective_about(prepared, values)
        self._map = CoefficientMap(prepared.problem, self.objective.chart)

    def read(
        self, x: Floats, draws: int, survey: bool = False, by_cluster: bool = False
    ) -> Reading:
        """An E-step. A survey also centres the draws afresh and measures the `Curvature`."""
        objective, basis = self.objective, self.objective.basis
        theta = objective.theta(x)
        mapped = self._map.at(theta, 1)
        if not np.isfinite(mapped.value).all():
            return Reading(x, -np.inf, 0.0, x * np.nan)
        if survey:
            self.sampler.centre(mapped.value)
        found = self.sampler.expect(mapped.value, draws, survey, by_cluster)
        if not np.isfinite(found.loglike):
            return Reading(x, -np.inf, 0.0, x * np.nan)
        scale, chain = objective.prepared.weight_scale, mapped.jacobian @ objective.tangent(theta)
        _, push, stiffness = self._barrier(x)
        reading = Reading(
            x,
            found.loglike / scale,
            np.sqrt(found.loglike_variance) / scale,
            found.score @ chain / scale + _BARRIER * push,
            found.effective_share,
            cluster_scores=None if found.cluster_scores is None else found.cluster_scores @ chain,
        )
        if found.spread is None:
            return reading
        complete, observed, error, variance = (chain.T @ m @ chain / scale for m in found.spread)
        observed -= basis.T @ objective.bending(mapped, theta, found.score) @ basis / scale
        stiffness = _BARRIER * stiffness
        spread = Spread(complete + stiffness, observed + stiffness, error, variance / scale)
        return replace(reading, curvature=Curvature(spread))

    def inside(self, x: Floats, step: Floats) -> Floats:
        """``x`` plus as much of the step as stays well within the parameter space."""
        least = self._barrier(x)[0] - _MOST_BARRIER_FALL
        for share in 0.5 ** np.arange(40):
            if self._barrier(x + share * step)[0] >= least:
                return x + share * step
        return x

    def _barrier(self, x: Floats) -> tuple[float, Floats | float, Floats | float]:
        """Its value, its gradient and minus its Hessian."""
        barrier = self.objective.chart.barrier(self.objective.theta(x))
        if barrier is None:
            return 0.0, 0.0, 0.0
        basis = self.objective.basis
        return barrier[0], barrier[1] @ basis, -basis.T @ barrier[2] @ basis
