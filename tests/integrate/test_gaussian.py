"""The closed form against dense normal densities, long arithmetic and numerical derivatives."""

from dataclasses import replace
from decimal import Decimal, localcontext

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from random_problems import random_problem
from scipy.stats import multivariate_normal

from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.problem import Level, Predictor, Problem, Section, Terms, coefficient_matrices
from lvmodels.core.restrictions import Restrictions
from lvmodels.core.structure import Kind, Parameter, Structure, Variable
from lvmodels.families.gaussian import Gaussian
from lvmodels.integrate.gaussian.integrator import closed_form
from lvmodels.integrate.quadrature.arranged import ArrangedProblem
from lvmodels.integrate.quadrature.integrator import Quadrature

seeds = given(st.integers(0, 2**32 - 1))
seeded = settings(derandomize=True, deadline=None, max_examples=40)


def structure_on(levels):
    return Structure(
        (Parameter("sd", Kind.SD),),
        Restrictions.solve(np.zeros((0, 1)), np.zeros(0)),
        tuple(Variable(f"u{number}", level, sd=0) for number, level in enumerate(levels)),
    )


def section(y, unit, level, design, live, scale=None, offsets=(None, None), **options):
    """``live`` is (columns, 1 + dimensions); every column of ``scale`` gets a coefficient."""
    scale = np.ones((len(design), 1)) if scale is None else scale
    column, slot = np.nonzero(live)
    column = np.append(column, design.shape[1] + np.arange(scale.shape[1]))
    variable = np.append(slot - 1, np.full(scale.shape[1], -1))
    none = np.full(len(column), -1)
    predictors = Predictor(0, design, offsets[0]), Predictor(design.shape[1], scale, offsets[1])
    terms = Terms(column, none, variable, none, np.ones(len(column)))
    return Section(Gaussian(), predictors, terms, y, unit, level, **options)


def irregular_problem(rng, weights=True, size=4):
    """Any depth; unsorted, childless and unanswered units; repeated or continuous designs."""

    def weight(count):
        return rng.uniform(0.3, 3, count) if weights and rng.random() < 0.4 else None

    levels = []
    for depth in range(rng.integers(1, 5)):
        count = rng.integers(1, size * (depth + 1) + 1)
        parent = rng.integers(levels[-1].size, size=count) if depth else None
        levels.append(
            Level(count, {len(levels) - 1: parent} if levels else {}, weight(count), weight(count))
        )
    dimensions = rng.integers(len(levels), size=rng.integers(0, 5))
    sections = []
    for _ in range(rng.integers(1, 4)):
        level = rng.integers(len(levels))
        units = levels[level].size
        if rng.random() < 0.5:
            unit = np.flatnonzero((rng.random(units) < 0.8) | (np.arange(units) == 0))
        else:
            unit = (units * rng.random(rng.integers(1, 12 * units)) ** 3).astype(int)
        row = rng.integers(3, size=len(unit)) if rng.random() < 0.5 else None
        rows = len(unit) if row is None else 3
        design = rng.normal(size=(rows, rng.integers(0, 4)))
        live = rng.random((design.shape[1], 1 + len(dimensions))) < 0.5
        live[:, 1:] &= dimensions <= level
        scale = rng.normal(size=(rows, rng.integers(0, 3)))
        if rng.random() < 0.5:
            scale[:] = scale[0]
        offsets = [rng.normal(size=rows) / 2 if rng.random() < 0.3 else None for _ in range(2)]
        y, options = rng.normal(size=len(unit)), {"row": row, "sampling": weight(len(unit))}
        sections.append(section(y, unit, level, design, live, scale, offsets, **options))
    return Problem(structure_on(dimensions), tuple(levels), tuple(sections))


def wide_problem(rng, subjects, items, factors, schools=0, missing=0.0):
    """Items with a covariate and weighted subjects, who may sit in schools with a factor."""
    levels = [Level(schools)] if schools else []
    parent = rng.integers(schools, size=subjects) if schools else None
    levels.append(
        Level(subjects, {0: parent} if schools else {}, sampling=rng.uniform(0.5, 2, subjects))
    )
    dimensions = [len(levels) - 1] * factors + [0] * bool(schools)
    design = np.column_stack([np.ones(subjects), rng.normal(size=subjects)])
    live = np.ones((2, 1 + len(dimensions)), dtype=bool)
    live[1, 1:] = False
    sections = []
    for _ in range(items):
        unit = np.flatnonzero(rng.random(subjects) >= missing)
        y = rng.normal(size=len(unit))
        sections.append(section(y, unit, len(levels) - 1, design, live, row=unit))
    return Problem(structure_on(dimensions), tuple(levels), tuple(sections))


