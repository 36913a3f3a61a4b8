"""Working parameters, and the smooth transforms that turn them into the printed ones.

The vector ``working`` has an entry for each parameter, then a scale for each latent variable, then
the constants 1 and 0. It describes a model in which each latent variable is divided by its scale.
An entry is its parameter's printed value unless a `Transform` says otherwise.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.differentiation import Jet, semidefinite_cholesky
from lvmodels.core.residual import log_rate
from lvmodels.core.structure import Mixture, Structure, arrow_table
from lvmodels.families.probability import predictor_at, probability_at

ONE, ZERO = -2, -1  # where the constants are
# Stands in for an SD of zero where a direction or a ratio must survive it.
TINY = 1e-100
# Added to a printed probability, so that its predictor's derivatives at zero keep four digits.
LEAST_PROBABILITY = 1e-12
# With a narrower gap between cuts, rounding would swamp the derivatives.
_LEAST_GAP = 1e-8
# A closed gap is opened this far, since no step leaves a stationary point.
_OPENED_GAP = 1e-3
# About the gap at which its hyperbola turns from a parabola into a line.
_BEND = 0.25


class Centring(NamedTuple):
    """Mass points with mean zero: ``x - direction * (p @ x) / (p @ direction)``.

    ``x`` are their working values, and ``p`` the class probabilities at the reference row.
    """

    locations: Ints
    direction: Floats
    mixture: Mixture

    @property
    def pivot(self) -> int:
        """The class whose working value stays at zero."""
        return int(np.flatnonzero(self.direction)[0])

    def apply(self, working: Jet) -> Jet:
        member = np.vstack([np.full(self.mixture.member.shape[1], ZERO), self.mixture.member])
        log_odds = (working[member] * self.mixture.reference).sum().ravel()
        odds = (log_odds + -log_odds.value.max()).exp()
        raw = working[self.locations]
        shift = (odds * raw).sum() * (odds * self.direction).sum() ** -1
        return raw + shift * -self.direction


class OrderedCuts(NamedTuple):
    """Cuts held as their gaps, so that two can meet but never cross.

    With ``r`` the working value, a gap is the hyperbola ``sqrt(r**2 + bend**2) - bend``: level at
    zero, and straight where a cut runs off to infinity.
    """

    cuts: Ints
    below: Ints  # the cut under each
    lowest: Ints  # the cut that holds its printed value, below each and all between
    summed: Ints  # (cuts, most): each cut and those between it and its lowest; then `ZERO`

    def apply(self, working: Jet) -> Jet:
        roots = working[self.summed]
        gaps = (roots * roots + _BEND**2) ** 0.5 + (_LEAST_GAP * (self.summed != ZERO) - _BEND)
        return working[self.lowest] + gaps.sum().ravel()

    def roots(self, values: Floats) -> Floats:
        """The ``r`` that give these cuts; NaN if they cross."""
        gaps = values[self.cuts] - values[self.below]
        gaps = np.where(gaps < 0, np.nan, np.maximum(gaps, _OPENED_GAP)) - _LEAST_GAP
        return np.sqrt(gaps * (gaps + 2 * _BEND))


@dataclass(frozen=True, eq=False)
class Transform:
    """The working parameters that are not printed values.

    A correlation belongs to the row of the later of its two variables.
    """

    structure: Structure
    logs: Bools  # parameters: held as the logarithm
    squares: Bools  # parameters: SDs held as their square root
    cholesky: Bools  # variables: the SD and correlations are held as a row of the Cholesky factor
    sphere: Bools  # variables: the correlations are held as stereographic coordinates of that row
    centrings: tuple[Centring, ...] = ()
    ordered_cuts: OrderedCuts | None = None
    rate: Ints | None = None  # a correlation in continuous time: held as its `log_rate`
    odds: Ints | None = None  # probabilities: held as their predictor, of either sign

    @cached_property
    def sds(self) -> Ints:
        """The parameter that is each variable's SD; `ZERO` if it is discrete."""
        return np.array([variable.sd for variable in self.structure.variables], dtype=int)

    @cached_property
    def pairs(self) -> Ints:
        """(3, correlations): the later variable, the earlier one and the parameter."""
        links = arrow_table(self.structure.correlations)
        return np.array([links[:2].max(0), links[:2].min(0), links[2]])

    @cached_property
    def lower(self) -> Ints:
        """(variables, variables): the parameters that correlate a block, below the diagonal."""
        lower = np.full((len(self.sds),) * 2, ZERO)
        lower[self.pairs[0], self.pairs[1]] = self.pairs[2]
        return np.where(self.structure.correlated, lower, ZERO)

    @cached_property
    def patterned(self) -> Bools:
        """Variables whose row holds correlations as printed."""
        return (self.lower != ZERO).any(1) & ~self.cholesky & ~self.sphere

    @cached_property
    def blocks(self) -> "CovarianceBlocks":
        """The covariance of the variables that are correlated, or whose SD is a square."""
        return CovarianceBlocks(
            self, np.flatnonzero((self.structure.correlated.sum(1) > 1) | self.squared)
        )

    @cached_property
    def squared(self) -> Bools:
        return np.append(self.squares, False)[self.sds]

    def to_printed(self, working: Jet) -> Jet:
        """The printed values, but for the scales and for SDs that may be negative."""
        printed = working
        if self.logs.any():
            logs = np.flatnonzero(self.logs)
            printed = printed.replace(logs, working[logs].exp())
        if self.rate is not None:
            printed = printed.replace(self.rate, (working[self.rate].exp() * -1.0).exp())
        if self.odds is not None:
            printed = printed.replace(self.odds, probability_at(working[self.odds]))
        for centring in self.centrings:
            printed = printed.replace(centring.locations, centring.apply(working))
        if self.ordered_cuts:
            printed = printed.replace(self.ordered_cuts.cuts, self.ordered_cuts.apply(working))
        if len(self.blocks.variables):
            sds, correlations = self.blocks.moments(working)
            within = np.nonzero(self.blocks.lower != ZERO)
            printed = printed.replace(self.blocks.sds, sds)
            printed = printed.replace(self.blocks.lower[within], correlations[within])
        return printed

    def to_working(self, printed: Floats) -> Floats:
        """The reverse of `to_printed`, for SDs that are not negative."""
        working = printed.copy()
        logs, squares = np.flatnonzero(self.logs), np.flatnonzero(self.squares)
        working[logs], working[squares] = np.log(working[logs]), np.sqrt(working[squares])
        if self.rate is not None:
            working[self.rate] = log_rate(printed[self.rate])
        if self.odds is not None:
            working[self.odds] = predictor_at(printed[self.odds])
        for centring in self.centrings:
            locations, direction = printed[centring.locations], centring.direction
            shift = locations[centring.pivot] / direction[centring.pivot]
            working[centring.locations] = locations - shift * direction
        if self.ordered_cuts:
            working[self.ordered_cuts.cuts] = self.ordered_cuts.roots(printed)
        if self.cholesky.any() or self.sphere.any():
            blocks = self.blocks
            lower = printed[blocks.lower]
            unit = semidefinite_cholesky(lower + lower.T + blocks.identity)
            factor = printed[blocks.sds, None] * unit
            lower = np.where(blocks.sphere, unit / (1 + np.diag(unit)[:, None]), lower)
            lower = np.where(blocks.cholesky, factor, lower)
            within = blocks.lower != ZERO
            working[blocks.lower[within]] = lower[within]
            rows = blocks.cholesky[:, 0]
            working[blocks.sds[rows]] = np.diag(factor)[rows]
        return working


