"""Adaptive rules with the exact score of their own objective.

With few points a rule's value depends on where its nodes are, and they move with the coefficients.
The score therefore includes the derivative through each cluster's mode and curvature.

With f the log joint density in `Expansion`'s coordinates, the score is the derivative at fixed
``u`` of ``g = f + shift . grad f + trace(hess f) / 2``. The Hessian is the second derivative of g
along the path of the mode, plus half the squared change of ``hess f`` along that path.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from lvmodels.arrays import Floats, Ints, even_parts
from lvmodels.integrate.quadrature.blocks import pick
from lvmodels.integrate.quadrature.expansion import Expansion, Rows
from lvmodels.integrate.quadrature.integrator import Chunk, Part, Quadrature
from lvmodels.integrate.quadrature.layout import Layout
from lvmodels.integrate.quadrature.modes import Normal
from lvmodels.integrate.quadrature.rules import Rule
from lvmodels.integrate.quadrature.schemes import Scheme, place_nodes
from lvmodels.integrate.quadrature.sweep import Sweep, complete_hessian
from lvmodels.integrate.quadrature.tree import Stack
from lvmodels.parallel import map_blocks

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


# Second derivatives of g need the families' fourth, so they come from nodes about this far from
# the mode. The relative error is about a tenth of its square.
_STENCIL_STEP = 2e-3


def laplace_hessian(expansion: Expansion, shifts: list[Floats]) -> Floats:
    """In the tree's order of coefficients, with top-level weights; ``shifts`` is from `scores`."""
    tree, block = expansion.tree, expansion.block
    size = len(tree.order)
    top = block.tiers[0].weight
    top = np.ones(block.size(0)) if top is None else top
    weights = [block.hand_down(top, 0, branch.level, weighted=True) for branch in tree.branches]

    # For each branch, (path, coefficients, units): the derivative of the mode.
    moves = [np.zeros((len(shift), size, shift.shape[-1])) for shift in shifts]
    for rows in expansion.rows:
        second = {pair: term * rows.mode[:, None] for pair, term in rows.found.second.items()}
        _add_mixed(moves[rows.branch.number], rows, rows.found.first, second)
    expansion.totals(moves)

    hessian = np.zeros((size, size))
    mixed = [np.zeros_like(move) for move in moves]
    bends = [
        -np.einsum("dxu,dyu->xyu", root[branch.outer :], root[branch.outer :])
        for branch, root in zip(tree.branches, expansion.roots, strict=True)
    ]
    for rows in expansion.rows:
        number, where = rows.branch.number, rows.sheet.where
        shift, weight = pick(shifts[number], where), pick(weights[number], where)
        _add_stencil(hessian, mixed[number], bends[number], rows, shift, weight)
    for own, bend, move in zip(mixed, bends, moves, strict=True):
        own += np.einsum("xyu,ypu->xpu", 0.5 * bend, move)
    expansion.gather(mixed)

    changes = _curvature_changes(expansion, moves)
    for branch, weight in zip(tree.branches, weights, strict=True):
        number, outer = branch.number, branch.outer - 1
        for left, right in zip(mixed[number][outer:], moves[number][outer:], strict=True):
            half = (left * weight) @ right.T
            hessian += half + half.T
        pairs = zip(changes[number], *np.tril_indices(len(branch.path)), strict=True)
        for change, row, column in pairs:
            if row >= outer:
                change *= np.sqrt(weight / 2 if row == column else weight)
                hessian += change @ change.T
    return hessian


def _own_coefficients(array: Floats, rows: Rows) -> Floats:
    stack = rows.sheet.stack
    return array[:, stack.start : stack.start + stack.positions.size]


def _add_mixed(
    out: Floats, rows: Rows, first: dict[int, Floats], second: dict[tuple[int, int], Floats]
) -> None:
    """Add the derivative by ``x`` and by coefficient. ``second`` comes times each slot of ``u``."""
    if not rows.directions:
        return
    for k, run in rows.runs():
        at_slot = {pair: term[:, run.slot, None] for pair, term in second.items()}
        values = rows.along(at_slot, k, rows.directions)
        if run.slot:
            values = values + first[k] * rows.root[run.slot][:, None]
        rows.add_by_coefficient(_own_coefficients(out, rows), k, run, values)


