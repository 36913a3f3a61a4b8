"""A problem arranged for quadrature: what every rule for it shares."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import special

from lvmodels.arrays import Bools, Floats
from lvmodels.core.clusters import fingerprints, scramble
from lvmodels.core.problem import Problem
from lvmodels.integrate.quadrature.blocks import Batch, Block, WorkSizes, cluster_constants, pack
from lvmodels.integrate.quadrature.modes import NormalApproximation, find_modes
from lvmodels.integrate.quadrature.tree import USUAL_SHARPNESS, ItemSet, Sharpness, Tree
from lvmodels.parallel import map_blocks

# The most information, counted in binary responses, that a cluster may have in single precision.
# Louis' formula loses digits as its square.
_SINGLE_PRECISION_SIZE = 1_000
_USUAL_SIZES = WorkSizes()


class ArrangedProblem:
    """The tree and the blocks of a problem; ``live`` and ``split`` are as for `Tree`."""

    def __init__(
        self,
        problem: Problem,
        live: list[Bools] | None = None,
        split: str = "all",
        sizes: WorkSizes = _USUAL_SIZES,
        sharpness: Sharpness = USUAL_SHARPNESS,
    ) -> None:
        self.problem = problem
        self.tree = Tree(problem, problem.live() if live is None else live, split, sharpness)
        self.blocks = pack(self.tree, sizes)
        self.constants = cluster_constants(problem)
        self._rotations: dict[int, Floats] = {}

    def reweighted(self, weights: Floats) -> "ArrangedProblem":
        """The same with other weights for the clusters."""
        other, (top, *inner) = copy(self), self.problem.levels
        top = replace(top, frequency=weights, sampling=None)
        other.problem, other.blocks = replace(self.problem, levels=(top, *inner)), []
        for block in self.blocks:
            own = replace(block.levels[0], weight=weights[block.clusters])
            other.blocks.append(replace(block, levels=(own, *block.levels[1:])))
        return other

    @cached_property
    def adaptable(self) -> bool:
        """Whether clusters have a joint mode, which takes normal dimensions alone."""
        return self.tree.dimensions > 0 and not any(b.discrete for b in self.tree.branches)

    @cached_property
    def centred(self) -> bool:
        """Whether nodes can follow the posteriors, which classes within a normal level prevent."""
        above = [b.parent for b in self.tree.branches if b.discrete and b.parent]
        return self.tree.dimensions > 0 and all(b.discrete or not len(b.own) for b in above)

    @cached_property
    def single_precision(self) -> list[bool]:
        """For each block, whether its clusters are small enough for single precision."""

        def is_small(block: Block) -> bool:
            sizes = np.zeros(block.size(0))
            for level, batches in zip(block.branch_levels, block.batches, strict=True):
                by_unit = np.zeros(block.size(level))
                for batch in batches:
                    by_unit[batch.where] += _information(batch)
                sizes += block.sum_up(by_unit, level, 0)
            return bool(sizes.max() <= _SINGLE_PRECISION_SIZE)

        return list(map(is_small, self.blocks))

    @property
    def suits_single_precision(self) -> bool:
        return all(self.single_precision)

    def modes(
        self,
        matrices: dict[ItemSet, Floats],
        tolerance: float,
        earlier: Sequence[Sequence[NormalApproximation]] | None = None,
    ) -> list[list[NormalApproximation]]:
        """`find_modes` for each block, starting from an ``earlier`` result if there is one."""

        def find(number: int) -> list[NormalApproximation]:
            start = None if earlier is None else [normal.mode for normal in earlier[number]]
            return find_modes(self.tree, self.blocks[number], matrices, tolerance, start)

        return list(map_blocks(find, range(len(self.blocks))))

    def rotations(self, branch: int) -> Floats:
        """(own, own, units): a random rotation for each unit, seeded by its content."""
        if branch not in self._rotations:
            own, level = len(self.tree.branches[branch].own), self.tree.branches[branch].level
            entries = np.arange(own * own, dtype=np.uint64) + np.uint64(branch * own * own)
            bits = scramble(self._fingerprints[level][:, None] + scramble(entries))
            normal = special.ndtri(((bits >> np.uint64(12)) + 0.5) / 2.0**52)
            turned, triangle = np.linalg.qr(normal.reshape(-1, own, own))
            turned *= np.sign(np.diagonal(triangle, axis1=1, axis2=2))[:, None]
            self._rotations[branch] = np.ascontiguousarray(turned.transpose(1, 2, 0))
        return self._rotations[branch]

    @cached_property
    def loads(self) -> list[Floats]:
        """For each block, (branches, clusters): the densities and scores held for each node."""
        return [self._load(block) for block in self.blocks]

    def _load(self, block: Block) -> Floats:
        load = np.empty((len(self.tree.branches), block.size(0)))
        for branch, batches in zip(self.tree.branches, block.batches, strict=True):
            coefficients = branch.coefficients.stop - branch.coefficients.start
            by_unit = np.full(block.size(branch.level), 1 + coefficients / 5)
            for batch in batches:
                by_unit[batch.where] += batch.y[..., 0].size * len(batch.designs)
            load[branch.number] = block.total_by_cluster(by_unit, branch.level)
        return load

    @cached_property
    def _fingerprints(self) -> list[Floats]:
        # Single precision, so that rounding in a covariate's mean does not reseed every unit.
        return fingerprints(self.problem, np.float32)


def _information(batch: Batch) -> Floats | float:
    """Roughly, how many binary responses each unit's observations are worth."""
    if batch.item_set.family.normal:  # without limit, also where a weight is zero
        return np.inf
    worth = np.array(batch.item_set.family.information(batch.y), ndmin=3)
    for factor in batch.trials, batch.weight:
        worth = worth if factor is None else worth * factor
    return worth.mean(axis=(0, 1)) * batch.y[..., 0].size
