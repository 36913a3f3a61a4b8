"""Standardised draws for importance sampling.

Each draw has independent Student t coordinates, whose tails keep the importance weights bounded.
A cluster's draws are spread evenly: they are Sobol' points under a
random digital shift of the cluster's own. Against independent draws that cuts the variance of a
factor model's score about tenfold, and a table of quantiles makes them cheaper too.
"""

from functools import lru_cache
from math import lgamma, log

import numpy as np
from scipy import special
from scipy.stats import qmc

from lvmodels.arrays import Floats, Ints

_CELLS = 1 << 16


def random_shifts(rng: np.random.Generator, shape: tuple[int, ...]) -> Ints:
    return rng.integers(_CELLS, size=shape, dtype=np.uint16)


def standard_draws(shifts: Ints, count: int, dtype: type) -> tuple[Floats, Floats]:
    """Draws (clusters, dimensions, count) for shifts (clusters, dimensions), and their log-density.

    The density leaves out the normal's ``2 pi`` terms.
    """
    dimensions = shifts.shape[1]
    # Heavy tails waste a share of the draws in each dimension, so they thin as dimensions grow.
    df = 3 * (dimensions + 1)
    cells = shifts[:, :, None] ^ _sobol_cells(dimensions, count)
    draws = _quantiles(df, dtype).take(cells, mode="wrap")
    kernel = np.square(draws)
    kernel *= 1 / df
    kernel += 1
    constant = dimensions * (lgamma((df + 1) / 2) - lgamma(df / 2) - log(df / 2) / 2)
    return draws, constant - (df + 1) / 2 * np.log(kernel.prod(axis=1))


@lru_cache(maxsize=8)
def _sobol_cells(dimensions: int, count: int) -> Ints:
    points = qmc.Sobol(dimensions, scramble=False).random_base2((count - 1).bit_length())
    return np.ascontiguousarray(points[:count].T * _CELLS, dtype=np.uint16)


@lru_cache(maxsize=8)
def _quantiles(df: int, dtype: type) -> Floats:
    """Equally likely values of one coordinate."""
    # The distribution function is many times quicker than its inverse.
    knots = np.sinh(np.linspace(-3.5, 0, 4096))
    half = (np.arange(_CELLS // 2) + 0.5) / _CELLS
    lower = np.interp(special.ndtri(half), special.ndtri(special.stdtr(df, knots)), knots)
    return np.concatenate([lower, -lower[::-1]]).astype(dtype)
