"""Whether two fitted models say the same about the data."""

from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.structure import Kind, arrow_table
from lvmodels.core.weights import unit_weights
from lvmodels.design.design import Design
from lvmodels.diagnostics.comparison import check_same_data
from lvmodels.diagnostics.fit_checks import FitCheckMixin
from lvmodels.diagnostics.latent_responses import LatentResponses, Standardised
from lvmodels.diagnostics.observations import Observations, hash_rows
from lvmodels.display.tables import Report, Table, number
from lvmodels.estimate.accuracy import promised
from lvmodels.text import listing

# Correlations are matched in a few groups of covariates, and in more while they are this few.
_FEW_GROUPS, _FEW_CORRELATIONS = 3, 2000
_MATCHED = 1e-6
_LEAST_EIGENVALUE = 0.02


class Side(NamedTuple):
    """Reads one model's moments in the order that it shares with another."""

    responses: LatentResponses
    thresholds: tuple[Ints, Ints]  # group and threshold
    pairs: tuple[Ints, Ints, Ints, Ints]  # group, the number of levels shared, and two items
    scales: tuple[Ints, Ints]  # group and item, for responses whose own units matter

    @property
    def correlated(self) -> int:
        """The groups whose correlations are read."""
        return int(self.pairs[0].max(initial=-1)) + 1

    def read(self, moments: Standardised) -> Floats:
        """(stack, moments)."""
        thresholds, by_level, sd = moments
        corr = np.insert(by_level, 0, 0, axis=2).cumsum(axis=2)
        parts = [thresholds[:, *self.thresholds], corr[:, *self.pairs], np.log(sd[:, *self.scales])]
        return np.concatenate(parts, axis=1)

    def at(self, values: Floats) -> Floats:
        return self.read(self.responses.at(values, self.correlated))[0]

    def describe(self, number: int) -> str:
        labels = self.responses.labels
        if number < len(self.thresholds[1]):
            return f"the threshold of {self.responses.threshold_labels[self.thresholds[1][number]]}"
        number -= len(self.thresholds[1])
        if number < len(self.pairs[1]):
            _, shared, first, second = (index[number] for index in self.pairs)
            where = f" in different units of level {shared + 1}"
            where *= bool(shared < len(self.responses.meetings))
            return f"the correlation of {labels[first]} and {labels[second]}{where}"
        return f"the log SD of {labels[self.scales[1][number - len(self.pairs[1])]]}"


def items_with_trials(design: Design) -> set[str]:
    """The labels of those with more than one trial in some row."""
    observations = Observations(design)
    return {
        observations.labels[item]
        for part in observations.parts
        if part.section.trials is not None
        for item in np.unique(observations.items(part)[part.section.trials > 1])
    }


