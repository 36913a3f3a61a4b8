"""The log-likelihood on a shared grid and its derivatives, by Louis' formula.

With ``s`` and ``H`` the score and Hessian of a cluster at a node, and moments under its posterior,

    score = E s,    Hessian = E H + Var s.

The expectations are linear in the counts, so they need only each cell's expected count at each
node. The variance is the costly part.

A cluster's score is a smooth function of its factor. Written in the polynomials that are
orthonormal under that cluster's posterior, its variance is the sum of the outer products of the
coefficients of degree 1 and up, and these fall off quickly.

They fall off slowly for a mixture such as guessing, whose flattest directions also need the most
digits. But the score at a node is linear in the counts, ``S c``. So ``E s s'`` is exactly the sum
over nodes of ``S C S'``, where ``C`` holds the expected counts of *pairs* of cells there.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.integrate.grid.cells import CellCounts, CellTable, LinearScores
from lvmodels.integrate.grid.rule import GridPrior, JointPosterior

# Log-likelihoods further below a cluster's best node count as this, so that a product of four with
# the prior does not underflow.
_FLOOR = {"float64": -140.0, "float32": -80.0}
# Nodes of less posterior weight are left out, which bounds the polynomials.
_NEGLIGIBLE = 1e-13
# A posterior on k nodes has no polynomial of degree k: a norm below this is only rounding.
_LEAST_NORM = 1e-4
# Up to this many (coefficient, node, cluster) entries, the exact sum over nodes costs no more.
_FEW_ENTRIES = 50_000
# The shortcut for linear scores pays if this share of clusters answered every item.
_MOSTLY_COMPLETE = 0.3
# Dropping the clusters that need no higher degree pays once the rest are this share of them.
_WORTH_DROPPING = 0.7
# Pairs of cells are counted if that costs less than so many degrees would, if a pass has at most so
# many totals of them, and for as many clusters at a time as suit the cache.
_USUAL_DEGREES, _MOST_PAIRS, _CLUSTERS_AT_ONCE = 10, 5_000_000, 256

Totals = dict[tuple[str, int], Floats]


class GridPrecision(NamedTuple):
    dtype: Any  # of the variance
    residual: float  # the variance that a cluster may leave out, relative to its information
    shared_degree: int  # the highest that enters the covariance between two factors
    single_likelihood: bool = False  # whether the likelihood and score may be float32


#: For small problems, where accuracy costs nothing
STRICT = GridPrecision(np.float64, 1e-7, 12)
#: Keeps standard errors to about 0.1%
QUICK = GridPrecision(np.float32, 1e-3, 3)
#: The same for densities that are not log-concave
CAREFUL = GridPrecision(np.float32, 2e-5, 6)
#: Serves only for Newton's steps
ROUGH = GridPrecision(np.float32, 1e-1, 2, single_likelihood=True)


@dataclass
class BlockSums:
    """What a block of clusters contributes. Coefficients are the factors' in turn."""

    loglike: Floats
    scores: Floats | None = None  # (coefficients and correlations, clusters)
    totals: Totals = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class GridPass:
    """Sums blocks of clusters at given coefficients, and turns the totals into derivatives."""

    tables: list[CellTable]
    prior: GridPrior
    order: int
    by_cluster: bool
    precision: GridPrecision

    def likelihoods(self, compact: list[Floats]) -> tuple[list[Floats], Floats]:
        """Each factor's likelihood divided by its largest, and the log of all the divisors."""
        likelihoods, shift = [], np.zeros(compact[0].shape[1])
        for table, count in zip(self.tables, compact, strict=True):
            log = table.compact_value.T.astype(count.dtype, copy=False) @ count
            best = log.max(axis=0)
            log -= best
            likelihoods.append(np.exp(np.maximum(log, _FLOOR[log.dtype.name], out=log), out=log))
            shift += best
        return likelihoods, shift

    def block(self, counts: list[CellCounts], weights: Floats) -> BlockSums:
        """The sums for clusters with these counts on each factor."""
        single = self.precision.single_likelihood
        compact = [count.compact.astype(np.float32 if single else float) for count in counts]
        likelihoods, shift = self.likelihoods(compact)
        form = JointPosterior.in_single_precision if single else JointPosterior
        posterior = form(self.prior.weights, likelihoods)
        sums, weights = BlockSums(shift + np.log(posterior.total)), weights.astype(compact[0].dtype)
        if self.order == 0 and not self.by_cluster:
            return sums

        marginals, tilts = posterior.marginals(), self.prior.scores
        for factor, (count, marginal) in enumerate(zip(compact, marginals, strict=True)):
            sums.totals["cells", factor] = count @ (marginal * weights).T
        if len(tilts):
            sums.totals["nodes", 0] = posterior.mass(weights)
        if self.order < 2 and not self.by_cluster:
            return sums

        # With three factors or more, the rest is mostly products with the prior.
        if self.precision is QUICK and len(counts) > 2 and not self.by_cluster:
            posterior = JointPosterior.in_single_precision(self.prior.weights, likelihoods)
        tilted = [posterior.marginals(tilt) for tilt in tilts]
        means = np.array([each[0].sum(axis=0) for each in tilted]).reshape(-1, len(weights))
        if self.by_cluster:
            full = [count.full for count in counts]
            sums.scores = np.vstack(
                [*map(CellTable.cluster_scores, self.tables, full, marginals), means]
            )
        if self.order == 2:
            paired = [self._by_pairs(table) for table in self.tables]
            sums.totals["variance", 0] = _score_variance(
                self.tables, counts, posterior, marginals, weights, self.precision, paired
            )
            for factor in np.flatnonzero(paired).tolist():
                sums.totals["pairs", factor] = _pairs(compact[factor], marginals[factor] * weights)
        if self.order == 2 and tilted:
            sums.totals["products", 0] = (means * weights) @ means.T
            for factor, (count, marginal) in enumerate(zip(compact, marginals, strict=True)):
                centred = np.array([each[factor] for each in tilted]) - means[:, None] * marginal
                sums.totals["tilted cells", factor] = count @ (centred * weights).swapaxes(1, 2)
        return sums

    def _by_pairs(self, table: CellTable) -> bool:
        rows, nodes = table.compact_value.shape
        one_degree = len(table.coefficients) ** 2 / 2 + sum(own.size for own in table.scores)
        most = min(_USUAL_DEGREES * one_degree, _MOST_PAIRS)
        return self.precision is CAREFUL and rows**2 / 2 * nodes < most

    def score(self, totals: Totals) -> Floats:
        parts = [table.total_score(totals["cells", f]) for f, table in enumerate(self.tables)]
        if len(self.prior.scores):
            parts.append(self.prior.total_score(totals["nodes", 0]))
        return np.concatenate(parts)

    def hessian(self, totals: Totals) -> Floats:
        size = len(totals["variance", 0])
        hessian = np.zeros((size + len(self.prior.scores),) * 2)
        hessian[:size, :size] = totals["variance", 0]
        start = 0
        for factor, table in enumerate(self.tables):
            own = slice(start, start + len(table.coefficients))
            hessian[own, own] += table.total_hessian(totals["cells", factor])
            if ("pairs", factor) in totals:
                hessian[own, own] += _score_products(table, totals["pairs", factor])
            for row, mass in enumerate(totals.get(("tilted cells", factor), ()), size):
                hessian[row, own] = hessian[own, row] = table.total_score(mass)
            start = own.stop
        if len(self.prior.scores):
            curvature = self.prior.total_curvature(totals["nodes", 0])
            hessian[size:, size:] = curvature - totals["products", 0]
        return hessian


