"""Predictors at draws from the posterior, for checks of the responses' distribution.

Under the model, the responses with one such draw are distributed as they are with the true latent
values. Given the draw they are therefore independent, with no shrinkage to allow for.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from lvmodels.arrays import Floats
from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.problem import Problem, Section, coefficient_matrices, predictor_slopes
from lvmodels.families.special import normal_quantile_within
from lvmodels.integrate.choice import posterior_of
from lvmodels.predict.mediators import own_equation

_ELEMENTS = 2_000_000  # of draws times observations at a time
# A truncated row that has only zeros so often keeps the data's responses. That leaves data and
# replicate exchangeable under the model.
_MOST_TRIES = 30


def drawn_predictors(
    problem: Problem, values: Floats, count: int, rng: np.random.Generator
) -> Iterator[list[list[Floats]]]:
    """Batches of draws: each section's predictors, which broadcast to (draws, observations)."""
    # Sampling weights are no part of how a cluster's responses arose.
    problem = replace(
        problem,
        levels=tuple(replace(level, sampling=None) for level in problem.levels),
        sections=tuple(replace(section, sampling=None) for section in problem.sections),
    )
    posterior, innermost = posterior_of(problem, values), len(problem.levels) - 1
    sections = (own_equation(one, problem.structure, values) for one in problem.sections)
    problem = replace(problem, sections=tuple(sections))
    matrices = coefficient_matrices(problem.live(), coefficients_at(problem, values))
    at_once = max(1, _ELEMENTS // problem.n_observations)
    for first in range(0, count, at_once):
        size = min(at_once, count - first)
        u = np.zeros((size, problem.levels[innermost].size, 0))
        if problem.structure.variables:
            u = posterior.draws(innermost, size, rng)
        yield [
            _predictors(section, matrix, u) if section.level == innermost else []
            for section, matrix in zip(problem.sections, matrices, strict=True)
        ]


def _predictors(section: Section, matrix: Floats, u: Floats) -> list[Floats]:
    rows, eta = slice(None) if section.row is None else section.row, []
    for slopes in predictor_slopes(section, matrix):
        total = slopes[0, rows][None]
        for dimension in np.flatnonzero(slopes[1:].any(axis=1)):
            total = total + slopes[1 + dimension, rows] * u[:, section.unit, dimension]
        eta.append(total)
    return [np.broadcast_to(eta[0], (len(u), len(section.y))), *eta[1:]]


def one_draw(problem: Problem, values: Floats, rng: np.random.Generator) -> list[list[Floats]]:
    """Each section's predictors at one draw."""
    (batch,) = drawn_predictors(problem, values, 1, rng)
    return [[predictor[0] for predictor in eta] for eta in batch]


def quantile_residuals(
    problem: Problem, eta: Mapping[int, list[Floats]], rng: np.random.Generator
) -> list[Floats]:
    """Of the sections with these numbers and predictors.

    In a truncated row each response is taken given those before it. While they are zero, its
    distribution lacks the chance that it and all the rest are zero too.
    """
    pairs = [(problem.sections[number], own) for number, own in eta.items()]
    found = [one.family.quantile_residuals(own, one.y, one.trials, rng) for one, own in pairs]
    if not problem.structure.truncated:
        return found
    logs = [one.family.log_density(0 * one.y, one.trials, own) for one, own in pairs]
    rest, waiting = np.zeros(problem.clusters.size), np.ones(problem.clusters.size, dtype=bool)
    for (section, _), log in zip(pairs, logs, strict=True):
        rest[section.unit] += log
    for (section, _), log, (residuals,) in zip(pairs, logs, found, strict=True):
        own = np.flatnonzero(waiting[section.unit])
        lacking, position = np.exp(rest[section.unit[own]]), ndtr(residuals[own])
        position -= lacking * np.where(section.y[own] == 0, position * np.exp(-log[own]), 1)
        position /= 1 - lacking
        residuals[own] = normal_quantile_within(position, position, rng)
        rest[section.unit] -= log
        waiting[section.unit] &= section.y == 0
    return found


def replicated(
    problem: Problem, eta: Mapping[int, list[Floats]], rng: np.random.Generator
) -> dict[int, Floats]:
    """(draws, observations): new responses of the sections with these numbers and predictors."""
    sections = {number: problem.sections[number] for number in eta}
    drawn = {n: one.family.draw(eta[n], one.trials, rng) for n, one in sections.items()}
    for tries_left in range(_MOST_TRIES * problem.structure.truncated)[::-1]:
        unseen = np.ones((len(next(iter(drawn.values()))), problem.clusters.size), dtype=bool)
        for number, section in sections.items():
            unseen[:, section.unit] &= drawn[number] == 0
        if not unseen.any():
            break
        for number, section in sections.items():
            draw, own = np.nonzero(unseen[:, section.unit])
            again = [np.broadcast_to(one, drawn[number].shape)[draw, own] for one in eta[number]]
            trials = None if section.trials is None else section.trials[own]
            new = section.family.draw(again, trials, rng) if tries_left else section.y[own]
            drawn[number][draw, own] = new
    return drawn
