"""The Monte Carlo E-step: importance sampling around each cluster's mode, and Louis' information.

Each draw has independent Student t coordinates, whose tails keep the importance weights bounded.
A cluster's draws are spread evenly: they are Sobol' points under a random digital shift of the
cluster's own. Against independent draws that cuts the variance of a factor model's score about
tenfold, and a table of quantiles makes them cheaper too.

A cluster's draws are two independent halves. Their difference measures the Monte Carlo error of
everything computed here, and removes the leading bias of self-normalised weights and of the
logarithm, which would otherwise add up over clusters. If the halves give likelihoods ``L1, L2`` and
posterior means ``m1, m2``, and ``lead = (L1 - L2) / (L1 + L2)``, the estimates are

    loglike = log((L1 + L2) / 2) + lead**2 / 2
    mean = (m1 + m2) / 2 + lead * (2 - lead**2) * (m1 - m2) / 2

Items that differ only in which dimensions they use, as with unique factors, are given one common
pattern. They then make one set, whose predictors and score each take a single matrix product.

Louis' formula holds for any choice of what is missing. Where a cluster's data nearly fix ``u``, the
usual choice makes it a small difference of two huge terms, which Monte Carlo cannot resolve, and EM
crawls. So the missing data here are ``u - B c``, where ``B`` is how the posterior's centre moves
with the coefficients ``c``. That adds ``B' h`` to the complete-data score, where ``h``, the
gradient of the log joint density by ``u``, has posterior mean zero. The Hessian changes to match.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import lgamma, log
from typing import NamedTuple, cast

import numpy as np
from scipy import special
from scipy.stats import qmc

from lvmodels.arrays import Bools, Floats, Ints, even_parts
from lvmodels.core.problem import Problem
from lvmodels.core.weights import unit_weights
from lvmodels.families.base import Derivatives
from lvmodels.integrate.integrator import Evaluation, Integrator
from lvmodels.integrate.quadrature.arranged import ArrangedProblem
from lvmodels.integrate.quadrature.blocks import Batch, Block
from lvmodels.integrate.quadrature.modes import NormalApproximation
from lvmodels.integrate.quadrature.node_arrays import NodeArrays
from lvmodels.integrate.quadrature.sweep import Nodes, Sweep, complete_hessian
from lvmodels.integrate.quadrature.tree import ItemSet, Tree
from lvmodels.integrate.unique.integrator import reduction_of
from lvmodels.parallel import map_blocks

#: For each cluster in one E-step.
FEWEST_DRAWS, MOST_DRAWS = 4, 1 << 17
# The values that one coordinate can take; a shift is then one 16-bit integer.
_CELLS = 1 << 16
# Numbers in one chunk of clusters: few enough for the cache.
_CHUNK_LOAD = 500_000
# In posterior standard deviations. The weights are exact wherever the draws are centred.
_MODE_TOLERANCE = 0.2
# Far in the tails a score can be large enough to outweigh the least weight a sweep gives.
_NEGLIGIBLE_WEIGHT = 1e-12


def random_shifts(rng: np.random.Generator, shape: tuple[int, ...]) -> Ints:
    return rng.integers(_CELLS, size=shape, dtype=np.uint16)


def standard_draws(shifts: Ints, count: int, dtype: type) -> tuple[Floats, Floats]:
    """Draws (clusters, dimensions, count) for shifts (clusters, dimensions), and their log-density.

    The density leaves out the normal's ``2 pi`` terms.
    """
    dimensions = shifts.shape[1]
    # Heavy tails waste a share of the draws in each dimension, so they thin as dimensions grow.
    df = 3 * (dimensions + 1)
    cells = shifts[:, :, None] ^ _sobol_cells(dimensions, count)
    draws = _quantiles(df, dtype).take(cells, mode="wrap")
    kernel = np.square(draws)
    kernel *= 1 / df
    kernel += 1
    constant = dimensions * (lgamma((df + 1) / 2) - lgamma(df / 2) - log(df / 2) / 2)
    return draws, constant - (df + 1) / 2 * np.log(kernel.prod(axis=1))


@lru_cache(maxsize=8)
def _sobol_cells(dimensions: int, count: int) -> Ints:
    points = qmc.Sobol(dimensions, scramble=False).random_base2((count - 1).bit_length())
    return np.ascontiguousarray(points[:count].T * _CELLS, dtype=np.uint16)


@lru_cache(maxsize=8)
def _quantiles(df: int, dtype: type) -> Floats:
    """Equally likely values of one coordinate."""
    # The distribution function is many times quicker than its inverse.
    knots = np.sinh(np.linspace(-3.5, 0, 4096))
    half = (np.arange(_CELLS // 2) + 0.5) / _CELLS
    lower = np.interp(special.ndtri(half), special.ndtri(special.stdtr(df, knots)), knots)
    return np.concatenate([lower, -lower[::-1]]).astype(dtype)


class Spread(NamedTuple):
    """The second moments of an E-step, by coefficient."""

    complete: Floats  # the expected complete-data information
    observed: Floats  # Louis' information: that, less the variance of the complete-data score
    observed_error: Floats  # a random matrix, distributed like the Monte Carlo error of `observed`
    score_variance: Floats  # the Monte Carlo covariance of the score
    plain_variance: Floats  # the same for an E-step without a spread, which does not recentre


@dataclass(frozen=True, eq=False, kw_only=True)
class Expectation(Evaluation):
    """An evaluation by Monte Carlo, with what it knows of its own error."""

    loglike_variance: float
    effective_share: float  # of the draws, averaged over clusters
    spread: Spread | None  # with the Hessian


class _Chunk(NamedTuple):
    block: Block
    mode: Floats  # (clusters, dimensions)
    factor: Floats  # (clusters, dimensions, dimensions)
    weight: Floats


class _Half(NamedTuple):
    shifts: Ints  # (clusters, dimensions)
    draws: int


class _Sums(NamedTuple):
    totals: Floats  # the log-likelihood, its variance, the effective shares, then the score
    spread: Floats | None = None
    cluster_scores: Floats | None = None


class Sampler:
    """E-steps for a problem whose dimensions are all normal and all at its top level.

    Unless it is to ``draw_all``, it leaves unique factors to a `Reduction`, and takes that one's
    coefficients. What is integrated exactly adds no noise, and no missing information.
    """

    def __init__(self, problem: Problem, rng: np.random.Generator, draw_all: bool = True) -> None:
        self.problem, self._rng, live = problem, rng, problem.live()
        reduction = None if draw_all else reduction_of(problem)
        self.reduction = None if reduction is None or reduction.correlated else reduction
        if self.reduction:
            problem, live = self.reduction.problem, self.reduction.live
        self.arranged = ArrangedProblem(problem, common_patterns(problem, live), split="levels")
        self.dimensions = self.arranged.tree.dimensions
        self.clusters = problem.clusters.size
        self.weight = unit_weights(problem, 0)
        self._entries = Entries(self.arranged.tree, live)
        self._normals: list[list[NormalApproximation]] | None = None
        self._chunks: dict[int, list[_Chunk]] = {}
        self._dtype: type = np.float32 if self.arranged.suits_single_precision else np.float64

    @cached_property
    def _loads(self) -> list[Floats]:
        """For each block, the numbers that one draw of each cluster takes."""
        unused = len(self.arranged.tree.order) - self._entries.size
        return [load[0] - unused / 5 + self.dimensions / 2 for load in self.arranged.loads]

    @property
    def load(self) -> float:
        """Rough cost of one draw for every cluster, in evaluations of a density."""
        return sum(float(load.sum()) for load in self._loads)

    def centre(self, coefficients: Floats) -> None:
        """Move the proposals to the posterior modes and curvatures at these coefficients."""
        matrices = self._entries.matrices(coefficients)
        self._normals = self.arranged.modes(matrices, _MODE_TOLERANCE, self._normals)
        self._chunks = {}

    def expect(
        self, coefficients: Floats, draws: int, spread: bool = False, by_cluster: bool = False
    ) -> Expectation:
        """An E-step with fresh draws. Figures by cluster come only with the `Spread`."""
        shifts = random_shifts(self._rng, (2, self.clusters, self.dimensions))
        counts = [draws - draws // 2, draws // 2]
        integrate = self._second_moments if spread else self._first_moments

        def run(chunk: _Chunk) -> _Sums:
            halves = list(map(_Half, shifts[:, chunk.block.clusters], counts))
            sums = integrate(chunk, coefficients, halves, self._dtype)
            if self._dtype is np.float32 and not np.isfinite(sums.totals).all():
                return integrate(chunk, coefficients, halves, np.float64)
            return sums

        size, chunks = len(coefficients), self._chunks_for(draws)
        totals, moments = np.zeros(3 + size), np.zeros((5, size, size) if spread else 0)
        cluster_scores = np.empty((self.clusters, size)) if by_cluster else None
        with np.errstate(all="ignore"):
            for chunk, sums in zip(chunks, map_blocks(run, chunks), strict=True):
                totals += sums.totals
                if sums.spread is not None:
                    moments += sums.spread
                if cluster_scores is not None and sums.cluster_scores is not None:
                    cluster_scores[chunk.block.clusters] = sums.cluster_scores
        finite = np.isfinite(totals).all() and np.isfinite(moments).all()
        second = Spread(*moments) if spread else None
        return Expectation(
            float(totals[0] + self.arranged.constants @ self.weight) if finite else -np.inf,
            np.zeros(0),
            totals[3:],
            -second.observed if second else None,
            cluster_scores,
            loglike_variance=float(totals[1]),
            effective_share=float(totals[2] / self.weight.sum()),
            spread=second,
        )

    def _first_moments(
        self, chunk: _Chunk, coefficients: Floats, halves: list[_Half], dtype: type
    ) -> _Sums:
        sweep = self._sweep(chunk, coefficients, halves, dtype, 1)
        posterior = sweep.conditional[0][0]
        first, second = np.split(posterior, [halves[0].draws])
        effective = _effective_draws(posterior) / len(posterior)
        share = first.sum(axis=0, dtype=float)
        lead = 2 * share - 1
        first *= 1 + lead * (1 - lead)
        second *= 1 - lead * (1 + lead)
        figures = _loglike_figures(chunk, sweep.loglike, lead, effective)
        return _Sums(np.concatenate([figures, sweep.score()[self._entries.places]]))

    def _second_moments(
        self, chunk: _Chunk, coefficients: Floats, halves: list[_Half], dtype: type
    ) -> _Sums:
        sweeps = [self._sweep(chunk, coefficients, [half], dtype, 2) for half in halves]
        louis = [
            SampledDerivatives(self._entries, sweep, coefficients, chunk.weight) for sweep in sweeps
        ]
        covariance = chunk.factor @ chunk.factor.swapaxes(1, 2)
        one, other = (louis[n].terms(louis[1 - n].cross @ covariance) for n in (0, 1))
        loglikes = [sweep.loglike.astype(float) for sweep in sweeps]
        effective = [_effective_draws(sweep.conditional[0][0]) for sweep in sweeps]
        lead = np.tanh((loglikes[0] - loglikes[1]) / 2)
        gap = (one.cluster_scores - other.cluster_scores) / 2
        cluster_scores = other.cluster_scores + (1 + lead * (2 - lead**2))[:, None] * gap
        pooled = np.logaddexp(*loglikes) - np.log(2)
        draws = sum(half.draws for half in halves)
        figures = _loglike_figures(chunk, pooled, lead, np.add(*effective) / draws)
        weighted_gap = gap.T * chunk.weight
        plain_gap = (one.plain_scores - other.plain_scores).T * (chunk.weight / 2)
        observed = [terms.complete - terms.missing for terms in (one, other)]
        spread = Spread(
            (one.complete + other.complete) / 2,
            # The variance within a half lacks that of the half's own mean.
            (observed[0] + observed[1]) / 2 - 2 * weighted_gap @ gap,
            (observed[0] - observed[1]) / 2,
            weighted_gap @ weighted_gap.T,
            plain_gap @ plain_gap.T,
        )
        totals = np.concatenate([figures, chunk.weight @ cluster_scores])
        return _Sums(totals, np.array(spread), cluster_scores)

    def _sweep(
        self, chunk: _Chunk, coefficients: Floats, halves: list[_Half], dtype: type, order: int
    ) -> Sweep:
        """A pass over antithetic pairs of draws for each of the halves, one after another."""
        arrays, matrices = NodeArrays(True, dtype), self._entries.matrices(coefficients)
        tree, draws = self.arranged.tree, sum(half.draws for half in halves)
        u = arrays.empty(1 + self.dimensions, draws, len(chunk.weight))
        u[0] = 1
        factor, mode = arrays.cast(chunk.factor), arrays.cast(chunk.mode[:, :, None])
        log_weight = arrays.empty(*u.shape[1:])
        for (shifts, count), start in zip(halves, (0, halves[0].draws), strict=False):
            pairs = count // 2
            z, log_density = standard_draws(shifts, count - pairs, dtype)
            own, spread = u[1:, start : start + count].transpose(2, 0, 1), factor @ z
            np.add(mode, spread, out=own[..., pairs:])
            np.subtract(mode, spread[..., :pairs], out=own[..., :pairs])
            log_weight[start : start + count].T[:] = -np.hstack(
                [log_density[:, :pairs], log_density]
            )
        log_weight -= 0.5 * np.einsum("dqu,dqu->qu", u[1:], u[1:])
        log_scale = np.log(np.diagonal(chunk.factor, 0, 1, 2)).sum(axis=1)
        log_weight += arrays.cast(log_scale - np.log(draws))
        sweep = Sweep(tree, chunk.block, matrices, [Nodes(u, log_weight)], arrays, order)
        posterior = sweep.conditional[0]
        posterior *= posterior > _NEGLIGIBLE_WEIGHT
        return sweep

    def _chunks_for(self, draws: int) -> list[_Chunk]:
        assert self._normals is not None
        if draws not in self._chunks:
            self._chunks[draws] = chunks = []
            arranged = self.arranged
            for whole, loads, normals in zip(
                arranged.blocks, self._loads, self._normals, strict=True
            ):
                load = loads * draws
                for own in even_parts(load, np.ceil(load.sum() / _CHUNK_LOAD)):
                    block, places = whole.take(own)
                    normal = normals[0].select(places[0])
                    factor = np.ascontiguousarray(normal.factor.transpose(2, 0, 1))
                    chunks.append(_Chunk(block, normal.mode.T, factor, self.weight[block.clusters]))
        return self._chunks[draws]


class ImportanceSampling(Integrator):
    """E-steps as a rule. One that gives the Hessian first centres the draws afresh."""

    def __init__(self, sampler: Sampler, draws: int) -> None:
        self.problem, self._sampler, self._draws = sampler.problem, sampler, draws

    def evaluate(self, coefficients: Floats, order: int, by_cluster: bool = False) -> Expectation:
        if reduction := self._sampler.reduction:
            coefficients, back = reduction.apply(coefficients)
        if order == 2:
            self._sampler.centre(coefficients)
        found = self._sampler.expect(coefficients, self._draws, order == 2, by_cluster)
        if not reduction:
            return found
        kept = np.ix_(reduction.kept, reduction.kept)
        spread = found.spread and Spread(*(matrix[kept] for matrix in found.spread))
        return replace(cast(Expectation, back(found)), spread=spread)

    @property
    def description(self) -> str:
        return f"importance sampling, {self._draws:,} draws"

    @property
    def dimensions(self) -> int:
        return self._sampler.dimensions

    @property
    def work(self) -> float:
        return self._sampler.load * self._draws


def _effective_draws(posterior: Floats) -> Floats:
    return 1 / np.einsum("qu,qu->u", posterior, posterior)


def _loglike_figures(chunk: _Chunk, loglike: Floats, lead: Floats, effective: Floats) -> Floats:
    """The log-likelihood, its variance and the effective shares, summed over clusters."""
    weight, variance = chunk.weight, np.square(lead)
    return np.array([(loglike + variance / 2) @ weight, variance @ weight**2, effective @ weight])


def common_patterns(problem: Problem, live: list[Bools]) -> list[Bools]:
    """``live``, widened so that sections of the same family and shape agree."""
    keys = [(s.family, mask.shape) for s, mask in zip(problem.sections, live, strict=True)]
    union: dict[object, Bools] = {}
    for key, mask in zip(keys, live, strict=True):
        union[key] = union.get(key, mask) | mask
    return [union[key] for key in keys]


class Entries:
    """Where a problem's coefficients lie in a tree with one branch.

    Columns are numbered through the sections, and a component is a place in ``[1, *u]``.
    """

    def __init__(self, tree: Tree, by_section: list[Bools]) -> None:
        self._tree = tree
        live, widened = np.concatenate(by_section), np.concatenate(tree.live)
        self._is_coefficient = live[widened]
        self.size = int(np.count_nonzero(live))
        #: (columns, components): the coefficients, in their order.
        self.live = live[:, np.concatenate([[0], 1 + tree.branches[0].path])]
        #: For each coefficient, its place in the tree's order.
        self.places = np.argsort(tree.order)[self._is_coefficient]
        #: The reverse, with ``size`` for an entry that is no coefficient.
        self.coefficients = np.full(len(tree.order), self.size)
        self.coefficients[self.places] = np.arange(self.size)
        self._first_columns = np.cumsum([0, *map(len, tree.live)])

    def columns(self, item_set: ItemSet, predictor: int) -> Ints:
        """(items, columns of the predictor's design)."""
        own = item_set.columns[predictor]
        return self._first_columns[list(item_set.sections), None] + np.arange(own.start, own.stop)

    def matrices(self, coefficients: Floats) -> dict[ItemSet, Floats]:
        widened = np.zeros(len(self._is_coefficient))
        widened[self._is_coefficient] = coefficients
        return self._tree.matrices(widened)


class RecentredTerms(NamedTuple):
    """By coefficient. The matrices are sums over clusters, with their weights."""

    cluster_scores: Floats  # (clusters, coefficients)
    plain_scores: Floats  # the same without the recentring
    complete: Floats  # the expected complete-data information
    missing: Floats  # the variance of the complete-data score


class SampledDerivatives:
    """The terms from a sweep of order 2 whose draws lie last in memory."""

    def __init__(
        self, entries: Entries, sweep: Sweep, coefficients: Floats, weight: Floats
    ) -> None:
        self._entries, self._sweep, self._weight = entries, sweep, weight
        self._matrix = np.zeros(entries.live.shape)
        self._matrix[entries.live] = coefficients
        self._u, self._posterior = sweep.nodes[0].u, sweep.conditional[0][0]
        # Moments are kept for each coefficient, and for the constant component of every column.
        self._kept = entries.live | (np.arange(len(self._u)) == 0)
        self._number = np.cumsum(self._kept).reshape(self._kept.shape) - 1
        #: (columns, draws, clusters): the score by each column's multiplier.
        self._by_column = sweep.arrays.full(0.0, len(self._matrix), *self._posterior.shape)
        #: (clusters, kept, dimensions): the mean of a component times that score's gradient by u.
        self._bending = np.zeros((len(weight), np.count_nonzero(self._kept), len(self._u) - 1))
        self._hessian = np.zeros((entries.size + 1, entries.size + 1))
        for batch, u, found in sweep.pieces(sweep.tree.branches[0], 2):
            self._add_scores(batch, found)
            self._add_bending(batch, u, found)
            own, weights = entries.coefficients[batch.item_set.positions], sweep.weights[0]
            hessian = complete_hessian(batch, found, u, weights[:, batch.where], sweep.arrays)
            self._hessian[own[:, :, None], own[:, None]] += hessian

    @cached_property
    def cross(self) -> Floats:
        """(clusters, coefficients, dimensions): the mean complete-data Hessian by both."""
        live = self._entries.live
        columns, components = np.nonzero(live)
        cross = self._bending[:, self._number[live]]
        mean_by_column = np.einsum("cqu,qu->uc", self._by_column, self._posterior)
        latent = np.flatnonzero(components)
        cross[:, latent, components[latent] - 1] += mean_by_column[:, columns[latent]]
        return cross

    def terms(self, sensitivity: Floats) -> RecentredTerms:
        """For any ``B'``, shaped like `cross`. One from these same draws would bias the score."""
        loadings = self._matrix[:, 1:]
        curvature = loadings.T @ self._bending[:, self._number[:, 0]] - np.eye(loadings.shape[1])
        bent = (self.cross + sensitivity @ (curvature / 2)) * self._weight[:, None, None]
        half = np.tensordot(bent, sensitivity, ([0, 2], [0, 2]))
        scores, gradient, missing = self._score_moments(sensitivity)
        plain = scores - (sensitivity @ gradient)[:, :, 0]
        return RecentredTerms(scores, plain, -(self._hessian[:-1, :-1] + half + half.T), missing)

    def _score_moments(self, sensitivity: Floats) -> tuple[Floats, Floats, Floats]:
        """Each cluster's mean score and mean ``h``, and the sum of the scores' variances."""
        cast, root_weight = self._sweep.arrays.cast, np.sqrt(self._weight)[:, None]
        by_column, root = self._by_column.swapaxes(1, 2), np.sqrt(self._posterior.T)
        scale = root * cast(root_weight)
        by_column *= scale
        u = self._u.swapaxes(1, 2)
        gradient = np.tensordot(cast(self._matrix[:, 1:].T), by_column, 1)
        gradient -= u[1:] * scale
        scores = np.empty((self._entries.size, *scale.shape), scale.dtype)
        np.matmul(cast(sensitivity), gradient.swapaxes(0, 1), out=scores.swapaxes(0, 1))
        for score, column, component in zip(scores, *np.nonzero(self._entries.live), strict=True):
            score += by_column[column] * u[component] if component else by_column[column]
        means = (scores.swapaxes(0, 1) @ root[:, :, None])[:, :, 0].astype(float)
        flat = scores.reshape(len(scores), -1)
        mean_gradient = gradient.swapaxes(0, 1) @ (root / root_weight)[:, :, None]
        return means / root_weight, mean_gradient, flat @ flat.T - means.T @ means

    def _add_scores(self, batch: Batch, found: Derivatives) -> None:
        for number, first in found.first.items():
            columns = self._entries.columns(batch.item_set, number).T
            if columns.size:
                full = np.broadcast_to(first, found.value.shape)
                sums = self._sweep.arrays.sum_rows(_weighted_design(batch, number), full)
                for column, part in zip(
                    columns.flat, (p for own in sums for p in own), strict=True
                ):
                    self._by_column[column][:, batch.where] += part

    def _add_bending(self, batch: Batch, u: Floats, found: Derivatives) -> None:
        item_set, clusters = batch.item_set, np.arange(len(self._weight))[batch.where]
        moments = u * self._posterior[:, batch.where]
        for own, other, second in _pairs(batch, found):
            columns = self._entries.columns(item_set, own)
            item, column, component = np.nonzero(self._kept[columns][..., item_set.components])
            full = np.broadcast_to(second, (*batch.y.shape[:2], *np.shape(second)[-2:]))
            needed = moments if own in item_set.latent else moments[:1]
            means = self._sweep.arrays.sum_nodes(full, needed)
            left = _weighted_design(batch, own)[item, column] * means[item, component]
            loadings = self._matrix[self._entries.columns(item_set, other), 1:]
            by_other = np.einsum("knu,kcnu->kuc", left, batch.designs[other][item])
            kept = self._number[columns[item, column], item_set.components[component]]
            self._bending[clusters, kept[:, None]] += by_other @ loadings[item]


def _weighted_design(batch: Batch, number: int) -> Floats:
    design = batch.designs[number]
    return design if batch.weight is None else design * batch.weight[:, None]


def _pairs(batch: Batch, found: Derivatives) -> Iterator[tuple[int, int, Floats]]:
    """Second derivatives by any predictor that has columns, and then one that depends on u."""
    for (a, b), second in found.second.items():
        for own, other in {(a, b), (b, a)}:
            if other in batch.item_set.latent and batch.designs[own].shape[1]:
                yield own, other, second
