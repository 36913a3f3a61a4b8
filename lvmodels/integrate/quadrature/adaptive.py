"""Adaptive rules whose derivatives follow the modes: Gauss-Hermite's and Laplace's.

With few points a rule's value depends on where its nodes are, and they move with the coefficients.
The score therefore includes the derivative through each cluster's mode and curvature.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lvmodels.arrays import Floats, Ints, even_parts
from lvmodels.integrate.quadrature.integrator import Chunk, Contribution, Quadrature
from lvmodels.integrate.quadrature.laplace import TaylorExpansion, laplace_hessian
from lvmodels.integrate.quadrature.louis import Louis
from lvmodels.integrate.quadrature.modes import NormalApproximation
from lvmodels.integrate.quadrature.node_arrays import NodeArrays
from lvmodels.integrate.quadrature.schemes import place_nodes
from lvmodels.integrate.quadrature.sweep import Sweep
from lvmodels.integrate.quadrature.tree import ItemSet
from lvmodels.normal_rules import Rule
from lvmodels.parallel import map_blocks

# In posterior SDs. One more step follows, after which the error is about the square of this.
_NEAR_MODES = 1e-6


@dataclass(eq=False)
class MovingNodes(Quadrature):
    """Adaptive Gauss-Hermite with two points or more. The Hessian holds the nodes still."""

    approximate_hessian = True

    def contributions(
        self, coefficients: Floats, order: int, by_cluster: bool
    ) -> Iterator[tuple[Ints, Contribution]]:
        arranged, tree = self.arranged, self.arranged.tree
        matrices, normals = tree.matrices(coefficients), self.normals(coefficients)

        def run(chunk: Chunk) -> tuple[Ints, Contribution]:
            block, places = arranged.blocks[chunk.block].take(chunk.clusters)
            own = [normals[chunk.block][b.number].select(places[b.level]) for b in tree.branches]
            expansion = TaylorExpansion(tree, block, matrices, own, 3 if order or by_cluster else 0)
            return block.clusters, self._contribution(expansion, matrices, chunk, order, by_cluster)

        return map_blocks(run, self._chunks)

    def normals(self, coefficients: Floats) -> list[list[NormalApproximation]]:
        """With the curvature taken at the very mode, since the value depends on it."""
        memory, matrices = self.memory, self.arranged.tree.matrices(coefficients)
        if memory and memory.normals and memory.coefficients == coefficients.tobytes():
            return memory.normals
        near = self.arranged.modes(matrices, _NEAR_MODES, memory.normals if memory else None)
        normals = self.arranged.modes(matrices, np.inf, near)
        if memory:
            memory.coefficients, memory.normals = coefficients.tobytes(), normals
        return normals

    def rough(self) -> Quadrature:
        return self

    def _contribution(
        self,
        expansion: TaylorExpansion,
        matrices: dict[ItemSet, Floats],
        chunk: Chunk,
        order: int,
        by_cluster: bool,
    ) -> Contribution:
        tree, block, arrays = expansion.tree, expansion.block, NodeArrays(chunk.nodes_last)
        rules = [self.scheme.rule(branch) for branch in tree.branches]
        nodes = place_nodes(tree, block, rules, expansion.normals, [None] * len(rules), arrays)
        # Two points see no variance in a squared node, which Louis' formula cannot do without.
        louis = order > 1 and self.size > 2
        sweep = Sweep(tree, block, matrices, nodes, arrays, louis + bool(order or by_cluster))
        if not (order or by_cluster):
            return Contribution(sweep.loglike)
        scores, _ = expansion.scores(*_node_slopes(expansion, sweep, rules, matrices))
        hessian = None
        if order > 1 and not louis:
            hessian = laplace_hessian(expansion, expansion.scores()[1])
        if not (louis or by_cluster):
            return Contribution(sweep.loglike, scores, sweep.score(), hessian)
        still = Louis(sweep, louis)
        hessian = still.hessian if louis else hessian
        return Contribution(sweep.loglike, scores + still.scores, 0.0, hessian)


@dataclass(eq=False)
class Laplace(MovingNodes):
    """The rule with one point, at the joint mode of all of a cluster's levels."""

    approximate_hessian = False

    @property
    def description(self) -> str:
        return "Laplace approximation"

    def _contribution(
        self,
        expansion: TaylorExpansion,
        matrices: dict[ItemSet, Floats],
        chunk: Chunk,
        order: int,
        by_cluster: bool,
    ) -> Contribution:
        loglike = expansion.laplace_loglike()
        if not (order or by_cluster):
            return Contribution(loglike)
        scores, shifts = expansion.scores()
        return Contribution(
            loglike, scores, 0.0, laplace_hessian(expansion, shifts) if order > 1 else None
        )

    @cached_property
    def _chunks(self) -> list[Chunk]:
        tree, chunks = self.arranged.tree, []
        size = len(tree.order)
        for number, places in self._included():
            block = self.arranged.blocks[number]
            limit = block.sizes.chunk / 2 * np.sqrt(len(tree.branches))
            limit = max(limit, 4 * tree.dimensions**2 * size**2)
            load = np.zeros(block.size(0))
            for branch, observations in zip(
                tree.branches, self.arranged.loads[number], strict=True
            ):
                width = 1 + len(branch.path)
                units = block.total_by_cluster(np.ones(block.size(branch.level)), branch.level)
                load += width * (2 * observations + width * size * units / 4)
            for own in even_parts(load[places], np.ceil(load[places].sum() / limit)):
                chunks.append(Chunk(number, places[own], False))
        return chunks


