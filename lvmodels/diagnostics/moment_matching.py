"""The thresholds and correlations of latent responses, and matching those of two models."""

from collections.abc import Container
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.canonical import canonical_matrix
from lvmodels.core.differentiation import directional
from lvmodels.core.structure import arrow_table
from lvmodels.core.weights import unit_weights
from lvmodels.data.dataset import as_frame
from lvmodels.design.design import Design
from lvmodels.diagnostics.latent_responses import LatentResponses
from lvmodels.diagnostics.observations import Observations, hash_rows
from lvmodels.estimate.starts.values import start_values
from lvmodels.families import Range
from lvmodels.inference.estimate import Estimate, estimate_of
from lvmodels.inference.groups import by_group
from lvmodels.parallel import threads
from lvmodels.text import listing

# A table of more correlations would take over 200 MB.
_MOST_CORRELATIONS = 25_000_000
# Correlations are matched in a few groups of covariates, and in more while they are this few.
_FEW_GROUPS, _FEW_CORRELATIONS = 3, 2000
# Moments that differ by less are the same. The solver runs to rounding, to get well within that.
_MATCHED = 1e-6
_SOLVER = {"ftol": 1e-10, "xtol": 1e-14, "gtol": 1e-15, "max_nfev": 200}
# Correlations are valid if their least eigenvalue is above minus the first of these. Invalid ones
# are pushed as far inside as the second, where they serve as a start.
_ROUNDING, _LEAST_EIGENVALUE = 1e-9, 0.02


class LatentMoments(NamedTuple):
    """The normalised latent responses. See `LatentResults.latent_moments`."""

    thresholds: pd.Series | pd.DataFrame
    corr: pd.DataFrame


def latent_moments(estimate: Estimate, exog: Any = None) -> LatentMoments:
    r"""The thresholds and correlations of the latent responses.

    A response is 1 when :math:`y^* = \text{predictor} + \text{error}` is above zero. The
    error's variance is 1 for probit and :math:`\pi^2/3` for logit. The threshold is
    :math:`\tau = E(y^*) / \text{SD}(y^*)`, so that under probit :math:`P(y = 1) = \Phi(\tau)`.
    An ordinal response has :math:`(E(y^*) - \text{cut}) / \text{SD}(y^*)` for each cut, which
    gives :math:`P(y > k)`. A Gaussian response is its own latent response.

    Parameters
    ----------
    exog : DataFrame or dict, optional
        Covariates; by default each item's average. In wide data a row is a subject. In long
        data a row is a response, and the rows are of one cluster unless grouping columns say
        otherwise.

    Returns
    -------
    LatentMoments
        ``thresholds`` (a Series) and ``corr`` (items by items). For several subjects,
        ``thresholds`` has a row for each, and ``corr`` a block for each. So it is for groups.

    Examples
    --------
    >>> import lvmodels as lv
    >>> moments = lv.FactorModel.from_formula(
    ...     "y1 + y2 + y3 + y4 ~ 1", lv.datasets.load_influenza(), factors=1,
    ...     family="binomial", link="probit", freq_weights="count").fit().latent_moments()
    >>> print(f"{moments.thresholds['y1']:.2f}")
    -0.91
    """
    design, groups, together = estimate.model_design, None, False
    if exog is None and (views := by_group(estimate)):
        each, by = {level: latent_moments(view) for level, view in views.items()}, design.spec.by
        return LatentMoments(
            pd.DataFrame({k: own.thresholds for k, own in each.items()}).T.rename_axis(by),
            pd.concat({level: own.corr for level, own in each.items()}, names=[by]),
        )
    if exog is None:
        design = estimate.source.with_rows()
    else:
        exog = as_frame(exog)
        columns = {name for grouping in design.groupings for name in grouping.columns}
        together = design.spec.wide or not columns <= {*exog.columns}
        design = design.for_data(exog, responses=False, groups=not together)
        _check_exog(design)
        groups = np.arange(len(design.index)) if design.spec.wide else None
    by_row = exog is not None and not design.spec.wide
    responses = LatentResponses(Observations(design), groups, by_row)
    (thresholds,), (parts,), _ = responses.at(estimate.maximum.values)
    corr = responses.correlations(parts, together)
    labels, names = responses.labels, responses.threshold_labels
    if len(thresholds) == 1:
        return LatentMoments(pd.Series(thresholds[0], names), pd.DataFrame(corr[0], labels, labels))
    blocks = pd.MultiIndex.from_product([design.index.to_flat_index(), labels])
    return LatentMoments(
        pd.DataFrame(thresholds, design.index, names),
        pd.DataFrame(np.concatenate(corr), blocks, labels),
    )


def _check_exog(design: Design) -> None:
    for reason, rows in design.dropped.items():
        raise ValueError(
            f"Row {design.index[rows[0]]!r} of exog has a {reason}. Fill it in or drop it."
        )
    count = len(design.index)
    size = count * len(design.responses) ** 2 if design.spec.wide else count**2
    if size > _MOST_CORRELATIONS:
        raise ValueError(
            f"The {count:,} rows of exog give {size:,} correlations; the limit is "
            f"{_MOST_CORRELATIONS:,}. Pass the few rows that are of interest."
        )


