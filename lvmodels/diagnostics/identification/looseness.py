"""How loosely a fit holds each parameter, in terms that do not depend on its units.

A parameter's *stride* is how far it can move for a change of 1 in the linear predictors. Its
standard error in strides is the same whatever the units, the centring and the anchor.
"""

from functools import cached_property

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.core.canonical import class_parameters
from lvmodels.core.problem import Problem
from lvmodels.core.roles import Roles
from lvmodels.core.structure import Kind, Structure, arrow_table
from lvmodels.diagnostics.identification.records import (
    Cause,
    Trouble,
    first_largest,
    holding,
    leaving,
    preferences,
    rotating,
)
from lvmodels.diagnostics.identification.separation import bounded_parameters
from lvmodels.estimate.fit import Fit

#: Standard errors in strides: beyond the first a scale is suspect, beyond the second anything is.
LOOSE, _FLAT = 3.0, 30.0
# Nearer to zero than this many strides, a scale's likelihood is flat only because it is even.
_SMALL = 0.3
# A scale of this many strides makes the responses all but certain.
_RUNAWAY = 10.0
# A class's predictor beyond this is on its way to a probability or a rate of zero.
_EXTREME = 4.0
# Less curvature than this is rounding error.
_NONE = 1e-6
# More than this is scaled down to it, so that it does not drown the digits of other directions.
_SHARP = 1e8


def undefined_parameters(problem: Problem, fit: Fit) -> Bools:
    """The correlations, loadings and paths of a variable that does not vary."""
    structure = problem.structure
    undefined = np.zeros(len(fit.values), dtype=bool)
    absent = np.array([v.sd in fit.boundary for v in structure.variables] + [False])
    if absent.any():
        first, second, correlations = arrow_table(structure.correlations)
        undefined[correlations] = absent[first] | absent[second]
        absent[_explained(structure)] = False
        _, source, paths = arrow_table(structure.paths)
        undefined[paths] = absent[source]
        undefined |= absent[Roles(problem).loading_of]
    return undefined & np.isnan(structure.restrictions.fixed)


def _explained(structure: Structure) -> list[int]:
    links = structure.paths + structure.regressions
    return [link.target for link in links if structure.restrictions.fixed[link.parameter] != 0]


