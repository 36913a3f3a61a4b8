"""How loosely a fit holds each parameter, in terms that do not depend on its units.

A parameter's *stride* is how far it can move for a change of 1 in the linear predictors. Its
standard error in strides is the same whatever the units, the centring and the anchor.
"""

from functools import cached_property

import numpy as np
from scipy.linalg import null_space

from lvmodels.arrays import Bools, Floats
from lvmodels.diagnostics.identification.pivots import holding, preferences
from lvmodels.diagnostics.identification.records import Cause, Trouble
from lvmodels.diagnostics.identification.separation import SEPARABLE
from lvmodels.engine.fit import Fit
from lvmodels.engine.parameters.classes import class_parameters
from lvmodels.engine.parameters.roles import Roles
from lvmodels.engine.parameters.slots import link_table
from lvmodels.engine.problem import Problem
from lvmodels.engine.structure import Kind, Structure

#: Standard errors in strides: beyond the first a scale is suspect, beyond the second anything is.
LOOSE, _FLAT = 3.0, 30.0
# Nearer to zero than this many strides, a scale's likelihood is flat only because it is even.
_SMALL = 0.3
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
        first, second, correlations = link_table(structure.correlations)
        undefined[correlations] = absent[first] | absent[second]
        absent[_explained(structure)] = False
        _, source, paths = link_table(structure.paths)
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
        self._roles, self._structure, self._values = Roles(problem), problem.structure, fit.values
        self._excused = excused.copy()
        scale = np.sqrt(np.maximum(np.abs(information.diagonal()) / _SHARP, 1))
        self._scale, self._information = scale, information / np.outer(scale, scale)
        self._jacobian = np.nan_to_num(fit.jacobian, posinf=0, neginf=0)
        self.strides = np.linalg.norm(self._jacobian, axis=1)
        self.shares = self._jacobian / np.where(self.strides > 0, self.strides, 1)[:, None]
        curvatures, axes = np.linalg.eigh(self._information)
        # A root of the covariance of the optimiser's coordinates.
        self._root = axes / scale[:, None] / np.sqrt(np.maximum(np.abs(curvatures), _NONE))

    def flattest(self, moving: Bools, least: int = 0) -> Floats:
        """Directions that move only these parameters: those with no curvature, or the ``least``."""
        within = null_space(self.shares[~moving] / self._scale, rcond=1e-10)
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

    def next_trouble(self) -> Trouble | None:
        """The loosest parameter that is cause for alarm, which is held from then on."""
        structure, errors = self._structure, self._errors()
        gradients, sizes = self._scales
        spread = np.linalg.norm(gradients @ self._root, axis=1)
        unlimited = (sizes > _SMALL) & (spread > np.maximum(sizes, LOOSE))
        is_scale = structure.of_kind(Kind.SD, Kind.LOADING)
        errors = np.where(is_scale, spread, errors)
        flat = errors > _FLAT
        flat &= ~structure.of_kind(Kind.DISPERSION, Kind.CORR, Kind.SD)
        small = np.append(sizes <= _SMALL, False)[[v.sd for v in structure.variables]]
        first, second, correlations = link_table(structure.correlations)
        flat[correlations] = (errors * np.minimum(self.strides, 1))[correlations] > _FLAT
        flat[correlations] &= ~(small[first] | small[second])
        urgency = errors * preferences(structure) * ((unlimited | flat) & ~self._excused)
        if not urgency.max() > 0:
            return None
        pivot = int(np.argmax(urgency >= (1 - 1e-6) * urgency.max()))
        grows = unlimited[pivot] and sizes[pivot] > 1
        moving = self._release(pivot) & ~self._excused
        return Trouble(Cause.NO_LIMIT if grows else Cause.RIDGE, _numbers(moving), (pivot,))

    def swamped(self) -> Bools:
        """Parameters whose standard error is as large as rounding lets it be."""
        return self._errors() > 0.1 / np.sqrt(_NONE)

    def _errors(self) -> Floats:
        return np.linalg.norm(self.shares @ self._root, axis=1)

    def _release(self, pivot: int) -> Bools:
        """Hold a parameter, and give those that owed most of their variance to it."""
        before = self._errors()
        self.hold((pivot,))
        return (self._errors() < before / np.sqrt(2)) & (before > 1e-6)

    @cached_property
    def _scales(self) -> tuple[Floats, Floats]:
        """Each SD's, and each loading's times its SD: the unit gradient, and the size in strides."""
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
        bounded = np.zeros(len(self._values) + 1, dtype=bool)
        for section in roles.problem.sections:
            if section.family.name in SEPARABLE:
                bounded[section.terms.parameter] = True
        bounded = bounded[:-1] | (bounded.any() & structure.of_kind(Kind.LOCATION))
        own = np.zeros(len(bounded), dtype=bool)
        for mixture in structure.mixtures:
            own[class_parameters(roles, mixture)] = True
        return own & bounded & (np.abs(self._values) * roles.sizes > _EXTREME)


def _numbers(chosen: Bools) -> tuple[int, ...]:
    return tuple(np.flatnonzero(chosen).tolist())
