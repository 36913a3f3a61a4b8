"""The exact likelihood of Gaussian responses in crossed groups.

With residuals ``r`` from the mean and weights ``W = frequency / sigma**2``::

    loglike = -sum(frequency * log(sigma * sqrt(2 pi))) - log(det(H)) / 2 - F
    F = min over u of (e' W e + u' u) / 2 = r' inv(V) r / 2,      e = r - Z u

A coefficient multiplies one column, in the mean, in a dimension's slope or in ``log(sigma)``.
"""

from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.problem import Problem
from lvmodels.integrate.integrator import Evaluation, Integrator
from lvmodels.integrate.linear import FixedInformation, LinearMixed
from lvmodels.integrate.posterior import Posterior
from lvmodels.integrate.sparse.pattern import Pattern
from lvmodels.integrate.sparse.posterior import SitePosterior
from lvmodels.integrate.sparse.system import System
from lvmodels.integrate.sparse.traces import trace_mixings, trace_precision, trace_products

# What a coefficient acts on, where that is no dimension.
_MEAN, _LOG_SIGMA = -1, -2
# In units of `Integrator.work`: Python's overhead for each coefficient of the covariance.
_OVERHEAD = 8000


def exact_crossed(problem: Problem) -> Integrator | None:
    """The exact integrator, or None unless the responses are jointly normal."""
    for section, live in zip(problem.sections, problem.live(), strict=True):
        if not section.family.normal or live[section.predictors[1].columns, 1:].any():
            return None
    return CrossedGaussian(problem)


class _Observations:
    """Those of every section, one after another, with each coefficient's column."""

    def __init__(self, problem: Problem) -> None:
        sections, live = problem.sections, problem.all_live()
        self.units = np.concatenate([section.unit for section in sections])
        self.frequency = np.concatenate(
            [np.ones(len(one.y)) if one.weight is None else one.weight for one in sections]
        )
        self.columns = np.zeros((len(live), len(self.units)))
        self._levels = problem.structure.dimension_levels
        self.dimensions = len(self._levels)
        # Indexed by what is acted on: the offsets, with the response taken from the mean's.
        self._offsets = np.zeros((2, len(self.units)))
        of_sigma, row, column = np.zeros(len(live), dtype=bool), 0, 0
        for section in sections:
            own = slice(row, row + len(section.y))
            rows = slice(None) if section.row is None else section.row
            for predictor, target in zip(section.predictors, (_MEAN, _LOG_SIGMA), strict=True):
                self.columns[column:][predictor.columns, own] = predictor.design[rows].T
                of_sigma[column:][predictor.columns] = target == _LOG_SIGMA
                if predictor.offset is not None:
                    self._offsets[target, own] = predictor.offset[rows]
            self._offsets[_MEAN, own] -= section.y
            row, column = own.stop, column + section.n_columns
        self.column, place = np.nonzero(live)
        self.target = np.where(of_sigma[self.column], _LOG_SIGMA, place - 1)
        self.varying = np.flatnonzero(self.target != _MEAN)

    def _combined(self, coefficients: Floats, targets: slice) -> Floats:
        matrix = np.zeros((self.dimensions + 2, len(self.columns)))
        matrix[self.target, self.column] = coefficients
        return matrix[targets] @ self.columns

    def at(self, coefficients: Floats) -> tuple[Floats, Floats]:
        """``log(sigma)`` and the residuals."""
        log_sigma, mean = self._combined(coefficients, slice(_LOG_SIGMA, None)) + self._offsets
        return log_sigma, -mean

    def slopes_and_weights(self, coefficients: Floats) -> tuple[Floats, Floats]:
        found = self._combined(coefficients, slice(_MEAN))
        log_sigma = found[self.dimensions] + self._offsets[_LOG_SIGMA]
        return found[: self.dimensions], self.frequency * np.exp(-2 * log_sigma)

    def mixings(self, coefficients: Floats) -> Floats | None:
        """For each varying coefficient, its change in the slopes as a mixture of the slopes.

        That needs one sigma, and as many dimensions as columns at each level: lme4's terms.
        """
        if self._mixing_plan is None:
            return None
        of_sigma, row, place, columns = self._mixing_plan
        matrix, found = np.eye(self.dimensions), of_sigma.copy()
        own = np.flatnonzero(self.target[self.varying] >= 0)
        matrix[columns] = 0
        matrix[row, place] = coefficients[self.varying[own]]
        try:
            found[own, :, place] = np.linalg.inv(matrix).T[row]
        except np.linalg.LinAlgError:
            return None
        return found

    @cached_property
    def _mixing_plan(self) -> tuple[Floats, Ints, Ints, Ints] | None:
        """Sigma's mixings; and the slopes' coefficients in a square matrix, with the rows used."""
        target, column = self.target[self.varying], self.column[self.varying]
        found = np.zeros((len(target), self.dimensions, self.dimensions))
        used, row = np.unique(target[target >= 0]), np.zeros(len(target), dtype=int)
        for number in np.flatnonzero(target == _LOG_SIGMA):
            if np.ptp(constant := self.columns[column[number]]):
                return None
            found[number, used, used] = -constant[0]
        for level in np.unique(self._levels):
            dimensions = used[self._levels[used] == level]
            own = np.isin(target, dimensions)
            columns, place = np.unique(column[own], return_inverse=True)
            if len(columns) != len(dimensions):
                return None
            row[own] = dimensions[place]
        return found, row[target >= 0], target[target >= 0], used

    def each(self, coefficients: Ints) -> list[tuple[Floats, int]]:
        """The column of each, and what it acts on."""
        return [(self.columns[self.column[k]], int(self.target[k])) for k in coefficients]


