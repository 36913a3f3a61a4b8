"""The prior probabilities of a discrete level's classes, cluster by cluster."""

from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.engine.problem import Section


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
        column, slot = np.nonzero(live)
        first = column < own.columns.stop
        self._column, self._classes = column[first], basis[slot[first]]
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


def normalised(logs: Floats) -> tuple[Floats, Floats]:
    """Each column's exponentials over their sum, in place, and the logarithm of that sum."""
    best = logs.max(axis=0)
    total = np.exp(logs - best, out=logs).sum(axis=0)
    logs /= total
    return logs, best + np.log(total)