# ---- The variance of the scores


class PolynomialTerm(NamedTuple):
    clusters: Ints  # those that need this degree
    polynomial: Floats  # (nodes, those clusters)
    scores: Floats  # (coefficients, those clusters), times the root of the cluster's weight


def _score_variance(
    tables: list[CellTable],
    counts: list[CellCounts],
    posterior: JointPosterior,
    marginals: list[Floats],
    weights: Floats,
    precision: GridPrecision,
    paired: list[bool],
) -> Floats:
    """The weighted sum of the clusters' variances, by the factors' coefficients in turn.

    A factor that is ``paired`` still lacks its `_score_products`.
    """
    if len(tables) == 1 and not paired[0]:
        return _one_factor(tables[0], counts[0], marginals[0], weights, precision)
    edges = np.cumsum([0] + [len(table.coefficients) for table in tables])
    own = [slice(start, stop) for start, stop in pairwise(edges)]
    variance = np.zeros((edges[-1], edges[-1]))
    leading = []
    for table, count, marginal, place, by_pairs in zip(
        tables, counts, marginals, own, paired, strict=True
    ):
        shared = precision.shared_degree * (len(tables) > 1)
        expansion = _expand(table, count.full, marginal, weights, precision)
        terms = list(islice(expansion, shared if by_pairs else None))
        if by_pairs:
            scaled = (marginal * np.sqrt(weights)).astype(precision.dtype)
            means = table.cluster_scores(count.full.astype(precision.dtype), scaled)
            variance[place, place] = -(means @ means.T)
        else:
            variance[place, place] = sum(term.scores @ term.scores.T for term in terms)
        if shared:
            leading.append(_side_by_side(terms[:shared]))
    for (a, first), (b, second) in combinations(enumerate(leading), 2):
        moments = posterior.pair_moments(a, b, first.polynomial, second.polynomial)
        partner = np.einsum("jkn,kpn->jpn", moments.astype(precision.dtype), second.scores)
        variance[own[a], own[b]] = (first.scores @ partner.swapaxes(1, 2)).sum(axis=0)
        variance[own[b], own[a]] = variance[own[a], own[b]].T
    return variance


