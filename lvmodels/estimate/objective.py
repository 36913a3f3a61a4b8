"""The log-likelihood as a function of the optimiser's coordinates."""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg, sparse

from lvmodels.arrays import LONG_SIDE, Bools, Floats, product, sandwiched
from lvmodels.core.canonical import favoured
from lvmodels.core.coefficients import CoefficientMap, Coefficients
from lvmodels.core.parameterisation import Parameterisation, optimiser_parameterisation
from lvmodels.core.prepare import Prepared
from lvmodels.core.roles import least_dispersions
from lvmodels.core.structure import Kind
from lvmodels.integrate.integrator import Evaluation, Integrator

#: For differences of the score: about the square root of the error that modes leave in it.
DIFFERENCE_STEP = 1e-5
# Among columns of length 1: Cholesky's factor keeps enough digits down to this pivot, and a
# singular value under the next is rounding.
_LEAST_PIVOT, _NO_CHANGE = 1e-3, 1e-11
# A ridge for alternatives' columns, which may be dependent, and what keeps a divisor from zero.
_RIDGE, _LEAST = 1e-12, 1e-300
# A coordinate is linear if a move of this size leaves its derivatives as they are.
_TRIAL_MOVE = 1e-3


@dataclass(frozen=True, eq=False)
class Point:
    """The log-likelihood at ``x``, or a `Criterion`, with the derivatives of `value`.

    Derivatives are None where not asked for or not finite.
    """

    x: Floats
    loglike: float
    cluster_loglike: Floats
    score: Floats | None = None
    information: Floats | None = None
    cluster_scores: Floats | None = None
    rule: Integrator | None = None
    added: float = 0.0  # the terms of a criterion
    evaluation: Evaluation | None = None  # what the rule gave, by coefficient
    chain: Floats | None = None  # (coefficients, coordinates): their derivative
    stepped_from: Floats | None = None  # if a last step was too short to need a pass over the data

    @property
    def value(self) -> float:
        return self.loglike + self.added

    @property
    def evaluated(self) -> Floats:
        """Where the information was taken."""
        return self.x if self.stepped_from is None else self.stepped_from


