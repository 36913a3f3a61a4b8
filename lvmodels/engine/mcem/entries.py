"""Stacks that hold more entries than there are coefficients.

Items that differ only in which dimensions they use, as with unique factors, are given one common
pattern. They then make one stack, whose predictors and score each take a single matrix product.
"""

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.engine.problem import Problem
from lvmodels.engine.quadrature.tree import Stack, Tree


def common_patterns(problem: Problem) -> list[Bools]:
    """`Problem.live`, widened so that sections of the same family and shape agree."""
    live = problem.live()
    keys = [(s.family, mask.shape) for s, mask in zip(problem.sections, live, strict=True)]
    union: dict[object, Bools] = {}
    for key, mask in zip(keys, live, strict=True):
        union[key] = union.get(key, mask) | mask
    return [union[key] for key in keys]


class Entries:
    """Where a problem's coefficients lie in a tree with one branch.

    Columns are numbered through the sections, and a slot is a place in ``[1, *u]``.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        live, widened = np.concatenate(tree.problem.live()), np.concatenate(tree.live)
        self._is_coefficient = live[widened]
        self.size = int(np.count_nonzero(live))
        #: (columns, slots): the coefficients, in their order.
        self.live = live[:, np.concatenate([[0], 1 + tree.branches[0].path])]
        #: For each coefficient, its place in the tree's order.
        self.places = np.argsort(tree.order)[self._is_coefficient]
        #: The reverse, with ``size`` for an entry that is no coefficient.
        self.coefficients = np.full(len(tree.order), self.size)
        self.coefficients[self.places] = np.arange(self.size)
        self._first_columns = np.cumsum([0, *map(len, tree.live)])

    def columns(self, stack: Stack, predictor: int) -> Ints:
        """(items, columns of the predictor's design)."""
        own = stack.columns[predictor]
        return self._first_columns[list(stack.sections), None] + np.arange(own.start, own.stop)

    def matrices(self, coefficients: Floats) -> dict[Stack, Floats]:
        widened = np.zeros(len(self._is_coefficient))
        widened[self._is_coefficient] = coefficients
        return self._tree.matrices(widened)