def _node_slopes(
    expansion: TaylorExpansion, sweep: Sweep, rules: list[Rule], matrices: dict[ItemSet, Floats]
) -> tuple[list[Floats], list[Floats]]:
    """The ``means`` and ``spreads`` of `TaylorExpansion.scores`: posterior moments of the gradient.

    With ``d`` the gradient of the log joint density by ``x``, they are ``E[d]`` and
    ``I + E[d x']``, whose lower triangle is mirrored. An exact rule would make both zero.
    """
    branches = expansion.tree.branches
    posteriors = sweep.posterior(np.ones(1))
    standard: list[Floats] = []
    means, triangles = [], []
    for branch, rule, posterior in zip(branches, rules, posteriors, strict=True):
        above = standard[branch.parent.number] if branch.parent else np.ones((1, 1))
        x = np.vstack([np.repeat(above, rule.z.shape[1], axis=1), np.tile(rule.z, above.shape[1])])
        standard.append(x)
        u = sweep.nodes[branch.number].u
        gradient = sweep.arrays.full(0.0, *u.shape)
        gradient[branch.outer :] -= u[branch.outer :]
        for batch, _, found in sweep.pieces(branch, 1):
            slopes = batch.slopes(matrices[batch.item_set])
            for a in batch.item_set.latent:
                slope = slopes[a][:, 1:]
                if batch.weight is not None:
                    slope = slope * batch.weight[:, None]
                first = np.broadcast_to(found.first[a], found.value.shape)
                sums = sweep.arrays.sum_rows(slope, first).sum(axis=1)
                for component, own in zip(batch.item_set.components[1:], sums, strict=True):
                    gradient[component][:, batch.where] += own
        gradient *= posterior
        moments = np.einsum("sxu,syu->xyu", expansion.roots[branch.number], x @ gradient)
        means.append(moments[:, 0])
        # The nodes are placed by a triangular root, so only that triangle can move them.
        triangles.append(moments[:, 1:][np.tril_indices(len(moments))])
    spreads = []
    for branch, triangle in zip(branches, expansion.totals(triangles), strict=True):
        count = len(branch.path)
        spread, lower = np.empty((count, count, triangle.shape[-1])), np.tril_indices(count)
        spread[lower] = spread[lower[::-1]] = triangle
        spreads.append(spread + np.eye(count)[:, :, None])
    return expansion.totals(means), spreads
