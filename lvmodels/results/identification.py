"""Identification at the estimates, and the report that models and results both give."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats
from lvmodels.diagnostics.identification.diagnosis import examine
from lvmodels.diagnostics.identification.records import Diagnosis
from lvmodels.diagnostics.identification.spectrum import printed_eigenvalues
from lvmodels.engine.threads import threads
from lvmodels.engine.weights import weight_scale
from lvmodels.results.core import ResultsCore
from lvmodels.results.text.report import Report, Table
from lvmodels.results.text.verdict import Verdict

_STRONGEST_PAIRS = 5


class Identification:
    """Whether the parameters of a model can be told apart.

    Attributes
    ----------
    status : {"identified", "empirically underidentified", "underidentified"}
        The second means that other data at this design could determine what these do not.
    rank : int
        Of the map from the parameters to the distribution of the data, at generic points.
    k_params : int
        The free parameters.
    flat_parameters : list of str
        The parameters that are not determined.
    flat_directions : list of str
        What is wrong, in a sentence for each fault.
    remedy : list of str
        Constraints for ``model.constrain``; empty if none is needed.
    eigenvalues : ndarray or None
        Of the observed information, largest first, on the printed scale with one coordinate for
        each tied group. Parameters on the boundary are left out. None before fitting.
    condition_number : float or None
        The square root of the largest eigenvalue over the smallest. It depends on the units of
        the data, so `status` does not use it.
    param_corr : DataFrame or None
        The correlations of the estimates.
    """

    def __init__(
        self,
        verdict: Verdict,
        eigenvalues: Floats | None = None,
        param_corr: pd.DataFrame | None = None,
    ) -> None:
        self._verdict = verdict
        self.status, self.rank, self.k_params = verdict.status, verdict.rank, verdict.k_params
        self.flat_parameters = list(verdict.flat_parameters)
        self.flat_directions = list(verdict.flat_directions)
        self.remedy = list(verdict.remedy)
        self.eigenvalues, self.param_corr = eigenvalues, param_corr
        self.condition_number: float | None = None
        if eigenvalues is not None:
            ends = eigenvalues[[0, -1]] if len(eigenvalues) else np.ones(2)
            self.condition_number = float(np.sqrt(ends[0] / ends[1])) if ends[1] else np.inf

    def summary(self) -> Report:
        """The verdict, its evidence and the remedy, to print or export."""
        facts = [["Status:", self.status], ["Rank:", f"{self.rank:,} of {self.k_params:,}"]]
        if self.eigenvalues is not None and len(self.eigenvalues):
            facts += [
                ["Condition number:", f"{self.condition_number:.4g}"],
                ["Eigenvalues:", f"{self.eigenvalues[-1]:.3g} to {self.eigenvalues[0]:.3g}"],
            ]
        if self.remedy:
            facts.append(["Remedy:", ", ".join(self.remedy)])
        tables = [Table("Identification", facts)]
        if self.param_corr is not None and len(pairs := _strongest_pairs(self.param_corr)):
            tables.append(Table.from_frame("Most strongly correlated estimates", pairs))
        notes = [*self.flat_directions, self._verdict.advice, *self._verdict.notes]
        return Report(tables, filter(None, notes))

    def __repr__(self) -> str:
        return f"<Identification: {self.status}, rank {self.rank} of {self.k_params}>"


def _strongest_pairs(corr: pd.DataFrame) -> pd.DataFrame:
    first, second = np.triu_indices(len(corr), 1)
    values = corr.to_numpy()[first, second]
    untied = np.flatnonzero(np.abs(values) < 1 - 1e-12)
    # Members of a tied group repeat each other's correlations.
    distinct = untied[np.unique(values[untied].round(12), return_index=True)[1]]
    chosen = distinct[np.argsort(-np.abs(values[distinct]))[:_STRONGEST_PAIRS]]
    labels = [f"{corr.index[first[pair]]} and {corr.index[second[pair]]}" for pair in chosen]
    return pd.DataFrame({"correlation": values[chosen]}, index=labels)


class IdentificationMixin(ResultsCore):
    def identification(self) -> Identification:
        """Whether these data determine the parameters; if not, which ones, why, and a remedy.

        The diagnostics are those of Rabe-Hesketh and Skrondal (2001), Biometrics 57.

        Returns
        -------
        Identification

        Examples
        --------
        >>> import lvmodels as lv
        >>> results = lv.FactorModel.from_formula(
        ...     "y1 + y2 + y3 + y4 ~ 1", lv.datasets.load_influenza(), factors=1,
        ...     family="binomial", freq_weights="count").fit()
        >>> results.identification()
        <Identification: identified, rank 8 of 8>
        """
        fit, covariance = self._fit, self.cov_params()
        left_out = [*fit.boundary, *np.flatnonzero(~np.isfinite(fit.jacobian).all(axis=1))]
        rows = np.setdiff1d(self._design.problem.structure.restrictions.free, left_out)
        eigenvalues = printed_eigenvalues(
            fit.information / self._weight_scale, fit.jacobian[rows], self._findings.flat
        )
        return Identification(self._verdict, eigenvalues, covariance / np.outer(self.bse, self.bse))

    @property
    def on_boundary(self) -> list[str]:
        """The parameters estimated at the edge of their range.

        Such are an SD of zero, and the log-odds of a probability of 0 or 1 in a latent class.
        """
        return super().on_boundary + (self._verdict.at_edge if self._findings.notes else [])

    @cached_property
    def _verdict(self) -> Verdict:
        if kept := self._extras.get("identification"):
            return Verdict(**kept["verdict"])
        design, fit = self._model._design, self._maximum
        diagnosis = Diagnosis(0, (), fit.values)
        if self._findings.warnings or self._findings.notes:
            with threads():
                diagnosis = examine(design.problem, fit).diagnosis
        return Verdict.of(design.problem.structure, diagnosis, design.cautions)

    @property
    def _weight_scale(self) -> float:
        kept = self._extras.get("identification")
        return kept["weight_scale"] if kept else weight_scale(self._model._design.problem)

    def _lasting_extras(self) -> dict[str, Any]:
        kept = {"verdict": self._verdict._asdict(), "weight_scale": self._weight_scale}
        return super()._lasting_extras() | {"identification": kept}
