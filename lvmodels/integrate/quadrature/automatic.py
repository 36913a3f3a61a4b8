"""The automatic rule, which also copes with posteriors too narrow for Louis' formula."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.integrate.quadrature.integrator import Contribution, Quadrature
from lvmodels.integrate.quadrature.moving_nodes import Laplace

# Louis' formula subtracts terms that are 1 / variance times its result. Under this posterior SD
# too few digits survive. Laplace's Hessian serves instead if no dimension is wider than the next.
_NARROW = 1e-3
_NEARLY_NORMAL = 0.05


@dataclass(eq=False)
class Automatic(Quadrature):
    def contributions(
        self, coefficients: Floats, order: int, by_cluster: bool
    ) -> Iterator[tuple[Ints, Contribution]]:
        narrow = self._narrow(coefficients) if order > 1 and self.arranged.adaptable else None
        if narrow is None or not narrow.any():
            yield from super().contributions(coefficients, order, by_cluster)
            return
        yield from Quadrature.contributions(self.only(~narrow), coefficients, order, by_cluster)
        yield from Quadrature.contributions(self.only(narrow), coefficients, 1, by_cluster)
        laplace = Laplace.uniform(self.arranged, "laplace", 1).only(narrow)
        for clusters, part in laplace.contributions(coefficients, order, False):
            yield clusters, Contribution(0 * part.loglike, hessian=part.hessian)

    def _narrow(self, coefficients: Floats) -> Bools:
        narrow = np.zeros(self.problem.clusters.size, dtype=bool)
        for block, normals in zip(self.arranged.blocks, self.normals(coefficients), strict=True):
            if min(normal.narrowest for normal in normals) >= _NARROW:
                continue
            some, wide = np.zeros((2, block.size(0)))
            for branch, normal in zip(self.arranged.tree.branches, normals, strict=True):
                sd = np.diagonal(normal.factor)[:, : None if branch.item_sets else 0]
                some += block.sum_up((sd < _NARROW).sum(axis=1, dtype=float), branch.level, 0)
                wide += block.sum_up(
                    (sd > _NEARLY_NORMAL).sum(axis=1, dtype=float), branch.level, 0
                )
            narrow[block.clusters] = (some > 0) & (wide == 0)
        return narrow
