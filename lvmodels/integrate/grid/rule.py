"""The trapezoid rule on the factors: its nodes, its weights, and its sums for each cluster.

Each response depends on one factor, so a cluster's likelihood is

    sum over nodes (a, b, ...) of  w[a, b, ...] * L1[a] * L2[b] * ...

Only the weights ``w`` couple the factors, and every cluster shares them. The sum is therefore a
matrix product, with no array of every cluster at every node.
"""

from functools import reduce
from itertools import combinations
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints

# With correlations near +-1 the density is a ridge that is too thin for the grid, and the weights
# stop responding to them. That shows as a total weight above 1; this is the most that is borne.
_MOST_MASS = 1.05
# A floor on the log-density that keeps products clear of subnormal numbers, which are slow.
_LEAST_LOG_DENSITY = -130
# In single precision, likelihoods are scaled up by the first and kept above the second, and weights
# above the third. A product of four and a weight then neither overflows nor turns subnormal (slow).
_SINGLE_SCALE, _SINGLE_LEAST, _SINGLE_LEAST_WEIGHT = 1e8, 1e-5, 1e-17
# Those floors are harmless for a cluster whose total is at least this.
_SINGLE_LEAST_TOTAL = 1e-9


class TrapezoidRule(NamedTuple):
    """Equally spaced nodes on a standardised factor, one of them at zero."""

    spacing: float
    reach: float  # about where the last node's interval ends

    @property
    def size(self) -> int:
        return 2 * int(self.reach / self.spacing) + 1

    @property
    def nodes(self) -> Floats:
        return self.spacing * (np.arange(self.size) - self.size // 2)

    def finer(self, dimensions: int) -> "TrapezoidRule":
        # The error is about exp(-constant / spacing**2), so a small step is a large gain.
        spacing = self.spacing / (1.4 if dimensions == 1 else 1.25)
        return TrapezoidRule(spacing, self.size * self.spacing / 2 + 0.55)


class GridPrior:
    """The normal density on the product grid, scaled to sum to 1.

    ``links`` is (2, correlations): the two dimensions of each.
    """

    def __init__(self, nodes: Floats, dimensions: int, links: Ints, correlations: Floats) -> None:
        self._links = links
        self.correlation = matrix = np.eye(dimensions)
        matrix[links[0], links[1]] = matrix[links[1], links[0]] = correlations
        values, vectors = np.linalg.eigh(matrix)
        self._precision = (vectors / values) @ vectors.T
        shape = (len(nodes),) * dimensions
        points = nodes[np.indices(shape).reshape(dimensions, -1)]
        # With v = inverse(R) x, the log-density's slope by R[a, b] is v[a] v[b] and a constant.
        self._v = self._precision @ points
        log_density = -0.5 * np.einsum("dq,dq->q", points, self._v)
        density = np.exp(np.maximum(log_density, _LEAST_LOG_DENSITY))
        total = density.sum()
        mass = total * np.prod((nodes[1] - nodes[0]) / np.sqrt(2 * np.pi * values))
        #: Whether the correlations are valid and the grid is fine enough for them
        self.resolved = bool(mass < _MOST_MASS)
        self.weights = (density / total).reshape(shape)
        products = self._v[links[0]] * self._v[links[1]]
        self._scores = products - (products @ self.weights.ravel())[:, None]
        #: (correlations, *grid): the derivatives of the log-weights
        self.scores = self._scores.reshape(-1, *shape)

    def total_score(self, mass: Floats) -> Floats:
        """The score of the correlations, given the posterior mass at each node."""
        return self._scores @ mass.ravel()

    def total_curvature(self, mass: Floats) -> Floats:
        """The Hessian of the log-weights plus the outer product of their score, summed by mass."""
        excess = (mass - mass.sum() * self.weights).ravel()
        spread = (self._v * excess) @ self._v.T
        curvature = (self._scores * excess) @ self._scores.T
        for a, b in (self._links, self._links[::-1]):
            for c, d in (self._links, self._links[::-1]):
                curvature -= self._precision[np.ix_(a, c)] * spread[np.ix_(b, d)]
        return curvature


class JointPosterior:
    """The prior's weights, and for each factor a (nodes, clusters) likelihood of at most 1.

    The factors are split in two halves, and a matrix product sums over one half.
    """

    def __init__(self, weights: Floats, likelihoods: list[Floats], single: bool = False) -> None:
        if single:
            weights = np.maximum(weights, _SINGLE_LEAST_WEIGHT, dtype=np.float32)
            likelihoods = [
                np.multiply(each, _SINGLE_SCALE, dtype=np.float32) for each in likelihoods
            ]
            for each in likelihoods:
                np.maximum(each, _SINGLE_LEAST, out=each)
        self._weights, self._likelihoods = weights, likelihoods
        self._products: dict[tuple[int, ...], Floats] = {}
        self._sums: dict[tuple[int, ...], Floats] = {}
        dimensions = tuple(range(len(likelihoods)))
        middle = (len(dimensions) + 1) // 2
        self._halves = dimensions[:middle], dimensions[middle:]
        rest, first = self._prior_sums(self._halves[0]), self._product(self._halves[0])
        self._total = np.einsum("qn,qn->n", rest.reshape(len(first), -1), first)
        #: (clusters,): the sum over all nodes of weight times likelihoods
        self.total = self._total.astype(float) / (_SINGLE_SCALE ** len(dimensions) if single else 1)

    @classmethod
    def in_single_precision(cls, weights: Floats, likelihoods: list[Floats]) -> "JointPosterior":
        """At half the cost, unless some cluster lies too far out in the prior's tail for that."""
        single = cls(weights, likelihoods, single=True)
        if single.total.min() >= _SINGLE_LEAST_TOTAL:
            return single
        return cls(weights, [each.astype(float) for each in likelihoods])

    def marginals(self, tilt: Floats | None = None) -> list[Floats]:
        """Each factor's (nodes, clusters) posterior, times the mean of ``tilt`` given that factor.

        ``tilt`` is a function on the whole grid.
        """
        weights = (
            None if tilt is None else np.multiply(tilt, self._weights, dtype=self._total.dtype)
        )
        marginals = []
        for half in filter(None, self._halves):
            rest = self._prior_sums(half) if weights is None else self._sum_others(weights, half)
            if len(half) == 1:
                marginals.append(rest * self._likelihoods[half[0]])
            else:
                a, b = (self._likelihoods[dimension] for dimension in half)
                marginals.append(np.einsum("abn,bn->an", rest, b) * a)
                marginals.append(np.einsum("abn,an->bn", rest, a) * b)
        scale = 1 / self._total
        return [np.multiply(marginal, scale, out=marginal) for marginal in marginals]

    def pair_moments(self, a: int, b: int, of_a: Floats, of_b: Floats) -> Floats:
        """(j, k, clusters): the posterior means of ``of_a[j] * of_b[k]``, functions of a and b."""
        rest, weighted = self._prior_sums((a, b)), of_b * (self._likelihoods[b] / self._total)
        if len(self._likelihoods) == 2:
            inner = rest[..., 0] @ weighted
        else:
            inner = np.einsum("abn,kbn->kan", rest, weighted)
        return np.einsum("jan,kan->jkn", of_a * self._likelihoods[a], inner)

    def mass(self, cluster_weights: Floats) -> Floats:
        """The weighted sum of the clusters' joint posteriors."""
        first, second = (self._product(half) for half in self._halves)
        sums = first @ (second / self._total * cluster_weights.astype(first.dtype)).T
        return np.multiply(self._weights, sums.reshape(self._weights.shape), dtype=float)

    def moments(self, nodes: Floats) -> tuple[Floats, Floats]:
        """The factors' (clusters, factors) means and (clusters, factors, factors) covariances."""
        marginals = self.marginals()
        means = np.array([nodes @ marginal for marginal in marginals])
        centred = nodes[:, None] - means[:, None]
        cov = np.empty((len(self.total), len(means), len(means)))
        for a, marginal in enumerate(marginals):
            cov[:, a, a] = np.einsum("qn,qn->n", centred[a] ** 2, marginal)
        for a, b in combinations(range(len(means)), 2):
            cov[:, a, b] = cov[:, b, a] = self.pair_moments(a, b, centred[[a]], centred[[b]])[0, 0]
        return means.T, cov

    def _prior_sums(self, kept: tuple[int, ...]) -> Floats:
        if kept not in self._sums:
            self._sums[kept] = self._sum_others(self._weights, kept)
        return self._sums[kept]

    def _sum_others(self, weights: Floats, kept: tuple[int, ...]) -> Floats:
        """(*kept nodes, clusters): weights times the other likelihoods, summed over their nodes."""
        others = tuple(d for d in range(weights.ndim) if d not in kept)
        if not others:
            return weights[..., None]
        product = self._product(others)
        sums = weights.transpose(kept + others).reshape(-1, len(product)) @ product
        return sums.reshape(*weights.shape[: len(kept)], -1)

    def _product(self, dimensions: tuple[int, ...]) -> Floats:
        if dimensions not in self._products:
            likelihoods = [self._likelihoods[dimension] for dimension in dimensions]
            product = reduce(lambda first, second: first[:, None] * second, likelihoods)
            self._products[dimensions] = product.reshape(-1, product.shape[-1])
        return self._products[dimensions]
