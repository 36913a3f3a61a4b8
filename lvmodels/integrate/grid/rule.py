"""The nodes that every cluster shares, and their weights, which alone couple the factors."""

from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints


class Rule(NamedTuple):
    """Equally spaced nodes on a standardised factor, one of them at zero."""

    spacing: float
    reach: float  # about where the last node's interval ends

    @property
    def size(self) -> int:
        return 2 * int(self.reach / self.spacing) + 1

    @property
    def nodes(self) -> Floats:
        return self.spacing * (np.arange(self.size) - self.size // 2)

    def finer(self, dimensions: int) -> "Rule":
        # The error is about exp(-constant / spacing**2), so a small step is a large gain.
        spacing = self.spacing / (1.4 if dimensions == 1 else 1.25)
        return Rule(spacing, self.size * self.spacing / 2 + 0.55)


# With correlations near +-1 the density is a ridge that is too thin for the grid, and the weights
# stop responding to them. That shows as a total weight above 1; this is the most that is borne.
_MOST_MASS = 1.05


class Prior:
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
        #: (correlations, *grid): the derivatives of the log-weights
        self.scores = self._scores.reshape(-1, *shape)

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