class _Solution(NamedTuple):
    """The minimum that gives ``F``."""

    effects: Floats
    own: Floats  # (dimensions, rows): each row's ``u``
    errors: Floats  # e


class _Covariance:
    """``V`` at one point, and its derivatives by the coefficients on which it depends."""

    def __init__(self, rows: _Observations, system: System, coefficients: Floats) -> None:
        self.rows, self.system, self._coefficients = rows, system, coefficients
        self.varying = rows.each(rows.varying)

    def solve(self, residuals: Floats) -> _Solution:
        system = self.system
        effects = system.effects(system.weights * residuals)
        own = system.pattern.by_row(effects)
        return _Solution(effects, own, residuals - np.einsum("dn,dn->n", own, system.slopes))

    def precision_products(self, vectors: Floats) -> Floats:
        """``a' inv(V) b`` for each pair of these (count, rows) vectors."""
        system = self.system
        weighted = vectors * system.weights
        sums = system.whiten(system.transposed @ weighted.T)
        return weighted @ vectors.T - sums.T @ sums

    def pulls(self, solution: _Solution, coefficients: list[tuple[Floats, int]]) -> Floats:
        """(coefficients, rows): minus the derivative of ``W e`` at fixed ``u``, over ``W``."""
        by_target = [*solution.own, 2 * solution.errors, 1.0]
        pulls = np.empty((len(coefficients), len(solution.errors)))
        for pull, (column, target) in zip(pulls, coefficients, strict=True):
            np.multiply(column, by_target[target], out=pull)
        return pulls

    def sums(self, solution: _Solution, coefficients: list[tuple[Floats, int]]) -> Floats:
        """(effects, coefficients): ``Z_i' W e``."""
        pattern, weighted = self.system.pattern, self.system.weights * solution.errors
        found = np.zeros((pattern.size, len(coefficients)))
        for own, (column, target) in zip(found.T, coefficients, strict=True):
            if target >= 0:
                own[:] = pattern.totals(target, column * weighted)
        return found

    def moved(self, solution: _Solution) -> Floats:
        """(varying, rows): ``V_i inv(V) r``."""
        spread = self.system.matrix @ self.sums(solution, self.varying)
        return self.pulls(solution, self.varying) + spread.T

    def misfit_hessian(self, solution: _Solution, coefficients: list[tuple[Floats, int]]) -> Floats:
        """That of ``F``."""
        system, pulls = self.system, self.pulls(solution, coefficients)
        weighted = pulls * system.weights
        mixed = system.whiten(system.transposed @ weighted.T - self.sums(solution, coefficients))
        hessian = weighted @ pulls.T
        sigmas = np.flatnonzero([target == _LOG_SIGMA for _, target in coefficients])
        hessian[sigmas[:, None], sigmas] /= 2
        return hessian - mixed.T @ mixed

    @cached_property
    def _mixed_traces(self) -> tuple[Floats, Floats] | None:
        mixings = self.rows.mixings(self._coefficients)
        return None if mixings is None else trace_mixings(self.system, mixings)

    @cached_property
    def logdet_hessian(self) -> Floats:
        """That of ``log(det(H))``. A change in sigma acts as one in all of a row's slopes."""
        system, targets = self.system, self.rows.target[self.rows.varying]
        if traces := self._mixed_traces:
            with_sigma = np.minimum.outer(targets, targets) == _LOG_SIGMA
            return np.where(with_sigma, 4, 2) * traces[0] - traces[1]
        changes = [
            {target: column} if target >= 0 else dict(enumerate(-column * system.slopes))
            for column, target in self.varying
        ]
        hessian, of_sigma = -trace_products(system, changes), -4 * system.with_predictor
        columns = self.rows.columns[self.rows.column[self.rows.varying]]
        for target in set(targets.tolist()):
            if target >= 0:
                own = [*2 * system.row_covariance[target], of_sigma[target]]
            else:
                own = [*of_sigma, 4 * system.variance]
            right = np.array(own)[np.maximum(targets, -1)] * columns
            hessian[targets == target] += (columns[targets == target] * system.weights) @ right.T
        return hessian

    def expected_information(self) -> Floats:
        """``trace(inv(V) V_i inv(V) V_j) / 2``, by way of ``trace(inv(V) V_ij)``."""
        system, found = self.system, -self.logdet_hessian / 2
        spare = self.rows.frequency - system.weights * system.variance
        for i, (column, target) in enumerate(self.varying):
            for j, (other, same) in enumerate(self.varying[: i + 1]):
                if target == same == _LOG_SIGMA:
                    found[i, j] += 2 * (column * other) @ spare
                elif target == same and self._mixed_traces:
                    found[i, j] += self._mixed_traces[0][i, j]
                elif target == same:
                    selector = system.pattern.selectors[target]
                    sides = (selector.multiply(own[:, None]).tocsr() for own in (column, other))
                    found[i, j] += trace_precision(system, *sides)
                found[j, i] = found[i, j]
        return found


