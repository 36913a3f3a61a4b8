"""Linear equalities among parameters."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lvmodels.arrays import Floats, Ints

_ROUNDING = 1e-10


class Contradiction(ValueError):
    """No values satisfy equation ``row`` together with those before it."""

    def __init__(self, row: int) -> None:
        super().__init__(row)
        self.row = row


@dataclass(frozen=True, eq=False)
class Restrictions:
    """``matrix @ values == constants`` in reduced echelon form; build it with `solve`.

    Row ``i`` gives parameter ``pivots[i]`` in terms of earlier, free parameters.
    """

    matrix: Floats
    constants: Floats
    pivots: Ints

    @classmethod
    def solve(cls, matrix: Floats, constants: Floats) -> "Restrictions":
        """Reduce the equations, dropping redundant ones."""
        rows = np.column_stack([matrix, constants]).astype(float)
        kept, pivots = [], []
        for number, row in enumerate(rows):
            involved = np.flatnonzero(row[:-1])
            if not len(involved):
                if row[-1]:
                    raise Contradiction(number)
                continue
            row /= row[involved[-1]]
            for other in np.flatnonzero(rows[:, involved[-1]]):
                if other != number:
                    removed = rows[other, involved[-1]] * row
                    rows[other] -= removed
                    rows[other, np.abs(rows[other]) <= _ROUNDING * np.abs(removed)] = 0
            kept.append(number)
            pivots.append(involved[-1])
        return cls(rows[kept, :-1], rows[kept, -1], np.array(pivots, dtype=int))

    def among(self, chosen: Ints) -> "Restrictions":
        """The equations that involve only these parameters, over those alone."""
        matrix = self.matrix[:, chosen]
        kept = np.count_nonzero(matrix, axis=1) == self._lengths
        return Restrictions.solve(matrix[kept], self.constants[kept])

    @cached_property
    def _lengths(self) -> Ints:
        return np.count_nonzero(self.matrix, axis=1)

    @cached_property
    def free(self) -> Ints:
        """The parameters that determine all others."""
        return np.setdiff1d(np.arange(self.matrix.shape[1]), self.pivots)

    @cached_property
    def origin(self) -> Floats:
        """The values when every free parameter is zero."""
        origin = np.zeros(self.matrix.shape[1])
        origin[self.pivots] = self.constants
        return origin

    @cached_property
    def basis(self) -> Floats:
        """(parameters, free): ``values = origin + basis @ values[free]``."""
        basis = np.zeros((self.matrix.shape[1], len(self.free)))
        basis[self.free, np.arange(len(self.free))] = 1
        basis[self.pivots] = -self.matrix[:, self.free]
        return basis

    @cached_property
    def fixed(self) -> Floats:
        """Each parameter's value if the equations fix it, else NaN."""
        fixed = np.full(self.matrix.shape[1], np.nan)
        alone = self._lengths == 1
        fixed[self.pivots[alone]] = self.constants[alone]
        return fixed
