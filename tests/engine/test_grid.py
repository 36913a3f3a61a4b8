"""The shared grid against a slow, obvious integrator and numerical derivatives."""

import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from lvmodels import families
from lvmodels.engine.active import active_predictors
from lvmodels.engine.grid import shared_grid
from lvmodels.engine.grid.integrator import Rule
from lvmodels.engine.problem import Level, Predictor, Problem, Section, Terms, coefficient_matrices
from lvmodels.engine.restrictions import Restrictions
from lvmodels.engine.structure import Kind, Link, Parameter, Structure, Variable
from lvmodels.engine.threads import threads

# Each family with its predictors' intercepts, and how many of them load on the factor
ITEMS = {
    "logit": (families.Binomial("logit"), [0.0], 1),
    "probit": (families.Binomial("probit"), [0.0], 1),
    "cloglog": (families.Binomial("cloglog"), [0.0], 1),
    "ordinal": (families.Ordinal(link="logit", categories=4), [0.0, -1.5, 0.0, 1.5], 1),
    "multinomial": (families.Multinomial(3), [0.0, 0.0], 2),
    "poisson": (families.Poisson(), [-0.5], 1),
    "negbin": (families.NegativeBinomial(), [-0.5, -0.5], 1),
}


def item_model(
    seed, kinds, factors=1, clusters=30, correlation=0.4, slope=1.0, answered=1.0, untidy=False
):
    """A problem with one section for each item, and the coefficients its data were drawn from.

    ``untidy`` adds a covariate, offsets, trials, repeated cells and weights.
    """
    rng = np.random.default_rng(seed)
    pairs = list(itertools.combinations(range(factors), 2))
    matrix = np.full((factors, factors), correlation) + (1 - correlation) * np.eye(factors)
    u = rng.multivariate_normal(np.zeros(factors), matrix, clusters)
    sections, coefficients = [], []
    for number, kind in enumerate(kinds):
        family, intercepts, loaded = ITEMS[kind]
        factor = number % factors
        unit = np.flatnonzero((rng.random(clusters) < answered) | (np.arange(clusters) == 0))
        design, offset, trials, frequency = np.ones((1, 1)), None, None, None
        if untidy:
            unit = rng.choice(clusters, clusters)
            design, offset = np.array([[1.0, 0.0], [1.0, 0.5]]), np.array([0.1, -0.1])
            if number % 2:
                frequency = rng.uniform(0.5, 2, len(unit))
            if family.name == "binomial":
                trials = rng.integers(1, 3, len(unit)).astype(float)
        row, width = rng.integers(len(design), size=len(unit)), design.shape[1]
        c = rng.uniform(-0.3, 0.3, (len(intercepts), width, 2))
        c[:, 0, 0] += intercepts
        c[:loaded, 0, 1] += 1
        c[..., 1] *= slope / (2 if kind in ("poisson", "negbin") else 1)
        c[loaded:, :, 1] = 0
        shift = 0 if offset is None else offset[row]
        eta = [
            design[row] @ a + design[row] @ b * u[unit, factor] + shift for a, b in c.swapaxes(1, 2)
        ]
        y = family.draw(eta, trials, rng).astype(float)
        size = len(intercepts) * width
        column = np.r_[:size, : loaded * width]
        variable = np.repeat([-1, factor], [size, loaded * width])
        none = np.full(len(column), -1)
        sections.append(
            Section(
                family,
                tuple(Predictor(k * width, design, offset) for k in range(len(intercepts))),
                Terms(column, none, variable, none, np.ones(len(column))),
                *(y, unit, 0, row, trials, frequency),
            )
        )
        coefficients += [c[:loaded].ravel(), c[loaded:, :, 0].ravel()]
    parameter_kinds = [Kind.SD] * factors + [Kind.CORR] * len(pairs)
    structure = Structure(
        tuple(Parameter(str(number), kind) for number, kind in enumerate(parameter_kinds)),
        Restrictions.solve(np.zeros((0, len(parameter_kinds))), np.zeros(0)),
        tuple(Variable(f"F{number}", 0, sd=number) for number in range(factors)),
        tuple(Link(a, b, number) for number, (a, b) in enumerate(pairs, factors)),
    )
    level = Level(clusters, sampling=rng.uniform(0.5, 3, clusters) if untidy else None)
    coefficients.append(correlation + (1 - correlation) * rng.uniform(-0.1, 0.1, len(pairs)))
    return Problem(structure, (level,), tuple(sections)), np.concatenate(coefficients)


