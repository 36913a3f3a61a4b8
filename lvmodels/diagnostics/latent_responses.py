"""The thresholds and correlations of the latent responses ``y* = predictor + error``.

At given covariates an item's predictor is ``a + l @ eta``. With ``m`` and ``V`` the mean and
covariance of the latent variables ``eta``, and ``V_k`` the part of ``V`` from level ``k``::

    E(y*) = a + l @ m + E(error)          Var(y*) = l @ V @ l + Var(error)
    threshold = (E(y*) - cut) / SD(y*)    part_k(i, j) = l_i @ V_k @ l_j / (SD(y*_i) SD(y*_j))

An item without cuts has one at zero. The correlation of two responses is the sum of the parts of
the levels at which they share a unit. The covariance of errors belongs to the innermost.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.problem import Section, is_membership
from lvmodels.core.weights import unit_weights
from lvmodels.design.design import Design
from lvmodels.diagnostics.observations import Observations
from lvmodels.families import Range, Role
from lvmodels.inference.moments import (
    AveragePredictors,
    AverageTerms,
    LatentDistribution,
    shares_from_log_odds,
)


class Standardised(NamedTuple):
    """Each array begins with the axis of a stack of parameter values, then that of groups."""

    thresholds: Floats  # (..., thresholds)
    # (..., levels, items, items): each level's part in the correlation of two responses
    parts: Floats
    sd: Floats  # (..., items)


class LatentResponses:
    """Each item's latent response, at its average covariates in each of some groups of rows.

    Parameters
    ----------
    groups : array of int, optional
        For each row of the frame, from 0; by default there is one group.
    by_row : bool
        Whether each row of long data is an item of its own.
    """

    def __init__(
        self, observations: Observations, groups: Ints | None = None, by_row: bool = False
    ) -> None:
        design, parts = observations.design, observations.parts
        _check_latent_responses(design)
        self.structure = design.problem.structure
        self._positive = self.structure.of_range(Range.POSITIVE)
        groups = np.zeros(len(design.index), dtype=int) if groups is None else groups
        self.groups = int(groups.max()) + 1
        self.labels = list(design.index[design.used]) if by_row else observations.labels
        items = [
            np.searchsorted(design.used, part.rows) if by_row else observations.items(part)
            for part in parts
        ]
        self.meetings = _meetings(observations, items, len(self.labels))
        self.response = np.zeros(len(self.labels), dtype=int)
        for part, own in zip(parts, items, strict=True):
            self.response[own] = part.response
        self._occasions = _occasions(observations, items, len(self.labels))
        self._families = {part.response: part.section.family for part in parts}

        # A cell is an item in a group. The averages of its predictors are numbered in one run.
        most = max(family.n_predictors for family in self._families.values())
        size = self.groups * len(self.labels)
        numbers = np.arange(size * most).reshape(size, most)
        cells = [
            groups[p.rows] * len(self.labels) + own for p, own in zip(parts, items, strict=True)
        ]
        weights = [observations.weights(part) for part in parts]
        totals = np.bincount(np.concatenate(cells), np.concatenate(weights), size)
        self.present: Bools = totals.reshape(self.groups, -1) > 0
        self._numbers = numbers.reshape(self.groups, -1, most)
        terms = [
            _averages(part.section, own, weight / totals[own], numbers)
            for part, own, weight in zip(parts, cells, weights, strict=True)
        ]

        # Then come the log-odds of each discrete level's classes in each group.
        self._log_odds, count = [], numbers.size
        for mixture in self.structure.mixtures:
            numbers = count + np.arange(self.groups * mixture.classes).reshape(self.groups, -1)
            terms += _membership_averages(design, mixture.level, groups, numbers)
            self._log_odds.append(numbers[:, 1:])
            count += numbers.size
        locations, variables = (
            self._numbers[..., 0].ravel(),
            np.arange(len(self.structure.variables)),
        )
        self._predictors = AveragePredictors(
            self.structure, AverageTerms.joined(terms), count, locations, variables
        )

        names = [
            [f"{label},{cut}" for cut in response.cuts] if response.family.n_cuts else [label]
            for label, response in zip(
                self.labels, (design.responses[number] for number in self.response), strict=True
            )
        ]
        self.threshold_labels = [name for own in names for name in own]
        self.threshold_items = np.repeat(np.arange(len(names)), [len(own) for own in names])
        self._threshold_cuts = np.concatenate([np.arange(len(own)) for own in names])

    def at(self, values: Floats, correlated: int | None = None) -> Standardised:
        """`stacked`, for a stack of one."""
        return self.stacked(values[None], correlated)

    @np.errstate(all="ignore")
    def stacked(self, values: Floats, correlated: int | None = None) -> Standardised:
        """Analytic in the values. Only the first ``correlated`` groups get parts, if given."""
        structure, locations = self.structure, self._numbers[..., 0]
        out_of_range = np.any(values.real[:, self._positive] < 0, axis=1, keepdims=True)
        values = np.where(out_of_range, np.nan, values)
        slopes = LatentDistribution(structure, values).slopes if structure.regressions else None
        constants, loadings = self._predictors.at(values, slopes)
        loadings = loadings.reshape(len(values), *locations.shape, loadings.shape[-1])
        shares = [shares_from_log_odds(constants[:, numbers]) for numbers in self._log_odds]
        latent = LatentDistribution(structure, values[:, None], shares=shares)
        error_mean, error_variance, cuts = self._errors_and_cuts(constants[:, self._numbers])

        # These are (stack, groups, items), and the loadings have the variables as a further axis.
        mean = constants[:, locations] + (loadings @ latent.mean[..., None])[..., 0] + error_mean
        sd = np.sqrt((loadings @ latent.cov * loadings).sum(axis=-1) + error_variance)
        item = self.threshold_items
        thresholds = (mean[..., item] - cuts[..., item, self._threshold_cuts]) / sd[..., item]
        scaled = (loadings / sd[..., None])[:, :correlated]
        parts = [
            scaled @ latent.level_cov(level)[:, :correlated] @ scaled.swapaxes(-2, -1)
            for level in range(len(self.meetings))
        ]
        if residual := structure.residual:
            each = [residual.matrices(self._occasions, residual.coefficients(v)) for v in values]
            shares = (np.sqrt(error_variance) / sd)[:, :correlated, :, None]
            between = np.array(each)[:, None] - np.eye(len(self.labels))
            parts[-1] = parts[-1] + shares * between * shares.swapaxes(-2, -1)
        return Standardised(thresholds, np.stack(parts, axis=2), sd)

    def correlations(self, parts: Floats, together: bool) -> Floats:
        """The correlations of items that share units as in the data, or all if ``together``."""
        shared = np.logical_or.accumulate(self.meetings[::-1])[::-1] | together
        return np.where(np.eye(len(self.labels)), 1, (parts * shared).sum(axis=-3))

    def _errors_and_cuts(self, eta: Floats) -> tuple[Floats, Floats, Floats]:
        """The errors' means and variances, and the cuts, from (..., items, predictors)."""
        mean, variance = np.zeros_like(eta[..., 0]), np.ones_like(eta[..., 0])
        cuts = np.zeros_like(eta)
        for response, family in self._families.items():
            items = self.response == response
            own = eta[..., items, : family.n_predictors]
            variance[..., items] = family.error_variance(list(np.moveaxis(own, -1, 0)))
            mean[..., items] = family.error_mean() * np.sqrt(variance[..., items])
            cuts[..., items, : family.n_cuts] = own[..., family.cuts]
        return mean, variance, cuts


