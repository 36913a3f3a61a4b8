"""Each cluster's joint posterior mode and curvature, by Newton's method on the tree.

With ``l`` the observations' log-densities and ``s`` their predictors' slopes on ``u``, the log
joint density is ``f = sum(l) - u'u / 2``, and its curvature is ``I - sum(l'' s s')``. Where every
``l`` is concave, each pivot of that matrix is at least 1. Elsewhere a pivot that is not positive is
replaced, as in a modified Cholesky factorisation (Nocedal and Wright 2006, section 3.4). So every
step leads uphill, and the search ends at a local mode, though not always the highest.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.integrate.gaussian.elimination import back_substitute, eliminate
from lvmodels.integrate.quadrature.blocks import Batch, Block, pick
from lvmodels.integrate.quadrature.tree import Branch, Index, ItemSet, Tree

_MOST_STEPS = 200
# A step this short that is no longer shrinking is rounding, as with counts in the billions.
_ROUNDING_DISTANCE = 1e-3
# A fall in the log-density by this share of its size is rounding too.
_ROUNDING_FALL = 1e-9
# A flat top is given this precision, so that no SD is over ten times the prior's.
_LEAST_PRECISION = 0.01
# A pivot below this is no rounding of zero: the log-density is convex along its dimension.
_CONVEX = -1e-8
# The squared distance from a mode that a convex place is taken to have. It meets no tolerance.
_FAR = 1e6
# In prior SDs: where the search for a higher mode starts.
_OTHER_STARTS = (-3.0, -1.5, 1.5, 3.0)


@dataclass(frozen=True, eq=False)
class NormalApproximation:
    """A branch's posterior given the branches above it, as a normal distribution for each unit.

    ``u[own] = centre @ [1, *u[outer]] + factor @ z`` with standard normal ``z``.
    """

    mode: Floats  # (own, units): the joint mode
    centre: Floats  # (own, outer components, units)
    factor: Floats  # (own, own, units), lower triangular

    @property
    def narrowest(self) -> float:
        """The smallest SD of any dimension in any unit."""
        return float(np.diagonal(self.factor).min(initial=np.inf))

    def where(self, chosen: Bools, other: "NormalApproximation") -> "NormalApproximation":
        """This for the chosen units, and the other for the rest."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return NormalApproximation(*(np.where(chosen, *pair) for pair in pairs))

    def select(self, units: Index) -> "NormalApproximation":
        return NormalApproximation(
            pick(self.mode, units), pick(self.centre, units), pick(self.factor, units)
        )


def find_modes(
    tree: Tree,
    block: Block,
    matrices: dict[ItemSet, Floats],
    tolerance: float,
    start: list[Floats] | None = None,
) -> list[NormalApproximation]:
    """The normal approximation at each branch. Class indicators are held at their average.

    It stops when no cluster's next step is over ``tolerance`` posterior standard deviations. That
    step is included in the mode, but the curvature is from before it.
    """
    slopes = [[batch.slopes(matrices[batch.item_set]) for batch in own] for own in block.batches]
    best = start or [
        np.full((len(b.own), block.size(b.level)), 1 / len(b.own) if b.discrete else 0.0)
        for b in tree.branches
    ]
    trial, direction = best, best
    best_value, length = np.full(block.size(0), -np.inf), np.ones(block.size(0))
    last_distance = np.full(block.size(0), np.inf)
    for step in range(_MOST_STEPS):
        value, normals, distance = _newton_step(tree, block, slopes, trial)
        # A curvature that overflows also gives a short step, but far below the best value.
        close = (distance < _ROUNDING_DISTANCE) & (value >= best_value - np.abs(best_value) - 1)
        no_worse = value >= best_value - _ROUNDING_FALL * (1 + np.abs(value))
        improved = (no_worse & np.isfinite(distance)) | close
        settled = (distance <= tolerance) | close & (distance > last_distance / 2)
        last_distance = distance
        if (improved & settled).all():
            break
        if improved.all():
            best, best_value, length = trial, value, np.ones(len(value))
            trial = [normal.mode for normal in normals]
            direction = [new - old for new, old in zip(trial, best, strict=True)]
        else:
            if step == 0 and start is not None:
                return find_modes(tree, block, matrices, tolerance)
            if step == 0:
                break  # the density is zero even at the prior mode
            best_value = np.where(improved, value, best_value)
            length = np.where(improved, 1.0, length / 4)
            best, direction, trial = list(best), list(direction), list(trial)
            for number, branch in enumerate(tree.branches):
                kept = block.broadcast_down(improved, 0, branch.level)
                best[number] = np.where(kept, trial[number], best[number])
                onward = normals[number].mode - trial[number]
                direction[number] = np.where(kept, onward, direction[number])
                share = block.broadcast_down(length, 0, branch.level)
                trial[number] = best[number] + share * direction[number]
    return normals


