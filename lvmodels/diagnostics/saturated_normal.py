"""The saturated and the independence model of Gaussian items, some of which may be missing."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import sparse
from scipy.linalg import orth, pinvh

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.weights import unit_weights
from lvmodels.design.design import Design
from lvmodels.diagnostics.design_effects import Sandwich

State = TypeVar("State")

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
    covs: Floats  # by level, given the covariates; NaN for a pair of items that nobody answered
    # The scores by cluster and the observed information, in any one set of coordinates.
    derivatives: Callable[[], tuple[Floats, Floats]]

    def summed_effects(self, sandwich: Sandwich, clusters: Ints) -> float:
        """The sum of the design effects of the parameters, for these of the sandwich's clusters."""
        scores, information = self.derivatives()
        return float(
            (
                pinvh(information, rtol=_COLLINEAR)
                * sandwich.meat(sandwich.placed(scores, clusters))
            ).sum()
        )


class _Gaps(NamedTuple):
    """Subjects who lack equally many answers."""

    rows: Ints
    patterns: Ints  # (patterns, answers lacking): the items
    pattern: Ints  # of each row


class _Filled(NamedTuple):
    answers: Floats  # with their gaps filled
    spread: Floats  # the summed covariance of what fills them
    cov: Floats
    residual: Floats


def by_em(
    step: Callable[[State], tuple[State, float, Floats]], state: State, subjects: float, items: int
) -> tuple[State, float]:
    """The maximum. A step also gives the likelihood, and the covariance of the errors."""
    loglike, gain = -np.inf, np.inf
    for _ in range(_MOST_ITERATIONS):
        try:
            state, reached, cov = step(state)
        except np.linalg.LinAlgError:
            break
        if not np.isfinite(reached) or np.linalg.eigvalsh(cov)[0] < _LEAST_UNIQUENESS:
            break
        # EM's gains fall geometrically, so their ratio says how much is still to come.
        rate = (reached - loglike) / gain if np.isfinite(gain) else 1
        loglike, gain = reached, reached - loglike
        if gain <= _LOGLIKE_TOLERANCE * max(1 - rate, 0):
            return state, loglike
    raise ValueError(
        f"The saturated model has no maximum to test against: {subjects:,.0f} subjects are too "
        f"few for the covariances of {items} items, too many answers are missing, or "
        "an item is a linear function of others. Use fewer items, or compare_lr_test."
    )


def patterns_of(seen: Bools) -> tuple[Bools, Ints]:
    """The distinct rows, and the number of each row among them."""
    packed = np.ascontiguousarray(np.packbits(seen, axis=1))  # far quicker to sort than rows
    keys = packed.view(f"V{packed.shape[1]}").ravel()
    _, first, pattern = np.unique(keys, return_index=True, return_inverse=True)
    return seen[first], pattern


def pattern_precisions(cov: Floats, patterns: Bools) -> tuple[Floats, Floats]:
    """Each pattern's precision, with zeros for its gaps, and its covariance's log-determinant."""
    paired = patterns[:, :, None] & patterns[:, None]
    own = np.where(paired, cov, np.eye(len(cov)))
    return np.linalg.inv(own) * paired, np.linalg.slogdet(own)[1]


