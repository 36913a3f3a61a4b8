"""Exploratory factors: their rotation and their number."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from lvmodels.api.model_core import ModelCore
from lvmodels.arrays import Floats
from lvmodels.diagnostics.comparison import compare
from lvmodels.integrate.integrator import Evaluation
from lvmodels.spec.options import check_count

if TYPE_CHECKING:
    from lvmodels.factor.exploratory import Exploratory


class ExploratoryMixin(ModelCore):
    def compare_factors(self, factors: Iterable[int], **options: Any) -> pd.DataFrame:
        """Fit this exploratory model with each number of factors, and compare the fits.

        Parameters
        ----------
        factors : list of int
        **options
            For `fit`.

        Returns
        -------
        DataFrame
            The table of `lvmodels.compare`, with a row for each number.
        """
        if not self._design.spec.exploratory:
            raise ValueError(
                "compare_factors needs exploratory factors, but this model states its own "
                "loadings. Build a FactorModel with a number, such as factors=1."
            )
        sizes = list(factors) if isinstance(factors, Iterable) else []
        if not sizes or None in sizes:
            raise ValueError(
                f"factors={factors!r} must list numbers of factors, as [1, 2, 3] does."
            )
        for size in sizes:
            check_count("factors", size)
        # Every size is checked before the first is fitted.
        models = {size: type(self)(self._design.respecify(exploratory=int(size))) for size in sizes}
        options = {"rotation": None} | options
        fits = {size: model.fit(**options) for size, model in models.items()}
        return compare(fits).rename_axis("factors")

    def _rotator(self, rotation: Any) -> Callable[[Any], Any]:
        from lvmodels.factor.exploratory import checked_method

        options = dict(rotation) if isinstance(rotation, Mapping) else {"method": rotation}
        name = options.pop("method", "varimax")
        if not self._design.spec.exploratory and name in ("varimax", "none", None):
            return super()._rotator(rotation)
        method = checked_method(self._design, name, **options)
        return lambda results: results._rotated(method, stacklevel=5)

    # The params of an oblique rotation end with the factors' correlations.

    def _values(self, params: Any) -> Floats:
        if not self._is_oblique(params):
            return super()._values(params)
        return self._exploratory.uncorrelated(ModelCore._values(self._oblique, params))

    def _start(self, start_params: Any) -> Floats:
        if not self._is_oblique(start_params):
            return super()._start(start_params)
        return self._exploratory.uncorrelated(ModelCore._start(self._oblique, start_params))

    def _evaluate(self, params: Any, order: int, by_cluster: bool = False) -> Evaluation:
        if order and self._is_oblique(params):
            return self._oblique._evaluate(params, order, by_cluster)
        return super()._evaluate(params, order, by_cluster)

    def _is_oblique(self, params: Any) -> bool:
        """Whether ``params`` holds correlations of the factors that this model's design lacks."""
        if self._design.spec.exploratory < 2:
            return False
        structure, names = self._design.problem.structure, self._exploratory.corr_names
        if names[0] in structure.names:
            return False
        if isinstance(params, Mapping | pd.Series) and any(name in params for name in names):
            return True
        return np.size(params) == np.isnan(structure.restrictions.fixed).sum() + len(names)

    @cached_property
    def _exploratory(self) -> "Exploratory":
        from lvmodels.factor.exploratory import Exploratory

        return Exploratory(self._design)

    @cached_property
    def _oblique(self) -> Self:
        return type(self)(self._exploratory.oblique_design())
