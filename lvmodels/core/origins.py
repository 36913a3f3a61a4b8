"""The same model with covariates measured from the data, and the exact way back.

A covariate such as a date is all but parallel to the constant, and its square and interactions to
lower terms. Each such *effect* ``E`` is replaced by ``E - sum(a[q] * E[q])``, which changes
nothing if the coefficient of each ``E[q]`` is free to take up ``a[q]`` times that of ``E``. So::

    b[q] = b'[q] - a[q] * b         for parameters, with a dispersion as its logarithm
    Cov(eta) = A Cov(eta') A'       for random coefficients, with A the same map

A scale that has no constant is taken up by a factor on the whole location instead.
The map is unit triangular, so it leaves a restricted likelihood as it is too.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.differentiation import Jet, differences, semidefinite_cholesky
from lvmodels.core.linear_algebra import qr_triangle
from lvmodels.core.problem import Problem
from lvmodels.core.structure import Kind, Structure, arrow_table

# Pivots of correlations: one that a singular fit leaves, and one that they hold to six digits.
_SINGULAR_PIVOT, _LOSSY_PIVOT = 1e-3, 1e-5
# What stands in for an SD of zero, and a complex step that is small even beside that.
_LEAST_SD, _STEP = 1e-70, 1e-100
# For differences of the first derivatives, as a share of a value.
_DIFFERENCE = 1e-5


class Multiplier(NamedTuple):
    """What multiplies an effect, as in `Terms`."""

    parameter: int
    variable: int
    covariate: int


class Shift(NamedTuple):
    """These parameters, or their logarithms, take up these multiples of a source."""

    source: Multiplier
    takers: Ints
    amounts: Floats
    logs: bool = False  # a dispersion always does so by its logarithm


@dataclass(frozen=True, eq=False)
class Recentred:
    """A well-conditioned ``problem``, whose values are called *inner*; `recentre` builds it."""

    problem: Problem
    shifts: tuple[Shift, ...] = ()
    mixing: Floats | None = None  # (variables, variables): A, if it is not the identity

    @property
    def is_plain(self) -> bool:
        """Whether inner values are the printed ones."""
        return not self.shifts and self.mixing is None

    @property
    def changes(self) -> Bools:
        """The parameters whose inner values may differ from the printed ones."""
        changes = self.problem.structure.of_kind(Kind.SD, Kind.CORR) & (self.mixing is not None)
        for shift in self.shifts:
            changes[shift.takers] = True
        return changes

    def inner(self, values: Floats) -> Floats:
        """From printed values, in the last axis. NaN spreads only to what depends on it."""
        return self._convert(values, 1)

    def printed(self, inner: Floats) -> Floats:
        return self._convert(inner, -1)

    @np.errstate(all="ignore")
    def inner_jacobian(self, values: Floats, jacobian: Floats) -> Floats:
        """(parameters, coordinates), from that of the printed values."""
        return self._convert(values + 1j * _STEP * jacobian.T, 1).imag.T / _STEP

    @np.errstate(all="ignore")
    def printed_jacobian(self, inner: Floats, jacobian: Floats) -> Floats:
        return self._convert(inner + 1j * _STEP * jacobian.T, -1).imag.T / _STEP

    def printed_jet(self, inner: Jet) -> Jet:
        """`printed`, with two derivatives. It is linear in the fixed effects and cuts."""
        structure, values, slope = self.problem.structure, inner.value, inner.slope
        curved = np.flatnonzero(~structure.of_kind(Kind.FIXED, Kind.CUT) & slope.any(axis=0))
        steps = _DIFFERENCE * np.where(structure.of_kind(Kind.CORR), 1, np.abs(values))[curved]

        def curvature(weights: Floats) -> Floats:
            def gradient(at: Floats) -> Floats:
                return weights @ self.printed_jacobian(at, np.eye(len(at)))

            bends = differences(gradient, values, curved, steps) @ slope[:, curved].T
            own, cross = slope[:, curved] @ bends[curved], slope @ bends
            return cross + cross.T - (own + own.T) / 2 + inner.curvature(gradient(values))

        return Jet(self.printed(values), self.printed_jacobian(values, slope.T).T, curvature)

    def correlation_root(self, inner: Floats) -> Floats | None:
        """For `Structure.correlation_root`; None if the printed correlations suffice."""
        if self.mixing is None:
            return None
        structure = self.problem.structure
        root = semidefinite_cholesky(structure.correlation_matrix(self.printed(inner)))
        inner_root = semidefinite_cholesky(structure.correlation_matrix(inner))
        sds, needed = inner[[variable.sd for variable in structure.variables]], False
        for members in np.unique(structure.correlated, axis=0):
            block = np.ix_(members, members)
            if inner_root.diagonal()[members].min() > _SINGULAR_PIVOT and sds[members].all():
                rows = self.mixing[block] * sds[members] @ inner_root[block]
                lower = qr_triangle(rows.T / np.linalg.norm(rows, axis=1)).T
                root[block] = lower * np.sign(lower.diagonal())
                needed |= root[block].diagonal().min() < _LOSSY_PIVOT
        return root if needed and np.isfinite(root).all() else None

    @np.errstate(all="ignore")
    def _convert(self, values: Floats, sign: int) -> Floats:
        if self.is_plain:
            return values
        structure, values = self.problem.structure, values.copy()
        dispersions = structure.of_kind(Kind.DISPERSION)
        for source, takers, amounts, logs in self.shifts[::sign]:
            change = sign * amounts * _multiplier(structure, source, values)[..., None]
            old = values[..., takers]
            by_factor = dispersions[takers] | logs
            values[..., takers] = np.where(by_factor, old * np.exp(change), old + change)
        if self.mixing is not None:
            _mix(structure, values, self.mixing if sign < 0 else np.linalg.inv(self.mixing))
        return values


def _multiplier(structure: Structure, source: Multiplier, values: Floats) -> Floats:
    """The source's parameter, times any total effect of its covariate on its variable."""

    def total(variable: int) -> Floats | float:
        direct = [one for one in structure.regressions if one[:2] == (variable, source.covariate)]
        paths = [one for one in structure.paths if one.target == variable]
        return sum(values[..., one.parameter] for one in direct) + sum(
            values[..., one.parameter] * total(one.source) for one in paths
        )

    own = values[..., source.parameter] if source.parameter >= 0 else np.ones(values.shape[:-1])
    return own if source.covariate < 0 else own * total(source.variable)


