import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import softmax
from sketches import ALL, SKETCHES, feasible_values, fix, sketch, tie

from lvmodels.core.canonical import canonical_matrix
from lvmodels.core.coefficients import CoefficientMap, coefficients_at, latent_map
from lvmodels.core.parameterisation import (
    k_params,
    optimiser_parameterisation,
    printed_parameterisation,
)
from lvmodels.core.problem import coefficient_matrices
from lvmodels.core.structure import Kind

every_sketch = pytest.mark.parametrize("problem", SKETCHES.values(), ids=SKETCHES)
seeded = settings(derandomize=True, deadline=None, max_examples=2)
seeds = st.integers(0, 10**6)


def along(function, theta, direction):
    return (function(theta + 1e-6 * direction) - function(theta - 1e-6 * direction)) / 2e-6


def near_a_point(problem, seed):
    rng = np.random.default_rng(seed)
    values = feasible_values(problem.structure, rng)
    parameterisation = optimiser_parameterisation(problem, values)
    theta = parameterisation.point(values) + 0.01 * rng.normal(size=parameterisation.size)
    if parameterisation.barrier(theta) is None:
        theta = rng.normal(size=parameterisation.size)
    return rng, parameterisation, theta


def moments(problem, coefficients, on_factors=False):
    """What the likelihood depends on: all but the choice of a root of the covariance."""
    structure = problem.structure
    stacked = np.vstack(coefficient_matrices(problem.live(on_factors), coefficients))
    normal = sum(variable.sd >= 0 for variable in structure.variables)
    corr = np.eye(normal)
    if on_factors:
        for link, value in zip(structure.correlations[::-1], coefficients[::-1], strict=False):
            corr[link.target, link.source] = corr[link.source, link.target] = value
    root = stacked[:, 1 : 1 + normal]
    return np.column_stack([stacked[:, 0], root @ corr @ root.T, stacked[:, 1 + normal :]])


def obvious_moments(problem, values):
    structure = problem.structure
    count, classes = len(structure.variables), sum(m.classes for m in structure.mixtures)
    corr, paths, gamma = np.eye(count), np.zeros((count, count)), np.zeros(count)
    sds, by_class = np.zeros(count), np.zeros((count, classes))
    for target, source, parameter in structure.correlations:
        corr[target, source] = corr[source, target] = values[parameter]
    for target, source, parameter in structure.paths:
        paths[target, source] = values[parameter]
    for target, _, parameter in structure.regressions:
        gamma[target] = values[parameter]
    for number, variable in enumerate(structure.variables):
        if variable.sd >= 0:
            sds[number] = values[variable.sd]
        elif variable.locations:
            by_class[number] = values[list(variable.locations)]
        else:
            by_class[number, variable.indicator] = 1
    total = np.linalg.inv(np.eye(count) - paths)
    constant, effects = (
        np.zeros(3 * len(problem.sections)),
        np.zeros((3 * len(problem.sections), count)),
    )
    for number, section in enumerate(problem.sections):
        for column, parameter, variable, covariate, weight in zip(*section.terms, strict=True):
            value = 1 if parameter < 0 else values[parameter]
            value = weight * (np.log(value) if column == 2 else value)
            if variable < 0:
                constant[3 * number + column] += value
            elif covariate >= 0:
                constant[3 * number + column] += value * total[variable] @ gamma
            else:
                effects[3 * number + column] += value * total[variable]
    covariance = effects @ (corr * np.outer(sds, sds)) @ effects.T
    return np.column_stack([constant, covariance, effects @ by_class])


@every_sketch
@seeded
@given(seeds)
def test_coefficients_describe_the_printed_model(problem, seed):
    _, parameterisation, theta = near_a_point(problem, seed)
    values, restrictions = parameterisation.values(theta), problem.structure.restrictions
    assert parameterisation.size == k_params(problem.structure)
    assert_allclose(restrictions.matrix @ values, restrictions.constants, atol=1e-9)
    assert (values[problem.structure.of_kind(Kind.SD, Kind.DISPERSION)] >= 0).all()
    expected = obvious_moments(problem, values)
    for on_factors in (False, True):
        for coefficients in (
            CoefficientMap(problem, parameterisation, on_factors).at(theta, 0).value,
            CoefficientMap(problem, parameterisation, on_factors)
            .at(parameterisation.point(values), 0)
            .value,
            coefficients_at(problem, values, on_factors),
        ):
            assert_allclose(moments(problem, coefficients, on_factors), expected, atol=1e-7)


@every_sketch
@seeded
@given(seeds)
def test_derivatives_match_differences(problem, seed):
    rng, optimiser, theta = near_a_point(problem, seed)
    printed = printed_parameterisation(problem.structure)
    inside = printed.point(feasible_values(problem.structure, rng))
    for parameterisation, point in (optimiser, theta), (printed, inside):
        step = rng.normal(size=parameterisation.size)
        assert_allclose(
            parameterisation.jacobian(point) @ step,
            along(parameterisation.values, point, step),
            1e-5,
            1e-6,
        )
        for on_factors in (False, True):
            check_map(CoefficientMap(problem, parameterisation, on_factors), point, step, rng)
        if parameterisation.barrier(point) is not None:
            check_barrier(parameterisation, point, step)


