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
        weight = np.cosh(t) * np.exp(np.maximum(-0.5 * z * z, -600))
        weight /= weight.sum()
        # Louis' formula magnifies any error in the low moments, so tilt the weights to remove it.
        even = special.eval_hermitenorm(np.arange(0, 8, 2)[:, None], z)
        tilt = np.linalg.solve((even * weight) @ even.T, [1, 0, 0, 0] - even @ weight) @ even
        rule = _product(
            z, np.log(np.cosh(t)) - 0.5 * z * z + np.log1p(np.clip(tilt, -0.1, 0.1)), dimensions
        )
        reach = 1.05 * limit**2
    kept = np.square(rule.z).sum(axis=0) <= reach
    return _normalised(rule.z[:, kept], rule.log_weight[kept])


@lru_cache(maxsize=32)
def quasi_random(dimensions: int, count: int) -> Rule:
    """Antithetic Sobol' directions, evened out, with exact second moments.

    Each unit turns the set by its own rotation, so errors of direction cancel across units. Errors
    of radius would add up, so the radii are a Gauss rule.
    """
    from scipy.stats import qmc

    pairs = max(count // 2, dimensions)
    sobol = qmc.Sobol(dimensions, seed=0).random_base2((pairs - 1).bit_length())[:pairs]
    direction = _unit_length(special.ndtri(sobol).T)
    radius, weight = _radii(dimensions, pairs)
    if dimensions > 1 and pairs <= 4096:
        sets = -(-pairs // 256)
        for first in range(sets):
            own = slice(first, None, sets)
            direction[:, own] = _spread_out(direction[:, own], radius[own], weight[own])
    for _ in range(20):
        z = direction * radius
        spectrum, axes = np.linalg.eigh((z * weight) @ z.T)
        z = (axes / np.sqrt(spectrum)) @ axes.T @ z
        direction = _unit_length(z)
    return _normalised(np.hstack([z, -z]), np.tile(np.log(weight), 2))


def _radii(dimensions: int, count: int) -> tuple[Floats, Floats]:
    """Radii and weights from a wider normal, as posteriors have heavier tails than their curvature.

    On a line they are evenly spread quantiles. Otherwise they lie on a few Gauss-Laguerre shells.
    """
    if dimensions == 1:
        radius = np.sqrt(2) * special.ndtri(0.5 + (np.arange(count) + 0.5) / (2 * count))
        weight = np.exp(-(radius**2) / 4)
        return radius, weight / weight.sum()
    widening = 1 + 0.55 / np.sqrt(dimensions)
    shells = min(count, max(count.bit_length(), round(count ** (1 / dimensions))), 40)
    half_squares, weight = special.roots_genlaguerre(shells, dimensions / 2 - 1)
    weight *= np.exp((1 - widening) * half_squares)
    # Each shell gets directions in proportion to the spread that it adds.
    need = np.cumsum(np.sqrt(weight) * half_squares)
    sizes = 1 + np.diff(np.round(need / need[-1] * (count - shells)), prepend=0).astype(int)
    radius = np.sqrt(2 * widening * half_squares)
    return np.repeat(radius, sizes), np.repeat(weight / weight.sum() / sizes, sizes)


def _spread_out(direction: Floats, radius: Floats, weight: Floats) -> Floats:
    """Push apart directions of like radius, which makes fourth moments alike in all directions."""
    mass = weight * radius**2
    closeness = np.exp(-np.square(radius[:, None] - radius)) * mass[:, None]
    for _ in range(40):
        cosine = direction.T @ direction
        force = closeness * cosine * cosine
        push = direction @ (force * cosine)
        push -= direction * (push * direction).sum(axis=0)
        direction = _unit_length(direction - 0.5 * push / force.sum(axis=0))
    return direction


def _unit_length(vectors: Floats) -> Floats:
    return vectors / np.linalg.norm(vectors, axis=0)


def _product(z: Floats, log_weight: Floats, dimensions: int) -> Rule:
    index = np.indices((len(z),) * dimensions).reshape(dimensions, len(z) ** dimensions)
    return Rule(z[index], log_weight[index].sum(axis=0))


def _normalised(z: Floats, log_weight: Floats) -> Rule:
    return Rule(z, log_weight - np.log(np.exp(log_weight).sum()))
