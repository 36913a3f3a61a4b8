"""The likelihood-ratio test by simulation from the smaller model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats, Ints
from lvmodels.core.problem import Problem, is_membership
from lvmodels.core.simulation import Simulator, with_responses
from lvmodels.core.weights import observation_weights
from lvmodels.data.records import Response
from lvmodels.diagnostics.comparison import check_same_data
from lvmodels.display.tables import Report, Table
from lvmodels.families import Support
from lvmodels.inference.estimate import Estimate
from lvmodels.resample.refitting import Refitter, failure_text, run_refits, seeds
from lvmodels.resample.simulation import Individuals

# Two maxima of the log-likelihood that differ by less than this are the same.
_SAME_LOGLIKE = 1e-3
# A statistic below this is negative by more than the error of integration.
_PLAINLY_NEGATIVE = -0.1
# Starts for each refit of a larger model with classes, whose extra class the data do not need.
_MIXTURE_STARTS = 10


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
        return int((self.replicates >= self.statistic - 2 * _SAME_LOGLIKE).sum())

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
        if worse := int((self.replicates < _PLAINLY_NEGATIVE).sum()):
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


def bootstrap_lr_test(
    estimate: Estimate,
    restricted: Any,
    nrep: int = 199,
    *,
    starts: int | None = None,
    rng: Any = None,
    n_jobs: int | None = None,
    disp: bool | None = None,
) -> BootstrapLRTest:
    """Test a smaller model against this one, by fitting both to data drawn from the smaller.

    Unlike the chi-squared test, it holds for the number of classes or factors and for a
    variance of zero.

    Parameters
    ----------
    restricted : LatentResults
        A fit of the smaller model to the same responses.
    nrep : int
        The number of replicates. The least possible p-value is ``1 / (nrep + 1)``.
    starts : int, optional
        Starting points for each refit of the larger model: by default 10 if it has classes.
    rng, n_jobs, disp
        As for `bootstrap`.

    Returns
    -------
    BootstrapLRTest

    Examples
    --------
    >>> import lvmodels as lv
    >>> model = lv.FactorModel.from_formula(
    ...     "y1 + y2 + y3 ~ 1", lv.datasets.load_influenza(), family="binomial",
    ...     factors={"f": "y1 + y2 + y3"}, freq_weights="count",
    ...     constraints="loading[f,y1] = loading[f,y2] = loading[f,y3] = 1")
    >>> independence = model.constrain("sd[f] = 0").fit()
    >>> model.fit().bootstrap_lr_test(independence, 19, rng=0).pvalue
    0.05
    """
    estimate.refuse_sampling_weights("A likelihood-ratio test", "wald_test")
    _, null = check_same_data({"this fit": estimate, "restricted": restricted})
    for one in estimate, null:
        one.refuse_priors("A likelihood-ratio test")
    smaller, larger = (Individuals(one.source.with_rows()) for one in (null, estimate))
    places = _matching_places(smaller, larger)
    if null.k_params >= estimate.k_params:
        raise ValueError(
            f"restricted has {null.k_params} free parameters, and this fit "
            f"{estimate.k_params}. Call the test on the larger model, and pass the smaller."
        )
    if starts is None and larger.problem.structure.mixtures:
        starts = _MIXTURE_STARTS
    simulator = Simulator(smaller.problem, null.ml.values)
    refitters = Refitter.of(null, ml=True), Refitter.of(estimate, starts, ml=True)
    job = NullExperiment(simulator, *refitters, larger.problem, places)
    found, failures = run_refits("Bootstrap test", job, seeds(nrep, rng), n_jobs, disp)
    replicates = pd.Series(found, dtype=float, name="statistic").rename_axis("replicate")
    statistic, df = 2 * (estimate.llf - null.llf), estimate.k_params - null.k_params
    return BootstrapLRTest(statistic, df, replicates, nrep, failures)


@dataclass(frozen=True, eq=False)
class NullExperiment:
    """The likelihood-ratio statistic of data drawn from the smaller of two models."""

    simulator: Simulator
    smaller: Refitter
    larger: Refitter
    problem: Problem  # the larger model's
    # For each of its sections, where its responses lie among all of the simulator's.
    places: list[Ints]

    def __call__(self, seed: Any) -> float | str:
        rng = np.random.default_rng(seed)
        responses = self.simulator.draw(rng).responses
        drawn = with_responses(self.simulator.problem, responses)
        # Marks have an entry for each of a set's alternatives, and any other response has one.
        widths = np.concatenate([np.full(len(y), y[:1].size) for y in responses])
        y, starts = np.concatenate(responses, axis=None), np.cumsum(widths) - widths
        taken = []
        for section, places in zip(self.problem.sections, self.places, strict=True):
            if is_membership(section):
                taken.append(section.y)
            else:
                own = y[np.add.outer(starts[places], np.arange(widths[places].max()))]
                taken.append(own if own.shape[1] > 1 else own[:, 0])
        problem = with_responses(self.problem, taken)
        smaller = self.smaller.maximum(drawn, rng)
        if isinstance(smaller, str):
            return smaller
        tried = [self.larger.maximum(problem, rng)]
        # The larger model's estimates may be far from anything that these data support.
        if isinstance(tried[0], str) or tried[0].loglike < smaller.loglike - _SAME_LOGLIKE:
            tried.append(self.larger.maximum(problem, rng, cold=True))
        reached = [fit.loglike for fit in tried if not isinstance(fit, str)]
        return 2 * (max(reached) - smaller.loglike) if reached else str(tried[0])


def _matching_places(smaller: Individuals, larger: Individuals) -> list[Ints]:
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


def _observations(people: Individuals, labels: list[str]) -> tuple[Ints, Floats]:
    """A key for each observation (-1 if it is no response), and what must agree about it."""
    design, keys, contents = people.design, [], []
    rank = np.cumsum(people.units_of_rows(0) >= 0)
    for number, section in enumerate(people.problem.sections):
        size, response = len(section.y), design.sources[number].response
        key, kind = np.full(size, -1), 0
        if response >= 0:
            own = design.responses[response]
            item = labels.index(own.label) if design.spec.wide and own.label in labels else 0
            key = rank[people.cells(number).reshape(size, -1)[:, 0]] * len(labels) + item
            kind = _support(own)
        trials = np.ones(size) if section.trials is None else section.trials
        weight = observation_weights(people.problem, section)
        keys.append(key)
        contents.append(np.column_stack([section.y, trials, weight, np.full(size, kind)]))
    return np.concatenate(keys), np.vstack(contents)


def _support(response: Response) -> int:
    """A number for the values that a response can take. Categories may be ordered or not."""
    if response.family.categorical:
        return max(len(response.categories), 2)
    return -1 - list(Support).index(response.family.support)
