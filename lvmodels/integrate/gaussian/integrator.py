"""The exact likelihood of Gaussian responses, as an integrator."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.problem import Problem, Section
from lvmodels.core.weights import lifted, observation_weights
from lvmodels.integrate.gaussian.fixed_information import InformationBlock, NestedInformation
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
from lvmodels.integrate.gaussian.whitening import Whitened, cluster_loglikes, derivatives, whiten
from lvmodels.integrate.integrator import MODEST_WORK, Evaluation, Integrator
from lvmodels.integrate.linear import FixedInformation, LinearMixed
from lvmodels.parallel import map_blocks

Result = TypeVar("Result")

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


@dataclass(eq=False)
class _Solved:
    """What is known at some coefficients. REML asks several things of each point."""

    coefficients: bytes = b""
    states: dict[int, list[Whitened]] = field(default_factory=dict)  # by block
    information: tuple[Floats, FixedInformation] | None = None  # with its effects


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
        self._count, self._last = 0, _Solved()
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

        def evaluate_block(states: list[Whitened]) -> Evaluation:
            return _evaluate_block(states, self._count, order, by_cluster)

        loglike = float(self._normaliser @ padded[:-1])
        score, hessian = self._normaliser[:-1].copy(), np.zeros((self._count,) * 2)
        loglikes, scores = [], []
        for part in self._map(evaluate_block, coefficients, by_cluster, order == 2):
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
            for section, coefficient, terms in self._normalisers():
                cluster, weight = lifted(self.problem, section, 0)
                terms = terms if weight is None else terms * weight
                slope = -np.bincount(cluster, terms, len(cluster_loglike))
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
        solved = self._solved(coefficients)
        if solved.information is None or solved.information[0] is not effects:
            padded = np.vstack([effects, np.zeros((len(CONSTANTS), effects.shape[1]))])
            varying, of_scale = self._varying
            each = self._map(
                lambda states: InformationBlock(states, padded, varying), coefficients, False, True
            )
            solved.information = effects, NestedInformation(self.problem, each, varying, of_scale)
        return solved.information[1]

    def _solved(self, coefficients: Floats) -> _Solved:
        if (last := self._last).coefficients != coefficients.tobytes():
            self._last = last = _Solved(coefficients.tobytes())
        return last

    def _map(
        self,
        function: Callable[[list[Whitened]], Result],
        coefficients: Floats,
        by_cluster: bool,
        hessian: bool,
    ) -> Iterator[Result]:
        """``function`` of each whitened block."""
        padded, cuts = np.append(coefficients, CONSTANTS), self._blocks(by_cluster, hessian)
        is_kept = hessian and not by_cluster and self.work <= MODEST_WORK  # more would cost memory
        known = self._solved(coefficients).states

        def run(number: int) -> Result:
            states = (is_kept and known.get(number)) or whiten(cuts[number], padded)
            if is_kept:
                known[number] = states
            return function(states)

        # Forests that are whole are too small for threads.
        return map_blocks(run, range(len(cuts)), threaded=len(cuts) > 1 + self._condenses)

    @cached_property
    def _varying(self) -> tuple[Ints, Ints]:
        """The coefficients on which ``V`` depends, and the places of log sigma's among them."""
        of_scale = np.concatenate(
            [np.arange(s.n_columns) >= s.predictors[1].start for s in self.problem.sections]
        )
        column, component = np.nonzero(self.problem.all_live())
        varying = np.flatnonzero((component > 0) | of_scale[column])
        return varying, np.flatnonzero(of_scale[column[varying]])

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
        is_weighted = any(level.weight is not None for level in self.problem.levels)
        for section, coefficient, terms in self._normalisers():
            if is_weighted or section.weight is not None:
                terms = terms * observation_weights(self.problem, section)
            normaliser[coefficient] -= terms.sum()
        return normaliser

    def _normalisers(self) -> Iterator[tuple[Section, int, Floats]]:
        """Places in `_normaliser`, each with what a section's observations take from it."""
        for section, index in zip(self.problem.sections, self._indices, strict=True):
            log_sigma = section.predictors[1]
            constant = np.full(len(log_sigma.design), np.log(2 * np.pi) / 2)
            if log_sigma.offset is not None:
                constant += log_sigma.offset
            numbers = [self._count, *index[log_sigma.columns, 0]]
            for number, column in zip(numbers, [constant, *log_sigma.design.T], strict=True):
                if number != ZERO:
                    yield section, number, column if section.row is None else column[section.row]


def _evaluate_block(states: list[Whitened], count: int, order: int, by_cluster: bool) -> Evaluation:
    top, loglikes = states[0].level, cluster_loglikes(states)
    loglike = float(loglikes @ top.weight)
    if not order:
        return Evaluation(loglike, loglikes)
    scores, hessian = derivatives(states, count, order)
    cluster_scores = scores.T if by_cluster else None
    return Evaluation(loglike, loglikes, scores @ top.weight, hessian, cluster_scores)
