"""Adaptive rules with the exact score of their own objective.

With few points a rule's value depends on where its nodes are, and they move with the coefficients.
The score therefore includes the derivative through each cluster's mode and curvature.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.engine.indexing import even_parts
from lvmodels.engine.quadrature.expansion import Expansion
from lvmodels.engine.quadrature.laplace_hessian import laplace_hessian
from lvmodels.engine.quadrature.layout import Layout
from lvmodels.engine.quadrature.modes import Normal
from lvmodels.engine.quadrature.nodes import place_nodes
from lvmodels.engine.quadrature.quadrature import Chunk, Part, Quadrature
from lvmodels.engine.quadrature.rules import Rule
from lvmodels.engine.quadrature.schemes import Scheme
from lvmodels.engine.quadrature.sweep import Sweep
from lvmodels.engine.quadrature.tree import Stack
from lvmodels.engine.threads import map_blocks

# Numbers in the largest arrays of one chunk of Laplace's Hessian.
_CHUNK_LOAD = 400_000
# With this many points, the nodes' movement hardly changes the first steps of a fit.
_POINTS_TO_HOLD_STILL = 5


@dataclass(eq=False)
class MovingNodes(Quadrature):
    """Adaptive Gauss-Hermite with two points or more. The Hessian holds the nodes still."""

    approximate_hessian = True

    def parts(
        self, coefficients: Floats, order: int, by_cluster: bool
    ) -> Iterator[tuple[Ints, Part]]:
        plan, tree = self.plan, self.plan.tree
        matrices, normals = tree.matrices(coefficients), self.normals(coefficients)

        def run(chunk: Chunk) -> tuple[Ints, Part]:
            block, places = plan.blocks[chunk.block].take(chunk.clusters)
            own = [normals[chunk.block][b.number].select(places[b.level]) for b in tree.branches]
            expansion = Expansion(tree, block, matrices, own, 3 if order or by_cluster else 0)
            return block.clusters, self._part(expansion, matrices, chunk, order, by_cluster)

        return map_blocks(run, self._chunks)

    def normals(self, coefficients: Floats) -> list[list[Normal]]:
        """With the curvature taken at the very mode, since the value depends on it."""
        memory, matrices = self.memory, self.plan.tree.matrices(coefficients)
        if memory and memory.normals and memory.coefficients == coefficients.tobytes():
            return memory.normals
        near = self.plan.modes(matrices, 1e-6, memory.normals if memory else None)
        normals = self.plan.modes(matrices, np.inf, near)
        if memory:
            memory.coefficients, memory.normals = coefficients.tobytes(), normals
        return normals

    def rough(self) -> Quadrature:
        if self.sizes.min() < _POINTS_TO_HOLD_STILL:
            return self
        return Quadrature(self.plan, self.method, self.sizes, self.memory).rough()

    def _part(
        self,
        expansion: Expansion,
        matrices: dict[Stack, Floats],
        chunk: Chunk,
        order: int,
        by_cluster: bool,
    ) -> Part:
        tree, block, layout = expansion.tree, expansion.block, Layout(chunk.nodes_last)
        rules = [chunk.scheme.rule(branch) for branch in tree.branches]
        nodes = place_nodes(tree, block, rules, expansion.normals, [None] * len(rules), layout)
        # Two points see no variance in a squared node, which Louis' formula cannot do without.
        louis = order > 1 and chunk.scheme.size > 2
        sweep = Sweep(tree, block, matrices, nodes, layout, louis + bool(order or by_cluster))
        if not (order or by_cluster):
            return Part(sweep.loglike)
        scores, _ = expansion.scores(*_node_slopes(expansion, sweep, rules, matrices))
        hessian = None
        if order > 1 and not louis:
            hessian = laplace_hessian(expansion, expansion.scores()[1])
        if not (louis or by_cluster):
            return Part(sweep.loglike, scores, sweep.score(), hessian)
        still, complete, variance = sweep.louis(louis)
        if complete is not None:
            hessian = complete + variance
        return Part(sweep.loglike, scores + still, 0.0, hessian)


@dataclass(eq=False)
class Laplace(MovingNodes):
    """The rule with one point, at the joint mode of all of a cluster's levels."""

    approximate_hessian = False

    @property
    def description(self) -> str:
        return "Laplace approximation"

    def _part(
        self,
        expansion: Expansion,
        matrices: dict[Stack, Floats],
        chunk: Chunk,
        order: int,
        by_cluster: bool,
    ) -> Part:
        loglike = expansion.laplace_loglike()
        if not (order or by_cluster):
            return Part(loglike)
        scores, shifts = expansion.scores()
        return Part(loglike, scores, 0.0, laplace_hessian(expansion, shifts) if order > 1 else None)

    @cached_property
    def _chunks(self) -> list[Chunk]:
        tree, chunks = self.plan.tree, []
        size = len(tree.order)
        limit = max(_CHUNK_LOAD * np.sqrt(len(tree.branches)), 4 * tree.dimensions**2 * size**2)
        for number, block in enumerate(self.plan.blocks):
            load = np.zeros(block.size(0))
            for branch, observations in zip(tree.branches, self.plan.loads[number], strict=True):
                width = 1 + len(branch.path)
                units = block.total_by_cluster(np.ones(block.size(branch.level)), branch.level)
                load += width * (2 * observations + width * size * units / 4)
            for places in even_parts(load, np.ceil(load.sum() / limit)):
                if self.included is not None:
                    places = places[self.included[block.clusters[places]]]
                if len(places):
                    chunks.append(Chunk(number, places, Scheme(self.method, 1), False))
        return chunks


def _node_slopes(
    expansion: Expansion, sweep: Sweep, rules: list[Rule], matrices: dict[Stack, Floats]
) -> tuple[list[Floats], list[Floats]]:
    """The ``means`` and ``spreads`` of `Expansion.scores`: posterior moments of the gradient."""
    branches = expansion.tree.branches
    posteriors = sweep.posterior(np.ones(1))
    standard: list[Floats] = []
    means, triangles = [], []
    for branch, rule, posterior in zip(branches, rules, posteriors, strict=True):
        above = standard[branch.parent.number] if branch.parent else np.ones((1, 1))
        x = np.vstack([np.repeat(above, rule.z.shape[1], axis=1), np.tile(rule.z, above.shape[1])])
        standard.append(x)
        u = sweep.nodes[branch.number].u
        gradient = sweep.layout.full(0.0, *u.shape)
        gradient[branch.outer :] -= u[branch.outer :]
        for sheet, _, found in sweep.pieces(branch, 1):
            slopes = sheet.slopes(matrices[sheet.stack])
            for a in sheet.stack.latent:
                slope = slopes[a][:, 1:]
                if sheet.weight is not None:
                    slope = slope * sheet.weight[:, None]
                first = np.broadcast_to(found.first[a], found.value.shape)
                sums = sweep.layout.sum_rows(slope, first).sum(axis=1)
                for slot, own in zip(sheet.stack.slots[1:], sums, strict=True):
                    gradient[slot][:, sheet.where] += own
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
