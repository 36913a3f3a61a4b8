"""Laplace's approximation and its derivatives, from the log joint density about its modes.

With ``f`` that density and ``H`` minus its Hessian by ``u``, a cluster's log-likelihood is
``f(mode) - log(det(H)) / 2``. Its score is the derivative, with ``u`` held at the mode, of::

    g = f + shift . grad f + trace(hess f) / 2,    shift = grad trace(hess f) / 2

where the shift carries the change in the mode. Its Hessian is the second derivative of ``g`` along
the path of the mode, plus half the squared change of ``hess f`` along that path.

Derivatives by ``u`` are in standard coordinates ``x``. Along a branch's path,
``u = mode + root @ x``, where ``root`` is lower triangular and the curvature at the mode is the
identity. A parent's coordinates are the first of its child's, so solving with the curvature is only
a sum up the tree. Figures for a unit leave out its own weight and those above it.

In subscripts, g is the item, n the row, u the unit, s the component, q the node, p the
coefficient, and x and y are standard coordinates.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.families.base import Derivatives
from lvmodels.integrate.quadrature.blocks import Batch, Block, pick
from lvmodels.integrate.quadrature.modes import NormalApproximation, along_paths
from lvmodels.integrate.quadrature.node_arrays import NodeArrays
from lvmodels.integrate.quadrature.sweep import complete_hessian
from lvmodels.integrate.quadrature.tree import Branch, EntryRange, ItemSet, Tree

# Second derivatives of g need the families' fourth, so they come from nodes about this far from
# the mode. The relative error is about a tenth of its square.
_STENCIL_STEP = 2e-3


@dataclass(frozen=True, eq=False)
class BatchAtMode:
    """A batch of observations at the mode. Arrays by observation are (items, any, rows, units)."""

    branch: Branch
    batch: Batch
    slopes: list[Floats]  # as `Batch.slopes` gives them
    mode: Floats  # (components, units)
    root: Floats  # (components, path, units)
    order: int

    @cached_property
    def found(self) -> Derivatives:
        eta = [
            slope if slope.shape[1] == 1 else np.einsum("gsnu,su->gnu", slope, self.mode)[:, None]
            for slope in self.slopes
        ]
        trials = None if self.batch.trials is None else self.batch.trials[:, None]
        return self.batch.item_set.family.derivatives(
            self.batch.y[:, None], trials, eta, self.order
        )

    @cached_property
    def directions(self) -> dict[int, Floats]:
        """The gradient by ``x`` of each predictor that has one."""
        return {
            a: np.einsum("gsnu,sxu->gxnu", self.slopes[a][:, 1:], self.root[1:])
            for a in self.batch.item_set.latent
        }

    def ranges(self) -> Iterator[tuple[int, EntryRange]]:
        return ((k, part) for k, ranges in enumerate(self.batch.item_set.ranges) for part in ranges)

    def along(
        self, second: Mapping[tuple[int, int], Floats], k: int, by: dict[int, Floats]
    ) -> Floats:
        """The sum over predictors a of ``second[k, a] * by[a]``."""
        pairs = (((min(k, a), max(k, a)), factor) for a, factor in by.items())
        return _sum([second[pair] * factor for pair, factor in pairs if pair in second])

    def third_along(self, k: int, by: dict[tuple[int, int], Floats]) -> Floats:
        """The sum over predictors a and b of ``third[k, a, b]`` times ``by[a, b]``."""
        terms = []
        for pair, factor in by.items():
            low, middle, high = sorted((k, *pair))
            if (third := self.found.third.get((low, middle, high))) is not None:
                terms.append(third * factor)
        return _sum(terms)

    def weighted(self, values: Floats) -> Floats:
        items, height, units = self.batch.y.shape
        if self.batch.weight is not None:
            return values * self.batch.weight[:, None]
        return np.broadcast_to(values, (items, values.shape[1], height, units))

    def add_by_coefficient(self, out: Floats, k: int, part: EntryRange, values: Floats) -> None:
        """Add design times values, summed over rows, to ``out``: (any, coefficients, units)."""
        design = self.batch.designs[k][:, part.columns]
        items = len(design)
        sums = np.einsum("gknu,gxnu->xkgu", design, self.weighted(values))
        span = slice(part.entries.start * items, part.entries.stop * items)
        out[:, span, self.batch.where] += sums.reshape(len(sums), -1, sums.shape[-1])


class TaylorExpansion:
    """A block's log joint density to this ``order``: 0 for `laplace_loglike`, 3 for derivatives."""

    def __init__(
        self,
        tree: Tree,
        block: Block,
        matrices: dict[ItemSet, Floats],
        normals: Sequence[NormalApproximation],
        order: int,
    ) -> None:
        self.tree, self.block, self.normals = tree, block, normals
        self.modes = along_paths(tree, block, [normal.mode for normal in normals])
        #: For each branch, (1 + path, path, units). The constant's row is zero.
        self.roots: list[Floats] = []
        self.rows: list[BatchAtMode] = []
        for branch, normal, mode in zip(tree.branches, normals, self.modes, strict=True):
            outer, root = branch.outer, np.zeros((len(mode), len(mode) - 1, mode.shape[-1]))
            if parent := branch.parent:
                above = block.broadcast_down(self.roots[parent.number], parent.level, branch.level)
                root[:outer, : outer - 1] = above
                root[outer:, : outer - 1] = np.einsum("dsu,sxu->dxu", normal.centre, above)
            root[outer:, outer - 1 :] = normal.factor
            self.roots.append(root)
            for batch in block.batches[branch.number]:
                own = (
                    pick(array[batch.item_set.components], batch.where) for array in (mode, root)
                )
                slopes = batch.slopes(matrices[batch.item_set])
                self.rows.append(BatchAtMode(branch, batch, slopes, next(own), next(own), order))

    def laplace_loglike(self) -> Floats:
        """For each cluster, less the families' constants."""
        values = [
            np.log(np.diagonal(normal.factor).T).sum(axis=0, keepdims=True)
            - 0.5 * np.square(normal.mode).sum(axis=0)
            for normal in self.normals
        ]
        for rows in self.rows:
            own = rows.weighted(rows.found.value).sum(axis=(0, 2))
            values[rows.branch.number][:, rows.batch.where] += own
        return self.gather(values)[0][0]

    def gather(self, arrays: list[Floats]) -> list[Floats]:
        """In place, add each branch's leading entries to its parent's, from the leaves upwards."""
        for branch in reversed(self.tree.branches):
            if parent := branch.parent:
                leading = arrays[branch.number][: len(arrays[parent.number])]
                arrays[parent.number] += self.block.sum_up(leading, branch.level, parent.level)
        return arrays

    def totals(self, arrays: list[Floats]) -> list[Floats]:
        """`gather`, then give each branch its ancestors' totals in its leading entries."""
        self.gather(arrays)
        for branch in self.tree.branches:
            if parent := branch.parent:
                above = self.block.broadcast_down(arrays[parent.number], parent.level, branch.level)
                arrays[branch.number][: len(above)] = above
        return arrays

    def scores(
        self,
        means: list[Floats] | None = None,
        spreads: list[Floats] | None = None,
    ) -> tuple[Floats, list[Floats]]:
        """(coefficients, clusters): the score that comes from moving the nodes; and the shift.

        ``means`` (path, units) and ``spreads`` (path, path, units) are the log-likelihood's
        derivatives as the nodes go to ``x + mean`` and to ``(1 + spread) @ x``. Without them this
        is the whole score of Laplace's approximation, in which they are zero and the identity.

        The result is the derivative, at fixed ``u``, of ``shift . grad f + spread : hess f / 2``,
        where f is the log joint density and the shift carries the change in the mode.
        """
        whole = means is None
        pulls = [np.zeros(root.shape[1:]) for root in self.roots]
        if whole:
            # f's gradient is zero but for rounding, which large counts would magnify in the score.
            for pull, root, normal in zip(pulls, self.roots, self.normals, strict=True):
                pull -= np.einsum("dxu,du->xu", root[len(root) - len(normal.mode) :], normal.mode)
        kept = []
        for rows in self.rows:
            number, where = rows.branch.number, rows.batch.where
            spread = rows.directions
            if spreads is not None:
                own = pick(spreads[number], where)
                spread = {a: np.einsum("gxnu,xyu->gynu", d, own) for a, d in spread.items()}
            variances = {
                (a, b): 0.5 * np.einsum("gxnu,gxnu->gnu", rows.directions[a], spread[b])[:, None]
                for a, b in product(spread, repeat=2)
            }
            by_eta = [rows.third_along(k, variances) for k in range(len(rows.slopes))]
            if whole:
                by_eta = [term + rows.found.first.get(k, 0) for k, term in enumerate(by_eta)]
            for a, direction in rows.directions.items():
                weighted = rows.weighted(by_eta[a])[:, 0]
                pulls[number][:, where] += np.einsum("gxnu,gnu->xu", direction, weighted)
            kept.append((spread, by_eta))
        shifts = self.totals(pulls)
        if means is not None:
            shifts = [shift + mean for shift, mean in zip(shifts, means, strict=True)]

        by_item_set = {
            item_set: np.zeros((1, item_set.positions.size, self.block.size(branch.level)))
            for branch in self.tree.branches
            for item_set in branch.item_sets
        }
        for rows, (spread, by_eta) in zip(self.rows, kept, strict=True):
            shift = pick(shifts[rows.branch.number], rows.batch.where)
            _add_scores(by_item_set[rows.batch.item_set], rows, shift, spread, by_eta)
        scores = np.empty((len(self.tree.order), self.block.size(0)))
        for branch in self.tree.branches:
            for item_set in branch.item_sets:
                own = self.block.sum_up(by_item_set[item_set][0], branch.level, 0)
                scores[item_set.start : item_set.start + len(own)] = own
        return scores, shifts


