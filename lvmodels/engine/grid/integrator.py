"""The shared grid as an integrator."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.engine.grid.cells import Counts, Factor
from lvmodels.engine.grid.cost import Shape, affordable, grid_work
from lvmodels.engine.grid.prior import Prior
from lvmodels.engine.grid.sweep import Sums, Sweep
from lvmodels.engine.grid.tables import Table
from lvmodels.engine.grid.variance import QUICK, ROUGH, STRICT, Precision
from lvmodels.engine.integrator import Evaluation, Integrator
from lvmodels.engine.problem import Problem
from lvmodels.engine.threads import map_blocks

Result = TypeVar("Result")

# Entries in a block's largest array: few enough for the cache, with long rows all the same.
_BLOCK_ENTRIES = 700_000
# Below this work per pass, nothing is gained by cutting the Hessian's precision.
_LITTLE_WORK = 1e5
# A rough Hessian is taken from a sample of clusters: this many at least, for each coefficient of a
# factor, and for each cell.
_SAMPLE, _SAMPLE_PER_COEFFICIENT, _SAMPLE_PER_CELL = 1000, 20, 100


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
    counts: list[Counts]  # for each factor
    weights: Floats

    def of(self, clusters: slice | Ints) -> "Clusters":
        return Clusters([each.of(clusters) for each in self.counts], self.weights[clusters])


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

    @np.errstate(all="ignore")
    def evaluate(self, coefficients: Floats, order: int, by_cluster: bool = False) -> Evaluation:
        sweep = self._sweep(coefficients, order, by_cluster)
        if sweep is None:
            return self._undefined(len(coefficients), order, by_cluster)
        sample = self._sample if order == 2 and self.sampled else None
        sums = self._sum(replace(sweep, order=1) if sample else sweep, self._clusters)
        place, score, hessian = self._positions, None, None
        if order >= 1:
            score = sweep.score(sums.totals)[place]
        if order == 2:
            totals = self._sum(sweep, sample).totals if sample else sums.totals
            hessian = sweep.hessian(totals)[place][:, place]
        scores = None if sums.scores is None else sums.scores[place].T
        loglike = float(self._clusters.weights @ sums.loglike)
        return Evaluation(loglike, sums.loglike, score, hessian, scores)

    @np.errstate(all="ignore")
    def moments(self, coefficients: Floats) -> tuple[Floats, Floats] | None:
        """Each cluster's posterior mean and covariance of the independent dimensions ``u``.

        None if the correlations are too strong for this rule.
        """
        sweep = self._sweep(coefficients, 0, False)
        if sweep is None:
            return None

        def block(clusters: Clusters) -> tuple[Floats, Floats]:
            compact = [each.compact.astype(float) for each in clusters.counts]
            return sweep.posterior(compact)[0].moments(self.rule.nodes)

        mean, cov = map(np.concatenate, zip(*self._map(block, self._clusters), strict=True))
        whiten = np.linalg.inv(np.linalg.cholesky(sweep.prior.correlation))
        return mean @ whiten.T, np.einsum("ab,nbc,dc->nad", whiten, cov, whiten, optimize=True)

    def rough(self) -> "SharedGrid":
        """The same nodes, in single precision where that helps, with a sample's Hessian."""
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

    def _sweep(self, coefficients: Floats, order: int, by_cluster: bool) -> Sweep | None:
        if not np.isfinite(coefficients).all():
            return None
        nodes, links = self.rule.nodes, self._links
        if links.size:
            prior = Prior(nodes, self.dimensions, links, coefficients[-links.shape[1] :])
        else:
            prior = self._independent_prior
        if not prior.resolved:
            return None
        tables = [Table(each, coefficients, nodes, max(order, by_cluster)) for each in self.factors]
        return Sweep(tables, prior, order, by_cluster, self._precision)

    def _map(self, function: Callable[[Clusters], Result], clusters: Clusters) -> Iterator[Result]:
        height = max(*self.shape.entries, len(self.rule.nodes) ** ((self.dimensions + 1) // 2))
        size = len(clusters.weights)
        blocks = -(-size // min(max(_BLOCK_ENTRIES // height, 512), 4096))
        if blocks > 1:
            blocks += blocks % 2  # so that two threads finish together
        edges = np.arange(blocks + 1) * size // blocks
        return map_blocks(function, [clusters.of(slice(*ends)) for ends in pairwise(edges)])

    def _sum(self, sweep: Sweep, clusters: Clusters) -> Sums:
        parts = self._map(lambda block: sweep.block(*block), clusters)
        first = next(parts)
        loglikes, scores = [first.loglike], [first.scores]
        for part in parts:
            loglikes.append(part.loglike)
            scores.append(part.scores)
            for key, total in first.totals.items():
                first.totals[key] = np.add(total, part.totals[key], dtype=float)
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
    def _independent_prior(self) -> Prior:
        return Prior(self.rule.nodes, self.dimensions, self._links, np.zeros(0))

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
        """A sample in proportion to weight that keeps the rare cells; None if it saves little."""
        counts, weights = self._clusters
        size = max(_SAMPLE, _SAMPLE_PER_COEFFICIENT * max(self.shape.coefficients))
        if len(weights) < 2 * size:
            return None
        chance = size * weights / weights.sum()
        for count in counts:
            for row in count.full:
                rate = _SAMPLE_PER_CELL / np.count_nonzero(row)
                if rate * len(weights) > size:
                    np.maximum(chance, rate * (row > 0), out=chance)
        np.minimum(chance, 1, out=chance)
        # A fixed stride would fall in step with data that are laid out in a pattern.
        chosen = np.flatnonzero(np.random.default_rng(0).random(len(chance)) < chance)
        if 2 * len(chosen) > len(weights):
            return None
        return Clusters(counts, weights / chance).of(chosen)