def check_map(mapping, point, step, rng):
    found = mapping.at(point, 2)
    score = rng.normal(size=len(found.value))
    slope = along(lambda t: mapping.at(t, 0).value, point, step)
    bend = along(lambda t: score @ mapping.at(t, 1).jacobian, point, step)
    assert np.isfinite(slope).all()
    assert_allclose(found.jacobian @ step, slope, 1e-5, 1e-6)
    assert_allclose(found.curvature(score) @ step, bend, 1e-5, 1e-6)


def check_barrier(parameterisation, point, step):
    _, gradient, hessian = parameterisation.barrier(point)
    assert_allclose(
        gradient @ step, along(lambda t: parameterisation.barrier(t)[0], point, step), 1e-5
    )
    assert_allclose(
        hessian @ step, along(lambda t: parameterisation.barrier(t)[1], point, step), 1e-5, 1e-6
    )


@every_sketch
@seeded
@given(seeds)
def test_canonical_form_is_the_same_model_and_is_stable(problem, seed):
    _, parameterisation, theta = near_a_point(problem, seed)
    structure, values = problem.structure, parameterisation.values(theta)
    canonical = canonical_matrix(problem, values) @ values
    restrictions = structure.restrictions
    assert_allclose(restrictions.matrix @ canonical, restrictions.constants, atol=1e-9)
    assert_allclose(canonical_matrix(problem, canonical), np.eye(len(values)))
    before, after = obvious_moments(problem, values), obvious_moments(problem, canonical)
    for mixture in structure.mixtures:
        for table, point in (before, values), (after, canonical):
            shares = softmax(np.append(0, point[mixture.member] @ mixture.reference))
            table[:, -mixture.classes :] = (table[:, -mixture.classes :] * shares)[
                :, shares.argsort()
            ]
    assert_allclose(after, before, atol=1e-9)


def named(problem, **given):
    values = feasible_values(problem.structure, np.random.default_rng(0))
    for name, value in given.items():
        values[problem.structure.names.index(name)] = value
    return values


def test_signs_turn_together_where_constraints_join_them():
    problem = SKETCHES["invariant loadings"]
    values = named(problem, **{f"{name}{i}": -1 for name in "ab" for i in range(4)})
    canonical = canonical_matrix(problem, values) @ values
    assert (canonical[problem.structure.of_kind(Kind.LOADING)] == 1).all()


def test_classes_go_from_largest_to_smallest():
    problem = SKETCHES["classes"]
    values = named(problem, m1=2, m2=-1, m3=1)
    canonical = canonical_matrix(problem, values) @ values
    assert_allclose(canonical[problem.structure.mixtures[0].member[:, 0]], [-1, -2, -3])


@pytest.mark.parametrize("edge", [{"sd_a": 0}, {"sd_b": 0}, {"r_ab": 1, "r_ac": 0.3, "r_cb": 0.3}])
@pytest.mark.parametrize("name", ["cholesky", "anchors"])
def test_singular_covariances(name, edge):
    problem = SKETCHES[name]
    values = named(problem, **edge)
    expected, parameterisation = (
        obvious_moments(problem, values),
        optimiser_parameterisation(problem, values),
    )
    assert_allclose(moments(problem, coefficients_at(problem, values)), expected, atol=1e-9)
    assert_allclose(
        obvious_moments(problem, parameterisation.values(parameterisation.point(values))),
        expected,
        atol=1e-9,
    )
    assert np.isfinite(parameterisation.jacobian(parameterisation.point(values))).all()


@pytest.mark.parametrize("beyond", [{"r_ab": 0.9, "r_ac": 0.9}, {"r_ab": 1.1}])
def test_infeasible_points_give_nan(beyond):
    problem = SKETCHES["a zero correlation"]
    values = named(problem, **beyond)
    parameterisation = optimiser_parameterisation(problem, values)
    assert np.isnan(coefficients_at(problem, values)).all()
    assert np.isnan(
        CoefficientMap(problem, parameterisation).at(parameterisation.point(values), 2).value
    ).all()
    assert np.isnan(parameterisation.barrier(parameterisation.point(values))[0])


def test_only_patterns_and_general_constraints_have_an_edge():
    edged = set()
    for name, problem in SKETCHES.items():
        _, parameterisation, theta = near_a_point(problem, 0)
        edged |= set() if parameterisation.barrier(theta) is None else {name}
    assert edged == {"exchangeable", "squares", "a zero correlation", "general", "across kinds"}


def test_locations_have_mean_zero():
    problem = SKETCHES["mass points"]
    _, parameterisation, theta = near_a_point(problem, 0)
    values, mixture = parameterisation.values(theta), problem.structure.mixtures[0]
    shares = softmax(np.append(0, values[mixture.member] @ mixture.reference))
    assert_allclose(latent_map(problem.structure, values).total[1:3, 1:] @ shares, 0, atol=1e-12)


def test_an_anchor_passes_smoothly_through_zero():
    problem = sketch("abc", ALL, constraints=fix(a0=1) + tie("a1", "a2"))
    parameterisation = optimiser_parameterisation(problem, named(problem))
    before = named(problem, sd_a=1e-6, a1=1e6, a2=1e6, a3=1e6)
    theta = parameterisation.point(before)
    after = parameterisation.values(np.where(np.isclose(theta, 1e-6), -1e-6, theta))
    assert_allclose(obvious_moments(problem, after), obvious_moments(problem, before), atol=1e-4)
    assert after[problem.structure.names.index("a1")] == pytest.approx(-1e6)