def _stencil(rows: Rows, shift: Floats) -> tuple[Floats, Floats]:
    """Nodes (slots, nodes, units) and signed weights (nodes, units) that sum f to g."""
    count = len(shift) if rows.directions else 0
    # Narrow posteriors allow a longer step, and need one: their terms are large and cancel.
    reach = np.abs(shift).max(axis=0, initial=_STENCIL_STEP)
    for direction in rows.directions.values():
        reach = np.maximum(reach, np.abs(direction).max(axis=(0, 1, 2)))
    step = _STENCIL_STEP / np.minimum(reach, 1)
    axes = np.eye(len(shift), count)
    x = np.hstack([axes, -axes])[:, :, None] * step + step**2 / max(count, 1) * shift[:, None]
    u = np.repeat(rows.mode[:, None], 1 + 2 * count, axis=1)
    u[:, 1:] += np.einsum("sxu,xqu->squ", rows.root, x)
    rule = np.tile(0.5 / step**2, (1 + 2 * count, 1))
    rule[0] = 1 - rule[1:].sum(axis=0)
    return u, rule


def _add_stencil(
    hessian: Floats, mixed: Floats, bend: Floats, rows: Rows, shift: Floats, weight: Floats
) -> None:
    """Add g's second derivatives: by coefficients, by ``x`` and coefficient, and by ``x``."""
    sheet, stack, layout = rows.sheet, rows.sheet.stack, Layout(nodes_last=False)
    u, rule = _stencil(rows, shift)
    eta = [s.swapaxes(1, 2) if s.shape[1] == 1 else layout.combine(s, u) for s in rows.slopes]
    trials = None if sheet.trials is None else sheet.trials[:, :, None]
    found = stack.family.derivatives(sheet.y[:, :, None], trials, eta, 2)
    within = stack.positions[:, :, None], stack.positions[:, None]
    hessian[within] += complete_hessian(sheet, found, u, rule * weight, layout)
    if not rows.directions:
        return

    def sum_nodes(term: Floats, moments: Floats) -> Floats:
        if term.shape[2] == 1:
            moments = moments.sum(axis=1, keepdims=True)
        return np.einsum("gnqu,squ->gsnu", term, moments)

    moments, latent = u * rule, set(stack.latent)
    first = {k: sum_nodes(found.first[k], moments[:1]) for k in latent}
    second = {pair: sum_nodes(t, moments) for pair, t in found.second.items() if latent & set(pair)}
    _add_mixed(mixed, rows, first, second)
    plain = {pair: term[:, :1] for pair, term in second.items()}
    for k, direction in rows.directions.items():
        pull = rows.weighted(rows.along(plain, k, rows.directions))
        bend[..., sheet.where] += np.einsum("gxnu,gynu->xyu", direction, pull)


def _curvature_changes(expansion: Expansion, moves: list[Floats]) -> list[Floats]:
    """For each branch, (lower triangle, coefficients, units): the total derivative of hess f."""
    changes, cubics = [], []
    for move in moves:
        pairs = len(move) * (len(move) + 1) // 2
        changes.append(np.zeros((pairs, *move.shape[1:])))
        cubics.append(np.zeros((pairs, len(move), move.shape[-1])))
    for rows in expansion.rows:
        if not rows.directions:
            continue
        number, directions = rows.branch.number, rows.directions
        i, j = np.tril_indices(len(rows.branch.path))
        squares = {
            (a, b): directions[a][:, i] * directions[b][:, j]
            for a, b in product(directions, repeat=2)
        }
        for k, runs in enumerate(rows.sheet.stack.runs):
            twist = rows.third_along(k, squares)
            if k in directions:
                cubic = np.einsum("gtnu,gxnu->txu", rows.weighted(twist), directions[k])
                cubics[number][..., rows.sheet.where] += cubic
                pull = rows.along(rows.found.second, k, directions)
                pull = np.broadcast_to(pull, (len(pull), *directions[k].shape[1:]))
            for run in runs:
                values = twist
                if run.slot:
                    root = rows.root[run.slot][:, None]
                    values = twist * rows.mode[run.slot] + pull[:, i] * root[j]
                    values += pull[:, j] * root[i]
                rows.add_by_coefficient(_own_coefficients(changes[number], rows), k, run, values)
    for change, cubic, move in zip(changes, cubics, moves, strict=True):
        change += np.einsum("txu,xpu->tpu", cubic, move)
    return expansion.gather(changes)
