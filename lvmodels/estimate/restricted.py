"""Restricted maximum likelihood, and how the fixed effects' covariance depends on the variances.

With ``M = X' inv(V) X``, the restricted log-likelihood is the largest, over the fixed effects, of::

    loglike - log(det(M / (2 pi))) / 2
"""

from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy import linalg

from lvmodels.arrays import Bools, Floats
from lvmodels.core.linear_algebra import inverse_root
from lvmodels.core.problem import Problem
from lvmodels.core.roles import dispersion_units
from lvmodels.core.structure import Kind, Structure
from lvmodels.estimate.criterion import Term
from lvmodels.estimate.fit import Fit
from lvmodels.estimate.objective import Objective, Point
from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.integrator import Integrator
from lvmodels.integrate.linear import FixedInformation, LinearMixed

# A column of length 1 with less than this outside the others' span repeats them.
_REPEATED = 1e-11
# Shares of the largest curvature that are rounding: in an observed information, which also holds
# what is left of the score, and in an expected one.
_FLAT_OBSERVED, _FLAT_EXPECTED = 1e-10, 1e-14
# On the boundary an SD has no slope on its variance. A step this long gives it one.
_INSIDE = 1e-4
# With this much information the residuals are rounding: the model fits the responses exactly.
_EXACT = 1e26
# The expected information has the relative error 1e-16 * rows * (sd / sigma)**2, for a unit's rows.
_LEAST_SIGMA = 1e-6

# The last effects of each problem, with their `_columns`: every point of a climb has the same.
_KNOWN_COLUMNS = WeakKeyDictionary[Problem, tuple[Floats | None, tuple[Floats, float]]]()


def why_not_linear(problem: Problem) -> str:
    """Why this is no linear mixed model; empty if it is one."""
    structure = problem.structure
    free = np.isnan(structure.restrictions.fixed)
    if structure.mixtures:
        return "it has mass points or classes"
    for section in problem.sections:
        if not section.family.normal:
            return f"it has a {section.family} response, and all must be plain Gaussian"
    if structure.paths or structure.regressions:
        return "it has structural terms"
    if (structure.of_kind(Kind.LOADING) & free).any():
        return "it has free loadings"
    weights = [one.sampling for one in problem.levels] + [one.sampling for one in problem.sections]
    if any(own is not None for own in weights):
        return "it has sampling weights"
    involved, is_effect = structure.restrictions.matrix != 0, structure.of_kind(Kind.FIXED)
    if (involved @ is_effect & involved @ ~is_effect).any():
        return "its constraints tie a fixed effect to a parameter of the covariance"
    return ""


def free_effects(structure: Structure) -> Floats:
    """(parameters, free fixed effects): how each of the latter moves the former."""
    restrictions = structure.restrictions
    return restrictions.basis[:, structure.of_kind(Kind.FIXED)[restrictions.free]]


@dataclass(frozen=True, eq=False)
class Restricted(Term):
    """What REML adds to the log-likelihood.

    ``effects`` replaces the problem's own `free_effects`. Criteria with different ``X`` cannot be
    compared, so a profile that holds a fixed effect keeps its column (Welham and Thompson 1997).
    """

    effects: Floats | None = None

    @np.errstate(all="ignore")
    def at(
        self, objective: Objective, rule: Integrator | None, theta: Floats
    ) -> tuple[float, Floats, Floats]:
        rule = _linear(objective, rule)
        mapped = objective.mapped(rule, theta, 2)
        value, found, root, _ = _Determinant.at(rule, mapped.value, self.effects)
        score, chain = np.zeros(len(mapped.value)), mapped.jacobian[found.varying]
        slopes = (root.T @ found.slopes @ root).reshape(len(found.varying), root.size)
        score[found.varying] = -slopes @ np.eye(len(root)).ravel() / 2
        hessian = (slopes @ slopes.T - found.curvature(root)) / 2
        return value, score @ mapped.jacobian, chain.T @ hessian @ chain + mapped.curvature(score)

    @np.errstate(all="ignore")
    def value(self, objective: Objective, rule: Integrator | None, theta: Floats) -> float:
        rule = _linear(objective, rule)
        return _Determinant.at(rule, objective.mapped(rule, theta, 0).value, self.effects).value

    @np.errstate(all="ignore")
    def value_of(self, objective: Objective, point: Point) -> float:
        """To first order, which spares a factorisation. The criterion's sum does not change."""
        rule, seen = _linear(objective, point.rule), objective.theta(point.evaluated)
        mapped = objective.mapped(rule, seen, 1)
        value, found, root, _ = _Determinant.at(rule, mapped.value, self.effects)
        change = mapped.jacobian[found.varying] @ (objective.theta(point.x) - seen)
        return value - float(change @ (found.slopes @ root * root).sum(axis=(1, 2))) / 2


