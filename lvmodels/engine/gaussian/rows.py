"""Gaussian sections as rows of a least-squares problem."""

from dataclasses import dataclass

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.engine.indexing import stable_order
from lvmodels.engine.problem import Section

# Indices into the coefficients with these two values appended.
ONE, ZERO = -2, -1
CONSTANTS = (1.0, 0.0)

# Numbers in a batch of rows that stays in the cache.
_BATCH_SIZE = 1 << 17


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows that each add ``-r**2 / 2`` to their unit's log-density.

    With ``c`` the coefficients, ``r = exp(-c[scale_index] @ scale) * data @ (c[index] - origin) @
    [1, *u]``, where ``origin`` is taken from the first column only. The last of the data's columns
    is minus the response. Weights and offsets are folded into the data.
    """

    level: int
    unit: Ints  # (rows,), sorted
    data: Floats  # (columns, rows)
    index: Ints  # (columns, 1 + dimensions at this level and above)
    origin: Floats  # (columns,)
    scale: Floats  # (scale columns, rows)
    scale_index: Ints


def batch_rows(width: int) -> int:
    return max(_BATCH_SIZE // width, 8 * width)


def multiplies_latent(index: Ints) -> Bools:
    """For each column, whether it has a coefficient on some dimension."""
    return (index[..., 1:] != ZERO).any(axis=-1)


def section_rows(section: Section, index: Ints, unit: Ints) -> Rows:
    """``index`` numbers the entries of the section's ``C``; ``unit`` replaces its own units."""
    mean, log_sigma = section.predictors
    order = slice(None) if (unit[1:] >= unit[:-1]).all() else stable_order(unit)
    row = order if section.row is None else section.row[order]

    used = np.flatnonzero((index[mean.columns] != ZERO).any(axis=1))
    data = np.empty((len(used) + 1, len(unit)))
    step = batch_rows(len(data))
    for start in range(0, len(unit), step):
        batch = slice(start, start + step)
        design = mean.design[batch] if isinstance(row, slice) else mean.design[row[batch]]
        data[:-1, batch] = design.T[used]
    np.negative(section.y[order], out=data[-1])
    if mean.offset is not None:
        data[-1] += mean.offset[row]
    response = np.full(index.shape[1], ZERO)
    response[0] = ONE
    mean_index = np.vstack([index[mean.columns][used], response])
    origin = _centre(data, np.flatnonzero(mean_index[:-1, 0] != ZERO))
    if section.weight is not None:
        data *= np.sqrt(section.weight[order])
    if log_sigma.offset is not None:
        data *= np.exp(-log_sigma.offset)[row]

    scale_index = index[log_sigma.columns, 0]
    scale = log_sigma.design.T[scale_index != ZERO]
    if (scale == scale[:, :1]).all():
        scale = np.broadcast_to(scale[:, :1].copy(), (len(scale), len(unit)))
    else:
        scale = scale[:, row]
    return Rows(
        section.level,
        unit[order],
        data,
        mean_index,
        origin,
        scale,
        scale_index[scale_index != ZERO],
    )


def _centre(data: Floats, fixed: Ints) -> Floats:
    """Take a rough fit out of the response, so that a huge mean costs no digits; return it."""
    gram = data @ data.T
    origin = np.zeros(len(data))
    size = np.sqrt(gram[fixed, fixed])
    size[size == 0] = 1
    # The ridge keeps the fit bounded when columns are collinear.
    normal = gram[fixed][:, fixed] / size / size[:, None] + 1e-10 * np.eye(len(fixed))
    origin[fixed] = np.linalg.solve(normal, -gram[fixed, -1] / size) / size
    data[-1] += origin @ data
    return origin
