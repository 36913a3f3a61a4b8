"""The clusters that a pass goes over, and a sample that can stand for them."""

from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.engine.grid.cells import Counts

# A sample has this many clusters, more for each coefficient of a factor, and so many in each cell.
_LEAST, _PER_COEFFICIENT, _PER_CELL = 1000, 5, 100


class Clusters(NamedTuple):
    counts: list[Counts]  # for each factor
    weights: Floats

    def of(self, clusters: slice | Ints) -> "Clusters":
        return Clusters([each.of(clusters) for each in self.counts], self.weights[clusters])


class Sample(NamedTuple):
    clusters: Clusters  # with their weights divided by `chance`
    chance: Floats


def draw_sample(clusters: Clusters, coefficients: int) -> Sample | None:
    """A sample in proportion to weight that keeps the rare cells; None if it saves little."""
    counts, weights = clusters
    size = _LEAST + _PER_COEFFICIENT * coefficients
    if len(weights) < 2 * size:
        return None
    chance = size * weights / weights.sum()
    for count in counts:
        for row in count.full:
            rate = _PER_CELL / np.count_nonzero(row)
            if rate * len(weights) > size:
                np.maximum(chance, rate * (row > 0), out=chance)
    np.minimum(chance, 1, out=chance)
    # A fixed stride would fall in step with data that are laid out in a pattern.
    chosen = np.flatnonzero(np.random.default_rng(0).random(len(chance)) < chance)
    if 2 * len(chosen) > len(weights):
        return None
    return Sample(Clusters(counts, weights / chance).of(chosen), chance[chosen])