def random_coefficients(rng, problem):
    return rng.normal(size=sum(mask.sum() for mask in problem.live())) / 2


def observations(problem, coefficients, number=lambda array: array):
    """Each one's level, unit, weight, log sigma, and what multiplies [1, *u] in mean - y."""
    live = problem.live()
    numbers = coefficient_matrices(live, 1 + np.arange(len(coefficients)))
    for part, index in zip(problem.sections, numbers, strict=True):
        matrix = np.append(number(np.zeros(1)), coefficients)[index.astype(int)]
        row = slice(None) if part.row is None else part.row
        etas = []
        for predictor in part.predictors:
            eta = number(predictor.design) @ matrix[predictor.columns]
            if predictor.offset is not None:
                eta[:, 0] += number(predictor.offset)
            etas.append(eta[row])
        etas[0][:, 0] -= number(part.y)
        weights = number(np.ones(len(part.y)) if part.weight is None else part.weight)
        for rest in zip(part.unit, weights, etas[1][:, 0], etas[0], strict=True):
            yield part.level, *rest


def dense_loglike(problem, coefficients):
    """One normal density for all of an unweighted problem's responses."""
    levels, units, _, log_sigmas, rows = zip(*observations(problem, coefficients), strict=True)
    rows = np.array(rows)
    cov = np.diag(np.exp(2 * np.array(log_sigmas)))
    for loading, outer in zip(rows.T[1:], problem.structure.dimension_levels, strict=True):
        owner = np.array(
            [
                problem.ancestors(u, level, min(level, outer))
                for u, level in zip(units, levels, strict=True)
            ]
        )
        cov += np.outer(loading, loading) * (owner[:, None] == owner)
    return multivariate_normal.logpdf(rows[:, 0], cov=cov)


decimals = np.vectorize(Decimal, otypes=[object])


def long_loglikes(problem, coefficients):
    """Each cluster's log-likelihood, by completing squares unit by unit in 28 or more digits."""
    dimension_levels = problem.structure.dimension_levels
    width = 1 + len(dimension_levels)
    forms = [decimals(np.zeros((level.size, width, width))) for level in problem.levels]
    precisions, constant = {}, Decimal(np.log(2 * np.pi))
    for level, unit, weight, log_sigma, row in observations(problem, coefficients, decimals):
        if log_sigma not in precisions:
            precisions[log_sigma] = Decimal(-2 * log_sigma).exp()
        forms[level][unit] += np.outer(row, row * weight * precisions[log_sigma])
        forms[level][unit, 0, 0] += weight * (2 * log_sigma + constant)
    for depth, level in reversed(list(enumerate(problem.levels))):
        for unit, form in enumerate(forms[depth]):
            for i in 1 + np.flatnonzero(dimension_levels == depth):
                pivot = form[i, i] + 1
                form -= np.outer(form[i], form[i]) / pivot
                form[0, 0] += pivot.ln()
            if depth:
                weight = 1 if level.weight is None else Decimal(level.weight[unit])
                forms[depth - 1][level.parent[unit]] += form * weight
    return forms[0][:, 0, 0] / -2


def top_weights(problem):
    top = problem.levels[0]
    return np.ones(top.size) if top.weight is None else top.weight


def assert_same_totals(first, second, tolerance=1e-9):
    assert_allclose(first.loglike, second.loglike, rtol=tolerance)
    for name in "score", "hessian":
        expected = getattr(second, name)
        slack = tolerance * np.abs(expected).max(initial=1)
        assert_allclose(getattr(first, name), expected, atol=slack, rtol=0)


@seeded
@seeds
def test_loglike_is_the_dense_normal_density(seed):
    rng = np.random.default_rng(seed)
    problem = irregular_problem(rng, weights=False)
    point = random_coefficients(rng, problem)
    loglike = closed_form(problem).evaluate(point, 0).loglike
    assert_allclose(loglike, dense_loglike(problem, point), rtol=1e-8)


def test_twenty_dimensions():
    rng = np.random.default_rng(0)
    problem = wide_problem(rng, 8, 25, 20, missing=0.2)
    problem = replace(problem, levels=(Level(8),))
    point = random_coefficients(rng, problem)
    rule, step = closed_form(problem), 1e-6 * random_coefficients(rng, problem)
    at, up, down = (rule.evaluate(point + sign * step, 2) for sign in (0, 1, -1))
    assert_allclose(at.loglike, dense_loglike(problem, point), rtol=1e-10)
    assert_allclose(at.score @ step, (up.loglike - down.loglike) / 2, rtol=1e-6)
    assert_allclose(at.hessian @ step, (up.score - down.score) / 2, atol=1e-12)


