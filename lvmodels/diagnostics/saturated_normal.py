"""The saturated and the independence model of Gaussian items, some of which may be missing."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import orth

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.design.design import Design

_MOST_ITERATIONS = 5_000
# EM stops with this much left to gain, well below the decimals of a printed chi-square.
_LOGLIKE_TOLERANCE = 1e-5
# An item whose residual variance is a smaller share than this is a function of the others.
_LEAST_UNIQUENESS = 1e-10
# Covariates with a smaller singular value, as a share of the largest, repeat others.
_COLLINEAR = 1e-9
# Keeps the temporary arrays to some tens of megabytes.
_BLOCK_CELLS = 2_000_000


class NormalFit(NamedTuple):
    loglike: float
    k_params: int  # those that the data determine
    cov: Floats  # of the items given the covariates; NaN for a pair that nobody answered


class _Gaps(NamedTuple):
    """Subjects who lack equally many answers."""

    rows: Ints
    patterns: Ints  # (patterns, answers lacking): the items
    pattern: Ints  # of each row


class GaussianItems:
    """Subjects by items, less offsets and NaN where missing, with every covariate of the model."""

    def __init__(self, design: Design) -> None:
        problem, count = design.problem, design.problem.clusters.size
        weight = problem.clusters.weight
        order = design.groupings[0].units
        self.weight = np.ones(count) if weight is None else weight[order]
        y, covariates = np.full((count, len(design.responses)), np.nan), design.exog.to_numpy()
        for section, (response, rows) in zip(problem.sections, design.sources, strict=True):
            offset, row = section.predictors[0].offset, section.row
            shift = 0 if offset is None else offset if row is None else offset[row]
            y[np.searchsorted(design.used, rows), response] = section.y - shift
        structural = [covariate.values[order] for covariate in design.covariates]
        x = np.column_stack([covariates, *structural])
        x = x[:, np.ptp(x, axis=0) > 0]
        x = x - x.mean(axis=0)
        x = np.column_stack([np.ones(count), x / x.std(axis=0)])
        self.x = orth(x * np.sqrt(self.weight)[:, None], _COLLINEAR) / np.sqrt(self.weight)[:, None]
        self.seen: Bools = ~np.isnan(y)
        self._counts = self.weight @ self.seen
        y -= self.weight @ np.nan_to_num(y) / self._counts
        self.sd = np.sqrt(self.weight @ np.nan_to_num(y) ** 2 / self._counts)
        self._z = np.nan_to_num(y / self.sd)

    def independent(self) -> NormalFit:
        """Items that have a mean and a variance each, and no relation to anything."""
        loglike = -self._counts @ (np.log(2 * np.pi * self.sd**2) + 1) / 2
        return NormalFit(float(loglike), 2 * len(self.sd), np.diag(self.sd**2))

    def saturated(self) -> NormalFit:
        """The maximum with free regressions and covariances, by EM if answers are missing."""
        total, blocks = self.weight.sum(), self._blocks()
        filled, spread, gains = self._z, np.diag(total - self._counts), [np.inf]
        loglike = -np.inf
        while len(gains) <= _MOST_ITERATIONS:
            fitted = self.x @ ((self.x.T * self.weight) @ filled)
            residual = filled - fitted
            cov = ((residual.T * self.weight) @ residual + spread) / total
            if np.linalg.eigvalsh(cov)[0] < _LEAST_UNIQUENESS:
                break
            residual, spread, reached = self._expect((self._z - fitted) * self.seen, cov, blocks)
            filled, loglike, gains = fitted + residual, reached, [*gains, reached - loglike]
            # EM's gains fall geometrically, so their ratio says how much is still to come.
            rate = gains[-1] / gains[-2] if np.isfinite(gains[-2]) else 1
            if not blocks or gains[-1] <= _LOGLIKE_TOLERANCE * max(1 - rate, 0):
                return self._on_own_scale(loglike, cov)
        raise ValueError(
            f"The saturated model has no maximum to test against: {total:,.0f} subjects are too "
            f"few for the covariances of {len(self.sd)} items, too many answers are missing, or "
            "an item is a linear function of others. Use fewer items, or compare_lr_test."
        )

    def _blocks(self) -> list[_Gaps]:
        lacking, blocks = (~self.seen).sum(axis=1), []
        for count in np.unique(lacking[lacking > 0]):
            alike = np.flatnonzero(lacking == count)
            for rows in np.array_split(alike, 1 + len(alike) * count**2 // _BLOCK_CELLS):
                items = np.nonzero(~self.seen[rows])[1].reshape(len(rows), count)
                patterns, pattern = np.unique(items, axis=0, return_inverse=True)
                blocks.append(_Gaps(rows, patterns, pattern.ravel()))
        return blocks

    def _expect(
        self, residual: Floats, cov: Floats, blocks: list[_Gaps]
    ) -> tuple[Floats, Floats, float]:
        """Residuals with their gaps filled, the summed covariance of those, and the likelihood.

        With ``P`` the precision, the missing part m given the rest o has the covariance
        ``inverse(P_mm)`` and the mean ``-inverse(P_mm) P_mo r_o``, and ``|cov_oo| = |cov| |P_mm|``.
        """
        precision, size = np.linalg.inv(cov), len(cov)
        pull, spread = residual @ precision, np.zeros(size * size)
        log_det = self.weight.sum() * np.linalg.slogdet(cov)[1]
        for rows, patterns, pattern in blocks:
            cells = patterns[:, :, None] * size + patterns[:, None, :]
            own, weight = precision.ravel()[cells], np.bincount(pattern, self.weight[rows])
            given, gaps = np.linalg.inv(own), (rows[:, None], patterns[pattern])
            residual[gaps] = -np.einsum("rij,rj->ri", given[pattern], pull[gaps])
            spread += np.bincount(cells.ravel(), (given * weight[:, None, None]).ravel(), size**2)
            log_det += weight @ np.linalg.slogdet(own)[1]
        squares = self.weight @ (residual @ precision * residual).sum(axis=1)
        return residual, spread.reshape(size, size), float(-(log_det + squares) / 2)

    def _on_own_scale(self, loglike: float, cov: Floats) -> NormalFit:
        paired = self.seen.T.astype(float) @ self.seen > 0
        slopes = sum(np.linalg.matrix_rank(self.x[rows], _COLLINEAR) for rows in self.seen.T)
        return NormalFit(
            loglike - float(self._counts @ np.log(np.sqrt(2 * np.pi) * self.sd)),
            int(slopes + np.tril(paired).sum()),
            np.where(paired, cov * np.outer(self.sd, self.sd), np.nan),
        )