def match_moments(design: Design, results: Any) -> pd.Series:
    """This model's parameters that give the latent responses the moments of another fit.

    The thresholds and correlations of `LatentResults.latent_moments` are matched, at all
    values of the covariates. This is the general form of equations 23 to 26 of Rabe-Hesketh
    and Skrondal (2001). So is the correlation between two trials of one response, if this
    model can. Between probit models the likelihood is then the same. If the moments do not
    determine every parameter, the result is one of the solutions.

    Parameters
    ----------
    results : LatentResults
        A fit of any model with this one's items.

    Returns
    -------
    Series
        Laid out as ``params``, for `loglike` or as ``start_params``.

    Raises
    ------
    ValueError
        If no parameters match. It names the moment that is out of reach, or the correlation
        that would have to exceed 1.

    Examples
    --------
    >>> import lvmodels as lv
    >>> flu = lv.datasets.load_influenza()
    >>> options = {"factors": 1, "family": "binomial", "freq_weights": "count"}
    >>> logit = lv.FactorModel.from_formula("y1 + y2 + y3 + y4 ~ 1", flu, **options).fit()
    >>> probit = lv.FactorModel.from_formula(
    ...     "y1 + y2 + y3 + y4 ~ 1", flu, link="probit", **options)
    >>> print(f"{(logit.params / probit.match_moments(logit)).mean():.4f}")  # pi / sqrt(3)
    1.8138
    """
    estimate = estimate_of(results, "results")
    problem = design.problem
    if problem.structure.mixtures:
        raise ValueError(
            "Means and correlations do not determine latent classes or mass points. Call "
            "match_moments on a model with normal latent variables."
        )
    own, other = design, estimate.model_design
    if own.spec.wide == other.spec.wide and _has_columns_for(own, other):
        # This model's rows serve both, whatever data the other was fitted to.
        rows = own.frame.iloc[own.used]
        own, other = (one.for_data(rows, responses=False) for one in (own, other))
    else:
        estimate.fitted_design()

    def matched(with_trials: set[str]) -> Floats:
        reader, source = side_by_side(own, other, with_trials)
        return _matching_values(reader, source.at(estimate.maximum.values), start_values(problem))

    values = None
    with threads():
        if with_trials := _items_with_trials(design):
            with suppress(ValueError):
                values = matched(with_trials)
        values = matched(set()) if values is None else values
    values = canonical_matrix(problem, values) @ values
    estimated = np.isnan(problem.structure.restrictions.fixed)
    return pd.Series(values, index=problem.structure.names)[estimated]


def _has_columns_for(own: Design, other: Design) -> bool:
    weights = {*other.spec.freq_weights.values(), *other.spec.sampling_weights.values()}
    return {*other.frame} - weights <= {*own.frame}


class MomentReader(NamedTuple):
    """Reads one model's moments in the order that it shares with another."""

    responses: LatentResponses
    thresholds: tuple[Ints, Ints]  # group and threshold
    pairs: tuple[Ints, Ints, Ints, Ints]  # group, the number of levels shared, and two items
    scales: tuple[Ints, Ints]  # group and item, for responses whose own units matter

    @property
    def correlated(self) -> int:
        """The groups whose correlations are read."""
        return int(self.pairs[0].max(initial=-1)) + 1

    def stacked(self, values: Floats) -> Floats:
        """(stack, moments), analytic in a stack of values."""
        thresholds, by_level, sd = self.responses.stacked(values, self.correlated)
        corr = np.insert(by_level, 0, 0, axis=2).cumsum(axis=2)
        parts = [thresholds[:, *self.thresholds], corr[:, *self.pairs], np.log(sd[:, *self.scales])]
        return np.concatenate(parts, axis=1)

    def at(self, values: Floats) -> Floats:
        return self.stacked(values[None])[0]

    def threshold_sds(self, values: Floats) -> Floats:
        """The SD of the latent response that each threshold cuts."""
        group, threshold = self.thresholds
        return self.responses.at(values, 0).sd[0, group, self.responses.threshold_items[threshold]]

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


def _items_with_trials(design: Design) -> set[str]:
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
) -> tuple[MomentReader, MomentReader]:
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
        MomentReader(one, (at, threshold), (group, depths[0][step], left, right), (where, scaled)),
        MomentReader(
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
    return np.array([one.family.normal for one in design.responses])[responses.response]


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


def _matching_values(reader: MomentReader, target: Floats, start: Floats) -> Floats:
    """The values, from ``start`` on, whose moments are ``target``."""
    structure = reader.responses.structure
    values, misfit = _closest(reader, target, start, confined=False)
    if np.abs(misfit).max() > _MATCHED:
        worst = int(np.abs(misfit[: len(target)]).argmax())
        raise ValueError(
            f"No parameters of this model give those moments. At the closest, "
            f"{reader.describe(worst)} is {target[worst] + misfit[worst]:.4g} in place of "
            f"{target[worst]:.4g}. Remove a constraint or add a latent variable."
        )
    if np.linalg.eigvalsh(structure.correlation_matrix(values))[:1].sum() >= -_ROUNDING:
        return values
    inside, misfit = _closest(reader, target, values, confined=True)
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


def _closest(
    reader: MomentReader, target: Floats, start: Floats, confined: bool
) -> tuple[Floats, Floats]:
    """Least squares, with its misfit. Unless ``confined``, correlations may take any value."""
    from scipy.optimize import least_squares

    structure = reader.responses.structure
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
        return np.append(reader.at(values) - target, shortfall(values)[0])

    def jacobian(x: Floats) -> Floats:
        values = origin + basis @ x
        return np.vstack([directional(reader.stacked, values, basis.T).T, shortfall(values)[1]])

    x = start[free]
    if len(free):
        lower = np.where(structure.of_range(Range.POSITIVE)[free], 0, -np.inf)
        x = least_squares(residuals, x, jacobian, (lower, np.inf), x_scale="jac", **_SOLVER).x
    return origin + basis @ x, residuals(x)
