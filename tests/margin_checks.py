"""M2 for binary items, from a table of every pattern."""

import numpy as np


def m2_by_definition(patterns, counts, shares, slopes):
    """``shares`` are the model's probabilities, and ``slopes`` their derivatives by parameter."""
    first, second = np.triu_indices(patterns.shape[1])
    margins = (patterns[:, first] * patterns[:, second]).T
    weight = np.linalg.inv(margins @ (np.diag(shares) - np.outer(shares, shares)) @ margins.T)
    residual, moves = margins @ (counts / counts.sum() - shares), weight @ margins @ slopes
    weight -= moves @ np.linalg.solve(slopes.T @ margins.T @ moves, moves.T)
    return counts.sum() * residual @ weight @ residual
