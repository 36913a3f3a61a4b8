"""The Monte Carlo E-step: importance sampling around each cluster's mode.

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
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import lgamma, log
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.stats import qmc

from lvmodels.arrays import Floats, Ints, even_parts
from lvmodels.core.problem import Problem
from lvmodels.core.weights import unit_weights
from lvmodels.estimate.mcem.louis import Entries, Louis, common_patterns
from lvmodels.integrate.integrator import Evaluation, Integrator
from lvmodels.integrate.quadrature.blocks import Block
from lvmodels.integrate.quadrature.layout import Layout
from lvmodels.integrate.quadrature.modes import Normal
from lvmodels.integrate.quadrature.plan import Plan
from lvmodels.integrate.quadrature.sweep import Nodes, Sweep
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
    """E-steps for a problem whose dimensions are all normal and all at its top level."""

    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        self.arranged = Plan(problem, common_patterns(problem), split="levels")
        self.problem, self._rng = problem, rng
        self.dimensions = self.arranged.tree.dimensions
        self.clusters = problem.clusters.size
        self.weight = unit_weights(problem, 0)
        self._entries = Entries(self.arranged.tree)
        self._normals: list[list[Normal]] | None = None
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
        totals, moments = np.zeros(3 + size), np.zeros((4, size, size) if spread else 0)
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
        louis = [Louis(self._entries, sweep, coefficients, chunk.weight) for sweep in sweeps]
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
        observed = [terms.complete - terms.missing for terms in (one, other)]
        spread = Spread(
            (one.complete + other.complete) / 2,
            # The variance within a half lacks that of the half's own mean.
            (observed[0] + observed[1]) / 2 - 2 * weighted_gap @ gap,
            (observed[0] - observed[1]) / 2,
            weighted_gap @ weighted_gap.T,
        )
        totals = np.concatenate([figures, chunk.weight @ cluster_scores])
        return _Sums(totals, np.array(spread), cluster_scores)

    def _sweep(
        self, chunk: _Chunk, coefficients: Floats, halves: list[_Half], dtype: type, order: int
    ) -> Sweep:
        """A pass over antithetic pairs of draws for each of the halves, one after another."""
        arrays, matrices = Layout(True, dtype), self._entries.matrices(coefficients)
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
        if order == 2:
            self._sampler.centre(coefficients)
        return self._sampler.expect(coefficients, self._draws, order == 2, by_cluster)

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
