"""Latent classes as a shared grid whose nodes are the classes, which makes the sum exact."""

from copy import copy
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.core.problem import Problem, Section, is_membership
from lvmodels.core.weights import unit_weights
from lvmodels.families.special import normalised
from lvmodels.integrate.grid.cells import (
    CellTable,
    CodedSection,
    FactorCells,
    code_sections,
    gather_factor,
)
from lvmodels.integrate.grid.derivatives import variance_over_nodes
from lvmodels.integrate.grid.integrator import ELEMENT, MOST_TABLE_ENTRIES, MULTIPLY_ADD, most_cells
from lvmodels.integrate.integrator import Evaluation, Integrator
from lvmodels.integrate.posterior import Posterior
from lvmodels.parallel import map_blocks

# Entries in a block's largest array: few enough for the cache.
_BLOCK_ENTRIES = 200_000
# With more cells than this, tables pay only if each serves several observations.
_FEW_CELLS = 200
# So many entries of the tables' designs cost about as much as one density of the general rule.
_ENTRIES_PER_DENSITY = 5


class Normaliser(NamedTuple):
    """Minus the logarithm of the sum of the odds."""

    value: Floats  # (clusters,)
    scores: Floats  # (its coefficients, clusters)
    hessian: Floats | float  # weighted total


class ClassPrior:
    """The log prior is ``log_odds(...).T @ covariates``, plus a `Normaliser`.

    Coefficients are in the section's order: the log-odds' and then the normaliser's.
    """

    def __init__(self, section: Section, live: Bools, basis: Floats) -> None:
        order = np.argsort(section.unit)
        rows = order if section.row is None else section.row[order]
        own, *others = section.predictors
        column, function = np.nonzero(live)
        first = column < own.columns.stop
        self._column, self._classes = column[first], basis[function[first]]
        design = np.concatenate([predictor.design.T for predictor in section.predictors])[:, rows]
        #: (covariates, clusters)
        self.covariates = design[own.columns]
        self._others = design[column[~first]]
        starts = [predictor.start for predictor in others]
        self._owner = np.searchsorted(starts, column[~first], side="right")
        #: How many coefficients the log-odds have
        self.size = len(self._column)

    def log_odds(self, coefficients: Floats) -> Floats:
        """(covariates, classes)"""
        places = np.arange(len(self.covariates))[:, None] == self._column
        return (places * coefficients[: self.size]) @ self._classes

    def class_scores(self, covariates: Floats) -> Floats:
        """(coefficients, classes, clusters): the derivatives of the log-odds."""
        return self._classes[:, :, None] * covariates[self._column, None]

    def total_score(self, mass: Floats) -> Floats:
        """The score of the log-odds, from the (covariates, classes) expected sums."""
        return np.einsum("pk,pk->p", mass[self._column], self._classes)

    def normaliser(
        self, coefficients: Floats, clusters: slice, weights: Floats, order: int
    ) -> Normaliser:
        design, owner = self._others[:, clusters], self._owner
        places = np.arange(self._classes.shape[1])[:, None] == owner
        shares, value = normalised((places * coefficients[self.size :]) @ design)
        means = shares[owner] * design
        if order < 2:
            return Normaliser(-value, -means, 0.0)
        weighted = means * weights
        hessian = weighted @ means.T - (owner[:, None] == owner) * (weighted @ design.T)
        return Normaliser(-value, -means, hessian)


def class_sums(problem: Problem) -> "ClassSums | None":
    """None unless there is one level, it is discrete, and the observations fall in few cells."""
    structure, clusters = problem.structure, problem.clusters.size
    if len(problem.levels) > 1 or not structure.mixtures:
        return None
    if any(variable.sd >= 0 for variable in structure.variables):
        return None
    observations = problem.n_observations
    room = min(most_cells(problem) / 5, max(_FEW_CELLS, observations / 4))
    live = problem.live()
    priors = [number for number, section in enumerate(problem.sections) if is_membership(section)]
    items = [number for number in range(len(live)) if number not in priors]
    coded = code_sections([problem.sections[n] for n in items], [live[n] for n in items], room)
    densities = observations * structure.mixtures[0].classes
    most = np.clip(_ENTRIES_PER_DENSITY * densities, MOST_TABLE_ENTRIES / 100, MOST_TABLE_ENTRIES)
    if len(priors) != 1 or not coded or _design_entries(coded) > most:
        return None
    return ClassSums(problem, gather_factor(coded, clusters), priors[0])


