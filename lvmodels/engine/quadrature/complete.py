"""A sheet's complete-data derivatives by coefficient, from those by predictor.

``u`` is (slots, nodes, units), and ``weight`` is the posterior weight of each node and unit.
"""

from functools import cache

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.engine.quadrature.blocks import Sheet
from lvmodels.engine.quadrature.layout import Layout
from lvmodels.families.base import Derivatives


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