class Looseness:
    """The uncertainty that remains as parameters are held fixed, one after another."""

    def __init__(self, problem: Problem, fit: Fit, information: Floats, excused: Bools) -> None:
        """``excused`` parameters have no standard error for a known and harmless reason."""
        self._roles, self._structure = Roles(problem), problem.structure
        self._excused = excused.copy()
        scale = np.sqrt(np.maximum(np.abs(information.diagonal()) / _SHARP, 1))
        self._scale, self._information = scale, information / np.outer(scale, scale)
        self._jacobian = np.nan_to_num(fit.jacobian, posinf=0, neginf=0)
        self._values = fit.values.copy()
        if rotating(problem.structure).any():
            # One loose item turns all loadings, so each stands for the length of its item's row.
            loadings = problem.structure.exploratory
            lengths = np.linalg.norm(fit.values[loadings], axis=1, keepdims=True)
            along = fit.values[loadings] / np.maximum(lengths, 1e-300)
            self._jacobian[loadings] = along[:, None] @ self._jacobian[loadings]
            self._values[loadings] = lengths
        self.strides = np.linalg.norm(self._jacobian, axis=1)
        self.shares = self._jacobian / np.where(self.strides > 0, self.strides, 1)[:, None]
        curvatures, axes = np.linalg.eigh(self._information)
        # A root of the covariance of the optimiser's coordinates.
        self._root = axes / scale[:, None] / np.sqrt(np.maximum(np.abs(curvatures), _NONE))
        self._level = self._root[:, curvatures < _NONE]

    def flattest(self, moving: Bools, least: int = 0) -> Floats:
        """Directions that move only these parameters: those with no curvature, or the ``least``."""
        within = leaving(self.shares[~moving] / self._scale, 1e-10)
        if within.shape[1] < least:
            within = np.eye(len(within))
        curvatures, axes = np.linalg.eigh(within.T @ self._information @ within)
        chosen = np.argsort(np.abs(curvatures))[:least] if least else curvatures < _NONE
        return np.linalg.qr(within @ axes[:, chosen] / self._scale[:, None])[0]

    def hold(self, parameters: tuple[int, ...]) -> None:
        for parameter in parameters:
            self._root = holding(self._root, self.shares[parameter] @ self._root)

    def edges(self) -> Trouble | None:
        """Class-specific parameters that have run off to a probability or a rate of zero."""
        moving, pivots = np.zeros(len(self._values), dtype=bool), []
        while (loose := self._errors() * self._extreme).max() > LOOSE:
            pivots.append(int(loose.argmax()))
            moving |= self._release(pivots[-1])
        return Trouble(Cause.EDGE, _numbers(moving), tuple(pivots)) if pivots else None

    def stranded(self) -> Trouble:
        """The loadings that separation leaves with nothing to explain.

        If one is an anchor, its variable's SD takes its place, and the other loadings go with it.
        """
        structure, (gradients, sizes) = self._structure, self._scales
        weak = structure.of_kind(Kind.LOADING)
        for variable in self._roles.loading_of[weak & (np.abs(structure.restrictions.fixed) > 0)]:
            weak[structure.variables[variable].sd] |= structure.variables[variable].sd >= 0
        weak &= (sizes < 1) & ~self._excused & (preferences(structure) > 0)
        weak &= np.linalg.norm(gradients @ self._root, axis=1) > LOOSE
        moving, pivots = weak.copy(), []
        for parameter in np.flatnonzero(weak).tolist():
            if self._errors()[parameter] > LOOSE:
                moving |= self._release(parameter)
                pivots.append(parameter)
        return Trouble(Cause.SEPARATION, _numbers(moving), tuple(pivots))

    def next_trouble(self, at_maximum: bool, faint: Bools) -> Trouble | None:
        """The loosest parameter that is cause for alarm, which is held from then on.

        Away from a maximum, curvature says little: only a scale that has run away then counts.
        Nor does it at an SD of zero, so an SD that is ``faint`` by design counts there too.
        """
        gradients, sizes = self._scales
        is_scale = self._structure.of_kind(Kind.SD, Kind.LOADING)
        errors = np.where(is_scale, np.linalg.norm(gradients @ self._root, axis=1), self._errors())
        unlimited = (errors > LOOSE) & (sizes > _RUNAWAY)
        if at_maximum:
            unlimited |= (errors > np.maximum(sizes, LOOSE)) & (sizes > _SMALL)
        alarming = (unlimited | at_maximum & self._on_ridge(errors)) & ~self._excused
        faint = faint & self._structure.of_kind(Kind.SD) & at_maximum
        alarming |= faint & (errors > np.minimum(sizes, 1) + 1e-3)
        urgency = errors * preferences(self._structure) * alarming
        if not urgency.any():
            return None
        pivot = first_largest(urgency)
        grows = unlimited[pivot] and sizes[pivot] > 1
        moving = self._release(pivot) & ~self._excused
        moving[pivot] = True
        return Trouble(Cause.NO_LIMIT if grows else Cause.RIDGE, _numbers(moving), (pivot,))

    def _on_ridge(self, errors: Floats) -> Bools:
        """Near the edge of a range, the likelihood is flat in the optimiser's coordinates alone."""
        structure = self._structure
        flat = (errors > _FLAT) & ~structure.of_kind(Kind.DISPERSION, Kind.SD)
        # Ordinary coefficients are loose on their own only through rank or separation.
        flat &= ~structure.of_kind(Kind.FIXED, Kind.CUT) | (self._roles.owner >= 0)
        small = np.append(self._scales[1] <= _SMALL, False)[[v.sd for v in structure.variables]]
        small &= np.append(self.strides > 0, False)[[v.sd for v in structure.variables]]
        first, second, correlations = arrow_table(structure.correlations)
        flat[correlations] &= (errors * self.strides)[correlations] > _FLAT
        flat[correlations] &= ~(small[first] | small[second])
        return flat

    def swamped(self) -> Bools:
        """Parameters whose variance comes from directions that do not curve downward."""
        level = np.linalg.norm(self.shares @ self._level, axis=1)
        return level > self._errors() / np.sqrt(2)

    def _errors(self) -> Floats:
        return np.linalg.norm(self.shares @ self._root, axis=1)

    def _release(self, pivot: int) -> Bools:
        """Hold a parameter, and give those that owed most of their variance to it."""
        before = self._errors()
        self.hold((pivot,))
        return (self._errors() < before / np.sqrt(2)) & (before > 1e-6)

    @cached_property
    def _scales(self) -> tuple[Floats, Floats]:
        """The unit gradient and the size in strides of each SD, and each loading times its SD."""
        structure, values = self._structure, self._values
        sds = np.array([variable.sd for variable in structure.variables] + [-1])
        sds[_explained(structure)] = -1
        sd = sds[self._roles.loading_of]
        own = (sd >= 0) & (values[sd] > 0)
        gradients = self._jacobian.copy()
        gradients[own] += (values[own] / values[sd[own]])[:, None] * self._jacobian[sd[own]]
        strides = np.linalg.norm(gradients, axis=1)
        strides[(strides == 0) | ~structure.of_kind(Kind.SD, Kind.LOADING)] = np.inf
        return gradients / strides[:, None], np.abs(values) / strides

    @cached_property
    def _extreme(self) -> Bools:
        roles, structure = self._roles, self._structure
        bounded = bounded_parameters(roles.problem)
        own = np.zeros(len(bounded), dtype=bool)
        for mixture in structure.mixtures:
            own[class_parameters(roles, mixture)] = True
        extreme = own & bounded & (np.abs(self._values) * roles.sizes > _EXTREME)
        # An item's other parameters in that class then compare one vanishing chance with another.
        for section in roles.problem.sections:
            used = section.terms.parameter[section.terms.parameter >= 0]
            classes = roles.owner[used[extreme[used]]]
            extreme[used] |= own[used] & np.isin(roles.owner[used], classes)
        return extreme


def _numbers(chosen: Bools) -> tuple[int, ...]:
    return tuple(np.flatnonzero(chosen).tolist())
