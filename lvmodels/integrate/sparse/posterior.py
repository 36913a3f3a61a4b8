"""The posterior of crossed effects, which is normal but for the shape of each unit's own."""

from abc import abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.ordering import Ordering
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
# No correction changes a variance by more than this factor.
_MOST_STRETCH = 4.0


class Shape(NamedTuple):
    """How the effects of a level's units differ from those of the normal distribution."""

    stretch: Floats  # (dimensions, the same, units): multiplies their deviations from the mean
    third: Floats  # (dimensions, the same, the same, units): their third central moments

    @classmethod
    def matching(cls, normal: Floats, wanted: Floats, third: Floats) -> "Shape":
        """From one (dimensions, the same, units) covariance to another."""
        root = np.linalg.cholesky(normal.T)
        inverse = np.linalg.inv(root)
        ratio = inverse @ (wanted.T + wanted.T.swapaxes(1, 2)) @ inverse.swapaxes(1, 2) / 2
        factors, axes = np.linalg.eigh(ratio)
        lengths = np.sqrt(factors.clip(1 / _MOST_STRETCH, _MOST_STRETCH))
        stretch = root @ (axes * lengths[:, None]) @ axes.swapaxes(1, 2) @ inverse
        return cls(stretch.transpose(1, 2, 0), third)


def _stretched(stretch: Floats, cov: Floats) -> Floats:
    return np.einsum("abn,cbn->acn", np.einsum("abn,bcn->acn", stretch, cov), stretch)


def _skewed(z: Floats, third: Floats, variance: Floats) -> Floats:
    """Standard normals bent to this skewness, as ``z + bend * sqrt(1 + z**2)``, and standardised.

    Like a posterior's, the tails stay normal, one wide and one narrow.
    """
    nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES)
    weights, bends = weights / weights.sum(), np.linspace(-0.95, 0.95, 39)
    centre = weights @ np.hypot(1, nodes)
    bent = nodes + bends[:, None] * (np.hypot(1, nodes) - centre)
    sds = np.sqrt(bent**2 @ weights)
    skewness = third / np.maximum(variance**1.5, np.finfo(float).tiny)
    bend = np.interp(skewness, bent**3 @ weights / sds**3, bends)
    return (z + bend * (np.hypot(1, z) - centre)) / np.interp(bend, bends, sds)


class SitePosterior(Posterior):
    """Each observation's likelihood is ``exp(natural * t - weight * t**2 / 2)`` in ``t = Z u``."""

    @abstractmethod
    def sites(self) -> tuple[Floats, Floats, Floats]:
        """Slopes, weights and naturals, for the observations of one section after another."""

    def shapes(self) -> dict[int, Shape]:
        """By level, where the posterior is not normal."""
        return {}

    @cached_property
    def _solved(self) -> tuple[System, Floats]:
        """Unobserved units of the last level follow, unless moved, as rows of no weight."""
        units = np.concatenate([section.unit for section in self.problem.sections])
        idle = np.flatnonzero(np.bincount(units, minlength=self.problem.levels[-1].size) == 0)
        idle = idle[~Ordering(self.problem).moved(idle)]
        slopes, weights, naturals = (
            np.concatenate([own, np.zeros((*own.shape[:-1], len(idle)))], axis=-1)
            for own in self.sites()
        )
        system = System(Pattern(self.problem, np.append(units, idle)), slopes, weights)
        return system, system.effects(naturals)

    def _members(self, level: int, units: Ints) -> list[tuple[Ints, Floats]]:
        members = self.problem.members(units, level)
        return [(unit, np.broadcast_to(share, len(units))) for unit, share in members]

    @cached_property
    def _innermost(self) -> Moments:
        system, effects = self._solved
        pattern, size = system.pattern, self.problem.levels[-1].size
        rows = np.full(size, -1)
        rows[pattern.units] = np.arange(pattern.n_rows)
        mean, cov = pattern.by_row(effects)[:, rows], system.row_covariance[:, :, rows]
        if len(moved := np.flatnonzero(rows < 0)):
            selectors = pattern.selectors_of(moved)
            mean[:, moved] = [selector @ effects for selector in selectors]
            cov[:, :, moved] = system.covariance_of(selectors)
        for level, shape in self.shapes().items():
            members = self._members(level, np.arange(size))
            own, stretch = np.flatnonzero(pattern.dimension_levels == level), np.zeros_like(cov)
            change = shape.stretch - np.eye(len(own))[:, :, None]
            total = np.maximum(sum(share**2 for _, share in members), np.finfo(float).tiny)
            stretch[own[:, None], own] = sum(change[..., k] * share**2 for k, share in members)
            cov = _stretched(stretch / total + np.eye(len(cov))[:, :, None], cov)
        for dimension, level in enumerate(pattern.dimension_levels):
            if level in self.problem.levels[-1].members:  # those outside it keep their prior
                known = sum(share**2 for _, share in self._members(level, np.arange(size)))
                cov[dimension, dimension] += np.maximum(1 - known, 0)
        return Moments(mean.T, cov.T)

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
                block, shape = system.unit_covariance(number), self.shapes().get(number)
                cov[:, own[:, None], own] = (_stretched(shape.stretch, block) if shape else block).T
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
            variance, z = (line * slopes).sum(axis=0), nodes[:, None]
            line /= np.sqrt(np.maximum(variance, np.finfo(float).tiny))
            if self.shapes():
                z = _skewed(z, self._third_moment(dimensions, slopes, unit), variance)
            u = np.ones((1 + len(dimensions), _NODES, len(kind)))
            u[1:] = means[np.ix_(unit, dimensions)].T[:, None] + line[:, None] * z
            found[:, own] = weights @ integrand.evaluate(kind, u) / weights.sum()
        return found

    def _third_moment(self, dimensions: Ints, slopes: Floats, units: Ints) -> Floats:
        """That of the predictors with these slopes, in these units of the last level."""
        levels = self.problem.structure.dimension_levels
        every, found = np.zeros((len(levels), len(units))), np.zeros(len(units))
        every[dimensions] = slopes
        for level, shape in self.shapes().items():
            for unit, share in self._members(level, units):
                z = every[levels == level] * share
                found += np.einsum("abcn,an,bn,cn->n", shape.third[..., unit], z, z, z)
        return found

    def draws(self, level: int, count: int, rng: np.random.Generator) -> Floats:
        problem, (system, mean) = self.problem, self._solved
        pattern = system.pattern
        effects = system.correlate(rng.standard_normal((count, pattern.size)).T).T
        for number, (stretch, third) in self.shapes().items():
            places, cov = (
                pattern.places(number),
                _stretched(stretch, system.unit_covariance(number)),
            )
            sd = np.sqrt(np.einsum("aau->au", cov))
            z = np.einsum("abu,dbu->dau", stretch, effects[:, places]) / sd
            effects[:, places] = sd * _skewed(z, np.einsum("aaau->au", third), sd**2)
        effects += mean
        units = np.arange(problem.levels[level].size)
        found = np.zeros((count, len(units), len(pattern.dimension_levels)))
        for outer in problem.containing(level):
            own = pattern.of_level(effects, outer)[:, :, problem.ancestors(units, level, outer)]
            found[:, :, pattern.dimension_levels == outer] = own.swapaxes(1, 2)
        return found
