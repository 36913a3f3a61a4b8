"""The shared grid as an integrator."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import TypeVar

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.engine.grid.cells import Factor
from lvmodels.engine.grid.clusters import Clusters, Sample, draw_sample
from lvmodels.engine.grid.cost import Shape, affordable, grid_work
from lvmodels.engine.grid.posterior import Posterior
from lvmodels.engine.grid.prior import Prior
from lvmodels.engine.grid.rule import Rule
from lvmodels.engine.grid.sweep import Sums, Sweep
from lvmodels.engine.grid.tables import Table
from lvmodels.engine.grid.variance import QUICK, ROUGH, STRICT, Precision
from lvmodels.engine.integrator import FREE_WORK, Evaluation, Integrator, is_cheap
from lvmodels.engine.problem import Problem
from lvmodels.engine.structure import link_table
from lvmodels.engine.threads import map_blocks
from lvmodels.engine.weights import unit_weights

Result = TypeVar("Result")

# Entries in a block's largest array: few enough for the cache, with long rows all the same.
_BLOCK_ENTRIES = 700_000
# Posteriors that lie further out are better followed by adaptive nodes.
_MOST_REACH = 10


class GridData:
    """What all the rules for one problem have in common."""

    def __init__(self, problem: Problem, factors: tuple[Factor, ...], shape: Shape) -> None:
        self.factors, self.shape = factors, shape
        self.clusters = Clusters([factor.counts for factor in factors], unit_weights(problem, 0))
        #: (2, correlations): the two dimensions of each
        self.links = link_table(problem.structure.correlations)[:2]
        own = np.argsort(np.concatenate([factor.coefficients for factor in factors]))
        #: Where each of the problem's coefficients stands among the factors'
        self.positions = np.append(own, len(own) + np.arange(shape.correlations))

    @cached_property
    def sample(self) -> Sample | None:
        return draw_sample(self.clusters, max(self.shape.coefficients))


@dataclass(frozen=True, eq=False)
class SharedGrid(Integrator):
    """The trapezoid rule on the factors themselves, with the same nodes for every cluster.

    Correlations too near +-1 for the spacing give a log-likelihood of NaN; `finer` reaches further.
    """

    problem: Problem
    data: GridData
    rule: Rule
    approximate_hessian: bool = False

    on_factors = True

    @np.errstate(all="ignore")
    def evaluate(self, coefficients: Floats, order: int, by_cluster: bool = False) -> Evaluation:
        sweep = self._sweep(coefficients, order, by_cluster)
        if sweep is None:
            return self._undefined(len(coefficients), order, by_cluster)
        sample = self.data.sample if order == 2 and self.approximate_hessian else None
        sums = self._sum(replace(sweep, order=1) if sample else sweep, self.data.clusters)
        place, score, hessian = self.data.positions, None, None
        if order >= 1:
            score = sweep.score(sums.totals)[place]
        if order == 2:
            totals = self._sum(sweep, sample.clusters).totals if sample else sums.totals
            hessian = sweep.hessian(totals)[place][:, place]
        scores = None if sums.scores is None else sums.scores[place].T
        loglike = float(self.data.clusters.weights @ sums.loglike)
        return Evaluation(loglike, sums.loglike, score, hessian, scores)

    @np.errstate(all="ignore")
    def moments(self, coefficients: Floats) -> tuple[Floats, Floats] | None:
        """Each cluster's posterior mean and covariance of the independent dimensions ``u``.

        None if the correlations are too strong for this rule.
        """
        sweep = self._sweep(coefficients, 0, False)
        if sweep is None:
            return None

        parts = self._map_posteriors(sweep, lambda posterior: posterior.moments(self.rule.nodes))
        mean, cov = map(np.concatenate, zip(*parts, strict=True))
        whiten = np.linalg.inv(np.linalg.cholesky(sweep.prior.correlation))
        return mean @ whiten.T, np.einsum("ab,nbc,dc->nad", whiten, cov, whiten, optimize=True)

    @np.errstate(all="ignore")
    def marginals(self, coefficients: Floats) -> list[Floats] | None:
        """Each standardised factor's (nodes, clusters) posterior; None as for `moments`."""
        sweep = self._sweep(coefficients, 0, False)
        if sweep is None:
            return None
        parts = self._map_posteriors(sweep, Posterior.marginals)
        return list(map(np.hstack, zip(*parts, strict=True)))

    def rough(self) -> "SharedGrid":
        """The same nodes, in single precision where that helps, with a sample's Hessian."""
        return self if is_cheap(self) else replace(self, approximate_hessian=True)

    def finer(self, clusters: Bools | None = None) -> "SharedGrid | None":
        rule = self.rule.finer(self.dimensions)
        if rule.reach > _MOST_REACH or not affordable(self.data.shape, rule.size):
            return None
        return replace(self, rule=rule, approximate_hessian=False)

    @np.errstate(all="ignore")
    def suited(self, coefficients: Floats, tolerance: float) -> "SharedGrid":
        """The first rule from this one on that a finer one seems to confirm, going by a sample."""
        clusters, chance = self.data.sample or (self.data.clusters, np.ones(1))

        def loglikes(rule: SharedGrid) -> Floats:
            sweep = rule.rough()._sweep(coefficients, 0, False)
            return np.full(1, np.nan) if sweep is None else rule._sum(sweep, clusters).loglike

        rule, coarse = self, loglikes(self)
        while finer := rule.finer():
            fine = loglikes(finer)
            change = (fine - coarse) * clusters.weights
            scatter = np.sqrt(np.sum(change**2 * chance))
            sampling_error = np.sqrt(np.sum(change**2 * (1 - chance)))
            if np.maximum(scatter, abs(change.sum()) - 2 * sampling_error) <= tolerance:
                break
            rule, coarse = finer, fine
        return rule

    @property
    def description(self) -> str:
        points = " x ".join([str(self.rule.size)] * self.dimensions)
        return f"shared grid of {points} equally spaced points"

    @property
    def dimensions(self) -> int:
        return len(self.data.factors)

    @cached_property
    def work(self) -> float:
        return grid_work(self.data.shape, self.rule.size)

    def _sweep(self, coefficients: Floats, order: int, by_cluster: bool) -> Sweep | None:
        if not np.isfinite(coefficients).all():
            return None
        nodes, links = self.rule.nodes, self.data.links
        if links.size:
            prior = Prior(nodes, self.dimensions, links, coefficients[-links.shape[1] :])
        else:
            prior = self._independent_prior
        if not prior.resolved:
            return None
        basis = np.array([np.ones(len(nodes)), nodes])
        tables = [
            Table(each, coefficients, basis, max(order, by_cluster)) for each in self.data.factors
        ]
        return Sweep(tables, prior, order, by_cluster, self._precision)

    def _map(self, function: Callable[[Clusters], Result], clusters: Clusters) -> Iterator[Result]:
        height = max(*self.data.shape.entries, self.rule.size ** ((self.dimensions + 1) // 2))
        size = len(clusters.weights)
        blocks = -(-size // min(max(_BLOCK_ENTRIES // height, 512), 4096))
        if blocks > 1:
            blocks += blocks % 2  # so that two threads finish together
        edges = np.arange(blocks + 1) * size // blocks
        return map_blocks(function, [clusters.of(slice(*ends)) for ends in pairwise(edges)])

    def _map_posteriors(
        self, sweep: Sweep, function: Callable[[Posterior], Result]
    ) -> Iterator[Result]:
        def block(clusters: Clusters) -> Result:
            compact = [each.compact.astype(float) for each in clusters.counts]
            return function(Posterior(sweep.prior.weights, sweep.likelihoods(compact)[0]))

        return self._map(block, self.data.clusters)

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
        clusters = self.data.shape.clusters
        return Evaluation(
            np.nan,
            np.full(clusters, np.nan),
            np.full(size, np.nan) if order >= 1 else None,
            np.full((size, size), np.nan) if order >= 2 else None,
            np.full((clusters, size), np.nan) if by_cluster else None,
        )

    @property
    def _precision(self) -> Precision:
        if self.work <= FREE_WORK:
            return STRICT
        return ROUGH if self.approximate_hessian else QUICK

    @cached_property
    def _independent_prior(self) -> Prior:
        return Prior(self.rule.nodes, self.dimensions, self.data.links, np.zeros(0))
