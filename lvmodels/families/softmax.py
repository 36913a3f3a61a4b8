"""The log-probability of one of several unordered categories."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.families.calculus import (
    Table,
    exp_limit,
    keys,
    largest,
)


def log_softmax(
    chosen: Floats | None,
    eta: Sequence[Floats],
    baseline: bool,
    order: int,
    variables: Sequence[int],
) -> Table:
    """The table of ``eta[chosen] - log(sum(exp(eta)))``. The first predictor has the full shape.

    A ``baseline`` category has a predictor of zero, and is the one that -1 or None chooses.
    """
    shift: Floats | float = 0.0
    if not baseline or max(map(largest, eta)) > exp_limit(eta[0]):
        shift = reduce(np.maximum, eta, np.array(0 if baseline else -np.inf, dtype=eta[0].dtype))
        eta = [predictor - shift for predictor in eta]
    odds = [np.exp(predictor) for predictor in eta]
    total = odds[0] + (np.exp(-shift).astype(eta[0].dtype) if baseline else 0)
    for term in odds[1:]:
        total += term
    value = np.log(total)
    np.negative(value, out=value)
    if baseline and np.ndim(shift):
        value -= shift if chosen is None else shift * (chosen < 0)
    picked = [] if chosen is None else [(chosen == n).astype(value.dtype) for n in range(len(eta))]
    for indicator, predictor in zip(picked, eta, strict=False):
        value += indicator * predictor
    table: Table = {(): value}
    if order == 0:
        return table
    np.divide(1, total, out=total)
    p = {n: odds[n] * total for n in variables}
    for key in keys(variables, order):
        match key:
            case (i,):
                table[key] = picked[i] - p[i] if picked else -p[i]
            case (i, j):
                table[key] = p[i] * (p[j] - 1 if i == j else p[j])
            case (i, j, k) if i < j < k:
                table[key] = table[i, j] * (-2 * p[k])
            case (i, j, k):
                # The middle of three sorted numbers is the one that is repeated.
                table[key] = table[i, k] * (1 - 2 * p[j])
    return table
