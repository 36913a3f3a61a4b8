"""The latent variables' variances and covariances."""

import numpy as np
import pandas as pd

from lvmodels.engine.structure import Kind
from lvmodels.results.core import ResultsCore
from lvmodels.results.intervals import estimate_table, wald_intervals


class VarianceMixin(ResultsCore):
    @property
    def variances(self) -> pd.DataFrame:
        """Variances and covariances, with standard errors and 95% intervals.

        There is a ``var[...]`` row for each ``sd[...]``, a ``cov[...]`` row for each ``corr[...]``,
        and ``var[residual]`` or ``var[residual,item]`` for each ``sigma``. For a latent variable
        that is regressed on others, they are those of its disturbance.
        """
        structure, values = self._design.problem.structure, self._fit.values
        products: dict[str, list[int]] = {}  # the parameters whose product each row is
        for number, (name, kind) in enumerate(structure.parameters):
            if kind is Kind.SD:
                products["var" + name.removeprefix("sd")] = [number, number]
        for link in structure.correlations:
            sds = [structure.variables[end].sd for end in (link.target, link.source)]
            name = structure.names[link.parameter]
            products["cov" + name.removeprefix("corr")] = [*sds, link.parameter]
        for number, (name, kind) in enumerate(structure.parameters):
            if kind is Kind.DISPERSION and name.startswith("sigma"):
                item = name.removeprefix("sigma").replace("[", ",", 1) or "]"
                products["var[residual" + item] = [number, number]

        estimates = np.array([values[factors].prod() for factors in products.values()])
        gradients = np.zeros((len(products), len(values)))
        for gradient, factors in zip(gradients, products.values(), strict=True):
            for place, number in enumerate(factors):
                gradient[number] += np.delete(values[factors], place).prod()
        errors = self._delta_errors(gradients)
        errors[errors == 0] = np.nan  # fixed, or at zero
        is_variance = np.array([len(factors) == 2 for factors in products.values()], dtype=bool)
        limits = wald_intervals(estimates, errors, positive=is_variance)
        return estimate_table(list(products), estimates, errors, limits)
