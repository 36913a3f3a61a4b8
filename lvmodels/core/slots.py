"""What the numbers behind a chart mean.

A chart is linear in *slots*: one for each parameter, then a scale for each latent variable, then
the constants 1 and 0. A slot holds its parameter's printed value unless a `Coding` says otherwise.
Slots describe a model in which each latent variable is divided by its scale.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.differentiation import Jet, join, semidefinite_cholesky
from lvmodels.core.structure import Mixture, Structure, arrow_table

ONE, ZERO = -2, -1
# Stands in for an SD of zero where a direction or a ratio must survive it.
TINY = 1e-100
# With a narrower gap between cuts, rounding would swamp the derivatives.
_LEAST_GAP, _OPENED_GAP = 1e-8, 1e-3
_BEND = 0.25


class Centring(NamedTuple):
    """Locations are their slots, moved along ``direction`` until their mean is zero."""

    locations: Ints
    direction: Floats
    mixture: Mixture

    @property
    def pivot(self) -> int:
        """The class whose slot stays at zero."""
        return int(np.flatnonzero(self.direction)[0])

    def apply(self, slots: Jet) -> Jet:
        member = np.vstack([np.full(self.mixture.member.shape[1], ZERO), self.mixture.member])
        log_odds = (slots[member] * self.mixture.reference).sum().ravel()
        odds = (log_odds + -log_odds.value.max()).exp()
        raw = slots[self.locations]
        shift = (odds * raw).sum() * (odds * self.direction).sum() ** -1
        return raw + shift * -self.direction


class Ladder(NamedTuple):
    """Cuts whose slots stand for their gaps, so that two can meet but never cross.

    A gap is a hyperbola in its slot: level at zero, and straight where a cut runs off to infinity.
    """

    cuts: Ints
    below: Ints  # the cut under each
    lowest: Ints  # the cut that holds its printed value, at the foot of each one's ladder
    rungs: Ints  # (cuts, most): each cut and those between it and its lowest; then `ZERO`

    def apply(self, slots: Jet) -> Jet:
        roots = slots[self.rungs]
        gaps = (roots * roots + _BEND**2) ** 0.5 + (_LEAST_GAP * (self.rungs != ZERO) - _BEND)
        return slots[self.lowest] + gaps.sum().ravel()

    def roots(self, values: Floats) -> Floats:
        """A closed gap is opened a little, since no step leaves a root of zero."""
        gaps = values[self.cuts] - values[self.below]
        gaps = np.where(gaps < 0, np.nan, np.maximum(gaps, _OPENED_GAP)) - _LEAST_GAP
        return np.sqrt(gaps * (gaps + 2 * _BEND))


@dataclass(frozen=True, eq=False)
class Coding:
    """The slots that do not hold printed values.

    A correlation's slot belongs to the row of the later of its two variables.
    """

    structure: Structure
    logs: Bools  # parameters: the slot is the logarithm
    squares: Bools  # parameters: the slot is a root of the SD
    cholesky: Bools  # variables: the SD's and correlations' slots are a row of the Cholesky factor
    sphere: Bools  # variables: the correlations' slots are stereographic coordinates of that row
    centrings: tuple[Centring, ...] = ()
    ladder: Ladder | None = None

    @cached_property
    def sds(self) -> Ints:
        """Each variable's SD slot; `ZERO` if it is discrete."""
        return np.array([variable.sd for variable in self.structure.variables], dtype=int)

    @cached_property
    def pairs(self) -> Ints:
        """(3, correlations): the later variable, the earlier one and the parameter."""
        links = arrow_table(self.structure.correlations)
        return np.array([links[:2].max(0), links[:2].min(0), links[2]])

    @cached_property
    def lower(self) -> Ints:
        """(variables, variables): the slots of correlations within blocks, below the diagonal."""
        lower = np.full((len(self.sds),) * 2, ZERO)
        lower[self.pairs[0], self.pairs[1]] = self.pairs[2]
        return np.where(self.structure.correlated, lower, ZERO)

    @cached_property
    def patterned(self) -> Bools:
        """Variables whose row holds correlations as printed."""
        return (self.lower != ZERO).any(1) & ~self.cholesky & ~self.sphere

    @cached_property
    def blocks(self) -> "Covariance":
        """The covariance of the variables that are correlated, or whose SD is a square."""
        return Covariance(
            self, np.flatnonzero((self.structure.correlated.sum(1) > 1) | self.squared)
        )

    @cached_property
    def squared(self) -> Bools:
        return np.append(self.squares, False)[self.sds]

    def decode(self, slots: Jet) -> Jet:
        """Slots with dispersions, cuts, locations, correlations and signed SDs as they are."""
        decoded = slots
        if self.logs.any():
            logs = np.flatnonzero(self.logs)
            decoded = decoded.replace(logs, slots[logs].exp())
        for centring in self.centrings:
            decoded = decoded.replace(centring.locations, centring.apply(slots))
        if self.ladder:
            decoded = decoded.replace(self.ladder.cuts, self.ladder.apply(slots))
        if len(self.blocks.variables):
            sds, correlations = self.blocks.moments(slots)
            within = np.nonzero(self.blocks.lower != ZERO)
            decoded = decoded.replace(self.blocks.sds, sds)
            decoded = decoded.replace(self.blocks.lower[within], correlations[within])
        return decoded

    def encode(self, decoded: Floats) -> Floats:
        """The reverse of `decode`, for SDs that are not negative."""
        slots = decoded.copy()
        logs, squares = np.flatnonzero(self.logs), np.flatnonzero(self.squares)
        slots[logs], slots[squares] = np.log(slots[logs]), np.sqrt(slots[squares])
        for centring in self.centrings:
            locations, direction = decoded[centring.locations], centring.direction
            shift = locations[centring.pivot] / direction[centring.pivot]
            slots[centring.locations] = locations - shift * direction
        if self.ladder:
            slots[self.ladder.cuts] = self.ladder.roots(decoded)
        if self.cholesky.any() or self.sphere.any():
            blocks = self.blocks
            lower = decoded[blocks.lower]
            unit = semidefinite_cholesky(lower + lower.T + blocks.identity)
            factor = decoded[blocks.sds, None] * unit
            lower = np.where(blocks.sphere, unit / (1 + np.diag(unit)[:, None]), lower)
            lower = np.where(blocks.cholesky, factor, lower)
            within = blocks.lower != ZERO
            slots[blocks.lower[within]] = lower[within]
            rows = blocks.cholesky[:, 0]
            slots[blocks.sds[rows]] = np.diag(factor)[rows]
        return slots


