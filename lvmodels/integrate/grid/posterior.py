"""Posteriors on shared nodes. What those cannot give is left to adaptive quadrature."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.core.coefficients import coefficients_at
from lvmodels.integrate.grid.classes import ClassSums
from lvmodels.integrate.grid.integrator import SharedGrid
from lvmodels.integrate.posterior import (
    Integrand,
    Moments,
    Target,
    Tolerance,
    by_target,
    make_integrands,
)
from lvmodels.integrate.quadrature.posterior import QuadraturePosterior
from lvmodels.integrate.refine import refine

Result = TypeVar("Result")

# One grid serves every cluster, and the few most extreme should not set its cost. So this share of
# them may miss the tolerance, by up to this factor.
_FEW, _MISS = 0.01, 4
# A matrix product of every kind with every cluster is the quicker way while it has at most this
# many entries for each one that is wanted.
_MOST_WASTE = 8
_TABLES_AT_ONCE = 20


@dataclass(frozen=True, eq=False)
class GridPosterior(QuadraturePosterior):
    grid: SharedGrid

    def moments(self, unwanted: Bools | None = None) -> list[Moments]:
        found = self._settled(
            SharedGrid.moments, lambda old, new: [new.change(old)], self.moment_tolerance
        )
        return [found] if found else super().moments(unwanted)

    def expectations(self, targets: list[Target]) -> list[Floats]:
        integrands = list(make_integrands(self.problem, self.values, targets, on_factors=True))

        def means(grid: SharedGrid, coefficients: Floats) -> list[Floats] | None:
            if (marginals := grid.marginals(coefficients)) is None:
                return None
            return by_target(targets, _grid_means(integrands, marginals, grid.rule.nodes))

        def changes(old: list[Floats], new: list[Floats]) -> Iterator[Floats]:
            return map(Target.change, targets, old, new)

        each_on_one_factor = all(len(integrand.entries) <= 2 for integrand in integrands)
        found = (
            self._settled(means, changes, self.expectation_tolerance)
            if each_on_one_factor
            else None
        )
        return found or super().expectations(targets)

    def _settled(
        self,
        measure: Callable[[SharedGrid, Floats], Result | None],
        changes: Callable[[Result, Result], Iterable[Floats]],
        tolerance: Tolerance,
    ) -> Result | None:
        """The result on the finer of two grids that agree; None if no two do."""
        coefficients = coefficients_at(self.problem, self.values, on_factors=True)

        def excess(coarse: Result, fine: Result, grid: SharedGrid) -> float:
            allowed = tolerance.at(grid)
            missed = (
                np.mean(change > allowed) > _FEW or (change > _MISS * allowed).any()
                for change in changes(coarse, fine)
            )
            return np.inf if any(missed) else 0.0

        last = refine(
            self.grid, lambda grid: measure(grid, coefficients), excess, finer=SharedGrid.finer_grid
        )
        return last.result if last and last.settled else None


@dataclass(frozen=True, eq=False)
class ClassPosterior(QuadraturePosterior):
    sums: ClassSums

    def moments(self, unwanted: Bools | None = None) -> list[Moments]:
        """The dimensions are the classes' indicators, with covariance ``diag(p) - p p'``."""
        p = self.sums.probabilities(self.coefficients).T
        return [Moments(p, p[:, :, None] * (np.eye(p.shape[1]) - p[:, None]))]


def _grid_means(
    integrands: list[Integrand], marginals: list[Floats], nodes: Floats
) -> Iterator[tuple[Integrand, Floats]]:
    """Where there are few kinds, each is averaged for every cluster by one matrix product."""
    u, clusters = np.array([np.ones_like(nodes), nodes])[:, :, None], marginals[0].shape[1]
    for factor, weights in enumerate(marginals):
        tables = []
        for integrand in (
            integrand for integrand in integrands if max(integrand.entries[-1] - 1, 0) == factor
        ):
            kinds, own = integrand.slopes.shape[2], u[: len(integrand.entries)]
            if kinds * clusters > _MOST_WASTE * len(integrand.kind):
                yield integrand, integrand.average(integrand.kind, own, weights, integrand.unit)
            else:
                table = integrand.evaluate(np.arange(kinds), own).swapaxes(1, 2)
                tables.append((integrand, table.reshape(-1, len(nodes))))
        for first in range(0, len(tables), _TABLES_AT_ONCE):
            batch = tables[first : first + _TABLES_AT_ONCE]
            means = np.vstack([table for _, table in batch]) @ weights
            for integrand, table in batch:
                own, means = means[: len(table)], means[len(table) :]
                own = own.reshape(integrand.target.outputs, -1)
                yield integrand, np.take(own, integrand.kind * clusters + integrand.unit, axis=1)
