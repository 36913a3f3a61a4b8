"""Rotation of a whole model: loadings, paths and correlations change together."""

from dataclasses import replace
from itertools import combinations

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.design.design import Design
from lvmodels.engine.restrictions import Restrictions
from lvmodels.engine.structure import Kind, Link, Parameter


class Exploratory:
    """The parameters of a design that move when its exploratory factors are rotated.

    Oblique values are the design's values followed by the factors' correlations.
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        structure = design.problem.structure
        assert structure.exploratory is not None
        self.loadings = structure.exploratory
        owner = {one.parameter: number for number, own in enumerate(design.loadings) for one in own}
        self.factors = [owner[parameter] for parameter in self.loadings[0]]
        self.names = [structure.variables[factor].name for factor in self.factors]
        self.corr_names = [f"corr[{a},{b}]" for a, b in combinations(self.names, 2)]
        self._pairs = np.triu_indices(len(self.factors), 1)

        self.paths = np.vstack([self._into(structure.paths), self._into(structure.regressions)])

    def turn(self, values: Floats, matrix: Floats, oblique: bool) -> Floats:
        """Values of uncorrelated factors, rotated by this matrix. Both may be stacks."""
        inverse = np.linalg.inv(matrix)
        transposed = inverse.swapaxes(-2, -1)
        turned = values.copy()
        turned[..., self.loadings] = values[..., self.loadings] @ matrix
        turned[..., self.paths] = values[..., self.paths] @ transposed
        if not oblique:
            return turned
        corr = (inverse @ transposed)[..., self._pairs[0], self._pairs[1]]
        corr = np.broadcast_to(corr, (*values.shape[:-1], len(self.corr_names)))
        return np.concatenate([turned, corr], axis=-1)

    def uncorrelated(self, values: Floats) -> Floats:
        """Values of uncorrelated factors for the same model as these oblique values."""
        size = len(values) - len(self.corr_names)
        corr = np.eye(len(self.factors))
        corr[self._pairs[::-1]] = np.nan_to_num(values[size:])
        try:
            return self.turn(values[:size], np.linalg.cholesky(corr), oblique=False)
        except np.linalg.LinAlgError:
            raise ValueError(
                f"{', '.join(self.corr_names)} = {values[size:]} do not form a positive definite "
                "matrix. Give correlations nearer to zero."
            ) from None

    def oblique_design(self) -> Design:
        """The design whose parameters are the oblique values."""
        problem, added = self._design.problem, len(self.corr_names)
        structure, old = problem.structure, problem.structure.restrictions
        pairs = enumerate(combinations(self.factors, 2), len(structure.parameters))
        structure = replace(
            structure,
            parameters=(*structure.parameters, *(Parameter(n, Kind.CORR) for n in self.corr_names)),
            restrictions=Restrictions(
                np.pad(old.matrix, ((0, 0), (0, added))), old.constants, old.pivots
            ),
            correlations=(*structure.correlations, *(Link(b, a, n) for n, (a, b) in pairs)),
        )
        return replace(self._design, problem=replace(problem, structure=structure))

    @property
    def labels(self) -> list[str]:
        """The items, in the order of `loadings`."""
        label = {one.parameter: one.label for one in self._design.loadings[self.factors[0]]}
        return [label[parameter] for parameter in self.loadings[:, 0]]

    def _into(self, links: tuple[Link, ...]) -> Ints:
        """(sources, factors): the parameters of the links whose target is a factor."""
        parameter = {(target, source): number for target, source, number in links}
        sources = sorted({source for target, source in parameter if target in self.factors})
        table = [[parameter[factor, source] for factor in self.factors] for source in sources]
        return np.array(table, dtype=int).reshape(-1, len(self.factors))
