"""Tests of a model for categorical responses against the saturated one."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from lvmodels.core.problem import Problem
from lvmodels.design.design import Design
from lvmodels.diagnostics.chi_square import rmsea, rmsea_interval, rmsea_note, upper_tail
from lvmodels.diagnostics.limited_information import LimitedInformation, limited_information
from lvmodels.diagnostics.observations import Observations
from lvmodels.diagnostics.patterns import Listed, Patterns, why_no_patterns
from lvmodels.display.tables import Report, Table, number
from lvmodels.estimate.fit import Fit
from lvmodels.estimate.likelihood import Likelihood
from lvmodels.integrate.integrator import Evaluation
from lvmodels.parallel import threads

# With fewer clusters for each cell, the chi-square distribution is a poor guide to G2.
_LEAST_MEAN_COUNT = 5


def by_cluster(problem: Problem, fit: Fit, order: int = 0) -> Evaluation:
    """Accurate probabilities at a fit, unless a fixed rule defines a distribution of its own."""
    rule = fit.integration
    named = ("hermite", rule.points) if rule.method == "hermite" else ("auto", None)
    with threads():
        return Likelihood(problem, *named).at(fit.values, order, by_cluster=True)


class GoodnessOfFit:
    """Observed against expected response patterns. See `LatentResults.gof`."""

    def __init__(self, design: Design, fit: Fit, rank: int) -> None:
        if reason := why_no_patterns(design.problem):
            raise ValueError(reason)
        self._observations, self._fit, self._rank = Observations(design), fit, rank
        self._patterns = Patterns(design.problem)

    @cached_property
    def g2(self) -> float:
        """The deviance: twice the sum of observed * log(observed / expected)."""
        rule = self._fit.integration
        usable = rule.accurate or rule.method in ("auto", "hermite")
        loglike = self._fit.loglike if usable else self._clusters.loglike
        return max(0.0, 2 * (self._patterns.saturated - loglike))

    @cached_property
    def pearson(self) -> float:
        """The sum of (observed - expected) ** 2 / expected, over every pattern."""
        observed = self._patterns.observed
        expected = self._patterns.expected(self._clusters.cluster_loglike)
        unseen = max(0, observed.sum() - expected.sum()) if len(observed) < self.cells else 0
        with np.errstate(divide="ignore", over="ignore"):
            return float(((observed - expected) ** 2 / expected).sum() + unseen)

    @property
    def cells(self) -> float:
        """The possible patterns, summed over strata."""
        return _whole(self._patterns.cells)

    @property
    def df(self) -> float:
        """The cells, less the strata and the identified parameters."""
        return _whole(self._patterns.cells - len(self._patterns.sizes) - self._rank)

    @property
    def pvalue(self) -> float:
        """The p-value of `g2`; NaN without degrees of freedom. It is unreliable if `sparse`."""
        return upper_tail(self.g2, self.df)

    @property
    def pearson_pvalue(self) -> float:
        """The p-value of `pearson`."""
        return upper_tail(self.pearson, self.df)

    @property
    def sparse(self) -> bool:
        """Whether the cells average under 5 clusters, or most of them are empty."""
        seen = len(self._patterns.observed)
        return self._size < _LEAST_MEAN_COUNT * self.cells or 2 * seen < self.cells

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each pattern, with ``observed``, ``expected`` and Pearson's ``residual``."""
        listed = self._patterns.listed()
        loglike = by_cluster(listed.problem, self._fit).cluster_loglike[listed.kept]
        expected = self._patterns.sizes[listed.stratum] * np.exp(loglike + listed.log_orderings)
        with np.errstate(all="ignore"):
            residual = (listed.observed - expected) / np.sqrt(expected)
        counts = {"observed": listed.observed, "expected": expected, "residual": residual}
        parts = [self._strata(listed), self._responses(listed), pd.DataFrame(counts)]
        return pd.concat(parts, axis=1)

    @property
    def m2(self) -> float:
        """The limited-information statistic, which sparse tables do not upset."""
        return self._limited.statistic

    @property
    def m2_df(self) -> int:
        """The margins, less the parameters that they identify."""
        return self._limited.df

    @property
    def m2_pvalue(self) -> float:
        """The p-value of `m2`; NaN without degrees of freedom."""
        return upper_tail(self.m2, self.m2_df)

    @property
    def rmsea(self) -> float:
        """The root mean square error of approximation, from `m2`."""
        return rmsea(self.m2 - self.m2_df, self.m2_df, self._size - 1)

    def rmsea_conf_int(self, alpha: float = 0.1) -> tuple[float, float]:
        """An interval for `rmsea`; 90% is the custom."""
        return rmsea_interval(self.m2, self.m2_df, self._size - 1, alpha)

    @property
    def notes(self) -> list[str]:
        """What to bear in mind when reading `pvalue`."""
        notes, strata = [], len(self._patterns.sizes)
        if strata > 1:
            notes.append(
                f"Patterns are counted within {strata:,} strata of equal covariates, trials and "
                "answered items."
            )
        if self._observations.design.missing_cells:
            notes.append("The tests take the missing answers to be missing completely at random.")
        if self.df <= 0:
            notes.append("The model has a parameter for every free cell, so nothing is tested.")
        elif self.sparse:
            notes.append(
                f"The table is sparse ({self._size:,.0f} clusters in {self.cells:,.6g} cells), so "
                "the p-values of G2 and Pearson are unreliable. Where it applies, use the "
                "limited-information M2 (m2, m2_pvalue) and its RMSEA."
            )
        return notes

    def summary(self) -> Report:
        """The tests with their notes."""
        tests = {
            "G2": (self.g2, self.df, self.pvalue),
            "Pearson": (self.pearson, self.df, self.pearson_pvalue),
        }
        notes = self.notes
        try:
            tests["M2"] = self.m2, self.m2_df, self.m2_pvalue
            notes += self._limited_notes()
        except ValueError as error:
            notes.append(str(error))
        rows = [
            [name, number(round(statistic, 3), 3), f"{df:.6g}", number(pvalue)]
            for name, (statistic, df, pvalue) in tests.items()
        ]
        return Report([Table("Goodness of fit", rows, ["statistic", "df", "p-value"])], notes)

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _limited_notes(self) -> list[str]:
        if not self.m2_df:
            return ["The parameters can reproduce all margins, so M2 tests nothing."]
        notes = [rmsea_note(self.rmsea, *self.rmsea_conf_int())]
        if self._limited.pooled:
            notes.append("M2 sums its margins over subjects with different covariates.")
        if not self._limited.accurate:
            notes.append(f"Integration error may change M2 by {self._limited.error:.2g}.")
        return notes

    @cached_property
    def _clusters(self) -> Evaluation:
        return by_cluster(self._observations.problem, self._fit)

    @cached_property
    def _limited(self) -> LimitedInformation:
        return limited_information(self._observations, self._fit.values, self._rank)

    @property
    def _replicated(self) -> bool:
        """Whether strata hold two clusters on average; continuous covariates leave them one."""
        return self._size >= 2 * len(self._patterns.sizes)

    @property
    def _size(self) -> float:
        return float(self._patterns.sizes.sum())

    def _strata(self, listed: Listed) -> pd.DataFrame:
        """Each cell's stratum, with the covariates and trials that its clusters share."""
        design, patterns = self._observations.design, self._patterns
        if len(patterns.sizes) == 1:
            return pd.DataFrame(index=range(len(listed.kept)))
        spec = design.spec
        named = [*spec.trials.values(), *spec.offset.values(), *spec.exposure.values()]
        names = dict.fromkeys(
            [*self._observations.covariates, *filter(design.frame.__contains__, named)]
        )
        stratum = patterns.strata[design.groupings[0].units]
        by_stratum = design.frame[list(names)].iloc[design.used].groupby(stratum)
        shared = by_stratum.first().loc[:, by_stratum.nunique().max() == 1]
        return (
            shared.rename(index=lambda k: k + 1).iloc[listed.stratum].reset_index(names="stratum")
        )

    def _responses(self, listed: Listed) -> pd.DataFrame:
        """Each cell's responses in the user's categories; NaN where its stratum has none."""
        observations, problem = self._observations, listed.problem
        cell = np.full(problem.clusters.size, -1)
        cell[listed.kept] = np.arange(len(listed.kept))
        pieces = []
        for part in observations.parts:
            section = problem.sections[part.number]
            y: Any = section.y.astype(int)
            if categories := observations.design.responses[part.response].categories:
                y = np.array(categories, dtype=object)[y]
            own = {
                "cell": cell[problem.units(section, 0)],
                "item": observations.items(part)[listed.origins[part.number]],
                "y": y,
            }
            pieces.append(pd.DataFrame(own).loc[own["cell"] >= 0])
        long = pd.concat(pieces, ignore_index=True)
        long["repeat"] = long.groupby(["cell", "item"]).cumcount() + 1
        wide = long.pivot(index="cell", columns=["item", "repeat"], values="y").sort_index(axis=1)
        suffix = "[{}]" if observations.repeats_items else ""
        wide.columns = [observations.labels[item] + suffix.format(k) for item, k in wide.columns]
        return wide.infer_objects().reset_index(drop=True)


def _whole(count: float) -> float:
    return int(count) if count < 2**53 else count
