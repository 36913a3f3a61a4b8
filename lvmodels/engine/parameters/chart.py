"""Coordinates for a model's parameters."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.engine.parameters.jets import Jet
from lvmodels.engine.parameters.slots import ONE, TINY, Coding, as_slots
from lvmodels.engine.structure import Structure, link_table


class Anchor(NamedTuple):
    """A latent variable that is rescaled so that no single loading need carry its scale.

    The slots of its loadings satisfy ``gauge @ slots == 1``; with no gauge, its SD's slot is 1.
    """

    variable: int
    loadings: Ints
    gauge: Floats | None


class Orientation(NamedTuple):
    """Exploratory factors are rotated until ``target.T @ loadings`` is symmetric."""

    target: Floats  # (items, factors)
    parameters: Ints  # (rows, factors): the loadings, then all else that rotates with them

    def apply(self, slots: Floats) -> None:
        rows = slots[self.parameters]
        left, _, right = np.linalg.svd(rows[: len(self.target)].T @ self.target)
        slots[self.parameters] = rows @ left @ right


@dataclass(frozen=True, eq=False)
class Chart:
    """``slots = origin + basis @ theta``, where each coordinate is itself one of the slots."""

    coding: Coding
    origin: Floats
    basis: Floats
    coordinates: Ints
    positive: Ints  # slots that hold an SD or a dispersion as printed, and can go below zero
    anchors: tuple[Anchor, ...] = ()
    orientation: Orientation | None = None

    @property
    def structure(self) -> Structure:
        return self.coding.structure

    @property
    def size(self) -> int:
        return len(self.coordinates)

    def slots(self, theta: Floats) -> Floats:
        slots = self.origin + self.basis @ theta
        return slots * np.nan if (slots[self.positive] < 0).any() else slots

    def point(self, values: Floats) -> Floats:
        """The coordinates of the model that has these values."""
        slots = as_slots(self.structure, values)
        with np.errstate(all="ignore"):
            if self.anchors:
                for variable, loadings, gauge in self.anchors:
                    sd = max(slots[self.coding.sds[variable]], TINY)
                    scale = sd if gauge is None else 1 / (gauge @ slots[loadings])
                    slots[len(values) + variable] = scale
                    slots[self.coding.sds[variable]] = sd
                times, over = self._rescaling
                slots = self._with_positive_sds(
                    Jet.constant(slots * slots[over] / slots[times])
                ).value
            if self.orientation is not None:
                self.orientation.apply(slots)
            return self.coding.encode(slots)[self.coordinates]

    def values(self, theta: Floats) -> Floats:
        """Every parameter as printed; NaN if ``theta`` is not feasible."""
        return self._printed(theta, self.basis.T[:0]).value

    def jacobian(self, theta: Floats) -> Floats:
        """(parameters, size): of `values`."""
        return self._printed(theta, self.basis.T).slope.T

    def barrier(self, theta: Floats) -> tuple[float, Floats, Floats] | None:
        """A sum of logarithms that falls without limit at the edge, with gradient and Hessian.

        None if every ``theta`` is feasible.
        """
        blocks = self.coding.blocks
        patterned = self.basis[blocks.lower[blocks.patterned[:, 0]].ravel()].any()
        if not (patterned or len(self.positive)):
            return None
        with np.errstate(all="ignore"):
            slots = Jet(self.slots(theta), self.basis.T)
            total = slots[self.positive].log().sum()
            if patterned:
                factor = blocks.patterned_factor(slots)
                rows = np.flatnonzero(np.diag(factor.value) != 0)
                total = total + factor[rows, rows].log().sum() * 2
            hessian = np.zeros((self.size, self.size)) + total.curvature(np.ones(1))
        return float(total.value[0]), total.slope[:, 0], hessian

    def _printed(self, theta: Floats, slope: Floats) -> Jet:
        fixed = self.structure.restrictions.fixed
        with np.errstate(all="ignore"):
            decoded = self.coding.decode(Jet(self.slots(theta), slope))
            if self.anchors:
                times, over = self._rescaling
                decoded = decoded * decoded[times] * decoded[over] ** -1
            printed = self._with_positive_sds(decoded)[: len(fixed)]
            if np.isnan(printed.value).any():
                return printed * np.nan
        # Spare the user's own numbers any rounding.
        known = np.flatnonzero(~np.isnan(fixed))
        printed.value[known], printed.slope[:, known] = fixed[known], 0
        correlations = self.coding.pairs[2]
        printed.value[correlations] = printed.value[correlations].clip(-1, 1)
        return printed

    def _with_positive_sds(self, decoded: Jet) -> Jet:
        sds, (later, earlier, correlations) = self.coding.sds, self.coding.pairs
        signs = np.ones(len(decoded.value))
        signs[sds] = np.where(decoded.value[sds] < 0, -1, 1)
        signs[correlations] = signs[sds[later]] * signs[sds[earlier]]
        return decoded * signs

    @cached_property
    def _rescaling(self) -> tuple[Ints, Ints]:
        """The scales by which each slot is multiplied, and divided, to give its parameter."""
        structure = self.structure
        first = len(structure.parameters)
        times, over = np.full((2, len(self.origin)), ONE)
        for variable, loadings, _ in self.anchors:
            times[self.coding.sds[variable]] = over[loadings] = first + variable
        target, _, parameter = link_table(structure.paths + structure.regressions)
        times[parameter] = first + target
        _, source, parameter = link_table(structure.paths)
        over[parameter] = first + source
        return times, over