class _Determinant(NamedTuple):
    value: float  # of the term
    found: FixedInformation  # for independent columns
    root: Floats  # of the inverse of its M
    columns: Floats

    @classmethod
    def at(cls, rule: LinearMixed, coefficients: Floats, effects: Floats | None) -> "_Determinant":
        columns, volume = _columns(rule.problem, effects)
        found = rule.fixed_information(coefficients, columns)
        try:
            lower = np.linalg.cholesky(found.value)
        except np.linalg.LinAlgError:
            return cls(np.nan, found, np.zeros_like(found.value), columns)
        value = -np.log(lower.diagonal() / np.sqrt(2 * np.pi)).sum() - volume
        return cls(float(value), found, np.linalg.inv(lower).T, columns)


def is_restricted(terms: tuple[Term, ...]) -> bool:
    return any(isinstance(term, Restricted) for term in terms)


def _linear(objective: Objective, rule: Integrator | None) -> LinearMixed:
    """A rule that the user named may be numerical."""
    if not isinstance(rule, LinearMixed):
        rule = Integrators(objective.prepared.problem, remember=False).first()
    assert isinstance(rule, LinearMixed)
    return rule


def _columns(problem: Problem, effects: Floats | None) -> tuple[Floats, float]:
    """`_independent` for these effects, by default the problem's own."""
    known = _KNOWN_COLUMNS.get(problem)
    if known is None or known[0] is not effects:
        own = free_effects(problem.structure) if effects is None else effects
        known = _KNOWN_COLUMNS[problem] = effects, _independent(_mean_coefficients(problem, own))
    return known[1]


def _mean_coefficients(problem: Problem, effects: Floats) -> Floats:
    """(coefficients, effects), from (parameters, effects)."""
    live, terms = problem.all_live(), problem.terms
    own = (terms.variable < 0) & (terms.parameter >= 0) & live[terms.column, 0]
    target = (np.cumsum(live) - 1).reshape(live.shape)[terms.column[own], 0]
    columns = np.zeros((live.sum(), effects.shape[1]))
    np.add.at(columns, target, terms.weight[own, None] * effects[terms.parameter[own]])
    return columns


def _independent(columns: Floats) -> tuple[Floats, float]:
    """An orthonormal basis, and the log of the volume that the columns span in it.

    A resample may lack every row of a column.
    """
    lengths = np.linalg.norm(columns, axis=0)
    if not lengths.any():
        return columns[:, :0], 0.0
    columns, lengths = columns[:, lengths > 0], lengths[lengths > 0]
    basis, triangle, order = linalg.qr(columns / lengths, mode="economic", pivoting=True)
    pivots = np.abs(np.diag(triangle))
    rank = np.count_nonzero(pivots > _REPEATED)
    return basis[:, :rank], float(np.log(pivots[:rank] * lengths[order[:rank]]).sum())


def _is_effect(objective: Objective) -> Bools:
    parameterisation = objective.parameterisation
    return parameterisation.structure.of_kind(Kind.FIXED)[parameterisation.coordinates]


def _split(objective: Objective, information: Floats) -> tuple[Floats, Floats, Floats]:
    """Orthonormal directions of the fixed effects, and of the variances.

    Third is the information on the variances once the fixed effects are maximised out.
    """
    rows = objective.basis[_is_effect(objective)]
    spans = np.split(np.linalg.qr(rows.T, mode="complete")[0], [len(rows)], axis=1)
    # Beside a tiny sigma, a direction that mixed sharp and ordinary coordinates would lose these.
    sharpness = np.log1p(np.abs(information.diagonal()))
    fixed, others = (span @ np.linalg.eigh(span.T * sharpness @ span)[1] for span in spans)
    own = fixed.T @ information @ fixed
    np.fill_diagonal(own, np.abs(own.diagonal()))  # it is negative only by rounding
    cross = inverse_root(own).T @ fixed.T @ information @ others
    return fixed, others, others.T @ information @ others - cross.T @ cross


