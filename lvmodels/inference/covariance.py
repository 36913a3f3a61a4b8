"""The covariance of the estimates, in the optimiser's coordinates."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import null_space

from lvmodels.arrays import Floats, Ints
from lvmodels.core.clusters import within_clusters
from lvmodels.core.linear_algebra import firm_inverse_root
from lvmodels.core.problem import Level, Problem
from lvmodels.core.weights import unit_frequencies
from lvmodels.data.columns import numbers, take, to_pandas
from lvmodels.data.groupings import contains
from lvmodels.data.records import Grouping
from lvmodels.design.design import Design
from lvmodels.display.labels import listed, unit_text
from lvmodels.estimate.fit import Fit
from lvmodels.spec.formula import grouping_columns

_COV_TYPES = ("nonrobust", "robust", "cluster")
_COV_KWDS = ("groups", "strata", "fpc")


@dataclass(frozen=True, eq=False)
class CovarianceRequest:
    """The kind of standard errors asked for, with the sample's design; build it with `check`."""

    cov_type: str
    units: str = ""  # that a sandwich is over, in words, such as "20 clusters of region"
    df: float = np.inf  # of a sandwich: its clusters less their strata; unknown in format 1
    clusters: Ints | None = None  # the one that holds each top-level unit; None is one each
    strata: Ints | None = None  # of each cluster; None is a single stratum
    sampled: Floats | None = None  # clusters in each stratum, those with no fitted row included
    population: Floats | None = None  # clusters that each stratum's were drawn from
    columns: tuple[str, ...] = ()  # of the user's frame, that name all these
    # Where no crossed grouping contains the others, the clusters stand for the top-level units.
    # This has the one of each unit of the last level. It serves the fit, and is not saved.
    enclosing: Ints | None = None

    @classmethod
    def check(
        cls, design: Design, cov_type: str | None, cov_kwds: Mapping[str, Any] | None
    ) -> "CovarianceRequest":
        if cov_type is None:
            cov_type = "robust" if design.spec.sampling_weights else "nonrobust"
        if cov_type not in _COV_TYPES:
            raise ValueError(
                f"cov_type={cov_type!r} is not known. Use 'nonrobust', 'robust' (the sandwich over "
                "top-level clusters) or 'cluster' with cov_kwds={'groups': column}."
            )
        keys = list(cov_kwds) if isinstance(cov_kwds, Mapping) else cov_kwds
        known = isinstance(cov_kwds, Mapping) and {*cov_kwds} <= {*_COV_KWDS}
        if not (keys and known) if cov_type == "cluster" else keys:
            raise ValueError(
                f"cov_kwds holds {keys!r} with cov_type={cov_type!r}. Pass cov_type='cluster' with "
                "cov_kwds={'groups': column}, to which a survey may add 'strata' and 'fpc', or "
                "another cov_type without cov_kwds."
            )
        if cov_type == "nonrobust":
            return cls(cov_type)
        return _Sample(design, cov_kwds or {}).request(cov_type)

    @property
    def description(self) -> str:
        return f"robust (sandwich) over {self.units}" if self.by_cluster else "observed information"

    @property
    def by_cluster(self) -> bool:
        """Whether the fit must give each cluster's score."""
        return self.cov_type != "nonrobust"

    @property
    def scales_tests(self) -> bool:
        """Whether likelihood ratios are divided by a design effect."""
        return bool(np.isfinite(self.df))

    def clustered(self, problem: Problem) -> Problem:
        """The same likelihood, with the top-level units whose scores are needed."""
        return problem if self.enclosing is None else within_clusters(problem, self.enclosing)

    def estimate(self, fit: Fit, flat: Floats, top: Level) -> Floats:
        """The covariance with the ``flat`` directions held fixed."""
        bread = inverse_information(fit.information, flat)
        if not self.by_cluster:
            return bread
        assert fit.cluster_scores is not None
        top = top if self.enclosing is None else Level(len(fit.cluster_scores))
        return bread @ self.meat(fit.cluster_scores, top) @ bread

    def meat(self, scores: Floats, top: Level) -> Floats:
        """The covariance of the weighted totals of (top-level units, columns) scores."""
        totals, means = self.deviations(scores, top)
        return totals.T @ totals - means.T @ means

    def deviations(self, scores: Any, top: Level) -> tuple[Any, Any]:
        """The clusters' totals and the strata's means, scaled so that their squares give `meat`.

        A stratum with ``n`` of its ``N`` clusters adds the squared deviations of their totals from
        their mean, times ``(1 - n / N) n / (n - 1)``.
        """
        frequency = unit_frequencies(top)
        weight = np.ones(top.size) if top.sampling is None else top.sampling
        clusters, copies = np.arange(top.size), frequency
        if self.clusters is not None:
            clusters, weight = self.clusters, weight * frequency
            copies = np.ones(clusters.max() + 1)
        strata = np.zeros(len(copies), dtype=int) if self.strata is None else self.strata
        sampled = np.bincount(strata, copies) if self.sampled is None else self.sampled
        factor = sampled / np.maximum(sampled - 1, 1)
        if self.population is not None:
            factor *= 1 - sampled / self.population

        def summed(weights: Floats, into: Ints) -> Any:
            return sparse.csr_array((weights, (into, np.arange(top.size)))) @ scores

        return (
            summed(weight * np.sqrt(factor[strata] * copies)[clusters], clusters),
            summed(
                weight * (np.sqrt(factor / sampled)[strata] * copies)[clusters], strata[clusters]
            ),
        )