class Objective:
    """The log-likelihood at ``theta = origin + basis @ x``, over the mean sampling weight.

    If ``scaled``, a step of length 1 in ``x`` changes the linear predictors by about 1 near the
    origin, whatever the units and centring of the data. Otherwise the basis is the identity.
    """

    def __init__(
        self,
        prepared: Prepared,
        parameterisation: Parameterisation,
        values: Floats,
        scaled: bool = True,
    ):
        self.prepared, self.parameterisation = prepared, parameterisation
        if (absent := parameterisation.transform.logs & (values == 0)).any():
            values = np.where(absent, least_dispersions(prepared.problem), values)
        self.origin = parameterisation.point(values)
        self._differences: Floats | None = None
        self._maps: dict[type[CoefficientMap], CoefficientMap] = {}
        self._last: tuple[object, bool, Coefficients | None] = None, False, None
        self.basis = np.eye(parameterisation.size)
        if scaled:
            self.basis = self._scaling(self._map().at(self.origin, 1).jacobian)

    def turned(self, axes: Floats, differences: Floats) -> "Objective":
        """The same along these axes, with the information from differences of these lengths."""
        turned = copy(self)
        turned.basis, turned._differences = self.basis @ axes, differences
        return turned

    def theta(self, x: Floats) -> Floats:
        return self.origin + self.basis @ x

    def values(self, x: Floats) -> Floats:
        return self.parameterisation.values(self.theta(x))

    def jacobian(self, x: Floats) -> Floats:
        """(parameters, coordinates): the derivative of `values`."""
        theta = self.theta(x)
        return product(self.parameterisation.jacobian(theta), self.tangent(theta))

    def mapped(self, integrator: Integrator, theta: Floats, order: int) -> Coefficients:
        """The coefficients that this integrator takes, with their derivatives by ``theta``."""
        # Terms and checks ask again for the point that was just evaluated.
        key, (last, with_slopes, found) = (integrator.coefficient_map, theta.tobytes()), self._last
        if found is None or key != last or (order and not with_slopes):
            found = self._map(key[0]).at(theta, order)
            self._last = key, order > 0, found
        return found

    def coefficients(self, integrator: Integrator, x: Floats) -> Floats:
        return self.mapped(integrator, self.theta(x), 0).value

    def steepness(self, x: Floats) -> float:
        """The most that a predictor changes with one normal dimension, in root mean square."""
        return float(np.abs(self._plain_coefficients(x) * self._slope_sizes).max(initial=0))

    def largest_change(self, x: Floats, step: Floats) -> float:
        """The most that one coefficient's step changes any one observation's predictor."""
        change = self._plain_coefficients(x + step) - self._plain_coefficients(x)
        return float(np.abs(change * self._column_peaks).max(initial=0))

    def clearance(self, x: Floats) -> float | None:
        """It falls without limit at the edge of the parameter space; None if there is no edge."""
        barrier = self.parameterisation.barrier(self.theta(x))
        return None if barrier is None else barrier[0]

    def at(self, integrator: Integrator, x: Floats, order: int, by_cluster: bool = False) -> Point:
        """By the chain rule, from the score ``g`` and Hessian ``H`` by the coefficients ``c``.

        With ``J = dc/dx``, ``score = g J`` and ``-information = J' H J + sum(g[k] Hessian(c[k]))``.
        """
        if order == 2 and self._differences is not None:
            return self._by_differences(integrator, x, by_cluster, self._differences, central=True)
        theta, first = self.theta(x), bool(order or by_cluster)
        mapped = self.mapped(integrator, theta, max(order, first))
        if not np.isfinite(mapped.value).all():
            return Point(x, -np.inf, np.full(self.prepared.problem.levels[0].size, -np.inf))
        found = integrator.evaluate(mapped.value, order, by_cluster)
        if not _is_finite(found):
            return Point(x, -np.inf, found.cluster_loglike, rule=integrator)
        if sparse.issparse(found.hessian) or sparse.issparse(found.cluster_scores):
            return self._by_sparse_products(integrator, x, found, mapped)
        scale, score, information, scores = self.prepared.weight_scale, None, None, None
        with np.errstate(all="ignore"):
            chain = mapped.compact_jacobian @ self.tangent(theta) if first else self.basis
            if found.cluster_scores is not None:
                scores = found.cluster_scores @ chain
            if order and found.score is not None:
                score = found.score @ chain / scale
            if order > 1 and found.score is not None and found.hessian is not None:
                bending = self.bending(theta, found.score @ mapped.compact_jacobian)
                bending += mapped.curvature(found.score)
                hessian = sandwiched(chain.T, found.hessian)
                hessian += sandwiched(self.basis.T, bending)
                information = (hessian + hessian.T) / (-2 * scale)
        figures = found.loglike / scale, found.cluster_loglike, score, information, scores
        return Point(x, *figures, integrator, evaluation=found, chain=chain if first else None)

    def exact_at(self, integrator: Integrator, x: Floats, by_cluster: bool = False) -> Point:
        """`at` of order 2, by differences of the score if the integrator's Hessian is not its."""
        if not integrator.approximate_hessian:
            return self.at(integrator, x, 2, by_cluster)
        return self._by_differences(integrator, x, by_cluster, DIFFERENCE_STEP, central=False)

    @np.errstate(all="ignore")
    def _by_sparse_products(
        self, rule: Integrator, x: Floats, found: Evaluation, mapped: Coefficients
    ) -> Point:
        """`at` for the blocks of several groups, which meet the dense basis only at the end."""
        theta, scale = self.theta(x), self.prepared.weight_scale
        jacobian, tangent = sparse.csr_array(mapped.compact_jacobian), self.tangent(theta)
        point = Point(x, found.loglike / scale, found.cluster_loglike, rule=rule, evaluation=found)
        if found.cluster_scores is not None:
            point = replace(point, cluster_scores=found.cluster_scores @ jacobian @ tangent)
        if found.score is not None:
            point = replace(point, score=found.score @ jacobian @ tangent / scale)
        if found.score is not None and found.hessian is not None:
            hessian, bent = jacobian.T @ found.hessian @ jacobian, mapped.curvature(found.score)
            if tangent is self.basis:
                hessian = sandwiched(tangent.T, bent + hessian)
            else:
                bent += self.bending(theta, found.score @ jacobian)
                hessian = sandwiched(tangent.T, hessian.toarray()) + sandwiched(self.basis.T, bent)
            point = replace(point, information=(hessian + hessian.T) / (-2 * scale))
        return point

    def _by_differences(
        self, rule: Integrator, x: Floats, by_cluster: bool, lengths: Floats | float, central: bool
    ) -> Point:
        point = self.at(rule, x, 1, by_cluster)
        if point.score is None:
            return point
        rows = np.zeros((len(x), len(x)))
        for row, step in zip(rows, lengths * np.eye(len(x)), strict=True):
            sides: list[Floats] = []
            for move in step, -step:  # one may be outside the parameter space
                if (central or not sides) and (
                    moved := self.at(rule, x + move, 1).score
                ) is not None:
                    sides.append((point.score - moved) / move.sum())
            row += sum(sides) / max(len(sides), 1)
        return replace(point, information=(rows + rows.T) / 2)

    def tangent(self, theta: Floats) -> Floats:
        """The derivative of `theta` by ``x``."""
        return self.basis

    def bending(self, theta: Floats, gradient: Floats) -> Floats:
        """The second derivatives of `theta`, summed with these weights, before the basis."""
        return np.zeros_like(self.basis)

    def _plain_coefficients(self, x: Floats) -> Floats:
        return self._map().at(self.theta(x), 0).value

    @cached_property
    def _column_peaks(self) -> Floats:
        """For each coefficient, its column's largest entry, in the predictor's units."""
        pairs = zip(self.prepared.problem.sections, self._live, strict=True)
        return np.concatenate([own.column_peaks()[np.nonzero(live)[0]] for own, live in pairs])

    @cached_property
    def _slope_sizes(self) -> Floats:
        """For each coefficient, its column's size; zero unless it multiplies a normal dimension."""
        normal = np.append(False, self.prepared.problem.structure.normal_dimensions)
        pairs = zip(self._live, self.prepared.grams, strict=True)
        return np.concatenate(
            [np.outer(np.sqrt(np.diag(gram)), normal)[live] for live, gram in pairs]
        )

    @cached_property
    def _live(self) -> list[Bools]:
        return self.prepared.problem.live()

    def _map(self, kind: type[CoefficientMap] = CoefficientMap) -> CoefficientMap:
        if kind not in self._maps:
            self._maps[kind] = kind(self.prepared.problem, self.parameterisation)
        return self._maps[kind]

    def _in_predictor_units(self, jacobian: Floats) -> Floats:
        """Changes of the coefficients, as vectors whose length is the change in the predictors."""
        rows, start = [], 0
        for live, gram in zip(self._live, self.prepared.grams, strict=True):
            column, dimension = np.nonzero(live)
            products = gram[column[:, None], column] * (dimension[:, None] == dimension)
            root = np.linalg.cholesky(products + np.diag(_RIDGE * np.diag(products) + _LEAST))
            rows.append(product(root.T, jacobian[start : start + len(column)]))
            start += len(column)
        return np.vstack(rows) / np.sqrt(len(rows))

    def _scaling(self, jacobian: Floats, whole: Floats | None = None) -> Floats:
        """``whole`` is the Jacobian before fixed effects took up a part, which may be all."""
        if not self.parameterisation.size:
            return self.basis
        change = self._in_predictor_units(jacobian)
        length = np.linalg.norm(change, axis=0)
        if whole is not None:
            before = np.linalg.norm(self._in_predictor_units(whole), axis=0)
            length = np.where(length > _NO_CHANGE * before, length, before)
        length[length == 0] = 1
        change /= length
        cosines, order = product(change.T, change), np.arange(len(length))
        if len(length) >= LONG_SIDE:
            # With shared coordinates last, those of separate groups stay apart: a sparse basis.
            order = np.argsort(np.count_nonzero(cosines, axis=1), kind="stable")
            cosines = cosines[order[:, None], order]
        triangle, failed = linalg.lapack.dpotrf(cosines)
        if not failed and np.diag(triangle).min() > _LEAST_PIVOT:
            return linalg.lapack.dtrtri(triangle)[0][order.argsort()] / length[:, None]
        padded = np.vstack([change, np.zeros((max(0, len(length) - len(change)), len(length)))])
        _, singular, directions = np.linalg.svd(padded, full_matrices=False)
        # A direction that changes no predictor is not identified; it keeps its own length.
        return directions.T / np.where(singular > _NO_CHANGE, singular, 1) / length[:, None]


