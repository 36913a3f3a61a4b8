"""The likelihood-ratio test by simulation from the smaller model."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats, Ints
from lvmodels.core.weights import observation_weights
from lvmodels.display.tables import Report, Table
from lvmodels.resample.frames import Population
from lvmodels.resample.refitting import failure_text
from lvmodels.resample.replicates import SAME_LOGLIKE


@dataclass(frozen=True, eq=False, repr=False)
class BootstrapLRTest:
    """A likelihood-ratio statistic with its simulated distribution under the smaller model.

    Attributes
    ----------
    statistic : float
        Twice the difference in log-likelihood.
    df : int
        The difference in free parameters.
    replicates : Series
        The statistic of each replicate whose two refits succeeded, under its number.
    nrep : int
        The replicates that were drawn.
    failures : dict
        How many failed, by reason.
    """

    statistic: float
    df: int
    replicates: pd.Series
    nrep: int
    failures: dict[str, int]

    @property
    def n_failed(self) -> int:
        """The number of replicates that failed."""
        return sum(self.failures.values())

    @property
    def pvalue(self) -> float:
        """The share of statistics at least as large as the observed one, which is among them."""
        return (self._reaching + 1) / (len(self.replicates) + 1) if len(self.replicates) else np.nan

    @property
    def pvalue_se(self) -> float:
        """The Monte Carlo standard error of `pvalue`."""
        return float(np.sqrt(self.pvalue * (1 - self.pvalue) / (len(self.replicates) + 1)))

    @property
    def _reaching(self) -> int:
        # A variance of zero gives statistics that are tied but for rounding.
        return int((self.replicates >= self.statistic - 2 * SAME_LOGLIKE).sum())

    def summary(self) -> Report:
        """The test as a report."""
        facts = [
            ["Statistic", f"{self.statistic:.3f}"],
            ["Extra parameters", str(self.df)],
            ["Replicates", f"{self.nrep:,}, of which {self.n_failed:,} failed"],
            ["As large", f"{self._reaching:,}"],
            ["p-value", f"{self.pvalue:.4f} (Monte Carlo SE {self.pvalue_se:.4f})"],
        ]
        notes = []
        if self.failures:
            low, high = (np.array([1, 1 + self.n_failed]) + self._reaching) / (self.nrep + 1)
            notes += [
                failure_text(self.failures, self.nrep),
                f"Whatever those would have given, the p-value lies from {low:.4f} to {high:.4f}.",
            ]
        if worse := int((self.replicates < -0.1).sum()):
            notes.append(
                f"The larger model fitted {worse:,} replicates worse than the smaller. Either the "
                "models are not nested, or those refits need more starts."
            )
        return Report([Table("Parametric bootstrap likelihood-ratio test", facts)], notes)

    def __repr__(self) -> str:
        return (
            f"<BootstrapLRTest: statistic={self.statistic:.3f}, pvalue={self.pvalue:.4f}, "
            f"{self.nrep:,} replicates, {self.n_failed:,} failed>"
        )


def matching_places(smaller: Population, larger: Population) -> list[Ints]:
    """For each of the larger model's sections, where its responses lie among all the smaller's."""
    labels = sorted(response.label for response in larger.design.responses)
    keys, contents = _observations(smaller, labels)
    own_keys, own_contents = _observations(larger, labels)
    order = np.argsort(keys)
    places = order[np.minimum(np.searchsorted(keys[order], own_keys), len(keys) - 1)]
    answered = own_keys >= 0
    if not (
        answered.sum() == (keys >= 0).sum()
        and np.array_equal(keys[places][answered], own_keys[answered])
        and np.array_equal(contents[places][answered], own_contents[answered])
    ):
        raise ValueError(
            "The two fits must have the same responses and weights, in the same rows and layout. "
            "Fit both to one frame, after dropping the rows that either leaves out."
        )
    return np.split(places, np.cumsum([len(own.y) for own in larger.problem.sections])[:-1])


def _observations(population: Population, labels: list[str]) -> tuple[Ints, Floats]:
    """A key for each observation (-1 if it is no response), and what must agree about it."""
    design, keys, contents = population.design, [], []
    rank = np.cumsum(population.units_of_rows(0) >= 0)
    for number, section in enumerate(population.problem.sections):
        size, response = len(section.y), design.sources[number].response
        key, kind = np.full(size, -1), 0
        if response >= 0:
            own = design.responses[response]
            item = labels.index(own.label) if design.spec.wide and own.label in labels else 0
            key = rank[population.cells(number).reshape(size, -1)[:, 0]] * len(labels) + item
            kind = _support(own.family, len(own.categories))
        trials = np.ones(size) if section.trials is None else section.trials
        weight = observation_weights(population.problem, section)
        keys.append(key)
        contents.append(np.column_stack([section.y, trials, weight, np.full(size, kind)]))
    return np.concatenate(keys), np.vstack(contents)


def _support(family: str, categories: int) -> int:
    """A number for the values that a response can take."""
    unbounded = {"gaussian": -1, "gamma": -2, "poisson": -3, "negbin": -3}
    return unbounded.get(family, max(categories, 2))
