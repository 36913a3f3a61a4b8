"""Modes, and the automatic rule, for densities that are not log-concave."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from random_problems import random_problem
from scipy.special import expit, log_expit, logsumexp
from statsmodels.tools.numdiff import approx_fprime, approx_hess

from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.problem import (
    Level,
    Predictor,
    Problem,
    Section,
    Terms,
    coefficient_matrices,
    predictor_slopes,
)
from lvmodels.core.restrictions import Restrictions
from lvmodels.core.structure import Kind, Parameter, Structure, Variable
from lvmodels.core.weights import unit_weights
from lvmodels.families import Binomial, Poisson
from lvmodels.families.base import Derivatives
from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.quadrature.arranged import ArrangedProblem
from lvmodels.integrate.refine import refine


def inflated(share, at_point, value, first, second):
    """The mixture of a point mass and a density, from the latter's logarithm and derivatives."""
    own = np.log1p(-share) + value
    mixed = np.where(at_point, np.logaddexp(np.log(share), own), own)
    weight = np.exp(own - mixed)
    bend = weight * second + weight * (1 - weight) * first**2
    return Derivatives(mixed, {0: weight * first}, {(0, 0): bend})


@dataclass(frozen=True)
class Guessing(Binomial):
    def derivatives(self, y, trials, eta, order, wrt=None):
        p = expit(eta[0])
        return inflated(0.2, y == 1, log_expit((2 * y - 1) * eta[0]), y - p, -p * (1 - p))


@dataclass(frozen=True)
class ExcessZeros(Poisson):
    def constant(self, y, trials):
        return 0.0

    def derivatives(self, y, trials, eta, order, wrt=None):
        mean = np.exp(np.minimum(eta[0], 100))
        return inflated(0.3, y == 0, y * eta[0] - mean, y - mean, -mean)


@dataclass(frozen=True)
class TwoHumps(Poisson):
    """An equal mixture of normals at ``y`` and ``-y``, whose gradient is zero between them."""

    def derivatives(self, y, trials, eta, order, wrt=None):
        pull = np.tanh(y * eta[0])
        value = np.logaddexp(y * eta[0], -y * eta[0]) - eta[0] ** 2 / 2
        return Derivatives(value, {0: y * pull - eta[0]}, {(0, 0): y**2 * (1 - pull**2) - 1})


def factor_problem(family, y, intercepts, loadings):
    """Subjects' answers ``y`` to items, with loadings of shape (items, factors)."""
    (subjects, items), factors = y.shape, loadings.shape[1]
    values = np.append(np.column_stack([intercepts, loadings]), np.ones(factors))
    first_sd = len(values) - factors
    kinds = [Kind.FIXED, *[Kind.LOADING] * factors] * items + [Kind.SD] * factors
    structure = Structure(
        tuple(Parameter(f"p{number}", kind) for number, kind in enumerate(kinds)),
        Restrictions.solve(np.zeros((0, len(values))), np.zeros(0)),
        tuple(Variable(f"f{number}", 0, first_sd + number) for number in range(factors)),
    )
    own, zeros = np.arange(1 + factors), np.zeros(1 + factors, dtype=int)
    sections = tuple(
        Section(
            family,
            (Predictor(0, np.ones((subjects, 1))),),
            Terms(zeros, item * len(own) + own, own - 1, zeros - 1, zeros + 1.0),
            y[:, item].astype(float),
            np.arange(subjects),
            0,
        )
        for item in range(items)
    )
    problem = Problem(structure, (Level(subjects),), sections)
    return problem, coefficients_at(problem, values)


def steep_guessing(rng, factors):
    loadings = rng.uniform(3, 6, (12, factors))
    intercepts = -4.5 * np.linspace(-1.5, 2, 12)
    eta = intercepts + rng.normal(size=(300, factors)) @ loadings.T
    return Guessing(), rng.random(eta.shape) < 0.2 + 0.8 * expit(eta), intercepts, loadings


def excess_zeros(rng, factors):
    loadings, intercepts = rng.uniform(0.5, 2, (4, factors)), rng.uniform(0.5, 2, 4)
    counts = rng.poisson(np.exp(intercepts + rng.normal(size=(300, factors)) @ loadings.T))
    return ExcessZeros(), counts * (rng.random(counts.shape) > 0.3), intercepts, loadings


def two_humps(rng, factors):
    loadings = rng.uniform(0.5, 2, (3, factors))
    return TwoHumps(), rng.uniform(0, 3, (300, 3)), np.zeros(3), loadings


