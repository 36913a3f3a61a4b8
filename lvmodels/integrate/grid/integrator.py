"""The shared grid as an integrator, and the problems that suit it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import TypeVar

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.core.coefficients import CoefficientMap, FactorCoefficientMap
from lvmodels.core.problem import Problem
from lvmodels.core.structure import arrow_table
from lvmodels.core.weights import unit_weights
from lvmodels.families import Support
from lvmodels.integrate.grid.cells import (
    Clusters,
    CodedSection,
    Factor,
    Sample,
    code_sections,
    draw_sample,
    gather_factor,
)
from lvmodels.integrate.grid.cost import Shape, affordable, grid_work, most_cells
from lvmodels.integrate.grid.joint import JointPosterior
from lvmodels.integrate.grid.rule import Prior, Rule
from lvmodels.integrate.grid.sweep import Sums, Sweep
from lvmodels.integrate.grid.tables import Table
from lvmodels.integrate.grid.variance import QUICK, ROUGH, STRICT, Precision
from lvmodels.integrate.integrator import FREE_WORK, Evaluation, Integrator, is_cheap
from lvmodels.integrate.posterior import Moments, Posterior
from lvmodels.integrate.refine import refine
from lvmodels.parallel import map_blocks

Result = TypeVar("Result")

# Entries in a block's largest array: few enough for the cache, with long rows all the same.
_BLOCK_ENTRIES = 700_000
# Posteriors that lie further out are better followed by adaptive nodes.
_MOST_REACH = 10
# A grid this far from its tolerance does not resolve the posteriors; adaptive nodes will.
_HOPELESS_EXCESS = 100


class GridData:
    """What all the rules for one problem have in common."""

    def __init__(self, problem: Problem, factors: tuple[Factor, ...], shape: Shape) -> None:
        self.factors, self.shape = factors, shape
        self.clusters = Clusters([factor.counts for factor in factors], unit_weights(problem, 0))
        #: (2, correlations): the two dimensions of each
        self.links = arrow_table(problem.structure.correlations)[:2]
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
    general: Callable[[], Integrator] | None = None  # makes the rule to hand over to
    approximate_hessian: bool = False

    on_factors = True
    has_fallback = True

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

    def posterior(self, values: Floats) -> Posterior:
        from lvmodels.integrate.grid.posterior import GridPosterior

        return GridPosterior(self.problem, values, self)

    @np.errstate(all="ignore")
    def moments(self, coefficients: Floats) -> Moments | None:
        """Each cluster's posterior mean and covariance of the independent dimensions ``u``.

        None if the correlations are too strong for this rule.
        """
        sweep = self._sweep(coefficients, 0, False)
        if sweep is None:
            return None

        parts = self._map_posteriors(sweep, lambda posterior: posterior.moments(self.rule.nodes))
        mean, cov = map(np.concatenate, zip(*parts, strict=True))
        whiten = np.linalg.inv(np.linalg.cholesky(sweep.prior.correlation))
        cov = np.einsum("ab,nbc,dc->nad", whiten, cov, whiten, optimize=True)
        return Moments(mean @ whiten.T, cov)

    @np.errstate(all="ignore")
    def marginals(self, coefficients: Floats) -> list[Floats] | None:
        """Each standardised factor's (nodes, clusters) posterior; None as for `moments`."""
        sweep = self._sweep(coefficients, 0, False)
        if sweep is None:
            return None
        parts = self._map_posteriors(sweep, JointPosterior.marginals)
        return list(map(np.hstack, zip(*parts, strict=True)))

    def rough(self) -> "SharedGrid":
        """The same nodes, in single precision where that helps, with a sample's Hessian."""
        return self if is_cheap(self) else replace(self, approximate_hessian=True)

    def finer(self, clusters: Bools | None = None) -> Integrator | None:
        """A finer grid for all clusters, or the fallback if this is the finest."""
        return self.finer_grid() or self.fallback()

    def fallback(self, excess: float = np.inf) -> Integrator | None:
        hopeless = excess == np.inf or (is_cheap(self) and excess > _HOPELESS_EXCESS)
        return self.general() if hopeless and self.general else None

    def finer_grid(self) -> "SharedGrid | None":
        rule = self.rule.finer(self.dimensions)
        if rule.reach > _MOST_REACH or not affordable(self.data.shape, rule.size):
            return None
        return replace(self, rule=rule, approximate_hessian=False)

    @np.errstate(all="ignore")
    def suited(self, coefficients: Floats, tolerance: float) -> "SharedGrid":
        """The first rule from this one on that a finer one seems to confirm, going by a sample."""
        clusters, chance = self.data.sample or (self.data.clusters, np.ones(1))

        def loglikes(grid: SharedGrid) -> tuple[SharedGrid, Floats] | None:
            sweep = grid.rough()._sweep(coefficients, 0, False)
            return None if sweep is None else (grid, grid._sum(sweep, clusters).loglike)

        def excess(
            coarse: tuple[SharedGrid, Floats], fine: tuple[SharedGrid, Floats], _: SharedGrid
        ) -> float:
            change = (fine[1] - coarse[1]) * clusters.weights
            scatter = np.sqrt(np.sum(change**2 * chance))
            sampling_error = np.sqrt(np.sum(change**2 * (1 - chance)))
            return np.maximum(scatter, abs(change.sum()) - 2 * sampling_error) / tolerance

        if (last := refine(self, loglikes, excess, finer=SharedGrid.finer_grid)) is None:
            return self
        return last.coarser[0] if last.coarser and last.settled else last.rule

    @property
    def coefficient_map(self) -> type[CoefficientMap]:
        # Without correlations the factors are the dimensions.
        return FactorCoefficientMap if self.data.links.size else CoefficientMap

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
        self, sweep: Sweep, function: Callable[[JointPosterior], Result]
    ) -> Iterator[Result]:
        def block(clusters: Clusters) -> Result:
            compact = [each.compact.astype(float) for each in clusters.counts]
            return function(JointPosterior(sweep.prior.weights, sweep.likelihoods(compact)[0]))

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


