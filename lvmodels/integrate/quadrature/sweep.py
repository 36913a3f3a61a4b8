"""The likelihood of a block and its derivatives, for given nodes.

``u`` is (slots, nodes, units), and ``weight`` is the posterior weight of each node and unit.

The score is the posterior mean of the complete-data score. The Hessian is the posterior mean of
the complete-data Hessian plus the posterior variance of that score (Louis 1982), and the variance
is a sum over branches of the variance given the branches above.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.families.base import Derivatives
from lvmodels.integrate.quadrature.blocks import Block, Sheet, pick
from lvmodels.integrate.quadrature.layout import Layout
from lvmodels.integrate.quadrature.tree import Branch, Stack, Tree, as_slice


def add_row_scores(
    scores: Floats, sheet: Sheet, found: Derivatives, u: Floats, layout: Layout
) -> None:
    """Add the score at each node to ``scores``: (entries, items, nodes, all units)."""
    for number, first in found.first.items():
        if not sheet.stack.runs[number]:
            continue
        design = sheet.designs[number]
        if sheet.weight is not None:
            design = design * sheet.weight[:, None]
        by_column = layout.sum_rows(design, _for_every_row(first, sheet))
        for slot, entries, columns in sheet.stack.runs[number]:
            part = by_column[columns]
            scores[entries][..., sheet.where] += part * u[slot] if slot else part


def mean_score(
    sheet: Sheet, found: Derivatives, u: Floats, weight: Floats, layout: Layout
) -> Floats:
    """(items, entries): the weighted sum of the score over nodes and units."""
    stack = sheet.stack
    moments = u * weight
    score = np.zeros(stack.positions.shape)
    for number, first in found.first.items():
        if not stack.runs[number]:
            continue
        design = sheet.designs[number]
        needed = moments if number in stack.latent else moments[:1]
        mean = _sum_nodes(first, needed, sheet, design.shape[-1] == 1, layout)
        products = _by_row(mean) @ _by_row(design).swapaxes(1, 2)
        for slot, entries, columns in stack.runs[number]:
            score[:, entries] += products[:, slot, columns]
    return score


def complete_hessian(
    sheet: Sheet, found: Derivatives, u: Floats, weight: Floats, layout: Layout
) -> Floats:
    """(items, entries, entries): the weighted sum of the Hessian over nodes and units."""
    stack, slots = sheet.stack, len(u)
    pair = _pair_numbers(slots)
    moments = layout.empty(pair.max() + 1, *u.shape[1:])
    np.multiply(u, weight, out=moments[:slots])
    for slot in range(1, slots):
        np.multiply(u[slot:], moments[slot], out=moments[pair[slot, slot] :][: slots - slot])
    items, entries = stack.positions.shape
    half = np.zeros((items, entries, entries))
    for (a, b), second in found.second.items():
        if not (stack.runs[a] and stack.runs[b]):
            continue
        left, right = sheet.designs[a], sheet.designs[b]
        needed = (1, slots, len(moments))[(a in stack.latent) + (b in stack.latent)]
        pooled = left.shape[-1] == right.shape[-1] == 1
        mean = _sum_nodes(second, moments[:needed], sheet, pooled, layout)
        if pooled or (needed > 1 and left.shape[1] * right.shape[1] <= 2 * needed):
            # Few columns or rows: one product serves every pair of slots.
            products = left[:, :, None] * right[:, None]
            products = products.reshape(items, -1, *products.shape[3:])
            table = _by_row(mean) @ _by_row(products).swapaxes(1, 2)
            table = table.reshape(items, needed, left.shape[1], right.shape[1])
        else:
            table = None
        for row_slot, rows, row_columns in stack.runs[a]:
            for slot, columns, column_columns in stack.runs[b]:
                if a == b and slot < row_slot:
                    continue
                which = pair[row_slot, slot]
                if table is None:
                    part = _cross(left[:, row_columns], right[:, column_columns], mean[:, which])
                else:
                    part = table[:, which, row_columns][:, :, column_columns]
                half[:, rows, columns] += 0.5 * part if a == b and slot == row_slot else part
    return half + half.swapaxes(1, 2)


def _cross(left: Floats, right: Floats, weight: Floats) -> Floats:
    """``left' diag(weight) right`` for each item, weighting whichever makes the smaller array."""
    if left.shape[-1] == 1 or (right.shape[-1] > 1 and left.shape[1] < right.shape[1]):
        return _by_row(left * weight[:, None]) @ _by_row(right).swapaxes(1, 2)
    return _by_row(left) @ _by_row(right * weight[:, None]).swapaxes(1, 2)


