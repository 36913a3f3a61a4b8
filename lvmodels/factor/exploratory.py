"""Rotation of a whole model: loadings, paths and correlations change together."""

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats
from lvmodels.core.roles import paths_into
from lvmodels.design.design import Design
from lvmodels.spec.rotation import RotationMethod


class Exploratory:
    """The parameters of a design that move when its exploratory factors are rotated.

    Oblique values are the design's values followed by the factors' correlations.
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        structure = design.problem.structure
        assert structure.exploratory is not None
        self.loadings = structure.exploratory
        self.factors = [structure.parameters[number].variables[0] for number in self.loadings[0]]
        self.names = [structure.variables[factor].name for factor in self.factors]
        self.corr_names = [f"corr[{a},{b}]" for a, b in combinations(self.names, 2)]
        self._pairs = np.triu_indices(len(self.factors), 1)
        self.paths = paths_into(structure, self.factors)

    def turn(self, values: Floats, matrix: Floats, oblique: bool) -> Floats:
        """Values of uncorrelated factors, rotated by the matrix ``M``. Both may be stacks.

        Loadings become ``L M`` and the factors ``inverse(M) eta``, whose paths and correlations
        follow.
        """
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

    @property
    def labels(self) -> list[str]:
        """The items, in the order of `loadings`."""
        label = {one.parameter: one.label for one in self._design.loadings[self.factors[0]]}
        return [label[parameter] for parameter in self.loadings[:, 0]]


def checked_method(design: Design, method: str | None, **options: Any) -> RotationMethod | None:
    """The method for this design, or None if its one factor leaves nothing to rotate."""
    if not design.spec.exploratory:
        raise ValueError(
            f"rotation {method!r} needs exploratory factors, but this model states its own "
            "loadings. Build a FactorModel with a number, such as factors=2."
        )
    if design.spec.exploratory == 1:
        RotationMethod.named(method, **options)
        return None
    if options.get("target") is not None:
        options["target"] = _target(options["target"], Exploratory(design))
    return RotationMethod.named(method, **options)


def _target(target: Any, exploratory: Exploratory) -> Floats:
    items, factors = exploratory.labels, exploratory.names
    if isinstance(target, pd.DataFrame):
        if set(target.columns) == set(factors):
            target = target[factors]
        if not target.index.equals(pd.RangeIndex(len(target))):
            strange = target.index[~target.index.isin(items) | target.index.duplicated()]
            if len(strange):
                raise ValueError(
                    f"target has a row {strange[0]!r}, which is repeated or is not an item. "
                    f"Label its rows with {', '.join(items)}."
                )
            target = target.reindex(items)
    try:
        table = pd.DataFrame(target).to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"target must be a table of numbers: {error}.") from None
    if table.shape != (len(items), len(factors)):
        raise ValueError(
            f"target has shape {table.shape}. Give a row for each of the {len(items)} items and a "
            f"column for each of the {len(factors)} factors."
        )
    if np.isinf(table).any():
        raise ValueError(
            "target holds an infinity. Use NaN for a loading that is left unspecified."
        )
    return table