@seeded
@seeds
def test_weights_multiply_loglikes_inside_the_integral_above(seed):
    rng = np.random.default_rng(seed)
    problem = irregular_problem(rng)
    point = random_coefficients(rng, problem)
    at = closed_form(problem).evaluate(point, 0, by_cluster=True)
    expected = long_loglikes(problem, decimals(point)).astype(float)
    assert_allclose(at.cluster_loglike, expected, rtol=1e-10, atol=1e-12)
    assert_allclose(at.loglike, expected @ top_weights(problem), rtol=1e-10)


@seeded
@seeds
def test_derivatives_are_the_numerical_ones(seed):
    rng = np.random.default_rng(seed)
    problem = irregular_problem(rng)
    point, direction = random_coefficients(rng, problem), random_coefficients(rng, problem)
    rule = closed_form(problem)
    at, up, down = (rule.evaluate(point + h * direction, 2, True) for h in (0, 1e-5, -1e-5))
    for analytic, name in (at.cluster_scores, "cluster_loglike"), (at.hessian, "score"):
        numerical = (getattr(up, name) - getattr(down, name)) / 2e-5
        assert_allclose(analytic @ direction, numerical, atol=1e-6 * abs(numerical).max(initial=1))
    assert_allclose(top_weights(problem) @ at.cluster_scores, at.score, rtol=1e-9, atol=1e-9)
    assert_allclose(rule.evaluate(point, 1).score, at.score, rtol=1e-9, atol=1e-9)


@settings(seeded, max_examples=20)
@seeds
def test_agrees_with_adaptive_quadrature(seed):
    problem, values = random_problem(seed, family="gaussian")
    point = coefficients_at(problem, values)
    general = Quadrature.uniform(ArrangedProblem(problem), "adaptive", 5, False).evaluate(
        point, 2, True
    )
    exact = closed_form(problem).evaluate(point, 2, True)
    assert_same_totals(exact, general, 1e-7)
    assert_allclose(exact.cluster_loglike, general.cluster_loglike, atol=1e-7)
    assert_allclose(exact.cluster_scores, general.cluster_scores, atol=1e-7)