def _check_latent_responses(design: Design) -> None:
    if design.problem.structure.groups and design.problem.structure.residual:
        raise ValueError(
            "With both by= and residual=, the latent responses' moments are given only group by "
            "group. Use latent_moments() without exog."
        )
    if not design.problem.nested:
        raise ValueError(
            "Latent moments are those of a cluster's responses, and these groups are crossed. "
            "See icc() and variances instead."
        )
    for response in design.responses:
        if response.family.error_variance() is None or response.family.places(Role.PROBABILITY):
            raise ValueError(
                f"{response.label!r} is a {response.family} response, which is not a cut of one "
                "latent response. Latent moments need binomial, ordinal or gaussian responses."
            )
        if design.spec.classes and (response.family.n_predictors > 1 or design.spec.scale):
            raise ValueError(
                f"Each class has its own cuts or scale for {response.label!r}, so no one latent "
                "response serves them all. Use class_profiles instead."
            )


def _occasions(observations: Observations, items: list[Ints], size: int) -> Floats:
    """Each item's occasion, if errors are correlated."""
    occasions = np.zeros(size)
    for part, own in zip(observations.parts, items, strict=True):
        if (given := part.section.occasion) is not None:
            occasions[own] = given
            if (occasions[own] != given).any():
                raise ValueError(
                    f"Under residual={observations.design.spec.residual!r} two responses correlate "
                    "by their occasions, so each item or row needs one occasion that the model "
                    "knows. Pass a row for each occasion as exog."
                )
    return occasions


def _averages(section: Section, cells: Ints, shares: Floats, numbers: Ints) -> AverageTerms:
    """From each observation's cell and share in it, and the (cells, predictors) ``numbers``."""
    row = np.arange(len(cells)) if section.row is None else section.row
    seen = np.bincount(cells, minlength=len(numbers)) > 0
    shape = int(seen.sum()), len(section.predictors[0].design)
    averaging = sparse.csr_array((shares, ((np.cumsum(seen) - 1)[cells], row)), shape)
    return AverageTerms.of(section, averaging, numbers[seen, : len(section.predictors)])


def _membership_averages(
    design: Design, level: int, groups: Ints, numbers: Ints
) -> list[AverageTerms]:
    """Those of a discrete level's section, which it lacks if it has one class."""
    found, weight = [], unit_weights(design.problem, level)
    for section, source in zip(design.problem.sections, design.sources, strict=True):
        if is_membership(section) and section.level == level:
            own = groups[source.rows]
            found.append(_averages(section, own, weight / np.bincount(own, weight)[own], numbers))
    return found


def _meetings(observations: Observations, items: list[Ints], size: int) -> Bools:
    """(levels, items, items): whether two responses can share a unit here, but none within it."""
    levels, item = observations.problem.levels, np.concatenate(items)
    if observations.design.spec.wide:
        meetings = np.ones((len(levels), size, size), dtype=bool)
        np.fill_diagonal(meetings[-1], False)
        return meetings
    pairs = []
    for depth, level in enumerate(levels):
        units = np.concatenate([observations.units(part, depth) for part in observations.parts])
        table = sparse.csr_array((np.ones(len(units)), (item, units)), (size, level.size))
        pairs.append((table @ table.T).toarray())
    return np.diff([*pairs, np.diag(np.bincount(item, minlength=size))], axis=0) < 0