def _add_scores(
    out: Floats,
    rows: BatchAtMode,
    shift: Floats,
    spread: dict[int, Floats],
    by_eta: list[Floats],
) -> None:
    first, second = rows.found.first, rows.found.second
    moves = {a: np.einsum("gxnu,xu->gnu", d, shift)[:, None] for a, d in rows.directions.items()}
    for k, ranges in enumerate(rows.batch.item_set.ranges):
        if not ranges:
            continue
        slope = by_eta[k] + rows.along(second, k, moves)
        for part in ranges:
            values = slope
            if part.component:
                # The coefficient also sets how fast its predictor changes with `x`.
                root = rows.root[part.component]
                shared = {a: np.einsum("gxnu,xu->gnu", d, root)[:, None] for a, d in spread.items()}
                values = slope * rows.mode[part.component] + first[k] * (root * shift).sum(axis=0)
                values += rows.along(second, k, shared)
            rows.add_by_coefficient(out, k, part, values)


def _sum(terms: list[Floats]) -> Floats:
    return reduce(np.add, terms) if terms else np.zeros((1, 1, 1, 1))


def laplace_hessian(expansion: TaylorExpansion, shifts: list[Floats]) -> Floats:
    """In the tree's order of coefficients, with top-level weights; ``shifts`` is from `scores`.

    With ``c`` the coefficients, the mode moves by ``M = f_xc``, and the Hessian is::

        g_cc + M' g_xc + g_cx M + M' g_xx M + sum over i, j of D[i, j] D[i, j]' / 2

    where ``D[i, j] = f_ijc + f_ijx M`` is the change in an entry of ``hess f``. For each branch,
    ``moves`` holds ``M``, ``mixed`` holds ``g_xc``, ``bends`` holds ``g_xx`` and ``changes``
    holds ``D``.
    """
    tree, block = expansion.tree, expansion.block
    size = len(tree.order)
    top = block.levels[0].weight
    top = np.ones(block.size(0)) if top is None else top
    weights = [
        block.broadcast_down(top, 0, branch.level, weighted=True) for branch in tree.branches
    ]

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
        number, where = rows.branch.number, rows.batch.where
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


