"""Each cluster's joint posterior mode and curvature, by Newton's method on the tree."""

from dataclasses import dataclass

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.integrate.quadrature.blocks import Block, Sheet, pick
from lvmodels.integrate.quadrature.tree import Branch, Index, Stack, Tree

_MOST_STEPS = 200
# A step this short that is no longer shrinking is rounding, as with counts in the billions.
_ROUNDING_DISTANCE = 1e-3
# Clusters that still move are taken out of their block when that saves this many observations.
_WORTH_TAKING = 3_000


@dataclass(frozen=True, eq=False)
class Normal:
    """A branch's posterior given the branches above it, as a normal distribution for each unit.

    ``u[own] = centre @ [1, *u[outer]] + factor @ z`` with standard normal ``z``.
    """

    mode: Floats  # (own, units): the joint mode
    centre: Floats  # (own, outer slots, units)
    factor: Floats  # (own, own, units), lower triangular

    @property
    def narrowest(self) -> float:
        """The smallest SD of any dimension in any unit."""
        return float(np.diagonal(self.factor).min(initial=np.inf))

    def select(self, units: Index) -> "Normal":
        return Normal(pick(self.mode, units), pick(self.centre, units), pick(self.factor, units))


def find_modes(
    tree: Tree,
    block: Block,
    matrices: dict[Stack, Floats],
    tolerance: float,
    start: list[Floats] | None = None,
    steps: int = _MOST_STEPS,
) -> list[Normal]:
    """The normal approximation at each branch. Class indicators are held at their average.

    It stops when no cluster's next step is over ``tolerance`` posterior standard deviations. That
    step is included in the mode, but the curvature is from before it.
    """
    slopes = [[sheet.slopes(matrices[sheet.stack]) for sheet in own] for own in block.sheets]
    observations = sum(sheet.y.size for own in block.sheets for sheet in own)
    best = start or [
        np.full((len(b.own), block.size(b.level)), 1 / len(b.own) if b.discrete else 0.0)
        for b in tree.branches
    ]
    trial, direction = best, best
    best_value, length = np.full(block.size(0), -np.inf), np.ones(block.size(0))
    last_distance = np.full(block.size(0), np.inf)
    for step in range(steps):
        value, normals, distance = _newton_step(tree, block, slopes, trial)
        close = distance < _ROUNDING_DISTANCE
        no_worse = value >= best_value - 1e-9 * (1 + np.abs(value))
        improved = (no_worse & np.isfinite(distance)) | close
        settled = (distance <= tolerance) | close & (distance > last_distance / 2)
        moving, last_distance = np.flatnonzero(~(improved & settled)), distance
        if not len(moving):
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
                kept = block.hand_down(improved, 0, branch.level)
                best[number] = np.where(kept, trial[number], best[number])
                onward = normals[number].mode - trial[number]
                direction[number] = np.where(kept, onward, direction[number])
                share = block.hand_down(length, 0, branch.level)
                trial[number] = best[number] + share * direction[number]
        share_moving = len(moving) / len(value)
        if share_moving < 0.5 and observations * (1 - share_moving) > _WORTH_TAKING:
            resume = trial if improved.all() else best
            _finish_apart(tree, block, matrices, tolerance, resume, steps - step, moving, normals)
            break
    return normals


def _finish_apart(
    tree: Tree,
    block: Block,
    matrices: dict[Stack, Floats],
    tolerance: float,
    start: list[Floats],
    steps: int,
    clusters: Ints,
    normals: list[Normal],
) -> None:
    rest, places = block.take(clusters)
    own = [places[branch.level] for branch in tree.branches]
    start = [mode[:, units] for mode, units in zip(start, own, strict=True)]
    found = find_modes(tree, rest, matrices, tolerance, start, steps)
    for whole, part, units in zip(normals, found, own, strict=True):
        whole.mode[..., units] = part.mode
        whole.centre[..., units] = part.centre
        whole.factor[..., units] = part.factor


def along_paths(tree: Tree, block: Block, own: list[Floats]) -> list[Floats]:
    """For each branch, ``[1, *u[path]]`` as (slots, units), from each branch's own values."""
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
    return block.hand_down(paths[branch.parent.number], branch.parent.level, branch.level)


