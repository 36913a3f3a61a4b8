"""The likelihood of a block and its derivatives, for given nodes.

With ``l`` the log-density of a unit's own observations and ``W`` its inner units' weights, its
likelihood given the nodes ``a`` of the branches above is a sum over its own nodes ``q``::

    L(a) = sum_q weight(a, q) * exp(l(a, q)) * product over inner units of L(a, q) ** W

The score is the posterior mean of the complete-data score; `Louis` gives the Hessian.

A coefficient adds ``design[column] * u[component]`` to its predictor. Its complete-data score is
that times ``l'``, and two coefficients' Hessian is the product of theirs times ``l''``. Here ``u``
holds ``[1, *u]`` as (components, nodes, units), and ``weight`` the posterior as (nodes, units).
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints, product
from lvmodels.families.base import Derivatives
from lvmodels.integrate.quadrature.blocks import Batch, Block, pick
from lvmodels.integrate.quadrature.node_arrays import NodeArrays
from lvmodels.integrate.quadrature.tree import Branch, ItemSet, Tree, as_slice

# A log-density below this is a density of zero.
_LOG_OF_ZERO = -1e25
# A log-likelihood below this holds such a density, times a weight that may be small.
_IMPOSSIBLE = _LOG_OF_ZERO / 1e3


@dataclass(frozen=True, eq=False)
class Nodes:
    """A branch's nodes. Those of its parent vary slowest along the axis of nodes."""

    u: Floats  # (1 + path, nodes, units), starting with ones
    log_weight: Floats  # (nodes, units): of its own dimensions, prior density included


