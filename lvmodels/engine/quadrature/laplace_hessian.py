"""The Hessian of Laplace's approximation, at the cost of a few passes over the data.

With f the log joint density in `Expansion`'s coordinates, the score is the derivative at fixed
``u`` of ``g = f + shift . grad f + trace(hess f) / 2``. The Hessian is the second derivative of g
along the path of the mode, plus half the squared change of ``hess f`` along that path.
"""

from itertools import product

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.quadrature.blocks import pick
from lvmodels.engine.quadrature.complete import complete_hessian
from lvmodels.engine.quadrature.expansion import Expansion, Rows
from lvmodels.engine.quadrature.layout import Layout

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
