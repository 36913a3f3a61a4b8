"""The exact likelihood of Gaussian responses, as an integrator."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.problem import Problem
from lvmodels.core.weights import lifted
from lvmodels.integrate.gaussian.fixed_information import NestedInformation
from lvmodels.integrate.gaussian.forest import (
    BATCH_SIZE,
    CONSTANTS,
    ZERO,
    Forest,
    LeastSquaresRows,
    bare_forest,
    blocks,
    cluster_sizes,
    section_rows,
    with_rows,
)
from lvmodels.integrate.gaussian.sufficient import condense
from lvmodels.integrate.gaussian.whitening import cluster_loglikes, derivatives, whiten
from lvmodels.integrate.integrator import Evaluation, Integrator
from lvmodels.integrate.linear import FixedInformation, LinearMixed
from lvmodels.parallel import map_blocks

# With fewer observations than this, sufficient statistics cost more than they save.
_FEW_OBSERVATIONS = 1500


def closed_form(
    problem: Problem, few_observations: int = _FEW_OBSERVATIONS, batch_size: int = BATCH_SIZE
) -> Integrator | None:
    """The exact integrator, or None unless the responses are jointly normal."""
    if problem.structure.mixtures or not all(s.family.normal for s in problem.sections):
        return None
    if problem.structure.joint_errors:
        from lvmodels.integrate.correlated.integrator import CorrelatedErrors

        return CorrelatedErrors(problem)
    live = problem.live()
    for section, mask in zip(problem.sections, live, strict=True):
        if mask[section.predictors[1].columns, 1:].any():
            return None
    return ClosedForm(problem, live, problem.n_observations >= few_observations, batch_size)


class ClosedForm(LinearMixed):
    """Totals come from sufficient statistics; figures by cluster take a pass over the rows.

    So ``cluster_loglike`` is empty unless ``by_cluster`` is set. The Hessian's relative error is
    about ``1e-16 * rows * (sd / sigma)**2``, for a unit's rows; the value and score lose far less.
    """

    def __init__(
        self, problem: Problem, live: list[Bools], condensed: bool, batch_size: int
    ) -> None:
        self.problem, self._condenses, self._batch_size = problem, condensed, batch_size
        self._bare, self._places = bare_forest(problem)
        components = np.append(0, 1 + np.argsort(problem.structure.dimension_levels, kind="stable"))
        self._indices: list[Ints] = []
        self._cuts: dict[tuple[bool, bool], list[Forest]] = {}
        self._count = 0
        for section, mask in zip(problem.sections, live, strict=True):
            index = np.full(mask.shape, ZERO)
            index[mask] = self._count + np.arange(np.count_nonzero(mask))
            self._indices.append(index[:, components[: self._bare[section.level].own.stop]])
            self._count += int(np.count_nonzero(mask))

    @cached_property
    def work(self) -> float:
        return sum(float(cluster_sizes(forest, hessian=True).sum()) for forest in self._condensed)

    def evaluate(self, coefficients: Floats, order: int, by_cluster: bool = False) -> Evaluation:
        padded = np.append(coefficients, CONSTANTS)

        def evaluate_block(block: Forest) -> Evaluation:
            return _evaluate_block(block, padded, order, by_cluster)

        loglike = float(self._normaliser @ padded[:-1])
        score, hessian = self._normaliser[:-1].copy(), np.zeros((self._count,) * 2)
        loglikes, scores = [], []
        for part in map_blocks(evaluate_block, self._blocks(by_cluster, order == 2)):
            loglike += part.loglike
            loglikes.append(part.cluster_loglike)
            if part.score is not None:
                score += part.score
            if part.hessian is not None:
                hessian += part.hessian
            if part.cluster_scores is not None:
                scores.append(part.cluster_scores)
        cluster_loglike, cluster_scores = np.empty(0), None
        if by_cluster:
            cluster_loglike = np.concatenate(loglikes)
            cluster_scores = np.concatenate(scores) if order else None
            for coefficient, slope in self._cluster_normalisers():
                cluster_loglike += padded[coefficient] * slope
                if cluster_scores is not None and coefficient < self._count:
                    cluster_scores[:, coefficient] += slope
        return Evaluation(
            loglike,
            cluster_loglike,
            score if order else None,
            hessian if order == 2 else None,
            cluster_scores,
        )

    def fixed_information(self, coefficients: Floats, effects: Floats) -> FixedInformation:
        return NestedInformation(self.problem, self._blocks(False, True), coefficients, effects)

    def _blocks(self, by_cluster: bool, hessian: bool) -> list[Forest]:
        if (by_cluster, hessian) not in self._cuts:
            forests = self._whole if by_cluster else self._condensed
            self._cuts[by_cluster, hessian] = [
                b for f in forests for b in blocks(f, hessian, self._batch_size)
            ]
        return self._cuts[by_cluster, hessian]

    def _rows(self) -> Iterator[LeastSquaresRows]:
        for section, index in zip(self.problem.sections, self._indices, strict=True):
            if len(section.y):
                unit = self._places[section.level][section.unit] if section.level else section.unit
                yield section_rows(section, index, unit, self._batch_size)

    @cached_property
    def _whole(self) -> list[Forest]:
        return [with_rows(self._bare, list(self._rows()))]

    @cached_property
    def _condensed(self) -> list[Forest]:
        if not self._condenses:
            return self._whole
        return condense(self._bare, self._rows(), self._batch_size)

    @cached_property
    def _normaliser(self) -> Floats:
        """The total of ``-log(sigma * sqrt(2 pi))`` is this times the coefficients and a last 1."""
        normaliser = np.zeros(self._count + 1)
        for coefficient, slope in self._cluster_normalisers():
            normaliser[coefficient] += slope @ self._bare[0].weight
        return normaliser

    def _cluster_normalisers(self) -> Iterator[tuple[int, Floats]]:
        """Places in `_normaliser`, each with what every cluster adds to it."""
        for section, index in zip(self.problem.sections, self._indices, strict=True):
            log_sigma = section.predictors[1]
            cluster, weight = lifted(self.problem, section, 0)
            constant = np.full(len(log_sigma.design), np.log(2 * np.pi) / 2)
            if log_sigma.offset is not None:
                constant += log_sigma.offset
            numbers = [self._count, *index[log_sigma.columns, 0]]
            for number, column in zip(numbers, [constant, *log_sigma.design.T], strict=True):
                if number != ZERO:
                    terms = column if section.row is None else column[section.row]
                    terms = terms if weight is None else terms * weight
                    yield number, -np.bincount(cluster, terms, self._bare[0].size)


def _evaluate_block(block: Forest, padded: Floats, order: int, by_cluster: bool) -> Evaluation:
    count, top = len(padded) - len(CONSTANTS), block[0]
    states = whiten(block, padded)
    loglikes = cluster_loglikes(states)
    loglike = float(loglikes @ top.weight)
    if not order:
        return Evaluation(loglike, loglikes)
    scores, hessian = derivatives(states, count, order)
    cluster_scores = scores.T if by_cluster else None
    return Evaluation(loglike, loglikes, scores @ top.weight, hessian, cluster_scores)
