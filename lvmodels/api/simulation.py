"""Simulation from given parameters."""

from typing import Any

import numpy as np
import pandas as pd

from lvmodels.api.arguments import check_ranges, values_from
from lvmodels.api.exploratory import ExploratoryMixin
from lvmodels.spec.options import check_rng


class SimulationMixin(ExploratoryMixin):
    def simulate(
        self, params: Any, data: Any = None, *, latent: bool = False, rng: Any = None
    ) -> pd.DataFrame:
        """Draw latent variables, and then responses, at the given parameters.

        Parameters
        ----------
        params : array_like, Series or dict
            Each parameter that is not fixed, on the printed scale.
        data, latent, rng
            As for `LatentResults.simulate`, which describes the frame.

        Returns
        -------
        DataFrame

        Examples
        --------
        >>> import numpy as np, pandas as pd, lvmodels as lv
        >>> plan = pd.DataFrame({"clinic": np.arange(4000) // 8, "visits": 0})
        >>> model = lv.GLLAMM.from_formula("visits ~ (1 | clinic)", plan, family="poisson")
        >>> study = model.simulate({"Intercept": 1, "sd[clinic:Intercept]": 0.5}, rng=0)
        >>> res = lv.GLLAMM.from_formula("visits ~ (1 | clinic)", study, family="poisson").fit()
        >>> res.params.round(1).tolist()
        [1.0, 0.5]
        """
        from lvmodels.resample.frames import simulate

        model = self._oblique if self._is_oblique(params) else self
        design = model._fitted_design() if data is None else model._design
        structure = design.problem.structure
        values = values_from(structure, params, "params")
        if (absent := np.isnan(values)).any():
            raise ValueError(
                f"params gives {structure.names[absent.argmax()]} = nan. Give a number."
            )
        check_ranges(design, values, "params")
        return simulate(design, values, data, latent, check_rng(rng))
