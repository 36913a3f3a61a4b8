"""The results of Monte Carlo EM."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lvmodels.api.results import LatentResults
from lvmodels.inference.estimate import Overview

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class MCEMResults(LatentResults):
    """A maximum-likelihood fit by Monte Carlo EM.

    It has every member of `LatentResults`, and also the path of the run and its Monte Carlo error.
    Standard errors come from Louis' formula for the observed information, and `llf` is the marginal
    log-likelihood at the estimate.

    Examples
    --------
    >>> import lvmodels as lv
    >>> res = lv.FactorModel.from_formula(
    ...     "mem1 + att1 + mem2 + att2 ~ 1", lv.datasets.load_leading_crowd(),
    ...     factors=1, family="binomial", freq_weights="count").fit_mcem(rng=1)
    >>> list(res.trace.columns[-3:])
    ['loading[F1,att2]', 'llf', 'draws']
    >>> bool((res.mc_se < 0.2 * res.bse).all())
    True
    """

    @cached_property
    def trace(self) -> pd.DataFrame:
        """A row for each iteration, from 1: `params` after it, and its ``llf`` and ``draws``.

        Iterates have the rotation and signs of the estimate. ``llf`` is the E-step's noisy estimate
        at the iterate before. Should a parameter have either name, the column's ends in ``_``.
        """
        run, names = self._run, self._listing.param_names
        trace = pd.DataFrame(
            self._shown_values(run["values"])[:, self._listing.estimated],
            index=pd.RangeIndex(1, len(run["draws"]) + 1, name="iteration"),
            columns=names,
        )
        for name, column in ("llf", run["loglikes"]), ("draws", run["draws"]):
            trace[name + "_" * (name in names)] = column
        return trace

    @cached_property
    def mc_se(self) -> pd.Series:
        """Monte Carlo errors: the SD of each estimate over runs with other draws.

        They are NaN where `bse` is.
        """
        jacobian = self._fit.jacobian[self._listing.estimated]
        with np.errstate(invalid="ignore"):
            variances = ((jacobian @ self._run["covariance"]) * jacobian).sum(axis=1)
        return self._by_param(np.sqrt(np.abs(variances))).where(self.bse.notna())

    def plot_trace(self) -> "Figure":
        """The path of the run, with the iterations that were averaged shaded.

        There is a panel for each factor's loadings and for each other kind of parameter, then one
        for the log-likelihood and one for the draws.
        """
        from lvmodels.report.trace_plot import parameter_panels, plot_trace

        run = self._run
        panels = parameter_panels(self._design, self._shown_values(run["values"]))
        return plot_trace(panels, run["loglikes"], self.llf, run["draws"], run["window"])

    @property
    def _run(self) -> dict[str, Any]:
        return self._extras["mcem"]

    def _describe(self, overview: Overview) -> None:
        super()._describe(overview)
        run, rule = self._run, self.integration
        least, most = run["draws"].min(), run["draws"].max()
        draws = f"{most:,}" if least == most else f"{least:,} to {most:,}"
        ratio = (self.mc_se / self.bse).max()
        averaged = "iterate" if run["window"] == 1 else f"{run['window']} iterates, averaged"
        own = {
            "Estimates": f"the last {averaged}; {draws} draws for each unit in an iteration, "
            f"{run['effective_share']:.0%} of them effective",
            "Monte Carlo error": "none" if np.isnan(ratio) else f"up to {ratio:.2f} SE (see mc_se)",
            "Likelihood by": f"{rule.rule}; error about {rule.llf_error:.1g}",
            "Information by": f"Louis' formula, with {run['information_rule']}; error in standard "
            f"errors up to about {max(rule.se_change, 0.01):.0%}",
        }
        facts: dict[str, str] = {}
        for name, text in overview.facts.items():
            if name != "Integration error":
                facts |= own if name == "Integration" else {name: text}
        overview.facts = facts
        if run["starts"] > 1:
            overview.notes.append(
                f"The trace and estimates are of the best of {run['starts']} runs."
            )
        overview.title += " by Monte Carlo EM"
