"""Louis' two terms from a sweep whose stacks hold more entries than there are coefficients.

Items that differ only in which dimensions they use, as with unique factors, are given one common
pattern. They then make one stack, whose predictors and score each take a single matrix product.
"""

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.engine.problem import Problem
from lvmodels.engine.quadrature.complete import complete_hessian
from lvmodels.engine.quadrature.sweep import Louis, Sweep
from lvmodels.engine.quadrature.tree import Tree


def common_patterns(problem: Problem) -> list[Bools]:
    """`Problem.live`, widened so that sections of the same family and shape agree."""
    live = problem.live()
    keys = [(s.family, mask.shape) for s, mask in zip(problem.sections, live, strict=True)]
    union: dict[object, Bools] = {}
    for key, mask in zip(keys, live, strict=True):
        union[key] = union.get(key, mask) | mask
    return [union[key] for key in keys]


class Entries:
    """Where a problem's coefficients lie among the entries of a tree with one branch."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        live, widened = np.concatenate(tree.problem.live()), np.concatenate(tree.live)
        self._is_coefficient = live[widened]
        self.size = int(np.count_nonzero(live))
        #: For each coefficient, its place in the tree's order.
        self.places = np.argsort(tree.order)[self._is_coefficient]
        self._coefficient = np.full(len(tree.order), self.size)
        self._coefficient[self.places] = np.arange(self.size)
        # Columns are numbered through the sections.
        self._first_columns = np.cumsum([0, *map(len, tree.live)])
        path = np.concatenate([[0], 1 + tree.branches[0].path])
        self._columns, slots = np.nonzero(live[:, path])
        self._by_slot = np.argsort(slots, kind="stable")
        self._slot_ends = np.cumsum(np.bincount(slots))

    def matrices(self, coefficients: Floats) -> dict:
        widened = np.zeros(len(self._is_coefficient))
        widened[self._is_coefficient] = coefficients
        return self._tree.matrices(widened)

    def louis(self, sweep: Sweep) -> Louis:
        """As `Sweep.louis`, but by coefficient and without the cost of the other entries."""
        layout, path, weight = sweep.layout, sweep.nodes[0].u, sweep.weights[0]
        by_column = layout.full(0.0, self._first_columns[-1], *path.shape[1:])
        complete = np.zeros((self.size + 1, self.size + 1))
        for sheet, u, found in sweep.pieces(self._tree.branches[0], 2):
            stack = sheet.stack
            own = self._coefficient[stack.positions]
            hessian = complete_hessian(sheet, found, u, weight[:, sheet.where], layout)
            complete[own[:, :, None], own[:, None]] += hessian
            for number, first in found.first.items():
                design = sheet.designs[number]
                if sheet.weight is not None:
                    design = design * sheet.weight[:, None]
                first = np.broadcast_to(first, found.value.shape)
                for column, parts in enumerate(layout.sum_rows(design, first)):
                    columns = self._first_columns[list(stack.sections)] + column
                    for target, part in zip(
                        columns + stack.columns[number].start, parts, strict=True
                    ):
                        by_column[target][:, sheet.where] += part

        # (coefficients by slot, units, draws), each draw's score times the root of its weight
        root = np.sqrt(sweep.conditional[0][0].T)
        scores = by_column.swapaxes(1, 2)[self._columns[self._by_slot]]
        top = sweep.block.tiers[0].weight
        root_top = np.ones(1) if top is None else np.sqrt(top)
        weighted_root = root * layout.cast(root_top[:, None])
        for slot, part in enumerate(np.split(scores, self._slot_ends[:-1])):
            part *= path[slot].T * weighted_root
        means = (scores.swapaxes(0, 1) @ root[:, :, None])[:, :, 0].T.astype(float)
        flat = scores.reshape(self.size, -1)
        variance = flat @ flat.T - means @ means.T
        back = np.argsort(self._by_slot)
        return Louis(means[back] / root_top, complete[:-1, :-1], variance[np.ix_(back, back)])