def _mix(structure: Structure, values: Floats, mixing: Floats) -> None:
    """Overwrite the SDs and correlations with those of ``mixing @ eta``."""
    identity = np.eye(len(mixing))
    changed = np.count_nonzero(mixing, axis=1) > 1
    involved = structure.correlated @ changed
    sds = np.array([variable.sd for variable in structure.variables])
    links = arrow_table(structure.correlations)
    first, second, parameters = links[:, involved[links[0]] & involved[links[1]]]
    correlations = identity * np.ones_like(values[..., :1, None])
    correlations[..., first, second] = correlations[..., second, first] = values[..., parameters]

    def variances(rows: Floats) -> Floats:
        return (rows @ correlations * rows).sum(axis=-1)

    rows = mixing * np.where(involved, values[..., sds] + _LEAST_SD, 1)[..., None, :]
    lengths = np.sqrt(variances(rows) + _LEAST_SD**2)
    rows = np.where(changed[:, None], rows / lengths[..., None], identity)
    values[..., sds[changed]] = (lengths - lengths.real * (lengths.real < _LEAST_SD**0.5))[
        ..., changed
    ]
    first, second, parameters = links[:, changed[links[0]] | changed[links[1]]]
    one, other = rows[..., first, :], rows[..., second, :]
    # As a distance from 1 or -1, which is all that a distant origin leaves of a correlation.
    sign = np.copysign(1, (one @ correlations * other).sum(axis=-1).real)
    values[..., parameters] = sign * (1 - variances(one - sign[..., None] * other) / 2)
