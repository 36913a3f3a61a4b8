"""Sweeps over some clusters, with nodes placed on their posteriors.

Each inner unit's skewness moves the mode of an outer effect's marginal posterior away from the
joint mode. Over ``n`` inner units the gap grows as ``sqrt(n)`` posterior SDs, so the nodes of
`Branch.populous` branches go to the marginal mode. It is found by Newton's method, with one node
for each such branch and the branches below them integrated by their rules.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.integrate.quadrature.blocks import Block, pick
from lvmodels.integrate.quadrature.louis import Louis
from lvmodels.integrate.quadrature.modes import NormalApproximation, conditional_normal
from lvmodels.integrate.quadrature.node_arrays import NodeArrays
from lvmodels.integrate.quadrature.schemes import place_nodes
from lvmodels.integrate.quadrature.sweep import Nodes, Sweep
from lvmodels.integrate.quadrature.tree import Branch, Index, ItemSet, Tree
from lvmodels.normal_rules import Rule, gauss_hermite

_MOST_STEPS = 12


def dimensions_to_shift(tree: Tree, normals: Sequence[NormalApproximation | None]) -> Bools:
    shifted = np.zeros(len(tree.problem.structure.dimension_levels), dtype=bool)
    for branch, normal in zip(tree.branches, normals, strict=True):
        if normal and (branch.populous or normal.narrowest < tree.sharpness.narrow):
            shifted[branch.own] = True
    return shifted


@dataclass(frozen=True, eq=False)
class Placement:
    """Whole clusters, with each branch's rule, normal and rotation as `place_nodes` takes them."""

    tree: Tree
    block: Block
    matrices: dict[ItemSet, Floats]
    rules: Sequence[Rule]
    normals: Sequence[NormalApproximation | None]
    rotations: Sequence[Floats | None]
    shifted: Bools  # the dimensions that `Louis` is to shift

    def sweep(self, arrays: NodeArrays, order: int, parts: int = 1) -> Sweep:
        """With the inner units in this many parts, of which two at most are in memory at once."""
        tree, level = self.tree, self.tree.inner_level
        order = 2 if order and self.shifted.any() else order
        parts = min(parts, self.block.size(level)) if tree.first_inner else 1
        if parts <= 1:
            return self._sweep(self._nodes(arrays), arrays, order)

        def part(number: int) -> Placement:
            units = np.arange(number, self.block.size(level), parts)
            return self._select(*self.block.take(units, level, outer_observations=number == 0))

        def others(order: int) -> Iterator[Sweep]:
            for other in map(part, range(1, parts)):
                yield other._sweep(other._nodes(arrays), arrays, order)

        first = part(0)
        nodes = first._nodes(arrays)
        for other in others(0):
            for child in tree.first_inner:
                assert child.parent is not None
                own = nodes[child.parent.number]
                log_weight = own.log_weight + other.inner_loglike[child]
                nodes[child.parent.number] = Nodes(own.u, log_weight)
        sweep = first._sweep(nodes, arrays, order)
        sweep.others = lambda: others(order)
        return sweep

    def at_marginal_modes(
        self, tolerance: float, nodes_last: bool, parts: int, gaps: dict[Branch, Floats]
    ) -> "Placement":
        """It stops after a step of under ``tolerance`` SDs. ``parts`` is as for the full rules.

        ``gaps`` has each branch's distance from its joint mode, (own, all units), to start from
        and to be updated.
        """
        populous = [b for b in self.tree.branches if b.populous and len(b.own)]
        if not populous:
            return self
        rules, normals = list(self.rules), list(self.normals)
        joint: dict[Branch, NormalApproximation] = {}
        for branch in populous:
            parts = -(-parts // len(rules[branch.number].log_weight))
            rules[branch.number] = gauss_hermite(len(branch.own), 1)
            normal = normals[branch.number]
            assert normal is not None
            size = self.tree.problem.levels[branch.level].size
            gap = gaps.setdefault(branch, np.zeros((len(branch.own), size)))
            joint[branch], centre = normal, normal.centre.copy()
            centre[:, 0] += gap[:, self.block.levels[branch.level].units]
            normals[branch.number] = replace(normal, centre=centre)
        for _ in range(_MOST_STEPS):
            trial = replace(self, rules=rules, normals=normals)
            sweep = trial.sweep(NodeArrays(nodes_last), 2, parts)
            found, distance = Louis(sweep, False, by_coefficient=False).at_node, 0.0
            for branch in populous:
                path, derivatives = sweep.nodes[branch.number].u[:, 0], found[branch][:, :, 0]
                quadratic = np.zeros((len(path), *path.shape))
                quadratic[1:] = -derivatives.swapaxes(0, 1)
                centre, factor = conditional_normal(quadratic, path, branch.outer)
                normals[branch.number] = replace(joint[branch], centre=centre, factor=factor)
                distance = np.maximum(distance, np.sqrt(np.abs(quadratic[0, 0]).max()))
            if not distance > tolerance:
                break
        for branch in populous:
            normal = normals[branch.number]
            assert normal is not None
            above = sweep.nodes[branch.number].u[: branch.outer, 0]
            gap = np.einsum("dsu,su->du", normal.centre - joint[branch].centre, above)
            units = self.block.levels[branch.level].units
            gaps[branch][:, units] = gap if distance <= tolerance else 0
        return replace(self, normals=normals) if np.isfinite(distance) else self

    def _nodes(self, arrays: NodeArrays) -> list[Nodes]:
        return place_nodes(self.tree, self.block, self.rules, self.normals, self.rotations, arrays)

    def _sweep(self, nodes: list[Nodes], arrays: NodeArrays, order: int) -> Sweep:
        return Sweep(self.tree, self.block, self.matrices, nodes, arrays, order, self.shifted)

    def _select(self, block: Block, places: list[Index]) -> "Placement":
        own = [places[branch.level] for branch in self.tree.branches]
        normals = [n and n.select(units) for n, units in zip(self.normals, own, strict=True)]
        rotations = [
            None if turn is None else pick(turn, units)
            for turn, units in zip(self.rotations, own, strict=True)
        ]
        return replace(self, block=block, normals=normals, rotations=rotations)