@settings(seeded, max_examples=100)
@seeds
def test_statistics_in_small_blocks_agree_with_the_rows(seed):
    rng = np.random.default_rng(seed)
    problem = irregular_problem(rng, size=15)
    point = random_coefficients(rng, problem)
    expected = closed_form(problem).evaluate(point, 2, by_cluster=True)
    rule = closed_form(problem, few_observations=0, batch_size=14 + 200 * (seed % 2))
    assert_same_totals(rule.evaluate(point, 2), expected)
    scores = rule.evaluate(point, 1, by_cluster=True).cluster_scores
    assert_allclose(scores, expected.cluster_scores, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("schools", [0, 5])
@pytest.mark.parametrize("missing", [0, 0.1])
def test_pooled_subjects_agree_with_the_rows(schools, missing):
    rng = np.random.default_rng(1)
    problem = wide_problem(rng, 2000, 5, 2, schools, missing)
    point, rule = random_coefficients(rng, problem), closed_form(problem)
    assert_same_totals(rule.evaluate(point, 2), rule.evaluate(point, 2, by_cluster=True))


def test_a_pass_over_complete_wide_data_does_not_grow_with_subjects():
    rng = np.random.default_rng(2)
    small, large = (closed_form(wide_problem(rng, count, 6, 2)) for count in (500, 5000))
    assert small.work == large.work


def nested_slopes(rng, sigma, rows, mean=0.0, units=1.0, sd=1.0):
    """Intercepts for 2 schools, intercepts and slopes for their 4 classes; and the truth."""
    levels = Level(2), Level(4, {0: np.arange(4) % 2})
    unit = np.arange(4).repeat([rows, 1, 2, 7])
    design = np.column_stack([np.ones(len(unit)), rng.normal(size=len(unit))])
    matrix = np.array([[mean, 0.8, sd, 0], [2, 0, 0.3, 0.5 * sd]])
    u = np.column_stack([np.ones(4), rng.normal(size=2)[levels[1].parent], rng.normal(size=(4, 2))])
    y = np.sum(design @ matrix * u[unit], axis=1) + sigma * rng.normal(size=len(unit))
    live = np.array([[1, 1, 1, 0], [1, 0, 1, 1]], dtype=bool)
    problem = Problem(structure_on([0, 1, 1]), levels, (section(y * units, unit, 1, design, live),))
    return problem, np.append(matrix[live] * units, np.log(sigma * units))


def heywood(rng, sigma):
    """Two factors, of which the first item measures a combination almost without error."""
    matrix = rng.uniform(0.5, 1, (4, 3))
    sigmas = np.array([sigma, 1, 1, 1])
    y = np.column_stack([np.ones(30), rng.normal(size=(30, 2))]) @ matrix.T
    y += sigmas * rng.normal(size=y.shape)
    live = np.ones((1, 3), dtype=bool)
    sections = tuple(section(item, np.arange(30), 0, np.ones((30, 1)), live) for item in y.T)
    point = np.column_stack([matrix, np.log(sigmas)]).ravel()
    return Problem(structure_on([0, 0]), (Level(30),), sections), point


# The Hessian subtracts terms as large as rows / sigma**2, and so loses that many of its 16 digits.
@pytest.mark.parametrize(
    ("make", "options", "hessian_error"),
    [
        (nested_slopes, {"sigma": 1e-4, "rows": 5000}, 1e-4),
        (nested_slopes, {"sigma": 1, "rows": 1500, "mean": 1e9}, 1e-7),
        (nested_slopes, {"sigma": 1, "rows": 20, "units": 1e-12}, 1e-12),
        (nested_slopes, {"sigma": 1, "rows": 20, "sd": 0}, 1e-12),
        (heywood, {"sigma": 1e-4}, 1e-7),
        (heywood, {"sigma": 1e-7}, 1e-2),
    ],
)
def test_extremes_against_long_arithmetic(make, options, hessian_error):
    rng = np.random.default_rng(3)
    problem, point = make(rng, **options)
    direction = rng.normal(size=len(point))
    direction[:-1] *= options.get("units", 1)
    # What rounding the responses' last digit does to a sum of standardised residuals.
    y = problem.sections[0].y / options.get("units", 1)
    rounding = 10 * np.sqrt(len(y)) * np.spacing(abs(y).max()) / options["sigma"]
    with localcontext(prec=60):
        h = Decimal("1e-12")
        middle, up, down = (
            long_loglikes(problem, decimals(point) + sign * h * decimals(direction)).sum()
            for sign in (0, 1, -1)
        )
        slope, curvature = (up - down) / (2 * h), (up - 2 * middle + down) / h**2
    for by_cluster in False, True:
        at = closed_form(problem).evaluate(point, 2, by_cluster)
        assert_allclose(at.loglike, float(middle), atol=1e-9 + rounding, rtol=0)
        assert_allclose(at.score @ direction, float(slope), atol=1e-9 + rounding, rtol=0)
        assert_allclose(direction @ at.hessian @ direction, float(curvature), rtol=hessian_error)


@pytest.mark.parametrize("log_sigma", [-800.0, np.nan])
def test_impossible_coefficients_give_no_exception(log_sigma):
    problem, point = nested_slopes(np.random.default_rng(4), 1, 20)
    point[-1] = log_sigma
    assert not np.isfinite(closed_form(problem).evaluate(point, 2, True).loglike)


def test_a_latent_variable_in_the_scale_has_no_closed_form():
    problem, _ = nested_slopes(np.random.default_rng(5), 1, 20)
    (part,) = problem.sections
    terms = part.terms._replace(variable=np.append(part.terms.variable[:-1], 0))
    assert closed_form(replace(problem, sections=(replace(part, terms=terms),))) is None


def test_other_families_have_no_closed_form():
    assert closed_form(random_problem(0, family="poisson")[0]) is None


def test_a_result_does_not_depend_on_the_calls_before_it():
    rng = np.random.default_rng(3)
    design = np.column_stack([np.ones(30), rng.normal(size=30)])
    rows = section(rng.normal(size=30), np.arange(30) // 5, 0, design, np.ones((2, 2), bool))
    problem = Problem(structure_on([0]), (Level(6),), (rows,))
    points, effects = rng.normal(size=(2, 5)), np.eye(5)[[[0, 2], [2, 0]]].swapaxes(1, 2)
    used = closed_form(problem)
    for point, columns in zip(points[[0, 0, 1, 0]], effects[[0, 1, 1, 1]], strict=True):
        found = used.fixed_information(point, columns), used.evaluate(point, 2)
        assert_allclose(
            found[0].value, closed_form(problem).fixed_information(point, columns).value
        )
        assert_allclose(found[1].hessian, closed_form(problem).evaluate(point, 2).hessian)