class Covariance:
    """The covariance of the disturbances of some normal variables, in whole blocks."""

    def __init__(self, coding: Coding, variables: Ints) -> None:
        self.variables = variables
        self.sds = coding.sds[variables]
        self.lower = coding.lower[variables[:, None], variables]
        self.squares = coding.squared[variables]
        self.cholesky = coding.cholesky[variables, None]
        self.sphere = coding.sphere[variables, None]
        self.patterned = coding.patterned[variables, None]
        self.identity = np.eye(len(variables))

    def factor(self, slots: Jet) -> Jet:
        """A lower triangular root, whose diagonal may have either sign."""
        return self._factor(slots, self._unit_rows(slots))

    def moments(self, slots: Jet) -> tuple[Jet, Jet]:
        """SDs, which may be negative, and the correlation matrix that goes with those signs."""
        sds, unit = self._sds(slots), self._unit_rows(slots)
        if self.cholesky.any():
            factor = self._factor(slots, unit) * self.cholesky + unit * ~self.cholesky
            factor = factor + np.diag(TINY * (np.abs(factor.value).max(1) < TINY))
            length = (factor * factor).sum() ** 0.5
            rows = np.flatnonzero(self.cholesky)
            sds, unit = sds.replace(rows, length.ravel()[rows]), factor * length**-1
        return sds, unit @ unit.transpose()

    def patterned_factor(self, slots: Jet) -> Jet:
        """The Cholesky factor of the correlations that are held as printed."""
        lower = slots[np.where(self.patterned, self.lower, ZERO)]
        return (lower + lower.transpose() + self.identity).cholesky()

    def _sds(self, slots: Jet) -> Jet:
        sds = slots[self.sds]
        return sds * slots[np.where(self.squares, self.sds, ONE)] if self.squares.any() else sds

    def _unit_rows(self, slots: Jet) -> Jet:
        unit = Jet.constant(self.identity, len(slots.slope))
        if self.sphere.any():
            point = slots[np.where(self.sphere, self.lower, ZERO)]
            stretch = ((point * point).sum() + 1) ** -1 * 2
            unit = (point + self.identity) * stretch + -self.identity
        if self.patterned.any():
            unit = unit + self.patterned_factor(slots) + -self.identity
        return unit

    def _factor(self, slots: Jet, unit: Jet) -> Jet:
        factor = self._sds(slots)[:, None] * unit
        if self.cholesky.any():
            factor = factor + slots[np.where(self.cholesky, self.lower, ZERO)]
        return factor