def _sum_nodes(
    values: Floats, moments: Floats, sheet: Sheet, pooled: bool, layout: Layout
) -> Floats:
    """(items, moments, rows, units or 1 if ``pooled``), with the observations' weights."""
    values = _for_every_row(values, sheet)
    if sheet.weight is None:
        return layout.sum_nodes(values, moments, pooled)
    if pooled:
        return layout.sum_nodes(values * layout.cast(sheet.weight[:, :, None]), moments, True)
    return layout.sum_nodes(values, moments, False) * sheet.weight[:, None]


def _for_every_row(values: Floats, sheet: Sheet) -> Floats:
    items, rows, units = sheet.y.shape
    shape = (items, rows, values.shape[-2] if np.ndim(values) == 4 else 1, units)
    return values if np.shape(values) == shape else np.broadcast_to(values, shape).copy()


def _by_row(array: Floats) -> Floats:
    return array.reshape(*array.shape[:2], array.shape[2] * array.shape[3])


@cache
def _pair_numbers(slots: int) -> Ints:
    """Where the product of two slots lies among the moments: the upper triangle, by rows."""
    upper = np.triu_indices(slots)
    pair = np.zeros((slots, slots), dtype=int)
    pair[upper] = pair[upper[::-1]] = np.arange(len(upper[0]))
    return pair


_PIECE_ELEMENTS = 1_000_000
# A cluster with more observations times nodes has its derivatives computed twice, not kept.
_KEPT_ELEMENTS = 4_000_000
# A log-density below this is a density of zero.
_HOPELESS = -1e25


@dataclass(frozen=True, eq=False)
class Nodes:
    """A branch's nodes. Those of its parent vary slowest along the axis of nodes."""

    u: Floats  # (1 + path, nodes, units), starting with ones
    log_weight: Floats  # (nodes, units): of its own dimensions, prior density included


class Louis(NamedTuple):
    """Derivatives in the tree's order of coefficients. The Hessian is ``complete + variance``."""

    cluster_scores: Floats  # (coefficients, clusters), without top-level weights
    complete: Floats | None
    variance: Floats | None


