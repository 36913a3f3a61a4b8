"""The normal posterior that Gaussian sites give, and derivatives through it.

A row's *site* ``exp(natural * eta - precision * eta**2 / 2)`` stands for its density as a function
of its first predictor. Its *slots* are the effects that it involves.
"""

from collections import deque
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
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

    def of_level(self, level: int) -> Ints:
        """(the level's dimensions, a row's members): a dimension's slots lie side by side."""
        own = np.flatnonzero(self.pattern.dimension_levels[self.dimension] == level)
        return own.reshape(-1, len(self.pattern.members[level]))

    def by_dimension(self, by_slot: Floats) -> Floats:
        """From derivatives by the slots' slopes, those by the dimensions'."""
        dimensions = np.arange(len(self.pattern.dimension_levels))
        return (1.0 * np.equal.outer(dimensions, self.dimension)) @ (by_slot * self.share)


class Sensitivity(NamedTuple):
    """The derivatives of a term of the log-likelihood by what it reads of an `Approximation`."""

    fixed: Floats  # (predictors, rows); the first is by the posterior mean of the predictor
    slopes: Floats | float = 0.0  # (slots, rows)
    covariance: Floats | None = None  # (slots, slots, rows)


class Gradient(NamedTuple):
    fixed: Floats  # (predictors, rows)
    slopes: Floats  # (slots, rows)
    moved: Floats  # (effects,): how far the term moves their posterior mean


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
        self._spreads: deque[tuple[Floats, Floats]] = deque(maxlen=2)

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

    def mean_changes(self, changes: Floats) -> Floats:
        """How the posterior means follow (changes, rows) of the fixed part, with the sites held."""
        effects = self.system.effects((changes * self.sites.precision).T)
        return changes - (self.system.matrix @ effects).T

    def gradient(self, term: Sensitivity) -> Gradient:
        """That of the sites' own log-likelihood plus a term, with the sites held."""
        effect, precision = self.slots.effect, self.sites.precision
        moved, fixed = self.system.effects(term.fixed[0]), term.fixed.copy()
        fixed[0] += self.residual - precision * (self.system.matrix @ moved)
        spread = self.with_predictor if term.covariance is None else self._spread(term.covariance)
        by_slot = fixed[0] * self.effects[effect] + self.residual * moved[effect]
        return Gradient(fixed, by_slot + term.slopes - precision * spread, moved)

    def _spread(self, by_covariance: Floats) -> Floats:
        """`with_predictor`, as a term changes it. This costs a second factorisation."""
        for known, spread in self._spreads:
            if np.array_equal(known, by_covariance):
                return spread
        added = _NUDGE * by_covariance
        nudged = System(self.slots.pattern, self.predictors.slopes, self.sites.precision, added)
        change = np.einsum("jkn,kn->jn", nudged.slot_covariance, self.slopes)
        change -= self.with_predictor
        self._spreads.append((by_covariance, self.with_predictor - change * (2 / _NUDGE)))
        return self._spreads[-1][1]