class Sweep:
    """One pass over a block. ``order`` is the highest derivative that will be asked for.

    The block may hold only a part of its clusters' inner units. The other parts' likelihood is then
    in the outer nodes' weights, and ``others`` gives their sweeps. ``shifted`` is for `Louis`.
    """

    def __init__(
        self,
        tree: Tree,
        block: Block,
        matrices: dict[ItemSet, Floats],
        nodes: list[Nodes],
        arrays: NodeArrays,
        order: int,
        shifted: Bools | None = None,
    ) -> None:
        self.tree, self.block, self.nodes, self.arrays = tree, block, nodes, arrays
        self.matrices, self._order = matrices, order
        dimensions = len(tree.problem.structure.dimension_levels)
        self.shifted = np.zeros(dimensions, dtype=bool) if shifted is None else shifted
        self.others: Callable[[], Iterator[Sweep]] = lambda: iter(())
        #: If it was probed for, the share of each cluster's likelihood that the nodes miss.
        self.beyond: Floats | float = 0.0
        #: For each branch but the first: its units' log-likelihood, summed at its parent's nodes.
        self.inner_loglike: dict[Branch, Floats] = {}
        elements = sum(
            batch.y.size * len(own.log_weight)
            for own, batches in zip(nodes, block.batches, strict=True)
            for batch in batches
        )
        self._kept: dict[int, list] | None = {} if elements <= block.sizes.kept else None
        #: For each branch, (outer nodes, own nodes, units): the posterior given the outer node.
        self.conditional = [own.log_weight for own in nodes]
        #: Each cluster's log-likelihood, less the families' constants.
        self.loglike = self._integrate(tree.branches[0])[0]
        self.loglike[self.loglike < _IMPOSSIBLE] = -np.inf

    @cached_property
    def weights(self) -> list[Floats]:
        """For each branch, (nodes, units): the posterior times all of the unit's weights."""
        top = self.block.levels[0].weight
        return self.posterior(np.ones(1) if top is None else top, weighted=True)

    def posterior(self, top: Floats, weighted: bool = False) -> list[Floats]:
        """For each branch, (nodes, units): the joint posterior along its path, times ``top``."""
        joint: list[Floats] = []
        for branch, conditional in zip(self.tree.branches, self.conditional, strict=True):
            outer = top[None]
            if parent := branch.parent:
                levels = parent.level, branch.level
                outer = self.block.broadcast_down(joint[parent.number], *levels, weighted)
            count, own, units = conditional.shape
            joint.append(self.arrays.empty(count * own, units))
            np.multiply(conditional, outer[:, None], out=joint[-1].reshape(conditional.shape))
        return joint

    def score(self) -> Floats:
        """This part's total score, unshifted, which costs less than `Louis`."""
        score = np.zeros(len(self.tree.order))
        for branch in self.tree.branches:
            for batch, u, found in self.pieces(branch, 1):
                weight = pick(self.weights[branch.number], batch.where)
                score[batch.item_set.positions] += _mean_score(batch, found, u, weight, self.arrays)
        return score

    def other_parts(self) -> Iterator["Sweep"]:
        """The sweeps of the other inner units, under the whole clusters' outer posterior."""
        for other in self.others():
            for branch in self.tree.branches:
                if branch.level < self.tree.inner_level:
                    other.conditional[branch.number] = self.conditional[branch.number]
            yield other

    def parts(self) -> Iterator["Sweep"]:
        yield self
        yield from self.other_parts()

    def pieces(self, branch: Branch, order: int) -> Iterator[tuple[Batch, Floats, Derivatives]]:
        """The branch's batches in parts, each with its part of ``u`` and its log-densities."""
        if self._kept is None:
            return self._evaluate(branch, order)
        if branch.number not in self._kept:
            self._kept[branch.number] = list(self._evaluate(branch, self._order))
        return iter(self._kept[branch.number])

    def _evaluate(self, branch: Branch, order: int) -> Iterator[tuple[Batch, Floats, Derivatives]]:
        arrays, path = self.arrays, self.nodes[branch.number].u
        for whole in self.block.batches[branch.number]:
            for batch in whole.pieces(max(1, self.block.sizes.piece // path.shape[1])):
                u = pick(path[as_slice(batch.item_set.components)], batch.where)
                eta = [
                    arrays.cast(slope.swapaxes(1, 2))
                    if slope.shape[1] == 1
                    else arrays.combine(slope, u)
                    for slope in batch.slopes(self.matrices[batch.item_set])
                ]
                y = batch.y[:, :, None]  # a family may need its digits, and then casts it
                trials = None if batch.trials is None else arrays.cast(batch.trials[:, :, None])
                found = batch.item_set.family.derivatives(y, trials, eta, order)
                if found.value.min() < _LOG_OF_ZERO:
                    _make_finite(found)
                yield batch, u, found

    def _integrate(self, branch: Branch) -> Floats:
        """(outer nodes, units): the log-likelihood of each unit given the branches above."""
        count, units = len(self.nodes[branch.number].log_weight), self.block.size(branch.level)
        joint = self.arrays.full(self.nodes[branch.number].log_weight, count, units)
        for batch, _, found in self.pieces(branch, 0):
            if batch.weight is None:
                joint[:, batch.where] += found.value.sum(axis=(0, 1))
            else:
                weight = self.arrays.cast(batch.weight)
                joint[:, batch.where] += np.einsum("gnqu,gnu->qu", found.value, weight)
        for child in branch.children:
            below = self.block.sum_up(self._integrate(child), child.level, branch.level)
            self.inner_loglike[child] = below
            joint += below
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


def _make_finite(found: Derivatives) -> None:
    """Make everything finite at far nodes where it overflowed, so that zero weights cancel it."""
    np.maximum(found.value, _LOG_OF_ZERO, out=found.value)
    for derivative in *found.first.values(), *found.second.values():
        np.clip(np.nan_to_num(derivative, copy=False), _LOG_OF_ZERO, -_LOG_OF_ZERO, out=derivative)


def _mean_score(
    batch: Batch, found: Derivatives, u: Floats, weight: Floats, arrays: NodeArrays
) -> Floats:
    """(items, entries): the weighted sum of the score over nodes and units."""
    item_set = batch.item_set
    moments = u * weight
    score = np.zeros(item_set.positions.shape)
    for number, first in found.first.items():
        if not item_set.ranges[number]:
            continue
        needed = moments if number in item_set.latent else moments[:1]
        mean = _sum_nodes(first, needed, batch, arrays)
        products = _by_row(mean) @ _by_row(batch.designs[number]).swapaxes(1, 2)
        for component, entries, columns in item_set.ranges[number]:
            score[:, entries] += products[:, component, columns]
    return score


def complete_hessian(
    batch: Batch, found: Derivatives, u: Floats, weight: Floats, arrays: NodeArrays
) -> Floats:
    """(items, entries, entries): the weighted sum of the Hessian over nodes and units."""
    item_set, components = batch.item_set, len(u)
    pair = _pair_numbers(components)
    moments = arrays.empty(pair.max() + 1, *u.shape[1:])
    np.multiply(u, weight, out=moments[:components])
    for i in range(1, components):
        np.multiply(u[i:], moments[i], out=moments[pair[i, i] :][: components - i])
    items, entries = item_set.positions.shape
    half = np.zeros((items, entries, entries))
    for (a, b), second in found.second.items():
        if not (item_set.ranges[a] and item_set.ranges[b]):
            continue
        left, right = batch.designs[a], batch.designs[b]
        needed = (1, components, len(moments))[(a in item_set.latent) + (b in item_set.latent)]
        mean = _sum_nodes(second, moments[:needed], batch, arrays)
        table = None
        if needed > 1 and left.shape[1] * right.shape[1] <= 2 * needed:
            # With few columns, one product serves every pair of components.
            products = (left[:, :, None] * right[:, None]).reshape(items, -1, *left.shape[2:])
            table = _by_row(mean) @ _by_row(products).swapaxes(1, 2)
            table = table.reshape(items, needed, left.shape[1], right.shape[1])
        for i, rows, left_columns in item_set.ranges[a]:
            for j, columns, right_columns in item_set.ranges[b]:
                if a == b and j < i:
                    continue
                if table is None:
                    own = mean[:, pair[i, j]]
                    part = _cross(left[:, left_columns], right[:, right_columns], own)
                else:
                    part = table[:, pair[i, j], left_columns][:, :, right_columns]
                half[:, rows, columns] += 0.5 * part if a == b and i == j else part
    return half + half.swapaxes(1, 2)


def _cross(left: Floats, right: Floats, weight: Floats) -> Floats:
    """``left' diag(weight) right`` for each item."""
    return product(_by_row(left), _by_row(right).swapaxes(1, 2), weight.reshape(len(weight), -1))


def _sum_nodes(values: Floats, moments: Floats, batch: Batch, arrays: NodeArrays) -> Floats:
    """(items, moments, rows, units), with the observations' weights."""
    sums = arrays.sum_nodes(for_every_row(values, batch), moments)
    return sums if batch.weight is None else sums * batch.weight[:, None]


def for_every_row(values: Floats, batch: Batch) -> Floats:
    items, rows, units = batch.y.shape
    shape = (items, rows, values.shape[-2] if np.ndim(values) == 4 else 1, units)
    return values if np.shape(values) == shape else np.broadcast_to(values, shape).copy()


def _by_row(array: Floats) -> Floats:
    return array.reshape(*array.shape[:2], array.shape[2] * array.shape[3])


@cache
def _pair_numbers(components: int) -> Ints:
    """Where the product of two components lies among the moments: the upper triangle, by rows."""
    upper = np.triu_indices(components)
    pair = np.zeros((components, components), dtype=int)
    pair[upper] = pair[upper[::-1]] = np.arange(len(upper[0]))
    return pair
