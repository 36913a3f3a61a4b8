"""Two models' latent moments side by side, and the parameters that make them equal."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np
import pandas as pd

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.design.design import Design
from lvmodels.diagnostics.latent_responses import LatentResponses, Standardised
from lvmodels.diagnostics.observations import Observations, hash_rows
from lvmodels.engine.structure import Kind, link_table
from lvmodels.engine.weights import unit_weights
from lvmodels.spec.text import listing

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
    correlations = link_table(structure.correlations)[2]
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
    first, second, correlations = link_table(structure.correlations)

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
