"""Each section's coefficients, with latent variables left random, at zero or at given values."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.charts import printed_chart
from lvmodels.core.coefficients import CoefficientMap, latent_map
from lvmodels.core.differentiation import differences
from lvmodels.core.problem import Problem, Section, coefficient_matrices
from lvmodels.core.structure import Kind


@dataclass(eq=False)
class LatentPart:
    """For each section, a matrix that multiplies ``[1, *known, *u]``.

    Nothing is known here, so these are the engine's own matrices; ``random=False`` puts every
    disturbance at zero.
    """

    problem: Problem
    values: Floats
    random: bool = True

    @property
    def known(self) -> int:
        return 0

    @cached_property
    def live(self) -> list[Bools]:
        return self.problem.live()

    @cached_property
    def matrices(self) -> list[Floats]:
        return self.matrices_at(self.values)

    @cached_property
    def jacobians(self) -> list[Floats]:
        """For each section, (live entries, parameters that are not fixed)."""
        jacobian = self._map.at(self.values[self._map.chart.coordinates], 1).jacobian
        return self._by_section(jacobian)

    def matrices_at(self, values: Floats) -> list[Floats]:
        coefficients = self._map.at(values[self._map.chart.coordinates], 0).value
        return coefficient_matrices(self.problem.live(), coefficients)

    @cached_property
    def _map(self) -> CoefficientMap:
        return CoefficientMap(self.problem, printed_chart(self.problem.structure))

    def _by_section(self, jacobian: Floats) -> list[Floats]:
        return np.split(jacobian, np.cumsum([mask.sum() for mask in self.live])[:-1])


class GivenPart(LatentPart):
    """Some latent variables at given values, and the others distributed as they are given those.

    What is known of an observation is these values, followed by the structural covariates.
    """

    def __init__(self, problem: Problem, values: Floats, variables: Ints) -> None:
        super().__init__(problem, values)
        self._given = variables

    @property
    def known(self) -> int:
        return len(self._given) + len({link.source for link in self.problem.structure.regressions})

    @cached_property
    def live(self) -> list[Bools]:
        return [
            np.hstack([mask[:, :1], mask[:, 1:].any(axis=1, keepdims=True) | (matrix[:, 1:] != 0)])
            for mask, matrix in zip(self.problem.live(), self.matrices, strict=True)
        ]

    @cached_property
    def jacobians(self) -> list[Floats]:
        def entries(values: Floats) -> Floats:
            pairs = zip(self.matrices_at(values), self.live, strict=True)
            return np.concatenate([matrix[mask] for matrix, mask in pairs])

        moving = self._map.chart.coordinates
        steps = 1e-6 * np.maximum(np.abs(self.values[moving]), 1e-2)
        return self._by_section(differences(entries, self.values, moving, steps))

    def matrices_at(self, values: Floats) -> list[Floats]:
        structure, given = self.problem.structure, self._given
        maps = latent_map(structure, values)
        # Each variable's regression on the given ones.
        regression = maps.total @ np.linalg.pinv(maps.total[given], 1e-10)
        regression[given] = np.eye(len(given))
        left = maps.total - regression @ maps.total[given]
        left[np.abs(left) <= 1e-12 * np.abs(maps.total).max(axis=1, keepdims=True)] = 0
        latent = np.hstack([regression, -regression @ maps.covariates[given], left])
        multipliers = np.append(values, 1.0)
        logs = np.flatnonzero(structure.of_kind(Kind.DISPERSION))
        multipliers[logs] = np.log(values[logs])
        return [
            np.hstack([matrix[:, :1], _loadings(section, multipliers, len(latent)) @ latent])
            for section, matrix in zip(
                self.problem.sections, super().matrices_at(values), strict=True
            )
        ]


def _loadings(section: Section, multipliers: Floats, variables: int) -> Floats:
    """(columns, variables): what multiplies each latent variable."""
    terms = section.terms
    own = (terms.variable >= 0) & (terms.covariate < 0)
    loadings = np.zeros((section.n_columns, variables))
    weights = terms.weight[own] * multipliers[terms.parameter[own]]
    np.add.at(loadings, (terms.column[own], terms.variable[own]), weights)
    return loadings