def highest_modes(
    tree: Tree, block: Block, matrices: dict[ItemSet, Floats], tolerance: float
) -> list[NormalApproximation]:
    """`find_modes`, also from either side of each dimension unless there is only one mode."""
    best = find_modes(tree, block, matrices, tolerance)
    if tree.log_concave:
        return best
    slopes = [[batch.slopes(matrices[batch.item_set]) for batch in own] for own in block.batches]

    def height(normals: list[NormalApproximation]) -> Floats:
        return _newton_step(tree, block, slopes, [normal.mode for normal in normals])[0]

    highest = height(best)
    for branch in reversed(tree.branches):
        for dimension, side in product(range(len(branch.own)), _OTHER_STARTS):
            start = [normal.mode.copy() for normal in best]
            start[branch.number][dimension] = side
            found = find_modes(tree, block, matrices, tolerance, start)
            higher = (reached := height(found)) > highest + _ROUNDING_FALL * (1 + np.abs(highest))
            highest = np.where(higher, reached, highest)
            best = [
                new.where(block.broadcast_down(higher, 0, each.level), old)
                for each, new, old in zip(tree.branches, found, best, strict=True)
            ]
    return best


def along_paths(tree: Tree, block: Block, own: list[Floats]) -> list[Floats]:
    """For each branch, ``[1, *u[path]]`` as (components, units), from each branch's own values."""
    paths: list[Floats] = []
    for branch, values in zip(tree.branches, own, strict=True):
        path = np.empty((1 + len(branch.path), values.shape[-1]))
        path[: branch.outer] = _from_parent(block, branch, paths)
        path[branch.outer :] = values
        paths.append(path)
    return paths


def _from_parent(block: Block, branch: Branch, paths: list[Floats]) -> Floats:
    if branch.parent is None:
        return np.ones((1, 1))
    return block.broadcast_down(paths[branch.parent.number], branch.parent.level, branch.level)


def _newton_step(
    tree: Tree, block: Block, slopes: list[list[list[Floats]]], own: list[Floats]
) -> tuple[Floats, list[NormalApproximation], Floats]:
    """Each cluster's log joint density, the normals there, and the length of its step.

    To second order, minus the log density is ``[1, *step]' quadratic [1, *step] / 2``. The length
    is in posterior SDs.
    """
    paths = along_paths(tree, block, own)
    quadratics = [np.zeros((len(path), *path.shape)) for path in paths]
    values = [-0.5 * np.einsum("du,du->u", u, u) for u in own]
    for branch in reversed(tree.branches):
        number, outer = branch.number, branch.outer
        quadratic, path = quadratics[number], paths[number]
        for batch, own_slopes in zip(block.batches[number], slopes[number], strict=True):
            _add_batch(batch, own_slopes, path, values[number], quadratic)
        if branch.discrete:
            quadratic[outer:] = 0
        else:
            quadratic[outer:, 0] += path[outer:]
            for i in range(outer, len(path)):
                quadratic[i, i] += 1
            _leave_saddles(quadratic, outer, eliminate(quadratic, outer, _positive))
        if parent := branch.parent:
            levels = branch.level, parent.level
            quadratics[parent.number] += block.sum_up(quadratic[:outer, :outer], *levels)
            values[parent.number] += block.sum_up(values[number], *levels)

    normals, steps = [], list[Floats]()
    for branch, path, quadratic in zip(tree.branches, paths, quadratics, strict=True):
        outer = branch.outer
        centre, factor = back_substitute(quadratic, outer)
        step = np.empty_like(path)
        step[:outer] = _from_parent(block, branch, steps)
        step[outer:] = np.einsum("dsu,su->du", centre, step[:outer])
        steps.append(step)
        _regress_on_outer(centre, path)
        normals.append(NormalApproximation(path[outer:] + step[outer:], centre, factor))
    return values[0], normals, np.sqrt(np.abs(quadratics[0][0, 0]))


