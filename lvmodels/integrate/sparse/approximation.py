"""The normal posterior that Gaussian sites give, and derivatives through it.

A row's *site* ``exp(natural * eta - precision * eta**2 / 2)`` stands for its density as a function
of its first predictor. Its *slots* are the effects that it involves.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.integrate.sparse.pattern import Pattern
from lvmodels.integrate.sparse.rows import RowPredictors
from lvmodels.integrate.sparse.system import System

# For the derivative of an inverse by a difference, whose two errors are then under 1e-6.
_NUDGE = 1e-6


class Sites(NamedTuple):
    precision: Floats
    natural: Floats


class Slots:
    """The pattern's slots, as arrays."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern, listed = pattern, pattern.slots
        self.dimension = np.array([dimension for dimension, _, _ in listed])
        self.effect = np.array([effect for _, effect, _ in listed])
        self.share = np.array([np.broadcast_to(share, pattern.n_rows) for _, _, share in listed])


class Sensitivity(NamedTuple):
    """The derivatives of a term of the log-likelihood by what it reads of an `Approximation`."""

    fixed: Floats  # (predictors, rows); the first is by the posterior mean of the predictor
    slopes: Floats | float = 0.0  # (slots, rows)
    covariance: Floats | None = None  # (slots, slots, rows)


class Approximation:
    """``system`` may be given if it has the same slopes and precisions."""

    def __init__(
        self, slots: Slots, predictors: RowPredictors, sites: Sites, system: System | None = None
    ) -> None:
        self.slots, self.predictors, self.sites = slots, predictors, sites
        self.system = system or System(slots.pattern, predictors.slopes, sites.precision)
        self.slopes = predictors.slopes[slots.dimension] * slots.share
        self.effects = self.system.effects(sites.natural - sites.precision * predictors.fixed[0])
        self.mean = predictors.fixed[0] + self.system.matrix @ self.effects
        #: The slope of each log site at the mean.
        self.residual = sites.natural - sites.precision * self.mean

    @cached_property
    def covariance(self) -> Floats:
        return self.system.slot_covariance

    @cached_property
    def with_predictor(self) -> Floats:
        return np.einsum("jkn,kn->jn", self.covariance, self.slopes)

    @cached_property
    def variance(self) -> Floats:
        return np.einsum("kn,kn->n", self.with_predictor, self.slopes)

    @property
    def log_prior(self) -> Floats:
        """Each row's part of ``-u'u / 2`` at the mean."""
        return self.residual * (self.predictors.fixed[0] - self.mean) / 2

    def gradient(self, term: Sensitivity) -> tuple[RowPredictors, Floats]:
        """That of the sites' own log-likelihood plus a term, with the sites held.

        Also returns how far the term moves each predictor's posterior mean.
        """
        slots, precision = self.slots, self.sites.precision
        moved = self.system.effects(term.fixed[0])
        shift = self.system.matrix @ moved
        fixed = term.fixed.copy()
        fixed[0] += self.residual - precision * shift
        spread = self.with_predictor
        if term.covariance is not None:
            added = _NUDGE * term.covariance
            nudged = System(slots.pattern, self.predictors.slopes, precision, added)
            change = np.einsum("jkn,kn->jn", nudged.slot_covariance, self.slopes) - spread
            spread = spread - change * (2 / _NUDGE)
        by_slot = fixed[0] * self.effects[slots.effect] + self.residual * moved[slots.effect]
        by_slot += term.slopes - precision * spread
        membership = 1.0 * np.equal.outer(np.arange(len(self.predictors.slopes)), slots.dimension)
        return RowPredictors(fixed, membership @ (by_slot * slots.share)), shift
