"""Runs of consecutive entries on the last axis of an array."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lvmodels.arrays import Floats, Ints


@dataclass(frozen=True, eq=False)
class Runs:
    """Run ``i`` holds entries ``edges[i]`` up to ``edges[i + 1]``; it may be empty."""

    edges: Ints

    @classmethod
    def of_lengths(cls, lengths: Ints) -> "Runs":
        return cls(np.concatenate([[0], np.cumsum(lengths)]))

    @classmethod
    def of_equal(cls, codes: Ints) -> "Runs":
        return cls(np.concatenate([[0], 1 + np.flatnonzero(codes[1:] != codes[:-1]), [len(codes)]]))

    @cached_property
    def lengths(self) -> Ints:
        return np.diff(self.edges)

    @cached_property
    def single(self) -> bool:
        """Whether every run has one entry."""
        return bool((self.lengths == 1).all())

    def sum(self, entries: Floats) -> Floats:
        if self.single:
            return entries
        if self.lengths.all():
            return np.add.reduceat(entries, self.edges[:-1], axis=-1)
        filled = np.flatnonzero(self.lengths)
        sums = np.zeros((*entries.shape[:-1], len(self.lengths)))
        sums[..., filled] = np.add.reduceat(entries, self.edges[filled], axis=-1)
        return sums

    def spread(self, values: Floats) -> Floats:
        """Each run's value at each of its entries."""
        return values if self.single else np.repeat(values, self.lengths, axis=-1)

    def cut(self, runs: slice) -> tuple["Runs", slice]:
        """These runs alone, and their entries."""
        edges = self.edges[runs.start : runs.stop + 1]
        return Runs(edges - edges[0]), slice(edges[0], edges[-1])

    def batches(self, size: float) -> list[slice]:
        """Ranges of whole runs with about ``size`` entries each."""
        cuts = np.searchsorted(self.edges, np.arange(0, max(1, self.edges[-1]), size))
        cuts = np.unique(np.append(cuts, len(self.lengths)))
        return [slice(*pair) for pair in zip(cuts[:-1], cuts[1:], strict=True)]

    def tiles(self, depth: int) -> tuple["Runs", Ints]:
        """Runs of tiles that hold ``depth`` entries each, and each entry's place among them."""
        tiles = Runs.of_lengths(-(-self.lengths // depth))
        shift = tiles.edges[:-1] * depth - self.edges[:-1]
        return tiles, np.arange(self.edges[-1]) + self.spread(shift)
