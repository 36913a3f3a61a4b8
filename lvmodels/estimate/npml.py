"""Nonparametric maximum likelihood: as many mass points as the data can use.

A mixing distribution is the best there is when moving a little mass to any other place lowers the
likelihood (Lindsay 1983). Where it does not, a point is added there and the model is fitted again.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from lvmodels.arrays import Floats
from lvmodels.core.canonical import class_parameters
from lvmodels.core.linear_algebra import inverse_root
from lvmodels.core.problem import Problem
from lvmodels.core.roles import Roles
from lvmodels.core.structure import Mixture
from lvmodels.core.weights import unit_weights
from lvmodels.estimate.ascent import Progress
from lvmodels.estimate.fit import Fit, FitOptions, Status
from lvmodels.estimate.fitting import maximise
from lvmodels.estimate.likelihood import Likelihood
from lvmodels.estimate.starts.values import class_gram

# A point must raise the log-likelihood by this much to earn its place.
_LEAST_GAIN = 1e-3
# Each pass tries this many places at once, as points of so little mass that they do not interact.
_PROBES, _PROBE_MASS, _PASSES = 24, 1e-6, 8
# Fits are tried from this many places, where the derivative promises a gain that would count.
_PLACES_TRIED, _LEAST_SLOPE = 3, 1e-4
# The best place after this many passes usually serves, which spares the rest.
_EARLY_PASSES = 2


class MassPoints(NamedTuple):
    locations: Floats  # (points, variables)
    masses: Floats


class _Candidate(NamedTuple):
    fit: Fit
    support: MassPoints

    @property
    def size(self) -> int:
        return len(self.support.masses)


def fit_npml(
    problem_with: Callable[[int], Problem],
    level: int,
    most_points: int,
    *,
    starts: int,
    rng: np.random.Generator,
    by_cluster: bool = False,
    progress: Progress | None = None,
) -> tuple[int, Fit]:
    """The number of points and their fit; ``problem_with`` gives the model for any number."""
    search = _PointSearch(cache(problem_with), level, rng, by_cluster, progress)
    best = search.fit(1)
    while True:
        while (larger := search.add_point(best)) and best.size < most_points:
            best = search.prune(larger)
        # The other parameters can make a local maximum that no single new point leaves.
        again = search.fit(best.size, starts=starts if best.size > 1 else 1)
        if again.fit.criterion < best.fit.criterion + search.least_gain:
            break
        best = search.prune(again)
    fit = best.fit
    if again.fit.start_loglikes:
        fit = replace(fit, start_loglikes=(fit.criterion, *again.fit.start_loglikes))
    if larger:
        message = f"more than max_points={most_points} mass points would raise the likelihood"
        fit = replace(fit, status=Status.OUT_OF_POINTS, message=message)
    return best.size, fit


class _PointSearch:
    def __init__(
        self,
        problem_with: Callable[[int], Problem],
        level: int,
        rng: np.random.Generator,
        by_cluster: bool,
        progress: Progress | None,
    ) -> None:
        self.problem_with, self.level, self.rng = problem_with, level, rng
        self.by_cluster, self.progress = by_cluster, progress
        self._likelihood = cache(lambda size: Likelihood(problem_with(size)))
        sampling = problem_with(1).levels[0].sampling
        weight_scale = 1 if sampling is None else float(sampling.mean())
        self.least_gain = _LEAST_GAIN * weight_scale
        self.total_weight = unit_weights(problem_with(1), level).sum()
        # Masses to try for a new point, down to a part of one unit.
        self._masses = 0.3 / 4 ** np.arange(
            2 + np.log(self.total_weight / weight_scale) / np.log(4)
        )

    def fit(self, size: int, start: Floats | None = None, starts: int = 1) -> _Candidate:
        problem, mixture = self.problem_with(size), self._mixture(size)
        fit = maximise(
            problem,
            FitOptions(starts=starts),
            start=start,
            rng=self.rng,
            by_cluster=self.by_cluster,
            progress=self.progress,
        )
        locations = fit.values[class_parameters(Roles(problem), mixture)]
        return _Candidate(
            fit, MassPoints(locations, softmax(np.append(0, fit.values[mixture.member])))
        )

    def add_point(self, solution: _Candidate) -> _Candidate | None:
        """A better fit with another point, if the directional derivative leads to one."""
        size, (locations, masses) = solution.size + 1, solution.support
        likelihood = self._likelihood(size)
        for place in self._promising_places(solution):
            starts = []
            for mass in self._masses:
                points, weights = (
                    np.vstack([locations, place]),
                    np.append(masses * (1 - mass), mass),
                )
                starts.append(
                    self._values(solution, MassPoints(points - weights @ points, weights))
                )
            start = max(starts, key=lambda values: likelihood.at(values, 0).loglike)
            larger = self.fit(size, start)
            if larger.fit.criterion > solution.fit.criterion + 2 * self.least_gain:
                return larger
        return None

    def prune(self, solution: _Candidate) -> _Candidate:
        """The fit without points that have merged or lost their mass."""
        if solution.size == 1:
            return solution
        locations, masses = solution.support
        first, second = np.triu_indices(solution.size, 1)
        gaps, joint = locations[first] - locations[second], masses[first] + masses[second]
        lost = (gaps @ self._gram(solution) * gaps).sum(1) * masses[first] * masses[second] / joint
        pair = [first[lost.argmin()], second[lost.argmin()]]
        merged = MassPoints(
            np.vstack(
                [np.delete(locations, pair, 0), np.average(locations[pair], 0, masses[pair])]
            ),
            np.append(np.delete(masses, pair), masses[pair].sum()),
        )
        start = self._values(solution, merged)
        if (
            self._likelihood(solution.size - 1).at(start, 0).loglike
            < solution.fit.loglike - 100 * self.least_gain
        ):
            return solution
        smaller = self.fit(solution.size - 1, start)
        needed = smaller.fit.criterion < solution.fit.criterion - self.least_gain
        return solution if needed else self.prune(smaller)

    def _promising_places(self, solution: _Candidate) -> Iterator[Floats]:
        """An early place where the derivative is positive; then distinct ones, steepest first.

        Half of each pass is spent around the points, at any distance, and half around the best
        places so far.
        """
        locations, gram = solution.support.locations, self._gram(solution)
        root, rng, half = inverse_root(gram), self.rng, _PROBES // 2
        places, slopes = locations, np.zeros(len(locations))
        for number in range(_PASSES * len(root)):
            if number == _EARLY_PASSES * len(root) and slopes.max() > _LEAST_SLOPE:
                yield places[slopes.argmax()]
            best = places[np.argsort(-slopes)[:_PLACES_TRIED]]
            centres = np.vstack([rng.choice(locations, half), rng.choice(best, half)])
            reach = np.exp(rng.uniform(np.log(np.repeat([0.1, 0.02], half)), np.log(4)))
            probes = centres + reach[:, None] * rng.standard_normal(centres.shape) @ root.T
            places = np.vstack([places, probes])
            slopes = np.append(slopes, self._slopes(solution, probes))
        for _ in range(_PLACES_TRIED):
            if slopes.max() <= _LEAST_SLOPE:
                return
            yield (chosen := places[slopes.argmax()])
            gaps, own = places - chosen, locations - chosen
            nearest = min((own @ gram * own).sum(1).min(), 1)
            slopes[(gaps @ gram * gaps).sum(1) <= nearest] = 0

    def _slopes(self, solution: _Candidate, probes: Floats) -> Floats:
        """For each unit, the derivative of the log-likelihood by the mass moved to each probe."""
        locations, masses = solution.support
        masses = np.append(masses, np.full(len(probes), _PROBE_MASS))
        values = self._values(solution, MassPoints(np.vstack([locations, probes]), masses))
        fixed = self.problem_with(len(masses)).structure.restrictions.fixed
        score = np.zeros(len(values))
        score[np.isnan(fixed)] = self._likelihood(len(masses)).at(values, 1).score
        by_log_odds = score[self._mixture(len(masses)).member[-len(probes) :, 0]]
        return np.nan_to_num(by_log_odds) / (_PROBE_MASS * self.total_weight)

    def _values(self, solution: _Candidate, support: MassPoints) -> Floats:
        """The solution's other parameters with these points."""
        size = len(support.masses)
        problem, mixture = self.problem_with(size), self._mixture(size)
        known = dict(
            zip(self.problem_with(solution.size).structure.names, solution.fit.values, strict=True)
        )
        values = np.array([known.get(name, 0.0) for name in problem.structure.names])
        values[class_parameters(Roles(problem), mixture)] = support.locations
        log_masses = np.log(np.maximum(support.masses, 1e-300))
        values[mixture.member[:, 0]] = log_masses[1:] - log_masses[0]
        return values

    def _gram(self, solution: _Candidate) -> Floats:
        roles = Roles(self.problem_with(solution.size))
        own = class_parameters(roles, self._mixture(solution.size))
        return class_gram(roles, own[0], solution.fit.values)

    def _mixture(self, size: int) -> Mixture:
        return next(m for m in self.problem_with(size).structure.mixtures if m.level == self.level)