class CovarianceBlocks:
    """The covariance of the disturbances of some normal variables, in whole blocks.

    It is ``L L'``. A row of ``L`` is held as it is (`cholesky`), or is an SD times a unit row. That
    comes from stereographic coordinates ``x`` as ``(2 x, 1 - x x) / (1 + x x)`` (`sphere`), or from
    factoring the printed correlations (`patterned`).
    """

    def __init__(self, transform: Transform, variables: Ints) -> None:
        self.variables = variables
        self.sds = transform.sds[variables]
        self.lower = transform.lower[variables[:, None], variables]
        self.squares = transform.squared[variables]
        self.cholesky = transform.cholesky[variables, None]
        self.sphere = transform.sphere[variables, None]
        self.patterned = transform.patterned[variables, None]
        self.identity = np.eye(len(variables))
        root = transform.structure.correlation_root
        self._known_root = None if root is None else root[variables[:, None], variables]

    def factor(self, working: Jet) -> Jet:
        """A lower triangular root, whose diagonal may have either sign."""
        return self._factor(working, self._unit_rows(working))

    def moments(self, working: Jet) -> tuple[Jet, Jet]:
        """SDs, which may be negative, and the correlation matrix that goes with those signs."""
        sds, unit = self._sds(working), self._unit_rows(working)
        if self.cholesky.any():
            factor = self._factor(working, unit) * self.cholesky + unit * ~self.cholesky
            factor = factor + np.diag(TINY * (np.abs(factor.value).max(1) < TINY))
            length = (factor * factor).sum() ** 0.5
            rows = np.flatnonzero(self.cholesky)
            sds, unit = sds.replace(rows, length.ravel()[rows]), factor * length**-1
        return sds, unit @ unit.transpose()

    def patterned_factor(self, working: Jet) -> Jet:
        """The Cholesky factor of the correlations that are held as printed."""
        lower = working[np.where(self.patterned, self.lower, ZERO)]
        return (lower + lower.transpose() + self.identity).cholesky(self._known_root)

    def _sds(self, working: Jet) -> Jet:
        sds = working[self.sds]
        return sds * working[np.where(self.squares, self.sds, ONE)] if self.squares.any() else sds

    def _unit_rows(self, working: Jet) -> Jet:
        unit = Jet.constant(self.identity, len(working.slope))
        if self.sphere.any():
            point = working[np.where(self.sphere, self.lower, ZERO)]
            stretch = ((point * point).sum() + 1) ** -1 * 2
            unit = (point + self.identity) * stretch + -self.identity
        if self.patterned.any():
            unit = unit + self.patterned_factor(working) + -self.identity
        return unit

    def _factor(self, working: Jet, unit: Jet) -> Jet:
        factor = self._sds(working)[:, None] * unit
        if self.cholesky.any():
            factor = factor + working[np.where(self.cholesky, self.lower, ZERO)]
        return factor


def as_working(structure: Structure, values: Floats) -> Floats:
    """Printed values, with every scale at 1."""
    return np.concatenate([values, np.ones(len(structure.variables) + 1), [0.0]])


def no_transform(structure: Structure) -> Transform:
    parameters = np.zeros(len(structure.parameters), dtype=bool)
    variables = np.zeros(len(structure.variables), dtype=bool)
    return Transform(structure, parameters, parameters, variables, variables)
