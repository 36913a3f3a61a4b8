"""Pairs of categorical items: their residual correlations, and M2 for independent items."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.diagnostics.design_effects import Sandwich

# A score, which lies between 0 and 1, is constant but for rounding if its variance is less.
_CONSTANT = 1e-12


class PairScores(NamedTuple):
    """The scores that enter the two-way margins of some subjects. A missing answer has zeros."""

    keys: Ints  # (scores, 2): the item, and the score's number within it
    column: Ints  # (scores,): equal for those of one item among subjects with a common margin
    answered: Bools  # (scores, subjects)
    observed: Floats  # (scores, subjects)
    expected: Floats  # (scores, subjects)
    variance: Floats  # (scores,): the model's about those expectations, summed over subjects
    products: Floats  # (scores, scores): the expected totals, for scores of different items
    group: int  # of ``by``


class PairFit(NamedTuple):
    keys: Ints  # as in `PairScores`, each once
    residuals: Floats  # observed less implied correlations; NaN if nobody answered both
    baseline: float  # M2 if the items are independent
    baseline_df: int
    baseline_mean: float  # its expectation if they are: ``baseline_df``, times any design effect
    size: float  # the weight of the subjects


def pair_fit(blocks: list[PairScores], weight: Floats, sandwich: Sandwich | None) -> PairFit:
    keys = np.unique(np.concatenate([block.keys for block in blocks]), axis=0)
    sums = np.zeros((2, 4, len(keys), len(keys)))
    for block in blocks:
        adding = (keys[:, None] == block.keys).all(axis=2).astype(float)
        sums += adding @ _sums(block, weight) @ adding.T
    counts, totals, squares, products = sums.swapaxes(0, 1)
    with np.errstate(all="ignore"):
        spread = squares - totals**2 / counts
        spread[spread < _CONSTANT * counts] = np.nan
        covariances = products - totals * totals.swapaxes(1, 2) / counts
        observed, implied = covariances / np.sqrt(spread * spread.swapaxes(1, 2))
    residuals = np.where(keys[:, :1] == keys[:, 0], np.nan, observed - implied)
    np.fill_diagonal(residuals, 0)
    statistic, df, mean = np.sum([_independent(one, weight, sandwich) for one in blocks], axis=0)
    size = sum(float(block.answered.any(axis=0) @ weight) for block in blocks)
    return PairFit(keys, residuals, statistic, int(df), mean, size)


def _sums(block: PairScores, weight: Floats) -> Floats:
    """Observed and expected, over those who answered both items: the count, the sum and the sum
    of squares of the first score, and the sum of products."""
    both, observed, expected = (block.answered * weight).T, block.observed, block.expected
    counts = block.answered @ both
    squares = expected**2 @ both + (block.variance / np.diag(counts))[:, None] * counts
    return np.array(
        [
            [counts, observed @ both, observed**2 @ both, observed * weight @ observed.T],
            [counts, expected @ both, squares, block.products],
        ]
    )


def _independent(block: PairScores, weight: Floats, sandwich: Sandwich | None) -> Floats:
    """Products of independent standardised scores are uncorrelated with each other and with the
    one-way margins, which the baseline reproduces. So M2 is a sum of squares."""
    means = block.observed @ weight / (block.answered @ weight)
    centred = (block.observed - means[:, None]) * block.answered
    cov = centred * weight @ centred.T / (block.answered @ weight)
    whiteners = []
    for column in np.unique(block.column):
        own = block.column == column
        spectrum, axes = np.linalg.eigh(cov[np.ix_(own, own)])
        whiteners.append(axes / np.sqrt(np.where(spectrum > _CONSTANT, spectrum, np.inf)))
    scores = block_diag(*whiteners).T @ centred
    present = block.answered * scores.any(axis=1)[:, None]
    counts = present * weight @ present.T
    first, second = np.nonzero((block.column[:, None] < block.column) & (counts > 0))
    roots, df = np.sqrt(counts[first, second]), len(first)
    statistic = np.square((scores * weight @ scores.T)[first, second] / roots).sum()
    mean = sandwich.total_variance((scores[first] * scores[second]).T / roots) if sandwich else df
    return np.array([statistic, df, mean])