def times_precision(rows: Floats, precisions: Floats, pattern: Ints) -> Floats:
    """The commonest pattern is often nearly everybody's, and takes one product of matrices."""
    common = np.bincount(pattern).argmax()
    products, others = rows @ precisions[common], np.flatnonzero(pattern != common)
    for some in np.array_split(others, len(others) * precisions[0].size // _BLOCK_CELLS + 1):
        products[some] = (rows[some, None] @ precisions[pattern[some]])[:, 0]
    return products


def answers_and_covariates(design: Design) -> tuple[Floats, Floats]:
    """For each used row: its answers, less offsets and NaN where missing; and its `Design.exog`,
    followed by its structural covariates."""
    y = np.full((len(design.used), len(design.responses)), np.nan)
    for section, (response, rows) in zip(design.problem.sections, design.sources, strict=True):
        offset, row = section.predictors[0].offset, section.row
        shift = 0 if offset is None else offset if row is None else offset[row]
        y[np.searchsorted(design.used, rows), response] = section.y - shift
    structural = [one.values[design.groupings[one.level].units] for one in design.covariates]
    return y, np.column_stack([design.exog.to_numpy(), *structural])


class GaussianItems:
    """Subjects' answers, with every covariate of the model."""

    def __init__(self, design: Design, weight_scale: float) -> None:
        count, order = len(design.used), design.groupings[-1].units
        self._row_of_subject = np.argsort(order)
        self.weight = unit_weights(design.problem, len(design.groupings) - 1)[order] / weight_scale
        y, x = answers_and_covariates(design)
        #: The items that are described: a group may not have been given some.
        self.asked: Bools = np.asarray(~np.isnan(y).all(axis=0))
        y, x = y[:, self.asked], x[:, np.ptp(x, axis=0) > 0]
        for item in np.flatnonzero(self.asked)[np.nanmin(y, axis=0) == np.nanmax(y, axis=0)]:
            raise ValueError(
                f"The item {design.responses[item].label!r} has only one value, in the data or in "
                "one group, so the saturated model has no maximum to test against. Set those "
                "answers to NaN, or use compare_lr_test."
            )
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

        def derivatives() -> tuple[Floats, Floats]:
            scores = np.hstack([self._z, (self._z**2 - 1) * self.seen])[self._row_of_subject]
            return scores, np.diag(np.append(self._counts, 2 * self._counts))

        return NormalFit(float(loglike), 2 * len(self.sd), np.diag(self.sd**2)[None], derivatives)

    def saturated(self) -> NormalFit:
        """The maximum with free regressions and covariances, by EM if answers are missing."""
        total, blocks = self.weight.sum(), self._blocks()

        def step(last: _Filled) -> tuple[_Filled, float, Floats]:
            fitted = self.x @ ((self.x.T * self.weight) @ last.answers)
            residual = last.answers - fitted
            cov = ((residual.T * self.weight) @ residual + last.spread) / total
            residual, spread, loglike = self._expect((self._z - fitted) * self.seen, cov, blocks)
            return _Filled(fitted + residual, spread, cov, residual), loglike, cov

        spread = np.diag(total - self._counts)
        found, loglike = by_em(step, _Filled(self._z, spread, spread, self._z), total, len(self.sd))
        paired = self._paired(self.seen)
        return NormalFit(
            loglike - float(self._counts @ np.log(np.sqrt(2 * np.pi) * self.sd)),
            self._count_slopes() + int(np.tril(paired).sum()),
            np.where(paired, found.cov * np.outer(self.sd, self.sd), np.nan)[None],
            partial(self._derivatives, found.cov, found.residual),
        )

    def _count_slopes(self) -> int:
        return sum(int(np.linalg.matrix_rank(self.x[rows], _COLLINEAR)) for rows in self.seen.T)

    @staticmethod
    def _paired(seen: Bools) -> Bools:
        return seen.T.astype(float) @ seen > 0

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

    def _derivatives(self, cov: Floats, residual: Floats) -> tuple[Floats, Floats]:
        """By the regressions, and then the covariances on and below the diagonal.

        With ``P`` the precision of a subject's answers, ``u = P r``, and ``D`` and ``E`` changes in
        the covariance, a score is ``tr D (u u' - P) / 2`` and its curvature
        ``tr D P E (u u' - P / 2)``.
        """
        size, x = len(cov), self.x * np.sqrt(self.weight.sum())
        patterns, pattern = patterns_of(self.seen)
        precisions, _ = pattern_precisions(cov, patterns)
        by_pattern = sparse.csr_array((self.weight, (pattern, np.arange(len(pattern)))))
        i, j = np.tril_indices(size)
        place = np.zeros((size, size), dtype=int)
        place[i, j] = place[j, i] = np.arange(len(i))

        u, own = residual @ np.linalg.inv(cov) * self.seen, precisions[:, i, j]
        of_means = (x[:, :, None] * u[:, None]).reshape(len(x), -1)
        of_covs = u[:, i] * u[:, j] - own[pattern]
        squares = by_pattern @ (x[:, :, None] * x[:, None]).reshape(len(x), -1)
        squares = squares.reshape(len(patterns), x.shape[1], -1)
        means = np.einsum("gab,gmn->ambn", squares, precisions, optimize=True)
        pulls = (by_pattern @ of_means).reshape(len(patterns), -1, size)
        cross = np.einsum("gal,gmk->amkl", pulls, precisions, optimize=True)
        cross = (cross[..., i, j] + cross[..., j, i]).reshape(-1, len(i))
        products = own.T @ (
            by_pattern @ of_covs + own * np.bincount(pattern, self.weight)[:, None] / 2
        )
        covs = sum(
            products[place[np.ix_(a, c)], place[np.ix_(b, d)]]
            for a, b in ((i, j), (j, i))
            for c, d in ((i, j), (j, i))
        )
        information = np.block([[means.reshape(len(cross), -1), cross], [cross.T, covs]])
        return np.hstack([of_means, of_covs])[self._row_of_subject], information