def _pairs(compact: Floats, mass: Floats) -> Floats:
    """(pairs of rows, nodes): the upper triangle of ``C``, from each node's weighted posterior."""
    first, second = np.triu_indices(len(compact))
    compact, mass = compact.astype(np.float32), mass.astype(np.float32)
    mass *= mass > _NEGLIGIBLE * mass.max(axis=0)  # subnormal numbers are slow
    total = np.zeros((len(first), len(mass)), dtype=np.float32)
    for start in range(0, compact.shape[1], _CLUSTERS_AT_ONCE):
        some = slice(start, start + _CLUSTERS_AT_ONCE)
        products = compact[first, some]
        products *= compact[second, some]
        total += products @ mass[:, some].T
    return total


def _score_products(table: CellTable, pairs: Floats) -> Floats:
    """The sum over nodes of ``S C S'``."""
    rows, nodes = table.compact_value.shape
    counts, upper = np.empty((nodes, rows, rows)), np.triu_indices(rows)
    counts[:, *upper] = counts[:, *upper[::-1]] = pairs.T
    scores = table.node_scores(table.factor.expansion @ np.eye(rows))
    halves = (scores.swapaxes(0, 1) @ counts).swapaxes(0, 1)
    return halves.reshape(len(scores), -1) @ scores.reshape(len(scores), -1).T


def _one_factor(
    table: CellTable,
    counts: CellCounts,
    marginal: Floats,
    weights: Floats,
    precision: GridPrecision,
) -> Floats:
    if len(table.coefficients) * marginal.size <= _FEW_ENTRIES:
        return variance_over_nodes(table.node_scores(counts.full), marginal, weights)
    variance: Any = 0
    if counts.complete.mean() > _MOSTLY_COMPLETE and (linear := table.linear_scores):
        own_weights = weights * counts.complete
        variance = _of_linear(table, linear, counts.compact, marginal, own_weights, precision)
        rest = np.flatnonzero(~counts.complete)
        if not len(rest):
            return variance
        counts, (marginal, weights) = counts.of(rest), _take((marginal, weights), rest)
    terms = _expand(table, counts.full, marginal, weights, precision)
    return variance + sum(term.scores @ term.scores.T for term in terms)