def _own_coefficients(array: Floats, rows: BatchAtMode) -> Floats:
    item_set = rows.batch.item_set
    return array[:, item_set.start : item_set.start + item_set.positions.size]


def _add_mixed(
    out: Floats, rows: BatchAtMode, first: dict[int, Floats], second: dict[tuple[int, int], Floats]
) -> None:
    """Add the derivative by ``x`` and by coefficient. ``second`` comes times each component."""
    if not rows.directions:
        return
    for k, part in rows.ranges():
        at_component = {pair: term[:, part.component, None] for pair, term in second.items()}
        values = rows.along(at_component, k, rows.directions)
        if part.component:
            values = values + first[k] * rows.root[part.component][:, None]
        rows.add_by_coefficient(_own_coefficients(out, rows), k, part, values)


def _stencil(rows: BatchAtMode, shift: Floats) -> tuple[Floats, Floats]:
    """Nodes (components, nodes, units) and signed weights (nodes, units) that sum f to g.

    They are central differences along each axis of ``x``, with their centre moved along the shift.
    """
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
    hessian: Floats, mixed: Floats, bend: Floats, rows: BatchAtMode, shift: Floats, weight: Floats
) -> None:
    """Add g's second derivatives: by coefficients, by ``x`` and coefficient, and by ``x``."""
    batch, item_set, arrays = rows.batch, rows.batch.item_set, NodeArrays(nodes_last=False)
    u, rule = _stencil(rows, shift)
    eta = [s.swapaxes(1, 2) if s.shape[1] == 1 else arrays.combine(s, u) for s in rows.slopes]
    trials = None if batch.trials is None else batch.trials[:, :, None]
    found = item_set.family.derivatives(batch.y[:, :, None], trials, eta, 2)
    within = item_set.positions[:, :, None], item_set.positions[:, None]
    hessian[within] += complete_hessian(batch, found, u, rule * weight, arrays)
    if not rows.directions:
        return

    def sum_nodes(term: Floats, moments: Floats) -> Floats:
        if term.shape[2] == 1:
            moments = moments.sum(axis=1, keepdims=True)
        return np.einsum("gnqu,squ->gsnu", term, moments)

    moments, latent = u * rule, set(item_set.latent)
    first = {k: sum_nodes(found.first[k], moments[:1]) for k in latent}
    second = {pair: sum_nodes(t, moments) for pair, t in found.second.items() if latent & set(pair)}
    _add_mixed(mixed, rows, first, second)
    plain = {pair: term[:, :1] for pair, term in second.items()}
    for k, direction in rows.directions.items():
        pull = rows.weighted(rows.along(plain, k, rows.directions))
        bend[..., batch.where] += np.einsum("gxnu,gynu->xyu", direction, pull)


def _curvature_changes(expansion: TaylorExpansion, moves: list[Floats]) -> list[Floats]:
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
        for k, ranges in enumerate(rows.batch.item_set.ranges):
            twist = rows.third_along(k, squares)
            if k in directions:
                cubic = np.einsum("gtnu,gxnu->txu", rows.weighted(twist), directions[k])
                cubics[number][..., rows.batch.where] += cubic
                pull = rows.along(rows.found.second, k, directions)
                pull = np.broadcast_to(pull, (len(pull), *directions[k].shape[1:]))
            for part in ranges:
                values = twist
                if part.component:
                    root = rows.root[part.component][:, None]
                    values = twist * rows.mode[part.component] + pull[:, i] * root[j]
                    values += pull[:, j] * root[i]
                rows.add_by_coefficient(_own_coefficients(changes[number], rows), k, part, values)
    for change, cubic, move in zip(changes, cubics, moves, strict=True):
        change += np.einsum("txu,xpu->tpu", cubic, move)
    return expansion.gather(changes)
