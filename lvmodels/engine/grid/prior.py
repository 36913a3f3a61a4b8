"""The weights of the nodes, which alone couple the factors."""

from functools import reduce

import numpy as np

from lvmodels.arrays import Floats, Ints

# With correlations near +-1 the density is a ridge that is too thin for the grid, and the weights
# stop responding to them. That shows as a total weight above 1; this is the most that is borne.
_MOST_MASS = 1.05


class Prior:
    """The normal density on the product grid, scaled to sum to 1.

    ``links`` is (2, correlations): the two dimensions of each.
    """

    def __init__(self, nodes: Floats, dimensions: int, links: Ints, correlations: Floats) -> None:
        self._links = links
        matrix = np.eye(dimensions)
        matrix[links[0], links[1]] = matrix[links[1], links[0]] = correlations
        values, vectors = np.linalg.eigh(matrix)
        self._precision = (vectors / values) @ vectors.T
        shape = (len(nodes),) * dimensions
        points = nodes[np.indices(shape).reshape(dimensions, -1)]
        self._pulls = self._precision @ points
        # The floor keeps products clear of subnormal numbers, which are slow.
        density = np.exp(np.maximum(-0.5 * np.einsum("dq,dq->q", points, self._pulls), -130))
        total = density.sum()
        mass = total * np.prod((nodes[1] - nodes[0]) / np.sqrt(2 * np.pi * values))
        #: Whether the correlations are valid and the grid is fine enough for them
        self.resolved = bool(mass < _MOST_MASS)
        self.weights = (density / total).reshape(shape)
        products = self._pulls[links[0]] * self._pulls[links[1]]
        self._scores = products - (products @ self.weights.ravel())[:, None]

    def weighted_scores(self) -> Floats:
        """(correlations, *grid): the derivatives of the weights."""
        return self._scores.reshape(-1, *self.weights.shape) * self.weights

    def total_score(self, mass: Floats) -> Floats:
        """The score of the correlations, given the posterior mass at each node."""
        return self._scores @ mass.ravel()

    def total_curvature(self, mass: Floats) -> Floats:
        """The Hessian of the log-weights plus the outer product of their score, summed by mass."""
        excess = (mass - mass.sum() * self.weights).ravel()
        spread = (self._pulls * excess) @ self._pulls.T
        curvature = (self._scores * excess) @ self._scores.T
        for a, b in (self._links, self._links[::-1]):
            for c, d in (self._links, self._links[::-1]):
                curvature -= self._precision[np.ix_(a, c)] * spread[np.ix_(b, d)]
        return curvature


class Posterior:
    """A block of clusters' posteriors, held as the prior and one likelihood for each factor.

    Likelihoods are (nodes, clusters). The factors are split in two halves and a matrix product sums
    over one half, so no array has a cluster's every node.
    """

    def __init__(self, weights: Floats, likelihoods: list[Floats]) -> None:
        self._weights, self._likelihoods = weights, likelihoods
        self._products: dict[tuple[int, ...], Floats] = {}
        dimensions = tuple(range(len(likelihoods)))
        middle = (len(dimensions) + 1) // 2
        self._halves = dimensions[:middle], dimensions[middle:]
        self._first = self._half_marginals(weights, self._halves[0])
        #: (clusters,): the sum over all nodes of weight times likelihoods
        self.total = self._first[0].sum(axis=0)

    def marginals(self, weights: Floats | None = None) -> list[Floats]:
        """Each factor's (nodes, clusters) posterior, with other ``weights`` for the prior's."""
        first = self._first if weights is None else self._half_marginals(weights, self._halves[0])
        second = self._half_marginals(
            self._weights if weights is None else weights, self._halves[1]
        )
        scale = 1 / self.total
        return [marginal * scale for marginal in first + second]

    def pair_moments(self, a: int, b: int, of_a: Floats, of_b: Floats) -> Floats:
        """(j, k, clusters): the posterior means of ``of_a[j] * of_b[k]``, functions of a and b."""
        rest = self._sum_others(self._weights, (a, b))
        inner = np.einsum("abn,kbn->kan", rest, of_b * self._likelihoods[b])
        return np.einsum("jan,kan->jkn", of_a * self._likelihoods[a], inner) / self.total

    def mass(self, cluster_weights: Floats) -> Floats:
        """The weighted sum of the clusters' joint posteriors."""
        first, second = (self._product(half) for half in self._halves)
        sums = first @ (second * (cluster_weights / self.total)).T
        return self._weights * sums.reshape(self._weights.shape)

    def _half_marginals(self, weights: Floats, half: tuple[int, ...]) -> list[Floats]:
        if not half:
            return []
        rest = self._sum_others(weights, half)
        if len(half) == 1:
            return [rest * self._likelihoods[half[0]]]
        a, b = (self._likelihoods[dimension] for dimension in half)
        return [np.einsum("abn,bn->an", rest, b) * a, np.einsum("abn,an->bn", rest, a) * b]

    def _sum_others(self, weights: Floats, kept: tuple[int, ...]) -> Floats:
        others = tuple(d for d in range(weights.ndim) if d not in kept)
        if not others:
            return weights[..., None]
        product = self._product(others)
        sums = weights.transpose(kept + others).reshape(-1, len(product)) @ product
        return sums.reshape(*weights.shape[: len(kept)], -1)

    def _product(self, dimensions: tuple[int, ...]) -> Floats:
        if dimensions not in self._products:
            product = reduce(
                lambda a, b: a[:, None] * b, (self._likelihoods[d] for d in dimensions)
            )
            self._products[dimensions] = product.reshape(-1, product.shape[-1])
        return self._products[dimensions]
