"""How far each top-level cluster moves the estimates."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from lvmodels.arrays import Floats


@dataclass(frozen=True, eq=False, repr=False)
class ClusterInfluence:
    """The influence of each top-level cluster, under statsmodels' names.

    Attributes
    ----------
    d_params : DataFrame
        The estimates less those without the cluster, with a row for each cluster.
    failures : dict
        How many refits failed, by reason. Their rows are NaN.
    """

    d_params: pd.DataFrame
    failures: dict[str, int]
    _covariance: Floats

    @cached_property
    def dfbetas(self) -> pd.DataFrame:
        """`d_params` in the fit's standard errors."""
        return self.d_params / np.sqrt(np.diag(self._covariance))

    @cached_property
    def cooks_distance(self) -> tuple[pd.Series, pd.Series]:
        """Cook's distances and, as in statsmodels, their tail probabilities.

        A distance is ``d' inverse(V) d / k``, where ``d`` is a row of `d_params`, ``V`` is the
        fit's covariance and ``k`` its rank. Parameters without a standard error are left out.
        """
        errors = np.sqrt(np.diag(self._covariance))
        known = errors > 0
        # Correlations, unlike covariances, have a rank that does not depend on units.
        sizes, axes = np.linalg.eigh((self._covariance / np.outer(errors, errors))[known][:, known])
        kept = sizes > 1e-11
        changes, rank = self.dfbetas.to_numpy()[:, known], max(1, int(kept.sum()))
        finite = np.where(np.isinf(changes), 0, changes)
        squares = np.square(finite @ axes[:, kept]) @ (1 / sizes[kept])
        squares[np.isinf(changes).any(axis=1)] = np.inf
        index = self.d_params.index
        distances = pd.Series(squares / rank, index, name="cooks_d")
        return distances, pd.Series(chdtrc(rank, squares), index, name="pvalue")

    def summary_frame(self) -> pd.DataFrame:
        """A row for each cluster: ``dfb_`` and each parameter's name, then ``cooks_d``."""
        return self.dfbetas.add_prefix("dfb_").assign(cooks_d=self.cooks_distance[0].to_numpy())

    def __repr__(self) -> str:
        return f"<ClusterInfluence of {len(self.d_params):,} clusters>"
