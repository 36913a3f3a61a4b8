"""The shared grid against a slow, obvious integrator and numerical derivatives."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_problems import random_problem
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from lvmodels import families
from lvmodels.core.parameterisation import printed_parameterisation
from lvmodels.core.prepare import prepare
from lvmodels.core.problem import (
    Level,
    Predictor,
    Problem,
    Section,
    Terms,
    active_predictors,
    coefficient_matrices,
)
from lvmodels.core.restrictions import Restrictions
from lvmodels.core.structure import Arrow, Kind, Parameter, Structure, Variable
from lvmodels.estimate.objective import Objective
from lvmodels.integrate.grid.derivatives import QUICK
from lvmodels.integrate.grid.integrator import shared_grid
from lvmodels.integrate.grid.rule import TrapezoidRule
from lvmodels.integrate.quadrature.arranged import ArrangedProblem
from lvmodels.integrate.quadrature.integrator import Quadrature
from lvmodels.integrate.quadrature.posterior import QuadraturePosterior
from lvmodels.parallel import threads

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
        tuple(Arrow(a, b, number) for number, (a, b) in enumerate(pairs, factors)),
    )
    level = Level(clusters, sampling=rng.uniform(0.5, 3, clusters) if untidy else None)
    coefficients.append(correlation + (1 - correlation) * rng.uniform(-0.1, 0.1, len(pairs)))
    return Problem(structure, (level,), tuple(sections)), np.concatenate(coefficients)


def grid_with(problem, rule):
    """This rule, however it compares in cost with adaptive quadrature."""
    return replace(shared_grid(problem, share=np.inf), rule=rule)


def slow_joint(problem, coefficients, points, weights=None):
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
    return joint


def correlation_matrix(problem, coefficients):
    matrix = np.eye(len(problem.structure.variables))
    for link, value in zip(problem.structure.correlations[::-1], coefficients[::-1], strict=False):
        matrix[link.target, link.source] = matrix[link.source, link.target] = value
    return matrix


def product_points(nodes, dimensions):
    return np.array(list(itertools.product(nodes, repeat=dimensions)))


def slope_along(function, point, direction, step=1e-5):
    return (function(point + step * direction) - function(point - step * direction)) / (2 * step)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 10**6),
    kinds=st.lists(st.sampled_from(list(ITEMS)), min_size=4, max_size=7),
    factors=st.integers(1, 4),
    untidy=st.booleans(),
)
def test_random_models_against_the_same_sum_and_its_derivatives(seed, kinds, factors, untidy):
    problem, point = item_model(seed, kinds, factors, 40, answered=0.8, untidy=untidy)
    grid = grid_with(problem, TrapezoidRule(0.9, 2.7))
    found = grid.evaluate(point, 2, by_cluster=True)
    slow = logsumexp(slow_joint(problem, point, product_points(grid.rule.nodes, factors)), axis=1)
    weights = problem.levels[0].weight if untidy else np.ones(40)
    assert found.cluster_loglike == pytest.approx(slow, abs=1e-10)
    assert found.loglike == pytest.approx(weights @ slow)
    assert found.score == pytest.approx(weights @ found.cluster_scores, abs=1e-9)
    direction = np.random.default_rng(seed).normal(size=len(point))
    slopes = slope_along(lambda c: grid.evaluate(c, 0).cluster_loglike, point, direction)
    assert found.cluster_scores @ direction == pytest.approx(slopes, abs=1e-5)
    bend = slope_along(lambda c: grid.evaluate(c, 1).score, point, direction)
    assert found.hessian @ direction == pytest.approx(bend, abs=1e-4 * np.abs(bend).max())


@pytest.mark.parametrize(
    "model",
    [
        {"kinds": ["logit"] * 30, "slope": 1.5},
        {"kinds": ["logit"] * 30, "slope": 1.5, "answered": 0.98},
        {"kinds": ["poisson", "multinomial", "logit"] * 3},
        {"kinds": ["logit"] * 100, "slope": 1.5, "answered": 0.2},
        {"kinds": ["probit"] * 8, "slope": 2.5},
        {"kinds": ["logit"] * 8, "slope": 0.6},
        {"kinds": ["probit", "negbin", "cloglog"] * 4, "untidy": True},
        {"kinds": ["probit"] * 16, "factors": 2, "correlation": 0.85},
        {"kinds": ["logit"] * 18, "factors": 3, "slope": 1.5, "answered": 0.9},
    ],
)
def test_shortcuts_on_large_data_keep_standard_errors(model):
    problem, point = item_model(1, clusters=5000, **model)
    grid = grid_with(
        problem, TrapezoidRule(0.5, 4) if "factors" in model else TrapezoidRule(0.15, 4.5)
    )
    assert grid.precision is QUICK
    found = grid.evaluate(point, 2)
    rng = np.random.default_rng(0)
    inverse = np.linalg.inv(found.hessian)
    # The directions of least information suffer most from an error in the Hessian.
    weakest = np.linalg.eigh(found.hessian)[1][:, -2:].T
    for direction in [*weakest, *inverse[rng.choice(len(point), 3)]]:
        direction = direction / np.linalg.norm(direction)
        bend = slope_along(lambda c: grid.evaluate(c, 1).score, point, direction)
        assert direction @ found.hessian @ direction == pytest.approx(direction @ bend, rel=2e-3)


def test_a_rough_rule_is_near_enough_to_step_with_and_keeps_rare_responses():
    problem, point = item_model(2, ["logit"] * 12, clusters=20_000, slope=1.5)
    first = problem.sections[0]
    rare = replace(first, y=first.y[:40], unit=first.unit[:40], row=first.row[:40])
    grid = shared_grid(replace(problem, sections=(rare, *problem.sections[1:])))
    exact, rough = grid.evaluate(point, 2), grid.rough().evaluate(point, 2)
    assert grid.data.sample is not None
    assert rough.loglike == pytest.approx(exact.loglike, abs=0.05)
    assert rough.score == pytest.approx(exact.score, abs=0.01)
    ratios = np.linalg.eigvals(np.linalg.solve(exact.hessian, rough.hessian))
    assert np.abs(ratios - 1).max() < 0.4


@pytest.mark.parametrize("factors", [1, 2, 3])
def test_refining_reaches_the_integral_and_the_posterior_moments(factors):
    problem, point = item_model(3, ["logit", "ordinal"] * 3, factors, 12, correlation=0.6)
    nodes, weights = np.polynomial.hermite_e.hermegauss(30)
    u, weights = product_points(nodes, factors), product_points(weights, factors).prod(axis=1)
    points = u @ np.linalg.cholesky(correlation_matrix(problem, point)).T
    joint = slow_joint(problem, point, points, weights)
    grid = grid_with(problem, TrapezoidRule(0.6, 4.2).finer(factors).finer(factors).finer(factors))
    expected = logsumexp(joint, axis=1)
    assert grid.evaluate(point, 0).cluster_loglike == pytest.approx(expected, abs=1e-6)
    posterior = np.exp(joint - expected[:, None])
    mean, cov = grid.moments(point)
    assert mean == pytest.approx(posterior @ u, abs=1e-5)
    second = np.einsum("nq,qa,qb->nab", posterior, u, u)
    assert cov + mean[:, :, None] * mean[:, None] == pytest.approx(second, abs=1e-4)


def test_thousands_of_responses_in_a_cluster_do_not_underflow():
    problem, point = item_model(4, ["logit"] * 4, factors=2, clusters=20)
    sections = tuple(replace(s, frequency=np.full(20, 1500.0)) for s in problem.sections)
    problem = replace(problem, sections=sections)
    grid = grid_with(problem, TrapezoidRule(0.1, 5))
    found = grid.evaluate(point, 2)
    slow = logsumexp(slow_joint(problem, point, product_points(grid.rule.nodes, 2)), axis=1)
    assert slow.min() < -1000
    assert found.cluster_loglike == pytest.approx(slow)
    assert np.isfinite(found.hessian).all()


def test_a_correlation_too_strong_for_a_rule_is_left_to_a_finer_one():
    problem, point = item_model(5, ["ordinal"] * 8, factors=2, clusters=300)
    grid = shared_grid(problem)
    point[-1] = 0.99
    assert np.isnan(grid.evaluate(point, 2).loglike)
    assert grid.moments(point) is None
    values = []
    while grid := grid.finer():
        values.append(grid.evaluate(point, 0).loglike)
    assert values[-1] == pytest.approx(values[-2], abs=1e-3)


@pytest.mark.parametrize(
    "place, value", [(-1, 1.0), (-1, -1.5), (0, np.inf), (1, np.nan), (2, 9.0)]
)
def test_impossible_coefficients_give_no_finite_likelihood(place, value):
    problem, point = item_model(6, ["ordinal"] * 6, factors=2, clusters=100)
    point[place] = value  # the last case crosses two cuts
    assert not np.isfinite(shared_grid(problem).evaluate(point, 2, by_cluster=True).loglike)


def test_a_grid_hands_over_when_it_is_finest_or_hopeless():
    problem, _ = item_model(9, ["probit"] * 6, clusters=100)
    general = Quadrature.uniform(ArrangedProblem(problem), "auto", 2)
    grid = shared_grid(problem, lambda: general)
    assert grid.fallback() is general and grid.fallback(excess=1e3) is general
    assert grid.fallback(excess=2) is None
    while finer := grid.finer_grid():
        assert grid.finer().rule == finer.rule
        grid = finer
    assert grid.finer() is general


def test_results_do_not_depend_on_threads():
    problem, point = item_model(7, ["probit"] * 10, clusters=10_000)
    grid, found = shared_grid(problem), []
    for count in 1, 2:
        with threads(count):
            found.append(grid.evaluate(point, 2))
    assert np.array_equal(found[0].hessian, found[1].hessian)


def test_other_structures_are_declined():
    problem, _ = item_model(8, ["logit"] * 6, factors=2, clusters=2000)
    first, *others = problem.sections
    assert shared_grid(problem) is not None
    covariate = Predictor(0, np.random.default_rng(0).normal(size=(2000, 1)))
    none = np.full(3, -1)
    both = Terms(np.zeros(3, dtype=int), none, np.array([-1, 0, 1]), none, np.ones(3))
    for section in replace(first, predictors=(covariate,), row=None), replace(first, terms=both):
        assert shared_grid(replace(problem, sections=(section, *others))) is None
    nested = *problem.levels, Level(2000, {0: np.arange(2000)})
    assert shared_grid(replace(problem, levels=nested)) is None
    assert shared_grid(item_model(8, ["logit"] * 10, factors=5)[0]) is None


def suitable_problems(count):
    """The first random problems that suit the grid, of each number of factors."""
    found = {1: [], 2: [], 3: []}
    for seed in range(1500):
        problem, values = random_problem(seed)
        own = found[len(problem.structure.variables)]
        if len(own) < count and len(problem.levels) == 1 and shared_grid(problem):
            own.append((problem, values))
    return sum(found.values(), [])


def test_the_general_path_gives_the_same_derivatives_by_parameter_and_the_same_moments():
    for problem, values in suitable_problems(12):
        prepared = prepare(problem)
        parameterisation = printed_parameterisation(problem.structure)
        objective = Objective(prepared, parameterisation, values, scaled=False)
        rules = (
            grid_with(prepared.problem, TrapezoidRule(0.2, 6.4)),
            Quadrature.uniform(ArrangedProblem(prepared.problem), "adaptive", 21),
        )
        fast, general = (
            objective.at(rule, np.zeros(parameterisation.size), 2, True) for rule in rules
        )
        for part in "cluster_loglike", "score", "information", "cluster_scores":
            assert getattr(fast, part) == pytest.approx(getattr(general, part), abs=1e-4)
        fast = shared_grid(prepared.problem, share=np.inf).posterior(values).moments()[0]
        general = QuadraturePosterior(prepared.problem, values).moments()[0]
        assert fast.mean == pytest.approx(general.mean, abs=2e-3)
        assert fast.cov == pytest.approx(general.cov, abs=2e-3)
