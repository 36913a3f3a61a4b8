"""A diagnosis of identification, in words."""

from collections.abc import Iterator
from typing import NamedTuple

from lvmodels.diagnostics.identification.pivots import rotating
from lvmodels.diagnostics.identification.records import (
    EMPIRICAL,
    IDENTIFIED,
    Cause,
    Diagnosis,
    Trouble,
)
from lvmodels.engine.parameters.charts import k_params
from lvmodels.engine.structure import Kind, Structure
from lvmodels.results.text.labels import listed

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
