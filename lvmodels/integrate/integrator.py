"""What every way of integrating out the latent variables provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.core.coefficients import CoefficientMap
from lvmodels.core.problem import Problem

if TYPE_CHECKING:
    from lvmodels.integrate.posterior import Posterior

#: Up to this `Integrator.work`, a pass costs little more than Python's overhead.
FREE_WORK = 60_000
#: Up to this, passes are not worth saving.
CHEAP_WORK = 200_000
#: Up to this, accuracy beyond the promise is worth its cost.
MODEST_WORK = 2_000_000
# The size of a sum of errors of random sign, in its SDs, that is seldom exceeded by much.
_CHANCE_SDS = 1.5


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The log-likelihood, constants included, and its derivatives by coefficient.

    Totals carry the top-level weights; figures by cluster do not. Coefficients at which the
    likelihood cannot be computed give a ``loglike`` that is not finite, never an exception.
    """

    loglike: float
    cluster_loglike: Floats
    score: Floats | None = None
    hessian: Floats | None = None
    cluster_scores: Floats | None = None  # (clusters, coefficients)
    remainder: float = 0.0  # the likely size of what an expansion leaves out, or the nodes miss
    #: The coefficients among which an approximate Hessian needs no differences.
    analytic: Bools | None = None


class Integrator(ABC):
    """One rule for one problem."""

    problem: Problem
    #: Whether `fallback` gives a rule.
    has_fallback: bool = False
    #: Whether the result has no integration error.
    exact: bool = False
    #: Whether its Hessian only approximates the derivative of its score, which is then differenced.
    approximate_hessian: bool = False
    #: Whether it leaves out terms that its `finer` rules leave out too.
    is_expansion: bool = False

    @abstractmethod
    def evaluate(self, coefficients: Floats, order: int, by_cluster: bool = False) -> Evaluation:
        """Derivatives up to ``order`` (0, 1 or 2), and each cluster's score if ``by_cluster``."""

    def posterior(self, values: Floats) -> "Posterior":
        """The posterior at printed values, by rules of this kind that are as fine as it takes.

        By default it is adaptive quadrature's, which needs a problem that is `Problem.nested`.
        """
        from lvmodels.integrate.quadrature.posterior import QuadraturePosterior

        return QuadraturePosterior(self.problem, values)

    def finer(self) -> "Integrator | None":
        """A rule with a much smaller error, or None if none is affordable."""
        return None

    def fallback(self, excess: float = np.inf) -> "Integrator | None":
        """A rule of a more general kind to use instead, if there is one and it is called for.

        That is when this one cannot evaluate a point or climb from it, or when it misses its
        tolerance by so large a factor, ``excess``, that refining it is hopeless.
        """
        return None

    def suited(self, coefficients: Floats, tolerance: float) -> "Integrator":
        """A cheap guess at the coarsest rule, from this one on, with so small an error in total."""
        return self

    def held_at(self, coefficients: Floats) -> "Integrator":
        """The rule with what it adapts held as it is here, so that its score can be differenced."""
        return self

    def smooth_at(self, coefficients: Floats) -> "Integrator":
        """`held_at` for the nodes alone, so that its value can be differenced too."""
        return self.held_at(coefficients)

    def reweighted(self, weights: Floats) -> "Integrator":
        """The same nodes, to `evaluate` with these weights for the clusters."""
        raise NotImplementedError(f"The {self.description} has no weights to replace.")

    def rough(self) -> "Integrator":
        """The same rule in single precision, perhaps with an approximate Hessian.

        Callers outside the integrators say what they need it for: `for_steps`, `for_estimates`.
        """
        return self

    def for_steps(self) -> "Integrator":
        """The same nodes at the least cost that serves for Newton's steps."""
        return self if self.exact or is_cheap(self) else self.rough()

    def for_estimates(self) -> "Integrator":
        """The same nodes at the least cost that serves for estimates and standard errors."""
        if self.work <= MODEST_WORK / 2:
            return self
        rough = self.rough()  # its rounding is a small part of the error that is allowed
        return self if rough.approximate_hessian else rough

    def likely_error(self, changes: Floats) -> float:
        """The error in the total that clusters' weighted changes from a coarser rule suggest.

        By default errors are taken to cancel as if at random, though perhaps by luck too well.
        """
        return max(abs(float(changes.sum())), _CHANCE_SDS * float(np.linalg.norm(changes)))

    @property
    def coefficient_map(self) -> type[CoefficientMap]:
        """The map, made of ``(problem, parameterisation)``, to the coefficients that it takes."""
        return CoefficientMap

    @property
    @abstractmethod
    def description(self) -> str:
        """The rule in words, for the summary."""

    @property
    @abstractmethod
    def dimensions(self) -> int:
        """The dimensions that are integrated jointly by numerical means."""

    @property
    @abstractmethod
    def work(self) -> float:
        """Rough cost of a pass with the Hessian, in evaluations of a density (about 25 ns each)."""


def is_cheap(integrator: Integrator) -> bool:
    return integrator.work <= CHEAP_WORK