def _newton_step(
    tree: Tree, block: Block, slopes: list[list[list[Floats]]], own: list[Floats]
) -> tuple[Floats, list[Normal], Floats]:
    """Each cluster's log joint density, the normals there, and the length of its step.

    Minus the log density is ``[1, *step]' quadratic [1, *step] / 2`` to second order. Eliminating
    dimensions from the leaves upwards solves for the step in time linear in the units.
    """
    paths = along_paths(tree, block, own)
    quadratics = [np.zeros((len(path), *path.shape)) for path in paths]
    values = [-0.5 * np.einsum("du,du->u", u, u) for u in own]
    eliminated = []
    for branch in reversed(tree.branches):
        number, outer = branch.number, branch.outer
        quadratic, path = quadratics[number], paths[number]
        for sheet, own_slopes in zip(block.sheets[number], slopes[number], strict=True):
            _add_sheet(sheet, own_slopes, path, values[number], quadratic)
        gains = np.zeros((len(branch.own), *path.shape))
        scales = np.zeros_like(own[number])
        for slot in () if branch.discrete else range(len(path) - 1, outer - 1, -1):
            cross = quadratic[slot, :slot]
            cross[0] += path[slot]
            variance = 1 / (1 + quadratic[slot, slot])
            gain = np.multiply(cross, -variance, out=gains[slot - outer, :slot])
            quadratic[:slot, :slot] += gain[:, None] * cross
            np.sqrt(variance, out=scales[slot - outer])
        eliminated.append((gains, scales))
        if parent := branch.parent:
            levels = branch.level, parent.level
            quadratics[parent.number] += block.sum_up(quadratic[:outer, :outer], *levels)
            values[parent.number] += block.sum_up(values[number], *levels)

    normals, steps = [], list[Floats]()
    for branch, path, (gains, scales) in zip(tree.branches, paths, eliminated[::-1], strict=True):
        outer = branch.outer
        for row in range(len(gains)):
            # Put the earlier own dimensions in terms of the outer ones and z.
            earlier = gains[row, outer : outer + row].copy()
            gains[row, outer : outer + row] = 0
            if row:
                gains[row] += np.einsum("eu,esu->su", earlier, gains[:row])
            gains[row, outer + row] = scales[row]
        centre = gains[:, :outer]
        step = np.empty_like(path)
        step[:outer] = _from_parent(block, branch, steps)
        step[outer:] = np.einsum("dsu,su->du", centre, step[:outer])
        steps.append(step)
        centre[:, 0] += path[outer:] - np.einsum("dsu,su->du", centre[:, 1:], path[1:outer])
        normals.append(Normal(path[outer:] + step[outer:], centre, gains[:, outer:]))
    return values[0], normals, np.sqrt(np.abs(quadratics[0][0, 0]))


def _add_sheet(
    sheet: Sheet, slopes: list[Floats], path: Floats, value: Floats, quadratic: Floats
) -> None:
    """Add a sheet's log-density, and the lower triangle of its quadratic."""
    stack, where = sheet.stack, sheet.where
    u = pick(path[stack.slots[1:]], where)
    eta = []
    for slope in slopes:
        eta.append(slope[:, 0])
        if slope.shape[1] > 1:
            eta[-1] = eta[-1] + np.einsum("gsnu,su->gnu", slope[:, 1:], u)
    found = stack.family.derivatives(sheet.y, sheet.trials, eta, 2, stack.latent)

    def weighted(array: Floats) -> Floats:
        full = np.broadcast_to(array, sheet.y.shape)
        return full if sheet.weight is None else full * sheet.weight

    value[where] += weighted(found.value).sum(axis=(0, 1))
    own = np.zeros((len(stack.slots), len(stack.slots), len(sheet.units)))
    for a in stack.latent:
        if a in found.first:
            own[1:, 0] -= _sum_rows(slopes[a][:, 1:], weighted(found.first[a]))
    for (a, b), second in found.second.items():
        if a in stack.latent and b in stack.latent:
            part = _sum_products(slopes[a][:, 1:], slopes[b][:, 1:], weighted(second))
            own[1:, 1:] -= part if a == b else part + part.swapaxes(0, 1)
    if len(stack.slots) < len(quadratic):
        spread = np.zeros((len(quadratic), len(quadratic), len(sheet.units)))
        spread[stack.slots[:, None], stack.slots] = own
        own = spread
    quadratic[..., where] += own


def _sum_rows(slopes: Floats, first: Floats) -> Floats:
    if slopes.shape[-1] == 1:
        return np.tensordot(slopes[..., 0], first, axes=([0, 2], [0, 1]))
    return np.einsum("gsnu,gnu->su", slopes, first)


def _sum_products(left: Floats, right: Floats, second: Floats) -> Floats:
    if left.shape[-1] == right.shape[-1] == 1:
        products = left[:, :, None, :, 0] * right[:, None, :, :, 0]
        return np.tensordot(products, second, axes=([0, 3], [0, 1]))
    return np.einsum("gsnu,gtnu->stu", left, right * second[:, None])
