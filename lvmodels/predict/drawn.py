"""Predictors at draws from the posterior, for checks of the responses' distribution.

Under the model, the responses with one such draw are distributed as they are with the true latent
values. Given the draw they are therefore independent, with no shrinkage to allow for.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.problem import Problem, Section, coefficient_matrices, predictor_slopes
from lvmodels.integrate.choice import posterior_of

_ELEMENTS = 2_000_000  # of draws times observations at a time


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
    matrices = coefficient_matrices(problem.live(), coefficients_at(problem, values))
    posterior, innermost = posterior_of(problem, values), len(problem.levels) - 1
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