class Sweep:
    """One pass over a block. ``order`` is the highest derivative that will be asked for."""

    def __init__(
        self,
        tree: Tree,
        block: Block,
        matrices: dict[Stack, Floats],
        nodes: list[Nodes],
        layout: Layout,
        order: int,
    ) -> None:
        self.tree, self.block, self.nodes, self.layout = tree, block, nodes, layout
        self._matrices, self._order = matrices, order
        elements = sum(
            sheet.y.size * len(own.log_weight)
            for own, sheets in zip(nodes, block.sheets, strict=True)
            for sheet in sheets
        )
        self._kept: dict[int, list] | None = {} if elements <= _KEPT_ELEMENTS else None
        #: For each branch, (outer nodes, own nodes, units): the posterior given the outer node.
        self.conditional = [own.log_weight for own in nodes]
        #: Each cluster's log-likelihood, less the families' constants.
        self.loglike = self._integrate(tree.branches[0])[0]
        self.loglike[self.loglike < _HOPELESS / 1e3] = -np.inf

    @cached_property
    def weights(self) -> list[Floats]:
        """For each branch, (nodes, units): the posterior times all of the unit's weights."""
        top = self.block.tiers[0].weight
        return self.posterior(np.ones(1) if top is None else top, weighted=True)

    def posterior(self, top: Floats, weighted: bool = False) -> list[Floats]:
        """For each branch, (nodes, units): the joint posterior along its path, times ``top``."""
        joint: list[Floats] = []
        for branch, conditional in zip(self.tree.branches, self.conditional, strict=True):
            outer = top[None]
            if parent := branch.parent:
                levels = parent.level, branch.level
                outer = self.block.hand_down(joint[parent.number], *levels, weighted)
            count, own, units = conditional.shape
            joint.append(self.layout.empty(count * own, units))
            np.multiply(conditional, outer[:, None], out=joint[-1].reshape(conditional.shape))
        return joint

    def score(self) -> Floats:
        """The total score, which costs less than `louis`."""
        score = np.zeros(len(self.tree.order))
        for branch in self.tree.branches:
            for sheet, u, found in self.pieces(branch, 1):
                weight = pick(self.weights[branch.number], sheet.where)
                score[sheet.stack.positions] += mean_score(sheet, found, u, weight, self.layout)
        return score

    def louis(self, hessian: bool = True) -> Louis:
        size = len(self.tree.order)
        complete, variance = np.zeros((2, size, size)) if hessian else (None, None)
        scores = self._scores(self.tree.branches[0], complete, variance)
        return Louis(scores[:, 0], complete, variance)

    def pieces(self, branch: Branch, order: int) -> Iterator[tuple[Sheet, Floats, Derivatives]]:
        """The branch's sheets in parts, each with its slots of ``u`` and its log-densities."""
        if self._kept is None:
            return self._evaluate(branch, order)
        if branch.number not in self._kept:
            self._kept[branch.number] = list(self._evaluate(branch, self._order))
        return iter(self._kept[branch.number])

    def _evaluate(self, branch: Branch, order: int) -> Iterator[tuple[Sheet, Floats, Derivatives]]:
        layout, path = self.layout, self.nodes[branch.number].u
        for whole in self.block.sheets[branch.number]:
            for sheet in whole.pieces(max(1, _PIECE_ELEMENTS // path.shape[1])):
                u = pick(path[as_slice(sheet.stack.slots)], sheet.where)
                eta = [
                    layout.cast(slope.swapaxes(1, 2))
                    if slope.shape[1] == 1
                    else layout.combine(slope, u)
                    for slope in sheet.slopes(self._matrices[sheet.stack])
                ]
                y = layout.cast(sheet.y[:, :, None])
                trials = None if sheet.trials is None else layout.cast(sheet.trials[:, :, None])
                found = sheet.stack.family.derivatives(y, trials, eta, order)
                if found.value.min() < _HOPELESS:
                    _disarm(found)
                yield sheet, u, found

    def _integrate(self, branch: Branch) -> Floats:
        """(outer nodes, units): the log-likelihood of each unit given the branches above."""
        count, units = len(self.nodes[branch.number].log_weight), self.block.size(branch.level)
        joint = self.layout.full(self.nodes[branch.number].log_weight, count, units)
        for sheet, _, found in self.pieces(branch, 0):
            if sheet.weight is None:
                joint[:, sheet.where] += found.value.sum(axis=(0, 1))
            else:
                weight = self.layout.cast(sheet.weight)
                joint[:, sheet.where] += np.einsum("gnqu,gnu->qu", found.value, weight)
        for child in branch.children:
            joint += self.block.sum_up(self._integrate(child), child.level, branch.level)
        outer = len(self.nodes[branch.parent.number].log_weight) if branch.parent else 1
        joint = joint.reshape(outer, count // outer, units)
        peak = joint.max(axis=1, keepdims=True)
        joint -= peak
        # Weights too small to matter would become subnormal numbers, which are slow.
        # They are made exactly zero, as the derivatives at such nodes can be vast.
        floor = 0.4 * float(np.log(np.finfo(joint.dtype).tiny))
        np.exp(np.maximum(joint, floor, out=joint), out=joint)
        np.maximum(joint - 2 * math.exp(floor), 0, out=joint)
        total = joint.sum(axis=1, keepdims=True)
        joint *= 1 / total
        self.conditional[branch.number] = joint
        return (np.log(total) + peak)[:, 0]

    def _scores(self, branch: Branch, complete: Floats | None, variance: Floats | None) -> Floats:
        """(coefficients, outer nodes, units): each unit's score given the branches above."""
        conditional, span = self.conditional[branch.number], branch.coefficients
        outer, own, units = conditional.shape
        scores = self.layout.full(0.0, span.stop - span.start, outer * own, units)
        for sheet, u, found in self.pieces(branch, 1 if complete is None else 2):
            stack = sheet.stack
            place = scores[stack.start - span.start :][: stack.positions.size]
            place = place.reshape(-1, len(stack.sections), outer * own, units)
            add_row_scores(place, sheet, found, u, self.layout)
            if complete is not None:
                weight = pick(self.weights[branch.number], sheet.where)
                within = stack.positions[:, :, None], stack.positions[:, None]
                complete[within] += complete_hessian(sheet, found, u, weight, self.layout)
        for child in branch.children:
            below = self.block.sum_up(
                self._scores(child, complete, variance), child.level, branch.level
            )
            scores[child.coefficients.start - span.start :][: len(below)] = below
        if own == 1:
            return scores
        split = scores.reshape(len(scores), outer, own, units)
        mean = np.einsum("poqu,oqu->pou", split, conditional)
        if variance is not None:
            split -= mean[:, :, None]
            scores *= np.sqrt(self.weights[branch.number])
            flat = self.layout.flat(scores)
            variance[span, span] += flat @ flat.T
        return mean


def _disarm(found: Derivatives) -> None:
    """Make everything finite at far nodes where it overflowed, so that zero weights cancel it."""
    np.maximum(found.value, _HOPELESS, out=found.value)
    for derivative in *found.first.values(), *found.second.values():
        np.clip(np.nan_to_num(derivative, copy=False), _HOPELESS, -_HOPELESS, out=derivative)
