"""The posteriors of a block of clusters, without an array of every cluster at every node."""

from functools import reduce
from itertools import combinations

import numpy as np

from lvmodels.arrays import Floats

# In single precision, likelihoods are scaled up by the first and kept above the second, and weights
# above the third. A product of four and a weight then neither overflows nor turns subnormal (slow).
_SINGLE_SCALE, _SINGLE_LEAST, _SINGLE_LEAST_WEIGHT = 1e8, 1e-5, 1e-17
# Those floors are harmless for a cluster whose total is at least this.
_SINGLE_LEAST_TOTAL = 1e-9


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