class LatentTable:
    """Some latent variables in terms of the dimensions and then the structural covariates.

    `direct` gives the slot of each entry for a variable that is not `derived`. The others' entries
    are a smooth function of `inputs`, in the `columns` where any can be other than zero.
    """

    def __init__(self, coding: Coding, on_factors: bool) -> None:
        structure = coding.structure
        self.coding, self.on_factors = coding, on_factors
        paths, regressions = arrow_table(structure.paths), arrow_table(structure.regressions)
        own, normal = structure.own_dimensions, coding.sds >= 0
        self.direct = np.full((len(own), own.shape[1] + regressions[1].max(initial=-1) + 1), ZERO)
        self.direct[regressions[0], own.shape[1] + regressions[1]] = regressions[2]
        if not on_factors:
            self.direct[:, : normal.sum()] = coding.lower[:, normal]
        centred = [centring.locations[0] for centring in coding.centrings]
        derived = np.zeros(len(own), dtype=bool)
        for number, variable in enumerate(structure.variables):
            slots = variable.sd if variable.sd >= 0 else variable.locations or ONE
            self.direct[number, np.flatnonzero(own[number])] = slots
            derived[number] = bool(variable.locations) and variable.locations[0] in centred
        derived |= (
            coding.sphere | coding.patterned | coding.squared | (coding.cholesky & on_factors)
        )
        derived[paths[:2].ravel()] = True
        self.derived = np.flatnonzero(structure.correlated @ derived)
        self.covariance = Covariance(coding, self.derived[normal[self.derived]])

        rows = self.direct[self.derived]
        self.columns = np.flatnonzero((rows != ZERO).any(0))
        members = [centring.mixture.member for centring in coding.centrings]
        self.inputs = np.concatenate([rows, self.covariance.lower, paths[2], *members], axis=None)
        # Entries of the covariance's root are appended to the slots, ahead of the constants.
        size = len(self.covariance.variables)
        self._entries = rows[:, self.columns]
        root = len(structure.parameters) + len(own) + np.arange(size**2).reshape(size, size)
        self._entries[normal[self.derived], :size] = root
        self._paths = np.full((len(self.derived),) * 2, ZERO)
        self._paths[*np.searchsorted(self.derived, paths[:2])] = paths[2]
        self._depth, longer = 0, self._paths != ZERO
        while longer.any() and self._depth < len(longer):
            self._depth, longer = self._depth + 1, longer @ (self._paths != ZERO)

    def own_parts(self, slots: Jet) -> Jet:
        """(derived, columns): the variables but for the paths between them."""
        if self.on_factors:
            root = self.covariance.moments(slots)[0][:, None] * self.covariance.identity
        else:
            root = self.covariance.factor(slots)
        for centring in self.coding.centrings:
            slots = slots.replace(centring.locations, centring.apply(slots))
        return join([slots[:ONE], root.ravel(), slots[ONE:]])[self._entries]

    def totals(self, slots: Jet) -> Jet:
        """(derived, columns). Paths have no cycle, so the series for ``inverse(I - B)`` ends."""
        own = total = self.own_parts(slots)
        for _ in range(self._depth):
            total = own + slots[self._paths] @ total
        return total


def as_slots(structure: Structure, values: Floats) -> Floats:
    """Printed values, with every scale at 1."""
    return np.concatenate([values, np.ones(len(structure.variables) + 1), [0.0]])
