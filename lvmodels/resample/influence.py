"""How far each top-level cluster moves the estimates."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from lvmodels.arrays import Floats
from lvmodels.core.problem import Problem
from lvmodels.core.weights import unit_frequencies
from lvmodels.estimate.likelihood import Likelihood
from lvmodels.inference.covariance import inverse_information
from lvmodels.inference.estimate import Estimate
from lvmodels.parallel import threads
from lvmodels.resample.refitting import Refitter, Replicate, recounted, replicate_params, run_refits
from lvmodels.spec.options import check_choice

# A smaller eigenvalue of the estimates' correlations is rounding, left by a constraint.
_LEAST_EIGENVALUE = 1e-11


@dataclass(frozen=True, eq=False, repr=False)
class ClusterInfluence:
    """The influence of each top-level cluster, under statsmodels' names.

    Attributes
    ----------
    d_params : DataFrame
        The estimates less those without the cluster, with a row for each cluster.
    failures : dict
        How many refits failed, by reason. Their rows are NaN.
    """

    d_params: pd.DataFrame
    failures: dict[str, int]
    _covariance: Floats

    @cached_property
    def dfbetas(self) -> pd.DataFrame:
        """`d_params` in the fit's standard errors."""
        return self.d_params / np.sqrt(np.diag(self._covariance))

    @cached_property
    def cooks_distance(self) -> tuple[pd.Series, pd.Series]:
        """Cook's distances and, as in statsmodels, their tail probabilities.

        A distance is ``d' inverse(V) d / k``, where ``d`` is a row of `d_params`, ``V`` is the
        fit's covariance and ``k`` its rank. Parameters without a standard error are left out.
        """
        errors = np.sqrt(np.diag(self._covariance))
        known = errors > 0
        # Correlations, unlike covariances, have a rank that does not depend on units.
        sizes, axes = np.linalg.eigh((self._covariance / np.outer(errors, errors))[known][:, known])
        kept = sizes > _LEAST_EIGENVALUE
        changes, rank = self.dfbetas.to_numpy()[:, known], max(1, int(kept.sum()))
        finite = np.where(np.isinf(changes), 0, changes)
        squares = np.square(finite @ axes[:, kept]) @ (1 / sizes[kept])
        squares[np.isinf(changes).any(axis=1)] = np.inf
        index = self.d_params.index
        distances = pd.Series(squares / rank, index, name="cooks_d")
        return distances, pd.Series(chdtrc(rank, squares), index, name="pvalue")

    def summary_frame(self) -> pd.DataFrame:
        """A row for each cluster: ``dfb_`` and each parameter's name, then ``cooks_d``."""
        return self.dfbetas.add_prefix("dfb_").assign(cooks_d=self.cooks_distance[0].to_numpy())

    def __repr__(self) -> str:
        return f"<ClusterInfluence of {len(self.d_params):,} clusters>"


def get_influence(
    estimate: Estimate,
    method: str = "one-step",
    *,
    n_jobs: int | None = None,
    disp: bool | None = None,
) -> ClusterInfluence:
    """How far the estimates would move without each top-level cluster.

    For a cluster with a frequency, it is the influence of one of those that it stands for.

    Parameters
    ----------
    method : {"one-step", "refit"}
        One Newton step from the estimates, which understates the largest changes; or a refit
        without each cluster.
    n_jobs, disp
        For the refits, as in `bootstrap`.

    Returns
    -------
    ClusterInfluence

    Examples
    --------
    >>> import lvmodels as lv
    >>> res = lv.FactorModel.from_formula(
    ...     "y1 + y2 + y3 ~ 1", lv.datasets.load_influenza(), factors=1,
    ...     family="binomial", freq_weights="count").fit()
    >>> res.get_influence().summary_frame().columns[-2:].tolist()
    ['dfb_loading[F1,y3]', 'cooks_d']
    """
    check_choice("method", method, "one-step", "refit")
    design, failures = estimate.source.with_rows(), dict[str, int]()
    labels = design.groupings[0].labels[: design.problem.clusters.size]
    if method == "refit":
        job = partial(_deletion, Refitter.of(estimate), design.problem)
        found, failures = run_refits("Refitting", job, range(len(labels)), n_jobs, disp)
        changes = estimate.params.to_numpy() - replicate_params(estimate, found, len(labels))
    else:
        changes = np.where(estimate.bse.isna(), np.nan, _one_step_changes(estimate))
    frame = pd.DataFrame(changes, index=labels, columns=estimate.parameters.index)
    return ClusterInfluence(frame, failures, estimate.cov_params)


def without_one(problem: Problem, cluster: int) -> Problem:
    """The problem less one of the clusters that this one stands for."""
    frequency = unit_frequencies(problem.clusters).copy()
    frequency[cluster] -= 1
    return recounted(problem, frequency)


def _deletion(refitter: Refitter, problem: Problem, cluster: int) -> Replicate | str:
    return refitter.replicate(without_one(problem, cluster))


def _one_step_changes(estimate: Estimate) -> Floats:
    """``J inverse(information) score`` for each cluster, where ``J`` leads to `params`."""
    fit, problem = estimate.fit, estimate.design.problem
    jacobian = np.nan_to_num(fit.jacobian[estimate.parameters.estimated])
    if (scores := fit.cluster_scores) is None:
        with threads():
            likelihood = Likelihood(problem, fit.options.integration, fit.options.points)
            scores = likelihood.at(fit.values, 1, by_cluster=True).cluster_scores @ jacobian
    if (sampling := problem.clusters.sampling) is not None:
        scores = scores * sampling[:, None]
    return scores @ inverse_information(fit.information, estimate.findings.flat) @ jacobian.T