def _design_entries(sections: list[CodedSection]) -> int:
    return sum(
        len(c.example) * len(c.section.predictors) * c.live.shape[1] * int(c.live.sum())
        for c in sections
    )


class _ClassBlockSums(NamedTuple):
    """What a block of clusters contributes."""

    loglike: Floats
    scores: Floats | None
    mass: Floats  # (statistics, classes): their expected sums
    spread: Floats  # the posterior covariance of the statistics by class, or of the scores
    normaliser_score: Floats
    normaliser_hessian: Floats | float


class ClassSums(Integrator):
    """A cluster's *statistics* are its compact counts and then its membership covariates.

    In each class, its log-density and its score are linear in them.
    """

    exact = True

    def __init__(self, problem: Problem, factor: FactorCells, prior: int) -> None:
        self.problem, self._factor, live = problem, factor, problem.live()
        classes, self._weights = problem.structure.mixtures[0].classes, unit_weights(problem, 0)
        self._basis = np.vstack([np.ones(classes), np.eye(classes)])
        self._prior = ClassPrior(problem.sections[prior], live[prior], self._basis)
        in_prior = np.repeat(np.arange(len(live)) == prior, [mask.sum() for mask in live])
        self._of_items, self._of_prior = np.flatnonzero(~in_prior), np.flatnonzero(in_prior)
        self._positions = np.argsort(np.append(self._of_items[factor.coefficients], self._of_prior))
        self._counts = len(factor.counts.compact)
        statistics = self._counts + len(self._prior.covariates)
        scores = len(factor.coefficients) + self._prior.size
        self._by_statistics = statistics <= scores
        self._height = classes * min(statistics, scores)
        self._products = self._height**2 / (1 if self._by_statistics else classes)

    @property
    def description(self) -> str:
        return "exact sum over classes"

    @property
    def dimensions(self) -> int:
        return 0

    @cached_property
    def work(self) -> float:
        elements = 4 * self._height + len(self._factor.constant) + 30 * len(self._basis)
        return len(self._weights) * (self._products * MULTIPLY_ADD + elements * ELEMENT)

    @np.errstate(all="ignore")
    def evaluate(self, coefficients: Floats, order: int, by_cluster: bool = False) -> Evaluation:
        of_items, of_prior = coefficients[self._of_items], coefficients[self._of_prior]
        table = CellTable(self._factor, of_items, self._basis, max(order, by_cluster), np.inf)
        step = max(_BLOCK_ENTRIES // self._height, 256)
        blocks = [slice(start, start + step) for start in range(0, len(self._weights), step)]
        parts = map_blocks(partial(self._block, table, of_prior, order, by_cluster), blocks)
        loglikes, scores, *totals = zip(*parts, strict=True)
        mass, spread, normaliser_score, normaliser_hessian = (reduce(np.add, t) for t in totals)
        loglike, place, score, hessian = np.concatenate(loglikes), self._positions, None, None
        cells, covariates = mass[: self._counts], mass[self._counts :]
        if order:
            own = table.total_score(cells), self._prior.total_score(covariates), normaliser_score
            score = np.concatenate(own)[place]
        if order == 2:
            items, random = len(of_items), len(of_items) + self._prior.size
            hessian = np.zeros((len(place), len(place)))
            hessian[:random, :random] = self._variance(table, spread)
            hessian[:items, :items] += table.total_hessian(cells)
            hessian[random:, random:] = normaliser_hessian
            hessian = hessian[place][:, place]
        cluster_scores = np.hstack(scores)[place].T if by_cluster else None
        return Evaluation(float(self._weights @ loglike), loglike, score, hessian, cluster_scores)

    def reweighted(self, weights: Floats) -> "ClassSums":
        other = copy(self)
        other._weights = weights
        return other

    def posterior(self, values: Floats) -> Posterior:
        from lvmodels.integrate.grid.posterior import ClassPosterior

        return ClassPosterior(self.problem, values, self)

    @np.errstate(all="ignore")
    def probabilities(self, coefficients: Floats) -> Floats:
        """(classes, clusters): the posterior probabilities."""
        table = CellTable(self._factor, coefficients[self._of_items], self._basis, 0, np.inf)
        return self._bayes(table, coefficients[self._of_prior], slice(None))[1]

    def _bayes(
        self, table: CellTable, of_prior: Floats, clusters: slice
    ) -> tuple[Floats, Floats, Floats]:
        """The clusters' statistics, posteriors, and log-likelihoods without the normaliser."""
        counts, covariates = self._factor.counts.compact, self._prior.covariates
        statistics = np.concatenate([counts[:, clusters], covariates[:, clusters]])
        values = np.concatenate([table.compact_value, self._prior.log_odds(of_prior)])
        return statistics, *normalised(values.T @ statistics)

    def _block(
        self, table: CellTable, of_prior: Floats, order: int, by_cluster: bool, clusters: slice
    ) -> _ClassBlockSums:
        counts, weights = self._factor.counts.of(clusters), self._weights[clusters]
        covariates = self._prior.covariates[:, clusters]
        statistics, posterior, loglike = self._bayes(table, of_prior, clusters)
        normaliser = self._prior.normaliser(of_prior, clusters, weights, order)
        scores, spread = None, np.zeros(0)
        if by_cluster:
            of_odds = np.einsum("pkn,kn->pn", self._prior.class_scores(covariates), posterior)
            of_items = table.cluster_scores(counts.full, posterior)
            scores = np.concatenate([of_items, of_odds, normaliser.scores])
        if order == 2 and self._by_statistics:
            spread = _covariance_by_class(statistics, posterior, weights)
        elif order == 2:
            spread = variance_over_nodes(
                self._scores(table, counts.full, covariates), posterior, weights
            )
        return _ClassBlockSums(
            loglike + normaliser.value,
            scores,
            statistics @ (posterior * weights).T,
            spread,
            normaliser.scores @ weights,
            normaliser.hessian,
        )

    def _scores(self, table: CellTable, counts: Floats, covariates: Floats) -> Floats:
        """(coefficients, classes, clusters), without the normaliser's."""
        return np.concatenate([table.node_scores(counts), self._prior.class_scores(covariates)])

    def _variance(self, table: CellTable, spread: Floats) -> Floats:
        if not self._by_statistics:
            return spread
        scores = self._scores(table, *self._unit_statistics).reshape(-1, self._height)
        return scores @ spread @ scores.T

    @cached_property
    def _unit_statistics(self) -> tuple[Floats, Floats]:
        """The full counts and the covariates that a unit of each statistic stands for."""
        identity = np.eye(self._counts + len(self._prior.covariates))
        return self._factor.expansion @ identity[: self._counts], identity[self._counts :]


def _covariance_by_class(statistics: Floats, posterior: Floats, weights: Floats) -> Floats:
    """The summed posterior covariance of the statistics times each class's indicator."""
    classes, size = len(posterior), len(statistics)
    expected = (posterior[:, None] * (statistics * np.sqrt(weights))).reshape(classes * size, -1)
    spread = -(expected @ expected.T).reshape(classes, size, classes, size)
    # The probabilities sum to 1, so each row of blocks sums to zero.
    own = np.arange(classes)
    spread[own, :, own] = 0
    spread[own, :, own] = -spread.sum(axis=2)
    return spread.reshape(len(expected), -1)
