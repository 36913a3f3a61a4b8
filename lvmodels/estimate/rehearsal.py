"""A climb on a sample of the clusters, in place of the first passes over all of them."""

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.clusters import sample_clusters
from lvmodels.core.prepare import Prepared
from lvmodels.estimate.ascent import Ascent
from lvmodels.estimate.criterion import Criterion
from lvmodels.estimate.fit import Status
from lvmodels.estimate.objective import objective_about
from lvmodels.integrate.choice import Integrators

# The sample has at least so many clusters and observations, and at most this share of all.
_CLUSTERS, _OBSERVATIONS, _MOST_SHARE = 300, 5_000, 0.15
_MOST_STEPS = 10
# With less information than this in some direction, the sample's end is no guide: it may be at an
# edge, or lack the rows of a rare dummy.
_LEAST_INFORMATION = 15.0


def rehearsed(prepared: Prepared, start: Floats) -> Floats:
    """A nearer start on large data, for families whose own start is rough and passes dear."""
    problem = prepared.problem
    if not (any(one.family.rough_start for one in problem.sections) and problem.nested):
        return start
    clusters = problem.clusters.size
    size = max(_CLUSTERS, _OBSERVATIONS * clusters // problem.n_observations)
    if size > _MOST_SHARE * clusters:
        return start
    sample = prepared._replace(problem=sample_clusters(problem, size), weight_scale=1.0)
    rule, _ = Integrators(sample.problem, remember=True).starting("auto", None)
    ascent = Ascent(Criterion(objective_about(sample, start)), rule, _MOST_STEPS)
    if ascent.point.score is None:
        return start
    ascent.approach()
    assert ascent.point.information is not None
    least = np.linalg.eigvalsh(ascent.point.information).min(initial=np.inf)
    is_firm = ascent.status is Status.CONVERGED and least > _LEAST_INFORMATION
    return ascent.objective.values(ascent.onward) if is_firm else start
