"""One pass over the clusters."""

from dataclasses import dataclass, field

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.grid.prior import Posterior, Prior
from lvmodels.engine.grid.tables import Table
from lvmodels.engine.grid.variance import Precision, score_variance

# Log-likelihoods further below a cluster's best node count as this, so that a product of four and
# the prior does not underflow.
_FLOOR = -140.0


@dataclass
class Sums:
    """What a block of clusters contributes. Coefficients are the factors' in turn."""

    loglike: Floats
    scores: Floats | None = None  # (coefficients and correlations, clusters)
    totals: dict[tuple[str, int], Floats] = field(default_factory=dict)


class Sweep:
    """Sums blocks of clusters at given coefficients, and turns the totals into derivatives."""

    def __init__(
        self, tables: list[Table], prior: Prior, order: int, by_cluster: bool, precision: Precision
    ) -> None:
        self._tables, self._prior = tables, prior
        self._order, self._by_cluster, self._precision = order, by_cluster, precision
        self._changes = prior.weighted_scores()

    def block(self, counts: list[Floats], weights: Floats) -> Sums:
        """The sums for clusters with these (cells, clusters) counts on each factor."""
        tables = self._tables
        dense = [count.astype(float) for count in counts]
        likelihoods, shift = [], 0.0
        for table, count in zip(tables, dense, strict=True):
            log = table.value.T @ count
            best = log.max(axis=0)
            log -= best
            likelihoods.append(np.exp(np.maximum(log, _FLOOR, out=log), out=log))
            shift += best
        posterior = Posterior(self._prior.weights, likelihoods)
        sums = Sums(shift + np.log(posterior.total))
        if self._order == 0 and not self._by_cluster:
            return sums

        marginals = posterior.marginals()
        for factor, (count, marginal) in enumerate(zip(dense, marginals, strict=True)):
            sums.totals["cells", factor] = count @ (marginal * weights).T
        if len(self._changes):
            sums.totals["nodes", 0] = posterior.mass(weights)
        if self._order < 2 and not self._by_cluster:
            return sums

        # For each correlation and factor: the marginal times the conditional mean of the score
        tilted = [posterior.marginals(change) for change in self._changes]
        means = np.array([each[0].sum(axis=0) for each in tilted]).reshape(-1, len(weights))
        if self._by_cluster:
            sums.scores = np.vstack([*map(Table.cluster_scores, tables, dense, marginals), means])
        if self._order == 2:
            sums.totals["variance", 0] = score_variance(
                tables, counts, posterior, marginals, weights, self._precision
            )
        if self._order == 2 and tilted:
            sums.totals["products", 0] = (means * weights) @ means.T
            for factor, (count, marginal) in enumerate(zip(dense, marginals, strict=True)):
                centred = np.array([each[factor] for each in tilted]) - means[:, None] * marginal
                sums.totals["tilted cells", factor] = count @ (centred * weights).swapaxes(1, 2)
        return sums

    def score(self, totals: dict[tuple[str, int], Floats]) -> Floats:
        parts = [table.total_score(totals["cells", f]) for f, table in enumerate(self._tables)]
        if len(self._changes):
            parts.append(self._prior.total_score(totals["nodes", 0]))
        return np.concatenate(parts)

    def hessian(self, totals: dict[tuple[str, int], Floats]) -> Floats:
        size = len(totals["variance", 0])
        hessian = np.zeros((size + len(self._changes),) * 2)
        hessian[:size, :size] = totals["variance", 0]
        start = 0
        for factor, table in enumerate(self._tables):
            own = slice(start, start + len(table.coefficients))
            hessian[own, own] += table.total_hessian(totals["cells", factor])
            for row, mass in enumerate(totals.get(("tilted cells", factor), ()), size):
                hessian[row, own] = hessian[own, row] = table.total_score(mass)
            start = own.stop
        if len(self._changes):
            curvature = self._prior.total_curvature(totals["nodes", 0])
            hessian[size:, size:] = curvature - totals["products", 0]
        return hessian
