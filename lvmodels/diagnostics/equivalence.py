"""Whether two fitted models say the same about the data."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lvmodels.arrays import Floats, Ints
from lvmodels.core.weights import unit_weights
from lvmodels.diagnostics.comparison import check_same_data, joint_accuracy
from lvmodels.diagnostics.goodness import by_cluster, gof, why_no_patterns
from lvmodels.diagnostics.identification.verdict import fitted_weight_scale, identified_rank
from lvmodels.diagnostics.moment_matching import side_by_side
from lvmodels.diagnostics.observations import common_clusters
from lvmodels.display.tables import Report, Table, number
from lvmodels.inference.estimate import Estimate

# Fits within one unit of log-likelihood, or 2 of AIC, are as good as each other. For nested models
# the distance is about the likelihood-ratio statistic, so the two limits agree.
_ALMOST_LOGLIKE = 1.0
_ALMOST_DISTANCE = 2.0
# What the accuracy of a fit leaves of a difference between equal models.
_SAME_DISTANCE = 0.01
_SAME_SHARE = 0.03
# Scores under this share of the largest are lost in its error.
_NEGLIGIBLE_SCORE = 1e-4
# A smaller eigenvalue of the scores' cross-products, as a share of the largest, is rounding.
_SINGULAR = 1e-12


@dataclass(frozen=True, repr=False)
class Equivalence:
    """The verdict of `equivalence`, with its evidence. What does not apply is NaN.

    Attributes
    ----------
    status : {"equivalent", "empirically equivalent", "different"}
    reason : str
    llf_difference : float
        ``a.llf - b.llf``.
    distance : float
        The sum over clusters of the squared difference between their two log-likelihoods.
    probability_difference : float
        The largest difference in the probability of an observed pattern.
    threshold_difference, corr_difference : float
        The largest differences in the moments of the latent responses.
    """

    status: str
    reason: str
    llf_difference: float
    distance: float
    probability_difference: float
    threshold_difference: float
    corr_difference: float

    def summary(self) -> Report:
        """The verdict and its evidence, to print or export."""
        evidence = {
            "Difference in log-likelihood": self.llf_difference,
            "Distance over clusters": self.distance,
            "Largest in a pattern's probability": self.probability_difference,
            "Largest in a threshold": self.threshold_difference,
            "Largest in a latent correlation": self.corr_difference,
        }
        rows = [[f"{name}:", number(x)] for name, x in evidence.items() if not np.isnan(x)]
        return Report([Table("Equivalence", [["Status:", self.status], *rows])], [self.reason])

    def __repr__(self) -> str:
        return self.summary().as_text()


class _ClusterFits(NamedTuple):
    """Averages over the clusters that have the same data."""

    weight: Floats
    loglike: Floats
    scores: Floats


def equivalence(a: Any, b: Any) -> Equivalence:
    """Whether two fits to the same data are one model in different parameters, or nearly so.

    The terms are those of Rabe-Hesketh and Skrondal (2001, section 5).

    ``"equivalent"``
        They give every cluster the same likelihood, within the accuracy of a fit, and their
        parameters can move those likelihoods in the same ways. No sample could choose between
        them near these estimates.
    ``"empirically equivalent"``
        They are different models, but their log-likelihoods are within 1 and their
        ``distance`` is under 2. This sample cannot choose between them.
    ``"different"``
        Anything else.

    Parameters
    ----------
    a, b : LatentResults

    Returns
    -------
    Equivalence

    Raises
    ------
    ValueError
        If the fits are to different data.

    Examples
    --------
    >>> import lvmodels as lv
    >>> def fit(**options):
    ...     return lv.FactorModel.from_formula(
    ...         "y1 + y2 + y3 + y4 ~ 1", lv.datasets.load_influenza(), family="binomial",
    ...         factors={"frailty": "y1 + y2 + y3 + y4"}, freq_weights="count", **options).fit()
    >>> lv.equivalence(fit(), fit(identify="first")).status
    'equivalent'
    >>> lv.equivalence(fit(), fit(link="probit")).status
    'empirically equivalent'
    """
    a, b = check_same_data({"a": a, "b": b}, recoded=True)
    designs = a.source.with_rows(), b.source.with_rows()
    gap = a.llf - b.llf
    scale = fitted_weight_scale(a)
    thresholds, corr, scales_agree = _moment_differences(a, b)
    distance = probability = np.nan
    status, reason = "different", "The fits give the data different likelihoods."
    if numbers := common_clusters(*designs):
        one, other = _clusters(a, numbers[0]), _clusters(b, numbers[1])
        distance = float(one.weight @ (one.loglike - other.loglike) ** 2 / scale)
        if not why_no_patterns(designs[0].problem):
            probability = float(np.abs(np.exp(one.loglike) - np.exp(other.loglike)).max())
    if abs(gap) <= _ALMOST_LOGLIKE * scale and not distance > _ALMOST_DISTANCE:
        status = "empirically equivalent"
        reason = "The models differ, but these data cannot tell their fits apart."
        accuracy = joint_accuracy(a, b, scale)
        if (
            abs(gap) <= accuracy * scale
            and distance <= max(_SAME_DISTANCE, accuracy / 2)
            and identified_rank(a) == identified_rank(b)
            and ((scales_agree and _links(a) == _links(b)) or _saturated(a))
            and _spans(one, other)
            and _spans(other, one)
        ):
            status = "equivalent"
            reason = "The models are one family of distributions in different parameters."
    return Equivalence(status, reason, gap, distance, probability, thresholds, corr)


def _clusters(estimate: Estimate, numbers: Ints) -> _ClusterFits:
    problem, fit = estimate.model_design.problem, estimate.ml
    found, weight = by_cluster(problem, fit, order=1), unit_weights(problem, 0)
    totals = np.bincount(numbers, weight)
    mean = sparse.csr_array((weight / totals[numbers], (numbers, np.arange(len(numbers)))))
    moving = np.isnan(problem.structure.restrictions.fixed)
    scores = np.nan_to_num(np.asarray(found.cluster_scores)) @ np.nan_to_num(fit.jacobian[moving])
    return _ClusterFits(totals, mean @ found.cluster_loglike, mean @ scores)


def _spans(one: _ClusterFits, other: _ClusterFits) -> bool:
    """Whether the first model's scores can reproduce the other's."""
    given, wanted = (np.sqrt(one.weight)[:, None] * own.scores for own in (one, other))
    slopes = np.linalg.lstsq(given.T @ given, given.T @ wanted, rcond=_SINGULAR)[0]
    residuals = wanted - given @ slopes
    lengths = np.linalg.norm(wanted, axis=0)
    limits = _SAME_SHARE * lengths + _NEGLIGIBLE_SCORE * lengths.max(initial=0)
    return bool((np.linalg.norm(residuals, axis=0) <= limits).all())


def _links(estimate: Estimate) -> set[str]:
    return {response.family.link for response in estimate.model_design.responses}


def _saturated(estimate: Estimate) -> bool:
    return not why_no_patterns(estimate.model_design.problem) and gof(estimate).df <= 0


def _moment_differences(a: Estimate, b: Estimate) -> tuple[float, float, bool]:
    """The largest differences in thresholds and correlations; and whether the shapes agree.

    Unless the error is normal, the shape of a latent response depends on the error's share
    of the variance.
    """
    try:
        one, other = side_by_side(a.model_design, b.model_design)
    except ValueError:
        return np.nan, np.nan, True
    change = np.abs(one.at(a.ml.values) - other.at(b.ml.values))
    thresholds, corr, _ = np.split(change, np.cumsum([len(one.thresholds[0]), len(one.pairs[0])]))
    sds = one.threshold_sds(a.ml.values), other.threshold_sds(b.ml.values)
    normal = all(response.family.normal_error for response in a.model_design.responses)
    agree = normal or np.allclose(sds[0], sds[1], rtol=_SAME_SHARE)
    return float(thresholds.max()), float(corr.max()) if len(corr) else np.nan, agree
