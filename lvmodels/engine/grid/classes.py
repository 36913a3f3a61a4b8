"""Latent classes as a shared grid whose nodes are the classes, which makes the sum exact."""

from functools import cached_property

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.grid.cells import Coded, Counts, Factor, code_sections, gather_factor
from lvmodels.engine.grid.cost import ELEMENT, MOST_TABLE_ENTRIES, MULTIPLY_ADD, most_cells
from lvmodels.engine.grid.tables import Table
from lvmodels.engine.grid.variance import over_nodes
from lvmodels.engine.integrator import Evaluation, Integrator
from lvmodels.engine.problem import Problem
from lvmodels.engine.threads import map_blocks

# Entries in a block's largest array
_BLOCK_ENTRIES = 200_000
# With more cells than this, tables pay only if each serves several observations.
_FEW_CELLS = 200


def class_sums(problem: Problem) -> "ClassSums | None":
    """None unless there is one level, it is discrete, and the observations fall in few cells."""
    structure, clusters = problem.structure, problem.levels[0].size
    if len(problem.levels) > 1 or not structure.mixtures:
        return None
    if any(variable.sd >= 0 for variable in structure.variables):
        return None
    observations = sum(len(section.y) for section in problem.sections)
    room = min(most_cells(problem) / 5, max(_FEW_CELLS, observations / 4))
    coded = code_sections(problem.sections, problem.live(), room)
    if coded is None or _design_entries(coded) > MOST_TABLE_ENTRIES / 100:
        return None
    return ClassSums(problem, gather_factor(coded, clusters))


def _design_entries(sections: list[Coded]) -> int:
    return sum(
        len(c.example) * len(c.section.predictors) * c.live.shape[1] * int(c.live.sum())
        for c in sections
    )


class ClassSums(Integrator):
    exact = True

    def __init__(self, problem: Problem, factor: Factor) -> None:
        self.problem, self._factor = problem, factor
        top, classes = problem.levels[0], problem.structure.mixtures[0].classes
        self._weights = np.ones(top.size) if top.weight is None else top.weight.astype(float)
        self._basis = np.vstack([np.ones(classes), np.eye(classes)])
        self._positions = np.argsort(factor.coefficients)
        # In each class a cluster's score is linear in its counts, so their covariance can serve.
        by_counts, by_scores = len(factor.counts.compact), len(factor.coefficients)
        self._by_counts = by_counts <= by_scores
        self._height = classes * min(by_counts, by_scores)
        self._products = self._height**2 / (1 if self._by_counts else classes)

    @property
    def description(self) -> str:
        return "exact sum over classes"

    @property
    def dimensions(self) -> int:
        return 0

    @cached_property
    def work(self) -> float:
        elements = 4 * self._height + len(self._factor.constant) + 30 * len(self._basis)
        return len(self._weights) * (self._products * MULTIPLY_ADD + elements * ELEMENT)

    @np.errstate(all="ignore")
    def evaluate(self, coefficients: Floats, order: int, by_cluster: bool = False) -> Evaluation:
        table = Table(self._factor, coefficients, self._basis, max(order, by_cluster), np.inf)

        def block(clusters: slice) -> tuple[Floats, Floats, Floats | float, Floats | None]:
            counts, weights = self._factor.counts.of(clusters), self._weights[clusters]
            compact = counts.compact.astype(float)
            posterior = table.compact_value.T @ compact
            best = posterior.max(axis=0)
            total = np.exp(posterior - best, out=posterior).sum(axis=0)
            posterior /= total
            counts = counts._replace(compact=compact)
            return (
                best + np.log(total),
                compact @ (posterior * weights).T,
                self._spread(table, counts, posterior, weights) if order == 2 else 0.0,
                table.cluster_scores(counts.full, posterior) if by_cluster else None,
            )

        step = max(_BLOCK_ENTRIES // self._height, 256)
        blocks = [slice(start, start + step) for start in range(0, len(self._weights), step)]
        loglikes, masses, spreads, scores = zip(*map_blocks(block, blocks), strict=True)
        loglike, mass, place = np.concatenate(loglikes), sum(masses), self._positions
        hessian = None
        if order == 2:
            hessian = table.total_hessian(mass) + self._variance(table, sum(spreads))
        return Evaluation(
            float(self._weights @ loglike),
            loglike,
            table.total_score(mass)[place] if order else None,
            None if hessian is None else hessian[place][:, place],
            np.hstack(scores)[place].T if by_cluster else None,
        )

    def _spread(self, table: Table, counts: Counts, posterior: Floats, weights: Floats) -> Floats:
        """The summed posterior covariance of the scores, or of the counts in each class."""
        if not self._by_counts:
            return over_nodes(table, counts.full, posterior, weights)
        rooted, classes = counts.compact * np.sqrt(weights), len(posterior)
        expected = (posterior[:, None] * rooted).reshape(self._height, -1)
        spread = -(expected @ expected.T).reshape(classes, len(rooted), classes, len(rooted))
        # The probabilities sum to 1, so each row of blocks sums to zero.
        own = np.arange(classes)
        spread[own, :, own] = 0
        spread[own, :, own] = -spread.sum(axis=2)
        return spread.reshape(self._height, self._height)

    def _variance(self, table: Table, spread: Floats) -> Floats:
        if not self._by_counts:
            return spread
        scores = table.node_scores(self._expansion).reshape(-1, self._height)
        return scores @ spread @ scores.T

    @cached_property
    def _expansion(self) -> Floats:
        return self._factor.expansion @ np.eye(len(self._factor.counts.compact))
