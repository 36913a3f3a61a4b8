"""The shared grid as an integrator, and the problems that suit it."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.core.coefficients import CoefficientMap, FactorCoefficientMap
from lvmodels.core.problem import Problem
from lvmodels.core.structure import arrow_table
from lvmodels.core.weights import unit_weights
from lvmodels.families import Support
from lvmodels.integrate.grid.cells import (
    CellTable,
    ClusterCounts,
    CodedSection,
    FactorCells,
    code_sections,
    draw_sample,
    gather_factor,
)
from lvmodels.integrate.grid.derivatives import (
    CAREFUL,
    QUICK,
    ROUGH,
    STRICT,
    BlockSums,
    GridPass,
    GridPrecision,
)
from lvmodels.integrate.grid.rule import GridPrior, JointPosterior, TrapezoidRule
from lvmodels.integrate.integrator import FREE_WORK, Evaluation, Integrator, is_cheap
from lvmodels.integrate.posterior import Moments, Posterior
from lvmodels.parallel import map_blocks

Result = TypeVar("Result")

# Entries in a block's largest array: few enough for the cache, with long rows all the same.
_BLOCK_ENTRIES = 700_000
# Posteriors that lie further out are better followed by adaptive nodes.
_MOST_REACH = 10
# A grid this far from its tolerance does not resolve the posteriors; adaptive nodes will.
_HOPELESS_EXCESS = 100
_MOST_FACTORS = 4
# The first rule's spacing, in prior SDs: at most this, at most so many posterior SDs of a typical
# cluster (which leaves an error near 1e-5) and of the most informative, and at most so many times
# sqrt(1 - correlation), the width of the ridge that a fixed correlation makes.
_WIDEST, _TYPICAL_SDS, _NARROWEST_SDS, _RIDGE_WIDTHS = 0.6, 1.3, 2, 1.8
# A correlation that is fixed at 1 is taken to be this far from it, so that the spacing is not zero.
_LEAST_GAP = 1e-6
# The first rule's reach, in prior SDs. With several factors, each further node costs much more.
_REACH_OF_ONE, _REACH_OF_SEVERAL = 5.0, 4.4
# Below this work a pass is mostly overhead, so more nodes come free.
_OVERHEAD = 3000
# What one response says about its standardised factor, under typical loadings
_INFORMATION = {
    Support.SUCCESSES: 0.4,
    Support.ORDERED: 0.9,
    Support.UNORDERED: 0.5,
    Support.ALTERNATIVES: 0.5,
}

# Costs, in evaluations of a density
MULTIPLY_ADD, ELEMENT, _ADAPTIVE_OVERHEAD = 1 / 400, 1 / 40, 1e5
# Limits that keep the grid and the tables in memory
_MOST_NODES, MOST_TABLE_ENTRIES = 800_000, 20_000_000
# Counts are a dense (cells, clusters) matrix. It may take this many bytes for each observation, or
# this many in all. It never pays with more than this many entries for each observation.
_BYTES_PER_OBSERVATION, _BYTES, _CELLS_PER_OBSERVATION = 16, 60_000_000, 100


class GridShape(NamedTuple):
    clusters: int
    observations: int
    correlations: int
    # For each factor
    cells: tuple[int, ...]
    coefficients: tuple[int, ...]
    entries: tuple[int, ...]  # pairs of a cell and a coefficient of its section


class GridData:
    """What all the rules for one problem have in common."""

    def __init__(
        self, problem: Problem, factors: tuple[FactorCells, ...], shape: GridShape
    ) -> None:
        self.factors, self.shape = factors, shape
        self.log_concave = all(section.family.log_concave for section in problem.sections)
        self.clusters = ClusterCounts(
            [factor.counts for factor in factors], unit_weights(problem, 0)
        )
        #: (2, correlations): the two dimensions of each
        self.links = arrow_table(problem.structure.correlations)[:2]
        own = np.argsort(np.concatenate([factor.coefficients for factor in factors]))
        #: Where each of the problem's coefficients stands among the factors'
        self.positions = np.append(own, len(own) + np.arange(shape.correlations))

    @cached_property
    def sample(self) -> ClusterCounts | None:
        return draw_sample(self.clusters, max(self.shape.coefficients))


@dataclass(frozen=True, eq=False)
class SharedGrid(Integrator):
    """The trapezoid rule on the factors themselves, with the same nodes for every cluster.

    Correlations too near +-1 for the spacing give a log-likelihood of NaN; `finer` reaches further.
    """

    problem: Problem
    data: GridData
    rule: TrapezoidRule
    general: Callable[[], Integrator] | None = None  # makes the rule to hand over to
    approximate_hessian: bool = False

    has_fallback = True

    @np.errstate(all="ignore")
    def evaluate(self, coefficients: Floats, order: int, by_cluster: bool = False) -> Evaluation:
        grid_pass = self._pass(coefficients, order, by_cluster)
        if grid_pass is None:
            return Evaluation(np.nan, np.full(self.data.shape.clusters, np.nan))
        sample = self.data.sample if order == 2 and self.approximate_hessian else None
        sums = self._sum(replace(grid_pass, order=1) if sample else grid_pass, self.data.clusters)
        place, score, hessian = self.data.positions, None, None
        if order >= 1:
            score = grid_pass.score(sums.totals)[place]
        if order == 2:
            totals = self._sum(grid_pass, sample).totals if sample else sums.totals
            hessian = grid_pass.hessian(totals)[place][:, place]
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
        grid_pass = self._pass(coefficients, 0, False)
        if grid_pass is None:
            return None
        parts = self._map_posteriors(grid_pass, lambda joint: joint.moments(self.rule.nodes))
        mean, cov = map(np.concatenate, zip(*parts, strict=True))
        # factors = L u, where L L' is their correlation matrix
        whiten = np.linalg.inv(np.linalg.cholesky(grid_pass.prior.correlation))
        cov = np.einsum("ab,nbc,dc->nad", whiten, cov, whiten, optimize=True)
        return Moments(mean @ whiten.T, cov)

    @np.errstate(all="ignore")
    def marginals(self, coefficients: Floats) -> list[Floats] | None:
        """Each standardised factor's (nodes, clusters) posterior; None as for `moments`."""
        grid_pass = self._pass(coefficients, 0, False)
        if grid_pass is None:
            return None
        parts = self._map_posteriors(grid_pass, JointPosterior.marginals)
        return list(map(np.hstack, zip(*parts, strict=True)))

    @np.errstate(all="ignore")
    def scores_times(self, factor: int, coefficients: Floats) -> Floats:
        """(clusters, sections' coefficients): posterior means of a factor times each score."""
        grid_pass = self._pass(coefficients, 1, True)
        assert grid_pass is not None
        tilt = self.rule.nodes.reshape(-1, *[1] * (self.dimensions - 1 - factor))

        def block(clusters: ClusterCounts) -> Floats:
            marginals = _joint_posterior(grid_pass, clusters).marginals(tilt)
            parts = zip(grid_pass.tables, clusters.counts, marginals, strict=True)
            return np.vstack([table.cluster_scores(own.full, each) for table, own, each in parts])

        scores = np.hstack(list(self._map(block, self.data.clusters)))
        return scores[self.data.positions[: len(scores)]].T

    def reweighted(self, weights: Floats) -> "SharedGrid":
        data = copy(self.data)
        data.clusters = data.clusters._replace(weights=weights)
        return replace(self, data=data, approximate_hessian=False)

    def rough(self) -> "SharedGrid":
        """The same nodes, in single precision where that helps, with a sample's Hessian.

        A mixture has directions so flat that a sample's noise would make them curve upward.
        """
        if is_cheap(self) or not self.data.log_concave:
            return self
        return replace(self, approximate_hessian=True)

    def finer(self) -> Integrator | None:
        """A finer grid, or the fallback if this is the finest."""
        return self.finer_grid() or self.fallback()

    def fallback(self, excess: float = np.inf) -> Integrator | None:
        followed = self.data.log_concave and is_cheap(self)  # adaptive nodes suit no mixture
        hopeless = excess == np.inf or (followed and excess > _HOPELESS_EXCESS)
        return self.general() if hopeless and self.general else None

    def finer_grid(self) -> "SharedGrid | None":
        rule = self.rule.finer(self.dimensions)
        if rule.reach > _MOST_REACH or not _affordable(self.data.shape, rule.size):
            return None
        return replace(self, rule=rule, approximate_hessian=False)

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
        return _grid_work(self.data.shape, self.rule.size)

    def _pass(self, coefficients: Floats, order: int, by_cluster: bool) -> GridPass | None:
        if not np.isfinite(coefficients).all():
            return None
        nodes, links = self.rule.nodes, self.data.links
        if links.size:
            prior = GridPrior(nodes, self.dimensions, links, coefficients[-links.shape[1] :])
        else:
            prior = self._independent_prior
        if not prior.resolved:
            return None
        basis = np.array([np.ones(len(nodes)), nodes])
        tables = [
            CellTable(each, coefficients, basis, max(order, by_cluster))
            for each in self.data.factors
        ]
        return GridPass(tables, prior, order, by_cluster, self.precision)

    def _map(
        self, function: Callable[[ClusterCounts], Result], clusters: ClusterCounts
    ) -> Iterator[Result]:
        height = max(*self.data.shape.entries, self.rule.size ** ((self.dimensions + 1) // 2))
        size = len(clusters.weights)
        # Each block fills a Hessian, which should cost less than its clusters do.
        least = max(512, min(2 * sum(self.data.shape.coefficients), size // 2 + 1))
        blocks = -(-size // min(max(_BLOCK_ENTRIES // height, least), 4096))
        if blocks > 1:
            blocks += blocks % 2  # so that two threads finish together
        edges = np.arange(blocks + 1) * size // blocks
        return map_blocks(function, [clusters.of(slice(*ends)) for ends in pairwise(edges)])

    def _map_posteriors(
        self, grid_pass: GridPass, function: Callable[[JointPosterior], Result]
    ) -> Iterator[Result]:
        return self._map(lambda own: function(_joint_posterior(grid_pass, own)), self.data.clusters)

    def _sum(self, grid_pass: GridPass, clusters: ClusterCounts) -> BlockSums:
        parts = self._map(lambda block: grid_pass.block(*block), clusters)
        first = next(parts)
        loglikes, scores = [first.loglike], [first.scores]
        for part in parts:
            loglikes.append(part.loglike)
            scores.append(part.scores)
            for key, total in first.totals.items():
                first.totals[key] = np.add(total, part.totals[key], dtype=float)
        found = [each for each in scores if each is not None]
        return BlockSums(
            np.concatenate(loglikes), np.hstack(found) if found else None, first.totals
        )

    @property
    def precision(self) -> GridPrecision:
        if self.work <= FREE_WORK:
            return STRICT
        if not self.data.log_concave:
            return CAREFUL
        return ROUGH if self.approximate_hessian else QUICK

    @cached_property
    def _independent_prior(self) -> GridPrior:
        return GridPrior(self.rule.nodes, self.dimensions, self.data.links, np.zeros(0))


def _joint_posterior(grid_pass: GridPass, clusters: ClusterCounts) -> JointPosterior:
    likelihoods, _ = grid_pass.likelihoods([each.compact.astype(float) for each in clusters.counts])
    return JointPosterior(grid_pass.prior.weights, likelihoods)


# ---- The problems that suit the grid, and its first rule


def shared_grid(
    problem: Problem,
    general: Callable[[], Integrator] | None = None,
    share: float = 1,
    live: list[Bools] | None = None,
) -> SharedGrid | None:
    """The first rule on a shared grid, or None if adaptive quadrature is the better way.

    The grid suits one level of normal latent variables, where each section depends on at most one
    of them and the observations fall in few cells. It may take this ``share`` of the work of
    adaptive quadrature, to which it hands over by calling ``general``. ``live`` takes the place of
    `Problem.live`, as the coefficients that it is given.
    """
    factors = _sections_by_factor(problem, live)
    if factors is None:
        return None
    shape = GridShape(
        clusters=problem.clusters.size,
        observations=problem.n_observations,
        correlations=len(problem.structure.correlations),
        cells=tuple(sum(len(c.example) for c in each) for each in factors),
        coefficients=tuple(int(sum(c.live.sum() for c in each)) for each in factors),
        entries=tuple(int(sum(len(c.example) * c.live.sum() for c in each)) for each in factors),
    )
    rule = _first_rule(problem, factors, shape)
    if not _affordable(shape, rule.finer(len(factors)).size, share):
        return None
    gathered = tuple(gather_factor(each, shape.clusters) for each in factors)
    return SharedGrid(problem, GridData(problem, gathered, shape), rule, general)


def _sections_by_factor(
    problem: Problem, live: list[Bools] | None
) -> list[list[CodedSection]] | None:
    structure = problem.structure
    dimensions = len(structure.dimension_levels)
    if len(problem.levels) > 1 or structure.mixtures or not 1 <= dimensions <= _MOST_FACTORS:
        return None
    masks = live or problem.live(on_factors=True)
    used = np.array([mask[:, 1:].any(axis=0) for mask in masks])
    if used.sum(axis=1).max() > 1 or not used.any(axis=0).all():
        return None
    owners = used.argmax(axis=1)
    masks = [mask[:, [0, 1 + factor]] for mask, factor in zip(masks, owners, strict=True)]
    coded = code_sections(problem.sections, masks, most_cells(problem))
    if coded is None:
        return None
    return [[coded[n] for n in np.flatnonzero(owners == factor)] for factor in range(dimensions)]


def _first_rule(
    problem: Problem, factors: list[list[CodedSection]], shape: GridShape
) -> TrapezoidRule:
    """Nodes about as far apart as the posteriors are wide."""
    spacing = _WIDEST
    for sections in factors:
        precision = 1 + sum(_information(coded, shape.clusters) for coded in sections)
        typical, narrowest = np.mean(precision) ** -0.5, np.max(precision) ** -0.5
        spacing = min(spacing, _TYPICAL_SDS * typical, _NARROWEST_SDS * narrowest)
    structure = problem.structure
    fixed = structure.restrictions.fixed[[link.parameter for link in structure.correlations]]
    strongest = np.abs(np.nan_to_num(fixed)).max(initial=0)
    spacing = min(spacing, _RIDGE_WIDTHS * np.sqrt(max(1 - strongest, _LEAST_GAP)))
    rule = TrapezoidRule(float(spacing), _REACH_OF_ONE if len(factors) == 1 else _REACH_OF_SEVERAL)
    for _ in range(3):
        finer = rule.finer(len(factors))
        if _grid_work(shape, finer.size) < _OVERHEAD:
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


# ---- What a pass with the Hessian costs, on the grid and by adaptive quadrature


def most_cells(problem: Problem) -> float:
    observations = problem.n_observations
    width = 8 if any(section.weight is not None for section in problem.sections) else 1
    entries = max(_BYTES_PER_OBSERVATION * observations, _BYTES) / width
    return min(entries, _CELLS_PER_OBSERVATION * observations) / problem.clusters.size


def _grid_work(shape: GridShape, nodes: int) -> float:
    dimensions, cells, entries = len(shape.cells), sum(shape.cells), sum(shape.entries)
    grid = nodes**dimensions if dimensions > 1 else 0
    contractions = 3 + 2 * shape.correlations + dimensions * (dimensions - 1) // 2
    products = (
        nodes * (3 * cells + 2 * entries) + sum(shape.coefficients) ** 2 + grid * contractions
    )
    elements = 2 * entries + cells + 30 * nodes * dimensions
    per_cluster = products * MULTIPLY_ADD + elements * ELEMENT
    return (
        shape.clusters * per_cluster + nodes * (2 * cells + entries / 4) + grid * contractions / 4
    )


def _adaptive_work(shape: GridShape) -> float:
    dimensions = len(shape.cells)
    nodes = (11, 9**2, 7**3, 6**4)[dimensions - 1] if shape.correlations else 11
    # The modes cost a few nodes' worth, and each node adds an outer product of scores.
    outer = shape.clusters * nodes * sum(shape.coefficients) ** 2 * MULTIPLY_ADD / 2
    return shape.observations * (nodes + 4) + outer + _ADAPTIVE_OVERHEAD


def _affordable(shape: GridShape, nodes: int, share: float = 4) -> bool:
    """Whether the grid fits in memory and takes at most this share of the adaptive work."""
    return (
        nodes ** len(shape.cells) <= _MOST_NODES
        and nodes * sum(shape.entries) <= MOST_TABLE_ENTRIES
        and _grid_work(shape, nodes) <= share * _adaptive_work(shape)
    )
