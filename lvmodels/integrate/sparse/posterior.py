"""The posterior of crossed effects, where it is normal or is taken to be."""

from abc import abstractmethod
from functools import cached_property

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.integrate.posterior import (
    Integrand,
    Moments,
    Posterior,
    Target,
    by_target,
    make_integrands,
)
from lvmodels.integrate.sparse.pattern import Pattern
from lvmodels.integrate.sparse.system import System

# Nodes along a predictor: five digits of a logistic mean up to a posterior SD of 3.
_NODES = 41
_BATCH = 4096


class SitePosterior(Posterior):
    """Each observation's likelihood is ``exp(natural * t - weight * t**2 / 2)`` in ``t = Z u``."""

    @abstractmethod
    def sites(self) -> tuple[Floats, Floats, Floats]:
        """Slopes, weights and naturals, for the observations of one section after another."""

    @cached_property
    def _solved(self) -> tuple[System, Floats]:
        """Units of the last level without an observation follow, as rows of no weight."""
        units = np.concatenate([section.unit for section in self.problem.sections])
        idle = np.flatnonzero(np.bincount(units, minlength=self.problem.levels[-1].size) == 0)
        slopes, weights, naturals = (
            np.concatenate([own, np.zeros((*own.shape[:-1], len(idle)))], axis=-1)
            for own in self.sites()
        )
        system = System(Pattern(self.problem, np.append(units, idle)), slopes, weights)
        return system, system.effects(naturals)

    @cached_property
    def _innermost(self) -> Moments:
        system, effects = self._solved
        pattern, size = system.pattern, self.problem.levels[-1].size
        rows = np.empty(size, dtype=int)
        rows[pattern.units] = np.arange(pattern.n_rows)
        cov = system.row_covariance[:, :, rows]
        for dimension, level in enumerate(pattern.dimension_levels):
            known = (np.array([share for _, share in pattern.members[level]]) ** 2).sum(axis=0)
            if np.ndim(known):  # members outside the problem keep their prior
                cov[dimension, dimension] += np.maximum(1 - known[rows], 0)
        return Moments(pattern.by_row(effects).T[rows], cov.T)

    def moments(self, unwanted: Bools | None = None) -> list[Moments]:
        problem, inner = self.problem, self._innermost
        system, effects = self._solved
        levels, last = system.pattern.dimension_levels, len(problem.levels) - 1
        found = []
        for number, level in enumerate(problem.levels[:-1]):
            mean = np.zeros((level.size, len(levels)))
            cov = np.zeros((level.size, len(levels), len(levels)))
            if number in problem.containing(last):
                seen = np.isin(levels, list(problem.containing(number)))
                units = problem.ancestors(np.arange(len(inner.mean)), last, number)
                mean[units], cov[units] = inner.mean * seen, inner.cov * np.outer(seen, seen)
            else:
                own = np.flatnonzero(levels == number)
                mean[:, own] = system.pattern.of_level(effects, number).T
                cov[:, own[:, None], own] = system.unit_covariance(number).T
            found.append(Moments(mean, cov))
        return [*found, inner]

    def modes(self) -> list[Moments]:
        return self.moments()

    def expectations(self, targets: list[Target]) -> list[Floats]:
        integrands = make_integrands(self.problem, self.values, targets)
        return by_target(targets, ((each, self._average(each)) for each in integrands))

    def _average(self, integrand: Integrand) -> Floats:
        """The dimensions act on the first predictor alone, so the nodes lie along a line."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES)
        dimensions, (means, covs) = integrand.entries[1:] - 1, self._innermost
        found = np.empty((integrand.target.outputs, len(integrand.kind)))
        for start in range(0, len(integrand.kind), _BATCH):
            own = slice(start, start + _BATCH)
            kind, unit = integrand.kind[own], integrand.unit[own]
            slopes = integrand.slopes[0, 1:][:, kind]
            line = np.einsum("den,en->dn", covs[np.ix_(unit, dimensions, dimensions)].T, slopes)
            line /= np.sqrt(np.maximum((line * slopes).sum(axis=0), np.finfo(float).tiny))
            u = np.ones((1 + len(dimensions), _NODES, len(kind)))
            u[1:] = means[np.ix_(unit, dimensions)].T[:, None] + line[:, None] * nodes[:, None]
            found[:, own] = weights @ integrand.evaluate(kind, u) / weights.sum()
        return found

    def draws(self, level: int, count: int, rng: np.random.Generator) -> Floats:
        problem, (system, mean) = self.problem, self._solved
        pattern = system.pattern
        effects = mean + system.correlate(rng.standard_normal((count, pattern.size)).T).T
        units = np.arange(problem.levels[level].size)
        found = np.zeros((count, len(units), len(pattern.dimension_levels)))
        for outer in problem.containing(level):
            own = pattern.of_level(effects, outer)[:, :, problem.ancestors(units, level, outer)]
            found[:, :, pattern.dimension_levels == outer] = own.swapaxes(1, 2)
        return found