def side_by_side(
    first: Design, second: Design, with_trials: Container[str] = ()
) -> tuple[Side, Side]:
    """Moments of the same items, in enough groups of covariates to determine every slope.

    Items ``with_trials`` add the correlation between two trials of one response.
    """
    both = Observations(first), Observations(second)
    groups = _common_groups(*both)
    one, other = (LatentResponses(*pair) for pair in zip(both, groups, strict=True))
    items = pd.Index(other.labels).get_indexer(pd.Index(one.labels))
    if (items < 0).any():
        raise ValueError(
            f"The models have different items: {listing(one.labels)} against "
            f"{listing(other.labels)}. In long data, name the items with item=."
        )
    counts = np.bincount(one.threshold_items)
    for item in np.flatnonzero(counts != np.bincount(other.threshold_items)[items]):
        raise ValueError(
            f"{one.labels[item]!r} has different numbers of categories in the two models. Give it "
            "the same family and categories in both."
        )
    owner = one.threshold_items
    cut = np.arange(len(owner)) - np.searchsorted(owner, owner)
    thresholds = np.searchsorted(other.threshold_items, items[owner]) + cut
    count = min(one.groups, other.groups)
    present = one.present[:count] & other.present[:count, items]
    at, threshold = np.nonzero(present[:, owner])
    depths = _common_depths(first, second)
    meetings = np.array(
        [
            _meet(one, depths[0], step) | _meet(other, depths[1], step)[np.ix_(items, items)]
            for step in range(len(depths[0]))
        ]
    )
    meetings[-1] |= np.diag([label in with_trials for label in one.labels])
    some = present[: max(_FEW_GROUPS, _FEW_CORRELATIONS // max(1, meetings.sum())), None]
    group, step, left, right = np.nonzero(np.triu(some[..., None] & some[:, :, None] & meetings))
    gaussian = _is_gaussian(first, one) & _is_gaussian(second, other)[items]
    where, scaled = np.nonzero(present & gaussian)
    return (
        Side(one, (at, threshold), (group, depths[0][step], left, right), (where, scaled)),
        Side(
            other,
            (at, thresholds[threshold]),
            (group, depths[1][step], items[left], items[right]),
            (where, items[scaled]),
        ),
    )


def _common_depths(first: Design, second: Design) -> list[Ints]:
    """For each level that either model has, how many of each one's levels hold its units."""
    sizes = [
        [unit_weights(one.problem, level).sum() for level in range(len(one.problem.levels))]
        for one in (first, second)
    ]
    if len(sizes[0]) == len(sizes[1]):
        return [np.arange(len(sizes[0])) + 1] * 2
    return [np.searchsorted(own, np.union1d(sizes[0], sizes[1]), side="right") for own in sizes]


def _meet(responses: LatentResponses, depths: Ints, step: int) -> Bools:
    """The pairs that meet at this step, if it is one of the model's own levels."""
    is_own = depths[step] > (depths[step - 1] if step else 0)
    return responses.meetings[depths[step] - 1] & is_own


def _is_gaussian(design: Design, responses: LatentResponses) -> Bools:
    return np.array([one.family == "gaussian" for one in design.responses])[responses.response]


def _common_groups(first: Observations, second: Observations) -> list[Ints]:
    """Rows grouped at random by their covariates' values, in the same way for both."""
    frames = [one.design.frame[one.covariates] for one in (first, second)]
    same_layout = first.design.spec.wide == second.design.spec.wide
    if same_layout and frames[0].index.equals(frames[1].index):
        hashes = [hash_rows(frames[0]) + hash_rows(frames[1])] * 2
    else:
        shared = [name for name in frames[0] if name in frames[1]]
        hashes = [hash_rows(frame[shared]) for frame in frames]
    sections = (*first.problem.sections, *second.problem.sections)
    columns = max(section.n_columns for section in sections)
    kinds = np.unique(hashes[0][first.design.used])
    count = min(len(kinds), 2 * columns + 2)
    return [np.searchsorted(kinds, own) % count for own in hashes]


def matching_values(side: Side, target: Floats, start: Floats) -> Floats:
    """The values, from ``start`` on, whose moments are ``target``."""
    structure = side.responses.structure
    values, misfit = _closest(side, target, start, confined=False)
    if np.abs(misfit).max() > _MATCHED:
        worst = int(np.abs(misfit[: len(target)]).argmax())
        raise ValueError(
            f"No parameters of this model give those moments. At the closest, "
            f"{side.describe(worst)} is {target[worst] + misfit[worst]:.4g} in place of "
            f"{target[worst]:.4g}. Remove a constraint or add a latent variable."
        )
    if np.linalg.eigvalsh(structure.correlation_matrix(values))[:1].sum() >= -1e-9:
        return values
    inside, misfit = _closest(side, target, values, confined=True)
    if np.abs(misfit).max() <= _MATCHED:
        return inside
    correlations = arrow_table(structure.correlations)[2]
    worst = correlations[np.abs(values[correlations]).argmax()]
    need = f"{structure.names[worst]} = {values[worst]:.4g}"
    fault = "which is not between -1 and 1"
    if abs(values[worst]) <= 1:
        fault = "and with the others that is not a correlation matrix"
    raise ValueError(
        f"To match those moments this model would need the correlation {need}, {fault}. Its "
        "latent variables have too small a share of the latent responses' variance: fix their SDs "
        "at a larger value."
    )


def _closest(side: Side, target: Floats, start: Floats, confined: bool) -> tuple[Floats, Floats]:
    """Least squares, with its misfit. Unless ``confined``, correlations may take any value."""
    from scipy.optimize import least_squares

    structure = side.responses.structure
    restrictions = structure.restrictions
    origin, basis, free = restrictions.origin, restrictions.basis, restrictions.free
    first, second, correlations = arrow_table(structure.correlations)

    def shortfall(values: Floats) -> tuple[float, Floats]:
        """How far the least eigenvalue of the correlations is below its floor, with the slope."""
        spectrum, axes = np.linalg.eigh(structure.correlation_matrix(values))
        if not confined or spectrum[0] > _LEAST_EIGENVALUE:
            return 0.0, np.zeros(len(free))
        slope = -2 * (axes[first, 0] * axes[second, 0]) @ basis[correlations]
        return _LEAST_EIGENVALUE - spectrum[0], slope

    def residuals(x: Floats) -> Floats:
        values = origin + basis @ x
        return np.append(side.at(values) - target, shortfall(values)[0])

    def jacobian(x: Floats) -> Floats:
        values, responses = origin + basis @ x, side.responses
        nudged = side.read(responses.nudged(values, basis, side.correlated))
        return np.vstack([responses.slopes(nudged).T, shortfall(values)[1]])

    x = start[free]
    if len(free):
        lower = np.where(structure.of_kind(Kind.SD, Kind.DISPERSION)[free], 0, -np.inf)
        tolerances = {"ftol": 1e-10, "xtol": 1e-14, "gtol": 1e-15, "max_nfev": 200}
        x = least_squares(residuals, x, jacobian, (lower, np.inf), x_scale="jac", **tolerances).x
    return origin + basis @ x, residuals(x)


# Fits within one unit of log-likelihood, or 2 of AIC, are as good as each other. For nested models
# the distance is about the likelihood-ratio statistic, so the two limits agree.
_ALMOST_LOGLIKE = 1.0
_ALMOST_DISTANCE = 2.0
# What the accuracy of a fit leaves of a difference between equal models.
_SAME_DISTANCE = 0.01
_SAME_SHARE = 0.03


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


class _Clusters(NamedTuple):
    """Averages over the clusters that have the same data."""

    weight: Floats
    loglike: Floats
    scores: Floats


def equivalence(a: FitCheckMixin, b: FitCheckMixin) -> Equivalence:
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
    from lvmodels.diagnostics.observations import common_clusters
    from lvmodels.diagnostics.patterns import why_no_patterns

    check_same_data({"a": a, "b": b})
    designs = a._model._fitted_design(), b._model._fitted_design()
    gap = a.llf - b.llf
    scale = a._weight_scale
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
        accuracy = sum(promised(r.llf / scale, r.integration.dimensions).loglike for r in (a, b))
        if (
            abs(gap) <= accuracy * scale
            and distance <= max(_SAME_DISTANCE, accuracy / 2)
            and a._rank == b._rank
            and ((scales_agree and _links(a) == _links(b)) or _saturated(a))
            and _spans(one, other)
            and _spans(other, one)
        ):
            status = "equivalent"
            reason = "The models are one family of distributions in different parameters."
    return Equivalence(status, reason, gap, distance, probability, thresholds, corr)


def _clusters(results: FitCheckMixin, numbers: Ints) -> _Clusters:
    from lvmodels.diagnostics.goodness import by_cluster

    problem, fit = results._model._design.problem, results._maximum
    found, weight = by_cluster(problem, fit, order=1), unit_weights(problem, 0)
    totals = np.bincount(numbers, weight)
    mean = sparse.csr_array((weight / totals[numbers], (numbers, np.arange(len(numbers)))))
    moving = np.isnan(problem.structure.restrictions.fixed)
    scores = np.nan_to_num(np.asarray(found.cluster_scores)) @ np.nan_to_num(fit.jacobian[moving])
    return _Clusters(totals, mean @ found.cluster_loglike, mean @ scores)


def _spans(one: _Clusters, other: _Clusters) -> bool:
    """Whether the first model's scores can reproduce the other's."""
    given, wanted = (np.sqrt(one.weight)[:, None] * own.scores for own in (one, other))
    residuals = wanted - given @ np.linalg.lstsq(given.T @ given, given.T @ wanted, rcond=1e-12)[0]
    lengths = np.linalg.norm(wanted, axis=0)
    limits = _SAME_SHARE * lengths + 1e-4 * lengths.max(initial=0)
    return bool((np.linalg.norm(residuals, axis=0) <= limits).all())


def _links(results: FitCheckMixin) -> set[str]:
    return {response.link for response in results._model._design.responses}


def _saturated(results: FitCheckMixin) -> bool:
    from lvmodels.diagnostics.patterns import why_no_patterns

    return not why_no_patterns(results._model._design.problem) and results.gof().df <= 0


def _moment_differences(a: FitCheckMixin, b: FitCheckMixin) -> tuple[float, float, bool]:
    """The largest differences in thresholds and correlations; and whether the shapes agree.

    Unless the error is normal, the shape of a latent response depends on the error's share
    of the variance.
    """

    try:
        one, other = side_by_side(a._model._design, b._model._design)
    except ValueError:
        return np.nan, np.nan, True
    change = np.abs(one.at(a._maximum.values) - other.at(b._maximum.values))
    thresholds, corr, _ = np.split(change, np.cumsum([len(one.thresholds[0]), len(one.pairs[0])]))
    sds = [
        side.responses.at(results._maximum.values, 0).sd[0, at, side.responses.threshold_items[k]]
        for side, results in ((one, a), (other, b))
        for at, k in [side.thresholds]
    ]
    agree = _links(a) <= {"probit", "identity"} or np.allclose(sds[0], sds[1], rtol=_SAME_SHARE)
    return float(thresholds.max()), float(corr.max()) if len(corr) else np.nan, agree