@pytest.mark.parametrize("factors", [1, 2, 3])
@pytest.mark.parametrize("make", [steep_guessing, excess_zeros, two_humps])
def test_the_search_ends_at_a_local_mode_with_its_curvature(make, factors):
    family, y, intercepts, loadings = model = make(np.random.default_rng(factors), factors)
    problem, coefficients = factor_problem(*model)
    arranged = ArrangedProblem(problem, split="levels")
    (block,), ((normal,),) = (
        arranged.blocks,
        arranged.modes(arranged.tree.matrices(coefficients), 1e-7),
    )

    def gradient_and_curvature(u):
        found = family.derivatives(1.0 * y[block.clusters], None, [intercepts + u @ loadings.T], 2)
        bend = np.einsum("ui,id,ie->ude", found.second[0, 0], loadings, loadings)
        return found.first[0] @ loadings - u, np.eye(factors) - bend

    at_start = gradient_and_curvature(np.zeros((len(y), factors)))[1]
    assert (np.linalg.eigvalsh(at_start)[:, 0] < 0).any()
    gradient, curvature = gradient_and_curvature(normal.mode.T)
    factor = normal.factor.transpose(2, 0, 1)
    assert np.abs(gradient[:, None] @ factor).max() < 1e-6
    assert np.abs(factor.swapaxes(1, 2) @ curvature @ factor - np.eye(factors)).max() < 1e-4


def log_joint(problem, coefficients, u):
    """``u`` holds each dimension's values for the units of its level."""
    homes = problem.structure.dimension_levels
    total = (
        -sum(unit_weights(problem, home) @ own**2 for home, own in zip(homes, u, strict=True)) / 2
    )
    matrices = coefficient_matrices(problem.live(), coefficients)
    for section, matrix in zip(problem.sections, matrices, strict=True):
        eta, *slopes = predictor_slopes(
            section, matrix, slice(None) if section.row is None else section.row
        )[0]
        for home, own, slope in zip(homes, u, slopes, strict=True):
            if home <= section.level:
                eta = eta + slope * own[problem.units(section, home)]
        weight = unit_weights(problem, section.level)[section.unit]
        weight = weight if section.weight is None else weight * section.weight
        total += weight @ section.family.derivatives(section.y, None, [eta], 0).value
    return total


@pytest.mark.parametrize("seed", range(12))
def test_nested_levels_leave_a_saddle_for_a_local_mode(seed):
    problem, values = random_problem(seed, family="poisson")
    sections = tuple(replace(s, family=TwoHumps(), y=4 + s.y) for s in problem.sections)
    problem = replace(problem, sections=sections)
    coefficients = coefficients_at(problem, values * ~problem.structure.of_kind(Kind.FIXED))
    arranged = ArrangedProblem(problem)
    (block,), (normals,) = (
        arranged.blocks,
        arranged.modes(arranged.tree.matrices(coefficients), 1e-7),
    )
    mode = [np.zeros(problem.levels[home].size) for home in problem.structure.dimension_levels]
    for branch, normal in zip(arranged.tree.branches, normals, strict=True):
        for dimension, own in zip(branch.own, normal.mode, strict=True):
            mode[dimension][block.levels[branch.level].units] = own

    edges = np.cumsum([len(own) for own in mode])[:-1]

    def density(u):
        return log_joint(problem, coefficients, np.split(u, edges))

    mode = np.concatenate(mode)
    assert np.abs(approx_fprime(mode, density, 1e-5, centered=True)).max() < 1e-6
    assert np.linalg.eigvalsh(approx_hess(mode, density)).max() < 0


@pytest.mark.parametrize("factors", [1, 2])
@pytest.mark.parametrize("make", [steep_guessing, excess_zeros])
def test_the_automatic_rule_agrees_with_a_dense_grid(make, factors):
    family, y, intercepts, loadings = make(np.random.default_rng(factors), factors)
    # A grid in two dimensions is dear, and cannot resolve the largest counts.
    y = y[y.max(axis=1) < 30][: 300 if factors == 1 else 20]
    problem, coefficients = factor_problem(family, y, intercepts, loadings)
    axis = np.linspace(-7, 7, 701 if factors == 1 else 201)
    u = np.stack(np.meshgrid(*[axis] * factors), axis=-1).reshape(-1, factors)
    prior = -np.square(u).sum(axis=1) / 2
    eta = [intercepts + u @ loadings.T]
    joint = [family.derivatives(1.0 * own, None, eta, 0).value.sum(axis=1) + prior for own in y]
    expected = logsumexp(joint, axis=1) - logsumexp(prior)

    last = refine(
        Integrators(problem, remember=True).general(),
        lambda rule: rule.evaluate(coefficients, 0).cluster_loglike,
        lambda coarse, fine, rule: rule.likely_error(fine - coarse) / 0.01,
    )
    assert last.settled
    assert np.abs(last.result - expected).sum() < 0.01
