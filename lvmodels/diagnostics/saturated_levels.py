"""The saturated and the independence model of Gaussian items in clusters of any sizes.

A subject's answers are ``B x + b + e``, where the cluster's effect ``b`` and the error ``e`` have
free covariances ``S_b`` and ``S_e``. Let ``P`` be the precision of a subject's errors, with zeros
for missing answers, and ``M`` and ``t`` the cluster's sums of ``P`` and of ``P (y - B x)``. The
effect then has the posterior covariance ``V = inverse(I + S_b M) S_b`` and the mean ``V t``.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.weights import unit_weights
from lvmodels.design.design import Design
from lvmodels.diagnostics.saturated_normal import (
    GaussianItems,
    NormalFit,
    by_em,
    pattern_precisions,
    patterns_of,
    times_precision,
)

# Of items with unit variance: far above the score's rounding, and within its linear range.
_DIFFERENCE = 1e-7
# A direction of unit variance that varies less within clusters is a covariate of clusters.
_CONSTANT = 1e-10


class _Point(NamedTuple):
    slopes: Floats  # (items, covariates)
    between: Floats
    within: Floats


class _Expected(NamedTuple):
    loglike: float
    effects: Floats  # (clusters, items): the posterior means of b
    spreads: Floats  # (clusters, items, items): V
    pulls: Floats  # (subjects, items): the posterior means of P e
    of_between: Floats  # (clusters, items, items): twice the score by S_b
    of_cells: Floats  # (cells, items, items): P V P - P
    shrunk: Floats  # (cells, items, items): P V


class ClusteredItems(GaussianItems):
    """An item on which no latent variable of the clusters acts has no effect there."""

    def __init__(self, design: Design, weight_scale: float) -> None:
        super().__init__(design, weight_scale)
        layout, varies = design.recipe.layout, np.zeros_like(self.asked)
        outer = layout.unrestricted.reach @ np.array([one.level == 0 for one in layout.declared])
        for variable in np.flatnonzero(outer):
            effects = layout.declared[variable].effects
            varies[[mean.responses[0] for one in effects for mean in one.means]] = True
        self._varies = varies[self.asked]
        top, cluster = unit_weights(design.problem, 0) / weight_scale, design.groupings[0].units
        at = cluster, np.arange(len(cluster))
        self._summing, self._top = sparse.csr_array((self.weight / top[cluster], at)), top

    def saturated(self) -> NormalFit:
        fit = self._fit(np.arange(len(self.sd)), self.x * np.sqrt(self.weight.sum()))
        paired = (
            self._paired(self.seen),
            self._paired((self._summing @ self.seen > 0) & self._varies),
        )
        return fit._replace(k_params=self._count_slopes() + int(np.tril(paired).sum()))

    def independent(self) -> NormalFit:
        """Items with a mean, a variance at each level, and no relation to anything."""
        fits = [self._fit(np.array([k]), np.ones((len(self.x), 1))) for k in range(len(self.sd))]

        def derivatives() -> tuple[Floats, Floats]:
            scores, information = zip(*(fit.derivatives() for fit in fits), strict=True)
            return np.hstack(scores), block_diag(*information)

        variances = np.hstack([fit.covs[:, 0] for fit in fits])[..., None] * np.eye(len(fits))
        count = 2 * len(fits) + int(self._varies.sum())
        return NormalFit(sum(fit.loglike for fit in fits), count, variances, derivatives)

    def _fit(self, items: Ints, x: Floats) -> NormalFit:
        seen, varies, sd = self.seen[:, items], self._varies[items], self.sd[items]
        model = _TwoLevels(self._z[:, items], seen, varies, x, self._summing, self._top)
        start = _Point(np.zeros((len(items), x.shape[1])), np.diag(varies / 4), np.eye(len(items)))
        point, loglike = by_em(model.step, start, self.weight.sum(), len(self.sd))
        covs = np.where(self._paired(seen), point[1:], np.nan) * np.outer(sd, sd)
        loglike -= float(self._counts[items] @ np.log(np.sqrt(2 * np.pi) * sd))
        return NormalFit(loglike, 0, covs, partial(model.derivatives, point))


class _TwoLevels:
    """``summing`` is (clusters, subjects), with the weights within clusters; ``top`` has theirs."""

    def __init__(
        self,
        z: Floats,
        seen: Bools,
        varies: Bools,
        x: Floats,
        summing: sparse.csr_array,
        top: Floats,
    ) -> None:
        self._z, self._varies, self._x, self._summing, self._top = z, varies, x, summing, top
        self._cluster, self._weight = summing.tocsc().indices, top @ summing
        self._patterns, self._pattern = patterns_of(seen)
        # A cell holds a cluster's subjects of one pattern.
        cells, cell = np.unique(
            self._cluster * len(self._patterns) + self._pattern, return_inverse=True
        )
        self._cell_cluster, self._cell_pattern = np.divmod(cells, len(self._patterns))
        sizes = np.bincount(cell, summing.sum(axis=0))
        self._cells = sparse.csr_array((sizes, (self._cell_cluster, np.arange(len(cells)))))
        means = summing @ x / summing.sum(axis=1)[:, None]
        deviations = x - means[self._cluster]
        spectrum, axes = np.linalg.eigh(deviations.T @ deviations / len(x))
        self._constant = axes[:, spectrum < _CONSTANT]
        self._of_clusters = means @ self._constant

    def step(self, point: _Point) -> tuple[_Point, float, Floats]:
        """The next point of EM, the likelihood at this one, and the next covariance of errors.

        The errors are regressed on ``b`` too, and ``b`` on the clusters' covariates (Liu, Rubin and
        Wu's expansion). Plain EM would crawl towards a singular ``S_b``, which is common.
        """
        found, x, top, varies = self._expect(point), self._x, self._top, self._varies
        within, total, count = point.within, self._weight.sum(), x.shape[1]
        given = np.hstack([x, found.effects[self._cluster][:, varies]])
        squares, cross = given.T * self._weight @ given, found.pulls.T * self._weight @ given
        squares[count:, count:] += np.tensordot(top * self._summing.sum(axis=1), found.spreads, 1)[
            np.ix_(varies, varies)
        ]
        cross[:, count:] -= np.tensordot(top @ self._cells, found.shrunk, 1)[:, varies]
        cross = within @ cross
        errors = found.pulls.T * self._weight @ found.pulls
        errors += np.tensordot(top @ self._cells, found.of_cells, 1)
        errors = within @ errors @ within + total * within
        moments = np.block([[squares, cross.T], [cross, errors]])

        # Items without an effect take only the covariates; the others are regressed on those too.
        size, change = len(squares), np.zeros_like(cross)
        change[~varies, :count] = np.linalg.solve(
            squares[:count, :count], cross[~varies, :count].T
        ).T
        known = np.append(np.ones(size, dtype=bool), ~varies)
        slopes = np.linalg.lstsq(
            moments[np.ix_(known, known)], moments[np.ix_(known, ~known)], rcond=None
        )[0].T
        change[varies] = slopes[:, :size] + slopes[:, size:] @ change[~varies]
        left = np.hstack([-change, np.eye(len(within))])
        within, mixing = left @ moments @ left.T / total, np.eye(len(within))
        mixing[:, varies] += change[:, count:]

        w = self._of_clusters
        explained = np.linalg.solve(w.T * top @ w, w.T * top @ found.effects)
        rest = found.effects - w @ explained
        between = (rest.T * top @ rest + np.tensordot(top, found.spreads, 1)) / top.sum()
        means = point.slopes + change[:, :count] + mixing @ (self._constant @ explained).T
        between, within = ((one + one.T) / 2 for one in (mixing @ between @ mixing.T, within))
        return _Point(means, between, within), found.loglike, within

    def derivatives(self, point: _Point) -> tuple[Floats, Floats]:
        """The clusters' scores, and the observed information by differences of their total."""
        lower = np.tri(len(point.within), dtype=bool)
        free = [
            np.ones_like(point.slopes, dtype=bool),
            lower & np.outer(*[self._varies] * 2),
            lower,
        ]

        def scores(at: _Point, outer: Callable[[Floats, Floats], Floats], into: Floats) -> Floats:
            found = self._expect(at)
            parts = [
                outer(found.pulls, self._x),
                into @ found.of_between.reshape(len(self._top), -1),
                outer(found.pulls, found.pulls)
                + into @ self._cells @ found.of_cells.reshape(len(found.of_cells), -1),
            ]
            return np.hstack(
                [own[..., kept.ravel()] for own, kept in zip(parts, free, strict=True)]
            )

        def total(at: _Point) -> Floats:
            return scores(at, lambda a, b: (a.T * self._weight @ b).ravel(), self._top)

        def by_cluster(a: Floats, b: Floats) -> Floats:
            return np.hstack([self._summing @ (column[:, None] * b) for column in a.T])

        centre, slopes = total(point), []
        for number, kept in enumerate(free):
            for place in np.argwhere(kept):
                move = np.zeros(kept.shape)
                move[*place] = _DIFFERENCE
                moved = list(point)
                moved[number] = point[number] + (move + move.T if number else move)
                slopes.append((centre - total(_Point(*moved))) / _DIFFERENCE)
        each = scores(point, by_cluster, sparse.eye_array(len(self._top), format="csr"))
        return each, (np.array(slopes) + np.transpose(slopes)) / 2

    def _expect(self, point: _Point) -> _Expected:
        precisions, log_dets = pattern_precisions(point.within, self._patterns)
        residuals, own = self._z - self._x @ point.slopes.T, precisions[self._cell_pattern]
        pulls = times_precision(residuals, precisions, self._pattern)
        sums = (self._cells @ own.reshape(len(own), -1)).reshape(-1, *own.shape[1:])
        widened, totals = np.eye(len(point.within)) + point.between @ sums, self._summing @ pulls
        inverse = np.linalg.inv(widened)
        pulled = (totals[:, None] @ inverse)[:, 0]
        effects, spreads = pulled @ point.between, inverse @ point.between
        deviance = self._weight @ (log_dets[self._pattern] + (residuals * pulls).sum(axis=1))
        deviance += self._top @ (np.linalg.slogdet(widened)[1] - (totals * effects).sum(axis=1))
        shrunk = own @ spreads[self._cell_cluster]
        return _Expected(
            float(-deviance / 2),
            effects,
            spreads,
            pulls - times_precision(effects[self._cluster], precisions, self._pattern),
            pulled[:, :, None] * pulled[:, None] - sums @ inverse,
            shrunk @ own - own,
            shrunk,
        )
