"""One pass over the clusters."""

from dataclasses import dataclass, field

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.integrate.grid.cells import Counts
from lvmodels.integrate.grid.joint import JointPosterior
from lvmodels.integrate.grid.rule import Prior
from lvmodels.integrate.grid.tables import Table
from lvmodels.integrate.grid.variance import QUICK, Precision, score_variance

# Log-likelihoods further below a cluster's best node count as this, so that a product of four with
# the prior does not underflow.
_FLOOR = {"float64": -140.0, "float32": -80.0}

Totals = dict[tuple[str, int], Floats]


@dataclass
class Sums:
    """What a block of clusters contributes. Coefficients are the factors' in turn."""

    loglike: Floats
    scores: Floats | None = None  # (coefficients and correlations, clusters)
    totals: Totals = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Sweep:
    """Sums blocks of clusters at given coefficients, and turns the totals into derivatives."""

    tables: list[Table]
    prior: Prior
    order: int
    by_cluster: bool
    precision: Precision

    def likelihoods(self, compact: list[Floats]) -> tuple[list[Floats], Floats]:
        """Each factor's likelihood divided by its largest, and the log of all the divisors."""
        likelihoods, shift = [], np.zeros(compact[0].shape[1])
        for table, count in zip(self.tables, compact, strict=True):
            log = table.compact_value.T.astype(count.dtype, copy=False) @ count
            best = log.max(axis=0)
            log -= best
            likelihoods.append(np.exp(np.maximum(log, _FLOOR[log.dtype.name], out=log), out=log))
            shift += best
        return likelihoods, shift

    def block(self, counts: list[Counts], weights: Floats) -> Sums:
        """The sums for clusters with these counts on each factor."""
        single = self.precision.single_likelihood
        compact = [count.compact.astype(np.float32 if single else float) for count in counts]
        likelihoods, shift = self.likelihoods(compact)
        form = JointPosterior.in_single_precision if single else JointPosterior
        posterior = form(self.prior.weights, likelihoods)
        sums, weights = Sums(shift + np.log(posterior.total)), weights.astype(compact[0].dtype)
        if self.order == 0 and not self.by_cluster:
            return sums

        marginals, tilts = posterior.marginals(), self.prior.scores
        for factor, (count, marginal) in enumerate(zip(compact, marginals, strict=True)):
            sums.totals["cells", factor] = count @ (marginal * weights).T
        if len(tilts):
            sums.totals["nodes", 0] = posterior.mass(weights)
        if self.order < 2 and not self.by_cluster:
            return sums

        # With three factors or more, the rest is mostly products with the prior.
        if self.precision is QUICK and len(counts) > 2 and not self.by_cluster:
            posterior = JointPosterior.in_single_precision(self.prior.weights, likelihoods)
        tilted = [posterior.marginals(tilt) for tilt in tilts]
        means = np.array([each[0].sum(axis=0) for each in tilted]).reshape(-1, len(weights))
        if self.by_cluster:
            full = [count.full for count in counts]
            sums.scores = np.vstack(
                [*map(Table.cluster_scores, self.tables, full, marginals), means]
            )
        if self.order == 2:
            sums.totals["variance", 0] = score_variance(
                self.tables, counts, posterior, marginals, weights, self.precision
            )
        if self.order == 2 and tilted:
            sums.totals["products", 0] = (means * weights) @ means.T
            for factor, (count, marginal) in enumerate(zip(compact, marginals, strict=True)):
                centred = np.array([each[factor] for each in tilted]) - means[:, None] * marginal
                sums.totals["tilted cells", factor] = count @ (centred * weights).swapaxes(1, 2)
        return sums

    def score(self, totals: Totals) -> Floats:
        parts = [table.total_score(totals["cells", f]) for f, table in enumerate(self.tables)]
        if len(self.prior.scores):
            parts.append(self.prior.total_score(totals["nodes", 0]))
        return np.concatenate(parts)

    def hessian(self, totals: Totals) -> Floats:
        size = len(totals["variance", 0])
        hessian = np.zeros((size + len(self.prior.scores),) * 2)
        hessian[:size, :size] = totals["variance", 0]
        start = 0
        for factor, table in enumerate(self.tables):
            own = slice(start, start + len(table.coefficients))
            hessian[own, own] += table.total_hessian(totals["cells", factor])
            for row, mass in enumerate(totals.get(("tilted cells", factor), ()), size):
                hessian[row, own] = hessian[own, row] = table.total_score(mass)
            start = own.stop
        if len(self.prior.scores):
            curvature = self.prior.total_curvature(totals["nodes", 0])
            hessian[size:, size:] = curvature - totals["products", 0]
        return hessian
