"""What a fit maximises: the log-likelihood plus terms, such as REML's, a prior or a barrier.

    Q(x) = (loglike(theta) + sum of term(theta)) / mean sampling weight,  at theta = theta(x)

A new kind of term is one subclass of `Term`, listed in `FitOptions.terms`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.estimate.objective import Objective, Point
from lvmodels.integrate.integrator import Integrator


class Term(ABC):
    """An addition to the log-likelihood. It holds no data, so that a refit can keep it."""

    @abstractmethod
    def at(
        self, objective: Objective, rule: Integrator | None, theta: Floats
    ) -> tuple[float, Floats, Floats]:
        """Its value, gradient and Hessian in the coordinates of ``objective.parameterisation``.

        The value is not finite where ``theta`` is ruled out. ``rule`` gave the likelihood there.
        """

    def value(self, objective: Objective, rule: Integrator | None, theta: Floats) -> float:
        return float(self.at(objective, rule, theta)[0])

    def value_of(self, objective: Objective, point: Point) -> float:
        """`value` where a climb ended. A term that is dear may extrapolate over its last step."""
        return self.value(objective, point.rule, objective.theta(point.x))


@dataclass(frozen=True)
class Barrier(Term):
    """Keeps steps off an edge that constraints leave, at a cost of about ``weight``."""

    weight: float

    def at(
        self, objective: Objective, rule: Integrator | None, theta: Floats
    ) -> tuple[float, Floats, Floats]:
        logarithms = objective.parameterisation.barrier(theta)
        assert logarithms is not None
        value, gradient, hessian = logarithms
        weight = self.weight * objective.prepared.weight_scale
        return weight * value, weight * gradient, weight * hessian


@dataclass(frozen=True, eq=False)
class Criterion:
    objective: Objective
    terms: tuple[Term, ...] = ()

    def at(self, rule: Integrator, x: Floats, order: int = 2) -> Point:
        return self.add_terms(self.objective.at(rule, x, order))

    def add_terms(self, point: Point) -> Point:
        """The point with the terms added to its value and to the derivatives that it has."""
        if not self.terms or not np.isfinite(point.loglike):
            return point
        objective, scale = self.objective, self.objective.prepared.weight_scale
        theta = objective.theta(point.x)
        each = [term.at(objective, point.rule, theta) for term in self.terms]
        value, gradient, hessian = (reduce(add, own) / scale for own in zip(*each, strict=True))
        if not np.isfinite(value):
            return Point(point.x, -np.inf, point.cluster_loglike)
        score, information, tangent = point.score, point.information, objective.tangent(theta)
        if score is not None:
            score = score + gradient @ tangent
        if information is not None:
            bending = objective.basis.T @ objective.bending(theta, gradient) @ objective.basis
            information = information - tangent.T @ hessian @ tangent - bending
        return replace(point, added=point.added + value, score=score, information=information)

    def term_values(self, point: Point) -> tuple[float, ...]:
        """Each term, on the scale of the log-likelihood that is reported."""
        return tuple(term.value_of(self.objective, point) for term in self.terms)

    def behind_barrier(self, weight: float) -> "Criterion":
        """This criterion with a `Barrier`, if the coordinates have an edge."""
        if (
            not weight
            or self.objective.clearance(np.zeros(self.objective.parameterisation.size)) is None
        ):
            return self
        return Criterion(self.objective, (*self.terms, Barrier(weight)))