def conditional_normal(quadratic: Floats, path: Floats, outer: int) -> tuple[Floats, Floats]:
    """A `NormalApproximation`'s centre and factor, from the quadratic in a step from ``path``."""
    eliminate(quadratic, outer, _positive)
    centre, factor = back_substitute(quadratic, outer)
    _regress_on_outer(centre, path)
    return centre, factor


def _regress_on_outer(centre: Floats, path: Floats) -> None:
    """From a regression of the step on the outer step, to one of u on the outer u."""
    outer = centre.shape[1]
    centre[:, 0] += path[outer:] - np.einsum("dsu,su->du", centre[:, 1:], path[1:outer])


def _positive(pivot: Floats) -> Floats:
    """Where the log-density is convex, the size of its curvature, and at least the prior's."""
    if not (pivot < _LEAST_PRECISION).any():
        return pivot
    return np.where(pivot < _CONVEX, np.maximum(-pivot, 1), np.maximum(pivot, _LEAST_PRECISION))


def _leave_saddles(eliminated: Floats, outer: int, pivots: Floats) -> None:
    """Step at least one SD along each convex dimension, where the gradient may well be zero."""
    if (convex := pivots < _CONVEX).any():
        step, sd = eliminated[outer:, 0], np.diagonal(eliminated).T[outer:]
        step[...] = np.where(convex, np.copysign(np.maximum(np.abs(step), sd), step), step)
        eliminated[0, 0] -= _FAR * convex.any(axis=0)


def _add_batch(
    batch: Batch, slopes: list[Floats], path: Floats, value: Floats, quadratic: Floats
) -> None:
    """Add a batch's log-density, and the lower triangle of its quadratic."""
    item_set, where = batch.item_set, batch.where
    u = pick(path[item_set.components[1:]], where)
    eta = []
    for slope in slopes:
        eta.append(slope[:, 0])
        if slope.shape[1] > 1:
            eta[-1] = eta[-1] + np.einsum("gsnu,su->gnu", slope[:, 1:], u)
    found = item_set.family.derivatives(batch.y, batch.trials, eta, 2, item_set.latent)

    def weighted(array: Floats) -> Floats:
        full = np.broadcast_to(array, batch.y.shape)
        return full if batch.weight is None else full * batch.weight

    value[where] += weighted(found.value).sum(axis=(0, 1))
    own = np.zeros((len(item_set.components), len(item_set.components), len(batch.units)))
    for a in item_set.latent:
        if a in found.first:
            own[1:, 0] -= np.einsum("gsnu,gnu->su", slopes[a][:, 1:], weighted(found.first[a]))
    for (a, b), second in found.second.items():
        if a in item_set.latent and b in item_set.latent:
            right = slopes[b][:, 1:] * weighted(second)[:, None]
            part = np.einsum("gsnu,gtnu->stu", slopes[a][:, 1:], right)
            own[1:, 1:] -= part if a == b else part + part.swapaxes(0, 1)
    if len(item_set.components) < len(quadratic):
        spread = np.zeros((len(quadratic), len(quadratic), len(batch.units)))
        spread[item_set.components[:, None], item_set.components] = own
        own = spread
    quadratic[..., where] += own
