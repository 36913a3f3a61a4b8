"""Nodes and weights for the standard normal distribution."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

from lvmodels.arrays import Floats


class Rule(NamedTuple):
    z: Floats  # (dimensions, nodes)
    log_weight: Floats  # (nodes,); the weights sum to 1


def classes(count: int) -> Rule:
    """A node at each class's indicator. Their probabilities come from the membership section."""
    return Rule(np.eye(count), np.zeros(count))


@lru_cache(maxsize=32)
def gauss_hermite(dimensions: int, points: int) -> Rule:
    """The full product rule."""
    z, weight = special.roots_hermitenorm(points)
    kept = weight > 0  # with hundreds of points the outermost weights underflow
    return _product(z[kept], np.log(weight[kept] / weight.sum()), dimensions)


@lru_cache(maxsize=64)
def graded(dimensions: int, points: int) -> Rule:
    """A product rule for adaptive use, without the corners that carry no weight.

    Few points are Gauss-Hermite's. Clusters that need more have a steep side and a long tail (equal
    responses under a large variance), on which that rule converges slowly. They get the trapezoid
    rule after a sinh transform, which is dense in the centre and reaches far.
    """
    if points <= 15:
        rule = gauss_hermite(dimensions, points)
        reach = np.square(rule.z[:1]).max(initial=0) + 12
    else:
        stretch, limit = 2.5, 2.2 * np.sqrt(points)
        t = np.linspace(-1, 1, points) * np.arcsinh(limit / stretch)
        z = stretch * np.sinh(t)
        rule = _product(z, np.log(np.cosh(t)) - 0.5 * z * z, dimensions)
        reach = 1.05 * limit**2
    kept = np.square(rule.z).sum(axis=0) <= reach
    return _normalised(rule.z[:, kept], rule.log_weight[kept])


@lru_cache(maxsize=32)
def quasi_random(dimensions: int, count: int) -> Rule:
    """Antithetic Sobol' directions at evenly spread radii, with exact second moments.

    The radii are those of a wider normal, with weights to match, as posteriors have heavier tails
    than their curvature suggests. Each unit turns the set by its own rotation, so that errors
    cancel across units.
    """
    from scipy.stats import qmc

    pairs = max(count // 2, dimensions)
    sobol = qmc.Sobol(dimensions, seed=0).random_base2((pairs - 1).bit_length())[:pairs]
    direction = special.ndtri(sobol).T
    direction /= np.linalg.norm(direction, axis=0)
    widening = 1 + 2 / np.sqrt(dimensions)
    squared = widening * special.chdtri(dimensions, (np.arange(pairs) + 0.5) / pairs)
    log_weight = -0.5 * squared * (1 - 1 / widening)
    half = _normalised(direction * np.sqrt(squared), log_weight)
    z = np.linalg.solve(np.linalg.cholesky((half.z * np.exp(half.log_weight)) @ half.z.T), half.z)
    return _normalised(np.hstack([z, -z]), np.tile(half.log_weight, 2))


def _product(z: Floats, log_weight: Floats, dimensions: int) -> Rule:
    index = np.indices((len(z),) * dimensions).reshape(dimensions, len(z) ** dimensions)
    return Rule(z[index], log_weight[index].sum(axis=0))


def _normalised(z: Floats, log_weight: Floats) -> Rule:
    return Rule(z, log_weight - np.log(np.exp(log_weight).sum()))