def _is_finite(found: Evaluation) -> bool:
    hessian: Any = found.hessian
    parts = found.loglike, found.score, hessian.data if sparse.issparse(hessian) else hessian
    return all(part is None or np.isfinite(part).all() for part in parts)


def objective_about(prepared: Prepared, values: Floats) -> Objective:
    """The objective to climb from these values, with the signs and classes that priors prefer."""
    values, structure = favoured(prepared.original, values), prepared.problem.structure
    slopes = [one for one in structure.regressions if not structure.parameters[one[2]].intercept]
    kind = _Centred if slopes else Objective
    return kind(prepared, optimiser_parameterisation(prepared.original, values), values)


class _Centred(Objective):
    """Coordinates in which fixed effects take up what other parameters add along their columns.

    With ``eta = gamma w``, an intercept must cancel ``loading * gamma * mean(w)``. For a covariate
    such as a year, that puts the maximum on a narrow curved ridge, which this straightens.
    """

    def __init__(
        self, prepared: Prepared, parameterisation: Parameterisation, values: Floats
    ) -> None:
        super().__init__(prepared, parameterisation, values, scaled=False)
        here, near = (self._map().at(self.origin + shift, 1) for shift in (0, _TRIAL_MOVE))
        others = ~prepared.problem.structure.of_kind(Kind.FIXED, Kind.CUT)
        linear = (here.jacobian == near.jacobian).all(axis=0)
        self._fixed = np.flatnonzero(
            linear & ~parameterisation.jacobian(self.origin)[others].any(axis=0)
        )
        self._at_origin = here.value
        weighted = self._in_predictor_units(np.eye(len(here.value)))
        columns = weighted @ here.jacobian[:, self._fixed]
        length = np.maximum(np.linalg.norm(columns, axis=0), _LEAST)
        #: (fixed coordinates, coefficients): the least-squares fit of a change by the fixed part.
        self._taken_up = np.linalg.pinv(columns / length, _NO_CHANGE) @ weighted / length[:, None]
        self.basis = self._scaling(here.jacobian @ self.tangent(self.origin), here.jacobian)

    def theta(self, x: Floats) -> Floats:
        theta = super().theta(x)
        theta[self._fixed] = self.origin[self._fixed]
        added = self._map().at(theta, 0).value - self._at_origin
        theta[self._fixed] += self.basis[self._fixed] @ x - self._taken_up @ added
        return theta

    def tangent(self, theta: Floats) -> Floats:
        added = self._map().at(theta, 1).jacobian.copy()
        added[:, self._fixed] = 0
        tangent = self.basis.copy()
        tangent[self._fixed] -= self._taken_up @ added @ self.basis
        return tangent

    def bending(self, theta: Floats, gradient: Floats) -> Floats:
        return -self._map().at(theta, 1).curvature(gradient[self._fixed] @ self._taken_up)
