"""The estimate at the end of a run, with its likelihood, its information and their errors."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lvmodels.arrays import Bools, Floats
from lvmodels.core.canonical import canonical_matrix
from lvmodels.core.structure import Kind
from lvmodels.estimate.accuracy import Errors, compare, loglike_error
from lvmodels.estimate.fit import FitOptions
from lvmodels.estimate.fitting import maximise
from lvmodels.estimate.mcem.chain import Chain, EStep, LouisInformation
from lvmodels.estimate.objective import Objective, Point
from lvmodels.estimate.vanishing import overdispersion
from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.integrator import Integrator, is_cheap
from lvmodels.integrate.refine import costing_at_most, refine
from lvmodels.integrate.sampling import MOST_DRAWS

# What the last E-step, or quadrature in its place, aims for.
_AIM = Errors(loglike=0.05, shift=np.inf, se=0.05)
# Work is in evaluations of a density. A long run may spend as much again here.
_LEAST_WORK, _MOST_WORK = 2e6, 4e7
_FEWEST_DRAWS = 64
# With less information than this, the predictors are uncertain by more than 2. A flat direction
# can seem to have as much as the next, a little off its ridge.
_FLAT, _WEAK = 0.25, 2.0
# With so little of the information observed, a direction may be flat; or its error be understated.
_WEAK_FRACTION, _DOUBTFUL_FRACTION = 0.01, 0.1
# For a Monte Carlo standard error that is good to 7%.
_FEWEST_DEGREES_OF_FREEDOM = 100
# So many iterates make so many batches, each long enough to outlast their correlation.
_LONG_STRETCH, _BATCHES = 60, 10
# Over repeated runs, the noise of the scores misses up to about this share of the variance.
_SCATTER_SHARE = 0.3
# An SD this small is tried at zero, and stays there if that loses this little log-likelihood.
_NEAR, _NEAR_IN_SE, _MOST_LOSS = 0.1, 0.5, 0.02
# The same where the loss is known without noise.
_NO_LOSS = 1e-3
# An overdispersion is near its limit with less than the first to gain, and there with the second.
_NEAR_LIMIT, _AT_LIMIT = 0.5, 1e-6


class FinalInformation(NamedTuple):
    matrix: Floats
    error: float  # the largest relative one in a standard error
    rule: str


class Conclusion:
    """The estimate from the last ``window`` iterates, examined by one larger E-step."""

    def __init__(self, chain: Chain, window: int, options: FitOptions, by_cluster: bool) -> None:
        self.objective, self.iterates = chain.objective, chain.iterates
        self._chain, self._options, self._by_cluster = chain, options, by_cluster
        self.window, self._load = chain.iterates[-window:], chain.sampler.load
        self._most_work = max(_MOST_WORK, self._load * sum(it.draws for it in chain.iterates))
        least = max(_LEAST_WORK / self._load, _FEWEST_DRAWS)
        self._draws = _rounded(max(2 * self.window[-1].draws, least))
        points = np.array([iterate.x for iterate in self.window])
        self._average = _Average(self.objective, points, chain.information)
        # Noise would set an SD to zero in one run and not in the next, so quadrature decides.
        is_judged = self._first_rule.exact or self._first_rule.work <= _MOST_WORK / 4
        if is_judged:
            self._average.release_by(lambda x: chain.criterion.at(self._first_rule, x, 0).value)
        self.last = self._e_step()
        while not is_judged and self._average.release(self.last):
            self.last = self._e_step()
        if self._average.drop_overdispersion(self.last):
            self.last = self._e_step()
        self.x = self.last.point.x
        if (draws := self._draws_for(min(self._se_error() / _AIM.se, 2))) > self._draws:
            self._draws = draws
            self.last = self._e_step()

    @cached_property
    def local(self) -> LouisInformation:
        """The last E-step's, with the best information that there is at the estimate."""
        spread, observed = self._sampled.spread, self._at_estimate.matrix
        if observed is spread.observed:
            return self._sampled
        return LouisInformation(spread._replace(observed=observed, observed_error=0 * observed))

    @property
    def shortfall(self) -> float:
        """How far the estimate seems to lie below the maximum of the log-likelihood."""
        return max(0.0, self.local.gain(self.last.score) - self.local.noise)

    @property
    def is_saddle(self) -> bool:
        """Whether the likelihood curves upward in some direction."""
        return bool(np.linalg.eigvalsh(self._at_estimate.matrix).min(initial=0) < -_FLAT)

    @cached_property
    def monte_carlo_covariance(self) -> Floats:
        """The covariance of the estimate over runs with other draws.

        A long run shows it in the overlapping batch means of its second half. In a short one it is
        what the noise of each score implies for an average of Newton's steps. The few iterates'
        own scatter is too erratic to replace that, but a share of it covers what that misses.
        """
        weight, count = self._chain.sampler.weight, len(self.window)
        stretch = self.iterates[-max(count, len(self.iterates) // 2) :]
        if len(stretch) >= _LONG_STRETCH and stretch[0].draws == stretch[-1].draws:
            points, size = np.array([it.x for it in stretch]), min(count, len(stretch) // _BATCHES)
            deviations = _Average(self.objective, points, self._chain.information).deviations
            means = sliding_window_view(deviations, size, axis=0).mean(axis=-1)
            return means.T @ means / len(means) * size / count / (1 - size / len(stretch))
        variances = [iterate.score_variance for iterate in self.window]
        # Each cluster gives one degree of freedom, so a few clusters need a few more E-steps.
        clusters = np.square(weight).sum() ** 2 / (weight**4).sum()
        for _ in range(min(int(_FEWEST_DEGREES_OF_FREEDOM / clusters), 10)):
            if found := self._chain.e_step(self.x, self.window[-1].draws, 2).information:
                variances += [found.spread.score_variance] * count
        inverse = self.local.covariance
        implied = inverse @ np.mean(variances, axis=0) @ inverse
        deviations = self._average.deviations
        scatter = deviations.T @ deviations / (count - 1) if count > 1 else implied
        return (implied + _SCATTER_SHARE * scatter) / count

    @property
    def monte_carlo_shift(self) -> float:
        """The largest Monte Carlo error of an estimate, in standard errors."""
        jacobian = self.objective.jacobian(self.x)
        sampling, monte_carlo = (
            np.einsum("pk,pk->p", jacobian @ covariance, jacobian)
            for covariance in (self.local.covariance, self.monte_carlo_covariance)
        )
        return float((monte_carlo[sampling > 0] / sampling[sampling > 0]).max(initial=0)) ** 0.5

    @cached_property
    def height(self) -> tuple[Point, float]:
        """The value and its error: by quadrature where that is cheap, since that has no noise."""
        if found := self._by_quadrature(0):
            return found
        draws = self._draws_for(self.last.error / _AIM.loglike)
        last = self._chain.e_step(self.x, draws, 1) if draws > self._draws else self.last
        return last.point, last.error

    @cached_property
    def information(self) -> FinalInformation:
        """That at the estimate, or at the exact maximum nearby if it shows a ridge there.

        Off the crest of a curved ridge, however slightly, the information is not singular, and
        parameters that are not identified would seem to have standard errors.
        """
        local, objective = self._at_estimate, self.objective
        least = np.linalg.eigvalsh(local.matrix).min(initial=np.inf)
        is_weak = least < _WEAK or self._least_fraction < _WEAK_FRACTION
        if not (is_weak and is_cheap(self._first_rule)):
            return local
        problem, values = objective.prepared.original, objective.values(self.x)
        exact = maximise(problem, FitOptions(terms=self._options.terms), start=values)
        jacobian = canonical_matrix(problem, values) @ objective.jacobian(self.x)
        change = np.linalg.lstsq(exact.jacobian, jacobian, rcond=None)[0]
        there = change.T @ exact.information @ change / objective.prepared.weight_scale
        if least > 0 and np.linalg.eigvalsh(there)[0] > 0.1 * least:
            return local
        return FinalInformation(there, exact.integration.se_change, exact.integration.rule)

    @cached_property
    def _at_estimate(self) -> FinalInformation:
        """By Monte Carlo, unless that is in doubt and quadrature is affordable."""
        point, error, first = self.last.point, self._se_error(), self._first_rule
        matrix = self._sampled.spread.observed
        in_doubt = self._least_fraction < _DOUBTFUL_FRACTION and (first.exact or is_cheap(first))
        if (error > _AIM.se or in_doubt) and (found := self._by_quadrature(2)):
            point, error = found
            assert point.information is not None
            matrix = self._average.apart(point.information)
        assert point.rule is not None
        return FinalInformation(matrix, error, point.rule.description)

    def _e_step(self) -> EStep:
        found = self._chain.e_step(self._average.x, self._draws, 2, self._by_cluster)
        if found.information is None:
            return found
        spread, apart = found.information.spread, self._average.apart
        spread = spread._replace(
            observed=apart(spread.observed), observed_error=apart(spread.observed_error)
        )
        return replace(found, information=LouisInformation(spread))

    def _draws_for(self, excess: float) -> int:
        """The draws that would make an error this many times smaller, as far as they are cheap."""
        wanted = min(self._draws * excess**2, self._most_work / self._load)
        return _rounded(max(wanted, self._draws))

    def _se_error(self) -> float:
        """The largest relative error in a standard error, leaving out SDs close to zero."""
        objective, x, spread = self.objective, self.x, self._sampled.spread
        sizes, axes = np.linalg.eigh(spread.observed)
        jacobian = objective.jacobian(x)
        influence = (jacobian @ axes / np.maximum(np.abs(sizes), 1e-100)) @ axes.T
        variance = np.einsum("pk,pk->p", influence, jacobian)
        change = np.einsum("pk,pk->p", influence @ spread.observed_error, influence)
        near_zero = objective.values(x) ** 2 < 4 * variance
        firm = (variance > 0) & ~(near_zero & objective.parameterisation.structure.of_kind(Kind.SD))
        return float(np.abs(change[firm] / variance[firm]).max(initial=0)) / 2

    def _by_quadrature(self, order: int) -> tuple[Point, float] | None:
        """The point, and the error of its value or (order 2) its information; None if too dear."""
        first, most_work = self._first_rule, self._most_work * (1 if order else 3)

        def measure(rule: Integrator) -> Point:
            return self._chain.criterion.at(rule, self.x, order)

        def error(coarse: Point, fine: Point) -> float:
            objective = self.objective
            return (
                compare(objective, coarse, fine).se
                if order
                else loglike_error(objective, coarse, fine)
            )

        def excess(coarse: Point, fine: Point, rule: Integrator) -> float:
            # A dear rule need not be as exact: its error is mostly far below the last change.
            slack = 3 if rule.work > _MOST_WORK / 4 else 1
            return error(coarse, fine) / (_AIM.se if order else slack * _AIM.loglike)

        if not first.exact and first.work > most_work:
            return None
        found = refine(first, measure, excess, finer=costing_at_most(most_work))
        if not (found and found.settled and np.isfinite(found.result.value)):
            return None
        return found.result, error(found.coarser, found.result) if found.coarser else 0.0

    @property
    def _sampled(self) -> LouisInformation:
        assert self.last.information is not None
        return self.last.information

    @property
    def _least_fraction(self) -> float:
        return float(self._sampled.fractions.min(initial=1))

    @cached_property
    def _first_rule(self) -> Integrator:
        return Integrators(self.objective.prepared.problem, remember=True).first()


def _rounded(draws: float) -> int:
    """The nearest power of two, at which Sobol' points are most even."""
    return min(1 << round(np.log2(draws)), MOST_DRAWS)


class _Average:
    """The mean of iterates, in the optimiser's coordinates, which hold rotation and signs still."""

    def __init__(self, objective: Objective, points: Floats, information: LouisInformation) -> None:
        parameterisation, structure = (
            objective.parameterisation,
            objective.parameterisation.structure,
        )
        self._objective = objective
        self._moves = np.linalg.inv(
            objective.basis
        )  # by a unit of each of the parameterisation's coordinates
        sds = np.array([variable.sd for variable in structure.variables])
        is_sd = np.isin(parameterisation.coordinates, np.setdiff1d(sds, parameterisation.positive))
        # The sign of an SD means nothing unless a correlation shares it.
        unsigned = is_sd & ~np.isin(
            parameterisation.coordinates, sds[structure.correlated.sum(axis=1) > 1]
        )
        thetas = objective.origin + np.asarray(points) @ objective.basis.T
        thetas = np.where(unsigned, np.copysign(thetas, thetas[-1]), thetas)
        self._theta = thetas.mean(axis=0)
        #: Of each iterate from the mean.
        self.deviations = (thetas - self._theta) @ self._moves.T
        self._zero: Bools = (
            is_sd
            & (np.abs(self._bending(information)) < _NEAR_IN_SE**2)
            & (np.linalg.norm(self._moves * self._theta, axis=0) < _NEAR)
        )

    @property
    def x(self) -> Floats:
        return self._moves @ (self._theta * ~self._zero - self._objective.origin)

    def release(self, found: EStep) -> bool:
        """Give back the SDs that this E-step at `x` shows to be worth it; True if there are any."""
        costly = self._zero.copy()
        if found.information is not None:
            # About zero the log-likelihood is a quadratic in the variance.
            slope = found.score @ self._moves * self._theta
            costly &= slope / 2 - self._bending(found.information) / 4 > _MOST_LOSS
        self._zero &= ~costly
        return bool(costly.any())

    def release_by(self, height: Callable[[Floats], float]) -> None:
        """Keep at zero only the SDs that are no worse there, by this function of `x`."""
        candidates, self._zero = np.flatnonzero(self._zero), np.zeros_like(self._zero)
        best = height(self.x) if len(candidates) else 0.0
        for coordinate in candidates:
            self._zero[coordinate] = True
            value = height(self.x)
            self._zero[coordinate] = value > best - _NO_LOSS
            best = value if self._zero[coordinate] else best

    def drop_overdispersion(self, found: EStep) -> bool:
        """Go on to the limit of each dispersion that is best there; True if there are any.

        A run stops short of it, since on the log scale each step gains less than the last.
        """
        problem, parameterisation = (
            self._objective.prepared.problem,
            self._objective.parameterisation,
        )
        optional = [number for own in overdispersion(problem).values() for number in own]
        if not optional or found.information is None:
            return False
        is_optional = np.isin(parameterisation.coordinates, optional)
        is_optional &= problem.structure.of_kind(Kind.DISPERSION)[parameterisation.coordinates]
        outward = self._moves * np.sign(self._theta)
        slope = found.score @ outward
        stiffness = np.einsum("xk,xk->k", outward, found.information.spread.observed @ outward)
        # As a quadratic in alpha or 1 / phi, the log-likelihood then rises all the way to zero.
        far = is_optional & (np.maximum(stiffness / 2, _AT_LIMIT) < slope) & (slope < _NEAR_LIMIT)
        self._theta[far] += np.sign(self._theta[far]) * np.log(slope[far] / _AT_LIMIT)
        return bool(far.any())

    def apart(self, matrix: Floats) -> Floats:
        """Information with each SD of zero on its own, as symmetry has it but for error."""
        own, zero = self._moves.T @ matrix @ self._moves, self._zero
        own = own * np.outer(~zero, ~zero) + np.diag(zero * np.abs(np.diag(own)))
        return self._objective.basis.T @ own @ self._objective.basis

    def _bending(self, information: LouisInformation) -> Floats:
        stiffness = np.einsum("xk,xk->k", self._moves, information.spread.observed @ self._moves)
        return stiffness * self._theta**2
