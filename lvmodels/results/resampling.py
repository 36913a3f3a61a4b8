"""Simulation, the bootstrap and influence."""

from typing import Any

import pandas as pd

from lvmodels.results.core import ResultsCore
from lvmodels.results.simulation import simulate
from lvmodels.spec.options import check_rng


class ResamplingMixin(ResultsCore):
    def simulate(self, data: Any = None, *, latent: bool = False, rng: Any = None) -> pd.DataFrame:
        design = self._fitted_design() if data is None else self._design
        return simulate(design, self._fit.values, data, latent, check_rng(rng))