def restricted_information(objective: Objective, information: Floats) -> Floats:
    """``M`` for the fixed effects and the restricted likelihood's for the variances, as in lmer."""
    if not np.abs(information).max(initial=0) < _EXACT:
        return information
    fixed, others, profiled = _split(objective, information)
    return fixed @ (fixed.T @ information @ fixed) @ fixed.T + others @ profiled @ others.T


class VarianceSensitivity(NamedTuple):
    """How ``inv(M)`` changes with the variances, in units in which both have unit covariance."""

    fixed: Floats  # (coordinates, effects): a root of inv(M)
    others: Floats  # (coordinates, variances): a root of the variances' covariance
    slopes: Floats  # (variances, effects, effects): of M
    adjustment: Floats | float  # what Kenward and Roger add to the coordinates' covariance


def sensitivity(
    objective: Objective, point: Point, fit: Fit, adjusted: bool
) -> VarianceSensitivity | None:
    """For Satterthwaite's method, or if ``adjusted`` for Kenward and Roger's; None if exact."""
    if not np.abs(fit.information).max(initial=0) < _EXACT:
        return None
    rule, x = _linear(objective, point.rule), point.evaluated
    fixed, others, information = _split(objective, fit.information)
    if adjusted and _has_tiny_sigma(objective, x):
        raise ValueError(
            f"ddf='kenward-roger' loses its accuracy here, since sigma is under {_LEAST_SIGMA:g} "
            "of a random effect's SD. Use ddf='satterthwaite'."
        )
    if adjusted and fit.boundary:
        inside = x + _INSIDE * others @ np.cos(np.arange(others.shape[1]))
        x = inside if np.isfinite(objective.values(inside)).all() else x
    mapped = objective.mapped(rule, objective.theta(x), 1)
    chain = mapped.jacobian @ objective.basis
    _, found, root, columns = _Determinant.at(rule, mapped.value, None)
    moves = columns.T @ chain[: len(columns)] @ fixed
    units = np.linalg.norm(moves, axis=1, keepdims=True)
    fixed = fixed @ np.linalg.pinv(moves / units) @ (root / units)
    chain = chain[found.varying] @ others
    observed = spread = _pseudo_root(information, _FLAT_OBSERVED)
    slopes = root.T @ found.slopes @ root
    if adjusted and (expected := found.expected_information(root)) is not None:
        expected = expected + np.tensordot(slopes, slopes, ((1, 2), (1, 2))) / 2
        spread = _pseudo_root(chain.T @ expected @ chain, _FLAT_EXPECTED)
    slopes = np.tensordot(chain @ spread, slopes, (0, 0))
    adjustment: Floats | float = 0.0
    if adjusted:
        bias = root.T @ found.products(chain @ spread) @ root - (slopes @ slopes).sum(axis=0)
        adjustment = 2 * fixed @ bias @ fixed.T
    return VarianceSensitivity(fixed, others @ observed, slopes, adjustment)


def _has_tiny_sigma(objective: Objective, x: Floats) -> bool:
    """Beside the SDs; and beside the response, since a slope's SD has units of its own."""
    problem, values = objective.prepared.problem, objective.values(x)
    largest = np.abs(values[problem.structure.of_kind(Kind.SD)]).max(initial=0)
    limits = _LEAST_SIGMA * np.minimum(dispersion_units(problem), largest)
    return bool(((values > 0) & (values < limits)).any())


def _pseudo_root(information: Floats, flat: float) -> Floats:
    """A root of the inverse, in the directions that have curvature."""
    curvatures, axes = np.linalg.eigh(information)
    kept = curvatures > flat * curvatures.max(initial=0)
    return axes[:, kept] / np.sqrt(curvatures[kept])