def _of_linear(
    table: CellTable,
    linear: LinearScores,
    compact: Floats,
    marginal: Floats,
    weights: Floats,
    precision: GridPrecision,
) -> Floats:
    """The exact variance where scores differ between clusters only by a line in the factor."""
    dtype, slopes = precision.dtype, table.factor.slopes
    nodes, root = table.nodes.astype(marginal.dtype), np.sqrt(weights)
    scaled = marginal * root
    # The covariance of the nodes' indicators; its rows sum to zero.
    spread = -(scaled @ scaled.T).astype(float)
    spread -= np.diag(spread.sum(axis=1))
    variance = linear.common @ spread @ linear.common.T
    centred = nodes[:, None] - nodes @ marginal
    scaled *= centred
    sd = np.sqrt(_dot(scaled, centred) * root)
    rates = linear.rates.astype(dtype) @ compact.astype(dtype)
    cross = rates @ (scaled * root).T.astype(dtype, copy=False) @ linear.common.T
    rates *= sd.astype(dtype)
    variance[slopes] += cross
    variance[:, slopes] += cross.T
    variance[np.ix_(slopes, slopes)] += rates @ rates.T
    return variance


def variance_over_nodes(scores: Floats, posterior: Floats, weights: Floats) -> Floats:
    """The summed covariance of (coefficients, nodes, clusters) scores, which it overwrites."""
    scores -= np.einsum("pqn,qn->pn", scores, posterior)[:, None]
    scores *= np.sqrt(posterior * weights)
    flat = scores.reshape(len(scores), -1)
    return flat @ flat.T


def _expand(
    table: CellTable, counts: Floats, marginal: Floats, weights: Floats, precision: GridPrecision
) -> Iterator[PolynomialTerm]:
    """The terms of degree 1, 2, ..., by the three-term recurrence.

    One combination of the scores, whose variance is cheap, shows how much the terms so far leave
    out. It is the one on which Louis' formula cancels most: that of the factor's scale.
    """
    dtype = precision.dtype
    nodes = table.nodes.astype(dtype)
    counts, root = counts.astype(dtype), np.sqrt(weights).astype(dtype)
    current = (marginal > _NEGLIGIBLE).astype(dtype)
    weighted = mass = (marginal * current).astype(dtype)
    scale_score = table.scale_score.T.astype(dtype) @ counts
    scale_score -= _dot(mass, scale_score)
    left = _dot(mass * scale_score, scale_score)
    allowed = precision.residual * np.minimum(left, 1) + 10 * np.finfo(dtype).eps * left
    allowed_in_all = allowed @ root**2 / 3
    clusters = np.arange(len(root))
    previous, norm = current, np.zeros_like(root)
    for _ in range(len(nodes) - 1):
        centre = np.einsum("q,qn,qn->n", nodes, weighted, current)
        previous, current = current, (nodes[:, None] - centre) * current - norm * previous
        weighted = mass * current
        norm = np.sqrt(_dot(weighted, current))
        scale = np.where(norm > _LEAST_NORM, 1 / norm, 0)
        current *= scale
        weighted *= scale * root
        yield PolynomialTerm(clusters, current, table.cluster_scores(counts, weighted))
        weighted /= root
        left = (left - _dot(weighted, scale_score) ** 2) * (scale > 0)
        wanted = np.flatnonzero(left > allowed)
        if not len(wanted) or left @ root**2 < allowed_in_all:
            return
        if len(wanted) < _WORTH_DROPPING * len(left):
            state = clusters, counts, root, mass, scale_score, left, allowed
            clusters, counts, root, mass, scale_score, left, allowed = _take(state, wanted)
            previous, current, weighted, norm = _take((previous, current, weighted, norm), wanted)


def _side_by_side(terms: list[PolynomialTerm]) -> PolynomialTerm:
    """The terms on a new first axis, with zeros for the clusters that did not need them."""
    clusters, polynomial, scores = terms[0]
    polynomials = np.zeros((len(terms), *polynomial.shape), dtype=polynomial.dtype)
    stacked = np.zeros((len(terms), *scores.shape), dtype=scores.dtype)
    for degree, term in enumerate(terms):
        place = slice(None) if len(term.clusters) == len(clusters) else term.clusters
        polynomials[degree][:, place], stacked[degree][:, place] = term.polynomial, term.scores
    return PolynomialTerm(clusters, polynomials, stacked)


def _dot(first: Floats, second: Floats) -> Floats:
    return np.einsum("qn,qn->n", first, second)


def _take(arrays: tuple[Floats, ...], clusters: Ints) -> list[Floats]:
    return [array.take(clusters, axis=-1) for array in arrays]
