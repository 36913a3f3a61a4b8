import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag
from scipy.special import softmax
from sketches import SKETCHES, feasible_values

from lvmodels.core.coefficients import latent_map
from lvmodels.core.differentiation import differences, gradients
from lvmodels.inference.moments import LatentDistribution

every_sketch = pytest.mark.parametrize("problem", SKETCHES.values(), ids=SKETCHES)


@every_sketch
def test_moments_are_those_of_the_dimensions_that_the_likelihood_integrates_over(problem):
    structure = problem.structure
    values = feasible_values(structure, np.random.default_rng(0))
    shares = [softmax(np.append(0, values[m.member] @ m.reference)) for m in structure.mixtures]
    normal = structure.normal_dimensions.sum()
    mean = np.concatenate([np.zeros(normal), *shares])
    cov = block_diag(np.eye(normal), *(np.diag(p) - np.outer(p, p) for p in shares))
    own, total, slopes = latent_map(structure, values)

    latent = LatentDistribution(structure, values)
    assert_allclose(latent.mean, total @ mean, atol=1e-12)
    assert_allclose(latent.slopes, slopes, atol=1e-12)
    assert_allclose(latent.cov, total @ cov @ total.T, atol=1e-12)
    assert_allclose(latent.disturbance_cov, own @ cov @ own.T, atol=1e-12)
    for level in np.unique(structure.dimension_levels):
        root = total * (structure.dimension_levels == level)
        assert_allclose(latent.level_cov(level), root @ cov @ root.T, atol=1e-12)
    for variable in range(len(structure.variables)):
        alone = LatentDistribution(structure, values, np.array([variable]))
        assert alone.cov.item() == pytest.approx(latent.cov[variable, variable])


@every_sketch
def test_a_complex_step_gives_their_derivatives(problem):
    def moments(values):
        latent = LatentDistribution(problem.structure, values)
        parts = latent.mean, latent.slopes, latent.cov
        return np.concatenate([part.reshape(*values.shape[:-1], -1) for part in parts], axis=-1)

    values = feasible_values(problem.structure, np.random.default_rng(1))
    every = np.arange(len(values))
    expected = differences(moments, values, every, np.full(len(values), 1e-6))
    assert_allclose(gradients(moments, values, every), expected, atol=1e-7)