def inverse_information(information: Floats, flat: Floats) -> Floats:
    """The inverse across the directions that are orthogonal to the columns of ``flat``."""
    if not np.isfinite(information).all():
        return np.full_like(information, np.nan)
    if not flat.shape[1] and (root := firm_inverse_root(information)) is not None:
        return root @ root.T
    # A unit diagonal keeps the digits of a weak direction beside a very sharp one.
    scale = np.sqrt(np.maximum(np.abs(np.diag(information)), 1))
    kept = null_space(flat.T / scale) if flat.shape[1] else np.eye(len(information))
    kept = kept / scale[:, None]
    curvatures, directions = np.linalg.eigh(kept.T @ information @ kept)
    directions = kept @ directions
    with np.errstate(all="ignore"):
        return (directions / curvatures) @ directions.T


class _Sample:
    """The clusters and strata that ``cov_kwds`` names."""

    def __init__(self, design: Design, cov_kwds: Mapping[str, Any]) -> None:
        self._given = {key: value for key, value in cov_kwds.items() if value is not None}
        self._dataset, self._used = design.dataset, design.used
        parts = [part for key in self._given for part in self._parts(key)]
        self._columns = tuple(part for part in parts if isinstance(part, str))
        for name in self._columns:
            design.dataset.peek(name, name)  # so that it is saved
        self._stratified = bool({"strata", "fpc"} & {*self._given})
        if self._stratified:
            self._dataset, chosen = design.dataset.whole()
            self._used = chosen[design.used]
        self._enclosing: Ints | None = None
        if "groups" in self._given and not design.problem.has_clusters:
            self._top = self._around(design)
            self._frequency = np.ones(len(self._top.labels))
            self._enclosing = np.empty(design.problem.levels[-1].size, dtype=int)
            self._enclosing[design.groupings[-1].units] = self._top.units
        else:
            self._top = design.groupings[0]
            self._frequency = unit_frequencies(design.problem.clusters)

    def _around(self, design: Design) -> Grouping:
        """The clusters as a grouping that contains all the crossed ones."""
        units, present = pd.factorize(self._codes("strata", "groups")[0][self._used])
        top = Grouping(self._name("groups"), (), pd.RangeIndex(len(present)), units)
        for grouping in design.groupings:
            if not contains(top, grouping):
                raise ValueError(
                    f"The groups are crossed, and the clusters in {top.name} split the units of "
                    f"{grouping.name or 'the choice sets'}. Each unit of every grouping must lie "
                    "within one cluster. If no column does that, leave out cov_type, or use "
                    "bootstrap(method='parametric')."
                )
        return top

    def request(self, cov_type: str) -> CovarianceRequest:
        given, copies = self._given, self._frequency
        clusters = strata = sampled = population = None
        if "groups" in given:
            rows, _ = self._codes("strata", "groups")
            clusters = pd.factorize(self._by_unit(rows, "groups"))[0]
            copies = np.ones(clusters.max() + 1)
        count, name = round(copies.sum()), self._name("groups") or self._top.name
        over = f"clusters of {name}" if name else "independent units"
        if count < 2:
            raise ValueError(
                f"cov_type={cov_type!r} needs at least 2 {over}, and the data have {count}. "
                "Use cov_type='nonrobust'."
            )
        units, df = f"{count:,} {over}", count - 1
        if self._stratified:
            strata, sampled, population = self._strata(clusters)
            df = count - len(sampled)
            units += f", in {len(sampled):,} strata of {self._name('strata')}" * ("strata" in given)
            units += ", with a finite population correction" * ("fpc" in given)
        if df < 1:
            raise ValueError(
                f"The rows used lie in {units}, which leaves no degrees of freedom. Merge strata, "
                "or leave them out."
            )
        design = clusters, strata, sampled, population
        return CovarianceRequest(cov_type, units, df, *design, self._columns, self._enclosing)

    def _strata(self, clusters: Ints | None) -> tuple[Ints, Floats, Floats | None]:
        """Each cluster's stratum, and the clusters in each one's sample and population."""
        rows, labels = self._codes("strata")
        of_unit, present = pd.factorize(self._by_unit(rows, "strata"))
        if clusters is None:
            strata, sampled = of_unit, np.bincount(of_unit, self._frequency)
            if self._top.name is None and len(of_unit) == len(self._used):
                left_out = np.delete(rows, self._used)
                sampled += np.bincount(left_out + 1, minlength=len(labels) + 1)[present + 1]
        else:
            strata = of_unit[np.unique(clusters, return_index=True)[1]]
            # A cluster with no row in a subpopulation was still drawn, and its total is zero.
            drawn, first = np.unique(self._codes("strata", "groups")[0], return_index=True)
            sampled = np.bincount(rows[first[drawn >= 0]])[present].astype(float)
        names = np.array([unit_text(label) for label in labels[present]])
        population = self._population(of_unit, sampled, names) if "fpc" in self._given else None
        # A cluster that is its stratum's whole population was certain to be drawn.
        if (lone := (sampled == 1) & (population != 1)).any():
            raise ValueError(
                f"Only one cluster was drawn in stratum {listed(names[lone].tolist())} of "
                f"{self._name('strata')}, which gives no estimate of its variance. Merge it with a "
                "similar stratum or, if the cluster was certain to be drawn, give it an 'fpc' of 1."
            )
        return strata, sampled, population

    def _population(self, of_unit: Ints, sampled: Floats, names: Any) -> Floats:
        name, stratum = self._name("fpc"), of_unit[self._top.units]
        column = self._dataset.peek(self._given["fpc"], "cov_kwds['fpc']")
        counts, population = numbers(take(column, self._used), name), np.empty(len(sampled))
        population[stratum] = counts
        wrong = (counts != population[stratum]) | (counts < sampled[stratum])
        if wrong.any():
            row = wrong.argmax()
            place = f" in stratum {names[stratum[row]]}" * ("strata" in self._given)
            raise ValueError(
                f"{name} is {counts[row]:g}{place}, where {sampled[stratum[row]]:,.0f} clusters "
                "were drawn. 'fpc' must count the clusters in a stratum's population: the same "
                "number in all its rows, and at least as many as were drawn."
            )
        return population

    def _name(self, key: str) -> str:
        given = self._given.get(key, "")
        return given if isinstance(given, str) else f"cov_kwds[{key!r}]"

    def _parts(self, key: str) -> tuple[Any, ...]:
        given = self._given[key]
        return grouping_columns(given, self._dataset) if isinstance(given, str) else (given,)

    def _codes(self, *keys: str) -> tuple[Ints, pd.Index]:
        """Every row's combination of these labels, or -1 if it lacks one; and the combinations."""
        columns = []
        for key in filter(self._given.__contains__, keys):
            for part in self._parts(key):
                columns.append(
                    pd.Series(to_pandas(self._dataset.labels(part, f"cov_kwds[{key!r}]")))
                )
                if missing := columns[-1].iloc[self._used].isna().sum():
                    raise ValueError(
                        f"The {'clusters' if key == 'groups' else key} in {self._name(key)} are "
                        f"missing for {missing:,} of the rows that the model uses. Fill them in, "
                        "or drop those rows."
                    )
        rows = pd.MultiIndex.from_arrays(columns or [np.zeros(len(self._dataset))])
        codes = np.array(rows.codes)
        complete, found = np.flatnonzero((codes >= 0).all(axis=0)), np.full(len(rows), -1)
        combined = np.ravel_multi_index(tuple(codes[:, complete]), rows.levshape)
        _, first, found[complete] = np.unique(combined, return_index=True, return_inverse=True)
        return found, rows[complete[first]]

    def _by_unit(self, rows: Ints, key: str) -> Ints:
        top, codes = self._top, rows[self._used]
        of_unit = np.empty(len(top.labels), dtype=int)
        of_unit[top.units] = codes
        if (split := of_unit[top.units] != codes).any():
            raise ValueError(
                f"The {'clusters' if key == 'groups' else key} in {self._name(key)} split "
                f"{top.name or 'unit'} {top.labels[top.units[split.argmax()]]}. Each of the "
                "model's top-level units must lie within one of them: choose a column at that "
                "level or above."
            )
        return of_unit
