"""A diagnosis of identification in words, and the report that models and results both give."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lvmodels.api.results_core import ResultsCore
from lvmodels.arrays import Floats
from lvmodels.core.charts import k_params
from lvmodels.core.structure import Kind, Structure
from lvmodels.core.weights import weight_scale
from lvmodels.diagnostics.identification.diagnosis import examine, printed_eigenvalues
from lvmodels.diagnostics.identification.records import (
    EMPIRICAL,
    IDENTIFIED,
    Cause,
    Diagnosis,
    Trouble,
    rotating,
)
from lvmodels.display.labels import listed
from lvmodels.display.tables import Report, Table
from lvmodels.parallel import threads

# A warning spells out this many constraints, and the report all of them.
_MOST_SHOWN = 4


class Verdict(NamedTuple):
    """Plain data, which can be saved."""

    status: str
    rank: int
    k_params: int
    flat_parameters: list[str]
    flat_directions: list[str]
    remedy: list[str]
    advice: str
    at_edge: list[str]

    @classmethod
    def of(cls, structure: Structure, diagnosis: Diagnosis, cautions: tuple[str, ...]) -> "Verdict":
        """``cautions`` are known reasons why a model of full rank fails in practice."""
        names, faults, count = structure.names, diagnosis.faults, k_params(structure)
        loose = {parameter for trouble in faults for parameter in trouble.parameters}
        edge = {p for t in diagnosis.troubles if t.cause is Cause.EDGE for p in t.parameters}
        # An edge may be where a ridge ends, so it is fixed along with any fault.
        pivots = [pivot for trouble in diagnosis.troubles for pivot in trouble.pivots if faults]
        mixed = rotating(structure)
        remedy = [f"{names[p]} = {diagnosis.values[p]:.5g}" for p in pivots if not mixed[p]]
        status = EMPIRICAL if cautions and diagnosis.status == IDENTIFIED else diagnosis.status
        return cls(
            status,
            count - diagnosis.deficiency,
            count,
            [names[parameter] for parameter in sorted(loose)],
            [*cautions, *_sentences(structure, diagnosis, count)],
            remedy,
            _advice(remedy, len(remedy) < len(pivots), bool(faults and structure.mixtures)),
            [names[parameter] for parameter in sorted(edge - loose)],
        )

    @property
    def warnings(self) -> tuple[str, ...]:
        if self.status == IDENTIFIED:
            return ()
        sentences = self.flat_directions[:_MOST_SHOWN]
        if more := len(self.flat_directions) - len(sentences):
            sentences.append(f"identification() lists {more:,} more.")
        return (" ".join([f"The model is {self.status}.", *sentences, self.advice]).strip(),)

    @property
    def notes(self) -> tuple[str, ...]:
        if not self.at_edge:
            return ()
        return (
            f"Some classes have a probability or a rate estimated at its limit, so the size of "
            f"{listed(self.at_edge)} is arbitrary. This is common, and no fault of the model.",
        )


def _sentences(structure: Structure, diagnosis: Diagnosis, count: int) -> Iterator[str]:
    for trouble in diagnosis.faults:
        names = listed([structure.names[parameter] for parameter in trouble.parameters])
        several = len(trouble.parameters) > 1
        if trouble.cause is Cause.STRUCTURE:
            yield (
                f"Its rank is {count - diagnosis.deficiency:,} for {count:,} free parameters: "
                f"{names} can change{' together' * several} without changing the distribution of "
                "the data."
            )
        elif trouble.cause is Cause.SEPARATION:
            yield (
                f"Some responses are predicted perfectly (separation), so the data set no limit "
                f"to {names}."
            )
        else:
            yield _flat_sentence(structure, trouble)


def _flat_sentence(structure: Structure, trouble: Trouble) -> str:
    name, kind = structure.parameters[trouble.pivots[0]]
    others = [structure.names[p] for p in trouble.parameters if p != trouble.pivots[0]]
    company = f", along with {listed(others)}" if others else ""
    if trouble.cause is Cause.RIDGE:
        return f"The likelihood of these data barely changes as {name} moves{company}."
    subject = name if kind is Kind.SD else f"the size of {name}"
    return (
        f"The likelihood is almost flat: the data give {subject} no upper limit. "
        + f"It moves with {listed(others)}." * bool(others)
    ).strip()


def _advice(remedy: list[str], incomplete: bool, has_classes: bool) -> str:
    advice = []
    if remedy:
        shown = repr(remedy) if len(remedy) <= _MOST_SHOWN else "identification().remedy"
        advice.append(f"One remedy is model.constrain({shown}).")
    if incomplete:
        advice.append(
            "Exploratory loadings take no constraints: use fewer factors, or leave out the items "
            "concerned."
        )
    if has_classes:
        advice.append("Fewer classes may serve better.")
    return " ".join(advice)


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