_MOST_FACTORS = 4
# Below this work a pass is mostly overhead, so more nodes come free.
_OVERHEAD = 3000
# What one response says about its standardised factor, under typical loadings
_INFORMATION = {
    Support.SUCCESSES: 0.4,
    Support.ORDERED: 0.9,
    Support.UNORDERED: 0.5,
    Support.ALTERNATIVES: 0.5,
}


def shared_grid(
    problem: Problem, general: Callable[[], Integrator] | None = None
) -> SharedGrid | None:
    """The first rule on a shared grid, or None if adaptive quadrature is the better way.

    The grid suits one level of normal latent variables, where each section depends on at most one
    of them and the observations fall in few cells.
    """
    factors = _sections_by_factor(problem)
    if factors is None:
        return None
    shape = Shape(
        clusters=problem.clusters.size,
        observations=problem.n_observations,
        correlations=len(problem.structure.correlations),
        cells=tuple(sum(len(c.example) for c in each) for each in factors),
        coefficients=tuple(int(sum(c.live.sum() for c in each)) for each in factors),
        entries=tuple(int(sum(len(c.example) * c.live.sum() for c in each)) for each in factors),
    )
    rule = _first_rule(problem, factors, shape)
    if not affordable(shape, rule.finer(len(factors)).size, share=1):
        return None
    gathered = tuple(gather_factor(each, shape.clusters) for each in factors)
    return SharedGrid(problem, GridData(problem, gathered, shape), rule, general)


def _sections_by_factor(problem: Problem) -> list[list[CodedSection]] | None:
    structure = problem.structure
    dimensions = len(structure.dimension_levels)
    if len(problem.levels) > 1 or structure.mixtures or not 1 <= dimensions <= _MOST_FACTORS:
        return None
    masks = problem.live(on_factors=True)
    used = np.array([mask[:, 1:].any(axis=0) for mask in masks])
    if used.sum(axis=1).max() > 1 or not used.any(axis=0).all():
        return None
    owners = used.argmax(axis=1)
    masks = [mask[:, [0, 1 + factor]] for mask, factor in zip(masks, owners, strict=True)]
    coded = code_sections(problem.sections, masks, most_cells(problem))
    if coded is None:
        return None
    return [[coded[n] for n in np.flatnonzero(owners == factor)] for factor in range(dimensions)]


def _first_rule(problem: Problem, factors: list[list[CodedSection]], shape: Shape) -> Rule:
    """Nodes 1.3 typical posterior SDs apart, which leaves an error near 1e-5 in a cluster."""
    spacing = 0.6
    for sections in factors:
        precision = 1 + sum(_information(coded, shape.clusters) for coded in sections)
        spacing = min(spacing, 1.3 / np.sqrt(np.mean(precision)), 2 / np.sqrt(np.max(precision)))
    structure = problem.structure
    fixed = structure.restrictions.fixed[[link.parameter for link in structure.correlations]]
    strongest = np.abs(np.nan_to_num(fixed)).max(initial=0)
    spacing = min(spacing, 1.8 * np.sqrt(max(1 - strongest, 1e-6)))
    rule = Rule(float(spacing), 5.0 if len(factors) == 1 else 4.4)
    for _ in range(3):
        finer = rule.finer(len(factors))
        if grid_work(shape, finer.size) < _OVERHEAD:
            rule = finer
    return rule


def _information(coded: CodedSection, clusters: int) -> Floats | float:
    """A guess at the information on the factor that a section gives each cluster."""
    section = coded.section
    each: Floats | float = _INFORMATION.get(section.family.support, 1.0)
    if section.family.support is Support.COUNTS and section.family.dispersion is None:
        each = 0.4 * section.y
    for multiplier in (section.trials, section.weight):
        if multiplier is not None:
            each = each * multiplier
    if isinstance(each, float) and len(section.y) <= clusters:
        return each * len(section.y) / clusters
    return np.bincount(section.unit, np.broadcast_to(each, len(section.y)), clusters)