def grid_with(problem, rule):
    """This rule, however it compares in cost with adaptive quadrature."""
    with mock.patch("lvmodels.engine.grid.choice.affordable", return_value=True):
        return replace(shared_grid(problem), rule=rule)


def slow_loglikes(problem, coefficients, points, weights=None):
    """Every observation at every point. The default weights are the normal density's."""
    if weights is None:
        weights = multivariate_normal(cov=correlation_matrix(problem, coefficients)).pdf(points)
    joint = np.tile(np.log(weights / weights.sum()), (problem.levels[0].size, 1))
    basis = np.column_stack([np.ones(len(points)), points]).T
    matrices = coefficient_matrices(problem.live(on_factors=True), coefficients)
    for section, matrix in zip(problem.sections, matrices, strict=True):
        predictors, row = active_predictors(section)
        eta = [
            p.design[row] @ matrix[p.columns] @ basis
            + (0 if p.offset is None else p.offset[row, None])
            for p in predictors
        ]
        y, trials = section.y[:, None], None if section.trials is None else section.trials[:, None]
        log = section.family.derivatives(y, trials, eta, 0).value
        log += section.family.constant(y, trials)
        np.add.at(
            joint, section.unit, log * (1 if section.weight is None else section.weight[:, None])
        )
    return logsumexp(joint, axis=1)


def correlation_matrix(problem, coefficients):
    matrix = np.eye(len(problem.structure.variables))
    for link, value in zip(problem.structure.correlations[::-1], coefficients[::-1], strict=False):
        matrix[link.target, link.source] = matrix[link.source, link.target] = value
    return matrix


def product_points(nodes, dimensions):
    return np.array(list(itertools.product(nodes, repeat=dimensions)))


def slope_along(function, point, direction, step=1e-5):
    return (function(point + step * direction) - function(point - step * direction)) / (2 * step)


def standard_errors(hessian):
    return np.sqrt(np.diag(np.linalg.inv(-hessian)))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 10**6),
    kinds=st.lists(st.sampled_from(list(ITEMS)), min_size=4, max_size=7),
    factors=st.integers(1, 4),
    untidy=st.booleans(),
)
def test_random_models_against_the_same_sum_and_its_derivatives(seed, kinds, factors, untidy):
    problem, point = item_model(seed, kinds, factors, 40, answered=0.8, untidy=untidy)
    grid = grid_with(problem, Rule(0.9, 2.7))
    found = grid.evaluate(point, 2, by_cluster=True)
    slow = slow_loglikes(problem, point, product_points(grid.rule.nodes, factors))
    weights = problem.levels[0].weight if untidy else np.ones(40)
    assert found.cluster_loglike == pytest.approx(slow, abs=1e-10)
    assert found.loglike == pytest.approx(weights @ slow)
    assert found.score == pytest.approx(weights @ found.cluster_scores, abs=1e-9)
    direction = np.random.default_rng(seed).normal(size=len(point))
    slopes = slope_along(lambda c: grid.evaluate(c, 0).cluster_loglike, point, direction)
    assert found.cluster_scores @ direction == pytest.approx(slopes, abs=1e-5)
    bend = slope_along(lambda c: grid.evaluate(c, 1).score, point, direction)
    assert found.hessian @ direction == pytest.approx(bend, abs=1e-4 * np.abs(bend).max())