class CrossedGaussian(LinearMixed):
    """``cluster_loglike`` is empty unless ``by_cluster`` is set, which needs `Problem.clusters`."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self._rows = problem, _Observations(problem)
        self._pattern = Pattern(problem, self._rows.units)
        # REML asks again at the same point. Copies for steps share these.
        self._last: dict[bytes, _Covariance] = {}
        self._informations: dict[bytes, FixedInformation] = {}

    @cached_property
    def work(self) -> float:
        return (_OVERHEAD + self._pattern.work) * len(self._rows.varying)

    def for_steps(self) -> Integrator:
        """The average information (Gilmour, Thompson and Cullis 1995) needs no second traces.

        Far from the maximum it also takes better steps than the Hessian does.
        """
        rough = copy(self)
        rough.approximate_hessian = True
        return rough

    def posterior(self, values: Floats) -> Posterior:
        return CrossedGaussianPosterior(self.problem, values)

    @np.errstate(all="ignore")
    def evaluate(self, coefficients: Floats, order: int, by_cluster: bool = False) -> Evaluation:
        rows = self._rows
        parts: Floats = np.empty(0)
        try:
            covariance = self._at(coefficients)
        except np.linalg.LinAlgError:
            return Evaluation(np.nan, parts)
        log_sigma, residuals = rows.at(coefficients)
        system, solution = covariance.system, covariance.solve(residuals)
        weighted = system.weights * solution.errors
        by_row = rows.frequency * (2 * log_sigma + np.log(2 * np.pi)) + weighted * solution.errors
        by_effect = system.log_pivots + solution.effects**2
        loglike = float(by_row.sum() + by_effect.sum()) / -2
        if by_cluster:
            size, (of_rows, of_effects) = self.problem.clusters.size, self._pattern.clusters
            parts = np.bincount(of_rows, by_row, size) + np.bincount(of_effects, by_effect, size)
        if not order:
            return Evaluation(loglike, parts / -2)

        slopes = np.vstack(
            [
                weighted * solution.own - system.weights * system.with_predictor,
                weighted * solution.errors + system.weights * system.variance - rows.frequency,
                weighted,
            ]
        )
        score, scores = (slopes @ rows.columns.T)[rows.target, rows.column], None
        every = rows.each(np.arange(len(coefficients)))
        if by_cluster:
            scores = np.column_stack([np.bincount(of_rows, x * slopes[k], size) for x, k in every])
        hessian, varying = None, np.ix_(rows.varying, rows.varying)
        if order == 2 and self.approximate_hessian:
            hessian = self._average_hessian(covariance, solution, coefficients, score)
        elif order == 2:
            hessian = -covariance.misfit_hessian(solution, every)
            hessian[varying] -= covariance.logdet_hessian / 2
        return Evaluation(loglike, parts / -2, score, hessian, scores)

    def _average_hessian(
        self, covariance: _Covariance, solution: _Solution, coefficients: Floats, score: Floats
    ) -> Floats:
        rows = self._rows
        vectors = rows.columns[rows.column]
        vectors[rows.varying] = covariance.moved(solution) / np.sqrt(2)
        hessian = -covariance.precision_products(vectors)
        # The likelihood is even in an SD, so on the way to zero its slope shows its curvature.
        for dimension in range(rows.dimensions):
            own = np.flatnonzero(rows.target == dimension)
            if (slope := score[own] @ coefficients[own]) < 0:
                hessian[own, own] += slope / (coefficients[own] @ coefficients[own])
        return hessian

    def _at(self, coefficients: Floats) -> _Covariance:
        key = coefficients[self._rows.varying].tobytes()
        if (covariance := self._last.get(key)) is None:
            self._last.clear()  # before the next dense block is made
            self._informations.clear()
            system = System(self._pattern, *self._rows.slopes_and_weights(coefficients))
            covariance = self._last[key] = _Covariance(self._rows, system, coefficients.copy())
        return covariance

    def fixed_information(self, coefficients: Floats, effects: Floats) -> FixedInformation:
        rows, covariance = self._rows, self._at(coefficients)
        means = np.flatnonzero(rows.target == _MEAN)
        if (key := effects[means].tobytes()) not in self._informations:
            design = effects[means].T @ rows.columns[rows.column[means]]
            self._informations[key] = _CrossedInformation(covariance, design)
        return self._informations[key]


class _CrossedInformation(FixedInformation):
    """``M`` is ``2 F`` for the columns of ``X`` in place of the residuals."""

    def __init__(self, covariance: _Covariance, design: Floats) -> None:
        self._covariance, self.varying = covariance, covariance.rows.varying
        system = covariance.system
        self._effects = system.effects((design * system.weights).T).T
        self._errors = design - (system.matrix @ self._effects.T).T
        weighted = self._errors * system.weights
        self.value = weighted @ self._errors.T + self._effects @ self._effects.T
        self.slopes = np.empty((len(self.varying), *self.value.shape))
        for slope, (column, target) in zip(self.slopes, covariance.varying, strict=True):
            if target == _LOG_SIGMA:
                half = (weighted * column) @ self._errors.T
            else:
                half = (weighted * column) @ (system.pattern.selectors[target] @ self._effects.T)
            slope[:] = -half - half.T

    def _solution(self, mixture: Floats) -> _Solution:
        effects, pattern = mixture @ self._effects, self._covariance.system.pattern
        return _Solution(effects, pattern.by_row(effects), mixture @ self._errors)

    def curvature(self, root: Floats) -> Floats:
        covariance, total = self._covariance, np.zeros((len(self.varying),) * 2)
        for mixture in root.T:
            total += 2 * covariance.misfit_hessian(self._solution(mixture), covariance.varying)
        return total

    def products(self, root: Floats) -> Floats:
        covariance, total = self._covariance, np.zeros_like(self.value)
        solutions = [self._solution(mixture) for mixture in np.eye(len(total))]
        for weights in root.T:
            moved = [weights @ covariance.moved(solution) for solution in solutions]
            total += covariance.precision_products(np.reshape(moved, self._errors.shape))
        return total

    def expected_information(self, root: Floats) -> Floats:
        covariance = self._covariance
        found = covariance.expected_information()
        for mixture in root.T:
            found -= covariance.precision_products(covariance.moved(self._solution(mixture)))
        return found


class CrossedGaussianPosterior(SitePosterior):
    def sites(self) -> tuple[Floats, Floats, Floats]:
        rows, coefficients = _Observations(self.problem), coefficients_at(self.problem, self.values)
        slopes, weights = rows.slopes_and_weights(coefficients)
        return slopes, weights, weights * rows.at(coefficients)[1]
