"""The shared grid as an integrator."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.engine.grid.cells import Factor
from lvmodels.engine.grid.cost import Shape, affordable, grid_work
from lvmodels.engine.grid.prior import Prior
from lvmodels.engine.grid.sweep import Sums, Sweep
from lvmodels.engine.grid.tables import Table
from lvmodels.engine.grid.variance import QUICK, ROUGH, STRICT, Precision
from lvmodels.engine.integrator import Evaluation, Integrator
from lvmodels.engine.problem import Problem
from lvmodels.engine.threads import map_blocks

# Entries in a block's largest array: few enough for the cache, with long rows all the same.
_BLOCK_ENTRIES = 300_000
# Below this work per pass, nothing is gained by cutting the Hessian's precision.
_LITTLE_WORK = 1e5
# A rough Hessian is taken from about this many clusters, with at least this many for each cell.
_SAMPLE, _SAMPLE_PER_CELL = 3000, 200


class Rule(NamedTuple):
    """Equally spaced nodes on each standardised factor, one of them at zero."""

    spacing: float
    reach: float

    @property
    def nodes(self) -> Floats:
        half = round(self.reach / self.spacing)
        return self.spacing * np.arange(-half, half + 1)

    def finer(self, dimensions: int) -> "Rule":
        # The error is about exp(-constant / spacing**2), so a small step is a large gain.
        return Rule(self.spacing / (1.4 if dimensions == 1 else 1.25), min(self.reach + 0.6, 12))


class Clusters(NamedTuple):
    counts: list[Floats]  # for each factor, (cells, clusters)
    weights: Floats


@dataclass(frozen=True, eq=False)
class SharedGrid(Integrator):
    """The trapezoid rule on the factors themselves, with the same nodes for every cluster.

    Correlations too near +-1 for the spacing give a log-likelihood of NaN; `finer` reaches further.
    """

    problem: Problem
    factors: tuple[Factor, ...]
    shape: Shape
    rule: Rule
    sampled: bool = False  # whether the Hessian is rough

    on_factors = True

    def evaluate(self, coefficients: Floats, order: int, by_cluster: bool = False) -> Evaluation:
        if not np.isfinite(coefficients).all():
            return self._undefined(len(coefficients), order, by_cluster)
        nodes = self.rule.nodes
        with np.errstate(all="ignore"):
            correlations = coefficients[len(coefficients) - self._links.shape[1] :]
            prior = Prior(nodes, len(self.factors), self._links, correlations)
            if not prior.resolved:
                return self._undefined(len(coefficients), order, by_cluster)
            depth = max(order, by_cluster)
            tables = [Table(factor, coefficients, nodes, depth) for factor in self.factors]
            sample = self._sample if order == 2 and self.sampled else None
            sweep = Sweep(tables, prior, 1 if sample else order, by_cluster, self._precision)
            sums = self._sum(sweep, self._clusters)
            score = hessian = scores = None
            if order >= 1:
                score = sweep.score(sums.totals)[self._positions]
            if sample:
                sweep = Sweep(tables, prior, 2, False, self._precision)
            if order == 2:
                totals = self._sum(sweep, sample).totals if sample else sums.totals
                hessian = sweep.hessian(totals)[self._positions][:, self._positions]
            if sums.scores is not None:
                scores = sums.scores[self._positions].T
            loglike = float(self._clusters.weights @ sums.loglike)
        return Evaluation(loglike, sums.loglike, score, hessian, scores)

    def rough(self) -> "SharedGrid":
        """The same log-likelihood and score, with a Hessian that is only good for stepping."""
        return replace(self, sampled=True)

    def finer(self, clusters: Bools | None = None) -> "SharedGrid | None":
        rule = self.rule.finer(self.dimensions)
        if not affordable(self.shape, len(rule.nodes)):
            return None
        return replace(self, rule=rule, sampled=False)

    @property
    def description(self) -> str:
        points = " x ".join([str(len(self.rule.nodes))] * self.dimensions)
        return f"shared grid of {points} equally spaced points"

    @property
    def dimensions(self) -> int:
        return len(self.factors)

    @cached_property
    def work(self) -> float:
        return grid_work(self.shape, len(self.rule.nodes))

    def _sum(self, sweep: Sweep, clusters: Clusters) -> Sums:
        nodes = len(self.rule.nodes)
        height = max(*self.shape.entries, 2 * nodes ** ((self.dimensions + 1) // 2))
        size = len(clusters.weights)
        blocks = -(-size // min(max(_BLOCK_ENTRIES // height, 256), 2048))
        length = -(-size // blocks)

        def block(start: int) -> Sums:
            part = slice(start, start + length)
            return sweep.block([each[:, part] for each in clusters.counts], clusters.weights[part])

        parts = map_blocks(block, range(0, size, length))
        first = next(parts)
        loglikes, scores = [first.loglike], [first.scores]
        for part in parts:
            loglikes.append(part.loglike)
            scores.append(part.scores)
            for key, total in first.totals.items():
                total += part.totals[key]
        found = [each for each in scores if each is not None]
        return Sums(np.concatenate(loglikes), np.hstack(found) if found else None, first.totals)

    def _undefined(self, size: int, order: int, by_cluster: bool) -> Evaluation:
        clusters = self.shape.clusters
        return Evaluation(
            np.nan,
            np.full(clusters, np.nan),
            np.full(size, np.nan) if order >= 1 else None,
            np.full((size, size), np.nan) if order >= 2 else None,
            np.full((clusters, size), np.nan) if by_cluster else None,
        )

    @property
    def _precision(self) -> Precision:
        if self.work < _LITTLE_WORK:
            return STRICT
        return ROUGH if self.sampled else QUICK

    @cached_property
    def _links(self) -> Ints:
        return np.array(self.problem.structure.correlations, dtype=int).reshape(-1, 3).T[:2]

    @cached_property
    def _positions(self) -> Ints:
        """Where each of the problem's coefficients stands among the factors'."""
        own = np.argsort(np.concatenate([factor.coefficients for factor in self.factors]))
        return np.append(own, len(own) + np.arange(self._links.shape[1]))

    @cached_property
    def _clusters(self) -> Clusters:
        weights = self.problem.levels[0].weight
        return Clusters(
            [factor.counts for factor in self.factors],
            np.ones(self.shape.clusters) if weights is None else weights.astype(float),
        )

    @cached_property
    def _sample(self) -> Clusters | None:
        """A systematic sample in proportion to weight that keeps the rare cells, if it is small."""
        counts, weights = self._clusters
        if len(weights) < 2 * _SAMPLE:
            return None
        chance = _SAMPLE * weights / weights.sum()
        for count in counts:
            for row in count:
                rate = _SAMPLE_PER_CELL / np.count_nonzero(row)
                if rate * len(weights) > _SAMPLE:
                    np.maximum(chance, rate * (row > 0), out=chance)
        np.minimum(chance, 1, out=chance)
        # A fixed stride would fall in step with data that are laid out in a pattern.
        chosen = np.flatnonzero(np.random.default_rng(0).random(len(chance)) < chance)
        if 2 * len(chosen) > len(weights):
            return None
        return Clusters(
            [count.take(chosen, axis=1) for count in counts], (weights / chance)[chosen]
        )
