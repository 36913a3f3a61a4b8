"""The means and covariances of the latent responses ``y* = predictor + error``."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.charts import printed_chart
from lvmodels.core.coefficients import CoefficientMap
from lvmodels.core.differentiation import COMPLEX_STEP
from lvmodels.core.problem import Section, is_membership
from lvmodels.core.structure import arrow_table
from lvmodels.core.weights import unit_weights
from lvmodels.design.design import Design
from lvmodels.diagnostics.observations import Observations

_GUMBEL_MEAN = np.euler_gamma * np.sqrt(6) / np.pi  # in standard deviations
_ERROR_MEANS = {"cloglog": _GUMBEL_MEAN, "loglog": -_GUMBEL_MEAN}


class Standardised(NamedTuple):
    """Each array begins with the axis of a stack of parameter values, then that of groups."""

    thresholds: Floats  # (..., thresholds)
    # (..., levels, items, items): each level's part in the correlation of two responses
    parts: Floats
    sd: Floats  # (..., items)


class _Average(NamedTuple):
    """A section's share in the average predictors of some cells."""

    number: int
    cells: Ints
    designs: list[Floats]
    offsets: list[Floats]


def _why_no_latent_responses(design: Design) -> str | None:
    """Why a model has no latent responses, if it has none."""
    for response in design.responses:
        if response.family not in ("binomial", "ordinal", "gaussian"):
            return (
                f"{response.label!r} is a {response.family} response, which is not a cut of one "
                "latent response. Latent moments need binomial, ordinal or gaussian responses."
            )
        if design.spec.classes and (response.family != "binomial" or design.spec.scale):
            return (
                f"Each class has its own cuts or scale for {response.label!r}, so no one latent "
                "response serves them all. Use class_profiles instead."
            )
    return None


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
        self,
        observations: Observations,
        groups: Ints | None = None,
        by_row: bool = False,
    ) -> None:
        design, problem = observations.design, observations.problem
        if reason := _why_no_latent_responses(design):
            raise ValueError(reason)
        self.structure, self._design = problem.structure, design
        # Without its correlations, a structure's dimensions are the standardised variables.
        apart = replace(problem, structure=replace(self.structure, correlations=()))
        self._chart = printed_chart(apart.structure)
        self._map, self._live = CoefficientMap(apart, self._chart), apart.live()
        groups = np.zeros(len(design.index), dtype=int) if groups is None else groups
        self.groups = int(groups.max()) + 1

        parts = observations.parts
        items = [
            np.searchsorted(design.used, part.rows) if by_row else observations.items(part)
            for part in parts
        ]
        self.labels = list(design.index[design.used]) if by_row else observations.labels
        self.response = np.zeros(len(self.labels), dtype=int)
        cells, weights = [], [observations.weights(part) for part in parts]
        for part, own in zip(parts, items, strict=True):
            self.response[own] = part.response
            cells.append(groups[part.rows] * len(self.labels) + own)
        size = self.groups * len(self.labels)
        totals = sum(np.bincount(*pair, size) for pair in zip(cells, weights, strict=True))
        self.present: Bools = np.reshape(totals, (self.groups, -1)) > 0
        self._averages = [
            _average(part.number, part.section, own, weight / np.take(totals, own))
            for part, own, weight in zip(parts, cells, weights, strict=True)
        ]
        self._memberships = []
        for number, section in enumerate(problem.sections):
            if is_membership(section):
                own = groups[design.sources[number].rows]
                weight = unit_weights(problem, section.level)
                shares = weight / np.bincount(own, weight)[own]
                self._memberships.append(_average(number, section, own, shares))
        self.meetings = _meetings(observations, items, len(self.labels))

        self.threshold_labels, owners = [], []
        for number, label in enumerate(self.labels):
            response = design.responses[self.response[number]]
            names = [label]
            if response.family == "ordinal":
                names = [f"{label},{cut}" for cut in response.cuts]
            self.threshold_labels += names
            owners += [(number, cut) for cut in range(len(names))]
        self.threshold_items, self._threshold_cuts = np.array(owners).T

    def at(self, values: Floats, correlated: int | None = None) -> Standardised:
        """A stack of one. Only the first ``correlated`` groups get correlations, if given."""
        found = self._map.at(values[self._chart.coordinates], 0)
        return self._moments(found.value[None], values[None], correlated)

    def correlations(self, parts: Floats, together: bool) -> Floats:
        """The correlations of items that share units as in the data, or all if ``together``."""
        shared = np.logical_or.accumulate(self.meetings[::-1])[::-1] | together
        return np.where(np.eye(len(self.labels)), 1, (parts * shared).sum(axis=-3))

    def nudged(self, values: Floats, directions: Floats, correlated: int) -> Standardised:
        """`at` a tiny imaginary step along each column, from which `slopes` reads derivatives."""
        found = self._map.at(values[self._chart.coordinates], 1)
        change = (found.jacobian @ directions[self._chart.coordinates]).T
        step = 1j * COMPLEX_STEP
        return self._moments(found.value + step * change, values + step * directions.T, correlated)

    @staticmethod
    def slopes(nudged: Floats) -> Floats:
        return nudged.imag / COMPLEX_STEP

    @np.errstate(all="ignore")
    def _moments(
        self, coefficients: Floats, values: Floats, correlated: int | None
    ) -> Standardised:
        stack, items, dtype = len(values), len(self.labels), coefficients.dtype
        levels, sections = self.structure.dimension_levels, self._design.problem.sections
        by_section = np.split(coefficients, np.cumsum([live.sum() for live in self._live]), axis=1)

        def predictors(average: _Average) -> list[Floats]:
            """Each (stack, cells, 1 + dimensions)."""
            live, found = self._live[average.number], []
            matrix = np.zeros((stack, *live.shape), dtype)
            matrix[:, live] = by_section[average.number]
            for predictor, design, offset in zip(
                sections[average.number].predictors, average.designs, average.offsets, strict=True
            ):
                found.append(design @ matrix[:, predictor.columns])
                found[-1][:, :, 0] += offset
            return found

        location = np.zeros((stack, self.groups * items, 1 + len(levels)), dtype)
        most = max(section.family.n_predictors for section in sections)
        others = np.zeros((most, stack, self.groups * items), dtype)
        for average in self._averages:
            first, *rest = predictors(average)
            location[:, average.cells] += first
            for total, own in zip(others, rest, strict=False):
                total[:, average.cells] += own[:, :, 0]
        error, cuts = np.ones_like(others[0]), np.zeros_like(others)
        for average in self._averages:
            family, cells = sections[average.number].family, average.cells
            rest = list(others[: family.n_predictors - 1, :, cells])
            error[:, cells] = family.error_variance([location[:, cells, 0], *rest])
            error_mean = _ERROR_MEANS.get(getattr(family, "link", ""), 0) * np.sqrt(error[:, cells])
            cuts[:, :, cells] = others[:, :, cells] * (family.name == "ordinal") - error_mean

        centre = np.zeros((stack, self.groups, len(levels)), dtype)
        spread = np.zeros((stack, self.groups, len(levels), len(levels)), dtype)
        normal = (
            np.cumsum([variable.sd >= 0 for variable in self.structure.variables], dtype=int) - 1
        )
        first, second, parameters = arrow_table(self.structure.correlations)
        spread[:, :, normal[first], normal[second]] = values[:, None, parameters]
        spread += spread.swapaxes(2, 3) + np.eye(len(levels))
        for mixture in self.structure.mixtures:
            odds = np.ones((stack, self.groups, mixture.classes), dtype)
            for average in self._memberships:
                if sections[average.number].level == mixture.level:
                    log_odds = np.stack(predictors(average)[1:], axis=2)[..., 0]
                    odds[:, average.cells, 1:] = np.exp(log_odds)
            own = np.flatnonzero(levels == mixture.level)[-mixture.classes :]
            centre[:, :, own] = shares = odds / odds.sum(axis=2, keepdims=True)
            spread[:, :, own[:, None], own] = shares[..., None] * (
                np.eye(len(own)) - shares[:, :, None]
            )

        by_item = location.reshape(stack, self.groups, items, -1)
        loadings = by_item[..., 1:]
        mean = by_item[..., 0] + (loadings * centre[:, :, None]).sum(axis=3)
        weighted = loadings @ spread
        sd = np.sqrt((weighted * loadings).sum(axis=3) + error.reshape(mean.shape))
        cuts = np.moveaxis(cuts.reshape(most, *mean.shape), 0, 3)
        owner = self.threshold_items
        thresholds = (mean[..., owner] - cuts[:, :, owner, self._threshold_cuts]) / sd[..., owner]
        left, right = ((one / sd[..., None])[:, :correlated] for one in (weighted, loadings))
        parts = [
            left * (levels == level) @ right.swapaxes(2, 3) for level in range(len(self.meetings))
        ]
        return Standardised(thresholds, np.stack(parts, axis=2), sd)


def _average(number: int, section: Section, cells: Ints, shares: Floats) -> _Average:
    row = np.arange(len(cells)) if section.row is None else section.row
    seen = np.bincount(cells) > 0
    shape = int(seen.sum()), len(section.predictors[0].design)
    summing = sparse.coo_array((shares, ((np.cumsum(seen) - 1)[cells], row)), shape)
    offsets = [np.zeros(shape[1]) if p.offset is None else p.offset for p in section.predictors]
    return _Average(
        number,
        np.flatnonzero(seen),
        [summing @ predictor.design for predictor in section.predictors],
        [summing @ offset for offset in offsets],
    )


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
